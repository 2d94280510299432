"""Training for a trial, with the loop of `train`. An interrupted trial resumes after its last full epoch."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import runs
from ..config import FIELDS, Config
from ..tasks.supervised.predictor import Predictor
from ..tasks.supervised.task import SupervisedTask
from ..training.trainer import train_model
from .initialization import reinitialize_weights

Scores = dict[str, Any]  # the parameter count, the loss curves and the metrics of one trial


@dataclasses.dataclass
class InMemoryDataset:
    """A `tasks.BatchDataset` of tensors whose first axis is the sample."""

    tensors: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitems__(self, draw_indices: Sequence[int]) -> tuple[Tensor, ...]:
        """Return a batch. Draw indices keep increasing across epochs."""
        indices = (torch.tensor(draw_indices) % len(self)).to(self.tensors[0].device, non_blocking=True)
        return tuple(tensor[indices] for tensor in self.tensors)

    def count_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def copy_to_device(self, device: torch.device) -> Self:
        dataset = copy.copy(self)
        dataset.tensors = [tensor.to(device) for tensor in self.tensors]
        return dataset


def fit_model(model: nn.Module, datasets: dict[str, Any], config: Config, stage: str = "main") -> Scores:
    """Train `model`, and leave it in evaluation mode on `config.device` with its best weights.

    Args:
        model: A module with a submodule `network` and a method `compute_losses(*batch)`.
        datasets: The "train" split, and optionally the "val" split.
        stage: The subdirectory of `config.out` for the checkpoint.

    Returns:
        The parameter count of `model.network`, and the loss curves.
    """
    checkpoint_directory = Path(config.out, stage)
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    stage_config = dataclasses.replace(config, out=str(checkpoint_directory))
    progress = train_model(model, datasets, stage_config)
    network = model.get_submodule("network")
    network.load_state_dict(progress.best_state_dict)
    model.eval().to(config.device)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return {"parameters": parameter_count, **progress.loss_curves}


def fit_supervised_task(task: SupervisedTask, initialization: str | None) -> tuple[Predictor, Scores]:
    """Build and train the model that `train` would, and return it frozen, with the result of `fit_model`.

    Args:
        initialization: A scheme of `reinitialize_weights`, or None for the default initialization.
    """
    run_config = task.resolve_settings()
    torch.manual_seed(task.config.seed)
    model = runs.build_model(run_config, pretrained=True)
    assert isinstance(model, Predictor)
    if initialization:
        reinitialize_weights(model, initialization)
    datasets = {name: task.build_dataset(name, model) for name in task.splits if name != "test"}
    scores = fit_model(model, datasets, Config.from_options({name: run_config[name] for name in FIELDS}))
    return model.requires_grad_(False), scores
