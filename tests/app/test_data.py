"""Dataset layouts (class directories, manifests, tables and archives), splits and the sample store."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sinbasis import InputError, data
from sinbasis.config import Config
from sinbasis.data import discovery, inspection, splits
from sinbasis.data.sample import ReadOptions

MANIFEST_ROWS = [
    ("path", "label", "split"),
    ("a.wav", "007", "train"),
    ("b c.wav", "x, y", "train"),
    ("d/é.wav", "007", "test"),
]


def config(source, **options):
    return Config.from_options({"model": "cnn", "data": source, "out": "unused", **options})


def load_dataset(source, **options):
    return data.load_dataset(config(source, **options))


@pytest.fixture
def read_manifest(tmp_path):
    """A function that writes `text` as a manifest and returns each entry's (name, target, split)."""
    (tmp_path / "d").mkdir()
    for name in ("a.wav", "b c.wav", "d/é.wav", *(f"{i}.wav" for i in range(20))):
        (tmp_path / name).touch()

    def read_manifest(text, encoding="utf-8", seed=0):
        (tmp_path / "m.csv").write_bytes(text.encode(encoding))
        run_config = config(tmp_path / "m.csv", seed=seed, val_fraction=0)
        entries = inspection.resolve_entry_labels(discovery.list_data(run_config, ReadOptions()).entries, ())
        split_names = splits.assign_splits(entries, run_config)
        return [(entry.name, entry.target, split) for entry, split in zip(entries, split_names, strict=True)]

    return read_manifest


