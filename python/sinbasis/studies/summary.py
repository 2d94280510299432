"""Statistics over a study's trials, written as a Markdown table, JSON and a plot."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scipy.stats import wilcoxon

from ..utils import atomic_io
from ..utils.plots import open_figure
from .catalogue import STUDIES
from .presets import resolve_options

Report = dict[str, Any]


def compute_statistics(values: dict[int, float], reference_values: dict[int, float]) -> dict[str, Any]:
    """Compute the mean and the standard deviation of one metric, whose values are keyed by seed.

    "p" is from a two-sided Wilcoxon signed-rank test on the seeds that `reference_values` has too. A
    statistic is omitted if there are too few seeds for it.
    """
    if not values:
        return {}
    result: dict[str, Any] = {"mean": statistics.fmean(values.values()), "values": list(values.values())}
    if len(values) > 1:
        result["deviation"] = statistics.stdev(values.values())
    differences = [
        value - reference_values[seed] for seed, value in values.items() if seed in reference_values
    ]
    if len(differences) > 1:
        result["p"] = float(wilcoxon(differences).pvalue) if any(differences) else 1.0
    return result


def build_report(name: str, preset: str, trials: list[dict[str, Any]]) -> Report:
    """Aggregate the results of finished trials into a report, with a row for each arm that has any."""
    study, rows = STUDIES[name], []

    def get_finite_values(arm_name: str | None, metric: str) -> dict[int, float]:
        values = {
            trial["options"]["seed"]: trial["scores"][metric]
            for trial in trials
            if trial["arm"] == arm_name and trial["scores"]
        }
        return {seed: value for seed, value in values.items() if math.isfinite(value)}

    for arm in study.arms:
        if not (arm_trials := [trial for trial in trials if trial["arm"] == arm.name]):
            continue
        trial_scores = [trial["scores"] for trial in arm_trials if trial["scores"]]
        rows.append(
            {
                "arm": arm.name,
                "against": arm.reference_name,
                "options": resolve_options(study.task, preset, arm.options),
                "seeds": len(arm_trials),
                "diverged": len(arm_trials) - len(get_finite_values(arm.name, study.metrics[0])),
                "parameters": trial_scores[0]["parameters"] if trial_scores else None,
                "cpu_seconds": round(sum(trial["cpu_seconds"] for trial in arm_trials)),
                "scores": {
                    metric: compute_statistics(
                        get_finite_values(arm.name, metric), get_finite_values(arm.reference_name, metric)
                    )
                    for metric in study.metrics
                },
            }
        )
    return {
        "study": name,
        "preset": preset,
        "question": study.question,
        "unit": study.unit,
        "hardware": sorted({trial["hardware"] for trial in trials}),
        "rows": rows,
    }


def _format_score(score: dict[str, Any]) -> str:
    templates = {"mean": "{:#.3g}", "deviation": " ± {:.2g}", "p": " (p {:.3g})"}
    return "".join(template.format(score[key]) for key, template in templates.items() if key in score) or "—"


def make_table(report: Report) -> list[list[str]]:
    """Format a report as rows of cells. The first row is the header."""
    table = [["Arm", "Parameters", "Seeds", *report["rows"][0]["scores"], "Tested against"]]
    for row in report["rows"]:
        seeds_cell = f"{row['seeds']}, {row['diverged']} diverged" if row["diverged"] else f"{row['seeds']}"
        parameters_cell = "—" if row["parameters"] is None else f"{row['parameters']:,}"
        score_cells = map(_format_score, row["scores"].values())
        table.append([row["arm"], parameters_cell, seeds_cell, *score_cells, row["against"] or ""])
    return table


def describe_method(report: Report) -> str:
    """Return the table's caption: the unit, the statistics, and the smallest attainable p."""
    seed_count = max(row["seeds"] for row in report["rows"])
    return (
        f"{report['unit']}, as mean ± standard deviation over the seeds. p is from a two-sided Wilcoxon "
        f"signed-rank test, paired by seed, with no correction for multiple comparisons. With a seed count "
        f"of {seed_count}, the minimum p is {2.0 ** (1 - seed_count):.3g}, which means only that the "
        "difference had the same sign for every seed."
    )


def format_markdown(rows: Sequence[Sequence[object]]) -> str:
    """Format rows of cells as a Markdown table. The first row is the header."""
    header, *body = rows
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (header, separator, *body))


def write_report(report: Report, base_path: Path) -> None:
    """Write the report to `base_path` with the suffixes .md, .json and .png."""
    command = f"sinbasis study {report['study']} --preset {report['preset']}"
    lines = [
        f"# {report['question']}",
        "",
        f"`{command}`, on {' and '.join(report['hardware'])}.",
        describe_method(report),
        "",
        format_markdown(make_table(report)),
        "",
        f"![Each seed's score, and the mean ± standard deviation]({base_path.name}.png)",
        "",
    ]
    for suffix, text in ((".md", "\n".join(lines)), (".json", json.dumps(report))):
        with atomic_io.atomic_write(base_path.with_suffix(suffix)) as file:
            file.write(text.encode())
    plot_report(report, base_path.with_suffix(".png"))


def plot_report(report: Report, path: Path) -> None:
    """Plot each seed's score and the mean ± standard deviation, with a panel for each metric."""
    rows = report["rows"]
    metric_count = len(rows[0]["scores"])
    panel_size = 1.9 + 3.6 / metric_count, 1.2 + 0.26 * len(rows)
    with open_figure(path, 1, metric_count, panel_size) as (panels,):
        for axes, metric in zip(panels, rows[0]["scores"], strict=True):
            for index, row in enumerate(rows):
                if score := row["scores"][metric]:
                    axes.plot(score["values"], [index] * len(score["values"]), "|", color="gray")
                    axes.errorbar(score["mean"], index, xerr=score.get("deviation"), fmt="C0o", markersize=4)
            axes.set_yticks(range(len(rows)), [row["arm"] if axes is panels[0] else "" for row in rows])
            axes.set(title=metric, ylim=(len(rows) - 0.5, -0.5))
            axes.grid(axis="y", linewidth=0.3)
        panels[0].figure.supxlabel(report["unit"], fontsize=9)
