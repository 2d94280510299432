"""The workloads of the report, most valuable first."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sinbasis.profiling.catalogue import KINDS
from sinbasis.profiling.workloads import Workload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The kinds that the speed targets name
PRIMARY_KINDS = "sonic", "sonic-3d", "sonic-depthwise", "sin-cnn-model", "sonicnet-model"
PRIMARY_KINDS += "sonic-block", "sonic-block-3d"
REHEARSAL_WORKLOADS = Workload("sonic", (2, 8, 2, 12)), Workload("sonicnet-model", (1, 1, 8))


class Case(NamedTuple):
    workload: Workload
    dtype: str
    channels_last: bool

    def __str__(self) -> str:
        return f"{self.workload} {self.dtype}{' channels-last' * self.channels_last}"

    @property
    def is_model(self) -> bool:
        return self.workload.kind.endswith("-model")

    @property
    def is_sonicnet(self) -> bool:
        return self.workload.kind == "sonicnet-model"

    def build(self) -> tuple[nn.Module, Tensor]:
        return self.workload.build(DEVICE.type, getattr(torch, self.dtype), self.channels_last)


def list_cases() -> list[Case]:
    """Return every standard shape in both dtypes or, without a GPU, two small cases."""
    if DEVICE.type == "cpu":
        return [Case(workload, "float32", False) for workload in REHEARSAL_WORKLOADS]
    cases = []
    for kinds in (PRIMARY_KINDS, [kind for kind in KINDS if kind not in PRIMARY_KINDS]):
        for dtype in ("bfloat16", "float32"):
            for kind in kinds:
                # cuDNN is fastest on channels-last and cuFFT on contiguous planes. GFNet has both layouts.
                layouts = (False, True) if kind == "global-filter" else ("sin" in kind,)
                cases += [
                    Case(Workload(kind, shape), dtype, x) for x in layouts for shape in KINDS[kind].shapes
                ]
    return cases
