"""Robustness curves: a model's accuracy or MSE at increasing levels of each input perturbation.

Noise levels and attack epsilons are in standard deviations of the inputs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.inspection import track_progress
from ...data.store import Samples
from ...utils.interpolation import interpolate_last_axis
from . import attacks
from .metrics import Perturbation, compute_metrics, compute_outputs, iterate_standardized_batches
from .predictor import Predictor

NOISE_LEVELS = (0, 0.1, 0.2, 0.5, 1)
SHIFT_FRACTIONS = (0, 0.02, 0.05, 0.1, 0.2)  # of the length of the last axis
SCALE_FACTORS = (0.5, 1, 1.5, 2)
ATTACK_EPSILONS = (0, 0.01, 0.03, 0.1)


class PerturbationSweep(NamedTuple):
    """The default levels of one kind of perturbation, and a function that builds it at a given level."""

    levels: Sequence[float]
    make_perturbation: Callable[[float], Perturbation]


def warp_last_axis(x: Tensor, shift: float = 0, scale: float = 1) -> Tensor:
    """Stretch the last axis by `scale` about its center, and shift it by `ceil(shift * length)` elements.

    Positions outside the input take the value at its edge.
    """
    length = x.shape[-1]
    center, offset = (length - 1) / 2, math.ceil(shift * length)
    positions = (torch.arange(length, device=x.device) - center - offset) / scale + center
    return interpolate_last_axis(x, positions.clamp(0, length - 1))


def _make_warp(model: Predictor, shift: float = 0, scale: float = 1) -> Perturbation:
    """Return a perturbation that warps the inputs, and also the targets if they are fields."""
    warp = functools.partial(warp_last_axis, shift=shift, scale=scale)
    return lambda x, y: (warp(x), warp(y) if model.predicts_fields else y)


def _make_noise(std: float) -> Perturbation:
    generator = torch.Generator().manual_seed(0)
    return lambda x, y: (x + std * torch.randn(x.shape, generator=generator).to(x), y)


def _make_attack(attack: attacks.Attack, model: Predictor, epsilon: float) -> Perturbation:
    return lambda x, y: (attack(model.call_network, x, y, epsilon) if epsilon else x, y)


def _compute_shift_error(model: Predictor, samples: Samples, shift: float) -> float:
    """Return ‖f(shifted x) − f(x)‖ / ‖f(x)‖, where f gives probabilities or standardized values.

    If f(x) is a field, it is shifted too.
    """
    squared_norms = torch.zeros(2, device=model.device)
    for (x, _), (clean_output, _) in zip(
        iterate_standardized_batches(model, samples), compute_outputs(model, samples), strict=True
    ):
        shifted_x, expected_output = _make_warp(model, shift=shift)(x, clean_output)
        outputs = torch.stack([model.call_network(shifted_x), expected_output])
        actual, expected = outputs.softmax(-1) if model.schema.classes else outputs
        squared_norms += torch.stack([(actual - expected).square().sum(), expected.square().sum()])
    squared_error, squared_reference = squared_norms
    return (squared_error / squared_reference).sqrt().item()


def build_perturbations(
    model: Predictor, attack_by_name: dict[str, attacks.Attack]
) -> dict[str, PerturbationSweep]:
    """Return the sweeps "noise", "shift" and "rescale", and one for each attack on `model`."""
    return {
        "noise": PerturbationSweep(NOISE_LEVELS, _make_noise),
        "shift": PerturbationSweep(SHIFT_FRACTIONS, lambda level: _make_warp(model, shift=level)),
        "rescale": PerturbationSweep(SCALE_FACTORS, lambda level: _make_warp(model, scale=level)),
        **{
            name: PerturbationSweep(ATTACK_EPSILONS, functools.partial(_make_attack, attack, model))
            for name, attack in attack_by_name.items()
        },
    }


def compute_robustness_curves(
    model: Predictor, samples: Samples, use_attacks: bool, use_autoattack: bool
) -> dict[str, Any]:
    """Return the "robustness" section of report.json: each perturbation's levels and the metric at each."""
    attack_by_name = dict(attacks.DEFAULT_ATTACKS) if use_attacks else {}
    if use_autoattack:
        attack_by_name["autoattack"] = attacks.run_autoattack
    metric_name = "accuracy" if model.schema.classes else "mse"
    curves: dict[str, Any] = {"samples": len(samples)}
    for name, sweep in track_progress(build_perturbations(model, attack_by_name).items(), "Perturbing"):
        values = [
            compute_metrics(model, samples, sweep.make_perturbation(level))[metric_name]
            for level in sweep.levels
        ]
        curves[name] = {"levels": list(sweep.levels), metric_name: values}
    curves["shift"]["relative_error"] = [
        _compute_shift_error(model, samples, shift) for shift in SHIFT_FRACTIONS
    ]
    return curves
