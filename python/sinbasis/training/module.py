"""The training loop, on Lightning. An epoch depends only on the seed, the epoch index and the checkpoint."""

import dataclasses
import functools
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from .. import InputError, runs
from ..config import Config
from ..utils import distributed
from .loading import BatchGroups, build_dataloader, copy_datasets_to_gpu
from .optimizer import build_optimizer, get_lr_factor
from .steps import GraphedSteps, gather_batch

MIN_STEPS_BEFORE_EARLY_STOP = 200  # Batch norm's running statistics lag behind during the first steps.
REPLAYS_PER_LIGHTNING_STEP = 16  # Lightning's host time for one step can exceed a small step's GPU time.
MIN_GRAPHED_CHECKPOINT_INTERVAL = (
    1.0  # seconds. The GPU is idle during a write, and an epoch can be as short.
)


class DivergenceError(InputError):
    """The training loss is NaN or infinite."""


@dataclasses.dataclass
class TrainingProgress:
    """The results of the completed epochs.

    Attributes:
        start_time: The `time.perf_counter()` value from which the run's elapsed time is measured.
        loss_curves: The mean loss of each epoch, under "train_loss" and "val_loss".
        best_state_dict: The state dict of the model's `network` at `best_epoch`, on the CPU.
        throughputs: For each epoch since the run started or resumed, the training samples of all ranks per
            second. The time includes validation and the checkpoint.
    """

    start_time: float
    loss_curves: dict[str, list[float]]
    best_state_dict: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    throughputs: list[float] = dataclasses.field(default_factory=list)

    @property
    def epoch_count(self) -> int:
        return len(self.loss_curves["train_loss"])

    @property
    def best_epoch(self) -> int:
        """The 1-based epoch with the lowest validation loss or, without validation, the last epoch."""
        if val_losses := self.loss_curves.get("val_loss"):
            return int(np.argmin(np.nan_to_num(val_losses, nan=np.inf))) + 1
        return self.epoch_count


