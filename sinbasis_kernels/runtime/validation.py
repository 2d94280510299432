"""Comparing two implementations of one function on random inputs, as "auto" does before it uses one."""

import itertools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..utils.precision import GRADIENT_TOLERANCE, Tf32, compute_relative_error
from ..utils.torch_internals import tree_leaves, tree_map_only

MAX_INDEX_MISMATCH = 0.05

_warned: set[str] = set()


def warn_once(subject: str, cause: str, consequence: str) -> None:
    """Warn, unless `subject` or `cause` has been in an earlier warning."""
    if _warned.isdisjoint((subject, cause)):
        _warned.update((subject, cause))
        warnings.warn(f"{consequence} {cause}", RuntimeWarning, stacklevel=2)


def make_random_inputs(arguments: tuple[Any, ...], seed: int = 0) -> tuple[Any, ...]:
    """Return `arguments` with random values. The caller's may be zeros, which hide a fault, or NaN."""

    def randomize(x: Tensor) -> Tensor:
        if not x.is_floating_point():  # Indices must stay valid.
            return x
        generator = torch.Generator(x.device).manual_seed(next(seeds))
        if x.ndim > 2:
            return torch.empty_like(x).normal_(generator=generator)
        return torch.empty_like(x).uniform_(0.25, 1.25, generator=generator)  # valid as damping or spacing

    seeds = itertools.count(seed << 16)
    return tree_map_only(Tensor, randomize, arguments)


def check_results(results: Any, expected: Any, inputs: Any, is_discontinuous: bool = False) -> None:
    """Raise ArithmeticError unless `results` match `expected` to the gradient bound of the dtypes in use."""
    inputs = tree_leaves(inputs)
    pairs = [
        pair for pair in zip(tree_leaves(results), tree_leaves(expected), strict=True) if pair[1] is not None
    ]
    # Rounding changes the argmax of a few pooling windows. A faulty kernel changes many.
    mismatches = [(a != b).float().mean().item() for a, b in pairs if not b.is_floating_point()]
    if max(mismatches, default=0) > MAX_INDEX_MISMATCH:
        raise ArithmeticError(f"{max(mismatches):.0%} of its indices differ from the reference")
    pairs = [pair for pair in pairs if pair[1].is_floating_point()]
    dtypes = {
        x.dtype for x in (*inputs, *tree_leaves(expected)) if isinstance(x, Tensor) and x.is_floating_point()
    }
    if is_discontinuous or any(x is Tf32.ON for x in inputs):
        dtypes.add(torch.float16)  # It has TF32's precision, and its tolerance allows a few flipped elements.
    tolerance = max(GRADIENT_TOLERANCE[dtype] for dtype in dtypes)
    error = max(compute_relative_error(*pair) for pair in pairs)
    if error > tolerance:
        raise ArithmeticError(
            f"its result is {error:.1e} from the reference, and the tolerance is {tolerance:.0e}"
        )
