"""The SONIC block as a registered op, which never materializes the SONIC layer's output.

    u = in_mix · (x − shift)    v = real(ifftn(T · fftn(u)))
    y = activation(scale · (out_mix · v) + bias + shortcut · x)

The layer's output has rank M, so the norm's statistics follow from the mean and the covariance of the M
planes of v. The norm is then a `scale` and a `bias` for each sample and channel.

`shift` approximates each input plane's mean, if that is large: rounding would otherwise erase the variation
that the norm amplifies. A circular filter maps it to a constant `offset`, which enters the statistics in
float64. The result doesn't depend on the shift, so it has no gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.registration import register_op
from ..runtime.stages import get_triton_unsupported_reason
from ..sonic import ops as sonic_ops
from ..sonic import stages as sonic_stages
from ..sonic.params import SpectralCoreArgs, TransformConfig
from ..sonic.torch_impl import compute_spacing_gradient, mix_forward
from ..utils.layout import allocate_tensor, empty_like_each, maybe_contiguous, to_contiguous
from ..utils.precision import disable_autocast, get_compute_dtype, get_matmul_tf32
from . import stages, torch_impl
from .params import MASKED_ACTIVATIONS, FoldedNorm, NormParams, OffsetParams, OutputConfig, allocate_mask

OptionalTensors = tuple[Tensor | None, ...]


class SonicBlockArgs(NamedTuple):
    x: Tensor  # (N, C_in, *size)
    filters: Tensor  # log-parameterized packed modes, (M, fields)
    in_mix: Tensor  # (M, C_in)
    out_mix: Tensor  # (C_out, M)
    filter_bias: Tensor | None  # (C_out,)
    norm_weight: Tensor  # (C_out,)
    norm_bias: Tensor  # (C_out,)
    shortcut: Tensor | None  # (C_out, C_in)
    spacing: Tensor | None  # (d,) or (N, d)
    running_mean: Tensor | None  # (C_out,). If given, it replaces the statistics of the input.
    running_variance: Tensor | None
    stride: Sequence[int]
    zero_padded: bool  # the boundary, which is otherwise circular
    group_count: int  # the number of channel groups in each sample, or 0 for batch norm
    eps: float
    activation: str  # "relu", "leaky_relu", "gelu" or "identity"
    has_shortcut: bool  # If `shortcut` is None, it is the identity.
    needs_grad: bool  # whether a backward pass can follow
    needs_spacing_grad: bool
    channels_last: bool  # of x and y; u and v are contiguous


def _make_contiguous(args: SonicBlockArgs) -> SonicBlockArgs:
    values = [value.contiguous() if isinstance(value, Tensor) else value for value in args[1:]]
    return SonicBlockArgs(to_contiguous(args.x, args.channels_last), *values)  # type: ignore[arg-type]


def _make_norm_params(args: SonicBlockArgs) -> NormParams:
    return NormParams(
        out_mix=args.out_mix,
        filter_bias=args.filter_bias,
        weight=args.norm_weight,
        bias=args.norm_bias,
        running_mean=args.running_mean,
        running_variance=args.running_variance,
        group_count=args.group_count,
        eps=args.eps,
    )


def _make_core_args(backend: str, args: SonicBlockArgs) -> SpectralCoreArgs:
    """Return the core's arguments. In torch, `in_mix` acts on the spectrum if that saves transforms."""
    mode_count, in_channels = args.in_mix.shape
    is_in_mix_spectral = in_channels < mode_count and get_triton_unsupported_reason(backend, args.x)
    return SpectralCoreArgs(
        filters=args.filters,
        in_mix=args.in_mix if is_in_mix_spectral else None,
        out_mix=None,
        bias=None,
        spacing=args.spacing,
        config=TransformConfig(tuple(args.stride), args.zero_padded, True, (False, False)),
    )


def _is_strided(args: SonicBlockArgs) -> bool:
    return max(args.stride) > 1


