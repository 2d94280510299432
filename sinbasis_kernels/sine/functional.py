"""`sin_conv` and `sin_linear`: argument validation, and dispatch to the registered operators."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backends import get_current_backend
from ..runtime.call_cache import cache_call_plans
from ..runtime.fallback import get_small_input_reason
from ..runtime.stages import get_triton_unsupported_reason, record_step
from ..utils.checks import (
    check_choice,
    check_float,
    check_integer,
    check_parameter,
    ensure_batch_dim,
    to_int_tuple,
)
from ..utils.layout import is_channels_last, to_contiguous
from ..utils.precision import apply_autocast
from . import ops, torch_impl
from .params import BASES, ConvConfig, SineParams

_UNFUSED_SHAPE_REASON = (
    "the fused kernels support depthwise convolutions, and groups=1 with C_in <= 4, "
    "at least 64 taps, or C_out and C_in · taps <= 256"
)


# `torch.fx` records each of these as one node.
torch.fx.wrap("check_and_convolve")
torch.fx.wrap("check_and_multiply")


def sin_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    amplitude: Tensor | None = None,
    frequency: Tensor | None = None,
    phase: Tensor | None = None,
    basis: str = "sin",
) -> Tensor:
    """Apply a 1-D, 2-D or 3-D convolution whose effective weight is a sine of `weight`.

    For each output channel p:

        W̃[p] = amplitude[p] · basis(frequency[p] · weight[p] + phase[p])
        y    = conv(x, W̃) + bias

    `conv` is `F.conv1d`, `F.conv2d` or `F.conv3d`, selected by the rank of `weight`. Parameters may be
    float32 or have the dtype of `x`.

    Args:
        x: The input, (N, C_in, *size) or (C_in, *size).
        weight: The raw weight, (C_out, C_in / groups, *kernel_size).
        bias: (C_out,), or None for no bias.
        stride: An integer, or one for each spatial axis.
        padding: Zero padding on both sides: an integer, one for each spatial axis, "same" or "valid".
        dilation: An integer, or one for each spatial axis.
        groups: The number of channel groups. It must divide C_in and C_out.
        amplitude: (C_out,), or None for 1.
        frequency: (C_out,), or None for 1.
        phase: (C_out,), or None for 0.
        basis: "sin", "cos" or "identity".

    Returns:
        The output, (N, C_out, *output_size), without N if `x` has none. It has the dtype of `x`, or
        autocast's, and is channels-last if `x` or `weight` is.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> x, weight = torch.randn(2, 3, 8, 8), torch.randn(16, 3, 3, 3)
        >>> y = sk.sin_conv(x, weight, padding=1)
        >>> y.shape
        torch.Size([2, 16, 8, 8])
        >>> torch.allclose(y, torch.nn.functional.conv2d(x, weight.sin(), padding=1), atol=1e-4)
        True
    """
    return check_and_convolve(
        x, weight, bias, amplitude, frequency, phase, basis, stride, padding, dilation, groups
    )


@cache_call_plans(tensor_count=6)
def check_and_convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    amplitude: Tensor | None,
    frequency: Tensor | None,
    phase: Tensor | None,
    basis: str,
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    groups: int,
    /,
) -> Tensor:
    """Compute `sin_conv`, with its arguments by position."""
    check_float("weight", weight)
    rank = weight.ndim - 2
    if rank not in (1, 2, 3):
        raise ValueError(f"weight must have 3, 4 or 5 axes; got the shape {tuple(weight.shape)}")
    x_batched = ensure_batch_dim(x, rank)
    sine_params = SineParams(weight, amplitude, frequency, phase, basis)
    check_conv_parameters(x_batched, sine_params, bias, groups)
    stride, dilation = to_int_tuple("stride", stride, rank), to_int_tuple("dilation", dilation, rank)
    raw_channels_last = is_channels_last(weight)
    channels_last = raw_channels_last or is_channels_last(x_batched)
    x_padded, padding = _resolve_padding(
        apply_autocast(x_batched), weight.shape[2:], stride, padding, dilation
    )
    conv_config = ConvConfig(stride, padding, dilation, channels_last, groups)
    output_shape = conv_config.get_output_shape(x_padded.shape, weight.shape)
    if any([length < 1 for length in output_shape[2:]]):
        raise ValueError(
            f"x, padded by {padding}, must be at least as large as the kernel, {tuple(weight.shape[2:])} "
            f"at dilation {dilation}; got the shape {tuple(x.shape)}"
        )

    # A CPU has no fused kernel, and built-in autograd nodes have less overhead than a custom Function.
    fallback_reason = get_triton_unsupported_reason(get_current_backend(), x) if x.is_cpu else None
    has_fused_kernel = _has_fused_kernel(weight.shape, groups)
    if has_fused_kernel:
        fallback_reason = fallback_reason or get_small_input_reason(
            x, x_padded.numel() + math.prod(output_shape) + weight.numel(), 0
        )
    elif amplitude is None and frequency is None and phase is None:
        # Only a fixed weight falls back when it is small: a tunable one needs many more torch calls.
        fallback_reason = fallback_reason or get_small_input_reason(x, weight.numel(), 0)
    if has_fused_kernel and not fallback_reason:
        y = ops.sine_conv(
            ops.ConvArgs(
                x=x_padded,
                raw_weight=weight,
                amplitude=amplitude,
                frequency=frequency,
                phase=phase,
                bias=bias,
                basis=basis,
                stride=stride,
                padding=padding,
                dilation=dilation,
                groups=groups,
                channels_last=channels_last,
            )
        )
    else:
        weight_args = ops.WeightArgs(
            *sine_params,
            dtype=x_padded.dtype,
            channels_last=channels_last,
            raw_channels_last=raw_channels_last,
        )
        effective_weight = ops.sine_weight(weight_args, fallback_reason)
        y = torch_impl.conv_forward(x_padded, effective_weight, bias, conv_config)
        # Some of torch's CPU convolutions don't preserve the channels-last layout.
        y = to_contiguous(y, channels_last) if channels_last else y
        record_step("convolution", "torch", fallback_reason or _UNFUSED_SHAPE_REASON)
    return y if x_batched is x else y.squeeze(0)


def sin_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    amplitude: Tensor | None = None,
    frequency: Tensor | None = None,
    phase: Tensor | None = None,
    basis: str = "sin",
) -> Tensor:
    """Apply a linear transformation whose effective weight is a sine of `weight`.

    For each output feature p:

        W̃[p] = amplitude[p] · basis(frequency[p] · weight[p] + phase[p])
        y    = x · W̃ᵀ + bias

    Parameters may be float32 or have the dtype of `x`.

    Args:
        x: The input, (..., in_features).
        weight: The raw weight, (out_features, in_features).
        bias: (out_features,), or None for no bias.
        amplitude: (out_features,), or None for 1.
        frequency: (out_features,), or None for 1.
        phase: (out_features,), or None for 0.
        basis: "sin", "cos" or "identity".

    Returns:
        The output, (..., out_features), with the dtype of `x`, or autocast's.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> x, weight = torch.randn(4, 6), torch.randn(3, 6)
        >>> y = sk.sin_linear(x, weight, amplitude=torch.full((3,), 2.0))
        >>> y.shape
        torch.Size([4, 3])
        >>> torch.allclose(y, x @ (2 * weight.sin()).T, atol=1e-4)
        True
    """
    return check_and_multiply(x, weight, bias, amplitude, frequency, phase, basis)


@cache_call_plans(tensor_count=6)
def check_and_multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    amplitude: Tensor | None,
    frequency: Tensor | None,
    phase: Tensor | None,
    basis: str,
    /,
) -> Tensor:
    """Compute `sin_linear`, with its arguments by position."""
    check_float("x", x)
    check_parameter("weight", weight, x, ("out_features", "in_features"))
    sine_params = SineParams(weight, amplitude, frequency, phase, basis)
    out_features, in_features = weight.shape
    _check_row_parameters(x, sine_params, bias)
    if x.ndim == 0 or x.shape[-1] != in_features:
        raise ValueError(
            f"x must have {in_features} features on its last axis; got the shape {tuple(x.shape)}"
        )
    x = apply_autocast(x)
    # On a CPU, Inductor can fuse the weight's pointwise operations. The operator can only chunk them.
    fallback_reason = (
        get_triton_unsupported_reason(get_current_backend(), x)
        if x.is_cpu and torch.compiler.is_compiling()
        else None
    )
    fallback_reason = fallback_reason or get_small_input_reason(x, out_features * in_features, 1 << 23)
    needs_flattening = not fallback_reason and x.ndim != 2  # The registered op takes a matrix.
    args = ops.LinearArgs(
        x=x.reshape(-1, in_features) if needs_flattening else x,
        raw_weight=weight,
        amplitude=amplitude,
        frequency=frequency,
        phase=phase,
        bias=bias,
        basis=basis,
    )
    y = ops.sine_linear(args, fallback_reason)
    return y.view(*x.shape[:-1], out_features) if needs_flattening else y


def _has_fused_kernel(weight_shape: Sequence[int], groups: int) -> bool:
    """Return whether a kernel that computes the sine inline can be expected to outperform cuDNN."""
    out_channels, in_channels_per_group = weight_shape[:2]
    tap_count = math.prod(weight_shape[2:])
    if groups > 1:
        return out_channels == groups and in_channels_per_group == 1
    fan_in = in_channels_per_group * tap_count
    return max(out_channels, fan_in) <= 256 or in_channels_per_group <= 4 or tap_count >= 64


def _check_row_parameters(x: Tensor, sine_params: SineParams, bias: Tensor | None) -> None:
    """Validate the basis, and the parameters that have one value for each row of the weight."""
    check_choice("basis", sine_params.basis, BASES)
    for name, parameter in (
        ("amplitude", sine_params.amplitude),
        ("frequency", sine_params.frequency),
        ("phase", sine_params.phase),
        ("bias", bias),
    ):
        if parameter is not None:
            expected_shape = sine_params.raw_weight.shape[:1]
            check_parameter(name, parameter, x, expected_shape, ", one for each output channel")


def check_conv_parameters(x: Tensor, sine_params: SineParams, bias: Tensor | None, groups: int) -> None:
    """Validate a convolution's parameters against each other and against the batched input `x`."""
    weight = sine_params.raw_weight
    check_parameter("weight", weight, x, ("C_out", "C_in / groups", *["kernel"] * (weight.ndim - 2)))
    out_channels, in_channels = weight.shape[0], weight.shape[1] * check_integer("groups", groups)
    if out_channels % groups:
        raise ValueError(f"groups must divide the {out_channels} output channels; got {groups}")
    if x.shape[1] != in_channels:
        raise ValueError(
            f"x must have {in_channels} channels; got {x.shape[1]}, in the shape {tuple(x.shape)}"
        )
    _check_row_parameters(x, sine_params, bias)


def _resolve_padding(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: tuple[int, ...],
    padding: int | Sequence[int] | str,
    dilation: tuple[int, ...],
) -> tuple[Tensor, tuple[int, ...]]:
    """Return `x` with any asymmetric padding applied, and the symmetric padding that remains."""
    rank = len(kernel_size)
    if not isinstance(padding, str):
        return x, to_int_tuple("padding", padding, rank, minimum=0)
    if check_choice("padding", padding, ("same", "valid")) == "valid":
        return x, (0,) * rank
    if max(stride) > 1:
        raise ValueError(f'stride must be 1 with padding="same"; got {stride}')
    total_padding = [step * (int(length) - 1) for length, step in zip(kernel_size, dilation, strict=True)]
    if any([total % 2 for total in total_padding]):  # As in torch, the extra element goes at the end.
        x = F.pad(x, [width for total in reversed(total_padding) for width in (0, total % 2)])
    return x, tuple([total // 2 for total in total_padding])
