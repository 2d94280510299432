"""The fit of a streaking trace, and `predict` for a run with an experiment."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("lightning")
import sinbasis
from sinbasis import InputError, runs
from sinbasis.cli import main
from sinbasis.commands import train
from sinbasis.data.experiment_file import load_experiment
from sinbasis.streaking import EV, FS, sampling
from sinbasis.streaking.retrieval import Measurement, retrieve_pulse
from sinbasis.streaking.trace_model import TraceModel

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "docs/streaking"
RELEASED_RUN = Path(__file__).parent / "format-2/sin-cnn"
EXAMPLE = load_experiment(str(EXAMPLE_DIRECTORY / "experiment.yaml"), [48, 32])
GAUSSIAN = load_experiment({"gas": "neon", "energy_range": [40, 200], "peak_counts": 1000}, [48, 32])
FLAT_PHASE = np.zeros(32)
MISMATCH_WARNING = "the simulated trace does not match the measured one"


def draw_pulses(experiment, dispersion=None, seed=0):
    pulses = sampling.draw_pulses(experiment, 1, torch.Generator().manual_seed(seed))
    if dispersion is None:
        return pulses
    dispersion = torch.tensor([dispersion]) * FS ** torch.arange(2, 6)
    return pulses._replace(xuv=pulses.xuv._replace(dispersion=dispersion))


def simulate_measurement(experiment, pulses, has_noise=True):
    if has_noise:
        values = sampling.simulate_counts(experiment, pulses, torch.Generator().manual_seed(0))
    else:
        values = sampling.simulate_traces(experiment, pulses)
    return Measurement(values[0].double().numpy(), experiment.energies, experiment.delays)


def compute_phase_error(experiment, retrieval, pulses):
    return np.std(retrieval.pulse.phase - sampling.compute_target_phase(experiment, pulses.xuv)[0].numpy())


def test_jacobian_matches_finite_differences():
    delays = np.array([-3, -1.1, 0.4, 4])
    model = TraceModel(EXAMPLE, *EXAMPLE.make_detector_response(np.linspace(120, 280, 9)), delays)
    parameters = 0.3 * torch.randn(7 + len(model.infrared_basis), dtype=torch.float64)
    jacobian = model.compute_jacobian(parameters)
    for index, step in enumerate(0.005 * torch.eye(len(parameters))):
        expected = (model.compute_trace(parameters + step) - model.compute_trace(parameters - step)) / 0.01
        assert (jacobian[..., index] - expected).abs().max() < 2e-3 * expected.abs().max() + 1e-4


def test_retrieve_pulse_with_chirped_gaussian_gives_analytic_duration():
    pulses = draw_pulses(GAUSSIAN, [2e-3, 0, 0, 0])
    pulse = retrieve_pulse(GAUSSIAN, simulate_measurement(GAUSSIAN, pulses, False), FLAT_PHASE).pulse
    transform_limit = 4 * np.log(2) / (pulses.xuv.bandwidth.item() * FS)
    assert pulse.transform_limit == pytest.approx(transform_limit, rel=2e-3)
    expected_duration = np.hypot(transform_limit, 4 * np.log(2) * 2e-3 / transform_limit)
    assert pulse.duration == pytest.approx(expected_duration, rel=5e-3)
    assert pulse.center == pytest.approx(pulses.xuv.center.item() / EV, abs=0.02)


def test_retrieve_pulse_gives_dispersion_at_center_of_pulse():
    experiment = dataclasses.replace(GAUSSIAN, xuv_center=(130, 150))
    dispersion = [-2e-3, 1e-4, 2e-6, -1e-7]
    pulses = draw_pulses(dataclasses.replace(experiment, xuv_center=(147, 147)), dispersion)
    retrieval = retrieve_pulse(experiment, simulate_measurement(experiment, pulses, False), FLAT_PHASE)
    assert retrieval.pulse.dispersion == pytest.approx(dispersion, rel=0.05)


@settings(max_examples=4)
@given(
    seed=st.integers(0, 1000), experiment=st.sampled_from([EXAMPLE, GAUSSIAN]), row_count=st.integers(60, 600)
)
def test_retrieve_pulse_with_poisson_noise_is_within_standard_errors(seed, experiment, row_count):
    measured = experiment.resize([row_count, 33])
    pulses = draw_pulses(measured, seed=seed)
    retrieval = retrieve_pulse(experiment, simulate_measurement(measured, pulses), FLAT_PHASE)
    expected = pulses.xuv.dispersion[0].numpy() / FS ** np.arange(2, 6)
    assert (abs(retrieval.pulse.dispersion - expected) < 4 * retrieval.pulse.dispersion_std).all()
    assert retrieval.pulse.dispersion_std[0] < 0.2 * experiment.max_dispersion[0]
    assert retrieval.residual_over_noise == pytest.approx(1, abs=0.06)
    assert retrieval.is_consistent


def test_retrieve_pulse_with_background_drift_offsets_and_uneven_axes_finds_phase():
    actual = dataclasses.replace(
        EXAMPLE.resize([150, 90]),
        ionization_potential=23,
        infrared_wavelength=(1.95, 1.95),
        delay_offset=(4, 4),
        peak_counts=(1e4, 1e4),
    )
    pulses, random = draw_pulses(actual, [1.2e-3, -6e-6, 0, 0]), np.random.default_rng(0)
    values, energies, delays = simulate_measurement(actual, pulses)
    values = 1e-19 * (values * random.uniform(0.7, 1.3, 90) + random.normal(2000, 30, values.shape))
    rows, columns = np.sort(random.choice(150, 100, False)), np.sort(random.choice(90, 50, False))
    measurement = Measurement(values[rows][:, columns], energies[rows], delays[columns] + 500)
    retrieval = retrieve_pulse(EXAMPLE, measurement, FLAT_PHASE)
    assert compute_phase_error(EXAMPLE, retrieval, pulses) < 0.02
    assert retrieval.is_consistent


@pytest.mark.slow
def test_retrieve_pulse_with_modulated_narrow_spectrum_finds_phase():
    energies = np.linspace(70, 115, 451)
    intensities = np.exp(-(((energies - 93) / 5) ** 2)) * (2 + np.cos(2 * np.pi * energies / 3.2))
    options = {"energy_range": [50, 92], "delay_range": [-8, 8], "infrared_wavelength": "780 nm"}
    options |= {"xuv_spectrum": {"energies": energies, "intensities": intensities}, "peak_counts": 300}
    experiment = load_experiment(options | {"infrared_duration": 5, "energy_resolution": 0.5}, [100, 60])
    pulses = draw_pulses(experiment, [0.05, -0.005, 0, 0])
    retrieval = retrieve_pulse(experiment, simulate_measurement(experiment, pulses), FLAT_PHASE)
    assert compute_phase_error(experiment, retrieval, pulses) < 0.02
    assert retrieval.is_consistent


def test_retrieve_pulse_with_reversed_delays_negates_phase():
    pulses = draw_pulses(GAUSSIAN, [2e-3, 5e-5, 0, 0])
    values, energies, delays = simulate_measurement(GAUSSIAN, pulses, False)
    retrieval = retrieve_pulse(GAUSSIAN, Measurement(values[:, ::-1], energies, delays), FLAT_PHASE)
    assert retrieval.pulse.dispersion[:2] == pytest.approx([-2e-3, -5e-5], rel=0.02)


def test_retrieve_pulse_without_refinement_keeps_phase_and_tests_it():
    pulses = draw_pulses(GAUSSIAN, [2e-3, 0, 0, 0])
    measurement = simulate_measurement(GAUSSIAN, pulses)
    true_phase = sampling.compute_target_phase(GAUSSIAN, pulses.xuv)[0].numpy()
    for factor in (1, 0.6):
        retrieval = retrieve_pulse(GAUSSIAN, measurement, factor * true_phase, refine=False)
        np.testing.assert_array_equal(retrieval.pulse.phase, factor * true_phase)
        assert retrieval.pulse.dispersion[0] == pytest.approx(factor * 2e-3, rel=1e-3)
        assert retrieval.residual_over_noise < 1.05  # The residual alone would not reveal the wrong phase.
        assert retrieval.is_consistent == (factor == 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that was interrupted, and resumed after its experiment's files and its cache were deleted."""
    directory = tmp_path_factory.mktemp("streaking")
    example = shutil.copytree(EXAMPLE_DIRECTORY, directory / "example")
    options = {"model": "cnn", "data": "streaking", "samples": 16, "size": 24, "width": 2, "epochs": 1}

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINBASIS_CACHE", str(example / "cache"))
        with patch.context() as inner_patch:
            inner_patch.setattr(train, "_finalize_run", raise_interrupt)
            with pytest.raises(KeyboardInterrupt):
                sinbasis.train(**options, experiment=example / "experiment.yaml", out=directory / "run")
        shutil.rmtree(example)
        sinbasis.train(out=directory / "run", resume=True)
    return directory / "run"


