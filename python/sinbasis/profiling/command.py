"""`sinbasis profile`."""

import dataclasses
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ..utils.device import choose_device
from . import report, validation
from .profile import Row, profile
from .workloads import parse_workloads


def run_profile(options: Namespace) -> int:
    """Profile the workloads, and return the exit status: 1 if a `sinbasis` row has a failure."""
    device = choose_device(options.device)
    dtype = getattr(torch, options.dtype or ("bfloat16" if device == "cuda" else "float32"))
    workloads = parse_workloads(options.workloads, device)
    stem = options.out or Path("profile", time.strftime("%Y%m%d-%H%M%S"))
    stem.parent.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.benchmark = True  # Baselines get their best settings.

    conditions = report.describe_conditions(torch.device(device), dtype, options.channels_last)
    results: dict[str, list[dict[str, Any]]] = {}
    full_report = {"conditions": conditions, "results": results}
    console = Console(width=None if sys.stdout.isatty() else 130, highlight=False, markup=False)
    for workload in track(workloads, "Profiling", console=console, transient=True, auto_refresh=False):
        try:
            model, x = workload.build(device, dtype, options.channels_last)
            names = validation.list_contenders(model)
            contenders = [name for name in names if options.compile or "compiled" not in name]
            rows = profile(model, x, contenders, options.rounds)
        except (
            RuntimeError,
            ValueError,
        ) as error:  # For example out of memory. The other workloads still run.
            rows = [
                Row("sinbasis", passes, failure=str(error).splitlines()[0]) for passes in validation.PASSES
            ]
        results[str(workload)] = [dataclasses.asdict(row) for row in rows]
        report.write_report(full_report, stem)  # An interrupted run keeps its results so far.
    console.print(*(report.format_table(full_report, passes) for passes in validation.PASSES))
    console.print(*report.format_summary(full_report), f"Wrote {stem}.json and {stem}.png", sep="\n")
    return int(
        any(row["failure"] for rows in results.values() for row in rows if row["contender"] == "sinbasis")
    )
