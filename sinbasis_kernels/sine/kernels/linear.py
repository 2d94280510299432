"""A linear layer on a small batch, with the effective weight W̃ evaluated inside the kernel.

The layer is bound by the memory traffic of the raw weight W. The forward pass reads W once. The backward pass
reads W once and writes its gradient.

Shapes are written with N = batch_size, O = out_feature_count and I = in_feature_count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import add_bias, get_block_offsets, load_block, multiply_tiles, store_block
from ...triton_utils.reduction import GradientReduction, allocate_partials, reduce_partials
from ...triton_utils.tiling import cdiv, get_block_size, get_chunk_count, get_dot_precision
from ...utils.precision import Tf32
from ..params import SineParams
from .weight import (
    allocate_parameter_gradients,
    compute_weight_gradients,
    get_sine_arguments,
    load_effective_weight,
    load_row_parameters,
)


@Kernel
@triton.jit(do_not_specialize=["batch_size"])
def _linear_kernel(
    x_ptr: tl.tensor,
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    batch_size: tl.tensor,
    out_feature_count: tl.tensor,
    in_feature_count: tl.tensor,
    BASIS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute y[n, o] = Σ_k W̃[o, k] · x[n, k] + bias[o].

    Shapes: x (N, I); raw_weight (O, I); amplitude, frequency, phase and bias (O,) or None; y (N, O).
    Grid: one program per BLOCK_N output features, which loops over blocks of BLOCK_K input features.
        BLOCK_M covers the whole batch.
    """
    samples = tl.arange(0, BLOCK_M).to(tl.int64)
    rows = get_block_offsets(tl.program_id(0), BLOCK_N, tl.int32)
    sine_ptrs = (raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block_index in range(tl.cdiv(in_feature_count, BLOCK_K)):
        columns = get_block_offsets(block_index, BLOCK_K, tl.int32)
        weight = load_effective_weight(
            sine_ptrs, rows[None, :], columns[:, None], out_feature_count, in_feature_count, BASIS
        )
        x = load_block(x_ptr, samples[:, None], columns[None, :], batch_size, in_feature_count)
        accumulator = multiply_tiles(x, weight.to(x.dtype), accumulator, PRECISION)
    y = add_bias(accumulator, bias_ptr, rows, out_feature_count)
    store_block(y_ptr, y, samples[:, None], rows[None, :], batch_size, out_feature_count)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "chunk_count"])
