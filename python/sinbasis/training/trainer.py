"""Running the training loop: Lightning's trainer, and the fallback from CUDA graphs to the ordinary step."""

import io
import logging
import pickle
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import nn

from .. import InputError, log_info, runs
from ..config import Config
from ..utils import atomic_io, distributed
from ..utils.device import release_unused_memory
from .graphs import CaptureError
from .module import GraphedTrainingModule, TrainingModule, TrainingProgress

LIGHTNING_PRECISIONS: dict[str, Any] = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}
# The fraction of a GPU's free memory that the data may take. A distributed run can't start again without it.
MAX_DATA_FRACTION = 1 / 2
MAX_DISTRIBUTED_DATA_FRACTION = 1 / 8


class _OneBasedProgressBar(RichProgressBar):
    """Numbers the epochs from 1, as the printed losses do. Lightning numbers them from 0."""

    def _get_train_description(self, current_epoch: int) -> str:
        return f"Epoch {current_epoch + 1}/{self.trainer.max_epochs}"


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Saves checkpoints atomically, and loads them without executing pickled code.

    Lightning stages its own write on another file system, so the final move is a copy that a kill truncates.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # Torch's archive writer turns the OSError of a full disk into a RuntimeError.
        torch.save(checkpoint, buffer)
        with atomic_io.atomic_write(Path(path)) as file:
            file.write(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise InputError(f"{path} is corrupt, or holds objects other than tensors and numbers") from None


def train_model(
    model: nn.Module, datasets: dict[str, Any], config: Config, start_time: float | None = None
) -> TrainingProgress:
    """Train `model` to the last epoch or an early stop, resuming from the checkpoint in `config.out` if any.

    A single GPU replays the steps from CUDA graphs. If that fails, training returns to the last checkpoint or
    to the initial weights, and continues with the ordinary step. So nothing that the failure left in the
    weights, the optimizer or the gradient scaler is used.

    Args:
        model: A module with a submodule `network`, and a method `compute_losses(*batch)` that returns one
            loss for each sample.
        datasets: The "train" dataset and optionally the "val" dataset. See `tasks.BatchDataset`.
        config: The options, with their defaults resolved.
        start_time: The `time.perf_counter()` value at which the run started or resumed. None means now.

    Returns:
        The loss curves and the best weights.
    """
    start_time = start_time or time.perf_counter()
    if not _is_gpu_run(config):
        return _fit_module(TrainingModule(model, datasets, config, start_time))
    if distributed.get_world_size() > 1:
        if distributed.get_rank() == 0:
            log_info("Training without CUDA graphs: capturing DDP requires disabling NCCL's error handling")
        progress = _fit_module(
            TrainingModule(model, datasets, config, start_time, MAX_DISTRIBUTED_DATA_FRACTION)
        )
    else:
        progress = _train_on_one_gpu(model, datasets, config, start_time)
    release_unused_memory()  # Lightning's reference cycles hold the graphs and the data's copy.
    return progress


def _is_gpu_run(config: Config) -> bool:
    return config.device == "cuda"


def _train_on_one_gpu(
    model: nn.Module, datasets: dict[str, Any], config: Config, start_time: float
) -> TrainingProgress:
    initial_state_dict = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    try:
        return _fit_module(GraphedTrainingModule(model, datasets, config, start_time, MAX_DATA_FRACTION))
    except RuntimeError as error:  # If the cause is not the graphs or the data's copy, it occurs again.
        max_data_fraction = MAX_DATA_FRACTION if isinstance(error, CaptureError) else 0
        cause = str(error).strip().partition("\n")[0]
        log_info(
            f"Training without CUDA graphs, from the last checkpoint if any: {type(error).__name__}: {cause}"
        )
    model.zero_grad()
    model.load_state_dict(initial_state_dict)
    release_unused_memory()
    if _find_checkpoint(config):
        start_time = time.perf_counter()  # The checkpoint has the time up to its epoch.
    return _fit_module(TrainingModule(model, datasets, config, start_time, max_data_fraction))


def _find_checkpoint(config: Config) -> Path | None:
    path = Path(config.out, runs.CHECKPOINT_FILENAME)
    return path if path.exists() else None


def _fit_module(module: TrainingModule) -> TrainingProgress:
    config = module.config
    for logger_name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    ddp_strategy = DDPStrategy(find_unused_parameters=config.model.startswith("timm:"))
    # Only torchrun defines ranks. Lightning would otherwise also take them from SLURM, LSF or MPI variables.
    environment = TorchElasticEnvironment() if TorchElasticEnvironment.detect() else LightningEnvironment()
    with warnings.catch_warnings():
        # Lightning recommends data loader workers, for which CPU training has no spare cores.
        warnings.simplefilter("ignore", PossibleUserWarning)
        # Torch warns about Lightning's use of its API, which users cannot fix.
        warnings.filterwarnings("ignore", ".*LeafSpec")
        # DDP warns about strides that differ only on an axis of length 1.
        warnings.filterwarnings("ignore", "Grad strides")
        # Torch warns about the capturable optimizer's warm-up steps, which are not captured.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable")
        trainer = lightning.Trainer(
            accelerator=config.device or "cpu",
            strategy=ddp_strategy if distributed.get_world_size() > 1 else "auto",
            devices=distributed.get_local_world_size(),
            num_nodes=distributed.get_world_size() // distributed.get_local_world_size(),
            precision=LIGHTNING_PRECISIONS[config.precision],
            max_epochs=config.epochs,
            plugins=[_AtomicCheckpointIO(), environment],
            default_root_dir=config.out,  # Under SLURM, Lightning resumes from any hpc_ckpt_* file there.
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=sys.stdout.isatty(),
            callbacks=[_OneBasedProgressBar()] if sys.stdout.isatty() else [],
            limit_val_batches=None if "val" in module.datasets else 0,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
        )
        sigint_handler = signal.getsignal(signal.SIGINT)
        try:
            trainer.fit(module.train(), ckpt_path=_find_checkpoint(config))
        except SystemExit:
            # On Ctrl-C, Lightning sets SIGINT to be ignored and exits, which would also end a notebook.
            signal.signal(signal.SIGINT, sigint_handler)
            raise KeyboardInterrupt from None
    return module.progress
