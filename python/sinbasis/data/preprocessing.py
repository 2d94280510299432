"""The second pass over samples: checks each against a schema, and stores the model's inputs and targets."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import InputError
from ..utils.interpolation import format_size
from . import transforms
from .dataset import DataSchema
from .inspection import ErrorCollector, InspectedSample, track_progress
from .manifest import Entry
from .mixed_store import MixedSizeSamples
from .sample import RawSample
from .store import Samples, pack_records
from .transforms.windows import Window
from .value_range import compute_magnitudes, stack_slices


class StoredSamples(NamedTuple):
    """The records of the samples' windows, and a digest and a root mean square for each sample."""

    samples: Samples
    digests: list[str]
    magnitudes: list[float]
    subsampled_digests: list[
        str | None
    ]  # of the points on the training grid, if the sample's grid refines it


def preprocess_input(sample: RawSample, schema: DataSchema, sample_name: str) -> list[Window]:
    """Return the model inputs of `sample`, or raise `InputError` if it is unlike the training samples."""
    windows = transforms.apply_transform(schema.input_transform, sample, sample_name)
    if schema.input_range:
        values = np.concatenate([window.values for window in windows], -1)
        schema.input_range.check(values, sample.metadata.kind in ("picture", "frames"), sample_name)
    return windows


def preprocess_target(
    entry: Entry, schema: DataSchema, class_indices: dict[str, int], input_size: Sequence[int] | None = None
) -> np.ndarray:
    """Return the target of `entry` as the store holds it: a class index, numbers, a curve or an image.

    A field gets `input_size`, the size of the preprocessed input.
    """
    name, target = entry.display_name, entry.target
    if callable(target) and schema.target_transform:
        window, *others = transforms.apply_transform(
            schema.target_transform, target(), f"the target of {name}"
        )
        if others:
            raise InputError(f"the target of {name} is longer than the other targets")
        values = window.values
        if input_size and schema.is_field:
            values = transforms.resize_array(values, input_size)
        return values.ravel() if len(schema.output_shape) == 1 else values
    if isinstance(target, str) and schema.classes:
        if target not in class_indices:
            raise InputError(f"{name} has the label {target!r}, which is not in the training set")
        return np.asarray(class_indices[target])
    if isinstance(target, np.ndarray) and schema.target_names:
        return target
    raise InputError(f"{name} has a different target type than the model was trained on")


def _check_pixel_alignment(sample: InspectedSample, schema: DataSchema) -> None:
    """If the model predicts a field, require that the sample and its target have one grid."""
    transform, name = schema.input_transform, sample.entry.display_name
    if not (sample.target and schema.is_field and isinstance(transform, transforms.ImageTransform)):
        return
    input_metadata, target_metadata = sample.input.metadata, sample.target.metadata
    if (input_size := input_metadata.shape[1:]) != (target_size := target_metadata.shape[1:]):
        raise InputError(
            f"{name} has size {format_size(input_size)}, but its target has size {format_size(target_size)}"
        )
    for axis, input_axis, target_axis in zip(
        transform.axes, input_metadata.axes, target_metadata.axes, strict=True
    ):
        if axis and input_axis and not target_axis:
            offset = abs(input_axis.start - axis.start) + abs(input_axis.stop - axis.stop)
            if offset > input_axis.step:
                raise InputError(
                    f"{name} would be resampled by its axis, but its target has none; "
                    "add the axis to the target, or train with --axis-range none"
                )


def _compute_digest(inputs: np.ndarray) -> str:
    return hashlib.sha256(inputs.tobytes()).hexdigest()[:24]


def _compute_subsampled_digest(sample: RawSample, size: Sequence[int]) -> str | None:
    """Return the digest of every k-th point of each axis, if that gives a coarser grid of `size`."""
    lengths = sample.values.shape[1:]
    slices = [slice(None, None, -(-length // other)) for length, other in zip(lengths, size, strict=True)]
    subsample = sample.values[:, *slices]
    return _compute_digest(subsample) if subsample.shape[1:] == tuple(size) != lengths else None


def store_samples(samples: Sequence[InspectedSample], schema: DataSchema) -> StoredSamples:
    """Preprocess `samples` into a memory-mapped file. Report the incompatible ones in one `InputError`."""
    class_indices = {label: index for index, label in enumerate(schema.classes)}
    digests, magnitudes, window_counts = list[str](), list[float](), list[int]()
    subsampled_digests, dtypes = list[str | None](), list[np.dtype]()
    training_size = schema.input_transform.shape[1:]
    accepts_any_size = isinstance(schema.input_transform, transforms.AnySizeTransform)

    def generate_records() -> Iterator[np.ndarray]:
        with ErrorCollector() as errors:
            for sample in track_progress(samples, "Reading"):
                entry = sample.entry
                with errors.collect(entry.manifest_location):
                    raw_input = sample.input.read()
                    windows = preprocess_input(raw_input, schema, entry.display_name)
                    _check_pixel_alignment(sample, schema)
                    cached_entry = replace(entry, target=sample.target.read) if sample.target else entry
                    inputs = np.stack([window.values for window in windows if not window.is_silent])
                    target = preprocess_target(cached_entry, schema, class_indices, inputs.shape[2:])
                    # A digest is of the training size, so that it identifies a copy of a training sample.
                    resized_inputs = [transforms.resize_array(values, training_size) for values in inputs]
                    digests.append(_compute_digest(np.stack(resized_inputs)))
                    subsampled_digests.append(
                        _compute_subsampled_digest(raw_input, training_size) if accepts_any_size else None
                    )
                    magnitudes.append(compute_magnitudes(stack_slices(inputs)).max())
                    window_counts.append(len(inputs))
                    records = pack_records(inputs, target[None])
                    dtypes.append(records.dtype)
                    yield records

    stored = Samples.write(generate_records())
    if len(set(dtypes)) > 1:  # A recording has windows of one size, so here each sample has one record.
        stored = MixedSizeSamples(stored.file, dtypes)
    stored.sample_indices = np.repeat(np.arange(len(samples)), window_counts)
    return StoredSamples(stored, digests, magnitudes, subsampled_digests)
