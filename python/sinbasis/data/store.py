"""Preprocessed samples in a memory-mapped file of fixed-size records, which is paged in on demand."""

import contextlib
import copy
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from torch import Tensor

from sinbasis_kernels.utils.files import get_cache_directory, name_write_errors, remove_abandoned_files

MAX_BATCH_VALUE_COUNT = 1 << 20


def get_store_directory() -> Path:
    """Create and return the directory for record files. The system's temporary one is often RAM-backed.

    The partial files of killed simulations are deleted.
    """
    directory = get_cache_directory() / "data"
    directory.mkdir(parents=True, exist_ok=True)
    remove_abandoned_files(directory)
    return directory


def pack_records(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Pack a batch into a structured array, with `inputs` in the field x and `targets` in the field y."""
    fields = [("x", inputs.dtype, inputs.shape[1:]), ("y", targets.dtype, targets.shape[1:])]
    records = np.empty(len(inputs), np.dtype(fields, align=True))
    records["x"], records["y"] = inputs, targets
    return records


class MappedFile:
    """A read-only memory map of a file. Unpickling it in another local process maps the same file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.bytes = file, np.memmap(file, np.uint8, "r")

    @classmethod
    def write(cls, arrays: Iterable[np.ndarray]) -> Self:
        """Write `arrays` to an anonymous file, which is deleted however the process exits, and map it."""
        directory = get_store_directory()
        with name_write_errors(directory), contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile(dir=directory))
            for array in arrays:
                file.write(array.tobytes())
            file.flush()
            cleanup.pop_all()  # Only a failure closes the file, which frees its disk space.
        return cls(file)

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Map an existing file."""
        return cls(Path(path).open("rb"))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.open, (f"/proc/{os.getpid()}/fd/{self._file.fileno()}",)


class Samples:
    """A view of a file's records. Indexing with a sequence or a slice returns (float32 inputs, targets).

    A long recording has a record for each window. `sample_indices` gives the sample of each record.
    """

    def __init__(self, file: MappedFile, dtype: np.dtype) -> None:
        self.file, self.dtype = file, dtype
        self.record_indices = self.sample_indices = np.arange(len(file.bytes) // dtype.itemsize)

    @classmethod
    def write(cls, record_batches: Iterable[np.ndarray]) -> Self:
        """Write one or more results of `pack_records` to a temporary file, and return all its samples."""
        batch_iterator = iter(record_batches)
        first_batch = next(batch_iterator)
        return cls(MappedFile.write(itertools.chain([first_batch], batch_iterator)), first_batch.dtype)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        """Return a view of the records at `indices`."""
        view, indices = copy.copy(self), np.asarray(indices, int)
        view.record_indices, view.sample_indices = self.record_indices[indices], self.sample_indices[indices]
        return view

    def select_samples(self, sample_indices: Sequence[int] | np.ndarray) -> Self:
        """Return a view of every record of the samples `sample_indices`."""
        return self.subset(np.flatnonzero(np.isin(self.sample_indices, sample_indices)))

    def subsample_evenly(self, max_count: int) -> Self:
        """Return a view of at most `max_count` evenly spaced samples."""
        return self.subset(get_evenly_spaced_indices(len(self), max_count))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.dtype["x"].shape

    def __len__(self) -> int:
        return len(self.record_indices)

    def __getitem__(self, indices: Sequence[int] | slice) -> tuple[Tensor, Tensor]:
        return self._read_field("x", indices).float(), self._read_field("y", indices)

    def _read_field(self, name: str, indices: Sequence[int] | slice) -> Tensor:
        records = np.frombuffer(self.file.bytes, self.dtype)
        return torch.from_numpy(records[name][self.record_indices[indices]])

    def copy_to_device(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return all inputs and all targets on `device`, in their stored dtypes, reading batch by batch."""
        batch_size, tensors = get_inference_batch_size(self.shape), []
        for name in "xy":
            dtype = self._read_field(name, slice(0)).dtype
            tensors.append(torch.empty(len(self), *self.dtype[name].shape, dtype=dtype, device=device))
            for start in range(0, len(self), batch_size):
                rows = slice(start, start + batch_size)
                tensors[-1][rows].copy_(self._read_field(name, rows))
        return tensors[0], tensors[1]

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Iterate over (inputs, targets) in order, at the inference batch size."""
        batch_size = get_inference_batch_size(self.shape)
        return (self[start : start + batch_size] for start in range(0, len(self), batch_size))


def get_evenly_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` indices below `length`, evenly spaced as data is often sorted by class."""
    return np.linspace(0, length - 1, min(max_count, length)).round().astype(int)


def get_inference_batch_size(sample_shape: Sequence[int]) -> int:
    """Return a batch size for inference, where it affects only time and memory."""
    return min(256, max(1, MAX_BATCH_VALUE_COUNT // math.prod(sample_shape)))
