"""Max pooling and batch statistics in one pass over a convolution's output y, and the gradient of y.

y is either a channels-last tensor in memory or, for a convolution with a small fan-in, never materialized.
The convolution is then fused: the kernels compute each tile of y from x and the effective weight W̃, in the
forward pass and again in the backward pass. `pool_tiling` describes the tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sine.kernels import conv
from ...sine.kernels.weight import compute_parameter_gradients
from ...sine.params import SineParams, make_same_padding_config
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets, multiply_tiles
from ...triton_utils.reduction import (
    accumulate_gradients,
    allocate_partials,
    init_accumulators,
    store_partials,
)
from ...utils.layout import allocate_tensor
from ...utils.precision import Tf32
from ..torch_impl import PoolConfig, PoolStats, StatisticsGrads
from .pool_tiling import (
    MAX_CHUNK_COUNT,
    LaunchConfig,
    get_argmax_index,
    get_element_coordinates,
    get_launch_config,
    get_tile_count,
    init_program,
    load_element_patches,
    locate_elements,
    locate_pooled,
)

_DYNAMIC_ARGUMENTS = ["batch_size", "height", "width", "chunk_count"]


@triton.jit
def _merge_moments(counts: tl.tensor, means: tl.tensor, m2: tl.tensor) -> tl.tuple:
    """Merge the (count, mean, M2) of groups along axis 0. M2 is the sum of squared deviations."""
    total_count = tl.sum(counts, 0)
    mean = tl.sum(counts * means, 0) / tl.maximum(total_count, 1.0)
    deviations = means - mean[None, :]
    # The weighted deviations would sum to zero, but for the rounding error of `mean`.
    correction = tl.sum(counts * deviations, 0) / tl.maximum(total_count, 1.0)
    return (
        total_count,
        mean + correction,
        tl.sum(m2 + counts * deviations * deviations, 0) - total_count * correction * correction,
    )


@Kernel
@triton.jit(do_not_specialize=_DYNAMIC_ARGUMENTS)
def _pool_stats_kernel(
    input_ptr: tl.tensor,
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    batch_size: tl.tensor,
    in_channel_count: tl.tensor,
    channel_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    chunk_count: tl.tensor,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    BASIS: tl.constexpr,
    PRECISION: tl.constexpr,
    norm_weight_ptr: tl.tensor,
    pooled_ptr: tl.tensor,
    argmax_indices_ptr: tl.tensor,
    partials_ptr: tl.tensor,
) -> None:
    """Compute pooled = y at the first argmax of sign(norm_weight) · y in each window, and y's moments.

    Each element of the tile accumulates deviations from a pivot, the first value that it reads, so that a
    large mean costs no precision.

    Shapes: the input is y (N, C, H, W) or, if TAPS is given, x (N, C_in, H, W); norm_weight (C,); pooled and
        argmax_indices (N, C, H // pool_height, W // pool_width); all channels-last. partials
        (chunk_count, 3, C) holds each chunk's count, mean and M2, or is None.
    Grid: chunk_count · block_count programs. Each takes a block of TILE.block_n channels, and every
        `chunk_count`-th tile of TILE.block_m windows.
    """
    y_shape = (batch_size, channel_count, height, width)
    sine_ptrs = (raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr)
    chunk_index, channels, weight = init_program(
        sine_ptrs, in_channel_count, channel_count, chunk_count, TILE, TAPS, BASIS
    )
    channel_mask = channels < channel_count
    norm_weight = tl.load(norm_weight_ptr + channels, mask=channel_mask, other=0.0).to(tl.float32)[None, :]
    sign = tl.where(norm_weight > 0, 1.0, tl.where(norm_weight < 0, -1.0, 0.0))
    counts = get_block_offsets(0, TILE.block_m, tl.int32)[:, None] * 0.0  # zeros (block_m, 1)
    pivots = counts + channels[None, :] * 0.0  # zeros (block_m, block_n)
    sums, square_sums = pivots, pivots
    for tile_index in range(chunk_index, get_tile_count(y_shape, TILE), chunk_count):
        windows = get_block_offsets(tile_index, TILE.block_m, TILE.index_dtype)
        pooled_offsets, pooled_mask = locate_pooled(windows, channels, y_shape, TILE)
        pooled, argmax = tl.zeros_like(sums), tl.zeros_like(sums).to(tl.int32)
        for window_offset in tl.range(
            TILE.pool_size[0] * TILE.pool_size[1], loop_unroll_factor=TILE.unroll_factor
        ):
            coordinates = get_element_coordinates(windows[:, None], window_offset, y_shape, TILE)
            offsets, position_mask = locate_elements(coordinates, channels, y_shape)
            index = get_argmax_index(window_offset, width, TILE)
            if TAPS is not None:
                patches = load_element_patches(
                    input_ptr, in_channel_count, y_shape, windows, window_offset, TILE, TAPS
                )
                y = multiply_tiles(patches, weight.to(patches.dtype), None, PRECISION)
            else:
                y_ptrs = input_ptr + offsets
                y = tl.load(y_ptrs, mask=position_mask & channel_mask[None, :], other=0.0).to(tl.float32)
            is_maximum = (window_offset == 0) | (y * sign > pooled * sign) | (y != y)  # NaN propagates.
            pooled, argmax = tl.where(is_maximum, y, pooled), tl.where(is_maximum, index, argmax)
            if partials_ptr is not None:
                pivots = tl.where(counts == 0, y, pivots)
                deviations = tl.where(position_mask, y - pivots, 0.0)
                counts += position_mask.to(tl.float32)
                sums += deviations
                square_sums += deviations * deviations
        tl.store(pooled_ptr + pooled_offsets, pooled.to(pooled_ptr.dtype.element_ty), mask=pooled_mask)
        tl.store(
            argmax_indices_ptr + pooled_offsets,
            argmax.to(argmax_indices_ptr.dtype.element_ty),
            mask=pooled_mask,
        )
    if partials_ptr is not None:
        mean_deviations = sums / tl.maximum(counts, 1.0)
        moments = _merge_moments(
            counts + tl.zeros_like(sums), pivots + mean_deviations, square_sums - mean_deviations * sums
        )
        for i in tl.static_range(3):
            partial_ptrs = partials_ptr + (3 * chunk_index + i) * channel_count + channels
            tl.store(partial_ptrs, moments[i], mask=channel_mask)


@Kernel
@triton.jit(do_not_specialize=["chunk_count"])
def _statistics_kernel(
    partials_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    channel_count: tl.tensor,
    chunk_count: tl.tensor,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Merge the chunks' (count, mean, M2) into each channel's mean, and its biased variance M2 / count.

    Shapes: partials (chunk_count, 3, C); mean and variance (C,).
    Grid: one program per channel. BLOCK_CHUNKS covers all the chunks.
    """
    channel, chunks = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK_CHUNKS)[:, None]
    partial_ptrs, mask = partials_ptr + 3 * chunks * channel_count + channel[None, :], chunks < chunk_count
    moments = [tl.load(partial_ptrs + i * channel_count, mask=mask, other=0.0) for i in (0, 1, 2)]
    total_count, mean, m2 = _merge_moments(moments[0], moments[1], moments[2])
    tl.store(mean_ptr + channel, mean)
    tl.store(variance_ptr + channel, tl.where(m2 < 0, 0.0, m2) / total_count)


