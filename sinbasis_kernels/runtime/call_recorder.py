"""Recording a function's torch calls as a call plan, which omits its Python logic and its constant work."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..utils.torch_internals import disable_all_autocast, is_any_autocast_enabled, tree_leaves
from .guards import Plan
from .plan_writer import PlanWriter

MAX_CONSTANT_ELEMENTS = 1024
# The tensor attributes and methods whose results the guards fix. Any other read prevents a plan.
_METADATA_READS = {"shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "is_meta", "requires_grad"}
_METADATA_READS |= {"size", "dim", "stride", "numel", "element_size", "is_complex", "__len__"}
_CONVERSIONS = {"to", "contiguous"}  # They return their input if it already has the requested form.
_VIEWS = {"__getitem__", "view", "expand"}  # They return a new tensor, even if it changes nothing.
_thread_state = threading.local()


class CallRecorder(TorchFunctionMode):
    """Records the torch calls of a function, which the caller runs in this mode."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.writer = PlanWriter()
        self.writer.add_arguments(arguments)
        self.is_replayable = True  # false once the function has done what a plan would not repeat
        self.is_complete = True  # false if an op has no launch plan yet, so that a later call records again
        self.has_fixed_layouts = True  # false after a convolution, whose layout depends on torch's flags

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _CONVERSIONS and result is args[0] and self.has_fixed_layouts:
            return result
        inputs, outputs = _list_tensors((args, kwargs)), _list_tensors(result)
        if name == "__setitem__":
            outputs = [args[0]]
        is_in_place = any(output is x for output in outputs for x in inputs) and name not in _CONVERSIONS
        if not outputs:
            self.is_replayable &= name in _METADATA_READS
        elif is_in_place and any(map(self.is_constant, outputs)):
            self.is_replayable = False
        elif name in _VIEWS and not self.is_constant(args[0]) and _is_same_view(result, args[0]):
            self.writer.tensor_names[result] = self.writer.tensor_names[args[0]]
        elif not self._can_fold(name, inputs, outputs):
            self.writer.add_call(result, func, args, kwargs).is_pure = not is_in_place
            self.has_fixed_layouts &= not name.startswith("conv")
        return result

    def is_constant(self, x: Tensor) -> bool:
        return x not in self.writer.tensor_names

    def _can_fold(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Return whether `outputs` derive from `arange` alone, and can be constants of the plan."""
        is_derived = all(map(self.is_constant, inputs)) if inputs else name == "arange"
        return is_derived and all(x.is_cpu and x.numel() <= MAX_CONSTANT_ELEMENTS for x in outputs)


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.is_set_to(second)


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def get_call_recorder() -> CallRecorder | None:
    """Return the recorder that is active on this thread, or None."""
    return None if torch.compiler.is_compiling() else getattr(_thread_state, "recorder", None)


def run_and_record(function: Plan, arguments: tuple[Any, ...]) -> tuple[Any, Plan | None]:
    """Return function(*arguments), and its plan: `function` if it can have none, and None if not yet."""
    _thread_state.recorder = recorder = CallRecorder(arguments)
    try:
        with recorder:
            result = function(*arguments)
    finally:
        _thread_state.recorder = None
    if not recorder.is_replayable or any(map(recorder.is_constant, _list_tensors(result))):
        return result, function
    if not recorder.is_complete:
        return result, None
    recorder.writer.add_return(result)
    recorder.writer.remove_dead_statements()
    context = disable_all_autocast if is_any_autocast_enabled() else None
    return result, recorder.writer.compile_plan("call_plan", context)


def record_on_first_call(function: Plan) -> Plan:
    """Wrap `function`, whose caller guards the arguments, so that later calls run the first call's plan."""
    call_plan: Plan | None = None

    def call_function(*arguments: Any) -> Any:
        nonlocal call_plan
        if call_plan:
            return call_plan(*arguments)
        result, call_plan = run_and_record(function, arguments)
        return result

    return call_function
