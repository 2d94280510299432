"""When a call runs as ordinary torch operations instead of a registered op. `explain` shows the reason."""

import torch
from torch import Tensor, nn

from ..utils.torch_internals import are_transforms_active, is_exporting, is_forward_ad_active
from . import autotune
from .backends import get_current_backend

# Modeled: an H100 reads this many float32 values 15 times in the 80 µs of host time that an op adds.
LAUNCH_BOUND_ELEMENT_COUNT = 1 << 22


def get_decomposition_reason(x: Tensor) -> str | None:
    """Return why a call on x needs its decomposition, which every transform and exporter supports."""
    if is_exporting() or torch.jit.is_tracing():
        return "an exported program must run without this package"
    if are_transforms_active() or is_forward_ad_active():
        return "torch.func and forward mode differentiate torch's own operations"
    if x.numel() == 0:
        return "the input is empty"
    return None


def get_hook_reason(*children: nn.Module | None) -> str | None:
    """Return a reason if one of a block's `children` has a hook, which a fused op would skip."""
    for child in children:
        if child is not None and (
            child._forward_hooks
            or child._forward_pre_hooks
            or child._backward_hooks
            or child._backward_pre_hooks
        ):
            return "a child module has a hook"
    return None


def get_small_input_reason(
    x: Tensor, element_count: int, cpu_threshold: int, on_gpu: bool = True
) -> str | None:
    """Return why "auto" leaves a small call to torch's own operations, which cost less host time than an op.

    Args:
        x: The input, which gives the device.
        element_count: The number of elements that fusion would save reading or writing.
        cpu_threshold: The `element_count` from which a CPU gains, because the data leaves its cache.
        on_gpu: False if the unfused form makes so many calls that it costs more host time on a GPU too.
    """
    if get_current_backend() != "auto" or torch.compiler.is_compiling():
        return None
    if autotune.is_on_gpu(x):
        is_launch_bound = on_gpu and element_count < LAUNCH_BOUND_ELEMENT_COUNT
        return "launch-bound: the element count is below the GPU's threshold" if is_launch_bound else None
    is_small = x.is_cpu and element_count < cpu_threshold
    return "the data fits the CPU's cache, where the unfused form is faster" if is_small else None
