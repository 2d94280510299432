"""How "auto" selects a stage's implementation on a GPU: the fastest of those that pass validation.

One autotuning run covers a shape bucket. Every process repeats the validation, because the compiler or
the driver may have changed. The timings are cached on disk, in one file for each bucket.
"""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import disk_cache, launch_cache
from .backends import BackendError
from .cache_keys import CallKey, get_shape_bucket, make_call_key
from .tuned_selections import BackendSelection
from .validation import check_results, make_random_inputs, warn_once

Implementation = Callable[..., Any]
DISPLAY_NAMES = {"torch": "torch", "triton": "Triton", "cuda": "CUDA"}
MAX_CACHED_CALLS = 4096
TIMED_CALL_COUNT = 9

# The lookup by exact shapes costs less host time than computing the bucket.
_selections_by_call: dict[CallKey, BackendSelection] = {}
_selections_by_bucket: dict[tuple[Any, ...], BackendSelection] = {}


def is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def get_cached_selection(
    name: str, device: torch.device, arguments: tuple[Any, ...]
) -> BackendSelection | None:
    """Return the selection for exactly these shapes, if there is one."""
    return _selections_by_call.get(make_call_key(name, device, arguments))


def cache_selection(
    name: str, device: torch.device, arguments: tuple[Any, ...], selection: BackendSelection
) -> None:
    """Make `get_cached_selection` return `selection` for exactly these shapes."""
    if len(_selections_by_call) >= MAX_CACHED_CALLS:
        _selections_by_call.clear()
    _selections_by_call[make_call_key(name, device, arguments)] = selection


def clear_cached_selections() -> None:
    """Make every call look its selection up again, so that it finds a newly tuned one."""
    _selections_by_call.clear()
    launch_cache.clear_launch_plans()


def select_backend(
    name: str,
    implementations: dict[str, Implementation],
    arguments: tuple[Any, ...],
    *,
    reference_tensor: Tensor,
    activation_count: int,
    variant: str,
    is_discontinuous: bool,
) -> BackendSelection | None:
    """Return the selection for the arguments' shape bucket, after autotuning if the bucket is new.

    Return None if the bucket is new and a CUDA graph is being captured, because validation synchronizes.

    Args:
        name: Identifies the stage in cache keys and warnings.
        implementations: The stage's implementations by backend, including "torch".
        arguments: The arguments of one call. Their values are not used.
        reference_tensor: Gives the device and the dtype.
        activation_count: The number of leading arguments whose sizes are rounded to a bucket.
        variant: Anything else that separates buckets.
        is_discontinuous: Whether a rounding error can flip an element of the result, as at a ReLU.
    """
    device, is_deterministic = reference_tensor.device, torch.are_deterministic_algorithms_enabled()
    bucket = name, variant, get_shape_bucket(arguments, activation_count)
    key = bucket, device, is_deterministic
    if key not in _selections_by_bucket:
        if reference_tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        timings_path = None if is_deterministic else disk_cache.get_entry_path(device, bucket)
        _selections_by_bucket[key] = _validate_and_benchmark(
            name, implementations, arguments, reference_tensor.dtype, is_discontinuous, timings_path
        )
    return _selections_by_bucket[key]


def _validate_and_benchmark(
    name: str,
    implementations: dict[str, Implementation],
    arguments: tuple[Any, ...],
    dtype: torch.dtype,
    is_discontinuous: bool,
    timings_path: Path | None,
) -> BackendSelection:
    """Validate the kernels that could be fastest, and time those that `timings_path` lacks.

    With no `timings_path`, nothing is timed, and the first valid kernel is selected.
    """
    cached_seconds = _read_timings(timings_path) if timings_path else {}
    seconds = {"torch": cached_seconds["torch"]} if cached_seconds else {}  # of the backends not excluded
    get_inputs = functools.cache(lambda: make_random_inputs(arguments))
    notes = []
    # CUDA's FFT suits float32, and Triton's matrix DFT suits half precision.
    preference = ("cuda", "triton") if dtype == torch.float32 else ("triton", "cuda")
    candidates = [backend for backend in preference if backend in implementations]
    for backend in sorted(candidates, key=lambda backend: cached_seconds.get(backend, 0)):
        if backend in cached_seconds and cached_seconds[backend] >= min(seconds.values()):
            seconds[backend] = cached_seconds[backend]
            continue
        try:
            check_results(
                implementations[backend](*get_inputs()),
                implementations["torch"](*get_inputs()),
                get_inputs(),
                is_discontinuous,
            )
            if timings_path is None:
                return BackendSelection(backend, "the kernel is valid, and deterministic mode times nothing")
            for untimed in [each for each in ("torch", backend) if each not in seconds]:
                is_cached = untimed in cached_seconds
                seconds[untimed] = (
                    cached_seconds[untimed]
                    if is_cached
                    else _measure_seconds(implementations[untimed], get_inputs())
                )
        except BackendError as error:
            notes.append(f"{DISPLAY_NAMES[backend]} is unsupported: {error}")
        except Exception as error:  # Compilers and drivers raise any type, and torch still works.
            notes.append(_report_failure(backend, name, f"{type(error).__name__}: {error}"))
    if timings_path and seconds.keys() - cached_seconds.keys():
        disk_cache.write_entry(timings_path, cached_seconds | seconds)  # A read-only cache is no error.
    if timings := [f"{DISPLAY_NAMES[b]} took {seconds[b] * 1e6:.0f} µs" for b in candidates if b in seconds]:
        notes.insert(0, f"{', '.join(timings)} and torch {seconds['torch'] * 1e6:.0f} µs")
    return BackendSelection(min(seconds, key=seconds.__getitem__, default="torch"), "; ".join(notes))


def _report_failure(backend: str, name: str, cause: str) -> str:
    """Warn once, and return the note for `explain`."""
    warn_once(backend + name, cause, f"sinbasis disables its {DISPLAY_NAMES[backend]} kernel for {name}.")
    return f"{DISPLAY_NAMES[backend]} failed validation. {cause}"


def _measure_seconds(implementation: Implementation, arguments: tuple[Any, ...]) -> float:
    """Return the median time of a replayed call, from its start on the host to its end on the device."""
    launch_plan, durations = launch_cache.build_launch_plan(implementation, arguments, validate=False), []
    for _ in range(TIMED_CALL_COUNT):
        _synchronize_stream()
        start = time.perf_counter()
        launch_plan(*arguments)
        _synchronize_stream()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def _synchronize_stream() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def _read_timings(path: Path) -> dict[str, float]:
    """Return the seconds by backend, including "torch", or nothing if the file is missing or corrupt."""
    seconds = disk_cache.read_entry(path)
    try:
        return {backend: float(seconds[backend]) for backend in ("torch", *seconds)}
    except (ValueError, KeyError, TypeError):
        return {}
