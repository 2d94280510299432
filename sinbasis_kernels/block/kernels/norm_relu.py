"""Batch normalization and ReLU of the pooled values x, which are channels-last. y has either layout.

Kernels take `norm_ptrs`, the pointers to (mean, variance, weight, bias), each of the shape (C,). In the
equations, inverse_std = 1 / √(variance + eps) and scale = weight · inverse_std.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import assume_multiple_of, get_block_offsets, load_tile, store_tile
from ...triton_utils.reduction import reduce_partials
from ...triton_utils.tiling import cdiv, get_block_size, get_chunk_count, get_index_dtype, get_vector_width
from ...utils.layout import allocate_tensor
from ..torch_impl import NormParams


@triton.jit
def _load_norm(
    norm_ptrs: tl.tuple, eps: tl.tensor, channels: tl.tensor, channel_count: tl.tensor
) -> tl.tuple:
    """Return the mean, inverse_std, scale and bias of `channels`, in float32."""
    mean, variance, weight, bias = [
        tl.load(norm_ptrs[i] + channels, channels < channel_count, other=1.0).to(tl.float32)
        for i in (0, 1, 2, 3)
    ]
    inverse_std = 1 / tl.sqrt_rn(variance + tl.cast(eps, tl.float32))
    return mean, inverse_std, inverse_std * weight, bias


@Kernel
@triton.jit(do_not_specialize=["batch_size", "spatial_size", "chunk_count"])
def _norm_relu_kernel(
    x_ptr: tl.tensor,
    output_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    norm_ptrs: tl.tuple,
    eps: tl.tensor,
    batch_size: tl.tensor,
    spatial_size: tl.tensor,
    channel_count: tl.tensor,
    chunk_count: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    Y_CHANNELS_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """Compute output = y = relu((x − mean) · scale + bias) or, if `grad_y_ptr` is given, the backward pass.

    With g = grad_y where y > 0 and 0 elsewhere, the backward pass computes:

        output = grad_x = g · scale
        partials[chunk] = (grad_bias, grad_scale) = (Σ g, Σ g · (x − mean)) over the chunk's positions

    Shapes: x, output and grad_y (N, C, H, W); partials (chunk_count, 2, C) or None. x and grad_x are
        channels-last, and Y_CHANNELS_LAST is the layout of y and grad_y.
    Grid: chunk_count · block_count programs. Each takes a block of BLOCK_N channels, and every
        `chunk_count`-th tile of BLOCK_M positions.
    """
    spatial_size = assume_multiple_of(spatial_size.to(INDEX_DTYPE), VECTOR_WIDTH)
    block_count = tl.num_programs(0) // chunk_count
    chunk_index = tl.program_id(0) // block_count
    channels = get_block_offsets(tl.program_id(0) % block_count, BLOCK_N, tl.int32)
    position_count = batch_size * spatial_size
    shape = (position_count, channel_count, spatial_size)
    mean, _, scale, bias = _load_norm(norm_ptrs, eps, channels[None, :], channel_count)
    grad_bias, grad_scale = (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),) * 2
    for tile_index in range(chunk_index, tl.cdiv(position_count, BLOCK_M), chunk_count):
        positions = get_block_offsets(tile_index, BLOCK_M, INDEX_DTYPE)
        centered = load_tile(x_ptr, positions, channels, shape, CHANNELS_LAST=True).to(tl.float32) - mean
        normalized = centered * scale + bias
        if grad_y_ptr is None:
            y = tl.where(normalized < 0, 0.0, normalized)  # This form propagates NaN.
            store_tile(output_ptr, y, positions, channels, shape, Y_CHANNELS_LAST)
        else:
            grad_normalized = tl.where(
                normalized <= 0,
                0.0,
                load_tile(grad_y_ptr, positions, channels, shape, Y_CHANNELS_LAST).to(tl.float32),
            )
            store_tile(output_ptr, grad_normalized * scale, positions, channels, shape, CHANNELS_LAST=True)
            grad_bias += grad_normalized
            grad_scale += grad_normalized * centered
    if grad_y_ptr is not None:
        partial_ptrs = partials_ptr + 2 * chunk_index * channel_count + channels
        tl.store(partial_ptrs, tl.sum(grad_bias, 0), channels < channel_count)
        tl.store(partial_ptrs + channel_count, tl.sum(grad_scale, 0), channels < channel_count)


@Kernel
@triton.jit(do_not_specialize=["chunk_count"])
def _norm_gradient_kernel(
    partials_ptr: tl.tensor,
    norm_ptrs: tl.tuple,
    grad_norm_ptrs: tl.tuple,
    eps: tl.tensor,
    channel_count: tl.tensor,
    chunk_count: tl.tensor,
) -> None:
    """Compute the gradients of the norm's four tensors from (grad_bias, grad_scale) = Σ_c partials[c].

        grad_mean = −scale · grad_bias
        grad_variance = −½ · scale · inverse_std² · grad_scale
        grad_weight = inverse_std · grad_scale

    Shapes: partials (chunk_count, 2, C); each gradient (C,).
    Grid: one program per 8 channels.
    """
    channels = get_block_offsets(tl.program_id(0), 8, tl.int32)
    mask = channels < channel_count
    grad_bias = reduce_partials(partials_ptr + channels, mask, chunk_count, 2 * channel_count, 128)
    grad_scale = reduce_partials(
        partials_ptr + channel_count + channels, mask, chunk_count, 2 * channel_count, 128
    )
    _, inverse_std, scale, _ = _load_norm(norm_ptrs, eps, channels, channel_count)
    grad_mean = -scale * grad_bias
    grad_variance = -0.5 * scale * inverse_std * inverse_std * grad_scale
    grad_weight = inverse_std * grad_scale
    grads = (grad_mean, grad_variance, grad_weight, grad_bias)
    for i in tl.static_range(4):
        tl.store(grad_norm_ptrs[i] + channels, grads[i], mask=mask)


def _get_norm_tensors(norm: NormParams) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return norm.mean, norm.variance, norm.weight, norm.bias


def _launch_norm_relu(
    x: Tensor, output: Tensor, grad_y: Tensor | None, norm: NormParams, channels_last: bool
) -> Tensor | None:
    """Fill `output` with y or, if `grad_y` is given, fill it with grad_x and return the partials."""
    batch_size, channel_count, height, width = x.shape
    spatial_size = height * width
    block_n = get_block_size(channel_count, 64 if channels_last else 32)
    device_properties = get_device_properties(x)
    block_m = device_properties.config.scale_tile(2048 // block_n)
    tile_count, block_count = cdiv(batch_size * spatial_size, block_m), cdiv(channel_count, block_n)
    chunk_count = get_chunk_count(device_properties, tile_count, block_count, programs_per_sm=8)
    partials = None if grad_y is None else x.new_empty((chunk_count, 2, channel_count), dtype=torch.float32)
    _norm_relu_kernel[(chunk_count * block_count,)](
        x_ptr=x,
        output_ptr=output,
        grad_y_ptr=grad_y,
        partials_ptr=partials,
        norm_ptrs=_get_norm_tensors(norm),
        eps=norm.eps,
        batch_size=batch_size,
        spatial_size=spatial_size,
        channel_count=channel_count,
        chunk_count=chunk_count,
        VECTOR_WIDTH=1 if channels_last else get_vector_width(spatial_size),
        Y_CHANNELS_LAST=channels_last,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX_DTYPE=get_index_dtype(x),
    )
    return partials


def forward(x: Tensor, norm: NormParams, channels_last: bool) -> Tensor:
    """Compute y = relu(batch_norm(x)), in the layout `channels_last`."""
    y = allocate_tensor(x, x.shape, channels_last)
    _launch_norm_relu(x, y, None, norm, channels_last)
    return y


def backward(grad_y: Tensor, x: Tensor, norm: NormParams, channels_last: bool) -> tuple[Tensor, ...]:
    """Compute the gradients of x and of the norm's mean, variance, weight and bias."""
    grad_x = allocate_tensor(x, x.shape, channels_last=True)
    norm_tensors = _get_norm_tensors(norm)
    norm_grads = tuple(map(torch.empty_like, norm_tensors))
    partials = _launch_norm_relu(x, grad_x, grad_y, norm, channels_last)
    assert partials is not None
    channel_count = x.shape[1]
    _norm_gradient_kernel[(cdiv(channel_count, 8),)](
        partials_ptr=partials,
        norm_ptrs=norm_tensors,
        grad_norm_ptrs=norm_grads,
        eps=norm.eps,
        channel_count=channel_count,
        chunk_count=len(partials),
        maxnreg=MAX_REGISTERS,
    )
    return grad_x, *norm_grads
