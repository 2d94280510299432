"""`sinbasis.predict`: apply a finished run to new files."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import InputError, log_info, runs, tasks
from ..config import check_read_options
from ..utils import atomic_io, outputs
from ..utils.device import choose_device


def predict(
    run: str | os.PathLike,
    inputs: str | os.PathLike | Iterable[str | os.PathLike],
    out: str | os.PathLike | None = None,
    *,
    refine: bool | None = None,
    extrapolate: bool = False,
    device: str | None = None,
    **read_options: Any,
) -> list[dict[str, Any]]:
    """Apply a run's preprocessing and model to new files. If one is invalid, nothing is written.

    Args:
        run: the run directory.
        inputs: one path or several: files, directories, manifests, tables of spectra or archives.
        out: a new CSV file or, if the model predicts images or masks, a new or empty directory. By default
            nothing is written. Segmentation requires it. For retrieved pulses, a name that does not end in
            .csv is a directory, which also receives a figure and the arrays of each trace.
        refine: for a run trained on streaking traces, whether to refine the network's phase by fitting the
            trace. By default, true if the run has an `experiment`. For any other run, the default returns
            only the network's phase, and retrieves no pulse.
        extrapolate: whether to accept inputs whose values are far from the training samples'.
        device: "cpu" or "cuda". By default, the GPU if one is available.
        **read_options: `key`, `channel_axis`, `axes`, `skip_lines` and `decimal`, if they differ from the
            run's.

    Returns:
        A dict for each sample, with its name under "file" and:

        - for classification, the class under "prediction" and each probability under "p(CLASS)";
        - for regression, each value under its target's name, in that target's units;
        - for an image or a mask, its path under "prediction" or, without `out`, the image as an array;
        - for a retrieved pulse, the phase under each photon energy, and then "duration_as", "gdd_as2",
          "residual_over_noise", "warning" and the other columns that docs/streaking.md lists.

        A recording that is longer than the model's input also has "windows": a dict like that for each
        window, with its "start" and "stop" in seconds.

    Raises:
        InputError: an input is unreadable or incompatible with the run, or `out` is already in use.
        OSError: a write failed, as on a full disk. No file is kept.

    Example:
        >>> import numpy, sinbasis
        >>> _ = sinbasis.train(model="cnn", data="fringes", samples=40, width=4, epochs=1, out="runs/predict")
        ... # doctest: +ELLIPSIS
        Epoch 1/1: ...
        >>> numpy.save("new.npy", numpy.eye(32))
        >>> (row,) = sinbasis.predict("runs/predict", "new.npy")
        >>> row["file"], f"p({row['prediction']})" in row
        ('new.npy', True)
    """
    model, run_config = runs.load(run)
    model.to(choose_device(device))
    task = tasks.get_task(run_config)
    options = check_read_options(read_options) | {"extrapolate": extrapolate}
    config = runs.make_inference_config(run_config, Path(run), options)
    input_paths = list(
        map(outputs.expand_path, [inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    )
    output_path = outputs.expand_path(out) if out else None
    predict_rows: Callable[..., list[dict[str, Any]]] = task.predict
    path_column = "prediction" if task.predicts_images(model) else None  # None if `out` is a CSV file
    if refine is not None or config.experiment is not None:
        if config.data != "streaking":
            raise InputError(f"--refine and --no-refine are for runs trained on streaking, and {run} is not")
        from ..tasks.retrieval import retrieve_pulses

        predict_rows = functools.partial(retrieve_pulses, refine=refine is None or refine)
        path_column = "figure" if output_path and output_path.suffix.lower() != ".csv" else None
    elif config.data == "streaking":
        log_info("Predicting the phase only; pass --refine to also fit each trace and get its duration")
    if output_path is None:
        return predict_rows(model, input_paths, None, config)
    if path_column is None:
        with outputs.lock_new_file(output_path):
            return predict_rows(model, input_paths, output_path, config)
    with outputs.stage_directory(output_path) as staging_directory:
        rows = predict_rows(model, input_paths, staging_directory, config)
        _set_final_paths(rows, path_column, staging_directory, output_path)
    return rows


def _set_final_paths(
    rows: list[dict[str, Any]], column: str, staging_directory: Path, output_directory: Path
) -> None:
    """Replace each staged image's path by its path in `output_directory`, in `rows` and predictions.csv."""
    for row in rows:
        row[column] = str(output_directory / Path(row[column]).relative_to(staging_directory))
    if (csv_path := staging_directory / "predictions.csv").exists():
        atomic_io.write_csv(csv_path, [rows[0].keys(), *(row.values() for row in rows)])
