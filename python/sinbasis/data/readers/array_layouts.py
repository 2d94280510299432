"""Interprets an array as a signal, a spectrum, an image, a volume or a video, by its shape and its axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..sample import (
    RawSample,
    ReadOptions,
    SampleFormatError,
    SampleMetadata,
    check_shape_and_dtype,
    get_dtype_max_value,
    make_sample,
    make_spectrum_sample,
)
from .coordinates import is_monotonic
from .patterns import make_temporal_pattern

AXIS_NAMES = ("axis", "row_axis", "column_axis")
MAX_COLOR_CHANNEL_COUNT = 4
MAX_ASPECT_RATIO = 4  # Two axes with a larger ratio are not evidently the sides of an image.
MIN_FLOAT32_LEVEL_COUNT = 16


def _check_float32_resolution(values: np.ndarray) -> None:
    """Refuse `values` if conversion to float32 would overflow, or would erase their variation."""
    if np.can_cast(values.dtype, np.float32):
        return
    low, high = float(values.min()), float(values.max())
    magnitude = max(abs(low), abs(high))
    if not np.isfinite(magnitude):
        raise SampleFormatError("contains non-finite values")
    if magnitude > float(np.finfo(np.float32).max):
        raise SampleFormatError(
            f"has a value of magnitude {magnitude:g}, which overflows float32; rescale it"
        )
    step, rounding_noise = float(np.spacing(np.float32(magnitude))), 64 * np.spacing(magnitude)
    is_exact = values.dtype.kind in "iu" and step <= 1
    if not is_exact and rounding_noise < high - low < MIN_FLOAT32_LEVEL_COUNT * step:
        raise SampleFormatError(
            f"has values from {low!r} to {high!r}, which float32 can't resolve; "
            "subtract their offset or rescale them"
        )


def _is_channels_last(shape: tuple[int, ...], channel_axis: str | None) -> bool:
    """Return whether the channel axis of a 3-D array is the last, and not the first."""
    first, middle, last = shape
    if channel_axis and MAX_ASPECT_RATIO * max(first, last) <= middle:  # Both ends are short.
        return channel_axis == "last"
    if (first <= MAX_COLOR_CHANNEL_COUNT) != (last <= MAX_COLOR_CHANNEL_COUNT):
        return last < first
    if channel_axis:
        return channel_axis == "last"
    if first == last == 1:
        return False
    if (first == middle) != (middle == last):
        return first == middle
    shorter_end, longer_end = sorted((first, last))
    shorter_side, longer_side = sorted((middle, longer_end)) if middle > 1 else (longer_end, longer_end)
    if 2 * shorter_end <= shorter_side and longer_side <= MAX_ASPECT_RATIO * shorter_side:
        return last < first
    raise SampleFormatError(
        f"has shape {shape}, whose channel axis is ambiguous; "
        "specify --channel-axis first or last, --channel-axis none for a volume, or --frames for a video"
    )


def _is_volume_channels_last(shape: tuple[int, ...], channel_axis: str | None) -> bool:
    """Return whether the channel axis of a 4-D array is the last, and not the first."""
    if channel_axis:
        return channel_axis == "last"
    first, *middle, last = shape
    if (first <= MAX_COLOR_CHANNEL_COUNT) != (last <= MAX_COLOR_CHANNEL_COUNT):
        return last < first
    if (middle == [first] * 2) != (middle == [last] * 2):  # The other three axes form a cube.
        return middle == [first] * 2
    if 1 in (first, last):
        return first != 1
    raise SampleFormatError(
        f"has shape {shape}, whose channel axis is ambiguous; "
        "specify --channel-axis first or last for a volume, or --frames for a video"
    )


def _arrange_channels(values: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return a view of `values` with shape (channels, height, width), or (channels, depth, height, width)."""
    shape = values.shape
    if values.ndim == 3:
        is_cube = min(shape) == max(shape) > MAX_COLOR_CHANNEL_COUNT
        if options.volumes or (is_cube and not options.channel_axis and shape[0] != options.channel_count):
            return values[None]
    if values.ndim > 2:
        # The rules below depend on the size, so the channel count of a trained model precedes them.
        is_first, is_last = shape[0] == options.channel_count, shape[-1] == options.channel_count
        if is_first == is_last or options.channel_axis == ("first" if is_last else "last"):
            apply_rules = _is_channels_last if values.ndim == 3 else _is_volume_channels_last
            is_last = apply_rules(shape, options.channel_axis)
        return np.moveaxis(values, -1, 0) if is_last else values
    if values.ndim < 2 or 1 in values.shape:
        return values.reshape(1, 1, -1)
    if options.channel_axis:
        return (values.T if options.channel_axis == "last" else values)[:, None]
    return values[None]


