"""The container that all supervised models share, and their common encoders and heads."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architecture import Architecture

BlockFactory = Callable[[int, int, tuple[int, ...]], nn.Module]  # (in_channels, out_channels, pool_size)
ConvFactory = Callable[..., nn.Module]  # has the signature of nn.Conv2d


class Network(nn.Module):
    """An encoder, an optional U-Net decoder and a head: `y = head(decoder(stages(lift(x))))`.

    `lift` is an input encoding, such as Fourier features. It is the identity unless it is assigned.

    Args:
        stages: The encoder's modules. Each maps a feature map `(N, C, H, W)` to the next.
        head: Maps the last feature map to the output.
        decoder: Empty, or one block for each stage, coarsest first. A block receives the previous feature
            map, upsampled and concatenated with the input of the corresponding stage.

    Example:
        >>> network = Network([nn.Conv2d(1, 4, 3)], head=nn.Sequential(nn.Flatten(), nn.Linear(144, 2)))
        >>> x = torch.zeros(5, 1, 8, 8)
        >>> network.compute_features(x).shape, network(x).shape
        (torch.Size([5, 4, 6, 6]), torch.Size([5, 2]))
    """

    def __init__(
        self, stages: Sequence[nn.Module], head: nn.Module, decoder: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.lift: nn.Module = nn.Identity()
        self.stages, self.decoder, self.head = nn.ModuleList(stages), nn.ModuleList(decoder), head

    def compute_features(self, x: Tensor) -> Tensor:
        """Return the last feature map, `(N, C, h, w)`, which is the input of `head`."""
        x, skips = self.lift(x), []
        for stage in self.stages:
            skips += [x] if self.decoder else []
            x = stage(x)
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:], mode="bilinear"), skip], 1))
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.compute_features(x))


class Encoder(NamedTuple):
    stages: list[nn.Module]
    channel_counts: list[int]  # of the input, and then of each stage's output
    sizes: list[tuple[int, ...]]  # likewise

    @property
    def output_size(self) -> tuple[int, ...]:
        return self.sizes[-1]


def build_encoder(architecture: Architecture, make_block: BlockFactory) -> Encoder:
    """Build a sequence of blocks, each of which halves every axis of length 4 or more."""
    stages, channel_counts, sizes = [], [architecture.inputs[0]], [architecture.inputs[1:]]
    for level in range(architecture.block_count):
        pool_size = tuple(2 if length >= 4 else 1 for length in sizes[-1])
        channel_counts.append(architecture.width << min(level, 2))
        stages.append(make_block(channel_counts[-2], channel_counts[-1], pool_size))
        sizes.append(tuple(length // stride for length, stride in zip(sizes[-1], pool_size, strict=True)))
    return Encoder(stages, channel_counts, sizes)


def build_vector_head(architecture: Architecture, in_channels: int, size: Sequence[int]) -> nn.Module:
    """Build a linear head on an average pool of the feature map to at most 16 positions.

    Global pooling would discard positions, which matter: a row is a pitch or an energy.
    """
    pool: nn.Module
    if len(size) == 3:
        grid_size = [min(2, length) for length in size]
        pool = nn.AdaptiveAvgPool3d((grid_size[0], grid_size[1], grid_size[2]))
    else:
        row_count = min(4, size[0])
        grid_size = [row_count, 1 if architecture.shifts else min(16 // row_count, size[1])]
        pool = nn.AdaptiveAvgPool2d((grid_size[0], grid_size[1]))
    linear = nn.Linear(in_channels * math.prod(grid_size), architecture.outputs[0])
    return nn.Sequential(pool, nn.Flatten(), linear)


def build_image_head(architecture: Architecture, in_channels: int, make_conv: ConvFactory) -> nn.Module:
    """Build a 1×1 convolution, followed by a resize if the output size differs from the input size."""
    if len(architecture.outputs) == 1:  # a field of one channel on a signal
        return nn.Sequential(make_conv(in_channels, 1, 1), nn.Flatten())
    head = make_conv(in_channels, architecture.outputs[0], 1)
    if architecture.outputs[1:] == architecture.inputs[1:]:
        return head
    mode = "trilinear" if architecture.rank == 3 else "bilinear"
    return nn.Sequential(head, nn.Upsample(architecture.outputs[1:], mode=mode))


class PatchEmbedding(nn.Module):
    """A strided convolution over about 64 patches. The last ones are zero-padded, so no input is dropped."""

    def __init__(self, architecture: Architecture, make_conv: ConvFactory, out_channels: int) -> None:
        super().__init__()
        in_channels, height, width = architecture.inputs
        patches_per_axis = 64 if height == 1 else 8
        patch_size = [-(-height // patches_per_axis), -(-width // patches_per_axis)]
        self.grid_size = [-(-height // patch_size[0]), -(-width // patch_size[1])]
        self.pad = nn.ZeroPad2d((0, -width % patch_size[1], 0, -height % patch_size[0]))
        self.conv = make_conv(in_channels, out_channels, patch_size, patch_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.pad(x))


class AddCoordinates(nn.Module):
    """Appends a channel for each spatial axis, with each point's coordinate from −1 to 1.

    Without `includes_endpoint`, index i of n is at 2i / n − 1. That is the grid of the DFT, on which every
    second point of a grid twice as fine keeps its coordinate.
    """

    def __init__(self, includes_endpoint: bool = True) -> None:
        super().__init__()
        self.includes_endpoint = includes_endpoint

    def forward(self, x: Tensor) -> Tensor:
        if self.includes_endpoint:
            axes = [torch.linspace(-1, 1, length, device=x.device, dtype=x.dtype) for length in x.shape[2:]]
        else:
            axes = [2 * torch.arange(length, device=x.device) / length - 1 for length in x.shape[2:]]
        coordinates = torch.stack(torch.meshgrid(axes, indexing="ij")).to(x.dtype)
        return torch.cat([x, coordinates.expand(x.shape[0], *coordinates.shape)], 1)
