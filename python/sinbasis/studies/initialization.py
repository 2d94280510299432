"""Alternative initializations of sine layers, with weights outside the sine's near-linear range."""

import math

import torch
from torch import Tensor, nn

from sinbasis_kernels.sine.layers import SineLayer


def sample_plane_wave_angles(shape: torch.Size) -> Tensor:
    """Sample W[p, q] = 2π · k[p] · q / L + φ[p]: the angles of one plane wave for each output channel p.

    k · q / L is summed over the axes of `shape[1:]`. Each has a length L, a centered index q and a random
    integer frequency k. The phase φ is uniform within ±π.
    """
    row_count, *lengths = shape
    angle = 2 * math.pi * torch.rand(row_count) - math.pi
    for length in lengths:
        frequencies = torch.randint(length, (row_count,)) - length // 2
        indices = torch.arange(length) - length // 2
        angle = angle[..., None] + (2 * math.pi / length) * frequencies.view(-1, *[1] * angle.ndim) * indices
    return angle


@torch.no_grad()
def reinitialize_weights(model: nn.Module, scheme: str) -> None:
    """Reinitialize the sine layers of `model` in place.

    An identity-basis layer gets the same effective weight as a sine layer, so it is the control for the
    initialization without the sine. A tunable layer's amplitude A and frequency B are set so that the
    effective weight has the default magnitude, and the default derivative with respect to the raw weight.

    Args:
        scheme: "waves" for plane waves in all layers, "first waves" for plane waves in the first layer only,
            or "wide" for angles that are uniform within ±π in all layers.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, SineLayer)]
    for layer in layers[:1] if scheme == "first waves" else layers:
        shape, scale = layer.raw_weight.shape, 1.0
        angle = math.pi * (2 * torch.rand(shape) - 1) if scheme == "wide" else sample_plane_wave_angles(shape)
        if layer.amplitude is None or layer.frequency is None:
            # Wrap to ±π, because weight decay would otherwise penalize multiples of 2π.
            angle = (angle + math.pi) % (2 * math.pi) - math.pi
        else:
            scale = math.sqrt(2 * layer.weight.square().mean().item())
            layer.amplitude.fill_(scale)
            layer.frequency.fill_(1 / scale)
        layer.raw_weight.copy_(scale * (angle.sin() if layer.basis == "identity" else angle))
