"""Draws the figures of the resolution tutorial: `python docs/plot_resolution.py DIRECTORY`.

DIRECTORY is where the tutorial's commands ran. It has the test archives, runs/sonic and runs/cnn.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import sinbasis

SIZES = (16, 64)
MODELS = ("sonic", "cnn")


def draw_fields(path: Path, rows: list[dict[str, np.ndarray]]) -> None:
    """Save a grid of titled fields on one color scale, as a PNG with a palette."""
    figure = Figure((1.9 * len(rows[0]) + 0.6, 2.05 * len(rows)), dpi=90, layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for axes_row, fields in zip(grid, rows, strict=True):
        for axes, (title, field) in zip(axes_row, fields.items(), strict=True):
            heat_map = axes.imshow(field, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
            axes.set_title(title, fontsize=9)
            axes.set_axis_off()
    figure.colorbar(heat_map, ax=grid, ticks=[-1, 0, 1], shrink=0.8, aspect=14 * len(rows))
    figure.savefig(path)
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)


def main(directory: Path) -> None:
    paths = {size: directory / f"test-{size}.npz" for size in SIZES}
    inputs, targets = ({size: np.load(path)[name][0] for size, path in paths.items()} for name in "xy")
    data_fields = {
        f"{name}, {size}×{size}": fields[size]
        for size in SIZES
        for name, fields in (("input", inputs), ("target", targets))
    }
    draw_fields(Path(__file__).with_name("resolution-data.png"), [data_fields])
    rows = []
    for size in SIZES:
        rows.append({f"target, {size}×{size}": targets[size]})
        for model in MODELS:
            prediction = sinbasis.predict(directory / "runs" / model, paths[size])[0]["prediction"]
            rows[-1] |= {model: prediction, f"{model} − target": prediction - targets[size]}
    draw_fields(Path(__file__).with_name("resolution-predictions.png"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
