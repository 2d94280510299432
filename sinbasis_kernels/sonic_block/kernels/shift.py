"""The shift of an activation's planes, and the gradients that flow through the modes' offset."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sonic import modes as sonic_modes
from ...triton_utils.device import get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets, load_block
from ...triton_utils.tiling import cdiv, get_index_dtype
from ...utils.layout import allocate_tensor
from ..params import SHIFT_SAMPLE_COUNT, OffsetParams, get_shift_sample_step
from .tiles import load_sample_tile, store_channel_values

LOG_LIMIT = tl.constexpr(sonic_modes.LOG_LIMIT)
_BLOCK_CHANNELS = 16


@Kernel
@triton.jit(do_not_specialize=["area", "channel_count", "step"])
def _shift_kernel(
    x_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    area: tl.tensor,
    channel_count: tl.tensor,
    step: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    SAMPLE_COUNT: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """shift[n, c] is the mean of SAMPLE_COUNT positions `step` apart if it exceeds their deviation, or 0.

    Grid: (N · cdiv(channel_count, BLOCK_C),).
    """
    block_count = tl.cdiv(channel_count, BLOCK_C)
    sample = tl.program_id(0) // block_count
    channels = get_block_offsets(tl.program_id(0) % block_count, BLOCK_C, tl.int32)
    positions = tl.arange(0, SAMPLE_COUNT).to(INDEX_DTYPE) * step
    values = load_sample_tile(x_ptr, (sample, positions, channels), (area, channel_count), CHANNELS_LAST)
    values, count = values.to(tl.float32), tl.minimum(area, SAMPLE_COUNT).to(tl.float32)
    mean, mean_square = tl.sum(values, 0) / count, tl.sum(values * values, 0) / count
    shift = tl.where(2 * mean * mean > mean_square, mean, 0.0)
    store_channel_values(shift_ptr, shift, sample, channels, channel_count)


def estimate_shift(x: Tensor, channels_last: bool) -> Tensor:
    """Return an estimate of each plane's mean, (N, C), which is 0 unless the mean is large."""
    get_device_properties(x)
    batch_size, channel_count, *size = x.shape
    shift = x.new_empty((batch_size, channel_count), dtype=torch.float32)
    _shift_kernel[(batch_size * cdiv(channel_count, _BLOCK_CHANNELS),)](
        x_ptr=x,
        shift_ptr=shift,
        area=math.prod(size),
        channel_count=channel_count,
        step=get_shift_sample_step(math.prod(size)),
        CHANNELS_LAST=channels_last,
        SAMPLE_COUNT=SHIFT_SAMPLE_COUNT,
        BLOCK_C=_BLOCK_CHANNELS,
        INDEX_DTYPE=get_index_dtype(x),
    )
    return shift


@triton.jit
def _compute_phasor(phase: tl.tensor) -> tl.tuple:
    """Return the cosine and the sine of a float64 `phase`, from their series at 1/16 of the reduced angle.

    Workaround: the library's float64 sine needs a stack frame.
    """
    two_pi = tl.full(phase.shape, 6.283185307179586, tl.float64)
    angle = (phase - two_pi * tl.floor(phase / two_pi + 0.5)) / 16
    square = angle * angle
    cosine = 1 - square / 2 * (1 - square / 12 * (1 - square / 30 * (1 - square / 56)))
    sine = angle * (1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72))))
    for _ in tl.static_range(4):
        cosine, sine = cosine * cosine - sine * sine, 2 * cosine * sine
    return cosine, sine


