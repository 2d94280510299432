"""Host-side arithmetic for block sizes, vector widths and grids."""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..utils.precision import Tf32
from .device import DeviceProperties


def cdiv(dividend: int, divisor: int) -> int:
    """Divide and round up, like `tl.cdiv`."""
    return -(-dividend // divisor)


@functools.lru_cache(1024)  # A launcher calls it many times, and a hit costs a fifth of the arithmetic.
def get_block_size(size: int, maximum: int = 1 << 30) -> int:
    """Round `size` up to a power of two, and clamp it between `tl.dot`'s minimum of 16 and `maximum`."""
    return max(16, min(maximum, 1 << (size - 1).bit_length()))


def get_vector_width(size: int) -> int:
    """Return the largest of 1, 2, 4 and 8 that divides `size`, for `load_store.assume_multiple_of`."""
    return math.gcd(size, 8)


class PlaneTile(NamedTuple):
    """The shape of a tile that covers a whole plane. Kernels take it as a constexpr."""

    height: int
    width: int
    vector: int  # the vector width of the plane's rows


def get_plane_tile(height: int, width: int) -> PlaneTile:
    """Return the smallest tile that covers a plane of `height` × `width`."""
    return PlaneTile(get_block_size(height), get_block_size(width), get_vector_width(width))


def get_plane_warp_count(height: int, width: int) -> int:
    """Return `num_warps` for matrix products on a tile: one warp per 16 rows, and more for a wide tile."""
    return max(height // 16, min(4, height * width // 512))


def get_index_dtype(*tensors: Tensor | None) -> tl.dtype:
    """Return int32 if it holds every offset into `tensors`, with a margin for masked lanes, or else int64."""
    fits_int32 = all([tensor is None or tensor.numel() < 1 << 30 for tensor in tensors])
    return tl.int32 if fits_int32 else tl.int64


def get_dot_precision(x: Tensor, tf32: Tf32) -> str | None:
    """Return `tl.dot`'s `input_precision` for `x`. "bf16x3" keeps 16 bits of a float32 significand."""
    if x.dtype != torch.float32:
        return None
    return "tf32" if tf32 else "bf16x3"


def get_chunk_count(
    device_properties: DeviceProperties, tile_count: int, block_count: int, programs_per_sm: int
) -> int:
    """Return how many programs should share each block's loop over tiles, so that the grid fills the GPU.

    Each program gets at least two tiles, to amortize its setup, unless that would leave multiprocessors idle.

    Args:
        device_properties: The properties of the GPU.
        tile_count: The number of tiles that each block loops over.
        block_count: The number of independent blocks. The grid has `chunk_count * block_count` programs.
        programs_per_sm: The target number of programs on each multiprocessor.
    """
    sm_count = device_properties.sm_count
    max_chunk_count = max(tile_count // 2, min(tile_count, cdiv(sm_count, block_count)))
    program_count = device_properties.config.scale_programs(programs_per_sm * sm_count)
    return max(1, min(max_chunk_count, program_count // block_count))