class TrainingModule(lightning.LightningModule):
    """Trains with Adam, linear warmup, cosine decay and early stopping, and checkpoints after each epoch.

    `max_data_fraction` is the fraction of the GPU's free memory that a copy of `datasets` may take. With 0,
    they stay on the CPU. `train_model` documents the other arguments.
    """

    def __init__(
        self,
        model: Any,
        datasets: dict[str, Any],
        config: Config,
        start_time: float,
        max_data_fraction: float = 0,
    ) -> None:
        super().__init__()
        self.model, self.datasets, self.config = model, datasets, config
        self.max_data_fraction, self.streams_to_gpu = max_data_fraction, config.device == "cuda"
        self.train_loss = MeanMetric(nan_strategy="disable")
        self.val_loss = MeanMetric(nan_strategy="disable")
        self.progress = TrainingProgress(start_time, {f"{split_name}_loss": [] for split_name in datasets})
        dataloader = build_dataloader(
            datasets["train"], config, is_training=True, epoch=0, streams_to_gpu=False
        )
        self.steps_per_epoch = len(dataloader)
        samples_per_rank = min(len(dataloader) * (config.batch_size or 0), len(dataloader.sampler))  # type: ignore[arg-type]
        self._samples_per_epoch = samples_per_rank * distributed.get_world_size()
        self._step_index, self._epoch_start_time = 0, start_time

    def setup(self, stage: str) -> None:
        device, fraction = self.trainer.strategy.root_device, self.max_data_fraction
        if fraction and (device_datasets := copy_datasets_to_gpu(self.datasets, device, fraction)):
            self.datasets, self.streams_to_gpu = device_datasets, False

    def _build_dataloader(self, split_name: str) -> DataLoader:
        return build_dataloader(
            self.datasets[split_name],
            self.config,
            is_training=split_name == "train",
            epoch=self.progress.epoch_count,
            streams_to_gpu=self.streams_to_gpu,
        )

    def train_dataloader(self) -> Iterable[Any]:
        return self._build_dataloader("train")

    def val_dataloader(self) -> Iterable[Any]:
        return self._build_dataloader("val")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.parameters(), self.config.weight_decay, is_capturable=False)

    def _advance_schedule(self) -> float:
        """Return the learning rate of the next step."""
        assert self.config.lr is not None
        lr_factor = get_lr_factor(self._step_index, self.steps_per_epoch * (self.config.epochs or 0))
        self._step_index += 1
        return self.config.lr * lr_factor

    def on_train_start(self) -> None:
        self._step_index = self.progress.epoch_count * self.steps_per_epoch
        self._update_early_stopping()

    def on_train_epoch_start(self) -> None:
        seed_sequence = np.random.SeedSequence([self.config.seed, self.current_epoch, distributed.get_rank()])
        torch.manual_seed(int(seed_sequence.generate_state(1)[0]))
        self._epoch_start_time = time.perf_counter()

    def training_step(self, loader_output: Any) -> Tensor | None:
        loss = self.model.compute_losses(*gather_batch(self.datasets["train"], loader_output)).mean()
        self.train_loss.update(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.param_groups[0]["lr"] = self._advance_schedule()

    def _compute_validation_losses(self, loader_output: tuple[Tensor, ...]) -> Tensor:
        return self.model.compute_losses(*gather_batch(self.datasets["val"], loader_output))

    def validation_step(self, loader_output: tuple[Tensor, ...], batch_index: int) -> None:
        # The sampler pads the ranks to equal lengths with repeated samples, which the mean must exclude.
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        unpadded_count = len(range(rank, len(self.datasets["val"]), world_size))
        remaining_count = unpadded_count - batch_index * (self.config.batch_size or 0)
        self.val_loss.update(self._compute_validation_losses(loader_output)[:remaining_count])

    def on_train_epoch_end(self) -> None:
        progress, epoch = self.progress, self.current_epoch + 1
        for name, curve in progress.loss_curves.items():
            curve.append(getattr(self, name).compute().item())
            getattr(self, name).reset()
        if not math.isfinite(progress.loss_curves["train_loss"][-1]):
            raise DivergenceError(f"the loss is not finite in epoch {epoch}; try a lower --lr")
        if progress.best_epoch == epoch:
            state_dict = self.model.network.state_dict()
            progress.best_state_dict = {
                name: value.to("cpu", copy=True) for name, value in state_dict.items()
            }
        self._write_checkpoint()
        progress.throughputs.append(self._samples_per_epoch / (time.perf_counter() - self._epoch_start_time))
        if self.trainer.is_global_zero:
            losses = ", ".join(f"{name} {curve[-1]:.4g}" for name, curve in progress.loss_curves.items())
            throughput = f"{progress.throughputs[-1]:,.{0 if progress.throughputs[-1] >= 100 else 1}f}"
            print(f"Epoch {epoch}/{self.config.epochs}: {losses}, {throughput} samples/s", flush=True)
        self._update_early_stopping()

    def _write_checkpoint(self) -> None:
        self.trainer.save_checkpoint(Path(self.config.out, runs.CHECKPOINT_FILENAME), weights_only=False)

    def _update_early_stopping(self) -> None:
        has_plateaued = self.progress.epoch_count - self.progress.best_epoch >= self.config.patience
        self.trainer.should_stop = has_plateaued and self._step_index >= MIN_STEPS_BEFORE_EARLY_STOP

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        elapsed_seconds = time.perf_counter() - self.progress.start_time
        checkpoint["progress"] = self.progress.loss_curves, self.progress.best_state_dict, elapsed_seconds

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress.loss_curves, self.progress.best_state_dict, elapsed_seconds = checkpoint["progress"]
        self.progress.start_time -= elapsed_seconds


class GraphedTrainingModule(TrainingModule):
    """A `TrainingModule` for one GPU that replays CUDA graphs. Each class resumes the other's checkpoints."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.automatic_optimization = False
        self._last_checkpoint_time = -math.inf

    @functools.cached_property
    def _steps(self) -> GraphedSteps:
        """It is built on first use, after Lightning has moved the model and loaded the checkpoint."""
        (optimizer,), scaler = self.trainer.optimizers, getattr(self.trainer.precision_plugin, "scaler", None)
        return GraphedSteps(self.model, self.datasets, optimizer, self.config.precision, scaler)

    def train_dataloader(self) -> Iterable[Any]:
        return BatchGroups(self._build_dataloader("train"), REPLAYS_PER_LIGHTNING_STEP)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.parameters(), self.config.weight_decay, is_capturable=True)

    def training_step(self, batch_group: Iterable[tuple[Tensor, ...]]) -> None:
        for loader_output in batch_group:
            self._steps.run_training_step(loader_output, self._advance_schedule())

    def _compute_validation_losses(self, loader_output: tuple[Tensor, ...]) -> Tensor:
        # In evaluation mode, timm 1.0's LeViT and TinyViT cache a tensor that training mode frees.
        if self.config.model.startswith("timm:"):
            return super()._compute_validation_losses(loader_output)
        return self._steps.run_validation_step(loader_output)

    def on_train_epoch_end(self) -> None:
        self.train_loss.update(self._steps.loss_sum / self.steps_per_epoch)
        self._steps.loss_sum.zero_()
        super().on_train_epoch_end()

    def _write_checkpoint(self) -> None:
        if time.perf_counter() - self._last_checkpoint_time >= MIN_GRAPHED_CHECKPOINT_INTERVAL:
            super()._write_checkpoint()
            self._last_checkpoint_time = time.perf_counter()
