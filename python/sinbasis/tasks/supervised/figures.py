"""The plots that `evaluate` writes for a classifier or a regressor."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from ...data import transforms
from ...data.dataset import DataSchema
from ...data.store import Samples
from ...models import Network
from ...utils.interpolation import resize_tensor
from ...utils.plots import open_figure
from .metrics import compute_outputs, iterate_standardized_batches
from .perturbations import ATTACK_EPSILONS
from .predictor import Predictor

EXAMPLE_COUNT = 4
MAX_SCATTER_POINT_COUNT = 20_000
MAX_PANEL_COUNT = 12


def compute_attributions(network: Network, x: Tensor, is_classifier: bool) -> tuple[Tensor, Tensor]:
    """Return the saliency map and the class activation map, each `(N, 1, *size)`.

    The objective is the largest logit minus the mean logit or, for regression, the squared output. The class
    activation is gradient times feature at each position. Grad-CAM averages the gradient over the positions
    first, which is misleading if the head depends on position.
    """
    x = x.clone().requires_grad_()
    features = network.compute_features(x)
    output = network.head(features)
    objective = output.amax(1) - output.mean(1) if is_classifier else output.square()
    grad_input, grad_features = torch.autograd.grad(objective.sum(), (x, features))
    activation = (grad_features * features.detach()).sum(1, keepdim=True)
    return grad_input.abs().amax(1, keepdim=True), resize_tensor(activation, x.shape[2:])


def _get_axis_coordinates(transform: transforms.Transform | None, length: int) -> np.ndarray:
    return transform.coordinates if isinstance(transform, transforms.SpectrumTransform) else np.arange(length)


def _draw_image(
    axes: Axes, image: Tensor, title: str, transform: transforms.Transform | None, **imshow_options: Any
) -> None:
    """Draw the channel mean of `image`: a curve for one row, and else a heat map of the middle slice."""
    values = image.mean(0).cpu().numpy()
    values = values[len(values) // 2] if values.ndim == 3 else values
    if len(values) == 1:
        axes.plot(_get_axis_coordinates(transform, values.shape[1]), values[0], linewidth=1)
    else:
        origin = "lower" if isinstance(transform, transforms.MelTransform) else "upper"
        heat_map = axes.imshow(values, aspect="auto", origin=origin, **imshow_options)  # type: ignore[arg-type]
        axes.figure.colorbar(heat_map)
    axes.set_title(title)


def _plot_attributions(path: Path, model: Predictor, samples: Samples) -> None:
    classes = model.schema.classes
    with open_figure(path, 3, len(samples), (3.2, 2.4)) as grid:
        for index, column in enumerate(grid.T):
            ((x, y),) = iterate_standardized_batches(model, samples.subset([index]))
            x = model.resize_inputs(x)
            input_title = (
                f"{classes[y]}, predicted {classes[model.network(x).argmax()]}" if classes else "input"
            )
            images = x, *compute_attributions(model.network, x, is_classifier=bool(classes))
            titles = input_title, "saliency", "class activation"
            for axes, image, title in zip(column, images, titles, strict=True):
                _draw_image(axes, image[0], title, model.schema.input_transform)


def _plot_confusion_matrix(path: Path, schema: DataSchema, counts: np.ndarray) -> None:
    side_inches = min(16, 3.5 + 0.3 * len(counts))
    with open_figure(path, 1, 1, (side_inches, side_inches)) as ((axes,),):
        row_fractions = counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="predicted", ylabel="true")
        if len(counts) <= 60:
            names = [name[:30] for name in schema.classes]
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
            for row, column in np.argwhere(counts):
                color = "white" if row_fractions[row, column] > 0.5 else "black"
                axes.text(column, row, counts[row, column], ha="center", va="center", color=color)


def _draw_scatter(axes: Axes, predictions: Tensor, targets: Tensor, title: str) -> None:
    stride = targets.numel() // MAX_SCATTER_POINT_COUNT | 1
    axes.plot(targets.flatten()[::stride], predictions.flatten()[::stride], ".", markersize=3, alpha=0.5)
    axes.axline((targets.mean().item(),) * 2, slope=1, color="gray", linewidth=1)
    axes.set(xlabel="true", ylabel="predicted", title=title)


def _plot_predictions(path: Path, model: Predictor, test_samples: Samples) -> None:
    """Plot a regressor's predictions against the targets, which are named columns, curves or images."""
    schema = model.schema
    batches = compute_outputs(
        model, test_samples.subsample_evenly(EXAMPLE_COUNT if model.predicts_images else 1000)
    )
    # These are lists of samples, since fields may differ in size.
    predictions, targets = (
        [sample for batch in tensors for sample in model.to_target_units(batch).cpu()]
        for tensors in zip(*batches, strict=True)
    )
    if schema.target_names:
        predicted_columns, target_columns = torch.stack(predictions, 1), torch.stack(targets, 1)
        panel_count = min(len(schema.target_names), MAX_PANEL_COUNT)
        with open_figure(path, math.ceil(panel_count / 4), min(panel_count, 4)) as grid:
            for index, axes in enumerate(grid.flat):
                if index < panel_count:
                    _draw_scatter(
                        axes, predicted_columns[index], target_columns[index], schema.target_names[index]
                    )
                else:
                    axes.remove()
    elif not model.predicts_images:
        with open_figure(path, 1, 2, (4.5, 3.5)) as ((scatter_axes, curve_axes),):
            _draw_scatter(scatter_axes, torch.cat(predictions), torch.cat(targets), "all values")
            for index in range(min(EXAMPLE_COUNT, len(targets))):
                coordinates = _get_axis_coordinates(schema.target_transform, len(targets[index]))
                curve_axes.plot(coordinates, targets[index], f"C{index}-")
                curve_axes.plot(coordinates, predictions[index], f"C{index}--")
            curve_axes.set_title("true (solid) and predicted (dashed)")
    else:
        with open_figure(path, 3, len(targets), (3.2, 2.4)) as grid:
            for column, prediction, target in zip(grid.T, predictions, targets, strict=True):
                color_limits = {"vmin": target.min().item(), "vmax": target.max().item()}
                _draw_image(column[0], target, "true", None, **color_limits)
                _draw_image(column[1], prediction, "predicted", None, **color_limits)
                _draw_image(column[2], prediction - target, "error", None)


