"""NRRD and MetaImage files, through SimpleITK."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from ....data.sample import SampleFormatError
from .payload import Payload

sitk: Any = SimpleITK  # Its functions have no type annotations.

MAX_HEADER_BYTES = 1 << 22
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
PATIENT_ID_KEYS = ("0010|0020", "PatientID", "DICOM_0010_0020")  # as DICOM converters name the tag
MILLIMETERS_BY_UNIT = {
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["um", "μm", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
}


def _read_header_fields(path: Path, is_nrrd: bool) -> tuple[dict[str, str], int]:
    """Return the header's fields, by lowercase name without spaces, and its length in bytes.

    SimpleITK does not expose the encoding, the data file or NRRD's space units.
    """
    fields = {}
    with path.open("rb") as file:
        for line in iter(lambda: file.readline(MAX_HEADER_BYTES - file.tell()), b""):
            name, _, value = line.decode(errors="surrogateescape").partition(": " if is_nrrd else "=")
            fields[name := "".join(name.lower().split())] = value.strip()
            if name == ("" if is_nrrd else "elementdatafile"):
                break
        return fields, file.tell()


def _locate_payload(path: Path, fields: dict[str, str], header_length: int, is_text: bool) -> Payload:
    data_name = fields.get("datafile") or fields.get("elementdatafile", "LOCAL")
    if re.fullmatch(r"LIST( .*)?|.*%\d*d.*( -?\d+){3,4}", data_name):
        raise SampleFormatError(f"has its voxels in several files ({data_name}); save it as one file")
    is_compressed = fields.get("encoding", "").lower() in ("gz", "gzip") or _is_true(
        fields.get("compresseddata")
    )
    has_preamble = any(fields.get(name, "0") != "0" for name in ("byteskip", "lineskip", "headersize"))
    data_path, offset = (
        (path, header_length) if data_name.upper() == "LOCAL" else (path.parent / data_name, 0)
    )
    return Payload(data_path, offset, is_compressed, allows_excess=has_preamble or is_text)


def _is_true(value: str | None) -> bool:
    """Parse a Boolean field of a MetaImage header."""
    return (value or "").startswith(("T", "t", "1"))


def _parse_unit(fields: dict[str, str]) -> str:
    """Return the key in MILLIMETERS_BY_UNIT of the spatial unit. It is "mm" if the header names none."""
    text = fields.get("spaceunits") or fields.get("units") or fields.get("distanceunits", "")
    names = {name.removesuffix("s") for name in re.findall(r"\w+", text.casefold())[:3]}
    units = names - {"pixel", "voxel", "unknown"} or {"mm"}
    if len(units) > 1 or not units <= MILLIMETERS_BY_UNIT.keys():
        raise SampleFormatError(
            f"has the units {text}; all axes must have the same one of m, cm, mm, um and nm"
        )
    return units.pop()


class ItkFile:
    """A .nrrd, .nhdr, .mha or .mhd file. `ScanFile` documents the members."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_nrrd = path, path.suffix.lower() in (".nrrd", ".nhdr")
        reader = self._reader = sitk.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if self._is_nrrd else "MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        self._fields, self._header_length = _read_header_fields(path, self._is_nrrd)
        size, rank = reader.GetSize(), min(reader.GetDimension(), 3)
        self.shape: tuple[int, ...] = (*size, *[1] * (3 - rank), reader.GetNumberOfComponents())
        self._direction = np.reshape(reader.GetDirection(), (len(size), -1))[:rank, :rank]
        self._spacing, self._origin = reader.GetSpacing()[:rank], reader.GetOrigin()[:rank]
        lps_affine = np.eye(4)
        lps_affine[:rank, :rank], lps_affine[:rank, 3] = self._direction * self._spacing, self._origin
        self.affine: np.ndarray = LPS_TO_RAS @ lps_affine
        self._unit = _parse_unit(self._fields)
        self.millimeters_per_unit = MILLIMETERS_BY_UNIT[self._unit]
        self.patient_id: str | None = next(
            (reader.GetMetaData(key).strip() for key in PATIENT_ID_KEYS if reader.HasMetaDataKey(key)), None
        )

    def read_array(self) -> np.ndarray:
        voxel = sitk.Image([1, 1], self._reader.GetPixelID())
        if "complex" in voxel.GetPixelIDTypeAsString():
            raise SampleFormatError("has complex values; a scan must hold real numbers")
        is_text = self._fields.get("encoding", "").lower() in ("ascii", "text", "txt", "hex") or not _is_true(
            self._fields.get("binarydata", "True")
        )
        payload = _locate_payload(self._path, self._fields, self._header_length, is_text)
        payload.check_length(self.shape, 1 if is_text else voxel.GetSizeOfPixelComponent())
        # SimpleITK's arrays have the axes (..., z, y, x, component).
        values = sitk.GetArrayFromImage(self._reader.Execute()).reshape(*self.shape[-2::-1], -1)
        return np.moveaxis(values.T, 0, -1)

    def write_mask(self, mask: np.ndarray, path: Path) -> None:
        rank = len(self._spacing)
        image = sitk.GetImageFromArray(mask.reshape(mask.shape[:rank]).T)
        image.SetSpacing(self._spacing)
        image.SetOrigin(self._origin)
        image.SetDirection(self._direction.ravel().tolist())
        lowercase_path = path.with_suffix(
            path.suffix.lower()
        )  # ITK selects the format by a lowercase suffix.
        if self.millimeters_per_unit != 1 and not self._is_nrrd:
            image.SetMetaData("ITK_VoxelUnits", self._unit)
        sitk.WriteImage(image, str(lowercase_path), useCompression=True)
        lowercase_path.rename(path)
        if self.millimeters_per_unit != 1 and self._is_nrrd:  # ITK does not write NRRD's units.
            field = "\nspace units:" + f' "{self._unit}"' * rank
            path.write_bytes(path.read_bytes().replace(b"\nencoding:", field.encode() + b"\nencoding:", 1))
