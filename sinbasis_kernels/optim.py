"""`group_parameters`, which exempts the filters' and the sines' own parameters from weight decay."""

from typing import Any

from torch import nn

from .sine.layers import SineLayer
from .sine.params import TUNABLE_PARAMETER_NAMES
from .sonic.layers import SonicNd


def group_parameters(model: nn.Module) -> list[dict[str, Any]]:
    """Return a model's parameters as optimizer groups, with no weight decay on the modes, A, B and φ.

    Zero is no neutral value for those. Decay would pull each SONIC mode toward a damping and a diffusion of
    1 and no direction, and a tunable sine toward a constant.

    Args:
        model: Any module.

    Returns:
        Two groups for a `torch.optim` optimizer, of which either may be empty. The first takes the
        optimizer's weight decay. The second has a `weight_decay` of 0, and holds each SONIC layer's
        `raw_modes` and each sine layer's `amplitude`, `frequency` and `phase`.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> optimizer = torch.optim.AdamW(sk.group_parameters(sk.Sonic2d(8, 8)), weight_decay=0.05)
        >>> [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups]
        [(3, 0.05), (1, 0.0)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    exempt_ids = {
        id(parameter)
        for layer in model.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if (isinstance(layer, SonicNd) and name == "raw_modes")
        or (isinstance(layer, SineLayer) and name in TUNABLE_PARAMETER_NAMES)
    }
    return [
        {"params": [each for each in model.parameters() if id(each) not in exempt_ids]},
        {"params": [each for each in model.parameters() if id(each) in exempt_ids], "weight_decay": 0.0},
    ]
