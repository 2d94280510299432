"""Figure creation, and the plot of a run's loss curves."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from . import atomic_io


@contextlib.contextmanager
def open_figure(
    path: Path, row_count: int, column_count: int, panel_inches: tuple[float, float] = (3.4, 3.0)
) -> Iterator[np.ndarray]:
    """Yield a (row_count, column_count) array of axes, and save the figure to `path` as PNG on exit.

    Math text is disabled, so a label from the user's data is never parsed as a formula.
    """
    panel_width, panel_height = panel_inches
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure((panel_width * column_count, panel_height * row_count), dpi=110, layout="constrained")
        yield figure.subplots(row_count, column_count, squeeze=False)
        with atomic_io.atomic_write(path) as file:
            figure.savefig(file, format="png")


def plot_loss_curves(path: Path, loss_curves: dict[str, list[float]], best_epoch: int) -> None:
    """Plot each split's loss against the epoch on a logarithmic axis, and mark `best_epoch`."""
    with open_figure(path, 1, 1, (5.5, 3.5)) as ((axes,),):
        for name, curve in loss_curves.items():
            axes.semilogy(range(1, len(curve) + 1), curve, ".-", label=name.removesuffix("_loss"))
        axes.axvline(best_epoch, color="gray", linestyle=":", label="saved")
        axes.set(xlabel="epoch", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
        axes.legend()
