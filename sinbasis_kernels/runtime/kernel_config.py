"""The record through which tuning changes a Triton launcher's tile size, grid and method.

Each field is relative to the launcher's default, so one list of variations serves every launcher and shape.
A launcher reads the active record from `DeviceProperties.config`. It may use the record only to partition
work and temporaries: the shapes, layouts and dtypes of its results must not depend on it.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple


class KernelConfig(NamedTuple):
    """How a stage's launches differ from its defaults."""

    method: str = ""  # the algorithm, if the stage has several and it is not the planner's choice
    tile_scale: float = 1  # of the tile's extent along the axis that programs split or loop over
    program_scale: float = 1  # of the number of programs on each multiprocessor, in a persistent grid
    warp_scale: float = 1
    extra_stage_count: int = 0  # added to `num_stages` of a software-pipelined loop

    def scale_tile(self, size: int, maximum: int = 1024) -> int:
        """Scale a power of two, and clamp it between `tl.dot`'s minimum of 16 and `maximum`."""
        return max(16, min(maximum, int(size * self.tile_scale)))

    def scale_programs(self, program_count: int) -> int:
        """Scale a target number of programs."""
        return max(1, int(program_count * self.program_scale))

    def scale_warps(self, warp_count: int) -> int:
        """Scale `num_warps`, but not below one `wgmma` warp group, or above 8, which limits registers."""
        return max(min(warp_count, 4), min(8, int(warp_count * self.warp_scale)))

    def describe(self) -> str:
        """Return the differences from the default, such as "tiles ×2", or an empty string."""
        scales = {"tiles": self.tile_scale, "programs": self.program_scale, "warps": self.warp_scale}
        differences = [self.method, *(f"{name} ×{scale:g}" for name, scale in scales.items() if scale != 1)]
        differences.append(f"pipeline stages +{self.extra_stage_count}" * bool(self.extra_stage_count))
        return ", ".join(filter(None, differences))


DEFAULT_CONFIG = KernelConfig()
# What tuning tries with each method. It drops those that change none of a stage's launches.
VARIATIONS = (
    DEFAULT_CONFIG,
    KernelConfig(tile_scale=0.5),
    KernelConfig(tile_scale=2),
    KernelConfig(program_scale=0.5),
    KernelConfig(program_scale=2),
    KernelConfig(warp_scale=0.5),
    KernelConfig(warp_scale=2),
    KernelConfig(extra_stage_count=1),
)

_active_config = contextvars.ContextVar("kernel_config", default=DEFAULT_CONFIG)


def get_kernel_config() -> KernelConfig:
    return _active_config.get()


@contextlib.contextmanager
def use_kernel_config(config: KernelConfig) -> Iterator[None]:
    """Apply `config` to the launchers that this thread calls in the enclosed code."""
    token = _active_config.set(config)
    try:
        yield
    finally:
        _active_config.reset(token)
