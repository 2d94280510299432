"""`sinbasis predict`."""

import csv
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import sinbasis
from sinbasis import InputError
from sinbasis.cli import main

from .conftest import make_gaussian_peak


def test_predict_on_resampled_spectra_returns_target_units(spectra_run, tmp_path):
    axis = np.geomspace(350, 1100, 200)
    np.savetxt(tmp_path / "a.txt", np.stack([axis, make_gaussian_peak(axis, 640)], 1))
    np.savez(
        tmp_path / "b.npz", x=[make_gaussian_peak(axis, center) for center in (550, 700, 850)], axis=axis
    )
    shutil.copytree(spectra_run, tmp_path / "moved")
    rows = sinbasis.predict(tmp_path / "moved", [tmp_path / "a.txt", tmp_path / "b.npz"])
    assert [row["position"] for row in rows] == pytest.approx([640, 550, 700, 850], abs=20)
    assert [row["hertz"] - 1e12 for row in rows] == pytest.approx([640, 550, 700, 850], abs=20)
    assert [row["meters"] * 1e9 for row in rows] == pytest.approx([640, 550, 700, 850], abs=20)
    assert len(sinbasis.predict(spectra_run, spectra_run.parent / "table.csv")) == 160


def test_predict_with_formula_like_labels_writes_them_as_text(images_run, tmp_path, capsys):
    command = [
        "predict",
        str(images_run),
        str(images_run.parent / "data"),
        "--out",
        str(tmp_path / "a.csv"),
    ]
    assert main(command) == 0
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["prediction"] for row in rows] == ["$x^$"] * 20 + ["'=1+1"] * 20
    assert all(float(row["p($x^$)"]) + float(row["p(=1+1)"]) == pytest.approx(1, abs=1e-5) for row in rows)
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err


def test_predict_on_incompatible_file_names_it_and_writes_nothing(images_run, write_tone, tmp_path):
    with pytest.raises(InputError, match=r"a\.wav is audio, but the model expects an image or an array"):
        sinbasis.predict(images_run, write_tone("a.wav"), tmp_path / "a.csv")
    assert not (tmp_path / "a.csv").exists()


def test_predict_with_image_targets_writes_images_at_input_size(tmp_path):
    def make_image_pair(seed, size):
        axis = np.linspace(0, 1, size)
        image = 100 + 80 * np.cos(4 * axis + seed) * np.cos(3 * axis[:, None] + 2 * seed)
        return image.astype("u1"), (500 - 2 * image).astype("f4")

    for index in range(40):
        x, y = make_image_pair(index, 12)
        Image.fromarray(x).save(tmp_path / f"{index}.png")
        tifffile.imwrite(tmp_path / f"{index}.tif", y)
    (tmp_path / "manifest.csv").write_text(
        "path,target\n" + "".join(f"{index}.png,{index}.tif\n" for index in range(40))
    )
    run = tmp_path / "run"
    sinbasis.train(
        model="sin-cnn", data=tmp_path / "manifest.csv", out=run, width=8, depth=1, epochs=25, lr=0.03
    )
    (tmp_path / "new").mkdir()
    x, y = make_image_pair(0.5, 18)
    Image.fromarray(x).save(tmp_path / "new" / "0.png")
    rows = sinbasis.predict(run, [tmp_path / "0.png", tmp_path / "new"], tmp_path / "out")
    training_size_image, larger_image = (tifffile.imread(row["prediction"]) for row in rows)
    assert (training_size_image.shape, larger_image.shape) == ((12, 12), (18, 18))
    assert np.square(larger_image - y).mean() < 0.1 * y.var()
    report = sinbasis.evaluate(run, samples=2)
    assert report["low_band_mse"] + report["high_band_mse"] == pytest.approx(report["mse"])
