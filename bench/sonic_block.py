"""Compares the fused SONIC block with its children on a CPU: `python -m bench.sonic_block OUT.json`.

It also models the memory traffic of a SonicNet step on a GPU, by running it on meta tensors.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from tests.harness import mock_driver, dry_run  # noqa: F401  first, to turn the interpreter off  # isort: skip

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sinbasis_kernels as sk
from sinbasis.cli import reuse_memory
from sinbasis.models.sonicnet import SonicNet
from sinbasis.profiling import timing
from sinbasis_kernels.runtime.stages import collect_steps
from sinbasis_kernels.triton_utils.launch import Kernel

CPU = torch.device("cpu")
# (batch, channels, modes, *size), none of which was used for tuning
SHAPES = [(2, 12, 3, 19, 23), (6, 40, 10, 3000), (6, 48, 12, 72, 90), (60, 48, 12, 72, 90)]
SHAPES += [(2, 24, 6, 18, 50, 45), (2, 24, 6, 90, 100, 45)]


def compare_with_children(batch_size: int, channel_count: int, mode_count: int, *size: int) -> dict[str, Any]:
    """Return the milliseconds and the peak bytes of forward plus backward, fused and unfused."""
    block = getattr(sk, f"SonicBlock{len(size)}d")(channel_count, channel_count, modes=mode_count)
    x = torch.randn(batch_size, channel_count, *size).relu_().requires_grad_()
    grad_y, leaves = torch.randn_like(x), [x, *block.parameters()]

    def call_children() -> Tensor:
        return (block.norm(block.filter(x)) + block.shortcut(x)).relu_()

    calls: dict[str, timing.Call] = {
        "block": lambda: torch.autograd.grad(block(x), leaves, grad_y),
        "children": lambda: torch.autograd.grad(call_children(), leaves, grad_y),
    }
    peak_bytes = {name: timing.measure_peak_bytes(call, CPU) for name, call in calls.items()}
    timings = timing.measure_interleaved(calls, CPU, 7)
    return {name: {"median_ms": timings[name][0], "peak_bytes": peak_bytes[name]} for name in calls}


class _TrafficCounter(TorchDispatchMode):
    """Adds up the storage that torch's own operations read and write."""

    byte_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or any(word in str(func) for word in ("sinbasis", "empty", "unsafe_view"))):
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            self.byte_count += sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        return result


def count_step_bytes() -> int:
    """Model a SonicNet's forward plus backward at 2×1×128³ in bfloat16, with no cache."""
    mock_driver.install_mock_driver(90)
    model = SonicNet(1, 3).to("meta")
    for convolution in (*model.narrow, *model.heads):  # Autocast does not apply to meta tensors.
        convolution.bfloat16()
    skip_launches = mock.patch.object(Kernel, "__getitem__", return_value=mock.Mock())
    with skip_launches, sk.backend("triton"), collect_steps() as steps, _TrafficCounter() as counter:
        y = model(torch.empty(2, 1, 128, 128, 128, dtype=torch.bfloat16, device="meta"))
        y.backward(torch.empty_like(y))
    return counter.byte_count + sum(step.moved for step in steps)


if __name__ == "__main__":
    reuse_memory()
    blocks = {",".join(map(str, shape)): compare_with_children(*shape) for shape in SHAPES}
    results = {"blocks": blocks, "modeled_step_bytes": count_step_bytes()}
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1) + "\n")
