"""Sums over the positions of the outer products of two activations: moments, and matrices' gradients."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import assume_multiple_of, get_block_offsets, load_block, multiply_tiles
from ...triton_utils.reduction import (
    GradientReduction,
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
from ...utils.layout import allocate_tensor
from ...utils.precision import Tf32
from ..params import OutputConfig
from .affine import Term, apply_affine_map
from .tiles import load_masked_tile, load_sample_tile, store_sample_tile, subtract_shift


@Kernel
@triton.jit(do_not_specialize=["batch_size", "area", "chunk_count"])
def _mix_products_kernel(
    a_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    v_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    batch_size: tl.tensor,
    area: tl.tensor,
    a_channels: tl.tensor,
    mode_count: tl.tensor,
    chunk_count: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    A_CHANNELS_LAST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_A: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """partials[chunk, n] = Σ (a − shift) · [(v − shift)ᵀ, 1] over the chunk's positions of the sample n.

    a is multiplied by the derivative that the mask encodes. The mask and the shift may be None.

    Shapes: a is (batch_size, a_channels, area), v is (batch_size, mode_count, area), and partials is
    (chunk_count, batch_size, a_channels, mode_count + 1).

    Grid: one program for each chunk, sample and BLOCK_A × BLOCK_V block. A chunk is every `chunk_count`-th
    tile of BLOCK_P positions.
    """
    area = assume_multiple_of(area.to(INDEX_DTYPE), VECTOR_WIDTH)
    a_shape, v_shape = (area, a_channels), (area, mode_count)
    partial_index, rows, columns = get_program_block(a_channels, mode_count, BLOCK_A, BLOCK_V)
    sample = partial_index % batch_size
    accumulators = init_accumulators(BLOCK_A, BLOCK_V)
    for tile in range(partial_index // batch_size, tl.cdiv(area, BLOCK_P), chunk_count):
        positions = get_block_offsets(tile, BLOCK_P, INDEX_DTYPE)
        a_index, v_index = (sample, positions, rows), (sample, positions, columns)
        a = load_masked_tile(a_ptr, mask_ptr, a_index, a_shape, ACTIVATION, A_CHANNELS_LAST)
        a = subtract_shift(a, shift_ptr, a_index, a_shape)
        v = subtract_shift(load_sample_tile(v_ptr, v_index, v_shape, False), shift_ptr, v_index, v_shape)
        accumulators = accumulate_gradients(accumulators, a, v, True, PRECISION)
    store_partials(partials_ptr, accumulators, partial_index, rows, columns, a_channels, mode_count, True)


def sum_products(a: Term, v: Tensor, activation: str, tf32: Tf32) -> Tensor:
    """Return Σ a · [vᵀ, 1] over each sample's positions, (N, C, M + 1). `a.shift` applies to v too."""
    assert a.values is not None
    device_properties = get_device_properties(v)
    batch_size, mode_count, *size = v.shape
    a_channels, area = a.values.shape[1], math.prod(size)
    vector_width, block_p = (
        get_vector_width(area),
        device_properties.config.scale_tile(128 // v.element_size()),
    )
    block_a = get_block_size(a_channels, 64)
    block_v = get_block_size(mode_count, 64 if v.element_size() == 2 and vector_width >= 4 else 32)
    block_count = batch_size * cdiv(a_channels, block_a) * cdiv(mode_count, block_v)
    # A small block has few bytes in flight, so it needs more programs to hide the memory latency.
    programs_per_sm = 8 if block_a + block_v <= 48 else 2
    chunk_count = get_chunk_count(device_properties, cdiv(area, block_p), block_count, programs_per_sm)
    partials = v.new_empty((chunk_count, batch_size * a_channels, mode_count + 1), dtype=torch.float32)
    _mix_products_kernel[(chunk_count * block_count,)](
        a_ptr=a.values,
        mask_ptr=a.mask,
        v_ptr=v,
        shift_ptr=a.shift,
        partials_ptr=partials,
        batch_size=batch_size,
        area=area,
        a_channels=a_channels,
        mode_count=mode_count,
        chunk_count=chunk_count,
        VECTOR_WIDTH=vector_width,
        A_CHANNELS_LAST=a.channels_last,
        ACTIVATION=activation,
        BLOCK_P=block_p,
        BLOCK_A=block_a,
        BLOCK_V=block_v,
        PRECISION=get_dot_precision(v, tf32),
        INDEX_DTYPE=get_index_dtype(a.values, v),
        num_warps=4 if device_properties.uses_wgmma or block_a * block_v <= 1024 else 8,
        num_stages=3 + device_properties.config.extra_stage_count,
        maxnreg=MAX_REGISTERS,
    )
    if chunk_count > 1:
        partials = GradientReduction(partials, partials.new_empty(partials.shape[1:]), None).reduce().weight
    return partials.view(batch_size, a_channels, mode_count + 1)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "area", "chunk_count", "row_block_count"])
