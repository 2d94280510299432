"""An emulator of the CUDA extension: the same sources, built for host threads."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from sinbasis_kernels.runtime import extension

from .compare import DEVICE

ROOT = Path(__file__).parent.parent.parent
H100, GPU_WITH_99_KB, GPU_WITH_12_KB = range(3)  # the device indices in cuda_on_cpu/cuda_runtime.h
# A PATH that has the virtual environment's cmake and ninja.
TOOL_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def run_command(*command, **environment):
    """Run `command` in the repository root with extra environment variables, merging stderr into stdout."""
    return subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | {"PATH": TOOL_PATH} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_checked(*command, **environment):
    """Call `run_command`, assert that the command succeeds, and return its output."""
    result = run_command(*command, **environment)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def build_emulator(variant):
    """Build the variant "uninstrumented", "address" or "thread", and return the path of its module."""
    build_directory = ROOT / "build" / f"cuda_on_cpu-{Path(sys.prefix).name}"
    build_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(build_directory / "lock"):
        if not (build_directory / "build.ninja").exists():
            directories = "-S", Path(__file__).with_name("cuda_on_cpu"), "-B", build_directory
            run_checked("cmake", "-G", "Ninja", *directories, f"-DPython_EXECUTABLE={sys.executable}")
        run_checked("cmake", "--build", build_directory, "--target", variant)
    return build_directory / f"{variant}.so"


@functools.cache
def load_emulator():
    """Import the module at the path $SANITIZED_BUILD if that is set, and otherwise the uninstrumented one."""
    path = os.environ.get("SANITIZED_BUILD") or build_emulator("uninstrumented")
    spec = importlib.util.spec_from_file_location("_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def install_emulator(monkeypatch, device_index=H100):
    """Replace the CUDA extension with the emulator. If there is a GPU, keep the real extension."""
    if DEVICE == "cuda":
        pytest.importorskip("sinbasis_kernels._cuda")
        return
    monkeypatch.setattr(extension, "load_extension", load_emulator)
    monkeypatch.setattr(extension, "get_device_index", lambda x: device_index)
    monkeypatch.setattr(extension, "get_stream_handle", lambda x: 0)
