"""The tiling and index arithmetic that the forward and backward kernels of `pool_stats` share.

The rows of a tile are pooling windows of y, and its columns are channels. `windows` are flat indices over
(batch_size, window rows, window columns), and a `window_offset` is a row-major index within a window. Partial
windows at the edge produce no pooled value, but their elements count in the statistics.

`y_shape` is (batch_size, channel_count, height, width). TAPS is None unless the convolution is fused.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...sine.kernels.conv_indexing import get_spatial_size, load_patches, make_taps, unravel_index
from ...sine.kernels.weight import get_sine_arguments, load_effective_weight
from ...sine.params import SineParams, make_same_padding_config
from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.load_store import get_block_offsets
from ...triton_utils.tiling import cdiv, get_block_size, get_chunk_count, get_dot_precision
from ...utils.precision import Tf32
from ..torch_impl import PoolConfig

MAX_CHUNK_COUNT = 1024  # `_statistics_kernel` loads all the partials of a channel as one tile.


class PoolTile(NamedTuple):
    """The constexpr argument TILE."""

    block_m: int  # pooling windows
    block_n: int  # channels of y
    block_k: int  # columns of W̃, covering a whole patch
    pool_size: tuple[int, int]
    unroll_factor: int  # of the loop over a window's elements
    x_channels_last: bool
    index_dtype: tl.dtype


class LaunchConfig(NamedTuple):
    """The grid of the forward and backward kernels, and the launch arguments that both take."""

    y_shape: tuple[int, int, int, int]
    chunk_count: int
    grid: tuple[int]
    arguments: dict[str, Any]


def get_launch_config(
    input_tensor: Tensor, sine_params: SineParams | None, pool_config: PoolConfig, tf32: Tf32
) -> LaunchConfig:
    """Configure a launch on y or, if `sine_params` is given, on the input x of a fused convolution."""
    batch_size, in_channel_count, height, width = input_tensor.shape
    pool_height, pool_width = pool_config.size
    window_size = pool_height * pool_width
    device_properties = get_device_properties(input_tensor)
    conv_arguments: dict[str, Any]
    if sine_params is None:
        channel_count = in_channel_count
        conv_arguments = dict(
            raw_weight_ptr=None, amplitude_ptr=None, frequency_ptr=None, phase_ptr=None, BASIS=None, TAPS=None
        )
        block_n, block_k, unroll_factor = get_block_size(channel_count, 64), 16, 4
        block_m = device_properties.config.scale_tile(1024 // block_n)
    else:
        raw_weight = sine_params.raw_weight
        channel_count, kernel_size = len(raw_weight), raw_weight.shape[2:]
        # Partial windows extend past y, so every tap needs a bounds check, even without padding.
        taps = make_taps(kernel_size, make_same_padding_config(kernel_size))
        conv_arguments = dict(
            **get_sine_arguments(sine_params), TAPS=taps._replace(needs_bounds_check=(True, True))
        )
        block_n, block_k = get_block_size(channel_count, 32), get_block_size(raw_weight[0].numel())
        block_m = device_properties.config.scale_tile(1024 // block_k)
        can_unroll = device_properties.uses_wgmma and input_tensor.element_size() == 2 and block_k == 16
        unroll_factor = 2 if can_unroll else 1
    offset_bound = batch_size * height * width * max(channel_count, in_channel_count) * window_size
    tile = PoolTile(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        pool_size=pool_config.size,
        unroll_factor=min(unroll_factor, window_size),
        x_channels_last=in_channel_count > 1,
        index_dtype=tl.int32 if offset_bound < 1 << 30 else tl.int64,
    )
    tile_count = cdiv(batch_size * cdiv(height, pool_height) * cdiv(width, pool_width), block_m)
    block_count = cdiv(channel_count, block_n)
    chunk_count = min(
        MAX_CHUNK_COUNT, get_chunk_count(device_properties, tile_count, block_count, programs_per_sm=4)
    )
    return LaunchConfig(
        y_shape=(batch_size, channel_count, height, width),
        chunk_count=chunk_count,
        grid=(chunk_count * block_count,),
        arguments=dict(
            input_ptr=input_tensor,
            **conv_arguments,
            batch_size=batch_size,
            in_channel_count=in_channel_count,
            channel_count=channel_count,
            height=height,
            width=width,
            chunk_count=chunk_count,
            TILE=tile,
            PRECISION=get_dot_precision(input_tensor, tf32),
            num_stages=1,
            maxnreg=MAX_REGISTERS,
        ),
    )


@triton.jit
def init_program(
    sine_ptrs: tl.tuple,
    in_channel_count: tl.tensor,
    channel_count: tl.tensor,
    chunk_count: tl.tensor,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    BASIS: tl.constexpr,
) -> tl.tuple:
    """Return this program's chunk index, its channels and, for a fused convolution, their block of W̃ᵀ."""
    block_count = tl.num_programs(0) // chunk_count
    channels = get_block_offsets(tl.program_id(0) % block_count, TILE.block_n, tl.int32)
    weight = 0.0
    if TAPS is not None:
        columns = get_block_offsets(0, TILE.block_k, tl.int32)[:, None]
        weight = load_effective_weight(
            sine_ptrs, channels[None, :], columns, channel_count, in_channel_count * TAPS.tap_count, BASIS
        )
    return tl.program_id(0) // block_count, channels, weight


