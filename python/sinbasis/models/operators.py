"""Neural operators in 1-D, 2-D and 3-D: networks that never pool, and so evaluate on a grid of any size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis_kernels.sonic.resolution import scale_spacing
from sinbasis_kernels.sonic_block.shortcuts import PointwiseConv

from .architecture import Architecture
from .network import AddCoordinates, Network, build_image_head, build_vector_head

COARSEST_LEVEL_LENGTH = 16  # On a grid of this length, a SONIC layer's initial filters span the whole extent.
FNO_MODE_COUNTS = {1: (1, 32), 2: (15, 8), 3: (7, 7, 4)}  # by rank; the last axis has no negative frequency


class _SonicOperatorLayer(nn.Module):
    """A SONIC block, and then a residual MLP at each point.

    Args:
        architecture: Supplies the width, the boundary condition and the training size.
        stride: The filters' unit of length, in grid points of the training size.
    """

    def __init__(self, architecture: Architecture, stride: float) -> None:
        super().__init__()
        width, rank = architecture.width, architecture.rank
        self.training_size = architecture.inputs[-rank:]
        # Batch norm is affine at inference. Group norm would discard the amplitude of each input.
        self.block = getattr(sk, f"SonicBlock{rank}d")(
            width,
            width,
            modes=min(32, max(2, width // 2)),
            norm="batch",
            activation="gelu",
            boundary=architecture.boundary or "circular",
        )
        sk.set_spacing(self.block, 1 / stride)
        self.mlp = _build_pointwise_mlp(width, PointwiseConv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        is_signal = len(self.training_size) == 1
        x = x.squeeze(2) if is_signal else x
        x = self.block(x, scale_spacing(self.block.filter.spacing, self.training_size, x))
        x = x + self.mlp(x)
        return x.unsqueeze(2) if is_signal else x


def _build_pointwise_mlp(width: int, output_layer: nn.Module) -> nn.Module:
    return nn.Sequential(PointwiseConv(width, width), nn.GELU(), output_layer)


def build_sonic_operator(architecture: Architecture) -> Network:
    """Build a SONIC network for fields and images.

    In place of a U-Net's pooling, the filters of the first layer start at the scale of the whole grid, and
    those of each later layer at a finer scale, down to one grid point.
    """
    width, depth = architecture.width, architecture.block_count
    max_stride = max(1, max(architecture.inputs[1:]) / COARSEST_LEVEL_LENGTH)
    strides = [max_stride ** (1 - index / max(1, depth - 1)) for index in range(depth)]
    layers = [_SonicOperatorLayer(architecture, stride) for stride in strides]
    lift = PointwiseConv(architecture.inputs[0] + len(architecture.inputs[1:]), width)
    head = _build_pointwise_mlp(width, build_image_head(architecture, width, _make_pointwise_conv))
    return Network([AddCoordinates(includes_endpoint=False), lift, *layers], head)


def _make_pointwise_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    return PointwiseConv(in_channels, out_channels)


class _FourierLayer(nn.Module):
    """GELU(spectral(x) + mix(x)), where `spectral` applies a complex matrix at each low frequency."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channel_count, (*lengths, last_length) = architecture.width, architecture.inputs[1:]
        limits = FNO_MODE_COUNTS[architecture.rank]
        self.mode_counts = tuple(map(min, (*lengths, last_length // 2 + 1), limits))
        # The weight is 3-D so that `Module.to(memory_format=...)` does not change its strides.
        weight = torch.randn(math.prod(self.mode_counts), channel_count**2, 2) / channel_count
        self.weight = nn.Parameter(weight)
        self.mix = _get_conv_class(architecture)(channel_count, channel_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        # For so few frequencies, real matrix products are cheaper than an FFT, and they export to ONNX.
        channel_count, size = x.shape[1], x.shape[2:]
        first_dft, *other_dfts = [
            _make_real_dft_matrix(count, length, axis == len(size) - 1, self.weight)
            for axis, (count, length) in enumerate(zip(self.mode_counts, size, strict=True))
        ]
        cos, sin = _multiply_axis(first_dft, x.movedim(1, -1), 1).chunk(2, 1)
        spectrum = torch.stack([cos, -sin])  # the real and imaginary parts, each (N, *size, C)
        for axis, dft in enumerate(other_dfts, 3):
            cos, sin = _multiply_axis(dft, spectrum, axis).chunk(2, axis)
            spectrum = torch.stack([cos[0] + sin[1], cos[1] - sin[0]])

        matrices = self.weight.view(-1, channel_count, channel_count, 2) * 2 / math.prod(size)
        products = torch.einsum("anki,kiob->banko", spectrum.flatten(2, -2), matrices)
        times_real, times_imaginary = products.unflatten(3, self.mode_counts)
        real, imaginary = times_real[0] - times_imaginary[1], times_real[1] + times_imaginary[0]

        for axis, dft in reversed(list(enumerate(other_dfts, 2))):
            parts = torch.stack([torch.cat([real, -imaginary], axis), torch.cat([imaginary, real], axis)])
            real, imaginary = _multiply_axis(dft.T, parts, axis + 1)
        y = _multiply_axis(first_dft.T, torch.cat([real, -imaginary], 1), 1)
        return F.gelu(y.movedim(-1, 1) + self.mix(x))


def _multiply_axis(matrix: Tensor, x: Tensor, axis: int) -> Tensor:
    """Apply `matrix` along `axis` of `x`, which must not be the last axis."""
    return (matrix @ x.flatten(axis + 1)).unflatten(-1, x.shape[axis + 1 :])


def _make_real_dft_matrix(
    frequency_count: int, length: int, is_one_sided: bool, reference_tensor: Tensor
) -> Tensor:
    """Return `(2 * frequency_count, length)`: cosine rows, and then sine rows.

    The frequencies are consecutive integers: from 0 if `is_one_sided`, and otherwise centered on 0. The row
    of a frequency that would alias on a grid of `length` points is zero. `reference_tensor` supplies the
    device and the dtype.
    """
    device, dtype = reference_tensor.device, reference_tensor.dtype
    negative_count = 0 if is_one_sided else frequency_count // 2
    frequencies = (torch.arange(frequency_count, device=device, dtype=dtype) - negative_count)[:, None]
    is_resolved = (2 * frequencies >= -length) & (2 * frequencies < length + int(is_one_sided))
    angle = frequencies * torch.arange(length, device=device, dtype=dtype) * (2 * math.pi) / length
    return torch.cat([angle.cos() * is_resolved, angle.sin() * is_resolved])


def _get_conv_class(architecture: Architecture) -> type[nn.Conv2d | nn.Conv3d]:
    return nn.Conv3d if architecture.rank == 3 else nn.Conv2d


def build_fno(architecture: Architecture) -> Network:
    """Build a Fourier neural operator."""
    channel_count, size, conv_class = (
        architecture.width,
        architecture.inputs[1:],
        _get_conv_class(architecture),
    )
    layers = [_FourierLayer(architecture) for _ in range(architecture.block_count)]
    coordinates = AddCoordinates(includes_endpoint=not architecture.accepts_any_size)
    stages = coordinates, conv_class(architecture.inputs[0] + len(size), channel_count, 1), *layers
    if architecture.has_vector_head:
        return Network(stages, build_vector_head(architecture, channel_count, size))
    return Network(stages, build_image_head(architecture, channel_count, conv_class))
