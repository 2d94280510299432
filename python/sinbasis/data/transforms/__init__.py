"""Transforms from samples of any size to inputs of one shape. They are fitted to the training split.

Calling a transform returns a sample's windows, or raises `SampleFormatError` if it can't be converted.
"""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from ... import InputError
from ...config import Config
from ..sample import RawSample, SampleFormatError, SampleMetadata
from .any_size import AnySizeTransform
from .axis import Axis, SpectrumTransform
from .image import ImageTransform, resize_array
from .mel import MelTransform
from .video import VideoTransform
from .windows import Window

__all__ = [
    "AnySizeTransform",
    "Axis",
    "ImageTransform",
    "MelTransform",
    "SpectrumTransform",
    "VideoTransform",
    "resize_array",
]

type Transform = MelTransform | SpectrumTransform | ImageTransform | VideoTransform

KIND_DESCRIPTIONS = {
    "audio": "audio",
    "spectrum": "a spectrum with an axis",
    "array": "an array",
    "picture": "an image",
    "frames": "a video",
}
# The quoted strings are part of the config.json format, and must not change when a class or field is renamed.
_CLASSES_BY_JSON_KIND: dict[str, type[Transform]] = {
    "mel": MelTransform,
    "axis": SpectrumTransform,
    "grid": ImageTransform,
    "pattern": VideoTransform,
}
_JSON_KEYS = dict(
    axes="axes",
    band_count="bands",
    bandwidth="bandwidth",
    crops="crops",
    downmix="downmix",
    fft_length="fft_length",
    frame_count="frames",
    frame_rate="frame_rate",
    hop_seconds="hop_seconds",
    is_native="native",
    max_oversampling="max_oversampling",
    max_step="max_step",
    max_value="white",
    min_frame_rate="min_frame_rate",
    point_count="points",
    range_db="range_db",
    required_size="exact",
    sample_rate="rate",
    shape="shape",
    start="start",
    stop="stop",
    tolerance="tolerance",
    window_seconds="window_seconds",
)
_FIELD_NAMES = {key: name for name, key in _JSON_KEYS.items()}


def fit_transform(metadata_list: Sequence[SampleMetadata], config: Config) -> Transform:
    """Fit the transform for the most common sample kind to the samples that it accepts."""
    common_kind = statistics.mode(metadata.kind for metadata in metadata_list)
    transform_class = next(cls for cls in _CLASSES_BY_JSON_KIND.values() if common_kind in cls.kinds)
    is_recording = transform_class in (MelTransform, VideoTransform)
    for flag, is_misused in (
        ("--axis-range", config.axis_range and is_recording),
        ("--sample-rate", config.sample_rate and not is_recording),
    ):
        if is_misused:
            raise InputError(f"{flag} does not apply to {KIND_DESCRIPTIONS[common_kind]}")
    accepted = [metadata for metadata in metadata_list if metadata.kind in transform_class.kinds]
    return transform_class.fit(accepted, config)


def apply_transform(transform: Transform, sample: RawSample, sample_name: str) -> list[Window]:
    """Return the sample's windows, or raise an `InputError` that starts with `sample_name`."""
    if sample.metadata.kind not in transform.kinds:
        actual = KIND_DESCRIPTIONS[sample.metadata.kind]
        expected = " or ".join(KIND_DESCRIPTIONS[kind] for kind in transform.kinds)
        raise InputError(f"{sample_name} is {actual}, but the model expects {expected}")
    try:
        return transform(sample)
    except SampleFormatError as error:
        raise InputError(f"{sample_name} {error}") from None


def _serialize_fields(instance: Any) -> dict[str, Any]:
    fields = {_JSON_KEYS[field.name]: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    if "axes" in fields:
        fields["axes"] = [axis and _serialize_fields(axis) for axis in fields["axes"]]
    return fields


def _parse_fields(serialized: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        _FIELD_NAMES[key]: tuple(value) if isinstance(value, list) else value
        for key, value in serialized.items()
        if key != "kind"
    }
    if "axes" in fields:
        fields["axes"] = tuple(axis and Axis(**_parse_fields(axis)) for axis in fields["axes"])
    return fields


def to_json(transform: Transform) -> dict[str, Any]:
    """Serialize `transform` for config.json."""
    kind = next(kind for kind, cls in _CLASSES_BY_JSON_KIND.items() if type(transform) is cls)
    return {"kind": kind} | _serialize_fields(transform)


def from_json(serialized: dict[str, Any]) -> Transform:
    """Restore a transform from config.json. A field whose key is absent takes its default."""
    return _CLASSES_BY_JSON_KIND[serialized["kind"]](**_parse_fields(serialized))
