"""One kernel for every pass that maps one or two activations to another, at any channel count."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import assume_multiple_of, get_block_offsets, multiply_tiles
from ...triton_utils.tiling import cdiv, get_block_size, get_dot_precision, get_index_dtype, get_vector_width
from ...utils.layout import allocate_tensor
from ...utils.precision import Tf32
from .tiles import (
    apply_activation,
    load_channel_values,
    load_factor,
    load_masked_tile,
    load_sample_tile,
    multiply_by_derivative,
    store_mask,
    store_sample_tile,
    subtract_shift,
)


@Kernel
@triton.jit(do_not_specialize=["area"])
def _mix_affine_kernel(
    a_ptr: tl.tensor,
    a_matrix_ptr: tl.tensor,
    a_shift_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_matrix_ptr: tl.tensor,
    b_mask_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    y_ptr: tl.tensor,
    y_mask_ptr: tl.tensor,
    area: tl.tensor,
    a_channels: tl.tensor,
    b_channels: tl.tensor,
    y_channels: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    A_CHANNELS_LAST: tl.constexpr,
    B_CHANNELS_LAST: tl.constexpr,
    Y_CHANNELS_LAST: tl.constexpr,
    A_MATRIX_PER_SAMPLE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_A: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_Y: tl.constexpr,
    A_PRECISION: tl.constexpr,
    B_PRECISION: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """z = a_scale · (a_matrix · (a − a_shift)) + b_matrix · (b_scale · b) + bias, at each position.

    Every pointer but `a_ptr`, `a_matrix_ptr` and `y_ptr` may be None. A missing b_matrix is the identity.
    If TRANSPOSED, this is a backward pass: the matrices are transposed, b is multiplied by the derivative of
    ACTIVATION that b_mask encodes, and y = z. Otherwise y = ACTIVATION(z) or, if there is a grad,
    y = grad · ACTIVATION′(z).

    Shapes: a is (N, a_channels, area), and likewise b, y and grad. The shift, the scales and the bias have a
    row for each sample.

    Grid: (N · cdiv(area, BLOCK_P) · cdiv(y_channels, BLOCK_Y),). Programs that read the same positions have
    consecutive IDs, so all but the first hit the L2 cache.
    """
    area = assume_multiple_of(area.to(INDEX_DTYPE), VECTOR_WIDTH)
    y_block_count, tile_count = tl.cdiv(y_channels, BLOCK_Y), tl.cdiv(area, BLOCK_P)
    y_block, tile = tl.program_id(0) % y_block_count, tl.program_id(0) // y_block_count
    sample, position_block = tile // tile_count, tile % tile_count
    positions = get_block_offsets(position_block, BLOCK_P, INDEX_DTYPE)
    y_offsets = get_block_offsets(y_block, BLOCK_Y, tl.int32)
    y_index, y_shape = (sample, positions, y_offsets), (area, y_channels)
    if A_MATRIX_PER_SAMPLE:
        a_matrix_ptr += sample.to(tl.int64) * a_channels * y_channels

    z = tl.zeros((BLOCK_P, BLOCK_Y), tl.float32)
    for a_block in range(tl.cdiv(a_channels, BLOCK_A)):
        a_offsets = get_block_offsets(a_block, BLOCK_A, tl.int32)
        a_index, a_shape = (sample, positions, a_offsets), (area, a_channels)
        a = load_sample_tile(a_ptr, a_index, a_shape, A_CHANNELS_LAST)
        a = subtract_shift(a, a_shift_ptr, a_index, a_shape)
        if A_PRECISION is not None:
            a = a.to(tl.float32)
        a_matrix = load_factor(a_matrix_ptr, a_offsets, y_offsets, a_channels, y_channels, TRANSPOSED)
        z = multiply_tiles(a, a_matrix.to(a.dtype), z, A_PRECISION)
    if a_scale_ptr is not None:
        z *= load_channel_values(a_scale_ptr, sample, y_offsets, y_channels)[None, :]
    if bias_ptr is not None:
        z += load_channel_values(bias_ptr, sample, y_offsets, y_channels)[None, :]

    if b_matrix_ptr is not None:
        # Workaround: compilers have miscompiled two products that are chained through one accumulator.
        b_term = tl.zeros((BLOCK_P, BLOCK_Y), tl.float32)
        for b_block in range(tl.cdiv(b_channels, BLOCK_B)):
            b_offsets = get_block_offsets(b_block, BLOCK_B, tl.int32)
            b_index, b_shape = (sample, positions, b_offsets), (area, b_channels)
            b = load_masked_tile(b_ptr, b_mask_ptr, b_index, b_shape, ACTIVATION, B_CHANNELS_LAST)
            b_matrix = load_factor(b_matrix_ptr, b_offsets, y_offsets, b_channels, y_channels, TRANSPOSED)
            if b_scale_ptr is not None:
                b_scale = load_channel_values(b_scale_ptr, sample, b_offsets, b_channels)
                b_matrix = b_matrix.to(tl.float32) * b_scale[:, None]
            b_term = multiply_tiles(b, b_matrix.to(b.dtype), b_term, B_PRECISION)
        z += b_term
    elif b_ptr is not None:
        z += load_masked_tile(b_ptr, b_mask_ptr, y_index, y_shape, ACTIVATION, B_CHANNELS_LAST).to(tl.float32)

    if y_mask_ptr is not None:
        store_mask(y_mask_ptr, z, (sample, position_block, y_block), y_shape, Y_CHANNELS_LAST)
    if grad_ptr is not None:
        grad = load_sample_tile(grad_ptr, y_index, y_shape, Y_CHANNELS_LAST)
        z = multiply_by_derivative(grad.to(tl.float32), z, ACTIVATION)
    elif not TRANSPOSED:
        z = apply_activation(z, ACTIVATION)
    store_sample_tile(y_ptr, z, y_index, y_shape, Y_CHANNELS_LAST)


class Term(NamedTuple):
    """An activation and the operands that go with it. `_mix_affine_kernel` says which apply to a and to b."""

    values: Tensor | None = None
    matrix: Tensor | None = None
    channels_last: bool = False
    shift: Tensor | None = None
    scale: Tensor | None = None
    mask: Tensor | None = None


def apply_affine_map(
    a: Term,
    b: Term,
    tf32: Tf32,
    *,
    bias: Tensor | None = None,
    activation: str = "identity",
    grad: Tensor | None = None,
    y_mask: Tensor | None = None,
    channels_last: bool = False,
    is_backward: bool = False,
) -> Tensor:
    """Launch `_mix_affine_kernel`, and return y, in the layout that `channels_last` gives."""
    assert a.values is not None
    assert a.matrix is not None
    device_properties = get_device_properties(a.values)
    batch_size, a_channels, *size = a.values.shape
    y_channels, area = a.matrix.shape[-1 if is_backward else 0], math.prod(size)
    b_channels = 1 if b.values is None else b.values.shape[1]
    y = allocate_tensor(a.values, (batch_size, y_channels, *size), channels_last)
    vector_width, is_half = get_vector_width(area), y.element_size() == 2
    block_y, max_block_k = get_block_size(y_channels, 64), 64 if is_half and vector_width >= 4 else 32
    block_a, block_b = get_block_size(a_channels, max_block_k), get_block_size(b_channels, max_block_k)
    a_precision = precision = get_dot_precision(y, tf32)
    if a.matrix.ndim == 3 and y.dtype == torch.float16:
        a_precision = "tf32"  # This matrix is proportional to 1 / variance, and exceeds float16's range.
    # Small programs leave registers for several on each multiprocessor, which hides the memory latency.
    block_p = 128 if area >= 512 and vector_width >= 4 and is_half and block_y <= 32 else 64
    block_count, config = batch_size * cdiv(y_channels, block_y), device_properties.config
    block_p = config.scale_tile(device_properties.shrink_tile_to_fill(block_p, area, block_count, minimum=64))
    _mix_affine_kernel[(block_count * cdiv(area, block_p),)](
        a_ptr=a.values,
        a_matrix_ptr=a.matrix,
        a_shift_ptr=a.shift,
        a_scale_ptr=a.scale,
        b_ptr=b.values,
        b_matrix_ptr=b.matrix,
        b_mask_ptr=b.mask,
        b_scale_ptr=b.scale,
        bias_ptr=bias,
        grad_ptr=grad,
        y_ptr=y,
        y_mask_ptr=y_mask,
        area=area,
        a_channels=a_channels,
        b_channels=b_channels,
        y_channels=y_channels,
        VECTOR_WIDTH=vector_width,
        A_CHANNELS_LAST=a.channels_last,
        B_CHANNELS_LAST=b.channels_last,
        Y_CHANNELS_LAST=channels_last,
        A_MATRIX_PER_SAMPLE=a.matrix.ndim == 3,
        TRANSPOSED=is_backward,
        ACTIVATION=activation,
        BLOCK_P=block_p,
        BLOCK_A=block_a,
        BLOCK_B=block_b,
        BLOCK_Y=block_y,
        A_PRECISION=a_precision,
        B_PRECISION=precision,
        INDEX_DTYPE=get_index_dtype(a.values, b.values, y),
        num_warps=config.scale_warps(4 if device_properties.uses_wgmma and vector_width >= 4 else 8),
        num_stages=1 if a_channels <= block_a and b_channels <= block_b else 2,
        maxnreg=MAX_REGISTERS,
    )
    return y
