"""SONIC's planner: where the mixers run, which method the spectral core uses, and its memory traffic."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..utils.precision import Tf32
from .params import TransformConfig

# The methods of the spectral core. `explain` shows these descriptions.
FUSED_PLANE = "whole planes on chip"  # kernels/fused_plane.py
SLICE_DFT = "slices on chip, and a pass across them"  # kernels/multipass.py, with slice_dft.py
AXIS_DFT = "a pass along each axis"  # kernels/multipass.py, with axis_dft.py
LIBRARY_FFT = "one kernel between the library's FFTs"  # kernels/pointwise_filter.py
TORCH_FFT = "torch's FFTs"  # torch_impl.py
TRITON_METHODS = FUSED_PLANE, SLICE_DFT, AXIS_DFT, LIBRARY_FFT

# The arithmetic of a matrix DFT grows with the length. At this one it costs as much as an FFT's traffic.
MAX_AXIS_LENGTH = 512
MAX_MIXED_MODES = 32  # the most modes that one program can mix in its registers


def select_spectral_mixers(
    in_channels: int, mode_count: int, out_channels: int, rank: int, dtype: torch.dtype, uses_kernels: bool
) -> tuple[bool, bool]:
    """Return whether `in_mix`, and `out_mix`, are applied to the spectrum instead of in the spatial domain.

    The mixers commute with the DFT, so each side can transform either its channels or the modes, whichever
    are fewer. A spectral mixer needs the library's FFTs, which move `cost_ratio` times as many bytes per
    plane as the fused kernels. The spatial size is not considered: the result determines which tensors are
    saved for backward, and a compiled model must support every size.
    """
    cost_ratio = 1 if rank == 1 or not uses_kernels else 3 if dtype.itemsize == 2 else 1.5
    transform_count = min(in_channels, mode_count) + min(out_channels, mode_count)
    is_cheaper = cost_ratio * transform_count < 2 * mode_count
    if not is_cheaper or (uses_kernels and mode_count > MAX_MIXED_MODES):
        return False, False
    return in_channels < mode_count, out_channels < mode_count


def needs_split_operands(method: str, dtype: torch.dtype, tf32: Tf32) -> bool:
    """Return whether each value is split into a high and a low operand for the matrix products.

    `FUSED_PLANE` multiplies in float16, which is as precise as TF32. The passes use bfloat16, which is not.
    """
    return dtype == torch.float32 and not tf32 if method == FUSED_PLANE else dtype != torch.bfloat16


def get_intermediate_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the tensors between passes, for an input of `dtype`."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def get_spectrum_extents(fft_size: Sequence[int]) -> list[int]:
    """Return the padded length of each axis of the spectrum between passes.

    The first axis is padded to complete groups of bin pairs, and the last to rows of a multiple of 16 bytes.
    """
    multiples = [(16,), (16, 8), (16, 2, 8)][len(fft_size) - 1]
    return [length + -length % multiple for length, multiple in zip(fft_size, multiples, strict=True)]


class Plan(NamedTuple):
    """The algorithm of the spectral core.

    Attributes:
        method: `FUSED_PLANE`, `SLICE_DFT`, `AXIS_DFT`, `LIBRARY_FFT` or `TORCH_FFT`.
        max_fused_inverse_length: The longest first axis that fits on chip in the filtering pass, which
            then also applies the inverse DFT along it.
    """

    method: str
    max_fused_inverse_length: int = 0

    def count_temporary_bytes(
        self,
        input_shape: Sequence[int],
        out_channels: int,
        config: TransformConfig,
        dtype: torch.dtype,
        is_backward: bool,
    ) -> int:
        """Return the modeled bytes that the core reads and writes, excluding its arguments and results."""
        fft_size = config.get_fft_size(input_shape[2:])
        output_shape = config.get_output_shape([input_shape[0], out_channels, *input_shape[2:]])
        # Pairs of (shape, is_read). Forward reads x and writes y. Backward reads both, and writes grad_x.
        operands = [(input_shape, True), (output_shape, is_backward), *[(input_shape, False)] * is_backward]
        return sum(
            batch_size
            * channel_count
            * self._count_plane_bytes(size, fft_size, dtype, is_read, config.zero_padded)
            for (batch_size, channel_count, *size), is_read in operands
        )

    def _count_plane_bytes(
        self, size: list[int], fft_size: list[int], dtype: torch.dtype, is_read: bool, zero_padded: bool
    ) -> int:
        """Return the traffic between the filter and one plane that the core reads or writes."""
        if self.method == FUSED_PLANE:
            return 0
        if self.method in (LIBRARY_FFT, TORCH_FFT):  # Each FFT counts as one pass, which is a lower bound.
            is_copied = dtype.itemsize == 2 or size != fft_size
            spectrum_element_count = 2 * math.prod(fft_size[:-1]) * (fft_size[-1] // 2 + 1)
            return 2 * max(4, dtype.itemsize) * (spectrum_element_count + is_copied * math.prod(fft_size))
        # The intermediate tensor for `axis` is spatial before that axis, and spectral from it on.
        first_axis = int(is_read or size[0] <= self.max_fused_inverse_length)
        intermediate_element_count = sum(
            math.prod(size[:axis] + get_spectrum_extents(fft_size)[axis:])
            for axis in range(first_axis, 2 if self.method == SLICE_DFT else len(size))
        )
        mean_pass_bytes = math.prod(size) * dtype.itemsize if is_read and not zero_padded else 0
        return 2 * intermediate_element_count * get_intermediate_dtype(dtype).itemsize + mean_pass_bytes


@functools.lru_cache(1024)
def list_triton_plans(
    size: tuple[int, ...],
    config: TransformConfig,
    has_mixers: bool,
    dtype: torch.dtype,
    tf32: Tf32,
    uses_wgmma: bool,
) -> tuple[Plan, ...]:
    """Return the Triton plans that support an input of the spatial `size`. The first is the default."""
    max_tile_length = 128 if uses_wgmma else 64
    on_chip_method = FUSED_PLANE if len(size) == 2 else SLICE_DFT
    fits_on_chip = max(config.get_fft_size(size[-2:])) <= (
        64 if needs_split_operands(on_chip_method, dtype, tf32) else max_tile_length
    )
    methods = []
    if not has_mixers and max(size) <= MAX_AXIS_LENGTH:
        # A program that loads one channel of a channels-last plane would use 2 bytes of each 32-byte sector.
        if fits_on_chip and len(size) > 1 and not any(config.channels_last):
            methods.append(on_chip_method)
        methods.append(AXIS_DFT)
    # A pass along an axis of length 1 or 2 is mostly padding. It also copies the values, so a small mean
    # would be lost to rounding.
    if min(size[1:], default=3) < 3:
        methods = [method for method in methods if method == FUSED_PLANE]
    return tuple(Plan(method, max_tile_length) for method in (*methods, LIBRARY_FFT))


def select_triton_plan(
    size: tuple[int, ...],
    config: TransformConfig,
    has_mixers: bool,
    dtype: torch.dtype,
    tf32: Tf32,
    uses_wgmma: bool,
    method: str = "",
) -> Plan:
    """Return the plan of `method` if it supports the input, and otherwise the default plan."""
    plans = list_triton_plans(size, config, has_mixers, dtype, tf32, uses_wgmma)
    return next((each for each in plans if each.method == method), plans[0])
