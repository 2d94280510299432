"""The order of the batches, and where they are assembled: on the GPU, in workers or in the main process."""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from .. import log_info
from ..config import Config
from ..utils import distributed
from ..utils.device import measure_free_memory

GPU_WORKER_COUNT = 2


class _EpochOffsetSampler(DistributedSampler):
    """Adds `epoch * len(dataset)` to shuffled indices, so that a worker can seed its augmentation by them."""

    def __iter__(self) -> Iterator[int]:
        offset = self.epoch * len(self.dataset) if self.shuffle else 0  # type: ignore[arg-type]
        return (offset + index for index in super().__iter__())


class BatchGroups:
    """The batches of `dataloader` in consecutive groups. A group loads each batch as it is consumed."""

    def __init__(self, dataloader: DataLoader, group_size: int) -> None:
        self.dataloader, self.group_size = dataloader, group_size
        self.sampler = dataloader.sampler  # Lightning sets its epoch.

    def __len__(self) -> int:
        return math.ceil(len(self.dataloader) / self.group_size)

    def __iter__(self) -> Iterator[Iterator[tuple[Tensor, ...]]]:
        batches = iter(self.dataloader)
        return (itertools.islice(batches, self.group_size) for _ in range(len(self)))


def copy_datasets_to_gpu(
    datasets: dict[str, Any], device: torch.device, max_memory_fraction: float
) -> dict[str, Any] | None:
    """Return copies on `device`, or None if they need more than `max_memory_fraction` of its free memory."""
    byte_count = sum(dataset.count_bytes() for dataset in datasets.values())
    max_byte_count = max_memory_fraction * measure_free_memory(device)
    if byte_count <= max_byte_count:
        return {split_name: dataset.copy_to_device(device) for split_name, dataset in datasets.items()}
    if distributed.get_rank() == 0:
        log_info(
            f"Batches are loaded from the CPU: the data has {byte_count / 1e9:.3g} GB, "
            f"and may use {max_byte_count / 1e9:.3g} GB of the GPU's memory"
        )
    return None


def build_dataloader(
    dataset: Any, config: Config, *, is_training: bool, epoch: int, streams_to_gpu: bool
) -> DataLoader:
    """Build the loader of this rank's share of a split.

    Args:
        dataset: The split. See `tasks.BatchDataset`.
        config: Gives the batch size and the seed.
        is_training: Whether to shuffle, and to drop a last partial batch.
        epoch: The index of the first epoch to load. Workers prefetch before Lightning sets the epoch.
        streams_to_gpu: Whether `dataset` is on the CPU and the model is on a GPU.
    """
    sampler = _EpochOffsetSampler(
        dataset,
        num_replicas=distributed.get_world_size(),
        rank=distributed.get_rank(),
        shuffle=is_training,
        seed=config.seed,
    )
    sampler.set_epoch(epoch)
    # Workers are forked, because the other start methods import `__main__` again, which reruns a script
    # that has no `if __name__ == "__main__"` guard. Forking is safe here, since workers never use CUDA.
    uses_workers = streams_to_gpu and sys.platform == "linux"
    return DataLoader(
        dataset,
        batch_size=config.batch_size,
        sampler=sampler,
        collate_fn=tuple,
        drop_last=is_training and len(sampler) > (config.batch_size or 0),
        generator=torch.Generator(),
        num_workers=GPU_WORKER_COUNT if uses_workers else 0,
        multiprocessing_context="fork" if uses_workers else None,
        pin_memory=streams_to_gpu,
        persistent_workers=uses_workers,
    )
