"""The modules of the workloads. Each function takes the spatial size, and then the numbers of the shape."""

from typing import Any

from torch import nn

import sinbasis_kernels as sk

from .. import models
from ..models.sonicnet import SonicNet

Size = tuple[int, ...]


def build_sonic(size: Size, in_channels: int, out_channels: int, modes: int, **options: Any) -> nn.Module:
    return getattr(sk, f"Sonic{len(size)}d")(in_channels, out_channels, modes=modes, **options)


def build_square_sonic(size: Size, channel_count: int, modes: int = 1, **options: Any) -> nn.Module:
    """Return a SONIC layer with as many output channels as input channels."""
    return build_sonic(size, channel_count, channel_count, modes, **options)


def build_sonic_block(size: Size, channel_count: int, modes: int) -> nn.Module:
    return getattr(sk, f"SonicBlock{len(size)}d")(channel_count, channel_count, modes=modes)


def build_global_filter(size: Size, channel_count: int) -> nn.Module:
    return sk.GlobalFilter2d(channel_count, size)


def build_sine_conv(
    size: Size, in_channels: int, out_channels: int, kernel_size: int, stride: int, **options: Any
) -> nn.Module:
    padding = kernel_size // 2 if stride < kernel_size else 0  # A patch embedding has none.
    return getattr(sk, f"SinConv{len(size)}d")(
        in_channels, out_channels, kernel_size, stride, padding, **options
    )


def build_depthwise_sine_conv(size: Size, channel_count: int, kernel_size: int) -> nn.Module:
    return build_sine_conv(size, channel_count, channel_count, kernel_size, stride=1, groups=channel_count)


def build_sine_block(size: Size, in_channels: int, out_channels: int) -> nn.Module:
    return sk.SinConvBlock2d(in_channels, out_channels)


def build_sine_linear(size: Size, in_features: int, out_features: int, tunable: bool = False) -> nn.Module:
    return sk.SinLinear(in_features, out_features, tunable=tunable)


def build_sine_capsule(size: Size, in_capsules: int, out_capsules: int, out_dim: int) -> nn.Module:
    return sk.SinCapsule(in_capsules, size[0], out_capsules, out_dim)


def build_classifier(size: Size, channel_count: int, name: str) -> nn.Module:
    return models.build_network(
        models.Architecture(name, (channel_count, *size), (10,), depth=3, shifts=True)
    )


def build_sonicnet(size: Size, channel_count: int) -> nn.Module:
    return SonicNet(channel_count, out_channels=3)
