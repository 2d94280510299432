"""The kernels that fold the norm into a scale and a bias, as `sonic_block.folding` does in torch.

They process a few numbers per sample and channel, so every size is a run-time value and the tiles are fixed.
A *pool* is the set of (sample, channel) pairs that share a mean and a variance.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets, load_block, store_block
from ...triton_utils.tiling import cdiv
from ..params import FoldedNorm, NormParams, OffsetParams
from .shift import load_dc_terms
from .tiles import load_channel_values, store_channel_values

BLOCK_SIZE = 32  # channels, modes, or members of a pool
BLOCK_POOLS = 8
BLOCK = tl.constexpr(BLOCK_SIZE)
POOLS = tl.constexpr(BLOCK_POOLS)
DOT_OPTIONS = {"num_warps": 8, "num_stages": 1, "maxnreg": MAX_REGISTERS}  # for a float32 `tl.dot`
SIZE_NAMES = ["in_channels", "out_channels", "mode_count", "field_count", "area"]
POOL_NAMES = ["pool_count", "pool_stride", "member_count", "member_stride", "out_channels"]


@triton.jit
def get_sample_block(count: tl.tensor) -> tl.tuple:
    """Return this program's sample and offsets, in a grid of (N · cdiv(count, BLOCK),)."""
    block_count = tl.cdiv(count, BLOCK)
    return tl.program_id(0) // block_count, get_block_offsets(tl.program_id(0) % block_count, BLOCK, tl.int32)


@triton.jit
def load_float_block(
    matrix_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor, column_count: tl.tensor
) -> tl.tensor:
    """Load matrix[rows, columns] as float32, for two vectors of indices."""
    return load_block(matrix_ptr, rows[:, None], columns[None, :], row_count, column_count).to(tl.float32)


