"""The physics of the streaking simulator."""

import math

import pytest
import torch

from sinbasis.streaking import (
    EV,
    FS,
    HELIUM_IONIZATION_ENERGY,
    MICRON,
    W_PER_CM2,
    Infrared,
    Xuv,
    compute_delays,
    simulator,
    trace,
)
from sinbasis.streaking.experiment import DEFAULT_MAX_DISPERSION

ENERGIES = torch.linspace(40, 190, 151, dtype=torch.float64) * EV


def make_xuv(bandwidth=35.0, chirp=0.0, third_order_dispersion=0.0, center=140.0):
    values = [center * EV], [bandwidth * EV], [[chirp * FS**2, third_order_dispersion * FS**3]]
    return Xuv(*(torch.tensor(value, dtype=torch.float64) for value in values))


def make_infrared(intensity=1e12):
    values = intensity * W_PER_CM2, 1.68 * MICRON, 13 * FS, 0.7
    return Infrared(*torch.tensor(values, dtype=torch.float64)[:, None])


def compute_energy_moments(xuv):
    """Return the mean and the standard deviation of the electron energy at each of 64 delays."""
    (image,) = trace(xuv, make_infrared().potential, ENERGIES, 20 * FS, 64)
    weights = image / image.sum(0)
    mean = ENERGIES @ weights
    return mean, ((ENERGIES[:, None] - mean) ** 2 * weights).sum(0).sqrt()


@pytest.mark.parametrize("delay_count", [1, 7, 128])
def test_trace_without_infrared_field_equals_shifted_xuv_spectrum(delay_count):
    xuv = make_xuv(chirp=3e-3, third_order_dispersion=1e-4)
    actual = trace(xuv, make_infrared(0).potential, ENERGIES, 20 * FS, delay_count)
    expected = xuv.compute_intensity(ENERGIES + HELIUM_IONIZATION_ENERGY)[..., None]
    assert (actual - expected).abs().max() < 1e-4


def test_trace_with_short_pulse_shifts_mean_energy_by_minus_p_times_a():
    mean_energy, _ = compute_energy_moments(make_xuv(20))
    potential = make_infrared().potential(compute_delays(20 * FS, 64))[0]
    field_free_energy = 140 * EV - HELIUM_IONIZATION_ENERGY
    energy_shift = math.sqrt(2 * field_free_energy) * potential
    max_shift = energy_shift.abs().max()
    assert max_shift > 14 * EV
    expected = field_free_energy - energy_shift
    assert (mean_energy - expected).abs().max() < 0.05 * max_shift  # The residual is A²/2.
    assert (mean_energy - (expected + potential**2 / 2)).abs().max() < 0.005 * max_shift


@pytest.mark.parametrize("sign", [1, -1])
def test_trace_with_chirp_narrows_one_slope_and_widens_the_other(sign):
    mean_energy, unchirped_std = compute_energy_moments(make_xuv())
    _, chirped_std = compute_energy_moments(make_xuv(chirp=sign * 3e-3))
    # With a positive chirp the fast electrons are emitted last, and a rising slope accelerates them further.
    slope = sign * torch.gradient(mean_energy)[0]
    assert (chirped_std / unchirped_std)[slope.argmax()] > 1.04
    assert (chirped_std / unchirped_std)[slope.argmin()] < 0.96


def test_trace_with_dispersion_matches_direct_quadrature():
    xuv, infrared = make_xuv(chirp=2e-3, third_order_dispersion=-1e-4), make_infrared()
    energies = ENERGIES[40:120:20]
    t = torch.linspace(-1.5 * FS, 1.5 * FS, 3001, dtype=torch.float64)
    omega = torch.linspace(40 * EV, 240 * EV, 801, dtype=torch.float64)
    spectrum = torch.polar(xuv.compute_intensity(omega).sqrt(), xuv.compute_phase(omega))[0]
    xuv_field = torch.trapezoid(spectrum * (-1j * omega * t[:, None]).exp(), omega) / (2 * math.pi)
    expected_columns = []
    for delay in compute_delays(20 * FS, 5):
        potential = infrared.potential(t + delay)
        phase_derivative = (2 * energies[:, None]).sqrt() * potential + potential**2 / 2
        volkov_phase = torch.cumulative_trapezoid(phase_derivative.flip(1), dx=float(t[1] - t[0])).flip(1)
        phase = (energies[:, None] + HELIUM_IONIZATION_ENERGY) * t[:-1] - volkov_phase
        integrand = xuv_field[:-1] * (1j * phase).exp()
        expected_columns.append(torch.trapezoid(integrand, t[:-1]).abs() ** 2)
    actual = trace(xuv, infrared.potential, energies, 20 * FS, 5)[0]
    assert (actual - torch.stack(expected_columns, 1)).abs().max() < 1e-4


