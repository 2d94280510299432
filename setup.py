"""Builds the CUDA extension through CMakeLists.txt, if there is an nvcc. pyproject.toml holds the rest."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def find_nvcc() -> str | None:
    """Return the path of nvcc, or None. If CUDA_HOME is set, only that toolkit is searched."""
    if cuda_home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(cuda_home, "bin"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        prefix = Path(self.get_ext_fullpath(extension.name)).resolve().parent.parent
        parallel_options = ["--parallel", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        tool_options = [f"-DCMAKE_CUDA_COMPILER={NVCC}", f"-DPython_EXECUTABLE={sys.executable}"]
        # Use a new directory, or CMake's cache would hold paths in pip's previous, deleted, environment.
        with tempfile.TemporaryDirectory() as build_directory:
            subprocess.run(["cmake", "-G", "Ninja", "-B", build_directory, *tool_options], check=True)
            subprocess.run(["cmake", "--build", build_directory, *parallel_options], check=True)
            subprocess.run(["cmake", "--install", build_directory, "--prefix", prefix], check=True)


NVCC = find_nvcc()
if NVCC is None:
    print(
        "sinbasis: found no nvcc, so the CUDA extension is not built. The torch and Triton backends work. "
        "To build it, set CUDA_HOME to a CUDA toolkit and install again.",
        file=sys.stderr,
    )
setup(
    ext_modules=[Extension("sinbasis_kernels._cuda", [])] if NVCC else [], cmdclass={"build_ext": CMakeBuild}
)
