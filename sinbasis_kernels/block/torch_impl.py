"""The block's stages in torch operations. Tensors are channels-last, and arithmetic is float32 or wider.

`y` is the convolution's output, (N, C, H, W). The pool runs before the norm, so it selects each window's
maximum in a channel whose `norm_weight` is positive, and its minimum in one where that is negative.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.layout import allocate_tensor, to_contiguous
from ..utils.precision import get_compute_dtype

_CPU_CHUNK_ELEMENTS = 1 << 20  # activation elements in one chunk on a CPU


class PoolConfig(NamedTuple):
    """The settings of the pooling stage."""

    size: tuple[int, int]  # the pooling window's height and width, which are also the strides
    has_statistics: bool  # whether the stage also computes the mean and the variance

    def get_output_shape(self, y_shape: Sequence[int]) -> list[int]:
        """Return the shape of the pooled tensor."""
        return [*y_shape[:2], y_shape[2] // self.size[0], y_shape[3] // self.size[1]]

    def allocate_results(self, like: Tensor, y_shape: Sequence[int]) -> "PoolStats":
        """Allocate the results for a `y` of `y_shape`, with the device and the dtype of `like`."""
        mean, variance = [
            like.new_empty(y_shape[1], dtype=get_compute_dtype(like)) if self.has_statistics else None
            for _ in range(2)
        ]
        window_extent = (self.size[0] - 1) * y_shape[3] + self.size[1]
        index_dtype = torch.int16 if window_extent <= 1 << 15 else torch.int32
        output_shape = self.get_output_shape(y_shape)
        return PoolStats(
            values=allocate_tensor(like, output_shape, True),
            mean=mean,
            variance=variance,
            argmax_indices=allocate_tensor(like, output_shape, True, index_dtype),
        )


class PoolStats(NamedTuple):
    """The results of the pooling stage.

    Attributes:
        values: The element of each pooling window that is the largest after the norm, (N, C, H_out, W_out).
        mean: The mean of each channel of `y`, (C,), or None.
        variance: The biased variance of each channel of `y`, (C,), or None.
        argmax_indices: The offset of each value from the start of its window: row · W + column.
    """

    values: Tensor
    mean: Tensor | None
    variance: Tensor | None
    argmax_indices: Tensor


class StatisticsGrads(NamedTuple):
    """The gradients of `PoolStats.mean` and `PoolStats.variance`, and the mean itself. Each is (C,)."""

    grad_mean: Tensor
    grad_variance: Tensor
    mean: Tensor


class NormParams(NamedTuple):
    """The operands of (x − mean) / sqrt(variance + eps) · weight + bias. Each tensor is (C,)."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float


