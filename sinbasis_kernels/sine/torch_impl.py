"""The sine stages in torch operations. The effective weight is computed in float32 or wider."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.layout import get_memory_format, is_channels_last, to_contiguous
from ..utils.precision import get_compute_dtype
from .params import ConvConfig, SineParams

Gradients = tuple[Tensor | None, ...]
_CPU_CHUNK_ELEMENTS = 1 << 18  # weight elements in one chunk on a CPU
_MAX_NATIVE_CONV_ROWS = 20480  # the threshold of `use_mkldnn` in torch's Convolution.cpp


def broadcast_per_row(row_values: Tensor, weight: Tensor) -> Tensor:
    """Return `row_values`, (C_out,), in the dtype of `weight` and broadcastable to its shape."""
    return row_values.to(weight.dtype).view(-1, *[1] * (weight.ndim - 1))


def _compute_angle(sine_params: SineParams, dtype: torch.dtype) -> Tensor:
    """Return frequency · raw_weight + phase, the argument of the basis function."""
    raw_weight = sine_params.raw_weight
    angle = raw_weight.to(dtype if dtype == torch.float64 else get_compute_dtype(raw_weight))
    angle = _scale_rows(angle, sine_params.frequency)
    return angle if sine_params.phase is None else angle + broadcast_per_row(sine_params.phase, angle)


def _apply_basis(angle: Tensor, basis: str) -> Tensor:
    return angle.sin() if basis == "sin" else angle.cos() if basis == "cos" else angle.clone()


def _scale_rows(values: Tensor, row_factors: Tensor | None) -> Tensor:
    return values if row_factors is None else values * broadcast_per_row(row_factors, values)


def compute_weight(sine_params: SineParams, dtype: torch.dtype, channels_last: bool) -> Tensor:
    """Return the effective weight W̃ in `dtype`, contiguous or channels-last."""
    basis_values = _apply_basis(_compute_angle(sine_params, dtype), sine_params.basis)
    weight = _scale_rows(basis_values, sine_params.amplitude)
    # A convolution infers its layout from the strides. With one input channel, only `to` sets them.
    weight = weight.to(dtype, memory_format=get_memory_format(weight.ndim, channels_last))
    return to_contiguous(weight, channels_last)


def weight_backward(grad_weight: Tensor, sine_params: SineParams) -> Gradients:
    """Return the gradients of `raw_weight`, `amplitude`, `frequency` and `phase`, given that of W̃."""
    angle = _compute_angle(sine_params, grad_weight.dtype)
    basis_values = None if sine_params.amplitude is None else _apply_basis(angle, sine_params.basis)
    return _compute_gradients(grad_weight.to(angle.dtype), sine_params, angle, basis_values)


def linear_backward(grad_y: Tensor, x: Tensor, sine_params: SineParams) -> tuple[Tensor, Gradients]:
    """Return the gradient of `x`, and those of `weight_backward`, from one evaluation of the basis.

    `grad_y` and `x` are matrices in float32 or wider.
    """
    angle, amplitude = _compute_angle(sine_params, x.dtype), sine_params.amplitude
    basis_values = _apply_basis(angle, sine_params.basis)
    grad_x = (grad_y if amplitude is None else grad_y * amplitude.to(x.dtype)) @ basis_values
    return grad_x, _compute_gradients(grad_y.T @ x, sine_params, angle, basis_values)


def _compute_gradients(
    grad_weight: Tensor, sine_params: SineParams, angle: Tensor, basis_values: Tensor | None
) -> Gradients:
    """This overwrites `basis_values`, which only the amplitude's gradient needs."""
    raw_weight, amplitude, frequency, phase, basis = sine_params

    def sum_per_row(terms: Tensor, parameter: Tensor) -> Tensor:
        return terms.sum(tuple(range(1, terms.ndim))).to(parameter.dtype)

    grad_amplitude = None
    if amplitude is not None and basis_values is not None:
        grad_amplitude = sum_per_row(basis_values.mul_(grad_weight), amplitude)
    derivative = (
        angle.cos() if basis == "sin" else angle.sin().neg_() if basis == "cos" else torch.ones_like(angle)
    )
    grad_angle = derivative.mul_(grad_weight)
    if amplitude is not None:
        grad_angle.mul_(broadcast_per_row(amplitude, angle))
    grad_phase = None if phase is None else sum_per_row(grad_angle, phase)
    grad_frequency = None
    if frequency is not None:
        grad_frequency = sum_per_row(grad_angle * raw_weight, frequency)
        grad_angle.mul_(broadcast_per_row(frequency, angle))
    grad_raw_weight = to_contiguous(grad_angle.to(raw_weight.dtype), is_channels_last(raw_weight))
    return grad_raw_weight, grad_amplitude, grad_frequency, grad_phase


def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None, conv_config: ConvConfig) -> Tensor:
    """Apply torch's convolution of the rank of `x`, given the effective `weight`."""
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    bias = None if bias is None else bias.to(x.dtype)
    if _is_single_small_volume(x) and conv_config.channels_last:
        return _convolve_slices(x, weight, bias, conv_config)
    return convolve(
        x, weight, bias, conv_config.stride, conv_config.padding, conv_config.dilation, conv_config.groups
    )


def _is_single_small_volume(x: Tensor) -> bool:
    """Return whether torch convolves `x` without oneDNN, in a way that can't write channels-last."""
    if x.ndim != 5 or not x.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return x.shape[0] == 1 and math.prod(x.shape[1:4]) <= _MAX_NATIVE_CONV_ROWS


def _convolve_slices(x: Tensor, weight: Tensor, bias: Tensor | None, conv_config: ConvConfig) -> Tensor:
    """Convolve one volume as a batch of channels-last slices, with the depth taps as more input channels."""
    (stride, *strides), (padding, *paddings), (dilation, *dilations), _, groups = conv_config
    span = dilation * (weight.shape[2] - 1) + 1
    windows = F.pad(x[0], (0, 0, 0, 0, padding, padding)).unfold(1, span, stride)[..., ::dilation]
    slices = windows.permute(1, 2, 3, 0, 4).contiguous().flatten(3).permute(0, 3, 1, 2)
    y = F.conv2d(slices, weight.flatten(1, 2), bias, strides, paddings, dilations, groups)
    return y[None].transpose(1, 2)


def conv_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, conv_config: ConvConfig, needs_input_grad: bool, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x`, `weight` and the bias. One that isn't requested is undefined."""
    return torch.ops.aten.convolution_backward(
        grad_y,
        x,
        weight,
        [len(weight)],  # bias_sizes
        conv_config.stride,
        conv_config.padding,
        conv_config.dilation,
        False,  # transposed
        [0] * (x.ndim - 2),  # output_padding
        conv_config.groups,
        [needs_input_grad, True, has_bias],  # output_mask
    )


def get_chunk_slices(x: Tensor, sine_params: SineParams) -> list[slice]:
    """Split the rows of a linear layer's weight into chunks whose temporaries fit a CPU's cache.

    Each chunk reads `x` again, so it has at least twice as many rows as `x`. A GPU gets a single chunk,
    as does half precision, which would round the partial results between chunks.
    """
    row_count, column_count = sine_params.raw_weight.shape
    is_chunked = x.is_cpu and x.element_size() >= 4
    chunk_size = max(_CPU_CHUNK_ELEMENTS // column_count, 2 * len(x)) if is_chunked else row_count
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]
