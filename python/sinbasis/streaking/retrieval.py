"""Retrieves a pulse from a measured trace, by Levenberg–Marquardt iterations from a network's answer."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .experiment import Experiment
from .pulse import Pulse, characterize_pulse, fit_dispersion
from .simulator import EV
from .trace_model import ORDER_COUNT, Parameters, TraceModel, split_parameters

MAX_ROW_COUNT = 256  # Adjacent energies of a finer measurement are averaged.
MAX_ITERATION_COUNT = 50
_CHI_SQUARED_TOLERANCE = 0.05  # An error of one standard deviation in a parameter adds 1 to χ².
_MAX_PHASE_CHI_SQUARED = 25  # Noise exceeds it in four parameters with a probability of 5e-5.
_MAX_DAMPING = 1e6
_MODEL_ACCURACY = 1e-3  # of the peak; the noise level is never taken to be lower
_MIN_RELATIVE_VARIANCE = 0.005  # of the variance near the peak; bounds the weights of empty pixels


class Measurement(NamedTuple):
    """A trace in any unit, on ascending axes that need not be uniform."""

    values: np.ndarray  # (energy_count, delay_count)
    energies: np.ndarray  # kinetic, in eV
    delays: np.ndarray  # in fs

    def estimate_vector_potential(self) -> np.ndarray:
        """Estimate A at each delay from the centroid of its spectrum, which is displaced by −p · A."""
        # Squaring suppresses the background and its noise.
        weights = ((self.values - np.quantile(self.values, 0.25)) / np.ptp(self.values)).clip(0) ** 2
        weights = weights * np.gradient(self.energies)[:, None] + 1e-30
        mean_energy = np.average(self.energies, weights=weights.sum(1)) * EV
        centroids = self.energies @ weights / weights.sum(0) * EV
        is_blank = weights.sum(0) < 1e-3 * weights.sum(0).mean()
        return np.where(is_blank, 0, (mean_energy - centroids) / math.sqrt(2 * max(mean_energy, EV)))


class Retrieval(NamedTuple):
    """A retrieved pulse, and the trace that it implies."""

    pulse: Pulse
    residual: float  # the norm of measured − simulated, over that of the measured trace
    residual_over_noise: float  # about 1 if noise accounts for the residual
    is_consistent: bool  # whether the trace is statistically compatible with the pulse
    measurement: Measurement  # as fitted, with at most `MAX_ROW_COUNT` energies
    simulated: np.ndarray  # on the axes and in the unit of `measurement`
    noise_std: np.ndarray  # of each pixel
    vector_potential: np.ndarray  # at each delay, in atomic units


class _Evaluation(NamedTuple):
    """The model at one parameter vector: prediction = gains · trace + background."""

    parameters: Tensor
    trace: Tensor  # (delay_count, row_count)
    gains: Tensor  # (delay_count, 1), for the unknown scale and for the drift of the XUV flux
    prediction: Tensor
    chi_squared: float  # including the prior


def _estimate_pixel_variances(residual: Tensor) -> Tensor:
    """Estimate the noise of each inner pixel from the second difference along energy.

    A misfit is smooth in energy, so it cancels, whereas the noise of adjacent pixels is independent.
    """
    return residual.diff(n=2).square() / 6


def _fit_noise_variance(data: Tensor, prediction: Tensor) -> Tensor:
    """Return each pixel's variance as a linear function of its expected value: shot noise and a floor."""
    variances, levels = _estimate_pixel_variances(data - prediction), prediction[:, 1:-1]
    is_dark, is_bright = levels <= levels.quantile(0.25), levels >= levels.quantile(0.9)
    dark_variance, bright_variance = variances[is_dark].mean(), variances[is_bright].mean()
    dark_level, bright_level = levels[is_dark].mean(), levels[is_bright].mean()
    slope = (bright_variance - dark_variance).clamp(min=0) / (bright_level - dark_level).clamp(min=1e-9)
    floor = dark_variance + _MIN_RELATIVE_VARIANCE * bright_variance
    return (floor + slope * (prediction - dark_level).clamp(min=0)).clamp(min=_MODEL_ACCURACY**2)


