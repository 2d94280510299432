"""`study` runs a trial for each arm and seed. Each result is a file, which studies and processes share."""

import contextlib
import hashlib
import importlib
import io
import json
import os
import shutil
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import filelock
import torch

import sinbasis_kernels as sk

from .. import InputError, log_info
from ..config import FIELDS, Config
from ..profiling.timing import describe_hardware
from ..training.module import DivergenceError
from ..utils import atomic_io
from ..utils.atomic_io import read_json
from ..utils.device import choose_device
from . import catalogue, presets, summary

MAX_SEED_COUNT = 1000


class Trial(NamedTuple):
    """One arm at one seed."""

    arm_name: str
    options: presets.Options  # all that determine the result
    checkpoint_directory: Path

    @property
    def result_path(self) -> Path:
        return self.checkpoint_directory.with_suffix(".json")

    @property
    def lock_path(self) -> Path:
        return self.checkpoint_directory.with_suffix(".lock")


def study(
    name: str,
    *,
    out: str | os.PathLike = "studies",
    preset: str = "small",
    seeds: int | None = None,
    data: str | os.PathLike | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Train each arm of a study at each seed, and write NAME-PRESET.md, .png and .json to `out`.

    A trial is one arm at one seed. Its result is stored in `out/trials`, under a digest of its task, options,
    data and the package version. A finished trial is reused, an interrupted one resumes after its last full
    epoch, and processes that share `out` run different trials. If the call is interrupted, it still writes
    the report of the finished trials.

    Args:
        name: The study, such as "streaking" or "synthshape". `sinbasis study --help` lists them.
        out: The output directory.
        preset: "small" for a CPU, or "full" for the sizes of the papers.
        seeds: The number of seeds, from 1 to 1000. The default is 5, or 6 for "digits".
        data: A CSV manifest for "digits", or a directory of unwrapped interferograms for "fringes" and
            "transfer". The other studies generate their data, and require None.
        device: "cpu" or "cuda". The default is "cuda" if a GPU is available.

    Returns:
        The contents of the JSON file: "study", "preset", "question", "unit", "hardware" and "rows". The row
        of an arm has "arm", "against" (its reference arm), "options", "seeds", "diverged", "parameters",
        "cpu_seconds" and "scores". For each metric, "scores" has the "values" of the seeds, their "mean"
        and, given two or more, their standard "deviation" and the "p" of a two-sided Wilcoxon signed-rank
        test against the reference arm. DivergenceError trials are excluded from the scores.

    Raises:
        InputError: If an argument is invalid, or `data` cannot be used.

    Example:
        Training takes minutes, even with the small preset:

        >>> import sinbasis
        >>> report = sinbasis.study("filters", seeds=1, out="studies")  # doctest: +SKIP
        >>> [row["arm"] for row in report["rows"]]  # doctest: +SKIP
        ['SONIC', 'SONIC, isotropic', 'SONIC, learned table']

        The arguments are validated before anything is trained or written:

        >>> sinbasis.study("filters", preset="large")
        Traceback (most recent call last):
            ...
        sinbasis.InputError: --preset must be one of small, full; got 'large'
    """
    definition, device = catalogue.find_study(name, preset, data), choose_device(device)
    experiment = importlib.import_module(f"{__package__}.experiments.{definition.task}")
    # The digest makes a trial's file name depend on the contents of the data.
    data_options = {"digest": _hash_files(experiment.list_data_files(Path(data)))} if data else {}
    if not (seeds is None or (isinstance(seeds, int) and 1 <= seeds <= MAX_SEED_COUNT)):
        raise InputError(f"--seeds must be an integer from 1 to {MAX_SEED_COUNT}; got {seeds!r}")
    trial_directory = Path(out, "trials")
    trial_directory.mkdir(parents=True, exist_ok=True)
    trials = []
    for seed in range(seeds or definition.default_seed_count):
        for arm in definition.arms:
            options = presets.resolve_options(definition.task, preset, arm.options)
            options |= data_options | {"seed": seed}
            trials.append(Trial(arm.name, options, trial_directory / _hash_trial(definition.task, options)))
    unhashed_options = {"device": device} | ({"data": str(data)} if data else {})
    try:
        # The first pass skips the trials that another process has locked, and the second waits for them.
        for lock_timeout in (0, -1):
            for trial in trials:
                with contextlib.suppress(filelock.Timeout):
                    if _run_pending_trial(experiment, trial, unhashed_options, lock_timeout):
                        finished_count = sum(other.result_path.exists() for other in trials)
                        seed = trial.options["seed"]
                        log_info(f"{finished_count}/{len(trials)}: {trial.arm_name}, seed {seed}")
    finally:
        results = [
            {"arm": trial.arm_name, **read_json(trial.result_path)}
            for trial in trials
            if trial.result_path.exists()
        ]
        report = summary.build_report(name, preset, results)
        if results:
            summary.write_report(report, Path(out, f"{name}-{preset}"))
    return report


def _hash_trial(task: str, options: presets.Options) -> str:
    """Return the stem of a trial's file names. Stored trials are found by it, so it must stay stable."""
    key = json.dumps([task, options, sk.__version__], sort_keys=True)
    return hashlib.sha256(key.encode()).hexdigest()[:20]


def _hash_files(paths: list[Path]) -> str:
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:20]


def _run_pending_trial(
    experiment: ModuleType, trial: Trial, unhashed_options: dict[str, str], lock_timeout: float
) -> bool:
    """Run `trial` unless its result exists, and return whether this call ran it.

    A trial that diverges has a result too, whose "scores" is None.

    Raises:
        filelock.Timeout: If another process still holds the lock after `lock_timeout` seconds. A negative
            timeout waits indefinitely.
    """
    if trial.result_path.exists():
        return False
    with filelock.FileLock(trial.lock_path, lock_timeout):
        if trial.result_path.exists():
            return False
        start_time = time.process_time()
        options = trial.options | unhashed_options | {"out": str(trial.checkpoint_directory)}
        config = Config.from_options({name: value for name, value in options.items() if name in FIELDS})
        experiment_options = {name: value for name, value in options.items() if name not in FIELDS}
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # The epochs' losses are stored in the result.
                scores = experiment.run_trial(config, **experiment_options)
        except DivergenceError:
            scores = None
        result = {
            "options": trial.options,
            "scores": scores,
            "cpu_seconds": round(time.process_time() - start_time, 1),
            "hardware": describe_hardware(torch.device(unhashed_options["device"])),
        }
        atomic_io.write_json(trial.result_path, result)
        shutil.rmtree(trial.checkpoint_directory, ignore_errors=True)
    return True
