"""Running a user's model forward and backward without side effects."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from .torch_internals import tree_leaves, tree_map_only


class _ForwardAndBackward(nn.Module):
    """Runs backward inside `functional_call`, because activation checkpointing calls the model again."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **keyword_inputs: Any) -> None:
        leaves = tree_leaves(self.model(*inputs, **keyword_inputs))
        if outputs := [y for y in leaves if isinstance(y, Tensor) and y.requires_grad]:
            torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def _copy_tensor(x: Tensor) -> Tensor:
    """Return a copy that allows in-place changes, and whose gradient doesn't reach `x`."""
    return x.detach().requires_grad_(x.requires_grad).clone()


def preserve_rng_state(*values: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context that restores torch's generators of the CPU and of the GPUs that hold `values`."""
    devices = {x.device for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda}
    return torch.random.fork_rng(list(devices))


def run_isolated(model: nn.Module, inputs: tuple[Any, ...], keyword_inputs: dict[str, Any]) -> None:
    """Run `model` on copies of its tensors and inputs, and backward from the outputs that require it."""
    if isinstance(model, nn.parallel.DistributedDataParallel):  # It would wait for the originals' gradients.
        model = model.module
    wrapper = _ForwardAndBackward(model)
    state: dict[str, Tensor] = dict(wrapper.named_parameters()) | dict(wrapper.named_buffers())
    for prefix, module in wrapper.named_modules():  # Plain attributes can require a gradient too.
        state |= {f"{prefix}.{name}": x for name, x in vars(module).items() if isinstance(x, Tensor)}
    with preserve_rng_state(state, inputs, keyword_inputs):
        copies = tree_map_only(Tensor, _copy_tensor, (state, inputs, keyword_inputs))
        torch.func.functional_call(wrapper, *copies)
