"""Depthwise convolution, with the effective weight W̃ evaluated inside the kernel.

It has no matrix product, and accumulates in float32. In the equations, q(p, t) is the input position that
the output position p reads through the tap t.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import add_bias, assume_multiple_of, get_block_offsets, load_tile, store_tile
from ...triton_utils.reduction import allocate_partials
from ...triton_utils.tiling import cdiv, get_chunk_count, get_index_dtype, get_vector_width
from ...utils.layout import allocate_tensor
from ...utils.precision import Tf32
from ..params import ConvConfig, SineParams
from .conv_indexing import (
    DYNAMIC_ARGUMENTS,
    get_size_arguments,
    get_spatial_size,
    load_input_at_tap,
    load_output_at_tap,
    make_shape,
    make_taps,
    unravel_index,
)
from .weight import compute_parameter_gradients, get_sine_arguments, load_effective_weight

MAX_TAPS_PER_PROGRAM = 9  # Each tap's gradient needs an accumulator tile in registers.


@Kernel
@triton.jit(do_not_specialize=[*DYNAMIC_ARGUMENTS, "x_width"])
def _depthwise_kernel(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    chunk_count: tl.tensor,
    batch_size: tl.tensor,
    x_depth: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    y_depth: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    channel_count: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    BASIS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    """Compute the convolution or, if IS_BACKWARD, the gradient of its input.

        y[n, c, p] = Σ_t W̃[c, t] · x[n, c, q(p, t)] + bias[c]
        grad_x[n, c, q] = Σ W̃[c, t] · grad_y[n, c, p] over all (p, t) with q(p, t) = q

    Shapes: the input is x (N, C, *x_spatial) and the output y (N, C, *y_spatial), or grad_y and grad_x if
        IS_BACKWARD. raw_weight (C, tap_count); amplitude, frequency, phase and bias (C,) or None;
        scratch (program_count, tap_count, BLOCK_N).
    Grid: chunk_count · block_count programs. Each takes a block of BLOCK_N channels, and every
        `chunk_count`-th tile of BLOCK_M positions of the output.
    """
    x_shape = make_shape(batch_size, channel_count, (x_depth, x_height, x_width), TAPS)
    y_shape = make_shape(batch_size, channel_count, (y_depth, y_height, y_width), TAPS)
    block_count, lanes = tl.num_programs(0) // chunk_count, tl.arange(0, BLOCK_N)[None, :]
    channels = get_block_offsets(tl.program_id(0) % block_count, BLOCK_N, tl.int32)
    sine_ptrs = (raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr)

    # Workaround: Triton can't index a tile by a loop variable. So each program evaluates its block of W̃ once
    # into its own scratch buffer, which stays in the L1 cache.
    weight_ptrs = scratch_ptr + tl.program_id(0).to(tl.int64) * (TAPS.tap_count * BLOCK_N) + lanes
    for first_tap in range(0, TAPS.tap_count, 16):
        taps = first_tap + tl.arange(0, 16)[:, None]
        weight = load_effective_weight(
            sine_ptrs, channels[None, :], taps, channel_count, TAPS.tap_count, BASIS
        )
        tl.store(weight_ptrs + taps * BLOCK_N, weight, taps < TAPS.tap_count)
    tl.debug_barrier()

    output_shape = x_shape if IS_BACKWARD else y_shape
    spatial_size = assume_multiple_of(get_spatial_size(output_shape, INDEX_DTYPE), VECTOR_WIDTH)
    chunk_index, position_count = tl.program_id(0) // block_count, batch_size * spatial_size
    for tile_index in range(chunk_index, tl.cdiv(position_count, BLOCK_M), chunk_count):
        positions = get_block_offsets(tile_index, BLOCK_M, INDEX_DTYPE)
        coordinates = unravel_index(positions[:, None], output_shape)
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for tap in tl.range(TAPS.tap_count, loop_unroll_factor=min(TAPS.kernel_size[-1], 7)):
            if IS_BACKWARD:
                inputs = load_output_at_tap(
                    input_ptr, y_shape, coordinates, channels[None, :], tap, TAPS, CHANNELS_LAST
                )
            else:
                inputs = load_input_at_tap(
                    input_ptr, x_shape, coordinates, channels[None, :], tap, TAPS, CHANNELS_LAST
                )
            accumulator += inputs.to(tl.float32) * tl.load(weight_ptrs + tap * BLOCK_N)
        accumulator = add_bias(accumulator, bias_ptr, channels, channel_count)
        matrix_shape = (position_count, channel_count, spatial_size)
        store_tile(output_ptr, accumulator, positions, channels, matrix_shape, CHANNELS_LAST)


@Kernel
@triton.jit(do_not_specialize=[*DYNAMIC_ARGUMENTS, "x_width"])
def _depthwise_weight_kernel(
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    chunk_count: tl.tensor,
    batch_size: tl.tensor,
    x_depth: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    y_depth: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    channel_count: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    TAPS_PER_PROGRAM: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> None:
    """Compute partials[i, c, t] = Σ grad_y[n, c, p] · x[n, c, q(p, t)] over the positions (n, p) of chunk i.

    Shapes: grad_y (N, C, *y_spatial); x (N, C, *x_spatial); partials (chunk_count, C, tap_count), with one
        more column for Σ grad_y[n, c, p] if HAS_BIAS.
    Grid: chunk_count · block_count · tap_group_count programs. Each takes TAPS_PER_PROGRAM taps of a block of
        BLOCK_N channels, and every `chunk_count`-th tile of BLOCK_M positions.
    """
    x_shape = make_shape(batch_size, channel_count, (x_depth, x_height, x_width), TAPS)
    y_shape = make_shape(batch_size, channel_count, (y_depth, y_height, y_width), TAPS)
    program_id = tl.program_id(0)
    tap_group_count, block_count = tl.cdiv(TAPS.tap_count, TAPS_PER_PROGRAM), tl.cdiv(channel_count, BLOCK_N)
    first_tap = program_id % tap_group_count * TAPS_PER_PROGRAM
    chunk_index = program_id // (tap_group_count * block_count)
    channels = get_block_offsets(program_id // tap_group_count % block_count, BLOCK_N, tl.int32)
    spatial_size = assume_multiple_of(get_spatial_size(y_shape, INDEX_DTYPE), VECTOR_WIDTH)
    grad_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    grad_taps = (grad_bias,) * TAPS_PER_PROGRAM
    position_count = batch_size * spatial_size
    for tile_index in range(chunk_index, tl.cdiv(position_count, BLOCK_M), chunk_count):
        positions = get_block_offsets(tile_index, BLOCK_M, INDEX_DTYPE)
        coordinates = unravel_index(positions[:, None], y_shape)
        matrix_shape = (position_count, channel_count, spatial_size)
        grad_y = load_tile(grad_y_ptr, positions, channels, matrix_shape, CHANNELS_LAST).to(tl.float32)
        updated_grad_taps: tl.tuple = ()
        for i in tl.static_range(TAPS_PER_PROGRAM):
            x = load_input_at_tap(
                x_ptr, x_shape, coordinates, channels[None, :], first_tap + i, TAPS, CHANNELS_LAST
            )
            updated_grad_taps += (grad_taps[i] + grad_y * x.to(tl.float32),)
        grad_taps, grad_bias = updated_grad_taps, grad_bias + grad_y
    row_ptrs = partials_ptr + (chunk_index.to(tl.int64) * channel_count + channels) * (
        TAPS.tap_count + HAS_BIAS
    )
    # Workaround: Triton 3.9's interpreter rejects a mask that combines a tile with a comparison of scalars,
    # so `tl.where` folds each comparison into the bound.
    for i in tl.static_range(TAPS_PER_PROGRAM):
        tap_ptrs, tap_sums = row_ptrs + first_tap + i, tl.sum(grad_taps[i], 0)
        tap_mask = channels < tl.where(first_tap + i < TAPS.tap_count, channel_count, 0)
        tl.store(tap_ptrs, tap_sums, mask=tap_mask)
    if HAS_BIAS:  # Only the first group of taps stores it.
        bias_ptrs, bias_sums = row_ptrs + TAPS.tap_count, tl.sum(grad_bias, 0)
        tl.store(bias_ptrs, bias_sums, mask=channels < tl.where(first_tap == 0, channel_count, 0))


class _LaunchConfig(NamedTuple):
    """The partition of the work, and the launch arguments that both kernels take."""

    chunk_count: int
    block_count: int
    block_n: int
    arguments: dict[str, Any]


def _get_launch_config(
    x: Tensor, y: Tensor, tiled: Tensor, raw_weight: Tensor, conv_config: ConvConfig, tap_group_count: int
) -> _LaunchConfig:
    """Configure a launch that loops over the positions of `tiled`, which is either `x` or `y`."""
    channel_count, channels_last = x.shape[1], conv_config.channels_last
    if channels_last:
        power_of_two_divisor = channel_count & -channel_count
        block_n = min(64, triton.next_power_of_2(channel_count), max(16, power_of_two_divisor))
    else:
        block_n = 1
    device_properties = get_device_properties(x)
    block_m = device_properties.config.scale_tile((1024 if channels_last else 512) // block_n)
    tile_count, block_count = cdiv(tiled.numel() // channel_count, block_m), cdiv(channel_count, block_n)
    chunk_count = get_chunk_count(
        device_properties, tile_count, block_count * tap_group_count, programs_per_sm=8
    )
    arguments = dict(
        chunk_count=chunk_count,
        **get_size_arguments(x, y),
        channel_count=channel_count,
        VECTOR_WIDTH=get_vector_width(math.prod(tiled.shape[2:])),
        TAPS=make_taps(raw_weight.shape[2:], conv_config),
        CHANNELS_LAST=channels_last,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX_DTYPE=get_index_dtype(x, y),
    )
    return _LaunchConfig(chunk_count, block_count, block_n, arguments)


def _launch_depthwise(
    x: Tensor,
    y: Tensor,
    sine_params: SineParams,
    bias: Tensor | None,
    conv_config: ConvConfig,
    *,
    is_backward: bool,
) -> None:
    """Compute `y` from `x`. If `is_backward`, they hold grad_y and grad_x, and `x` is computed from `y`."""
    input_tensor, output_tensor = (y, x) if is_backward else (x, y)
    raw_weight = sine_params.raw_weight
    config = _get_launch_config(x, y, output_tensor, raw_weight, conv_config, tap_group_count=1)
    program_count = config.chunk_count * config.block_count
    scratch = x.new_empty(program_count * config.block_n * raw_weight[0].numel(), dtype=torch.float32)
    _depthwise_kernel[(program_count,)](
        input_ptr=input_tensor,
        output_ptr=output_tensor,
        **get_sine_arguments(sine_params),
        bias_ptr=bias,
        scratch_ptr=scratch,
        **config.arguments,
        IS_BACKWARD=is_backward,
        num_stages=1,
    )


def forward(
    x: Tensor, sine_params: SineParams, bias: Tensor | None, conv_config: ConvConfig, tf32: Tf32
) -> Tensor:
    """Compute y = conv(x, W̃) + bias, with one group per channel. `tf32` has no effect."""
    output_shape = conv_config.get_output_shape(x.shape, sine_params.raw_weight.shape)
    y = allocate_tensor(x, output_shape, conv_config.channels_last)
    _launch_depthwise(x, y, sine_params, bias, conv_config, is_backward=False)
    return y


def backward(
    grad_y: Tensor,
    x: Tensor,
    sine_params: SineParams,
    bias: Tensor | None,
    conv_config: ConvConfig,
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, ...]:
    """Compute the gradients of x, W, A, B, φ and `bias`. x's is None unless `needs_input_grad`."""
    raw_weight = sine_params.raw_weight
    tap_count = math.prod(raw_weight.shape[2:])
    tap_group_count = cdiv(tap_count, MAX_TAPS_PER_PROGRAM)
    taps_per_program = cdiv(tap_count, tap_group_count)
    config = _get_launch_config(x, grad_y, grad_y, raw_weight, conv_config, tap_group_count)
    partials = allocate_partials(config.chunk_count, raw_weight, bias)
    _depthwise_weight_kernel[(config.chunk_count * config.block_count * cdiv(tap_count, taps_per_program),)](
        grad_y_ptr=grad_y,
        x_ptr=x,
        partials_ptr=partials,
        **config.arguments,
        TAPS_PER_PROGRAM=taps_per_program,
        HAS_BIAS=bias is not None,
        num_stages=1,
    )
    grad_x = None
    if needs_input_grad:
        grad_x = allocate_tensor(x, x.shape, conv_config.channels_last)
        _launch_depthwise(grad_x, grad_y, sine_params, None, conv_config, is_backward=True)
    return grad_x, *compute_parameter_gradients(
        partials, config.chunk_count, channels_last=False, sine_params=sine_params, bias=bias
    )
