"""A network with its input and target standardization: preprocessed inputs to logits or to target units."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data import transforms
from ...data.dataset import DataSchema
from ...data.store import Samples
from ...models import LATEST_REVISION, Architecture, Network
from ...utils.interpolation import limit_size, resize_tensor

MAX_STATISTICS_SAMPLE_COUNT = 4096  # enough to estimate a mean and a standard deviation
LABEL_SMOOTHING = 0.1
MAX_NETWORK_POINT_COUNT = 1 << 21  # A finer input is resampled to this many points, which bounds the memory.
MAX_BATCH_POINT_COUNT = 1 << 20
MIN_FIELD_MSE = 1e-12  # keeps the gradient of its square root finite


def make_default_architecture(model_name: str, schema: DataSchema) -> Architecture:
    """Return the architecture of a new run, with the default hyperparameters."""
    # Spectra and recordings always reach the model on its own axes, so they need no other design.
    revision = LATEST_REVISION if isinstance(schema.input_transform, transforms.ImageTransform) else 1
    shapes = schema.input_transform.shape, schema.output_shape
    return Architecture(model_name, *shapes, is_field=schema.is_field, revision=revision)


def limit_batch_size(batch_size: int, architecture: Architecture) -> int:
    """Reduce a default batch size for volumes, and for a network that keeps every layer at the full size."""
    if not (architecture.is_operator or architecture.rank == 3):
        return batch_size
    return min(batch_size, max(2, MAX_BATCH_POINT_COUNT // math.prod(architecture.inputs[1:])))


def compute_losses(output: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return each sample's loss: mean squared error for a floating-point `target`, else cross-entropy."""
    if target.is_floating_point():
        return (output.float() - target).square().flatten(1).mean(1)
    return F.cross_entropy(output.float(), target, reduction="none", label_smoothing=label_smoothing)


