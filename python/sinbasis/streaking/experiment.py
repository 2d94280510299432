"""The apparatus and the pulses of a streaking experiment, and the grids that simulate it."""

import dataclasses
import functools
import hashlib
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .. import InputError
from . import simulator
from .simulator import EV, FS, LIGHT_SPEED, MICRON, W_PER_CM2, Infrared, MeasuredXuv, Xuv
from .spectrum import FWHM_PER_STD, Spectrum

type Range = tuple[float, float]

# Runs without an experiment, in every format, were simulated with the defaults, so they must not change.
DEFAULT_ENERGY_RANGE, DEFAULT_DELAY_SPAN = (55, 175), 20  # in eV and in fs
DEFAULT_BANDWIDTH = 35  # in eV
DEFAULT_MAX_DISPERSION = (3.6e-3, 1.3e-4, 4e-6, 2e-7)  # of orders 2 to 5, in fs² to fs⁵
PHASE_POINT_COUNT = 32

MIN_DELAYS_PER_PERIOD, MIN_ENERGIES_PER_BANDWIDTH = 4, 3
MAX_PERIOD_COUNT = 64  # in the delay range
MAX_GRID_POINT_COUNT = 1 << 22  # energies times time steps, for one trace
MIN_DETECTED_FRACTION = 0.9  # of the unstreaked electrons
_TIME_STEPS_PER_PERIOD = 64


