"""NIfTI-1 and NIfTI-2 files, through nibabel."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from ....data.sample import SampleFormatError
from .payload import Payload

SPATIAL_UNIT_BITS = 0b111  # of xyzt_units
MILLIMETERS_BY_UNIT_CODE = {1: 1000, 3: 1e-3}  # meters and microns; any other code is read as millimeters
UNIT_SPACING_TOLERANCE = 1e-3
SPACING_TOLERANCE = 0.05  # the largest relative difference between the sform's spacing and pixdim


def _resolve_affine(image: Any) -> np.ndarray:
    """Return the affine, given that the sform and pixdim each state a spacing.

    If they disagree, one that is 1 on every axis is a writer's default, and the other is the true spacing.
    """
    header, affine = image.header, image.affine
    pixdim, sform_spacing = header["pixdim"][1:4].astype(float), np.linalg.norm(affine[:3, :3], axis=0)
    is_sampled = np.array((*image.shape, 1, 1)[:3]) > 1  # The spacing of an axis of length 1 is arbitrary.

    def matches_pixdim(spacing: Any, tolerance: float) -> bool:
        return bool(np.isclose(spacing, pixdim, rtol=tolerance, atol=0)[is_sampled].all())

    if not header["sform_code"] or not np.isfinite(pixdim).all() or matches_pixdim(1, UNIT_SPACING_TOLERANCE):
        return affine
    if np.allclose(sform_spacing, 1, rtol=UNIT_SPACING_TOLERANCE):
        return header.get_qform() if header["qform_code"] else affine * [*pixdim, 1]
    # With a tilted gantry the sform is sheared, and pixdim has the perpendicular distance between slices.
    perpendicular_spacing = np.abs(np.linalg.qr(affine[:3, :3], "r").diagonal())
    if any(matches_pixdim(spacing, SPACING_TOLERANCE) for spacing in (sform_spacing, perpendicular_spacing)):
        return affine
    raise SampleFormatError(
        f"has the spacing {sform_spacing.round(6).tolist()} in its sform and {pixdim.round(6).tolist()} in "
        "pixdim; set sform_code to 0 to use pixdim, or set pixdim to the sform's spacing"
    )


class NiftiFile:
    """A .nii or .nii.gz file, or a pair of .hdr and .img files. `ScanFile` documents the members."""

    patient_id: str | None = None

    def __init__(self, path: Path, trust_sform: bool) -> None:
        image: Any = nibabel.load(path)
        if not isinstance(image, nibabel.Nifti1Pair):
            raise SampleFormatError(
                f"is a {type(image).__name__}, which does not record its orientation; convert it to NIfTI"
            )
        if image.get_data_dtype().kind not in "iuf":
            raise SampleFormatError(f"has the dtype {image.get_data_dtype()}; a scan must hold real numbers")
        self._image: Any = image
        self.shape: tuple[int, ...] = image.shape
        self.affine: np.ndarray = image.affine if trust_sform else _resolve_affine(image)
        unit_code = int(self._image.header["xyzt_units"]) & SPATIAL_UNIT_BITS
        self.millimeters_per_unit: float = MILLIMETERS_BY_UNIT_CODE.get(unit_code, 1)

    def read_array(self) -> np.ndarray:
        proxy = self._image.dataobj
        data_path = Path(proxy.file_like)
        payload = Payload(data_path, 0, data_path.suffix.lower() == ".gz", skipped_bytes=proxy.offset)
        payload.check_length(self.shape, proxy.dtype.itemsize)
        return np.asanyarray(proxy)

    def write_mask(self, mask: np.ndarray, path: Path) -> None:
        source = self._image
        image = type(source)(mask, source.affine, source.header, dtype=mask.dtype)
        image.header["cal_min"] = image.header["cal_max"] = 0
        image.to_filename(path)
