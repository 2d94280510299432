"""Lists the samples in an HDF5 or .npz archive."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import InputError
from ..config import Config
from .manifest import LABEL_COLUMN_NAMES, Columns, Entry, Listing, Reader, normalize_name
from .readers.array_files import StoredArray, open_arrays
from .readers.array_layouts import check_array, make_array_sample, make_target_sample
from .readers.arrays import TARGET_ARRAY_NAMES, find_coordinates, is_axis_name, select_input_array
from .sample import (
    MAX_VALUE_COUNT,
    RawSample,
    ReadOptions,
    SampleFormatError,
    check_shape_and_dtype,
    wrap_read_errors,
)

MAX_SAMPLE_COUNT = 1 << 24


def _make_slice_readers(
    path: Path,
    arrays: Mapping[str, StoredArray],
    name: str,
    input_name: str,
    options: ReadOptions,
    convert: Callable[..., RawSample],
) -> list[Reader]:
    """Create a reader for each index of `arrays[name]`, which passes the input's coordinates to `convert`."""
    array, inputs = arrays[name], arrays[input_name]
    shared_axes: dict[str, Any] = {}
    per_sample_axes: dict[str, StoredArray] = {}
    with wrap_read_errors(path):
        array.check_readable()
    with wrap_read_errors(f"{path}: {name}[0]"):
        check_array(array.shape[1:], array.dtype)
    with wrap_read_errors(path):
        for axis_name, axis in find_coordinates(arrays, input_name, inputs.ndim - 1, options).items():
            if axis.ndim == 2 and len(axis) == len(inputs) and axis.shape[1] > 1:
                check_shape_and_dtype(axis.shape[1:])
                per_sample_axes[axis_name] = axis
            else:  # An oversized axis is refused by its shape, without being read.
                shared_axes[axis_name] = np.asarray(axis) if axis.size <= max(inputs.shape[1:]) else axis

    def read_slice(index: int, **convert_options: Any) -> RawSample:
        with wrap_read_errors(f"{path}: {name}[{index}]"):
            coordinates = shared_axes | {key: axis[index] for key, axis in per_sample_axes.items()}
            return convert(array[index], options, coordinates=coordinates, **convert_options)

    return [partial(read_slice, index) for index in range(len(array))]


def list_archive_entries(
    path: Path, arrays: Mapping[str, StoredArray], input_name: str, options: ReadOptions
) -> list[Entry]:
    """List an entry per index of dimension 0 of `arrays[input_name]`.

    The arrays named axis, row_axis and column_axis hold coordinates: for all samples, or in a row for each.
    """
    inputs = arrays[input_name]
    if inputs.ndim < 2 or not 0 < len(inputs) <= MAX_SAMPLE_COUNT:
        raise InputError(
            f"{path}: {input_name} has shape {inputs.shape}; "
            f"expected (sample_count, ...), with 1 to {MAX_SAMPLE_COUNT:,} samples"
        )
    readers = _make_slice_readers(path, arrays, input_name, input_name, options, make_array_sample)
    return [
        Entry(f"{path.name}:{index + 1}", f"{path}: {input_name}[{index}]", reader)
        for index, reader in enumerate(readers)
    ]


def _select_per_sample_arrays(
    arrays: Mapping[str, StoredArray], input_name: str, reserved_names: set[str], options: ReadOptions
) -> dict[str, StoredArray]:
    """Return the arrays that have an item for each input. Of an array's aliases, one is kept."""
    inputs = arrays[input_name]
    excluded = {inputs, *(scale for dimension, scale in inputs.scales.items() if dimension > 0)}
    selected_names = set()
    # An array's preferred name is a reserved one, or else the least nested.
    for name in sorted(
        arrays, key=lambda name: (normalize_name(name) not in reserved_names, name.count("/"))
    ):
        array, is_reserved = arrays[name], normalize_name(name) in reserved_names
        if array.is_broken_link and (is_reserved or not options.key):
            array.check_readable()
        if (
            name == input_name
            or is_axis_name(name)
            or not array.ndim
            or (array in excluded and not is_reserved)
        ):
            continue
        if len(array) == len(inputs):
            selected_names.add(name)
            excluded.add(array)
        elif is_reserved:
            raise SampleFormatError(f"has {len(inputs)} items in {input_name}, but {len(array)} in {name}")
    return {name: array for name, array in arrays.items() if name in selected_names}


