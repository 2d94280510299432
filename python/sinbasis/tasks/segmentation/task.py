"""The `Task` implementation for segmentation."""

import dataclasses
import hashlib
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ... import InputError
from ...config import FOLD_COUNT, Config
from ...data.inspection import ErrorCollector
from ...data.records import Records, serialize_records
from ...data.splits import select_holdout_indices
from ..evaluation import Evaluation, EvaluationOptions, HeldOutFilter
from . import cases, compatibility, discovery, metrics
from .model import Layout, Segmenter, check_spacing, format_lengths
from .patches import PatchDataset
from .prediction import predict_masks


def _split_cases(all_cases: cases.Cases, groups: Sequence[str], config: Config) -> dict[str, cases.Cases]:
    """Return the non-empty splits. The test set is one fold of the shuffled groups."""
    distinct_groups, fold = list(dict.fromkeys(groups)), config.fold or 0
    shuffled_groups = random.Random(config.seed).sample(distinct_groups, len(distinct_groups))
    test_groups = set(shuffled_groups[fold::FOLD_COUNT])
    test_indices = [index for index, group in enumerate(groups) if group in test_groups]
    remaining_indices = [index for index, group in enumerate(groups) if group not in test_groups]
    if not (test_indices and remaining_indices):
        patient_count = f" of {len(distinct_groups)} patients" if len(distinct_groups) < len(groups) else ""
        raise InputError(
            f"{config.data} has {len(groups)} distinct cases{patient_count}, too few for fold {fold}"
        )
    val_indices: set[int] = set()
    if config.val_fraction:
        labels = [None] * len(remaining_indices)  # The split is not stratified.
        remaining_groups = [groups[index] for index in remaining_indices]
        positions = select_holdout_indices(
            labels, remaining_groups, config.val_fraction, f"val {config.seed}"
        )
        val_indices = {remaining_indices[position] for position in positions}
    indices_by_split = {
        "train": set(remaining_indices) - val_indices,
        "val": val_indices,
        "test": set(test_indices),
    }
    return {name: all_cases.subset(sorted(indices)) for name, indices in indices_by_split.items() if indices}


def _describe_lengths(lengths: Sequence[Sequence[float]], unit: str) -> str:
    """Format the median of sizes or spacings, and their range on each axis if they vary."""
    low, median, high = map(format_lengths, np.quantile(lengths, [0, 0.5, 1], 0))
    return f"{median}{unit}" if low == high else f"{median}{unit} (median; from {low} to {high})"


