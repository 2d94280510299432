"""Evaluation of a classifier or a regressor: its metrics and the robustness curves."""

import functools
from typing import Any

from ...data.mixed_store import MixedSizeSamples
from ...utils.interpolation import format_size
from ..evaluation import Evaluation, EvaluationOptions, HeldOutFilter
from . import figures, perturbations
from .held_out import load_test_samples
from .metrics import compute_metrics
from .predictor import Predictor


def _compute_metrics_by_size(model: Predictor, samples: MixedSizeSamples) -> dict[str, dict[str, Any]]:
    indices_by_size: dict[tuple[int, ...], list[int]] = {}
    for index, shape in enumerate(samples.get_shapes()):
        indices_by_size.setdefault(shape[-model.architecture.rank :], []).append(index)
    return {
        format_size(size): {"samples": len(indices), **compute_metrics(model, samples.subset(indices))}
        for size, indices in sorted(indices_by_size.items())
    }


def evaluate_predictor(model: Predictor, held_out: HeldOutFilter, options: EvaluationOptions) -> Evaluation:
    """Compute the metrics on all held-out samples, and the robustness curves on an evenly spaced subset."""
    test_samples = load_test_samples(held_out, model.inference_schema)
    report = {
        "samples": len(set(test_samples.sample_indices)),
        **compute_metrics(model, test_samples, targets_are_phases=options.targets_are_phases),
    }
    if isinstance(test_samples, MixedSizeSamples):
        report["by_size"] = _compute_metrics_by_size(model, test_samples)
    report["robustness"] = perturbations.compute_robustness_curves(
        model,
        test_samples.subsample_evenly(options.robustness_sample_count),
        use_attacks=options.use_attacks,
        use_autoattack=options.use_autoattack,
    )
    return Evaluation(
        report, functools.partial(figures.draw_figures, model=model, test_samples=test_samples, report=report)
    )
