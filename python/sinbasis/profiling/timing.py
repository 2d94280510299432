"""Measuring time, memory and memory bandwidth."""

import functools
import itertools
import math
import os
import statistics
import time
from typing import NamedTuple

import torch

from sinbasis_kernels.runtime.graph_timing import Call as Call
from sinbasis_kernels.runtime.graph_timing import capture_graph as capture_graph


class Timing(NamedTuple):
    median_ms: float
    spread_ms: float  # the interquartile range


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", "a CPU")
    return f"{thread_count} thread{'s' * (thread_count > 1)} of {cpu_name}"


def measure_seconds_per_call(call: Call, device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def measure_interleaved[Key](calls: dict[Key, Call], device: torch.device, rounds: int) -> dict[Key, Timing]:
    """Time the calls in turn, so that a drift in the machine's speed affects all of them equally."""
    repeats = {}
    for key, call in calls.items():
        call()
        repeats[key] = math.ceil(0.01 / measure_seconds_per_call(call, device))  # blocks of 10 ms or more
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            samples[key].append(1e3 * measure_seconds_per_call(call, device, repeats[key]))
    quartiles = {
        key: statistics.quantiles(values, n=4, method="inclusive") for key, values in samples.items()
    }
    return {key: Timing(median, high - low) for key, (low, median, high) in quartiles.items()}


def measure_peak_bytes(call: Call, device: torch.device) -> int:
    """Return the peak memory of the tensors that `call` allocates."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(
        itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), default=0
    )


@functools.cache
def measure_bandwidth(device: torch.device) -> float:
    """Return the bytes read plus written per second, in a copy that is far larger than any cache."""
    source = torch.ones(1 << 26, device=device)
    target = torch.zeros_like(source)
    seconds = min(measure_seconds_per_call(lambda: target.copy_(source), device, 3) for _ in range(3))
    return 2 * source.nbytes / seconds