@triton.jit
def _get_window_grid_shape(y_shape: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """Return the shape of a tensor with one element per window, including partial windows."""
    row_count, column_count = tl.cdiv(y_shape[2], TILE.pool_size[0]), tl.cdiv(y_shape[3], TILE.pool_size[1])
    return y_shape[0], y_shape[1], row_count, column_count


@triton.jit
def get_tile_count(y_shape: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Return the number of tiles that cover the windows of the whole batch."""
    windows_per_sample = get_spatial_size(_get_window_grid_shape(y_shape, TILE), TILE.index_dtype)
    return tl.cdiv(y_shape[0] * windows_per_sample, TILE.block_m)


@triton.jit
def locate_elements(coordinates: tl.tuple, channels: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """Return the offsets (M, N) in a channels-last tensor, and the mask (M, 1), of `coordinates` (M, 1)."""
    samples, rows, columns = coordinates
    offsets = ((samples * shape[2] + rows) * shape[3] + columns) * shape[1] + channels[None, :]
    return offsets, (samples < shape[0]) & (rows < shape[2]) & (columns < shape[3])


@triton.jit
def locate_pooled(windows: tl.tensor, channels: tl.tensor, y_shape: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """Return the offsets and the mask of the tile [windows, channels] in the pooled tensor."""
    pooled_shape = (y_shape[0], y_shape[1], y_shape[2] // TILE.pool_size[0], y_shape[3] // TILE.pool_size[1])
    coordinates = unravel_index(windows[:, None], _get_window_grid_shape(y_shape, TILE))
    offsets, position_mask = locate_elements(coordinates, channels, pooled_shape)
    return offsets, position_mask & (channels < y_shape[1])[None, :]


@triton.jit
def get_element_coordinates(
    windows: tl.tensor, window_offset: tl.tensor, y_shape: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    """Return the coordinates in y of the element `window_offset` of each window."""
    samples, window_rows, window_columns = unravel_index(windows, _get_window_grid_shape(y_shape, TILE))
    rows = window_rows * TILE.pool_size[0] + window_offset // TILE.pool_size[1]
    columns = window_columns * TILE.pool_size[1] + window_offset % TILE.pool_size[1]
    return samples, rows, columns


@triton.jit
def get_argmax_index(window_offset: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Encode `window_offset` as in `argmax_indices`: row in the window · y's width + column in the window."""
    return window_offset // TILE.pool_size[1] * width + window_offset % TILE.pool_size[1]


@triton.jit
def load_element_patches(
    x_ptr: tl.tensor,
    in_channel_count: tl.tensor,
    y_shape: tl.tuple,
    windows: tl.tensor,
    window_offset: tl.tensor,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Load the (block_m, block_k) patches of x for the element `window_offset` of each window."""
    coordinates = get_element_coordinates(windows[None, :], window_offset, y_shape, TILE)
    columns = get_block_offsets(0, TILE.block_k, tl.int32)
    x_shape = (y_shape[0], in_channel_count, y_shape[2], y_shape[3])
    return load_patches(x_ptr, x_shape, coordinates, columns, TAPS, TILE.x_channels_last)
