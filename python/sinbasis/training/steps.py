"""Training and validation steps that are replayed from CUDA graphs. They don't depend on Lightning."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .graphs import GraphRunner

AUTOCAST_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def gather_batch(dataset: Any, loader_output: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the batch that `loader_output`, a result of `dataset.__getitems__`, is or indexes."""
    return dataset.gather_batch(*loader_output) if hasattr(dataset, "gather_batch") else loader_output


class GraphedSteps:
    """The steps of one model. None reads a value on the host.

    Args:
        model: A module on the current GPU, with a method `compute_losses(*batch)`.
        datasets: The "train" dataset, and optionally the "val" dataset. See `tasks.BatchDataset`.
        optimizer: A capturable result of `build_optimizer`, with any checkpoint already loaded.
        precision: A key of `AUTOCAST_DTYPES`.
        scaler: The gradient scaler for float16, or None.

    Attributes:
        loss_sum: The sum of the training steps' mean losses. Reset it in place.
    """

    def __init__(
        self,
        model: Any,
        datasets: dict[str, Any],
        optimizer: torch.optim.Optimizer,
        precision: str,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self.model, self.datasets, self.optimizer = model, datasets, optimizer
        self.device, self.autocast_dtype = next(model.parameters()).device, AUTOCAST_DTYPES[precision]
        self.scaler = scaler or torch.amp.GradScaler(self.device.type, enabled=False)
        self.loss_sum = torch.zeros((), dtype=torch.float32, device=self.device)
        self._lr = optimizer.param_groups[0]["lr"] = torch.zeros_like(self.loss_sum)
        self._runner = GraphRunner(self.device)

    def run_training_step(self, loader_output: Sequence[Tensor], lr: float) -> None:
        """Gather and augment a batch, update the weights at the learning rate `lr`, and add to `loss_sum`."""
        self._lr.fill_(lr)
        self._run_function(self._update_weights, loader_output)

    def run_validation_step(self, loader_output: Sequence[Tensor]) -> Tensor:
        """Return each sample's loss, valid until the next step. The model must be in evaluation mode."""
        with torch.no_grad():
            return self._run_function(self._compute_validation_losses, loader_output)

    def _run_function(self, function: Callable[..., Any], loader_output: Sequence[Tensor]) -> Any:
        # Lightning calls a step under autocast, which must not cover the backward pass.
        with torch.autocast(self.device.type, enabled=False):
            return self._runner.run_function(function, loader_output)

    def _compute_losses(self, split_name: str, loader_output: Sequence[Tensor]) -> Tensor:
        batch, dtype = gather_batch(self.datasets[split_name], loader_output), self.autocast_dtype
        # With the cache, a graph would reuse the weights that an earlier step cast.
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            return self.model.compute_losses(*batch)

    def _compute_validation_losses(self, *loader_output: Tensor) -> Tensor:
        return self._compute_losses("val", loader_output)

    def _update_weights(self, *loader_output: Tensor) -> None:
        self.optimizer.zero_grad()  # The backward pass then allocates the gradients in the graph's pool.
        loss = self._compute_losses("train", loader_output).mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)  # Fused Adam skips a step with an overflow on the device.
        self.scaler.update()
        self.loss_sum += loss.detach()
