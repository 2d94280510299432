"""The experiment file, and the datasets that are simulated for it."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sinbasis import InputError, runs, tasks
from sinbasis.config import Config
from sinbasis.data import synthetic
from sinbasis.data.experiment_file import EV_NANOMETERS, embed_experiment, load_experiment
from sinbasis.streaking import EV, sampling
from sinbasis.streaking.experiment import Experiment

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "docs/streaking"
PHOTON_ENERGIES = np.linspace(70, 210, 141)
INTENSITIES = np.exp(-4 * np.log(2) * ((PHOTON_ENERGIES - 140) / 30) ** 2)


def load_text(directory, text, size=None):
    (directory / "experiment.yaml").write_text(text, "utf-8")
    return load_experiment(str(directory / "experiment.yaml"), size)


def load_spectrum(directory, axis, intensities, text="xuv_spectrum: spectrum.txt"):
    np.savetxt(directory / "spectrum.txt", np.stack([axis, intensities], 1))
    return load_text(directory, text)


def load_streaking_task(**options):
    return tasks.load_task(Config.from_options({"model": "cnn", "data": "streaking", "out": "run"} | options))


@pytest.mark.parametrize(
    "text",
    [
        "gas: He",
        "Ionisation potential: 24.587 eV",
        "infrared_wavelength: 1680nm",
        "infrared-wavelength: 1.68 µm",
        "infrared_intensity: [0.2, 1.2 TW/cm²]",
        "infrared_intensity: [2e15 W/m^2, 1.2E+12]",
        "infrared_intensity: [2×10¹¹, 1.2 x 10^12 W/cm2]",
        "max_dispersion: [3600 as², 1.3e-4, 4e6 as^4, 2e-7 fs^5]",
        "energy_range:\n  - 0.055 keV\n  - 175\ndelay_offset:",
    ],
)
def test_load_experiment_with_default_in_other_notation_equals_default(tmp_path, text):
    assert load_text(tmp_path, text) == Experiment()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a mapping"),
        ("gas: [", "expected the node content"),
        ("gas: neon\ngas: argon", "gas is set twice"),
        ("gas: neon\nGas: argon", "sets gas twice"),
        ("wavelength: 1.8", "unknown key 'wavelength'; the closest match is infrared_wavelength"),
        ("gas: air", "gas must be one of helium"),
        ("gas: neon\nionization_potential: 21", "gas determines ionization_potential"),
        ("ionization_potential: 0.79", "must be from 2 to 2000 eV"),
        ("infrared_wavelength: 800", "got 800 μm. If it has another unit, write it, as in `800 nm`"),
        ("infrared_wavelength: 1,8", "the decimal mark is a point"),
        ("infrared_wavelength: 1.8 fs", "has the unit 'fs'"),
        ("infrared_intensity: 1.5", "as in `1.5 GW/cm"),
        ("infrared_duration: [16, 11]", "ascending"),
        ("infrared_duration: .nan", "must be a number"),
        ("energy_range: 100", "LOW below HIGH"),
        ("energy_range: [50, 350, 128]", r"must be \[LOW, HIGH\]"),
        ("energy_range: [140, 300]", "holds 5% of the electrons.*kinetic energy"),
        (
            "energy_range: [0, 3000]",
            "would alias the XUV line of 32 eV; set energy_points, or --size, to.* 283",
        ),
        ("energy_resolution: 50", "exceeds the XUV bandwidth"),
        ("delay_range: [-14000, 14000]", "as in `-14000 as`"),
        ("delay_range: [-0.014, 0.014]", "must span 1 to 64 infrared periods"),
        ("delay_range: [100, 128]", "must contain the peak of the infrared pulse"),
        ("delay_range: [-14, 14]\ndelay_points: 16", "alias the infrared period of 5.6 fs.* at least 21"),
        ("xuv_center: [100, 180]", "the pulses must overlap"),
        ("max_dispersion: [3600, 0, 0, 0]", r"write `3600 as\^2`"),
        ("max_dispersion: [0, 0, 0, 0]", "a limit above 0"),
        ("energy_range: [0, 5000]\nenergy_points: 1024", "their product is limited"),
        ("xuv_spectrum: missing.csv", "missing.csv, which is not a file"),
        ("xuv_spectrum: a.csv\nxuv_center: 100", "xuv_spectrum determines xuv_center"),
        ("xuv_spectrum: {energies: [1, a], intensities: [1, 2]}", "lists of numbers"),
    ],
)
def test_load_experiment_with_invalid_text_names_file_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"(?s)experiment.yaml: .*{message}"):
        load_text(tmp_path, text)


def test_load_experiment_with_size_checks_that_size(tmp_path):
    with pytest.raises(InputError, match=r"12 points .* would alias"):
        load_text(tmp_path, "gas: neon", size=[12])


def test_embed_experiment_with_other_data_raises():
    with pytest.raises(InputError, match="--experiment is for --data streaking, not fringes"):
        embed_experiment({"data": "fringes", "experiment": {"gas": "neon"}})


def test_spectrum_in_nanometers_matches_spectrum_in_electronvolts(tmp_path):
    wavelengths, text = EV_NANOMETERS / PHOTON_ENERGIES, "xuv_spectrum: {file: spectrum.txt, unit: nm}"
    for experiment in (
        load_spectrum(tmp_path, PHOTON_ENERGIES, INTENSITIES),
        load_spectrum(tmp_path, wavelengths, INTENSITIES / wavelengths**2, text),
    ):
        assert experiment.xuv_center + experiment.xuv_bandwidth == pytest.approx((140, 140, 30, 30), abs=0.01)


@pytest.mark.parametrize(
    ("axis", "intensities", "message"),
    [
        (EV_NANOMETERS / PHOTON_ENERGIES, INTENSITIES, "for wavelengths, set `unit: nm`"),
        (PHOTON_ENERGIES, INTENSITIES + 0.5, "subtract its baseline"),
        (PHOTON_ENERGIES, 10 * np.log10(INTENSITIES), "on a linear scale"),
        (PHOTON_ENERGIES, 1.0 * (INTENSITIES == 1), "a peak of only 1 points"),
    ],
)
def test_spectrum_with_invalid_values_names_cause(tmp_path, axis, intensities, message):
    with pytest.raises(InputError, match=message):
        load_spectrum(tmp_path, axis, intensities)


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), noise=st.sampled_from([0, 1e-3, 0.02]))
def test_experiment_with_noisy_spectrum_survives_json(seed, noise):
    intensities = INTENSITIES + np.random.default_rng(seed).normal(0, noise, len(INTENSITIES))
    intensities[0] += seed % 2 * 0.01  # an isolated count at the edge
    experiment = load_experiment({"xuv_spectrum": {"energies": PHOTON_ENERGIES, "intensities": intensities}})
    assert experiment.xuv_bandwidth[0] == pytest.approx(30, rel=0.1)
    restored = load_experiment(json.loads(json.dumps(experiment.to_json())))
    assert (restored, restored.compute_digest()) == (experiment, experiment.compute_digest())


def test_experiment_digest_is_stable():
    """Runs store sample names that contain the digest, and could not resume if it changed."""
    assert load_experiment({"gas": "neon"}).compute_digest() == "7551071f706940d8"


def test_default_dataset_has_samples_and_axes_of_released_run():
    run_config = runs.read_config(Path(__file__).parent / "format-2/sin-cnn")
    task = load_streaking_task(samples=10, size=12)
    assert list(task.get_records()) == [f"streaking-1-12x12:{number}" for number in range(1, 11)]
    target_scale = task.resolve_settings()["target_scale"]
    assert target_scale["mean"] == pytest.approx(run_config["target_scale"]["mean"], abs=1e-5)
    assert run_config["preprocessing"]["axes"] == [
        {"start": 55, "stop": 175, "points": 12, "max_step": 20},
        pytest.approx({"start": -55 / 6, "stop": 55 / 6, "points": 12, "max_step": 10 / 3}),
    ]


def test_datasets_of_two_spectra_share_no_cache_or_sample_name(tmp_path):
    directory = shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "example")
    options = {"experiment": directory / "experiment.yaml", "samples": 10, "size": 32}
    first = load_streaking_task(**options)
    np.savetxt(directory / "spectrum.csv", np.stack([PHOTON_ENERGIES + 60, INTENSITIES], 1))
    second = load_streaking_task(**options)
    assert first.get_records().keys().isdisjoint(second.get_records())
    assert not torch.equal(first.dataset.samples[:][0], second.dataset.samples[:][0])


def test_simulated_trace_with_weak_field_equals_blurred_spectrum_minus_ionization_potential():
    options = {"gas": "argon", "energy_resolution": 15, "xuv_center": 140, "xuv_bandwidth": 20}
    experiment = load_experiment(options | {"infrared_intensity": 1e8, "delay_points": 16})
    (trace,) = sampling.simulate_traces(experiment, sampling.draw_pulses(experiment, 1, torch.Generator()))
    expected = np.exp(-4 * np.log(2) * ((experiment.energies - 140 + 15.76) / 25) ** 2)
    assert np.abs(trace.mean(1).numpy() - expected).max() < 1e-3


def test_simulated_trace_with_delay_offset_is_shifted_by_it():
    experiment = load_experiment({"delay_range": [-5, 15], "delay_points": 21, "energy_points": 32})
    pulses = sampling.draw_pulses(experiment, 1, torch.Generator())
    shifted = dataclasses.replace(experiment, delay_range=(-2, 18), delay_offset=(3, 3))
    actual = sampling.simulate_traces(shifted, sampling.draw_pulses(shifted, 1, torch.Generator()))
    assert (actual - sampling.simulate_traces(experiment, pulses)).abs().max() < 1e-3
    assert pulses.xuv.center / EV == pytest.approx(140, abs=2)


@pytest.mark.parametrize("rate", [0, 1e-3, 0.5, 9.9, 10.1, 300, 1e5])
def test_poisson_quantiles_match_scipy(rate):
    probabilities = (torch.arange(2000) + 0.5) / 2000
    actual = sampling.compute_poisson_quantiles(torch.full_like(probabilities, rate), probabilities).numpy()
    errors = np.abs(actual - scipy.stats.poisson.ppf(probabilities, rate))
    assert errors.max() <= 1
    assert errors.mean() < 0.01


@pytest.mark.parametrize("peak_count", [150, 30_000, 1e6])
def test_simulated_counts_at_limit_of_dtype_do_not_overflow(peak_count):
    experiment = load_experiment({"peak_counts": peak_count}, [16])
    pulses = sampling.draw_pulses(experiment, 1, generator := torch.Generator())
    counts = sampling.simulate_counts(experiment, pulses, generator)
    rates = sampling.simulate_traces(experiment, pulses) * peak_count
    assert ((counts - rates).abs() < 6 * rates.sqrt() + 1).all()


def assert_same_dataset_to_rounding(expected, actual):
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    assert actual.get_records() == expected.get_records()
    differences = (actual.dataset.samples[:][0] - expected.dataset.samples[:][0]).abs()
    assert differences.max() <= 1
    assert differences.mean() < 0.01


def test_dataset_with_rounding_errors_in_traces_keeps_fingerprint_and_noise(tmp_path, monkeypatch):
    options = {"experiment": {"gas": "neon"}, "samples": 16, "size": 32}
    expected, simulate_traces = load_streaking_task(**options), sampling.simulate_traces
    monkeypatch.setenv("SINBASIS_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(sampling, "simulate_traces", lambda *arguments: simulate_traces(*arguments) * 1.00003)
    assert_same_dataset_to_rounding(expected, load_streaking_task(**options))


@pytest.mark.gpu
def test_dataset_on_gpu_matches_cpu(tmp_path, monkeypatch):
    options = {"experiment": EXAMPLE_DIRECTORY / "experiment.yaml", "samples": 32}
    expected = load_streaking_task(**options, device="cpu")
    monkeypatch.setenv("SINBASIS_CACHE", str(tmp_path / "other"))
    assert_same_dataset_to_rounding(expected, load_streaking_task(**options, device="cuda"))


@pytest.mark.parametrize(
    ("device", "has_gpu", "expected"),
    [(None, True, "cuda"), ("cuda", True, "cuda"), ("cpu", True, "cpu"), ("cuda", False, "cpu")],
)
def test_simulation_uses_training_device_if_available(monkeypatch, device, has_gpu, expected):
    devices, simulate_counts = set(), sampling.simulate_counts

    def record_device(experiment, pulses, generator, device):
        devices.add(device)
        return simulate_counts(experiment, pulses, generator)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(sampling, "simulate_counts", record_device)
    synthetic.simulate_dataset(Config(data="streaking", samples=10, size=[4], device=device))
    assert devices == {expected}
