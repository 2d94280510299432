"""Networks for images, volumes and spectra, built by name. A spectrum is an image of height 1."""

from torch import nn

import sinbasis_kernels as sk

from .. import InputError
from . import baselines, families, operators
from .architecture import LATEST_REVISION, Architecture
from .network import Network

__all__ = ["LATEST_REVISION", "Architecture", "Network", "build_network"]

_FAMILY_BUILDERS = {
    "cnn": families.build_cnn,
    "vit": families.build_vit,
    "capsule": families.build_capsule_network,
    "sonic": families.build_sonic_cnn,
    "hybrid": families.build_sonic_hybrid,
    "fno": operators.build_fno,
    "siren": baselines.build_siren,
}


def build_network(architecture: Architecture, pretrained: bool = False) -> Network:
    """Build the network that `architecture` describes.

    With the same seed, a baseline (`cnn`) and its sine variants (`sin-cnn`) have the same initial effective
    weights: the baseline is built from identity-basis sine layers, which `sk.fold` then replaces.

    Args:
        architecture: The model name, the input and output shapes, and the hyperparameters.
        pretrained: Whether a `timm:NAME` model downloads its pretrained weights. Other models ignore it.

    Returns:
        A network in training mode that maps `(N, *architecture.inputs)` to `(N, *architecture.outputs)`.

    Raises:
        InputError: If `outputs` is an image shape and the model has only a vector head, if the model does
            not support volumes, or if timm cannot create the backbone.

    Example:
        >>> import torch
        >>> network = build_network(Architecture("sin-cnn", inputs=(1, 16, 16), outputs=(10,), width=4))
        >>> network(torch.zeros(2, 1, 16, 16)).shape
        torch.Size([2, 10])
    """
    name, family = architecture.name, architecture.family
    if architecture.rank == 3 and not architecture.accepts_any_size:
        raise InputError(
            f"{name} does not support volumes, and the inputs are read as {architecture.inputs}; "
            "use sonic or fno, or pass --frames for videos, or --channel-axis first or last for images"
        )
    if len(architecture.outputs) not in (1, len(architecture.inputs)):
        raise InputError(
            f"the inputs have the shape {architecture.inputs} and the targets {architecture.outputs}; "
            "both must be volumes, or neither"
        )
    if name == "sonic" and architecture.is_operator:
        return operators.build_sonic_operator(architecture)
    if len(architecture.outputs) > 1 and family not in ("cnn", "sonic", "hybrid", "fno"):
        raise InputError(
            f"{name} does not support image outputs; "
            "use sin-cnn, cnn, fourier-cnn, sonic, sonic-hybrid or fno"
        )
    if family not in _FAMILY_BUILDERS:
        return baselines.build_timm_network(architecture, pretrained)
    if name.startswith("sin-"):
        return _FAMILY_BUILDERS[family](architecture)
    input_encoding: nn.Module | None = None
    if name.startswith("fourier-"):
        input_encoding = baselines.FourierFeatures(architecture.inputs[0], is_trainable=architecture.tunable)
        architecture = architecture.replace(inputs=(input_encoding.out_channels, *architecture.inputs[1:]))
    network = _FAMILY_BUILDERS[family](architecture.replace(tunable=False, basis="identity"))
    sk.fold(network)
    if input_encoding is not None:
        network.lift = input_encoding
    return network
