"""Run directories: creating, writing and loading them.

Writing config.json commits the start of a run, and writing metrics.json commits its end. The writer holds
`outputs.lock_directory`, and a reader needs neither a lock nor write access. Loading a run executes no
pickled code.
"""

import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from . import InputError, migrations, tasks
from .config import FIELDS, Config, parse_options
from .data.records import Records, parse_records, serialize_records
from .utils import atomic_io, outputs
from .utils.atomic_io import read_json

FORMAT_VERSION = 3
CONFIG_FILENAME = "config.json"
METRICS_FILENAME = "metrics.json"
SAMPLES_FILENAME = "samples.json"
DETAILS_FILENAME = "sample-details.json"
WEIGHTS_FILENAME = "weights.safetensors"
CHECKPOINT_FILENAME = "checkpoint.pt"


def is_finished(run_directory: Path) -> bool:
    """Return whether the run's results have been written."""
    return (run_directory / METRICS_FILENAME).exists()


def check_no_run(run_directory: Path) -> None:
    """Raise `InputError` unless the locked `run_directory` is empty, apart from a failed start's files."""
    is_resumable = (run_directory / CONFIG_FILENAME).exists() and not is_finished(run_directory)
    # The details are written first, so a samples.json without them is the user's own file.
    leftovers = (DETAILS_FILENAME, SAMPLES_FILENAME) if (run_directory / DETAILS_FILENAME).exists() else ()
    outputs.check_empty(run_directory, leftovers, hint=", or pass --resume" if is_resumable else "")


def write_records(run_directory: Path, records: Records) -> None:
    """Write sample-details.json and then samples.json."""
    digests_by_split, details = serialize_records(records)
    atomic_io.write_json(run_directory / DETAILS_FILENAME, details)
    atomic_io.write_json(run_directory / SAMPLES_FILENAME, digests_by_split)


def write_run_start(run_directory: Path, run_config: dict[str, Any], records: Records) -> None:
    """Write the run's samples and then config.json."""
    write_records(run_directory, records)
    atomic_io.write_json(run_directory / CONFIG_FILENAME, {"format": FORMAT_VERSION, **run_config})


def write_run_results(run_directory: Path, state_dict: dict[str, Tensor], metrics: dict[str, Any]) -> None:
    """Write the weights and then metrics.json, and delete the checkpoint."""
    cpu_state_dict = {name: tensor.cpu().contiguous() for name, tensor in state_dict.items()}
    with atomic_io.atomic_write(run_directory / WEIGHTS_FILENAME) as file:
        file.write(safetensors.torch.save(cpu_state_dict))
    atomic_io.write_json(run_directory / METRICS_FILENAME, metrics)
    (run_directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)


def read_config(run_directory: Path) -> dict[str, Any]:
    """Read config.json, and add the keys that an older format lacks."""
    if not (run_directory / CONFIG_FILENAME).is_file():
        raise InputError(f"{run_directory} is not a run directory: it has no {CONFIG_FILENAME}")
    run_config = read_json(run_directory / CONFIG_FILENAME)
    if (format_version := run_config.get("format")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{run_directory} has format {format_version}, "
            f"and this version reads formats up to {FORMAT_VERSION}"
        )
    return migrations.upgrade_config(run_config)


def read_records(run_directory: Path) -> Records | None:
    """Read the run's samples. Return None for format 1, and for an unfinished run of format 2."""
    samples_path, details_path = run_directory / SAMPLES_FILENAME, run_directory / DETAILS_FILENAME
    if not samples_path.exists():
        return None
    return parse_records(read_json(samples_path), read_json(details_path) if details_path.exists() else {})


def make_inference_config(run_config: dict[str, Any], run_directory: Path, options: dict[str, Any]) -> Config:
    """Return the run's options for reading new data, overridden by those `options` that are not None."""
    # The run's `extrapolate` applied to its training samples only.
    recorded_options = {name: run_config.get(name) for name in FIELDS if name != "extrapolate"}
    return Config.from_options(recorded_options | {"out": str(run_directory)} | parse_options(options))


def build_model(run_config: dict[str, Any], pretrained: bool = False) -> tasks.Model:
    """Build a run's untrained model. With `pretrained`, a timm network loads its published weights."""
    return tasks.get_task(run_config).build_model(run_config, pretrained)


def load(folder: str | os.PathLike) -> tuple[tasks.Model, dict[str, Any]]:
    """Load the trained model of a finished run. No pickled code is executed.

    Args:
        folder: the run directory, as written by `sinbasis.train`.

    Returns:
        The model, on the CPU in evaluation mode, and the content of the run's config.json.

        A classifier or a regressor maps preprocessed inputs `(N, C, *size)` to logits `(N, classes)`, or to
        float64 values in the targets' units. A signal has the size `(1, length)`. An image or an array of any
        size covers the training extent, and a field is returned at the input's size.

        A segmentation model maps standardized patches `(N, C, *patch)` and their voxel spacing
        `(len(patch),)`, relative to the training set's median, to logits `(N, labels, *patch)`.

    Raises:
        InputError: the run is missing, unfinished or corrupt, or has a newer format.

    Example:
        >>> import sinbasis.runs, torch
        >>> _ = sinbasis.train(model="cnn", data="fringes", samples=40, width=4, epochs=1, out="runs/load")
        ... # doctest: +ELLIPSIS
        Epoch 1/1: ...
        >>> model, config = sinbasis.runs.load("runs/load")
        >>> config["architecture"]["inputs"], len(config["classes"])
        ([1, 32, 32], 4)
        >>> model(torch.zeros(2, 1, 32, 32)).shape
        torch.Size([2, 4])
    """
    run_directory = outputs.expand_path(folder)
    run_config = read_config(run_directory)
    if not is_finished(run_directory):
        raise InputError(
            f"{run_directory} has not finished training; run: sinbasis train --resume {run_directory}"
        )
    with torch.random.fork_rng(devices=[]):  # Weight initialization must not advance the caller's generator.
        model = build_model(run_config)
    try:
        state_dict = safetensors.torch.load_file(run_directory / WEIGHTS_FILENAME)
        state_dict = {
            migrations.upgrade_state_dict_key(key, run_config["format"]): tensor
            for key, tensor in state_dict.items()
        }
        model.network.load_state_dict(state_dict)
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise InputError(
            f"{run_directory / WEIGHTS_FILENAME} is corrupt, or from another run: {error}"
        ) from None
    return model.eval(), run_config