def _find_axis_and_intensities(values: np.ndarray, options: ReadOptions) -> np.ndarray | None:
    """Return (axis, intensities) if `values` is a spectrum in two rows or two columns."""
    if values.ndim != 2 or min(values.shape) != 2 or options.channel_axis or options.axes == "none":
        return None
    rows = values.T if values.shape[1] == 2 else values
    candidates = [pair for pair in (rows, rows[::-1]) if is_monotonic(pair[0])]
    if not candidates:
        return None
    # A mask or a trigger channel is monotonic too, but has few distinct values.
    pair = candidates[0]
    level_count = len(np.unique(pair[0]))
    if level_count < 8 and 2 * level_count < len(pair[0]) and not options.axes:
        direction = "column" if values.shape[1] == 2 else "row"
        raise SampleFormatError(
            f"has shape {values.shape} and a monotonic {direction} with only {level_count} distinct values; "
            f"specify --axes {direction} if that is a spectrum's axis, or --axes none"
        )
    return pair


def _make_video_sample(values: np.ndarray, options: ReadOptions) -> RawSample:
    if values.ndim == 4:
        is_first, is_last = (length <= MAX_COLOR_CHANNEL_COUNT for length in values.shape[1::2])
        if not (is_first or is_last):
            raise SampleFormatError(
                f"has shape {values.shape}; a video has at most {MAX_COLOR_CHANNEL_COUNT} channels"
            )
        if is_first and (not is_last or options.channel_axis == "first"):
            values = np.moveaxis(values, 1, -1)
    return make_temporal_pattern(values)