class SegmentationTask:
    """Segmentation of the cases in `config.data`, with one cross-validation fold as the test set.

    `tasks.Task` documents the methods.

    Args:
        config: the options.
        saved_config: the config.json of the run to resume, or None for a new run. The dataset must still have
            its labels and modalities.
    """

    def __init__(self, config: Config, saved_config: dict[str, Any] | None = None) -> None:
        self.config = config
        # A run of format 2 trusts the sform, keeps inexact copies, and does not split by patient.
        is_format_2 = saved_config is not None and saved_config["format"] == 2
        if config.data == "synthshape":
            all_cases = cases.generate_cases(config)
        else:
            listing = discovery.list_cases(Path(config.data))
            if saved_config:
                compatibility.check_labels_and_modalities(
                    saved_config, listing.labels, listing.modalities, config.data
                )
            all_cases = cases.read_cases(listing, trust_sform=is_format_2)
            if not is_format_2:
                all_cases = cases.remove_copies(all_cases)
        self._is_grouped = not is_format_2 and config.group != "none"
        self._records = all_cases.records
        self._groups = [record.group if self._is_grouped else record.name for record in self._records]
        self.splits = _split_cases(all_cases, self._groups, config)
        if not saved_config:
            self._check_spacings()

    def _check_spacings(self) -> None:
        """Raise InputError for the cases of any split whose spacing is far from the training set's median."""
        median_spacing = np.median([record.spacing for record in self.splits["train"].records], 0)
        with ErrorCollector() as errors:
            for record in self._records:
                with errors.collect(self.config.data):
                    check_spacing(record.name, record.spacing, median_spacing.tolist())

    @classmethod
    def from_config(cls, config: Config, run_config: dict[str, Any] | None = None) -> Self:
        return cls(config, run_config)

    def resolve_settings(self) -> dict[str, Any]:
        config, training_cases = self.config, self.splits["train"]
        sizes = [case.shape[1:] for case in training_cases.records]
        spacings = [case.spacing for case in training_cases.records]
        axis_count = len(sizes[0])
        if config.size and len(config.size) not in (1, axis_count):
            raise InputError(f"--size must be 1 or {axis_count} numbers for a patch; got {len(config.size)}")
        if config.depth and config.depth < 3:
            raise InputError(f"--depth must be at least 3 for {config.model}; got {config.depth}")
        is_synthetic = config.data == "synthshape"
        defaults = {
            "width": 16,
            "batch_size": 16 if is_synthetic else 2,
            "epochs": 15 if is_synthetic else 60,
            "fold": 0,
            "lr": 3e-3 if config.model == "unet" else 1e-2,
        }
        return config.resolve_defaults(defaults) | {
            "layout": dataclasses.asdict(Layout.fit(sizes, spacings, config.size, config.depth)),
            "labels": training_cases.labels,
            "modalities": training_cases.modalities,
        }

    def describe_problem(self, run_config: dict[str, Any]) -> str:
        records, patient_count = self._records, len(set(self._groups))
        labels = [f"{label_id} {name}" for label_id, name in run_config["labels"].items()][1:]
        unit = "" if self.config.data == "synthshape" else " mm"
        grouping = f" of {patient_count:,} patients, split by patient" if patient_count < len(records) else ""
        return "; ".join(
            [
                f"Learning {len(labels)} classes ({', '.join(labels)}) from {len(records):,} cases{grouping}",
                f"modalities {', '.join(run_config['modalities'])}",
                f"size {_describe_lengths([record.shape[1:] for record in records], '')}",
                f"spacing {_describe_lengths([record.spacing for record in records], unit)}",
                f"patch {format_lengths(run_config['layout']['patch'])}",
            ]
        )

    def build_dataset(self, split_name: str, model: Segmenter) -> PatchDataset:
        # SynthShape is not augmented, because it measures robustness to distortions unseen in training.
        use_augmentation = split_name == "train" and self.config.data != "synthshape"
        return PatchDataset(self.splits[split_name], model, self.config.seed, use_augmentation)

    def compute_metrics(self, split_name: str, model: Segmenter) -> dict[str, Any]:
        rows = metrics.compute_metrics_by_case(model, self.splits[split_name], with_hd95=False)
        return metrics.summarize_metrics(rows, model.labels)

    def get_records(self) -> Records:
        return {
            case.name: case.make_sample_record(split_name, self._is_grouped)
            for split_name, split in self.splits.items()
            for case in split.records
        }

    def compute_fingerprint(self) -> str:
        digests_by_split, _ = serialize_records(self.get_records())
        hasher = hashlib.sha256(repr(digests_by_split).encode())
        for split in self.splits.values():
            for case in split:
                hasher.update(case.mask.tobytes() + repr(case.spacing).encode())
        return hasher.hexdigest()

    @staticmethod
    def build_model(run_config: dict[str, Any], pretrained: bool) -> Segmenter:
        return Segmenter(run_config)

    @staticmethod
    def is_classifier(model: Segmenter) -> bool:
        return False

    @staticmethod
    def predicts_images(model: Segmenter) -> bool:
        return True

    @staticmethod
    def evaluate(model: Segmenter, held_out: HeldOutFilter, options: EvaluationOptions) -> Evaluation:
        from .evaluation import evaluate_segmenter  # No other command needs its slow imports.

        return evaluate_segmenter(model, held_out, options.robustness_sample_count)

    @staticmethod
    def predict(
        model: Segmenter, input_paths: Sequence[Path], output_path: Path | None, config: Config
    ) -> list[dict[str, Any]]:
        if output_path is None:
            raise InputError("segmentation requires `out`, the output directory for the masks")
        return predict_masks(model, input_paths, output_path)

    @staticmethod
    def make_export_inputs(model: Segmenter, batch_size: int) -> dict[str, Tensor]:
        """Return standard normal patches, and a spacing of 0.8 to 1.8 times the training set's median."""
        generator, patch_size = torch.Generator().manual_seed(batch_size), model.layout.patch
        x = torch.randn(batch_size, model.channel_count, *patch_size, generator=generator)
        return {"x": x, "spacing": 0.8 + torch.rand(len(patch_size), generator=generator)}

    @staticmethod
    def standardize_outputs(model: Segmenter, outputs: Tensor) -> Tensor:
        return outputs
