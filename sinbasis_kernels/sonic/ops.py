"""SONIC as a registered op: u = in_mix · x, v = real(ifftn(T · fftn(u))), y = out_mix · v + bias.

The mixers don't depend on frequency, so they commute with the transform. Usually they are applied in the
spatial domain, and only the M planes of u are transformed; backward then needs x, u and v. If a mixer has
far fewer channels than there are modes, the planner moves it into the core, where it acts on the spectrum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.registration import register_op
from ..runtime.stages import get_triton_unsupported_reason
from ..utils.layout import allocate_tensor, empty_like_each, maybe_contiguous, to_contiguous
from ..utils.precision import disable_autocast, get_matmul_tf32
from . import plan, stages, torch_impl
from .params import SpectralCoreArgs, TransformConfig


class SonicOpArgs(NamedTuple):
    x: Tensor  # (N, C_in, *size)
    filters: Tensor  # packed modes (M, fields), or a table of responses
    in_mix: Tensor | None  # (M, C_in)
    out_mix: Tensor | None  # (C_out, M)
    bias: Tensor | None  # (C_out,)
    spacing: Tensor | None  # (d,) or (N, d)
    stride: Sequence[int]
    zero_padded: bool  # the boundary, which is otherwise circular
    log_parameterized: bool  # whether `filters` holds the logarithms of damping and diffusion
    needs_spacing_grad: bool
    channels_last: bool  # of x and y; u and v are contiguous


def _make_contiguous(args: SonicOpArgs) -> SonicOpArgs:
    return SonicOpArgs(
        x=to_contiguous(args.x, args.channels_last),
        filters=to_contiguous(args.filters),
        in_mix=maybe_contiguous(args.in_mix),
        out_mix=maybe_contiguous(args.out_mix),
        bias=maybe_contiguous(args.bias),
        spacing=maybe_contiguous(args.spacing),
        stride=args.stride,
        zero_padded=args.zero_padded,
        log_parameterized=args.log_parameterized,
        needs_spacing_grad=args.needs_spacing_grad,
        channels_last=args.channels_last,
    )


def _count_out_channels(args: SonicOpArgs) -> int:
    return (args.filters if args.out_mix is None else args.out_mix).shape[0]


def _select_mixer_stages(backend: str, args: SonicOpArgs) -> tuple[bool, bool]:
    """Return whether in_mix, and whether out_mix, is a stage of its own instead of a part of the core."""
    mode_count = args.filters.shape[0]
    in_channels = mode_count if args.in_mix is None else args.in_mix.shape[1]
    is_in_mix_spectral = is_out_mix_spectral = False
    if backend != "cuda":  # The CUDA core has no mixers.
        uses_kernels = not get_triton_unsupported_reason(backend, args.x)
        is_in_mix_spectral, is_out_mix_spectral = plan.select_spectral_mixers(
            in_channels, mode_count, _count_out_channels(args), len(args.stride), args.x.dtype, uses_kernels
        )
    return (
        args.in_mix is not None and not is_in_mix_spectral,
        args.out_mix is not None and not is_out_mix_spectral,
    )


def _make_core_args(args: SonicOpArgs, has_in_stage: bool, has_out_stage: bool) -> SpectralCoreArgs:
    """Return the core's arguments, without the mixers that are stages of their own."""
    channels_last = args.channels_last and not has_in_stage, args.channels_last and not has_out_stage
    return SpectralCoreArgs(
        filters=args.filters,
        in_mix=None if has_in_stage else args.in_mix,
        out_mix=None if has_out_stage else args.out_mix,
        bias=None if has_out_stage else args.bias,
        spacing=args.spacing,
        config=TransformConfig(tuple(args.stride), args.zero_padded, args.log_parameterized, channels_last),
    )