def get_chunk_slices(like: Tensor, shape: Sequence[int]) -> list[slice]:
    """Split the batch axis of `shape` into chunks whose temporaries fit a CPU's cache and get reused.

    If `like` is not on a CPU, there is a single chunk.
    """
    elements_per_sample = shape[1] * shape[2] * shape[3]
    chunk_size = max(1, _CPU_CHUNK_ELEMENTS // elements_per_sample) if like.is_cpu else shape[0]
    return [slice(start, start + chunk_size) for start in range(0, shape[0], chunk_size)]


def _broadcast_per_channel(values: Tensor) -> Tensor:
    return values[:, None, None]


def _flatten_positions(x: Tensor) -> Tensor:
    """Return `x` as (N, H · W, C), which is a view if `x` is channels-last."""
    return x.movedim(1, -1).flatten(1, 2)


def _compute_window_offsets(pooled: Tensor, y_width: int, pool_config: PoolConfig) -> Tensor:
    """Return the index of each pooling window's first element in a plane of `y`, (H_out, W_out)."""
    rows, columns = (torch.arange(length, device=pooled.device) for length in pooled.shape[2:])
    return rows[:, None] * (pool_config.size[0] * y_width) + columns * pool_config.size[1]


def _compute_signed_max_pool(
    y: Tensor, norm_weight: Tensor | None, pool_config: PoolConfig
) -> tuple[Tensor, Tensor]:
    """Return the pooled values and their indices in a plane. `norm_weight=None` means all positive."""
    if norm_weight is None:
        return F.max_pool2d(y, pool_config.size, return_indices=True)
    signs = _broadcast_per_channel(norm_weight.detach().sign().to(y.dtype))
    indices = _compute_signed_max_pool(y.detach() * signs, None, pool_config)[1]
    values = _flatten_positions(y).gather(1, _flatten_positions(indices))
    return values.unflatten(1, indices.shape[2:]).movedim(-1, 1), indices


def compute_statistics(y: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance. Both are zero for an empty batch."""
    position_count = max(1, y.numel() // y.shape[1])
    mean = y.sum((0, 2, 3), dtype=get_compute_dtype(y)) / position_count
    return mean, (y - _broadcast_per_channel(mean)).square().sum((0, 2, 3)) / position_count


def decompose_pool_stats(
    y: Tensor, norm_weight: Tensor, pool_config: PoolConfig
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Compute the pooled values, the mean and the variance with differentiable operations."""
    values, _ = _compute_signed_max_pool(y, norm_weight, pool_config)
    if not pool_config.has_statistics:
        return values, None, None
    return values, *compute_statistics(y)


def compute_chunked_pool_stats(
    y_chunks: Iterable[tuple[slice, Tensor]],
    y_shape: Sequence[int],
    norm_weight: Tensor,
    pool_config: PoolConfig,
    like: Tensor,
) -> PoolStats:
    """Compute the `PoolStats` of a `y` that is supplied as pairs of a batch slice and its values."""
    results, sample_means, sample_variances = pool_config.allocate_results(like, y_shape), [], []
    window_offsets = _compute_window_offsets(results.values, y_shape[3], pool_config)
    is_all_positive = norm_weight.is_cpu and bool((norm_weight > 0).all())
    for chunk, y in y_chunks:
        results.values[chunk], indices = _compute_signed_max_pool(
            y, None if is_all_positive else norm_weight, pool_config
        )
        results.argmax_indices[chunk] = indices.sub_(window_offsets)
        if pool_config.has_statistics:  # The variance of each sample is computed around its own mean.
            y_flat = _flatten_positions(y)
            sample_means.append(y_flat.mean(1, dtype=get_compute_dtype(y)))
            center = sample_means[-1][:, None].expand_as(y_flat)
            sample_variances.append(F.mse_loss(y_flat.to(center.dtype), center, reduction="none").mean(1))
    if not pool_config.has_statistics:
        return results
    variance_of_means, mean = torch.var_mean(torch.cat(sample_means), 0, correction=0)
    return results._replace(mean=mean, variance=variance_of_means + torch.cat(sample_variances).mean(0))


def compute_pool_stats(y: Tensor, norm_weight: Tensor, pool_config: PoolConfig) -> PoolStats:
    """Compute the `PoolStats` of `y`."""
    y_chunks = ((chunk, y[chunk]) for chunk in get_chunk_slices(y, y.shape))
    return compute_chunked_pool_stats(y_chunks, y.shape, norm_weight, pool_config, like=y)


def _apply_affine(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return (x − mean) · scale + shift in one pass. Its rounding error is no larger than that of `mean`."""
    return torch.addcmul(_broadcast_per_channel(shift - mean * scale), x, _broadcast_per_channel(scale))


def compute_input_gradient(
    grad_pooled: Tensor,
    argmax_indices: Tensor,
    y: Tensor,
    statistics_grads: StatisticsGrads | None,
    pool_config: PoolConfig,
    position_count: int,
) -> Tensor:
    """Return the gradient of `y`, which may be one chunk of the batch.

    `grad_pooled` is scattered to `argmax_indices`. The statistics, which cover `position_count` values per
    channel, contribute to every element.
    """
    if statistics_grads is None:
        grad_y = allocate_tensor(y, y.shape, True, get_compute_dtype(y)).zero_()
    else:
        scale = statistics_grads.grad_variance * (2 / position_count)
        shift = statistics_grads.grad_mean / position_count
        grad_y = to_contiguous(_apply_affine(y, statistics_grads.mean, scale, shift), channels_last=True)
    indices = argmax_indices.long().add_(_compute_window_offsets(argmax_indices, y.shape[3], pool_config))
    _flatten_positions(grad_y).scatter_add_(
        1, _flatten_positions(indices), _flatten_positions(grad_pooled).to(grad_y.dtype)
    )
    return grad_y.to(y.dtype)


def pool_stats_backward(
    grad_pooled: Tensor,
    argmax_indices: Tensor,
    y: Tensor,
    statistics_grads: StatisticsGrads | None,
    pool_config: PoolConfig,
) -> Tensor:
    """Return the gradient of `y` for the whole batch."""
    position_count = y.numel() // y.shape[1]
    return compute_input_gradient(
        grad_pooled, argmax_indices, y, statistics_grads, pool_config, position_count
    )


def _compute_norm_coefficients(norm_params: NormParams, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the inverse standard deviation, and its product with the norm's weight."""
    inverse_std = (norm_params.variance.to(get_compute_dtype(x)) + norm_params.eps).rsqrt()
    return norm_params.mean.to(inverse_std.dtype), inverse_std, inverse_std * norm_params.weight


def norm_relu_forward(x: Tensor, norm_params: NormParams, channels_last: bool) -> Tensor:
    """Return relu(norm(x)), contiguous or channels-last."""
    mean, _, scale = _compute_norm_coefficients(norm_params, x)
    return to_contiguous(_apply_affine(x, mean, scale, norm_params.bias).relu_().to(x.dtype), channels_last)


def norm_relu_backward(
    grad_y: Tensor, x: Tensor, norm_params: NormParams, channels_last: bool
) -> tuple[Tensor, ...]:
    """Return the gradients of `x` and of the norm's mean, variance, weight and bias."""
    mean, inverse_std, scale = _compute_norm_coefficients(norm_params, x)
    grad_x = allocate_tensor(x, x.shape, True)
    grad_bias, grad_scale = torch.zeros_like(scale), torch.zeros_like(scale)
    for chunk in get_chunk_slices(x, x.shape):
        # The buffer first holds the norm's output, which ReLU's backward overwrites with its gradient.
        grad_normalized = _apply_affine(x[chunk], mean, scale, norm_params.bias)
        torch.ops.aten.threshold_backward(
            grad_y[chunk].to(grad_normalized.dtype), grad_normalized, 0, grad_input=grad_normalized
        )
        grad_bias += grad_normalized.sum((0, 2, 3))
        grad_scale += (x[chunk] - _broadcast_per_channel(mean)).mul_(grad_normalized).sum((0, 2, 3))
        torch.mul(grad_normalized, _broadcast_per_channel(scale), out=grad_x[chunk])
    grad_mean = -scale * grad_bias
    grad_variance = -0.5 * scale * inverse_std.square() * grad_scale
    grad_weight = inverse_std * grad_scale
    return (
        grad_x,
        grad_mean.to(norm_params.mean.dtype),
        grad_variance.to(norm_params.variance.dtype),
        grad_weight.to(norm_params.weight.dtype),
        grad_bias.to(norm_params.bias.dtype),
    )
