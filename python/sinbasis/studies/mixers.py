"""A single-resolution network with a choice of spatial mixer, so that a comparison varies nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

import sinbasis_kernels as sk

from ..models.families import Transformer
from ..models.sonicnet import PointwiseConv, ResidualBlock


class _ZeroDirections(nn.Module):
    """A parametrization of `raw_modes` that zeroes the direction columns, which makes the modes isotropic."""

    def forward(self, raw_modes: Tensor) -> Tensor:
        return torch.cat([raw_modes[:, :4], torch.zeros_like(raw_modes[:, 4:6]), raw_modes[:, 6:]], 1)


def _make_isotropic(layer: sk.Sonic2d) -> None:
    """Constrain the layer's modes to be isotropic.

    The diffusion then sets a mode's spatial extent. It is initialized to give the oriented mode's extent,
    1 / damping.
    """
    layer.raw_modes.data[:, 6] = -layer.raw_modes.data[:, 2]
    parametrize.register_parametrization(layer, "raw_modes", _ZeroDirections())


class TabulatedFilter(nn.Module):
    """A learned half spectrum between optional channel mixers.

    For another input size, the table is zero-padded or cropped, so each frequency keeps its value.
    """

    def __init__(self, response: Tensor, in_mix: Tensor | None = None, out_mix: Tensor | None = None) -> None:
        super().__init__()
        self.table, self.in_mix, self.out_mix = nn.Parameter(torch.view_as_real(response)), in_mix, out_mix

    def forward(self, x: Tensor, spacing: Tensor | None = None) -> Tensor:
        table, table_height, (height, width) = self.table, self.table.shape[1], x.shape[2:]
        if height != table_height:
            top = height // 2 - table_height // 2
            padding = 0, 0, 0, width // 2 + 1 - table.shape[2], top, height - table_height - top
            table = torch.fft.ifftshift(F.pad(torch.fft.fftshift(table, 1), padding), 1)
        return sk.spectral_conv(x, torch.view_as_complex(table), self.in_mix, self.out_mix)


class _GFNetFilter(TabulatedFilter):
    """GFNet's depthwise global filter, followed by a 1×1 convolution."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__(sk.GlobalFilter2d(width, size).frequency_response().detach())
        self.mix = PointwiseConv(width, width, bias=False)

    def forward(self, x: Tensor, spacing: Tensor | None = None) -> Tensor:
        return self.mix(super().forward(x, spacing))


class _TransformerBlock(nn.Module):
    """A residual transformer over patches. For another input size, its position embedding is interpolated."""

    def __init__(self, width: int, depth: int, size: int, patch_size: int) -> None:
        super().__init__()
        grid_length = size // patch_size
        self.grid_size = [grid_length] * 2
        self.embed = nn.Conv2d(width, 2 * width, patch_size, patch_size)
        self.transformer = Transformer(2 * width, self.grid_size, depth)
        # The position embedding starts sinusoidal: a random one needs most of a short run to learn adjacency.
        angles = torch.arange(grid_length)[:, None] * torch.logspace(0.2, -1, width // 2)
        axis_embedding = torch.cat([angles.cos(), angles.sin()], 1).expand(grid_length, -1, -1)
        position_embedding = torch.cat([axis_embedding, axis_embedding.transpose(0, 1)], 2)
        self.transformer.places.data = position_embedding.flatten(0, 1)
        self.expand = nn.ConvTranspose2d(2 * width, width, patch_size, patch_size)

    def forward(self, x: Tensor, spacing: Tensor | None) -> Tensor:
        tokens = self.embed(x)
        position_embedding = self.transformer.places.T.unflatten(1, self.grid_size)[None]
        tokens = tokens + F.interpolate(position_embedding, tokens.shape[2:], mode="bilinear")
        mixed = self.transformer.layers(tokens.flatten(2).mT).mT.unflatten(2, tokens.shape[2:])
        return (x + self.expand(mixed)).relu()


def _build_block(
    mixer: str, block_index: int, width: int, mode_count: int, size: int, boundary: str
) -> ResidualBlock:
    block = ResidualBlock(2, width, width, None if mixer in ("cnn", "dilated") else mode_count, boundary)
    layer = block.filter
    if mixer == "dilated":
        layer.dilation = layer.padding = (2 ** (block_index % 4),) * 2
    elif mixer == "isotropic":
        _make_isotropic(layer)
    elif mixer == "table":
        block.filter = TabulatedFilter(layer.frequency_response(size).detach(), layer.in_mix, layer.out_mix)
    elif mixer == "gfnet":
        block.filter = _GFNetFilter(width, size)
    return block


class MixerNetwork(nn.Module):
    """A stem, SonicNet's residual blocks at one resolution, and a pointwise head.

    Args:
        stem: Maps the input to `(N, width, size, size)`.
        out_channels: The number of output channels.
        size: The height and width of the feature maps in training.
        width: The number of channels in the blocks.
        depth: The number of blocks, or of transformer layers.
        mixer: "sonic", "isotropic", "table" (initialized to SONIC's frequency response), "gfnet", "cnn",
            "dilated" or "vit".
        mode_count: The number of modes of each SONIC layer.
        boundary: The boundary condition of the SONIC layers.
        patch_size: The patch size of "vit".
    """

    def __init__(
        self,
        stem: nn.Module,
        *,
        out_channels: int,
        size: int,
        width: int,
        depth: int,
        mixer: str,
        mode_count: int,
        boundary: str,
        patch_size: int,
    ) -> None:
        super().__init__()
        self.stem, self.head = stem, PointwiseConv(width, out_channels)
        self.blocks = nn.ModuleList(
            [_TransformerBlock(width, depth, size, patch_size)]
            if mixer == "vit"
            else [_build_block(mixer, index, width, mode_count, size, boundary) for index in range(depth)]
        )

    def forward(self, x: Tensor, spacing: Tensor | None = None) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, spacing)
        return self.head(x)
