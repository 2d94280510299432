"""SinBasis as three registered ops.

`sine_weight` computes W̃ alone, for the layers whose product is fastest in cuDNN or cuBLAS. `sine_conv` and
`sine_linear` are whole layers, and save only their inputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..runtime.registration import register_op
from ..runtime.stages import Stage, record_step
from ..utils.layout import allocate_tensor, empty_like_each, is_channels_last, maybe_contiguous, to_contiguous
from ..utils.precision import disable_autocast, get_conv_tf32, get_matmul_tf32
from . import stages, torch_impl
from .params import ConvConfig, SineParams
from .torch_impl import Gradients

MAX_FUSED_LINEAR_BATCH = 64  # Above it, reading W no longer bounds the product, and cuBLAS is faster.


class SineArgs(Protocol):
    """The arguments of any op that has a sine weight. `SineParams` describes them."""

    @property
    def raw_weight(self) -> Tensor: ...
    @property
    def amplitude(self) -> Tensor | None: ...
    @property
    def frequency(self) -> Tensor | None: ...
    @property
    def phase(self) -> Tensor | None: ...
    @property
    def basis(self) -> str: ...


def make_sine_params(args: SineArgs, channels_last: bool = False) -> SineParams:
    """Return the sine weight's tensors in the dense layouts that the kernels read."""
    return SineParams(
        to_contiguous(args.raw_weight, channels_last),
        maybe_contiguous(args.amplitude),
        maybe_contiguous(args.frequency),
        maybe_contiguous(args.phase),
        args.basis,
    )


def allocate_sine_gradients(args: SineArgs, channels_last: bool = False) -> Gradients:
    """Return uninitialized gradients of W, A, B and φ."""
    grad_weight = allocate_tensor(args.raw_weight, args.raw_weight.shape, channels_last)
    return grad_weight, *empty_like_each(args.amplitude, args.frequency, args.phase)


class WeightArgs(NamedTuple):
    raw_weight: Tensor
    amplitude: Tensor | None
    frequency: Tensor | None
    phase: Tensor | None
    basis: str
    dtype: torch.dtype  # of W̃
    channels_last: bool  # of W̃
    raw_channels_last: bool  # of W and its gradient


def _decompose_weight(args: WeightArgs) -> Tensor:
    sine_params = SineParams(args.raw_weight, args.amplitude, args.frequency, args.phase, args.basis)
    return torch_impl.compute_weight(sine_params, args.dtype, args.channels_last)


def _run_weight_forward(backend: str, args: WeightArgs) -> Tensor:
    return stages.WEIGHT(
        backend, make_sine_params(args, args.raw_channels_last), args.dtype, args.channels_last
    )


def _run_weight_backward(backend: str, args: WeightArgs, needs_input_grad: bool, grad: Tensor) -> Gradients:
    grad = to_contiguous(grad, is_channels_last(grad))
    return stages.WEIGHT_BACKWARD(backend, grad, make_sine_params(args, args.raw_channels_last))


def _allocate_weight(backend: str, args: WeightArgs) -> Tensor:
    return allocate_tensor(args.raw_weight, args.raw_weight.shape, args.channels_last, args.dtype)


sine_weight = register_op(
    "sine_weight",
    WeightArgs,
    differentiable_input_count=4,
    decomposition=_decompose_weight,
    forward=_run_weight_forward,
    fake_forward=_allocate_weight,
    backward=_run_weight_backward,
    fake_backward=lambda args, needs_input_grad: allocate_sine_gradients(args, args.raw_channels_last),
)


class ConvArgs(NamedTuple):
    x: Tensor
    raw_weight: Tensor
    amplitude: Tensor | None
    frequency: Tensor | None
    phase: Tensor | None
    bias: Tensor | None
    basis: str
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int  # 1, or the channel count
    channels_last: bool  # of x and the result


def _make_conv_config(args: ConvArgs) -> ConvConfig:
    return ConvConfig(
        tuple(args.stride), tuple(args.padding), tuple(args.dilation), args.channels_last, args.groups
    )


def _make_conv_inputs(args: ConvArgs) -> tuple[Tensor, SineParams, Tensor | None, ConvConfig]:
    x = to_contiguous(args.x, args.channels_last)
    return x, make_sine_params(args), maybe_contiguous(args.bias), _make_conv_config(args)


