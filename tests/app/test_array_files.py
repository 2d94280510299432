"""NumPy and HDF5 files: single samples, and archives of samples."""

import io
import os
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sinbasis import InputError
from sinbasis.config import Config
from sinbasis.data import archives
from sinbasis.data.readers import array_files, arrays, read_sample
from sinbasis.data.readers.patterns import make_temporal_pattern
from sinbasis.data.sample import ReadOptions, SampleFormatError

IMAGE = np.random.default_rng(0).integers(0, 250, (6, 9))
LABELS = np.arange(6) % 3


def make_values(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def write_archive(path, **contents):
    if path.suffix == ".npz":
        np.savez_compressed(path, **contents)
    else:
        with h5py.File(path, "w") as file:
            file.update(contents)
    return path


def read_values(directory, values, **options):
    np.save(directory / "a.npy", values)
    return read_sample(directory / "a.npy", ReadOptions(**options))


def list_entries(path, key=None, channel_axis=None, **options):
    config = Config(model="cnn", data=str(path), out="unused", **options)
    return archives.list_archive(path, config, ReadOptions(key, channel_axis=channel_axis)).entries


@pytest.fixture(params=["a.npz", "a.h5"])
def archive_path(request, tmp_path):
    return tmp_path / request.param


IMAGE_WRITERS = {
    "a.npy": lambda path: np.save(path, np.asfortranarray(IMAGE.astype(">u2"))),
    "last.npy": lambda path: np.save(path, IMAGE[..., None]),
    "a.npz": lambda path: np.savez(path, trace=IMAGE, delays=np.arange(9), settings={"gain": 2}),
    "a.H5": lambda path: write_archive(path, **{"scan/trace": IMAGE, "note": "a", "b": h5py.Empty("f")}),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_read_array_with_any_format_returns_same_values(tmp_path, name):
    IMAGE_WRITERS[name](tmp_path / name)
    sample = read_sample(tmp_path / name)
    assert np.array_equal(sample.values, IMAGE[None])
    assert sample.metadata.max_value == (65535 if name == "a.npy" else 0)


@pytest.mark.parametrize(
    ("shape", "channel_axis", "expected_axis"),
    [
        ((3, 20, 30), None, 0),
        ((20, 30, 3), None, 2),
        ((20, 30, 1), "first", 2),
        ((5, 16, 16), None, 0),
        ((16, 16, 5), None, 2),
        ((16, 16, 200), None, 2),
        ((4, 4, 3), None, 2),
        ((6, 24, 40), None, 0),
        ((24, 40, 6), None, 2),
        ((12, 1, 100), None, 0),
        ((1, 100, 12), "last", 2),
        ((16, 16, 5), "first", 0),
        ((10, 12, 14), "last", 2),
    ],
)
def test_read_array_with_three_dimensions_finds_channels(tmp_path, shape, channel_axis, expected_axis):
    sample = read_values(tmp_path, make_values(*shape), channel_axis=channel_axis)
    assert sample.metadata.kind == "array"
    assert np.array_equal(sample.values, np.moveaxis(make_values(*shape), expected_axis, 0))


@settings(max_examples=40)
@given(shape=st.tuples(st.integers(1, 12), st.integers(5, 30), st.integers(5, 30)), is_last=st.booleans())
def test_read_array_with_channel_axis_option_returns_channels_first(tmp_path, shape, is_last):
    expected = make_values(*shape)
    stored = np.moveaxis(expected, 0, -1) if is_last else expected
    actual = read_values(tmp_path, stored, channel_axis="last" if is_last else "first")
    assert np.array_equal(actual.values, expected)


def test_read_array_with_matrix_and_channel_axis_returns_signals(tmp_path):
    assert np.array_equal(read_values(tmp_path, IMAGE, channel_axis="first").values, IMAGE[:, None])
    assert np.array_equal(read_values(tmp_path, IMAGE.T, channel_axis="last").values, IMAGE[:, None])


@pytest.mark.parametrize("shape", [(7, 8, 9), (3, 8, 9), (7, 8, 9, 3), (7, 3, 8, 9)])
def test_read_array_with_frames_option_returns_video(tmp_path, shape):
    values = make_values(*shape)
    expected = make_temporal_pattern(np.moveaxis(values, 1, -1) if shape[1] == 3 else values)
    assert read_values(tmp_path, values, frames=True).compute_digest() == expected.compute_digest()


def test_read_array_with_two_series_is_spectrum_only_with_axis(tmp_path):
    pair = np.stack([1e12 - np.arange(9.0), IMAGE[0]])
    for values in (pair, pair.T, pair[::-1]):
        sample = read_values(tmp_path, values)
        assert np.array_equal(sample.axes[1], pair[0, ::-1])
        assert np.array_equal(sample.values.ravel(), IMAGE[0, ::-1])
    trigger = np.stack([np.arange(9) > 4, IMAGE[0]])
    assert np.array_equal(read_values(tmp_path, trigger, axes="none").values[0], trigger)
    assert read_values(tmp_path, trigger, axes="row").metadata.kind == "spectrum"
    assert np.array_equal(read_values(tmp_path, IMAGE[:2]).values[0], IMAGE[:2])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (make_values(10, 12, 14), "--channel-axis first or last"),
        (make_values(2, 50, 3), "--channel-axis first or last"),
        (make_values(7, 8, 9, 6), "first or last for a volume, or --frames"),
        (make_values(2, 2, 2, 2, 2), "at most 4 dimensions"),
        (np.stack([np.arange(9) > 4, IMAGE[0]]), "only 2 distinct values; specify --axes row"),
        (np.array([{}, {}]), "has pickled Python objects"),
        (np.zeros(3, "f4,i4"), "is a structured array with the fields f0, f1"),
        (np.ones((4, 4), "c8"), "has dtype complex64; expected real numbers"),
        (np.full((4, 4), 1e300), "overflows float32"),
        (np.array([1, np.nan]), "contains non-finite values"),
        (1e9 + np.linspace(0, 1, 9), "float32 can't resolve"),
        (10**12 + IMAGE, "float32 can't resolve"),
        (1e-50 * IMAGE, "float32 can't resolve"),
        (np.ones((0, 4)), r"has shape \(0, 4\)"),
    ],
)
def test_read_array_with_invalid_values_reports_path_and_cause(tmp_path, values, message):
    with pytest.raises(InputError, match=f"a.npy .*{message}"):
        read_values(tmp_path, values)