def _decode_one_hot(array: StoredArray) -> np.ndarray | None:
    """Return the index of each row's 1, if `array` is a one-hot matrix."""
    if (
        array.ndim != 2
        or array.shape[1] < 2
        or array.dtype.kind not in "biuf"
        or array.size > MAX_VALUE_COUNT
    ):
        return None
    values = np.asarray(array)
    is_one_hot = ((values == 1).sum(1) == 1).all() and np.count_nonzero(values) == len(values)
    return values.argmax(1) if is_one_hot else None


def _read_labels(name: str, array: StoredArray, is_explicit: bool) -> np.ndarray:
    """Return a class label for each sample. `is_explicit` is whether --label names the array."""
    if array.size != len(array):
        if (labels := _decode_one_hot(array)) is None:
            raise SampleFormatError(
                f"has shape {array.shape} in {name}; expected one label or one one-hot row for each sample. "
                f"For curves or images, specify --targets {name}"
            )
        return labels
    if array.dtype.kind in "cV":
        raise SampleFormatError(f"has dtype {array.dtype} in {name}; expected numbers or strings")
    labels = np.asarray(array).ravel()
    if labels.dtype.kind == "f":
        if not (is_finite := np.isfinite(labels)).all():
            raise SampleFormatError(
                f"has the label {labels[is_finite.argmin()]} in {name}[{is_finite.argmin()}]"
            )
        if not is_explicit and (labels % 1).any() and 2 * len(np.unique(labels)) > len(labels):
            raise SampleFormatError(
                f"has mostly distinct fractions in {name}; "
                f"specify --targets {name} for numbers, or --label {name} for classes"
            )
    return labels


def _convert_to_cells(name: str, values: Any) -> list[str]:
    items = np.asarray(values).ravel().tolist()
    try:
        return [(item.decode() if isinstance(item, bytes) else str(item)).strip() for item in items]
    except UnicodeDecodeError as error:
        raise SampleFormatError(f"has the string {error.object!r} in {name}, which is not UTF-8") from None


def _select_target_name(arrays: Mapping[str, StoredArray], config: Config) -> str | None:
    """Return the name of the per-sample array that holds curves or images as targets, if there is one."""
    names = [name for name, array in arrays.items() if array.size != len(array)]
    if config.label or config.targets:
        requested_names = [normalize_name(name) for name in config.targets or ()]
        return next((name for name in names if [normalize_name(name)] == requested_names), None)
    if not (names := [name for name in names if normalize_name(name) in TARGET_ARRAY_NAMES]):
        return None
    if len({arrays[name] for name in names}) > 1:
        raise SampleFormatError(f"has the targets {', '.join(names)}; select one with --targets")
    if _decode_one_hot(arrays[name := names[0]]) is not None:
        raise SampleFormatError(
            f"has one-hot rows in {name}; specify --label {name} for classes, or --targets {name} for curves"
        )
    return name


def list_archive(path: Path, config: Config, options: ReadOptions) -> Listing:
    """List an archive's samples. An array with one scalar per sample acts as a manifest column."""
    reserved_names = {*LABEL_COLUMN_NAMES, *TARGET_ARRAY_NAMES, "split"}
    reserved_names |= {
        normalize_name(name) for name in (*(config.targets or ()), config.label, config.group) if name
    }
    with wrap_read_errors(path):
        arrays = open_arrays(path)
        input_name = select_input_array(arrays, options.key)
        entries = list_archive_entries(path, arrays, input_name, options)
        per_sample_arrays = _select_per_sample_arrays(arrays, input_name, reserved_names, options)
        target_name = _select_target_name(per_sample_arrays, config)
        label_names = [normalize_name(config.label)] if config.label else LABEL_COLUMN_NAMES
        has_labels = config.label or not (target_name or config.targets)
        cells = []
        for name, array in per_sample_arrays.items():
            if has_labels and normalize_name(name) in label_names:
                cells.append((name, _convert_to_cells(name, _read_labels(name, array, bool(config.label)))))
            elif array.size == len(entries):
                cells.append((name, _convert_to_cells(name, array)))
    columns = Columns(
        source=path,
        header_location=str(path),
        cells=cells,
        format_row_location=lambda row_index: f"{path}, index {row_index}",
    )
    target_readers = None
    if target_name:
        target_readers = _make_slice_readers(
            path, arrays, target_name, input_name, options, make_target_sample
        )
    return columns.build_listing(entries, config, options, target_readers)
