"""The reference implementation of SinBasis: the definition in the tests, and the eager baseline.

By default each function computes in float64. With `eager=True` it is the baseline of the benchmarks: the
effective weight is computed in float32 or wider, and the rest in the dtype of `x`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.precision import get_compute_dtype


def compute_effective_weight(
    x: Tensor,
    weight: Tensor,
    amplitude: Tensor | None,
    frequency: Tensor | None,
    phase: Tensor | None,
    basis: str,
    eager: bool,
) -> Tensor:
    """Return amplitude · basis(frequency · weight + phase). `x` only selects the dtype, if `eager`."""
    weight = weight.to(get_compute_dtype(x) if eager else torch.float64)
    broadcast_shape = (-1, *[1] * (weight.ndim - 1))
    weight = weight if frequency is None else frequency.view(broadcast_shape) * weight
    weight = weight if phase is None else weight + phase.view(broadcast_shape)
    weight = weight.sin() if basis == "sin" else weight.cos() if basis == "cos" else weight
    return weight if amplitude is None else amplitude.view(broadcast_shape) * weight


def sin_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    amplitude: Tensor | None = None,
    frequency: Tensor | None = None,
    phase: Tensor | None = None,
    basis: str = "sin",
    eager: bool = False,
) -> Tensor:
    """Compute `sinbasis_kernels.sin_conv` with torch's convolution."""
    effective_weight = compute_effective_weight(x, weight, amplitude, frequency, phase, basis, eager)
    x = x if eager else x.double()
    convolve = getattr(F, f"conv{weight.ndim - 2}d")
    bias = None if bias is None else bias.to(x.dtype)
    return convolve(x, effective_weight.to(x.dtype), bias, stride, padding, dilation, groups)


def sin_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    amplitude: Tensor | None = None,
    frequency: Tensor | None = None,
    phase: Tensor | None = None,
    basis: str = "sin",
    eager: bool = False,
) -> Tensor:
    """Compute `sinbasis_kernels.sin_linear` with `F.linear`."""
    effective_weight = compute_effective_weight(x, weight, amplitude, frequency, phase, basis, eager)
    x = x if eager else x.double()
    return F.linear(x, effective_weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
