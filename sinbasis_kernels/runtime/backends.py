"""The user's choice of backend, and the versions of torch and Triton."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from types import ModuleType

BACKENDS = ("auto", "torch", "triton", "cuda")
NEWEST_TESTED_VERSIONS = {"torch": (2, 16), "triton": (3, 9)}


class BackendError(RuntimeError):
    """A forced backend doesn't support a call. The message names the stage and the reason.

    The default backend, "auto", never raises it: it runs such a call in torch.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.Sonic1d(2, 2, modes=2).double()
        >>> try:
        ...     with sk.backend("triton"):  # The kernels compute in float32 at most.
        ...         layer(torch.zeros(1, 2, 8, dtype=torch.float64))
        ... except sk.BackendError as error:
        ...     print(str(error).partition(":")[0])
        Triton can't run the stage 'in_mix'
    """


def _check_backend_name(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


_current_backend = _check_backend_name(os.environ.get("SINBASIS_BACKEND") or "auto", "SINBASIS_BACKEND")


def get_triton_version() -> str | None:
    """Import Triton and return its version, or None if it is not installed."""
    return importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None


def parse_version(version: str) -> tuple[int, int]:
    """Return the major and minor numbers of a version such as "2.11.0+cu130"."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def is_newer_than_tested(package: ModuleType) -> bool:
    """Return whether the private APIs of `package`, torch or triton, may differ from the tested ones."""
    return parse_version(package.__version__) > NEWEST_TESTED_VERSIONS[package.__name__]


def get_current_backend() -> str:
    return _current_backend


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the enclosed forward passes, and later their backward passes, on one backend.

    Like the flags in `torch.backends`, the setting belongs to the process, not to a thread. The environment
    variable `SINBASIS_BACKEND` sets the default.

    Args:
        name: "auto" uses torch on a CPU and, on a GPU, each stage's fastest implementation that passes
            validation. "torch" and "triton" force those. "cuda" forces the CUDA extension for SONIC's
            spectral core, and Triton for the rest. Forced kernels are not validated.

    Returns:
        A context manager that restores the previous backend on exit.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> with sk.backend("torch"):
        ...     sk.explain(sk.Sonic1d(2, 2, modes=2), torch.zeros(1, 2, 8)).route
        'torch'
    """
    global _current_backend
    previous, _current_backend = _current_backend, _check_backend_name(name, "backend")
    try:
        yield
    finally:
        _current_backend = previous
