"""The preprocessed dataset that every data source produces, and its schema."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from ..config import READ_OPTIONS, Config
from . import transforms
from .records import Records
from .sample import ReadOptions
from .store import Samples
from .value_range import ValueRange


@dataclass(frozen=True)
class DataSchema:
    """The input transform and the meaning of the model's outputs. A run stores it in config.json."""

    input_transform: transforms.Transform
    classes: list[str] = field(default_factory=list)
    target_names: list[str] = field(default_factory=list)  # the names of numeric targets
    target_transform: transforms.Transform | None = None  # for targets that are a curve or an image
    input_range: ValueRange | None = None  # None if the model is invariant to the inputs' scale
    aligns_targets: bool = True  # see `ReadOptions`; False in a run whose config.json lacks the key

    @property
    def is_field(self) -> bool:
        """Whether the target has a value at each point of the input's grid."""
        inputs, targets = self.input_transform, self.target_transform
        if not (
            isinstance(inputs, transforms.ImageTransform) and isinstance(targets, transforms.ImageTransform)
        ):
            return False
        if inputs.shape[1:] != targets.shape[1:]:
            return False
        # A curve may also be a vector whose length happens to be the model's input length.
        is_fitted_alike = (inputs.required_size, inputs.axes) == (targets.required_size, targets.axes)
        return len(self.output_shape) > 1 or (self.aligns_targets and is_fitted_alike)

    def accept_any_size(self, keeps_input_size: bool) -> Self:
        """Return the schema for new samples, whose size may differ from the training samples'.

        The input and the target of a field keep their size. Other inputs do if `keeps_input_size`.
        """
        if not isinstance(self.input_transform, transforms.ImageTransform):
            return self
        extend, target_transform = transforms.AnySizeTransform.from_transform, self.target_transform
        if self.is_field:
            assert isinstance(target_transform, transforms.ImageTransform)
            keeps_input_size, target_transform = True, extend(target_transform, keeps_size=True)
        input_transform = extend(self.input_transform, keeps_input_size)
        return replace(self, input_transform=input_transform, target_transform=target_transform)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The model's output shape for one sample: (length,), or (channels, *size) for an image or volume."""
        if self.target_transform is None:
            return (len(self.classes or self.target_names),)
        return (
            self.target_transform.shape[2:]
            if self.target_transform.shape[:-1] == (1, 1)
            else self.target_transform.shape
        )

    @property
    def output_names(self) -> list[str]:
        """The name of each element of an output vector."""
        if self.classes or self.target_names:
            return self.classes or self.target_names
        if isinstance(self.target_transform, transforms.SpectrumTransform):
            return [f"{coordinate:.8g}" for coordinate in self.target_transform.coordinates]
        return [str(index) for index in range(self.output_shape[0])]

    def to_json(self) -> dict[str, Any]:
        """Serialize the schema as top-level keys of config.json."""
        return {
            "preprocessing": transforms.to_json(self.input_transform),
            "classes": self.classes,
            "columns": self.target_names,
            "target_preprocessing": self.target_transform and transforms.to_json(self.target_transform),
            "input_range": self.input_range and asdict(self.input_range),
            "aligns_targets": self.aligns_targets,
        }

    @classmethod
    def from_json(cls, run_config: dict[str, Any]) -> Self:
        """Restore the schema from the contents of config.json."""
        target_json = run_config["target_preprocessing"]
        target_transform = target_json and transforms.from_json(target_json)
        input_transform = transforms.from_json(run_config["preprocessing"])
        input_range = run_config["input_range"] and ValueRange(**run_config["input_range"])
        names, aligns_targets = (
            (run_config["classes"], run_config["columns"]),
            run_config.get("aligns_targets"),
        )
        return cls(input_transform, *names, target_transform, input_range, bool(aligns_targets))


def make_read_options(config: Config, schema: DataSchema | None = None) -> ReadOptions:
    """Return how to read files for training or, with `schema`, for the model of an existing run."""
    options = ReadOptions(
        frames=config.frames or None, **{name: getattr(config, name) for name in READ_OPTIONS}
    )
    if options.channel_axis == "none":
        options = options._replace(channel_axis=None, volumes=True)
    if schema is None:
        return options
    transform = schema.input_transform
    return options._replace(
        frames=isinstance(transform, transforms.VideoTransform),
        downmix=isinstance(transform, transforms.MelTransform) and transform.downmix,
        volumes=len(transform.shape) == 4,
        channel_count=transform.shape[0] if isinstance(transform, transforms.ImageTransform) else None,
        aligns_targets=schema.aligns_targets,
    )


def compute_fingerprint(records: Records, schema: DataSchema, target_batches: Iterable[np.ndarray]) -> str:
    """Hash the sample digests, split assignment, output names and targets.

    Runs store the result in config.json, so the hashed bytes must not change. The header holds only built-in
    types, whose `repr` contains no class or field name.
    """
    digests = [record.digest for record in records.values()]
    split_names = [record.split for record in records.values()]
    hasher = hashlib.sha256(repr((digests, split_names, schema.output_names)).encode())
    for targets in target_batches:
        hasher.update(targets.tobytes())
    return hasher.hexdigest()


@dataclass(frozen=True)
class Dataset:
    """Preprocessed samples. `samples.sample_indices` index `records`."""

    schema: DataSchema
    samples: Samples
    records: Records
    description: Sequence[str] = ()  # lines for the log that say how the data was understood
    group_name: str | None = None  # the column of the samples' groups

    @property
    def split_names(self) -> list[str]:
        """The split of each sample: train, val or test."""
        return [record.split for record in self.records.values()]

    @property
    def splits(self) -> dict[str, Samples]:
        """The samples of each non-empty split."""
        split_names = np.array(self.split_names)
        return {
            split: self.samples.select_samples(np.flatnonzero(split_names == split))
            for split in ("train", "val", "test")
            if split in split_names
        }
