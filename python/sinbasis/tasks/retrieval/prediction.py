"""From files of traces to a row, a figure and the arrays of each retrieved pulse."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import InputError, log_info
from ...config import Config
from ...data.dataset import make_read_options
from ...data.experiment_file import load_experiment
from ...data.inspection import ErrorCollector, InspectedSample, inspect_entries
from ...data.sample import make_sample, wrap_read_errors
from ...data.transforms import ImageTransform
from ...streaking.experiment import Experiment
from ...streaking.retrieval import Measurement, Retrieval, retrieve_pulse
from ...utils import atomic_io
from ..supervised.prediction import list_input_entries
from ..supervised.predictor import Predictor
from .alignment import align_trace

MAX_RELATIVE_DURATION_STD = 0.05
_DISPERSION_NAMES = {2: "gdd", 3: "tod", 4: "fod", 5: "fifth_order"}


def _read_trace(
    sample: InspectedSample, experiment: Experiment, model: Predictor
) -> tuple[Measurement, float]:
    transform = model.schema.input_transform
    assert isinstance(transform, ImageTransform)
    with wrap_read_errors(sample.entry.display_name):
        return align_trace(sample.input.read(), experiment, [axis for axis in transform.axes if axis])


def _predict_phase(
    model: Predictor, experiment: Experiment, measurement: Measurement, delay_shift: float
) -> np.ndarray:
    # The trace's unit is arbitrary, so it gets the scale of the simulated counts.
    values = measurement.values / np.ptp(measurement.values) * np.mean(experiment.peak_counts)
    sample = make_sample("array", values, (measurement.energies, measurement.delays + delay_shift))
    (window,) = model.schema.input_transform(sample)
    with torch.no_grad():
        return model(torch.from_numpy(window.values)[None].to(model.device))[0].cpu().numpy()


def _format_warning(retrieval: Retrieval) -> str:
    """Return why the answer may be wrong, or an empty string."""
    pulse = retrieval.pulse
    if not retrieval.is_consistent:
        return "the simulated trace does not match the measured one"
    if (pulse.duration_std or 0) > MAX_RELATIVE_DURATION_STD * pulse.duration:
        return "the trace does not determine the duration well"
    return ""


def _format_retrieval(retrieval: Retrieval) -> dict[str, Any]:
    pulse = retrieval.pulse
    numbers = {
        "duration_as": pulse.duration * 1e3,
        "duration_std_as": pulse.duration_std and pulse.duration_std * 1e3,
        "transform_limit_as": pulse.transform_limit * 1e3,
        "center_ev": pulse.center,
    }
    for index, (order, name) in enumerate(_DISPERSION_NAMES.items()):
        numbers[f"{name}_as{order}"] = pulse.dispersion[index] * 1e3**order
        numbers[f"{name}_std_as{order}"] = (
            None if pulse.dispersion_std is None else pulse.dispersion_std[index] * 1e3**order
        )
    numbers |= {"residual": retrieval.residual, "residual_over_noise": retrieval.residual_over_noise}
    rounded = {name: None if value is None else float(f"{value:.6g}") for name, value in numbers.items()}
    return rounded | {"warning": _format_warning(retrieval)}


def _summarize_row(row: dict[str, Any]) -> str:
    error = "" if row["duration_std_as"] is None else f" ± {row['duration_std_as']:.1f}"
    return (
        f"{row['file']}: {row['duration_as']:.1f}{error} as, GDD {row['gdd_as2']:.0f} as^2, "
        f"residual {row['residual_over_noise']:.2f} times the noise"
    ) + (f"; warning: {row['warning']}" if row["warning"] else "")


def _write_details(
    directory: Path, number: int, name: str, retrieval: Retrieval, experiment: Experiment
) -> str:
    """Write the figure and its arrays, and return the figure's path. `number` makes the names unique."""
    from .figure import plot_retrieval

    stem = f"{number}-" + re.sub(r"[^\w-]", "_", Path(name).stem)[:50]
    pulse, phase_energies = retrieval.pulse, np.linspace(*experiment.phase_axis)
    with atomic_io.atomic_write(directory / f"{stem}.npz") as file:
        np.savez_compressed(
            file,
            energies=retrieval.measurement.energies,
            delays=retrieval.measurement.delays,
            measured=retrieval.measurement.values,
            simulated=retrieval.simulated,
            vector_potential=retrieval.vector_potential,
            photon_energies=pulse.photon_energies,
            spectral_intensity=pulse.spectral_intensity,
            times=pulse.times,
            intensity=pulse.intensity,
        )
    plot_retrieval(figure_path := directory / f"{stem}.png", retrieval, phase_energies)
    return str(figure_path)


def retrieve_pulses(
    model: Predictor, input_paths: Sequence[Path], output_path: Path | None, config: Config, refine: bool
) -> list[dict[str, Any]]:
    """Return a row for each trace. Every trace is validated before the first is fitted.

    Args:
        model: a network that was trained on simulated streaking traces.
        input_paths: files, directories, manifests or archives.
        output_path: a new CSV file, an empty directory for predictions.csv and the figures, or None.
        config: the run's experiment, and the options with which to read the inputs.
        refine: whether to fit the phase, or to keep the network's.
    """
    schema = model.schema
    experiment = load_experiment(config.experiment, schema.input_transform.shape[1:])
    options = make_read_options(config, schema)
    samples = inspect_entries(
        [entry for path in input_paths for entry in list_input_entries(path, schema, options)]
    )
    if not samples:
        raise InputError("there are no samples to predict")
    with ErrorCollector() as errors:
        for sample in samples:
            with errors.collect(sample.entry.manifest_location):
                _read_trace(sample, experiment, model)
    directory = output_path if output_path and output_path.is_dir() else None
    rows = []
    for number, sample in enumerate(samples, 1):
        measurement, delay_shift = _read_trace(sample, experiment, model)
        phase = _predict_phase(model, experiment, measurement, delay_shift)
        retrieval = retrieve_pulse(experiment, measurement, phase, refine)
        phase_columns = dict(zip(schema.output_names, retrieval.pulse.phase.tolist(), strict=True))
        row = {"file": sample.entry.name, **phase_columns, **_format_retrieval(retrieval)}
        if directory:
            row["figure"] = _write_details(directory, number, sample.entry.name, retrieval, experiment)
        log_info(_summarize_row(row))
        rows.append(row)
    if output_path:
        csv_path = directory / "predictions.csv" if directory else output_path
        atomic_io.write_csv(csv_path, [rows[0].keys(), *(row.values() for row in rows)])
    return rows