def compute_max_step(span: float, point_count: int) -> float:
    """Return the largest accepted step of a measured axis. A longer delay step misses the infrared cycles."""
    return span * max(1 / 12, 2 / point_count)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The field names are keys of the experiment file and of config.json.

    Energies are in eV, times in fs, wavelengths in µm and intensities in W/cm². A simulated trace draws a
    value from each `Range` other than those of the axes.
    """

    energy_range: Range = DEFAULT_ENERGY_RANGE
    energy_points: int = 128
    energy_resolution: float = 0
    delay_range: Range | None = None  # None: the centers of equal intervals that cover `DEFAULT_DELAY_SPAN`
    delay_points: int = 128
    delay_offset: Range = (0, 0)
    ionization_potential: float = 24.587
    infrared_wavelength: Range = (1.68, 1.68)
    infrared_intensity: Range = (2e11, 1.2e12)
    infrared_duration: Range = (11, 16)
    xuv_center: Range = (138, 142)  # With `xuv_spectrum`, this and `xuv_bandwidth` are derived from it.
    xuv_bandwidth: Range = (32, 38)
    xuv_spectrum: Spectrum | None = None
    max_dispersion: tuple[float, ...] = DEFAULT_MAX_DISPERSION
    peak_counts: Range = (10, 100)

    def resize(self, size: Sequence[int]) -> Self:
        """Return the experiment with `size[0]` energies and `size[-1]` delays."""
        if (size[0], size[-1]) == (self.energy_points, self.delay_points):
            return self  # which keeps the cached properties
        return dataclasses.replace(self, energy_points=size[0], delay_points=size[-1])

    @functools.cached_property
    def is_default(self) -> bool:
        """Whether only the point counts differ from the defaults."""
        return self == Experiment(energy_points=self.energy_points, delay_points=self.delay_points)

    def to_json(self) -> dict[str, Any]:
        """Serialize every value, in the keys of the experiment file."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.xuv_spectrum:
            fields |= {"xuv_spectrum": self.xuv_spectrum._asdict(), "xuv_center": None, "xuv_bandwidth": None}
        return json.loads(json.dumps(fields), parse_int=float) | {
            "energy_points": self.energy_points,
            "delay_points": self.delay_points,
        }

    def compute_digest(self) -> str:
        """Return a hash of `to_json`. Sample names contain it, so it must not change."""
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()[:16]

    @property
    def energies(self) -> np.ndarray:
        """The kinetic energy of each row."""
        return np.linspace(*self.energy_range, self.energy_points)

    @property
    def delay_span(self) -> float:
        """The delay step times the number of delays."""
        if self.delay_range is None:
            return DEFAULT_DELAY_SPAN
        return (self.delay_range[1] - self.delay_range[0]) * self.delay_points / (self.delay_points - 1)

    @property
    def delays(self) -> np.ndarray:
        """The delay of each column."""
        if self.delay_range is None:
            return simulator.compute_delays(DEFAULT_DELAY_SPAN, self.delay_points).double().numpy()
        return np.linspace(*self.delay_range, self.delay_points)

    @property
    def infrared_periods(self) -> Range:
        """The shortest and the longest optical period."""
        low, high = (wavelength * MICRON / LIGHT_SPEED / FS for wavelength in self.infrared_wavelength)
        return low, high

    @property
    def max_steps(self) -> Range:
        """The largest accepted energy step and delay step of a measured trace."""
        energy_step = compute_max_step(self.energy_range[1] - self.energy_range[0], self.energy_points)
        delay_step = compute_max_step(float(np.ptp(self.delays)), self.delay_points)
        if self.is_default:
            return energy_step, delay_step
        return min(energy_step, self._min_line_width / 2), min(delay_step, self.infrared_periods[0] / 3)

    @property
    def _min_line_width(self) -> float:
        return math.hypot(self.xuv_bandwidth[0], self.energy_resolution)

    @property
    def phase_axis(self) -> tuple[float, float, int]:
        """The first and the last photon energy at which the network predicts the phase, and their number."""
        center = statistics.fmean(self.xuv_center)
        radius = 25 * statistics.fmean(self.xuv_bandwidth) / DEFAULT_BANDWIDTH
        return round(center - radius, 2), round(center + radius, 2), PHASE_POINT_COUNT

    @property
    def dispersion_limits(self) -> Tensor:
        """`max_dispersion` in atomic units."""
        return torch.tensor(self.max_dispersion, dtype=torch.float64) * FS ** torch.arange(2, 6).double()

    def make_xuv(self, center: Tensor, bandwidth: Tensor, dispersion: Tensor) -> Xuv | MeasuredXuv:
        """Return pulses with the measured spectrum, or else with a Gaussian one, all in atomic units."""
        if self.xuv_spectrum is None:
            return Xuv(center, bandwidth, dispersion)
        energies, intensities = center.new_tensor(np.array(self.xuv_spectrum))
        return MeasuredXuv(center, bandwidth, dispersion, energies * EV, intensities)

    def make_mean_xuv(self, dispersion: Tensor) -> Xuv | MeasuredXuv:
        """Return a pulse with the mean center and bandwidth for each row of `dispersion`."""
        center, bandwidth = (
            dispersion.new_full([len(dispersion)], statistics.fmean(bounds) * EV)
            for bounds in (self.xuv_center, self.xuv_bandwidth)
        )
        return self.make_xuv(center, bandwidth, dispersion)

    def _estimate_pulse_window(self) -> float:
        """Return a time window for the pulses in atomic units, with room for the satellites of a spectrum."""
        window = simulator.DEFAULT_PULSE_WINDOW * DEFAULT_BANDWIDTH / self.xuv_bandwidth[0]
        if self.xuv_spectrum is None:
            return window
        xuv, time_count = self.make_mean_xuv(torch.zeros(1, 1).double()), 1 << 14
        time_step = 64 * window / time_count
        omega = xuv.center[:, None] + simulator.compute_omega_offsets(time_count, time_step, xuv.center)
        intensity = simulator.compute_envelope(xuv.compute_intensity(omega).sqrt())[0].abs() ** 2
        # The noise of a measured spectrum spreads over all times, but stays far below this threshold.
        (indices,) = torch.where(intensity > 2e-3 * intensity.max())
        return max(window, 3 * (indices[-1] - indices[0]).item() * time_step)

    @functools.cached_property
    def time_grid(self) -> tuple[float, float]:
        """A `pulse_window` and a `max_time_step` that suit the extremes of every range, in atomic units."""
        if self.is_default:
            return simulator.DEFAULT_PULSE_WINDOW, simulator.DEFAULT_TIME_STEP
        extremes = torch.tensor([self.xuv_center, self.xuv_bandwidth], dtype=torch.float64) * EV
        center, bandwidth = torch.cartesian_prod(*extremes).T
        infrared = Infrared(
            intensity=center.new_tensor([self.infrared_intensity[1] * W_PER_CM2]),
            wavelength=center.new_tensor([self.infrared_wavelength[1] * MICRON]),
            duration=center.new_tensor([self.infrared_duration[1] * FS]),
            phase=center.new_zeros(1),
        )
        return simulator.choose_time_grid(
            self.make_xuv(center, bandwidth, self.dispersion_limits.expand(len(center), -1)),
            infrared.potential,
            center.new_tensor(self._extend_by_resolution(*self.energy_range)) * EV,
            self.delay_span * FS,
            self.ionization_potential * EV,
            self._estimate_pulse_window(),
            self.infrared_periods[0] * FS / _TIME_STEPS_PER_PERIOD,
        )

    def _extend_by_resolution(self, low: float, high: float) -> Range:
        margin = 4 * self.energy_resolution / FWHM_PER_STD
        return max(0, low - margin), high + margin

    def _make_simulated_energies(self, low: float, high: float) -> np.ndarray:
        """Return uniform energies that resolve every spectral feature of a pulse in the time window."""
        low, high = self._extend_by_resolution(low, high)
        step = 2 * math.pi / self.time_grid[0] / EV
        return np.linspace(low, high, max(4, math.ceil((high - low) / step) + 1))

    def make_detector_response(self, energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the energies to simulate, and the matrix from their yields to those detected at `energies`.

        The matrix convolves a cubic spline with the Gaussian of `energy_resolution`. A sampled Gaussian would
        need a simulated step below the resolution, however smooth the trace is.
        """
        from scipy.interpolate import CubicSpline

        simulated = self._make_simulated_energies(energies[0], energies[-1])
        spline = CubicSpline(simulated, np.eye(len(simulated)))
        std = self.energy_resolution / FWHM_PER_STD
        node_count = 17 + 2 * math.ceil(8 * std / (simulated[1] - simulated[0])) if std else 1
        nodes = np.linspace(-4, 4, node_count)
        weights = np.exp(-(nodes**2) / 2)
        response = np.zeros((len(energies), len(simulated)))
        for node, weight in zip(nodes, weights / weights.sum(), strict=True):
            response += weight * spline((energies + std * node).clip(simulated[0], simulated[-1]))
        return simulated, response

    def check_consistency(self) -> None:
        """Raise `InputError` if the values contradict each other, or if an axis would alias."""
        if not self.is_default:  # The default experiment has always accepted any size.
            self._check_spectrum()
            self._check_axes()
            self._check_grid_size()

    def _check_spectrum(self) -> None:
        (min_center, max_center), (min_bandwidth, max_bandwidth) = self.xuv_center, self.xuv_bandwidth
        if max_center - min_center > min_bandwidth:
            raise InputError(
                f"xuv_center spans {max_center - min_center:g} eV, which exceeds the smallest xuv_bandwidth, "
                f"{min_bandwidth:g} eV; the pulses must overlap, because they share one phase axis"
            )
        xuv = self.make_mean_xuv(torch.zeros(1, 1).double())
        omega = xuv.center + xuv.bandwidth * torch.linspace(-4, 4, 4097)
        intensity, energies = xuv.compute_intensity(omega)[0], omega / EV - self.ionization_potential
        low, high = self.energy_range
        fraction = (intensity[(energies >= low) & (energies <= high)].sum() / intensity.sum()).item()
        if not fraction >= MIN_DETECTED_FRACTION:
            source = "xuv_spectrum" if self.xuv_spectrum else "xuv_center"
            center = statistics.fmean(self.xuv_center)
            unit_hint = "; for wavelengths, set `unit: nm`" if self.xuv_spectrum else ""
            raise InputError(
                f"energy_range, {low:g} to {high:g} eV, holds {fraction:.0%} of the electrons, and must hold "
                f"{MIN_DETECTED_FRACTION:.0%}: {source} is centered at {center:.4g} eV, so the electrons are "
                f"at {center - self.ionization_potential:.4g} eV. energy_range is kinetic energy, and "
                f"{source} is photon energy{unit_hint}"
            )
        radius, period = max_bandwidth * EV * FS / 2, self.infrared_periods[1]
        for order, limit in enumerate(self.max_dispersion, 2):
            if (group_delay := limit * radius ** (order - 1) / math.factorial(order - 1)) > period:
                raise InputError(
                    f"max_dispersion of order {order}, {limit:g} fs^{order}, delays the edge of the spectrum "
                    f"by {group_delay:.3g} fs, which exceeds the infrared period, {period:.3g} fs; "
                    f"lower it or, if it is in attoseconds, write `{limit:g} as^{order}`"
                )

    def _check_axes(self) -> None:
        (min_period, max_period), span = self.infrared_periods, float(np.ptp(self.delays))
        if not max_period <= span <= MAX_PERIOD_COUNT * min_period:
            raise InputError(
                f"delay_range spans {span:.4g} fs, and must span 1 to {MAX_PERIOD_COUNT} infrared periods of "
                f"{min_period:.3g} fs; check the units of delay_range and infrared_wavelength"
            )
        if not self.delays[0] <= self.delay_offset[0] <= self.delay_offset[1] <= self.delays[-1]:
            raise InputError(
                f"delay_range, {self.delays[0]:.4g} to {self.delays[-1]:.4g} fs, must contain the peak of "
                f"the infrared pulse, which is at delay_offset, {list(self.delay_offset)} fs"
            )
        if self.energy_resolution > self.xuv_bandwidth[0]:
            raise InputError(
                f"energy_resolution, {self.energy_resolution:g} eV, exceeds the XUV bandwidth, "
                f"{self.xuv_bandwidth[0]:.3g} eV; check its unit"
            )
        energy_span = self.energy_range[1] - self.energy_range[0]
        for name, axis_span, unit, feature_name, feature_width, min_count in (
            ("delay_points", span, "fs", "infrared period", min_period, MIN_DELAYS_PER_PERIOD),
            (
                "energy_points",
                energy_span,
                "eV",
                "XUV line",
                self._min_line_width,
                MIN_ENERGIES_PER_BANDWIDTH,
            ),
        ):
            point_count = getattr(self, name)
            if point_count < (required_count := math.ceil(min_count * axis_span / feature_width) + 1):
                raise InputError(
                    f"{point_count} points over {axis_span:.4g} {unit} would alias the {feature_name} of "
                    f"{feature_width:.3g} {unit}; set {name}, or --size, to at least {required_count}"
                )

    def _check_grid_size(self) -> None:
        hint = "narrow energy_range or delay_range, or lower max_dispersion or infrared_intensity"
        try:
            pulse_window, time_step = self.time_grid
        except ValueError:
            raise InputError(f"a trace needs over {simulator.MAX_TIME_COUNT:,} time steps; {hint}") from None
        time_count = math.ceil((self.delay_span * FS + pulse_window) / time_step)
        energy_count = max(self.energy_points, len(self._make_simulated_energies(*self.energy_range)))
        if energy_count * time_count > MAX_GRID_POINT_COUNT:
            raise InputError(
                f"a trace needs {energy_count:,} energies and {time_count:,} time steps not to alias, and "
                f"their product is limited to {MAX_GRID_POINT_COUNT:,}; {hint}"
            )
