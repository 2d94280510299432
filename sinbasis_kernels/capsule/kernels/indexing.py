"""The tile shapes and index arithmetic of the routing kernels.

Shapes are written with N samples, I input capsules of dimension D, and J output capsules of dimension K. A
tile of output capsules is (samples, J, K), with J and K padded to powers of two. Matrix products view its
last two axes as one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...triton_utils.load_store import get_block_offsets


class CapsuleSizes(NamedTuple):
    """The constexpr argument SIZES: J, K and D, their padded sizes, and `tl.dot`'s `input_precision`."""

    out_capsule_count: int
    out_dim: int
    in_dim: int
    block_j: int
    block_k: int
    block_d: int
    precision: str | None


@triton.jit
def load_float32(base_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a tile as float32, with zeros where `mask` is false."""
    return tl.load(base_ptr + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def locate_out_capsules(samples: tl.tensor, batch_size: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Return the offsets and the mask of `samples` in a tensor (N, J, K)."""
    j = get_block_offsets(0, SIZES.block_j, tl.int32)[None, :, None]
    k = get_block_offsets(0, SIZES.block_k, tl.int32)[None, None, :]
    mask = (samples < batch_size)[:, None, None] & (j < SIZES.out_capsule_count) & (k < SIZES.out_dim)
    return (samples[:, None, None] * SIZES.out_capsule_count + j) * SIZES.out_dim + k, mask


@triton.jit
def locate_in_capsule(
    samples: tl.tensor, i: tl.tensor, batch_size: tl.tensor, in_capsule_count: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """Return the offsets and the mask of the tile x[samples, i, :], for x (N, I, D)."""
    d = get_block_offsets(0, SIZES.block_d, tl.int32)[None, :]
    offsets = (samples[:, None] * in_capsule_count + i) * SIZES.in_dim + d
    return offsets, (samples < batch_size)[:, None] & (d < SIZES.in_dim)


@triton.jit
def locate_vote_matrices(i: tl.tensor, in_capsule_count: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Return the offsets and the mask of the tile weight[:, i, :], for weight (J · K, I, D)."""
    rows = get_block_offsets(0, SIZES.block_j * SIZES.block_k, tl.int64)[:, None]
    j, k = rows // SIZES.block_k, rows % SIZES.block_k
    d = get_block_offsets(0, SIZES.block_d, tl.int32)[None, :]
    mask = (j < SIZES.out_capsule_count) & (k < SIZES.out_dim) & (d < SIZES.in_dim)
    return ((j * SIZES.out_dim + k) * in_capsule_count + i) * SIZES.in_dim + d, mask
