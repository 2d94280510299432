"""SonicNet in nnU-Net, end to end: planning, training and prediction. `make test-nnunet` runs these."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("nnunetv2")
import nibabel
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.run.run_training import get_trainer_from_args

from sinbasis.nnunet.sonic_trainer import nnUNetTrainerSonic


def run_program(program, *arguments):
    """Run a program of this virtual environment, and return its standard output."""
    return subprocess.check_output([Path(sys.executable).with_name(program), *arguments])


@pytest.fixture(scope="module")
def nnunet_root(tmp_path_factory):
    """Yield a directory that holds a planned and preprocessed dataset of five synthetic volumes."""
    nnunet_root, rng = tmp_path_factory.mktemp("nnunet"), np.random.default_rng(0)
    for name in ("imagesTr", "labelsTr"):
        (nnunet_root / "raw" / "Dataset001_Cubes" / name).mkdir(parents=True)
    for case_index in range(5):
        mask, corner = np.zeros((16, 20, 16), np.uint8), rng.integers(1, 7, 3)
        mask[tuple(map(slice, corner, corner + 8))] = 1
        image = (mask + rng.normal(1, 0.1, mask.shape)).astype("f4")
        for name, values in ((f"imagesTr/c{case_index}_0000", image), (f"labelsTr/c{case_index}", mask)):
            nibabel.save(
                nibabel.Nifti1Image(values, np.eye(4)), nnunet_root / f"raw/Dataset001_Cubes/{name}.nii.gz"
            )
    metadata = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "cube": 1}}
    metadata |= {"numTraining": 5, "file_ending": ".nii.gz"}
    (nnunet_root / "raw/Dataset001_Cubes/dataset.json").write_text(json.dumps(metadata))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("raw", "preprocessed", "results"):
            patch.setenv(f"nnUNet_{name}", str(nnunet_root / name))
        patch.setenv("nnUNet_extTrainer", os.fsdecode(run_program("python", "-m", "sinbasis.nnunet")).strip())
        run_program(
            "nnUNetv2_plan_and_preprocess", "-d", "1", "-c", "2d", "3d_fullres", "-np", "1", "-npfp", "1"
        )
        patch.setenv("nnUNet_n_proc_DA", "0")
        yield nnunet_root


def build_trainer(configuration):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return get_trainer_from_args("1", configuration, 0, "nnUNetTrainerSonic", device=device)


def test_nnunet_trainer_after_training_predicts_with_high_dice(nnunet_root):
    trainer = build_trainer("3d_fullres")
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 2, 20, 1
    trainer.run_training()
    options = "-d 1 -c 3d_fullres -f 0 -tr nnUNetTrainerSonic -npp 0 -nps 0 -device"
    dataset_directory = nnunet_root / "raw/Dataset001_Cubes"
    paths = "-i", dataset_directory / "imagesTr", "-o", nnunet_root / "out"
    run_program("nnUNetv2_predict", *paths, *options.split(), trainer.device.type)
    predicted, expected = (
        nibabel.load(directory / "c0.nii.gz").get_fdata()
        for directory in (nnunet_root / "out", dataset_directory / "labelsTr")
    )
    assert 2 * (predicted * expected).sum() / (predicted + expected).sum() > 0.85


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_nnunet_trainer_under_float16_autocast_and_compile_reduces_loss(nnunet_root, configuration):
    """nnU-Net enables both only on a GPU, so the test wraps `train_step` in them."""
    trainer = build_trainer(configuration)
    trainer.on_train_start()
    batch, device = next(trainer.dataloader_train), trainer.device.type
    if device == "cpu":
        trainer.network = torch.compile(trainer.network, backend="aot_eager", fullgraph=True)
        trainer.grad_scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    with torch.autocast(device, torch.float16, cache_enabled=False):
        losses = [float(trainer.train_step(batch)["loss"]) for _ in range(6)]
    assert losses[-1] < losses[0] - 0.1
    trainer.set_deep_supervision_enabled(False)
    assert trainer.network(batch["data"].to(device)).shape[2:] == batch["data"].shape[2:]


@pytest.mark.parametrize("head_prefix", ["decoder.seg_layers.", "heads."])
def test_nnunet_pretrained_weights_with_other_class_count_load_all_but_heads(tmp_path, head_prefix):
    """Checkpoints of version 0.1.0 have the prefix "heads."."""
    configuration = SimpleNamespace(pool_op_kernel_sizes=[(1, 1), (2, 2), (2, 2)])
    source, restored, target = (
        nnUNetTrainerSonic.build_network_architecture(None, configuration, 1, class_count)
        for class_count in (5, 5, 2)
    )
    weights = {
        key.replace("decoder.seg_layers.", head_prefix): value for key, value in source.state_dict().items()
    }
    torch.save({"network_weights": weights}, tmp_path / "pretrained.pth")
    load_pretrained_weights(target, str(tmp_path / "pretrained.pth"))
    torch.testing.assert_close(target.down.state_dict(), source.down.state_dict(), rtol=0, atol=0)

    restored.load_state_dict(weights)
    torch.testing.assert_close(restored.state_dict(), source.state_dict(), rtol=0, atol=0)