@Kernel
@triton.jit(do_not_specialize=_DYNAMIC_ARGUMENTS)
def _pool_stats_backward_kernel(
    input_ptr: tl.tensor,
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    batch_size: tl.tensor,
    in_channel_count: tl.tensor,
    channel_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    chunk_count: tl.tensor,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    BASIS: tl.constexpr,
    PRECISION: tl.constexpr,
    grad_pooled_ptr: tl.tensor,
    argmax_indices_ptr: tl.tensor,
    grad_mean_ptr: tl.tensor,
    grad_variance_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    inverse_count: tl.tensor,
    grad_y_ptr: tl.tensor,
    partials_ptr: tl.tensor,
) -> None:
    """Compute the gradient of y, with inverse_count = 1 / (N · H · W).

        grad_y = grad_pooled at each argmax + (grad_mean + 2 · grad_variance · (y − mean)) · inverse_count

    A fused convolution also accumulates grad_yᵀ · patches, the gradient of W̃, into `partials`.

    Shapes: as in `_pool_stats_kernel`; grad_mean, grad_variance and mean (C,), or all None; grad_y
        (N, C, H, W) or None; partials (chunk_count, C, C_in · tap_count) or None.
    Grid: as in `_pool_stats_kernel`.
    """
    y_shape = (batch_size, channel_count, height, width)
    sine_ptrs = (raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr)
    chunk_index, channels, weight = init_program(
        sine_ptrs, in_channel_count, channel_count, chunk_count, TILE, TAPS, BASIS
    )
    channel_mask = channels < channel_count
    if mean_ptr is not None:  # The statistics add intercept + slope · (y − mean) to grad_y.
        intercept = tl.load(grad_mean_ptr + channels, mask=channel_mask, other=0.0)[None, :] * inverse_count
        grad_variance = tl.load(grad_variance_ptr + channels, mask=channel_mask, other=0.0)[None, :]
        slope = grad_variance * (2 * inverse_count)
        mean = tl.load(mean_ptr + channels, mask=channel_mask, other=0.0)[None, :]
    accumulators = init_accumulators(TILE.block_n, TILE.block_k)
    for tile_index in range(chunk_index, get_tile_count(y_shape, TILE), chunk_count):
        windows = get_block_offsets(tile_index, TILE.block_m, TILE.index_dtype)
        pooled_offsets, pooled_mask = locate_pooled(windows, channels, y_shape, TILE)
        grad_pooled = tl.load(grad_pooled_ptr + pooled_offsets, mask=pooled_mask, other=0.0)
        argmax = tl.load(argmax_indices_ptr + pooled_offsets, mask=pooled_mask, other=0)
        for window_offset in tl.range(
            TILE.pool_size[0] * TILE.pool_size[1], loop_unroll_factor=TILE.unroll_factor
        ):
            coordinates = get_element_coordinates(windows[:, None], window_offset, y_shape, TILE)
            offsets, position_mask = locate_elements(coordinates, channels, y_shape)
            index = get_argmax_index(window_offset, width, TILE)
            grad_y = tl.where(argmax == index, grad_pooled.to(tl.float32), 0.0)
            if TAPS is not None:
                patches = load_element_patches(
                    input_ptr, in_channel_count, y_shape, windows, window_offset, TILE, TAPS
                )
            if mean_ptr is not None:
                if TAPS is not None:
                    y = multiply_tiles(patches, weight.to(patches.dtype), None, PRECISION)
                else:
                    y_ptrs = input_ptr + offsets
                    y = tl.load(y_ptrs, mask=position_mask & channel_mask[None, :], other=0.0).to(tl.float32)
                grad_y = tl.where(position_mask, grad_y + intercept + slope * (y - mean), 0.0)
            grad_y = grad_y.to(grad_pooled.dtype)
            if grad_y_ptr is not None:
                tl.store(grad_y_ptr + offsets, grad_y, position_mask & channel_mask[None, :])
            if TAPS is not None:
                accumulators = accumulate_gradients(
                    accumulators, grad_y, patches, HAS_BIAS=False, PRECISION=PRECISION
                )
    if TAPS is not None:
        columns = get_block_offsets(0, TILE.block_k, tl.int32)
        patch_size = in_channel_count * TAPS.tap_count
        store_partials(
            partials_ptr, accumulators, chunk_index, channels, columns, channel_count, patch_size, False
        )


