"""The networks built from the layers of `sinbasis_kernels`. `sk.fold` turns a sine one into its baseline."""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis_kernels.runtime.fallback import get_hook_reason
from sinbasis_kernels.sonic.resolution import scale_spacing

from ..utils.interpolation import resize_tensor
from .architecture import Architecture
from .network import (
    BlockFactory,
    ConvFactory,
    Network,
    PatchEmbedding,
    build_encoder,
    build_image_head,
    build_vector_head,
)

_STAGE_CLASSES_BY_RANK: dict[int, tuple[Any, Any]] = {
    2: (sk.SonicBlock2d, nn.MaxPool2d),
    3: (sk.SonicBlock3d, nn.MaxPool3d),
}


def _build_convolutional_network(
    architecture: Architecture, make_block: BlockFactory, make_head_conv: ConvFactory
) -> Network:
    """Build an encoder with a linear head or, for image outputs, a U-Net."""
    encoder = build_encoder(architecture, make_block)
    if architecture.accepts_any_size:
        for stage, size in zip(encoder.stages, encoder.sizes, strict=False):
            stage.training_size = size  # type: ignore[assignment]
    *skip_channel_counts, channel_count = encoder.channel_counts
    if len(architecture.outputs) == 1:
        return Network(encoder.stages, build_vector_head(architecture, channel_count, encoder.output_size))
    decoder = []
    for level, skip_channel_count in reversed(list(enumerate(skip_channel_counts))):
        out_channels = skip_channel_count if level else architecture.width
        decoder.append(make_block(channel_count + skip_channel_count, out_channels, (1, 1)))
        channel_count = out_channels
    return Network(encoder.stages, build_image_head(architecture, channel_count, make_head_conv), decoder)


def _get_kernel_size(architecture: Architecture) -> tuple[int, int]:
    return (1, 9) if architecture.inputs[1] == 1 else (3, 3)


def _get_sine_block_factory(architecture: Architecture) -> BlockFactory:
    kernel_size = _get_kernel_size(architecture)
    return lambda in_channels, out_channels, pool_size: sk.SinConvBlock2d(
        in_channels, out_channels, kernel_size, pool=pool_size, **architecture.sine_options
    )


def build_cnn(architecture: Architecture) -> Network:
    """Build a CNN of `SinConvBlock2d` blocks."""
    make_head_conv = functools.partial(sk.SinConv2d, **architecture.sine_options)
    return _build_convolutional_network(architecture, _get_sine_block_factory(architecture), make_head_conv)