def test_read_array_with_constant_or_rounding_noise_is_accepted(tmp_path):
    for values in (np.zeros(3), np.array([0.1 + 0.2, 0.3]), np.array([2**23, 2**23 + 1])):
        assert np.array_equal(read_values(tmp_path, values).values.ravel(), values.astype("f4"))


def test_make_array_sample_with_masked_values_is_refused():
    with pytest.raises(SampleFormatError, match="has masked values"):
        arrays.make_array_sample(np.ma.masked_less(IMAGE, 50), ReadOptions())


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5"])
def test_read_array_with_corrupt_file_reports_path(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_text("damaged")
    with pytest.raises(InputError, match=f"a.{suffix} can't be read"):
        read_sample(tmp_path / f"a.{suffix}")


def test_read_array_with_two_arrays_in_npy_is_refused(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, IMAGE)
        np.save(file, IMAGE)
    with pytest.raises(InputError, match="has data after its first array"):
        read_sample(tmp_path / "a.npy")


@pytest.mark.parametrize("shape", [(10**7, 4, 4), (1 << 20, 1 << 20)])
def test_open_arrays_with_huge_declared_shape_is_refused_before_reading(tmp_path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=True)
    for name, message in (("a.npy", "is truncated"), ("a.npz", "is truncated"), ("a.h5", "stores only 0")):
        for read in (read_sample, list_entries):
            with pytest.raises(InputError, match=message):
                read(tmp_path / name)


def test_read_array_with_several_arrays_selects_by_key(archive_path):
    write_archive(archive_path, dark=IMAGE * 0, light=IMAGE)
    with pytest.raises(InputError, match="has the arrays dark, light; select the input with --key"):
        read_sample(archive_path)
    assert np.array_equal(read_sample(archive_path, ReadOptions("/light")).values[0], IMAGE)


@pytest.mark.parametrize("shape", [(9,), (1, 9), (9, 1)])
def test_axis_in_file_or_archive_makes_ascending_spectra(archive_path, shape):
    axis = np.geomspace(900, 400, 9)
    single = read_sample(write_archive(archive_path, x=IMAGE[2].reshape(shape), Axis=axis.reshape(shape)))
    write_archive(archive_path, spectra=IMAGE, axis=axis.reshape(shape), label=LABELS[:, None])
    for sample in (single, list_entries(archive_path)[2].read()):
        assert sample.metadata.kind == "spectrum"
        assert np.array_equal(sample.axes[1], axis[::-1])
        assert np.array_equal(sample.values.ravel(), IMAGE[2, ::-1])


def test_list_archive_with_axis_for_each_sample_uses_it(archive_path):
    axes = np.arange(54.0).reshape(6, 9)
    entries = list_entries(write_archive(archive_path, spectra=IMAGE, axis=axes, label=LABELS))
    assert np.array_equal([entry.read().axes[1] for entry in entries], axes)


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        (np.arange(8), r"axis has shape \(8,\); expected \(9,\)"),
        (np.arange(10), r"axis has shape \(10,\); expected \(9,\)"),
        (np.r_[:8, np.inf], "non-finite value in axis, at index 8"),
        (np.r_[:8, 3], "neither ascend nor descend"),
        (np.ones(9), "neither ascend nor descend"),
        (np.arange(9).astype("S"), "in axis; expected real numbers"),
    ],
)
def test_axis_with_invalid_coordinates_is_refused(archive_path, axis, message):
    with pytest.raises(InputError, match=message):
        read_sample(write_archive(archive_path, x=IMAGE[0], axis=axis))
    with pytest.raises(InputError, match=message):
        list_entries(write_archive(archive_path, x=IMAGE, axis=axis, label=LABELS))[0].read()


