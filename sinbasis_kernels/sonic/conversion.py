"""Replacing a convolution with a SONIC layer of the same channels and output size, for `convert`."""

from typing import Any

from torch import nn

from .layers import Sonic1d, Sonic2d, Sonic3d


def get_sonic_skip_reason(layer: Any) -> str | None:
    """Return why no SONIC layer can replace `layer`, or None."""
    if not isinstance(layer, nn.modules.conv._ConvNd) or max(layer.kernel_size) == 1:
        return "it is not a spatial convolution"
    if layer.kernel_size == layer.stride:
        return "it is a patch embedding: stride equals kernel_size"
    return None


def convert_to_sonic(conv: Any, modes: int | None, boundary: str) -> str:
    """Convert `conv` in place, and return its description for the report."""
    rank = len(conv.kernel_size)
    sonic = (Sonic1d, Sonic2d, Sonic3d)[rank - 1](
        conv.in_channels,
        conv.out_channels,
        modes=modes or min(64, max(8, min(conv.in_channels, conv.out_channels) // 2)),
        stride=conv.stride,
        bias=conv.bias is not None,
        depthwise=conv.in_channels == conv.out_channels == conv.groups > 1,
        boundary=boundary,
        device=conv.weight.device,
        dtype=conv.weight.dtype,
    )
    description = f"{type(sonic).__name__} with {len(sonic.raw_modes)} modes"
    # SONIC behaves like "same" padding. The difference from the convolution's padding is applied
    # separately, and crops where it is negative. The widths are in `F.pad`'s order, last axis first.
    total_padding = [
        dilation * (length - 1) for length, dilation in zip(conv.kernel_size, conv.dilation, strict=True)
    ]
    same_padding = [width for total in reversed(total_padding) for width in (total // 2, total - total // 2)]
    extra_padding = tuple(
        actual - same
        for actual, same in zip(conv._reversed_padding_repeated_twice, same_padding, strict=True)
    )
    replacement: nn.Module = sonic
    if any(extra_padding):
        pad = getattr(nn, f"ZeroPad{rank}d")(extra_padding)
        # Where possible, crop after the SONIC layer, so that its filters receive the whole input.
        crops_output = max(conv.stride) == 1 and max(extra_padding) <= 0
        replacement = nn.Sequential(sonic, pad) if crops_output else nn.Sequential(pad, sonic)
        description += ", padded or cropped to the original output size"
    hooks = {key: value for key, value in vars(conv).items() if "hook" in key}
    replacement.train(conv.training)
    conv.__class__, conv.__dict__ = type(replacement), vars(replacement) | hooks
    return description