class SonicStage(nn.Module):
    """A SONIC block with batch norm, and then max pooling. `block_options` are the block's keywords.

    Attributes:
        training_size: If it is set, an input of another size covers the same extent, and the block's spacing
            is scaled accordingly.
    """

    training_size: tuple[int, ...] | None = None

    def __init__(
        self, in_channels: int, out_channels: int, pool_size: tuple[int, ...], **block_options: Any
    ) -> None:
        super().__init__()
        block_class, pool_class = _STAGE_CLASSES_BY_RANK[len(pool_size)]
        self.block = block_class(in_channels, out_channels, norm="batch", **block_options)
        self.pool = pool_class(pool_size) if max(pool_size) > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if self.training_size and x.shape[2:] != self.training_size:
            y = self.block(x, scale_spacing(self.block.filter.spacing, self.training_size, x))
            # A maximum depends on the extent and the point count of its window, so both are as in training.
            return self.pool(resize_tensor(y, self.training_size))
        is_plain_block = type(self.block) in (sk.SonicBlock2d, sk.SonicBlock3d)
        if not x.is_cpu or not is_plain_block or get_hook_reason(self.block):
            return self.pool(self.block(x))
        # On a CPU, it is faster to call the children, so that the ReLU acts on the pooled values.
        y = self.block.norm(self.block.filter(x))
        return self.pool(y if self.block.shortcut is None else y + self.block.shortcut(x)).relu()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Rename the keys of run formats 1 and 2, in which a stage is an `nn.Sequential`."""
        for old_name, name in (("0.", "block.filter."), ("1.", "block.norm.")):
            for key in [key for key in state_dict if key.startswith(prefix + old_name)]:
                state_dict[prefix + name + key.removeprefix(prefix + old_name)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


def build_sonic_cnn(architecture: Architecture) -> Network:
    """Build a CNN of SONIC stages without shortcuts."""

    def make_block(in_channels: int, out_channels: int, pool_size: tuple[int, ...]) -> nn.Module:
        mode_count, boundary = min(32, max(2, out_channels // 4)), architecture.boundary or "circular"
        return SonicStage(
            in_channels, out_channels, pool_size, modes=mode_count, boundary=boundary, shortcut=None
        )

    return _build_convolutional_network(architecture, make_block, nn.Conv2d)


def build_sonic_hybrid(architecture: Architecture) -> Network:
    """Build one convolution block, for local features, and then SONIC stages with shortcuts.

    With vector outputs, the convolution is the first stage, and each later one starts with a depthwise
    convolution. In a U-Net it precedes the stages, so that the last decoder block gets its features at full
    resolution.
    """
    make_conv_block = _get_sine_block_factory(architecture)

    def make_sonic_stage(in_channels: int, out_channels: int, pool_size: tuple[int, ...]) -> nn.Module:
        mode_count, boundary = min(32, max(4, out_channels // 3)), architecture.boundary or "zeros"
        return SonicStage(in_channels, out_channels, pool_size, modes=mode_count, boundary=boundary)

    def make_local_sonic_stage(in_channels: int, out_channels: int, pool_size: tuple[int, ...]) -> nn.Module:
        kernel_size = _get_kernel_size(architecture)
        depthwise = nn.Conv2d(
            in_channels, in_channels, kernel_size, padding="same", groups=in_channels, bias=False
        )
        return nn.Sequential(depthwise, make_sonic_stage(in_channels, out_channels, pool_size))

    if len(architecture.outputs) == 1:
        factories = itertools.chain([make_conv_block], itertools.repeat(make_local_sonic_stage))
        return _build_convolutional_network(architecture, lambda *args: next(factories)(*args), nn.Conv2d)
    in_channels, *size = architecture.inputs
    lifted_architecture = architecture.replace(inputs=(architecture.width, *size))
    network = _build_convolutional_network(lifted_architecture, make_sonic_stage, nn.Conv2d)
    network.lift = make_conv_block(in_channels, architecture.width, (1, 1))
    return network


class Transformer(nn.Module):
    """Pre-norm encoder layers with one token for each position of a feature map `(N, C, *grid_size)`.

    `places` is the learned position embedding. Its name is a state-dict key.
    """

    def __init__(self, channel_count: int, grid_size: list[int], depth: int) -> None:
        super().__init__()
        self.places = nn.Parameter(0.02 * torch.randn(math.prod(grid_size), channel_count))
        layers = [
            nn.TransformerEncoderLayer(
                channel_count,
                nhead=4,
                dim_feedforward=2 * channel_count,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(depth)
        ]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(channel_count))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.flatten(2).mT + self.places).mT.unflatten(2, x.shape[2:])


def build_vit(architecture: Architecture) -> Network:
    """Build a vision transformer. Its only sine layer is the patch embedding."""
    channel_count = 4 * architecture.width
    make_conv = functools.partial(sk.SinConv2d, **architecture.sine_options)
    embedding = PatchEmbedding(architecture, make_conv, channel_count)
    stages = embedding, Transformer(channel_count, embedding.grid_size, architecture.block_count)
    return Network(stages, build_vector_head(architecture, channel_count, embedding.grid_size))


class _PrimaryCapsules(nn.Module):
    """Maps a feature map to `(N, capsule_count, CAPSULE_DIM)`, each capsule squashed to a norm below 1."""

    CAPSULE_DIM = 8
    CAPSULES_PER_POSITION = 8

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, self.CAPSULES_PER_POSITION * self.CAPSULE_DIM, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x).movedim(1, -1)
        capsules = x.unflatten(-1, (self.CAPSULES_PER_POSITION, self.CAPSULE_DIM)).flatten(1, -2)
        squared_norm = capsules.square().sum(-1, keepdim=True)
        return F.normalize(capsules, dim=-1) * (squared_norm / (1 + squared_norm))


def build_capsule_network(architecture: Architecture) -> Network:
    """Build a capsule network. Its only sine weights are the vote matrices.

    For every task, 10 output capsules of dimension 16 feed a linear head.
    """
    identity_architecture = architecture.replace(tunable=False, basis="identity")
    encoder = build_encoder(architecture, _get_sine_block_factory(identity_architecture))
    stages, primary = nn.ModuleList(encoder.stages), _PrimaryCapsules(encoder.channel_counts[-1])
    sk.fold(stages)
    primary_capsule_count = primary.CAPSULES_PER_POSITION * math.prod(encoder.output_size)
    routing = sk.SinCapsule(primary_capsule_count, primary.CAPSULE_DIM, 10, 16, **architecture.sine_options)
    # At initialization the routing outputs are close to zero, hence the layer norm and its small eps.
    readout = nn.Flatten(), nn.LayerNorm(160, eps=1e-10), nn.Linear(160, architecture.outputs[0])
    return Network(list(stages), nn.Sequential(primary, routing, *readout))
