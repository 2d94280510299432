"""Classification and regression metrics, accumulated batch by batch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.functional import classification

from ...data.store import Samples
from ...utils.interpolation import resize_tensor
from .predictor import Predictor, compute_losses

Perturbation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # maps standardized inputs and targets
LOW_BAND_CUTOFF = 0.125  # in cycles per sample: a quarter of the Nyquist frequency


def iterate_standardized_batches(model: Predictor, samples: Samples) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of standardized inputs and targets, on the model's device."""
    for x, y in samples.iterate_batches():
        yield model.standardize_inputs(x.to(model.device)), model.standardize_targets(y.to(model.device))


def compute_outputs(
    model: Predictor, samples: Samples, perturbation: Perturbation | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of the network's outputs and their standardized targets."""
    for batch in iterate_standardized_batches(model, samples):
        x, y = perturbation(*batch) if perturbation else batch
        with torch.no_grad():
            output = model.call_network(x)
        yield output, y


def _pool_windows(
    model: Predictor, samples: Samples, batches: Iterator[tuple[Tensor, Tensor]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Return batches of one output for each sample. Those of a long recording's windows are averaged."""
    _, window_counts = np.unique(samples.sample_indices, return_counts=True)
    if len(window_counts) == len(samples):
        return batches
    outputs, targets = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    pooled = [model.pool_windows(windows) for windows in outputs.split(window_counts.tolist())]
    return iter([(torch.stack(pooled), targets[(window_counts.cumsum() - 1).tolist()])])


def extract_low_band(error: Tensor) -> Tensor:
    """Low-pass filter a batch of curves `(N, L)` or fields `(N, C, *size)` at `LOW_BAND_CUTOFF`.

    Each axis is mirrored before its FFT, so that the periodic extension has no discontinuity at the ends.
    """
    for axis in range(2 if error.ndim > 2 else 1, error.ndim):
        length = error.shape[axis]
        spectrum = torch.fft.rfft(torch.cat([error, error.flip(axis)], axis), dim=axis)
        low_bins = spectrum.narrow(axis, 0, int(2 * length * LOW_BAND_CUTOFF) + 1)
        error = torch.fft.irfft(low_bins, 2 * length, axis).narrow(axis, 0, length)
    return error


def _compute_classification_metrics(
    model: Predictor, batches: Iterator[tuple[Tensor, Tensor]]
) -> dict[str, Any]:
    logits, labels = (torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True))
    class_count, probabilities = len(model.schema.classes), logits.double().softmax(1)
    average_precisions = [
        classification.binary_average_precision(probabilities[:, label], (labels == label).long())
        for label in labels.unique()  # Average precision is undefined for a class without samples.
    ]
    confusion = classification.multiclass_confusion_matrix(logits, labels, class_count)
    true_counts, predicted_counts = confusion.sum(1), confusion.sum(0)
    correct_counts = confusion.diag().double()
    recalls = correct_counts / true_counts  # NaN for a class without samples
    f1_scores = 2 * correct_counts / (true_counts + predicted_counts)
    return {
        "loss": compute_losses(logits, labels).mean().item(),
        "accuracy": classification.multiclass_accuracy(logits, labels, class_count, average="micro").item(),
        "balanced_accuracy": recalls.nanmean().item(),
        "f1": f1_scores.nanmean().item(),
        "recall_by_class": {model.schema.classes[label]: recalls[label].item() for label in labels.unique()},
        "map": torch.stack(average_precisions).mean().item(),
        "confusion": confusion.tolist(),
    }


def _resize_targets(targets: Tensor, shape: torch.Size) -> Tensor:
    """Resize a batch of curves or fields so that one of them has `shape`."""
    if targets.ndim > 2:
        return resize_tensor(targets, shape[1:])
    return resize_tensor(targets[:, None, None], (1, *shape)).flatten(1)


def _compute_regression_metrics(
    model: Predictor, batches: Iterator[tuple[Tensor, Tensor]], targets_are_phases: bool
) -> dict[str, Any]:
    """Return means over the samples, in which each has the same weight whatever its size."""
    schema, running_means, has_fields = model.schema, dict[str, Metric](), model.predicts_fields
    target_sum, squared_error_sum, sample_count = torch.zeros(()), torch.zeros(()), 0
    for batch in batches:
        output, target = (tensor.cpu().double() for tensor in batch)
        output_in_units, target_in_units = (model.to_target_units(tensor).cpu() for tensor in batch)
        error = (output_in_units - target_in_units).double()
        # The variance at each point needs one grid: that of the first batch.
        grid_target = _resize_targets(target, target_sum.shape) if sample_count else target
        terms = {"loss": (output - target) ** 2, "target_power": grid_target**2}
        terms |= {"mae": error.abs(), "mse": error**2}
        if targets_are_phases:
            terms["wrapped_phase_error"] = torch.atan2(error.sin(), error.cos()).abs()
        if schema.target_transform:
            low_band = extract_low_band(error)
            terms |= {"low_band_mse": low_band**2, "high_band_mse": (error - low_band) ** 2}
        terms = {name: values.flatten(1).mean(1) for name, values in terms.items()}
        if has_fields and (is_nonzero := _find_nonzero_targets(model, target)).any():
            ratios = error.flatten(1).norm(dim=1) / target_in_units.flatten(1).norm(dim=1)
            terms["relative_l2"] = ratios[is_nonzero]
        for name, values in terms.items():
            if name not in running_means:
                running_means[name] = MeanMetric("disable", sync_on_compute=False).set_dtype(torch.float64)
            running_means[name].update(values)
        if schema.target_names:
            squared_error_sum = squared_error_sum + error.square().sum(0)
        target_sum, sample_count = target_sum + grid_target.sum(0), sample_count + len(target)
    metrics: dict[str, Any] = {name: mean.compute().item() for name, mean in running_means.items()}
    target_variance = metrics.pop("target_power") - (target_sum / sample_count).square().mean().item()
    metrics["mse_over_variance"] = metrics["loss"] / target_variance if target_variance > 1e-12 else None
    if has_fields:
        metrics.setdefault("relative_l2", None)
    if schema.target_names:
        mse_by_column = (squared_error_sum / sample_count).tolist()
        metrics["mse_by_target"] = dict(zip(schema.target_names, mse_by_column, strict=True))
    return metrics


def _find_nonzero_targets(model: Predictor, target: Tensor) -> Tensor:
    """Return which targets are not zero. A round trip through standardization would not restore a zero."""
    standardized_zero = model.standardize_targets(torch.zeros_like(target[:1], device=model.device))
    return (target != standardized_zero.cpu()).flatten(1).any(1)


def compute_metrics(
    model: Predictor,
    samples: Samples,
    perturbation: Perturbation | None = None,
    targets_are_phases: bool = False,
) -> dict[str, Any]:
    """Return the classification or regression metrics of `model` on `samples`, by their report.json names.

    Args:
        model: the model, in evaluation mode.
        samples: the preprocessed inputs and their targets.
        perturbation: applied to each standardized batch before the network.
        targets_are_phases: whether the targets are angles in radians, which adds "wrapped_phase_error".
    """
    batches = _pool_windows(model, samples, compute_outputs(model, samples, perturbation))
    if model.schema.classes:
        return _compute_classification_metrics(model, batches)
    return _compute_regression_metrics(model, batches, targets_are_phases)
