"""The arguments of SONIC's spectral core, and the sizes that follow from them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class TransformConfig(NamedTuple):
    """The non-tensor settings of the spectral core."""

    stride: tuple[int, ...]
    zero_padded: bool  # whether the boundary is "zeros" instead of "circular"
    log_parameterized: bool  # whether the packed modes hold the logarithms of damping and diffusion
    channels_last: tuple[bool, bool]  # whether the core's input, and its output, are channels-last

    def get_fft_size(self, size: Sequence[int]) -> list[int]:
        """Return the length of the transform along each axis, for an input of the spatial `size`."""
        return [2 * length if self.zero_padded else length for length in size]

    def get_output_shape(self, shape: Sequence[int]) -> list[int]:
        """Return `shape`, (N, C, *size), after subsampling by `stride`."""
        axes = zip(shape[2:], self.stride, strict=True)
        return [*shape[:2], *((length + step - 1) // step for length, step in axes)]

    def get_output_slices(self, size: Sequence[int]) -> tuple[slice, ...]:
        """Return the index that selects the output from a tensor of shape (N, C, *fft_size)."""
        spatial_slices = (slice(0, length, step) for length, step in zip(size, self.stride, strict=True))
        return (slice(None), slice(None), *spatial_slices)


class SpectralCoreArgs(NamedTuple):
    """The operands of real(ifftn(out_mix · diag(T) · in_mix · fftn(x))) + bias, other than x.

    A mixer that runs in the spatial domain is a separate stage, and is None here.
    """

    filters: Tensor  # packed modes, or a response table
    in_mix: Tensor | None  # (M, C_in)
    out_mix: Tensor | None  # (C_out, M)
    bias: Tensor | None  # (C_out,)
    spacing: Tensor | None  # (d,) or (N, d)
    config: TransformConfig

    @property
    def has_mixers(self) -> bool:
        """Whether a mixer is applied to the spectrum."""
        return self.in_mix is not None or self.out_mix is not None