@triton.jit
def load_dc_terms(row_ptrs: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the amplitude, the damping, the frequency, and exp(i · phase) / (damping − i · frequency).

    `row_ptrs` point at rows of the raw modes. The results are float64, and the last is two real parts.
    """
    amplitude = tl.load(row_ptrs, mask=mask, other=0.0).to(tl.float32).to(tl.float64)
    phase = tl.load(row_ptrs + 1, mask=mask, other=0.0).to(tl.float32).to(tl.float64)
    log_damping = tl.load(row_ptrs + 2, mask=mask, other=0.0).to(tl.float32)
    frequency = tl.load(row_ptrs + 3, mask=mask, other=0.0).to(tl.float32).to(tl.float64)
    damping = tl.exp(tl.minimum(tl.maximum(log_damping, -LOG_LIMIT), LOG_LIMIT).to(tl.float64))
    cosine, sine = _compute_phasor(phase)
    norm_squared = damping * damping + frequency * frequency
    real = (cosine * damping - sine * frequency) / norm_squared
    imaginary = (sine * damping + cosine * frequency) / norm_squared
    return amplitude, damping, frequency, real, imaginary


@Kernel
@triton.jit(do_not_specialize=["batch_size", "in_channels", "mode_count", "field_count"])
def _offset_gradient_kernel(
    grad_offset_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    raw_modes_ptr: tl.tensor,
    in_mix_ptr: tl.tensor,
    grad_modes_ptr: tl.tensor,
    grad_in_mix_ptr: tl.tensor,
    total_modes_ptr: tl.tensor,
    total_in_mix_ptr: tl.tensor,
    batch_size: tl.tensor,
    in_channels: tl.tensor,
    mode_count: tl.tensor,
    field_count: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Add the gradients through offset[n, m] = real(T[m](0)) · (in_mix · shift[n])[m] to those given.

    Grid: (mode_count,).
    """
    mode, fields = tl.program_id(0), tl.arange(0, 8)
    row_ptrs = raw_modes_ptr + mode * field_count + 0 * fields  # Each field's lane evaluates the mode.
    amplitude, damping, frequency, real, imaginary = load_dc_terms(row_ptrs, fields < field_count)
    gain = tl.sum(tl.where(fields == 0, amplitude * real, 0.0)).to(tl.float32)
    grad_gain = tl.zeros((BLOCK_C,), tl.float32)
    for channel_block in range(tl.cdiv(in_channels, BLOCK_C)):
        channels = get_block_offsets(channel_block, BLOCK_C, tl.int32)
        terms = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
        for sample_block in range(tl.cdiv(batch_size, BLOCK_N)):
            samples = get_block_offsets(sample_block, BLOCK_N, tl.int64)
            grad_offset = tl.load(
                grad_offset_ptr + samples * mode_count + mode, samples < batch_size, other=0.0
            )
            shift = load_block(shift_ptr, samples[:, None], channels[None, :], batch_size, in_channels)
            terms += grad_offset[:, None] * shift
        products, offsets, mask = tl.sum(terms, 0), mode * in_channels + channels, channels < in_channels
        grad_gain += products * tl.load(in_mix_ptr + offsets, mask, other=0.0).to(tl.float32)
        total = tl.load(grad_in_mix_ptr + offsets, mask, other=0.0).to(tl.float32) + gain * products
        tl.store(total_in_mix_ptr + offsets, total.to(total_in_mix_ptr.dtype.element_ty), mask)

    # The derivatives with respect to damping and frequency are −T(0) / D(0) and i · T(0) / D(0).
    quotient_scale = amplitude / (damping * damping + frequency * frequency)
    by_log_damping = -quotient_scale * (real * damping - imaginary * frequency) * damping
    by_frequency = -quotient_scale * (imaginary * damping + real * frequency)
    offsets, mask = mode * field_count + fields, fields < field_count
    is_unclamped = tl.abs(tl.load(raw_modes_ptr + offsets, mask, other=0.0).to(tl.float32)) <= LOG_LIMIT
    derivative = tl.where(fields == 0, real, tl.where(fields == 1, -amplitude * imaginary, 0.0))
    derivative = tl.where((fields == 2) & is_unclamped, by_log_damping, derivative)
    derivative = tl.where(fields == 3, by_frequency, derivative).to(tl.float32)
    grad_modes = tl.load(grad_modes_ptr + offsets, mask, other=0.0).to(tl.float32)
    grad_modes += derivative * tl.sum(grad_gain)
    tl.store(total_modes_ptr + offsets, grad_modes.to(total_modes_ptr.dtype.element_ty), mask)


def add_offset_gradients(
    grad_offset: Tensor, shift: Tensor, offset_params: OffsetParams, grads: OffsetParams
) -> tuple[Tensor, Tensor]:
    """Return `grads` plus the gradients that `raw_modes` and `in_mix` get through the offset."""
    get_device_properties(shift)
    total_modes, total_in_mix = (allocate_tensor(grad, grad.shape) for grad in grads)
    mode_count, field_count = total_modes.shape
    _offset_gradient_kernel[(mode_count,)](
        grad_offset_ptr=grad_offset,
        shift_ptr=shift,
        raw_modes_ptr=offset_params.raw_modes,
        in_mix_ptr=offset_params.in_mix,
        grad_modes_ptr=grads.raw_modes,
        grad_in_mix_ptr=grads.in_mix,
        total_modes_ptr=total_modes,
        total_in_mix_ptr=total_in_mix,
        batch_size=len(shift),
        in_channels=shift.shape[1],
        mode_count=mode_count,
        field_count=field_count,
        BLOCK_N=32,
        BLOCK_C=64,
    )
    return total_modes, total_in_mix
