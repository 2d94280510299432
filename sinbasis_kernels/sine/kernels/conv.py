"""Convolution as an implicit matrix product. The effective weight W̃ is evaluated on chip and never stored.

A patch is the `patch_size` = C_in · tap_count inputs that one output position depends on. If a block of W̃
fits on chip along the whole reduction axis, a program evaluates it once and loops over tiles of positions.
Otherwise a program takes one large tile of positions, and loops over blocks of W̃.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import (
    add_bias,
    assume_multiple_of,
    get_block_offsets,
    load_tile,
    multiply_tiles,
    store_tile,
)
from ...triton_utils.tiling import (
    cdiv,
    get_block_size,
    get_chunk_count,
    get_dot_precision,
    get_index_dtype,
    get_vector_width,
)
from ...utils.layout import allocate_tensor
from ...utils.precision import Tf32
from ..params import ConvConfig, SineParams
from .conv_fold import fold_patches
from .conv_indexing import (
    DYNAMIC_ARGUMENTS,
    get_geometry_arguments,
    get_spatial_size,
    load_patches,
    make_shape,
    unravel_index,
)
from .conv_weight_gradient import compute_weight_partials
from .weight import compute_parameter_gradients, get_sine_arguments, load_effective_weight

# The longest reduction axis of W̃ that a program keeps on chip.
MAX_BLOCK_K = 256
# The size limit of the patch-gradient buffer, so that it stays in an H100's L2 cache.
MAX_PATCH_BYTES = 1 << 25


@triton.jit
def _load_weight_block(
    sine_ptrs: tl.tuple,
    offsets_k: tl.tensor,
    offsets_n: tl.tensor,
    out_channel_count: tl.tensor,
    patch_size: tl.tensor,
    BASIS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> tl.tensor:
    """Compute the (BLOCK_K, BLOCK_N) operand of the product: a block of W̃ᵀ, or of W̃ if IS_BACKWARD."""
    if IS_BACKWARD:
        rows, columns = offsets_k[:, None], offsets_n[None, :]
    else:
        rows, columns = offsets_n[None, :], offsets_k[:, None]
    return load_effective_weight(sine_ptrs, rows, columns, out_channel_count, patch_size, BASIS)


@Kernel
@triton.jit(do_not_specialize=DYNAMIC_ARGUMENTS)
def _conv_kernel(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,
    raw_weight_ptr: tl.tensor,
    amplitude_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    phase_ptr: tl.tensor,
    bias_ptr: tl.tensor,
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
    BASIS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP_OVER_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    """Compute the convolution or, if IS_BACKWARD, the gradient of its patches.

        y[n, o, p] = Σ_k W̃[o, k] · patches[n, k, p] + bias[o]
        grad_patches[n, k, p] = Σ_o W̃[o, k] · grad_y[n, o, p]

    Shapes: the input is x (N, C_in, *x_spatial) and the output y (N, C_out, *y_spatial). If IS_BACKWARD, the
        input is grad_y and the output grad_patches (N, patch_size, *y_spatial), which is channels-first.
        raw_weight (C_out, patch_size); amplitude, frequency, phase and bias (C_out,) or None.
    Grid: chunk_count · block_count programs. Each takes a block of BLOCK_N channels of the output, and every
        `chunk_count`-th tile of BLOCK_M positions. LOOP_OVER_K is set if the sum has more than BLOCK_K terms.
    """
    x_shape = make_shape(batch_size, in_channel_count, (x_depth, x_height, x_width), TAPS)
    y_shape = make_shape(batch_size, out_channel_count, (y_depth, y_height, y_width), TAPS)
    spatial_size = assume_multiple_of(get_spatial_size(y_shape, INDEX_DTYPE), VECTOR_WIDTH)
    patch_size = in_channel_count * TAPS.tap_count
    sine_ptrs = (raw_weight_ptr, amplitude_ptr, frequency_ptr, phase_ptr)
    dtype: tl.constexpr = input_ptr.dtype.element_ty
    block_count = tl.num_programs(0) // chunk_count
    offsets_n = get_block_offsets(tl.program_id(0) % block_count, BLOCK_N, tl.int32)
    chunk_index = tl.program_id(0) // block_count
    if not LOOP_OVER_K:
        weight = _load_weight_block(
            sine_ptrs, tl.arange(0, BLOCK_K), offsets_n, out_channel_count, patch_size, BASIS, IS_BACKWARD
        ).to(dtype)
    position_count = batch_size * spatial_size
    for tile_index in range(chunk_index, tl.cdiv(position_count, BLOCK_M), chunk_count):
        positions = get_block_offsets(tile_index, BLOCK_M, INDEX_DTYPE)
        coordinates = unravel_index(positions[None, :], y_shape)
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k_block_index in range(
            tl.cdiv(out_channel_count if IS_BACKWARD else patch_size, BLOCK_K) if LOOP_OVER_K else 1
        ):
            offsets_k = get_block_offsets(k_block_index, BLOCK_K, tl.int32)
            if LOOP_OVER_K:
                weight = _load_weight_block(
                    sine_ptrs, offsets_k, offsets_n, out_channel_count, patch_size, BASIS, IS_BACKWARD
                ).to(dtype)
            if IS_BACKWARD:
                input_shape = (position_count, out_channel_count, spatial_size)
                inputs = load_tile(input_ptr, positions, offsets_k, input_shape, Y_CHANNELS_LAST)
            else:
                inputs = load_patches(input_ptr, x_shape, coordinates, offsets_k, TAPS, X_CHANNELS_LAST)
            accumulator = multiply_tiles(inputs, weight, accumulator, PRECISION)
        if IS_BACKWARD:
            output_shape = (position_count, patch_size, spatial_size)
            store_tile(output_ptr, accumulator, positions, offsets_n, output_shape, CHANNELS_LAST=False)
        else:
            accumulator = add_bias(accumulator, bias_ptr, offsets_n, out_channel_count)
            output_shape = (position_count, out_channel_count, spatial_size)
            store_tile(output_ptr, accumulator, positions, offsets_n, output_shape, Y_CHANNELS_LAST)


def _launch_conv(
    x: Tensor,
    y: Tensor,
    sine_params: SineParams,
    conv_config: ConvConfig,
    tf32: Tf32,
    *,
    bias: Tensor | None = None,
    grad_patches: Tensor | None = None,
) -> None:
    """Compute `y` from `x`. If `grad_patches` is given, compute that from `y`, which then holds grad_y."""
    is_backward = grad_patches is not None
    input_tensor, output_tensor = (y, grad_patches) if is_backward else (x, y)
    device_properties, raw_weight = get_device_properties(x), sine_params.raw_weight
    out_channel_count, patch_size = len(raw_weight), raw_weight.numel() // len(raw_weight)
    size_k, size_n = (out_channel_count, patch_size) if is_backward else (patch_size, out_channel_count)
    loops_over_k = size_k > MAX_BLOCK_K
    if loops_over_k:
        block_m, block_n, block_k = 256, get_block_size(size_n, 64), 32 // x.element_size() * 2
    else:
        block_k = get_block_size(size_k)
        block_n = get_block_size(size_n, min(64, 4096 // block_k))
        block_m = get_block_size(16384 // x.element_size() // max(block_k, block_n), 128)  # ≤ 16 KB per tile
    block_m = device_properties.config.scale_tile(block_m, maximum=256)
    block_count, tile_count = cdiv(size_n, block_n), cdiv(y.numel() // out_channel_count, block_m)
    is_small_block = not loops_over_k and block_k * block_n <= 1024
    if loops_over_k:
        chunk_count = tile_count
    else:  # Every program evaluates its block of W̃, so large blocks get fewer programs.
        chunk_count = get_chunk_count(
            device_properties, tile_count, block_count, programs_per_sm=4 if is_small_block else 2
        )
    is_unaligned = get_vector_width(math.prod(y.shape[2:])) < 4  # Each narrow access needs address registers.
    warp_count = 8 if loops_over_k or block_k > 128 or (is_unaligned and not is_small_block) else 4
    _conv_kernel[(chunk_count * block_count,)](
        input_ptr=input_tensor,
        output_ptr=output_tensor,
        **get_sine_arguments(sine_params),
        bias_ptr=bias,
        chunk_count=chunk_count,
        **get_geometry_arguments(x, y, raw_weight, conv_config),
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        BLOCK_N=block_n,
        LOOP_OVER_K=loops_over_k,
        PRECISION=get_dot_precision(x, tf32),
        INDEX_DTYPE=get_index_dtype(x, input_tensor, output_tensor),
        IS_BACKWARD=is_backward,
        num_warps=device_properties.config.scale_warps(warp_count),
        num_stages=2,
        maxnreg=device_properties.maxnreg if is_small_block else MAX_REGISTERS,
    )


def forward(
    x: Tensor, sine_params: SineParams, bias: Tensor | None, conv_config: ConvConfig, tf32: Tf32
) -> Tensor:
    """Compute y = conv(x, W̃) + bias."""
    output_shape = conv_config.get_output_shape(x.shape, sine_params.raw_weight.shape)
    y = allocate_tensor(x, output_shape, conv_config.channels_last)
    _launch_conv(x, y, sine_params, conv_config, tf32, bias=bias)
    return y


def compute_input_gradient(
    grad_y: Tensor, x: Tensor, sine_params: SineParams, conv_config: ConvConfig, tf32: Tf32
) -> Tensor:
    """Compute grad_x in chunks of samples: first the gradient of the patches, then their fold (col2im).

    Patches overlap. The fold adds their gradients in a fixed order, which atomics would not.
    """
    grad_x = allocate_tensor(x, x.shape, conv_config.channels_last)
    kernel_size = sine_params.raw_weight.shape[2:]
    elements_per_sample = x.shape[1] * math.prod(kernel_size) * math.prod(grad_y.shape[2:])
    chunk_size = min(len(x), max(1, MAX_PATCH_BYTES // (elements_per_sample * x.element_size())))
    grad_patches = x.new_empty(chunk_size * elements_per_sample)
    for grad_y_chunk, grad_x_chunk in zip(grad_y.split(chunk_size), grad_x.split(chunk_size), strict=True):
        _launch_conv(grad_x_chunk, grad_y_chunk, sine_params, conv_config, tf32, grad_patches=grad_patches)
        fold_patches(grad_patches, grad_x_chunk, grad_y_chunk, kernel_size, conv_config)
    return grad_x


def backward(
    grad_y: Tensor,
    x: Tensor,
    sine_params: SineParams,
    bias: Tensor | None,
    conv_config: ConvConfig,
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, ...]:
    """Compute the gradients of x, W, A, B, φ and `bias`. x's is None unless `needs_input_grad`."""
    partials = compute_weight_partials(grad_y, x, sine_params.raw_weight, bias, conv_config, tf32)
    grad_x = compute_input_gradient(grad_y, x, sine_params, conv_config, tf32) if needs_input_grad else None
    return grad_x, *compute_parameter_gradients(
        partials, len(partials), channels_last=False, sine_params=sine_params, bias=bias
    )
