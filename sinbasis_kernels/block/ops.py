"""The block as registered ops: first max pooling with the batch statistics, then batch norm and ReLU.

Batch norm and ReLU are monotonic in each channel, increasing or decreasing with the sign of the norm's
weight. So pooling can come first, in the pass that computes the statistics, and the rest runs on pooled
values. The statistics are differentiable outputs, so ranks can reduce them between the two ops.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..runtime.registration import register_op
from ..sine.ops import allocate_sine_gradients, make_sine_params
from ..sine.torch_impl import Gradients, compute_weight
from ..utils.layout import allocate_tensor, empty_like_each, to_contiguous
from ..utils.precision import get_conv_tf32
from . import stages, torch_impl
from .torch_impl import NormParams, PoolConfig, StatisticsGrads

_SAVED_NAMES = "mean", "variance", "argmax_indices"
OptionalTensors = tuple[Tensor | None, ...]


class PoolStatsArgs(NamedTuple):
    y: Tensor  # the convolution's output, (N, C, H, W)
    norm_weight: Tensor  # (C,). Its sign selects the maximum or the minimum of each window.
    pool_size: Sequence[int]
    has_statistics: bool  # whether to return each channel's mean and variance


class ConvPoolStatsArgs(NamedTuple):
    """As `PoolStatsArgs`, with the input and the sine weight of the convolution in place of y."""

    x: Tensor
    raw_weight: Tensor
    amplitude: Tensor | None
    frequency: Tensor | None
    phase: Tensor | None
    norm_weight: Tensor
    basis: str
    pool_size: Sequence[int]
    has_statistics: bool


def _make_pool_config(args: PoolStatsArgs | ConvPoolStatsArgs) -> PoolConfig:
    height, width = args.pool_size
    return PoolConfig((height, width), args.has_statistics)


def _to_channels_last(x: Tensor) -> Tensor:
    return to_contiguous(x, channels_last=True)


def _make_statistics_grads(
    grad_mean: Tensor, grad_variance: Tensor, mean: Tensor | None
) -> StatisticsGrads | None:
    return None if mean is None else StatisticsGrads(*map(to_contiguous, (grad_mean, grad_variance, mean)))


def _run_pool_stats_forward(backend: str, args: PoolStatsArgs) -> OptionalTensors:
    y, norm_weight = _to_channels_last(args.y), to_contiguous(args.norm_weight)
    return tuple(stages.POOL_STATS(backend, y, norm_weight, _make_pool_config(args)))


def _run_pool_stats_backward(
    backend: str,
    args: PoolStatsArgs,
    needs_input_grad: bool,
    grad: Tensor,
    grad_mean: Tensor,
    grad_variance: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    argmax_indices: Tensor,
) -> Tensor:
    return stages.POOL_STATS_BACKWARD(
        backend,
        *map(_to_channels_last, (grad, argmax_indices, args.y)),
        _make_statistics_grads(grad_mean, grad_variance, mean),
        _make_pool_config(args),
    )


max_pool_stats = register_op(
    "max_pool_stats",
    PoolStatsArgs,
    differentiable_input_count=1,
    saved_names=_SAVED_NAMES,
    auxiliary_output_count=2,
    decomposition=lambda args: torch_impl.decompose_pool_stats(
        args.y, args.norm_weight, _make_pool_config(args)
    ),
    forward=_run_pool_stats_forward,
    fake_forward=lambda backend, args: tuple(_make_pool_config(args).allocate_results(args.y, args.y.shape)),
    backward=_run_pool_stats_backward,
    fake_backward=lambda args, needs_input_grad: allocate_tensor(args.y, args.y.shape, channels_last=True),
)


def _decompose_conv_pool_stats(args: ConvPoolStatsArgs) -> OptionalTensors:
    weight = compute_weight(make_sine_params(args), args.x.dtype, True)
    y = stages.convolve_with_same_padding(_to_channels_last(args.x), weight)
    return torch_impl.decompose_pool_stats(y, to_contiguous(args.norm_weight), _make_pool_config(args))


def _run_conv_pool_stats_forward(backend: str, args: ConvPoolStatsArgs) -> OptionalTensors:
    x, norm_weight, pool = _to_channels_last(args.x), to_contiguous(args.norm_weight), _make_pool_config(args)
    return tuple(
        stages.CONV_POOL_STATS(backend, x, make_sine_params(args), norm_weight, pool, get_conv_tf32())
    )


def _run_conv_pool_stats_backward(
    backend: str,
    args: ConvPoolStatsArgs,
    needs_input_grad: bool,
    grad: Tensor,
    grad_mean: Tensor,
    grad_variance: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    argmax_indices: Tensor,
) -> Gradients:
    return stages.CONV_POOL_STATS_BACKWARD(
        backend,
        *map(_to_channels_last, (grad, argmax_indices, args.x)),
        make_sine_params(args),
        _make_statistics_grads(grad_mean, grad_variance, mean),
        _make_pool_config(args),
        get_conv_tf32(),
        needs_input_grad,
    )


def _allocate_conv_pool_stats(backend: str, args: ConvPoolStatsArgs) -> OptionalTensors:
    shape = stages.get_conv_output_shape(args.x, args.raw_weight)
    return tuple(_make_pool_config(args).allocate_results(args.x, shape))


def _allocate_conv_pool_stats_gradients(args: ConvPoolStatsArgs, needs_input_grad: bool) -> Gradients:
    grad_x = allocate_tensor(args.x, args.x.shape, channels_last=True) if needs_input_grad else None
    return grad_x, *allocate_sine_gradients(args)


sine_conv_max_pool_stats = register_op(
    "sine_conv_max_pool_stats",
    ConvPoolStatsArgs,
    differentiable_input_count=5,
    saved_names=_SAVED_NAMES,
    auxiliary_output_count=2,
    decomposition=_decompose_conv_pool_stats,
    forward=_run_conv_pool_stats_forward,
    fake_forward=_allocate_conv_pool_stats,
    backward=_run_conv_pool_stats_backward,
    fake_backward=_allocate_conv_pool_stats_gradients,
)


class NormReluArgs(NamedTuple):
    x: Tensor  # the pooled values, (N, C, H, W)
    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float
    channels_last: bool  # of the result


def _make_norm_relu_inputs(args: NormReluArgs) -> tuple[Tensor, NormParams, bool]:
    mean, variance, weight, bias = map(to_contiguous, (args.mean, args.variance, args.weight, args.bias))
    return _to_channels_last(args.x), NormParams(mean, variance, weight, bias, args.eps), args.channels_last


def _run_norm_relu_backward(
    backend: str, args: NormReluArgs, needs_input_grad: bool, grad: Tensor
) -> Gradients:
    grad = to_contiguous(grad, args.channels_last)
    return stages.NORM_RELU_BACKWARD(backend, grad, *_make_norm_relu_inputs(args))


def _allocate_norm_relu_gradients(args: NormReluArgs, needs_input_grad: bool) -> Gradients:
    grad_x = allocate_tensor(args.x, args.x.shape, channels_last=True)
    return grad_x, *empty_like_each(args.mean, args.variance, args.weight, args.bias)


norm_relu = register_op(
    "norm_relu",
    NormReluArgs,
    differentiable_input_count=5,
    decomposition=lambda args: torch_impl.norm_relu_forward(*_make_norm_relu_inputs(args)),
    forward=lambda backend, args: stages.NORM_RELU(backend, *_make_norm_relu_inputs(args)),
    fake_forward=lambda backend, args: allocate_tensor(args.x, args.x.shape, args.channels_last),
    backward=_run_norm_relu_backward,
    fake_backward=_allocate_norm_relu_gradients,
)
