"""The algebra that folds the norm into `out_mix`, and its gradient, in torch operations.

It works on a few numbers per sample and channel, in float64 where the device has it: a variance is a
difference of large terms if the modes cancel, and so is a deviation if the input has a large mean.
"""

import torch
from torch import Tensor

from ..sonic.modes import LOG_LIMIT
from .params import FoldedNorm, NormGradients, NormParams, OffsetParams


def get_statistics_dtype(x: Tensor) -> torch.dtype:
    """Return the widest float dtype of the device of `x`."""
    return torch.float32 if x.is_mps else torch.float64


def drop_zero_shift(shift: Tensor | None) -> Tensor | None:
    """Return None in place of a `shift` of zeros on a CPU, where that test needs no synchronization."""
    return None if shift is None or (shift.is_cpu and not shift.any()) else shift


def _pool_statistic(values: Tensor, group_count: int) -> Tensor:
    """Replace each of `values`, (N, C), with the mean over its group, or over the batch for a count of 0."""
    if group_count == 0:
        return values.mean(0).expand_as(values)
    groups = values.unflatten(1, (group_count, -1))
    return groups.mean(2, keepdim=True).expand_as(groups).flatten(1)


def _compute_dc_terms(raw_modes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return exp(i · phase) / D(0), D(0) = damping − i · frequency, and the amplitude, each (M,)."""
    amplitude, phase, log_damping, frequency = raw_modes[:, :4].unbind(1)
    denominator = torch.complex(log_damping.clamp(-LOG_LIMIT, LOG_LIMIT).exp(), -frequency)
    return torch.complex(phase.cos(), phase.sin()) / denominator, denominator, amplitude


def compute_mode_offset(shift: Tensor, offset_params: OffsetParams) -> Tensor:
    """Return the constant planes, (N, M), that a circular filter makes of the constant input `shift`."""
    dtype = get_statistics_dtype(shift)
    unit_gain, _, amplitude = _compute_dc_terms(offset_params.raw_modes.to(dtype))
    return (shift.to(dtype) @ offset_params.in_mix.to(dtype).T) * (amplitude * unit_gain.real)


def add_offset_gradients(
    grad_offset: Tensor, shift: Tensor, offset_params: OffsetParams, grads: OffsetParams
) -> tuple[Tensor, Tensor]:
    """Return `grads` plus the gradients that `raw_modes` and `in_mix` get through the offset."""
    if drop_zero_shift(shift) is None:
        return grads.raw_modes.clone(), grads.in_mix.clone()
    dtype = get_statistics_dtype(shift)
    raw_modes, in_mix = (parameter.to(dtype) for parameter in offset_params)
    unit_gain, denominator, amplitude = _compute_dc_terms(raw_modes)
    products = grad_offset.to(dtype).T @ shift.to(dtype)
    gain = amplitude * unit_gain
    quotient = gain / denominator
    is_unclamped = raw_modes[:, 2].abs() <= LOG_LIMIT
    derivatives = unit_gain.real, -gain.imag, -quotient.real * denominator.real * is_unclamped, -quotient.imag
    grad_modes = grads.raw_modes.to(dtype, copy=True)
    grad_modes[:, :4] += torch.stack(derivatives, 1) * (products * in_mix).sum(1, keepdim=True)
    grad_in_mix = grads.in_mix + gain.real[:, None] * products
    return grad_modes.to(grads.raw_modes.dtype), grad_in_mix.to(grads.in_mix.dtype)


def fold_norm(
    mode_mean: Tensor, mode_offset: Tensor, covariance: Tensor, norm: NormParams, result_dtype: torch.dtype
) -> tuple[FoldedNorm, Tensor | None, Tensor | None]:
    """Return the folded norm and, if `norm.has_batch_statistics`, the batch's mean and biased variance."""
    dtype = covariance.dtype
    out_mix = norm.out_mix.to(dtype)
    channel_mean = (mode_mean + mode_offset) @ out_mix.T
    if norm.filter_bias is not None:
        channel_mean += norm.filter_bias
    if norm.running_mean is None or norm.running_variance is None:
        mean = _pool_statistic(channel_mean, norm.group_count)
        channel_variance = ((out_mix @ covariance) * out_mix).sum(2).clamp_(min=0)
        variance = _pool_statistic(channel_variance + (channel_mean - mean).square(), norm.group_count)
    else:
        mean, variance = norm.running_mean, norm.running_variance.to(dtype).expand_as(channel_mean)
    deviation, inverse_std = channel_mean - mean, (variance + norm.eps).rsqrt()
    scale = inverse_std * norm.weight
    bias = scale * (deviation - mode_mean @ out_mix.T) + norm.bias
    fields = scale, bias, deviation, inverse_std, mode_mean, mode_offset, covariance
    folded = FoldedNorm(*[field.to(result_dtype).contiguous() for field in fields])
    if not norm.has_batch_statistics:
        return folded, None, None
    return folded, mean[0].to(result_dtype, copy=True), variance[0].to(result_dtype, copy=True)


def fold_norm_backward(
    products: Tensor, grad_sum: Tensor, folded: FoldedNorm, norm: NormParams, area: int
) -> tuple[Tensor, Tensor, NormGradients]:
    """Backpropagate through the folded norm, given the sums over each sample's `area` positions.

    With g the gradient of the activation's input, `products` is Σ g · vᵀ, (N, C_out, M), and `grad_sum` is
    Σ g, (N, C_out).

    Returns:
        The matrix (N, M, M) and the bias (N, M) of grad_v = out_mixᵀ · (scale · g) + matrix · v + bias, and
        the other gradients.
    """
    # Only the sums over the batch cancel, so the tensors of N · C_out · M elements keep their dtype.
    dtype, result_dtype = get_statistics_dtype(products), products.dtype
    out_mix, wide_out_mix = norm.out_mix.to(result_dtype), norm.out_mix.to(dtype)
    scale, deviation, inverse_std = (
        field.to(dtype) for field in (folded.scale, folded.deviation, folded.inverse_std)
    )
    products = torch.addcmul(products, grad_sum[:, :, None], folded.mode_mean[:, None], value=-1)
    grad_scale = (products * out_mix).sum(2) + grad_sum * deviation
    direct_grad_mean = grad_mean = grad_sum * scale
    variance_weight = torch.zeros_like(scale)  # twice the gradient of each channel's variance
    if norm.running_mean is None:
        variance_weight = -_pool_statistic(grad_scale * scale * inverse_std.square(), norm.group_count)
        grad_mean = grad_mean - _pool_statistic(grad_mean, norm.group_count) + variance_weight * deviation
    weighted_out_mix = variance_weight.to(result_dtype)[:, :, None] * out_mix
    grad_out_mix = (
        products.mul_(folded.scale[:, :, None]).baddbmm_(weighted_out_mix, folded.covariance).sum(0)
    )
    grad_out_mix = grad_out_mix + grad_mean.T @ (folded.mode_mean.to(dtype) + folded.mode_offset)
    matrix = (weighted_out_mix.mT @ out_mix).div_(area)
    bias = ((grad_mean - direct_grad_mean) @ wide_out_mix / area).to(result_dtype)
    bias -= (matrix * folded.mode_mean[:, None]).sum(2)
    gradients = NormGradients(
        out_mix=grad_out_mix.to(norm.out_mix.dtype),
        filter_bias=None if norm.filter_bias is None else grad_mean.sum(0).to(norm.filter_bias.dtype),
        weight=(grad_scale * inverse_std).sum(0).to(norm.weight.dtype),
        bias=grad_sum.sum(0).to(norm.bias.dtype),
        mode_offset=(grad_mean @ wide_out_mix).to(result_dtype),
    )
    return matrix, bias, gradients
