"""`sinbasis.train`: from options to a finished run directory."""

import contextlib
import os
import shlex
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import sinbasis_kernels as sk

from .. import InputError, log_info, runs, tasks
from ..config import FIELDS, READ_OPTIONS, SIMULATED_DATASETS, Config, parse_options, read_options
from ..data.experiment_file import embed_experiment
from ..data.records import describe_changes
from ..training.module import TrainingProgress
from ..training.trainer import train_model
from ..utils import atomic_io, distributed, outputs, plots
from ..utils.device import choose_device
from .tune import precompile_run

OPTIONS_MUTABLE_ON_RESUME = ("out", "data", "device", "compile", *READ_OPTIONS)


def train(config: str | os.PathLike | None = None, *, resume: bool = False, **options: Any) -> dict[str, Any]:
    """Train a model, and write its config, weights and metrics to the run directory `out`.

    The weights of the epoch with the lowest validation loss are saved, and evaluated once on the test set.
    After each epoch, a line is printed and a checkpoint is written, on a GPU at most once a second.

    Args:
        config: the path of a YAML file of options.
        resume: whether to resume the run in `out`, if there is one. A finished run returns its metrics.
        **options: the options of `sinbasis train --help`, with `_` for `-`. They override those in `config`.
            A new run requires `model`, `data` and `out`.

    Returns:
        The content of metrics.json: the metrics prefixed with "test_" and "val_", the per-epoch lists
        "train_loss" and "val_loss", "best_epoch", the sample count of each split under "samples", the
        parameter count under "parameters", the median epoch's throughput under "samples_per_second", and the
        elapsed time under "seconds".

    Raises:
        InputError: an option or a data file is invalid, `out` is not empty or another process is writing
            to it, or the loss is not finite.
        OSError: a write failed, as on a full disk. The same call with `resume=True` continues the run.

    Example:
        >>> import sinbasis
        >>> metrics = sinbasis.train(
        ...     model="sin-cnn", data="fringes", samples=40, width=4, epochs=2, out="runs/train"
        ... )  # doctest: +ELLIPSIS
        Epoch 1/2: train_loss ..., val_loss ..., ... samples/s
        Epoch 2/2: train_loss ..., val_loss ..., ... samples/s
        >>> len(metrics["train_loss"]), metrics["samples"]["test"], 0 <= metrics["test_accuracy"] <= 1
        (2, 8, True)
    """
    start_time = time.perf_counter()
    options = embed_experiment((read_options(Path(config)) if config else {}) | parse_options(options))
    saved_config = _read_config_to_resume(options) if resume else {}
    requested_config = Config.from_options(
        {name: saved_config.get(name) for name in FIELDS if name != "device"} | options
    )
    run_directory, device = Path(requested_config.out), choose_device(requested_config.device)
    if saved_config and runs.is_finished(run_directory):
        return _read_finished_metrics(run_directory)
    if (requested_config.precision, device) == ("float16", "cpu"):
        raise InputError("--precision float16 needs a GPU; on a CPU, use bfloat16")
    data = requested_config.data
    if not saved_config and data in SIMULATED_DATASETS and os.path.exists(data):
        raise InputError(
            f"--data {data} is both a simulated dataset and an existing path; "
            f"write ./{data} for the path, or run from another directory"
        )
    with distributed.process_group_context(device), contextlib.ExitStack() as locks:
        distributed.run_on_rank_zero(lambda: locks.enter_context(outputs.lock_directory(run_directory)))
        if not saved_config:
            distributed.run_on_rank_zero(lambda: runs.check_no_run(run_directory))
        elif distributed.run_on_rank_zero(lambda: runs.is_finished(run_directory)):
            return _read_finished_metrics(run_directory)  # The previous holder of the lock finished the run.
        task = distributed.run_on_rank_zero(
            lambda: tasks.load_task(requested_config, saved_config or None), per_node=True
        )
        if saved_config:
            distributed.run_on_rank_zero(lambda: _prepare_resume(run_directory, saved_config, task))
        run_config = saved_config or _make_run_config(requested_config, task)
        resolved_config = Config.from_options(
            {name: run_config.get(name) for name in FIELDS} | options | {"device": device}
        )
        torch.manual_seed(resolved_config.seed)
        model = runs.build_model(
            run_config, pretrained=not (run_directory / runs.CHECKPOINT_FILENAME).exists()
        )
        if not saved_config:
            distributed.run_on_rank_zero(
                lambda: runs.write_run_start(run_directory, run_config, task.get_records())
            )
        if resolved_config.compile:
            model.network.compile()
        if distributed.get_rank() == 0:
            split_sizes = ", ".join(f"{count:,} {name}" for name, count in _count_samples(task).items())
            log_info(f"{task.describe_problem(run_config)}: {split_sizes}")
        datasets = {name: task.build_dataset(name, model) for name in task.splits if name != "test"}
        try:
            if device == "cuda" and not resolved_config.compile:
                precompile_run(run_config, device)
            progress = train_model(model, datasets, resolved_config, start_time)
            return distributed.run_on_rank_zero(
                lambda: _finalize_run(progress, resolved_config, task, run_config)
            )
        except KeyboardInterrupt:
            command = f"sinbasis train --resume {shlex.quote(str(run_directory))}"
            log_info(f"To resume from the last checkpoint, run: {command}")
            raise


