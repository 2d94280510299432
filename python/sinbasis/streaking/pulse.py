"""Converts between a fit's parameters and what a user reads: the phase, the dispersion and the duration."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import simulator
from .experiment import Experiment
from .simulator import EV, FS
from .trace_model import ORDER_COUNT, XuvModel, split_parameters

_TIME_COUNT = 1 << 13
_MIN_SPECTRAL_INTENSITY = 1e-3  # of the peak; `Pulse.photon_energies` ends there


class Pulse(NamedTuple):
    """An XUV pulse. Energies are in eV, times are in fs, and each intensity has a peak of 1."""

    phase: np.ndarray  # in radians on `Experiment.phase_axis`, without its constant and linear terms
    center: float  # the centroid of the spectrum
    dispersion: np.ndarray  # the derivatives 2 to 5 of the phase at `center`, in fs² to fs⁵
    dispersion_std: np.ndarray | None  # their standard errors
    duration: float  # the full width at half maximum of `intensity`
    duration_std: float | None  # its standard error
    transform_limit: float  # the duration with a flat phase
    photon_energies: np.ndarray
    spectral_intensity: np.ndarray
    times: np.ndarray
    intensity: np.ndarray  # |E(t)|²
    transform_limited_intensity: np.ndarray


def measure_fwhm(intensity: Tensor, step: float) -> Tensor:
    """Return the distance between the outermost half-maximum points of each row of `intensity`."""
    excess = intensity - intensity.amax(1, keepdim=True) / 2

    def find_first_crossing(values: Tensor) -> Tensor:
        index = (values >= 0).int().argmax(1, keepdim=True).clamp(min=1)
        before, after = values.gather(1, index - 1), values.gather(1, index)
        return (index - (after / (after - before)).nan_to_num().clamp(0, 1))[:, 0]

    return (excess.shape[1] - 1 - find_first_crossing(excess.flip(1)) - find_first_crossing(excess)) * step


def _make_phase_basis(experiment: Experiment) -> tuple[Tensor, Tensor]:
    """Return the phase axis, and on it the phase of each order at its limit."""
    omega = torch.from_numpy(np.linspace(*experiment.phase_axis)) * EV
    return omega, experiment.make_mean_xuv(torch.diag(experiment.dispersion_limits)).compute_phase(omega)


def fit_dispersion(experiment: Experiment, phase: np.ndarray) -> Tensor:
    """Return `Parameters.dispersion` for the polynomial that is closest to `phase`."""
    omega, basis = _make_phase_basis(experiment)
    basis = simulator.remove_linear_phase(basis, omega, torch.ones_like(basis))
    return torch.linalg.pinv(basis.T) @ torch.from_numpy(phase).double()


def _shift_dispersion(dispersion: np.ndarray, offset: float) -> np.ndarray:
    """Convert the phase's derivatives, on axis 0 of `dispersion`, to a frequency `offset` higher."""
    factors = np.array([offset**power / math.factorial(power) for power in range(ORDER_COUNT)])
    return np.array([factors[: ORDER_COUNT - index] @ dispersion[index:] for index in range(ORDER_COUNT)])


def _compute_intensity(spectra: Tensor) -> Tensor:
    intensity = simulator.compute_envelope(spectra).abs().square()
    return intensity / intensity.amax(-1, keepdim=True)


def characterize_pulse(experiment: Experiment, parameters: Tensor, covariance: Tensor | None) -> Pulse:
    """Describe the pulse of a parameter vector. Without `covariance`, it has no standard errors."""
    pulse_window, max_time_step = experiment.time_grid
    time_step = min(2 * pulse_window / _TIME_COUNT, max_time_step)
    xuv = XuvModel(experiment, _TIME_COUNT, time_step)
    spectrum = xuv.compute_spectrum(parameters)
    intensities = _compute_intensity(torch.stack([spectrum, spectrum.abs()]))
    duration, transform_limit = measure_fwhm(intensities, time_step / FS).tolist()
    duration_std = None
    if covariance is not None:
        # The width jumps where a satellite crosses half the maximum, which a gradient would not reveal.
        count = len(xuv.basis)
        variances, directions = torch.linalg.eigh(covariance[:count, :count])
        noise = torch.randn(64, count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        draws = parameters[:count] + (noise * variances.clamp(min=0).sqrt()) @ directions.T
        durations = measure_fwhm(_compute_intensity(xuv.compute_spectrum(draws)), time_step / FS)
        duration_std = (durations - duration).square().mean().sqrt().item()

    offsets = xuv.omega_offsets.numpy()
    order = offsets.argsort()
    omega, spectral_intensity = xuv.center.item() + offsets[order], spectrum.abs().square().numpy()[order]
    spectral_intensity /= spectral_intensity.max()
    center = float(np.average(omega, weights=spectral_intensity))
    (indices,) = np.nonzero(spectral_intensity >= _MIN_SPECTRAL_INTENSITY)
    support = slice(indices[0], indices[-1] + 1)

    fractions = split_parameters(parameters).dispersion
    to_dispersion = _shift_dispersion(np.diag(experiment.max_dispersion), (center - xuv.center.item()) * FS)
    dispersion_std = None
    if covariance is not None:
        fraction_covariance = covariance[:ORDER_COUNT, :ORDER_COUNT].numpy()
        dispersion_std = np.diag(to_dispersion @ fraction_covariance @ to_dispersion.T) ** 0.5
    phase_axis, basis = _make_phase_basis(experiment)
    weights = torch.from_numpy(np.interp(phase_axis.numpy(), omega, spectral_intensity))
    return Pulse(
        phase=simulator.remove_linear_phase(fractions[None] @ basis, phase_axis, weights[None])[0].numpy(),
        center=center / EV,
        dispersion=to_dispersion @ fractions.numpy(),
        dispersion_std=dispersion_std,
        duration=duration,
        duration_std=duration_std,
        transform_limit=transform_limit,
        photon_energies=omega[support] / EV,
        spectral_intensity=spectral_intensity[support],
        times=(np.arange(_TIME_COUNT) - _TIME_COUNT // 2) * time_step / FS,
        intensity=intensities[0].numpy(),
        transform_limited_intensity=intensities[1].numpy(),
    )
