"""The effective weight W̃ = A · basis(B · W + φ), and the gradients of W, A, B and φ.

W is the raw weight, viewed as a matrix with one row per output channel. The amplitude A, the frequency B and
the phase φ have one value per row. The basis function is evaluated in float32, whatever the tensors' dtypes.

Device functions take `sine_ptrs`, the pointers to (W, A, B, φ). None stands for A = 1, B = 1 or φ = 0.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.reduction import reduce_partials
from ...triton_utils.tiling import cdiv, get_block_size
from ...utils.layout import allocate_tensor, is_channels_last, to_contiguous
from ..params import SineParams


@triton.jit
def _load_or_default(
    parameter_ptr: tl.tensor, rows: tl.tensor, mask: tl.tensor, DEFAULT: tl.constexpr
) -> tl.tensor:
    if parameter_ptr is None:
        return DEFAULT
    else:
        return tl.load(parameter_ptr + rows, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_row_parameters(sine_ptrs: tl.tuple, rows: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Load (A, B, φ) of `rows` as float32."""
    amplitude = _load_or_default(sine_ptrs[1], rows, mask, 1.0)
    frequency = _load_or_default(sine_ptrs[2], rows, mask, 1.0)
    phase = _load_or_default(sine_ptrs[3], rows, mask, 0.0)
    return amplitude, frequency, phase


@triton.jit
def _compute_sine(argument: tl.tensor, QUARTER_TURNS: tl.constexpr) -> tl.tensor:
    """Return sin(argument + QUARTER_TURNS · π/2) without branches. `tl.sin` has a slow path per element.

    The range reduction splits π into three terms whose multiples are exact (Cody-Waite). The Taylor series is
    accurate to 6e-8 within ±π/2. Beyond 10⁷ float32 can't resolve the phase, and the result is only bounded
    by ±1.
    """
    rounding_constant = 12582912.0  # Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
    rounded = (argument * (1 / 3.141592653589793) + QUARTER_TURNS / 2) + rounding_constant
    half_turns = rounded - rounding_constant - QUARTER_TURNS / 2
    sign_bit = rounded.to(tl.int32, bitcast=True) << 31
    angle = (
        argument
        - half_turns * 3.140625
        - half_turns * 9.67502593994140625e-4
        - half_turns * 1.509957990978376e-7
    )
    angle = tl.where(tl.abs(angle) > 3, 0.0, angle)
    square = angle * angle
    series = -1 / 6 + square * (
        1 / 120 + square * (-1 / 5040 + square * (1 / 362880 - square * (1 / 39916800)))
    )
    reduced_sine = angle + angle * square * series
    return (reduced_sine.to(tl.int32, bitcast=True) ^ sign_bit).to(tl.float32, bitcast=True)


@triton.jit
def _evaluate_basis(argument: tl.tensor, BASIS: tl.constexpr) -> tl.tuple:
    """Return the basis function's value and derivative."""
    sine, cosine = _compute_sine(argument, 0), _compute_sine(argument, 1)
    if BASIS == "sin":
        return sine, cosine
    elif BASIS == "cos":
        return cosine, -sine
    else:
        return argument, 1.0


@triton.jit
def load_effective_weight(
    sine_ptrs: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    BASIS: tl.constexpr,
) -> tl.tensor:
    """Compute W̃[rows, columns] in float32, with zeros out of bounds. The indices broadcast."""
    mask = (rows < row_count) & (columns < column_count)
    raw_weight_ptrs = sine_ptrs[0] + rows.to(tl.int64) * column_count + columns
    raw_weight = tl.load(raw_weight_ptrs, mask=mask, other=0.0).to(tl.float32)
    amplitude, frequency, phase = load_row_parameters(sine_ptrs, rows, rows < row_count)
    return tl.where(mask, amplitude * _evaluate_basis(frequency * raw_weight + phase, BASIS)[0], 0.0)


@triton.jit
def compute_weight_gradients(
    row_parameters: tl.tuple, raw_weight: tl.tensor, grad_weight: tl.tensor, BASIS: tl.constexpr
) -> tl.tuple:
    """Apply the chain rule to `grad_weight`, the gradient of W̃. `row_parameters` is (A, B, φ).

    Returns:
        W̃, the gradient of W, and three tiles whose row sums are the gradients of A, B and φ.
    """
    amplitude, frequency, phase = row_parameters
    value, derivative = _evaluate_basis(frequency * raw_weight + phase, BASIS)
    grad_argument = grad_weight * amplitude * derivative
    weight, grad_raw_weight = amplitude * value, grad_argument * frequency
    return weight, grad_raw_weight, (grad_weight * value, grad_argument * raw_weight, grad_argument)


