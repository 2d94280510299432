"""The GPU properties that determine block sizes and grids."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..runtime.assembler import HOPPER_ARCH
from ..runtime.backends import BackendError
from ..runtime.kernel_config import DEFAULT_CONFIG, KernelConfig, get_kernel_config
from .launch import is_mock_driver_active, is_wgmma_enabled, query_arch

# Workaround, passed as `maxnreg`: without an explicit limit, ptxas spills a few values to fit one more
# program on each multiprocessor.
MAX_REGISTERS = 255


class DeviceProperties(NamedTuple):
    """The properties of a GPU that launchers depend on, and the configuration that is tuned for it."""

    arch: int  # compute capability times ten
    sm_count: int
    # Whether `tl.dot` compiles to `wgmma`, which reads operands from shared memory. The operands of
    # `mma.sync` occupy registers.
    uses_wgmma: bool = False
    config: KernelConfig = DEFAULT_CONFIG

    @property
    def maxnreg(self) -> int | None:
        """The `maxnreg` launch option of a kernel that spills only with `mma.sync`."""
        return None if self.uses_wgmma else MAX_REGISTERS

    def shrink_tile_to_fill(self, size: int, extent: int, block_count: int, minimum: int) -> int:
        """Halve a tile's `size` until the grid has a program for each multiprocessor, or down to `minimum`.

        The grid has cdiv(extent, size) · `block_count` programs.
        """
        while size > minimum and -(-extent // size) * block_count < self.sm_count:
            size //= 2
        return size


# The interpreter uses an H100's block sizes, with so few multiprocessors that programs loop on small inputs.
INTERPRETER_PROPERTIES = DeviceProperties(arch=HOPPER_ARCH, sm_count=2, uses_wgmma=True)


def get_device_properties(x: Tensor) -> DeviceProperties:
    """Return the properties of the GPU that would run a kernel on `x`.

    Raises:
        BackendError: If the kernels don't support the dtype of `x`, its device or the current GPU.
    """
    if x.dtype == torch.float64:
        raise BackendError("the kernels compute in float32 at most, and the input is float64")
    if not x.is_cuda and not triton.knobs.runtime.interpret and not is_mock_driver_active():
        raise BackendError(f"the kernels need a GPU, and the input is on {x.device}")
    device_properties = _get_current_device_properties()
    if device_properties.arch < 80:
        raise BackendError("the kernels need an NVIDIA GPU of compute capability 8.0 or later")
    return device_properties._replace(config=get_kernel_config())


def _get_current_device_properties() -> DeviceProperties:
    if triton.knobs.runtime.interpret:
        return INTERPRETER_PROPERTIES
    device_properties = _query_device_properties(triton.runtime.driver.active.get_current_device())
    return device_properties._replace(uses_wgmma=is_wgmma_enabled(device_properties.arch))


@functools.cache
def _query_device_properties(device_index: int) -> DeviceProperties:
    limits = triton.runtime.driver.active.utils.get_device_properties(device_index)
    return DeviceProperties(arch=query_arch(device_index), sm_count=limits["multiprocessor_count"])
