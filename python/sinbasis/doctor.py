"""`sinbasis doctor`: what is installed, and which backends give correct results."""

import platform

import torch
from torch import nn

import sinbasis_kernels as sk
from sinbasis_kernels.runtime import extension, launch_cache
from sinbasis_kernels.runtime.assembler import describe_tensor_core_instructions
from sinbasis_kernels.runtime.backends import get_triton_version

from .profiling import validation


def _run_self_test(backend: str, device: str) -> float:
    """Return the largest error of an output. Raise if that, or a gradient's, exceeds its tolerance."""
    torch.manual_seed(0)
    layers: list[nn.Module] = [sk.Sonic2d(4, 4, modes=2), sk.SinConv2d(4, 4, 3, tunable=True)]
    x = torch.randn(2, 4, 28, 30, device=device, requires_grad=True)
    with sk.backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return max(
            validation.check_contender("sinbasis", layer.to(device), layer, x) or 0 for layer in layers
        )


def _list_missing_requirements(backend: str, has_gpu: bool) -> list[str]:
    """Return what `backend` lacks, each with instructions for getting it."""
    if backend == "torch":
        return []
    requirements = []
    if backend == "cuda":
        try:
            extension.load_extension()
        except sk.BackendError as error:
            requirements.append(str(error))
    if get_triton_version() is None:
        requirements.append("Triton is not installed; it comes with torch's CUDA builds for Linux")
    if not has_gpu and torch.version.cuda is None:
        requirements.append("this torch has no CUDA; install one of its CUDA builds")
    elif not has_gpu:
        requirements.append(
            "torch finds no GPU; it takes an NVIDIA GPU and driver, and CUDA_VISIBLE_DEVICES to list it"
        )
    return requirements


def run_doctor() -> int:
    """Print the report, and return 1 if a backend has all its requirements and still fails."""
    has_gpu = torch.cuda.is_available()
    print(f"sinbasis {sk.__version__}, Python {platform.python_version()}")
    print(f"torch {torch.__version__}, Triton {get_triton_version() or 'none'}")
    for index in range(torch.cuda.device_count() if has_gpu else 0):
        properties = torch.cuda.get_device_properties(index)
        print(
            f"GPU: {properties.name}, capability {properties.major}.{properties.minor}, "
            f"{properties.total_memory / 2**30:.0f} GiB"
        )
        if instructions := describe_tensor_core_instructions(torch.device("cuda", index)):
            print(f"  {instructions}")
    if not has_gpu:
        print("GPU: none")
    reason = launch_cache.get_disabled_reason()
    print(f"Launch replay: off, because {reason}" if reason else "Launch replay: on")
    has_failure = False
    for backend in ("torch", "triton", "cuda"):
        if requirements := _list_missing_requirements(backend, has_gpu):
            status = "missing" + "".join(f"\n  - {requirement}" for requirement in requirements)
        else:
            try:
                max_error = _run_self_test(backend, "cuda" if has_gpu else "cpu")
                status = f"works, with a float32 error of {max_error:.0e}"
            except sk.BackendError as error:
                status = f"missing\n  - {error}"
            except Exception as error:  # Compilers and drivers raise any type.
                status, has_failure = f"FAILS: {type(error).__name__}: {error}", True
        print(f"{backend}: {status}")
    return int(has_failure)
