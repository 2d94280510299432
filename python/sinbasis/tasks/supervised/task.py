"""The `Task` implementation for classification and regression."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ...config import Config
from ...data import load_dataset, transforms
from ...data.dataset import DataSchema, Dataset, compute_fingerprint
from ...data.records import Records
from ...data.synthetic import SOURCES
from ...data.value_range import ValueRange
from ...models import Architecture, build_network
from ...utils import distributed
from ..evaluation import Evaluation, EvaluationOptions, HeldOutFilter
from .batches import SampleBatches
from .prediction import predict_samples
from .predictor import (
    MAX_STATISTICS_SAMPLE_COUNT,
    Predictor,
    fit_class_weights,
    fit_scales,
    limit_batch_size,
    make_default_architecture,
)

DEFAULT_LR_BY_FAMILY = {
    "cnn": 5e-3,
    "sonic": 1e-2,
    "hybrid": 1e-2,
    "capsule": 3e-3,
    "fno": 3e-3,
    "resnet18": 2e-3,
    "resnet50": 2e-3,
    "siren": 1e-3,
    "vit": 5e-4,
    "timm": 5e-4,
}
TARGET_STEP_COUNT = 700  # A small dataset gets more epochs by default, to reach about this many steps.


class SupervisedTask:
    """Classification or regression on `dataset`. `tasks.Task` documents the methods.

    The metrics and the evaluation are imported on first use: they need torchmetrics and Matplotlib, which
    take seconds to import and which loading a run, `predict` and `export` do not need.
    """

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.config, self.dataset = config, dataset
        self.schema, self.splits = dataset.schema, dataset.splits

    @classmethod
    def from_config(cls, config: Config, run_config: dict[str, Any] | None = None) -> Self:
        recorded_schema = (
            DataSchema.from_json(run_config) if run_config and run_config["format"] == 2 else None
        )
        aligns_targets = not run_config or DataSchema.from_json(run_config).aligns_targets
        return cls(config, load_dataset(config, recorded_schema, aligns_targets))

    def resolve_settings(self) -> dict[str, Any]:
        config, schema, simulator = self.config, self.schema, SOURCES.get(self.config.data)
        samples_per_rank = math.ceil(len(self.splits["train"]) / distributed.get_world_size())
        default_architecture = make_default_architecture(config.model, schema)
        default_batch_size = limit_batch_size(min(64, max(8, samples_per_rank // 8)), default_architecture)
        batch_size = config.batch_size or default_batch_size
        steps_per_epoch = max(1, samples_per_rank // batch_size)
        defaults = {
            "width": default_architecture.width,
            "depth": default_architecture.block_count,
            "batch_size": batch_size,
            "lr": DEFAULT_LR_BY_FAMILY[default_architecture.family],
            "epochs": min(100, max(15, math.ceil(TARGET_STEP_COUNT / steps_per_epoch))),
            "normalise": "dataset",
            "group": self.dataset.group_name or "none",
        }
        options = config.resolve_defaults(defaults | (simulator.defaults if simulator else {}))
        # The class of an audio clip or a video does not depend on when an event occurs in it.
        is_time_invariant = isinstance(
            schema.input_transform, transforms.MelTransform | transforms.VideoTransform
        ) and bool(schema.classes)
        architecture = default_architecture.replace(
            **{name: options[name] for name in ("width", "depth", "tunable", "basis", "boundary")},
            shifts=simulator.shifts if simulator else is_time_invariant,
        )
        scales = fit_scales(self.splits["train"], schema, options["normalise"])
        if scales["input_scale"] and not isinstance(schema.input_transform, transforms.MelTransform):
            samples = self.splits["train"].subsample_evenly(MAX_STATISTICS_SAMPLE_COUNT)
            input_range = ValueRange.fit(x.numpy() for x, _ in samples.iterate_batches())
            schema = dataclasses.replace(schema, input_range=input_range)
        class_weights = fit_class_weights(self.splits["train"]) if schema.classes and config.balance else None
        settings = {"architecture": dataclasses.asdict(architecture), "class_weights": class_weights}
        return options | settings | schema.to_json() | scales

    def describe_problem(self, run_config: dict[str, Any]) -> str:
        schema = self.schema
        targets = f"{len(schema.classes)} classes" if schema.classes else ", ".join(schema.target_names)
        targets = targets or f"arrays {schema.output_shape}"
        problem = f"Learning {targets} from inputs {schema.input_transform.shape}"
        return "\n".join([*self.dataset.description, problem])

    def build_dataset(self, split_name: str, model: Predictor) -> SampleBatches:
        is_audio_classifier = bool(self.schema.classes) and isinstance(
            self.schema.input_transform, transforms.MelTransform
        )
        max_roll = (
            self.schema.input_transform.shape[-1] // 8 if split_name == "train" and is_audio_classifier else 0
        )
        return SampleBatches(self.splits[split_name], self.config.seed, max_roll)

    def compute_metrics(self, split_name: str, model: Predictor) -> dict[str, Any]:
        from .metrics import compute_metrics

        metrics = compute_metrics(model, self.splits[split_name])
        return {name: value for name, value in metrics.items() if name != "confusion"}

    def get_records(self) -> Records:
        return self.dataset.records

    def compute_fingerprint(self) -> str:
        targets = (y.numpy() for _, y in self.dataset.samples.iterate_batches())
        return compute_fingerprint(self.dataset.records, self.schema, targets)

    @staticmethod
    def build_model(run_config: dict[str, Any], pretrained: bool) -> Predictor:
        architecture = Architecture.from_json(run_config["architecture"])
        return Predictor(build_network(architecture, pretrained), run_config)

    @staticmethod
    def is_classifier(model: Predictor) -> bool:
        return bool(model.schema.classes)

    @staticmethod
    def predicts_images(model: Predictor) -> bool:
        return model.predicts_images

    @staticmethod
    def evaluate(model: Predictor, held_out: HeldOutFilter, options: EvaluationOptions) -> Evaluation:
        from .evaluation import evaluate_predictor

        return evaluate_predictor(model, held_out, options)

    @staticmethod
    def predict(
        model: Predictor, input_paths: Sequence[Path], output_path: Path | None, config: Config
    ) -> list[dict[str, Any]]:
        return predict_samples(model, input_paths, output_path, config)

    @staticmethod
    def make_export_inputs(model: Predictor, batch_size: int) -> dict[str, Tensor]:
        """Return noise with the mean and the standard deviation of the training inputs."""
        generator = torch.Generator().manual_seed(batch_size)
        x, scale = (
            torch.randn(batch_size, *model.schema.input_transform.shape, generator=generator),
            model.input_scale,
        )
        return {"x": x * scale.std + scale.mean if scale else x}

    @staticmethod
    def standardize_outputs(model: Predictor, outputs: Tensor) -> Tensor:
        return model.standardize_targets(outputs)
