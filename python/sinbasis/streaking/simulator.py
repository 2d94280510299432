"""The pulses, the time grid and the integral of a streaking trace, in atomic units. N is the batch size."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EV = 1 / 27.211386
FS = 41.341374
MICRON = 18897.261
W_PER_CM2 = 1 / 3.5094455e16  # converts an intensity to the squared amplitude of the electric field
LIGHT_SPEED = 137.035999
HELIUM_IONIZATION_ENERGY = 24.587 * EV

MAX_TIME_COUNT = 1 << 20
DEFAULT_PULSE_WINDOW, DEFAULT_TIME_STEP = 3 * FS, 0.022 * FS
# Distances from the central photon energy, in bandwidths, at which I(ω) is 1.2e-7 and 6.4e-3 of its peak.
_SPECTRUM_RADIUS, _CORE_RADIUS = 2.4, 1.35
_SIDEBAND_MARGIN = 30 * EV  # The sidebands of a long pulse extend beyond the classical streaking shift.


class Xuv(NamedTuple):
    """A batch of extreme-ultraviolet pulses with a Gaussian spectrum and a polynomial spectral phase.

    The field is E_X(t) = 1/(2π) ∫ √I(ω) · exp(i · (φ(ω) − ωt)) dω, where I is `compute_intensity` and φ is
    `compute_phase`.

    Args:
        center: (N,), the central photon energy ω₀.
        bandwidth: (N,), the full width at half maximum of I.
        dispersion: (N, order_count), the derivatives of φ at ω₀, from the second upward.

    Example:
        >>> one = torch.ones(1)
        >>> xuv = Xuv(140 * EV * one, 35 * EV * one, torch.tensor([[2e-3 * FS**2]]))
        >>> xuv.compute_intensity(torch.tensor([122.5, 140.0, 157.5]) * EV)
        tensor([[0.5000, 1.0000, 0.5000]])
    """

    center: Tensor
    bandwidth: Tensor
    dispersion: Tensor

    def compute_intensity(self, omega: Tensor) -> Tensor:
        """Compute the spectral intensity I(ω) = exp(−4 ln 2 · ((ω − ω₀) / bandwidth)²).

        Args:
            omega: (frequency_count,) or (N, frequency_count), photon energies.

        Returns:
            (N, frequency_count), with the value 1 at ω₀.
        """
        return (-4 * math.log(2) * ((omega - self.center[:, None]) / self.bandwidth[:, None]) ** 2).exp()

    def compute_phase(self, omega: Tensor) -> Tensor:
        """Compute the spectral phase φ(ω) = Σₖ dispersion[:, k − 2] · (ω − ω₀)ᵏ / k!, for k ≥ 2.

        Args:
            omega: (frequency_count,) or (N, frequency_count), photon energies.

        Returns:
            (N, frequency_count), in radians.

        Example:
            >>> xuv = Xuv(torch.tensor([5.0]), torch.tensor([1.0]), torch.tensor([[2.0, 6.0]]))
            >>> xuv.compute_phase(torch.tensor([5.0, 6.0, 7.0]))
            tensor([[ 0.,  2., 12.]])
        """
        offset = omega - self.center[:, None]
        derivatives = enumerate(self.dispersion[..., None].unbind(1), 2)
        terms = [derivative * offset**order / math.factorial(order) for order, derivative in derivatives]
        return torch.stack(terms).sum(0)

    def compute_observable_phase(self, omega: Tensor) -> Tensor:
        """Compute φ(ω) − (a + bω), where a + bω is the least-squares fit to φ with the weights I(ω).

        The constant and linear terms are removed because a trace does not determine them.

        Args:
            omega: (frequency_count,) or (N, frequency_count), the photon energies of the fit and the result.

        Returns:
            (N, frequency_count), in radians.

        Example:
            >>> xuv = Xuv(torch.tensor([5.0]), torch.tensor([2.0]), torch.tensor([[2.0]]))
            >>> xuv.compute_observable_phase(torch.tensor([4.0, 5.0, 6.0]))
            tensor([[ 0.5000, -0.5000,  0.5000]])
        """
        return remove_linear_phase(self.compute_phase(omega), omega, self.compute_intensity(omega))


class MeasuredXuv(NamedTuple):
    """A batch of extreme-ultraviolet pulses with one tabulated spectrum and a polynomial spectral phase.

    Args:
        center: (N,), the photon energy ω₀ about which the phase is expanded.
        bandwidth: (N,), the full width at half maximum of a Gaussian with the spectrum's variance.
        dispersion: (N, order_count), as for `Xuv`.
        photon_energies: (point_count,), strictly ascending.
        intensities: (point_count,), I at `photon_energies`. The first and the last are 0.
    """

    center: Tensor
    bandwidth: Tensor
    dispersion: Tensor
    photon_energies: Tensor
    intensities: Tensor

    def compute_intensity(self, omega: Tensor) -> Tensor:
        """Interpolate I(ω) linearly, with the shapes of `Xuv.compute_intensity`."""
        knots = self.photon_energies
        omega = omega.expand(len(self.center), -1).contiguous()
        upper = torch.searchsorted(knots, omega).clamp(1, len(knots) - 1)
        fraction = ((omega - knots[upper - 1]) / (knots[upper] - knots[upper - 1])).clamp(0, 1)
        return torch.lerp(self.intensities[upper - 1], self.intensities[upper], fraction)

    def compute_phase(self, omega: Tensor) -> Tensor:
        """Compute φ(ω), as `Xuv.compute_phase` does."""
        return Xuv(self.center, self.bandwidth, self.dispersion).compute_phase(omega)


def remove_linear_phase(phase: Tensor, omega: Tensor, intensity: Tensor) -> Tensor:
    """Subtract from `phase`, (N, frequency_count), its linear fit in `omega`, weighted by `intensity`."""
    weights = F.normalize(intensity, p=1)

    def compute_weighted_mean(values: Tensor) -> Tensor:
        return (weights * values).sum(1, keepdim=True)

    centered_phase = phase - compute_weighted_mean(phase)
    centered_omega = omega - compute_weighted_mean(omega)
    covariance = (weights * centered_omega * centered_phase).sum(1, keepdim=True)
    slope = covariance / compute_weighted_mean(centered_omega**2)
    return centered_phase - slope * centered_omega


class Infrared(NamedTuple):
    """A batch of infrared streaking pulses with a Gaussian envelope.

    The vector potential is A(t) = √intensity / ω · exp(−2 ln 2 · (t / duration)²) · cos(ωt + phase), with
    ω = 2πc / wavelength.

    Args:
        intensity: (N,), the peak intensity.
        wavelength: (N,), the carrier wavelength.
        duration: (N,), the full width at half maximum of the intensity envelope.
        phase: (N,), the carrier-envelope phase in radians.

    Example:
        >>> one = torch.ones(1)
        >>> infrared = Infrared(1e12 * W_PER_CM2 * one, 1.68 * MICRON * one, 13 * FS * one, 0 * one)
        >>> infrared.potential(torch.zeros(1))
        tensor([[0.1968]])
    """

    intensity: Tensor
    wavelength: Tensor
    duration: Tensor
    phase: Tensor

    def potential(self, t: Tensor) -> Tensor:
        """Compute the vector potential A(t).

        Args:
            t: (time_count,) or (N, time_count), times relative to the peak of the envelope.

        Returns:
            (N, time_count).
        """
        omega = 2 * math.pi * LIGHT_SPEED / self.wavelength[:, None]
        envelope = (-2 * math.log(2) * (t / self.duration[:, None]) ** 2).exp()
        return self.intensity[:, None].sqrt() / omega * envelope * (omega * t + self.phase[:, None]).cos()


def compute_delays(delay_range: float, delay_count: int) -> Tensor:
    """Compute the delay of each column of a trace: τⱼ = (j − (delay_count − 1) / 2) · step.

    Args:
        delay_range: the width of the delay interval, which is centered on 0.
        delay_count: the number of delays. The step is `delay_range / delay_count`.

    Returns:
        (delay_count,), ascending.

    Example:
        >>> compute_delays(8.0, 4)
        tensor([-3., -1.,  1.,  3.])
    """
    return (torch.arange(delay_count) - (delay_count - 1) / 2) * (delay_range / delay_count)


def _estimate_pulse_duration(xuv: Xuv | MeasuredXuv, radius: float) -> float:
    """Return the time window, centered on 0, that holds the photons within `radius` bandwidths of ω₀."""
    offsets = torch.linspace(-radius, radius, 257).to(xuv.center) * xuv.bandwidth[:, None]
    group_delays = xuv.compute_phase(xuv.center[:, None] + offsets).diff() / offsets.diff()
    transform_limited_std = math.sqrt(2 * math.log(2)) / xuv.bandwidth  # of the intensity in time
    return 2 * (group_delays.abs().amax(1) + 7 * transform_limited_std).max().item()


def _compute_spectrum_radius(xuv: Xuv | MeasuredXuv) -> Tensor:
    """Return the distance from ω₀ beyond which I(ω) is negligible, (N,)."""
    if isinstance(xuv, MeasuredXuv):
        return (xuv.photon_energies[[0, -1]] - xuv.center[:, None]).abs().amax(1)
    return _SPECTRUM_RADIUS * xuv.bandwidth


def _check_time_count(duration: float, time_step: float) -> None:
    if not duration <= MAX_TIME_COUNT * time_step:  # This form also rejects NaN.
        raise ValueError(
            f"the delays and the XUV pulse span {duration / FS:.3g} fs at a time step of "
            f"{time_step / FS:.3g} fs, and the limit is {MAX_TIME_COUNT:,} steps; "
            "check that every argument is finite and in atomic units"
        )


@torch.no_grad()
def choose_time_grid(
    xuv: Xuv | MeasuredXuv,
    potential: Callable[[Tensor], Tensor],
    energies: Tensor,
    delay_range: float,
    ionization_energy: float,
    pulse_window: float,
    max_time_step: float,
) -> tuple[float, float]:
    """Return `pulse_window` and `max_time_step`, changed only where the pulse would wrap around or alias."""
    if not _estimate_pulse_duration(xuv, _CORE_RADIUS) <= pulse_window:
        pulse_window = _estimate_pulse_duration(xuv, _SPECTRUM_RADIUS)
    duration, probe_step = delay_range + pulse_window, min(max_time_step, DEFAULT_TIME_STEP)
    _check_time_count(duration, probe_step)
    times = torch.linspace(-duration / 2, duration / 2, math.ceil(duration / probe_step) + 1).to(energies)
    max_potential = potential(times).abs().amax(1, keepdim=True)
    max_energy_shift = (2 * energies).sqrt() * max_potential + max_potential**2 / 2
    max_detuning = ((energies + ionization_energy - xuv.center[:, None]).abs() + max_energy_shift).amax(1)
    # Sampling repeats the XUV spectrum at intervals of 2π / step. The nearest copy must lie beyond both the
    # spectrum itself and the detuning of every streaked electron.
    spectrum_radius = _compute_spectrum_radius(xuv).clamp(min=_SIDEBAND_MARGIN)
    sampling_frequency = (spectrum_radius + torch.maximum(spectrum_radius, max_detuning)).max().item()
    time_step = min(2 * math.pi / sampling_frequency, max_time_step)
    _check_time_count(duration, time_step)
    return pulse_window, time_step


def compute_omega_offsets(time_count: int, time_step: float, reference_tensor: Tensor) -> Tensor:
    """Return the values of ω − ω₀ that `compute_envelope` expects, with the dtype and device of a tensor."""
    return torch.fft.fftfreq(
        time_count, time_step / (2 * math.pi), dtype=reference_tensor.dtype, device=reference_tensor.device
    )


def compute_envelope(spectrum: Tensor) -> Tensor:
    """Transform the last axis of a complex spectrum to time. Index `time_count // 2` is t = 0."""
    return torch.fft.fftshift(torch.fft.fft(spectrum, norm="forward"), -1)


def integrate_over_time(integrand: Tensor, time_step: float) -> Tensor:
    """Return the integral from the first point of the last axis to each of its points."""
    return F.pad(torch.cumulative_trapezoid(integrand, dx=time_step), (1, 0))


def compute_electron_phasors(
    vector_potential: Tensor, times: Tensor, time_step: float, energies: Tensor, detuning: Tensor
) -> Tensor:
    """Return exp(i · phase) of an electron that is released at each time, (N, energy_count, time_count).

    `vector_potential` is (N, time_count), and `detuning` is K + Ip − ω₀, (N, energy_count).
    """
    # Integrating from the start of the grid instead of to infinity adds a constant phase, which |·|² removes.
    integrands = torch.stack([vector_potential, vector_potential**2 / 2])
    displacement, ponderomotive_phase = integrate_over_time(integrands, time_step)
    momentum = (2 * energies).sqrt()[:, None]
    phase = detuning[..., None] * times + momentum * displacement[:, None] + ponderomotive_phase[:, None]
    return torch.complex(phase.cos(), phase.sin())


def trace(
    xuv: Xuv | MeasuredXuv,
    potential: Callable[[Tensor], Tensor],
    energies: Tensor,
    delay_range: float,
    delay_count: int,
    *,
    ionization_energy: float = HELIUM_IONIZATION_ENERGY,
    pulse_window: float = DEFAULT_PULSE_WINDOW,
    max_time_step: float = DEFAULT_TIME_STEP,
) -> Tensor:
    """Simulate streaking traces: the photoelectron yield at kinetic energy K = p²/2 and delay τ.

        S(K, τ) = | ∫ E_X(t) · exp(i(K + Ip)t) · exp(−i ∫_t^∞ [p · A(t′+τ) + A(t′+τ)²/2] dt′) dt |²

    On a grid of s = t + τ, the electron's phase is independent of τ. The amplitude is therefore one matrix
    product: the phase factor (energy_count, time_count) times the delayed pulses (time_count, delay_count).

    Args:
        xuv: N ionizing pulses E_X.
        potential: maps times (time_count,) to the vector potential A (N, time_count), as
            `Infrared.potential` does.
        energies: (energy_count,), the kinetic energies K.
        delay_range: the width of the delay interval. `compute_delays` returns the delay of each column.
        delay_count: the number of delays.
        ionization_energy: Ip. The default is helium's.
        pulse_window: the lower bound on the duration of the time window that holds the XUV pulse. The window
            is widened if a photon energy with over 0.64% of the peak intensity would arrive outside it.
        max_time_step: the upper bound on the integration step, 0.022 fs by default. The step is reduced as
            far as the energies, the streaking shift and the XUV bandwidth require, so that nothing aliases.

    Returns:
        S, (N, energy_count, delay_count). Where A = 0, each column is `xuv.compute_intensity(K + Ip)`.

    Raises:
        ValueError: an energy is negative, a bandwidth, `delay_range`, `delay_count` or `max_time_step` is not
            positive, a value is not finite, or the integration needs more than `MAX_TIME_COUNT` steps.

    Example:
        >>> one, chirp = torch.ones(1), torch.tensor([[2e-3 * FS**2]], requires_grad=True)
        >>> xuv = Xuv(140 * EV * one, 35 * EV * one, chirp)
        >>> infrared = Infrared(1e12 * W_PER_CM2 * one, 1.68 * MICRON * one, 13 * FS * one, 0 * one)
        >>> traces = trace(xuv, infrared.potential, torch.linspace(55, 175, 64) * EV, 20 * FS, 48)
        >>> traces.shape
        torch.Size([1, 64, 48])
        >>> traces.square().sum().backward()
        >>> chirp.grad.shape
        torch.Size([1, 1])
    """
    if not (min_energy := energies.min().item()) >= 0:
        raise ValueError(f"energies must not be negative; got {min_energy:g}")
    for name, value in {
        "xuv.bandwidth": xuv.bandwidth.min().item(),
        "delay_range": delay_range,
        "delay_count": delay_count,
        "max_time_step": max_time_step,
    }.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive; got {value:g}")
    pulse_window, max_time_step = choose_time_grid(
        xuv, potential, energies, delay_range, ionization_energy, pulse_window, max_time_step
    )
    delay_stride = math.ceil(delay_range / delay_count / max_time_step)  # time steps between two delays
    time_step = delay_range / delay_count / delay_stride
    pulse_length = 2 * math.ceil(pulse_window * delay_count * delay_stride / delay_range / 2) + 1
    omega = xuv.center[:, None] + compute_omega_offsets(pulse_length, time_step, energies)
    # The clamp keeps the gradient of the square root finite where the Gaussian underflows.
    spectrum = torch.polar(xuv.compute_intensity(omega).clamp(min=1e-30).sqrt(), xuv.compute_phase(omega))
    pulse = compute_envelope(spectrum)
    max_shift = (delay_count - 1) * delay_stride
    time_count = max_shift + pulse_length
    delayed_pulses = F.pad(pulse, (max_shift, max_shift)).unfold(1, time_count, delay_stride).flip(1)

    times = (torch.arange(time_count).to(energies) - (time_count - 1) / 2) * time_step
    detuning = energies + ionization_energy - xuv.center[:, None]
    phasors = compute_electron_phasors(potential(times), times, time_step, energies, detuning)
    amplitude = phasors @ delayed_pulses.mT
    return amplitude.real**2 + amplitude.imag**2
