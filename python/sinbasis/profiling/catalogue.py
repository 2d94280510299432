"""The kinds of workload, and their standard shapes. It imports no torch, so that `--help` can list them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple


class WorkloadKind(NamedTuple):
    builder: str  # the function in `builders` that takes the size, the fields' values and `options`
    fields: tuple[str, ...]  # the names of the numbers between a shape's batch and its size
    shapes: list[tuple[int, ...]]
    ranks: tuple[int, ...] = (2, 3)  # the supported numbers of spatial axes; one size means the first
    options: Mapping[str, Any] = {}


_SONIC = "build_square_sonic", ("channels", "modes")
_SONIC_BLOCK = "build_sonic_block", ("channels", "modes")
_SINE_CONV = "build_sine_conv", ("in", "out", "kernel", "stride")
_SINE_LINEAR = "build_sine_linear", ("in", "out")
_LINEAR_SHAPES: list[tuple[int, ...]] = [(16, 4096, 4096), (64, 768, 3072), (2048, 768, 768)]
_VOLUMES = (40, 56, 40), (20, 160, 160), (19, 384, 384), (96, 96, 96), (128, 128, 128)
_CONVOLUTIONS: list[tuple[int, ...]] = [
    (64, 1, 32, 3, 1, 128),
    (64, 32, 64, 3, 1, 64),
    (64, 256, 256, 3, 1, 14),
    (64, 1, 192, 16, 16, 128),
]
KINDS = {
    "sonic": WorkloadKind(
        *_SONIC,
        [
            (32, 64, 12, 128),
            (128, 64, 32, 56),
            (128, 128, 32, 28),
            (128, 256, 32, 14),
            (128, 512, 32, 7),
            (24, 64, 64, 64),
        ],
    ),
    "sonic-3d": WorkloadKind(
        *_SONIC, [(2, 32, modes, *size) for size in _VOLUMES for modes in (8, 16)], ranks=(3,)
    ),
    "sonic-large": WorkloadKind(
        *_SONIC,
        [
            (16, 32, 16, 224),
            (16, 32, 16, 256),
            (4, 32, 16, 512),
            (32, 32, 16, 80, 301),
            (32, 32, 16, 301, 98),
            (16, 32, 16, 127, 251),
        ],
    ),
    "sonic-1d": WorkloadKind(
        *_SONIC, [(256, 64, 16, 100), (64, 64, 16, 4096), (4, 64, 16, 65536)], ranks=(1,)
    ),
    "sonic-stem": WorkloadKind(
        "build_sonic",
        ("in", "out", "modes"),
        [(16, 3, 64, 16, 224), (2, 1, 32, 16, 96, 96, 96), (64, 4, 4, 32, 64)],
    ),
    "sonic-depthwise": WorkloadKind(
        "build_square_sonic",
        ("channels",),
        [(8, 768, 64), (8, 768, 32), (8, 768, 16)],
        options={"depthwise": True, "boundary": "zeros"},
    ),
    "sonic-core": WorkloadKind(
        "build_square_sonic",
        ("channels",),
        [(32, 64, 128), (32, 64, 160), (16, 64, 224)],
        options={"depthwise": True},
    ),
    "sonic-block": WorkloadKind(
        *_SONIC_BLOCK, [(32, 64, 12, 128), (32, 64, 16, 64), (128, 128, 32, 28), (128, 256, 32, 14)]
    ),
    "sonic-block-3d": WorkloadKind(
        *_SONIC_BLOCK,
        [(2, 16, 12, 128), (2, 48, 32, 64), (2, 96, 64, 32), (2, 32, 8, 96), (2, 32, 8, 40, 56, 40)],
        ranks=(3,),
    ),
    "global-filter": WorkloadKind(
        "build_global_filter", ("channels",), [(128, 384, 14), (32, 96, 56)], ranks=(2,)
    ),
    "sine": WorkloadKind(
        *_SINE_CONV, _CONVOLUTIONS + [(64, 3, 768, 16, 16, 224), (4, 1, 32, 3, 1, 64, 64, 64)]
    ),
    "tunable-sine": WorkloadKind(*_SINE_CONV, _CONVOLUTIONS, options={"tunable": True}),
    "sine-1d": WorkloadKind(*_SINE_CONV, [(64, 1, 64, 81, 4, 16000)], ranks=(1,)),
    "sine-depthwise": WorkloadKind(
        "build_depthwise_sine_conv", ("channels", "kernel"), [(64, 96, 7, 56), (4, 32, 3, 48, 48, 48)]
    ),
    "sine-block": WorkloadKind(
        "build_sine_block", ("in", "out"), [(64, 1, 32, 128), (64, 32, 64, 64)], ranks=(2,)
    ),
    "sine-linear": WorkloadKind(*_SINE_LINEAR, _LINEAR_SHAPES, ranks=(0,)),
    "tunable-sine-linear": WorkloadKind(*_SINE_LINEAR, _LINEAR_SHAPES, ranks=(0,), options={"tunable": True}),
    "sine-capsule": WorkloadKind(
        "build_sine_capsule", ("in", "out", "out_dim"), [(64, 1152, 10, 16, 8)], ranks=(1,)
    ),
    **{
        f"{name}-model": WorkloadKind(
            "build_classifier", ("channels",), [(64, 1, 128)], ranks=(2,), options={"name": name}
        )
        for name in ("sin-cnn", "sonic")
    },
    "sonicnet-model": WorkloadKind(
        "build_sonicnet", ("channels",), [(2, 1, 40, 56, 40), (2, 1, 128)], ranks=(3,)
    ),
}


def describe_shape(kind: str) -> str:
    """Return the names of the numbers in a shape of this kind, such as "batch,channels,modes,size"."""
    return ",".join(("batch", *KINDS[kind].fields, *["size"] * any(KINDS[kind].ranks)))


def format_workload_help() -> str:
    """Return the list of workloads for `sinbasis profile --help`."""
    kinds_by_shape = defaultdict(list)
    for kind in KINDS:
        kinds_by_shape[describe_shape(kind).upper()].append(kind)
    return "\n".join(
        [
            "workloads, as NAME for the standard shapes or as NAME:SHAPE:",
            *(f"  {shape:<34}{', '.join(kinds)}" for shape, kinds in kinds_by_shape.items()),
            "SIZE is a number for each axis, or one for all axes. For sine-capsule, it is in_dim.",
        ]
    )
