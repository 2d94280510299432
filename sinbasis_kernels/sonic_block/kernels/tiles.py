"""Device functions that load and store a tile of one sample's activation, and the tile's mask bits.

A tile has a row for each position and a column for each channel. Its `index` is (sample, positions,
channels), and the `shape` of the activation is (area, channel_count). `params.allocate_mask` gives the layout
of a mask.
"""

import triton
import triton.language as tl

from ...triton_utils.load_store import get_block_offsets, load_block
from .. import params

LEAKY_RELU_SLOPE = tl.constexpr(params.LEAKY_RELU_SLOPE)


@triton.jit
def _locate_tile(x_ptr: tl.tensor, index: tl.tuple, shape: tl.tuple, CHANNELS_LAST: tl.constexpr) -> tl.tuple:
    """Return the pointers of a tile, and which of them are within bounds."""
    sample, positions, channels = index
    area, channel_count = shape
    if CHANNELS_LAST:
        offsets = (positions * channel_count)[:, None] + channels[None, :]
    else:
        offsets = positions[:, None] + (channels.to(positions.dtype) * area)[None, :]
    in_bounds = (positions < area)[:, None] & (channels < channel_count)[None, :]
    return x_ptr + sample.to(tl.int64) * area * channel_count + offsets, in_bounds


@triton.jit
def load_sample_tile(
    x_ptr: tl.tensor, index: tl.tuple, shape: tl.tuple, CHANNELS_LAST: tl.constexpr
) -> tl.tensor:
    """Load a tile, with zeros out of bounds."""
    pointers, in_bounds = _locate_tile(x_ptr, index, shape, CHANNELS_LAST)
    return tl.load(pointers, mask=in_bounds, other=0.0)


@triton.jit
def store_sample_tile(
    x_ptr: tl.tensor, values: tl.tensor, index: tl.tuple, shape: tl.tuple, CHANNELS_LAST: tl.constexpr
) -> None:
    """Store a tile, within bounds."""
    pointers, in_bounds = _locate_tile(x_ptr, index, shape, CHANNELS_LAST)
    tl.store(pointers, values.to(x_ptr.dtype.element_ty), mask=in_bounds)


@triton.jit
def load_channel_values(
    values_ptr: tl.tensor, sample: tl.tensor, channels: tl.tensor, channel_count: tl.tensor
) -> tl.tensor:
    """Load values[sample, channels] from a matrix (N, channel_count), with zeros out of bounds."""
    row_ptr = values_ptr + sample.to(tl.int64) * channel_count
    return tl.load(row_ptr + channels, mask=channels < channel_count, other=0.0)


@triton.jit
def store_channel_values(
    values_ptr: tl.tensor, values: tl.tensor, sample: tl.tensor, channels: tl.tensor, channel_count: tl.tensor
) -> None:
    """Store values[sample, channels] to a matrix (N, channel_count), within bounds."""
    row_ptr = values_ptr + sample.to(tl.int64) * channel_count
    tl.store(row_ptr + channels, values.to(values_ptr.dtype.element_ty), mask=channels < channel_count)


@triton.jit
def subtract_shift(tile: tl.tensor, shift_ptr: tl.tensor, index: tl.tuple, shape: tl.tuple) -> tl.tensor:
    """Subtract shift[sample, channels] from the positions within bounds, unless `shift_ptr` is None."""
    if shift_ptr is not None:
        shift = load_channel_values(shift_ptr, index[0], index[2], shape[1])
        tile = tl.where((index[1] < shape[0])[:, None], tile.to(tl.float32) - shift[None, :], 0.0).to(
            tile.dtype
        )
    return tile


