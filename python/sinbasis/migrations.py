"""Upgrades the config.json and the state dict of an older run, so that it keeps its preprocessing."""

import math
import re
from typing import Any

from .config import SEGMENTERS
from .streaking.experiment import DEFAULT_DELAY_SPAN, DEFAULT_ENERGY_RANGE, compute_max_step

# Format 2 stores only the inputs' mean and standard deviation. A sample can be this many times smaller or
# larger than they suggest.
_ASSUMED_MAGNITUDE_SPREAD = 4


def upgrade_config(run_config: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that the run's format lacks. "format" is unchanged."""
    if run_config["format"] == 1:
        run_config = _upgrade_format_1_config(run_config)
    if run_config["format"] <= 2 and run_config["model"] not in SEGMENTERS:
        run_config = _upgrade_format_2_config(run_config)
    return run_config


def upgrade_state_dict_key(key: str, format_version: int) -> str:
    """Return the current name of a state-dict key. The network of format 1 is a flat `nn.Sequential`."""
    if format_version > 1:
        return key
    return re.sub(r"^(?=[012]\.)", "stages.", re.sub(r"^5\.", "head.2.", key))


def _upgrade_format_1_config(run_config: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 implies: a classifier of three blocks, on unscaled fringes or spectrograms."""
    transform = run_config["preprocessing"]
    size = [transform.get(axis) or transform["size"] for axis in ("bands", "frames")]
    shapes = {"inputs": [run_config["channels"], *size], "outputs": [len(run_config["classes"])]}
    if transform["kind"] != "mel":
        transform = {"kind": "grid", "shape": shapes["inputs"]}
    return run_config | {
        "architecture": {"name": run_config["model"], **shapes, "depth": 3, "shifts": True},
        "preprocessing": transform,
        "input_scale": {"mean": 0, "std": 1},
        "columns": [],
        "target_preprocessing": None,
        "target_scale": None,
    }


def _upgrade_format_2_transform(transform: dict[str, Any]) -> dict[str, Any]:
    match transform["kind"]:
        case "mel":
            return transform | {"downmix": True, "crops": True}
        case "axis":
            return transform | {"tolerance": 0.1, "max_oversampling": 64}
        case "pattern":
            return {key: value for key, value in transform.items() if key != "exact"}
    return transform


def _estimate_input_range(input_scale: dict[str, Any]) -> dict[str, list[float]]:
    """Derive a wide `ValueRange` from the mean and the standard deviation of each channel, (C, 1, 1)."""
    means, stds = ([value for ((value,),) in input_scale[key]] for key in ("mean", "std"))
    pairs, spread = list(zip(means, stds, strict=True)), _ASSUMED_MAGNITUDE_SPREAD
    return {
        "minimum": [mean - spread * std for mean, std in pairs],
        "maximum": [mean + spread * std for mean, std in pairs],
        "min_magnitude": [math.hypot(*pair) / spread for pair in pairs],
        "max_magnitude": [math.hypot(*pair) * spread for pair in pairs],
    }


def _make_format_2_streaking_axes(height: int, width: int) -> list[dict[str, float]]:
    """Return the axes of the default experiment, the only one that format 2 could simulate."""
    min_energy, max_energy = DEFAULT_ENERGY_RANGE
    max_delay = (DEFAULT_DELAY_SPAN - DEFAULT_DELAY_SPAN / width) / 2
    return [
        {"start": start, "stop": stop, "points": length, "max_step": compute_max_step(span, length)}
        for start, stop, span, length in (
            (min_energy, max_energy, max_energy - min_energy, height),
            (-max_delay, max_delay, DEFAULT_DELAY_SPAN, width),
        )
    ]


def _upgrade_format_2_config(run_config: dict[str, Any]) -> dict[str, Any]:
    """Add what format 2 implies: no automatic groups, an unweighted loss, and one input for each sample."""
    transform = _upgrade_format_2_transform(run_config["preprocessing"])
    if run_config["data"] == "streaking":
        transform = transform | {"axes": _make_format_2_streaking_axes(*transform["shape"][1:])}
    target_transform, input_scale = run_config["target_preprocessing"], run_config["input_scale"]
    has_units = run_config["format"] == 2 and input_scale and transform["kind"] != "mel"
    return run_config | {
        "preprocessing": transform,
        "target_preprocessing": target_transform and _upgrade_format_2_transform(target_transform),
        "input_range": _estimate_input_range(input_scale) if has_units else None,
        "group": run_config.get("group") or "none",
        "balance": False,
        "class_weights": None,
    }
