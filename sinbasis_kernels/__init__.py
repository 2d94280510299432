"""Fused SinBasis and SONIC operators and layers for PyTorch."""

from .block.layers import SinConvBlock2d
from .capsule.layers import Capsule, SinCapsule
from .conversion import convert, fold
from .explanation import explain
from .optim import group_parameters
from .runtime import flops
from .runtime.backends import BackendError, backend
from .sine.functional import sin_conv, sin_linear
from .sine.layers import SinConv1d, SinConv2d, SinConv3d, SinLinear
from .sonic.functional import sonic_conv, spectral_conv
from .sonic.global_filter import GlobalFilter2d
from .sonic.layers import Sonic1d, Sonic2d, Sonic3d, set_spacing
from .sonic.modes import Modes
from .sonic_block.layers import SonicBlock1d, SonicBlock2d, SonicBlock3d
from .tuning import autotune, precompile

flops.register_flop_formulas()

__version__ = "0.2.0.dev0"

__all__ = [
    "BackendError",
    "Capsule",
    "GlobalFilter2d",
    "Modes",
    "SinCapsule",
    "SinConv1d",
    "SinConv2d",
    "SinConv3d",
    "SinConvBlock2d",
    "SinLinear",
    "Sonic1d",
    "Sonic2d",
    "Sonic3d",
    "SonicBlock1d",
    "SonicBlock2d",
    "SonicBlock3d",
    "autotune",
    "backend",
    "convert",
    "explain",
    "fold",
    "group_parameters",
    "precompile",
    "set_spacing",
    "sin_conv",
    "sin_linear",
    "sonic_conv",
    "spectral_conv",
]
