"""Index arithmetic for convolutions over 1, 2 or 3 spatial axes.

- A tap is one spatial position of the convolution's kernel. Taps are numbered in row-major order, as they lie
  in a row of the weight.
- `coordinates` is a tuple of index tensors that broadcast: the sample, then one index per spatial axis.
- A `shape` is the tuple (batch_size, channel_count, *spatial) of a tensor.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.tiling import get_vector_width
from ..params import ConvConfig

# For `do_not_specialize`. `x_width` stays specialized, which gives a patch embedding vectorized loads.
DYNAMIC_ARGUMENTS = ["batch_size", "x_depth", "x_height", "y_depth", "y_height", "y_width", "chunk_count"]


class Taps(NamedTuple):
    """The compile-time geometry of a convolution. Each tuple has one entry per spatial axis."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    needs_bounds_check: tuple[bool, ...]  # whether a tap can fall outside x
    tap_stride: tuple[int, ...]  # the difference between the indices of adjacent taps
    tap_count: int


def make_taps(kernel_size: Sequence[int], conv_config: ConvConfig) -> Taps:
    """Build the constexpr argument TAPS."""
    return Taps(
        kernel_size=tuple(kernel_size),
        stride=conv_config.stride,
        padding=conv_config.padding,
        dilation=conv_config.dilation,
        needs_bounds_check=tuple(padding > 0 for padding in conv_config.padding),
        tap_stride=tuple(math.prod(kernel_size[axis + 1 :]) for axis in range(len(kernel_size))),
        tap_count=math.prod(kernel_size),
    )


def get_size_arguments(x: Tensor, y: Tensor) -> dict[str, int]:
    """Return the batch size and the spatial sizes as launch arguments. Absent leading axes have size 1.

    Workaround: the sizes are separate scalars because Triton specializes on the values in a tuple argument,
    and so would recompile for new sizes.
    """
    absent_axes = (1,) * (5 - x.ndim)
    x_depth, x_height, x_width = (*absent_axes, *x.shape[2:])
    y_depth, y_height, y_width = (*absent_axes, *y.shape[2:])
    return dict(
        batch_size=len(x),
        x_depth=x_depth,
        x_height=x_height,
        x_width=x_width,
        y_depth=y_depth,
        y_height=y_height,
        y_width=y_width,
    )


def get_geometry_arguments(
    x: Tensor, y: Tensor, raw_weight: Tensor, conv_config: ConvConfig
) -> dict[str, Any]:
    """Return the launch arguments that `_conv_kernel` and `_conv_weight_kernel` share."""
    return dict(
        **get_size_arguments(x, y),
        in_channel_count=x.shape[1],
        out_channel_count=len(raw_weight),
        VECTOR_WIDTH=get_vector_width(math.prod(y.shape[2:])),
        TAPS=make_taps(raw_weight.shape[2:], conv_config),
        # With one channel the layouts coincide, and channels-first indexing gives wider loads.
        X_CHANNELS_LAST=conv_config.channels_last and x.shape[1] > 1,
        Y_CHANNELS_LAST=conv_config.channels_last,
    )


@triton.jit
def make_shape(
    batch_size: tl.tensor, channel_count: tl.tensor, sizes: tl.tuple, TAPS: tl.constexpr
) -> tl.tuple:
    """Build a shape from `sizes`, which is (depth, height, width), without the absent leading axes."""
    shape: tl.tuple = (batch_size, channel_count)
    # Workaround: slicing the tuple would lose a size that Triton has specialized to the constant 1.
    for axis in tl.static_range(3 - len(TAPS.kernel_size), 3):
        shape += (sizes[axis],)
    return shape


@triton.jit
def get_spatial_size(shape: tl.tuple, INDEX_DTYPE: tl.constexpr) -> tl.tensor:
    """Return the number of positions in one sample."""
    spatial_size = tl.cast(shape[2], INDEX_DTYPE)
    for axis in tl.static_range(3, len(shape)):
        spatial_size *= shape[axis]
    return spatial_size


