"""`sinbasis export`."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import sinbasis
from sinbasis import InputError, runs
from sinbasis.cli import main
from sinbasis.commands import export

from .conftest import make_gaussian_peak

STANDALONE_INFERENCE_SCRIPT = """
import sys
sys.modules["sinbasis"] = sys.modules["sinbasis_kernels"] = None
import numpy, onnxruntime, torch
x = numpy.load("x.npy")
print(onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})[0][0, 1])
print(torch.export.load("model.pt2").module()(torch.from_numpy(x))[0, 1].item())
"""


def test_exported_models_without_sinbasis_return_target_units(spectra_run, tmp_path):
    assert main(["export", str(spectra_run), "--out", str(tmp_path / "export")]) == 0
    np.save(
        tmp_path / "export" / "x.npy",
        make_gaussian_peak(np.linspace(400, 1000, 32), 640).astype("f4").reshape(1, 1, 1, 32),
    )
    stdout = subprocess.check_output(
        [sys.executable, "-c", STANDALONE_INFERENCE_SCRIPT], cwd=tmp_path / "export"
    )
    assert [float(line) - 1e12 for line in stdout.split()] == pytest.approx([640, 640], abs=20)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    ["sin-vit", "sin-capsule", "sonic", "sonic-hybrid", "fourier-cnn", "fno", "siren", "timm:test_resnet"],
)
def test_export_of_each_model_family_matches_run(model, tmp_path):
    options = {"samples": 20, "size": "20,21", "width": 4, "depth": 1, "epochs": 1}
    with mock.patch.object(  # Ignoring `pretrained` keeps timm from downloading weights.
        runs, "build_model", lambda config, pretrained=False, build=runs.build_model: build(config)
    ):
        sinbasis.train(model=model, data="streaking", out=tmp_path / "run", **options)
    assert max(sinbasis.export(tmp_path / "run").values()) < 1e-4


def test_export_above_tolerance_keeps_no_files(images_run, tmp_path, monkeypatch):
    def write_corrupted_models(task, model, directory, write_models=export._write_models):
        model.network.head[-1].bias.add_(1)
        write_models(task, model, directory)

    monkeypatch.setattr(export, "_write_models", write_corrupted_models)
    with pytest.raises(InputError, match="above the tolerance"):
        sinbasis.export(images_run, tmp_path / "export")
    assert not (tmp_path / "export").exists()
