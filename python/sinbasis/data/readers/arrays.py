"""Selects the input, the target and the coordinates in a NumPy or HDF5 file, and reads one sample."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..sample import RawSample, ReadOptions, SampleFormatError, SampleMetadata
from .array_files import StoredArray, open_arrays
from .array_layouts import AXIS_NAMES, make_array_sample, make_target_sample
from .coordinates import is_monotonic

ARCHIVE_SUFFIXES = {".npz", ".h5", ".hdf5", ".hdf"}
ARRAY_SUFFIXES = {".npy", *ARCHIVE_SUFFIXES}
INPUT_ARRAY_NAMES = ("x", "input", "inputs")
TARGET_ARRAY_NAMES = ("y", "target", "targets")
_OUTPUT_ARRAY_NAMES = (*TARGET_ARRAY_NAMES, "label", "labels", "class")


def is_axis_name(name: str) -> bool:
    return name.rpartition("/")[2].lower() in AXIS_NAMES


def _select_unique(arrays: Mapping[str, StoredArray], *candidate_lists: list[str]) -> str | None:
    """Return a name from the first list whose names all link to one array, which must be readable."""
    for names in candidate_lists:
        if len({arrays[name] for name in names}) == 1:
            arrays[names[0]].check_readable()
            return names[0]
    return None


def select_input_array(arrays: Mapping[str, StoredArray], key: str | None) -> str:
    """Return the input array's name. Call this inside `wrap_read_errors`.

    In order of precedence it is `key`, the only multidimensional array named x, input or inputs, the only
    array apart from coordinates, the only multidimensional one, or the only matrix that is not a target.
    """
    names = list(arrays)
    if key and (key := key.strip("/")) not in names and names != ["input"]:
        for name, array in arrays.items():
            if key.startswith(f"{name}/"):
                array.check_readable()
        raise SampleFormatError(f"has no array {key!r}; available: {', '.join(names)}")
    conventional_names = [name for name in names if name.lower() in INPUT_ARRAY_NAMES]
    if selected_name := _select_unique(
        arrays,
        [key] if key and key in arrays else [],
        [name for name in conventional_names if arrays[name].ndim > 1],
        names,
    ):
        return selected_name
    for array in arrays.values():
        if array.is_broken_link:
            raise SampleFormatError(f"{array.error}; restore it, or select another input with --key")
    scales = {scale for array in arrays.values() for scale in array.scales.values()}
    data_names = [name for name in names if not is_axis_name(name) and arrays[name] not in scales]
    matrix_names = [name for name in data_names if sum(length > 1 for length in arrays[name].shape) > 1]
    has_axis = any(map(is_axis_name, names))
    if selected_name := _select_unique(
        arrays,
        [name for name in data_names if arrays[name].ndim > 0],
        [name for name in data_names if arrays[name].ndim > 1],
        [name for name in matrix_names if name.lower() not in _OUTPUT_ARRAY_NAMES],
        conventional_names if has_axis else [],
    ):
        return selected_name
    raise SampleFormatError(f"has the arrays {', '.join(names) or '(none)'}; select the input with --key")


def _select_target(arrays: Mapping[str, StoredArray]) -> str:
    target_names = [name for name in arrays if name.lower() in TARGET_ARRAY_NAMES]
    if selected_name := _select_unique(arrays, target_names, list(arrays)):
        return selected_name
    raise SampleFormatError(f"has the arrays {', '.join(arrays) or '(none)'}; name one of them target")


def find_coordinates(
    arrays: Mapping[str, StoredArray], name: str, sample_ndim: int, options: ReadOptions
) -> dict[str, StoredArray]:
    """Return the coordinate arrays of `arrays[name]`, whose last `sample_ndim` dimensions are one sample.

    They are the arrays named as in `AXIS_NAMES`, in its HDF5 group or in the root. For a 1-D sample, a
    monotonic dimension scale also acts as "axis".
    """
    array, coordinates = arrays[name], {}
    scale = array.scales.get(array.ndim - 1) if sample_ndim == 1 and options.axes != "none" else None
    is_usable = scale is not None and scale.shape == array.shape[-1:] and scale.dtype.kind in "iuf"
    if scale is not None and is_usable and not scale.error and is_monotonic(np.asarray(scale)):
        coordinates["axis"] = scale
    for group in ("", name.rpartition("/")[0]):
        for other_name, other in arrays.items():
            other_group, _, base_name = other_name.rpartition("/")
            if other_group == group and is_axis_name(base_name) and other is not array:
                other.check_readable()
                if other.ndim:
                    coordinates[base_name.lower()] = other
    return coordinates


def read_array(path: Path, options: ReadOptions) -> RawSample:
    """Read a NumPy or HDF5 file that holds one sample."""
    arrays = open_arrays(path)
    name = select_input_array(arrays, options.key)
    coordinates = find_coordinates(arrays, name, arrays[name].ndim, options)
    return make_array_sample(arrays[name], options, coordinates=coordinates)


def read_target_array(
    path: Path, options: ReadOptions, input_metadata: SampleMetadata | None = None
) -> RawSample:
    """Read the target in a NumPy or HDF5 file, which may also hold the input."""
    arrays = open_arrays(path)
    name = _select_target(arrays)
    return make_target_sample(
        arrays[name], options, find_coordinates(arrays, name, 2, options), input_metadata
    )
