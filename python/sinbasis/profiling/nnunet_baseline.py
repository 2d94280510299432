"""nnU-Net's default network for volumes, as a baseline of SonicNet that needs only torch."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

BASE_WIDTH, MAX_WIDTH = 32, 320
MIN_FEATURE_MAP_LENGTH = 4


def plan_strides(size: Sequence[int]) -> list[tuple[int, ...]]:
    """Return each downsampling step. An axis is halved while it is even and stays at least 4 long."""
    stride = tuple(2 if length % 2 == 0 and length >= 2 * MIN_FEATURE_MAP_LENGTH else 1 for length in size)
    if max(stride) == 1:
        return []
    return [stride, *plan_strides([length // step for length, step in zip(size, stride, strict=True)])]


def _build_stage(in_channels: int, out_channels: int, stride: tuple[int, ...] = (1, 1, 1)) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channel_count, step in ((in_channels, stride), (out_channels, 1)):
        layers += [
            nn.Conv3d(channel_count, out_channels, 3, step, padding=1),  # type: ignore[arg-type]
            nn.InstanceNorm3d(out_channels, affine=True),
            nn.LeakyReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class PlainConvUNet(nn.Module):
    """A U-Net with two convolutions per stage, and 32 channels that double at each level up to 320.

    It has one head, like the SonicNet that it is compared with.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of classes.
        size: The input's spatial size, which sets the number of levels.
    """

    def __init__(self, in_channels: int, out_channels: int, size: Sequence[int]) -> None:
        super().__init__()
        strides = plan_strides(size)
        widths = [min(BASE_WIDTH << level, MAX_WIDTH) for level in range(len(strides) + 1)]
        steps = list(zip(itertools.pairwise(widths), strides, strict=True))
        self.stem = _build_stage(in_channels, BASE_WIDTH)
        self.down = nn.ModuleList(_build_stage(fine, coarse, stride) for (fine, coarse), stride in steps)
        self.upsample = nn.ModuleList(
            nn.ConvTranspose3d(coarse, fine, stride, stride)  # type: ignore[arg-type]
            for (fine, coarse), stride in reversed(steps)
        )
        self.up = nn.ModuleList(_build_stage(2 * fine, fine) for fine in reversed(widths[:-1]))
        self.head = nn.Conv3d(BASE_WIDTH, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        for upsample, stage in zip(self.upsample, self.up, strict=True):
            x = stage(torch.cat([upsample(x), skips.pop()], 1))
        return self.head(x)