def decompose_op(args: SonicOpArgs) -> Tensor:
    """Compute the op with differentiable torch operations."""
    args = _make_contiguous(args)
    y, core = args.x, _make_core_args(args, args.in_mix is not None, args.out_mix is not None)
    if args.in_mix is not None:
        y = torch_impl.mix_forward(y, args.in_mix, None, (args.channels_last, False))
    if torch.onnx.is_in_onnx_export():
        from . import onnx_impl

        y = onnx_impl.decompose_core(y, core)
    elif y.shape[0] > 0:
        y = torch_impl.decompose_core(y, core)
    else:  # FFT libraries refuse an empty batch. The parameters still get a gradient of zero.
        parameter_sum = sum(
            parameter.sum() for parameter in (core.filters, core.bias) if parameter is not None
        )
        y = y[core.config.get_output_slices(y.shape[2:])] * parameter_sum
    if args.out_mix is not None:
        y = torch_impl.mix_forward(y, args.out_mix, args.bias, (False, args.channels_last))
    return to_contiguous(y, args.channels_last)


def _run_forward(backend: str, args: SonicOpArgs) -> tuple[Tensor, Tensor | None, Tensor | None]:
    args, tf32 = _make_contiguous(args), get_matmul_tf32()
    has_in_stage, has_out_stage = _select_mixer_stages(backend, args)
    u = None
    if has_in_stage:
        u = stages.IN_MIX(backend, args.x, args.in_mix, None, (args.channels_last, False), tf32)
    v = stages.CORE(
        backend, args.x if u is None else u, _make_core_args(args, has_in_stage, has_out_stage), tf32
    )
    if not has_out_stage:
        return v, u, None
    return stages.OUT_MIX(backend, v, args.out_mix, args.bias, (False, args.channels_last), tf32), u, v


def _run_backward(
    backend: str, args: SonicOpArgs, needs_input_grad: bool, grad: Tensor, u: Tensor | None, v: Tensor | None
) -> tuple[Tensor | None, ...]:
    args, tf32 = _make_contiguous(args), get_matmul_tf32()
    grad = to_contiguous(grad, args.channels_last)
    if v is not None:
        grad, *out_stage_grads = stages.OUT_MIX_BACKWARD(
            backend, grad, to_contiguous(v), args.out_mix, args.bias, (False, args.channels_last), tf32, True
        )
    core_input = args.x if u is None else to_contiguous(u)
    core, grad_spacing = _make_core_args(args, u is not None, v is not None), None
    if args.needs_spacing_grad:
        with disable_autocast(grad):
            grad_spacing = torch_impl.compute_spacing_gradient(grad, core_input, core)
    grad, grad_filters, grad_in_mix, *core_grads = stages.CORE_BACKWARD(backend, grad, core_input, core, tf32)
    if u is not None:
        grad, grad_in_mix, _ = stages.IN_MIX_BACKWARD(
            backend, grad, args.x, args.in_mix, None, (args.channels_last, False), tf32, needs_input_grad
        )
    grad_out_mix, grad_bias = core_grads if v is None else out_stage_grads
    return (
        grad if needs_input_grad else None,
        grad_filters,
        grad_in_mix,
        grad_out_mix,
        grad_bias,
        grad_spacing,
    )


def _allocate_outputs(backend: str, args: SonicOpArgs) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, mode_count = args.x, args.filters.shape[0]
    has_in_stage, has_out_stage = _select_mixer_stages(backend, args)
    batch_size, _, *size = _make_core_args(args, has_in_stage, has_out_stage).config.get_output_shape(x.shape)
    return (
        allocate_tensor(x, (batch_size, _count_out_channels(args), *size), args.channels_last),
        allocate_tensor(x, (batch_size, mode_count, *x.shape[2:])) if has_in_stage else None,
        allocate_tensor(x, (batch_size, mode_count, *size)) if has_out_stage else None,
    )


def _allocate_gradients(args: SonicOpArgs, needs_input_grad: bool) -> tuple[Tensor | None, ...]:
    grad_x = allocate_tensor(args.x, args.x.shape, args.channels_last) if needs_input_grad else None
    spacing = args.spacing if args.needs_spacing_grad else None
    return grad_x, *empty_like_each(args.filters, args.in_mix, args.out_mix, args.bias, spacing)


sonic_conv = register_op(
    "sonic_conv",
    SonicOpArgs,
    differentiable_input_count=6,
    saved_names=("u", "v"),
    decomposition=decompose_op,
    forward=_run_forward,
    fake_forward=_allocate_outputs,
    backward=_run_backward,
    fake_backward=_allocate_gradients,
)
