"""One small layer for each launcher, for the tests of the configurations that `sk.autotune` offers."""

import re
from unittest import mock

import torch

import sinbasis_kernels as sk
from sinbasis_kernels.runtime import autotune, fallback, search
from sinbasis_kernels.runtime.stages import Stage

# Each case is a layer's class name, its positional and keyword arguments, and the input's shape.
TUNING_CASES = {
    "mixers and planes": ("Sonic2d", (3, 3), {"modes": 2}, (3, 3, 10, 40)),
    "volume": ("Sonic3d", (1, 1), {"depthwise": True}, (1, 1, 10, 4, 12)),
    "signal with spectral mixers": ("Sonic1d", (1, 2), {"modes": 4}, (2, 1, 200)),
    "SONIC block": ("SonicBlock1d", (3, 10), {"modes": 2}, (1, 3, 330)),
    "convolution": ("SinConv2d", (1, 4, 3), {"tunable": True}, (1, 1, 26, 38)),
    "depthwise convolution": ("SinConv1d", (2, 2, 3), {"groups": 2}, (1, 2, 3100)),
    "linear": ("SinLinear", (70, 140), {"tunable": True}, (3, 70)),
    "weight": ("SinConv1d", (120, 2, 5), {"tunable": True}, (1, 120, 6)),
    "fused sine block": ("SinConvBlock2d", (1, 4), {}, (1, 1, 34, 42)),
    "sine block": ("SinConvBlock2d", (4, 3), {}, (1, 4, 22, 26)),
    "capsules": ("Capsule", (6, 4, 2, 2), {"iterations": 2}, (2, 6, 4)),
}
# Compiling is slow, so without --thorough a case omits the kernels that another case has. Each pattern
# matches "stage: method".
REDUNDANT_CANDIDATES = {
    "volume": "each axis|FFTs",
    "SONIC block": "core",
    "sine block": "convolution|norm",
}


def build_case(name, device, dtype):
    class_name, args, kwargs, shape = TUNING_CASES[name]
    layer = getattr(sk, class_name)(*args, **kwargs).to(device)
    return layer, torch.randn(shape).to(device, dtype).requires_grad_()


def compile_stage_calls(layer, x, omitted_pattern=None):
    """Return the stage calls of `layer` with their candidates, as `sk.autotune` finds them on a GPU."""
    list_all_candidates = Stage.list_candidates

    def list_candidates(stage):
        return [
            each
            for each in list_all_candidates(stage)
            if not (omitted_pattern and re.search(omitted_pattern, f"{stage.name}: {each.config.method}"))
        ]

    with (
        mock.patch.object(autotune, "is_on_gpu", return_value=True),
        mock.patch.object(fallback, "LAUNCH_BOUND_ELEMENT_COUNT", 0),
        mock.patch.object(Stage, "list_candidates", list_candidates),
    ):
        calls = search.collect_calls(layer, (x,), {})
        search.compile_candidates(calls)
    return calls
