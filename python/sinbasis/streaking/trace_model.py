"""One trace on a measurement's own axes, as a function of the unknowns of a fit, and its Jacobian."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import simulator
from .experiment import Experiment
from .simulator import EV, FS

ORDER_COUNT = 4  # of the dispersion: orders 2 to 5
KNOT_SPACING = 0.6  # of the infrared envelope, in optical periods
RELATIVE_CALIBRATION_STD = 0.01  # of the energy axis, against a measured spectrum
_MAX_BLOCK_VALUE_COUNT = 1 << 18  # Delays are processed in blocks that fit in the CPU's cache.


class Parameters[Value](NamedTuple):
    """The unknowns, in the order of the parameter vector. Each is scaled to a magnitude of about 1."""

    dispersion: Value  # (ORDER_COUNT,), as fractions of `Experiment.max_dispersion`
    spectrum: Value  # (2,), the slope and the curvature of a correction to the log amplitude
    energy_offset: Value  # (1,), the calibration error of the energy axis
    infrared: Value  # the coefficients of the basis functions of the vector potential


def split_parameters(parameters: Tensor) -> Parameters[Tensor]:
    """Return views of the last axis of `parameters`."""
    return Parameters(*parameters.tensor_split([ORDER_COUNT, ORDER_COUNT + 2, ORDER_COUNT + 3], -1))


class XuvModel:
    """The complex XUV spectrum on the frequencies of a time grid: the nominal one times exp(θ · basis)."""

    def __init__(self, experiment: Experiment, time_count: int, time_step: float) -> None:
        xuv = experiment.make_mean_xuv(torch.diag(experiment.dispersion_limits))
        self.center = xuv.center[0]
        self.omega_offsets = simulator.compute_omega_offsets(time_count, time_step, xuv.center)
        omega = self.center + self.omega_offsets
        intensity = xuv.compute_intensity(omega)
        self.nominal_amplitude = intensity[0].sqrt()
        # Without their linear terms, the phases do not delay the pulse, as a shifted infrared field would.
        phases = simulator.remove_linear_phase(xuv.compute_phase(omega), omega, intensity)
        # The correction spans every center and bandwidth of a Gaussian spectrum.
        offset = (self.omega_offsets / xuv.bandwidth[0]).clamp(-4, 4)
        self.basis = torch.cat([1j * phases, torch.stack([offset, offset**2])])

    def compute_spectrum(self, parameters: Tensor) -> Tensor:
        """Map parameter vectors (..., parameter_count) to spectra (..., time_count)."""
        return (
            self.nominal_amplitude
            * (parameters[..., : len(self.basis)].to(torch.complex128) @ self.basis).exp()
        )


class TraceModel:
    """The integral of `simulator.trace`, at any delays, for any infrared field near the nominal carrier.

    The vector potential is the carrier times a complex envelope, which is a sum of Gaussians. It is therefore
    linear in its parameters, and has no delay zero, duration or carrier-envelope phase to be determined.

    The Jacobian is analytic. It costs about as much as three traces, whatever the number of parameters,
    because all of them share the product of the electron's phasor and the XUV field.

    Args:
        experiment: the apparatus.
        energies: (energy_count,), the kinetic energies to simulate, in eV.
        response: (row_count, energy_count), maps their yields to the rows of the measurement.
        delays: (delay_count,), ascending, in fs.
    """

    def __init__(
        self, experiment: Experiment, energies: np.ndarray, response: np.ndarray, delays: np.ndarray
    ) -> None:
        pulse_window, self.time_step = experiment.time_grid
        self.window_length = 2 * math.ceil(pulse_window / self.time_step / 2) + 1
        self.xuv = XuvModel(experiment, self.window_length, self.time_step)
        self.energies, self.response = torch.from_numpy(energies * EV), torch.from_numpy(response).float()
        self.detuning = self.energies + experiment.ionization_potential * EV - self.xuv.center
        # The center of a Gaussian spectrum is fitted, and a calibration error is indistinguishable from it.
        self.energy_offset_scale = RELATIVE_CALIBRATION_STD * self.xuv.center * bool(experiment.xuv_spectrum)

        # Each delay has a window of the time grid, in which the pulse is shifted by a fraction of a step.
        self.delays = torch.from_numpy((delays - delays[0]) * FS)
        self.window_starts = (self.delays / self.time_step).round().long()
        remainders = self.delays - self.window_starts.double() * self.time_step
        self.shift_phasors = (1j * remainders[:, None] * self.xuv.omega_offsets).exp()
        indices = torch.arange(int(self.window_starts[-1]) + self.window_length) - self.window_length // 2
        self.times = indices.double() * self.time_step

        self.period = statistics.fmean(experiment.infrared_periods) * FS
        field_amplitude = math.sqrt(experiment.infrared_intensity[1] * simulator.W_PER_CM2)
        self.potential_scale = field_amplitude * self.period / (2 * math.pi)
        self.infrared_basis = self.compute_infrared_basis(self.times)
        self.displacement_basis = simulator.integrate_over_time(self.infrared_basis, self.time_step)

    def compute_infrared_basis(self, times: Tensor) -> Tensor:
        """Return the basis functions of A at `times` after the first delay, (function_count, time_count)."""
        spacing = KNOT_SPACING * self.period
        knots = torch.arange(-1, math.ceil(self.delays[-1] / spacing) + 2).double() * spacing
        envelopes = self.potential_scale * (-(((times - knots[:, None]) / spacing) ** 2) / 2).exp()
        angle = 2 * math.pi * times / self.period
        return torch.cat([envelopes * angle.cos(), envelopes * angle.sin()])

    def _iterate_blocks(self, parameters: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield time indices (D, L), electron phasors (D, energy_count, L) and XUV spectra (D, L)."""
        _, _, energy_offset, infrared = split_parameters(parameters)
        detuning = self.detuning + self.energy_offset_scale * energy_offset
        phasors = simulator.compute_electron_phasors(
            (infrared @ self.infrared_basis)[None], self.times, self.time_step, self.energies, detuning[None]
        )
        windows = phasors[0].to(torch.complex64).unfold(1, self.window_length, 1).transpose(0, 1)
        spectra = self.xuv.compute_spectrum(parameters) * self.shift_phasors
        block_size = max(1, _MAX_BLOCK_VALUE_COUNT // windows[0].numel())
        for starts, block in zip(
            self.window_starts.split(block_size), spectra.split(block_size), strict=True
        ):
            yield starts[:, None] + torch.arange(self.window_length), windows[starts], block

    def compute_trace(self, parameters: Tensor) -> Tensor:
        """Return the detected yield, (delay_count, row_count)."""
        amplitudes = [
            (phasors @ simulator.compute_envelope(spectra).to(torch.complex64)[..., None])[..., 0]
            for _, phasors, spectra in self._iterate_blocks(parameters)
        ]
        return (torch.cat(amplitudes).abs().square() @ self.response.T).double()

    def compute_jacobian(self, parameters: Tensor) -> Tensor:
        """Return the derivatives of `compute_trace`, (delay_count, row_count, parameter_count)."""
        potential = split_parameters(parameters).infrared @ self.infrared_basis
        # The derivative of the electron's phase is momentum · displacement + other_phase.
        ponderomotive_basis = simulator.integrate_over_time(potential * self.infrared_basis, self.time_step)
        other_phases = torch.cat([self.energy_offset_scale * self.times[None], ponderomotive_basis])
        displacements = torch.cat([torch.zeros_like(self.times[None]), self.displacement_basis])
        phase_terms = torch.cat([displacements, other_phases]).T
        momentum = (2 * self.energies).sqrt().float()[:, None]
        blocks = []
        for indices, phasors, spectra in self._iterate_blocks(parameters):
            spectra = torch.cat([spectra[:, None], spectra[:, None] * self.xuv.basis], 1)
            envelopes = simulator.compute_envelope(spectra).to(torch.complex64)
            amplitudes = phasors @ envelopes.mT  # the amplitude, and then its derivatives
            conjugate = amplitudes[..., :1].conj()
            xuv_derivatives = 2 * (conjugate * amplitudes[..., 1:]).real
            grad_phase = -2 * (phasors * envelopes[:, :1]).mul_(conjugate).imag
            # A constant phase has no effect, and subtracting it avoids cancellation in float32.
            local_terms = (
                phase_terms[indices] - phase_terms[indices[:, self.window_length // 2, None]]
            ).float()
            displacement_terms, other_terms = (grad_phase @ local_terms).chunk(2, -1)
            derivatives = torch.cat([xuv_derivatives, momentum * displacement_terms + other_terms], -1)
            blocks.append(self.response @ derivatives)
        return torch.cat(blocks)
