"""The spectral core on the CUDA extension: a float32 FFT in shared memory, planned by `csrc/plan.cu`."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..runtime import extension, launch_cache
from ..runtime.backends import BackendError
from ..runtime.stages import load_launcher
from ..utils.layout import allocate_tensor
from ..utils.precision import Tf32
from .modes import is_table
from .params import SpectralCoreArgs

_DTYPES = torch.float32, torch.float16, torch.bfloat16  # in the order of `Dtype` in csrc/params.h
_METHODS_BY_PASS_COUNT = (
    "an FFT on chip",
    "an FFT on chip, and a pass along one axis",
    "an FFT on chip, and passes along two axes",
)


@functools.lru_cache(1024)
def _build_plan(
    module: ModuleType,
    device: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    zero_padded: bool,
    uses_table: bool,
    is_backward: bool,
) -> Any:
    """Return a `module.Plan`, or the reason why `size` is unsupported, so that both outcomes are cached."""
    try:
        return module.Plan(
            device=device,
            size=size,
            stride=stride,
            zero_padded=zero_padded,
            is_table=uses_table,
            is_backward=is_backward,
        )
    except module.UnsupportedSizeError as error:
        return str(error)


def _get_plan(x: Tensor, core: SpectralCoreArgs, is_backward: bool) -> Any:
    """Return the extension's plan for `x`, or raise `BackendError` if the kernels don't support the call."""
    module, device, config = extension.load_extension(), extension.get_device_index(x), core.config
    if x.dtype not in _DTYPES:
        raise BackendError("the kernels compute in float32, and the input is float64")
    if core.has_mixers:
        raise BackendError("the kernels don't apply in_mix or out_mix to the spectrum")
    plan = _build_plan(
        module, device, x.shape[2:], config.stride, config.zero_padded, is_table(core.filters), is_backward
    )
    if isinstance(plan, str):
        raise BackendError(plan)
    return plan


def describe_method(x: Tensor, core: SpectralCoreArgs, is_backward: bool) -> tuple[str, int]:
    """Return the method's description, and the bytes that it reads and writes in its workspace."""
    plan = _get_plan(x, core, is_backward)
    return _METHODS_BY_PASS_COUNT[plan.pass_count], x.shape[0] * x.shape[1] * plan.temporary_bytes


def _get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@launch_cache.record_as_single_call
def _run_plan(
    plan: Any,
    core: SpectralCoreArgs,
    input: Tensor,
    output: Tensor,
    saved_input: Tensor | None = None,
    partials: Tensor | None = None,
    plane_sums: Tensor | None = None,
) -> None:
    """Allocate the workspace and launch the kernels. `csrc/kernels.cuh` gives the tensors' shapes."""
    batch_size, channel_count = input.shape[:2]
    spacing, bias = (None if tensor is None else tensor.float() for tensor in (core.spacing, core.bias))
    filters = core.filters.float()
    if is_table(filters) and filters.data_ptr() % 8:  # Each complex entry is one aligned 8-byte load.
        filters = filters.clone()
    workspace_bytes = plan.get_workspace_bytes(batch_size * channel_count)
    workspace = input.new_empty(workspace_bytes // 4, dtype=torch.float32) if workspace_bytes else None
    plan.run(  # by position: pybind11 takes about 4 µs to match these as keywords
        batch_size,
        channel_count,
        _DTYPES.index(input.dtype),
        (input.data_ptr(), input.stride()),
        (output.data_ptr(), output.stride()),
        (0, ()) if saved_input is None else (saved_input.data_ptr(), saved_input.stride()),
        filters.data_ptr(),
        filters.shape[-1],
        core.config.log_parameterized,
        _get_address(spacing),
        spacing is not None and spacing.ndim == 2,
        _get_address(bias),
        _get_address(partials),
        _get_address(plane_sums),
        _get_address(workspace),
        extension.get_stream_handle(input),
    )


def forward(x: Tensor, core: SpectralCoreArgs, tf32: Tf32) -> Tensor:
    """Compute real(ifftn(T · fftn(x))) + bias for `x` of shape (N, M, *size). `tf32` has no effect."""
    y = allocate_tensor(x, core.config.get_output_shape(x.shape), core.config.channels_last[1])
    _run_plan(_get_plan(x, core, is_backward=False), core, x, y)
    return y


def backward(grad_y: Tensor, x: Tensor, core: SpectralCoreArgs, tf32: Tf32) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, filters, in_mix, out_mix and bias. Those of the mixers are None.

    As in the Triton implementation, a small Triton kernel reduces the partial sums to the modes' gradient.
    """
    plan = _get_plan(x, core, is_backward=True)
    grad_x = allocate_tensor(x, x.shape, core.config.channels_last[0])
    allocate_partials = load_launcher("sonic.kernels.filters:allocate_filter_partials")
    partials = allocate_partials(core.filters, len(x) * plan.chunk_count, len(x))
    plane_sums = None if core.bias is None else x.new_empty(x.shape[:2], dtype=torch.float32)
    _run_plan(plan, core, grad_y, grad_x, x, partials, plane_sums)
    reduce_gradients = load_launcher("sonic.kernels.filters:reduce_core_gradients")
    grad_filters, grad_bias = reduce_gradients(core, partials, plane_sums)
    return grad_x, grad_filters, None, None, grad_bias
