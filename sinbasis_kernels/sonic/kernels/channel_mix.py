"""Channel mixing: one small real matrix applied at every position, channels-first or channels-last."""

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
    load_block,
    load_tile,
    multiply_tiles,
    store_tile,
)
from ...triton_utils.reduction import (
    GradientReduction,
    accumulate_gradients,
    allocate_partials,
    get_program_block,
    init_accumulators,
    reduce_partials_block,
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
from ...utils.layout import allocate_tensor
from ...utils.precision import Tf32


@Kernel
@triton.jit(do_not_specialize=["batch_size", "area", "chunk_count"])
def _mix_kernel(
    x_ptr: tl.tensor,
    mixer_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    reduction_ptrs: tl.tuple,
    chunk_count: tl.tensor,
    batch_size: tl.tensor,
    area: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    X_CHANNELS_LAST: tl.constexpr,
    Y_CHANNELS_LAST: tl.constexpr,
    X_EVICTION_POLICY: tl.constexpr,
    Y_EVICTION_POLICY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """y[n, o, p] = Σᵢ mixer[o, i] · x[n, i, p] + bias[o].

    If `reduction_ptrs`, the (partials, weight, bias) of a `GradientReduction`, is given, this is the second
    launch of a backward pass. The product then uses mixer[i, o], and additional programs reduce the
    `chunk_count` partials, which saves a launch.

    Shapes: x is (batch_size, in_channels, area), y is (batch_size, out_channels, area), and mixer is
    (out_channels, in_channels). x and y may each be channels-last.

    Grid: (cdiv(batch_size · area, BLOCK_M) · cdiv(out_channels, BLOCK_N),), plus the reduction's programs.
    A program computes BLOCK_M positions of BLOCK_N channels. Programs that read the same positions have
    consecutive IDs, so all but the first hit the L2 cache.
    """
    TRANSPOSED: tl.constexpr = reduction_ptrs is not None
    area = assume_multiple_of(area.to(INDEX_DTYPE), VECTOR_WIDTH)
    out_block_count = tl.cdiv(out_channels, BLOCK_N)
    if TRANSPOSED:
        pid, mix_program_count = tl.program_id(0), tl.cdiv(batch_size * area, BLOCK_M) * out_block_count
        reduction_block = pid - mix_program_count.to(tl.int32)
        if reduction_block >= 0:
            reduce_partials_block(
                reduction_ptrs[0],
                reduction_ptrs[1],
                reduction_ptrs[2],
                chunk_count,
                in_channels,
                out_channels,
                reduction_block,
            )
            return
    positions = get_block_offsets(tl.program_id(0) // out_block_count, BLOCK_M, INDEX_DTYPE)
    out_offsets = get_block_offsets(tl.program_id(0) % out_block_count, BLOCK_N, tl.int32)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for in_block in range(tl.cdiv(in_channels, BLOCK_K)):
        in_offsets = get_block_offsets(in_block, BLOCK_K, tl.int32)
        x_shape = (batch_size * area, in_channels, area)
        x = load_tile(x_ptr, positions, in_offsets, x_shape, X_CHANNELS_LAST, X_EVICTION_POLICY)
        if TRANSPOSED:
            mixer = load_block(
                mixer_ptr, in_offsets[:, None], out_offsets[None, :], in_channels, out_channels
            )
        else:
            mixer = load_block(
                mixer_ptr, out_offsets[None, :], in_offsets[:, None], out_channels, in_channels
            )
        accumulator = multiply_tiles(x, mixer.to(x.dtype), accumulator, PRECISION)
    y = add_bias(accumulator, bias_ptr, out_offsets, out_channels)
    y_shape = (batch_size * area, out_channels, area)
    store_tile(y_ptr, y, positions, out_offsets, y_shape, Y_CHANNELS_LAST, Y_EVICTION_POLICY)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "area", "chunk_count"])
def _mix_backward_kernel(
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    mixer_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    batch_size: tl.tensor,
    area: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    chunk_count: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    X_CHANNELS_LAST: tl.constexpr,
    Y_CHANNELS_LAST: tl.constexpr,
    X_EVICTION_POLICY: tl.constexpr,
    Y_EVICTION_POLICY: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """partials[chunk, o, i] = Σ grad_y[n, o, p] · x[n, i, p] over the chunk, and grad_x = mixerᵀ · grad_y.

    grad_x reuses the loaded grad_y, so `grad_x_ptr` must be None unless BLOCK_N covers `out_channels`.

    Shapes: x, grad_x, grad_y and mixer are as in `_mix_kernel`. partials is (chunk_count, out_channels,
    in_channels + HAS_BIAS), with the bias's gradient in the last column.

    Grid: (chunk_count · cdiv(out_channels, BLOCK_N) · cdiv(in_channels, BLOCK_K),). A program computes a
    BLOCK_N × BLOCK_K block of the partials, from every `chunk_count`-th tile of BLOCK_M positions.
    """
    area = assume_multiple_of(area.to(INDEX_DTYPE), VECTOR_WIDTH)
    x_shape, y_shape = (batch_size * area, in_channels, area), (batch_size * area, out_channels, area)
    chunk, out_offsets, in_offsets = get_program_block(out_channels, in_channels, BLOCK_N, BLOCK_K)
    mixer = load_block(mixer_ptr, out_offsets[:, None], in_offsets[None, :], out_channels, in_channels)
    mixer = mixer.to(x_ptr.dtype.element_ty)
    accumulators = init_accumulators(BLOCK_N, BLOCK_K)
    for tile in range(chunk, tl.cdiv(batch_size * area, BLOCK_M), chunk_count):
        positions = get_block_offsets(tile, BLOCK_M, INDEX_DTYPE)
        grad_y = load_tile(grad_y_ptr, positions, out_offsets, y_shape, Y_CHANNELS_LAST, Y_EVICTION_POLICY)
        x = load_tile(x_ptr, positions, in_offsets, x_shape, X_CHANNELS_LAST, X_EVICTION_POLICY)
        accumulators = accumulate_gradients(accumulators, grad_y, x, HAS_BIAS, PRECISION)
        if grad_x_ptr is not None:
            grad_x = multiply_tiles(grad_y, mixer, None, PRECISION)
            store_tile(grad_x_ptr, grad_x, positions, in_offsets, x_shape, X_CHANNELS_LAST, X_EVICTION_POLICY)
    store_partials(
        partials_ptr, accumulators, chunk, out_offsets, in_offsets, out_channels, in_channels, HAS_BIAS
    )


def _get_eviction_policy(channel_count: int, other_channel_count: int) -> str:
    """Evict the tensor with more channels from L2 first, so that the core finds the modes' planes there."""
    return "evict_first" if channel_count > other_channel_count else ""


def forward(
    x: Tensor,
    mixer: Tensor,
    bias: Tensor | None,
    channels_last: tuple[bool, bool],
    tf32: Tf32,
    reduction: GradientReduction | None = None,
) -> Tensor:
    """Return y = mixer · x + bias. `channels_last` gives the layouts of x and of y.

    If `reduction` is given, multiply by mixerᵀ instead, and run that reduction in the same launch.
    """
    device_properties = get_device_properties(x)
    x_channels_last, y_channels_last = channels_last
    batch_size, in_channels, *size = x.shape
    out_channels, area = mixer.shape[0 if reduction is None else 1], math.prod(size)
    y = allocate_tensor(x, (batch_size, out_channels, *size), y_channels_last)
    vector_width = get_vector_width(area)
    block_m = 128 if area >= 512 and vector_width >= 4 and x.element_size() == 2 else 64
    block_k, block_n = get_block_size(in_channels, 128 // x.element_size()), get_block_size(out_channels, 64)
    block_count, config = cdiv(out_channels, block_n), device_properties.config
    block_m = device_properties.shrink_tile_to_fill(block_m, batch_size * area, block_count, minimum=64)
    block_m = config.scale_tile(block_m)
    program_count = cdiv(batch_size * area, block_m) * block_count
    if reduction is not None:
        program_count += reduction.program_count
    _mix_kernel[(program_count,)](
        x_ptr=x,
        mixer_ptr=mixer,
        bias_ptr=bias,
        y_ptr=y,
        reduction_ptrs=None if reduction is None else tuple(reduction),
        chunk_count=None if reduction is None else reduction.partials.shape[0],
        batch_size=batch_size,
        area=area,
        in_channels=in_channels,
        out_channels=out_channels,
        VECTOR_WIDTH=vector_width,
        X_CHANNELS_LAST=x_channels_last,
        Y_CHANNELS_LAST=y_channels_last,
        X_EVICTION_POLICY=_get_eviction_policy(in_channels, out_channels),
        Y_EVICTION_POLICY=_get_eviction_policy(out_channels, in_channels),
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        BLOCK_N=block_n,
        PRECISION=get_dot_precision(x, tf32),
        INDEX_DTYPE=get_index_dtype(x, y),
        num_warps=config.scale_warps(4 if device_properties.uses_wgmma else 8),
        num_stages=1 if in_channels <= block_k else 3 + config.extra_stage_count,
        maxnreg=device_properties.maxnreg,
    )
    return y


def backward(
    grad_y: Tensor,
    x: Tensor,
    mixer: Tensor,
    bias: Tensor | None,
    channels_last: tuple[bool, bool],
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Return (grad_x, grad_mixer, grad_bias). grad_x is None unless `needs_input_grad`.

    If `out_channels` exceeds BLOCK_N, grad_x needs a second launch, which also reduces the partials.
    """
    device_properties = get_device_properties(x)
    x_channels_last, y_channels_last = channels_last
    out_channels, in_channels = mixer.shape
    batch_size, area = x.shape[0], math.prod(x.shape[2:])
    vector_width, is_float32 = get_vector_width(area), x.element_size() == 4
    # Vectorized loads leave registers for large blocks. Each narrow load needs its own address registers.
    needs_small_blocks = not device_properties.uses_wgmma and is_float32
    block_n = get_block_size(out_channels, 128 if vector_width >= 4 and not needs_small_blocks else 64)
    block_k = get_block_size(in_channels, 32 if out_channels > 64 or needs_small_blocks else 64)
    block_m = device_properties.config.scale_tile(128 // x.element_size())
    block_count = cdiv(out_channels, block_n) * cdiv(in_channels, block_k)
    # A small block has few bytes in flight, so it needs more programs to hide the memory latency.
    programs_per_sm = 4 if block_k + block_n <= 48 else 2
    chunk_count = get_chunk_count(
        device_properties, cdiv(batch_size * area, block_m), block_count, programs_per_sm
    )
    reduction = GradientReduction.allocate(allocate_partials(chunk_count, mixer, bias), mixer, bias)
    fuse_input_grad = needs_input_grad and out_channels <= block_n
    grad_x = allocate_tensor(x, x.shape, x_channels_last) if fuse_input_grad else None
    is_register_bound = not device_properties.uses_wgmma or (
        is_float32 and block_k * block_n >= min(4096, 2048 * vector_width)
    )
    _mix_backward_kernel[(chunk_count * block_count,)](
        grad_y_ptr=grad_y,
        x_ptr=x,
        mixer_ptr=mixer,
        grad_x_ptr=grad_x,
        partials_ptr=reduction.partials,
        batch_size=batch_size,
        area=area,
        in_channels=in_channels,
        out_channels=out_channels,
        chunk_count=chunk_count,
        VECTOR_WIDTH=vector_width,
        X_CHANNELS_LAST=x_channels_last,
        Y_CHANNELS_LAST=y_channels_last,
        X_EVICTION_POLICY=_get_eviction_policy(in_channels, out_channels),
        Y_EVICTION_POLICY=_get_eviction_policy(out_channels, in_channels),
        HAS_BIAS=bias is not None,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        BLOCK_N=block_n,
        PRECISION=get_dot_precision(x, tf32),
        INDEX_DTYPE=get_index_dtype(x, grad_y),
        num_warps=device_properties.config.scale_warps(8 if is_register_bound else 4),
        num_stages=3 + device_properties.config.extra_stage_count,
        maxnreg=device_properties.maxnreg if vector_width >= 4 else MAX_REGISTERS,
    )
    if needs_input_grad and not fuse_input_grad:
        grad_x = forward(grad_y, mixer, None, (y_channels_last, x_channels_last), tf32, reduction)
    else:
        reduction.reduce()
    return grad_x, reduction.weight, reduction.bias