class Standardizer(nn.Module):
    """Computes `(x - mean) / std` in `dtype`, and returns float32. config.json stores the statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any, std: Any, dtype: torch.dtype) -> None:
        super().__init__()
        for name, value in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(value, dtype=dtype), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).float()


def _compute_mean_and_std(batches: Iterable[Tensor], shared_std: bool = False) -> dict[str, Any]:
    """Return the statistics of each channel or column. With `shared_std`, all have one standard deviation."""
    batch_sizes, means, variances = [], [], []
    for batch in batches:
        x = batch.double()
        variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0, keepdim=True)
        batch_sizes.append(len(x))
        means.append(mean)
        variances.append(variance)
    weights = torch.tensor(batch_sizes).double().view(-1, *[1] * (x.ndim - 1)) / sum(batch_sizes)
    mean = (weights * torch.cat(means)).sum(0)
    variance = (weights * (torch.cat(variances) + (torch.cat(means) - mean) ** 2)).sum(0)
    std = (variance.mean() if shared_std else variance).sqrt()
    rounding_error = 1e-14 * (mean.abs().max() if shared_std else mean.abs())
    return {"mean": mean.tolist(), "std": std.where(std > rounding_error, 1).tolist()}


def fit_scales(training_samples: Samples, schema: DataSchema, normalization: str) -> dict[str, Any]:
    """Return "input_scale" and "target_scale" for config.json. `normalization` is "dataset" or "sample"."""
    samples = training_samples.subsample_evenly(MAX_STATISTICS_SAMPLE_COUNT)
    input_scale = target_scale = None
    if normalization != "sample":
        input_scale = _compute_mean_and_std(x for x, _ in samples.iterate_batches())
    if not schema.classes:
        target_is_curve = schema.target_transform is not None and len(schema.output_shape) == 1
        # The statistics of a field apply to any size, so a curve counts as one channel and not as columns.
        targets = (
            y[:, None] if target_is_curve and schema.is_field else y for _, y in samples.iterate_batches()
        )
        target_scale = _compute_mean_and_std(targets, shared_std=target_is_curve)
    return {"input_scale": input_scale, "target_scale": target_scale}


def fit_class_weights(training_samples: Samples) -> list[float]:
    """Return a loss weight for each class that gives all classes the same total. The mean weight is 1."""
    counts = torch.cat([labels for _, labels in training_samples.iterate_batches()]).bincount()
    return (counts.sum() / len(counts) / counts.double()).tolist()


class Predictor(nn.Module):
    """Wraps `network`, whose inputs and regression outputs are standardized.

    Values in the targets' units are float64, which preserves small variations around a large offset.
    An image or an array of another size covers the training extent, and a field is returned at that size.

    Args:
        network: maps standardized inputs `(N, C, *size)` to logits or to standardized targets.
        run_config: the content of config.json, which has the architecture, the data schema, the scales and
            the class weights.
    """

    class_weights: Tensor | None

    def __init__(self, network: Network, run_config: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.schema = network, DataSchema.from_json(run_config)
        self.architecture = Architecture.from_json(run_config["architecture"])
        network.to(
            memory_format=torch.channels_last_3d if self.architecture.rank == 3 else torch.channels_last
        )
        input_scale, target_scale = run_config["input_scale"], run_config["target_scale"]
        self.input_scale = input_scale and Standardizer(**input_scale, dtype=torch.float32)
        self.target_scale = target_scale and Standardizer(**target_scale, dtype=torch.float64)
        class_weights = run_config["class_weights"]
        self.register_buffer("class_weights", class_weights and torch.tensor(class_weights), persistent=False)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def predicts_images(self) -> bool:
        return len(self.schema.output_shape) > 1

    @property
    def predicts_fields(self) -> bool:
        """Whether the output is an image, a volume, or a curve on the input's grid."""
        return self.predicts_images or self.schema.is_field

    @property
    def keeps_input_size(self) -> bool:
        """Whether the network evaluates an input of another size on that input's own grid.

        If training resized its files, the network has only seen smoothed inputs, so new ones are resized too.
        """
        transform = self.schema.input_transform
        is_native = isinstance(transform, transforms.ImageTransform) and transform.is_native
        return is_native and self.architecture.accepts_any_size

    @property
    def inference_schema(self) -> DataSchema:
        """The schema with which to preprocess new samples, which may have any size."""
        return self.schema.accept_any_size(self.keeps_input_size)

    def standardize_inputs(self, x: Tensor) -> Tensor:
        """Standardize by the training set's statistics or, without `input_scale`, by each sample's own."""
        if self.input_scale:
            return self.input_scale(x)
        std, mean = torch.std_mean(x, tuple(range(1, x.ndim)), correction=0, keepdim=True)
        return (x - mean) / std.where(std > 0, 1)

    def standardize_targets(self, y: Tensor) -> Tensor:
        """Standardize regression targets. Class indices are returned unchanged."""
        return self.target_scale(y) if self.target_scale else y

    def to_target_units(self, output: Tensor) -> Tensor:
        """Invert `standardize_targets`."""
        return output * self.target_scale.std + self.target_scale.mean if self.target_scale else output

    def resize_inputs(self, x: Tensor) -> Tensor:
        """Return standardized inputs at the size at which the network evaluates them."""
        transform = self.schema.input_transform
        if not isinstance(transform, transforms.ImageTransform):
            return x
        if self.keeps_input_size and torch.compiler.is_exporting():
            return x  # Comparing a dynamic size with the limit would restrict the exported sizes.
        size = (
            limit_size(x.shape[2:], MAX_NETWORK_POINT_COUNT) if self.keeps_input_size else transform.shape[1:]
        )
        if x.shape[2:] == size:
            return x
        x = resize_tensor(x, size)
        return x if self.input_scale else self.standardize_inputs(x)  # Smoothing changes a sample's variance.

    def call_network(self, x: Tensor) -> Tensor:
        """Map standardized inputs of any size to logits or to standardized targets."""
        network_input = self.resize_inputs(x)
        output = self.network(network_input)
        if network_input is x or not self.schema.is_field:
            return output
        if self.predicts_images:
            return resize_tensor(output, x.shape[2:])
        return resize_tensor(output[:, None, None], x.shape[2:]).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.to_target_units(self.call_network(self.standardize_inputs(x)))

    def pool_windows(self, outputs: Tensor) -> Tensor:
        """Return a recording's output from those of its windows, by averaging probabilities or values."""
        return outputs.log_softmax(1).logsumexp(0) if self.schema.classes else outputs.mean(0)

    def compute_losses(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the training loss of each sample, `(N,)`."""
        output = self.network(self.standardize_inputs(x))
        losses = compute_losses(output, self.standardize_targets(y), LABEL_SMOOTHING)
        if (
            self.architecture.is_operator
        ):  # The L2 norm, unlike its square, is not dominated by a few samples.
            return (losses + MIN_FIELD_MSE).sqrt()
        # The `weight` of `cross_entropy` would also scale the smoothing term, toward the rare classes.
        return losses if self.class_weights is None else losses * self.class_weights[y]