@triton.jit
def multiply_by_covariance(
    out_mix_ptr: tl.tensor, covariance_ptr: tl.tensor, index: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    """Return (out_mix · covariance[sample])[channels, modes]. `shape` is that of out_mix."""
    sample, channels, modes = index
    out_channels, mode_count = shape
    covariance_ptr += sample.to(tl.int64) * mode_count * mode_count
    product = tl.zeros((BLOCK, BLOCK), tl.float32)
    for inner_block in range(tl.cdiv(mode_count, BLOCK)):
        inner = get_block_offsets(inner_block, BLOCK, tl.int32)
        out_mix = load_float_block(out_mix_ptr, channels, inner, out_channels, mode_count)
        covariance = load_float_block(covariance_ptr, inner, modes, mode_count, mode_count)
        product = tl.dot(out_mix, covariance, product, input_precision="ieee")
    return product


@triton.jit
def locate_members(pooling: tl.tuple, member_block: tl.tensor) -> tl.tuple:
    """Return the offsets into (N, C) of a block of the members of this program's pools, and their mask."""
    pool_count, pool_stride, member_count, member_stride = pooling
    pools = get_block_offsets(tl.program_id(0), POOLS, tl.int64)[:, None]
    members = get_block_offsets(member_block, BLOCK, tl.int64)[None, :]
    return pools * pool_stride + members * member_stride, (pools < pool_count) & (members < member_count)


def get_pooling_arguments(batch_size: int, norm: NormParams) -> dict[str, Any]:
    """Return the kernel arguments that `POOL_NAMES` lists."""
    out_channels = len(norm.weight)
    if norm.group_count == 0:
        values = out_channels, 1, batch_size, out_channels, out_channels
    else:
        group_size = out_channels // norm.group_count
        values = batch_size * norm.group_count, group_size, group_size, 1, out_channels
    return dict(zip(POOL_NAMES, values, strict=True))


@Kernel
@triton.jit(do_not_specialize=SIZE_NAMES)
def _mode_moments_kernel(
    sums_ptr: tl.tensor,
    center_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    raw_modes_ptr: tl.tensor,
    in_mix_ptr: tl.tensor,
    mode_mean_ptr: tl.tensor,
    mode_offset_ptr: tl.tensor,
    total_mean_ptr: tl.tensor,
    covariance_ptr: tl.tensor,
    in_channels: tl.tensor,
    mode_count: tl.tensor,
    field_count: tl.tensor,
    area: tl.tensor,
) -> None:
    """Compute the modes' mean, offset and covariance, and total_mean = mean + offset in float64.

    sums is Σ (v − center) · [(v − center)ᵀ, 1], (N, M, M + 1). If it is None, both moments are zero.

    Grid: (N · cdiv(mode_count, BLOCK),).
    """
    sample, modes = get_sample_block(mode_count)
    first_row, is_mode = sample.to(tl.int64) * mode_count, modes < mode_count
    mean = tl.zeros((BLOCK,), tl.float32)
    if sums_ptr is not None:
        sums_ptr += first_row * (mode_count + 1)
        centered_mean = tl.load(sums_ptr + modes * (mode_count + 1) + mode_count, is_mode, other=0.0) / area
        mean = centered_mean + load_channel_values(center_ptr, sample, modes, mode_count)
    for column_block in range(tl.cdiv(mode_count, BLOCK)):
        columns = get_block_offsets(column_block, BLOCK, tl.int32)
        covariance = tl.zeros((BLOCK, BLOCK), tl.float32)
        if sums_ptr is not None:
            column_sum_ptrs = sums_ptr + columns * (mode_count + 1) + mode_count
            column_mean = tl.load(column_sum_ptrs, columns < mode_count, other=0.0) / area
            covariance = load_float_block(sums_ptr, modes, columns, mode_count, mode_count + 1) / area
            covariance -= centered_mean[:, None] * column_mean[None, :]
        sample_ptr = covariance_ptr + first_row * mode_count
        store_block(sample_ptr, covariance, modes[:, None], columns[None, :], mode_count, mode_count)
    offset = tl.zeros((BLOCK,), tl.float64)
    if shift_ptr is not None:
        for channel_block in range(tl.cdiv(in_channels, BLOCK)):
            channels = get_block_offsets(channel_block, BLOCK, tl.int32)
            in_mix = load_float_block(in_mix_ptr, modes, channels, mode_count, in_channels)
            shift = load_channel_values(shift_ptr, sample, channels, in_channels)
            offset += tl.sum(in_mix.to(tl.float64) * shift.to(tl.float64)[None, :], 1)
        amplitude, _, _, unit_gain, _ = load_dc_terms(raw_modes_ptr + modes * field_count, is_mode)
        offset *= amplitude * unit_gain
    store_channel_values(mode_mean_ptr, mean, sample, modes, mode_count)
    store_channel_values(mode_offset_ptr, offset, sample, modes, mode_count)
    store_channel_values(total_mean_ptr, mean.to(tl.float64) + offset, sample, modes, mode_count)


@Kernel
@triton.jit(do_not_specialize=SIZE_NAMES)
def _channel_moments_kernel(
    mode_mean_ptr: tl.tensor,
    total_mean_ptr: tl.tensor,
    covariance_ptr: tl.tensor,
    out_mix_ptr: tl.tensor,
    filter_bias_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    projected_mean_ptr: tl.tensor,
    out_channels: tl.tensor,
    mode_count: tl.tensor,
) -> None:
    """Compute each sample's channel mean and variance, and projected_mean = out_mix · mode_mean.

    Grid: (N · cdiv(out_channels, BLOCK),).
    """
    sample, channels = get_sample_block(out_channels)
    mean = tl.zeros((BLOCK,), tl.float64)
    variance, projected_mean = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for mode_block in range(tl.cdiv(mode_count, BLOCK)):
        modes = get_block_offsets(mode_block, BLOCK, tl.int32)
        out_mix = load_float_block(out_mix_ptr, channels, modes, out_channels, mode_count)
        total_mean = load_channel_values(total_mean_ptr, sample, modes, mode_count)
        mean += tl.sum(out_mix.to(tl.float64) * total_mean[None, :], 1)
        projected_mean += tl.sum(
            out_mix * load_channel_values(mode_mean_ptr, sample, modes, mode_count)[None, :], 1
        )
        index, shape = (sample, channels, modes), (out_channels, mode_count)
        variance += tl.sum(out_mix * multiply_by_covariance(out_mix_ptr, covariance_ptr, index, shape), 1)
    if filter_bias_ptr is not None:
        filter_bias = tl.load(filter_bias_ptr + channels, channels < out_channels, other=0.0)
        mean += filter_bias.to(tl.float32).to(tl.float64)
    store_channel_values(mean_ptr, mean, sample, channels, out_channels)
    store_channel_values(variance_ptr, tl.where(variance < 0, 0.0, variance), sample, channels, out_channels)
    store_channel_values(projected_mean_ptr, projected_mean, sample, channels, out_channels)


@Kernel
@triton.jit(do_not_specialize=POOL_NAMES)
def _norm_affine_kernel(
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    projected_mean_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_variance_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    deviation_ptr: tl.tensor,
    inverse_std_ptr: tl.tensor,
    batch_mean_ptr: tl.tensor,
    batch_variance_ptr: tl.tensor,
    pool_count: tl.tensor,
    pool_stride: tl.tensor,
    member_count: tl.tensor,
    member_stride: tl.tensor,
    out_channels: tl.tensor,
    eps: tl.tensor,
) -> None:
    """Pool the channels' moments, or load the running ones, and compute the (N, C) fields of `FoldedNorm`.

    Grid: (cdiv(pool_count, POOLS),).
    """
    pooling, block_count = (
        (pool_count, pool_stride, member_count, member_stride),
        tl.cdiv(member_count, BLOCK),
    )
    pools = get_block_offsets(tl.program_id(0), POOLS, tl.int64)
    if running_mean_ptr is not None:
        pool_mean = (
            tl.load(running_mean_ptr + pools, pools < pool_count, other=0.0).to(tl.float32).to(tl.float64)
        )
        pool_variance = tl.load(running_variance_ptr + pools, pools < pool_count, other=1.0).to(tl.float32)
    else:
        pool_mean, pool_variance = tl.zeros((POOLS,), tl.float64), tl.zeros((POOLS,), tl.float32)
        for block in range(block_count):
            offsets, mask = locate_members(pooling, block)
            pool_mean += tl.sum(tl.load(mean_ptr + offsets, mask, other=0.0), 1)
        pool_mean /= member_count.to(tl.float64)
        for block in range(block_count):
            offsets, mask = locate_members(pooling, block)
            deviation = (tl.load(mean_ptr + offsets, mask, other=0.0) - pool_mean[:, None]).to(tl.float32)
            variance = tl.load(variance_ptr + offsets, mask, other=0.0)
            pool_variance += tl.sum(tl.where(mask, variance + deviation * deviation, 0.0), 1)
        pool_variance /= member_count
    if batch_mean_ptr is not None:
        tl.store(batch_mean_ptr + pools, pool_mean.to(tl.float32), pools < pool_count)
        tl.store(batch_variance_ptr + pools, pool_variance, pools < pool_count)
    inverse_std = tl.broadcast_to(tl.rsqrt(pool_variance + eps)[:, None], (POOLS, BLOCK))
    for block in range(block_count):
        offsets, mask = locate_members(pooling, block)
        deviation = (tl.load(mean_ptr + offsets, mask, other=0.0) - pool_mean[:, None]).to(tl.float32)
        scale = inverse_std * tl.load(norm_weight_ptr + offsets % out_channels, mask, other=0.0).to(
            tl.float32
        )
        bias = tl.load(norm_bias_ptr + offsets % out_channels, mask, other=0.0).to(tl.float32)
        bias += scale * (deviation - tl.load(projected_mean_ptr + offsets, mask, other=0.0))
        tl.store(scale_ptr + offsets, scale, mask)
        tl.store(bias_ptr + offsets, bias, mask)
        tl.store(deviation_ptr + offsets, deviation, mask)
        tl.store(inverse_std_ptr + offsets, inverse_std, mask)


def fold_norm(
    v: Tensor,
    sums: Tensor | None,
    center: Tensor | None,
    shift: Tensor | None,
    offset_params: OffsetParams,
    norm: NormParams,
) -> tuple[FoldedNorm, Tensor | None, Tensor | None]:
    """Return the folded norm and the batch statistics, from the sums of the products of v − `center`."""
    batch_size, (out_channels, mode_count) = len(v), norm.out_mix.shape
    folded = FoldedNorm.allocate(v, out_channels)
    total_mean = torch.empty_like(folded.mode_mean, dtype=torch.float64)
    _mode_moments_kernel[(batch_size * cdiv(mode_count, BLOCK_SIZE),)](
        sums_ptr=sums,
        center_ptr=center,
        shift_ptr=shift,
        raw_modes_ptr=offset_params.raw_modes,
        in_mix_ptr=offset_params.in_mix,
        mode_mean_ptr=folded.mode_mean,
        mode_offset_ptr=folded.mode_offset,
        total_mean_ptr=total_mean,
        covariance_ptr=folded.covariance,
        in_channels=offset_params.in_mix.shape[1],
        mode_count=mode_count,
        field_count=offset_params.raw_modes.shape[1],
        area=v.shape[2:].numel(),
    )
    mean = torch.empty_like(folded.scale, dtype=torch.float64)
    variance, projected_mean = torch.empty_like(folded.scale), torch.empty_like(folded.scale)
    _channel_moments_kernel[(batch_size * cdiv(out_channels, BLOCK_SIZE),)](
        mode_mean_ptr=folded.mode_mean,
        total_mean_ptr=total_mean,
        covariance_ptr=folded.covariance,
        out_mix_ptr=norm.out_mix,
        filter_bias_ptr=norm.filter_bias,
        mean_ptr=mean,
        variance_ptr=variance,
        projected_mean_ptr=projected_mean,
        out_channels=out_channels,
        mode_count=mode_count,
        **DOT_OPTIONS,
    )
    batch_mean, batch_variance = (
        variance.new_empty(out_channels) if norm.has_batch_statistics else None for _ in range(2)
    )
    pooling = get_pooling_arguments(batch_size, norm)
    _norm_affine_kernel[(cdiv(pooling["pool_count"], BLOCK_POOLS),)](
        mean_ptr=mean,
        variance_ptr=variance,
        projected_mean_ptr=projected_mean,
        norm_weight_ptr=norm.weight,
        norm_bias_ptr=norm.bias,
        running_mean_ptr=norm.running_mean,
        running_variance_ptr=norm.running_variance,
        scale_ptr=folded.scale,
        bias_ptr=folded.bias,
        deviation_ptr=folded.deviation,
        inverse_std_ptr=folded.inverse_std,
        batch_mean_ptr=batch_mean,
        batch_variance_ptr=batch_variance,
        eps=norm.eps,
        **pooling,
    )
    return folded, batch_mean, batch_variance
