"""The parameter and configuration types of the SONIC block's stages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.precision import get_compute_dtype

LEAKY_RELU_SLOPE = 0.01
MASKED_ACTIVATIONS = ("relu", "leaky_relu")  # Their derivative depends only on the output's sign.
SHIFT_SAMPLE_COUNT = 32  # the number of positions from which a plane's mean is estimated


class OutputConfig(NamedTuple):
    """The settings of the stages that read or write the block's input and output."""

    activation: str  # "relu", "leaky_relu", "gelu" or "identity"
    channels_last: bool  # of x and y; u and v are contiguous


class NormParams(NamedTuple):
    """The operands of norm(out_mix · (v + offset) + filter_bias), other than v and the offset."""

    out_mix: Tensor  # (C_out, M)
    filter_bias: Tensor | None  # (C_out,)
    weight: Tensor  # (C_out,)
    bias: Tensor  # (C_out,)
    running_mean: Tensor | None  # (C_out,). If given, it replaces the statistics of the input.
    running_variance: Tensor | None
    group_count: int  # the number of channel groups in each sample, or 0 for batch norm
    eps: float

    @property
    def has_batch_statistics(self) -> bool:
        """Whether this is batch norm with the statistics of the input."""
        return self.group_count == 0 and self.running_mean is None


class OffsetParams(NamedTuple):
    """The parameters that map a constant input to a constant in each mode's plane."""

    raw_modes: Tensor  # (M, fields), log-parameterized
    in_mix: Tensor  # (M, C_in)


class FoldedNorm(NamedTuple):
    """The norm as an affine map for each sample, scale · (out_mix · v) + bias, and what backward needs.

    Attributes:
        scale: (N, C_out).
        bias: (N, C_out).
        deviation: Each channel's mean minus the mean that the norm subtracts, (N, C_out).
        inverse_std: 1 / sqrt(variance + eps), (N, C_out).
        mode_mean: The mean of each plane of v, (N, M).
        mode_offset: The constant that the input's shift removed from each plane of v, (N, M).
        covariance: The biased covariance of the planes of v, (N, M, M).
    """

    scale: Tensor
    bias: Tensor
    deviation: Tensor
    inverse_std: Tensor
    mode_mean: Tensor
    mode_offset: Tensor
    covariance: Tensor

    @classmethod
    def allocate(cls, v: Tensor, out_channels: int) -> "FoldedNorm":
        """Allocate the fields for the mode planes `v`, in float32 or wider."""
        batch_size, mode_count = v.shape[:2]
        shapes = [(out_channels,)] * 4 + [(mode_count,)] * 2 + [(mode_count, mode_count)]
        return cls(*[v.new_empty((batch_size, *shape), dtype=get_compute_dtype(v)) for shape in shapes])


class NormGradients(NamedTuple):
    """The gradients of the tensors of `NormParams`, and of `FoldedNorm.mode_offset`."""

    out_mix: Tensor
    filter_bias: Tensor | None
    weight: Tensor
    bias: Tensor
    mode_offset: Tensor


def allocate_mask(like: Tensor, y_shape: Sequence[int], channels_last: bool) -> Tensor:
    """Allocate one bit for each element of y, which is set where y is positive.

    In memory, a sample of y is a matrix: (C, positions), or (positions, C) if it is channels-last. Bit k of
    mask[n, i, j] belongs to its element [8 · i + k, j], so that accesses to both are contiguous along j.
    """
    matrix_shape = y_shape[1], math.prod(y_shape[2:])
    row_count, column_count = matrix_shape[::-1] if channels_last else matrix_shape
    return like.new_empty((y_shape[0], (row_count + 7) // 8, column_count), dtype=torch.uint8)


def get_shift_sample_step(area: int) -> int:
    """Return the distance between the positions that estimate a plane's mean. Odd, to vary the column."""
    return (max(1, area // SHIFT_SAMPLE_COUNT) - 1) | 1
