"""The DFT along the last two axes of a volume whose slices fit on chip: two `axis_dft` passes, fused."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import locate_plane
from ...triton_utils.tiling import get_plane_tile, get_plane_warp_count
from . import dft


@triton.jit
def _load_full_operand(
    matrix_ptrs: tl.tuple, X_EXTENT: tl.constexpr, Y_EXTENT: tl.constexpr, INVERSE: tl.constexpr
) -> tl.tuple:
    """Load an entire DFT matrix as an (X_EXTENT, Y_EXTENT) right operand."""
    return dft.load_right_operand(
        matrix_ptrs,
        tl.arange(0, X_EXTENT),
        tl.arange(0, Y_EXTENT),
        Y_EXTENT if INVERSE else X_EXTENT,
        INVERSE,
    )


@Kernel
@triton.jit(do_not_specialize=["slice_count", "depth", "x_height", "x_width", "y_height", "y_width"])
def _slice_dft_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    height_matrix_ptrs: tl.tuple,
    width_matrix_ptrs: tl.tuple,
    plane_sums_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    slice_count: tl.tensor,
    depth: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    X_TILE: tl.constexpr,
    Y_TILE: tl.constexpr,
    INVERSE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """y[s] = height_matrix · (x[s] − mean) · width_matrixᵀ + shift, with both matrices transposed if INVERSE.

    Each volume of `depth` slices has one mean, computed from `plane_sums`, and one shift. Both pointers may
    be None.

    Shapes: x is (slice_count, x_height, x_width), y is (slice_count, y_height, y_width), and plane_sums and
    shifts are (N, M). X_TILE and Y_TILE are the `PlaneTile`s that cover one slice of each.

    Grid: at most (slice_count,) persistent programs. A program loads the matrices once, and processes the
    slices in a grid-stride loop.
    """
    x_size, y_size = (x_height, x_width), (y_height, y_width)
    height_matrix = dft.transpose_terms(
        _load_full_operand(height_matrix_ptrs, X_TILE.height, Y_TILE.height, INVERSE)
    )
    width_matrix = _load_full_operand(width_matrix_ptrs, X_TILE.width, Y_TILE.width, INVERSE)
    if plane_sums_ptr is not None:
        mean_correction = dft.load_mean_correction(
            height_matrix_ptrs, tl.arange(0, Y_TILE.height)[:, None], x_ptr.dtype.element_ty, SPLIT
        )
    for slice_index in tl.range(tl.program_id(0), slice_count, tl.num_programs(0)):
        x_tile_ptr, x_mask = locate_plane(x_ptr, slice_index, x_size, X_TILE)
        x = tl.load(x_tile_ptr, mask=x_mask, other=0.0)
        if plane_sums_ptr is not None:
            mean = tl.load(plane_sums_ptr + slice_index // depth) / (depth * x_height * x_width)
            x = dft.subtract_mean(x, mean)
        intermediate = dft.multiply_terms(height_matrix, dft.split_bfloat16(x, SPLIT), None, SPLIT)
        if plane_sums_ptr is not None:
            intermediate -= mean * mean_correction
        y = dft.multiply_terms(dft.split_bfloat16(intermediate, SPLIT), width_matrix, None, SPLIT)
        if shifts_ptr is not None:
            y += tl.load(shifts_ptr + slice_index // depth)
        y_tile_ptr, y_mask = locate_plane(y_ptr, slice_index, y_size, Y_TILE)
        tl.store(y_tile_ptr, y.to(y_ptr.dtype.element_ty), mask=y_mask)


def transform_slices(
    x: Tensor,
    y: Tensor,
    matrices: list[dft.DftMatrix],
    *,
    plane_sums: Tensor | None = None,
    shifts: Tensor | None = None,
    inverse: bool,
) -> Tensor:
    """Write the DFT, or the inverse DFT, of `x` along its last two axes to `y`, and return `y`.

    `matrices` has one entry for each axis. The other arguments are those of `axis_dft.transform_axis`.
    """
    device_properties, slice_count = get_device_properties(x), x.shape[:3].numel()
    height_matrix, width_matrix = matrices
    x_tile, y_tile = get_plane_tile(*x.shape[3:]), get_plane_tile(*y.shape[3:])
    tile_height, tile_width = max(x_tile.height, y_tile.height), max(x_tile.width, y_tile.width)
    # Launch only as many programs as can be resident at once, so that each loads the matrices once.
    programs_per_sm = max(1, 128 * 128 // max(tile_height * tile_width, 2048))
    program_count = device_properties.config.scale_programs(device_properties.sm_count * programs_per_sm)
    _slice_dft_kernel[(min(slice_count, program_count),)](
        x_ptr=x,
        y_ptr=y,
        height_matrix_ptrs=height_matrix,
        width_matrix_ptrs=width_matrix,
        plane_sums_ptr=plane_sums,
        shifts_ptr=shifts,
        slice_count=slice_count,
        depth=x.shape[2],
        x_height=x.shape[3],
        x_width=x.shape[4],
        y_height=y.shape[3],
        y_width=y.shape[4],
        X_TILE=x_tile,
        Y_TILE=y_tile,
        INVERSE=inverse,
        SPLIT=y.dtype != torch.bfloat16,
        num_warps=get_plane_warp_count(tile_height, tile_width),
        num_stages=3 + device_properties.config.extra_stage_count,
        maxnreg=device_properties.maxnreg,
    )
    return y