def _has_mask(args: SonicBlockArgs) -> bool:
    """Return whether forward saves the output's signs. Otherwise backward recomputes the derivative."""
    return args.needs_grad and args.activation in MASKED_ACTIVATIONS and not _is_strided(args)


def _get_stride_slices(args: SonicBlockArgs) -> tuple[slice, ...]:
    return slice(None), slice(None), *[slice(None, None, step) for step in args.stride]


def _get_shortcut_input(args: SonicBlockArgs) -> Tensor | None:
    if not args.has_shortcut:
        return None
    return (
        to_contiguous(args.x[_get_stride_slices(args)], args.channels_last) if _is_strided(args) else args.x
    )


def _decompose_op(args: SonicBlockArgs) -> OptionalTensors:
    dtype, norm = args.x.dtype, _make_norm_params(args)
    args = _make_contiguous(args._replace(x=args.x.to(get_compute_dtype(args.x))))
    filter_args = sonic_ops.SonicOpArgs(
        x=args.x,
        filters=args.filters,
        in_mix=args.in_mix,
        out_mix=args.out_mix,
        bias=args.filter_bias,
        spacing=args.spacing,
        stride=args.stride,
        zero_padded=args.zero_padded,
        log_parameterized=True,
        needs_spacing_grad=args.needs_spacing_grad,
        channels_last=args.channels_last,
    )
    filtered = sonic_ops.decompose_op(filter_args)
    groups = filtered.reshape(len(filtered), norm.group_count or len(norm.weight), -1)
    if norm.running_mean is None or norm.running_variance is None:
        axes = (2,) if norm.group_count else (0, 2)
        variance, mean = torch.var_mean(groups, axes, correction=0, keepdim=True)
    else:
        mean, variance = norm.running_mean[:, None], norm.running_variance[:, None].to(groups.dtype)
    normalized = ((groups - mean) * (variance + norm.eps).rsqrt()).reshape(*filtered.shape[:2], -1)
    y = (normalized * norm.weight[:, None] + norm.bias[:, None]).reshape(filtered.shape)
    if (x := _get_shortcut_input(args)) is not None:
        y = y + (x if args.shortcut is None else mix_forward(x, args.shortcut, None, (False, False)))
    y = to_contiguous(torch_impl.apply_activation(y, args.activation).to(dtype), args.channels_last)
    statistics = (mean.detach().flatten(), variance.detach().flatten())
    return (y, *statistics) if norm.has_batch_statistics else (y, None, None)


def _run_forward(backend: str, args: SonicBlockArgs) -> OptionalTensors:
    args, tf32 = _make_contiguous(args), get_matmul_tf32()
    core, config = _make_core_args(backend, args), OutputConfig(args.activation, args.channels_last)
    in_mix = None if core.has_mixers else args.in_mix
    u, shift = stages.MIX_INPUT(backend, args.x, in_mix, not args.zero_padded, args.channels_last, tf32)
    v = sonic_stages.CORE(backend, u, core, tf32)
    folded, *batch_statistics = stages.FOLD_NORM(
        backend, v, shift, OffsetParams(args.filters, args.in_mix), _make_norm_params(args), tf32
    )
    operands = v, _get_shortcut_input(args), folded.scale, folded.bias, args.out_mix, args.shortcut
    y, mask = stages.OUTPUT(backend, *operands, config, _has_mask(args), tf32)
    return y, *batch_statistics, u, v, mask, shift, *folded


