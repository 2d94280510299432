"""Device selection for the `--device` option, and GPU memory."""

import gc

import torch

from .. import InputError


def choose_device(requested_device: str | None) -> str:
    """Return `requested_device` or, if it is None, "cuda" when a GPU is available and "cpu" otherwise."""
    if requested_device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device is cuda, and torch finds no GPU")
    return requested_device or ("cuda" if torch.cuda.is_available() else "cpu")


def release_unused_memory() -> None:
    """Return to the driver the GPU memory that only reference cycles or torch's cache hold."""
    gc.collect()
    torch.cuda.empty_cache()


def measure_free_memory(device: torch.device) -> int:
    """Return the number of bytes that can still be allocated on the GPU `device`."""
    release_unused_memory()
    return torch.cuda.mem_get_info(device)[0]
