"""Training at one size, and evaluating or predicting at another."""

import csv
import json
import math

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import sinbasis
from sinbasis import InputError, runs, tasks
from sinbasis.cli import main
from sinbasis.config import Config
from sinbasis.data import readers
from sinbasis.data.sample import ReadOptions, make_sample
from sinbasis.data.transforms import resize_array
from sinbasis.models import Architecture
from sinbasis.tasks.supervised import predictor
from sinbasis.utils.interpolation import resize_tensor

from .test_data import load_dataset
from .test_new_data import train_in_directory

TRAINING_SIZE = (8, 16)


def make_fields(size, sample_count, seed=0, channel_count=2):
    """Return plane waves, (sample_count, channel_count, *size), and a target that is a shifted copy.

    One seed gives the same continuous functions at every size.
    """
    generator, shape = np.random.default_rng(seed), (sample_count, channel_count, *[1] * len(size))
    amplitude, phase = generator.uniform(0.5, 1.5, shape), generator.uniform(0, 7, shape)
    angle = 2 * np.pi * sum(np.meshgrid(*(np.arange(length) / length for length in size), indexing="ij"))
    x, y = amplitude * np.sin(angle + phase), 2 + amplitude * np.cos(angle + phase)
    return x.astype("f4"), y.astype("f4")


def write_fields(path, *args, **kwargs):
    x, y = make_fields(*args, **kwargs)
    np.savez(path, x=x, y=y)
    return path


def compute_relative_l2(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def build_run_config(path, model, **options):
    """Return the config.json of a new run, without training it."""
    config = Config.from_options({"model": model, "data": path, "out": "unused", "width": 4} | options)
    return json.loads(json.dumps(tasks.load_task(config).resolve_settings()))


@pytest.fixture(autouse=True)
def _skip_plot_rendering(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kwargs: None)


@pytest.fixture(scope="module")
def field_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fields")
    data = write_fields(directory / "train.npz", TRAINING_SIZE, 90)
    return train_in_directory(directory, model="sonic", data=data, depth=1, epochs=12, lr=0.05)


def test_predict_on_mixed_sizes_returns_fields_at_each_size(field_run, tmp_path):
    pairs = [make_fields(size, 1, seed=1) for size in (TRAINING_SIZE, (16, 32), (13, 50), (6, 12))]
    for index, (x, _) in enumerate(pairs):
        np.save(tmp_path / f"{index}.npy", x[0])
    rows = sinbasis.predict(field_run, sorted(tmp_path.glob("*.npy")), tmp_path / "out")
    for row, (_, y) in zip(rows, pairs, strict=True):
        assert compute_relative_l2(np.load(row["prediction"]), y[0]) < 0.08


def test_evaluate_on_mixed_sizes_reports_relative_l2_of_predictions(field_run, tmp_path, capsys):
    lines, errors = ["path,target"], []
    for index, size in enumerate([(16, 32), TRAINING_SIZE, (16, 32)]):
        (x,), (y,) = make_fields(size, 1, seed=index + 1)
        np.savez(tmp_path / f"{index}.npz", x=x, y=y)
        lines.append(f"{index}.npz,{index}.npz")
        (row,) = sinbasis.predict(field_run, tmp_path / f"{index}.npz")
        errors.append(compute_relative_l2(row["prediction"], y))
    (tmp_path / "test.csv").write_text("\n".join(lines))
    options = ["--data", tmp_path / "test.csv", "--out", tmp_path / "out", "--samples", 2, "--no-attacks"]
    assert main(["evaluate", *map(str, [field_run, *options])]) == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["relative_l2"] == pytest.approx(np.mean(errors), rel=1e-4)
    actual = {size: (item["samples"], item["relative_l2"]) for size, item in report["by_size"].items()}
    assert actual["8×16"] == pytest.approx((1, errors[1]), rel=1e-4)
    assert actual["16×32"] == pytest.approx((2, np.mean(errors[::2])), rel=1e-4)
    assert f"relative L2 {np.mean(errors):.3g}" in capsys.readouterr().out
    assert 0 < json.loads((field_run / "metrics.json").read_text())["test_relative_l2"] < 0.08


def test_evaluate_on_finer_copies_of_training_fields_excludes_them(field_run, tmp_path):
    data = write_fields(tmp_path / "fine.npz", (16, 32), 90)
    report = sinbasis.evaluate(field_run, data=data, out=tmp_path / "out", samples=1, attacks=False)
    assert report["samples"] == len(json.loads((field_run / "samples.json").read_text())["test"])


def test_evaluate_with_zero_target_omits_it_from_relative_l2(field_run, tmp_path):
    x, y = make_fields(TRAINING_SIZE, 2, seed=1)
    np.savez(tmp_path / "a.npz", x=x, y=y * np.reshape([1, 0], (2, 1, 1, 1)))
    report = sinbasis.evaluate(field_run, data=tmp_path / "a.npz", out=tmp_path / "out", attacks=False)
    expected = compute_relative_l2(sinbasis.predict(field_run, tmp_path / "a.npz")[0]["prediction"], y[0])
    assert report["relative_l2"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3, 16, 32), "has 3 channels, but the model expects 2"),
        ((64,), "is a signal of 64 points, but the model expects a 2-D array of 8×16 points"),
        ((1, 2, 8, 8, 16), "is a volume of 8×8×16 points, but the model expects a 2-D array"),
        ((2, 16, 8), "is 16×8, and the training arrays are 8×16, so its axes appear to be swapped"),
        ((2, 33, 17), "appear to be swapped"),
        ((2, 3, 6), "the coarsest grid for this model is 4×4"),
        ((2, 8, 200), "may differ by a factor of at most 8"),
    ],
)
def test_predict_on_incompatible_shape_names_cause(field_run, tmp_path, shape, message):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=shape))
    with pytest.raises(InputError, match=message):
        sinbasis.predict(field_run, tmp_path / "a.npy")