@triton.jit
def _transpose_columns(columns: tl.tensor, column_count: tl.tensor, inner_size: tl.tensor) -> tl.tensor:
    """Return where `columns` lie after a row, viewed as a matrix with `inner_size` columns, is transposed."""
    return columns % inner_size * (column_count // inner_size) + columns // inner_size


@Kernel
@triton.jit
def _weight_kernel(
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    inner_size: tl.tensor,
    BASIS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute weight[o, k] = A[o] · basis(B[o] · W[o, k] + φ[o]), in the dtype and layout of `weight`.

    Shapes: raw_weight and weight (row_count, column_count); amplitude, frequency and phase (row_count,) or
        None. `inner_size` converts between the two layouts: see `_get_inner_size`.
    Grid: one program per row and block of BLOCK_N columns.
    """
    block_count = tl.cdiv(column_count, BLOCK_N)
    row = tl.program_id(0) // block_count + tl.arange(0, 1)
    columns = tl.program_id(0) % block_count * BLOCK_N + tl.arange(0, BLOCK_N)
    sine_ptrs = (raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr)
    weight = load_effective_weight(sine_ptrs, row, columns, row_count, column_count, BASIS)
    row_ptr = weight_ptr + row.to(tl.int64) * column_count
    weight_ptrs = row_ptr + _transpose_columns(columns, column_count, inner_size)
    tl.store(weight_ptrs, weight, mask=columns < column_count)


@Kernel
@triton.jit(do_not_specialize=["chunk_count"])
def _weight_backward_kernel(
    partials_ptr: tl.tensor,
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    grad_raw_weight_ptr: tl.tensor,
    grad_amplitude_ptr: tl.tensor,
    grad_frequency_ptr: tl.tensor,
    grad_phase_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    chunk_count: tl.tensor,
    column_count: tl.tensor,
    inner_size: tl.tensor,
    BASIS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Reduce the partials of W̃'s gradient, and apply the chain rule.

    With [G | grad_bias] = Σ_c partials[c], θ = B · W + φ and grad_θ = G · A · basis′(θ):

        grad_W = grad_θ · B             grad_A = Σ_k G · basis(θ)
        grad_B = Σ_k grad_θ · W         grad_φ = Σ_k grad_θ

    Shapes: partials (chunk_count, row_count, column_count), with one more column if there is a bias;
        raw_weight and its gradient (row_count, column_count); all others (row_count,) or None.
    Grid: one program per row.
    """
    row = tl.program_id(0).to(tl.int64)
    row_stride = column_count + (grad_bias_ptr is not None)
    row_ptr = partials_ptr + row * row_stride
    chunk_stride = tl.num_programs(0).to(tl.int64) * row_stride
    row_parameters = load_row_parameters((raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr), row, True)
    grad_amplitude, grad_frequency, grad_phase = (tl.zeros((BLOCK_N,), tl.float32),) * 3
    for start in range(0, column_count, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        mask = columns < column_count
        partial_ptrs = row_ptr + _transpose_columns(columns, column_count, inner_size)
        grad_weight = reduce_partials(partial_ptrs, mask, chunk_count, chunk_stride, BLOCK_CHUNKS)
        raw_weight = tl.load(raw_weight_ptr + row * column_count + columns, mask=mask, other=0.0)
        _, grad_raw_weight, grad_terms = compute_weight_gradients(
            row_parameters, raw_weight.to(tl.float32), grad_weight, BASIS
        )
        tl.store(grad_raw_weight_ptr + row * column_count + columns, grad_raw_weight, mask=mask)
        grad_amplitude += grad_terms[0]
        grad_frequency += grad_terms[1]
        grad_phase += grad_terms[2]
    if grad_amplitude_ptr is not None:
        tl.store(grad_amplitude_ptr + row, tl.sum(grad_amplitude))
    if grad_frequency_ptr is not None:
        tl.store(grad_frequency_ptr + row, tl.sum(grad_frequency))
    if grad_phase_ptr is not None:
        tl.store(grad_phase_ptr + row, tl.sum(grad_phase))
    if grad_bias_ptr is not None:
        lane = tl.arange(0, 1)  # `reduce_partials` takes a vector of pointers.
        tl.store(
            grad_bias_ptr + row + lane,
            reduce_partials(
                row_ptr + column_count + lane, lane == 0, chunk_count, chunk_stride, BLOCK_CHUNKS
            ),
        )


def get_sine_arguments(sine_params: SineParams) -> dict[str, Any]:
    """Return the launch arguments that every kernel which evaluates W̃ takes."""
    return dict(
        raw_weight_ptr=sine_params.raw_weight,
        amplitude_ptr=sine_params.amplitude,
        frequency_ptr=sine_params.frequency,
        phase_ptr=sine_params.phase,
        BASIS=sine_params.basis,
    )


def allocate_parameter_gradients(sine_params: SineParams, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    """Allocate the gradients of W, A, B, φ and `bias`, with None for each absent parameter."""
    parameters = (*sine_params.tensors, bias)
    return tuple(None if parameter is None else torch.empty_like(parameter) for parameter in parameters)


def _get_inner_size(raw_weight: Tensor, channels_last: bool) -> int:
    """Return 1 if W is already in W̃'s layout, `channels_last`, or else the innermost extent of W's rows."""
    if is_channels_last(raw_weight) == channels_last:
        return 1
    return math.prod(raw_weight.shape[2:]) if channels_last else raw_weight.shape[1]


def forward(sine_params: SineParams, dtype: torch.dtype, channels_last: bool) -> Tensor:
    """Compute W̃ in the given dtype and layout."""
    raw_weight = sine_params.raw_weight
    config = get_device_properties(raw_weight).config
    weight = allocate_tensor(raw_weight, raw_weight.shape, channels_last, dtype)
    row_count, column_count = len(raw_weight), raw_weight.numel() // len(raw_weight)
    block_n = get_block_size(column_count, config.scale_tile(512))
    _weight_kernel[(row_count * cdiv(column_count, block_n),)](
        **get_sine_arguments(sine_params),
        weight_ptr=weight,
        row_count=row_count,
        column_count=column_count,
        inner_size=_get_inner_size(raw_weight, channels_last),
        BLOCK_N=block_n,
    )
    return weight


def compute_parameter_gradients(
    partials: Tensor, chunk_count: int, channels_last: bool, sine_params: SineParams, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Compute the gradients of W, A, B, φ and `bias` from `chunk_count` partials of W̃'s and the bias's.

    `channels_last` is the layout of W̃'s gradient in `partials`.
    """
    raw_weight = sine_params.raw_weight
    grads = allocate_parameter_gradients(sine_params, bias)
    grad_raw_weight, grad_amplitude, grad_frequency, grad_phase, grad_bias = grads
    row_count, column_count = len(raw_weight), raw_weight.numel() // len(raw_weight)
    _weight_backward_kernel[(row_count,)](
        partials_ptr=partials,
        **get_sine_arguments(sine_params),
        grad_raw_weight_ptr=grad_raw_weight,
        grad_amplitude_ptr=grad_amplitude,
        grad_frequency_ptr=grad_frequency,
        grad_phase_ptr=grad_phase,
        grad_bias_ptr=grad_bias,
        chunk_count=chunk_count,
        column_count=column_count,
        inner_size=_get_inner_size(raw_weight, channels_last),
        BLOCK_N=get_block_size(column_count, 1024 if chunk_count == 1 else 256),
        BLOCK_CHUNKS=1 if chunk_count == 1 else 32,
        num_warps=8,
    )
    return grads


def backward(grad_weight: Tensor, sine_params: SineParams) -> tuple[Tensor | None, ...]:
    """Compute the gradients of W, A, B and φ from `grad_weight`, the gradient of W̃."""
    get_device_properties(sine_params.raw_weight)  # Raises BackendError for an unsupported dtype or device.
    channels_last = is_channels_last(grad_weight)
    partials = to_contiguous(grad_weight, channels_last)
    return compute_parameter_gradients(
        partials, chunk_count=1, channels_last=channels_last, sine_params=sine_params, bias=None
    )[:4]
