"""Baselines with other kinds of periodic features (Fourier features, SIREN), and timm backbones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sinbasis_kernels.utils.precision import disable_autocast

from .. import InputError
from .architecture import Architecture
from .network import AddCoordinates, Network, PatchEmbedding, build_vector_head


class FourierFeatures(nn.Module):
    """Appends the sine and cosine of random projections of each pixel's values and coordinates."""

    PROJECTION_COUNT = 8

    def __init__(self, in_channels: int, is_trainable: bool) -> None:
        super().__init__()
        self.out_channels = in_channels + 2 * self.PROJECTION_COUNT
        self.places = AddCoordinates()
        projection = torch.randn(self.PROJECTION_COUNT, in_channels + 2, 1, 1)
        projection[:, in_channels:] *= 2 * math.pi
        self.projection = nn.Parameter(projection, requires_grad=is_trainable)

    def forward(self, x: Tensor) -> Tensor:
        with disable_autocast(x):
            angle = F.conv2d(self.places(x), self.projection)
        return torch.cat([x, angle.sin(), angle.cos()], 1)


class _SineActivation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


def build_siren(architecture: Architecture) -> Network:
    """Build a SIREN: an MLP with sine activations, applied to each patch's embedding and coordinates.

    The weights are uniform within ±√(6 / fan_in), which preserves the variance of the activations.
    """
    channel_count = 4 * architecture.width
    embedding = PatchEmbedding(architecture, nn.Conv2d, channel_count - 2)
    stages: list[nn.Module] = [embedding, AddCoordinates()]
    for _ in range(architecture.block_count):
        conv = nn.Conv2d(channel_count, channel_count, 1)
        nn.init.kaiming_uniform_(conv.weight)
        stages += [conv, _SineActivation()]
    return Network(stages, build_vector_head(architecture, channel_count, embedding.grid_size))


class _TimmBackbone(nn.Module):
    """Resizes the input to a size that the timm model supports, and returns its last feature map as NCHW."""

    def __init__(self, name: str, input_shape: tuple[int, ...], pretrained: bool, **options: Any) -> None:
        from .resnets import timm  # Importing `resnets` registers the SONIC ResNets with timm.

        super().__init__()
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no model named {name!r}; timm.list_pretrained() lists the models")
        try:
            self.model = timm.create_model(
                name, pretrained, in_chans=input_shape[0], features_only=True, out_indices=(-1,), **options
            )
        except RuntimeError as error:
            raise InputError(f"timm cannot create a feature extractor from {name}: {error}") from None
        pretrained_config: Any = self.model.pretrained_cfg
        if pretrained_config.get("fixed_input_size"):
            self.input_size = pretrained_config["input_size"][1:]
        else:
            self.input_size = [max(64, length) for length in input_shape[1:]]

    def forward(self, x: Tensor) -> Tensor:
        (y,) = self.model(F.interpolate(x, self.input_size, mode="bilinear"))
        return y.movedim(-1, 1) if getattr(self.model, "output_fmt", None) == "NHWC" else y


def build_timm_network(architecture: Architecture, pretrained: bool = False) -> Network:
    """Build a `timm:NAME` model or a SONIC ResNet, with a new head on its last feature map."""
    name, input_shape = architecture.name, architecture.inputs
    if architecture.family == "timm":
        backbone = _TimmBackbone(name.removeprefix("timm:"), input_shape, pretrained)
    else:
        boundary = architecture.boundary or "circular"
        backbone = _TimmBackbone(name.replace("-", "_"), input_shape, pretrained=False, boundary=boundary)
    with torch.no_grad():
        _, channel_count, *size = backbone.eval()(torch.zeros(1, *input_shape)).shape
    return Network([backbone.train()], build_vector_head(architecture, channel_count, size))
