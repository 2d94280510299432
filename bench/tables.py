"""Regenerates the tables in docs/ and the plots from the committed results: `python -m bench.tables`.

A generated table is delimited by the lines `<!-- NAME -->` and `<!-- end -->`. NAME is a key of
`TABLE_BUILDERS`, or the stem of a file in bench/results/studies.
"""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from sinbasis.profiling import report as profile_report
from sinbasis.studies import summary

ROOT = Path(__file__).parent.parent
RESULTS_DIRECTORY = ROOT / "bench" / "results"
PAGES = [ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "results.md"]
PROFILE_NAMES = ["cpu", "cpu-3d", "cpu-others", "cpu-sin-cnn", "cpu-sine", "cpu-sonic-block"]
type Table = list[list[object]]  # The first row is the header.


def read_results(name: str) -> Any:
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_bytes())


def format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def build_cpu_table() -> Table:
    table: Table = [["Workload", "sinbasis, ms", "× eager", "× compiled", "× plain", "Peak memory / eager"]]
    for name in PROFILE_NAMES:
        for workload, rows in read_results(name)["results"].items():
            by_contender = {row["contender"]: row for row in rows if row["passes"] == "forward+backward"}
            sinbasis_row = by_contender["sinbasis"]
            speedups = [
                profile_report.compute_speedup(sinbasis_row, rows, "median_ms", baseline)
                for baseline in ("eager", "compiled", "plain")
            ]
            cells = [f"{speedup:.2f}" if speedup else "—" for speedup in speedups]
            memory_ratio = sinbasis_row["peak_bytes"] / by_contender["eager"]["peak_bytes"]
            median = format_milliseconds(sinbasis_row["median_ms"])
            table.append([workload, median, *cells, f"{memory_ratio:.2f}"])
    return table


def build_interface_table() -> Table:
    table: Table = [["Workload", "Eager, ms", "Layer", "Function", "Compiled layer"]]
    for row in read_results("interfaces")["layers"]:
        speedups = [
            f"{row['eager'] / row[interface]:.2f}" if interface in row else "—"
            for interface in ("layer", "function", "compiled")
        ]
        table.append([row["workload"], format_milliseconds(row["eager"]), *speedups])
    return table


def build_block_table() -> Table:
    table: Table = [["Batch, channels, modes, size", "Block, ms", "× children", "Peak memory / children"]]
    for shape, row in read_results("sonic-block")["blocks"].items():
        block, children = row["block"], row["children"]
        ratios = children["median_ms"] / block["median_ms"], block["peak_bytes"] / children["peak_bytes"]
        table.append([shape, format_milliseconds(block["median_ms"]), *(f"{ratio:.2f}" for ratio in ratios)])
    return table


def build_command_table() -> Table:
    seconds = read_results("interfaces")["commands"]
    return [["Command, in a new process", "Seconds"], *map(list, seconds.items())]


def build_host_time_table() -> Table:
    time_headers = [f"{name}, µs" for name in ("Empty Function", "Kernels", "Default", "Eager")]
    table: Table = [["Layer", "Launches: forward, backward", *time_headers, "Default / eager"]]
    for row in read_results("mock-gpu")["host"]:
        launch_counts = f"{row['forward']}, {row['forward+backward'] - row['forward']}"
        microseconds = row["empty"], row["kernels"], row["auto"], row["eager"]
        table.append([row["workload"], launch_counts, *microseconds, f"{row['auto'] / row['eager']:.2f}"])
    return table


def build_compile_time_table() -> Table:
    return [["Model", "Seconds"], *map(list, read_results("mock-gpu")["first_steps"].items())]


def build_machine_code_table() -> Table:
    headers = {
        "binaries": "Binaries",
        "tensor_cores": "With tensor cores",
        "hopper": "With `wgmma`",
        "wide_loads": "With 16-byte loads",
        "registers": "Max registers",
        "spills": "Spills",
        "programs": "Min programs",
    }
    table: Table = [["Kernel", *headers.values(), "Programs at batch size 2: min, median"]]
    for row in read_results("mock-gpu")["machine_code"]:
        kernel_name = row["kernel"].removeprefix("_").removesuffix("_kernel")
        program_counts = row["programs_at_two"]
        program_summary = f"{min(program_counts)}, {statistics.median_low(program_counts)}"
        table.append([kernel_name, *(row[key] for key in headers), program_summary])
    return table


def format_range(values: list[float]) -> str:
    minimum, maximum = f"{min(values):.1f}", f"{max(values):.1f}"
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def build_traffic_table() -> Table:
    """Give the range of modeled bytes, relative to the minimum, over each workload's standard shapes."""
    rows_by_kind = defaultdict(list)
    for row in read_results("mock-gpu")["traffic"]:
        rows_by_kind[row["workload"].split()[0]].append(row)
    keys = "triton bfloat16", "triton float32", "torch bfloat16", "torch float32"
    table: Table = [["Workload", "Triton, bfloat16", "Triton, float32", "torch, bfloat16", "torch, float32"]]
    for kind, rows in rows_by_kind.items():
        table.append([kind, *(format_range([row[key] for row in rows]) for key in keys)])
    return table


TABLE_BUILDERS = {
    "cpu": build_cpu_table,
    "interfaces": build_interface_table,
    "block": build_block_table,
    "commands": build_command_table,
    "host": build_host_time_table,
    "first_steps": build_compile_time_table,
    "machine_code": build_machine_code_table,
    "traffic": build_traffic_table,
}


def render_table(name: str) -> str:
    if name in TABLE_BUILDERS:
        markdown = summary.format_markdown(TABLE_BUILDERS[name]())
    else:
        markdown = summary.format_markdown(summary.make_table(read_results(f"studies/{name}")))
    return f"<!-- {name} -->\n\n{markdown}\n\n<!-- end -->"


def render_page(page: Path) -> str:
    """Return the text of `page` with every generated table rebuilt from the committed results."""
    pattern = r"(?s)<!-- ([\w-]+) -->.*?<!-- end -->"
    return re.sub(pattern, lambda match: render_table(match[1]), page.read_text("utf-8"))


def main() -> None:
    for page in PAGES:
        page.write_text(render_page(page), "utf-8")
    for name in PROFILE_NAMES:
        profile_report.write_report(read_results(name), RESULTS_DIRECTORY / name)
    for path in RESULTS_DIRECTORY.glob("studies/*.json"):
        summary.plot_report(read_results(f"studies/{path.stem}"), path.with_suffix(".png"))


if __name__ == "__main__":
    main()
