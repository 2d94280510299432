"""The reference implementation of SONIC: the definition in the tests, and the eager baseline.

It shares no arithmetic with the implementations that are compared against it. By default each function
computes in float64. With `eager=True` it is the baseline of the benchmarks: it uses half spectra in
complex64, and returns the dtype of `x`.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.precision import get_compute_dtype
from .modes import Modes


def evaluate_response(
    modes: Modes, axis_frequencies: Sequence[Tensor], spacing: Tensor | Sequence[float] | float
) -> Tensor:
    """Return T, complex (1 or N, M, *grid), on the grid of `axis_frequencies` in cycles per grid point."""
    rank = len(axis_frequencies)
    grid = torch.stack(torch.meshgrid(*axis_frequencies, indexing="ij"), -1).reshape(-1, rank)
    if not isinstance(spacing, int | float):
        spacing = torch.as_tensor(spacing, dtype=grid.dtype, device=grid.device)[..., None, :]
    omega = (2 * math.pi * grid / spacing).reshape(-1, *grid.shape)
    amplitude, phase, damping, frequency, diffusion = (field.to(grid.dtype)[:, None] for field in modes[:5])
    omega_parallel = F.normalize(modes.direction.to(grid.dtype), dim=1) @ omega.mT
    omega_perp_squared = omega.square().sum(-1)[:, None] - omega_parallel.square()
    gain = torch.complex(amplitude * phase.cos(), amplitude * phase.sin())
    response = gain / torch.complex(damping + diffusion * omega_perp_squared, omega_parallel - frequency)
    return response.unflatten(-1, [len(frequencies) for frequencies in axis_frequencies])


def _mix_channels(mixer: Tensor | None, spectrum: Tensor) -> Tensor:
    if mixer is None:
        return spectrum
    return (mixer.to(spectrum.dtype) @ spectrum.flatten(2)).unflatten(2, spectrum.shape[2:])


def sonic_conv(
    x: Tensor,
    modes: Modes,
    in_mix: Tensor | None = None,
    out_mix: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    spacing: Tensor | Sequence[float] | float = 1.0,
    boundary: str = "circular",
    eager: bool = False,
) -> Tensor:
    """Compute real(ifftn(out_mix · diag(T) · in_mix · fftn(x))) + bias, by default on the full spectrum."""
    size, dims = x.shape[2:], tuple(range(2, x.ndim))
    fft_size = [2 * length if boundary == "zeros" else length for length in size]
    dtype = get_compute_dtype(x) if eager else torch.float64
    frequencies = [torch.fft.fftfreq(length, dtype=dtype, device=x.device) for length in fft_size]
    if eager:
        half_length = fft_size[-1] // 2 + 1
        mirror_frequencies = [values.flip(0).roll(1) for values in frequencies]
        at_bin, at_mirror = (
            evaluate_response(modes, [*axes[:-1], axes[-1][:half_length]], spacing)
            for axes in (frequencies, mirror_frequencies)
        )
        spectrum = _mix_channels(in_mix, torch.fft.rfftn(x.to(dtype), fft_size, dims))
        y = torch.fft.irfftn(
            _mix_channels(out_mix, (at_bin + at_mirror.conj()) / 2 * spectrum), fft_size, dims
        )
    else:
        spectrum = _mix_channels(in_mix, torch.fft.fftn(x.to(dtype), fft_size, dims))
        y = torch.fft.ifftn(
            _mix_channels(out_mix, evaluate_response(modes, frequencies, spacing) * spectrum), fft_size, dims
        ).real
    strides = [stride] * len(size) if isinstance(stride, int) else stride
    y = y[(..., *(slice(0, length, step) for length, step in zip(size, strides, strict=True)))]
    if bias is not None:
        y = y + bias.to(dtype).view(-1, *[1] * len(size))
    return y.to(x.dtype) if eager else y


def spectral_conv(
    x: Tensor,
    response: Tensor,
    in_mix: Tensor | None = None,
    out_mix: Tensor | None = None,
    *,
    eager: bool = False,
) -> Tensor:
    """Compute irfftn(out_mix · diag(response) · in_mix · rfftn(x)). By default, `irfftn` runs on the CPU."""
    dims, device = tuple(range(2, x.ndim)), x.device if eager else "cpu"
    dtype = get_compute_dtype(x) if eager else torch.float64
    spectrum = _mix_channels(in_mix, torch.fft.rfftn(x.to(dtype), dim=dims))
    y = torch.fft.irfftn(_mix_channels(out_mix, spectrum * response).to(device), x.shape[2:], dims)
    return y.to(x.dtype) if eager else y.to(x.device)
