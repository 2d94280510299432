"""The reference implementation of dynamic routing (Sabour, Frosst and Hinton, 2017).

It is the definition in the tests, and the eager baseline of the benchmarks.
"""

import torch
from torch import Tensor

from ..utils.precision import get_compute_dtype


def route_capsules(x: Tensor, weight: Tensor, out_capsules: int, iterations: int) -> Tensor:
    """Return the output capsules (N, J, K), given `x` (N, I, D) and the vote matrices (J · K, I, D)."""
    votes = torch.einsum("jkid,nid->njik", weight.to(x.dtype).unflatten(0, (out_capsules, -1)), x)
    logits = votes.new_zeros(votes.shape[:3], dtype=get_compute_dtype(x))
    for iteration in range(iterations):
        vote_sum = (logits.softmax(1).to(x.dtype)[:, :, None] @ votes).squeeze(2).to(logits.dtype)
        norm = torch.linalg.vector_norm(vote_sum, dim=-1, keepdim=True)
        y = (vote_sum * norm / (1 + norm.square())).to(x.dtype)
        if iteration < iterations - 1:
            logits = logits + (votes @ y[..., None]).squeeze(-1)
    return y