def test_grid_axes_when_descending_reorder_input_and_image_target(archive_path):
    axes = {"row_axis": np.arange(6.0)[::-1], "column_axis": np.arange(9.0) ** 2}
    write_archive(archive_path, x=IMAGE, y=2 * IMAGE, **axes)
    pairs = [(read_sample(archive_path), arrays.read_target_array(archive_path, ReadOptions()))]
    write_archive(archive_path, x=[IMAGE] * 6, y=[2 * IMAGE] * 6, **axes)
    entry = list_entries(archive_path)[0]
    for sample, target in [*pairs, (entry.read(), entry.target())]:
        assert [axis[:2] for axis in sample.metadata.axes] == [(0, 5), (0, 64)]
        assert np.array_equal(sample.values[0], IMAGE[::-1])
        assert np.array_equal(target.values, 2 * sample.values)
    with pytest.raises(InputError, match="repeated coordinate in row_axis"):
        read_sample(write_archive(archive_path, x=IMAGE, row_axis=np.arange(6) // 2))


def test_list_archive_with_channel_axis_keeps_image_target(archive_path):
    inputs = make_values(3, 5, 6, 7)
    entry = list_entries(write_archive(archive_path, x=inputs, y=inputs[:, 0]), channel_axis="first")[1]
    assert np.array_equal(entry.read().values, inputs[1])
    assert np.array_equal(entry.target().values, inputs[1, :1])


def test_dimension_scale_is_spectrum_axis_and_not_column(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(counts=IMAGE[:, :6], shift=np.arange(6.0)[::-1] + 0.5, pressure=LABELS + 0.5)
        file["shift"].make_scale()
        file["counts"].dims[1].attach_scale(file["shift"])
    entry = list_entries(tmp_path / "a.h5")[1]
    assert entry.target.tolist() == [1.5]
    assert entry.read().metadata.axes == (None, (0.5, 5.5, 1, 1))
    assert np.array_equal(entry.read().values.ravel(), IMAGE[1, 5::-1])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (LABELS[:, None], ["0", "1", "2"]),
        (np.eye(3)[LABELS], ["0", "1", "2"]),
        (LABELS / 2, ["0.0", "0.5", "1.0"]),
        (np.array([b"a ", "é".encode(), b"cc"] * 2), ["a", "é", "cc"]),
    ],
)
def test_list_archive_with_any_label_encoding_returns_classes(archive_path, labels, expected):
    entries = list_entries(write_archive(archive_path, traces=IMAGE, label=labels))
    assert [entry.target for entry in entries] == expected * 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"label": np.ones((6, 3))}, "expected one label or one one-hot row"),
        ({"label": np.r_[:5, np.nan]}, r"has the label nan in label\[5\]"),
        ({"label": np.arange(6) / 7}, "specify --targets label for numbers"),
        ({"label": np.array([b"\xe9"] * 6)}, "in label, which is not UTF-8"),
        ({"label": LABELS[1:]}, "has 6 items in x, but 5 in label"),
        ({"y": np.eye(3)[LABELS]}, "specify --label y for classes"),
        ({"y": IMAGE, "target": IMAGE}, "select one with --targets"),
    ],
)
def test_list_archive_with_invalid_targets_reports_cause(archive_path, contents, message):
    with pytest.raises(InputError, match=message):
        list_entries(write_archive(archive_path, x=IMAGE, **contents))


