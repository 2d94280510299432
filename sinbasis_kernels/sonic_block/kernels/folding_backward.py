"""The backward pass of the kernels in `folding`.

Their input `sums` is Σ g · [vᵀ, 1] over each sample's positions, (N, C, M + 1), where g is the gradient of
the activation's input.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets, store_block
from ...triton_utils.reduction import get_program_block, reduce_partials
from ...triton_utils.tiling import cdiv
from ...utils.layout import empty_like_each
from ..params import FoldedNorm, NormGradients, NormParams
from .folding import (
    BLOCK,
    BLOCK_POOLS,
    BLOCK_SIZE,
    DOT_OPTIONS,
    POOL_NAMES,
    POOLS,
    SIZE_NAMES,
    get_pooling_arguments,
    get_sample_block,
    load_float_block,
    locate_members,
    multiply_by_covariance,
)
from .tiles import load_channel_values, store_channel_values


@triton.jit
def _load_centered_sums(
    sums_ptr: tl.tensor, mode_mean_ptr: tl.tensor, index: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    """Return Σ g · (v − mode_mean)ᵀ at `index`, (sample, channels, modes), and Σ g. `shape` is (C, M)."""
    sample, channels, modes = index
    out_channels, mode_count = shape
    row_ptrs = sums_ptr + (sample.to(tl.int64) * out_channels + channels) * (mode_count + 1)
    grad_sum = tl.load(row_ptrs + mode_count, channels < out_channels, other=0.0)
    mask = (channels < out_channels)[:, None] & (modes < mode_count)[None, :]
    products = tl.load(row_ptrs[:, None] + modes[None, :], mask, other=0.0)
    mode_mean = load_channel_values(mode_mean_ptr, sample, modes, mode_count)
    return products - grad_sum[:, None] * mode_mean[None, :], grad_sum


@Kernel
@triton.jit(do_not_specialize=SIZE_NAMES)
def _scale_gradient_kernel(
    sums_ptr: tl.tensor,
    mode_mean_ptr: tl.tensor,
    deviation_ptr: tl.tensor,
    out_mix_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor,
    grad_sum_ptr: tl.tensor,
    projected_mean_ptr: tl.tensor,
    out_channels: tl.tensor,
    mode_count: tl.tensor,
) -> None:
    """Compute the gradient of the scale, Σ g, and out_mix · mode_mean, each (N, C).

    Grid: (N · cdiv(out_channels, BLOCK),).
    """
    sample, channels = get_sample_block(out_channels)
    grad_scale, grad_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    projected_mean = tl.zeros((BLOCK,), tl.float32)
    for mode_block in range(tl.cdiv(mode_count, BLOCK)):
        modes = get_block_offsets(mode_block, BLOCK, tl.int32)
        out_mix = load_float_block(out_mix_ptr, channels, modes, out_channels, mode_count)
        index, shape = (sample, channels, modes), (out_channels, mode_count)
        products, grad_sum = _load_centered_sums(sums_ptr, mode_mean_ptr, index, shape)
        grad_scale += tl.sum(out_mix * products, 1)
        projected_mean += tl.sum(
            out_mix * load_channel_values(mode_mean_ptr, sample, modes, mode_count)[None, :], 1
        )
    grad_scale += grad_sum * load_channel_values(deviation_ptr, sample, channels, out_channels)
    store_channel_values(grad_scale_ptr, grad_scale, sample, channels, out_channels)
    store_channel_values(grad_sum_ptr, grad_sum, sample, channels, out_channels)
    store_channel_values(projected_mean_ptr, projected_mean, sample, channels, out_channels)


@Kernel
@triton.jit(do_not_specialize=POOL_NAMES)
def _moment_gradient_kernel(
    grad_scale_ptr: tl.tensor,
    grad_sum_ptr: tl.tensor,
    projected_mean_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    deviation_ptr: tl.tensor,
    inverse_std_ptr: tl.tensor,
    grad_mean_ptr: tl.tensor,
    variance_weight_ptr: tl.tensor,
    constant_ptr: tl.tensor,
    pool_count: tl.tensor,
    pool_stride: tl.tensor,
    member_count: tl.tensor,
    member_stride: tl.tensor,
    out_channels: tl.tensor,
    HAS_STATISTICS: tl.constexpr,
) -> None:
    """Compute the gradient of each channel's mean, and twice that of its variance, variance_weight.

    The gradient of z = out_mix · v is scale · g + (variance_weight · z + constant) / area.

    Grid: (cdiv(pool_count, POOLS),).
    """
    pooling, block_count = (
        (pool_count, pool_stride, member_count, member_stride),
        tl.cdiv(member_count, BLOCK),
    )
    pool_grad_mean, pool_weight = tl.zeros((POOLS,), tl.float32), tl.zeros((POOLS,), tl.float32)
    if HAS_STATISTICS:
        for block in range(block_count):
            offsets, mask = locate_members(pooling, block)
            scale = tl.load(scale_ptr + offsets, mask, other=0.0)
            inverse_std = tl.load(inverse_std_ptr + offsets, mask, other=0.0)
            grad_scale = tl.load(grad_scale_ptr + offsets, mask, other=0.0)
            pool_grad_mean += tl.sum(scale * tl.load(grad_sum_ptr + offsets, mask, other=0.0), 1)
            pool_weight -= tl.sum(grad_scale * scale * inverse_std * inverse_std, 1)
    variance_weight = tl.broadcast_to((pool_weight / member_count)[:, None], (POOLS, BLOCK))
    for block in range(block_count):
        offsets, mask = locate_members(pooling, block)
        deviation = tl.load(deviation_ptr + offsets, mask, other=0.0)
        pooled_term = variance_weight * deviation - (pool_grad_mean / member_count)[:, None]
        grad_sum = tl.load(grad_sum_ptr + offsets, mask, other=0.0)
        grad_mean = grad_sum * tl.load(scale_ptr + offsets, mask, other=0.0) + pooled_term
        constant = pooled_term - variance_weight * tl.load(projected_mean_ptr + offsets, mask, other=0.0)
        tl.store(grad_mean_ptr + offsets, grad_mean, mask)
        tl.store(variance_weight_ptr + offsets, variance_weight, mask)
        tl.store(constant_ptr + offsets, constant, mask)


@Kernel
@triton.jit(do_not_specialize=SIZE_NAMES)
def _mode_gradient_kernel(
    grad_mean_ptr: tl.tensor,
    variance_weight_ptr: tl.tensor,
    constant_ptr: tl.tensor,
    out_mix_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_offset_ptr: tl.tensor,
    out_channels: tl.tensor,
    mode_count: tl.tensor,
    area: tl.tensor,
) -> None:
    """Compute the offset's gradient, and the terms of grad_v = out_mixᵀ · (scale · g) + matrix · v + bias.

    Grid: (N · cdiv(mode_count, BLOCK),). A program computes BLOCK rows of the symmetric matrix.
    """
    sample, modes = get_sample_block(mode_count)
    bias, grad_offset = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for channel_block in range(tl.cdiv(out_channels, BLOCK)):
        channels = get_block_offsets(channel_block, BLOCK, tl.int32)
        out_mix = load_float_block(out_mix_ptr, channels, modes, out_channels, mode_count)
        bias += tl.sum(
            out_mix * load_channel_values(constant_ptr, sample, channels, out_channels)[:, None], 0
        )
        grad_mean = load_channel_values(grad_mean_ptr, sample, channels, out_channels)
        grad_offset += tl.sum(out_mix * grad_mean[:, None], 0)
    store_channel_values(bias_ptr, bias / area, sample, modes, mode_count)
    store_channel_values(grad_offset_ptr, grad_offset, sample, modes, mode_count)
    matrix_ptr += sample.to(tl.int64) * mode_count * mode_count
    for column_block in range(tl.cdiv(mode_count, BLOCK)):
        columns = get_block_offsets(column_block, BLOCK, tl.int32)
        matrix = tl.zeros((BLOCK, BLOCK), tl.float32)
        for channel_block in range(tl.cdiv(out_channels, BLOCK)):
            channels = get_block_offsets(channel_block, BLOCK, tl.int32)
            left = tl.trans(load_float_block(out_mix_ptr, channels, modes, out_channels, mode_count))
            right = load_float_block(out_mix_ptr, channels, columns, out_channels, mode_count)
            right *= load_channel_values(variance_weight_ptr, sample, channels, out_channels)[:, None]
            matrix = tl.dot(left, right, matrix, input_precision="ieee")
        store_block(matrix_ptr, matrix / area, modes[:, None], columns[None, :], mode_count, mode_count)


@Kernel
@triton.jit(do_not_specialize=SIZE_NAMES)
def _parameter_terms_kernel(
    sums_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor,
    grad_mean_ptr: tl.tensor,
    variance_weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    inverse_std_ptr: tl.tensor,
    mode_mean_ptr: tl.tensor,
    mode_offset_ptr: tl.tensor,
    covariance_ptr: tl.tensor,
    out_mix_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    out_channels: tl.tensor,
    mode_count: tl.tensor,
) -> None:
    """Compute each sample's terms of the gradients of [out_mix, filter_bias, weight, bias], (N, C, M + 3).

    Grid: (N · cdiv(out_channels, BLOCK) · cdiv(mode_count + 3, BLOCK),).
    """
    sample, channels, modes = get_program_block(out_channels, mode_count + 3, BLOCK, BLOCK)
    index, shape = (sample, channels, modes), (out_channels, mode_count)
    products, grad_sum = _load_centered_sums(sums_ptr, mode_mean_ptr, index, shape)
    total_mean = load_channel_values(mode_mean_ptr, sample, modes, mode_count)
    total_mean += load_channel_values(mode_offset_ptr, sample, modes, mode_count)
    grad_mean = load_channel_values(grad_mean_ptr, sample, channels, out_channels)[:, None]
    variance_weight = load_channel_values(variance_weight_ptr, sample, channels, out_channels)[:, None]
    terms = variance_weight * multiply_by_covariance(out_mix_ptr, covariance_ptr, index, shape)
    terms += load_channel_values(scale_ptr, sample, channels, out_channels)[:, None] * products
    terms += grad_mean * total_mean[None, :]
    grad_weight = load_channel_values(grad_scale_ptr, sample, channels, out_channels)
    grad_weight *= load_channel_values(inverse_std_ptr, sample, channels, out_channels)
    terms = tl.where((modes == mode_count)[None, :], grad_mean, terms)
    terms = tl.where((modes == mode_count + 1)[None, :], grad_weight[:, None], terms)
    terms = tl.where((modes == mode_count + 2)[None, :], grad_sum[:, None], terms)
    terms_ptr += sample.to(tl.int64) * out_channels * (mode_count + 3)
    store_block(terms_ptr, terms, channels[:, None], modes[None, :], out_channels, mode_count + 3)


@Kernel
@triton.jit(do_not_specialize=["batch_size", *SIZE_NAMES])
def _sum_parameter_terms_kernel(
    terms_ptr: tl.tensor,
    grad_out_mix_ptr: tl.tensor,
    grad_filter_bias_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    batch_size: tl.tensor,
    out_channels: tl.tensor,
    mode_count: tl.tensor,
) -> None:
    """Sum the result of `_parameter_terms_kernel` over the samples.

    Grid: one program per BLOCK consecutive elements of terms[0].
    """
    offsets = get_block_offsets(tl.program_id(0), BLOCK, tl.int32)
    channels, columns = offsets // (mode_count + 3), offsets % (mode_count + 3)
    mask = channels < out_channels
    sums = reduce_partials(terms_ptr + offsets, mask, batch_size, out_channels * (mode_count + 3), 16)
    tl.store(grad_out_mix_ptr + channels * mode_count + columns, sums, mask & (columns < mode_count))
    if grad_filter_bias_ptr is not None:
        tl.store(grad_filter_bias_ptr + channels, sums, mask & (columns == mode_count))
    tl.store(grad_weight_ptr + channels, sums, mask & (columns == mode_count + 1))
    tl.store(grad_bias_ptr + channels, sums, mask & (columns == mode_count + 2))


def fold_norm_backward(
    sums: Tensor, folded: FoldedNorm, norm: NormParams, area: int
) -> tuple[Tensor, Tensor, NormGradients]:
    """Return the matrix and the bias of grad_v, and the other gradients, as `folding` does in torch."""
    batch_size, (out_channels, mode_count) = len(sums), norm.out_mix.shape
    sizes = {"out_channels": out_channels, "mode_count": mode_count}
    channel_program_count = batch_size * cdiv(out_channels, BLOCK_SIZE)
    grad_scale, grad_sum, projected_mean, grad_mean, variance_weight, constant = (
        torch.empty_like(folded.scale) for _ in range(6)
    )
    _scale_gradient_kernel[(channel_program_count,)](
        sums_ptr=sums,
        mode_mean_ptr=folded.mode_mean,
        deviation_ptr=folded.deviation,
        out_mix_ptr=norm.out_mix,
        grad_scale_ptr=grad_scale,
        grad_sum_ptr=grad_sum,
        projected_mean_ptr=projected_mean,
        **sizes,
    )
    pooling = get_pooling_arguments(batch_size, norm)
    _moment_gradient_kernel[(cdiv(pooling["pool_count"], BLOCK_POOLS),)](
        grad_scale_ptr=grad_scale,
        grad_sum_ptr=grad_sum,
        projected_mean_ptr=projected_mean,
        scale_ptr=folded.scale,
        deviation_ptr=folded.deviation,
        inverse_std_ptr=folded.inverse_std,
        grad_mean_ptr=grad_mean,
        variance_weight_ptr=variance_weight,
        constant_ptr=constant,
        HAS_STATISTICS=norm.running_mean is None,
        **pooling,
    )
    matrix, bias, grad_offset = map(
        torch.empty_like, (folded.covariance, folded.mode_mean, folded.mode_offset)
    )
    _mode_gradient_kernel[(batch_size * cdiv(mode_count, BLOCK_SIZE),)](
        grad_mean_ptr=grad_mean,
        variance_weight_ptr=variance_weight,
        constant_ptr=constant,
        out_mix_ptr=norm.out_mix,
        matrix_ptr=matrix,
        bias_ptr=bias,
        grad_offset_ptr=grad_offset,
        area=area,
        **sizes,
        **DOT_OPTIONS,
    )
    terms = sums.new_empty((batch_size, out_channels, mode_count + 3))
    _parameter_terms_kernel[(channel_program_count * cdiv(mode_count + 3, BLOCK_SIZE),)](
        sums_ptr=sums,
        grad_scale_ptr=grad_scale,
        grad_mean_ptr=grad_mean,
        variance_weight_ptr=variance_weight,
        scale_ptr=folded.scale,
        inverse_std_ptr=folded.inverse_std,
        mode_mean_ptr=folded.mode_mean,
        mode_offset_ptr=folded.mode_offset,
        covariance_ptr=folded.covariance,
        out_mix_ptr=norm.out_mix,
        terms_ptr=terms,
        **sizes,
        **DOT_OPTIONS,
    )
    gradients = NormGradients._make((*empty_like_each(*norm[:4]), grad_offset))
    _sum_parameter_terms_kernel[(cdiv(out_channels * (mode_count + 3), BLOCK_SIZE),)](
        terms_ptr=terms,
        grad_out_mix_ptr=gradients.out_mix,
        grad_filter_bias_ptr=gradients.filter_bias,
        grad_weight_ptr=gradients.weight,
        grad_bias_ptr=gradients.bias,
        batch_size=batch_size,
        **sizes,
    )
    return matrix, bias, gradients
