"""The DFT of a large array along one axis, as a tiled matrix product.

Operands are bfloat16, which has float32's range and therefore needs no scale factor. Between passes,
bfloat16 tensors stay bfloat16. Other dtypes are stored as float32 and split into two terms, which keep
16 significand bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import assume_multiple_of, get_block_offsets, load_tile, store_tile
from ...triton_utils.tiling import cdiv, get_block_size, get_index_dtype, get_vector_width
from . import dft


@Kernel
@triton.jit(do_not_specialize=["line_count", "x_length", "y_length", "inner_size", "lines_per_plane"])
def _axis_dft_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    matrix_ptrs: tl.tuple,
    plane_sums_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    line_count: tl.tensor,
    x_length: tl.tensor,
    y_length: tl.tensor,
    inner_size: tl.tensor,
    lines_per_plane: tl.tensor,
    VECTOR_WIDTHS: tl.constexpr,
    X_CONTIGUOUS: tl.constexpr,
    Y_CONTIGUOUS: tl.constexpr,
    INVERSE: tl.constexpr,
    MATRIX_COLUMN_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """y[line, n] = Σₖ matrix[n, k] · (x[line, k] − mean) + shift, with matrix[k, n] if INVERSE.

    A line is a 1-D slice along the transformed axis. Each plane of `lines_per_plane` lines has one mean,
    computed from `plane_sums`, and one shift. Both pointers may be None.

    Shapes: x is (line_count, x_length), y is (line_count, y_length), and plane_sums and shifts are (N, M).
    A tensor's lines are CONTIGUOUS, or their elements have the stride `inner_size`. If only one tensor has
    contiguous lines, the other is channels-last with `inner_size` channels, and the product also does the
    transposition. VECTOR_WIDTHS holds a divisor of each of `x_length`, `y_length` and `inner_size`.

    Grid: (cdiv(line_count, BLOCK_M) · cdiv(y_length, BLOCK_N),). A program computes BLOCK_N outputs of
    BLOCK_M lines. Programs with consecutive IDs read the same lines.
    """
    x_length = assume_multiple_of(x_length, VECTOR_WIDTHS[0])
    y_length = assume_multiple_of(y_length, VECTOR_WIDTHS[1])
    inner_size = assume_multiple_of(inner_size, VECTOR_WIDTHS[2])
    line_count = assume_multiple_of(line_count, VECTOR_WIDTHS[2])
    y_block_count = tl.cdiv(y_length, BLOCK_N)
    lines = get_block_offsets(tl.program_id(0) // y_block_count, BLOCK_M, INDEX_DTYPE)
    rows = lines  # the same lines, numbered in channels-first order
    if X_CONTIGUOUS != Y_CONTIGUOUS:
        positions = lines // inner_size
        planes = positions // lines_per_plane * inner_size + lines % inner_size
        rows = planes * lines_per_plane + positions % lines_per_plane
    y_offsets = get_block_offsets(tl.program_id(0) % y_block_count, BLOCK_N, tl.int32)
    if plane_sums_ptr is not None:
        plane_sums = tl.load(plane_sums_ptr + rows // lines_per_plane, lines < line_count, other=0.0)
        mean = plane_sums / (lines_per_plane * x_length)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for x_block in range(tl.cdiv(x_length, BLOCK_K)):
        x_offsets = get_block_offsets(x_block, BLOCK_K, tl.int32)
        x = load_tile(
            x_ptr,
            rows if X_CONTIGUOUS else lines,
            x_offsets,
            (line_count, x_length, inner_size),
            X_CONTIGUOUS,
        )
        if plane_sums_ptr is not None:
            x = dft.subtract_mean(x, mean[:, None])
        matrix = dft.load_right_operand(matrix_ptrs, x_offsets, y_offsets, MATRIX_COLUMN_COUNT, INVERSE)
        accumulator = dft.accumulate_terms(dft.split_bfloat16(x, SPLIT), matrix, accumulator, SPLIT)
    if plane_sums_ptr is not None:
        accumulator -= mean[:, None] * dft.load_mean_correction(
            matrix_ptrs, y_offsets[None, :], x_ptr.dtype.element_ty, SPLIT
        )
    if shifts_ptr is not None:
        shifts = tl.load(shifts_ptr + rows // lines_per_plane, lines < line_count, other=0.0)
        accumulator += shifts[:, None]
    y_lines = rows if Y_CONTIGUOUS else lines
    store_tile(y_ptr, accumulator, y_lines, y_offsets, (line_count, y_length, inner_size), Y_CONTIGUOUS)


def transform_axis(
    x: Tensor,
    y: Tensor,
    axis: int,
    matrix: dft.DftMatrix,
    *,
    plane_sums: Tensor | None = None,
    shifts: Tensor | None = None,
    inverse: bool,
    channels_last: bool,
) -> Tensor:
    """Write the DFT, or the inverse DFT, of `x` along `axis` to `y`, and return `y`.

    The pass along the last axis reads the core's input or writes its output, which may be `channels_last`.
    It subtracts each plane's mean if `plane_sums` is given, and adds each plane's entry of `shifts`.
    """
    device_properties, is_split = get_device_properties(x), y.dtype != torch.bfloat16
    x_length, y_length = x.shape[axis], y.shape[axis]
    line_count, is_last_axis = x.numel() // x_length, axis == x.ndim - 1
    inner_size = x.shape[1] if channels_last else math.prod(x.shape[axis + 1 :])
    is_x_contiguous = is_last_axis and (inverse or not channels_last)
    is_y_contiguous = is_last_axis and not (inverse and channels_last)
    vector_widths = (
        get_vector_width(x_length) if is_x_contiguous else 1,
        get_vector_width(y_length) if is_y_contiguous else 1,
        get_vector_width(inner_size),
    )
    use_wide_block = device_properties.uses_wgmma and -y_length % 128 < 64  # Padding is under half a block.
    block_k = get_block_size(x_length, 32 if is_split else 64)
    block_n = get_block_size(y_length, 128 if use_wide_block else 64)
    block_m = device_properties.config.scale_tile(
        128 if line_count >= 128 * device_properties.sm_count else 64, maximum=128
    )
    block_n = device_properties.shrink_tile_to_fill(block_n, y_length, cdiv(line_count, block_m), minimum=32)
    terms, _ = matrix
    _axis_dft_kernel[(cdiv(line_count, block_m) * cdiv(y_length, block_n),)](
        x_ptr=x,
        y_ptr=y,
        matrix_ptrs=matrix,
        plane_sums_ptr=plane_sums,
        shifts_ptr=shifts,
        line_count=line_count,
        x_length=x_length,
        y_length=y_length,
        inner_size=inner_size,
        lines_per_plane=line_count // math.prod(x.shape[:2]),
        VECTOR_WIDTHS=vector_widths,
        X_CONTIGUOUS=is_x_contiguous,
        Y_CONTIGUOUS=is_y_contiguous,
        INVERSE=inverse,
        MATRIX_COLUMN_COUNT=terms.shape[-1],
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        BLOCK_N=block_n,
        SPLIT=is_split,
        INDEX_DTYPE=get_index_dtype(x, y),
        num_warps=block_m // 16,
        num_stages=min(3 + device_properties.config.extra_stage_count, cdiv(x_length, block_k)),
        maxnreg=device_properties.maxnreg,
    )
    return y
