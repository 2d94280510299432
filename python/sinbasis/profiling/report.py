"""A profile as a table, as JSON and as a plot."""

import json
import platform
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from rich import box
from rich.table import Table
from rich.text import Text

import sinbasis_kernels as sk
from sinbasis_kernels.runtime.backends import get_triton_version
from sinbasis_kernels.utils.precision import get_conv_tf32, get_matmul_tf32

from . import timing, validation

Report = dict[str, Any]  # {"conditions": {...}, "results": {workload: [a Row as a dict, ...]}}
COLORS = {
    "sinbasis": "#0072b2",
    "eager": "#999999",
    "compiled": "#e69f00",
    "plain": "#009e73",
    "plain-compiled": "#cc79a7",
    "nnunet": "#56b4e9",
    "nnunet-compiled": "#d55e00",
}


def describe_conditions(device: torch.device, dtype: torch.dtype, channels_last: bool) -> dict[str, Any]:
    return {
        "hardware": timing.describe_hardware(device),
        "dtype": str(dtype).removeprefix("torch."),
        "channels_last": channels_last,
        "bandwidth_gb_s": round(timing.measure_bandwidth(device) / 1e9, 1),
        "tf32": {"matmul": bool(get_matmul_tf32()), "convolution": bool(get_conv_tf32())}
        if device.type == "cuda"
        else None,
        "sinbasis": sk.__version__,
        "torch": torch.__version__,
        "triton": get_triton_version(),
        "python": platform.python_version(),
    }


def _format_title(report: Report) -> str:
    conditions = report["conditions"]
    layout = ", channels-last" if conditions["channels_last"] else ""
    return f"{conditions['hardware']}, {conditions['dtype']}{layout}, torch {conditions['torch']}"


def compute_speedup(
    row: dict[str, Any], rows: list[dict[str, Any]], clock: str, baseline: str = "eager"
) -> float | None:
    for base in rows:
        if (base["contender"], base["passes"]) == (baseline, row["passes"]) and base[clock] and row[clock]:
            return base[clock] / row[clock]
    return None


def _list_clocks(report: Report) -> dict[str, str]:
    graphs = any(row["graph_median_ms"] for rows in report["results"].values() for row in rows)
    return {"": "wall clock", "graph_": "graph replay"} if graphs else {"": "wall clock"}


def format_table(report: Report, passes: str) -> Table:
    clocks = _list_clocks(report)
    table = Table(title=Text(f"{passes}: {_format_title(report)}"), box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    table.add_column("")
    for heading in (
        *(h for name in clocks.values() for h in (f"{name}, ms", "× eager")),
        "peak MiB",
        "roofline",
    ):
        table.add_column(heading, justify="right")
    table.add_column("route")
    for workload, rows in report["results"].items():
        table.add_row(workload, style="bold")
        for row in (row for row in rows if row["passes"] == passes):
            cells = [""] * (2 * len(clocks) + 2) + [f"not timed: {row['failure']}"]
            if not row["failure"]:
                cells = [f"{row['peak_bytes'] / 2**20:.1f}", f"{row['roofline']:.0%}", row["route"] or ""]
                for clock in reversed(clocks):
                    speedup = compute_speedup(row, rows, f"{clock}median_ms")
                    time = f"{row[f'{clock}median_ms']:.3g} ± {row[f'{clock}spread_ms'] / 2:.2g}"
                    cells = [time, f"{speedup:.2f}" if speedup else "", *cells]
            table.add_row(f"  {row['contender']}", *map(Text, cells))
    return table


def format_summary(report: Report) -> list[str]:
    """Return the geometric mean of the speedup over each baseline, forward plus backward, for each kind."""
    lines = []
    for clock, name in _list_clocks(report).items():
        speedups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for workload, rows in report["results"].items():
            for row in rows:
                if (row["contender"], row["passes"]) == ("sinbasis", "forward+backward"):
                    for base in validation.CONTENDERS[1:] + validation.SONICNET_CONTENDERS:
                        if speedup := compute_speedup(row, rows, f"{clock}median_ms", base):
                            speedups[workload.split()[0]][base].append(speedup)
        for kind, bases in speedups.items():
            means = (f"{statistics.geometric_mean(each):.2f}× {base}" for base, each in bases.items())
            lines.append(f"{kind}, forward+backward, {name}, geometric mean: {', '.join(means)}")
    return lines


def write_report(report: Report, stem: Path) -> None:
    """Write `stem`.json and `stem`.png."""
    Path(f"{stem}.json").write_text(json.dumps(report, indent=1) + "\n")
    _plot_speedups(report).savefig(f"{stem}.png", dpi=110)


def _plot_speedups(report: Report) -> Figure:
    clock, name = list(_list_clocks(report).items())[-1]
    figure = Figure((8, 1.4 + 0.6 * len(report["results"])), layout="constrained")
    axes, bars = figure.subplots(), defaultdict(list)
    for position, rows in enumerate(report["results"].values()):
        for row in rows:
            if row["passes"] != "forward" and (speedup := compute_speedup(row, rows, f"{clock}median_ms")):
                bars[row["contender"]].append((position, speedup))
    bars.pop("eager", None)
    for index, (contender, points) in enumerate(bars.items()):
        positions = [position + (index - (len(bars) - 1) / 2) * 0.8 / len(bars) for position, _ in points]
        bar_container = axes.barh(
            positions,
            [speedup for _, speedup in points],
            0.75 / len(bars),
            color=COLORS[contender],
            label=contender,
        )
        axes.bar_label(bar_container, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color=COLORS["eager"], linewidth=1, zorder=0, label="eager")
    axes.set_yticks(range(len(report["results"])), list(report["results"]))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel(f"speed over eager PyTorch, forward plus backward, {name}")
    axes.set_title(_format_title(report), fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure
