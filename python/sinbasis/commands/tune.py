"""Tuning and compiling the kernels of a run's training step."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch

import sinbasis_kernels as sk
from sinbasis_kernels.tuning import TuningReport

from .. import InputError, runs, tasks
from ..utils import outputs


def _apply_to_training_batch[Result](
    function: Callable[..., Result], run_config: dict[str, Any], device: str
) -> Result:
    """Return function(model, **inputs), for an untrained model and a random batch in the run's precision."""
    with torch.random.fork_rng(devices=[]):  # Weight initialization must not advance the run's generator.
        model = runs.build_model(run_config).to(device).train()
    inputs = tasks.get_task(run_config).make_export_inputs(model, run_config["batch_size"])
    dtype = getattr(torch, run_config.get("precision") or "float32")
    with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device, dtype):
        return function(model, **{name: x.to(device) for name, x in inputs.items()})


def tune_run(
    run: str | os.PathLike, device: str, dtype: str | None = None, batch_size: int | None = None
) -> TuningReport:
    """Tune the model of a finished or unfinished run. Only its config.json is read.

    `dtype` and `batch_size` default to the run's precision and batch size.
    """
    run_config = runs.read_config(outputs.expand_path(run))
    run_config |= {name: value for name, value in (("precision", dtype), ("batch_size", batch_size)) if value}
    if not run_config.get("batch_size"):
        raise InputError(f"{run} has format {run_config['format']}, with no batch size; pass --batch-size")
    return _apply_to_training_batch(sk.autotune, run_config, device)


def precompile_run(run_config: dict[str, Any], device: str) -> None:
    """Compile the kernels of the run's training step in parallel, instead of one at a time in that step."""
    with contextlib.suppress(torch.OutOfMemoryError):  # torch's operations need more than the kernels.
        _apply_to_training_batch(sk.precompile, run_config, device)
