"""Tracing with `torch.fx`, whose proxies can't pass the argument checks: each call becomes one node."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

Forward = Callable[..., Tensor]


def trace_function(function: Forward, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Add the node `function(x, *args, **kwargs)` to the graph of `x`."""
    return x.tracer.create_proxy("call_function", function, (x, *args), kwargs)


def trace_forward(forward: Forward, layer: nn.Module, x: Proxy, *args: Any) -> Any:
    """Add the node `forward(layer, x, *args)` to the graph of `x`, as a leaf module where possible."""
    tracer: Any = x.tracer
    if layer is tracer.root:
        return _trace_root(forward, layer, x, *args)
    is_whole_call = type(layer).forward is forward and "forward" not in vars(layer)
    if is_whole_call and not (layer._forward_hooks or layer._forward_pre_hooks):
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), (x, *args), {})
    # The tracer records the hooks and a subclass's code, which a module call would run a second time.
    return tracer.create_proxy("call_function", call_forward, (forward.__qualname__, layer, x, *args), {})


def call_forward(qualified_name: str, layer: nn.Module, *args: Any) -> Tensor:
    """Call the method `qualified_name`, such as "SinLinear.forward", of a base class of `layer`."""
    methods = (vars(base).get("forward") for base in type(layer).__mro__)
    return next(method for method in methods if method and method.__qualname__ == qualified_name)(
        layer, *args
    )


class _BoundForward(nn.Module):
    def __init__(self, forward: Forward, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.unbound_forward = layer, forward

    def forward(self, *args: Any) -> Tensor:
        return self.unbound_forward(self.layer, *args)


def _trace_root(forward: Forward, layer: nn.Module, x: Proxy, *args: Any) -> Any:
    """A graph can't refer to its root module. So a copy of it runs with the graph module's state and mode."""
    template = _BoundForward(forward, copy.deepcopy(layer))

    def run_layer(x: Tensor, args: tuple[Any, ...], state: dict[str, Tensor], training: bool) -> Tensor:
        return torch.func.functional_call(template.train(training), state, (x, *args))

    def get_attribute(name: str) -> Proxy:
        return x.tracer.create_proxy("get_attr", name, (), {})

    tensors = *layer.named_parameters(), *layer.named_buffers()
    state = {f"layer.{name}": get_attribute(name) for name, _ in tensors}
    return trace_function(run_layer, x, args, state, get_attribute("training"))
