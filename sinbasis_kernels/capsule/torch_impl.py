"""Dynamic routing in torch operations. The votes are never materialized: each product uses the weight.

The logits of an iteration are the dot products of the votes with `output_sum`, the sum of the outputs of
all earlier iterations. So an iteration needs only `output_sum`, and the backward pass needs only each
iteration's `vote_sum`, the coupling-weighted sum of the votes before the squash.

There are N samples, I input capsules of dimension D, and J output capsules of dimension K. Internally, `x`
is (N, D, I), the weight (J, K, D · I), output capsules (J, N, K), and logits and couplings (J, N, I).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.precision import Tf32, get_compute_dtype

# The element count of a temporary on a CPU, where it then fits the cache. A GPU uses 8 times as many.
_CPU_CHUNK_ELEMENTS = 1 << 19


class _Chunk(NamedTuple):
    """The input and the weight, or their gradients, for a range of the input capsules."""

    x: Tensor  # (N, D, I)
    weight: Tensor  # (J, K, D · I)


def _compute_squash_scale(vote_sum: Tensor) -> tuple[Tensor, Tensor]:
    """Return |s| / (1 + |s|²) and |s|, for each capsule s of `vote_sum`."""
    norm = torch.linalg.vector_norm(vote_sum, dim=-1, keepdim=True)
    return norm / (1 + norm.square()), norm


def _squash_forward(vote_sum: Tensor) -> Tensor:
    scale, _ = _compute_squash_scale(vote_sum)
    return vote_sum * scale


def _squash_backward(grad_output: Tensor, vote_sum: Tensor) -> Tensor:
    scale, norm = _compute_squash_scale(vote_sum)
    direction, reciprocal = vote_sum / torch.where(norm > 0, norm, 1), 1 / (1 + norm.square())
    grad_radial = (direction * grad_output).sum(-1, keepdim=True)
    return scale * (grad_output + direction * grad_radial * (2 * reciprocal - 1))


def _split_into_chunks(
    x: Tensor, weight: Tensor, out_capsules: int, chunk_size: int | None = None
) -> list[_Chunk]:
    """Convert `x` and `weight` to the internal layout, in chunks of `chunk_size` input capsules."""
    dtype, weight = get_compute_dtype(x), weight.unflatten(0, (out_capsules, -1))
    pairs = (
        zip(x.split(chunk_size, 1), weight.split(chunk_size, 2), strict=True) if chunk_size else [(x, weight)]
    )
    return [
        _Chunk(x_chunk.mT.to(dtype).contiguous(), weight_chunk.mT.to(dtype).flatten(2))
        for x_chunk, weight_chunk in pairs
    ]


def _get_chunk_size(x: Tensor, out_capsules: int) -> int:
    """Return the number of input capsules in a chunk, a multiple of 16."""
    element_limit = _CPU_CHUNK_ELEMENTS if x.is_cpu else 8 * _CPU_CHUNK_ELEMENTS
    elements_per_capsule = out_capsules * len(x) * x.shape[2]
    return max(16, element_limit // elements_per_capsule // 16 * 16)


def _project_to_input(capsules: Tensor, chunk: _Chunk) -> Tensor:
    """Multiply output capsules by the transposed vote matrices, which gives (J, N, D, I)."""
    return (capsules @ chunk.weight).unflatten(2, chunk.x.shape[1:])


def _scale_input(coefficients: Tensor, x: Tensor) -> Tensor:
    """Scale each input capsule by `coefficients`, (J, N, I), which gives (J, N, D · I)."""
    return (coefficients[:, :, None] * x).flatten(2)


def _compute_partial_vote_sum(output_sum: Tensor | None, chunk: _Chunk) -> Tensor:
    """Return one chunk's contribution to an iteration's `vote_sum`."""
    if output_sum is None:  # In the first iteration the couplings are uniform.
        return chunk.x.flatten(1) @ chunk.weight.mT / len(chunk.weight)
    couplings = (_project_to_input(output_sum, chunk) * chunk.x).sum(2).softmax(0)
    return _scale_input(couplings, chunk.x) @ chunk.weight.mT


def _compute_vote_sums(chunks: list[_Chunk], iterations: int) -> list[Tensor]:
    vote_sums, output_sum = [], None
    for _ in range(iterations):
        first_partial, *other_partials = [_compute_partial_vote_sum(output_sum, chunk) for chunk in chunks]
        vote_sums.append(sum(other_partials, first_partial))
        output = _squash_forward(vote_sums[-1])
        output_sum = output if output_sum is None else output_sum + output
    return vote_sums


def decompose_routing(x: Tensor, weight: Tensor, out_capsules: int, iterations: int) -> Tensor:
    """Compute the output capsules (N, J, K) with differentiable operations, in a single chunk."""
    vote_sums = _compute_vote_sums(_split_into_chunks(x, weight, out_capsules), iterations)
    return _squash_forward(vote_sums[-1]).transpose(0, 1).to(x.dtype).contiguous()


def forward(
    x: Tensor, weight: Tensor, out_capsules: int, iterations: int, tf32: Tf32
) -> tuple[Tensor, Tensor]:
    """Return the output capsules (N, J, K), and the vote sums of all iterations, (iterations, N, J, K)."""
    chunks = _split_into_chunks(x, weight, out_capsules, _get_chunk_size(x, out_capsules))
    vote_sums = torch.stack(_compute_vote_sums(chunks, iterations)).transpose(1, 2).contiguous()
    return _squash_forward(vote_sums[-1]).to(x.dtype), vote_sums


def backward(
    grad_y: Tensor, vote_sums: Tensor, x: Tensor, weight: Tensor, tf32: Tf32
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`, given the `vote_sums` from `forward`."""
    out_capsules, vote_sums = vote_sums.shape[2], vote_sums.transpose(1, 2).contiguous()
    chunk_size = _get_chunk_size(x, out_capsules)
    chunks, outputs = _split_into_chunks(x, weight, out_capsules, chunk_size), _squash_forward(vote_sums)
    grad_chunks = [_Chunk(torch.zeros_like(chunk.x), torch.zeros_like(chunk.weight)) for chunk in chunks]
    grad_output_sum = torch.zeros_like(vote_sums[0])
    grad_output = grad_y.transpose(0, 1).to(vote_sums.dtype)
    for iteration in range(len(vote_sums) - 1, 0, -1):
        grad_vote_sum = _squash_backward(grad_output, vote_sums[iteration])
        output_sum = outputs[:iteration].sum(0)
        for chunk, grad_chunk in zip(chunks, grad_chunks, strict=True):
            projected_output = _project_to_input(output_sum, chunk)
            grad_scaled_x = _project_to_input(grad_vote_sum, chunk)
            couplings = (projected_output * chunk.x).sum(2).softmax(0)
            grad_couplings = (grad_scaled_x * chunk.x).sum(2)
            grad_logits = couplings * (grad_couplings - (couplings * grad_couplings).sum(0))
            grad_chunk.x.add_(
                grad_scaled_x.mul_(couplings[:, :, None])
                .addcmul_(projected_output, grad_logits[:, :, None])
                .sum(0)
            )
            grad_projected_output = _scale_input(grad_logits, chunk.x)
            grad_chunk.weight.baddbmm_(grad_vote_sum.mT, _scale_input(couplings, chunk.x))
            grad_chunk.weight.baddbmm_(output_sum.mT, grad_projected_output)
            grad_output_sum.baddbmm_(grad_projected_output, chunk.weight.mT)
        grad_output = grad_output_sum

    # The first iteration has uniform couplings of 1 / J, so it is a linear layer.
    grad_linear = (_squash_backward(grad_output, vote_sums[0]) / out_capsules).transpose(0, 1).flatten(1)
    grad_x, grad_weight = x.new_empty(x.shape), weight.new_empty(weight.shape)
    for chunk, grad_chunk, grad_x_slice, grad_weight_slice in zip(
        chunks, grad_chunks, grad_x.split(chunk_size, 1), grad_weight.split(chunk_size, 1), strict=True
    ):
        grad_x_flat = grad_chunk.x.flatten(1).addmm_(grad_linear, chunk.weight.flatten(0, 1))
        grad_x_slice.copy_(grad_x_flat.view(chunk.x.shape).mT)
        grad_weight_flat = grad_chunk.weight.flatten(0, 1).addmm_(grad_linear.T, chunk.x.flatten(1))
        grad_weight_slice.copy_(grad_weight_flat.unflatten(1, chunk.x.shape[1:]).mT)
    return grad_x, grad_weight
