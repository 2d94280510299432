"""The CUDA extension's build, its machine code, and its kernels under the sanitizers."""

import importlib.machinery
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from ..harness import emulator
from ..harness.compare import DEVICE
from ..harness.emulator import ROOT, run_checked, run_command

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.skipif(DEVICE == "cuda", reason="compute-sanitizer runs instead on a GPU")
@pytest.mark.parametrize(
    ("variant", "runtime_library"), [("address", "libasan.so"), ("thread", "libtsan.so")]
)
def test_cuda_kernels_under_sanitizer_report_no_errors(variant, runtime_library):
    libraries = [
        run_checked("c++", f"-print-file-name={name}").strip() for name in (runtime_library, "libstdc++.so")
    ]
    preload = ["env", f"LD_PRELOAD={' '.join(libraries)}"]
    # Disable address-space layout randomization, which can map addresses that the sanitizers reserve.
    output = run_checked(
        "setarch", "-R", *preload, sys.executable, "-m", "pytest", "-qsx", "-p", "no:cacheprovider",
        "tests/sonic/test_cuda.py", "-k", "branches",
        SANITIZED_BUILD=str(emulator.build_emulator(variant)), ASAN_OPTIONS="detect_leaks=0",
        TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1", OMP_NUM_THREADS="1",
    )  # fmt: skip
    assert re.search(r"\b32 passed", output)


@pytest.fixture
def checkout(tmp_path):
    """Copy the files that a build needs to a temporary directory."""
    for name in ("csrc", "python", "sinbasis_kernels"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("CMakeLists.txt", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def build_wheel(checkout, **environment):
    """Return pip's output, and the wheel's path or None if the build failed."""
    options = "-v", "--no-deps", "--no-index", "--no-build-isolation", "-w", checkout / "dist"
    result = run_command(sys.executable, "-m", "pip", "wheel", *options, checkout, **environment)
    return result.stdout, next(checkout.glob("dist/*.whl"), None)


@needs_nvcc
@pytest.mark.slow
@pytest.mark.triton  # for its disassembler
def test_wheel_kernels_have_vectorized_accesses_and_no_spills(checkout, request):
    import triton

    archs = ["8.0", "8.9", "9.0", "10.0", "12.0"] if request.config.getoption("thorough") else ["9.0"]
    output, wheel_path = build_wheel(checkout, TORCH_CUDA_ARCH_LIST=" ".join(archs), MAX_JOBS="2")
    assert wheel_path, output[-8000:]
    stack_frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", output)
    assert stack_frames == [("0", "0")] * 5 * len(archs)

    module = f"sinbasis_kernels/_cuda{importlib.machinery.EXTENSION_SUFFIXES[0]}"
    binary = zipfile.ZipFile(wheel_path).extract(module, checkout / "site")
    tools = triton.knobs.nvidia
    subprocess.run([tools.cuobjdump.path, "-xelf", "all", binary], cwd=checkout, check=True)
    (cubin,) = checkout.glob("*sm_90.cubin")
    kernels = run_checked(tools.nvdisasm.path, "-c", cubin).split("\n.text.")[1:]
    assert len(kernels) == 5
    for sass in kernels:
        assert re.search(r"LDG\S*\.128", sass)
        assert re.search(r"STG\S*\.128", sass)

    if DEVICE == "cpu":  # The module imports without torch, and reports CUDA's error.
        script = (
            "import _cuda; _cuda.Plan("
            "device=0, size=[8], stride=[1], zero_padded=False, is_table=False, is_backward=False)"
        )
        module_directory = checkout / "site" / "sinbasis_kernels"
        result = run_command(sys.executable, "-c", script, PYTHONPATH=str(module_directory))
        assert "RuntimeError: CUDA failed to select the GPU" in result.stdout


def test_build_without_nvcc_succeeds_with_a_warning(checkout):
    output, wheel_path = build_wheel(checkout, CUDA_HOME=str(checkout))
    assert "found no nvcc, so the CUDA extension is not built" in output
    assert wheel_path.name.endswith("py3-none-any.whl")


@needs_nvcc
@pytest.mark.slow
def test_build_with_compile_error_fails(checkout):
    for name in ("plan.cu", "module.cpp"):
        (checkout / "csrc" / name).write_text("#error injected\n")
    output, wheel_path = build_wheel(checkout, TORCH_CUDA_ARCH_LIST="9.0")
    assert "#error injected" in output
    assert wheel_path is None


@pytest.mark.parametrize(
    ("arch_list", "installed_gpus", "expected"),
    [
        ("8.0;9.0+PTX", "8.6", "80-real;90-real;90-virtual"),
        ("9.0a 12.0", "", "90-real;120-real"),
        ("Ampere;Hopper", "", "80-real;86-real;86-virtual;90-real;90-virtual"),
        ("", "9.0 8.6 8.6", "86-real;90-real;90-virtual"),
        ("", "", "80-real;90-real;100-real;100-virtual"),
        ("", "13.0", "80-real;90-real;100-real;100-virtual"),
        ("sm_90", "", "got 'sm_90'"),
    ],
)
def test_select_architectures_prefers_arch_list_then_installed_gpus(
    tmp_path, arch_list, installed_gpus, expected
):
    mock_outputs = {"nvidia-smi": installed_gpus, "nvcc": "compute_80 compute_86 compute_100 compute_90"}
    for name, lines in mock_outputs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "select.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/csrc/cmake/architectures.cmake")\n'
        'select_architectures(architectures)\nmessage("${architectures}")\n'
    )
    result = run_command(
        "cmake", f"-DCMAKE_CUDA_COMPILER={tmp_path}/nvcc", "-P", script,
        TORCH_CUDA_ARCH_LIST=arch_list, PATH=f"{tmp_path}:{emulator.TOOL_PATH}",
    )  # fmt: skip
    output = " ".join(result.stdout.split())
    assert expected in output if result.returncode else output == expected
