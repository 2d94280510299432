"""Partial sums of the gradients of a convolution's effective weight W̃ and of its bias."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import assume_multiple_of, get_block_offsets, load_tile
from ...triton_utils.reduction import (
    accumulate_gradients,
    allocate_partials,
    get_program_block,
    init_accumulators,
    store_partials,
)
from ...triton_utils.tiling import (
    cdiv,
    get_block_size,
    get_chunk_count,
    get_dot_precision,
    get_index_dtype,
    get_vector_width,
)
from ...utils.precision import Tf32
from ..params import ConvConfig
from .conv_indexing import (
    DYNAMIC_ARGUMENTS,
    get_geometry_arguments,
    get_spatial_size,
    load_patches,
    make_shape,
    unravel_index,
)


@Kernel
@triton.jit(do_not_specialize=DYNAMIC_ARGUMENTS)
def _conv_weight_kernel(
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    chunk_count: tl.tensor,
    batch_size: tl.tensor,
    x_depth: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    y_depth: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    in_channel_count: tl.tensor,
    out_channel_count: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    X_CHANNELS_LAST: tl.constexpr,
    Y_CHANNELS_LAST: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """Compute partials[c, o, k] = Σ grad_y[n, o, p] · patches[n, k, p] over the positions (n, p) of chunk c.

    Shapes: grad_y (N, C_out, *y_spatial); x (N, C_in, *x_spatial); partials (chunk_count, C_out, patch_size),
        with one more column for Σ grad_y[n, o, p] if HAS_BIAS.
    Grid: one program per chunk and BLOCK_M × BLOCK_N block of W̃'s gradient. Each takes every
        `chunk_count`-th tile of BLOCK_K positions.
    """
    x_shape = make_shape(batch_size, in_channel_count, (x_depth, x_height, x_width), TAPS)
    y_shape = make_shape(batch_size, out_channel_count, (y_depth, y_height, y_width), TAPS)
    spatial_size = assume_multiple_of(get_spatial_size(y_shape, INDEX_DTYPE), VECTOR_WIDTH)
    patch_size = in_channel_count * TAPS.tap_count
    chunk_index, rows, columns = get_program_block(out_channel_count, patch_size, BLOCK_M, BLOCK_N)
    accumulators = init_accumulators(BLOCK_M, BLOCK_N)
    position_count = batch_size * spatial_size
    for tile_index in range(chunk_index, tl.cdiv(position_count, BLOCK_K), chunk_count):
        positions = get_block_offsets(tile_index, BLOCK_K, INDEX_DTYPE)
        grad_y = load_tile(
            grad_y_ptr, positions, rows, (position_count, out_channel_count, spatial_size), Y_CHANNELS_LAST
        )
        coordinates = unravel_index(positions[None, :], y_shape)
        patches = load_patches(x_ptr, x_shape, coordinates, columns, TAPS, X_CHANNELS_LAST)
        accumulators = accumulate_gradients(accumulators, grad_y, patches, HAS_BIAS, PRECISION)
    store_partials(
        partials_ptr, accumulators, chunk_index, rows, columns, out_channel_count, patch_size, HAS_BIAS
    )


def compute_weight_partials(
    grad_y: Tensor, x: Tensor, raw_weight: Tensor, bias: Tensor | None, conv_config: ConvConfig, tf32: Tf32
) -> Tensor:
    """Compute the partials that `weight.compute_parameter_gradients` reduces."""
    device_properties = get_device_properties(x)
    out_channel_count, patch_size = len(raw_weight), raw_weight.numel() // len(raw_weight)
    block_m, block_n = get_block_size(out_channel_count, 64), get_block_size(patch_size, 64)
    block_k, warp_count = (256 if block_m + block_n <= 48 else 128) // x.element_size(), 4
    if block_m * block_n >= 4096 and get_vector_width(math.prod(grad_y.shape[2:])) < 4:
        block_k, warp_count = 32, 8  # Each narrow load needs address registers.
    block_k = device_properties.config.scale_tile(block_k)
    block_count = cdiv(out_channel_count, block_m) * cdiv(patch_size, block_n)
    tile_count = cdiv(grad_y.numel() // out_channel_count, block_k)
    chunk_count = get_chunk_count(device_properties, tile_count, block_count, programs_per_sm=4)
    partials = allocate_partials(chunk_count, raw_weight, bias)
    _conv_weight_kernel[(chunk_count * block_count,)](
        grad_y_ptr=grad_y,
        x_ptr=x,
        partials_ptr=partials,
        chunk_count=chunk_count,
        **get_geometry_arguments(x, grad_y, raw_weight, conv_config),
        HAS_BIAS=bias is not None,
        BLOCK_K=block_k,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        PRECISION=get_dot_precision(x, tf32),
        INDEX_DTYPE=get_index_dtype(x, grad_y),
        num_warps=device_properties.config.scale_warps(warp_count),
        num_stages=3,
        maxnreg=MAX_REGISTERS,
    )
    return partials
