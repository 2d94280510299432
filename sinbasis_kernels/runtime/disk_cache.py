"""The JSON files that hold measurements for later processes. Each is specific to a GPU and the software."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from ..utils.files import atomic_write, get_cache_directory
from . import launch_cache
from .assembler import describe_tensor_core_instructions
from .backends import get_triton_version

_PACKAGE_DIRECTORY = Path(__file__).parent.parent


@functools.cache
def _get_software_versions() -> tuple[str | None, ...]:
    """Return the versions of torch and Triton, and a digest of this package's code."""
    paths = sorted(path for path in _PACKAGE_DIRECTORY.rglob("*") if path.suffix in (".py", ".so", ".pyd"))
    source_digest = hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
    return torch.__version__, get_triton_version(), source_digest


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def get_entry_path(device: torch.device, key: tuple[str, ...]) -> Path:
    """Return the file of the measurements that `key` identifies, for the GPU model of `device`."""
    settings = describe_tensor_core_instructions(device), launch_cache.get_disabled_reason()
    description = repr((get_device_name(device), _get_software_versions(), settings, key))
    return get_cache_directory() / f"{hashlib.sha256(description.encode()).hexdigest()[:32]}.json"


def read_entry(path: Path) -> Any:
    """Return the file's value, or None if it is missing or not JSON."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_entry(path: Path, value: Any) -> str | None:
    """Write `value` atomically, because other ranks may be reading it. Return the error message, if any."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(value).encode())
    except OSError as error:
        return str(error)
    return None
