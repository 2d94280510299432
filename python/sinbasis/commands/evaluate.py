"""`sinbasis.evaluate`: a run's metrics, its robustness curves, and plots of both."""

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any

from .. import InputError, runs, tasks
from ..config import SIMULATED_DATASETS, Config, check_read_options
from ..tasks.evaluation import EvaluationOptions, HeldOutFilter
from ..utils import atomic_io, outputs
from ..utils.device import choose_device


def evaluate(
    run: str | os.PathLike,
    *,
    data: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    samples: int = 64,
    attacks: bool = True,
    autoattack: bool = False,
    phase: bool = False,
    group: str | None = None,
    extrapolate: bool = False,
    device: str | None = None,
    **read_options: Any,
) -> dict[str, Any]:
    """Evaluate a run on its test set, and write report.json and the plots.

    Args:
        run: the run directory.
        data: other data to evaluate: its test rows, or all rows if it has no test split, excluding the
            samples that the run was trained or validated on, and their groups.
        out: a new or empty directory. By default, the first of RUN/evaluation, RUN/evaluation-2, ... that
            is unused.
        samples: the number of test samples that the robustness curves use.
        attacks: whether to run FGSM, PGD-20 and Carlini–Wagner. Segmentation has no attacks.
        autoattack: whether to run AutoAttack too. It is slow, and requires a classifier.
        phase: whether the targets are angles in radians, which adds "wrapped_phase_error". It is implied
            for a run trained on the streaking dataset.
        group: the column of groups in `data`, or "none" to include every group. By default, the run's.
        extrapolate: whether to accept `data` whose values are far from the training samples'.
        device: "cpu" or "cuda". By default, the GPU if one is available.
        **read_options: `key`, `channel_axis`, `axes`, `skip_lines` and `decimal`, if they differ from the
            run's.

    Returns:
        The content of report.json, plus the output directory under "folder". "samples" is the number of
        evaluated samples. The main metrics are "accuracy", "balanced_accuracy", "f1" and "map" for
        classification, "mse" and "mae" for regression, and "dice" and "hd95" for segmentation. Fields add
        "relative_l2". If the samples are evaluated at several sizes, "by_size" has the metrics at each.
        "robustness" maps each perturbation to its "levels" and to the accuracy, MSE or Dice score at each
        level.

    Raises:
        InputError: a test sample has changed since training, no sample is held out, or `out` is in use.
        OSError: a write failed, as on a full disk. No file is kept.

    Example:
        >>> import sinbasis
        >>> _ = sinbasis.train(model="cnn", data="fringes", samples=40, width=4, epochs=1, out="runs/eval")
        ... # doctest: +ELLIPSIS
        Epoch 1/1: ...
        >>> report = sinbasis.evaluate("runs/eval", samples=2, attacks=False)
        >>> report["samples"], 0 <= report["accuracy"] <= 1
        (8, True)
        >>> report["robustness"]["noise"]["levels"]
        [0, 0.1, 0.2, 0.5, 1]
    """
    run_directory = outputs.expand_path(run)
    model, run_config = runs.load(run_directory)
    model.to(choose_device(device)).requires_grad_(False)
    task = tasks.get_task(run_config)
    if autoattack and not task.is_classifier(model):
        raise InputError(f"--autoattack requires a classifier, and {run} is not one")
    options = EvaluationOptions(
        robustness_sample_count=samples,
        use_attacks=attacks,
        use_autoattack=autoattack,
        targets_are_phases=phase or run_config["data"] == "streaking",
    )
    overrides = {"data": data, "group": group, "extrapolate": extrapolate, "device": device}
    config = runs.make_inference_config(
        run_config, run_directory, overrides | check_read_options(read_options)
    )
    held_out = _load_held_out_filter(config, run_config, is_external_data=data is not None)
    with contextlib.ExitStack() as stack:
        staging_directory = (
            stack.enter_context(outputs.stage_directory(outputs.expand_path(out)))
            if out
            else _stage_default_directory(run_directory, stack)
        )
        evaluation = task.evaluate(model, held_out, options)
        evaluation.write_artifacts(staging_directory)
        atomic_io.write_json(staging_directory / "report.json", evaluation.report)
    return evaluation.report | {"folder": str(staging_directory.parent)}


def _load_held_out_filter(
    config: Config, run_config: dict[str, Any], is_external_data: bool
) -> HeldOutFilter:
    """Check that the run can be evaluated on `config.data`, and read its samples."""
    training_data, is_simulated = run_config["data"], config.data in SIMULATED_DATASETS
    if is_simulated and config.data != training_data:
        raise InputError(
            f"{config.out} was trained on {training_data}; it cannot be evaluated on {config.data}"
        )
    if not (is_external_data or is_simulated or os.path.exists(config.data)):
        raise InputError(
            f"{config.out} was trained on {config.data}, which no longer exists; pass its path with --data"
        )
    if (records := runs.read_records(Path(config.out))) is None:
        raise InputError(
            f"{config.out} has no {runs.SAMPLES_FILENAME}, which lists the samples that it was trained on"
        )
    return HeldOutFilter(config, run_config, records, is_external_data)


def _stage_default_directory(run_directory: Path, stack: contextlib.ExitStack) -> Path:
    """Enter `outputs.stage_directory` on `stack`, for the first unused of evaluation, evaluation-2, ..."""
    names = itertools.chain(["evaluation"], (f"evaluation-{number}" for number in itertools.count(2)))
    while True:
        directory = run_directory / next(names)
        # A finished evaluation is skipped without a lock, because it may belong to another user.
        if not (directory / "report.json").exists():
            with contextlib.suppress(outputs.OutputInUseError):
                return stack.enter_context(outputs.stage_directory(directory))