def _decompose_conv(args: ConvArgs) -> Tensor:
    x, sine_params, bias, conv_config = _make_conv_inputs(args)
    weight = torch_impl.compute_weight(sine_params, x.dtype, args.channels_last)
    return stages.convolve_in_layout(x, weight, bias, conv_config)


def _run_conv_forward(backend: str, args: ConvArgs) -> Tensor:
    stage = stages.CONV if args.groups == 1 else stages.DEPTHWISE
    return stage(backend, *_make_conv_inputs(args), get_conv_tf32())


def _run_conv_backward(backend: str, args: ConvArgs, needs_input_grad: bool, grad: Tensor) -> Gradients:
    stage = stages.CONV_BACKWARD if args.groups == 1 else stages.DEPTHWISE_BACKWARD
    grad = to_contiguous(grad, args.channels_last)
    return stage(backend, grad, *_make_conv_inputs(args), get_conv_tf32(), needs_input_grad)


def _allocate_conv_output(backend: str, args: ConvArgs) -> Tensor:
    shape = _make_conv_config(args).get_output_shape(args.x.shape, args.raw_weight.shape)
    return allocate_tensor(args.x, shape, args.channels_last)


def _allocate_conv_gradients(args: ConvArgs, needs_input_grad: bool) -> Gradients:
    grad_x = allocate_tensor(args.x, args.x.shape, args.channels_last) if needs_input_grad else None
    return grad_x, *allocate_sine_gradients(args), *empty_like_each(args.bias)


sine_conv = register_op(
    "sine_conv",
    ConvArgs,
    differentiable_input_count=6,
    decomposition=_decompose_conv,
    forward=_run_conv_forward,
    fake_forward=_allocate_conv_output,
    backward=_run_conv_backward,
    fake_backward=_allocate_conv_gradients,
)


class LinearArgs(NamedTuple):
    x: Tensor  # (N, in_features). Only the decomposition takes more batch axes.
    raw_weight: Tensor
    amplitude: Tensor | None
    frequency: Tensor | None
    phase: Tensor | None
    bias: Tensor | None
    basis: str


def _decompose_linear(args: LinearArgs) -> Tensor:
    sine_params = SineParams(args.raw_weight, args.amplitude, args.frequency, args.phase, args.basis)
    weight = torch_impl.compute_weight(sine_params, args.x.dtype, False)
    return torch.nn.functional.linear(
        args.x, weight, None if args.bias is None else args.bias.to(args.x.dtype)
    )


def _make_linear_inputs(args: LinearArgs) -> tuple[Any, ...]:
    return to_contiguous(args.x), make_sine_params(args), maybe_contiguous(args.bias), get_matmul_tf32()


def _run_linear_stage(stage: Stage, backend: str, x: Tensor, inputs: tuple[Any, ...]) -> Any:
    """Select by the batch size here, inside the op, so that a compiled model needs no guard on it."""
    if len(x) <= MAX_FUSED_LINEAR_BATCH:
        return stage(backend, *inputs)
    record_step(stage.name, "torch", f"the fused kernel takes a batch of up to {MAX_FUSED_LINEAR_BATCH}")
    with disable_autocast(x):
        return stage.torch_impl(backend, *inputs)


def _run_linear_forward(backend: str, args: LinearArgs) -> Tensor:
    return _run_linear_stage(stages.LINEAR, backend, args.x, _make_linear_inputs(args))


def _run_linear_backward(backend: str, args: LinearArgs, needs_input_grad: bool, grad: Tensor) -> Gradients:
    inputs = to_contiguous(grad), *_make_linear_inputs(args), needs_input_grad
    return _run_linear_stage(stages.LINEAR_BACKWARD, backend, args.x, inputs)


def _allocate_linear_output(backend: str, args: LinearArgs) -> Tensor:
    return allocate_tensor(args.x, (args.x.shape[0], args.raw_weight.shape[0]))


def _allocate_linear_gradients(args: LinearArgs, needs_input_grad: bool) -> Gradients:
    grad_x = allocate_tensor(args.x, args.x.shape) if needs_input_grad else None
    return grad_x, *allocate_sine_gradients(args), *empty_like_each(args.bias)


sine_linear = register_op(
    "sine_linear",
    LinearArgs,
    differentiable_input_count=6,
    decomposition=_decompose_linear,
    forward=_run_linear_forward,
    fake_forward=_allocate_linear_output,
    backward=_run_linear_backward,
    fake_backward=_allocate_linear_gradients,
)
