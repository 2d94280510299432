"""One module with one input shape, as `sinbasis profile` measures it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis_kernels.utils.layout import get_memory_format

from .. import InputError
from . import builders
from .catalogue import KINDS, describe_shape


@dataclass(frozen=True)
class Workload:
    kind: str
    shape: tuple[int, ...]  # as `describe_shape` names them; the size is one number, or one for each axis

    def __post_init__(self) -> None:
        kind = KINDS[self.kind]
        if (
            len(self.shape) - 1 - len(kind.fields) not in (any(kind.ranks), *kind.ranks)
            or min(self.shape) < 1
        ):
            raise InputError(
                f"a shape for {self.kind} is {describe_shape(self.kind)}, all above 0; got {self.label}"
            )

    @property
    def label(self) -> str:
        return ",".join(map(str, self.shape))

    def __str__(self) -> str:
        return f"{self.kind} {self.label}"

    def build(self, device: str, dtype: torch.dtype, channels_last: bool = False) -> tuple[nn.Module, Tensor]:
        """Return the module, with float32 parameters, and a random input."""
        kind = KINDS[self.kind]
        field_values, size = self.shape[1 : 1 + len(kind.fields)], self.shape[1 + len(kind.fields) :]
        size = size * kind.ranks[0] if len(size) == 1 else size
        torch.manual_seed(0)
        module = getattr(builders, kind.builder)(size, *field_values, **kind.options).to(device)
        memory_format = get_memory_format(len(size) + 2, channels_last and len(size) > 1)
        x = torch.empty(
            (*self.shape[:2], *size), device=device, dtype=dtype, memory_format=memory_format
        ).normal_()
        if not isinstance(module, sk.GlobalFilter2d):  # whose weight has four axes, and no channels second
            module.to(memory_format=memory_format)
        return module, x.requires_grad_(not self.kind.endswith("-model"))  # A training step needs none.


def list_standard_workloads(kind: str, device: str) -> list[Workload]:
    """Return the standard shapes, with a quarter of the batch on a CPU."""
    batch_divisor = 4 if device == "cpu" else 1
    return [Workload(kind, (max(1, batch // batch_divisor), *rest)) for batch, *rest in KINDS[kind].shapes]


def parse_workloads(arguments: list[str], device: str) -> list[Workload]:
    """Return the standard shapes for each KIND, and one workload for each KIND:SHAPE."""
    workloads = []
    for text in arguments:
        kind, _, shape = text.partition(":")
        if kind not in KINDS:
            raise InputError(f"a workload must be one of {', '.join(KINDS)}; got {kind!r}")
        try:
            numbers = tuple(int(n) for n in shape.split(",")) if shape else None
        except ValueError:
            raise InputError(f"a shape for {kind} is {describe_shape(kind)}; got {shape!r}") from None
        workloads += [Workload(kind, numbers)] if numbers else list_standard_workloads(kind, device)
    return workloads
