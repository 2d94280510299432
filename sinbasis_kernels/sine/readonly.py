"""A tensor subclass that rejects in-place writes, which would have no effect on a computed weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..utils.torch_internals import disable_subclass_torch_function, shares_memory, tree_leaves, tree_map_only

WRITE_ERROR_MESSAGE = (
    "a sine layer's weight is computed from raw_weight, and is read-only. "
    "Write to raw_weight, or fold the layer first, with sinbasis_kernels.fold"
)
_ARITHMETIC_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")
_MUTATING_METHODS = {"__setitem__", "__set__", *(f"__i{operator}__" for operator in _ARITHMETIC_OPERATORS)}


class ReadOnlyTensor(Tensor):
    """A tensor that raises `RuntimeError` on an in-place write.

    Its views, such as `.data` or a slice, are read-only too. Other results are ordinary tensors.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_in_place = (
            name in _MUTATING_METHODS
            or (name.endswith("_") and not name.endswith("__"))
            or kwargs.get("inplace")
        )
        # `torch.nn.init` passes the tensor that it modifies by keyword.
        targets = [kwargs.get("out"), (args[0] if args else kwargs.get("tensor")) if is_in_place else None]
        if any(isinstance(target, cls) for target in tree_leaves(targets)):
            raise RuntimeError(WRITE_ERROR_MESSAGE)
        with disable_subclass_torch_function():
            result = func(*args, **kwargs)
            if not args or not isinstance(args[0], cls):
                return result
            return tree_map_only(
                Tensor,
                lambda output: make_read_only(output) if shares_memory(output, args[0]) else output,
                result,
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def make_read_only(x: Tensor) -> Tensor:
    """Return a read-only view of `x`, or `x` itself under `torch.compile`."""
    return x if torch.compiler.is_compiling() else x.as_subclass(ReadOnlyTensor)
