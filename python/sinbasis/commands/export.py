"""`sinbasis.export`: a run's model as files that load without this package."""

import io
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import nn

import sinbasis_kernels as sk
from sinbasis_kernels.utils.precision import compute_relative_error

from .. import InputError, runs, tasks
from ..tasks.supervised.predictor import Predictor
from ..utils import atomic_io, outputs

EXPORT_TOLERANCE = 1e-3  # on the relative error of an exported model


def export(run: str | os.PathLike, out: str | os.PathLike | None = None) -> dict[str, float]:
    """Export a run as model.onnx and model.pt2, with a copy of its config.json.

    Both models take a batch `x` of preprocessed samples, of any batch size, and return what the model from
    `sinbasis.runs.load` returns. SonicNet also takes `spacing`. Neither file needs this package. A `sonic` or
    `fno` model of fields also takes any grid size, unless its training samples were resized.

    Args:
        run: the run directory.
        out: a new or empty directory. By default, RUN/export.

    Returns:
        The relative error of each exported model against the run's model on random inputs, by file path.

    Raises:
        InputError: `out` is in use, or a relative error exceeds 1e-3, in which case no file is kept.
        OSError: a write failed, as on a full disk. No file is kept.

    Example:
        >>> import os, sinbasis
        >>> _ = sinbasis.train(model="cnn", data="fringes", samples=40, depth=1, epochs=1, out="runs/export")
        ... # doctest: +ELLIPSIS
        Epoch 1/1: ...
        >>> relative_errors = sinbasis.export("runs/export", "exported")
        >>> sorted(os.listdir("exported"))
        ['config.json', 'model.onnx', 'model.pt2']
        >>> max(relative_errors.values()) < 1e-3
        True
    """
    model, run_config = runs.load(run)
    task = tasks.get_task(run_config)
    output_directory = outputs.expand_path(out or Path(run, "export"))
    sk.fold(model.requires_grad_(False).to(memory_format=torch.contiguous_format))
    with outputs.stage_directory(output_directory) as staging_directory:
        _write_models(task, model.eval(), staging_directory)
        reference_model, _ = runs.load(run)  # `sk.fold` modified `model` in place.
        errors = _measure_errors(task, reference_model.requires_grad_(False), staging_directory)
        for filename, error in errors.items():
            if not error <= EXPORT_TOLERANCE:  # This form also rejects NaN.
                raise InputError(
                    f"{filename} has a relative error of {error:.1e}, "
                    f"above the tolerance of {EXPORT_TOLERANCE:g}; nothing was written"
                )
        atomic_io.write_json(staging_directory / runs.CONFIG_FILENAME, run_config)
    return {str(output_directory / filename): error for filename, error in errors.items()}


def _get_dynamic_grid_axes(model: nn.Module) -> list[int]:
    """Return the spatial axes of `x` that may have any length in an exported model."""
    if not (isinstance(model, Predictor) and model.keeps_input_size and model.schema.is_field):
        return []
    return [axis for axis, length in enumerate(model.architecture.inputs[1:], 2) if length > 1]


def _write_models(task: type[tasks.Task[Any]], model: nn.Module, directory: Path) -> None:
    """Write model.pt2 and model.onnx, with a dynamic batch axis and, where possible, a dynamic grid."""
    inputs = task.make_export_inputs(model, batch_size=2)
    dynamic_axes = dict.fromkeys([0, *_get_dynamic_grid_axes(model)], torch.export.Dim.DYNAMIC)
    dynamic_shapes = {name: dynamic_axes if name == "x" else None for name in inputs}
    program = torch.export.export(model, tuple(inputs.values()), dynamic_shapes=dynamic_shapes)
    buffer = io.BytesIO()  # Torch's archive writer turns a failed write into a RuntimeError or an abort.
    torch.export.save(program, buffer)
    with atomic_io.atomic_write(directory / "model.pt2") as file:
        file.write(buffer.getbuffer())
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter warns about its own internals.
        onnx_program = torch.onnx.export(
            model,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["y"],
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert onnx_program is not None
    with atomic_io.atomic_write(directory / "model.onnx") as file:
        file.write(onnx_program.model_proto.SerializeToString())


def _measure_errors(
    task: type[tasks.Task[Any]], reference_model: nn.Module, directory: Path
) -> dict[str, float]:
    """Return each exported file's relative error, on other inputs and other dynamic sizes than were traced.

    The outputs are standardized first, because a large target offset would hide an error.
    """
    inputs = task.make_export_inputs(reference_model, batch_size=3)
    for axis in _get_dynamic_grid_axes(reference_model):
        inputs["x"] = torch.cat([inputs["x"], inputs["x"].narrow(axis, 0, 1)], axis)
    session = onnxruntime.InferenceSession(directory / "model.onnx", providers=["CPUExecutionProvider"])
    (onnx_output,) = session.run(
        None, {node.name: inputs[node.name].numpy() for node in session.get_inputs()}
    )
    exported_outputs = {
        "model.pt2": torch.export.load(directory / "model.pt2").module()(*inputs.values()),
        "model.onnx": torch.from_numpy(onnx_output),
    }
    expected = task.standardize_outputs(reference_model, reference_model(**inputs))
    return {
        filename: compute_relative_error(task.standardize_outputs(reference_model, output), expected)
        for filename, output in exported_outputs.items()
    }
