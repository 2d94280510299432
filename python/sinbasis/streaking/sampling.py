"""Random pulses and their noisy traces. Every random number is drawn on the CPU, whatever the device."""

import functools
import math
import statistics
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .experiment import Experiment, Range
from .simulator import EV, FS, MICRON, W_PER_CM2, Infrared, MeasuredXuv, Xuv, remove_linear_phase, trace

_MAX_SUMMED_RATE, _SUMMED_TERM_COUNT = 10, 32  # A count above 32 has a probability below 1e-8 at rate 10.


class Pulses(NamedTuple):
    """A batch of pulse pairs, in atomic units."""

    xuv: Xuv | MeasuredXuv
    infrared: Infrared
    delay_offset: Tensor  # (N,), the delay of the infrared pulse's peak


def _draw_uniform(
    bounds: Range, shape: tuple[int, ...], generator: torch.Generator, unit: float = 1
) -> Tensor:
    low, high = bounds
    if low == high:  # A constant consumes no random number.
        return torch.full(shape, low * unit, dtype=torch.float32)
    return (low + (high - low) * torch.rand(shape, generator=generator)) * unit


def draw_pulses(experiment: Experiment, count: int, generator: torch.Generator) -> Pulses:
    """Draw `count` pulse pairs from the experiment's ranges. The order of the draws determines a dataset."""

    def draw(bounds: Range, unit: float = 1) -> Tensor:
        return _draw_uniform(bounds, (count,), generator, unit)

    fractions = _draw_uniform((-1, 1), (count, 4), generator)
    dispersion = fractions * torch.tensor(experiment.max_dispersion) * FS ** torch.arange(2, 6)
    xuv = experiment.make_xuv(draw(experiment.xuv_center, EV), draw(experiment.xuv_bandwidth, EV), dispersion)
    infrared = Infrared(
        intensity=draw(experiment.infrared_intensity, W_PER_CM2),
        wavelength=draw(experiment.infrared_wavelength, MICRON),
        duration=draw(experiment.infrared_duration, FS),
        phase=draw((0, 2 * math.pi)),
    )
    return Pulses(xuv, infrared, draw(experiment.delay_offset, FS))


def compute_target_phase(experiment: Experiment, xuv: Xuv | MeasuredXuv) -> Tensor:
    """Return the phase on `experiment.phase_axis`, without its constant and linear terms."""
    omega = torch.from_numpy(np.linspace(*experiment.phase_axis)).float() * EV
    return remove_linear_phase(xuv.compute_phase(omega), omega, xuv.compute_intensity(omega))


@functools.lru_cache(maxsize=1)
def _make_grid(experiment: Experiment) -> tuple[Tensor, Tensor | None, tuple[float, float]]:
    """Return the energies to simulate, the detector's response if it blurs them, and the time grid."""
    if not experiment.energy_resolution:
        return torch.linspace(*experiment.energy_range, experiment.energy_points), None, experiment.time_grid
    energies, response = experiment.make_detector_response(experiment.energies)
    return torch.from_numpy(energies).float(), torch.from_numpy(response).float(), experiment.time_grid


def simulate_traces(experiment: Experiment, pulses: Pulses, device: str = "cpu") -> Tensor:
    """Return noise-free traces with a peak of 1 on `device`, (N, energy_points, delay_points)."""
    energies, response, (pulse_window, max_time_step) = _make_grid(experiment)
    xuv = type(pulses.xuv)(*(tensor.to(device) for tensor in pulses.xuv))
    infrared = Infrared._make(tensor.to(device) for tensor in pulses.infrared)
    time_offset = statistics.fmean(experiment.delay_range or [0]) * FS - pulses.delay_offset.to(device)
    traces = trace(
        xuv,
        lambda times: infrared.potential(times + time_offset[:, None]),
        energies.to(device) * EV,
        experiment.delay_span * FS,
        experiment.delay_points,
        ionization_energy=experiment.ionization_potential * EV,
        pulse_window=pulse_window,
        max_time_step=max_time_step,
    )
    if response is not None:
        traces = (response.to(device) @ traces).clamp(min=0)
    return traces / traces.amax((1, 2), keepdim=True)


def compute_poisson_quantiles(rates: Tensor, probabilities: Tensor) -> Tensor:
    """Invert the Poisson distribution function: exactly up to rate 10, and asymptotically above."""
    # The bounds keep the normal quantile finite, and the sum's rounding error from reaching the remainder.
    probabilities = probabilities.clamp(2**-24, 1 - 2**-20)
    # Denormal terms are slow, so a rate is at least 1e-7, and a term at least 1e-20.
    small_rates = rates.clamp(1e-7, _MAX_SUMMED_RATE)
    term = (-small_rates).exp()
    remainder, summed_counts = probabilities - term, torch.zeros_like(rates)
    for count in range(1, _SUMMED_TERM_COUNT + 1):
        summed_counts += remainder > 0
        remainder -= term.mul_(small_rates).div_(count).clamp_(min=1e-20)
    # The Cornish–Fisher expansion of the quantile, with a continuity correction.
    z, std = torch.special.ndtri(probabilities), rates.clamp(min=_MAX_SUMMED_RATE).sqrt()
    expanded_counts = (rates + std * z + (2 + z**2) / 6 - z * (2 + z**2) / (72 * std)).floor().clamp(min=0)
    return torch.where(rates <= _MAX_SUMMED_RATE, summed_counts, expanded_counts)


def simulate_counts(
    experiment: Experiment, pulses: Pulses, generator: torch.Generator, device: str = "cpu"
) -> Tensor:
    """Simulate traces on `device`, and return their Poisson counts on the CPU, in a compact dtype."""
    traces = simulate_traces(experiment, pulses, device)
    rates = traces * _draw_uniform(experiment.peak_counts, (len(traces), 1, 1), generator).to(device)
    if experiment.is_default:  # Existing runs are evaluated on these counts.
        counts = torch.poisson(rates.cpu(), generator)
    else:
        # `torch.poisson` consumes a number of random values that depends on the rate, so a rounding
        # difference in one pixel changes the noise of the following ones. Inversion uses one per pixel.
        counts = compute_poisson_quantiles(rates, torch.rand(rates.shape, generator=generator).to(device))
    max_rate = experiment.peak_counts[1]
    dtype = torch.uint8 if max_rate <= 150 else torch.int16 if max_rate <= 30_000 else torch.float32
    return counts.to(dtype).cpu()
