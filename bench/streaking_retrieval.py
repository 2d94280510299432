"""The accuracy of `predict` on simulated streaking traces: `python -m bench.streaking_retrieval RUN`.

The pulses are drawn from the run's experiment with a seed that no training sample has. Their traces are on
wider and finer axes than the network's, transposed, and in an arbitrary unit.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import sinbasis
from sinbasis import runs
from sinbasis.data.experiment_file import load_experiment
from sinbasis.streaking import EV, FS, sampling, simulator
from sinbasis.streaking.pulse import measure_fwhm

FIRST_SEED = 1 << 31  # A training set has one seed for each 16 samples, from 0.


def make_measured_experiment(experiment, peak_counts):
    """Return `experiment` on axes that are 5% wider, with 210 energies and 120 delays."""

    def widen_range(low, high):
        return low - (high - low) / 40, high + (high - low) / 40

    low, high = widen_range(*experiment.energy_range)
    return dataclasses.replace(
        experiment.resize([210, 120]),
        energy_range=(max(low, 0), high),
        delay_range=widen_range(*experiment.delays[[0, -1]].tolist()),
        peak_counts=tuple(peak_counts or experiment.peak_counts),
    )


def compute_duration(xuv, time_step):
    """Return the full width at half maximum of a batch of one pulse, in attoseconds."""
    omega = xuv.center[:, None] + simulator.compute_omega_offsets(1 << 14, time_step, xuv.center)
    spectrum = torch.polar(xuv.compute_intensity(omega).sqrt(), xuv.compute_phase(omega))
    return measure_fwhm(simulator.compute_envelope(spectrum).abs().square(), time_step / FS).item() * 1e3


def write_traces(experiment, measured, directory, pulse_count, seed):
    """Write a file for each pulse, and yield its path, duration, phase and spectrum."""
    omega = torch.from_numpy(np.linspace(*experiment.phase_axis)).float() * EV
    for index in range(pulse_count):
        generator = torch.Generator().manual_seed(FIRST_SEED + 100_000 * seed + index)
        pulses = sampling.draw_pulses(measured, 1, generator)
        counts = sampling.simulate_counts(measured, pulses, generator)[0].numpy()
        path = directory / f"{index}.npz"
        np.savez(path, x=0.37 * counts.T, row_axis=measured.delays, column_axis=measured.energies)
        yield (
            path,
            compute_duration(pulses.xuv, experiment.time_grid[0] / 4096),
            sampling.compute_target_phase(experiment, pulses.xuv)[0].numpy(),
            pulses.xuv.compute_intensity(omega)[0].numpy(),
        )


def summarize_errors(rows, durations, phases, spectra):
    """Return the error statistics of `rows`. The phase error is weighted by the spectral intensity."""

    def get_column(name):
        return np.array([row[name] for row in rows])

    phase_errors = np.array([list(row.values())[1 : 1 + phases.shape[1]] for row in rows]) - phases
    absolute_errors = np.abs(get_column("duration_as") - durations)
    errors, is_accepted = absolute_errors / durations, get_column("warning") == ""
    summary = {
        "rms_phase_error": np.sqrt(np.average(phase_errors**2, 1, spectra).mean()),
        "median_duration_error": np.median(errors),
        "mean_duration_error": errors.mean(),
        "fraction_within_3_percent": (errors <= 0.03).mean(),
        "fraction_with_warning": 1 - is_accepted.mean(),
        "max_duration_error_without_warning": errors[is_accepted].max(initial=0),
        "median_residual_over_noise": np.median(get_column("residual_over_noise")),
    }
    if rows[0]["duration_std_as"] is not None:
        summary["fraction_within_2_std"] = (absolute_errors <= 2 * get_column("duration_std_as")).mean()
    return {name: float(f"{value:.3g}") for name, value in summary.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--pulses", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peak-counts", type=float, nargs=2, help="default: the experiment's")
    arguments = parser.parse_args()
    run_config = runs.read_config(arguments.run)
    experiment = load_experiment(run_config.get("experiment"), run_config["preprocessing"]["shape"][1:])
    measured = make_measured_experiment(experiment, arguments.peak_counts)
    report = {"pulses": arguments.pulses, "seed": arguments.seed, "peak_counts": measured.peak_counts}
    with tempfile.TemporaryDirectory() as directory:
        truths = write_traces(experiment, measured, Path(directory), arguments.pulses, arguments.seed)
        paths, *columns = zip(*truths, strict=True)
        durations, phases, spectra = map(np.array, columns)
        report["duration_range_as"] = [round(durations.min(), 1), round(durations.max(), 1)]
        for name, refine in (("network", False), ("refined", True)):
            start_time = time.process_time()
            with contextlib.redirect_stderr(io.StringIO()):
                rows = sinbasis.predict(arguments.run, paths, refine=refine)
            seconds = round((time.process_time() - start_time) / len(rows), 2)
            report[name] = summarize_errors(rows, durations, phases, spectra) | {"cpu_seconds": seconds}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