def test_evaluate_with_target_of_other_size_than_input_names_both(field_run, tmp_path):
    np.savez(tmp_path / "a.npz", x=make_fields((16, 32), 2, seed=1)[0], y=make_fields(TRAINING_SIZE, 2)[1])
    with pytest.raises(InputError, match="has size 16×32, but its target has size 8×16"):
        sinbasis.evaluate(field_run, data=tmp_path / "a.npz", out=tmp_path / "out")


def test_loaded_model_above_point_limit_resamples_input_and_output(field_run, monkeypatch):
    model, sizes = runs.load(field_run)[0], []
    model.network.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2:]))
    monkeypatch.setattr(predictor, "MAX_NETWORK_POINT_COUNT", 16 * 32)
    for size in ((12, 24), (64, 128)):
        x, y = make_fields(size, 1, seed=1)
        assert compute_relative_l2(model(torch.from_numpy(x)).detach().numpy(), y) < 0.08
    assert sizes == [(12, 24), (16, 32)]


@pytest.mark.parametrize(
    ("model_name", "options", "is_old"),
    [("cnn", {}, False), ("sonic", {"size": "4,8"}, False), ("sonic", {}, True), ("fno", {}, True)],
)
def test_fixed_size_model_resamples_input_and_field(tmp_path, model_name, options, is_old):
    run_config = build_run_config(write_fields(tmp_path / "a.npz", TRAINING_SIZE, 10), model_name, **options)
    if is_old:
        del run_config["architecture"]["revision"], run_config["architecture"]["is_field"]
        del run_config["preprocessing"]["native"], run_config["aligns_targets"]
    model, x = runs.build_model(run_config).eval(), torch.from_numpy(make_fields((20, 40), 2)[0])
    expected = resize_tensor(model(resize_tensor(x, model.schema.input_transform.shape[1:])), (20, 40))
    torch.testing.assert_close(model(x), expected, atol=1e-5, rtol=1e-5)


