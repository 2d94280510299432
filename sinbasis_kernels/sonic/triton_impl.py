"""The Triton implementation of the spectral core, which dispatches to the method that the planner selects."""

from torch import Tensor

from ..triton_utils.device import get_device_properties
from ..utils.precision import Tf32
from . import plan
from .kernels import fused_plane, multipass, pointwise_filter
from .kernels.filters import reduce_core_gradients
from .params import SpectralCoreArgs


def get_core_plan(x: Tensor, core: SpectralCoreArgs, tf32: Tf32) -> plan.Plan:
    """Return the plan for the size, dtype and GPU of `x`, and for the active `KernelConfig`."""
    device_properties = get_device_properties(x)
    uses_wgmma, method = device_properties.uses_wgmma, device_properties.config.method
    return plan.select_triton_plan(
        x.shape[2:], core.config, core.has_mixers, x.dtype, tf32, uses_wgmma, method
    )


def forward(x: Tensor, core: SpectralCoreArgs, tf32: Tf32) -> Tensor:
    """Return real(ifftn(out_mix · diag(T) · in_mix · fftn(x))) + bias."""
    core_plan = get_core_plan(x, core, tf32)
    if core_plan.method == plan.FUSED_PLANE:
        return fused_plane.forward(x, core, tf32)
    if core_plan.method == plan.LIBRARY_FFT:
        return pointwise_filter.forward(x, core)
    return multipass.forward(x, core, core_plan)


def backward(grad_y: Tensor, x: Tensor, core: SpectralCoreArgs, tf32: Tf32) -> tuple[Tensor | None, ...]:
    """Return (grad_x, grad_filters, grad_in_mix, grad_out_mix, grad_bias), with None for absent parameters.

    Every method returns grad_x, the partials of grad_filters and, if there is a bias, each plane's sum of
    `grad_y`. The last two are reduced here.
    """
    core_plan = get_core_plan(x, core, tf32)
    grad_mixers: list[Tensor | None] = [None, None]
    partials: Tensor | None
    if core_plan.method == plan.FUSED_PLANE:
        grad_x, partials, plane_sums = fused_plane.backward(grad_y, x, core, tf32)
    elif core_plan.method == plan.LIBRARY_FFT:
        grad_x, partials, plane_sums, grad_mixers = pointwise_filter.backward(grad_y, x, core)
    else:
        grad_x, partials, plane_sums = multipass.backward(grad_y, x, core, core_plan)
    assert partials is not None
    grad_filters, grad_bias = reduce_core_gradients(core, partials, plane_sums)
    return grad_x, grad_filters, *grad_mixers, grad_bias