def _validate_axis(name: str, coordinates: Any, length: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return `coordinates` as float64, if they are `length` finite, monotonic numbers."""
    if coordinates.dtype.kind not in "iuf":
        raise SampleFormatError(f"has dtype {coordinates.dtype} in {name}; expected real numbers")
    if coordinates.size != length or length not in coordinates.shape:
        raise SampleFormatError(
            f"has shape {shape}, but {name} has shape {coordinates.shape}; expected ({length},)"
        )
    axis = np.asarray(coordinates, np.float64).ravel()
    if not np.isfinite(axis).all():
        raise SampleFormatError(f"has a non-finite value in {name}, at index {np.isfinite(axis).argmin()}")
    if not is_monotonic(axis):
        raise SampleFormatError(f"has coordinates in {name} that neither ascend nor descend")
    return axis


def _make_grid_sample(
    values: np.ndarray, coordinates: Mapping[str, Any], shape: tuple[int, ...]
) -> RawSample:
    """Create a sample from (channels, *size) `values`, ordered so that its coordinates ascend."""
    if coordinates and values.ndim == 4:
        raise SampleFormatError(
            f"is a volume of shape {shape}, which can't have coordinates; remove {', '.join(coordinates)}"
        )
    axes: list[np.ndarray | None] = [None, None]
    for name, array in coordinates.items():
        index = 0 if name == "row_axis" else 1
        if name == "axis" and (values.shape[1] == values.shape[2] or "column_axis" in coordinates):
            raise SampleFormatError(
                f"has shape {shape}, so axis is ambiguous; name it row_axis or column_axis"
            )
        axis = _validate_axis(name, array, values.shape[1 + index], shape)
        if not np.diff(axis).all():
            raise SampleFormatError(f"has a repeated coordinate in {name}")
        if axis[0] > axis[-1]:
            axis, values = axis[::-1].copy(), np.flip(values, 1 + index)
        axes[index] = axis
    return make_sample("array", values, (axes[0], axes[1]), max_value=get_dtype_max_value(values))


def check_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse a sample by its shape and dtype, before its values are read."""
    if dtype.names:
        fields = ", ".join(dtype.names)
        raise SampleFormatError(f"is a structured array with the fields {fields}; save a plain array")
    if dtype.kind == "c":
        raise SampleFormatError(
            f"has dtype {dtype}; expected real numbers. Save the magnitude, or the two parts as channels"
        )
    check_shape_and_dtype(shape, dtype)


def _load_values(values: Any) -> np.ndarray:
    check_array(tuple(values.shape), values.dtype)
    if np.ma.is_masked(values):
        raise SampleFormatError("has masked values; fill them")
    return np.asarray(values)


def make_array_sample(
    values: Any, options: ReadOptions, *, coordinates: Mapping[str, Any] | None = None
) -> RawSample:
    """Interpret an array as one sample.

    Args:
        values: A signal, a spectrum in two rows or columns, an image, a volume, or with `options.frames` a
            video.
        options: Settles the layouts that the shape doesn't.
        coordinates: The sample's coordinate arrays, by their names in `AXIS_NAMES`.
    """
    values, coordinates = _load_values(values), coordinates or {}
    shape = values.shape
    if len(shape) > 4:
        raise SampleFormatError(f"has shape {shape}; a sample has at most 4 dimensions")
    if not coordinates and (pair := _find_axis_and_intensities(values, options)) is not None:
        _check_float32_resolution(pair[1])
        return make_spectrum_sample(_validate_axis("its axis", pair[0], len(pair[0]), shape), pair[1])
    _check_float32_resolution(values)
    if options.frames and (len(shape) == 4 or (len(shape) == 3 and shape[2] > MAX_COLOR_CHANNEL_COUNT)):
        return _make_video_sample(values, options)
    if "axis" in coordinates and values.size in shape:
        axis = _validate_axis("axis", coordinates["axis"], values.size, shape)
        return make_spectrum_sample(axis, make_sample("array", values).values.ravel())
    return _make_grid_sample(_arrange_channels(values, options), coordinates, shape)


def _align_channels(values: np.ndarray, size: tuple[int, ...], channel_axis: str | None) -> np.ndarray | None:
    """Return `values` as (channels, *size) if they are a field on a grid of `size`, and otherwise None."""
    grid_size = size[1:] if len(size) == 2 and size[0] == 1 else size
    if values.shape == grid_size:
        return values.reshape(1, *size)
    is_first, is_last = values.shape[1:] == grid_size, values.shape[:-1] == grid_size
    if is_first and is_last and channel_axis:
        is_first, is_last = channel_axis == "first", channel_axis == "last"
    if is_first == is_last:
        return None
    return (np.moveaxis(values, -1, 0) if is_last else values).reshape(-1, *size)


def make_target_sample(
    values: Any,
    options: ReadOptions,
    coordinates: Mapping[str, Any],
    input_metadata: SampleMetadata | None = None,
) -> RawSample:
    """Interpret an array as a target: a curve, an image or a volume.

    Args:
        values: The array.
        options: Settles the layouts that the shape doesn't.
        coordinates: The input's. They apply only to a field of their size, to keep it aligned.
        input_metadata: A target with the size of this input, and with at most one more axis, is a field. That
            axis holds its channels.
    """
    values, channel_axis = _load_values(values), options.channel_axis
    options = options._replace(
        frames=False, channel_axis=channel_axis if values.ndim > 2 else None, channel_count=None
    )
    field = None
    if options.aligns_targets and input_metadata and input_metadata.kind in ("array", "picture"):
        is_signal = input_metadata.shape[1] == 1
        if not is_signal or _find_axis_and_intensities(values, options) is None:
            field = _align_channels(values, input_metadata.shape[1:], channel_axis)
    grid = {"column_axis" if name == "axis" else name: array for name, array in coordinates.items()}
    if field is not None:
        _check_float32_resolution(values)
        return _make_grid_sample(field, grid if _matches_grid(grid, field.shape) else {}, values.shape)
    if coordinates and values.ndim in (2, 3):
        shape = _arrange_channels(values, options).shape
        if shape[1] > 1 and _matches_grid(grid, shape):
            return make_array_sample(values, options, coordinates=grid)
    return make_array_sample(values, options)


def _matches_grid(coordinates: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Return whether `coordinates`, named row_axis and column_axis, have the lengths of an image's axes."""
    lengths = {"row_axis": shape[-2], "column_axis": shape[-1]}
    return len(shape) == 3 and all(array.size == lengths[name] for name, array in coordinates.items())
