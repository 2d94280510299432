"""Compiling the kernels of many launchers in parallel, by calling the launchers without launching."""

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
from torch import Tensor

from ..runtime.backends import is_newer_than_tested
from ..utils.torch_internals import tree_leaves, tree_map_only
from .launch import launch_interceptor

MAX_THREAD_COUNT = 16  # Triton's frontend holds the GIL, so more threads would only use more memory.


class Launch(NamedTuple):
    """A launch that a dry run skipped. Launches that compare equal do the same work."""

    name: str
    program_count: int
    arguments: str  # with each tensor's shape in place of the tensor


class DryRun(NamedTuple):
    """What one call would launch and return."""

    launches: tuple[Launch, ...]
    result_layouts: tuple[object, ...]
    error: str | None = None  # the exception that the call raised


def _describe_layout(x: Tensor | None) -> object:
    if x is None:
        return None
    return x.dtype, x.shape, [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


class _Compiler:
    """Intercepts launches, and submits their compilation to Triton's asynchronous mode."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.functions: set[triton.JITFunction] = set()

    def intercept_launch(
        self, function: triton.JITFunction, grid: tuple[int], /, *args: Any, **kwargs: Any
    ) -> None:
        arguments = repr(tree_map_only(Tensor, lambda x: x.shape, (args, kwargs)))
        self.launches.append(Launch(function.fn.__name__, grid[0], arguments))
        # The cleanup needs a private API. Without it, each kernel is compiled at its first launch.
        if isinstance(function, triton.JITFunction) and not is_newer_than_tested(triton):
            self.functions.add(function)
            function.warmup(*args, grid=grid, **kwargs)

    def dry_run(self, call: Callable[[], Any]) -> DryRun:
        self.launches = []
        try:
            layouts = tuple(map(_describe_layout, tree_leaves(call())))
        except Exception as error:
            return DryRun((), (), f"{type(error).__name__}: {error}")
        return DryRun(tuple(self.launches), layouts)

    def compile_calls(self, calls: Iterable[Callable[[], Any]]) -> list[DryRun]:
        launch_interceptor.set(self.intercept_launch)
        executor = ThreadPoolExecutor(MAX_THREAD_COUNT)
        try:
            with triton.AsyncCompileMode(executor, ignore_errors=True):
                return list(map(self.dry_run, calls))
        finally:
            executor.shutdown(cancel_futures=True)  # Ctrl-C leaves some pending.
            self.remove_placeholders()

    def remove_placeholders(self) -> None:
        """Remove what failed or canceled compilations left in Triton's caches, so that a launch retries."""
        for function in self.functions:
            for kernel_cache, *_ in function.device_caches.values():
                for key in [key for key, each in kernel_cache.items() if type(each) is triton.FutureKernel]:
                    del kernel_cache[key]


def compile_in_parallel(calls: Iterable[Callable[[], Any]]) -> list[DryRun]:
    """Run `calls`, but compile their kernels on a thread pool instead of launching them, and wait for that.

    A kernel that fails to compile, or exceeds the shared memory, raises only when it is later launched.
    """
    # A new context confines the interceptor and Triton's mode, which Triton 3.6 doesn't reset on Ctrl-C.
    return contextvars.Context().run(_Compiler().compile_calls, calls)
