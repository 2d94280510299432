"""What a worker process does with one case. Layers run forward plus backward, and models a training step."""

import contextlib
import copy
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis.profiling import timing, validation
from sinbasis.profiling.profile import count_minimum_bytes
from sinbasis.profiling.tune_command import tune_workload
from sinbasis_kernels.runtime.backends import BACKENDS

from .cases import DEVICE, Case
from .records import Record

FORWARD_AND_BACKWARD = validation.PASSES[1]
ROUND_COUNT = 5
PROFILED_CALL_COUNT = 5


def _make_training_step(model: nn.Module, x: Tensor) -> timing.Call:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=x.is_cuda)
    logits = validation.make_pass("forward", model, x)()[0]
    labels = torch.randint_like(logits[:, 0], logits.shape[1], dtype=torch.int64)

    def run_step() -> None:
        with validation.make_autocast(x):
            loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def _make_call(case: Case, name: str, model: nn.Module, x: Tensor, check: bool) -> timing.Call:
    """Return the call of a backend or a baseline, after its float64 check if `check` is true."""
    contender, backend = ("sinbasis", name) if name in BACKENDS else (name, "auto")
    with sk.backend(backend):
        module = validation.build_contender(contender, copy.deepcopy(model), x)
        if check:
            validation.check_contender(contender, module, module if contender == "sinbasis" else model, x)
        x = validation.prepare_input(contender, x)
        call = (
            _make_training_step(module, x)
            if case.is_model
            else validation.make_pass(FORWARD_AND_BACKWARD, module, x)
        )

    def call_on_backend() -> None:
        with sk.backend(backend):
            call()

    for _ in range(3):  # The third call is the first that only replays.
        call_on_backend()
    return call_on_backend


@contextlib.contextmanager
def _record_failure(result: Record) -> Iterator[None]:
    """Store an error in `result`. A CUDA error is raised again, since it invalidates the process."""
    try:
        yield
    except sk.BackendError as error:
        result["unsupported"] = str(error)
    except Exception as error:
        torch.get_device_module(DEVICE).synchronize()
        result["failure"] = f"{type(error).__name__}: {error}"[:500]


def _list_backends(case: Case) -> list[str]:
    """The "cuda" backend differs from "triton" only in SONIC's spectral core."""
    return [name for name in BACKENDS if name != "cuda" or "sin" not in case.workload.kind]


def _list_compiled_baselines(case: Case) -> list[str]:
    return ["compiled", *["nnunet-compiled"] * case.is_sonicnet]


def _time_contenders(case: Case, names: list[str], checked_names: list[str]) -> Record:
    torch.backends.cudnn.benchmark = True
    model, x = case.build()
    results: dict[str, Record] = {name: {} for name in names}
    calls, graphs = {}, {}
    for name, result in results.items():
        with _record_failure(result):
            calls[name] = _make_call(case, name, model, x, check=name in checked_names)
            result["peak_bytes"] = timing.measure_peak_bytes(calls[name], DEVICE)
    for name, result_timing in timing.measure_interleaved(calls, DEVICE, ROUND_COUNT).items():
        results[name]["wall_ms"], results[name]["wall_spread_ms"] = result_timing
    for name, call in calls.items() if x.is_cuda else ():
        with _record_failure(results[name]):
            graphs[name] = timing.capture_graph(call)
    for name, result_timing in timing.measure_interleaved(graphs, DEVICE, ROUND_COUNT).items():
        results[name]["graph_ms"], results[name]["graph_spread_ms"] = result_timing
    if "auto" in calls:
        with validation.make_autocast(x):
            results["auto"]["route"] = sk.explain(model, x).route
        results["auto"]["floor_ms"] = (
            1e3 * count_minimum_bytes(FORWARD_AND_BACKWARD, model, x) / timing.measure_bandwidth(DEVICE)
        )
    return results


def time_backends(case: Case) -> Record:
    """Time each backend beside eager PyTorch and the plain layer. Kernels are checked first."""
    backends = ["auto"] if case.is_model else _list_backends(case)
    baselines = ["eager", "plain", *["nnunet"] * case.is_sonicnet]
    return _time_contenders(case, backends + baselines, [name for name in backends if name != "torch"])


def time_compiled(case: Case) -> Record:
    """Time the eager formula and, for SonicNet, nnU-Net's network under `torch.compile`."""
    return _time_contenders(case, _list_compiled_baselines(case), [])


def time_kernels(case: Case) -> Record:
    """Return, for each backend with kernels, the name and median microseconds of each launch, in order."""
    model, x = case.build()
    results: Record = {}
    for name in (
        ["auto"] if case.is_model else [name for name in _list_backends(case) if name in ("triton", "cuda")]
    ):
        with _record_failure(results.setdefault(name, {})):
            results[name]["kernels"] = profile_launches(_make_call(case, name, model, x, check=False))
    return results


def profile_launches(call: timing.Call) -> list[tuple[str, float]]:
    activity = getattr(torch.profiler.ProfilerActivity, DEVICE.type.upper())
    with torch.profiler.profile(activities=[activity]) as profiler:
        for _ in range(PROFILED_CALL_COUNT):
            call()
        torch.get_device_module(DEVICE).synchronize()
    events = sorted(
        (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA),
        key=lambda event: event.time_range.start,
    )
    launch_count, remainder = divmod(len(events), PROFILED_CALL_COUNT)
    if remainder:
        raise RuntimeError(f"the profiler recorded {len(events)} launches in {PROFILED_CALL_COUNT} calls")
    return [
        (event.name[:100], round(statistics.median(e.device_time for e in events[index::launch_count]), 1))
        for index, event in enumerate(events[:launch_count])
    ]


def tune_stages(case: Case) -> Record:
    """Run `sk.autotune`, and return each stage's device time before and after, and the overall gain."""
    torch.backends.cudnn.benchmark = True
    result: Record = {}
    with _record_failure(result):
        report = tune_workload(case.workload, DEVICE.type, case.dtype, case.channels_last)
        print(f"{case}\n{report}")
        result |= {"gain": report.gain, "stages": [row._asdict() for row in report.stages]}
    return {"tuned": result}


def _fill_caches(case: Case, names: list[str]) -> Record:
    results: Record = {name: {} for name in names}
    for name, result in results.items():
        with _record_failure(result):
            _make_call(case, name, *case.build(), check=False)
    return results


MEASUREMENTS: dict[str, Callable[[Case], Record]] = {
    "compile-triton": lambda case: _fill_caches(case, ["triton"]),
    "compile-inductor": lambda case: _fill_caches(case, _list_compiled_baselines(case)),
    "backends": time_backends,
    "tuning": tune_stages,
    "kernels": time_kernels,
    "compiled": time_compiled,
}


def run_measurement(measurement: str, case: Case) -> Record:
    try:
        return MEASUREMENTS[measurement](case)
    finally:
        torch.cuda.empty_cache()  # Other workers share the GPU.
