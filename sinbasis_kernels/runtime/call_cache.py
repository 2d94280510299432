"""Skipping a public function's argument checks and branches on later calls with the same metadata.

The second such call is recorded as a call plan: a straight-line function with only the torch calls and the
registered ops that produced tensors. A cache hit proves that the checks have passed for that metadata.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..utils.torch_internals import tree_leaves
from . import launch_cache
from .backends import get_current_backend
from .call_recorder import run_and_record
from .guards import GuardedPlans, Plan, are_plain_tensors, get_eager_settings

MAX_CALL_PLANS = 4096
_OPTION_TYPES = type(None), bool, int, float, str, torch.dtype  # immutable, and compared by value

_call_plans = GuardedPlans(MAX_CALL_PLANS)
_seen_calls = GuardedPlans(MAX_CALL_PLANS)
launch_cache.clear_callbacks += [_call_plans.clear, _seen_calls.clear]  # Call plans hold launch plans.


def cache_call_plans[Function: Plan](tensor_count: int) -> Callable[[Function], Function]:
    """Decorate a function that is called by position, with its input and its optional tensors first.

    What the function does may depend only on the metadata of those `tensor_count` arguments, the values of
    the others, the backend and torch's modes. It must apply autocast's dtype itself.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call_function(*arguments: Any) -> Any:
            x, leading = arguments[0], arguments[:tensor_count]
            if (settings := get_eager_settings(x)) is None:
                return function(*arguments)
            tensors = [tensor for tensor in leading if tensor is not None]
            try:
                modes = settings, get_current_backend(), torch.is_grad_enabled()
                key = function, modes, x.shape, arguments[tensor_count:], tuple(map(type, leading))
                call_plan = _call_plans.find(key, tensors)
            except (RuntimeError, TypeError):  # A nested tensor has no shape, and a list has no hash.
                return function(*arguments)
            if call_plan:
                return call_plan(*arguments)
            has_plain_options = all(type(x) in _OPTION_TYPES for x in tree_leaves(arguments[tensor_count:]))
            if not has_plain_options or not are_plain_tensors(tensors) or launch_cache.get_disabled_reason():
                return function(*arguments)
            return _run_uncached(function, arguments, key, tensors)

        return call_function  # type: ignore[return-value]

    return decorate


def _run_uncached(function: Plan, arguments: tuple[Any, ...], key: Hashable, tensors: list[Tensor]) -> Any:
    """Return function(*arguments). Record the call, unless it is the first of its kind."""
    if not _seen_calls.find(key, tensors):
        result = function(*arguments)
        _seen_calls.add(key, tensors, function)
        return result
    result, call_plan = run_and_record(function, arguments)
    if call_plan:
        _call_plans.add(key, tensors, call_plan)
    return result
