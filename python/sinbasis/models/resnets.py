"""SONIC ResNets. Importing this module registers `sonic_resnet18` and `sonic_resnet50` with timm."""

from typing import Any

import timm
from timm.models import register_model
from torch import nn

import sinbasis_kernels as sk


def _create_sonic_resnet(
    base_name: str, pretrained: bool, boundary: str = "circular", **options: Any
) -> nn.Module:
    """Create timm's `base_name` and replace its 3×3 convolutions, outside the stem, with SONIC layers."""
    if pretrained:
        raise RuntimeError(f"sonic_{base_name} has no pretrained weights")
    model = timm.create_model(base_name, **options)
    for layer_name in sk.convert(model, "sonic", include="layer*").changed:
        model.get_submodule(layer_name).boundary = boundary  # type: ignore[assignment]
    return model


@register_model
def sonic_resnet18(pretrained: bool = False, **options: Any) -> nn.Module:
    """Create timm's ResNet-18 with a `Sonic2d` in place of each of its 16 convolutions of size 3×3.

    The stem and the 1×1 shortcuts are unchanged.

    Args:
        pretrained: Must be False, because there are no pretrained weights.
        **options: `boundary`, the boundary condition of the SONIC layers ("circular", the default, or
            "zeros"), and the arguments of timm's `resnet18`, such as `num_classes` and `in_chans`.

    Returns:
        A model that maps images `(N, in_chans, H, W)` to logits `(N, num_classes)`.

    Raises:
        RuntimeError: If `pretrained` is True.

    Example:
        >>> import timm
        >>> import torch
        >>> import sinbasis.models.resnets
        >>> model = timm.create_model("sonic_resnet18", num_classes=10, boundary="zeros")
        >>> model(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """
    return _create_sonic_resnet("resnet18", pretrained, **options)


@register_model
def sonic_resnet50(pretrained: bool = False, **options: Any) -> nn.Module:
    """Create timm's ResNet-50 with a `Sonic2d` in place of each of its 16 convolutions of size 3×3.

    The stem and the 1×1 convolutions are unchanged.

    Args:
        pretrained: Must be False, because there are no pretrained weights.
        **options: `boundary`, the boundary condition of the SONIC layers ("circular", the default, or
            "zeros"), and the arguments of timm's `resnet50`, such as `num_classes` and `in_chans`.

    Returns:
        A model that maps images `(N, in_chans, H, W)` to logits `(N, num_classes)`.

    Raises:
        RuntimeError: If `pretrained` is True.

    Example:
        >>> import timm
        >>> import sinbasis.models.resnets
        >>> import sinbasis_kernels as sk
        >>> model = timm.create_model("sonic_resnet50", num_classes=10)
        >>> sum(isinstance(layer, sk.Sonic2d) for layer in model.modules())
        16
    """
    return _create_sonic_resnet("resnet50", pretrained, **options)
