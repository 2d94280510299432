"""A file of preprocessed samples whose sizes differ."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .store import MappedFile, Samples, get_inference_batch_size


class MixedSizeSamples(Samples):
    """A view of records that each have their own dtype. The records of one batch must have the same."""

    def __init__(self, file: MappedFile, dtypes: Sequence[np.dtype]) -> None:
        super().__init__(file, dtypes[0])
        self._dtypes, self._offsets = dtypes, np.cumsum([0, *(dtype.itemsize for dtype in dtypes)])
        self.record_indices = self.sample_indices = np.arange(len(dtypes))

    def get_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each input."""
        return [self._dtypes[index]["x"].shape for index in self.record_indices.tolist()]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first input."""
        return self._dtypes[int(self.record_indices[0])]["x"].shape

    def __getitem__(self, indices: Sequence[int] | slice) -> tuple[Tensor, Tensor]:
        records = [
            np.frombuffer(self.file.bytes, self._dtypes[index], 1, self._offsets[index])
            for index in self.record_indices[indices]
        ]
        inputs, targets = (np.concatenate([record[name] for record in records]) for name in "xy")
        return torch.from_numpy(inputs).float(), torch.from_numpy(targets)

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Iterate over (inputs, targets) in order. A batch ends where the size changes."""
        shapes = self.get_shapes()
        for shape, indices in itertools.groupby(range(len(self)), shapes.__getitem__):
            for batch_indices in itertools.batched(indices, get_inference_batch_size(shape)):
                yield self[list(batch_indices)]