def _read_config_to_resume(options: dict[str, Any]) -> dict[str, Any]:
    """Return the config.json of the run in `options["out"]`, or an empty dict if a new run is to start."""
    if "out" not in options:
        return {}
    run_directory = Path(options["out"])
    if not (run_directory / runs.CONFIG_FILENAME).exists():
        if "model" in options:
            return {}
        raise InputError(
            f"{run_directory} is not a run directory: it has no {runs.CONFIG_FILENAME}; "
            "to start the run, pass all its options, including --model and --data"
        )
    saved_config = runs.read_config(run_directory)
    if saved_config["format"] == 1 and not runs.is_finished(run_directory):
        raise InputError(
            f"{run_directory} is an unfinished run of format 1, which has no checkpoint to resume from; "
            "train again with another --out"
        )
    for name, value in options.items():
        if name not in OPTIONS_MUTABLE_ON_RESUME and saved_config.get(name) != value:
            if name == "experiment":
                raise InputError(f"{options['out']} started with another experiment; omit --experiment")
            raise InputError(
                f"{options['out']} started with {name} {saved_config.get(name)}, "
                f"and cannot resume with {value}"
            )
    return saved_config


def _read_finished_metrics(run_directory: Path) -> dict[str, Any]:
    """Return metrics.json, and delete what a process that was killed just after writing it left behind."""
    if (run_directory / outputs.LOCK_FILENAME).exists():
        # The directory may be read-only, or its writer may still be cleaning up.
        with contextlib.suppress(OSError, outputs.OutputInUseError), outputs.lock_directory(run_directory):
            (run_directory / runs.CHECKPOINT_FILENAME).unlink(missing_ok=True)
    return atomic_io.read_json(run_directory / runs.METRICS_FILENAME)


def _count_samples(task: tasks.Task[Any]) -> dict[str, int]:
    counts = Counter(record.split for record in task.get_records().values())
    return {split_name: counts[split_name] for split_name in task.splits}


def _prepare_resume(run_directory: Path, saved_config: dict[str, Any], task: tasks.Task[Any]) -> None:
    """Raise `InputError` if the data or the number of processes has changed since the run started."""
    if (process_count := saved_config["processes"]) != distributed.get_world_size():
        raise InputError(f"{run_directory} can resume only on {process_count} process(es)")
    recorded, current = runs.read_records(run_directory), task.get_records()
    change = None
    if recorded:
        added_names = [name for name in current if name not in recorded]
        change = describe_changes(recorded, current) or (
            f"{added_names[0]} was added" if added_names else None
        )
    if not change and saved_config["fingerprint"] != task.compute_fingerprint():
        change = "its values, labels, target names, split or order changed"
    if change:
        raise InputError(f"{run_directory} can resume only with the data that it started with, but {change}")
    if not recorded:  # Format 2 wrote samples.json at the end.
        runs.write_records(run_directory, current)


def _make_run_config(config: Config, task: tasks.Task[Any]) -> dict[str, Any]:
    """Return the content of config.json for a new run."""
    provenance = {
        "data": config.data if config.data in SIMULATED_DATASETS else os.path.abspath(config.data),
        "processes": distributed.get_world_size(),
        "fingerprint": task.compute_fingerprint(),
    }
    return {"sinbasis": sk.__version__} | task.resolve_settings() | provenance


def _finalize_run(
    progress: TrainingProgress, config: Config, task: tasks.Task[Any], run_config: dict[str, Any]
) -> dict[str, Any]:
    """Evaluate the best weights, write the run's results, and return its metrics.

    This is the only use of the test set during training.
    """
    run_directory, model = Path(config.out), runs.build_model(run_config)
    model.network.load_state_dict(progress.best_state_dict)
    model.eval().to(config.device)
    metrics = {
        f"{split_name}_{metric_name}": value
        for split_name in task.splits
        if split_name != "train"
        for metric_name, value in task.compute_metrics(split_name, model).items()
    }
    throughputs = progress.throughputs
    metrics |= progress.loss_curves | {
        "best_epoch": progress.best_epoch,
        "samples": _count_samples(task),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "samples_per_second": round(statistics.median(throughputs), 1) if throughputs else None,
        "seconds": round(time.perf_counter() - progress.start_time, 1),
    }
    plots.plot_loss_curves(run_directory / "curves.png", progress.loss_curves, progress.best_epoch)
    runs.write_run_results(run_directory, progress.best_state_dict, metrics)
    return metrics
