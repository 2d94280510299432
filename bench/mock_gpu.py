"""Host time, compile time and machine code over a mock H100: `python -m bench.mock_gpu OUT.json`.

Launchers run and kernels compile, but nothing is executed. So the times are the host's and the compiler's.
"""

import argparse
import contextlib
import json
import os
import re
import tempfile
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

from tests.harness import mock_driver, dry_run  # first, to turn the interpreter off  # isort: skip

import torch
import triton

import sinbasis_kernels as sk
from sinbasis.models.sonicnet import SonicNet
from sinbasis.profiling import baselines, timing, validation
from sinbasis.profiling.catalogue import KINDS
from sinbasis.profiling.profile import count_minimum_bytes
from sinbasis.profiling.workloads import Workload
from sinbasis_kernels.runtime import autotune, fallback, launch_cache

FORWARD_AND_BACKWARD = "forward+backward"
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
# So small that a CPU's arithmetic takes no time, which leaves eager's calls
TINY_SHAPES = {
    "sonic": (1, 4, 2, 4),
    "sonic-1d": (1, 4, 2, 8),
    "sonic-3d": (1, 4, 2, 4),
    "sonic-block": (1, 4, 2, 4),
    "global-filter": (1, 2, 4),
    "sine": (1, 1, 4, 3, 1, 4),
    "tunable-sine": (1, 1, 4, 3, 1, 4),
    "sine-linear": (2, 4, 4),
    "sine-block": (2, 1, 4, 4),
    "sine-capsule": (2, 4, 2, 4, 4),
}
PARAMETER_KERNEL_NAMES = re.compile(
    "_(sum|gradient|statistics|squash|weight|norm_gradient|row_sums"
    "|shift|norm_affine|parameter_terms|(mode|channel)_moments|(scale|moment|mode|offset)_gradient)"
)


def measure_compile_seconds() -> dict[str, float]:
    """Return each model's seconds to compile into an empty cache. Call it before any other launch."""
    models = {
        **{
            name: Workload(f"{name}-model", (64, 1, 128)).build("meta", torch.float32)
            for name in ("sin-cnn", "sonic")
        },
        "sonicnet": (SonicNet(1, 3).to("meta"), torch.empty(2, 1, 40, 56, 40, device="meta")),
    }
    results = {}
    for name, (model, x) in models.items():
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
            driver = mock_driver.install_mock_driver(90)
            with sk.backend("triton"):
                results[name] = round(timeit.timeit(lambda m=model, x=x: m(x).sum().backward(), number=1), 1)
        for kernel, _, _ in driver.launch_records:
            kernel.device_caches.clear()  # or the next model would find some in memory
    return results


