"""The SONIC block's stages in torch operations. Arithmetic is float32 or wider.

Each stage views its activations as (N, C, positions). On a CPU it works on one chunk of them at a time, so
that the temporaries, and an output that several operations update, stay in the cache. `g` is the gradient of
the activation's input.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.layout import allocate_tensor
from ..utils.precision import Tf32, get_compute_dtype
from . import folding
from .params import (
    LEAKY_RELU_SLOPE,
    SHIFT_SAMPLE_COUNT,
    FoldedNorm,
    NormGradients,
    NormParams,
    OffsetParams,
    OutputConfig,
    allocate_mask,
    get_shift_sample_step,
)

Chunk = tuple[slice, slice, slice]  # an index into (N, C, positions)
_CPU_CHUNK_ELEMENTS = 1 << 21  # elements of the widest activation in one chunk on a CPU
_FLOAT32_MANTISSA_BITS = 23


def _split_into_chunks(x: Tensor, channel_count: int) -> list[Chunk]:
    """Split the samples of `x`, or the positions of a large sample at multiples of 8, into chunks."""
    batch_size, area = x.shape[0], math.prod(x.shape[2:])
    if not x.is_cpu:
        return [(slice(0, batch_size), slice(None), slice(0, area))]
    max_position_count = max(8, _CPU_CHUNK_ELEMENTS // channel_count)
    sample_step = max(1, max_position_count // area)
    position_step = 8 * math.ceil(area / math.ceil(area / max_position_count) / 8)
    return [
        (slice(sample, sample + sample_step), slice(None), slice(position, position + position_step))
        for sample in range(0, batch_size, sample_step)
        for position in range(0, area, position_step)
    ]


def _load_chunk(x: Tensor, chunk: Chunk, shift: Tensor | None = None) -> Tensor:
    """Return a chunk of `x` in the compute dtype, minus `shift`, (N, C), if it is given."""
    values = x.flatten(2)[chunk]
    return values.to(get_compute_dtype(x)) if shift is None else values - shift[chunk[0], :, None]


@contextlib.contextmanager
def _write_chunk(y: Tensor, chunk: Chunk) -> Iterator[Tensor]:
    """Yield an uninitialized tensor of the compute dtype, whose final values are those of the chunk."""
    target, dtype = y.flatten(2)[chunk], get_compute_dtype(y)
    values = target if y.dtype == dtype else torch.empty_like(target, dtype=dtype)
    yield values
    if values is not target:
        target.copy_(values)


def _add_product_(result: Tensor, matrix: Tensor, values: Tensor, beta: int = 1) -> None:
    """Set `result` to beta · result + matrix · values, for one matrix or one for each sample."""
    matrix = matrix.to(result.dtype).expand(len(result), -1, -1)
    if result.stride(2) == 1:
        result.baddbmm_(matrix, values, beta=beta)
    else:
        result.mT.baddbmm_(values.mT, matrix.mT, beta=beta)


def _sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return Σ left · rightᵀ over each sample's positions. BLAS is faster if the left factor is smaller."""
    return torch.bmm(left, right.mT) if left.shape[1] <= right.shape[1] else torch.bmm(right, left.mT).mT


