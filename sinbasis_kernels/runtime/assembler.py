"""Whether Triton kernels use `wgmma` on compute capability 9.0. The version of Triton's ptxas decides it.

Before CUDA 13.3, ptxas can reuse an input register that an asynchronous `wgmma` has not read yet. The
result can be right on one launch and wrong on the next, so no run-time check detects it reliably:
https://github.com/triton-lang/triton/pull/11781
"""

import os
from typing import NamedTuple

import torch

from .backends import get_triton_version, parse_version

HOPPER_ARCH = 90
MIN_WGMMA_PTXAS_VERSION = (13, 3)


class Assembler(NamedTuple):
    """The ptxas that Triton runs for compute capability 9.0."""

    version: str
    path_variable: str  # the environment variable that selects another ptxas


def find_assembler() -> Assembler | None:
    """Return None if the installed Triton doesn't expose its ptxas as Triton 3.6 to 3.9 do."""
    try:
        import triton
        from triton.backends.nvidia.compiler import get_ptxas

        is_legacy = parse_version(triton.__version__) < (3, 9)
        variable = "TRITON_PTXAS_PATH" if is_legacy else "TRITON_PTXAS_BLACKWELL_PATH"
        return Assembler(get_ptxas(HOPPER_ARCH).version, variable)
    except (ImportError, AttributeError, TypeError):
        return None


def get_wgmma_disabled_reason() -> str | None:
    """Return why kernels for compute capability 9.0 use `mma.sync`, or None if they use `wgmma`."""
    if os.environ.get("DISABLE_MMA_V3", "").lower() in ("1", "on", "true"):  # as Triton parses it
        return "DISABLE_MMA_V3 is set; unset it for wgmma"
    if (assembler := find_assembler()) is None:
        return "the version of Triton's ptxas is unknown; install Triton 3.9 for wgmma"
    if parse_version(assembler.version) < MIN_WGMMA_PTXAS_VERSION:
        return (
            f"ptxas {assembler.version} miscompiles wgmma. For the faster wgmma kernels, use the ptxas of "
            f"Triton 3.9, or set {assembler.path_variable} to a ptxas of CUDA 13.3 or later"
        )
    return None


def describe_tensor_core_instructions(device: torch.device) -> str | None:
    """Return the instruction that Triton kernels use on `device` and why, or None if it is not Hopper."""
    if (
        device.type != "cuda"
        or torch.cuda.get_device_capability(device) != (9, 0)
        or not get_triton_version()
    ):
        return None
    if reason := get_wgmma_disabled_reason():
        return f"Triton kernels use mma.sync: {reason}"
    assembler = find_assembler()
    assert assembler is not None
    return f"Triton kernels use wgmma, assembled by ptxas {assembler.version}"