def _run_backward(
    backend: str, args: SonicBlockArgs, needs_input_grad: bool, grad: Tensor, *tensors: Any
) -> OptionalTensors:
    """`tensors` are the gradients of the batch statistics, which are ignored, and then the saved tensors."""
    args, tf32 = _make_contiguous(args), get_matmul_tf32()
    core, config = _make_core_args(backend, args), OutputConfig(args.activation, args.channels_last)
    saved: list[Any] = [maybe_contiguous(tensor) for tensor in tensors[4:]]
    u, v, mask, shift, *fields = saved
    folded, grad = FoldedNorm(*fields), to_contiguous(grad, args.channels_last)
    if mask is None and args.activation != "identity":
        operands = v, _get_shortcut_input(args), folded.scale, folded.bias, args.out_mix, args.shortcut
        grad = stages.ACTIVATION_BACKWARD(backend, grad, *operands, config, tf32)
    elif mask is not None and get_triton_unsupported_reason(backend, grad):
        grad, mask = torch_impl.apply_mask(grad, mask, config), None  # Each stage would unpack it again.
    grad_v, norm_grads = stages.NORM_BACKWARD(
        backend, grad, mask, v, folded, _make_norm_params(args), config, tf32
    )
    grad_spacing = None
    if args.needs_spacing_grad:
        with disable_autocast(grad):
            grad_spacing = compute_spacing_gradient(grad_v, u, core)
    grad_u, grad_filters, core_grad_in_mix, *_ = sonic_stages.CORE_BACKWARD(backend, grad_v, u, core, tf32)
    del grad_v  # to reduce the peak memory
    if args.has_shortcut and _is_strided(args):
        upsampled = allocate_tensor(grad, (*grad.shape[:2], *args.x.shape[2:]), args.channels_last).zero_()
        upsampled[_get_stride_slices(args)] = grad
        grad = upsampled
    shortcut_grads = (grad, mask) if args.has_shortcut else (None, None)
    matrices = None if core.has_mixers else args.in_mix, args.shortcut
    grad_x, grad_in_mix, grad_shortcut = stages.INPUT_BACKWARD(
        backend, grad_u, *shortcut_grads, args.x, shift, *matrices, config, needs_input_grad, tf32
    )
    filter_grads = OffsetParams(grad_filters, core_grad_in_mix if core.has_mixers else grad_in_mix)
    if shift is not None:
        filter_grads = stages.SHIFT_BACKWARD(
            backend, norm_grads.mode_offset, shift, OffsetParams(args.filters, args.in_mix), filter_grads
        )
    return grad_x, *filter_grads, *norm_grads[:4], grad_shortcut, grad_spacing


def _allocate_outputs(backend: str, args: SonicBlockArgs) -> OptionalTensors:
    x, core, dtype = args.x, _make_core_args(backend, args), get_compute_dtype(args.x)
    out_channels, mode_count = args.out_mix.shape
    batch_size, in_channels, *size = core.config.get_output_shape(x.shape)
    y = allocate_tensor(x, (batch_size, out_channels, *size), args.channels_last)
    v = allocate_tensor(x, (batch_size, mode_count, *size))
    has_statistics = _make_norm_params(args).has_batch_statistics
    return (
        y,
        *[x.new_empty(out_channels, dtype=dtype) if has_statistics else None for _ in range(2)],
        allocate_tensor(x, (batch_size, in_channels if core.has_mixers else mode_count, *x.shape[2:])),
        v,
        allocate_mask(x, y.shape, args.channels_last) if _has_mask(args) else None,
        None if args.zero_padded else x.new_empty((batch_size, in_channels), dtype=dtype),
        *FoldedNorm.allocate(v, out_channels),
    )


def _allocate_gradients(args: SonicBlockArgs, needs_input_grad: bool) -> OptionalTensors:
    grad_x = allocate_tensor(args.x, args.x.shape, args.channels_last) if needs_input_grad else None
    parameters = args.filters, args.in_mix, args.out_mix, args.filter_bias, args.norm_weight, args.norm_bias
    spacing = args.spacing if args.needs_spacing_grad else None
    return grad_x, *empty_like_each(*parameters, args.shortcut, spacing)


# It returns y and, for the running averages, the batch's mean and variance. Those two must be detached.
sonic_block = register_op(
    "sonic_block",
    SonicBlockArgs,
    differentiable_input_count=9,
    saved_names=("batch_mean", "batch_variance", "u", "v", "mask", "shift", *FoldedNorm._fields),
    auxiliary_output_count=2,
    decomposition=_decompose_op,
    forward=_run_forward,
    fake_forward=_allocate_outputs,
    backward=_run_backward,
    fake_backward=_allocate_gradients,
)