def _select_mask_chunk(mask: Tensor, chunk: Chunk, channels_last: bool) -> Tensor:
    samples, _, positions = chunk
    return mask[samples, positions.start // 8 : (positions.stop + 7) // 8] if channels_last else mask[chunk]


def _store_mask(mask: Tensor, chunk: Chunk, y_chunk: Tensor, channels_last: bool) -> None:
    """Pack the signs of `y_chunk`. The bits are summed as floats, whose operations are vectorized."""
    rows, target = y_chunk.mT if channels_last else y_chunk, _select_mask_chunk(mask, chunk, channels_last)
    bits = rows.new_empty(len(rows), 8 * target.shape[1], rows.shape[2])
    torch.gt(rows, 0, out=bits[:, : rows.shape[1]])
    bits[:, rows.shape[1] :] = 0
    bits = bits.unflatten(1, (-1, 8))
    for bit_count in (4, 2, 1):
        bits = bits[:, :, :bit_count].add_(bits[:, :, bit_count:], alpha=1 << bit_count)
    target.copy_(bits[:, :, 0].int())


def _load_masked_gradient(
    grad: Tensor, mask: Tensor | None, chunk: Chunk, config: OutputConfig, out: Tensor | None = None
) -> Tensor:
    """Return a chunk of g, in `out` if there is one. If `mask` is None, `grad` is g."""
    values = _load_chunk(grad, chunk)
    if mask is None:
        return values
    # In the exponent of a float32, each bit is a positive number or zero, which saves a conversion.
    exponents = _select_mask_chunk(mask, chunk, config.channels_last).int() << _FLOAT32_MANTISSA_BITS
    bit_values = 1 << _FLOAT32_MANTISSA_BITS + torch.arange(8, dtype=torch.int32, device=mask.device)
    signs = (exponents[:, :, None] & bit_values[:, None]).flatten(1, 2).view(torch.float32)
    signs = (signs.mT if config.channels_last else signs)[:, : values.shape[1], : values.shape[2]]
    out = torch.empty_like(values) if out is None else out
    return _multiply_by_derivative(values, signs.to(values.dtype), config.activation, out)


def _multiply_by_derivative(grad: Tensor, values: Tensor, activation: str, out: Tensor) -> Tensor:
    """Set `out` to `grad` times the derivative of `activation` at `values`."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, values, 0, grad_input=out)
    if activation == "leaky_relu":
        return torch.ops.aten.leaky_relu_backward(grad, values, LEAKY_RELU_SLOPE, False, grad_input=out)
    return torch.ops.aten.gelu_backward(grad, values, grad_input=out)


def apply_activation(values: Tensor, activation: str, inplace: bool = False) -> Tensor:
    """Return activation(values), for a name that `OutputConfig` accepts."""
    if activation == "relu":
        return F.relu(values, inplace)
    if activation == "leaky_relu":
        return F.leaky_relu(values, LEAKY_RELU_SLOPE, inplace)
    if activation == "gelu":
        return torch.ops.aten.gelu_(values) if inplace else F.gelu(values)
    return values


def estimate_shift(x: Tensor) -> Tensor:
    """Estimate each plane's mean, (N, C), from a few positions. It is 0 unless the mean is large."""
    positions = x.flatten(2)
    samples = positions[:, :, :: get_shift_sample_step(positions.shape[2])][:, :, :SHIFT_SAMPLE_COUNT]
    samples = samples.to(get_compute_dtype(x)).contiguous()
    mean = samples.mean(2)
    # On a CPU, subtracting costs a pass, and float32 products keep enough bits up to 8 deviations.
    min_squared_ratio = 64 if x.is_cpu and x.element_size() > 2 else 1
    is_large = (1 + 1 / min_squared_ratio) * mean.square() > samples.square().mean(2)
    return torch.where(is_large, mean, 0)


def mix_input(
    x: Tensor, in_mix: Tensor | None, has_shift: bool, channels_last: bool, tf32: Tf32
) -> tuple[Tensor, Tensor | None]:
    """Return u = in_mix · (x − shift), and the shift or None. A missing `in_mix` is the identity."""
    shift = estimate_shift(x) if has_shift else None
    nonzero_shift = folding.drop_zero_shift(shift)
    u = allocate_tensor(x, (len(x), x.shape[1] if in_mix is None else len(in_mix), *x.shape[2:]))
    for chunk in _split_into_chunks(x, max(x.shape[1], u.shape[1])):
        with _write_chunk(u, chunk) as result:
            if in_mix is None:
                result.copy_(_load_chunk(x, chunk, nonzero_shift))
            else:
                _add_product_(result, in_mix, _load_chunk(x, chunk, nonzero_shift), beta=0)
    return u, shift


def _compute_moments(v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the mean (N, M) and the covariance (N, M, M) of the planes, with products in `dtype`."""
    batch_size, mode_count = v.shape[:2]
    mean = v.flatten(2).mean(2, dtype=get_compute_dtype(v))
    gram = v.new_zeros(batch_size, mode_count, mode_count, dtype=folding.get_statistics_dtype(v))
    for chunk in _split_into_chunks(v, mode_count):
        centered = _load_chunk(v, chunk, mean).to(dtype)
        gram[chunk[0]] += _sum_outer_products(centered, centered)
    return mean.to(gram.dtype), gram / math.prod(v.shape[2:])


def _find_cancelling_samples(covariance: Tensor, out_mix: Tensor) -> Tensor:
    """Return which samples have a channel whose variance is too small a part of its terms for float32."""
    out_mix = out_mix.to(covariance.dtype)
    uncorrelated_variance = covariance.diagonal(dim1=1, dim2=2) @ out_mix.square().T
    return (16 * ((out_mix @ covariance) * out_mix).sum(2) < uncorrelated_variance).any(1)


def fold_norm(
    v: Tensor, shift: Tensor | None, offset_params: OffsetParams, norm: NormParams, tf32: Tf32
) -> tuple[FoldedNorm, Tensor | None, Tensor | None]:
    """Return the folded norm and, if `norm.has_batch_statistics`, the batch's mean and biased variance."""
    dtype, statistics_dtype = get_compute_dtype(v), folding.get_statistics_dtype(v)
    shift = folding.drop_zero_shift(shift)
    if norm.running_mean is not None:
        mode_mean = v.new_zeros(v.shape[:2], dtype=statistics_dtype)
        covariance = torch.diag_embed(mode_mean)
    else:
        # float64 products cost a CPU three times as much, and it can test whether they are needed.
        mode_mean, covariance = _compute_moments(v, dtype if v.is_cpu else statistics_dtype)
        if v.is_cpu and (is_cancelling := _find_cancelling_samples(covariance, norm.out_mix)).any():
            covariance[is_cancelling] = _compute_moments(v[is_cancelling], statistics_dtype)[1]
    offset = (
        torch.zeros_like(mode_mean) if shift is None else folding.compute_mode_offset(shift, offset_params)
    )
    return folding.fold_norm(mode_mean, offset, covariance, norm, dtype)


def _compute_preactivation(
    result: Tensor,
    chunk: Chunk,
    v: Tensor,
    x: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    out_mix: Tensor,
    shortcut: Tensor | None,
) -> None:
    """Set `result` to a chunk of scale · (out_mix · v) + bias + shortcut · x."""
    samples = chunk[0]
    if x is not None and shortcut is None:
        torch.add(_load_chunk(x, chunk), bias[samples, :, None], out=result)
    else:
        result.copy_(bias[samples, :, None])
    _add_product_(result, scale[samples, :, None] * out_mix, _load_chunk(v, chunk))
    if x is not None and shortcut is not None:
        _add_product_(result, shortcut, _load_chunk(x, chunk))


def compute_output(
    v: Tensor,
    x: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    out_mix: Tensor,
    shortcut: Tensor | None,
    config: OutputConfig,
    has_mask: bool,
    tf32: Tf32,
) -> tuple[Tensor, Tensor | None]:
    """Return y = activation(scale · (out_mix · v) + bias + shortcut · x), and its mask or None."""
    y = allocate_tensor(v, (len(v), len(out_mix), *v.shape[2:]), config.channels_last)
    mask = allocate_mask(v, y.shape, config.channels_last) if has_mask else None
    for chunk in _split_into_chunks(y, y.shape[1]):
        with _write_chunk(y, chunk) as result:
            _compute_preactivation(result, chunk, v, x, scale, bias, out_mix, shortcut)
            apply_activation(result, config.activation, inplace=True)
            if mask is not None:
                _store_mask(mask, chunk, result, config.channels_last)
    return y, mask


def activation_backward(
    grad: Tensor,
    v: Tensor,
    x: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    out_mix: Tensor,
    shortcut: Tensor | None,
    config: OutputConfig,
    tf32: Tf32,
) -> Tensor:
    """Return g, by recomputing the activation's input."""
    g = allocate_tensor(grad, grad.shape, config.channels_last)
    for chunk in _split_into_chunks(g, g.shape[1]):
        with _write_chunk(g, chunk) as result:
            _compute_preactivation(result, chunk, v, x, scale, bias, out_mix, shortcut)
            _multiply_by_derivative(_load_chunk(grad, chunk), result, config.activation, out=result)
    return g


def apply_mask(grad: Tensor, mask: Tensor, config: OutputConfig) -> Tensor:
    """Return g, from the mask that forward saved."""
    g = allocate_tensor(grad, grad.shape, config.channels_last)
    for chunk in _split_into_chunks(g, g.shape[1]):
        with _write_chunk(g, chunk) as result:
            _load_masked_gradient(grad, mask, chunk, config, out=result)
    return g


def norm_backward(
    grad: Tensor,
    mask: Tensor | None,
    v: Tensor,
    folded: FoldedNorm,
    norm: NormParams,
    config: OutputConfig,
    tf32: Tf32,
) -> tuple[Tensor, NormGradients]:
    """Return the gradient of v, and those of the norm's operands."""
    grad_sum = torch.zeros_like(folded.scale)
    products = grad_sum.new_zeros(*grad_sum.shape, v.shape[1])
    chunks = _split_into_chunks(v, max(norm.out_mix.shape))
    for chunk in chunks:
        g = _load_masked_gradient(grad, mask, chunk, config)
        grad_sum[chunk[0]] += g.sum(2)
        products[chunk[0]] += _sum_outer_products(g, _load_chunk(v, chunk))
    matrix, bias, gradients = folding.fold_norm_backward(
        products, grad_sum, folded, norm, math.prod(v.shape[2:])
    )
    grad_v = allocate_tensor(v, v.shape)
    for chunk in reversed(chunks):  # The last chunks are still in the cache.
        samples, g = chunk[0], _load_masked_gradient(grad, mask, chunk, config)
        with _write_chunk(grad_v, chunk) as result:
            result.copy_(bias[samples, :, None])
            _add_product_(result, (folded.scale[samples, :, None] * norm.out_mix).mT, g)
            if norm.running_mean is None:
                _add_product_(result, matrix[samples], _load_chunk(v, chunk))
    return grad_v, gradients


def input_backward(
    grad_u: Tensor,
    grad: Tensor | None,
    mask: Tensor | None,
    x: Tensor,
    shift: Tensor | None,
    in_mix: Tensor | None,
    shortcut: Tensor | None,
    config: OutputConfig,
    needs_input_grad: bool,
    tf32: Tf32,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of `x`, `in_mix` and `shortcut`. `grad` is None if the block has no shortcut."""
    grad_x = allocate_tensor(x, x.shape, config.channels_last) if needs_input_grad else None
    matrices, shift = (in_mix, shortcut), folding.drop_zero_shift(shift)
    sums = [
        None if each is None else x.new_zeros(each.shape, dtype=get_compute_dtype(x)) for each in matrices
    ]
    grad_in_mix, grad_shortcut = sums
    channel_count = max(each.shape[1] for each in (x, grad_u, grad) if each is not None)
    for chunk in _split_into_chunks(x, channel_count):
        grad_u_chunk = _load_chunk(grad_u, chunk)
        g = None if grad is None else _load_masked_gradient(grad, mask, chunk, config)
        if grad_in_mix is not None:
            grad_in_mix += _sum_outer_products(grad_u_chunk, _load_chunk(x, chunk, shift)).sum(0)
        if grad_shortcut is not None and g is not None:
            grad_shortcut += _sum_outer_products(g, _load_chunk(x, chunk)).sum(0)
        if grad_x is None:
            continue
        with _write_chunk(grad_x, chunk) as result:
            if in_mix is None:
                result.copy_(grad_u_chunk)
            else:
                _add_product_(result, in_mix.T, grad_u_chunk, beta=0)
            if g is not None and shortcut is not None:
                _add_product_(result, shortcut.T, g)
            elif g is not None:
                result += g
    grad_in_mix, grad_shortcut = (
        None if total is None or matrix is None else total.to(matrix.dtype)
        for total, matrix in zip(sums, matrices, strict=True)
    )
    return grad_x, grad_in_mix, grad_shortcut
