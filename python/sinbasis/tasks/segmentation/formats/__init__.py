"""The file formats of scans, behind one interface."""

from pathlib import Path
from typing import Protocol

import numpy as np

from ....data.sample import SampleFormatError
from .nifti import NiftiFile

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr")
SCAN_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")


class ScanFile(Protocol):
    """A file whose header has been read. Its axes are in the stored order."""

    shape: tuple[int, ...]  # the spatial axes, and then the channel axes
    affine: np.ndarray  # 4×4, from voxel indices to RAS coordinates in the file's unit
    millimeters_per_unit: float
    patient_id: str | None

    def read_array(self) -> np.ndarray:
        """Check the length of the stored data, and then load the voxels as `shape`."""

    def write_mask(self, mask: np.ndarray, path: Path) -> None:
        """Write `mask`, `shape[:3]`, with this file's format and geometry. The data may be a second file."""


def get_scan_suffix(path: Path) -> str:
    """Return the suffix in SCAN_SUFFIXES that `path` has, in its own letter case, or an empty string."""
    return next((path.name[-len(s) :] for s in SCAN_SUFFIXES if path.name.lower().endswith(s)), "")


def get_scan_stem(path: Path) -> str | None:
    """Return the file name without its suffix, or None if that is not in SCAN_SUFFIXES."""
    return path.name.removesuffix(suffix) if (suffix := get_scan_suffix(path)) else None


def get_header_path(path: Path) -> Path:
    """Return the .hdr file for the .img file of a NIfTI pair, and any other path unchanged."""
    header_suffix = {".img": ".hdr", ".IMG": ".HDR"}.get(path.suffix)
    return path.with_suffix(header_suffix) if header_suffix else path


def open_scan_file(path: Path, trust_sform: bool) -> ScanFile:
    """Read the header of `path`. With `trust_sform`, a NIfTI file's sform is not compared with its pixdim."""
    suffix = get_scan_suffix(path).lower()
    if not suffix:
        raise SampleFormatError(f"has an unsupported suffix; a scan must be {', '.join(SCAN_SUFFIXES)}")
    if suffix in NIFTI_SUFFIXES:
        return NiftiFile(path, trust_sform)
    from .itk import ItkFile  # Importing SimpleITK takes about 100 MB.

    return ItkFile(path)
