"""Transform and filter along an array's first axis, with a fused inverse transform if the axis is short.

A *line* is a 1-D slice along the first axis. A tile holds BLOCK_N lines, one in each column.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import assume_multiple_of, get_block_offsets
from ...triton_utils.tiling import cdiv, get_block_size, get_chunk_count, get_index_dtype, get_vector_width
from .. import plan
from ..params import SpectralCoreArgs
from . import dft, filters, spectrum


class _AxisTiling(NamedTuple):
    """The compile-time tiling of the first axis of x or of y."""

    column_count: int  # of the DFT matrix, padded
    block_k: int  # samples in each matrix product
    vector_width: int
    is_resident: bool  # whether the entire DFT matrix stays on chip


@triton.jit
def _select_lines(
    plane: tl.tensor, tile: tl.tensor, fft_size: tl.tuple, pitch: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return a tile's `lines`, as (plane, columns, mask, inner_size), and its inner axes, at rank 2 or 3.

    At rank 3, the tile's left half comes from the middle axis's cosine rows, and its right half from the
    matching sine rows.
    """
    SEGMENT_WIDTH: tl.constexpr = BLOCK_N // (len(fft_size) - 1)
    offsets, bins = tl.arange(0, BLOCK_N), get_block_offsets(tile, SEGMENT_WIDTH // 2, tl.int32)[None, :]
    columns = tile * SEGMENT_WIDTH + offsets % SEGMENT_WIDTH
    if len(fft_size) == 2:
        inner_size = pitch
        inner_axes: tl.tuple = (spectrum.make_axis(bins, fft_size[1]),)
    else:
        inner_size = (fft_size[1] + fft_size[1] % 2) * pitch
        inner_axes = (
            spectrum.make_axis(bins // (pitch // 2), fft_size[1]),
            spectrum.make_axis(bins % (pitch // 2), fft_size[2]),
        )
        columns += (columns // pitch + offsets // SEGMENT_WIDTH) * pitch
        columns = tl.max_contiguous(tl.multiple_of(columns, 8), 8)
    return (plane, columns[None, :], (columns < inner_size)[None, :], inner_size), inner_axes


@triton.jit
def _locate_tile(lines: tl.tuple, rows: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Return the offsets and the mask of `rows` of `lines`, in a tensor whose first axis has `length`."""
    plane, columns, line_mask, inner_size = lines
    offsets = plane * length * inner_size + (rows[:, None] * inner_size + columns)
    return offsets, line_mask & (rows < length)[:, None]


@triton.jit
def _preload_matrix(matrix_ptrs: tl.tuple, BLOCK_M: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Return (matrix_ptrs, terms) for a resident DFT matrix, and otherwise (matrix_ptrs,)."""
    if TILING.is_resident:
        rows, columns = tl.arange(0, BLOCK_M), tl.arange(0, TILING.column_count)
        return matrix_ptrs, dft.load_matrix(matrix_ptrs, rows, columns, TILING.column_count)
    else:
        return (matrix_ptrs,)


@triton.jit
def _get_matrix_block(
    matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    """Return the terms of one block of a `_preload_matrix` result. A resident matrix is a single block."""
    return matrix[1] if TILING.is_resident else dft.load_matrix(matrix[0], rows, columns, TILING.column_count)


@triton.jit
def _transform_lines(
    x_ptr: tl.tensor,
    length: tl.tensor,
    mean: tl.tensor,
    matrix: tl.tuple,
    lines: tl.tuple,
    rows: tl.tensor,
    TILING: tl.constexpr,
    RANK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """Return the parts of `rows` of the spectrum of `lines`.

    `mean` is subtracted only at rank 1. At higher ranks, an earlier pass has subtracted it.
    """
    _, _, line_mask, _ = lines
    accumulator = tl.zeros((rows.shape[0], line_mask.shape[1]), tl.float32)
    for block in tl.range(
        1 if TILING.block_k == TILING.column_count else tl.cdiv(length, TILING.block_k), num_stages=3
    ):
        positions = get_block_offsets(block, TILING.block_k, tl.int32)
        offsets, mask = _locate_tile(lines, positions, length)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
        if RANK == 1:
            x = dft.subtract_mean(x, mean)
        matrix_block = _get_matrix_block(matrix, rows, positions, TILING)
        accumulator = dft.accumulate_terms(matrix_block, dft.split_bfloat16(x, SPLIT), accumulator, SPLIT)
    if RANK == 1:
        accumulator -= mean * dft.load_mean_correction(
            matrix[0], rows[:, None], x_ptr.dtype.element_ty, SPLIT
        )
    return spectrum.split_into_parts(accumulator, RANK)


_COUNT_PARAMETERS = ["batch_size", "mode_count", "has_per_sample_spacing", "tile_count", "chunk_count"]
_SIZE_PARAMETERS = ["x_length", "y_length", "spectrum_length", "pitch", "fft_size0", "fft_size1", "fft_size2"]


@Kernel
@triton.jit(do_not_specialize=_COUNT_PARAMETERS + _SIZE_PARAMETERS)
def _axis_filter_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    u_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    x_sums_ptr: tl.tensor,
    u_sums_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    x_matrix_ptrs: tl.tuple,
    y_matrix_ptrs: tl.tuple,
    filters_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    batch_size: tl.tensor,
    mode_count: tl.tensor,
    has_per_sample_spacing: tl.tensor,
    tile_count: tl.tensor,
    chunk_count: tl.tensor,
    x_length: tl.tensor,
    y_length: tl.tensor,
    spectrum_length: tl.tensor,
    pitch: tl.tensor,
    fft_size0: tl.tensor,
    fft_size1: tl.tensor,
    fft_size2: tl.tensor,
    RANK: tl.constexpr,
    X_TILING: tl.constexpr,
    Y_TILING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STRIP_COUNT: tl.constexpr,
    FUSE_INVERSE: tl.constexpr,
    CENTERED: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
    LOG_PARAMETERIZED: tl.constexpr,
    SPLIT: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """y[n, m] = T[m] · (x_matrix · x[n, m]) along the first axis, multiplied by y_matrixᵀ if FUSE_INVERSE.

    shifts[n, m] = bias[m] + real(T[m](0)) · mean(x[n, m]), where the mean counts only if x is CENTERED.
    A later pass adds it, or this kernel does if `shifts_ptr` is None. `y_matrix_ptrs` is None if it equals
    `x_matrix_ptrs`. If `u_ptr` is given, this is the backward pass: x is grad_v, y is grad_u, T is replaced
    by its adjoint, and `partials` receives the filter's moments.

    Shapes: x is (N, M, x_length, *inner) and u is (N, M, y_length, *inner). y is like u if FUSE_INVERSE, and
    otherwise (N, M, spectrum_length, *inner). The inner axes are already transformed, and the last has
    `pitch` elements. x_sums and u_sums (each plane's sum) and shifts are (N, M).

    Grid: (N · M · chunk_count · row_block_count,), with cdiv(N, BLOCK_N) for N at rank 1. A program processes
    every `chunk_count`-th tile of one plane or, at rank 1, BLOCK_N samples of one mode. It computes one strip
    of BLOCK_M spectrum rows or, if FUSE_INVERSE, all STRIP_COUNT strips in sequence.
    """
    BACKWARD: tl.constexpr = u_ptr is not None
    IS_TABLE: tl.constexpr = FIELD_COUNT == 0
    Y_HEIGHT: tl.constexpr = Y_TILING.column_count if FUSE_INVERSE else BLOCK_M
    fft_size, fft_numel = (fft_size0, fft_size1, fft_size2)[:RANK], fft_size0 * fft_size1 * fft_size2
    row_block_count = 1 if FUSE_INVERSE else tl.cdiv(spectrum_length, BLOCK_M)
    row_block, chunk = tl.program_id(0) % row_block_count, tl.program_id(0) // row_block_count % chunk_count
    group = tl.program_id(0) // (row_block_count * chunk_count)
    mode_index, sample, sample_mask = group % mode_count, group // mode_count, True
    if RANK == 1:
        sample = get_block_offsets(sample, BLOCK_N, tl.int32)[None, :]
        sample, sample_mask = tl.minimum(sample, batch_size - 1), sample < batch_size
    plane = sample.to(INDEX_DTYPE) * mode_count + mode_index

    mode = filters.load_mode(filters_ptr, mode_index, RANK, FIELD_COUNT, LOG_PARAMETERIZED)
    spacing_row = sample * has_per_sample_spacing
    response = filters.bind_to_grid(
        mode, fft_size, spacing_ptr, spacing_row, partials_ptr, plane, sample_mask, IS_TABLE
    )
    x_sum = 0.0 if x_sums_ptr is None else tl.load(x_sums_ptr + plane, sample_mask, other=0.0)
    u_mean = 0.0 if u_sums_ptr is None else tl.load(u_sums_ptr + plane, sample_mask, other=0.0) / fft_numel
    x_mean = x_sum / fft_numel if CENTERED else 0.0
    shift = x_mean * filters.get_dc_gain(response, RANK, IS_TABLE)
    if bias_ptr is not None:
        shift += tl.load(bias_ptr + mode_index).to(tl.float32)
    if shifts_ptr is not None:
        tl.store(shifts_ptr + plane, shift, mask=sample_mask)

    x_length = assume_multiple_of(x_length, X_TILING.vector_width)
    x_matrix = _preload_matrix(x_matrix_ptrs, BLOCK_M, X_TILING)
    y_matrix = x_matrix if y_matrix_ptrs is None else _preload_matrix(y_matrix_ptrs, BLOCK_M, Y_TILING)
    y_length = assume_multiple_of(y_length, Y_TILING.vector_width)
    moments = filters.init_moments((BLOCK_M // 2,), RANK, IS_TABLE)
    start, stop, step = (0, 1, 1) if RANK == 1 else (chunk, tile_count, chunk_count)
    # Compiler workaround: loop-invariant code motion would hoist the addresses, which spills registers.
    for tile in tl.range(start, stop, step, disable_licm=True):
        if RANK == 1:
            lines, inner_axes = (plane, 0, sample_mask, 1), ()
        else:
            lines, inner_axes = _select_lines(plane, tile, fft_size, assume_multiple_of(pitch, 8), BLOCK_N)
        y = tl.zeros((Y_HEIGHT, BLOCK_N), tl.float32)
        for strip in tl.range(STRIP_COUNT, num_stages=1):
            rows = get_block_offsets(row_block + strip, BLOCK_M, tl.int32)
            bins = get_block_offsets(row_block + strip, BLOCK_M // 2, tl.int32)[:, None]
            parts = _transform_lines(x_ptr, x_length, x_mean, x_matrix, lines, rows, X_TILING, RANK, SPLIT)
            axes = (spectrum.make_axis(bins, fft_size0),) + inner_axes
            axes = spectrum.match_axes_to_dot_layout(axes, parts[0], IS_TABLE)
            if BACKWARD:
                u_parts = _transform_lines(
                    u_ptr, y_length, u_mean, y_matrix, lines, rows, Y_TILING, RANK, SPLIT
                )
                cross_spectrum = spectrum.multiply_parts(parts, spectrum.conjugate_parts(u_parts, axes), axes)
            filter_parts = spectrum.evaluate_filter_parts(response, axes, BACKWARD, IS_TABLE)
            parts = spectrum.multiply_parts(parts, filter_parts, axes)
            filtered = spectrum.join_parts(parts, RANK) * (1 / len(parts))
            if FUSE_INVERSE:
                y_block = _get_matrix_block(y_matrix, rows, tl.arange(0, Y_HEIGHT), Y_TILING)
                y = dft.multiply_terms(
                    dft.transpose_terms(y_block), dft.split_bfloat16(filtered, SPLIT), y, SPLIT
                )
            else:
                y = filtered
            if BACKWARD:
                axes = (spectrum.make_axis(bins, spectrum.force_recompute(fft_size0)),) + inner_axes
                axes = spectrum.match_axes_to_dot_layout(axes, cross_spectrum[0], IS_TABLE)
                strip_moments = spectrum.compute_filter_moments(
                    response, axes, cross_spectrum, x_sum * u_mean, IS_TABLE
                )
                moments = spectrum.add_scaled(moments, strip_moments, 1.0)
        if FUSE_INVERSE:
            offsets, mask = _locate_tile(lines, tl.arange(0, Y_HEIGHT), y_length)
        else:
            y_rows = get_block_offsets(row_block, BLOCK_M, tl.int32)
            offsets, mask = _locate_tile(lines, y_rows, assume_multiple_of(spectrum_length, 16))
        if shifts_ptr is None:
            y += shift
        tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask=mask)
    if BACKWARD:
        partial_index = (group // mode_count * chunk_count + chunk) * row_block_count + row_block
        filters.store_moments(partials_ptr, partial_index * mode_count + mode_index, moments, True, IS_TABLE)


def filter_first_axis(
    x: Tensor,
    y: Tensor,
    core: SpectralCoreArgs,
    fft_size: list[int],
    *,
    x_matrix: dft.DftMatrix,
    y_matrix: dft.DftMatrix,
    x_sums: Tensor | None,
    is_centered: bool,
    fuse_inverse: bool,
    u: Tensor | None = None,
    u_sums: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """Filter `x` into `y`, or run the backward pass if `u` is given. See `_axis_filter_kernel` for shapes.

    Returns:
        The per-plane shifts that a later pass must add (None if there is no later pass), and the partials of
        the filters' gradient (None without `u`).
    """
    device_properties, is_split, rank = get_device_properties(x), x.dtype != torch.bfloat16, len(fft_size)
    has_wgmma, extents = device_properties.uses_wgmma, plan.get_spectrum_extents(fft_size)
    batch_size, mode_count, x_length = x.shape[:3]
    y_length = y.shape[2] if u is None else u.shape[2]
    block_m = get_block_size(fft_size[0], 128 if has_wgmma else 64)
    is_resident = fft_size[0] <= block_m
    max_block_k = block_m if is_resident else 32 if is_split else 64
    x_tiling, y_tiling = (
        _AxisTiling(
            column_count=terms.shape[-1],
            block_k=get_block_size(length, max_block_k),
            vector_width=get_vector_width(length) if rank == 1 else 1,
            is_resident=is_resident,
        )
        for (terms, _), length in ((x_matrix, x_length), (y_matrix, y_length))
    )
    # Each of these conditions takes more registers, and halves the tile width.
    register_pressure = is_split + (u is not None) + (rank != 2 or fuse_inverse) + (not has_wgmma)
    max_block_n = max(128 >> register_pressure, 32 if has_wgmma else 16)
    if rank == 1:  # Each line is one sample, so wide tiles would leave SMs idle.
        max_block_n = get_block_size(batch_size * mode_count // (2 * device_properties.sm_count), max_block_n)
    strip_count, line_count = cdiv(extents[0], block_m), math.prod(extents[1:])
    row_block_count = 1 if fuse_inverse else strip_count
    if rank > 1:
        max_block_n = device_properties.shrink_tile_to_fill(
            max_block_n, line_count, batch_size * mode_count * row_block_count, minimum=32
        )
    max_block_n = device_properties.config.scale_tile(max_block_n)
    block_n = get_block_size(batch_size if rank == 1 else line_count, max_block_n)
    tile_count = cdiv(line_count, block_n)
    block_count = (cdiv(batch_size, block_n) if rank == 1 else batch_size) * row_block_count
    chunk_count = get_chunk_count(
        device_properties, tile_count, block_count * mode_count, programs_per_sm=512 // block_m
    )
    partials = shifts = None
    if u is not None:
        partials = filters.allocate_filter_partials(core.filters, block_count * chunk_count, batch_size)
    if rank > 1 or not fuse_inverse:
        shifts = x.new_empty((batch_size, mode_count), dtype=torch.float32)
    _axis_filter_kernel[(block_count * chunk_count * mode_count,)](
        x_ptr=x,
        y_ptr=y,
        u_ptr=u,
        partials_ptr=partials,
        x_sums_ptr=x_sums,
        u_sums_ptr=u_sums,
        shifts_ptr=shifts,
        bias_ptr=core.bias if u is None else None,
        x_matrix_ptrs=x_matrix,
        y_matrix_ptrs=None if y_matrix is x_matrix else y_matrix,
        **filters.get_filter_arguments(core),
        **filters.get_fft_size_arguments(fft_size),
        batch_size=batch_size,
        tile_count=tile_count,
        chunk_count=chunk_count,
        x_length=x_length,
        y_length=y_length,
        spectrum_length=extents[0],
        pitch=extents[-1],
        X_TILING=x_tiling,
        Y_TILING=y_tiling,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        STRIP_COUNT=strip_count if fuse_inverse else 1,
        FUSE_INVERSE=fuse_inverse,
        CENTERED=is_centered,
        SPLIT=is_split,
        INDEX_DTYPE=get_index_dtype(x, y, u),
        num_warps=block_m // 16,
        num_stages=2 if is_split else 3,
        maxnreg=device_properties.maxnreg,
    )
    return shifts, partials
