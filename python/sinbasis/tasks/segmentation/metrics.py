"""Dice and HD95 for each case and foreground class. A class that both masks lack is skipped."""

import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_hausdorff_distance
from torch import Tensor

from ...data.inspection import track_progress
from .cases import Case
from .model import Segmenter


def compute_dice(prediction: Tensor, target: Tensor, include_background: bool = True) -> Tensor:
    """Compute Dice, `(N, classes)`, of Boolean masks `(N, classes, *size)`. It is NaN if both are empty."""
    overlap, prediction_count, target_count = (
        torch.from_numpy(np.count_nonzero(mask.flatten(2).numpy(), 2))
        for mask in (prediction & target, prediction, target)
    )
    return (2 * overlap / (prediction_count + target_count))[:, 0 if include_background else 1 :]


def compute_case_metrics(
    case: Case, predicted_mask: np.ndarray, label_ids: Sequence[int], with_hd95: bool
) -> Iterator[dict[str, Any]]:
    """Yield "case", "label", "dice" and optionally "hd95" for each foreground class in either mask.

    A class that only one of the masks has gets a Dice score of 0, and the scan's diagonal as its HD95.
    """
    for class_index, label_id in enumerate(label_ids):
        prediction = torch.from_numpy(predicted_mask == class_index)[None, None]
        target = torch.from_numpy(case.mask == class_index)[None, None]
        if class_index == 0 or not (target.any() or prediction.any()):
            continue
        row = {"case": case.name, "label": label_id, "dice": compute_dice(prediction, target).item()}
        if with_hd95 and not (target.any() and prediction.any()):
            row["hd95"] = float(np.linalg.norm(np.multiply(case.mask.shape, case.spacing)))
        elif with_hd95:
            # MONAI triggers its own deprecation warning here.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                row["hd95"] = compute_hausdorff_distance(
                    prediction, target, include_background=True, percentile=95, spacing=case.spacing
                ).item()
        yield row


def compute_metrics_by_case(model: Segmenter, cases: Iterable[Case], with_hd95: bool) -> list[dict[str, Any]]:
    """Segment each case and return the rows of `compute_case_metrics`, with HD95 if `with_hd95` is set."""
    rows: list[dict[str, Any]] = []
    for case in track_progress(cases, "Segmenting"):
        predicted_mask = model.segment(case.image, case.spacing)
        rows += compute_case_metrics(case, predicted_mask, list(model.labels), with_hd95=with_hd95)
    return rows


def summarize_metrics(rows: list[dict[str, Any]], labels: dict[int, str]) -> dict[str, Any]:
    """Average each metric over the cases of each label ("dice_by_label"), and then over labels ("dice")."""
    summary: dict[str, Any] = {"dice": None}
    present_ids = [label_id for label_id in labels if any(row["label"] == label_id for row in rows)]
    for metric in (name for name in ("dice", "hd95") if rows and name in rows[0]):
        means = {
            str(label_id): statistics.mean(row[metric] for row in rows if row["label"] == label_id)
            for label_id in present_ids
        }
        summary |= {metric: statistics.mean(means.values()), f"{metric}_by_label": means}
    return summary
