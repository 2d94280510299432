"""The compilation worker's functions, which run real layers on meta tensors with the mock driver."""

import collections
import functools
import os
import threading
import warnings
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when a kernel is defined.

import torch
import triton
import triton.language as tl

import sinbasis_kernels as sk
from sinbasis.profiling.workloads import Workload
from sinbasis_kernels.runtime import backends
from sinbasis_kernels.runtime.assembler import find_assembler
from sinbasis_kernels.runtime.registration import OP_IMPLEMENTATIONS
from sinbasis_kernels.triton_utils import launch
from sinbasis_kernels.triton_utils.compilation import compile_in_parallel

from . import mock_driver, tuning_cases

# Meta tensors normally dispatch to an op's fake implementation. Dispatch them to the real one, so that its
# launchers run without allocating memory.
for name, function in OP_IMPLEMENTATIONS.items():
    torch.library.register_fake(f"sinbasis::{name}", function, allow_override=True)


def select_hopper_ptxas(path):
    """Use the ptxas at `path`. Call this before the first compilation, because Triton caches its version."""
    if path:
        os.environ[find_assembler().path_variable] = path


def _record_launches(arch, layer, x):
    driver = mock_driver.install_mock_driver(arch)
    with sk.backend("triton"), warnings.catch_warnings(action="error", category=UserWarning):
        y = layer(x)
        y.backward(torch.empty_like(y))
    return driver.get_launches()


def compile_workload(arch, kind, shape, dtype, channels_last):
    """Return the launches of a benchmark workload's forward and backward passes."""
    return _record_launches(arch, *Workload(kind, shape).build("meta", dtype, channels_last))


def compile_layer(arch, class_name, args, kwargs, shape, dtype):
    """Return the forward and backward launches of a layer, for an input of `shape` and `dtype`."""
    x = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
    return _record_launches(arch, getattr(sk, class_name)(*args, **kwargs, device="meta"), x)


def _launch_candidates(arch, layer, x, omitted_pattern=None):
    """Return, by stage and configuration, each Triton candidate's launch count, or why it failed."""
    driver, results = mock_driver.install_mock_driver(arch), {}
    for call in tuning_cases.compile_stage_calls(layer, x, omitted_pattern):
        for candidate in (*call.candidates, *call.failures):
            if candidate.backend == "triton":
                driver.launch_records.clear()
                key = call.stage.name, candidate.config.describe()
                try:
                    call.run_candidate(candidate)
                    results[key] = call.failures.get(candidate) or len(driver.launch_records)
                except triton.OutOfResources as error:
                    results[key] = f"OutOfResources: {error}"
    return results


def launch_case_candidates(arch, name, dtype, omitted_pattern):
    """Compile and launch what `sk.autotune` offers for one of `TUNING_CASES`."""
    return _launch_candidates(arch, *tuning_cases.build_case(name, "meta", dtype), omitted_pattern)


def launch_workload_candidates(arch, kind, shape, dtype):
    """Compile and launch what `sk.autotune` offers for a benchmark workload."""
    return _launch_candidates(arch, *Workload(kind, shape).build("meta", dtype))


def count_core_programs(arch, shape):
    """Return, by configuration, the program count of each launch of the spectral core. Compile nothing."""
    mock_driver.install_mock_driver(arch)
    layer, x = (
        sk.Sonic2d(shape[1], shape[1], depthwise=True, device="meta"),
        torch.empty(shape, device="meta"),
    )
    program_counts = collections.defaultdict(list)
    with mock.patch.object(triton.JITFunction, "warmup"):
        for call in tuning_cases.compile_stage_calls(layer, x.bfloat16()):
            for candidate in [each for each in call.candidates if each.backend == "triton"]:
                (dry_run,) = compile_in_parallel([functools.partial(call.run_candidate, candidate)])
                program_counts[candidate.config.describe()] += [
                    each.program_count
                    for each in dry_run.launches
                    if each.name.startswith(("_plane", "_axis"))
                ]
    return program_counts


@launch.Kernel
@triton.jit
def _fill_kernel(x_ptr, SIZE: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, SIZE), 1)


def compile_valid_and_invalid_kernel(arch):
    """Return the threads that compiled two kernels, the launch counts, and the invalid kernel's error."""
    driver, x, threads = mock_driver.install_mock_driver(arch), torch.empty(4, device="meta"), []
    calls = [functools.partial(lambda size: _fill_kernel[(1,)](x, SIZE=size), size) for size in (3, 4)]
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread().name)
        compile_in_parallel(calls)
        launch_counts = [len(driver.launch_records)]
        calls[1]()
        try:
            calls[0]()
        except triton.CompilationError as error:
            return threads, [*launch_counts, len(driver.launch_records)], str(error)


@triton.jit
def _foreign_kernel(matrix_ptr):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    matrix = tl.load(matrix_ptr + offsets)
    tl.store(matrix_ptr + offsets, tl.dot(matrix, matrix))


def launch_layer_and_foreign_kernel(arch):
    """Return the launches of a forward pass, followed by that of a kernel from outside the package."""
    driver = mock_driver.install_mock_driver(arch)
    x = torch.empty(2, 64, 64, 64, dtype=torch.float16, device="meta")
    with sk.backend("triton"):
        sk.Sonic2d(64, 64, device="meta")(x)
    _foreign_kernel[(1,)](x)
    return driver.get_launches()


def count_replayed_launches_without_hooks(arch):
    """Count the launches of a cached launch plan while Triton's launch hooks are None."""
    driver, layer = mock_driver.install_mock_driver(arch), sk.Sonic2d(2, 2, depthwise=True)
    with sk.backend("triton"), triton.knobs.runtime.scope():
        triton.knobs.runtime.launch_enter_hook = triton.knobs.runtime.launch_exit_hook = None
        for _ in range(2):
            layer(torch.empty(2, 2, 8, 8))
        driver.launch_records.clear()
        layer(torch.empty(2, 2, 8, 8))
    return len(driver.launch_records)


def launch_directly_and_from_plan_on_newer_triton(arch):
    """Return the launches of a first and of a third call, with the private launcher removed."""
    driver, layer = mock_driver.install_mock_driver(arch), sk.Sonic2d(2, 2, depthwise=True)
    with (
        sk.backend("triton"),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
        mock.patch.dict(backends.NEWEST_TESTED_VERSIONS, triton=(3, 0)),
        mock.patch.object(launch, "make_binary_launcher", None),
    ):
        for _ in range(3):
            layer(torch.empty(1, 2, 64, 64, dtype=torch.float16))
    launches = driver.get_launches()
    return launches[0], launches[-1]


def count_binaries_for_widths(arch, widths):
    """Count the distinct binaries that one layer compiles for inputs of all `widths`."""
    driver, layer = mock_driver.install_mock_driver(arch), sk.Sonic2d(2, 2, modes=2, device="meta")
    with sk.backend("triton"):
        for batch_size, width in enumerate(widths, 1):
            layer(torch.empty(batch_size, 2, 8, width, dtype=torch.float16, device="meta"))
    return len({binary_hash for _, binary_hash, _ in driver.launch_records})
