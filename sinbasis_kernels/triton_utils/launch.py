"""Kernel launches and their compiler options. This module holds the private Triton APIs that they need."""

import contextvars
import functools
from typing import Any

import triton
from triton.backends.driver import GPUDriver

from ..runtime import launch_cache
from ..runtime.assembler import HOPPER_ARCH, get_wgmma_disabled_reason
from ..runtime.backends import is_newer_than_tested
from .binary_launch import make_binary_launcher

# If set, it is called with the JIT function, the grid and the launch's arguments, instead of the launch.
launch_interceptor: contextvars.ContextVar[launch_cache.Function | None] = contextvars.ContextVar(
    "launch_interceptor", default=None
)


def is_mock_driver_active() -> bool:
    """Return whether Triton's active driver is a mock driver, which accepts tensors on any device."""
    # The public `driver.active` would initialize a GPU driver, and raises on a machine without a GPU.
    active_driver = getattr(triton.runtime.driver, "_active", None)
    return not isinstance(active_driver, GPUDriver | None)


@functools.cache
def query_arch(device_index: int) -> int:
    """Return ten times the compute capability of the current GPU, or 0 if it is not an NVIDIA GPU.

    `device_index` is the index of the current GPU, and serves as the cache key.
    """
    target = triton.runtime.driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else 0


def is_wgmma_enabled(arch: int) -> bool:
    """Return whether `tl.dot` compiles to `wgmma` on a GPU of the architecture `arch`."""
    return arch == HOPPER_ARCH and get_wgmma_disabled_reason() is None


def _get_compiler_options() -> dict[str, Any]:
    options: dict[str, Any] = {"enable_fp_fusion": True}  # Triton 3.10 will disable it by default.
    if triton.knobs.runtime.interpret:
        return options
    arch = query_arch(triton.runtime.driver.active.get_current_device())
    if arch == HOPPER_ARCH and not is_wgmma_enabled(arch):
        # Workaround: ptxas before 13.3 miscompiles `wgmma` (see `runtime.assembler`). Triton selects
        # instructions for the option `arch`, and still assembles for the current GPU. Unlike
        # DISABLE_MMA_V3, the option doesn't affect other Triton kernels in the process.
        options["arch"] = "sm89"
    return options


class Kernel:
    """Decorator for a `triton.jit` function that the host launches, as `kernel[grid](...)`.

    It adds the package's compiler options. While a launch plan is being recorded, it records a direct call
    of the binary that Triton selected, so that replay skips argument binding and specialization.
    """

    def __init__(self, function: triton.JITFunction) -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int]) -> launch_cache.Function:
        if interceptor := launch_interceptor.get():
            return functools.partial(interceptor, self.function, grid, **_get_compiler_options())
        is_recording = launch_cache.get_recorder()
        launch = functools.partial(self._launch_and_record, grid) if is_recording else self.function[grid]
        return functools.partial(launch, **_get_compiler_options())

    def _launch_and_record(self, grid: tuple[int], *args: Any, **kwargs: Any) -> None:
        with launch_cache.pause_recording() as recorder:
            binary = self.function[grid](*args, **kwargs)
        if binary is None or is_newer_than_tested(triton):  # The interpreter has no binary.
            recorder.record_call(None, self.function[grid], *args, **kwargs)
        else:  # A binary takes every argument by position, and no compiler options.
            keyword_values = [kwargs[name] for name in self.function.arg_names[len(args) :]]
            recorder.record_launch(make_binary_launcher(binary, *grid), (*args, *keyword_values))
