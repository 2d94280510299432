"""The parameters and the convolution settings that the sine operators take."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

BASES = ("sin", "cos", "identity")
TUNABLE_PARAMETER_NAMES = ("amplitude", "frequency", "phase")


class SineParams(NamedTuple):
    """The parameters of the effective weight W̃[p] = amplitude[p] · basis(frequency[p] · W[p] + phase[p]).

    Attributes:
        raw_weight: W, of shape (C_out, ...). Row p belongs to output channel p.
        amplitude: (C_out,), or None for 1.
        frequency: (C_out,), or None for 1.
        phase: (C_out,), or None for 0.
        basis: One of `BASES`.
    """

    raw_weight: Tensor
    amplitude: Tensor | None
    frequency: Tensor | None
    phase: Tensor | None
    basis: str

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """`raw_weight`, `amplitude`, `frequency` and `phase`."""
        return self[:4]

    def slice_rows(self, chunk: slice) -> "SineParams":
        """Return views of the parameters of the output channels in `chunk`."""
        sliced = (None if tensor is None else tensor[chunk] for tensor in self.tensors)
        return SineParams._make((*sliced, self.basis))


class ConvConfig(NamedTuple):
    """The geometry of a convolution, and the memory layout of its input and output."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    channels_last: bool
    groups: int = 1

    def get_output_shape(self, input_shape: Sequence[int], weight_shape: Sequence[int]) -> list[int]:
        """Return the output's shape (N, C_out, *size)."""
        axes = zip(input_shape[2:], weight_shape[2:], self.stride, self.padding, self.dilation, strict=True)
        output_size = (
            (length + 2 * padding - dilation * (kernel_length - 1) - 1) // stride + 1
            for length, kernel_length, stride, padding, dilation in axes
        )
        return [input_shape[0], weight_shape[0], *output_size]


def make_same_padding_config(kernel_size: Sequence[int]) -> ConvConfig:
    """Return the channels-last configuration that preserves the input's size, for an odd `kernel_size`."""
    ones = (1,) * len(kernel_size)
    padding = tuple([length // 2 for length in kernel_size])
    return ConvConfig(stride=ones, padding=padding, dilation=ones, channels_last=True)
