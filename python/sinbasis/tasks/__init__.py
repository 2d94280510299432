"""The interface between the commands and each kind of learning problem.

`get_task` is the only branch on the kind of task. A task imports `data`, `models` and `utils`, and never the
modules that call it: `commands`, `training` and `runs`.
"""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from torch import Tensor

from ..config import SEGMENTERS, Config
from ..data.records import Records
from .evaluation import Evaluation, EvaluationOptions, HeldOutFilter

if TYPE_CHECKING:
    from .segmentation.model import Segmenter
    from .supervised.predictor import Predictor

type Model = Predictor | Segmenter


class BatchSource(Protocol):
    """A split from which the training loop loads batches."""

    def __len__(self) -> int: ...

    def __getitems__(self, draw_indices: Sequence[int]) -> tuple[Tensor, ...]:
        """Return a collated batch: the arguments of the model's `compute_losses`.

        Draw indices keep increasing across epochs, so they are reduced modulo the length. A source with a
        method `gather_batch` returns that method's arguments instead. The training step moves them to the
        model's device and calls it, so a CUDA graph includes the call.
        """


class BatchDataset(BatchSource, Protocol):
    """A split on the CPU, whose batches can also be assembled on a GPU."""

    def count_bytes(self) -> int:
        """Return the memory that `copy_to_device` allocates."""

    def copy_to_device(self, device: torch.device) -> BatchSource:
        """Return a source of the same batches, with its samples on `device`."""


class Task[ModelT](Protocol):
    """One kind of learning problem.

    An instance holds a loaded dataset, for training. The static methods need no dataset, so they also serve
    a finished run whose data is gone. `run_config` is the content of a run's config.json.
    """

    @classmethod
    def from_config(cls, config: Config, run_config: dict[str, Any] | None = None) -> Self:
        """Load and split the dataset `config.data`, for a new run or to resume the one of `run_config`."""

    @property
    def splits(self) -> Mapping[str, Sized]:
        """The samples of each non-empty split: "train", "val" and "test"."""

    def resolve_settings(self) -> dict[str, Any]:
        """Return every option with its default resolved, and everything else that `build_model` needs."""

    def describe_problem(self, run_config: dict[str, Any]) -> str:
        """Return lines for the log that say how the inputs, the targets and the groups were understood."""

    def build_dataset(self, split_name: str, model: ModelT) -> BatchDataset:
        """Return a split as the training loop's dataset."""

    def compute_metrics(self, split_name: str, model: ModelT) -> dict[str, Any]:
        """Return the metrics of a split, for metrics.json."""

    def get_records(self) -> Records:
        """Return each sample's split, digest, target and group."""

    def compute_fingerprint(self) -> str:
        """Return a hash of the samples, targets and splits, which must be unchanged when a run resumes."""

    @staticmethod
    def build_model(run_config: dict[str, Any], pretrained: bool) -> ModelT:
        """Build the model. With `pretrained`, a timm network loads its published weights."""

    @staticmethod
    def is_classifier(model: ModelT) -> bool:
        """Return whether the model predicts one class for each sample."""

    @staticmethod
    def predicts_images(model: ModelT) -> bool:
        """Return whether `predict` writes a directory of images or masks, rather than one CSV file."""

    @staticmethod
    def evaluate(model: ModelT, held_out: HeldOutFilter, options: EvaluationOptions) -> Evaluation:
        """Compute the metrics and the robustness curves on the samples that `held_out` selects."""

    @staticmethod
    def predict(
        model: ModelT, input_paths: Sequence[Path], output_path: Path | None, config: Config
    ) -> list[dict[str, Any]]:
        """Return a row for each sample, and write the predictions to `output_path`.

        `output_path` is an empty directory if `predicts_images(model)`, and otherwise a new CSV file.
        `config` has the options with which to read the inputs.
        """

    @staticmethod
    def make_export_inputs(model: ModelT, batch_size: int) -> dict[str, Tensor]:
        """Return seeded random arguments of `model.forward`, by name. Only "x" has a batch axis."""

    @staticmethod
    def standardize_outputs(model: ModelT, outputs: Tensor) -> Tensor:
        """Remove the targets' offset and scale, which would distort a relative error, from `outputs`."""


def get_task(config: Config | Mapping[str, Any]) -> type[Task[Any]]:
    """Return the task class for training options, or for the content of a run's config.json."""
    model_name = config.model if isinstance(config, Config) else config["model"]
    if model_name in SEGMENTERS:
        from .segmentation.task import SegmentationTask  # MONAI is optional, and slow to import.

        return SegmentationTask
    from .supervised.task import SupervisedTask

    return SupervisedTask


def load_task(config: Config, run_config: dict[str, Any] | None = None) -> Task[Any]:
    """Return the task for `config`, with its dataset loaded. `run_config` is that of a run to resume."""
    return get_task(config).from_config(config, run_config)
