"""Times what users call, at sizes that nothing was tuned to: `python -m bench.interfaces OUT.json`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis.cli import reuse_memory
from sinbasis.profiling import baselines, timing, validation
from sinbasis.profiling.workloads import Workload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A small input, a usual one, and ten times that
SHAPES = {
    "sonic": [(1, 12, 3, 19, 23), (6, 48, 10, 72, 90), (60, 48, 10, 72, 90)],
    "sonic-1d": [(1, 12, 3, 75), (6, 40, 10, 3000), (6, 40, 10, 30000)],
    "sonic-3d": [(1, 12, 3, 6, 10, 9), (2, 24, 6, 18, 50, 45), (2, 24, 6, 90, 100, 45)],
    "global-filter": [(1, 6, 9, 10), (6, 72, 30, 36), (60, 72, 30, 36)],
    "tunable-sine": [(1, 3, 5, 3, 1, 11), (6, 20, 40, 5, 2, 70, 90), (60, 20, 40, 5, 2, 70, 90)],
    "tunable-sine-linear": [(3, 20, 10), (24, 1000, 1500), (24, 3000, 5000)],
    "sine-capsule": [(2, 12, 3, 4, 6), (20, 600, 7, 12, 6), (200, 600, 7, 12, 6)],
    "sin-cnn-model": [(2, 2, 18, 22), (12, 2, 60, 90), (120, 2, 60, 90)],
}
FIRST_CALL = "; sk.Sonic2d(8, 8).to(d := '{}')(torch.ones(1, 8, 19, 23, device=d)).sum().backward()"


class _Function(nn.Module):
    """A layer's parameters, through the public function."""

    def __init__(self, layer: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.layer, x)


def _get_sine_keywords(m: Any) -> dict[str, Any]:
    return {"amplitude": m.amplitude, "frequency": m.frequency, "phase": m.phase}


FUNCTIONS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    **dict.fromkeys(
        ("sonic", "sonic-1d", "sonic-3d"), lambda m, x: sk.sonic_conv(x, m.modes, m.in_mix, m.out_mix, m.bias)
    ),
    "global-filter": lambda m, x: sk.spectral_conv(x, torch.view_as_complex(m.complex_weight).movedim(2, 0)),
    "tunable-sine": lambda m, x: sk.sin_conv(
        x, m.raw_weight, m.bias, m.stride, m.padding, **_get_sine_keywords(m)
    ),
    "tunable-sine-linear": lambda m, x: sk.sin_linear(x, m.raw_weight, m.bias, **_get_sine_keywords(m)),
}


def measure_interfaces(workload: Workload) -> dict[str, Any]:
    model, x = workload.build(DEVICE.type, torch.float32)
    torch.compiler.reset()
    modules: dict[str, Any] = {
        "layer": model,
        "compiled": torch.compile(model),
        "eager": baselines.make_eager_model(model),
    }
    if workload.kind in FUNCTIONS:
        modules["function"] = _Function(model, FUNCTIONS[workload.kind])
    calls = {name: validation.make_pass("forward+backward", module, x) for name, module in modules.items()}
    times = timing.measure_interleaved(calls, DEVICE, 5)
    return {"workload": str(workload), **{name: timing.median_ms for name, timing in times.items()}}


def measure_process(*arguments: object) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True)
    return round(time.perf_counter() - start_time, 2)


def measure_commands(directory: Path) -> dict[str, float]:
    """Time each command in a new process, on random arrays in two class directories."""
    start = "import torch, sinbasis_kernels as sk"
    seconds = {
        "sinbasis --help": measure_process("-m", "sinbasis", "--help"),
        "import torch": measure_process("-c", "import torch"),
        "import sinbasis_kernels": measure_process("-c", start),
        "that, and a first forward and backward": measure_process("-c", start + FIRST_CALL.format(DEVICE)),
    }
    for count in (300, 3000):
        data, run = directory / f"data-{count}", directory / f"run-{count}"
        for index, x in enumerate(np.random.default_rng(0).random((count, 45, 70), np.float32)):
            (data / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            np.save(data / "ab"[index % 2] / f"{index}.npy", x)
        for line in (
            ("train", "--model", "sin-cnn", "--epochs", 1, "--data", data, "--out", run),
            ("evaluate", run),
            ("predict", run, data, "--out", run / "predictions.csv"),
        ):
            seconds[f"{line[0]}, {count:,} files"] = measure_process("-m", "sinbasis", *line)
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results: dict[str, Any] = {
            "hardware": timing.describe_hardware(DEVICE),
            "commands": measure_commands(Path(scratch)),
        }
    reuse_memory()  # Otherwise whichever call follows eager pays for its page faults.
    results["layers"] = [
        measure_interfaces(Workload(kind, shape)) for kind in SHAPES for shape in SHAPES[kind]
    ]
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1) + "\n")
