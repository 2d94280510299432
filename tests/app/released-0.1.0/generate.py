"""Generate the fixtures of test_released_runs.py with a released version of sinbasis.

From the repository root, with the `medical` extra installed:

    release=$(mktemp -d)
    git archive caed251 python sinbasis_kernels | tar x -C "$release"
    PYTHONPATH="$release:$release/python" python tests/app/released-0.1.0/generate.py "$release" OUTPUT

OUTPUT gets one directory for each data set, which must not exist yet:

    data/           synthetic input files
    finished/       a finished run, without its plot
    interrupted/    the same run, interrupted after its first epoch
    expected.json   the release's results of `predict`, `evaluate` and `train --resume`

The runs are unmodified, except that `data` in config.json is made relative to the data set's directory.
Never regenerate the fixtures to make a test pass: users have run directories like these.
"""

import argparse
import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import lightning
import nibabel
import numpy as np
import soundfile
import tifffile
from PIL import Image

import sinbasis
import sinbasis_kernels

SAMPLES_PER_CLASS = 5
COMMON_OPTIONS = dict(epochs=3, width=4, depth=2, batch_size=3, val_fraction=0.25, device="cpu")


def create_sample_paths(directory, labels, suffix):
    """Yield (class index, path) for each sample, in one subdirectory for each label."""
    for class_index, label in enumerate(labels):
        (directory / label).mkdir()
        for index in range(SAMPLES_PER_CLASS):
            yield class_index, directory / label / f"{index}{suffix}"


def write_spectra(directory, rng):
    """A table of spectra on a descending axis. The target is the center of the peak."""
    axis = np.linspace(1000.5, 400.5, 16)
    rows = [["center", *axis]]
    for center in rng.uniform(500, 900, 10).round(2):
        rows.append([center, *np.exp(-(((axis - center) / 120) ** 2)).round(3)])
    (directory / "table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def write_audio(directory, rng):
    """16-bit tones with noise, 0.2 s at 2 kHz."""
    for class_index, path in create_sample_paths(directory, ("low", "high"), ".wav"):
        frequency = (200, 700)[class_index] + rng.uniform(-30, 30)
        waveform = 0.5 * np.sin(2 * np.pi * frequency * np.arange(400) / 2000) + rng.normal(0, 0.02, 400)
        soundfile.write(path, waveform, 2000, "PCM_16")


def write_images(directory, rng):
    """8-bit RGB stripes, 8×8."""
    for class_index, path in create_sample_paths(directory, ("vertical", "horizontal"), ".png"):
        stripes = 128 + 60 * np.cos(np.arange(8) + rng.uniform(0, 6))[:, None] + rng.normal(0, 10, (8, 8, 3))
        Image.fromarray(np.rot90(stripes, class_index).astype(np.uint8)).save(path)


def write_videos(directory, rng):
    """Multi-page TIFF files of six 8×8 frames, with a bar that moves along one axis."""
    for class_index, path in create_sample_paths(directory, ("down", "right"), ".tif"):
        frames = rng.integers(0, 40, (6, 8, 8), np.uint8)
        frames[np.arange(6), np.arange(6) + rng.integers(3)] += 200
        tifffile.imwrite(path, frames.swapaxes(1, 2) if class_index else frames, photometric="minisblack")


def write_arrays(directory, rng):
    """An archive of 6×6 arrays. Each target is a curve, so the run has a `target_preprocessing`."""
    inputs = rng.normal(0, 1, (10, 6, 6)).astype(np.float32)
    np.savez(directory / "arrays.npz", x=inputs, y=inputs.mean(1))


def write_scans(directory, rng):
    """A Decathlon data set with two modalities, anisotropic spacing and non-consecutive label ids."""
    cases = [{"image": f"imagesTr/c{i}.nii.gz", "label": f"labelsTr/c{i}.nii.gz"} for i in range(5)]
    for case in cases:
        mask = np.zeros((8, 8, 4), np.uint8)
        for label, rows in ((2, slice(0, 3)), (7, slice(5, 8))):
            column = rng.integers(4)
            mask[rows, column : column + 5, 1:] = label
        image = 100 + 40 * np.stack([mask == 2, mask == 7], -1) + rng.integers(0, 8, (*mask.shape, 2))
        for key, values in (("image", image.astype(np.int16)), ("label", mask)):
            (path := directory / case[key]).parent.mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.diag([1, 1, 2.5, 1])), path)
    labels = {0: "background", 2: "anterior", 7: "posterior"}
    write_json(directory / "dataset.json", dict(labels=labels, modality={0: "T1", 1: "T2"}, training=cases))


