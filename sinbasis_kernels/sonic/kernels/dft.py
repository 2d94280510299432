"""The DFT of a real array as one real matrix product along each axis.

Along an axis of FFT length n, bin k holds two values: the inner products with cos(2πkt/n) and with
sin(2πkt/n). Bin 0 has no sine. If n is even, it holds the sums over the even and over the odd samples
instead, which span DC and Nyquist. The transform is therefore a real, orthonormal n × n matrix, and
takes a third of the arithmetic of a complex one. Zero padding and a stride only omit some of its columns.

Tensor cores take 16-bit operands. An operand is a tuple of two *terms*, (high, low), where `low` is the
rounding error of `high`. Products use `low` only if SPLIT is true.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.tiling import cdiv, get_block_size

# (terms, row_sums), which a kernel receives as `matrix_ptrs`. `terms` is (rows, 2, columns): high, then low.
# `row_sums` is (rows, 2) in float32: each row's sum over the high term, then over both terms.
DftMatrix = tuple[Tensor, Tensor]

MAX_CACHED_MATRICES = 256

_matrix_cache: dict[tuple[object, ...], DftMatrix] = {}
_captured_matrices: set[DftMatrix] = set()  # CUDA graphs hold their addresses, so they outlive eviction.


def get_padded_extent(extent: int) -> int:
    """Round a DFT matrix's row or column count up to whole tiles, so that its loads need no mask."""
    return get_block_size(extent) if extent <= 128 else 128 * cdiv(extent, 128)


def get_dft_matrix(
    fft_length: int, length: int, stride: int, group_size: int, dtype: torch.dtype, reference_tensor: Tensor
) -> DftMatrix:
    """Return the cached DFT matrix for samples 0, `stride`, 2 · `stride`, ... below `length`.

    The matrix is on the device of `reference_tensor`. Its rows alternate between `group_size` cosines and
    the matching sines. In a tensor core's accumulator, one thread holds columns 2j and 2j + 1 of rows i and
    i + 8. A bin's cosine and sine therefore share a thread if `group_size` is 8 for a transform along a
    tile's height, and 1 for a transform along its width.
    """
    key = fft_length, length, stride, group_size, dtype, reference_tensor.device
    matrix = _matrix_cache.get(key)
    if reference_tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        if matrix is None:  # Caching synchronizes, which would invalidate the capture. The graph computes it.
            return _compute_dft_matrix(*key)
        _captured_matrices.add(matrix)
    elif matrix is None:
        # Another thread is outside the caller's inference mode and dispatch modes, and outside the
        # memory pool of torch.compile's CUDA graphs, which allows no tensor to outlive a call.
        with ThreadPoolExecutor(1) as executor:
            matrix = executor.submit(_compute_dft_matrix, *key).result()
        if reference_tensor.is_cuda:
            # After this, every stream can read the new matrix, and no stream is reading the evicted one.
            torch.cuda.synchronize(reference_tensor.device)
        if len(_matrix_cache) >= MAX_CACHED_MATRICES:
            del _matrix_cache[next(iter(_matrix_cache))]  # the oldest entry
        _matrix_cache[key] = matrix
    return matrix


