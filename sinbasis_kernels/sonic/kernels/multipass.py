"""The spectral core for volumes, large planes and short signals, as one pass along each axis.

The inner axes are transformed first and inverse-transformed last. In between, one kernel transforms and
filters along the first axis. With the circular boundary, each plane's mean is subtracted before the first
pass and added back in float32 after the last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.layout import allocate_tensor
from .. import plan
from ..params import SpectralCoreArgs, TransformConfig
from .axis_dft import transform_axis
from .axis_filter import filter_first_axis
from .dft import DftMatrix, get_dft_matrix
from .slice_dft import transform_slices


class _SamplingGrid(NamedTuple):
    """The grid of u (full resolution) or of v (strided), and the transforms between it and the spectrum."""

    shape: list[int]
    matrices: list[DftMatrix]  # one for each spatial axis
    channels_last: bool
    fft_size: list[int]
    dtype: torch.dtype
    fuses_inner_axes: bool  # whether `transform_slices` handles both inner axes in one pass

    def allocate_buffer(self, reference_tensor: Tensor, first_spectral_axis: int) -> Tensor:
        """Allocate a tensor that is in the frequency domain from `first_spectral_axis` onward."""
        if first_spectral_axis == len(self.fft_size):
            return allocate_tensor(reference_tensor, self.shape, self.channels_last, self.dtype)
        spectral_extents = plan.get_spectrum_extents(self.fft_size)[first_spectral_axis:]
        shape = *self.shape[: 2 + first_spectral_axis], *spectral_extents
        return reference_tensor.new_empty(shape, dtype=plan.get_intermediate_dtype(self.dtype))

    def transform_inner_axes(self, x: Tensor, plane_sums: Tensor | None) -> Tensor:
        """Transform `x` along all axes but the first. With `plane_sums`, subtract each plane's mean first."""
        if self.fuses_inner_axes:
            return transform_slices(
                x, self.allocate_buffer(x, 1), self.matrices[1:], plane_sums=plane_sums, inverse=False
            )
        channels_last = self.channels_last
        for axis in range(len(self.fft_size) - 1, 0, -1):
            x = transform_axis(
                x,
                self.allocate_buffer(x, axis),
                2 + axis,
                self.matrices[axis],
                plane_sums=plane_sums,
                inverse=False,
                channels_last=channels_last,
            )
            plane_sums, channels_last = None, False
        return x

    def invert_spectral_axes(self, y: Tensor, first_spectral_axis: int, shifts: Tensor | None) -> Tensor:
        """Inverse-transform `y` from `first_spectral_axis` onward, and add each plane's entry of `shifts`."""
        for axis in range(first_spectral_axis, len(self.fft_size)):
            if self.fuses_inner_axes and axis == 1:
                return transform_slices(
                    y, self.allocate_buffer(y, 3), self.matrices[1:], shifts=shifts, inverse=True
                )
            is_last_axis = axis == len(self.fft_size) - 1
            y = transform_axis(
                y,
                self.allocate_buffer(y, axis + 1),
                2 + axis,
                self.matrices[axis],
                shifts=shifts if is_last_axis else None,
                inverse=True,
                channels_last=is_last_axis and self.channels_last,
            )
        return y


def _make_grids(
    u: Tensor, config: TransformConfig, core_plan: plan.Plan
) -> tuple[_SamplingGrid, _SamplingGrid]:
    """Return the sampling grids of u and of v."""
    size, fft_size = u.shape[2:], config.get_fft_size(u.shape[2:])

    def make_grid(shape: list[int], stride: tuple[int, ...], channels_last: bool) -> _SamplingGrid:
        matrices = [
            get_dft_matrix(fft_length, length, step, group_size, torch.bfloat16, u)
            for fft_length, length, step, group_size in zip(fft_size, size, stride, (8, 1, 1), strict=False)
        ]
        return _SamplingGrid(
            shape,
            matrices,
            channels_last,
            fft_size,
            u.dtype,
            fuses_inner_axes=core_plan.method == plan.SLICE_DFT,
        )

    u_channels_last, v_channels_last = config.channels_last
    return (
        make_grid(list(u.shape), (1,) * len(size), u_channels_last),
        make_grid(config.get_output_shape(u.shape), config.stride, v_channels_last),
    )


def _sum_planes(x: Tensor) -> Tensor:
    return x.sum(tuple(range(2, x.ndim)), dtype=torch.float32).contiguous()


def forward(u: Tensor, core: SpectralCoreArgs, core_plan: plan.Plan) -> Tensor:
    """Return v = real(ifftn(T · fftn(u))) + bias."""
    config = core.config
    u_grid, v_grid = _make_grids(u, config, core_plan)
    u_sums = None if config.zero_padded else _sum_planes(u)
    fuse_inverse = v_grid.shape[2] <= core_plan.max_fused_inverse_length
    first_spectral_axis = 1 if fuse_inverse else 0
    transformed_u = u_grid.transform_inner_axes(u, u_sums)
    filtered = v_grid.allocate_buffer(u, first_spectral_axis)
    shifts, _ = filter_first_axis(
        transformed_u,
        filtered,
        core,
        u_grid.fft_size,
        x_matrix=u_grid.matrices[0],
        y_matrix=v_grid.matrices[0],
        x_sums=u_sums,
        is_centered=not config.zero_padded,
        fuse_inverse=fuse_inverse,
    )
    del transformed_u
    return v_grid.invert_spectral_axes(filtered, first_spectral_axis, shifts)


def backward(
    grad_v: Tensor, u: Tensor, core: SpectralCoreArgs, core_plan: plan.Plan
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return grad_u, the partials of the filters' gradient, and each plane's sum of `grad_v` if computed."""
    config = core.config
    u_grid, v_grid = _make_grids(u, config, core_plan)
    grad_v_sums = None if config.zero_padded and core.bias is None else _sum_planes(grad_v)
    u_sums = None if config.zero_padded else _sum_planes(u)
    # A constant on a strided grid has more than one frequency, so the mean of grad_v is not subtracted there.
    is_centered = not config.zero_padded and max(config.stride) == 1
    fuse_inverse = u.shape[2] <= core_plan.max_fused_inverse_length
    first_spectral_axis = 1 if fuse_inverse else 0
    transformed_grad_v = v_grid.transform_inner_axes(grad_v, grad_v_sums if is_centered else None)
    transformed_u = u_grid.transform_inner_axes(u, u_sums)
    filtered = u_grid.allocate_buffer(transformed_u, first_spectral_axis)
    shifts, partials = filter_first_axis(
        transformed_grad_v,
        filtered,
        core,
        u_grid.fft_size,
        x_matrix=v_grid.matrices[0],
        y_matrix=u_grid.matrices[0],
        x_sums=grad_v_sums,
        is_centered=is_centered,
        fuse_inverse=fuse_inverse,
        u=transformed_u,
        u_sums=u_sums,
    )
    del transformed_grad_v, transformed_u
    return u_grid.invert_spectral_axes(filtered, first_spectral_axis, shifts), partials, grad_v_sums