def _plot_robustness(path: Path, curves: dict[str, Any], metric_name: str) -> None:
    axis_labels = {
        "noise": "noise (σ of the input)",
        "shift": "shift (fraction of the last axis)",
        "rescale": "scale of the last axis",
    }
    attack_names = [name for name in curves if name not in (*axis_labels, "samples")]
    with open_figure(path, 1, 5 if attack_names else 4, (3, 2.8)) as (row,):
        for axes, (name, label) in zip(row, axis_labels.items(), strict=False):
            axes.plot(curves[name]["levels"], curves[name][metric_name], ".-")
            axes.set(xlabel=label, ylabel=metric_name)
        row[3].plot(curves["shift"]["levels"], curves["shift"]["relative_error"], ".-")
        row[3].set(xlabel=axis_labels["shift"], ylabel="relative change of the output")
        for name in attack_names:
            row[4].plot(ATTACK_EPSILONS, curves[name][metric_name], ".-", label=name)
            row[4].set(xlabel="attack epsilon (σ of the input)", ylabel=metric_name)
            row[4].legend()
        for axes in row:
            axes.set_ylim(bottom=0)


def draw_figures(directory: Path, model: Predictor, test_samples: Samples, report: dict[str, Any]) -> None:
    """Write confusion.png or predictions.png, robustness.png and saliency.png to `directory`."""
    if model.schema.classes:
        _plot_confusion_matrix(directory / "confusion.png", model.schema, np.array(report["confusion"]))
    else:
        _plot_predictions(directory / "predictions.png", model, test_samples)
    metric_name = "accuracy" if model.schema.classes else "mse"
    _plot_robustness(directory / "robustness.png", report["robustness"], metric_name)
    _plot_attributions(directory / "saliency.png", model, test_samples.subsample_evenly(EXAMPLE_COUNT))
