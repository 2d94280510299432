"""The reference implementation of the SONIC block: the definition in the tests."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..sonic import reference as sonic_reference
from ..sonic.functional import Spacing
from ..sonic.modes import unpack_modes
from .layers import SonicBlockNd
from .shortcuts import LinearShortcut

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    None: torch.clone,
}


def sonic_block(block: SonicBlockNd, x: Tensor, spacing: Spacing | None = None) -> Tensor:
    """Compute activation(norm(filter(x)) + shortcut(x)) in float64, with the parameters of `block`.

    It calls no module, applies no dropout, and doesn't update the running statistics.
    """
    layer, norm, x = block.filter, block.norm, x.double()
    y = sonic_reference.sonic_conv(
        x,
        unpack_modes(layer.raw_modes.double(), layer.rank, raw=True),
        layer.in_mix,
        layer.out_mix,
        layer.bias,
        stride=layer.stride,
        spacing=layer.spacing if spacing is None else spacing,
        boundary=layer.boundary,
    )
    values = y.flatten(2)
    if getattr(norm, "running_mean", None) is not None and not norm.training:
        mean, variance = norm.running_mean.double()[:, None], norm.running_var.double()[:, None]
    else:
        axes = (2,) if isinstance(norm, nn.GroupNorm) else (0, 2)
        values = values.reshape(len(y), getattr(norm, "num_groups", y.shape[1]), -1)
        mean = values.mean(axes, keepdim=True)
        variance = (values - mean).square().mean(axes, keepdim=True)
    values = ((values - mean) / (variance + norm.eps).sqrt()).reshape(*y.shape[:2], -1)
    values = values * norm.weight.double()[:, None] + norm.bias.double()[:, None]
    if block.shortcut is not None:
        residual = x[tuple(slice(None, None, step) for step in (1, 1, *layer.stride))].flatten(2)
        is_linear = isinstance(block.shortcut, LinearShortcut)
        values = values + (block.shortcut.weight.double() @ residual if is_linear else residual)
    return _ACTIVATIONS[block.activation](values).view(y.shape)
