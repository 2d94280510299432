"""The transform from images, arrays, matrices and volumes to one shape and one value scale."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch

from ... import InputError
from ...config import Config
from ...utils.interpolation import format_size, limit_size, resize_tensor
from ..sample import RawSample, SampleFormatError, SampleMetadata, make_sample
from .axis import Axis
from .windows import Window

MAX_PIXEL_COUNT = 256 * 256
MAX_VOXEL_COUNT = 64**3
_RANK_NAMES = {1: "a signal", 2: "a 2-D array", 3: "a volume"}
_DIMENSION_NAMES = "row", "column"


def resize_array(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize an image or a volume to (channels, *size) by antialiased linear interpolation."""
    if values.shape[1:] == tuple(size):
        return values
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return resize_tensor(tensor[None], size)[0].numpy()


def _get_full_scale(metadata: SampleMetadata) -> int:
    """Return the value of white: that of the integer dtype, 1 for other values in [0, 1], or else 0."""
    low, high = metadata.value_range
    return metadata.max_value or int(0 <= low <= high <= 1)


def fit_max_value(metadata_list: Sequence[SampleMetadata]) -> int:
    """Return the most common value of white, or 0 if the values have another unit."""
    if max_value := statistics.mode(metadata.max_value for metadata in metadata_list):
        return max_value
    is_normalized = all(metadata.kind != "array" and _get_full_scale(metadata) for metadata in metadata_list)
    return int(is_normalized and any(0.5 < metadata.value_range[1] <= 1 for metadata in metadata_list))


def rescale_values(values: np.ndarray, metadata: SampleMetadata, max_value: int) -> np.ndarray:
    """Scale a sample's `values` so that white is `max_value`, if both scales are known.

    The integers of an array may be counts, so they are never scaled. The arithmetic is exact where the result
    is representable, so that copies of an image at two bit depths are recognized as duplicates.
    """
    full_scale = 0 if metadata.kind == "array" and metadata.max_value else _get_full_scale(metadata)
    if full_scale in (0, max_value) or not max_value:
        return values
    return (values.astype(np.float64) * max_value / full_scale).astype(np.float32)


def _describe_grid(size: Sequence[int]) -> str:
    rank = 1 if len(size) == 2 and size[0] == 1 else len(size)
    return f"{_RANK_NAMES[rank]} of {format_size(size[-rank:])} points"


def _fit_axes(
    metadata_list: Sequence[SampleMetadata], size: Sequence[int], bounds: Sequence[float] | str | None
) -> tuple[Axis | None, ...]:
    """Fit an axis to each dimension that has coordinates in most samples. `bounds` is --axis-range."""
    if isinstance(bounds, str):
        return None, None
    dimensions = [
        dimension
        for dimension in (0, 1)
        if statistics.mode(metadata.axes[dimension] is not None for metadata in metadata_list)
    ]
    if bounds and len(bounds) != 2 * len(dimensions):
        raise InputError(
            f"--axis-range must have LOW,HIGH for each of the inputs' {len(dimensions)} axes; got {bounds}"
        )
    axes: list[Axis | None] = [None, None]
    for index, dimension in enumerate(dimensions):
        requested_range = bounds and bounds[2 * index : 2 * index + 2]
        axes[dimension] = Axis.fit_dimension(metadata_list, dimension, size[dimension], requested_range)
    return tuple(axes)


