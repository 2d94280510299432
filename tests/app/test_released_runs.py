"""Run directories that version 0.1.0 wrote from input files must keep working.

Class names, field names and `repr` strings reach config.json, the sample digests and the data fingerprint,
so a rename can invalidate existing runs. Fix a failure in the source: never regenerate the fixtures.
released-0.1.0/generate.py describes them.
"""

import json
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from matplotlib.figure import Figure

import sinbasis
from sinbasis.cli import main
from sinbasis.data import readers

FIXTURE_DIRECTORY = Path(__file__).parent / "released-0.1.0"
SUPERVISED_DATASETS = ["spectra", "audio", "images", "videos", "arrays"]
DATASETS = [*SUPERVISED_DATASETS, "scans"]
INFERENCE_TOLERANCE = 1e-4
TRAINING_TOLERANCE = 2e-3  # Optimizer steps amplify the rounding differences between CPUs.


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_matches(actual, expected, tolerance, path="result"):
    """Compare nested JSON values, floats within `tolerance`. A dict in `actual` may have additional keys."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), path
        for key, value in expected.items():
            assert_matches(actual[key], value, tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance / 10), path
    else:
        assert actual == expected, path


@pytest.fixture(autouse=True)
def _skip_plot_rendering(monkeypatch):
    """Rendering would take most of the time, and no test here reads a plot."""
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kwargs: None)


@pytest.fixture
def expected(dataset, tmp_path, monkeypatch):
    """The release's results. A copy of the fixture is the working directory, since `data` is relative."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY / dataset, tmp_path / dataset))
    return read_json("expected.json")


def evaluate_finished_run(**options):
    sinbasis.evaluate("finished", out="evaluation", samples=1, attacks=False, device="cpu", **options)
    return read_json("evaluation/report.json")


@pytest.mark.parametrize("dataset", SUPERVISED_DATASETS)
def test_predict_reproduces_released_predictions(expected):
    rows = sinbasis.predict("finished", expected["prediction_input"], device="cpu")
    assert_matches(rows, expected["predict"], INFERENCE_TOLERANCE)


@pytest.mark.parametrize("dataset", ["scans"])
def test_predict_reproduces_released_mask(expected):
    (row,) = sinbasis.predict("finished", expected["prediction_input"], "masks", device="cpu")
    (expected_row,) = expected["predict"]
    actual_mask, expected_mask = nibabel.load(row["prediction"]), nibabel.load(expected_row["prediction"])
    np.testing.assert_array_equal(actual_mask.dataobj, expected_mask.dataobj, strict=True)
    np.testing.assert_array_equal(actual_mask.affine, expected_mask.affine)


@pytest.mark.parametrize("dataset", DATASETS)
def test_evaluate_accepts_test_samples_and_reproduces_released_metrics(expected):
    report = evaluate_finished_run()
    assert report["samples"] == len(read_json("finished/samples.json")["test"])
    assert_matches(report, expected["evaluate"], INFERENCE_TOLERANCE)


@pytest.mark.parametrize("dataset", DATASETS)
def test_evaluate_with_data_excludes_training_and_validation_samples(expected):
    """The data names no split, so only the digests in samples.json exclude a sample."""
    report = evaluate_finished_run(data=expected["data"])
    assert report["samples"] == len(read_json("finished/samples.json")["test"])
    assert_matches(report, expected["evaluate_with_data"], INFERENCE_TOLERANCE)


@pytest.mark.parametrize("dataset", DATASETS)
def test_resume_continues_from_checkpoint_and_reproduces_released_losses(expected, capsys):
    assert main(["train", "--resume", "interrupted", "--device", "cpu"]) == 0
    # Training is seeded, so a restart from epoch 1 would reproduce the losses too.
    trained_epochs = [int(epoch) for epoch in re.findall(r"Epoch (\d+)/", capsys.readouterr().out)]
    assert trained_epochs == list(range(2, len(expected["resume"]["train_loss"]) + 1))
    assert_matches(read_json("interrupted/metrics.json"), expected["resume"], TRAINING_TOLERANCE)
    assert read_json("interrupted/samples.json") == read_json("finished/samples.json")


@pytest.mark.parametrize("dataset", DATASETS)
def test_train_writes_released_config_keys(expected, dataset):
    """A new run must use the stored names too: reading old runs alone would not detect a changed writer."""
    released_config = read_json("finished/config.json")
    options = {name: released_config[name] for name in ("model", "data", "width", "depth", "tunable")}
    options |= {"val_fraction": released_config["val_fraction"], "epochs": 1, "batch_size": 200}
    sinbasis.train(**options, out="new", device="cpu")
    keys = released_config.keys() & {"architecture", "preprocessing", "target_preprocessing", "layout"}
    expected_config = {key: released_config[key] for key in keys | {"fingerprint"}}
    if dataset == "videos":
        del expected_config["preprocessing"]["exact"]  # It was always null for videos.
    assert_matches(read_json("new/config.json"), expected_config, INFERENCE_TOLERANCE)


def test_sample_digest_equals_released_digest():
    """The digest is SHA-256, cut to 24 digits, of this text followed by the float32 values:

    Form(kind='picture', shape=(3, 8, 8), rate=0, span=(0, 0), white=255)
    """
    sample = readers.read_sample(FIXTURE_DIRECTORY / "images/data/vertical/0.png")
    assert sample.compute_digest() == "c3bc44e8503981c5c964d71b"