# name: (writer, input of `predict`, options of `train`)
DATASETS = {
    "spectra": (write_spectra, "data/table.csv", dict(model="sin-cnn", data="data/table.csv", tunable=True)),
    "audio": (write_audio, "data", dict(model="sonic", data="data")),
    "images": (write_images, "data", dict(model="cnn", data="data")),
    "videos": (write_videos, "data/down/0.tif", dict(model="sin-cnn", data="data")),
    "arrays": (write_arrays, "data/arrays.npz", dict(model="fourier-cnn", data="data/arrays.npz")),
    "scans": (
        write_scans,
        "data/imagesTr/c0.nii.gz",
        dict(model="sonicnet", data="data", width=2, depth=3, epochs=2, batch_size=10, lr=0.03),
    ),
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def interrupt_second_epoch(module, *_):
    if module.current_epoch == 1:
        raise KeyboardInterrupt


def write_runs(options):
    sinbasis.train(**options, out="finished")
    Path("finished/curves.png").unlink()
    with (
        mock.patch.object(lightning.LightningModule, "on_train_batch_start", interrupt_second_epoch),
        contextlib.suppress(KeyboardInterrupt),
    ):
        sinbasis.train(**options, out="interrupted")
    for path in (Path("finished/config.json"), Path("interrupted/config.json")):
        write_json(path, json.loads(path.read_text()) | {"data": options["data"]})


def compute_expected_results(prediction_input, data, scratch_directory):
    """The mask that a segmentation run predicts is written to expected-mask.nii.gz."""
    predictions = sinbasis.predict("finished", prediction_input, scratch_directory / "output", device="cpu")
    if prediction_input.endswith(".nii.gz"):
        shutil.copy(predictions[0]["prediction"], "expected-mask.nii.gz")
        predictions[0]["prediction"] = "expected-mask.nii.gz"
    expected = {"data": data, "prediction_input": prediction_input, "predict": predictions}
    for key, other_data in (("evaluate", None), ("evaluate_with_data", data)):
        report = sinbasis.evaluate(
            "finished", data=other_data, out=scratch_directory / key, attacks=False, device="cpu"
        )
        expected[key] = {name: report[name] for name in report if name not in ("robustness", "folder")}
    resumed_run = shutil.copytree("interrupted", scratch_directory / "resumed")
    metrics = sinbasis.train(out=resumed_run, resume=True, device="cpu")
    return expected | {"resume": {name: metrics[name] for name in ("train_loss", "val_loss", "best_epoch")}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    for package in (sinbasis, sinbasis_kernels):
        if not Path(package.__file__).resolve().is_relative_to(arguments.release_directory.resolve()):
            parser.error(f"{package.__file__} is not in {arguments.release_directory}; set PYTHONPATH")
    for name, (write_data, prediction_input, options) in DATASETS.items():
        (directory := arguments.output_directory / name).mkdir(parents=True)
        with contextlib.chdir(directory), tempfile.TemporaryDirectory() as scratch_directory:
            Path("data").mkdir()
            write_data(Path("data"), np.random.default_rng(0))
            write_runs(COMMON_OPTIONS | options)
            expected = compute_expected_results(prediction_input, options["data"], Path(scratch_directory))
            write_json(Path("expected.json"), expected)


if __name__ == "__main__":
    main()
