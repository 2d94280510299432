"""Segmentation on a GPU's code path: patches that are sampled on the device, and a capturable step."""

import pytest
import torch

import sinbasis
from sinbasis import runs
from sinbasis.config import SEGMENTERS
from sinbasis.tasks.segmentation import patches
from sinbasis.training import graphs

from ...harness.compare import DEVICE
from ...harness.mock_graphs import CaptureChecker, simulate_gpu_training
from ..test_training import assert_same_run
from .phantoms import build_segmenter, create_task, write_dataset


@pytest.mark.parametrize("rank", [2, 3])
def test_patches_sampled_on_the_device_match_those_from_the_cpu(tmp_path, rank):
    task = (
        create_task(write_dataset(tmp_path), size=8) if rank == 3 else create_task("synthshape", samples=10)
    )
    dataset = patches.PatchDataset(task.splits["train"], runs.build_model(task.resolve_settings()), 0, True)
    device_dataset = dataset.copy_to_device(torch.device(DEVICE))
    for draw_index in range(0, 60, 2):
        expected, actual = (
            each.__getitems__([draw_index, draw_index + 1]) for each in (dataset, device_dataset)
        )
        torch.testing.assert_close(actual[0].cpu(), expected[0], rtol=1e-4, atol=1e-4)
        assert torch.equal(actual[2], expected[2])
        if DEVICE == "cpu":  # A GPU's fused multiply-add can pick the other of two equally near voxels.
            assert torch.equal(actual[1], expected[1])


@pytest.mark.parametrize("name", SEGMENTERS)
def test_gpu_code_path_of_each_segmenter_neither_synchronizes_nor_copies_from_the_host(name):
    model = build_segmenter(name, deep_supervision=True).to("meta")
    x = torch.empty(2, 1, *model.layout.patch, device="meta")
    with CaptureChecker("meta"):
        model.compute_losses(x, x[:, 0] > 0, x.new_ones(3)).mean().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_segmenter_loss_equals_that_of_monai():
    model, x = build_segmenter("unet", deep_supervision=True), torch.randn(2, 1, 16, 16, 8)
    level_logits = model._compute_level_logits(x, torch.ones(3))
    assert len(level_logits) > 1
    assert model.compute_losses(x, x[:, 0] > 0, torch.ones(3))[0] == model.loss(level_logits, (x > 0).float())


@pytest.mark.parametrize("name", ["unet", pytest.param("sonicnet", marks=pytest.mark.slow)])
def test_graphed_run_equals_a_run_without_replay(name, tmp_path, monkeypatch, capsys):
    """SonicNet's batches have several shapes, because its spacing is augmented."""
    monkeypatch.setattr(patches, "MIN_DRAW_COUNT", 40 if name == "sonicnet" else 0)
    monkeypatch.setattr(graphs, "WARMUP_CALL_COUNT", 1)
    options = {"model": name, "data": write_dataset(tmp_path / "data"), "size": 8, "width": 2, "epochs": 1}
    options |= {"deep_supervision": True, "device": "cpu"}
    cuda = simulate_gpu_training(monkeypatch)
    sinbasis.train(**options, out=tmp_path / "replayed")
    assert len(cuda.graphs) >= (2 if name == "sonicnet" else 1)
    assert "without CUDA graphs" not in capsys.readouterr().err
    monkeypatch.setattr(graphs, "WARMUP_CALL_COUNT", 1000)
    sinbasis.train(**options, out=tmp_path / "eager")
    assert_same_run(tmp_path / "eager", tmp_path / "replayed")
