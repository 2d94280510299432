"""Labels, groups and duplicates: what would make a score wrong with no error."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import sinbasis
from sinbasis import InputError, runs
from sinbasis.data.labels import resolve_labels
from sinbasis.tasks.supervised import figures

from .test_data import load_dataset

QUICK = dict(model="cnn", width=4, epochs=1)
CAFE = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")]


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    monkeypatch.setattr(figures, "draw_figures", lambda *_, **__: None)


def evaluate_run(run, **options):
    return sinbasis.evaluate(run, samples=1, attacks=False, **options)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["0.0", "1", "0", "1,0"], ["0", "1", "0", "1"]),
        (["0.0", "1.0", "0.5"], ["0.0", "1.0", "0.5"]),
        ([*reversed(CAFE), "tea"], [CAFE[0], CAFE[0], "tea"]),
        (["a b", "a\u00a0b", "a  b\u200b"], ["a b"] * 3),
        (["Na", "none", "-", "+", "x, y", "1,5", "2,5", "-1", "1"],) * 2,
    ],
    ids=str,
)
def test_resolve_labels_with_equivalent_spellings_merges_them(labels, expected):
    assert resolve_labels(labels, (), str) == expected


@pytest.mark.parametrize(
    ("label", "message"),
    [
        *(
            (text, "is a missing value")
            for text in ("#N/A", "#DIV/0!", "#NAME?", "nan", "NaN", "NA", "n/a", "NULL")
        ),
        *((text, "lists several classes") for text in ("even;high", "x|y", "even, high", "['even', 'x']")),
        *((text, "differ only in case or notation") for text in ("Even", "007", "+7", "sea_lion")),
    ],
)
def test_resolve_labels_with_ambiguous_label_names_its_row(label, message):
    with pytest.raises(InputError, match=f"^3: .*{message}"):
        resolve_labels(["even", "7", "sea lion", label], (), str)


def test_resolve_labels_with_known_classes_uses_their_spelling():
    assert resolve_labels(["1", "NA", CAFE[0]], {"1.0", "NA", CAFE[1]}, str) == ["1.0", "NA", CAFE[1]]


def write_patients(directory, name="first", header="label,patient", format_cells=None):
    """Write a manifest of 4 arrays for each of 10 patients."""
    generator, lines = np.random.default_rng(list(name.encode())), [f"path,{header}"]
    for index in range(40):
        np.save(directory / f"{name}{index}.npy", generator.normal(size=(6, 6)))
        cells = format_cells(index) if format_cells else f"{'ab'[index // 4 % 2]},{index // 4}"
        lines.append(f"{name}{index}.npy,{cells}")
    (directory / f"{name}.csv").write_text("\n".join(lines))
    return directory / f"{name}.csv"


def count_divided_patients(dataset):
    return sum(len(set(splits)) > 1 for splits in np.reshape(dataset.split_names, (10, 4)))


@pytest.mark.parametrize("column", ["patient", "Subject", "speaker_id", "PatientID", "Participant No."])
def test_load_dataset_with_group_column_splits_by_it_unless_disabled(tmp_path, column):
    spellings = "{}", "0{}", "{}.0", "{}"
    path = write_patients(
        tmp_path,
        header=f"kind,{column}",
        format_cells=lambda i: f"{'ab'[i // 20]},{spellings[i % 4].format(i // 4)}",
    )
    dataset = load_dataset(path)
    assert count_divided_patients(dataset) == 0
    assert f"Groups: by {column}, 7 train, 1 val, 2 test; --group none turns this off" in dataset.description
    assert count_divided_patients(load_dataset(path, group="none")) > 0


@pytest.mark.parametrize("seed", range(3))
def test_load_dataset_with_few_large_groups_tests_every_class(tmp_path, seed):
    path = write_patients(tmp_path, format_cells=lambda index: f"{index // 20},{index // 10}")
    records = load_dataset(path, seed=seed).records.values()
    for split in ("train", "test"):
        assert {record.target for record in records if record.split == split} == {"0", "1"}


def test_load_dataset_with_group_column_as_label_does_not_group(tmp_path):
    path = write_patients(tmp_path, header="speaker", format_cells=lambda i: f"s{i // 4}")
    assert load_dataset(path).split_names.count("test") == 10


def test_load_dataset_with_split_column_that_divides_groups_keeps_it_and_says_so(tmp_path):
    path = write_patients(
        tmp_path,
        header="label,speaker,split",
        format_cells=lambda i: f"{i % 2},{i // 4},{'train' if i % 3 else 'test'}",
    )
    dataset = load_dataset(path)
    assert dataset.split_names.count("test") == 14
    assert "not that of a new speaker" in dataset.description[-1]


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        (
            "label,patient,specimen",
            "1,1",
            "patient and specimen each identify groups; select one with --group",
        ),
        ("label,patient", "#N/A", "line 2: the patient is missing"),
        ("label,patient", "1", "too few samples or groups to hold out a test set; pass --group none"),
    ],
)
def test_load_dataset_with_unusable_groups_names_option(tmp_path, header, cells, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_patients(tmp_path, header=header, format_cells=lambda i: f"{i % 2},{cells}"))


def downgrade_to_format_2(run):
    """Remove what format 2 does not record about the samples."""
    (run / runs.DETAILS_FILENAME).unlink()
    run_config = runs.read_config(run) | {"format": 2}
    (run / runs.CONFIG_FILENAME).write_text(json.dumps(run_config))


@pytest.mark.parametrize("format_version", [2, 3])
def test_evaluate_with_data_excludes_training_groups(tmp_path, capsys, format_version):
    sinbasis.train(**QUICK, data=write_patients(tmp_path), out=tmp_path / "run")
    assert "Groups: by patient" in capsys.readouterr().err
    if format_version == 2:
        downgrade_to_format_2(tmp_path / "run")
    second = write_patients(tmp_path, "second")
    assert evaluate_run(tmp_path / "run", data=second)["samples"] == 8
    assert evaluate_run(tmp_path / "run", data=second, group="none")["samples"] == 40
    ungrouped = write_patients(tmp_path, "third", "label", lambda index: "ab"[index % 2])
    assert evaluate_run(tmp_path / "run", data=ungrouped)["samples"] == 40
    assert "has no column patient" in capsys.readouterr().err


def write_images(directory, convert):
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 12, 12), np.uint8)):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        convert(pixels).save(directory / "ab"[index % 2] / f"{convert.__name__}{index}.png")


def convert_to_rgb(pixels):
    return Image.fromarray(pixels).convert("RGB")


def convert_to_16_bits(pixels):
    return Image.fromarray(pixels.astype(np.uint16) * 257)


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("convert", [convert_to_rgb, convert_to_16_bits])
def test_load_dataset_with_copies_in_other_encoding_keeps_one(tmp_path, convert, size):
    for converter in (Image.fromarray, convert):
        write_images(tmp_path / "data", converter)
    split_names = load_dataset(tmp_path / "data", size=size).split_names
    assert (len(split_names), split_names.count("test")) == (20, 4)


def test_evaluate_with_data_excludes_converted_and_edited_training_samples(tmp_path):
    write_images(tmp_path / "data", Image.fromarray)
    write_images(tmp_path / "copies", convert_to_rgb)
    sinbasis.train(**QUICK, data=tmp_path / "data", out=tmp_path / "run")
    assert evaluate_run(tmp_path / "run", data=tmp_path / "copies")["samples"] == 4
    name = next(
        name for name, record in runs.read_records(tmp_path / "run").items() if record.split == "train"
    )
    Image.open(tmp_path / "data" / name).rotate(1, Image.Resampling.BILINEAR).save(tmp_path / "data" / name)
    assert evaluate_run(tmp_path / "run", data=tmp_path / "data")["samples"] == 4


def swap_labels(path):
    path.write_text(path.read_text().replace(",a,", ",c,").replace(",b,", ",a,").replace(",c,", ",b,"))


def rename_groups(path):
    path.write_text(path.read_text().replace(",a,", ",a,x").replace(",b,", ",b,x"))


def change_values(path):
    for array_path in path.parent.glob("*.npy"):
        np.save(array_path, np.load(array_path) + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_labels, r"the target of first\d+.npy changed from '.' to '.', and \d+ more"),
        (rename_groups, r"the group of first\d+.npy changed from '\d' to 'x\d'"),
        (change_values, r"the values of first\d+.npy changed"),
    ],
)
def test_evaluate_and_resume_with_changed_data_say_what_changed(tmp_path, change, message):
    path = write_patients(tmp_path)
    sinbasis.train(**QUICK, data=path, out=tmp_path / "run")
    unfinished_run = shutil.copytree(tmp_path / "run", tmp_path / "unfinished")
    (unfinished_run / runs.METRICS_FILENAME).unlink()
    change(path)
    with pytest.raises(InputError, match=message):
        evaluate_run(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        sinbasis.train(out=unfinished_run, resume=True)


def test_evaluate_with_swapped_label_names_is_rejected_with_data_and_for_format_2(tmp_path):
    path = write_patients(tmp_path)
    sinbasis.train(**QUICK, data=path, out=tmp_path / "run")
    swap_labels(path)
    with pytest.raises(InputError, match=r"20 samples that had the label 'a' .* now have the label 'b'"):
        evaluate_run(tmp_path / "run", data=path)
    downgrade_to_format_2(tmp_path / "run")
    with pytest.raises(InputError, match="a label or a target, or the order of the samples, changed"):
        evaluate_run(tmp_path / "run")


def test_train_with_rare_class_balances_loss_and_reports_recall(tmp_path):
    labels = (np.arange(620) < 20).astype(int)
    inputs = np.random.default_rng(0).normal(size=(620, 16))
    inputs[:20, 4:10] += 1
    np.savez(tmp_path / "data.npz", x=inputs, label=labels)
    options = dict(model="cnn", width=4, epochs=8, data=tmp_path / "data.npz")
    balanced = sinbasis.train(**options, out=tmp_path / "balanced")
    unbalanced = sinbasis.train(**options, out=tmp_path / "unbalanced", balance=False)
    assert unbalanced["test_recall_by_class"] == {"0": 1, "1": 0}
    assert unbalanced["test_balanced_accuracy"] == 0.5
    assert unbalanced["test_f1"] == pytest.approx(120 / 244)
    assert min(balanced["test_recall_by_class"].values()) >= 0.5
