"""The changes of resolution between the levels of a U-Net, in 2-D or 3-D."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sinbasis_kernels.utils.precision import disable_autocast

# The arithmetic of an interpolation matrix grows with the axis. These are the longest that use one.
MAX_CPU_MATRIX_LENGTH = 96
MAX_GPU_MATRIX_LENGTH = 512


def downsample(x: Tensor, stride: Sequence[int]) -> Tensor:
    """Average windows of the size `stride`. The last window of an axis may be partial."""
    # avg_pool3d rejects an axis that is shorter than the window, even with ceil_mode.
    window = [step if step <= n else int(n) for step, n in zip(stride, x.shape[2:], strict=True)]
    return (F.avg_pool3d if x.ndim == 5 else F.avg_pool2d)(x, window, list(stride), ceil_mode=True)


def _make_interpolation_matrix(x: Tensor, axis: int, step: int, length: int) -> Tensor:
    """Return the first `length` rows of the matrix that upsamples `axis` of `x` by `step`."""
    identity = torch.eye(x.shape[axis], dtype=x.dtype, device=x.device)
    return F.interpolate(identity[None], scale_factor=step, mode="linear")[0, :, :length].T


def add_upsampled(skip: Tensor, x: Tensor, stride: Sequence[int]) -> Tensor:
    """Return `skip` plus `x`, upsampled linearly by `stride` and cropped, in the dtype of `x`.

    It multiplies each axis by a matrix. On a CPU that is several times faster than `F.interpolate`. On a GPU,
    that function runs in float32 under autocast, and its backward pass accumulates with atomics.
    """
    skip, max_length = skip.to(x.dtype), MAX_CPU_MATRIX_LENGTH if x.is_cpu else MAX_GPU_MATRIX_LENGTH
    if torch.compiler.is_compiling() or max(x.shape[2:]) > max_length:
        upsampled = F.interpolate(
            x, scale_factor=tuple(stride), mode="trilinear" if x.ndim == 5 else "bilinear"
        )
        return skip + upsampled[tuple([slice(length) for length in skip.shape])].to(x.dtype)
    with disable_autocast(x):
        for axis in reversed(
            range(2, x.ndim)
        ):  # The innermost axis is the slowest, so it has the least data.
            if stride[axis - 2] == 1:
                continue
            matrix = _make_interpolation_matrix(x, axis, stride[axis - 2], skip.shape[axis])
            if axis == x.ndim - 1:
                x = x @ matrix.T
            else:
                slabs = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
                x = torch.bmm(matrix.expand(len(slabs), -1, -1), slabs).view(
                    *x.shape[:axis], *skip.shape[axis:]
                )
    return skip + x
