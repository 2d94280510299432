"""The compiled CUDA extension, which is imported on first use."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from ..utils.torch_internals import get_raw_stream
from .backends import BackendError

BUILD_INSTRUCTIONS = "set CUDA_HOME to a CUDA toolkit, and install sinbasis again"


@functools.cache
def _import_extension() -> ModuleType | str:
    """Return the module, or the reason why it can't be imported."""
    try:
        return importlib.import_module("sinbasis_kernels._cuda")
    except ModuleNotFoundError:
        return f"this build has no CUDA extension; {BUILD_INSTRUCTIONS}"
    except ImportError as error:
        return f"the CUDA extension doesn't load ({error}); {BUILD_INSTRUCTIONS}"


def load_extension() -> ModuleType:
    if isinstance(module := _import_extension(), str):
        raise BackendError(module)
    return module


def get_device_index(x: Tensor) -> int:
    if not x.is_cuda or torch.version.hip:
        raise BackendError(f"the kernels need an NVIDIA GPU, and the input is on {x.device}")
    return x.get_device()


def get_stream_handle(x: Tensor) -> int:
    return get_raw_stream(x.get_device())
