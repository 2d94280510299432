"""Resampling of tensors, and the sizes of their grids."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def interpolate_last_axis(x: Tensor, positions: Tensor) -> Tensor:
    """Interpolate `x` linearly along its last axis, at `positions` in [0, x.shape[-1] - 1]."""
    return torch.lerp(x[..., positions.floor().long()], x[..., positions.ceil().long()], positions.frac())


def resize_tensor(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `(N, C, H, W)` or `(N, C, D, H, W)` to `(N, C, *size)` by antialiased linear interpolation.

    Both grids cover the same extent, and each value lies at the center of its cell.
    """
    if x.shape[2:] == tuple(size):
        return x
    if x.ndim == 4:
        return F.interpolate(x, tuple(size), mode="bilinear", antialias=True)
    # Torch has no antialiasing in 3-D, so the slices are resized first, and then the depth axis.
    slices = resize_tensor(x.flatten(1, 2), size[1:]).unflatten(1, x.shape[1:3])
    return resize_tensor(slices.flatten(3), (size[0], size[1] * size[2])).unflatten(3, size[1:])


def limit_size(size: Sequence[int], max_point_count: int) -> tuple[int, ...]:
    """Scale the axes of `size` that are longer than 1 by one factor, to about `max_point_count` points."""
    rank = max(1, sum(length > 1 for length in size))
    scale = min(1, (max_point_count / math.prod(size)) ** (1 / rank))
    return tuple(min(max(1, round(length * scale)), max_point_count) for length in size)


def format_size(size: Sequence[int]) -> str:
    """Return a grid's size as text, such as 16×32."""
    return "×".join(map(str, size))
