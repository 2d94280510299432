"""Tolerances, and torch's precision settings: autocast and the TF32 switches."""

import contextlib
import enum
from typing import Any

import torch
from torch import Tensor

# The largest ‖result − exact‖ / ‖exact‖ of an output, and of a gradient.
OUTPUT_TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-11}
GRADIENT_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float64: 1e-10}


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of arithmetic on x: float32 or wider."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def is_autocast_enabled(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def apply_autocast(x: Tensor) -> Tensor:
    """Return x in the dtype that autocast would give a convolution's input."""
    if is_autocast_enabled(x) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def disable_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return (
        torch.autocast(x.device.type, enabled=False) if is_autocast_enabled(x) else contextlib.nullcontext()
    )


class Tf32(enum.Flag):
    """Whether float32 products may round their operands to 11 bits."""

    OFF = 0
    ON = 1


# `fp32_precision` reflects both of torch's ways to set the switches; `allow_tf32` raises after the newer.
def get_matmul_tf32() -> Tf32:
    return Tf32.ON if torch.backends.cuda.matmul.fp32_precision == "tf32" else Tf32.OFF


def get_conv_tf32() -> Tf32:
    return Tf32.ON if torch.backends.cudnn.conv.fp32_precision == "tf32" else Tf32.OFF  # type: ignore[attr-defined]


def compute_relative_error(result: Tensor, expected: Tensor) -> float:
    """Return ‖result − expected‖ / ‖expected‖, or infinity if that is NaN."""
    expected = expected.to(get_compute_dtype(expected))
    difference = torch.dist(result.to(expected.dtype), expected)
    return 0.0 if difference == 0 else (difference / expected.norm()).nan_to_num(torch.inf, torch.inf).item()
