"""Adam and its learning rate schedule. A checkpoint of the optimizer resumes on any device."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

WARMUP_FRACTION = 0.1  # of all optimizer steps


def get_lr_factor(step_index: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate at a step: linear warmup, and then cosine decay."""
    warmup_factor = (step_index + 1) / (WARMUP_FRACTION * step_count)
    cosine_factor = (1 + math.cos(math.pi * step_index / step_count)) / 2
    return min(warmup_factor, cosine_factor)


def build_optimizer(
    parameters: Iterable[nn.Parameter], weight_decay: float, is_capturable: bool
) -> torch.optim.Adam:
    """Build Adam with one parameter group, whose "lr" the caller sets before each step.

    Args:
        parameters: The parameters to train.
        weight_decay: The coefficient of the L2 penalty.
        is_capturable: Whether to use the fused implementation, which reads nothing on the host.

    Returns:
        An optimizer that keeps its own settings when it loads a state dict, and takes only the moments and
        the step counts from it.
    """
    optimizer = torch.optim.Adam(
        parameters, weight_decay=weight_decay, fused=is_capturable or None, capturable=is_capturable
    )
    optimizer.register_load_state_dict_pre_hook(_replace_saved_settings)
    optimizer.register_load_state_dict_post_hook(_match_parameter_strides)
    return optimizer


def _replace_saved_settings(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Torch would otherwise adopt "fused", "capturable" and the tensor "lr" of another device's run."""
    (group,), (saved_group,) = optimizer.param_groups, state_dict["param_groups"]
    return state_dict | {"param_groups": [group | {"params": saved_group["params"]}]}


def _match_parameter_strides(optimizer: torch.optim.Optimizer) -> None:
    """Fused Adam needs each moment in its parameter's memory format, which may differ in a checkpoint."""
    for parameter, state in optimizer.state.items():
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = torch.empty_like(parameter).copy_(state[name])
