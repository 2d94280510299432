"""The figure of a retrieved pulse."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ...streaking.pulse import Pulse
from ...streaking.retrieval import Retrieval
from ...utils import plots

_RESIDUAL_LIMIT = 4  # of the color scale, in standard deviations of the noise


def _plot_traces(panels: np.ndarray, retrieval: Retrieval) -> None:
    values, energies, delays = retrieval.measurement
    trace_style = {"cmap": "magma", "vmin": values.min(), "vmax": values.max()}
    residual_style = {"cmap": "RdBu_r", "vmin": -_RESIDUAL_LIMIT, "vmax": _RESIDUAL_LIMIT}
    images = (
        ("Measured", values, trace_style),
        ("Simulated from the answer", retrieval.simulated, trace_style),
        (
            f"Residual / noise: {retrieval.residual_over_noise:.2f}",
            (values - retrieval.simulated) / retrieval.noise_std,
            residual_style,
        ),
    )
    for axes, (title, image, style) in zip(panels, images, strict=True):
        axes.figure.colorbar(axes.pcolormesh(delays, energies, image, shading="nearest", **style))
        axes.set(title=title, xlabel="delay (fs)", ylabel="kinetic energy (eV)")


def _plot_spectrum(axes: Axes, pulse: Pulse, phase_energies: np.ndarray) -> None:
    axes.plot(phase_energies, pulse.phase)
    axes.set(title="Spectral phase, over the spectrum", xlabel="photon energy (eV)", ylabel="phase (rad)")
    intensity_axes = axes.twinx()
    intensity_axes.fill_between(
        pulse.photon_energies, pulse.spectral_intensity, color="gray", alpha=0.25, lw=0
    )
    intensity_axes.set(ylim=(0, 1.05), yticks=[])


def _plot_intensity(axes: Axes, pulse: Pulse) -> None:
    times = pulse.times * 1e3
    axes.plot(times, pulse.intensity, label=f"retrieved, {pulse.duration * 1e3:.1f} as")
    label = f"flat phase, {pulse.transform_limit * 1e3:.1f} as"
    axes.plot(times, pulse.transform_limited_intensity, ":", color="gray", label=label)
    limit = 1.2 * np.abs(times[pulse.intensity > 0.01]).max()
    axes.set(title="XUV pulse", xlabel="time (as)", ylabel="intensity", xlim=(-limit, limit), ylim=(0, 1.4))
    axes.legend(loc="upper right", frameon=False)


def plot_retrieval(path: Path, retrieval: Retrieval, phase_energies: np.ndarray) -> None:
    """Plot the measured and the simulated trace and their residual, above the spectrum and the two pulses."""
    with plots.open_figure(path, 2, 3, (3.2, 2.6)) as (
        trace_panels,
        (spectrum_axes, xuv_axes, infrared_axes),
    ):
        _plot_traces(trace_panels, retrieval)
        _plot_spectrum(spectrum_axes, retrieval.pulse, phase_energies)
        _plot_intensity(xuv_axes, retrieval.pulse)
        infrared_axes.plot(retrieval.measurement.delays, retrieval.vector_potential, color="firebrick")
        infrared_axes.set(title="Infrared pulse", xlabel="delay (fs)", ylabel="vector potential (a.u.)")
