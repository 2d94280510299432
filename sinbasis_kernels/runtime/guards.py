"""The checks that let an eager call reuse a plan without Python's argument checks or torch's dispatcher."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..utils.torch_internals import (
    are_transforms_active,
    count_dispatch_modes,
    get_current_device,
    get_dynamo_callback,
    get_fp32_precision,
    has_storage,
    is_any_autocast_enabled,
    is_deterministic_mode_enabled,
    is_forward_ad_active,
    is_function_mode_active,
    is_jit_tracing,
    make_tensor_guard,
)
from .stages import is_collecting_steps

Plan = Callable[..., Any]
ALIGNMENT = 16  # in bytes. Triton specializes kernels on it.
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_get_address = Tensor.data_ptr


def get_eager_settings(x: Tensor) -> tuple[Any, ...] | None:
    """Return the global settings that a plan for the input `x` depends on, or None if no plan may run.

    No plan runs while a compiler, a tracer, a transform, a mode, a CUDA graph or `explain` observes calls.
    """
    if (
        torch.compiler.is_compiling()
        or get_dynamo_callback()  # Dynamo has skipped this frame, but would trace those it calls.
        or count_dispatch_modes()
        or is_function_mode_active()
        or are_transforms_active()
        or is_forward_ad_active()
        or is_jit_tracing()
        or is_collecting_steps()
        or type(x) not in _PLAIN_TYPES
        or (
            x.is_cuda and (x.get_device() != get_current_device() or torch.cuda.is_current_stream_capturing())
        )
    ):
        return None
    return (
        get_fp32_precision("cuda", "matmul"),
        get_fp32_precision("cuda", "conv"),
        is_deterministic_mode_enabled(),
        is_any_autocast_enabled() and torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu"),
    )


def are_plain_tensors(tensors: Sequence[Any]) -> bool:
    """Return whether `tensors` are distinct, dense and aligned, and need no conversion by the dispatcher."""
    return len(set(map(id, tensors))) == len(tensors) and all(
        type(x) in _PLAIN_TYPES
        and (x.is_cpu or x.is_cuda)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_neg() or x.is_conj())
        and has_storage(x)
        and (address := x.data_ptr()) != 0  # A tensor of implicit zeros has no memory.
        and address % ALIGNMENT == 0
        for x in tensors
    )


class GuardedPlans:
    """Plans by key, each for tensors of the same types, layouts, dtypes and devices as its examples.

    torch compares the tensors in C++, which is faster than building a key from them in Python.
    """

    def __init__(self, max_plan_count: int) -> None:
        self.max_plan_count, self.plan_count = max_plan_count, 0
        self.entries: dict[Hashable, list[tuple[Callable[..., bool], Plan]]] = {}

    def find(self, key: Hashable, tensors: Sequence[Tensor]) -> Plan | None:
        """Return the newest plan for `key` that accepts `tensors`, or None."""
        for check_tensors, plan in self.entries.get(key, ()):
            if check_tensors(*tensors) and math.gcd(ALIGNMENT, *map(_get_address, tensors)) == ALIGNMENT:
                return plan
        return None

    def add(self, key: Hashable, tensors: Sequence[Tensor], plan: Plan) -> None:
        """Store `plan` for tensors like `tensors`, which must satisfy `are_plain_tensors`."""
        if self.plan_count >= self.max_plan_count:
            self.clear()
        self.plan_count += 1
        self.entries[key] = [(make_tensor_guard(tensors), plan), *self.entries.get(key, ())]

    def clear(self) -> None:
        self.entries, self.plan_count = {}, 0
