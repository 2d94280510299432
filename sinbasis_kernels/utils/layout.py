"""The two memory layouts that kernels read and write in place: contiguous and channels-last."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(x: Tensor) -> bool:
    """Return whether channels are the innermost axis. As in torch, strides decide for a single channel."""
    if x.ndim not in _CHANNELS_LAST or x.stride(1) != 1:
        return False
    return any(n > 1 for n in x.shape[2:])


def get_memory_format(ndim: int, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[ndim] if channels_last else torch.contiguous_format


def to_contiguous(x: Tensor, channels_last: bool = False) -> Tensor:
    return x.contiguous(memory_format=_CHANNELS_LAST[x.ndim]) if channels_last else x.contiguous()


def allocate_tensor(
    like: Tensor, shape: Sequence[int], channels_last: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Return an uninitialized tensor on the device of `like`, by default with its dtype."""
    memory_format = get_memory_format(len(shape), channels_last)
    return torch.empty(size=shape, dtype=dtype or like.dtype, device=like.device, memory_format=memory_format)


def maybe_contiguous(parameter: Tensor | None) -> Tensor | None:
    """Return `parameter` contiguous, or None for None."""
    return None if parameter is None else parameter.contiguous()


def empty_like_each(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return an uninitialized contiguous tensor for each tensor, and None for each None."""
    return tuple(None if x is None else allocate_tensor(x, x.shape) for x in tensors)
