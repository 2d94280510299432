"""The spacing at which a SONIC layer evaluates an input of another size than it was trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor


def scale_spacing(spacing: Tensor, training_size: Sequence[int], x: Tensor) -> Tensor | None:
    """Return `spacing` times `training_size` / size, for an `x` that covers the training extent.

    The result is computed on the device, so a CUDA graph can capture it. Under `torch.compile` and
    `torch.export` it does not specialize the size.

    Args:
        spacing: The layer's stored spacing, (d,).
        training_size: The d lengths of the grid that `spacing` describes.
        x: The layer's input, (..., *size).

    Returns:
        A tensor (d,) or, in eager mode at `training_size`, None, which selects the stored spacing.

    Example:
        >>> scale_spacing(torch.ones(2), (16, 16), torch.zeros(1, 1, 32, 8))
        tensor([0.5000, 2.0000])
    """
    size = x.shape[-len(training_size) :]
    if not torch.compiler.is_compiling() and size == tuple(training_size):
        return None
    axes = zip(spacing.unbind(), training_size, size, strict=True)
    return torch.stack([step * training_length / length for step, training_length, length in axes])
