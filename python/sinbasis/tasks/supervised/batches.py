"""The batches of a split, from its memory-mapped file or from a copy on a device. Both are the same."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.store import Samples


@dataclasses.dataclass(frozen=True)
class SampleBatches:
    """A `tasks.BatchDataset` of inputs and targets, each batch rolled along its last axis.

    The roll is at most `max_roll`, and is seeded by `seed` and the batch's first draw index.
    """

    samples: Samples
    seed: int
    max_roll: int

    def __len__(self) -> int:
        return len(self.samples)

    def __getitems__(self, draw_indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        x, y = self.samples[[index % len(self) for index in draw_indices]]
        return x.roll(self.draw_roll(draw_indices), -1) if self.max_roll else x, y

    def draw_roll(self, draw_indices: Sequence[int]) -> int:
        generator = np.random.default_rng([self.seed, draw_indices[0]])
        return int(generator.integers(-self.max_roll, self.max_roll + 1))

    def count_bytes(self) -> int:
        return len(self) * self.samples.dtype.itemsize

    def copy_to_device(self, device: torch.device) -> "_DeviceSampleBatches":
        return _DeviceSampleBatches(self, *self.samples.copy_to_device(device))


@dataclasses.dataclass(frozen=True)
class _DeviceSampleBatches:
    """The batches of `source`. The host computes only indices, so a CUDA graph can gather and roll."""

    source: SampleBatches
    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.source)

    def __getitems__(self, draw_indices: Sequence[int]) -> tuple[Tensor, ...]:
        """Return the arguments of `gather_batch`, on the CPU."""
        sample_indices = torch.from_numpy(np.array(draw_indices, np.int64) % len(self))
        if not self.source.max_roll:
            return (sample_indices,)
        return sample_indices, torch.arange(self.inputs.shape[-1]).roll(self.source.draw_roll(draw_indices))

    def gather_batch(
        self, sample_indices: Tensor, column_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x = self.inputs.index_select(0, sample_indices).float()
        x = x if column_indices is None else x.index_select(-1, column_indices)
        return x, self.targets.index_select(0, sample_indices)
