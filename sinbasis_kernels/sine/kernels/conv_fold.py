"""The fold (col2im) that turns the gradient of a convolution's patches into the gradient of its input."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets, store_tile
from ...triton_utils.tiling import cdiv, get_index_dtype
from ..params import ConvConfig
from .conv_indexing import (
    DYNAMIC_ARGUMENTS,
    get_size_arguments,
    get_spatial_size,
    load_output_at_tap,
    make_shape,
    make_taps,
    unravel_index,
)


@Kernel
@triton.jit(do_not_specialize=DYNAMIC_ARGUMENTS)
def _fold_kernel(
    grad_patches_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    batch_size: tl.tensor,
    x_depth: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    y_depth: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    channel_count: tl.tensor,
    TAPS: tl.constexpr,
    TAP_STEPS: tl.constexpr,
    SUBKERNEL: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """Compute grad_x[n, c, q] = Σ_t grad_patches[n, c · tap_count + t, p(q, t)].

    p(q, t) is the output position that reads the input position q through the tap t, if there is one. Along
    an axis with a stride and no dilation, only every TAP_STEPS[axis]-th tap reads a given input. So the loop
    runs over SUBKERNEL, the `Taps` of that polyphase component of the kernel.

    Shapes: grad_patches (N, C · tap_count, *y_spatial), channels-first; grad_x (N, C, *x_spatial).
    Grid: one program per channel and tile of BLOCK_M input positions.
    """
    x_shape = make_shape(batch_size, channel_count, (x_depth, x_height, x_width), TAPS)
    patches_shape = make_shape(batch_size, channel_count * TAPS.tap_count, (y_depth, y_height, y_width), TAPS)
    spatial_size = get_spatial_size(x_shape, INDEX_DTYPE)
    channel = tl.program_id(0) % channel_count + tl.arange(0, 1)
    positions = get_block_offsets(tl.program_id(0) // channel_count, BLOCK_M, INDEX_DTYPE)
    coordinates = unravel_index(positions[:, None], x_shape)
    grad_x = tl.zeros((BLOCK_M, 1), tl.float32)
    for subkernel_tap in range(SUBKERNEL.tap_count):
        tap, tap_mask = tl.zeros((BLOCK_M, 1), INDEX_DTYPE), tl.full((BLOCK_M, 1), True, tl.int1)
        for axis in tl.static_range(len(TAP_STEPS)):
            index = (coordinates[1 + axis] + TAPS.padding[axis]) % TAP_STEPS[axis]
            index += (
                subkernel_tap // SUBKERNEL.tap_stride[axis] % SUBKERNEL.kernel_size[axis] * TAP_STEPS[axis]
            )
            tap, tap_mask = tap + index * TAPS.tap_stride[axis], tap_mask & (index < TAPS.kernel_size[axis])
        # A masked tap gets an out-of-bounds column, which loads zero.
        column = tl.where(tap_mask, channel[None, :] * TAPS.tap_count + tap, patches_shape[1])
        grad_x += load_output_at_tap(
            grad_patches_ptr, patches_shape, coordinates, column, tap, TAPS, CHANNELS_LAST=False
        ).to(tl.float32)
    output_shape = (batch_size * spatial_size, channel_count, spatial_size)
    store_tile(grad_x_ptr, grad_x, positions, channel, output_shape, CHANNELS_LAST)


def fold_patches(
    grad_patches: Tensor, grad_x: Tensor, grad_y: Tensor, kernel_size: Sequence[int], conv_config: ConvConfig
) -> None:
    """Fill `grad_x` from the flat buffer `grad_patches`. `grad_y` only supplies the output's spatial size."""
    tap_steps = tuple(
        stride if dilation == 1 else 1
        for stride, dilation in zip(conv_config.stride, conv_config.dilation, strict=True)
    )
    channel_count, block_m = grad_x.shape[1], 512
    _fold_kernel[(cdiv(grad_x.numel() // channel_count, block_m) * channel_count,)](
        grad_patches_ptr=grad_patches,
        grad_x_ptr=grad_x,
        **get_size_arguments(grad_x, grad_y),
        channel_count=channel_count,
        TAPS=make_taps(kernel_size, conv_config),
        TAP_STEPS=tap_steps,
        SUBKERNEL=make_taps(list(map(cdiv, kernel_size, tap_steps)), conv_config),
        CHANNELS_LAST=conv_config.channels_last,
        BLOCK_M=block_m,
        INDEX_DTYPE=get_index_dtype(grad_x, grad_patches),
    )