def forward_with_conv(
    x: Tensor, sine_params: SineParams | None, norm_weight: Tensor, pool_config: PoolConfig, tf32: Tf32
) -> PoolStats:
    """Compute the pooled values and statistics of y = conv(x, W̃), or of y = x if `sine_params` is None."""
    config = get_launch_config(x, sine_params, pool_config, tf32)
    results, channel_count = pool_config.allocate_results(x, config.y_shape), config.y_shape[1]
    partials = None
    if pool_config.has_statistics:
        partials = x.new_empty((config.chunk_count, 3, channel_count), dtype=torch.float32)
    _pool_stats_kernel[config.grid](
        **config.arguments,
        norm_weight_ptr=norm_weight,
        pooled_ptr=results.values,
        argmax_indices_ptr=results.argmax_indices,
        partials_ptr=partials,
    )
    if pool_config.has_statistics:
        _statistics_kernel[(channel_count,)](
            partials_ptr=partials,
            mean_ptr=results.mean,
            variance_ptr=results.variance,
            channel_count=channel_count,
            chunk_count=config.chunk_count,
            BLOCK_CHUNKS=MAX_CHUNK_COUNT,
        )
    return results


def forward(y: Tensor, norm_weight: Tensor, pool_config: PoolConfig) -> PoolStats:
    """Compute the pooled values and statistics of `y`."""
    return forward_with_conv(y, None, norm_weight, pool_config, Tf32.OFF)