@triton.jit
def unravel_index(positions: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """Convert `positions`, which are flat indices over (batch_size, *spatial), to coordinates."""
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(shape) - 1, 1, -1):
        coordinates = (positions % shape[axis],) + coordinates
        positions = positions // shape[axis]
    return (positions,) + coordinates


@triton.jit
def _get_tap_offset(tap: tl.tensor, AXIS: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    """Return the distance of `tap` from tap 0 along AXIS, in elements of x."""
    return tap // TAPS.tap_stride[AXIS] % TAPS.kernel_size[AXIS] * TAPS.dilation[AXIS]


@triton.jit
def load_input_at_tap(
    x_ptr: tl.tensor,
    x_shape: tl.tuple,
    y_coordinates: tl.tuple,
    channels: tl.tensor,
    tap: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """Load the inputs that `tap` multiplies for the outputs at `y_coordinates`, with zeros out of bounds.

    Each offset is the sum of `patch_offsets`, which depend only on the coordinates, and `element_offsets`,
    which depend only on the channel and the tap. So a 2D tile of offsets costs one addition per element.
    """
    channels = channels.to(y_coordinates[0].dtype)
    mask = (y_coordinates[0] < x_shape[0]) & (channels < x_shape[1])
    patch_offsets = y_coordinates[0] if CHANNELS_LAST else y_coordinates[0] * x_shape[1]
    element_offsets = tl.zeros((), channels.dtype) if CHANNELS_LAST else channels
    for axis in tl.static_range(len(y_coordinates) - 1):
        patch_start = y_coordinates[1 + axis] * TAPS.stride[axis] - TAPS.padding[axis]
        tap_offset = _get_tap_offset(tap, axis, TAPS)
        patch_offsets = patch_offsets * x_shape[2 + axis] + patch_start
        element_offsets = element_offsets * x_shape[2 + axis] + tap_offset
        if TAPS.needs_bounds_check[axis]:
            mask &= (patch_start + tap_offset >= 0) & (patch_start + tap_offset < x_shape[2 + axis])
    if CHANNELS_LAST:
        patch_offsets, element_offsets = patch_offsets * x_shape[1], element_offsets * x_shape[1] + channels
    return tl.load(x_ptr + patch_offsets + element_offsets, mask=mask, other=0.0)


@triton.jit
def load_patches(
    x_ptr: tl.tensor,
    x_shape: tl.tuple,
    y_coordinates: tl.tuple,
    columns: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """Load the (P, K) tile of the im2col matrix for `y_coordinates` (1, P) and the weight's `columns` (K,).

    The tile is loaded transposed, so that a warp reads adjacent positions and each thread computes the
    coordinates of only one position.
    """
    channels = (columns // TAPS.tap_count)[:, None]
    return tl.trans(
        load_input_at_tap(x_ptr, x_shape, y_coordinates, channels, columns[:, None], TAPS, CHANNELS_LAST)
    )


@triton.jit
def load_output_at_tap(
    y_ptr: tl.tensor,
    y_shape: tl.tuple,
    x_coordinates: tl.tuple,
    channels: tl.tensor,
    tap: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """Load the outputs that the inputs at `x_coordinates` reach through `tap`, or zeros where none exists."""
    mask = (x_coordinates[0] < y_shape[0]) & (channels < y_shape[1])
    offsets = x_coordinates[0] if CHANNELS_LAST else x_coordinates[0] * y_shape[1] + channels
    for axis in tl.static_range(len(x_coordinates) - 1):
        patch_start = x_coordinates[1 + axis] + TAPS.padding[axis] - _get_tap_offset(tap, axis, TAPS)
        index = patch_start // TAPS.stride[axis]
        mask &= (patch_start >= 0) & (index * TAPS.stride[axis] == patch_start) & (index < y_shape[2 + axis])
        offsets = offsets * y_shape[2 + axis] + index
    return tl.load(
        y_ptr + (offsets * y_shape[1] + channels if CHANNELS_LAST else offsets), mask=mask, other=0.0
    )
