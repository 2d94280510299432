"""The stages of the SONIC block, other than the spectral core."""

from typing import Any

from torch import Tensor

from ..runtime.stages import Stage
from . import folding, torch_impl


def _describe_norm_backward(
    backend: str, grad: Tensor, mask: Tensor | None, v: Tensor, *_: Any
) -> tuple[str, int]:
    """Return the stage's method, and the bytes of its second pass over the inputs."""
    return "two passes", grad.nbytes + v.nbytes + (0 if mask is None else mask.nbytes)


MIX_INPUT = Stage(
    "shift and in_mix",
    torch_impl=torch_impl.mix_input,
    triton_impl="sonic_block.triton_impl:mix_input",
    activation_count=1,
)
FOLD_NORM = Stage(
    "norm statistics",
    torch_impl=torch_impl.fold_norm,
    triton_impl="sonic_block.triton_impl:fold_norm",
    activation_count=2,
)
OUTPUT = Stage(
    "block output",
    torch_impl=torch_impl.compute_output,
    triton_impl="sonic_block.triton_impl:compute_output",
    activation_count=4,
)
ACTIVATION_BACKWARD = Stage(
    "activation backward",
    torch_impl=torch_impl.activation_backward,
    triton_impl="sonic_block.triton_impl:activation_backward",
    activation_count=5,
    is_discontinuous=True,
)
NORM_BACKWARD = Stage(
    "norm and out_mix backward",
    torch_impl=torch_impl.norm_backward,
    triton_impl="sonic_block.triton_impl:norm_backward",
    activation_count=4,
    describe=_describe_norm_backward,
)
INPUT_BACKWARD = Stage(
    "in_mix and shortcut backward",
    torch_impl=torch_impl.input_backward,
    triton_impl="sonic_block.kernels.products:input_backward",
    activation_count=5,
)
SHIFT_BACKWARD = Stage(
    "shift backward",
    torch_impl=folding.add_offset_gradients,
    triton_impl="sonic_block.kernels.shift:add_offset_gradients",
    activation_count=2,
)