def _compute_dft_matrix(
    fft_length: int, length: int, stride: int, group_size: int, dtype: torch.dtype, device: torch.device
) -> DftMatrix:
    """Compute a DFT matrix on `device` with no host-to-device copy, so that a CUDA graph can capture it."""
    positions = torch.arange(0, length, stride, dtype=torch.float64, device=device)
    bin_count, row_count, column_count = (fft_length + 1) // 2, get_padded_extent(fft_length), len(positions)
    angles = torch.outer(torch.arange(bin_count, device=device), positions) * (2 * math.pi / fft_length)
    basis = positions.new_zeros(2, row_count // 2, get_padded_extent(column_count))  # cosines, then sines
    basis[:, :bin_count, :column_count] = torch.stack([angles.cos(), angles.sin()])
    if fft_length % 2:
        basis[0, 0] *= math.sqrt(0.5)
    else:
        basis[:, 0, :column_count] = torch.stack([1 - positions % 2, positions % 2])
    interleaved = basis.unflatten(1, (-1, group_size)).transpose(0, 1).reshape(row_count, -1)
    matrix = interleaved * math.sqrt(2 / fft_length)
    terms = torch.stack([matrix, matrix - matrix.to(dtype)], 1).to(dtype)
    high_sums, low_sums = terms.double().sum(2).unbind(1)
    return terms, torch.stack([high_sums, high_sums + low_sums], 1).float()


@triton.jit
def load_matrix(
    matrix_ptrs: tl.tuple, rows: tl.tensor, columns: tl.tensor, COLUMN_COUNT: tl.constexpr
) -> tl.tuple:
    """Load both terms of a block of a `DftMatrix`. The compiler eliminates the load of an unused term."""
    terms_ptr, _ = matrix_ptrs
    high_ptr = terms_ptr + rows[:, None] * (2 * COLUMN_COUNT) + columns[None, :]
    return tl.load(high_ptr), tl.load(high_ptr + COLUMN_COUNT)


@triton.jit
def split_float16(x: tl.tensor) -> tl.tuple:
    """Split a float32 tile into two float16 terms."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def split_bfloat16(x: tl.tensor, SPLIT: tl.constexpr) -> tl.tuple:
    """Split a tile into two bfloat16 terms. The low term is meaningful only if SPLIT is true."""
    high = x
    if SPLIT:  # Integer rounding avoids a bfloat16 round trip through the low-throughput conversion unit.
        x = x.to(tl.float32)
        high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def subtract_mean(x: tl.tensor, mean: tl.tensor) -> tl.tensor:
    """Subtract `mean` if `x` is float32, and otherwise return `x` unchanged.

    In 16 bits, a small mean would be lost to rounding, so `load_mean_correction` removes it from the product.
    """
    return x - mean if x.dtype == tl.float32 else x


@triton.jit
def load_mean_correction(
    matrix_ptrs: tl.tuple, rows: tl.tensor, DTYPE: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """Load what a mean of 1 adds to `rows` of the product, or return 0 if `subtract_mean` removed it."""
    _, row_sums_ptr = matrix_ptrs
    return 0.0 if DTYPE.is_fp32() else tl.load(row_sums_ptr + 2 * rows + SPLIT)


@triton.jit
def transpose_terms(terms: tl.tuple) -> tl.tuple:
    """Transpose both terms of an operand."""
    high, low = terms
    return tl.trans(high), tl.trans(low)


@triton.jit
def load_right_operand(
    matrix_ptrs: tl.tuple,
    input_offsets: tl.tensor,
    output_offsets: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    INVERSE: tl.constexpr,
) -> tl.tuple:
    """Load B[input_offsets, output_offsets], where x · B is the DFT, or the inverse DFT, of x's rows."""
    return (
        load_matrix(matrix_ptrs, input_offsets, output_offsets, COLUMN_COUNT)
        if INVERSE
        else transpose_terms(load_matrix(matrix_ptrs, output_offsets, input_offsets, COLUMN_COUNT))
    )


@triton.jit
def multiply_terms(a: tl.tuple, b: tl.tuple, accumulator: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """Return accumulator + a · b, for operands given as terms. `accumulator` may be None."""
    a_high, a_low = a
    b_high, b_low = b
    if SPLIT:
        accumulator = tl.dot(a_low, b_high, tl.dot(a_high, b_low, accumulator))
    return tl.dot(a_high, b_high, accumulator)


@triton.jit
def accumulate_terms(a: tl.tuple, b: tl.tuple, accumulator: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """Return accumulator + a · b, as one iteration of a reduction loop.

    Tensor cores truncate when they accumulate. The drift is visible at float32 precision, so with SPLIT
    the addition is a separate instruction.
    """
    return (
        accumulator + multiply_terms(a, b, None, SPLIT) if SPLIT else multiply_terms(a, b, accumulator, SPLIT)
    )
