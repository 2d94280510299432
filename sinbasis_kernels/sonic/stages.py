"""The stages of the SONIC op: the input mixer, the spectral core and the output mixer."""

import functools

from torch import Tensor

from ..runtime.stages import Stage
from ..utils.precision import Tf32
from . import cuda_impl, plan, torch_impl
from .params import SpectralCoreArgs


def _describe_core(
    backend: str, x: Tensor, core: SpectralCoreArgs, tf32: Tf32, is_backward: bool = False
) -> tuple[str, int]:
    """Return the core's method on `backend`, and the bytes that its temporaries move."""
    if backend == "cuda":
        return cuda_impl.describe_method(x, core, is_backward)
    core_plan = plan.Plan(plan.TORCH_FFT)
    if backend == "triton":
        from .triton_impl import get_core_plan

        core_plan = get_core_plan(x, core, tf32)
    out_channels = len(core.filters if core.out_mix is None else core.out_mix)
    temporary_bytes = core_plan.count_temporary_bytes(
        x.shape, out_channels, core.config, x.dtype, is_backward
    )
    mixers = {"in_mix": core.in_mix, "out_mix": core.out_mix}
    if mixer_names := [name for name, mixer in mixers.items() if mixer is not None]:
        return f"{core_plan.method}, with {' and '.join(mixer_names)} on the spectrum", temporary_bytes
    return core_plan.method, temporary_bytes


def _describe_core_backward(
    backend: str, grad_y: Tensor, x: Tensor, core: SpectralCoreArgs, tf32: Tf32
) -> tuple[str, int]:
    return _describe_core(backend, x, core, tf32, is_backward=True)


_make_mix_stage = functools.partial(
    Stage,
    torch_impl=torch_impl.mix_forward,
    triton_impl="sonic.kernels.channel_mix:forward",
    activation_count=1,
)
_make_mix_backward_stage = functools.partial(
    Stage,
    torch_impl=torch_impl.mix_backward,
    triton_impl="sonic.kernels.channel_mix:backward",
    activation_count=2,
)

IN_MIX = _make_mix_stage("in_mix")
IN_MIX_BACKWARD = _make_mix_backward_stage("in_mix backward")
OUT_MIX = _make_mix_stage("out_mix")
OUT_MIX_BACKWARD = _make_mix_backward_stage("out_mix backward")
CORE = Stage(
    "spectral core",
    torch_impl=torch_impl.core_forward,
    triton_impl="sonic.triton_impl:forward",
    cuda_impl=cuda_impl.forward,
    activation_count=1,
    describe=_describe_core,
    methods=plan.TRITON_METHODS,
)
CORE_BACKWARD = Stage(
    "spectral core backward",
    torch_impl=torch_impl.core_backward,
    triton_impl="sonic.triton_impl:backward",
    cuda_impl=cuda_impl.backward,
    activation_count=2,
    describe=_describe_core_backward,
    methods=plan.TRITON_METHODS,
)