@triton.jit
def load_factor(
    matrix_ptr: tl.tensor,
    in_offsets: tl.tensor,
    out_offsets: tl.tensor,
    in_count: tl.tensor,
    out_count: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Load the right factor [in, out] of a tile from a matrix (out, in), or (in, out) if TRANSPOSED."""
    if TRANSPOSED:
        factor = load_block(matrix_ptr, in_offsets[:, None], out_offsets[None, :], in_count, out_count)
    else:
        factor = load_block(matrix_ptr, out_offsets[None, :], in_offsets[:, None], out_count, in_count)
    return factor


@triton.jit
def load_masked_tile(
    grad_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    index: tl.tuple,
    shape: tl.tuple,
    ACTIVATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """Load a tile of a gradient, times the derivative of ACTIVATION unless `mask_ptr` is None."""
    grad = load_sample_tile(grad_ptr, index, shape, CHANNELS_LAST)
    if mask_ptr is not None:
        sample, positions, channels = index
        area, channel_count = shape
        if CHANNELS_LAST:
            mask_shape = (tl.cdiv(area, 8), channel_count)
            mask_bytes = load_sample_tile(mask_ptr, (sample, positions // 8, channels), mask_shape, True)
            bit_values = (1 << (positions % 8).to(tl.int32))[:, None]
        else:
            mask_shape = (area, tl.cdiv(channel_count, 8))
            mask_bytes = load_sample_tile(mask_ptr, (sample, positions, channels // 8), mask_shape, False)
            bit_values = (1 << (channels % 8))[None, :]
        is_positive = (mask_bytes.to(tl.int32) & bit_values) != 0
        if ACTIVATION == "relu":
            grad = tl.where(is_positive, grad, tl.zeros_like(grad))
        else:
            grad = tl.where(is_positive, grad, (grad.to(tl.float32) * LEAKY_RELU_SLOPE).to(grad.dtype))
    return grad


@triton.jit
def store_mask(
    mask_ptr: tl.tensor, values: tl.tensor, blocks: tl.tuple, shape: tl.tuple, CHANNELS_LAST: tl.constexpr
) -> None:
    """Store which `values` are positive. `blocks` is the tile's (sample, position block, channel block)."""
    BLOCK_P: tl.constexpr = values.shape[0]
    BLOCK_C: tl.constexpr = values.shape[1]
    sample, position_block, channel_block = blocks
    area, channel_count = shape
    positions = get_block_offsets(position_block, BLOCK_P, area.dtype)
    channels = get_block_offsets(channel_block, BLOCK_C, tl.int32)
    if CHANNELS_LAST:
        bit_values = tl.where(positions < area, 1 << (positions % 8).to(tl.int32), 0)[:, None]
        mask_bytes = tl.sum(tl.reshape(tl.where(values > 0, bit_values, 0), (BLOCK_P // 8, 8, BLOCK_C)), 1)
        rows = get_block_offsets(position_block, BLOCK_P // 8, area.dtype)
        store_sample_tile(
            mask_ptr, mask_bytes, (sample, rows, channels), (tl.cdiv(area, 8), channel_count), True
        )
    else:
        bit_values = tl.where(channels < channel_count, 1 << (channels % 8), 0)[None, :]
        mask_bytes = tl.sum(tl.reshape(tl.where(values > 0, bit_values, 0), (BLOCK_P, BLOCK_C // 8, 8)), 2)
        rows = get_block_offsets(channel_block, BLOCK_C // 8, tl.int32)
        mask_shape = (area, tl.cdiv(channel_count, 8))
        store_sample_tile(mask_ptr, mask_bytes, (sample, positions, rows), mask_shape, False)


@triton.jit
def apply_activation(values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return ACTIVATION(values). NaN stays NaN."""
    if ACTIVATION == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif ACTIVATION == "leaky_relu":
        values = tl.where(values < 0, LEAKY_RELU_SLOPE * values, values)
    elif ACTIVATION == "gelu":
        values = values * _compute_normal_cdf(values)
    return values


@triton.jit
def multiply_by_derivative(grad: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return `grad` times the derivative of ACTIVATION at `values`."""
    if ACTIVATION == "relu":
        grad = tl.where(values > 0, grad, 0.0)
    elif ACTIVATION == "leaky_relu":
        grad = tl.where(values > 0, grad, LEAKY_RELU_SLOPE * grad)
    else:
        density = 0.3989422804014327 * tl.exp(-0.5 * values * values)  # The factor is 1 / sqrt(2π).
        grad = grad * (_compute_normal_cdf(values) + values * density)
    return grad


@triton.jit
def _compute_normal_cdf(values: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(0.7071067811865476 * values)