def _linear_backward_kernel(
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    grad_raw_weight_ptr: tl.tensor,
    row_partials_ptr: tl.tensor,
    x_partials_ptr: tl.tensor,
    batch_size: tl.tensor,
    out_feature_count: tl.tensor,
    in_feature_count: tl.tensor,
    chunk_count: tl.tensor,
    BASIS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute grad_W̃ = grad_yᵀ · x and grad_x = grad_y · W̃, and apply the chain rule to grad_W̃.

    The gradient of W is stored directly. Those of A, B and φ go to `row_partials`, and x's to `x_partials`.

    Shapes: grad_y (N, O); x (N, I); raw_weight and its gradient (O, I); amplitude, frequency and phase (O,)
        or None; row_partials (block_count, 3, O) or None; x_partials (chunk_count, N, I) or None.
    Grid: chunk_count · block_count programs. Each takes a block of BLOCK_K columns of W, and every
        `chunk_count`-th tile of BLOCK_N rows. BLOCK_M covers the whole batch.
    """
    block_count = tl.num_programs(0) // chunk_count
    block_index, chunk_index = tl.program_id(0) % block_count, (tl.program_id(0) // block_count).to(tl.int64)
    samples = tl.arange(0, BLOCK_M).to(tl.int64)
    columns = get_block_offsets(block_index, BLOCK_K, tl.int32)[None, :]
    sine_ptrs = (raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr)
    x = load_block(x_ptr, samples[:, None], columns, batch_size, in_feature_count)
    grad_x = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for tile_index in range(chunk_index, tl.cdiv(out_feature_count, BLOCK_N), chunk_count):
        rows = get_block_offsets(tile_index, BLOCK_N, tl.int64)
        grad_y = load_block(grad_y_ptr, samples[:, None], rows[None, :], batch_size, out_feature_count)
        raw_weight = load_block(raw_weight_ptr, rows[:, None], columns, out_feature_count, in_feature_count)
        raw_weight = raw_weight.to(tl.float32)
        grad_weight = multiply_tiles(tl.trans(grad_y), x, None, PRECISION)
        row_parameters = load_row_parameters(sine_ptrs, rows[:, None], rows[:, None] < out_feature_count)
        weight, grad_raw_weight, grad_terms = compute_weight_gradients(
            row_parameters, raw_weight, grad_weight, BASIS
        )
        store_block(
            grad_raw_weight_ptr, grad_raw_weight, rows[:, None], columns, out_feature_count, in_feature_count
        )
        if row_partials_ptr is not None:
            for i in tl.static_range(3):
                partial_ptr = row_partials_ptr + (3 * block_index + i).to(tl.int64) * out_feature_count
                tl.store(partial_ptr + rows, tl.sum(grad_terms[i], 1), rows < out_feature_count)
        if x_partials_ptr is not None:
            grad_x = multiply_tiles(grad_y, weight.to(grad_y.dtype), grad_x, PRECISION)
    if x_partials_ptr is not None:
        chunk_ptr = x_partials_ptr + chunk_index * batch_size * in_feature_count
        store_block(chunk_ptr, grad_x, samples[:, None], columns, batch_size, in_feature_count)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "block_count"])
def _row_sums_kernel(
    row_partials_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_amplitude_ptr: tl.tensor,
    grad_frequency_ptr: tl.tensor,
    grad_phase_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    batch_size: tl.tensor,
    row_count: tl.tensor,
    block_count: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute (grad_A, grad_B, grad_φ) = Σ_b row_partials[b] and grad_bias = Σ_n grad_y[n].

    Shapes: row_partials (block_count, 3, row_count) or None; grad_y (N, row_count); each gradient
        (row_count,) or None.
    Grid: one program per BLOCK_N rows of W.
    """
    rows = get_block_offsets(tl.program_id(0), BLOCK_N, tl.int64)
    if grad_amplitude_ptr is not None:
        tl.store(
            grad_amplitude_ptr + rows,
            reduce_partials(row_partials_ptr + rows, rows < row_count, block_count, 3 * row_count, 32),
            rows < row_count,
        )
    if grad_frequency_ptr is not None:
        tl.store(
            grad_frequency_ptr + rows,
            reduce_partials(
                row_partials_ptr + row_count + rows, rows < row_count, block_count, 3 * row_count, 32
            ),
            rows < row_count,
        )
    if grad_phase_ptr is not None:
        tl.store(
            grad_phase_ptr + rows,
            reduce_partials(
                row_partials_ptr + 2 * row_count + rows, rows < row_count, block_count, 3 * row_count, 32
            ),
            rows < row_count,
        )
    if grad_bias_ptr is not None:
        tl.store(
            grad_bias_ptr + rows,
            reduce_partials(grad_y_ptr + rows, rows < row_count, batch_size, row_count, 32),
            rows < row_count,
        )


def forward(x: Tensor, sine_params: SineParams, bias: Tensor | None, tf32: Tf32) -> Tensor:
    """Compute y = x · W̃ᵀ + bias for `x` of the shape (N, I)."""
    config = get_device_properties(x).config
    (out_feature_count, in_feature_count), batch_size = sine_params.raw_weight.shape, len(x)
    y = x.new_empty((batch_size, out_feature_count))
    block_n, max_block_k = 16, config.scale_tile(128 if batch_size <= 32 and x.element_size() == 2 else 64)
    _linear_kernel[(cdiv(out_feature_count, block_n),)](
        x_ptr=x,
        **get_sine_arguments(sine_params),
        bias_ptr=bias,
        y_ptr=y,
        batch_size=batch_size,
        out_feature_count=out_feature_count,
        in_feature_count=in_feature_count,
        BLOCK_M=get_block_size(batch_size),
        BLOCK_N=block_n,
        BLOCK_K=get_block_size(in_feature_count, max_block_k),
        PRECISION=get_dot_precision(x, tf32),
        num_warps=config.scale_warps(4),
        num_stages=4,
        maxnreg=MAX_REGISTERS,
    )
    return y


def backward(
    grad_y: Tensor,
    x: Tensor,
    sine_params: SineParams,
    bias: Tensor | None,
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, ...]:
    """Compute the gradients of x, W, A, B, φ and `bias`. x's is None unless `needs_input_grad`."""
    (out_feature_count, in_feature_count), batch_size = sine_params.raw_weight.shape, len(x)
    grads = allocate_parameter_gradients(sine_params, bias)
    grad_raw_weight, grad_amplitude, grad_frequency, grad_phase, grad_bias = grads
    device_properties = get_device_properties(x)
    has_register_pressure = batch_size > 32 and not device_properties.uses_wgmma
    block_n = device_properties.config.scale_tile(32)
    block_k = get_block_size(in_feature_count, (64 if has_register_pressure else 128) // x.element_size())
    tile_count, block_count = cdiv(out_feature_count, block_n), cdiv(in_feature_count, block_k)
    chunk_count = get_chunk_count(device_properties, tile_count, block_count, programs_per_sm=4)
    is_tunable = any(grad is not None for grad in (grad_amplitude, grad_frequency, grad_phase))
    row_partials = (
        x.new_empty((block_count, 3, out_feature_count), dtype=torch.float32) if is_tunable else None
    )
    x_partials = allocate_partials(chunk_count, x) if needs_input_grad else None
    _linear_backward_kernel[(chunk_count * block_count,)](
        grad_y_ptr=grad_y,
        x_ptr=x,
        **get_sine_arguments(sine_params),
        grad_raw_weight_ptr=grad_raw_weight,
        row_partials_ptr=row_partials,
        x_partials_ptr=x_partials,
        batch_size=batch_size,
        out_feature_count=out_feature_count,
        in_feature_count=in_feature_count,
        chunk_count=chunk_count,
        BLOCK_M=get_block_size(batch_size),
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        PRECISION=get_dot_precision(x, tf32),
        num_warps=device_properties.config.scale_warps(
            8 if batch_size > 32 and device_properties.uses_wgmma else 4
        ),
        num_stages=3,
        maxnreg=MAX_REGISTERS,
    )
    if is_tunable or bias is not None:
        _row_sums_kernel[(tile_count,)](
            row_partials_ptr=row_partials,
            grad_y_ptr=grad_y,
            grad_amplitude_ptr=grad_amplitude,
            grad_frequency_ptr=grad_frequency,
            grad_phase_ptr=grad_phase,
            grad_bias_ptr=grad_bias,
            batch_size=batch_size,
            row_count=out_feature_count,
            block_count=block_count,
            BLOCK_N=block_n,
            maxnreg=MAX_REGISTERS,
        )
    grad_x = None if x_partials is None else GradientReduction.allocate(x_partials, x).reduce().weight
    return grad_x, *grads
