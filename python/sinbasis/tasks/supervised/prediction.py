"""Classes, values or images for new files."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import InputError
from ...config import Config
from ...data import archives, discovery, readers, store, tables, transforms
from ...data.dataset import DataSchema, make_read_options
from ...data.inspection import ErrorCollector, InspectedSample, inspect_entries, track_progress
from ...data.manifest import Entry, make_file_entry
from ...data.preprocessing import preprocess_input
from ...data.sample import ReadOptions, wrap_read_errors
from ...data.transforms.windows import Window
from ...utils import atomic_io
from .predictor import Predictor

_RESERVED_COLUMN_NAMES = ("file", "windows", "start", "stop")


def predict_samples(
    model: Predictor, input_paths: Sequence[Path], output_path: Path | None, config: Config
) -> list[dict[str, Any]]:
    """Return a row for each sample, and write the rows as CSV if every input is valid.

    Args:
        model: the trained model.
        input_paths: files, directories, manifests, tables of spectra or archives.
        output_path: the CSV file or, if `model.predicts_images`, the directory for the images and for
            predictions.csv. If it is None, nothing is written.
        config: the options with which to read the inputs.
    """
    schema = model.inference_schema
    schema = dataclasses.replace(schema, input_range=None) if config.extrapolate else schema
    options = make_read_options(config, schema)
    samples = inspect_entries(
        [entry for path in input_paths for entry in list_input_entries(path, schema, options)]
    )
    if not samples:
        raise InputError("there are no samples to predict")
    windows_by_sample, model_inputs = itertools.tee(_iterate_windows(samples, schema))
    outputs = _iterate_outputs(model, itertools.chain.from_iterable(model_inputs))
    image_directory = output_path if model.predicts_images else None
    used_stems: set[str] = set()
    rows = []
    for sample, windows in zip(samples, windows_by_sample, strict=True):
        window_outputs = torch.stack(list(itertools.islice(outputs, len(windows))))
        output = model.pool_windows(window_outputs[[not window.is_silent for window in windows]])
        row: dict[str, Any] = {"file": sample.entry.name}
        if model.predicts_images:
            image = _drop_unit_axes(output.float().numpy())
            row["prediction"] = (
                _save_image(image, sample.entry, image_directory, used_stems) if image_directory else image
            )
        else:
            row |= _format_output(output, schema)
            if len(windows) > 1:
                row["windows"] = [
                    {"file": f"{row['file']}#{number}", **_format_output(window_output, schema)}
                    | {"start": round(window.interval[0], 6), "stop": round(window.interval[1], 6)}
                    for number, (window, window_output) in enumerate(
                        zip(windows, window_outputs, strict=True), 1
                    )
                ]
        rows.append(row)
    if output_path:
        _write_rows(image_directory / "predictions.csv" if image_directory else output_path, rows)
    return rows


def _write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a line for each sample, followed by one for each of its windows."""
    lines = [line for row in rows for line in (row, *row.get("windows", ()))]
    column_names = [name for name in max(lines, key=len) if name != "windows"]
    atomic_io.write_csv(path, [column_names, *([line.get(name) for name in column_names] for line in lines)])


