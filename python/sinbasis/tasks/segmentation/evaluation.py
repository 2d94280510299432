"""Evaluation of a segmentation model: per-case metrics, mask overlays, and Dice under perturbations."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ...data.store import get_evenly_spaced_indices
from ...utils import atomic_io
from ...utils.plots import open_figure
from ..evaluation import Evaluation, HeldOutFilter
from . import metrics, perturbations
from .cases import Case, Cases
from .held_out import load_test_cases
from .model import Segmenter

OVERLAY_CASE_COUNT = 4


def evaluate_segmenter(model: Segmenter, held_out: HeldOutFilter, robustness_case_count: int) -> Evaluation:
    """Compute Dice and HD95 on all held-out cases, and the robustness curves on an evenly spaced subset."""
    test_cases = load_test_cases(model, held_out)
    rows = metrics.compute_metrics_by_case(model, test_cases, with_hd95=True)
    robustness_cases = test_cases.subset(get_evenly_spaced_indices(len(test_cases), robustness_case_count))
    curves = _compute_robustness_curves(model, robustness_cases)
    report = {
        "samples": len(test_cases),
        **metrics.summarize_metrics(rows, model.labels),
        "labels": model.labels,
        "cases": rows,
        "robustness": curves,
    }

    def write_artifacts(directory: Path) -> None:
        _write_case_table(directory / "cases.csv", rows, model.labels)
        _plot_overlays(directory / "overlays.png", model, _select_overlay_cases(test_cases, rows))
        _plot_robustness(directory / "robustness.png", curves)

    return Evaluation(report, write_artifacts)


def _compute_robustness_curves(model: Segmenter, test_cases: Cases) -> dict[str, Any]:
    """Return each perturbation's levels and the mean Dice score at each, on crops of 1.5 windows per axis."""

    def crop_case(case: Case) -> Case:
        window_size = model.layout.get_window_size(np.divide(case.spacing, model.layout.spacing))
        return perturbations.crop_around_foreground(case, [3 * length // 2 for length in window_size])

    sweeps = (
        perturbations.IMAGE_PERTURBATIONS
        if len(model.layout.patch) == 2
        else perturbations.SCAN_PERTURBATIONS
    )
    curves: dict[str, Any] = {"samples": len(test_cases)}
    for name, (levels, perturb_case) in sweeps.items():
        dice_scores = []
        for level in levels:
            perturbed_cases = (perturb_case(crop_case(case), level) for case in test_cases)
            rows = metrics.compute_metrics_by_case(model, perturbed_cases, with_hd95=False)
            dice_scores.append(metrics.summarize_metrics(rows, model.labels)["dice"])
        curves[name] = {"levels": list(levels), "dice": dice_scores}
    return curves


def _write_case_table(path: Path, rows: list[dict[str, Any]], label_names: dict[int, str]) -> None:
    table = [[row["case"], row["label"], label_names[row["label"]], row["dice"], row["hd95"]] for row in rows]
    atomic_io.write_csv(path, [["case", "label", "name", "dice", "hd95"], *table])


def _select_overlay_cases(test_cases: Cases, rows: list[dict[str, Any]]) -> dict[str, Case]:
    """Return cases evenly spaced from the lowest mean Dice score to the highest, by plot title."""
    scores_by_case = defaultdict(list)
    for row in rows:
        scores_by_case[row["case"]].append(row["dice"])
    mean_dice = {case.name: float(np.mean(scores_by_case[case.name] or [1])) for case in test_cases.records}
    ranked_cases = sorted(test_cases, key=lambda case: mean_dice[case.name])
    indices = get_evenly_spaced_indices(len(ranked_cases), OVERLAY_CASE_COUNT)
    selected_cases = (ranked_cases[index] for index in indices)
    return {f"{case.name}: Dice {mean_dice[case.name]:.3f}": case for case in selected_cases}


def _plot_overlays(path: Path, model: Segmenter, case_by_title: dict[str, Case]) -> None:
    """Plot the true and predicted masks. A scan shows the slice with the most foreground along each axis."""
    is_volume = len(model.layout.patch) == 3
    with open_figure(path, 3 if is_volume else 1, len(case_by_title), (3, 3)) as grid:
        grid[0, 0].figure.suptitle("filled: true; outline: predicted")
        for column, (title, case) in zip(grid.T, case_by_title.items(), strict=True):
            arrays = (
                case.image[0] if is_volume else case.image.mean(0),
                case.mask,
                model.segment(case.image, case.spacing),
            )
            column[0].set_title(title)
            for axis, axes in enumerate(column):
                image, true_mask, predicted_mask = arrays
                imshow_options: dict[str, Any] = {}
                if is_volume:
                    x_axis, y_axis = (other_axis for other_axis in range(3) if other_axis != axis)
                    slice_index = np.count_nonzero(case.mask, (x_axis, y_axis)).argmax()
                    image, true_mask, predicted_mask = (array.take(slice_index, axis).T for array in arrays)
                    imshow_options = {
                        "origin": "lower",
                        "aspect": case.spacing[y_axis] / case.spacing[x_axis],
                    }
                axes.imshow(image, cmap="gray", **imshow_options)
                colors = np.ma.masked_where(true_mask == 0, (true_mask.astype(int) - 1) % 10)
                axes.imshow(
                    colors,
                    cmap="tab10",
                    vmin=0,
                    vmax=10,
                    alpha=0.4,
                    interpolation="nearest",
                    **imshow_options,
                )
                if min(predicted_mask.shape) > 1:  # `contour` requires at least 2×2 values.
                    for label in np.unique(predicted_mask[predicted_mask > 0]):
                        color = f"C{(label - 1) % 10}"
                        axes.contour(predicted_mask == label, [0.5], colors=color, linewidths=1.2)
                axes.set_axis_off()


def _plot_robustness(path: Path, curves: dict[str, Any]) -> None:
    names = [name for name in curves if name != "samples"]
    with open_figure(path, 1, len(names), (3, 2.8)) as (row,):
        for axes, name in zip(row, names, strict=True):
            axes.plot(curves[name]["levels"], curves[name]["dice"], ".-")
            axes.set(xlabel=name.replace("_", " "), ylabel="Dice", ylim=(0, 1))
