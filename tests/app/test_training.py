"""`sinbasis train`, its run directory, and training through the kernels."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import sinbasis
import sinbasis_kernels as sk
from sinbasis import InputError, data, models, runs
from sinbasis.cli import main
from sinbasis.profiling import baselines
from sinbasis.training import module
from sinbasis.utils import atomic_io
from sinbasis.utils.atomic_io import read_json

from ..harness.compare import DEVICE, assert_close
from .test_data import config

parametrize_models = pytest.mark.parametrize("model", ["sin-cnn", "sonic"])


def run_train_command(model, data_source, out, *flags):
    return main(["train", "--model", model, "--data", str(data_source), "--out", str(out), *flags])


@parametrize_models
def test_train_on_fringes_converges_and_run_reloads(model, tmp_path):
    tmp_path /= "run"
    assert run_train_command(model, "fringes", tmp_path, "--epochs", "5") == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test_accuracy"] > 0.9
    assert len(metrics["train_loss"]) == 5
    assert metrics["train_loss"][-1] < metrics["train_loss"][0] / 2
    network, run_config = runs.load(tmp_path)
    images, labels = data.load_dataset(config("fringes", seed=run_config["seed"])).splits["test"][:]
    assert (network(images).argmax(1) == labels).float().mean() == pytest.approx(
        metrics["test_accuracy"], abs=0.01
    )


def test_train_on_audio_manifest_classifies_test_set(manifest, tmp_path):
    assert run_train_command("sonic", manifest, tmp_path / "run", "--epochs", "30") == 0
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (metrics["test_accuracy"], metrics["samples"]) == (1, {"test": 4, "train": 14, "val": 2})


def test_train_with_nonempty_output_directory_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "metrics.json").write_text("existing content")
    assert run_train_command("sonic", "fringes", tmp_path) == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "metrics.json").read_text() == "existing content"


@pytest.mark.parametrize(
    ("model", "data_source", "message"),
    [
        ("mlp", "fringes", "--model must be one of sin-cnn, sin-vit,"),
        ("sonic", "no.csv", "no such file"),
    ],
)
def test_train_with_invalid_option_reports_error(model, data_source, message, tmp_path, capsys):
    assert run_train_command(model, data_source, tmp_path) == 2
    assert message in capsys.readouterr().err


def test_train_with_directory_named_like_simulated_dataset_reports_ambiguity(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("fringes")
    assert run_train_command("cnn", "fringes", "run") == run_train_command("cnn", "./fringes", "run") == 2
    ambiguous_name_error, path_error = capsys.readouterr().err.splitlines()
    assert "write ./fringes" in ambiguous_name_error
    assert "has no class directories" in path_error


def test_cli_with_missing_package_names_extra(monkeypatch, tmp_path, capsys):
    monkeypatch.delitem(sys.modules, "sinbasis.commands.train", raising=False)
    monkeypatch.delitem(sys.modules, "sinbasis.training.module")
    monkeypatch.setitem(sys.modules, "lightning", None)
    assert run_train_command("sonic", "fringes", tmp_path) == 2
    assert 'pip install ".[train]"' in capsys.readouterr().err


def test_load_format_1_reproduces_predictions(tmp_path):
    directory = Path(__file__).parent / "format-1"
    network, _ = runs.load(directory)
    image = torch.linspace(0, 40, 32 * 32).cos().view(1, 1, 32, 32)
    assert_close(network(image), torch.tensor([[2.81259, -2.24392, -3.94764, 0.44352]]), 1e-4)
    shutil.copytree(directory, tmp_path / "newer")
    (tmp_path / "newer" / "config.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="has format 99"):
        runs.load(tmp_path / "newer")


def test_load_format_2_reproduces_predictions():
    directory, x = Path(__file__).parent / "format-2", torch.linspace(0, 40, 3 * 144).cos().view(1, 3, 12, 12)
    phase = runs.load(directory / "sin-cnn")[0](x[:, :1])[0, :4]
    assert phase.tolist() == pytest.approx([-0.86279, -0.76049, -0.50219, -0.47511], abs=1e-4)
    logits = runs.load(directory / "sonicnet")[0](x, torch.tensor([1.0, 2.0]))[0, :4, 5, 7]
    assert logits.tolist() == pytest.approx([-0.00247, -0.13763, 0.13952, 0.72761], abs=1e-4)


@pytest.mark.triton
@parametrize_models
@pytest.mark.slow
def test_training_steps_on_triton_match_reference_losses(model):
    images, labels = (
        tensor.to(DEVICE) for tensor in data.load_dataset(config("fringes", samples=16)).samples[:12]
    )
    # The network is small because the Triton interpreter is slow for each plane.
    network = models.build_network(models.Architecture(model, (1, 16, 16), (4,), 8, 2, shifts=True)).to(
        DEVICE
    )

    def iterate_losses(network, images):
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for batch in torch.arange(12).split(4):
            loss = F.cross_entropy(network(images[batch, :, 8:24, 8:24]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(iterate_losses(baselines.make_reference_model(network), images.double()))
    with sk.backend("triton"):
        assert list(iterate_losses(network, images)) == pytest.approx(expected, rel=1e-4)


SMALL_RUN_OPTIONS = {
    "model": "sin-cnn",
    "data": "streaking",
    "samples": 62,
    "size": 12,
    "width": 4,
    "epochs": 3,
}


def load_weights(directory):
    return safetensors.torch.load_file(directory / runs.WEIGHTS_FILENAME)


def assert_same_run(expected_run, actual_run):
    """Assert that two run directories have identical weights and metrics, except for the timings."""
    torch.testing.assert_close(load_weights(actual_run), load_weights(expected_run), rtol=0, atol=0)
    expected, actual = (
        read_json(run / runs.METRICS_FILENAME) | {"seconds": 0, "samples_per_second": 0}
        for run in (expected_run, actual_run)
    )
    assert actual == expected


def interrupt_at_step(step):
    """Return a context manager in which training receives SIGINT before optimizer step `step`."""

    def send_sigint(self, *_):
        if self.global_step == step:
            os.kill(os.getpid(), signal.SIGINT)

    return mock.patch.object(module.TrainingModule, "on_train_batch_start", send_sigint)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("step", [1, 3])
def test_resume_after_sigint_matches_uninterrupted_run(manifest, tmp_path, capsys, step):
    options = "--epochs", "4", "--width", "4", "--batch-size", "6", "--device", "cpu"
    assert run_train_command("sonic", manifest, tmp_path / "uninterrupted", *options) == 0

    with interrupt_at_step(step):
        assert run_train_command("sonic", manifest, tmp_path / "interrupted", *options) == 130
    assert "--resume" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(InputError, match="has not finished training"):
        runs.load(tmp_path / "interrupted")
    with pytest.raises(InputError, match=r"started with lr 0\.01, and cannot resume with 0\.1"):
        sinbasis.train(out=tmp_path / "interrupted", resume=True, lr=0.1)
    original_manifest = manifest.read_text()
    manifest.write_text(original_manifest.replace("low0.wav,low", "low0.wav,high"))
    with pytest.raises(InputError, match="only with the data that it started with"):
        sinbasis.train(out=tmp_path / "interrupted", resume=True)
    manifest.write_text(original_manifest)
    assert main(["train", "--resume", str(tmp_path / "interrupted"), "--device", "cpu"]) == 0
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_checkpoint_write_on_full_disk_preserves_previous_checkpoint(tmp_path, monkeypatch):
    sinbasis.train(**SMALL_RUN_OPTIONS, out=tmp_path / "uninterrupted", device="cpu")
    original_save = torch.save

    def save_until_disk_full(checkpoint, file):
        original_save(checkpoint, file)
        if checkpoint["epoch"] == 1:
            file.truncate(100)
            raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # noqa: PT012
        patch.setattr(torch, "save", save_until_disk_full)
        sinbasis.train(**SMALL_RUN_OPTIONS, out=tmp_path / "interrupted", device="cpu")
    sinbasis.train(**SMALL_RUN_OPTIONS, out=tmp_path / "interrupted", device="cpu", resume=True)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "interrupted")
    assert sorted(os.listdir(tmp_path / "interrupted")) == sorted(os.listdir(tmp_path / "uninterrupted"))


def test_resume_with_pickled_code_in_checkpoint_does_not_execute_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    sinbasis.train(**SMALL_RUN_OPTIONS, out=tmp_path / "run")
    (tmp_path / "run" / runs.METRICS_FILENAME).unlink()
    torch.save({"state_dict": Payload()}, tmp_path / "run" / runs.CHECKPOINT_FILENAME)
    with pytest.raises(InputError, match=r"checkpoint\.pt is corrupt"):
        sinbasis.train(out=tmp_path / "run", resume=True)
    assert not (tmp_path / "executed").exists()


def test_train_on_plateau_stops_early_and_saves_best_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MIN_STEPS_BEFORE_EARLY_STOP", 0)
    metrics = sinbasis.train(**SMALL_RUN_OPTIONS | {"epochs": 50}, out=tmp_path / "run", patience=2, lr=0.1)
    assert len(metrics["val_loss"]) == metrics["best_epoch"] + 2 < 50
    model, _ = runs.load(tmp_path / "run")
    x, y = data.load_dataset(config("streaking", samples=62, size=12)).splits["val"][:]
    loss = ((model(x) - y) / model.target_scale.std).square().mean().item()
    assert loss == pytest.approx(min(metrics["val_loss"]), rel=1e-4)


def test_train_with_changed_test_sample_gives_same_scales_and_weights(manifest, write_tone, tmp_path):
    options = {"model": "cnn", "data": manifest, "width": 4, "epochs": 2, "device": "cpu"}
    sinbasis.train(**options, out=tmp_path / "a")
    write_tone("low3.wav", 3000, 2.0)
    sinbasis.train(**options, out=tmp_path / "b")
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(tmp_path / "b"), rtol=0, atol=0)
    assert runs.load(tmp_path / "a")[1]["input_scale"] == runs.load(tmp_path / "b")[1]["input_scale"]


@pytest.mark.slow
def test_train_on_two_ranks_matches_one_rank_with_double_batch_size(tmp_path):
    # sin-vit has no batch norm, and its 5 validation samples do not divide evenly between two ranks.
    options = SMALL_RUN_OPTIONS | {"model": "sin-vit", "depth": 1, "device": "cpu"}
    atomic_io.write_json(tmp_path / "options.yaml", options)
    command = "-m torch.distributed.run --standalone --nproc-per-node 2 -m sinbasis train --batch-size 4"
    arguments = "--config", tmp_path / "options.yaml", "--out", tmp_path / "two"
    subprocess.run([sys.executable, *command.split(), *arguments], check=True, timeout=300)
    one_rank_metrics = sinbasis.train(**options, out=tmp_path / "one", batch_size=8)
    two_rank_metrics = read_json(tmp_path / "two" / runs.METRICS_FILENAME)
    assert two_rank_metrics["samples"]["val"] == 5
    for name in ("train_loss", "val_loss", "test_mse"):
        assert two_rank_metrics[name] == pytest.approx(one_rank_metrics[name], rel=1e-4)


def test_train_with_flags_overrides_yaml_and_bfloat16_matches_float32(tmp_path):
    text = "".join(f"{name}: {value}\n" for name, value in SMALL_RUN_OPTIONS.items())
    (tmp_path / "a.yaml").write_text(f"{text}Weight-Decay: 1e-4\ntunable: yes\nseed: 010\n")
    flags = "--config", str(tmp_path / "a.yaml"), "--epochs", "2", "--precision"
    for precision in ("float32", "bfloat16"):
        assert main(["train", *flags, precision, "--out", str(tmp_path / precision)]) == 0
    run_config = runs.load(tmp_path / "bfloat16")[1]
    assert [run_config[name] for name in ("epochs", "weight_decay", "tunable", "seed")] == [2, 1e-4, True, 10]
    float32_losses, bfloat16_losses = (
        read_json(tmp_path / name / runs.METRICS_FILENAME)["train_loss"] for name in ("float32", "bfloat16")
    )
    assert float32_losses != bfloat16_losses == pytest.approx(float32_losses, rel=0.05)


def test_train_with_compile_matches_eager_loss_and_state_dict_keys(tmp_path, monkeypatch):
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=record_graph, fullgraph=True)
    )
    eager, compiled = (
        sinbasis.train(**SMALL_RUN_OPTIONS, out=tmp_path / str(flag), compile=flag) for flag in (False, True)
    )
    assert graphs
    assert compiled["test_mse"] == pytest.approx(eager["test_mse"], rel=1e-3)
    assert load_weights(tmp_path / "True").keys() == load_weights(tmp_path / "False").keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "unknown option 'epoch'; the closest match is epochs"),
        ("lr: fast", r"--lr must be a number in \[0, 1\); got 'fast'"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("- a", "expected a mapping, with lines such as"),
        ("model: [", "while parsing"),
        ("model: cnn\ndata: fringes\nout: a\ntunable: true", "--tunable is for the sin- and fourier- models"),
        ("{model: cnn, data: fringes, out: a, device: cpu, precision: float16}", "float16 needs a GPU"),
        ("model: cnn", "--data is required"),
    ],
)
def test_train_with_invalid_yaml_reports_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        sinbasis.train(tmp_path / "a.yaml")


def test_cli_parser_imports_neither_torch_nor_numpy():
    code = "import sys, sinbasis.cli as cli; cli._build_parser()"
    code += "; assert not {'torch', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
