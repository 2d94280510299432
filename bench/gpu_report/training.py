"""Runs `sinbasis train` on each backend: `python -m bench.gpu_report.training OUTPUT_FILE OPTIONS...`.

Each of OPTIONS is one string of `sinbasis train` options. All runs share the GPU, so none is timed.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .records import append_record


def train_on_backend(options: str, backend: str, output_path: Path) -> bool:
    """Append the run's metrics to `output_path`, and return whether it finished."""
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        command = [
            sys.executable,
            "-P",
            "-m",
            "sinbasis",
            "train",
            *shlex.split(options),
            "--out",
            run_directory,
        ]
        environment = os.environ | {"SINBASIS_BACKEND": backend, "SINBASIS_CACHE": f"{directory}/cache"}
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        print(f"{options}, {backend}: {process.stdout[-300:]}{process.stderr[-2000:]}")
        if process.returncode:
            return False
        metrics = json.loads((run_directory / "metrics.json").read_bytes())
    del metrics["seconds"], metrics["samples_per_second"]
    append_record(output_path, {"options": options, "backend": backend, "metrics": metrics})
    return True


if __name__ == "__main__":
    backends = ["torch", "auto", "triton"] if torch.cuda.is_available() else ["torch"]
    runs = [(options, backend, Path(sys.argv[1])) for options in sys.argv[2:] for backend in backends]
    with ThreadPoolExecutor(len(runs)) as pool:
        futures = [pool.submit(train_on_backend, *run) for run in runs]
    sys.exit(not all(future.result() for future in futures))