def list_input_entries(path: Path, schema: DataSchema, options: ReadOptions) -> list[Entry]:
    """Return an entry for each sample in a directory, a table, an archive or a single file."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    suffix = path.suffix.lower()
    if path.is_dir() and not (options.frames and readers.images.is_frame_directory(path)):
        return [
            make_file_entry(file, str(file), options)
            for file in discovery.list_sample_files(path, bool(options.frames))
        ]
    expects_spectra = isinstance(schema.input_transform, transforms.SpectrumTransform)
    if suffix in readers.text.TEXT_SUFFIXES and (
        listing := tables.read_table_rows(path, options, expects_spectra)
    ):
        return listing.entries
    if suffix in readers.arrays.ARRAY_SUFFIXES:
        with wrap_read_errors(path):
            arrays = readers.arrays.open_arrays(path)
            array_name = readers.arrays.select_input_array(arrays, options.key)
            if _has_batch_axis(arrays[array_name].shape, schema):
                return archives.list_archive_entries(path, arrays, array_name, options)
    return [make_file_entry(path, str(path), options)]


def _has_batch_axis(shape: tuple[int, ...], schema: DataSchema) -> bool:
    """Return whether an array of `shape` has more axes than one input sample."""
    model_shape = schema.input_transform.shape
    if isinstance(schema.input_transform, transforms.VideoTransform):
        return len(shape) == 5 or (len(shape) == 4 and min(shape[1], shape[3]) > 4)
    if isinstance(schema.input_transform, transforms.SpectrumTransform):
        return len(shape) > 2 or (len(shape) == 2 and 2 not in shape)
    axis_count = 1 + sum(length > 1 for length in model_shape[:-1])
    return len(shape) > len(model_shape) or sum(length > 1 for length in shape) > axis_count


def _iterate_windows(samples: list[InspectedSample], schema: DataSchema) -> Iterator[list[Window]]:
    """Yield each sample's windows. After an incompatible sample, check the rest and raise `InputError`."""
    with ErrorCollector() as errors:
        for sample in track_progress(samples, "Predicting"):
            with errors.collect(sample.entry.manifest_location):
                windows = preprocess_input(sample.input.read(), schema, sample.entry.display_name)
            if not errors.messages:
                yield windows


def _iterate_outputs(model: Predictor, windows: Iterable[Window]) -> Iterator[Tensor]:
    """Yield each window's logits, or its values in the targets' units."""
    for shape, equal_windows in itertools.groupby(windows, lambda window: window.values.shape):
        for batch in itertools.batched(equal_windows, store.get_inference_batch_size(shape)):
            x = torch.from_numpy(np.stack([window.values for window in batch]))
            with torch.no_grad():
                y = model(x.to(model.device))
            yield from y.cpu()


def _format_output(output: Tensor, schema: DataSchema) -> dict[str, Any]:
    """Return the prediction columns for logits, or for a vector of values."""
    if schema.classes:
        probabilities = {
            f"p({name})": round(probability, 6)
            for name, probability in zip(schema.classes, output.softmax(0).tolist(), strict=True)
        }
        return {"prediction": schema.classes[output.argmax()], **probabilities}
    is_recording = isinstance(schema.input_transform, transforms.MelTransform | transforms.VideoTransform)
    reserved_names = _RESERVED_COLUMN_NAMES if is_recording else _RESERVED_COLUMN_NAMES[:2]
    names = map(str, range(len(output))) if schema.is_field else schema.output_names
    column_names = [f"predicted {name}" if name in reserved_names else name for name in names]
    return dict(zip(column_names, output.tolist(), strict=True))


def _drop_unit_axes(image: np.ndarray) -> np.ndarray:
    """Return one channel as (*size), and a signal of several channels as (channels, length)."""
    if len(image) == 1:
        return image[0]
    return image[:, 0] if image.ndim == 3 and image.shape[1] == 1 else image


def _save_image(image: np.ndarray, entry: Entry, directory: Path, used_stems: set[str]) -> str:
    """Save as float TIFF if the input is an image file, and as .npy otherwise, and return the path.

    The file's stem is unique among `used_stems`, ignoring case, and is added to them.
    """
    input_path = Path(entry.name)
    input_suffix = input_path.suffix.lower()
    base_stem = (
        input_path.stem if input_suffix in readers.SUPPORTED_SUFFIXES else input_path.name.replace(":", "-")
    )
    numbered_stems = (f"{base_stem}-{number}" for number in itertools.count(len(used_stems) + 1))
    candidates = itertools.chain([base_stem], numbered_stems)
    stem = next(candidate for candidate in candidates if candidate.casefold() not in used_stems)
    used_stems.add(stem.casefold())
    path = directory / f"{stem}{'.tif' if input_suffix in readers.images.IMAGE_SUFFIXES else '.npy'}"
    with atomic_io.atomic_write(path) as file:
        if path.suffix == ".npy":
            np.save(file, image)
        else:
            import tifffile

            tifffile.imwrite(file, image, photometric="minisblack")
    return str(path)