@pytest.mark.parametrize("max_time_step", [0.022 * FS, FS])
@pytest.mark.parametrize(("center", "bandwidth"), [(140, 35), (300, 150), (700, 20), (60, 3)])
def test_trace_over_wide_energy_range_has_no_alias(center, bandwidth, max_time_step):
    xuv, energies = make_xuv(bandwidth, center=center), torch.linspace(0, 900, 301, dtype=torch.float64) * EV
    actual = trace(xuv, make_infrared(0).potential, energies, 4 * FS, 2, max_time_step=max_time_step)
    expected = xuv.compute_intensity(energies + HELIUM_IONIZATION_ENERGY)[..., None]
    assert (actual - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("xuv", "intensity"),
    [
        (make_xuv(), 1e14),
        (make_xuv(chirp=0.05), 1e12),
        (make_xuv(third_order_dispersion=-2e-3), 1e12),
        (make_xuv(bandwidth=0.8), 1e12),
    ],
    ids=["large shift", "chirp", "third order", "narrow bandwidth"],
)
def test_trace_with_strong_field_or_long_pulse_matches_fine_and_wide_grid(xuv, intensity):
    arguments = xuv, make_infrared(intensity).potential, ENERGIES[::3], 8 * FS, 3
    expected = trace(*arguments, pulse_window=50 * FS, max_time_step=0.004 * FS)
    assert (trace(*arguments) - expected).abs().max() < 1e-3 * expected.max()


def test_time_grid_at_extremes_of_simulated_dataset_is_unchanged():
    """Runs are evaluated on regenerated samples, which another grid would change."""
    center, bandwidth = torch.cartesian_prod(torch.tensor([138.0, 142.0]), torch.tensor([32.0, 38.0])).T * EV
    dispersion = torch.tensor(DEFAULT_MAX_DISPERSION) * FS ** torch.arange(2, 6)
    xuv, grid = Xuv(center, bandwidth, dispersion.expand(4, 4)), (3 * FS, 0.022 * FS)
    potential = make_infrared(1.2e12)._replace(phase=torch.zeros(1)).potential
    arguments = xuv, potential, torch.tensor([55.0, 175.0]) * EV, 20 * FS, HELIUM_IONIZATION_ENERGY
    assert simulator.choose_time_grid(*arguments, *grid) == grid


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"energies": -ENERGIES}, "energies must not be negative"),
        ({"xuv": make_xuv(bandwidth=0)}, r"xuv\.bandwidth must be positive; got 0"),
        ({"xuv": make_xuv(chirp=1e4)}, "the limit is 1,048,576 steps"),
        ({"potential": make_infrared(math.nan).potential}, "every argument is finite"),
        ({"max_time_step": 0}, "max_time_step must be positive"),
    ],
)
def test_trace_with_invalid_argument_names_cause(arguments, message):
    defaults = {"xuv": make_xuv(), "potential": make_infrared().potential, "energies": ENERGIES}
    with pytest.raises(ValueError, match=message):
        trace(**defaults | arguments, delay_range=20 * FS, delay_count=4)


def test_trace_for_all_pulse_parameters_passes_gradcheck():
    def compute_trace(center, bandwidth, dispersion, intensity, wavelength, duration, phase):
        infrared = Infrared(intensity, wavelength, duration, phase)
        return trace(Xuv(center, bandwidth, dispersion), infrared.potential, ENERGIES[60:100:15], 4 * FS, 2)

    parameters = [tensor.clone().requires_grad_() for tensor in (*make_xuv(chirp=2e-3), *make_infrared())]
    assert torch.autograd.gradcheck(compute_trace, parameters, eps=1e-8, atol=1e-5)


def test_observable_phase_with_dispersion_has_no_constant_or_linear_term():
    xuv = make_xuv(chirp=3e-3, third_order_dispersion=1e-4)
    omega = torch.linspace(115, 165, 32, dtype=torch.float64) * EV
    phase, weights = xuv.compute_observable_phase(omega), xuv.compute_intensity(omega)
    assert abs((weights * phase).sum()) + abs((weights * phase * omega).sum()) < 1e-10
    assert (phase - xuv.compute_phase(omega)).diff(n=2).abs().max() < 1e-10


def test_trace_with_tabulated_gaussian_matches_gaussian():
    xuv = make_xuv(chirp=2e-3, third_order_dispersion=-1e-4)
    photon_energies = (50 + 180 * torch.linspace(0, 1, 2001, dtype=torch.float64) ** 1.2) * EV
    measured = simulator.MeasuredXuv(*xuv, photon_energies, xuv.compute_intensity(photon_energies)[0])
    arguments = make_infrared().potential, ENERGIES[::3], 20 * FS, 9
    assert (trace(measured, *arguments) - trace(xuv, *arguments)).abs().max() < 1e-3