def test_run_without_aligns_targets_resumes_with_its_target_layout(tmp_path):
    config = Config.from_options(
        {"model": "cnn", "data": tmp_path / "a.npz", "out": "-", "channel_axis": "first"}
    )
    run_config = build_run_config(write_fields(config.data, (12,), 10), "cnn", channel_axis="first")
    assert tasks.load_task(config, run_config | {"format": 3}).schema.output_shape == (2, 1, 12)
    del run_config["aligns_targets"]
    assert tasks.load_task(config, run_config | {"format": 3}).schema.output_shape == (1, 2, 12)


def write_task(path, task, size, sample_count, seed, channel_count):
    """Write a field task, or one whose target is the first value or whether the amplitude exceeds 1."""
    x, y = make_fields(size, sample_count, seed, channel_count)
    first_channel = x[:, 0].reshape(sample_count, -1)
    if task == "field":
        targets = {"y": y}
    else:
        x = x[:, :1].repeat(channel_count, 1)
        is_large = math.sqrt(2) * first_channel.std(1) > 1
        targets = {"label": is_large} if task == "class" else {"first_value": first_channel[:, 0]}
    np.savez(path, x=x, **targets)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "task", "size", "channel_count"),
    [
        ("sonic", "field", (16,), 1),
        ("sonic", "field", (6, 6, 8), 2),
        ("sonic", "class", (8, 8, 8), 1),
        ("sonic", "vector", (16,), 6),
        ("sonic", "vector", (8, 8), 6),
        ("fno", "field", (16,), 6),
        ("fno", "field", (8, 8), 2),
        ("fno", "field", (6, 6, 8), 1),
        ("fno", "vector", (8, 8, 8), 2),
        ("fno", "class", (16,), 1),
        ("cnn", "field", (32,), 1),
        ("cnn", "vector", (16, 16), 1),
    ],
    ids=str,
)
def test_evaluate_at_finer_size_has_small_error(tmp_path, model, task, size, channel_count):
    data = write_task(tmp_path / "train.npz", task, size, 80, 0, channel_count)
    options = {"channel_axis": "first"} if len(size) == 1 and channel_count > 1 else {}
    run = train_in_directory(tmp_path, model=model, data=data, depth=1, epochs=15, lr=0.03, **options)
    data = write_task(tmp_path / "fine.npz", task, [2 * length for length in size], 12, 1, channel_count)
    report = sinbasis.evaluate(run, data=data, samples=1, attacks=len(size) == 1)
    assert report["samples"] == len(sinbasis.predict(run, data)) == 12
    if task == "class":
        assert report["accuracy"] >= 0.75
    else:
        assert report["mse_over_variance"] < 0.25


def test_predict_on_signals_of_mixed_lengths_writes_column_for_each_point(tmp_path):
    x, y = make_fields((12,), 20, channel_count=1)
    np.savez(tmp_path / "train.npz", x=x[:, 0], y=y[:, 0])
    run = train_in_directory(tmp_path, model="fno", data=tmp_path / "train.npz", depth=1, epochs=1)
    for name, length in (("a", 12), ("b", 24)):
        np.save(tmp_path / f"{name}.npy", make_fields((length,), 1, channel_count=1)[0][0, 0])
    sinbasis.predict(run, [tmp_path / "a.npy", tmp_path / "b.npy"], tmp_path / "out.csv")
    header, coarse, fine = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["file", *map(str, range(24))]
    assert coarse[13:] == [""] * 12
    expected = runs.load(run)[0](torch.from_numpy(np.load(tmp_path / "b.npy")).view(1, 1, 1, 24))
    assert list(map(float, fine[1:])) == pytest.approx(expected[0].tolist())


def test_default_batch_size_for_large_volumes_is_bounded_by_point_count():
    shape = (1, 64, 64, 64)
    assert predictor.limit_batch_size(64, Architecture("sonic", shape, shape, revision=2)) == 4
    assert predictor.limit_batch_size(64, Architecture("cnn", (1, 256, 256), (3,), revision=2)) == 64


def test_schema_of_vector_with_resized_input_length_is_not_field(tmp_path):
    np.savez(tmp_path / "a.npz", x=make_fields((24,), 10)[0][:, 0], y=make_fields((12,), 10)[1][:, 0])
    assert not load_dataset(tmp_path / "a.npz", size=12).schema.is_field


