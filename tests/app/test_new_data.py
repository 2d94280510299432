"""`predict` and `evaluate` on data that is unlike the training data: it is converted, or rejected."""

import csv
import shutil

import numpy as np
import pytest
import soundfile
import tifffile
import torch
from PIL import Image

import sinbasis
from sinbasis import InputError, streaking
from sinbasis.cli import main
from sinbasis.data.value_range import ValueRange
from sinbasis.streaking import EV, FS

from .test_data import load_dataset
from .test_released_runs import FIXTURE_DIRECTORY
from .test_transforms import make_tone


def train_in_directory(directory, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINBASIS_CACHE", str(directory / "cache"))
        sinbasis.train(**{"data": directory / "data", "width": 8} | options, out=directory / "run")
    return directory / "run"


@pytest.fixture(scope="module")
def tones_run(tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    for label, hertz in (("low", 400), ("high", 2000)):
        (directory / "data" / label).mkdir(parents=True)
        for index in range(15):
            tone = 0.3 * make_tone(hertz * generator.uniform(0.9, 1.1), 0.25)
            soundfile.write(directory / "data" / label / f"{index}.wav", tone, 8000)
    return train_in_directory(directory, model="cnn", epochs=15)


def write_long_clip(path):
    """Write 30 s of a high tone, interrupted from 10 s to 10.5 s by a louder low tone."""
    waveform = 0.2 * make_tone(2000, 30)
    waveform[80000:84000] = 0.8 * make_tone(400, 0.5)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform, 8000)
    return path


def test_predict_on_long_clip_reports_each_window_and_whole(tones_run, tmp_path):
    paths = write_long_clip(tmp_path / "long.wav"), tones_run.parent / "data/low/0.wav"
    long_row, short_row = sinbasis.predict(tones_run, paths, tmp_path / "out.csv")
    assert (long_row["prediction"], short_row["prediction"], "windows" in short_row) == ("high", "low", False)
    windows = long_row["windows"]
    assert (windows[0]["start"], windows[-1]["stop"]) == (0, 30)
    low_windows = [window for window in windows if window["prediction"] == "low"]
    assert low_windows
    assert all(window["start"] < 10.5 and window["stop"] > 10 for window in low_windows)
    assert long_row["p(low)"] == pytest.approx(np.mean([window["p(low)"] for window in windows]), abs=1e-5)
    lines = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(lines[0]) == ["file", "prediction", "p(high)", "p(low)", "start", "stop"]
    assert [line["file"] for line in lines] == [row["file"] for row in (long_row, *windows, short_row)]


def test_evaluate_on_long_clip_counts_it_once_and_matches_predict(tones_run, tmp_path):
    path = write_long_clip(tmp_path / "new/high/long.wav")
    report = sinbasis.evaluate(
        tones_run, data=tmp_path / "new", out=tmp_path / "out", samples=2, attacks=False
    )
    (row,) = sinbasis.predict(tones_run, path)
    assert (report["samples"], report["confusion"]) == (1, [[1, 0], [0, 0]])
    assert report["loss"] == pytest.approx(-np.log(row["p(high)"]), abs=1e-4)


def test_load_dataset_with_long_clips_keeps_their_windows_in_one_split(manifest):
    dataset = load_dataset(manifest, size="8,4")
    assert len(dataset.samples) > 3 * len(dataset.records)
    assert sum(len(set(samples.sample_indices)) for samples in dataset.splits.values()) == 20


def test_predict_on_longer_video_keeps_class_of_its_frequency(tmp_path):
    generator = np.random.default_rng(0)

    def make_frames(period, frame_count):
        centers = 4 + 3 * np.sin(2 * np.pi * np.arange(frame_count) / period + generator.uniform(0, 7))
        return np.exp(-((np.arange(8)[:, None] - centers[:, None, None]) ** 2) / 4).repeat(8, 2)

    for label, period in (("slow", 12), ("fast", 6)):
        (tmp_path / "data" / label).mkdir(parents=True)
        for index in range(15):
            np.save(tmp_path / "data" / label / f"{index}.npy", make_frames(period, 24))
    run = train_in_directory(tmp_path, model="cnn", frames=True, size="8,24", epochs=20)
    (tmp_path / "new").mkdir()
    for name in ("a", "b"):
        tifffile.imwrite(
            tmp_path / f"new/{name}.tif", make_frames(12, 48).astype("f4"), photometric="minisblack"
        )
    rows = sinbasis.predict(run, tmp_path / "new")
    assert [(row["prediction"], len(row["windows"])) for row in rows] == [("slow", 2)] * 2


@pytest.mark.parametrize("is_released", [False, True])
def test_predict_on_float_image_converts_unit_range_and_rejects_other_scales(
    images_run, tmp_path, is_released
):
    run = FIXTURE_DIRECTORY / "images/finished" if is_released else images_run
    original = min((run.parent / "data").glob("*/0.png"))
    pixels = np.asarray(Image.open(original), np.float32)
    for name, scale in (("unit.tif", 1 / 255), ("same.tif", 1), ("large.tif", 257)):
        tifffile.imwrite(tmp_path / name, pixels * scale, photometric="rgb" if pixels.ndim == 3 else None)
    expected, *rows = sinbasis.predict(run, [original, tmp_path / "unit.tif", tmp_path / "same.tif"])
    for row in rows:
        assert row == pytest.approx(expected | {"file": row["file"]}, abs=1e-5)
    with pytest.raises(InputError, match=r"large.tif has values from .* but the training samples had"):
        sinbasis.predict(run, tmp_path / "large.tif")
    arguments = [run, tmp_path / "large.tif", "--extrapolate", "--out", tmp_path / "out.csv"]
    assert main(["predict", *map(str, arguments)]) == 0


FIELDS = np.random.default_rng(0).normal(size=(50, 2, 4, 4)) + np.reshape([0, 1000], (2, 1, 1))


@pytest.mark.parametrize(
    ("gains", "offsets", "message"),
    [
        ((100, 1), (0, 0), "in channel 0"),
        ((0.001, 1), (0, 0), "in channel 0"),
        ((1, 1), (0, -273), "in channel 1"),
    ],
)
def test_value_range_with_one_channel_in_other_unit_names_channel(gains, offsets, message):
    value_range = ValueRange.fit([FIELDS[:25]])
    for values in (*FIELDS[25:], FIELDS[0] * [[[0]], [[1]]]):
        value_range.check(values, False, "a")
    with pytest.raises(InputError, match=message):
        value_range.check(
            FIELDS[0] * np.reshape(gains, (2, 1, 1)) + np.reshape(offsets, (2, 1, 1)), False, "a"
        )


def test_load_dataset_with_one_sample_in_other_unit_names_it(tmp_path):
    inputs = FIELDS[:, 0].copy()
    inputs[7] *= 1000
    np.savez(tmp_path / "a.npz", x=inputs, label=np.arange(50) % 2)
    with pytest.raises(InputError, match=r"x\[7\] has values .* times as large"):
        load_dataset(tmp_path / "a.npz")
    for options in ({"normalise": "sample"}, {"extrapolate": True}):
        assert len(load_dataset(tmp_path / "a.npz", **options).samples) == 50


def write_trace(path, energies, delay_range, delay_count, transpose=False):
    one = torch.ones(1)
    xuv = streaking.Xuv(140 * EV * one, 35 * EV * one, torch.tensor([[2e-3 * FS**2]]))
    infrared = streaking.Infrared(
        8e11 * streaking.W_PER_CM2 * one, 1.68 * streaking.MICRON * one, 13 * FS * one, 0 * one
    )
    energies = torch.linspace(*energies)
    trace = streaking.trace(xuv, infrared.potential, energies * EV, delay_range * FS, delay_count)[0]
    delays = streaking.compute_delays(delay_range, delay_count)
    matrix = np.block(
        [[np.full((1, 1), np.nan), delays[None].numpy()], [energies[:, None].numpy(), trace.numpy()]]
    )
    np.savetxt(path, matrix.T if transpose else matrix, delimiter=",")
    return path


def test_predict_on_trace_with_other_axes_matches_trace_on_training_axes(tmp_path):
    run = train_in_directory(tmp_path, model="cnn", data="streaking", samples=200, size=32, epochs=6)
    paths = (
        write_trace(tmp_path / "same.csv", (55, 175, 32), 20, 32),
        write_trace(tmp_path / "wider.csv", (50, 250, 201), 28, 98),
        write_trace(tmp_path / "transposed.csv", (250, 50, 201), 28, 98, transpose=True),
    )
    expected, *phases = (np.array(list(row.values())[1:]) for row in sinbasis.predict(run, paths))
    for phase in phases:
        assert np.abs(phase - expected).max() < 0.1 * np.abs(expected).max()
    narrow_path = write_trace(tmp_path / "narrow.csv", (90, 175, 32), 20, 32)
    released_run = shutil.copytree(FIXTURE_DIRECTORY.parent / "format-2/sin-cnn", tmp_path / "released")
    for run_directory in (run, released_run):
        with pytest.raises(InputError, match="has a row axis from 90 to 175, but must cover 55 to 175"):
            sinbasis.predict(run_directory, narrow_path)


def test_train_prints_kind_shape_axes_range_and_groups(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(
        tmp_path / "a.npz", x=np.arange(160).reshape(20, 8), axis=np.arange(8) * 10, mass=np.arange(20) / 2
    )
    (tmp_path / "options.yaml").write_text("{model: cnn, data: ~/a.npz, out: ~/run, epochs: 1, width: 2}")
    sinbasis.train(tmp_path / "options.yaml")
    assert (tmp_path / "run/metrics.json").exists()
    assert capsys.readouterr().err.splitlines()[:3] == [
        "Inputs: 20 spectra, 8 points, axis from 0 to 70, values 0 to 159; "
        "converted to 8 points from 0 to 70",
        "Targets: mass (0 to 9.5)",
        "Groups: none",
    ]


def test_load_dataset_with_tiff_stacks_and_image_targets_requires_layout_option(tmp_path):
    for index, stack in enumerate(np.random.default_rng(0).random((10, 6, 8, 8), np.float32)):
        tifffile.imwrite(tmp_path / f"{index}.tif", stack)
        np.save(tmp_path / f"{index}.npy", stack[0])
    (tmp_path / "m.csv").write_text("path,target\n" + "".join(f"{i}.tif,{i}.npy\n" for i in range(10)))
    with pytest.raises(InputError, match="pass --channel-axis first if the pages are channels, or --frames"):
        load_dataset(tmp_path / "m.csv")
    inputs, targets = load_dataset(tmp_path / "m.csv", channel_axis="first").samples[:]
    assert torch.equal(inputs[:, :1], targets)
