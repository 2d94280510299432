"""Device functions that evaluate a frequency response T, and the gradient of its parameters.

T has one of two sources. The resolvent is evaluated from a row of FIELD_COUNT packed mode parameters:

    T(ω) = amplitude · exp(i · phase) / D(ω)
    D(ω) = damping + diffusion · (|ω|² − ω∥²) + i · (ω∥ − frequency),   ω∥ = ω · direction

A table (IS_TABLE, with FIELD_COUNT = 0) holds `rfftn`'s half spectrum. As a filter on the full spectrum,
it is zero on the other half and doubled between DC and Nyquist, so that the real part of the result equals
the output of `irfftn`.

A complex value is a (real, imaginary) tuple. A frequency `k` is a tuple of broadcastable integer tensors,
one for each axis.
"""

import math
from typing import TypedDict

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.launch import Kernel
from ...triton_utils.reduction import reduce_partials
from .. import modes
from ..params import SpectralCoreArgs

LOG_LIMIT = tl.constexpr(modes.LOG_LIMIT)
MIN_SQUARED_NORM = tl.constexpr(modes.MIN_DIRECTION_NORM**2)
TWO_PI = tl.constexpr(2 * math.pi)


@triton.jit
def complex_multiply(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Return the complex product a · b."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def _compute_inner_product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    result = a[0] * b[0]
    for i in tl.static_range(1, len(a)):
        result += a[i] * b[i]
    return result


@triton.jit
def _load_field(mode_ptr: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(mode_ptr + FIELD).to(tl.float32)


@triton.jit
def _decode_positive(stored: tl.tensor, LOG_PARAMETERIZED: tl.constexpr) -> tl.tuple:
    """Return the damping or diffusion that `stored` encodes, and its derivative with respect to `stored`."""
    if LOG_PARAMETERIZED:
        is_unclamped = ~(tl.abs(stored) > LOG_LIMIT)  # true for NaN, which must propagate
        value = tl.exp(tl.where(is_unclamped, stored, tl.where(stored > 0, LOG_LIMIT, -LOG_LIMIT)))
        return value, tl.where(is_unclamped, value, 0.0)
    else:
        return stored, 1.0


@triton.jit
def _load_direction(mode_ptr: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """Return the unit direction, and the norm that the stored direction was divided by."""
    stored = [_load_field(mode_ptr, field) for field in (4, 5, 6)[:RANK]]
    squared_norm = _compute_inner_product(stored, stored)
    norm = tl.sqrt_rn(tl.where(squared_norm > MIN_SQUARED_NORM, squared_norm, 1.0))
    return [component / norm for component in stored], norm


@triton.jit
def load_mode(
    filters_ptr: tl.tensor,
    mode_index: tl.tensor,
    RANK: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
    LOG_PARAMETERIZED: tl.constexpr,
) -> tl.tuple:
    """Load (gain, damping, frequency, diffusion, direction) at `mode_index`, a scalar or a tile.

    For a table, load nothing and return (filters_ptr, mode_index).
    """
    if FIELD_COUNT == 0:
        return filters_ptr, mode_index
    else:
        mode_ptr = filters_ptr + mode_index * FIELD_COUNT
        amplitude, phase = _load_field(mode_ptr, 0), _load_field(mode_ptr, 1)
        gain = (amplitude * tl.cos(phase), amplitude * tl.sin(phase))
        diffusion = (
            _decode_positive(_load_field(mode_ptr, 4 + RANK), LOG_PARAMETERIZED)[0]
            if FIELD_COUNT > 4 + RANK
            else 0.0
        )
        damping, frequency = (
            _decode_positive(_load_field(mode_ptr, 2), LOG_PARAMETERIZED)[0],
            _load_field(mode_ptr, 3),
        )
        return gain, damping, frequency, diffusion, _load_direction(mode_ptr, RANK)[0]


@triton.jit
def bind_to_grid(
    mode: tl.tuple,
    fft_size: tl.tuple,
    spacing_ptr: tl.tensor,
    spacing_row: tl.tensor,
    partials_ptr: tl.tensor,
    partials_index: tl.tensor,
    mask: tl.tensor,
    IS_TABLE: tl.constexpr,
) -> tl.tuple:
    """Bind the result of `load_mode` to a frequency grid. Return the `response` that other functions take.

    For the resolvent, `response` is (mode, omega_steps), computed from `spacing_row` of the spacing.
    For a table, it is (table_ptr, fft_size, grad_table_ptr, mask): `add_moments` stores the table's gradient
    in table `partials_index` of the partials, where `mask` is true.
    """
    if IS_TABLE:
        filters_ptr, mode_index = mode
        element_count = tl.cast(fft_size[-1] // 2 + 1, tl.int64) * 2
        for axis in tl.static_range(len(fft_size) - 1):
            element_count *= fft_size[axis]
        table_ptr = filters_ptr + mode_index * element_count
        grad_table_ptr = table_ptr if partials_ptr is None else partials_ptr + partials_index * element_count
        return table_ptr, fft_size, grad_table_ptr, mask
    else:
        omega_steps: tl.tuple = ()
        for axis in tl.static_range(len(fft_size)):
            spacing = (
                1.0 if spacing_ptr is None else tl.load(spacing_ptr + spacing_row * len(fft_size) + axis)
            )
            omega_steps += (TWO_PI / (fft_size[axis] * spacing),)
        return mode, omega_steps


@triton.jit
def match_dot_layout(k: tl.tuple, dot_result: tl.tensor, IS_TABLE: tl.constexpr) -> tl.tuple:
    """Return `k` unchanged in value, in the register layout of `dot_result`.

    Compiler workaround: Triton gives a tensor that depends on no `tl.dot` a layout of its own, and would
    convert the resolvent to the dot's layout through shared memory. Adding a zero that is derived from
    `dot_result` propagates its layout to `k`, and LLVM then folds the zero.
    """
    zero = 0 if IS_TABLE else (dot_result.to(tl.uint32, bitcast=True) >> 16 >> 16).to(tl.int32)
    result: tl.tuple = ()
    for i in tl.static_range(len(k)):
        result += (k[i] + zero,)
    return result


@triton.jit
def _locate_table_entries(fft_size: tl.tuple, k: tl.tuple) -> tl.tuple:
    """Return the offsets of `k` in a table, the mask of the stored frequencies, and each entry's weight."""
    index, mask = 0, (k[-1] < fft_size[-1]) & ((k[-1] >= 0) | (-2 * k[-1] == fft_size[-1]))
    for axis in tl.static_range(len(k) - 1):
        index = index * fft_size[axis] + tl.where(k[axis] < 0, k[axis] + fft_size[axis], k[axis])
        mask &= k[axis] < fft_size[axis]
    return 2 * (index * (fft_size[-1] // 2 + 1) + tl.abs(k[-1])), mask, tl.where(k[-1] > 0, 2.0, 1.0)


@triton.jit
def _append_complex_axis(real_ptr: tl.tensor) -> tl.tensor:
    """Return pointers to (real, imaginary) along a new last axis, so that one access covers both."""
    return tl.expand_dims(real_ptr, -1) + tl.arange(0, 2)


@triton.jit
def _evaluate_resolvent(response: tl.tuple, k: tl.tuple) -> tl.tuple:
    """Return 1 / D(ω), ω, ω∥ and |ω|² − ω∥² at frequency `k`."""
    mode, omega_steps = response
    _, damping, frequency, diffusion, direction = mode
    omega = [k[i] * omega_steps[i] for i in (0, 1, 2)[: len(k)]]
    # |ω|² − ω∥² is expanded into diagonal and cross terms, so an axis-aligned direction has no cancellation.
    diagonal = [omega[i] * omega[i] * (1 - direction[i] * direction[i]) for i in (0, 1, 2)[: len(k)]]
    omega_parallel, omega_perp_squared = omega[len(k) - 1] * direction[len(k) - 1], diagonal[len(k) - 1]
    for i in tl.static_range(len(k) - 2, -1, -1):
        projection = omega[i] * direction[i]
        omega_parallel, omega_perp_squared = (
            omega_parallel + projection,
            omega_perp_squared + diagonal[i] - 2 * projection * omega_parallel,
        )
    real, minus_imaginary = damping + diffusion * omega_perp_squared, frequency - omega_parallel
    inverse_magnitude = tl.rsqrt(real * real + minus_imaginary * minus_imaginary)  # cheaper than a division
    scale = inverse_magnitude * inverse_magnitude
    return (real * scale, minus_imaginary * scale), omega, omega_parallel, omega_perp_squared


@triton.jit
def evaluate_response(response: tl.tuple, k: tl.tuple, IS_TABLE: tl.constexpr) -> tl.tuple:
    """Return the complex value T(k)."""
    if IS_TABLE:
        table_ptr, fft_size = response[:2]
        offsets, mask, weight = _locate_table_entries(fft_size, k)
        entries = tl.load(_append_complex_axis(table_ptr + offsets), tl.expand_dims(mask, -1), other=0.0)
        real, imaginary = tl.split(entries)
        return real.to(tl.float32) * weight, imaginary.to(tl.float32) * weight
    else:
        gain = response[0][0]
        return complex_multiply(gain, _evaluate_resolvent(response, k)[0])


@triton.jit
def get_dc_gain(response: tl.tuple, RANK: tl.constexpr, IS_TABLE: tl.constexpr) -> tl.tensor:
    """Return real(T(0)), the factor that the filter applies to a constant input."""
    if IS_TABLE:
        table_ptr = response[0]
        return tl.load(table_ptr).to(tl.float32)
    else:
        return evaluate_response(response, (tl.zeros((), tl.int32),) * RANK, IS_TABLE)[0]


@triton.jit
def add_moments(
    moments: tl.tuple, response: tl.tuple, k: tl.tuple, cross_spectrum: tl.tuple, IS_TABLE: tl.constexpr
) -> tl.tuple:
    """Add the terms whose sums over k give the gradient of L = Σ real(T(k) · cross_spectrum(k)).

    The 5 + rank `moments` are the real and imaginary parts of cross_spectrum / D, then the derivatives of L
    with respect to damping, frequency, diffusion and each component of the unit direction.
    For a table, store the gradient directly and return `moments` unchanged.
    """
    if IS_TABLE:
        _, fft_size, grad_table_ptr, table_mask = response
        offsets, mask, weight = _locate_table_entries(fft_size, k)
        grad_entries = tl.join(cross_spectrum[0] * weight, -cross_spectrum[1] * weight)
        grad_entries_ptr = _append_complex_axis(grad_table_ptr + offsets)
        tl.store(grad_entries_ptr, grad_entries, mask=tl.expand_dims(mask & table_mask, -1))
        return moments
    else:
        gain, _, _, diffusion, _ = response[0]
        resolvent, omega, omega_parallel, omega_perp_squared = _evaluate_resolvent(response, k)
        ratio = complex_multiply(resolvent, cross_spectrum)
        sensitivity = complex_multiply(complex_multiply(gain, resolvent), ratio)  # dL = −real(this · dD)
        grad_omega_parallel = 2 * diffusion * omega_parallel * sensitivity[0] + sensitivity[1]
        result: tl.tuple = (
            moments[0] + ratio[0],
            moments[1] + ratio[1],
            moments[2] - sensitivity[0],
            moments[3] - sensitivity[1],
            moments[4] - sensitivity[0] * omega_perp_squared,
        )
        for axis in tl.static_range(len(k)):
            result += (moments[5 + axis] + grad_omega_parallel * omega[axis],)
        return result


@triton.jit
def init_moments(SHAPE: tl.constexpr, RANK: tl.constexpr, IS_TABLE: tl.constexpr) -> tl.tuple:
    """Return zeroed accumulators for `add_moments`. A table gets one, as a placeholder."""
    return (tl.zeros(SHAPE, tl.float32),) * (1 if IS_TABLE else 5 + RANK)


@triton.jit
def store_moments(
    partials_ptr: tl.tensor, row: tl.tensor, moments: tl.tuple, mask: tl.tensor, IS_TABLE: tl.constexpr
) -> None:
    """Sum each moment over its last axis, and store the sums in `row` of the (rows, 8) partials."""
    if not IS_TABLE:
        for i in tl.static_range(len(moments)):
            tl.store(partials_ptr + tl.cast(row, tl.int64) * 8 + i, tl.sum(moments[i], -1), mask=mask)


@Kernel
@triton.jit(do_not_specialize=["chunk_count"])
def _gradient_kernel(
    partials_ptr: tl.tensor,
    modes_ptr: tl.tensor,
    grad_modes_ptr: tl.tensor,
    chunk_count: tl.tensor,
    RANK: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
    LOG_PARAMETERIZED: tl.constexpr,
) -> None:
    """grad_modes[m] = J(modes[m])ᵀ · Σ partials[c, m], summed over the chunks c.

    J is the Jacobian of the gain, damping, frequency, diffusion and unit direction with respect to the
    packed parameters.

    Shapes: partials is (chunk_count, M, 8), in the order of `add_moments`. modes and grad_modes are
    (M, FIELD_COUNT).

    Grid: (M,), one program for each mode.
    """
    mode_index, offsets = tl.program_id(0), tl.arange(0, 8)
    mode_ptr, grad_ptr = modes_ptr + mode_index * FIELD_COUNT, grad_modes_ptr + mode_index * FIELD_COUNT
    reduced = reduce_partials(
        partials_ptr + mode_index * 8 + offsets, offsets < 5 + RANK, chunk_count, tl.num_programs(0) * 8, 64
    )
    moments = [tl.sum(tl.where(offsets == i, reduced, 0.0)) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
    phase = _load_field(mode_ptr, 1)
    rotated = complex_multiply((tl.cos(phase), tl.sin(phase)), (moments[0], moments[1]))
    tl.store(grad_ptr, rotated[0])
    tl.store(grad_ptr + 1, -_load_field(mode_ptr, 0) * rotated[1])
    tl.store(grad_ptr + 2, moments[2] * _decode_positive(_load_field(mode_ptr, 2), LOG_PARAMETERIZED)[1])
    tl.store(grad_ptr + 3, moments[3])
    direction, norm = _load_direction(mode_ptr, RANK)
    grad_radial = _compute_inner_product(direction, [moments[i] for i in (5, 6, 7)])
    for axis in tl.static_range(RANK):
        tl.store(grad_ptr + 4 + axis, (moments[5 + axis] - grad_radial * direction[axis]) / norm)
    if FIELD_COUNT > 4 + RANK:
        tl.store(
            grad_ptr + 4 + RANK,
            moments[4] * _decode_positive(_load_field(mode_ptr, 4 + RANK), LOG_PARAMETERIZED)[1],
        )


class FilterArguments(TypedDict):
    """The launch arguments of every kernel that applies the filter."""

    filters_ptr: Tensor
    spacing_ptr: Tensor | None
    has_per_sample_spacing: int  # 0 or 1: a sample's row of the spacing is its index times this
    mode_count: int
    FIELD_COUNT: int  # 0 for a table
    LOG_PARAMETERIZED: bool


class FftSizeArguments(TypedDict):
    """The FFT size as launch arguments, padded with ones beyond RANK.

    Compiler workaround: these are separate scalars because Triton specializes on the integers in a tuple,
    and would recompile when they change.
    """

    fft_size0: int
    fft_size1: int
    fft_size2: int
    RANK: int


def get_filter_arguments(core: SpectralCoreArgs) -> FilterArguments:
    """Return the launch arguments that describe the filters of `core`."""
    return FilterArguments(
        filters_ptr=core.filters,
        spacing_ptr=core.spacing,
        has_per_sample_spacing=int(core.spacing is not None and core.spacing.ndim == 2),
        mode_count=core.filters.shape[0],
        FIELD_COUNT=0 if modes.is_table(core.filters) else core.filters.shape[1],
        LOG_PARAMETERIZED=core.config.log_parameterized,
    )


def get_fft_size_arguments(fft_size: list[int]) -> FftSizeArguments:
    """Return the launch arguments that describe an `fft_size` of rank 1, 2 or 3."""
    padded = [*fft_size, 1, 1]
    return FftSizeArguments(fft_size0=padded[0], fft_size1=padded[1], fft_size2=padded[2], RANK=len(fft_size))


def allocate_filter_partials(filters: Tensor, chunk_count: int, table_count: int) -> Tensor:
    """Allocate `chunk_count` partial sums of each mode's moments, or `table_count` gradients of a table."""
    shape = (table_count, *filters.shape) if modes.is_table(filters) else (chunk_count, filters.shape[0], 8)
    return filters.new_empty(shape, dtype=torch.float32)


def reduce_core_gradients(
    core: SpectralCoreArgs, partials: Tensor, plane_sums: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Reduce `partials` to grad_filters, and `plane_sums` (each plane's sum of grad_y) to grad_bias."""
    filters, bias = core.filters, core.bias
    grad_bias = None if bias is None or plane_sums is None else plane_sums.sum(0).to(bias.dtype)
    if modes.is_table(filters):
        return partials.sum(0).to(filters.dtype), grad_bias
    mode_count, field_count = filters.shape
    grad_filters = filters.new_empty(filters.shape)
    _gradient_kernel[(mode_count,)](
        partials_ptr=partials,
        modes_ptr=filters,
        grad_modes_ptr=grad_filters,
        chunk_count=partials.shape[0],
        RANK=len(core.config.stride),
        FIELD_COUNT=field_count,
        LOG_PARAMETERIZED=core.config.log_parameterized,
    )
    return grad_filters, grad_bias
