"""Plots five SONIC modes to docs/modes.png: `python docs/plot_modes.py`."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import sinbasis_kernels as sk

GRID_SIZE = 96
# Plot title: damping, frequency, direction along the height, direction along the width, diffusion
MODES = {
    "damping 0.1": (0.1, 0.0, 0.0, 1.0, 0.1),
    "damping 0.03": (0.03, 0.0, 0.0, 1.0, 0.1),
    "direction (1, 2)": (0.1, 0.0, 1.0, 2.0, 0.1),
    "frequency 0.8": (0.1, 0.8, 0.0, 1.0, 0.1),
    "diffusion 2": (0.1, 0.0, 0.0, 1.0, 2.0),
}


@torch.no_grad()
def plot_modes() -> Figure:
    layer = sk.Sonic2d(1, 1, modes=len(MODES))
    damping, frequency, direction_y, direction_x, diffusion = torch.tensor(list(MODES.values())).T
    amplitude, phase = damping, torch.zeros_like(damping)
    raw_columns = amplitude, phase, damping.log(), frequency, direction_y, direction_x, diffusion.log()
    layer.raw_modes.copy_(torch.stack(raw_columns, 1))
    gains = torch.fft.fftshift(layer.frequency_response(GRID_SIZE).abs(), 1)
    figure = Figure((10, 4.4), layout="constrained")
    columns = figure.subplots(2, len(MODES), sharey="row").T
    for (gain_axes, kernel_axes), title, gain, kernel in zip(
        columns, MODES, gains, layer.spatial_kernel(GRID_SIZE), strict=True
    ):
        gain_axes.imshow(gain, cmap="magma", vmin=0, vmax=1, extent=(0, 0.5, 0.5, -0.5), aspect=0.5)
        gain_axes.set_title(title, fontsize=10)
        limit = kernel.abs().max() / 4
        kernel_axes.imshow(
            kernel[24:72, 40:88], cmap="RdBu_r", vmin=-limit, vmax=limit, extent=(-8.5, 39.5, 23.5, -24.5)
        )
    columns[0, 0].set_ylabel("|frequency_response|\ncycles per grid point")
    columns[0, 1].set_ylabel("spatial_kernel\ngrid points")
    return figure


if __name__ == "__main__":
    plot_modes().savefig(Path(__file__).with_name("modes.png"), dpi=100)
