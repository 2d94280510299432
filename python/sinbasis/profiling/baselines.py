"""Baselines: copies of a model in which this package's layers are replaced."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis_kernels.capsule import reference as capsule
from sinbasis_kernels.sine import reference as sine
from sinbasis_kernels.sine.layers import SinConvNd, SineLayer
from sinbasis_kernels.sonic import reference as sonic
from sinbasis_kernels.sonic.global_filter import GlobalFilter2d, apply_to_images
from sinbasis_kernels.sonic.layers import SonicNd
from sinbasis_kernels.sonic_block import reference as sonic_block
from sinbasis_kernels.sonic_block.layers import SonicBlockNd
from sinbasis_kernels.utils.precision import (
    OUTPUT_TOLERANCE,
    apply_autocast,
    disable_autocast,
    get_compute_dtype,
)

Block = sk.SinConvBlock2d | SonicBlockNd
Layer = SineLayer | SonicNd | GlobalFilter2d | Block | sk.Capsule


def _evaluate_formula(layer: Any, x: Tensor, eager: bool) -> Tensor:
    if isinstance(layer, sk.SinConvBlock2d):
        return layer.pool(layer.relu(layer.norm(_evaluate_formula(layer.conv, x, eager))))
    if isinstance(layer, SonicBlockNd):
        return sonic_block.sonic_block(layer, x)
    if isinstance(layer, GlobalFilter2d):
        response = torch.view_as_complex(layer.complex_weight.to(get_compute_dtype(x))).movedim(-1, 0)
        return apply_to_images(
            lambda x: sonic.spectral_conv(x, response, eager=eager), x, layer.channels, layer.size
        )
    if isinstance(layer, SonicNd):
        return sonic.sonic_conv(
            x, layer.modes, layer.in_mix, layer.out_mix, layer.bias,
            stride=layer.stride, spacing=layer.spacing, boundary=layer.boundary, eager=eager,
        )  # fmt: skip
    if isinstance(layer, sk.Capsule):
        weight = (
            sine.compute_effective_weight(x, *layer.sine_params, eager)
            if isinstance(layer, SineLayer)
            else layer.weight
        )
        return capsule.route_capsules(x, weight, layer.out_capsules, layer.iterations)
    options = {name: getattr(layer, name) for name in ("amplitude", "frequency", "phase", "basis")}
    if not isinstance(layer, SinConvNd):
        return sine.sin_linear(x, layer.raw_weight, layer.bias, **options, eager=eager)
    x, padding = layer.apply_padding_mode(x)
    conv_arguments = layer.stride, padding, layer.dilation, layer.groups
    return sine.sin_conv(x, layer.raw_weight, layer.bias, *conv_arguments, **options, eager=eager)


class Formula(nn.Module):
    """A layer's parameters, run through its formula: eagerly, or as the float64 definition."""

    def __init__(self, layer: Layer, eager: bool) -> None:
        super().__init__()
        self.layer, self.eager = layer, eager

    def forward(self, x: Tensor, spacing: None = None) -> Tensor:
        x = apply_autocast(x)
        with disable_autocast(x):
            return _evaluate_formula(self.layer, x, self.eager)


def get_tie_free_mask(block: Block, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the outputs of `block` at which no rounding to `dtype` can flip the argmax or the ReLU."""
    block_float64: Any = copy.deepcopy(block).double()
    margin = 4 * OUTPUT_TOLERANCE[dtype]
    with torch.no_grad():
        if isinstance(block, SonicBlockNd):
            block_float64.activation = None
            return sonic_block.sonic_block(block_float64, x).abs() > margin
        y = block_float64.norm(_evaluate_formula(block_float64.conv, x.double(), False))
        maxima, argmax_indices = F.max_pool2d(y, block.pool.kernel_size, return_indices=True)
        without_maxima = y.flatten(2).scatter(2, argmax_indices.flatten(2), -torch.inf).view(y.shape)
        return (maxima - block_float64.pool(without_maxima) > margin) & (maxima.abs() > margin)


class _LocalFilter(nn.Conv2d):
    """A depthwise convolution of size 3 that, like a global filter, also takes tokens."""

    def __init__(self, layer: GlobalFilter2d) -> None:
        super().__init__(layer.channels, layer.channels, 3, padding=1, groups=layer.channels, bias=False)
        self.size = layer.size
        self.to(layer.complex_weight)

    def forward(self, input: Tensor) -> Tensor:
        return apply_to_images(super().forward, input, self.in_channels, self.size)


def _replace_filter(block: SonicBlockNd, replace: Callable[[Layer], nn.Module]) -> nn.Module:
    """Return `block` with another filter. It then calls its children one by one, under autocast."""
    block.set_submodule("filter", replace(block.filter))
    return block


def _make_eager_layer(layer: Layer) -> nn.Module:
    if isinstance(layer, SonicBlockNd):
        return _replace_filter(layer, _make_eager_layer)
    return Formula(layer, eager=True)


def _make_plain_layer(layer: Layer) -> nn.Module:
    """Return the layer without the sine or, for a global one, a kernel of 3 with the same stride."""
    if isinstance(layer, SonicBlockNd):
        return _replace_filter(layer, _make_plain_layer)
    if isinstance(layer, GlobalFilter2d):
        return _LocalFilter(layer)
    if isinstance(layer, SonicNd):
        conv, groups = getattr(nn, f"Conv{layer.rank}d"), layer.in_channels if layer.depthwise else 1
        channel_counts, bias = (layer.in_channels, layer.out_channels), layer.bias is not None
        return conv(*channel_counts, 3, layer.stride, 1, groups=groups, bias=bias).to(layer.raw_modes)
    sk.fold(layer)
    return Formula(layer, eager=True) if isinstance(layer, sk.Capsule) else layer


def iterate_layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Yield this package's layers by name, without those inside a block."""
    if isinstance(model, Layer):
        yield prefix.removesuffix("."), model
        return
    for name, child in model._modules.items():
        if child is not None:
            yield from iterate_layers(child, f"{prefix}{name}.")


def _replace_layers(model: nn.Module, replace: Callable[[Layer], nn.Module]) -> nn.Module:
    holder = nn.ModuleList([copy.deepcopy(model)])
    for name, layer in list(iterate_layers(holder)):
        holder.set_submodule(name, replace(layer))
    return holder[0]


def make_eager_model(model: nn.Module) -> nn.Module:
    """Return a copy that evaluates each layer's formula in torch operations."""
    return _replace_layers(model, _make_eager_layer)


def make_reference_model(model: nn.Module) -> nn.Module:
    """Return a copy that evaluates each layer's definition in float64."""
    return _replace_layers(model, lambda layer: Formula(layer, eager=False)).double()


def make_plain_model(model: nn.Module) -> nn.Module:
    """Return a copy with ordinary convolutions and linear layers."""
    return _replace_layers(model, _make_plain_layer)
