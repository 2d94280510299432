"""Deterministic reduction of parameter gradients.

Each program writes a partial sum, and a second step adds the partial sums in a fixed order. There are no
atomics, so results are bitwise reproducible. A buffer of partials is float32 and has the shape
(chunk_count, row_count, column_count). If the layer has a bias, one more column holds the bias's gradient.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel
from .load_store import get_block_offsets, multiply_tiles
from .tiling import cdiv


@triton.jit
def get_program_block(
    row_count: tl.tensor, column_count: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return this program's chunk index, and the rows and columns of its BLOCK_M × BLOCK_N block.

    The programs of one chunk have consecutive IDs, so that they share their inputs in the L2 cache.
    """
    program_id = tl.program_id(0)
    row_block_count, column_block_count = tl.cdiv(row_count, BLOCK_M), tl.cdiv(column_count, BLOCK_N)
    rows = get_block_offsets(program_id // column_block_count % row_block_count, BLOCK_M, tl.int32)
    columns = get_block_offsets(program_id % column_block_count, BLOCK_N, tl.int32)
    return program_id // (row_block_count * column_block_count), rows, columns


@triton.jit
def init_accumulators(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Return zeroed accumulators for `accumulate_gradients`. The bias's has `tl.dot`'s minimum width, 16."""
    return tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, 16), tl.float32)


@triton.jit
def accumulate_gradients(
    accumulators: tl.tuple, grad_y: tl.tensor, x: tl.tensor, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """Add one tile of positions to the gradients of a weight, grad_yᵀ · x, and of a bias, grad_yᵀ · 1."""
    grad_weight, grad_bias = accumulators
    grad_weight = multiply_tiles(tl.trans(grad_y), x, grad_weight, PRECISION)
    if HAS_BIAS:  # A product with ones runs on the tensor cores, where `tl.sum` would need warp shuffles.
        ones = tl.full((x.shape[0], 16), 1, x.dtype)
        grad_bias = multiply_tiles(tl.trans(grad_y), ones, grad_bias, PRECISION)
    return grad_weight, grad_bias


@triton.jit
def store_partials(
    partials_ptr: tl.tensor,
    accumulators: tl.tuple,
    chunk_index: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    HAS_BIAS: tl.constexpr,
) -> None:
    """Store the accumulators of `accumulate_gradients` to partials[chunk_index, rows, columns]."""
    grad_weight, grad_bias = accumulators
    row_ptrs = partials_ptr + (chunk_index.to(tl.int64) * row_count + rows) * (column_count + HAS_BIAS)
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(row_ptrs[:, None] + columns[None, :], grad_weight, mask=mask)
    if HAS_BIAS:  # All 16 columns hold the same sum. Only the block that contains column 0 stores it.
        bias_ptrs, bias_sums = row_ptrs + column_count, tl.sum(grad_bias, 1) / 16
        # Workaround: Triton 3.9's interpreter rejects a mask that combines a tile with a comparison of
        # scalars, so `tl.where` folds the comparison into the bound.
        tl.store(bias_ptrs, bias_sums, mask=rows < tl.where(tl.min(columns) == 0, row_count, 0))


@triton.jit
def reduce_partials(
    partial_ptrs: tl.tensor,
    mask: tl.tensor,
    chunk_count: tl.tensor,
    chunk_stride: tl.tensor,
    BLOCK_CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Return Σ partial_ptrs[c · chunk_stride] over c < chunk_count, for a vector of pointers.

    Each iteration loads BLOCK_CHUNKS terms. The sum is zero where `mask` is false.
    """
    accumulator = tl.zeros((BLOCK_CHUNKS, partial_ptrs.shape[0]), tl.float32)
    for start in range(0, chunk_count, BLOCK_CHUNKS):
        chunks = (start + tl.arange(0, BLOCK_CHUNKS).to(tl.int64))[:, None]
        term_ptrs = partial_ptrs[None, :] + chunks * chunk_stride
        terms = tl.load(term_ptrs, mask=mask[None, :] & (chunks < chunk_count), other=0.0)
        accumulator += terms.to(tl.float32)
    return tl.sum(accumulator, 0)


@triton.jit
def reduce_partials_block(
    partials_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    chunk_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    block_index: tl.tensor,
) -> None:
    """Store Σ_c partials[c] to grad_weight and grad_bias, for one block of 32 consecutive elements."""
    row_stride = column_count + (grad_bias_ptr is not None)
    offsets = get_block_offsets(block_index, 32, tl.int32)
    rows, columns = offsets // row_stride, offsets % row_stride
    sums = reduce_partials(partials_ptr + offsets, rows < row_count, chunk_count, row_count * row_stride, 64)
    grad_weight_ptrs = grad_weight_ptr + rows * column_count + columns
    tl.store(grad_weight_ptrs, sums, mask=(rows < row_count) & (columns < column_count))
    if grad_bias_ptr is not None:
        grad_bias_ptrs = grad_bias_ptr + rows
        tl.store(grad_bias_ptrs, sums, mask=(rows < row_count) & (columns == column_count))


@Kernel
@triton.jit(do_not_specialize=["chunk_count", "row_count", "column_count"])
def _sum_kernel(
    partials_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    chunk_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
) -> None:
    """Reduce the partials: [grad_weight | grad_bias] = Σ_c partials[c].

    Shapes: partials (chunk_count, row_count, column_count), with one more column if there is a bias;
        grad_weight (row_count, column_count); grad_bias (row_count,) or None.
    Grid: one program per 32 consecutive elements of partials[0].
    """
    reduce_partials_block(
        partials_ptr, grad_weight_ptr, grad_bias_ptr, chunk_count, row_count, column_count, tl.program_id(0)
    )


def allocate_partials(chunk_count: int, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Allocate `chunk_count` partials for the gradients of `weight`, viewed as a matrix, and of `bias`."""
    row_count = weight.shape[0]
    shape = (chunk_count, row_count, weight.numel() // row_count + (bias is not None))
    return weight.new_empty(shape, dtype=torch.float32)


class GradientReduction(NamedTuple):
    """A buffer of partials, and the output buffers that it is reduced into."""

    partials: Tensor
    weight: Tensor  # the gradient of a matrix, in the matrix's dtype
    bias: Tensor | None  # the gradient of its bias, in the bias's dtype

    @classmethod
    def allocate(cls, partials: Tensor, weight: Tensor, bias: Tensor | None = None) -> Self:
        """Allocate the output buffers for the gradients of the parameters `weight` and `bias`."""
        grad_weight = weight.new_empty(weight.shape)
        grad_bias = None if bias is None else bias.new_empty(bias.shape)
        return cls(partials, grad_weight, grad_bias)

    @property
    def program_count(self) -> int:
        """The number of programs that the reduction needs, each calling `reduce_partials_block` once."""
        _, row_count, row_stride = self.partials.shape
        return cdiv(row_count * row_stride, 32)

    def reduce(self) -> Self:
        """Launch the reduction, which fills the output buffers."""
        row_count, column_count = self.weight.shape
        _sum_kernel[(self.program_count,)](
            partials_ptr=self.partials,
            grad_weight_ptr=self.weight,
            grad_bias_ptr=self.bias,
            chunk_count=self.partials.shape[0],
            row_count=row_count,
            column_count=column_count,
        )
        return self
