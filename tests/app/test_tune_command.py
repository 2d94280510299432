"""`sinbasis tune`. The tuner itself is a mock, which runs the model as `sk.explain` does."""

import importlib.util
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis import cli
from sinbasis.profiling import tune_command
from sinbasis_kernels.tuning import TuningReport
from sinbasis_kernels.utils.isolation import run_isolated

DIRECTORY = Path(__file__).parent


@pytest.fixture
def tuned_calls(monkeypatch):
    """Return the input's shape, the autocast dtype and the training mode of each call of `sk.autotune`."""
    calls = []

    def autotune(model, /, *inputs, **keyword_inputs):
        run_isolated(model, inputs, keyword_inputs)
        dtype = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        calls.append(((*inputs, *keyword_inputs.values())[0].shape, dtype, model.training))
        return TuningReport(note="a mock")

    monkeypatch.setattr(sk, "autotune", autotune)
    monkeypatch.setattr(tune_command, "DEVICE", "cpu")
    monkeypatch.setattr(tune_command, "choose_device", lambda _: "cpu")
    monkeypatch.setattr(tune_command, "get_triton_version", lambda: "3.9")
    return calls


def test_tune_on_workloads_prints_a_report_for_each(tuned_calls, capsys):
    assert cli.main(["tune", "sonic:2,4,2,8", "sonic-1d:3,4,2,9"]) == 0
    assert tuned_calls == [((2, 4, 8, 8), torch.bfloat16, True), ((3, 4, 9), torch.bfloat16, True)]
    assert capsys.readouterr().out.splitlines()[:2] == ["sonic 2,4,2,8", "nothing was tuned: a mock"]


@pytest.mark.parametrize(
    "run",
    [pytest.param("format-2/sonicnet", marks=pytest.mark.slow), "released-0.1.0/images/interrupted"],
    ids=str,
)
def test_tune_on_a_run_uses_its_training_batch(tuned_calls, run):
    from sinbasis import runs

    if "sonicnet" in run and not importlib.util.find_spec("monai"):
        pytest.skip("needs monai")
    assert cli.main(["tune", str(DIRECTORY / run)]) == 0
    assert cli.main(["tune", str(DIRECTORY / run), "--batch-size", "3", "--dtype", "bfloat16"]) == 0
    batch_size = runs.read_config(DIRECTORY / run)["batch_size"]
    assert [(shape[0], *rest) for shape, *rest in tuned_calls] == [
        (batch_size, False, True),
        (3, torch.bfloat16, True),
    ]


def test_precompile_run_keeps_the_rng_state_and_tolerates_running_out_of_memory(monkeypatch):
    from sinbasis import runs
    from sinbasis.commands.tune import precompile_run

    run_config = runs.read_config(DIRECTORY / "format-2" / "sin-cnn")
    monkeypatch.setattr(sk, "precompile", mock.Mock(side_effect=torch.OutOfMemoryError))
    rng_state = torch.get_rng_state()
    precompile_run(run_config, "cpu")
    assert len(sk.precompile.call_args.kwargs["x"]) == run_config["batch_size"]
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_tune_on_a_run_of_format_1_needs_a_batch_size(tuned_calls, capsys):
    assert cli.main(["tune", str(DIRECTORY / "format-1")]) == 2
    assert "pass --batch-size" in capsys.readouterr().err
    assert cli.main(["tune", str(DIRECTORY / "format-1"), "--batch-size", "2"]) == 0
    assert tuned_calls == [((2, 1, 32, 32), False, True)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing is neither a run directory"),
        (["sonic:2,4"], "a shape for sonic is batch,channels,modes,size"),
        (["sine"], "write ./sine for the run"),
        (["sonic", "--batch-size", "2"], "--batch-size applies to runs"),
        (["./sine", "--channels-last"], "--channels-last applies to workloads"),
        (["sonic"], "tune needs a GPU, and torch finds none"),
    ],
)
def test_tune_with_invalid_input_names_the_cause(arguments, message, tmp_path, monkeypatch, capsys):
    shutil.copytree(DIRECTORY / "format-1", tmp_path / "sine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["tune", *arguments]) == 2
    assert message in capsys.readouterr().err