@pytest.fixture(scope="module")
def example_trace():
    matrix = np.genfromtxt(EXAMPLE_DIRECTORY / "trace.csv", delimiter=",")
    return Measurement(matrix[1::2, 1::2], matrix[1::2, 0], matrix[0, 1::2])


def write_trace(path, values, row_axis, column_axis):
    np.savez(path, x=values, row_axis=row_axis, column_axis=column_axis)
    return path


def test_run_stores_whole_experiment(run):
    assert load_experiment(runs.read_config(run)["experiment"]) == EXAMPLE.resize([24])


@pytest.mark.slow
def test_evaluate_without_experiment_files_reproduces_test_metrics(run, tmp_path):
    report = sinbasis.evaluate(run, out=tmp_path / "evaluation", samples=1, attacks=False)
    assert report["mse"] == pytest.approx(
        json.loads((run / "metrics.json").read_text())["test_mse"], rel=1e-3
    )


def test_resume_accepts_only_same_experiment(run):
    options = {"out": run, "resume": True, "size": 24}
    assert "test_mse" in sinbasis.train(**options, experiment=EXAMPLE_DIRECTORY / "experiment.yaml")
    with pytest.raises(InputError, match="started with another experiment"):
        sinbasis.train(**options, experiment={"gas": "argon"})


