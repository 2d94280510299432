"""The private torch APIs that the package uses, except those of `runtime.recorder`.

Those on the path of every call have a slower equivalent, for a torch that lacks them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# If torch can't say, a transform may be active. The call then runs as ordinary torch operations.
are_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)

# The public decorator imports Dynamo when it is applied, and the private one when it is first called.
disable_dynamo: Callable[..., Any] = getattr(torch, "_disable_dynamo", torch.compiler.disable)

get_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

# The public wrappers of these cost several times as much host time.
get_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
is_deterministic_mode_enabled: Callable[[], bool] = getattr(
    torch._C, "_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
get_fp32_precision: Callable[[str, str], str] = getattr(
    torch._C,
    "_get_fp32_precision_getter",
    lambda _, op: getattr(torch.backends.cuda if op == "matmul" else torch.backends.cudnn, op).fp32_precision,
)
is_any_autocast_enabled: Callable[[], bool] = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)

# If torch can't say, something may intercept calls. They then go through the dispatcher.
count_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
is_function_mode_active: Callable[[], bool] = getattr(
    torch._C, "_is_torch_function_mode_enabled", lambda: True
)
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
get_dynamo_callback: Callable[[], Any] = getattr(
    torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True
)


def is_forward_ad_active() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_exporting() -> bool:
    # torch 2.11's `is_exporting()` is true under torch.compile too. Its flag, which 2.16 lacks, is not.
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def get_argument_names(op_overload: Any) -> list[str]:
    return [argument.name for argument in op_overload._schema.arguments]


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def has_storage(x: torch.Tensor) -> bool:
    return torch._C._has_storage(x)


def make_tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a check that its arguments are distinct, and match `tensors` in all but values and address.

    It compares types, sizes, strides, dtypes, devices, `requires_grad` and dispatch keys, which include the
    lazy conjugate and negative flags, inference mode and whether autocast is on. It keeps no tensor.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check


def disable_all_autocast() -> Any:
    """Return a context in which autocast is off on every device."""
    return torch._C._DisableAutocast()


def disable_torch_function() -> Any:
    """Return a context in which no `__torch_function__` is called, not even a mode's."""
    return torch._C.DisableTorchFunction()


def get_unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def disable_subclass_torch_function() -> Any:
    """Return a context in which tensor subclasses' `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()
