"""SonicNet, a 2-D or 3-D U-Net of SONIC blocks. It needs no optional dependency."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis_kernels.sonic_block.shortcuts import PointwiseConv as PointwiseConv

from .resampling import add_upsampled, downsample

LEVEL_MODE_COUNTS = (12, 32, 64)  # at width 16; deeper levels repeat the last


def get_level_widths(width: int, level_count: int) -> list[int]:
    """Return each level's channel count.

    It triples after the first level, which takes most of the run time and is therefore narrow.
    """
    return [width * (1, 3, 6, 8)[min(level, 3)] for level in range(level_count)]


class ResidualBlock(nn.Module):
    """ReLU(GroupNorm(filter(x)) + shortcut(x)), where `shortcut` is a 1×1 convolution.

    `filter` is a SONIC layer or, if `mode_count` is None, a convolution with kernel size 3. It is not fused,
    so any other layer can replace it.
    """

    def __init__(
        self, spatial_rank: int, in_channels: int, out_channels: int, mode_count: int | None, boundary: str
    ) -> None:
        super().__init__()
        self.is_spectral = mode_count is not None
        if self.is_spectral:
            sonic_class = getattr(sk, f"Sonic{spatial_rank}d")
            self.filter = sonic_class(
                in_channels, out_channels, modes=mode_count, bias=False, boundary=boundary
            )
        else:
            conv_class = getattr(nn, f"Conv{spatial_rank}d")
            self.filter = conv_class(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.GroupNorm(math.gcd(8, out_channels), out_channels)
        self.shortcut = PointwiseConv(in_channels, out_channels, bias=False)
        if in_channels == out_channels:
            nn.init.eye_(self.shortcut.weight)

    def forward(self, x: Tensor, spacing: Tensor | None) -> Tensor:
        y = self.filter(x, spacing) if self.is_spectral and spacing is not None else self.filter(x)
        return (self.norm(y) + self.shortcut(x)).relu_()


class SonicNet(nn.Module):
    """A U-Net of SONIC blocks, from images `(N, in_channels, *size)` to logits `(N, out_channels, *size)`.

    Each block computes `ReLU(GroupNorm(SONIC(x)) + Conv1×1(x))`. The encoder downsamples by average pooling.
    The decoder reduces the channels with a 1×1 convolution, upsamples linearly and adds the skip connection.
    `size` has 2 or 3 axes, and need not be a multiple of the strides.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of classes.
        strides: For each downsampling step, the pooling size along each axis. The length of an entry sets the
            spatial rank, and there are `len(strides) + 1` levels.
        width: The channel count of the first level. The next levels have 3, 6 and then 8 times as many. The
            mode counts, 12, 32 and then 64 at width 16, are proportional to it.
        hybrid: Whether the finest level uses convolutions with kernel size 3 in place of SONIC layers. The
            network is then valid at one spacing only.
        deep_supervision: Whether each level but the coarsest has a head, and `forward` returns all their
            logits. Setting the attribute of that name to False turns the additional outputs off.
        boundary: The boundary condition of the SONIC layers: "circular" or "zeros".

    Example:
        >>> import torch
        >>> model = SonicNet(in_channels=1, out_channels=3, strides=[(2, 2, 1), (2, 2, 2)], width=4)
        >>> model(torch.zeros(1, 1, 12, 14, 5), spacing=torch.tensor([0.5, 0.5, 1.0])).shape
        torch.Size([1, 3, 12, 14, 5])
        >>> model = SonicNet(1, 3, strides=[(2, 2), (2, 2)], width=4, deep_supervision=True)
        >>> [tuple(logits.shape) for logits in model(torch.zeros(1, 1, 16, 16))]
        [(1, 3, 16, 16), (1, 3, 8, 8)]
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        strides: Sequence[Sequence[int]] = ((2, 2, 2), (2, 2, 2)),
        *,
        width: int = 16,
        hybrid: bool = False,
        deep_supervision: bool = False,
        boundary: str = "circular",
    ) -> None:
        super().__init__()
        self.strides, self.deep_supervision = [tuple(stride) for stride in strides], deep_supervision
        spatial_rank, widths = len(strides[0]), get_level_widths(width, len(strides) + 1)

        def build_block(level: int, block_in_channels: int, block_out_channels: int) -> nn.Module:
            if hybrid and level == 0:
                return ResidualBlock(spatial_rank, block_in_channels, block_out_channels, None, boundary)
            mode_count = max(2, LEVEL_MODE_COUNTS[min(level, 2)] * width // 16)
            block_class = getattr(sk, f"SonicBlock{spatial_rank}d")
            return block_class(block_in_channels, block_out_channels, modes=mode_count, boundary=boundary)

        def build_stage(level: int, stage_in_channels: int, block_count: int) -> nn.ModuleList:
            channel_pairs = itertools.pairwise([stage_in_channels] + [widths[level]] * block_count)
            return nn.ModuleList(build_block(level, *channel_pair) for channel_pair in channel_pairs)

        coarsest_level = len(strides)
        decoder_levels = range(coarsest_level)
        self.down = nn.ModuleList(
            build_stage(level, channel_count, block_count=5 if level == coarsest_level else 3 if level else 1)
            for level, channel_count in enumerate([in_channels, *widths[:-1]])
        )
        self.narrow = nn.ModuleList(
            PointwiseConv(widths[level + 1], widths[level]) for level in decoder_levels
        )
        self.up = nn.ModuleList(build_stage(level, widths[level], block_count=2) for level in decoder_levels)
        self.heads = nn.ModuleList(
            PointwiseConv(widths[level], out_channels)
            for level in decoder_levels
            if deep_supervision or level == 0
        )

    def forward(self, x: Tensor, spacing: Tensor | None = None) -> Tensor | list[Tensor]:
        """Compute the logits of each pixel or voxel.

        Args:
            x: Images, `(N, in_channels, *size)`.
            spacing: The sample spacing divided by that of the training data, `(rank,)` or `(N, rank)`. The
                same ratio applies at every level. None means 1 on every axis.

        Returns:
            Logits `(N, out_channels, *size)` or, with `deep_supervision`, a list with the logits of each
            level but the coarsest, finest first.
        """
        skips: list[Tensor] = []
        outputs: list[Tensor] = []
        for level, stage in enumerate(self.down):
            if level > 0:
                skips.append(x)
                x = downsample(x, self.strides[level - 1])
            for block in stage:  # type: ignore[attr-defined]
                x = block(x, spacing)
        for level in reversed(range(len(skips))):
            x = add_upsampled(skips.pop(), self.narrow[level](x), self.strides[level])
            for block in self.up[level]:  # type: ignore[attr-defined]
                x = block(x, spacing)
            if self.deep_supervision or level == 0:
                outputs.insert(0, self.heads[level](x))
        return outputs if self.deep_supervision else outputs[0]