class _Fit:
    """Weighted least squares with a standard normal prior on each parameter.

    The gains and the background are linear, so they are solved for at each evaluation (variable projection).
    """

    def __init__(self, model: TraceModel, data: Tensor, fits_phase: bool) -> None:
        self.model, self.data, self.weights = model, data, torch.ones_like(data)
        self.free_indices = slice(0 if fits_phase else ORDER_COUNT, None)

    def _project_out_gains(self, trace: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residuals and the gains of fitting `trace` to each delay of a batch of `values`."""
        weighted_trace = self.weights * trace
        norms = (weighted_trace * trace).sum(1, keepdim=True).clamp(min=1e-30)
        gains = (weighted_trace * values).sum(-1, keepdim=True) / norms
        return values - gains * trace, gains

    def _project_out_linear_terms(self, trace: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Like `_project_out_gains`, with a constant background in the fit."""
        residuals, gains = self._project_out_gains(trace, values)
        constant, constant_gains = self._project_out_gains(trace, torch.ones_like(trace))
        norm = (self.weights * constant**2).sum().clamp(min=1e-30)
        background = (self.weights * constant * residuals).sum((-2, -1), keepdim=True) / norm
        return residuals - background * constant, gains - background * constant_gains

    def evaluate(self, parameters: Tensor, trace: Tensor | None = None) -> _Evaluation:
        trace = self.model.compute_trace(parameters) if trace is None else trace
        residual, gains = self._project_out_linear_terms(trace, self.data)
        chi_squared = (self.weights * residual**2).sum() + parameters[self.free_indices].square().sum()
        return _Evaluation(parameters, trace, gains, self.data - residual, chi_squared.item())

    def compute_normal_equations(self, current: _Evaluation) -> tuple[Tensor, Tensor]:
        """Return the Gauss–Newton Hessian of χ²/2 in the free parameters, and its negative gradient."""
        jacobian = self.model.compute_jacobian(current.parameters).permute(2, 0, 1)[self.free_indices]
        jacobian, _ = self._project_out_linear_terms(current.trace, jacobian * current.gains)
        jacobian = (jacobian * self.weights.sqrt()).flatten(1)
        residual = ((self.data - current.prediction) * self.weights.sqrt()).flatten()
        hessian = jacobian @ jacobian.T + torch.eye(len(jacobian))
        return hessian, jacobian @ residual - current.parameters[self.free_indices]

    def minimize(self, parameters: Tensor) -> tuple[_Evaluation, Tensor]:
        """Return the optimum near `parameters`, and the Hessian there."""
        current, damping = self.evaluate(parameters), 1e-4
        for _ in range(MAX_ITERATION_COUNT):
            # Weights from the prediction make the fit unbiased, which weights from the counts would not.
            self.weights = 1 / _fit_noise_variance(self.data, current.prediction)
            current = self.evaluate(current.parameters, current.trace)
            hessian, descent = self.compute_normal_equations(current)
            while damping < _MAX_DAMPING:
                step = torch.linalg.solve(hessian + damping * hessian.diag().diag(), descent)
                parameters = current.parameters.clone()
                parameters[self.free_indices] += step
                if (candidate := self.evaluate(parameters)).chi_squared < current.chi_squared:
                    break
                damping *= 10
            else:
                break
            improvement = current.chi_squared - candidate.chi_squared
            current, damping = candidate, max(damping / 10, 1e-9)
            if improvement < _CHI_SQUARED_TOLERANCE:
                break
        return current, hessian

    def estimate_phase_improvement(self, current: _Evaluation) -> float:
        """Return the decrease in χ² that a Gauss–Newton step predicts if the phase is free too."""
        fit = _Fit(self.model, self.data, fits_phase=True)
        fit.weights = self.weights
        hessian, descent = fit.compute_normal_equations(current)
        return (descent @ torch.linalg.solve(hessian, descent)).item()


def _estimate_infrared_coefficients(model: TraceModel, measurement: Measurement) -> Tensor:
    potential = torch.from_numpy(measurement.estimate_vector_potential())
    basis = model.compute_infrared_basis(model.delays)
    ridge = (0.05 * model.potential_scale) ** 2 * torch.eye(len(basis))
    return torch.linalg.solve(basis @ basis.T + ridge, basis @ potential)


def _average_rows(values: np.ndarray) -> np.ndarray:
    """Average equal groups of rows down to at most `MAX_ROW_COUNT`, and drop an incomplete last group."""
    group_size = -(-len(values) // MAX_ROW_COUNT)
    row_count = len(values) // group_size
    return values[: row_count * group_size].reshape(row_count, group_size, *values.shape[1:]).mean(1)


@torch.no_grad()
def retrieve_pulse(
    experiment: Experiment, measurement: Measurement, phase: np.ndarray, refine: bool = True
) -> Retrieval:
    """Fit a trace. The infrared field, the scale, the background and the spectrum's envelope are unknown.

    Args:
        experiment: the apparatus.
        measurement: a trace that is not constant.
        phase: the initial spectral phase, in radians on `experiment.phase_axis`.
        refine: whether to fit the phase too. If not, the fit only determines the other unknowns.

    Returns:
        The pulse, the simulated trace and the residual.

    Example:
        >>> from sinbasis.streaking import sampling
        >>> experiment = Experiment(energy_points=32, delay_points=32)
        >>> pulses = sampling.draw_pulses(experiment, 1, torch.Generator().manual_seed(0))
        >>> values = sampling.simulate_traces(experiment, pulses)[0].numpy()
        >>> measurement = Measurement(values, experiment.energies, experiment.delays)
        >>> retrieval = retrieve_pulse(experiment, measurement, phase=np.zeros(32))
        >>> expected = sampling.compute_target_phase(experiment, pulses.xuv)[0].numpy()
        >>> bool(abs(retrieval.pulse.phase - expected).max() < 0.02), retrieval.residual < 0.01
        (True, True)
    """
    simulated_energies, response = experiment.make_detector_response(measurement.energies)
    values, energies = _average_rows(measurement.values.astype(float)), _average_rows(measurement.energies)
    measurement, scale = Measurement(values, energies, measurement.delays), np.ptp(values)
    model = TraceModel(experiment, simulated_energies, _average_rows(response), measurement.delays)
    data = torch.from_numpy(values.T / scale).contiguous()
    fit = _Fit(model, data, fits_phase=refine)
    initial = Parameters(
        dispersion=fit_dispersion(experiment, phase),
        spectrum=data.new_zeros(2),
        energy_offset=data.new_zeros(1),
        infrared=_estimate_infrared_coefficients(model, measurement),
    )
    optimum, hessian = fit.minimize(torch.cat(initial))

    residual, weights = data - optimum.prediction, fit.weights[:, 1:-1]
    noise = (
        (weights * _estimate_pixel_variances(residual)).sum().clamp(min=weights.sum() * _MODEL_ACCURACY**2)
    )
    residual_over_noise = math.sqrt((weights * residual[:, 1:-1] ** 2).sum() / noise)
    # `noise` is about the number n of noisy pixels, and the ratio has a standard deviation of 0.7 / √n.
    is_consistent = residual_over_noise <= min(1.02 + 3 / math.sqrt(noise), 1.2)
    if not refine:  # A wrong phase can be significant, and yet change the residual by less than that.
        is_consistent &= fit.estimate_phase_improvement(optimum) <= _MAX_PHASE_CHI_SQUARED
    covariance = hessian.inverse() * max(1, residual_over_noise) ** 2 if refine else None
    pulse = characterize_pulse(experiment, optimum.parameters, covariance)
    infrared = split_parameters(optimum.parameters).infrared
    return Retrieval(
        pulse=pulse if refine else pulse._replace(phase=phase),
        residual=(residual.norm() / data.norm()).item(),
        residual_over_noise=residual_over_noise,
        is_consistent=is_consistent,
        measurement=measurement,
        simulated=optimum.prediction.T.numpy() * scale,
        noise_std=fit.weights.rsqrt().T.numpy() * scale,
        vector_potential=(infrared @ model.compute_infrared_basis(model.delays)).numpy(),
    )
