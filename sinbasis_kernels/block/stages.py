"""The stages of the block's ops."""

from torch import Tensor

from ..runtime.stages import Stage
from ..sine import stages as sine_stages
from ..sine.params import SineParams, make_same_padding_config
from ..sine.torch_impl import conv_backward
from ..utils.layout import allocate_tensor
from ..utils.precision import Tf32, get_compute_dtype
from . import torch_impl
from .torch_impl import PoolConfig, PoolStats, StatisticsGrads

POOL_STATS = Stage(
    "pool and statistics",
    torch_impl=torch_impl.compute_pool_stats,
    triton_impl="block.kernels.pool_stats:forward",
    activation_count=1,
)
POOL_STATS_BACKWARD = Stage(
    "pool and statistics backward",
    torch_impl=torch_impl.pool_stats_backward,
    triton_impl="block.kernels.pool_stats:backward",
    activation_count=3,
)
NORM_RELU = Stage(
    "norm and ReLU",
    torch_impl=torch_impl.norm_relu_forward,
    triton_impl="block.kernels.norm_relu:forward",
    activation_count=1,
)
NORM_RELU_BACKWARD = Stage(
    "norm and ReLU backward",
    torch_impl=torch_impl.norm_relu_backward,
    triton_impl="block.kernels.norm_relu:backward",
    activation_count=2,
    is_discontinuous=True,
)


def get_conv_output_shape(x: Tensor, raw_weight: Tensor) -> list[int]:
    """Return the shape of the block's convolution's output."""
    return [x.shape[0], raw_weight.shape[0], *x.shape[2:]]


def convolve_with_same_padding(x: Tensor, weight: Tensor) -> Tensor:
    """Return the block's convolution in torch, channels-last."""
    return sine_stages.convolve_in_layout(x, weight, None, make_same_padding_config(weight.shape[2:]))


def _run_unfused_conv_pool_stats(
    backend: str, x: Tensor, sine_params: SineParams, norm_weight: Tensor, pool: PoolConfig, tf32: Tf32
) -> PoolStats:
    weight = sine_stages.WEIGHT(backend, sine_params, x.dtype, True)
    shape = get_conv_output_shape(x, sine_params.raw_weight)
    if len(chunks := torch_impl.get_chunk_slices(x, shape)) == 1:
        return POOL_STATS(backend, convolve_with_same_padding(x, weight), norm_weight, pool)
    outputs = ((chunk, convolve_with_same_padding(x[chunk], weight)) for chunk in chunks)
    return torch_impl.compute_chunked_pool_stats(outputs, shape, norm_weight, pool, x)


def _run_unfused_conv_pool_stats_backward(
    backend: str,
    grad_pooled: Tensor,
    argmax_indices: Tensor,
    x: Tensor,
    sine_params: SineParams,
    statistics_grads: StatisticsGrads | None,
    pool: PoolConfig,
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, ...]:
    weight = sine_stages.WEIGHT(backend, sine_params, x.dtype, True)
    conv_config = make_same_padding_config(weight.shape[2:])
    chunks = torch_impl.get_chunk_slices(x, get_conv_output_shape(x, weight))
    position_count = x.numel() // x.shape[1]
    grad_x = allocate_tensor(x, x.shape, channels_last=True) if needs_input_grad else None
    grad_weight = weight.new_zeros((), dtype=get_compute_dtype(x))
    for chunk in chunks:
        y = convolve_with_same_padding(x[chunk], weight)
        inputs = grad_pooled[chunk], argmax_indices[chunk], y, statistics_grads, pool
        if len(chunks) == 1:
            grad_y = POOL_STATS_BACKWARD(backend, *inputs)
        else:
            grad_y = torch_impl.compute_input_gradient(*inputs, position_count)
        grad_x_chunk, grad_weight_term, _ = conv_backward(
            grad_y, x[chunk], weight, conv_config, needs_input_grad, False
        )
        grad_weight = grad_weight + grad_weight_term.to(grad_weight.dtype)
        if grad_x is not None:
            grad_x[chunk] = grad_x_chunk
    return grad_x, *sine_stages.WEIGHT_BACKWARD(backend, grad_weight, sine_params)


CONV_POOL_STATS = Stage(
    "sine convolution, pool and statistics",
    torch_impl=_run_unfused_conv_pool_stats,
    triton_impl="block.kernels.pool_stats:forward_with_conv",
    activation_count=1,
    calls_stages=True,
)
CONV_POOL_STATS_BACKWARD = Stage(
    "sine convolution, pool and statistics backward",
    torch_impl=_run_unfused_conv_pool_stats_backward,
    triton_impl="block.kernels.pool_stats:backward_with_conv",
    activation_count=3,
    calls_stages=True,
)
