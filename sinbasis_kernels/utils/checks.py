"""Host-side argument checks. Each error names the argument, the expected value and the actual one."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .precision import OUTPUT_TOLERANCE, is_autocast_enabled


def check_float(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.dtype not in OUTPUT_TOLERANCE:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64; got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}; got {value.device}")


def check_dtype_and_device(name: str, value: Any, x: Tensor) -> None:
    """Check the device and the dtype of a parameter that goes with the input x."""
    check_float(name, value, x.device)
    if value.dtype != x.dtype and value.dtype != torch.float32 and not is_autocast_enabled(x):
        raise TypeError(f"{name} must be float32 or have the input's dtype, {x.dtype}; got {value.dtype}")


def check_parameter(name: str, value: Any, x: Tensor, shape: Sequence[int | str], meaning: str = "") -> None:
    """Check dtype, device and shape. A string in `shape` matches any size above 0."""
    check_dtype_and_device(name, value, x)
    has_shape = value.ndim == len(shape)
    for n, expected_size in zip(value.shape, shape, strict=False):
        has_shape = has_shape and (n > 0 if type(expected_size) is str else n == expected_size)
    if not has_shape:
        expected = ", ".join(str(n) for n in shape) + "," * (len(shape) == 1)
        raise ValueError(f"{name} must have the shape ({expected}){meaning}; got {tuple(value.shape)}")


def ensure_batch_dim(x: Tensor, rank: int) -> Tensor:
    """Return x as (N, C, *size), with a batch axis of length 1 if it has none."""
    check_float("x", x)
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"x must have {rank + 2} axes (batch, channels and {rank} of size), "
            f"or {rank + 1} without the batch; got the shape {tuple(x.shape)}"
        )
    if any([n == 0 for n in x.shape[-rank - 1 :]]):
        raise ValueError(f"only the batch of x may be empty; got the shape {tuple(x.shape)}")
    return x if x.ndim == rank + 2 else x.unsqueeze(0)


def check_integer(name: str, value: Any, minimum: int = 1) -> int:
    if not isinstance(value, (int, torch.SymInt, numbers.Integral)) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")
    return int(value)


def to_int_tuple(name: str, value: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """Return an integer for each of `rank` axes, given one integer or one for each axis."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one number or {rank}; got {value!r}")
    return tuple([check_integer(name, n, minimum) for n in values]) * (rank // len(values))


def check_choice[Choice](name: str, value: Choice, choices: Sequence[Any]) -> Choice:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return value