def test_predict_to_directory_writes_row_figure_and_arrays(run, tmp_path):
    assert (
        main(["predict", str(run), str(EXAMPLE_DIRECTORY / "trace.csv"), "--out", str(tmp_path / "out")]) == 0
    )
    (row,) = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert abs(float(row["gdd_as2"]) + 400) < 3 * float(row["gdd_std_as2"]) < 150
    assert row["warning"] == ""
    assert Path(row["figure"]) == tmp_path / "out/1-trace.png"
    assert Path(row["figure"]).read_bytes().startswith(b"\x89PNG")
    with np.load(tmp_path / "out/1-trace.npz") as arrays:
        residual = np.linalg.norm(arrays["measured"] - arrays["simulated"]) / np.linalg.norm(
            arrays["measured"]
        )
    assert residual == pytest.approx(float(row["residual"]), rel=1e-4)


@pytest.mark.parametrize("refine", [True, False])
def test_predict_is_invariant_to_orientation_scale_and_delay_zero(run, example_trace, tmp_path, refine):
    values, energies, delays = example_trace
    paths = (
        write_trace(tmp_path / "plain.npz", values, energies, delays),
        write_trace(tmp_path / "other.npz", 1e-25 * values.T[::-1], delays[::-1] + 3000, energies),
    )
    expected, actual = sinbasis.predict(run, paths, tmp_path / "out.csv", refine=refine)
    assert actual["warning"] == expected["warning"]
    for name, value in expected.items():
        if isinstance(value, float):
            assert actual[name] == pytest.approx(value, rel=1e-3, abs=1e-4), name
    assert (tmp_path / "out.csv").read_text().startswith("file,157.68,")


def test_predict_without_axes_finds_orientation_of_square_trace(run, tmp_path):
    experiment = EXAMPLE.resize([24])
    values, *_ = simulate_measurement(experiment, draw_pulses(experiment, [5e-4, 0, 0, 0]), False)
    np.save(tmp_path / "traces.npy", np.stack([values, values.T]))
    rows = sinbasis.predict(run, tmp_path / "traces.npy")
    assert [row["gdd_as2"] for row in rows] == pytest.approx([500, 500], rel=0.02)


@pytest.mark.slow
def test_predict_on_trace_that_model_cannot_explain_warns(run, example_trace, tmp_path):
    values, energies, delays = example_trace
    jittered = values + np.roll(values, 3, 1)
    unstreaked = np.random.default_rng(0).poisson(values[:, :5].mean(1, keepdims=True) + 0 * values)
    paths = [
        write_trace(tmp_path / f"{index}.npz", matrix, energies, delays)
        for index, matrix in enumerate([jittered, unstreaked])
    ]
    warnings = [row["warning"] for row in sinbasis.predict(run, paths)]
    assert warnings[0] == MISMATCH_WARNING
    assert warnings[1]


@pytest.mark.parametrize(
    ("modify_trace", "message"),
    [
        (lambda x, energies, delays: (x, energies / 1000, delays), "energy axis .* must cover 50 to 350"),
        (lambda x, energies, delays: (x[20:].T, delays, energies[20:]), "energy axis from 145 to 360"),
        (lambda x, energies, delays: (x, energies, delays * 1000), "steps of at most .* delays are in fs"),
        (lambda x, energies, delays: (x[:, 9:], energies, delays[9:]), "they must span 28"),
        (lambda x, energies, delays: (x[:, ::3], energies, delays[::3]), "steps of at most 1.95"),
        (lambda x, energies, delays: (0 * x, energies, delays), "is constant"),
    ],
)
def test_predict_with_invalid_trace_names_cause_and_writes_nothing(
    run, example_trace, tmp_path, modify_trace, message
):
    paths = EXAMPLE_DIRECTORY / "trace.csv", write_trace(tmp_path / "bad.npz", *modify_trace(*example_trace))
    with pytest.raises(InputError, match=f"bad.npz .*{message}"):
        sinbasis.predict(run, paths, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_predict_with_released_run_retrieves_pulse_only_on_request(tmp_path):
    experiment = load_experiment(None, [48, 32])
    measurement = simulate_measurement(experiment, draw_pulses(experiment, [2e-3, 0, 0, 0]), False)
    path = write_trace(tmp_path / "trace.npz", *measurement)
    (plain_row,) = sinbasis.predict(RELEASED_RUN, path, tmp_path / "table")
    assert len(plain_row) == 33
    assert (tmp_path / "table").is_file()
    (row,) = sinbasis.predict(RELEASED_RUN, path, refine=True)
    assert list(row)[:33] == list(plain_row)
    assert row["gdd_as2"] == pytest.approx(2000, rel=0.01)


def test_predict_with_refine_on_other_run_raises():
    with pytest.raises(InputError, match="for runs trained on streaking"):
        sinbasis.predict(RELEASED_RUN.parents[1] / "format-1", "unused.npy", refine=True)
