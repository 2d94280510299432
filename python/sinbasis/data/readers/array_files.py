"""Lists the arrays in NumPy and HDF5 files. Values are read on demand, and no file stays open."""

import contextlib
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..sample import SampleFormatError

MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 1 << 20, 256 << 20
MAX_COMPRESSION_RATIO = 10_000  # Deflate reaches 1,032.
_MAX_GROUP_ALIAS_COUNT = 8  # Groups that link to each other have exponentially many paths.

type Selection = slice | tuple[()]


@dataclass(eq=False)
class StoredArray:
    """An array in a file. Names that link to the same HDF5 dataset share one instance.

    Indexing reads a block of rows and keeps it, so an ascending pass decompresses each chunk once.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read_selection: Callable[[Selection], Any]
    chunk_row_count: int = 1  # the number of rows that are decompressed together
    max_block_bytes: float = MAX_BLOCK_BYTES
    error: str = ""  # why the values can't be read. It is raised only if they are needed.
    is_broken_link: bool = False
    scales: dict[int, "StoredArray"] = field(default_factory=dict)  # HDF5 dimension scales, by dimension
    _block: tuple[int, Any] = field(default=(0, ()), init=False, repr=False)  # (first index, rows)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def check_readable(self) -> None:
        if self.error:
            raise SampleFormatError(self.error)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.check_readable()
        return np.asarray(self.read_selection(()), dtype)

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        start, rows = self._block
        if not start <= index < start + len(rows):
            self.check_readable()
            self._block, rows = (0, ()), ()  # Free the previous block before the next is allocated.
            block = self._locate_block(index)
            start, rows = block.start, self.read_selection(block)
        self._block = (start, rows) if index + 1 < len(self) else (0, ())
        return rows[index - start]

    def _locate_block(self, index: int) -> slice:
        """Return the rows to read with row `index`: whole chunks, or a part of one if it is too large."""
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        span = self.chunk_row_count * max(1, MIN_BLOCK_BYTES // (self.chunk_row_count * row_bytes))
        row_count = max(1, int(min(span, self.max_block_bytes / row_bytes)))
        span_start = index - index % span
        start = index - (index - span_start) % row_count
        return slice(start, min(start + row_count, span_start + span))


def _describe_excess_size(name: str, array: StoredArray, stored_bytes: int) -> str:
    """Return an error if `array` is far larger than the bytes that store it, and otherwise ""."""
    if array.size * array.dtype.itemsize <= max(MIN_BLOCK_BYTES, MAX_COMPRESSION_RATIO * stored_bytes):
        return ""
    return f"declares the shape {array.shape} for {name}, but stores only {stored_bytes:,} bytes of it"


def _parse_npy_header(name: str, file: IO[bytes], size: int, read: Callable[[Selection], Any]) -> StoredArray:
    """Describe the .npy data of `size` bytes in `file`."""
    npy_format = np.lib.format
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    array = StoredArray(shape, dtype, read)
    expected_bytes, actual_bytes = array.size * dtype.itemsize, size - file.tell()
    if dtype.hasobject:
        array.error = (
            f"has pickled Python objects in {name}, which are unsafe to load; "
            "save it with .astype(float) or .astype(str)"
        )
    elif actual_bytes != expected_bytes:
        cause = "is truncated" if actual_bytes < expected_bytes else "has data after its first array"
        array.error = (
            f"{cause}: {name} has shape {shape}, which takes {expected_bytes:,} bytes, not {actual_bytes:,}"
        )
    return array


def _open_npy(path: Path) -> dict[str, StoredArray]:
    def read_selection(selection: Selection) -> np.ndarray:
        return np.array(np.load(path, mmap_mode="r")[selection])

    with path.open("rb") as file:
        return {"input": _parse_npy_header("the array", file, path.stat().st_size, read_selection)}


def _open_npz(path: Path) -> dict[str, StoredArray]:
    def read_selection(member_name: str, selection: Selection) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(member_name) as file:
            return np.lib.format.read_array(file)[selection]

    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if (name := member.filename.removesuffix(".npy")) == member.filename:
                continue
            with archive.open(member) as file:
                array = _parse_npy_header(
                    name, file, member.file_size, partial(read_selection, member.filename)
                )
            array.error = array.error or _describe_excess_size(name, array, member.compress_size)
            # A member is one compressed stream, so it is read as one block.
            array.chunk_row_count, array.max_block_bytes = max((1, *array.shape[:1])), math.inf
            arrays[name] = array
    return arrays


def _read_hdf5_selection(path: Path, name: str, selection: Selection) -> Any:
    import h5py

    with h5py.File(path, "r") as file:
        dataset = file[name]
        try:
            return dataset[selection]
        except OSError:
            properties = dataset.id.get_create_plist()
            for code, _, _, filter_name in map(properties.get_filter, range(properties.get_nfilters())):
                if not h5py.h5z.filter_avail(code):
                    description = f"{code} {filter_name.decode(errors='replace').split(';')[0]}".strip()
                    raise SampleFormatError(
                        f"needs the HDF5 filter {description} to decompress {name}; install hdf5plugin and "
                        "set HDF5_PLUGIN_PATH to hdf5plugin.PLUGIN_PATH, or save the file with gzip"
                    ) from None
            raise


def _describe_missing_source(name: str, dataset: Any) -> str:
    """Return an error if a source of a virtual dataset is missing, because HDF5 reads that as zeros."""
    import h5py

    path = Path(dataset.file.filename)
    for file_name, source_name in {(item.file_name, item.dset_name) for item in dataset.virtual_sources()}:
        candidates = [path.parent / file_name, path.parent / Path(file_name).name, Path(file_name)]
        if source_path := path if file_name == "." else next(filter(Path.is_file, candidates), None):
            with h5py.File(source_path, "r") as file:
                if file.get(source_name) is not None:
                    continue
        return f"has a virtual dataset {name} whose source {file_name}:{source_name} is missing"
    return ""


def _describe_dataset(path: Path, name: str, dataset: Any) -> StoredArray:
    array = StoredArray(dataset.shape or (), dataset.dtype, partial(_read_hdf5_selection, path, name))
    if dataset.is_virtual:  # Its sources may have any chunks.
        array.chunk_row_count = max((1, *array.shape[:1]))
        array.error = _describe_missing_source(name, dataset)
    else:
        array.chunk_row_count = (dataset.chunks or (1,))[0]
        array.error = _describe_excess_size(name, array, dataset.id.get_storage_size())
    return array


def _describe_broken_link(path: Path, name: str, link: Any) -> StoredArray:
    target = f"{link.filename}:{link.path}" if hasattr(link, "filename") else getattr(link, "path", "?")
    error = f"has a broken link, {name} -> {target}"
    read_selection = partial(_read_hdf5_selection, path, name)
    return StoredArray((), np.dtype("f"), read_selection, error=error, is_broken_link=True)


def _open_hdf5(path: Path) -> dict[str, StoredArray]:
    import h5py

    visit_counts = Counter[Any]()

    def walk_group(group: Any, prefix: str, ancestors: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        """Yield the path of each link below `group`, with its dataset or, if it is broken, the link."""
        visit_counts[group] += 1
        for name in sorted(group):
            try:
                item = group[name]
            except (KeyError, OSError, RuntimeError):
                item = group.get(name, getlink=True)
            if isinstance(item, h5py.Group):
                if item not in ancestors and visit_counts[item] < _MAX_GROUP_ALIAS_COUNT:
                    yield from walk_group(item, f"{prefix}{name}/", (*ancestors, item))
            elif not isinstance(item, h5py.Datatype):
                yield prefix + name, item

    arrays: dict[str, StoredArray] = {}
    arrays_by_dataset: dict[Any, StoredArray] = {}
    with h5py.File(path, "r") as file:
        for name, item in walk_group(file["/"], "", (file["/"],)):
            if not isinstance(item, h5py.Dataset):
                arrays[name] = _describe_broken_link(path, name, item)
                continue
            if item not in arrays_by_dataset:
                arrays_by_dataset[item] = _describe_dataset(path, name, item)
            arrays[name] = arrays_by_dataset[item]
        for dataset, array in arrays_by_dataset.items():
            for index, dimension in enumerate(dataset.dims if "DIMENSION_LIST" in dataset.attrs else ()):
                # References dangle in a dataset that was copied from another file.
                with contextlib.suppress(KeyError, OSError, RuntimeError):
                    if len(dimension):
                        array.scales[index] = arrays_by_dataset[dimension[0]]
    return arrays


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """Return the arrays of a NumPy or HDF5 file by name. That of an .npy file is named "input"."""
    return {".npy": _open_npy, ".npz": _open_npz}.get(path.suffix.lower(), _open_hdf5)(path)