class _EmptyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.grads = results[1:]
        return results[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.grads


class _EmptyLayer(torch.nn.Module):
    """Returns stored tensors as the output and the gradients of `layer`: the cost of autograd alone."""

    def __init__(self, layer: torch.nn.Module, x: torch.Tensor) -> None:
        super().__init__()
        self.layer, self.parameter_list = layer, list(layer.parameters())
        self.results = [tensor.detach() for tensor in (layer(x), x, *self.parameter_list)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _EmptyFunction.apply(self.results, x, *self.parameter_list)


def measure_microseconds(modules: dict[str, torch.nn.Module], x: torch.Tensor) -> dict[str, int]:
    """Return the shortest forward plus backward time of each module, over interleaved rounds."""
    calls = {name: validation.make_pass(FORWARD_AND_BACKWARD, module, x) for name, module in modules.items()}
    clear_records = mock_driver.install_mock_driver(
        90
    ).launch_records.clear  # Their growth costs page faults.
    rounds = [
        {name: timeit.timeit(call, clear_records, number=5) / 5 for name, call in calls.items()}
        for _ in range(300)
    ]
    return {name: round(min(seconds[name] for seconds in rounds) * 1e6) for name in calls}


def measure_host_time(workload: Workload) -> dict[str, Any]:
    model, x = workload.build("cpu", torch.float32)
    driver, results = mock_driver.install_mock_driver(90), dict[str, Any](workload=workload.kind)
    with mock.patch.object(fallback, "LAUNCH_BOUND_ELEMENT_COUNT", 0):
        for name in validation.PASSES:
            call = validation.make_pass(name, model, x)
            for _ in range(3):  # The second call also launches to record and validate a plan.
                driver.launch_records.clear()
                call()
            results[name] = len(driver.launch_records)
        results |= measure_microseconds({"kernels": model, "empty": _EmptyLayer(model, x)}, x)
    launch_cache.clear_launch_plans()  # They were recorded with the other threshold.
    results |= measure_microseconds({"auto": model, "eager": baselines.make_eager_model(model)}, x)
    launch_cache.clear_launch_plans()
    return results


def measure_host_times() -> list[dict[str, Any]]:
    with (
        mock.patch.object(autotune, "is_on_gpu", lambda x: True),  # noqa: PT008, as a Mock would be timed too
        mock.patch.object(
            autotune, "_validate_and_benchmark", return_value=autotune.BackendSelection("triton", "")
        ),
        # No kernel runs, so results are uninitialized.
        mock.patch("sinbasis_kernels.runtime.validation.check_results"),
        torch.backends.mkldnn.flags(False, allow_tf32=None),  # Its set-up would count as eager's host time.
    ):
        return [measure_host_time(Workload(*pair)) for pair in TINY_SHAPES.items()]


def list_launches(kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> list[mock_driver.Launch]:
    return dry_run.compile_workload(90, kind, shape, dtype, "sine" in kind)


def summarize_machine_code() -> list[dict[str, Any]]:
    """Return each kernel's worst figures over the standard shapes, in both dtypes."""
    kernels: dict[str, list[mock_driver.Launch]] = {}
    program_counts_at_batch_two: dict[str, list[int]] = {}
    for kind in (kind for kind in KINDS if not kind.endswith("-model")):
        for shape in KINDS[kind].shapes:
            for launch in (each for dtype in DTYPES.values() for each in list_launches(kind, shape, dtype)):
                kernels.setdefault(launch.name, []).append(launch)
            for launch in list_launches(kind, (2, *shape[1:]), torch.bfloat16):
                program_counts_at_batch_two.setdefault(launch.name, []).append(launch.program_count)
    return [
        {
            "kernel": name,
            "binaries": len(binaries := {each.cubin: each for each in results}.values()),
            "hopper": sum(bool(each.count_instructions("HGMMA")) for each in binaries),
            "tensor_cores": sum(each.uses_tensor_cores for each in binaries),
            "wide_loads": sum(bool(each.count_instructions(r"LDG.*\.128")) for each in binaries),
            "registers": max(each.register_count for each in results),
            "spills": max(each.spill_bytes for each in results),
            "programs": min(each.program_count for each in results),
            "programs_at_two": sorted(program_counts_at_batch_two[name]),
        }
        for name, results in kernels.items()
        if not PARAMETER_KERNEL_NAMES.match(name)
    ]


def model_memory_traffic(workload: Workload) -> dict[str, Any]:
    """Return the modeled bytes, divided by the unavoidable bytes."""
    results: dict[str, Any] = {"workload": str(workload)}
    for name, dtype in DTYPES.items():
        model, x = workload.build("meta", dtype)
        for backend in ("triton", "torch"):
            with (
                sk.backend(backend),
                mock.patch.object(validation, "make_autocast", return_value=contextlib.nullcontext()),
            ):
                results[f"{backend} {name}"] = round(
                    sk.explain(model, x).moved / count_minimum_bytes(FORWARD_AND_BACKWARD, model, x), 2
                )
    return results


def model_spectral_traffic() -> list[dict[str, Any]]:
    kinds = [kind for kind in KINDS if kind.startswith(("sonic", "global")) and not kind.endswith("-model")]
    return [model_memory_traffic(Workload(kind, shape)) for kind in kinds for shape in KINDS[kind].shapes]


SECTIONS = {
    "first_steps": measure_compile_seconds,  # first, while no kernel is in memory
    "host": measure_host_times,
    "machine_code": summarize_machine_code,
    "traffic": model_spectral_traffic,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.mock_gpu")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="keep the file's other sections")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, Any] = json.loads(arguments.out.read_bytes()) if arguments.only else {}
    results |= {"hardware": timing.describe_hardware(torch.device("cpu")), "triton": triton.__version__}
    results |= {name: measure() for name, measure in SECTIONS.items() if name in (arguments.only or SECTIONS)}
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")