@settings(max_examples=60)
@given(
    separator=st.sampled_from([",", ";", "\t", ", ", "|"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    preamble=st.sampled_from([[], ["Clips; recorded in March, by label", ""], ["sep=;"]]),
    convert_case=st.sampled_from([str.lower, str.upper, str.title]),
    column_order=st.permutations(range(4)),
    path_separator=st.sampled_from("/\\"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_manifest_in_any_csv_dialect_lists_same_entries(
    read_manifest, separator, newline, preamble, convert_case, column_order, path_separator, encoding
):
    rows = [[*map(convert_case, MANIFEST_ROWS[0]), "Notes"]]
    rows += [
        [path.replace("/", path_separator), f'"{label}"', convert_case(split), ""]
        for path, label, split in MANIFEST_ROWS[1:]
    ]
    lines = [separator.join(row[i] for i in column_order) for row in [*rows, [""] * 4]]
    assert read_manifest(newline.join(preamble + lines), encoding) == MANIFEST_ROWS[1:]


def test_assign_splits_without_test_rows_holds_out_seeded_fifth_of_each_class(read_manifest):
    text = "path,label\n" + "".join(f"{i}.wav,{i % 2}\n" for i in range(20))
    assert sorted(label for _, label, split in read_manifest(text) if split == "test") == ["0", "0", "1", "1"]
    assert read_manifest(text) == read_manifest(text) != read_manifest(text, seed=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\na.wav,x", "no header with the columns path and label"),
        ("path,label,label\na.wav,x,y", "line 1: two columns are named label"),
        ("path,label\na.wav,x\nmissing.wav,y", "line 3: no such file: .*missing.wav"),
        ("path,label\na.wav,x\n\n1.wav,", "line 4: the label is empty"),
        ("path,label\na.wav,x,y", "line 2: the row has more cells than the header"),
        ('path,label\na.wav,"x\n1.wav,y\n2.wav,y', "line 2: unterminated quote"),
        ("path,label,split\na.wav,x,holdout", "line 2: the split must be train, val or test; got 'holdout'"),
        (
            "path,label,split\na.wav,x,train\nd/../a.wav,x,test",
            "line 3: d/../a.wav is listed twice, first at .*line 2",
        ),
        ("path,label\na.wav,x\n1.wav,x", "at least 2 labels; it has 1"),
        ("path,label\na.wav,x\n1.wav,y", "line 2: the label 'x' needs a second, distinct sample"),
        (
            "path,label,split\na.wav,x,train\n1.wav,y,train\n2.wav,z,test",
            "line 4: no training row has the label 'z'",
        ),
        ("path,digit\na.wav,1\n1.wav,2", "line 1: specify the target, with --label .* columns: digit"),
        ("path,side\na.wav,-1.0\n1.wav,1.0", "line 1: specify the target"),
        ("path,kind,mass\na.wav,x,1.5\n1.wav,y,2", "line 1: specify the target"),
        ("path,mass\na.wav,1.5\n1.wav,n/a", "line 3, column mass: 'n/a' is not a valid number"),
        ("path,target\na.wav,1.wav\n2.wav,b.npy", "line 3: no such file: .*b.npy"),
        ("path,label\n", "lists no samples"),
        ("path,label\na.wav,dog\n1.wav,Dog", "line 3: the labels 'dog' and 'Dog' differ only in case"),
    ],
)
def test_manifest_with_invalid_content_reports_line_and_cause(read_manifest, text, message):
    with pytest.raises(InputError, match=message):
        read_manifest(text)


def test_manifest_in_non_utf8_encoding_is_rejected(read_manifest):
    with pytest.raises(InputError, match="not UTF-8"):
        read_manifest("path,label\nd/é.wav,x", "cp1252")


def test_load_dataset_with_changed_test_clip_fits_same_transform(manifest, write_tone):
    before = load_dataset(manifest)
    write_tone("low3.wav", seconds=5, rate=16000)
    after = load_dataset(manifest)
    assert before.schema == after.schema
    assert before.schema.classes == ["high", "low"]
    assert torch.equal(before.splits["train"][:][0], after.splits["train"][:][0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (None, "is not readable audio"),
        ({"seconds": 0}, "has no audio samples"),
        ({"level": float("nan"), "subtype": "FLOAT"}, "contains non-finite values"),
    ],
)
def test_load_dataset_with_invalid_clip_reports_path_and_cause(manifest, write_tone, options, message):
    path = write_tone("low1.wav", **options or {})
    if options is None:
        path.write_text("not audio")
    with pytest.raises(InputError, match=f"line 3: .*low1.wav {message}"):
        load_dataset(manifest)


ARRAYS = np.random.default_rng(0).normal(size=(20, 5, 6)).astype("f4")


def save_arrays(directory, names):
    for name, array in zip(names, ARRAYS, strict=False):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(directory / name, array)


def test_load_dataset_from_class_directories_skips_non_data_files(tmp_path):
    save_arrays(tmp_path / "d", [f"{'ab'[i // 10]}/day 1/{i}.npy" for i in range(20)])
    for name in ("a/.DS_Store", "a/Thumbs.db", "a/README.txt", "b/notes.docx", "labels.txt", ".git/x.npy"):
        (tmp_path / "d" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "d" / name).write_text("not data")
    dataset = load_dataset(tmp_path / "d")
    inputs, labels = dataset.samples[:]
    assert np.array_equal(inputs[:, 0], ARRAYS)
    assert [dataset.schema.classes[i] for i in labels] == ["a"] * 10 + ["b"] * 10
    split_sizes = {name: len(samples) for name, samples in dataset.splits.items()}
    assert split_sizes == {"train": 14, "val": 2, "test": 4}


def test_load_dataset_from_split_directories_uses_their_splits(tmp_path):
    names = [f"{split}/{label}/0.npy" for split in ("Test", "Train", "valid") for label in "ab"]
    save_arrays(tmp_path / "d", names)
    assert load_dataset(tmp_path / "d").split_names == ["test", "test", "train", "train", "val", "val"]


def test_load_dataset_with_several_invalid_files_reports_all(tmp_path):
    save_arrays(tmp_path / "d", [f"{'ab'[i % 2]}/{i}.npy" for i in range(20)])
    np.save(tmp_path / "d/a/2.npy", ARRAYS[2].T)
    np.savetxt(tmp_path / "d/b/x.csv", [[1, 5], [2, 4], [3, 6]])
    with pytest.raises(InputError, match=r"2.npy is 6×5, not 5×6.*\n.*x.csv is a spectrum with an axis"):
        load_dataset(tmp_path / "d")
    (tmp_path / "d/b/x.csv").unlink()
    assert load_dataset(tmp_path / "d", size="4,8").samples.shape == (1, 4, 8)


def test_manifest_with_numeric_or_file_targets_loads_targets(tmp_path):
    save_arrays(tmp_path, [f"{i}.npy" for i in range(20)])
    rows = "".join(f"{i}.npy;{i},5;-{i}e-30;{i}\n" for i in range(10))
    (tmp_path / "m.csv").write_text(f"Path;Mass (g);Charge;id\n{rows}")
    dataset = load_dataset(tmp_path / "m.csv")
    assert dataset.schema.target_names == ["Mass (g)", "Charge"]
    assert dataset.samples[[3]][1].tolist() == [[3.5, -3e-30]]
    assert load_dataset(tmp_path / "m.csv", label="ID", test_fraction=0).schema.classes == list("0123456789")
    (tmp_path / "m.csv").write_text("path,target\n" + "".join(f"{i}.npy,{i + 10}.npy\n" for i in range(10)))
    assert np.array_equal(load_dataset(tmp_path / "m.csv").samples[:][1][:, 0], ARRAYS[10:])


def test_manifest_with_input_and_target_in_one_archive_selects_arrays_by_name(tmp_path):
    for i in range(10):
        np.savez(tmp_path / f"{i}.npz", trace=ARRAYS[i], target=ARRAYS[i + 10, 0])
    (tmp_path / "m.csv").write_text("path,target\n" + "".join(f"{i}.npz,{i}.npz\n" for i in range(10)))
    assert np.array_equal(load_dataset(tmp_path / "m.csv", key="trace").samples[:][1], ARRAYS[10:, 0])
    np.savez(tmp_path / "3.npz", trace=ARRAYS[3], phase=ARRAYS[13, 0])
    with pytest.raises(InputError, match="has the arrays trace, phase; name one of them target"):
        load_dataset(tmp_path / "m.csv", key="trace")


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_archive_with_per_sample_arrays_treats_them_as_columns(tmp_path, suffix):
    def write_archive(**arrays):
        if suffix == "npz":
            np.savez(tmp_path / "a.npz", **arrays)
        else:
            with h5py.File(tmp_path / "a.h5", "w") as file:
                file.update(arrays)
        return tmp_path / f"a.{suffix}"

    dataset = load_dataset(write_archive(traces=ARRAYS, label=np.array([b"x", b"y"] * 10)))
    assert np.array_equal(dataset.samples[:][0][:, 0], ARRAYS)
    assert dataset.schema.classes == ["x", "y"]
    dataset = load_dataset(write_archive(x=ARRAYS[:, 0], y=ARRAYS[:, 1], axis=np.arange(6)[::-1]))
    assert np.array_equal(dataset.samples[:][0][:, 0, 0], ARRAYS[:, 0, ::-1])
    assert np.array_equal(dataset.samples[:][1], ARRAYS[:, 1])
    with pytest.raises(InputError, match="has 20 items in x, but 19 in y"):
        load_dataset(write_archive(x=ARRAYS, y=ARRAYS[1:, 0]))


def write_spectra_table(tmp_path, rows, header="type"):
    lines = [f"{header},{','.join(map(str, range(1800, 1500, -10)))}"]
    lines += [f"{cells},{','.join(map(str, ARRAYS[i].ravel()))}" for cells, i in rows]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    return tmp_path / "t.csv"


def test_spectra_table_with_orange_header_skips_type_and_role_rows(tmp_path):
    path = write_spectra_table(tmp_path, [("ab"[i % 2], i) for i in range(20)])
    path.write_text(path.read_text().replace("\n", f"\nd{',c' * 30}\nclass\n", 1))
    dataset = load_dataset(path)
    assert (dataset.schema.input_transform.start, dataset.schema.input_transform.stop) == (1510, 1800)
    assert np.array_equal(dataset.samples[:][0][:, 0, 0], ARRAYS.reshape(20, 30)[:, ::-1])


def test_remove_duplicates_across_splits_keeps_test_copy(tmp_path):
    rows = [(f"{'ab'[i % 2]},train", i) for i in range(10)] + [("a,train", 2), ("b,test", 3)]
    dataset = load_dataset(write_spectra_table(tmp_path, rows, "label,split"), val_fraction=0)
    assert [len(dataset.splits[name]) for name in ("train", "test")] == [9, 1]
    with pytest.raises(InputError, match=r"line 14 duplicates .*line 4, with a different label"):
        load_dataset(write_spectra_table(tmp_path, [*rows, ("b,train", 2)], "label,split"))


def test_assign_splits_with_groups_keeps_each_group_in_one_split(tmp_path):
    rows = [(f"{'ab'[i % 2]},P{i // 4}", i) for i in range(20)]
    split_names = load_dataset(
        write_spectra_table(tmp_path, rows, "label,patient"), group="Patient"
    ).split_names
    assert sorted(split_names[::4]) == ["test", "train", "train", "train", "val"]
    assert split_names == np.repeat(split_names[::4], 4).tolist()
    rows = [(f"{cells},{'train' if i else 'test'}", i) for cells, i in rows]
    with pytest.raises(InputError, match="line 3: the group 'p0' is in both test and train"):
        load_dataset(write_spectra_table(tmp_path, rows, "label,patient,split"), group="patient")


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1), st.floats(0.05, 0.9))
def test_hold_out_with_any_groups_divides_no_group_and_leaves_every_class(rows, fraction):
    labels, groups = zip(*rows, strict=True)
    held_out = set(splits.select_holdout_indices(labels, groups, fraction, "seed"))
    remaining = set(range(len(rows))) - held_out
    assert not {groups[i] for i in held_out} & {groups[i] for i in remaining}
    assert {labels[i] for i in remaining} == set(labels)


def test_load_dataset_without_sample_cache_returns_same_samples(manifest, monkeypatch):
    cached = load_dataset(manifest).splits["test"]
    monkeypatch.setattr(inspection, "MAX_CACHED_BYTES", 0)
    uncached = load_dataset(manifest).splits["test"]
    assert torch.equal(pickle.loads(pickle.dumps(uncached))[:][0], cached[:][0])


def test_simulate_dataset_with_cache_file_reuses_it_unless_truncated(tmp_path):
    dataset = load_dataset("streaking", samples=40, size=16)
    (path,) = (tmp_path / "cache" / "data").iterdir()
    inputs, targets = dataset.samples[:]
    modification_time = path.stat().st_mtime_ns
    assert load_dataset("streaking", samples=40, size=16, seed=1).split_names != dataset.split_names
    assert path.stat().st_mtime_ns == modification_time
    del dataset
    path.write_bytes(b"cut")
    assert torch.equal(load_dataset("streaking", samples=40, size=16).samples[:][0], inputs)
    assert (inputs.shape, targets.shape) == ((40, 1, 16, 16), (40, 32))