@settings(max_examples=30)
@given(
    size=st.lists(st.integers(2, 9), min_size=1, max_size=3),
    channel_count=st.integers(1, 12),
    is_last=st.booleans(),
)
def test_read_field_with_known_channels_or_size_returns_channels_first(
    tmp_path_factory, size, channel_count, is_last
):
    if channel_count in size:
        channel_count += 12
    values = np.random.default_rng(0).random((channel_count, *size), np.float32)
    expected = values[:, None] if len(size) == 1 else values
    np.save(
        path := tmp_path_factory.mktemp("field") / "a.npy", np.moveaxis(values, 0, -1) if is_last else values
    )
    target = readers.read_target(path, ReadOptions(axes="none"), make_sample("array", expected[:1]).metadata)
    assert np.array_equal(target.values, expected)
    if len(size) > 1:
        assert np.array_equal(
            readers.read_sample(path, ReadOptions(channel_count=channel_count)).values, expected
        )


def test_load_dataset_with_volumes_reads_cubes_and_channel_axis_none(tmp_path):
    for size, options in (((6, 6, 6), {}), ((5, 10, 10), {"channel_axis": "none"})):
        x, y = make_fields(size, 10)
        np.savez(tmp_path / "a.npz", x=x[:, 0], y=y[:, 0])
        inputs, targets = load_dataset(tmp_path / "a.npz", **options).samples[:]
        assert np.array_equal(inputs, x[:, :1])
        assert np.array_equal(targets, y[:, :1])
    assert load_dataset(tmp_path / "a.npz", size=4, **options).schema.output_shape == (1, 4, 4, 4)
    with pytest.raises(InputError, match=r"cnn does not support volumes.*use sonic or fno"):
        runs.build_model(build_run_config(tmp_path / "a.npz", "cnn", **options))
    tifffile.imwrite(tmp_path / "a.tif", x[0, 0])
    assert np.array_equal(readers.read_sample(tmp_path / "a.tif", ReadOptions(volumes=True)).values, x[0, :1])


def test_load_dataset_with_descending_axis_keeps_signal_and_target_aligned(tmp_path):
    x, _ = make_fields((12,), 10)
    np.savez(tmp_path / "a.npz", x=x, y=x[:, 0], column_axis=np.geomspace(9, 1, 12))
    inputs, targets = load_dataset(tmp_path / "a.npz", channel_axis="first").samples[:]
    assert torch.equal(inputs[:, 0, 0], targets)


def test_resize_array_of_volume_averages_each_axis():
    ramps = np.stack(np.meshgrid(*(np.arange(length, dtype="f4") for length in (8, 12, 16)), indexing="ij"))
    expected = ramps.reshape(3, 4, 2, 6, 2, 8, 2).mean((2, 4, 6))
    interior = np.s_[:, 1:-1, 1:-1, 1:-1]
    np.testing.assert_allclose(resize_array(ramps, (4, 6, 8))[interior], expected[interior], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "size"), [("sonic", (8, 12)), ("fno", (16,))], ids=str)
def test_exported_field_model_accepts_other_size(tmp_path, model, size):
    data = write_fields(tmp_path / "a.npz", size, 12, channel_count=1)
    run = train_in_directory(tmp_path, model=model, data=data, width=4, depth=1, epochs=1)
    sinbasis.export(run, tmp_path / "export")
    x = make_fields([3 * length + 1 for length in size], 2, channel_count=1)[0]
    x = torch.from_numpy(x[:, :, None] if len(size) == 1 else x)
    expected = runs.load(run)[0](x).detach().numpy()
    (onnx_output,) = onnxruntime.InferenceSession(tmp_path / "export/model.onnx").run(None, {"x": x.numpy()})
    for output in (onnx_output, torch.export.load(tmp_path / "export/model.pt2").module()(x).numpy()):
        assert compute_relative_l2(output, expected) < 1e-4
