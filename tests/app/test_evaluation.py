"""`sinbasis evaluate`: its metrics, perturbations and plots."""

import json
import math
import os
import shutil

import pytest
import torch
from torch import nn

import sinbasis
from sinbasis import InputError, models, runs
from sinbasis.cli import main
from sinbasis.data import store, transforms
from sinbasis.data.dataset import DataSchema
from sinbasis.tasks.supervised import attacks, figures, metrics, perturbations
from sinbasis.tasks.supervised.predictor import Predictor
from sinbasis.utils.atomic_io import read_json


def compute_identity_metrics(schema, outputs, targets, target_scale=None, **options):
    """Return the metrics of an identity model whose inputs, and therefore outputs, are `outputs`."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(outputs.shape[1], outputs.shape[1], bias=False))
    nn.init.eye_(network[1].weight)
    model = Predictor(
        network,
        schema.to_json()
        | {
            "architecture": {
                "name": "cnn",
                "inputs": schema.input_transform.shape,
                "outputs": outputs.shape[1:],
            }
        }
        | {"input_scale": {"mean": 0, "std": 1}, "target_scale": target_scale, "class_weights": None},
    )
    samples = store.Samples.write([store.pack_records(outputs[:, None, None].numpy(), targets.numpy())])
    return metrics.compute_metrics(model, samples, **options)


def test_compute_metrics_on_curve_matches_closed_form():
    angles = (torch.arange(32) + 0.5) * math.pi / 32
    targets = torch.tensor([[1.0], [-1.0]]).expand(2, 32) * 2
    error = 2 * math.pi + 0.3 * (2 * angles).cos() + 0.1 * (20 * angles).cos()
    schema = DataSchema(
        transforms.ImageTransform((1, 1, 32)), target_transform=transforms.SpectrumTransform(0, 1, 32)
    )
    actual = compute_identity_metrics(
        schema, (targets + error - 5) / 3, targets, {"mean": 5, "std": 3}, targets_are_phases=True
    )
    low_band_mse, high_band_mse = 4 * math.pi**2 + 0.3**2 / 2, 0.1**2 / 2
    expected = {
        "mse": low_band_mse + high_band_mse,
        "low_band_mse": low_band_mse,
        "high_band_mse": high_band_mse,
        "mae": 2 * math.pi,
    }
    expected |= {
        "mse_over_variance": (low_band_mse + high_band_mse) / 4,
        "wrapped_phase_error": (error - 2 * math.pi).abs().mean().item(),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_compute_metrics_with_absent_class_excludes_it_from_map():
    probabilities = torch.tensor([[0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0.5, 0.4, 0.1], [0.1, 0.8, 0.1]])
    actual = compute_identity_metrics(
        DataSchema(transforms.ImageTransform((1, 1, 3)), list("abc")),
        probabilities.log(),
        torch.tensor([0, 0, 1, 1]),
    )
    assert (actual["accuracy"], actual["map"]) == pytest.approx((0.5, (1 + 2 / 3) / 2))
    assert actual["confusion"] == [[1, 1, 0], [1, 1, 0], [0, 0, 0]]


def test_warp_last_axis_shifts_and_scales_with_edge_padding():
    ramp = torch.arange(9.0).view(1, 1, 1, 9)
    assert perturbations.warp_last_axis(ramp, shift=0.2).flatten().tolist() == [0, 0, 0, 1, 2, 3, 4, 5, 6]
    stretched, compressed = (perturbations.warp_last_axis(ramp, scale=scale) for scale in (2, 0.5))
    assert stretched.flatten().tolist() == [2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6]
    assert compressed.flatten().tolist() == [0, 0, 0, 2, 4, 6, 8, 8, 8]


@pytest.mark.parametrize("name", attacks.DEFAULT_ATTACKS)
@pytest.mark.parametrize("is_classifier", [True, False])
def test_attack_on_linear_model_finds_worst_case(name, is_classifier):
    network, x = nn.Sequential(nn.Flatten(), nn.Linear(12, 1 + is_classifier)), torch.randn(5, 1, 3, 4)
    y = torch.zeros(5, dtype=torch.long) if is_classifier else network(x).detach() - 1
    weight = network[1].weight.detach()
    worst_perturbation = 0.1 * (weight[1] - weight[0] if is_classifier else weight[0]).sign()
    adversarial = attacks.DEFAULT_ATTACKS[name](network, x, y, 0.1)
    assert (adversarial - x - worst_perturbation.view(3, 4)).abs().max() < 1e-3


@pytest.mark.parametrize("class_count", [2, 3])
def test_autoattack_on_linear_model_misclassifies_within_epsilon(class_count):
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, class_count, bias=False))
    x = 0.1 * torch.randn(2, 1, 4, 4)
    y = network(x).argmax(1)
    adversarial = attacks.run_autoattack(network, x, y, 0.5)
    assert (adversarial - x).abs().max() <= 0.5 + 1e-6
    assert (network(adversarial).argmax(1) != y).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 30), (5, 20)])
def test_autoattack_on_robust_sample_returns_clean_input(size):
    network, x = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(size), 3)), torch.randn(1, 1, *size)
    network[1].bias.data[0] = 5
    assert torch.equal(attacks.run_autoattack(network, x, torch.tensor([0]), 0.01), x)


def test_compute_attributions_with_one_nonzero_weight_marks_its_position():
    network = models.Network([nn.Identity()], nn.Sequential(nn.Flatten(), nn.Linear(12, 2, bias=False)))
    network.head[1].weight.data.zero_()[0, 7] = 1
    for attribution in figures.compute_attributions(network, torch.ones(1, 1, 3, 4), is_classifier=True):
        assert attribution.flatten().tolist() == [0] * 7 + [0.5] + [0] * 4


def test_evaluate_on_regression_run_reproduces_test_metrics(spectra_run, tmp_path, capsys):
    assert main(["evaluate", str(spectra_run), "--out", str(tmp_path / "evaluation"), "--samples", "8"]) == 0
    assert sorted(os.listdir(tmp_path / "evaluation")) == [
        "predictions.png",
        "report.json",
        "robustness.png",
        "saliency.png",
    ]
    report = json.loads((tmp_path / "evaluation" / "report.json").read_text())
    assert report["mse_by_target"] == pytest.approx(
        read_json(spectra_run / runs.METRICS_FILENAME)["test_mse_by_target"]
    )
    assert report["mse_over_variance"] < 0.02
    curves = report["robustness"]
    assert curves["pgd"]["mse"][-1] >= curves["fgsm"]["mse"][-1] > curves["fgsm"]["mse"][0]
    assert curves["rescale"]["mse"][1] == curves["noise"]["mse"][0] < curves["noise"]["mse"][-1]
    assert curves["shift"]["relative_error"][0] == 0 < curves["shift"]["relative_error"][1]
    assert "carlini_wagner, mse" in capsys.readouterr().out


def test_evaluate_selects_only_held_out_samples(images_run, tmp_path, monkeypatch):
    run, data = (shutil.copytree(images_run.parent / name, tmp_path / name) for name in ("run", "data"))
    report = sinbasis.evaluate(run, data=data, attacks=False)
    assert (report["samples"], report["accuracy"]) == (8, 1)
    assert (run / "evaluation" / "confusion.png").exists()
    monkeypatch.setattr(figures, "draw_figures", lambda *_, **__: None)
    config = read_json(run / runs.CONFIG_FILENAME) | {"data": str(data)}
    (run / runs.CONFIG_FILENAME).write_text(json.dumps(config))
    split_digests = read_json(run / runs.SAMPLES_FILENAME)
    shutil.copy(data / min(split_digests["train"]), data / "=1+1" / "added.png")
    second_report = sinbasis.evaluate(run, attacks=False)
    assert second_report == report | {"folder": str(run / "evaluation-2")}
    (data / min(split_digests["test"])).unlink()
    with pytest.raises(InputError, match=r"png was removed. To evaluate the current data, add --data"):
        sinbasis.evaluate(run)