def _mix_input_backward_kernel(
    grad_u_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    x_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    in_mix_ptr: tl.tensor,
    shortcut_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    in_mix_partials_ptr: tl.tensor,
    shortcut_partials_ptr: tl.tensor,
    batch_size: tl.tensor,
    area: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    mode_count: tl.tensor,
    chunk_count: tl.tensor,
    row_block_count: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_MODES: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """grad_x = in_mixᵀ · grad_u + shortcutᵀ · g, and partial sums of grad_u · (x − shift)ᵀ and g · xᵀ.

    g is grad times the derivative that the mask encodes. `grad_ptr` is None without a shortcut, and
    `shortcut_ptr` also for the identity. grad_x reuses the loaded tiles, so `grad_x_ptr` must be None unless
    `row_block_count` is 1.

    Shapes: x and grad_x are (batch_size, in_channels, area), grad has `out_channels`, and grad_u has
    `mode_count`. Each buffer of partials has `chunk_count` matrices.

    Grid: one program for each chunk, block of both matrices' rows, and BLOCK_IN columns.
    """
    area = assume_multiple_of(area.to(INDEX_DTYPE), VECTOR_WIDTH)
    x_shape, tile_count = (area, in_channels), tl.cdiv(area, BLOCK_P)
    chunk, modes, columns = get_program_block(
        row_block_count * BLOCK_MODES, in_channels, BLOCK_MODES, BLOCK_IN
    )
    rows = get_block_offsets(
        tl.program_id(0) // tl.cdiv(in_channels, BLOCK_IN) % row_block_count, BLOCK_OUT, tl.int32
    )
    dtype = x_ptr.dtype.element_ty
    in_mix = load_block(in_mix_ptr, modes[:, None], columns[None, :], mode_count, in_channels).to(dtype)
    if shortcut_ptr is not None:
        shortcut = load_block(shortcut_ptr, rows[:, None], columns[None, :], out_channels, in_channels).to(
            dtype
        )
    in_mix_sums, shortcut_sums = (
        init_accumulators(BLOCK_MODES, BLOCK_IN),
        init_accumulators(BLOCK_OUT, BLOCK_IN),
    )
    for tile in range(chunk, batch_size * tile_count, chunk_count):
        sample = tl.cast(tile // tile_count, tl.int32)
        positions = get_block_offsets(tile % tile_count, BLOCK_P, INDEX_DTYPE)
        x_index = (sample, positions, columns)
        x = load_sample_tile(x_ptr, x_index, x_shape, CHANNELS_LAST)
        grad_u = load_sample_tile(grad_u_ptr, (sample, positions, modes), (area, mode_count), False)
        shifted = subtract_shift(x, shift_ptr, x_index, x_shape)
        in_mix_sums = accumulate_gradients(in_mix_sums, grad_u, shifted, False, PRECISION)
        if shortcut_ptr is not None:
            g_index, g_shape = (sample, positions, rows), (area, out_channels)
            g = load_masked_tile(grad_ptr, mask_ptr, g_index, g_shape, ACTIVATION, CHANNELS_LAST)
            shortcut_sums = accumulate_gradients(shortcut_sums, g, x, False, PRECISION)
        if grad_x_ptr is not None:
            grad_x = multiply_tiles(grad_u, in_mix, None, PRECISION)
            if shortcut_ptr is not None:
                grad_x += multiply_tiles(g, shortcut, None, PRECISION)
            elif grad_ptr is not None:
                g = load_masked_tile(grad_ptr, mask_ptr, x_index, x_shape, ACTIVATION, CHANNELS_LAST)
                grad_x += g.to(tl.float32)
            store_sample_tile(grad_x_ptr, grad_x, x_index, x_shape, CHANNELS_LAST)
    store_partials(in_mix_partials_ptr, in_mix_sums, chunk, modes, columns, mode_count, in_channels, False)
    if shortcut_ptr is not None:
        store_partials(
            shortcut_partials_ptr, shortcut_sums, chunk, rows, columns, out_channels, in_channels, False
        )


def input_backward(
    grad_u: Tensor,
    grad: Tensor | None,
    mask: Tensor | None,
    x: Tensor,
    shift: Tensor | None,
    in_mix: Tensor,
    shortcut: Tensor | None,
    config: OutputConfig,
    needs_input_grad: bool,
    tf32: Tf32,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Return the gradients of `x`, `in_mix` and `shortcut`. `grad` is None if the block has no shortcut.

    If a matrix has more rows than a block, grad_x needs a second launch.
    """
    device_properties = get_device_properties(x)
    (mode_count, in_channels), out_channels = in_mix.shape, 1 if shortcut is None else len(shortcut)
    batch_size, area = len(x), math.prod(x.shape[2:])
    vector_width, block_p = (
        get_vector_width(area),
        device_properties.config.scale_tile(128 // x.element_size()),
    )
    # Vectorized loads of half precision leave registers for large blocks.
    has_large_blocks = vector_width >= 4 and x.element_size() == 2
    block_out = get_block_size(out_channels, 128 if has_large_blocks else 64)
    block_modes = get_block_size(mode_count, 64 if has_large_blocks else 32)
    # Below 64 rows, products use `mma.sync`, whose operands occupy registers in every warp.
    block_in = get_block_size(in_channels, 64 if block_out == 64 and device_properties.uses_wgmma else 32)
    if not has_large_blocks or (block_out < 64 and config.channels_last):
        block_in = 16
    row_block_count = max(cdiv(out_channels, block_out), cdiv(mode_count, block_modes))
    block_count = row_block_count * cdiv(in_channels, block_in)
    is_small = block_in + block_out + block_modes <= 48
    chunk_count = get_chunk_count(
        device_properties, batch_size * cdiv(area, block_p), block_count, 4 if is_small else 2
    )
    in_mix_reduction = GradientReduction.allocate(allocate_partials(chunk_count, in_mix), in_mix)
    shortcut_reduction = (
        None
        if shortcut is None
        else GradientReduction.allocate(allocate_partials(chunk_count, shortcut), shortcut)
    )
    fuses_input_grad = needs_input_grad and row_block_count == 1
    grad_x = allocate_tensor(x, x.shape, config.channels_last) if fuses_input_grad else None
    _mix_input_backward_kernel[(chunk_count * block_count,)](
        grad_u_ptr=grad_u,
        grad_ptr=grad,
        mask_ptr=mask,
        x_ptr=x,
        shift_ptr=shift,
        in_mix_ptr=in_mix,
        shortcut_ptr=shortcut,
        grad_x_ptr=grad_x,
        in_mix_partials_ptr=in_mix_reduction.partials,
        shortcut_partials_ptr=None if shortcut_reduction is None else shortcut_reduction.partials,
        batch_size=batch_size,
        area=area,
        in_channels=in_channels,
        out_channels=out_channels,
        mode_count=mode_count,
        chunk_count=chunk_count,
        row_block_count=row_block_count,
        VECTOR_WIDTH=vector_width,
        CHANNELS_LAST=config.channels_last,
        ACTIVATION=config.activation,
        BLOCK_P=block_p,
        BLOCK_IN=block_in,
        BLOCK_OUT=block_out,
        BLOCK_MODES=block_modes,
        PRECISION=get_dot_precision(x, tf32),
        INDEX_DTYPE=get_index_dtype(x, grad_u, grad),
        num_warps=device_properties.config.scale_warps(4 if is_small and vector_width >= 4 else 8),
        num_stages=3 if device_properties.uses_wgmma and has_large_blocks else 2,
        maxnreg=MAX_REGISTERS,
    )
    if needs_input_grad and not fuses_input_grad:
        grad_x = apply_affine_map(
            Term(grad_u, in_mix),
            Term(grad, shortcut, config.channels_last, mask=mask),
            tf32,
            activation=config.activation,
            channels_last=config.channels_last,
            is_backward=True,
        )
    grad_shortcut = None if shortcut_reduction is None else shortcut_reduction.reduce().weight
    return grad_x, in_mix_reduction.reduce().weight, grad_shortcut
