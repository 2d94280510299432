"""Replaying an op's launches, because selecting them costs more host time than making them.

What an op allocates and launches follows from its arguments' shapes, strides, dtypes and alignment. So one
call is recorded as a launch plan: a straight-line function that does the same for other tensors. Unlike a
CUDA graph, it holds no activations and needs no fixed addresses.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.torch_internals import tree_map_only
from . import validation
from .backends import is_newer_than_tested
from .cache_keys import CallKey, make_call_key

Function = Callable[..., Any]
MAX_LAUNCH_PLANS = 1024

# The value is None after a key's first call, and the op's own function if it has no launch plan.
_launch_plans: dict[CallKey, Function | None] = {}
# A CUDA graph points at the constants of these plans, so they outlive the cache.
_captured_launch_plans: set[Function] = set()
clear_callbacks: list[Callable[[], None]] = []  # of the caches that hold launch plans
_lock = threading.RLock()  # Dispatch modes keep some flags for the whole process.
_thread_state = threading.local()


class BinaryLaunch(NamedTuple):
    """The launch of a compiled kernel, as `run(*grid, stream, *binary_arguments, *kernel_arguments)`."""

    run: Function
    grid: tuple[int, int, int]
    binary_arguments: tuple[Any, ...]
    get_stream: Callable[[int], int]  # takes `device_index`
    device_index: int
    has_hook: Callable[[], bool]  # whether launches must go through Triton, which calls its hooks


def get_disabled_reason() -> str | None:
    """Return why no call is replayed, or None if calls are."""
    setting = os.environ.get("SINBASIS_REPLAY") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"SINBASIS_REPLAY must be 0 or 1; got {setting!r}")
    if setting == "0":
        return "SINBASIS_REPLAY is 0"
    if is_newer_than_tested(torch):
        return f"it uses private torch APIs, and torch {torch.__version__} is newer than the tested versions"
    return None


def get_recorder() -> Any:
    """Return the `Recorder` that is active on this thread, or None."""
    return getattr(_thread_state, "recorder", None)


@contextlib.contextmanager
def _set_recorder(recorder: Any) -> Iterator[None]:
    previous, _thread_state.recorder = get_recorder(), recorder
    try:
        yield
    finally:
        _thread_state.recorder = previous


@contextlib.contextmanager
def pause_recording() -> Iterator[Any]:
    """Yield the active `Recorder`, which doesn't record the enclosed code."""
    with get_recorder().pause() as recorder, _set_recorder(None):
        yield recorder


def record_launch_plan(function: Function, arguments: tuple[Any, ...]) -> Function:
    """Call function(*arguments), and return the launch plan of that call."""
    from .recorder import Recorder

    arguments = tree_map_only(Tensor, Tensor.detach, arguments)  # Two arguments may be one tensor.
    with _lock, Recorder(function, arguments) as recorder, _set_recorder(recorder):
        result = function(*arguments)
    return recorder.compile_plan(result)


def record_as_single_call(function: Function) -> Function:
    """Wrap `function`, so that a launch plan calls it again instead of replaying what it did."""

    @functools.wraps(function)
    def call_function(*arguments: Any) -> Any:
        if not get_recorder():
            return function(*arguments)
        with pause_recording() as recorder:
            result = function(*arguments)
        recorder.record_call(result, function, *arguments)
        return result

    return call_function


def build_launch_plan(function: Function, arguments: tuple[Any, ...], validate: bool) -> Function:
    """Return a launch plan of function(*arguments), or `function` if replay is disabled or fails.

    If `validate` is true, the plan must match `function` on random inputs that it was not recorded with.
    """
    if get_disabled_reason():
        return function
    try:
        launch_plan = record_launch_plan(function, arguments)
        if validate:
            inputs = validation.make_random_inputs(arguments, seed=1)
            validation.check_results(launch_plan(*inputs), function(*inputs), inputs)
    except torch.OutOfMemoryError:  # Validation needs more memory than the call does.
        return function
    except Exception as error:  # A changed private API can raise any type.
        cause = f"{type(error).__name__}: {error}"
        validation.warn_once("replay", cause, "sinbasis launches kernels without replay, which is slower.")
        return function
    return launch_plan


def clear_launch_plans() -> None:
    """Discard every cached launch plan, so that later calls select their kernels again."""
    for device in {device for _, (device, *_), _ in _launch_plans}:
        if device.type == "cuda":  # No stream may still be reading the plans' constants.
            torch.cuda.synchronize(device)
    _launch_plans.clear()
    for clear in clear_callbacks:
        clear()


def find_launch_plan(
    function: Function, reference_tensor: Tensor, arguments: tuple[Any, ...]
) -> Function | None:
    """Return the plan that `run_cached` would call, or None if it has not built one yet."""
    return _launch_plans.get(make_call_key(function, reference_tensor.device, arguments))


def run_cached(
    function: Function, reference_tensor: Tensor, arguments: tuple[Any, ...], validate: bool
) -> Any:
    """Return function(*arguments). A key's first call autotunes, and its second builds the launch plan."""
    key = make_call_key(function, reference_tensor.device, arguments)
    is_capturing = reference_tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    if launch_plan := _launch_plans.get(key):
        if is_capturing:
            _captured_launch_plans.add(launch_plan)
        with torch.cuda.device_of(reference_tensor):
            return launch_plan(*arguments)
    if is_capturing:  # Autotuning and validation synchronize, so they wait for a call outside the capture.
        return function(*arguments)
    if key in _launch_plans:
        with torch.cuda.device_of(reference_tensor):
            launch_plan = _launch_plans[key] = build_launch_plan(function, arguments, validate)
            return launch_plan(*arguments)
    result = function(*arguments)
    if len(_launch_plans) >= MAX_LAUNCH_PLANS:
        clear_launch_plans()
    _launch_plans[key] = None
    return result