@dataclasses.dataclass(frozen=True)
class ImageTransform:
    """Resamples an image or an array to `shape`: by its coordinates if it has any, and otherwise by index."""

    kinds: ClassVar = ("picture", "array")

    shape: tuple[int, ...]  # (channels, height, width), or (channels, depth, height, width)
    max_value: int = 0  # images are rescaled so that white has this value; 0 disables rescaling
    required_size: tuple[int, ...] | None = None  # if set, the only size that training accepts without axes
    axes: tuple[Axis | None, ...] = (None, None)  # of the rows and of the columns
    is_native: bool = False  # whether every training sample had the size of `shape`, so that none was resized

    @classmethod
    def fit(cls, metadata_list: Sequence[SampleMetadata], config: Config) -> Self:
        """Select the most common channel count, value scale and, without `config.size`, height and width."""
        channel_count = statistics.mode(metadata.shape[0] for metadata in metadata_list)
        common_size = statistics.mode(metadata.shape[1:] for metadata in metadata_list)
        is_volume, required_size = len(common_size) == 3, None
        size = limit_size(common_size, MAX_VOXEL_COUNT if is_volume else MAX_PIXEL_COUNT)
        if config.size and is_volume:
            if len(config.size) != 1:
                raise InputError(f"--size must be one number for volumes; got {config.size}")
            size = (config.size[0],) * 3
        elif config.size:
            is_signal = common_size[0] == len(config.size) == 1  # A 1-D signal stays 1-D.
            size = 1 if is_signal else config.size[0], config.size[-1]
        elif statistics.mode(metadata.kind for metadata in metadata_list) == "array":
            required_size = common_size
        axes = _fit_axes(metadata_list, size, config.axis_range)
        is_native = all(metadata.shape[1:] == size for metadata in metadata_list)
        return cls((channel_count, *size), fit_max_value(metadata_list), required_size, axes, is_native)

    def describe(self) -> str:
        """Return the size, the axes and the scale, for the log."""
        parts = [format_size(self.shape[1:])]
        parts += [
            f"{name} axis of {axis.describe()}"
            for name, axis in zip(_DIMENSION_NAMES, self.axes, strict=True)
            if axis
        ]
        return ", ".join(parts + [f"full scale {self.max_value}"] * bool(self.max_value))

    def _find_axis_mismatch(self, coordinates_by_dimension: Sequence[np.ndarray | None]) -> str | None:
        for name, axis, coordinates in zip(
            _DIMENSION_NAMES, self.axes, coordinates_by_dimension, strict=True
        ):
            if axis and coordinates is not None and (mismatch := axis.find_mismatch(coordinates)):
                return f"has a {name} axis {mismatch}"
        return None

    def _orient(self, sample: RawSample) -> RawSample:
        """Return `sample`, transposed if its axes match the model's only in that orientation."""
        if not (mismatch := self._find_axis_mismatch(sample.axes)):
            return sample
        row_axis, column_axis = sample.axes
        has_all_axes = all(axis is not None for axis in (*self.axes, *sample.axes))
        if not has_all_axes or self._find_axis_mismatch((column_axis, row_axis)):
            raise SampleFormatError(f"{mismatch}; replace it, or train with --axis-range")
        kind, max_value = sample.metadata.kind, sample.metadata.max_value
        return make_sample(kind, sample.values.swapaxes(1, 2), (column_axis, row_axis), max_value=max_value)

    def _find_resampled_axes(self, sample: RawSample) -> list[bool]:
        """Return whether the rows, and whether the columns, are resampled by their coordinates."""
        pairs = zip(self.axes, sample.axes, strict=True)
        return [axis is not None and coordinates is not None for axis, coordinates in pairs]

    def _check_shape(self, sample: RawSample) -> None:
        channel_count, size = sample.metadata.shape[0], sample.metadata.shape[1:]
        if len(size) != len(self.shape[1:]) or (size[0] == 1) != (self.shape[1] == 1):
            expected = _describe_grid(self.required_size or self.shape[1:])
            raise SampleFormatError(f"is {_describe_grid(size)}, but the model expects {expected}")
        is_color_conversion = sample.metadata.kind == "picture" and {channel_count, self.shape[0]} == {1, 3}
        if channel_count != self.shape[0] and not is_color_conversion:
            raise SampleFormatError(f"has {channel_count} channels, but the model expects {self.shape[0]}")
        if self.required_size:
            if any(is_resampled := self._find_resampled_axes(sample)):
                size = tuple(np.where(is_resampled, self.required_size, size).tolist())
            if size != self.required_size:
                self._check_size(size, self.required_size)

    def _check_size(self, size: tuple[int, ...], required_size: tuple[int, ...]) -> None:
        """Raise `SampleFormatError` if `size`, which differs from `required_size`, is not acceptable."""
        raise SampleFormatError(
            f"is {format_size(size)}, not {format_size(required_size)}; train with --size to resample arrays"
        )

    def _select_size(self, sample: RawSample) -> tuple[int, ...]:
        return self.shape[1:]

    def __call__(self, sample: RawSample) -> list[Window]:
        sample = self._orient(sample)
        self._check_shape(sample)
        # A model that was trained on arrays of integers may have learned counts rather than brightness.
        max_value = 0 if self.required_size and sample.metadata.kind == "array" else self.max_value
        values = rescale_values(sample.values, sample.metadata, max_value)
        if len(values) != self.shape[0]:
            values = np.repeat(values.mean(0, np.float64).astype(np.float32)[None], self.shape[0], 0)
        for dimension, (axis, coordinates) in enumerate(zip(self.axes, sample.axes, strict=True), 1):
            if axis and coordinates is not None:
                values = axis.resample(values.swapaxes(dimension, 2), coordinates).swapaxes(dimension, 2)
        return [Window(resize_array(values, self._select_size(sample)))]
