"""Batch norm statistics: their reduction over ranks, and the update of the running averages."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import torch_impl


def finalize_statistics(
    norm: Any, position_count: Any, mean: Tensor, variance: Tensor, process_group: Any
) -> tuple[Tensor, Tensor]:
    """Reduce this rank's statistics over `process_group`, and update the running averages of `norm`.

    Args:
        norm: The batch norm module.
        position_count: The number of values per channel on this rank, N · H · W.
        mean: This rank's mean, (C,).
        variance: This rank's biased variance, (C,).
        process_group: The ranks that share statistics, or None.

    Returns:
        The mean and the biased variance over all ranks.
    """
    if process_group:
        position_count, mean, variance = _reduce_over_ranks(position_count, mean, variance, process_group)
    if norm.training and norm.track_running_stats and norm.running_mean is not None:
        unbiased_variance = variance.detach() * (position_count / (position_count - 1))
        _update_running_averages(norm, mean.detach(), unbiased_variance)
    return mean, variance


def call_sync_norm(norm: Any, y: Tensor, process_group: Any) -> Tensor:
    """Return norm(y) for a `SyncBatchNorm`, with its hooks, through the collectives of the fused block.

    torch's own `forward` uses other collectives, which would deadlock against a rank that runs fused.
    """
    norm.forward = functools.partial(_normalize_over_ranks, norm, process_group)
    try:
        return norm(y)
    finally:
        del norm.forward


def _normalize_over_ranks(norm: Any, process_group: Any, y: Tensor) -> Tensor:
    shape, position_count = y.shape, y.numel() // y.shape[1]
    y = y if y.ndim == 4 else y.flatten(2)[..., None]
    mean, variance = torch_impl.compute_statistics(y)
    mean, variance = finalize_statistics(norm, position_count, mean, variance, process_group)
    result = (y - mean[:, None, None]) * (variance + norm.eps).rsqrt()[:, None, None]
    if norm.weight is not None:
        result = result * norm.weight[:, None, None]
    if norm.bias is not None:
        result = result + norm.bias[:, None, None]
    return result.to(y.dtype).reshape(shape)


def _update_running_averages(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    for running_average, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        momentum = (
            norm.num_batches_tracked.to(value.dtype).reciprocal() if norm.momentum is None else norm.momentum
        )
        if running_average.dtype == value.dtype:
            running_average.lerp_(value, momentum)
        else:
            running_average.copy_(running_average.to(value.dtype).lerp(value, momentum))


def get_process_group(norm: nn.Module) -> Any:
    """Return the process group that shares the statistics of `norm`, or None if they are local."""
    if type(norm) is not nn.SyncBatchNorm or not (
        norm.training and dist.is_available() and dist.is_initialized()
    ):
        return None
    process_group = norm.process_group or dist.group.WORLD
    return process_group if dist.get_world_size(process_group) > 1 else None


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over the ranks of a process group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(grad_total, ctx.process_group), None


def _reduce_over_ranks(
    position_count: int, mean: Tensor, variance: Tensor, process_group: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the position count, the mean and the variance over all ranks.

    The moments are summed in float64, where the square of a float32 mean is exact.
    """
    mean_float64 = mean.double()
    moments = torch.stack([torch.ones_like(mean_float64), mean_float64, variance + mean_float64.square()])
    sums = _AllReduceSum.apply(position_count * moments, process_group)
    first_moment, second_moment = sums[1:] / sums[0]
    return (
        sums[0].detach().to(mean.dtype),
        first_moment.to(mean.dtype),
        (second_moment - first_moment.square()).clamp(min=0).to(mean.dtype),
    )
