"""The stages of the sine ops. Their torch implementations compute W̃, and then call cuDNN or cuBLAS."""

import torch
from torch import Tensor

from ..runtime.stages import Stage
from ..utils.layout import empty_like_each, to_contiguous
from ..utils.precision import Tf32
from . import torch_impl
from .params import ConvConfig, SineParams

WEIGHT = Stage(
    "sine weight",
    torch_impl=torch_impl.compute_weight,
    triton_impl="sine.kernels.weight:forward",
    activation_count=0,
)
WEIGHT_BACKWARD = Stage(
    "sine weight backward",
    torch_impl=torch_impl.weight_backward,
    triton_impl="sine.kernels.weight:backward",
    activation_count=0,
)


def convolve_in_layout(x: Tensor, weight: Tensor, bias: Tensor | None, conv_config: ConvConfig) -> Tensor:
    """Convolve in torch, and restore the memory layout, which some of its convolutions drop."""
    return to_contiguous(torch_impl.conv_forward(x, weight, bias, conv_config), conv_config.channels_last)


def _run_unfused_conv(
    backend: str, x: Tensor, sine_params: SineParams, bias: Tensor | None, conv_config: ConvConfig, tf32: Tf32
) -> Tensor:
    weight = WEIGHT(backend, sine_params, x.dtype, conv_config.channels_last)
    return convolve_in_layout(x, weight, bias, conv_config)


def _run_unfused_conv_backward(
    backend: str,
    grad_y: Tensor,
    x: Tensor,
    sine_params: SineParams,
    bias: Tensor | None,
    conv_config: ConvConfig,
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, ...]:
    weight = WEIGHT(backend, sine_params, x.dtype, conv_config.channels_last)
    grad_x, grad_weight, grad_bias = torch_impl.conv_backward(
        grad_y, x, weight, conv_config, needs_input_grad, bias is not None
    )
    return (
        to_contiguous(grad_x, conv_config.channels_last) if needs_input_grad else None,
        *WEIGHT_BACKWARD(backend, grad_weight, sine_params),
        None if bias is None else grad_bias.to(bias.dtype),
    )


CONV = Stage(
    "sine convolution",
    torch_impl=_run_unfused_conv,
    triton_impl="sine.kernels.conv:forward",
    activation_count=1,
    calls_stages=True,
)
CONV_BACKWARD = Stage(
    "sine convolution backward",
    torch_impl=_run_unfused_conv_backward,
    triton_impl="sine.kernels.conv:backward",
    activation_count=2,
    calls_stages=True,
)
DEPTHWISE = Stage(
    "depthwise sine convolution",
    torch_impl=_run_unfused_conv,
    triton_impl="sine.kernels.depthwise:forward",
    activation_count=1,
    calls_stages=True,
)
DEPTHWISE_BACKWARD = Stage(
    "depthwise sine convolution backward",
    torch_impl=_run_unfused_conv_backward,
    triton_impl="sine.kernels.depthwise:backward",
    activation_count=2,
    calls_stages=True,
)


def _run_unfused_linear(
    backend: str, x: Tensor, sine_params: SineParams, bias: Tensor | None, tf32: Tf32
) -> Tensor:
    outputs = [
        x @ WEIGHT(backend, sine_params.slice_rows(chunk), x.dtype, False).T
        for chunk in torch_impl.get_chunk_slices(x, sine_params)
    ]
    y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
    return y if bias is None else y.add_(bias)


def _run_unfused_linear_backward(
    backend: str,
    grad_y: Tensor,
    x: Tensor,
    sine_params: SineParams,
    bias: Tensor | None,
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, ...]:
    chunks = torch_impl.get_chunk_slices(x, sine_params)
    grad_x: Tensor | None = None
    grads = empty_like_each(*sine_params.tensors) if len(chunks) > 1 else ()
    for chunk in chunks:
        grad_chunk, chunk_params = grad_y[:, chunk], sine_params.slice_rows(chunk)
        if needs_input_grad and len(chunks) > 1:  # On a CPU, the sine takes longer than the products.
            term, chunk_grads = torch_impl.linear_backward(grad_chunk, x, chunk_params)
            grad_x = term if grad_x is None else grad_x.add_(term)
        else:
            if needs_input_grad:
                grad_x = grad_chunk @ WEIGHT(backend, chunk_params, x.dtype, False)
            chunk_grads = WEIGHT_BACKWARD(backend, grad_chunk.T @ x, chunk_params)
        for grad, chunk_grad in zip(grads, chunk_grads, strict=False):
            if grad is not None and chunk_grad is not None:
                grad[chunk] = chunk_grad
    return grad_x, *(grads or chunk_grads), None if bias is None else grad_y.sum(0, dtype=bias.dtype)


LINEAR = Stage(
    "sine linear",
    torch_impl=_run_unfused_linear,
    triton_impl="sine.kernels.linear:forward",
    activation_count=1,
    calls_stages=True,
)
LINEAR_BACKWARD = Stage(
    "sine linear backward",
    torch_impl=_run_unfused_linear_backward,
    triton_impl="sine.kernels.linear:backward",
    activation_count=2,
    calls_stages=True,
)