def _launch_backward(
    config: LaunchConfig,
    grad_pooled: Tensor,
    argmax_indices: Tensor,
    statistics_grads: StatisticsGrads | None,
    grad_y: Tensor | None,
    partials: Tensor | None,
) -> None:
    batch_size, _, height, width = config.y_shape
    _pool_stats_backward_kernel[config.grid](
        **config.arguments,
        grad_pooled_ptr=grad_pooled,
        argmax_indices_ptr=argmax_indices,
        grad_mean_ptr=None if statistics_grads is None else statistics_grads.grad_mean,
        grad_variance_ptr=None if statistics_grads is None else statistics_grads.grad_variance,
        mean_ptr=None if statistics_grads is None else statistics_grads.mean,
        inverse_count=1 / (batch_size * height * width),
        grad_y_ptr=grad_y,
        partials_ptr=partials,
    )


def backward(
    grad_pooled: Tensor,
    argmax_indices: Tensor,
    y: Tensor,
    statistics_grads: StatisticsGrads | None,
    pool_config: PoolConfig,
) -> Tensor:
    """Compute the gradient of `y`."""
    config = get_launch_config(y, None, pool_config, Tf32.OFF)
    grad_y = allocate_tensor(y, y.shape, channels_last=True)
    _launch_backward(config, grad_pooled, argmax_indices, statistics_grads, grad_y, partials=None)
    return grad_y


def backward_with_conv(
    grad_pooled: Tensor,
    argmax_indices: Tensor,
    x: Tensor,
    sine_params: SineParams,
    statistics_grads: StatisticsGrads | None,
    pool_config: PoolConfig,
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, ...]:
    """Compute the gradients of x, W, A, B and φ. Only `needs_input_grad` materializes grad_y and grad_x."""
    config = get_launch_config(x, sine_params, pool_config, tf32)
    partials = allocate_partials(config.chunk_count, sine_params.raw_weight)
    grad_y = allocate_tensor(x, config.y_shape, channels_last=True) if needs_input_grad else None
    _launch_backward(config, grad_pooled, argmax_indices, statistics_grads, grad_y, partials)
    conv_config = make_same_padding_config(sine_params.raw_weight.shape[2:])
    grad_x = (
        None if grad_y is None else conv.compute_input_gradient(grad_y, x, sine_params, conv_config, tf32)
    )
    *sine_grads, _ = compute_parameter_gradients(
        partials, config.chunk_count, channels_last=False, sine_params=sine_params, bias=None
    )
    return grad_x, *sine_grads
