"""Scan input and output. Scans are reoriented to RAS when read, and masks back again when written."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel import orientations

from ... import InputError
from ...data.sample import SampleFormatError, wrap_read_errors
from ...utils import atomic_io
from .formats import ScanFile, open_scan_file

MAX_VOXEL_COUNT = 1 << 30
GRID_TOLERANCE = 0.1  # the largest distance between corresponding corners of two files' grids, in voxels


@dataclass(frozen=True)
class Scan:
    """A file whose header has been read and validated.

    `size`, `affine`, `spacing` and `read_values` use the permutation and flips of the stored axes that are
    closest to RAS (right, anterior, superior).
    """

    path: Path
    file: ScanFile

    @classmethod
    def open(cls, path: Path, trust_sform: bool = False) -> "Scan":
        """Read and validate the header. The voxels are not loaded."""
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        with wrap_read_errors(path):
            file = open_scan_file(path, trust_sform)
            shape = file.shape
            extra_axis_count = sum(length > 1 for length in shape[3:])
            if len(shape) < 2 or extra_axis_count > 1 or not 0 < math.prod(shape) <= MAX_VOXEL_COUNT:
                raise SampleFormatError(
                    f"has the shape {shape}; a scan must have 2 to 4 axes and 1 to {MAX_VOXEL_COUNT:,} values"
                )
            if not np.isfinite(file.affine).all() or np.linalg.matrix_rank(file.affine[:3, :3]) < 3:
                raise SampleFormatError("has a singular or non-finite affine")
        return cls(path, file)

    @property
    def _stored_size(self) -> tuple[int, ...]:
        return (*self.file.shape, 1)[:3]

    @property
    def _orientation(self) -> np.ndarray:
        return orientations.io_orientation(self.file.affine)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self._stored_size[axis] for axis in np.argsort(self._orientation[:, 0]))

    @property
    def channel_count(self) -> int:
        return math.prod(self.file.shape[3:])

    @property
    def affine(self) -> np.ndarray:
        """The 3×4 map from reoriented voxel indices to millimeters."""
        to_stored_indices = orientations.inv_ornt_aff(self._orientation, self._stored_size)
        return self.file.millimeters_per_unit * (self.file.affine @ to_stored_indices)[:3]

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:, :3], axis=0).tolist())

    def read_values(self) -> np.ndarray:
        """Load the voxels as `(channel_count, *size)`, and check that they are finite."""
        with wrap_read_errors(self.path):
            values = self.file.read_array().reshape(*self._stored_size, -1)
            if not (is_finite := np.isfinite(values)).all():
                index = tuple(np.argwhere(~is_finite)[0].tolist())
                raise SampleFormatError(f"holds {values[index]} at the voxel {index[:3]}")
        return np.moveaxis(orientations.apply_orientation(values, self._orientation), -1, 0)

    def check_same_grid(self, other: "Scan") -> None:
        """Raise InputError unless `other` has the same size, and the same affine within GRID_TOLERANCE."""
        if other.size != self.size:
            raise InputError(
                f"{other.path} has the shape {other._stored_size}, and {self.path} has {self._stored_size}"
            )
        max_distance = (np.abs(other.affine - self.affine) @ [*self.size, 1]).max()
        if max_distance > GRID_TOLERANCE * min(self.spacing):
            raise InputError(
                f"{other.path} and {self.path} have different affines, up to {max_distance:.3g} mm apart"
            )

    def write_mask(self, mask: np.ndarray, path: Path) -> None:
        """Write a RAS-oriented `mask` to `path`, with this scan's format, stored orientation and geometry."""
        to_stored = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self._orientation)
        values = orientations.apply_orientation(mask, to_stored).reshape(self.file.shape[:3])
        with tempfile.TemporaryDirectory() as directory:
            self.file.write_mask(values, Path(directory, path.name))
            # A detached data file is written before the header that refers to it.
            for written_path in sorted(Path(directory).iterdir(), key=lambda other: other.name == path.name):
                with (
                    written_path.open("rb") as source,
                    atomic_io.atomic_write(path.with_name(written_path.name)) as target,
                ):
                    shutil.copyfileobj(source, target)


def open_case_scans(paths: Sequence[Path], channel_count: int, trust_sform: bool = False) -> list[Scan]:
    """Open the files of one case, and check that they share a grid and have `channel_count` modalities."""
    first, *others = scans = [Scan.open(path, trust_sform) for path in paths]
    for other in others:
        first.check_same_grid(other)
    if (actual_count := sum(scan.channel_count for scan in scans)) != channel_count:
        raise InputError(f"{first.path} has {actual_count} modalities, and the dataset has {channel_count}")
    return scans


def standardize_channels(channels: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Scale each channel to mean 0 and variance 1, in float32. Intensity units differ from case to case."""
    image = np.empty((len(channels), *channels[0].shape), np.float32)
    for output, channel in zip(image, channels, strict=True):
        np.subtract(channel, channel.mean(dtype=np.float64), out=output, casting="same_kind")
        variance = np.einsum("i,i", output.ravel(), output.ravel(), dtype=np.float64) / output.size
        output /= np.sqrt(variance) or 1
    return image


def load_image(scans: Sequence[Scan]) -> np.ndarray:
    """Load the modalities of one case as a standardized image, `(channels, *size)`."""
    return standardize_channels([channel for scan in scans for channel in scan.read_values()])