def test_list_archive_with_one_hot_rows_follows_option(archive_path):
    write_archive(archive_path, x=IMAGE, y=np.eye(3)[LABELS])
    assert list_entries(archive_path, label="y")[2].target == "2"
    assert list_entries(archive_path, targets=["y"])[2].target().values.ravel().tolist() == [0, 0, 1]


def test_hdf5_links_to_one_dataset_count_once(tmp_path):
    (tmp_path / "raw").mkdir()
    write_archive(tmp_path / "raw" / "b.h5", counts=IMAGE)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["entry/data"] = h5py.ExternalLink("raw/b.h5", "/counts")
        file["entry/pressure"] = LABELS + 0.5
        file.update({"alias": h5py.SoftLink("/entry/data"), "copy": file["entry"], "entry/root": file["/"]})
    for key in (None, "alias", "entry/data", "copy/data"):
        assert np.array_equal(read_sample(tmp_path / "a.h5", ReadOptions(key)).values[0], IMAGE)
        entry = list_entries(tmp_path / "a.h5", key)[1]
        assert entry.target.tolist() == [1.5]
        assert np.array_equal(entry.read().values.ravel(), IMAGE[1])


@pytest.mark.parametrize("link", [h5py.ExternalLink("b.h5", "/gone"), h5py.SoftLink("/gone")], ids=repr)
def test_hdf5_broken_link_is_named_unless_key_avoids_it(tmp_path, link):
    path = write_archive(tmp_path / "a.h5", dark=IMAGE, light=link)
    for key in (None, "light", "light/data"):
        with pytest.raises(InputError, match=r"has a broken link, light -> .*/gone"):
            read_sample(path, ReadOptions(key))
    assert np.array_equal(read_sample(path, ReadOptions("dark")).values[0], IMAGE)
    with pytest.raises(InputError, match="has a broken link, split"):
        list_entries(write_archive(path, x=IMAGE, label=LABELS, split=link), "x")


def test_hdf5_virtual_dataset_with_missing_source_is_refused(tmp_path):
    layout = h5py.VirtualLayout(IMAGE.shape, IMAGE.dtype)
    layout[:] = h5py.VirtualSource("b.h5", "counts", IMAGE.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(InputError, match=r"source b\.h5:counts is missing"):
        read_sample(tmp_path / "a.h5")
    write_archive(tmp_path / "b.h5", counts=IMAGE)
    assert np.array_equal(read_sample(tmp_path / "a.h5").values[0], IMAGE)


def test_hdf5_with_unavailable_filter_names_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4, 4), "f4", compression=511, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0, 0), b"compressed")
    with pytest.raises(InputError, match="needs the HDF5 filter 511 to decompress x; install hdf5plugin"):
        read_sample(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("suffix", "max_row_count", "expected_row_counts"),
    [("h5", 100, [20, 20, 10]), ("h5", 15, [15, 5, 15, 5, 10]), ("npz", 15, [50])],
)
@pytest.mark.parametrize("step", [1, 4])
def test_stored_array_in_ascending_order_reads_each_block_once(
    tmp_path, monkeypatch, suffix, max_row_count, expected_row_counts, step
):
    values, row_counts = make_values(50, 8), []
    monkeypatch.setattr(array_files, "MIN_BLOCK_BYTES", 1)
    np.savez_compressed(tmp_path / "a.npz", x=values)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(20, 2), compression="gzip")
    array = arrays.open_arrays(tmp_path / f"a.{suffix}")["x"]
    if suffix == "h5":
        array.max_block_bytes = max_row_count * values[0].nbytes
    read_selection = array.read_selection

    def record_read(selection):
        row_counts.append(len(rows := read_selection(selection)))
        return rows

    array.read_selection = record_read
    indices = [*range(1, 50, step)] * 2
    assert np.array_equal([array[index] for index in indices], values[indices])
    assert row_counts == expected_row_counts * 2


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists descriptors through procfs")
def test_list_archive_entries_after_reading_holds_no_file_open(tmp_path):
    np.save(tmp_path / "a.npy", IMAGE)
    paths = [tmp_path / "a.npy", *(write_archive(tmp_path / name, input=IMAGE) for name in ("a.npz", "a.h5"))]
    descriptor_count, entries = len(os.listdir("/proc/self/fd")), []
    for path in paths:
        entries += archives.list_archive_entries(path, arrays.open_arrays(path), "input", ReadOptions())
        assert np.array_equal(entries[-2].read().values.ravel(), IMAGE[-2])
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count
