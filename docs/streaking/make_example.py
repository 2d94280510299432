"""Simulates the tutorial's spectrum.csv and trace.csv: `python docs/streaking/make_example.py`."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

from sinbasis.data.experiment_file import load_experiment
from sinbasis.streaking import FS, sampling
from sinbasis.utils.atomic_io import write_csv

DIRECTORY = Path(__file__).parent
DISPERSION = -4e-4, 8e-6, 0, 0  # in fs² to fs⁵


def write_spectrum():
    energies = np.arange(100, 341, 2)
    shape = np.exp(-(((energies - 195) / 32) ** 2)) + 0.55 * np.exp(-(((energies - 243) / 30) ** 2))
    counts = np.random.default_rng(0).poisson(shape / shape.max() * 4000)
    rows = zip(energies.tolist(), counts.tolist(), strict=True)
    write_csv(DIRECTORY / "spectrum.csv", [("photon energy (eV)", "counts"), *rows])


def write_trace():
    experiment = dataclasses.replace(
        load_experiment(str(DIRECTORY / "experiment.yaml"), size=[127, 76]),
        energy_range=(45, 360),
        delay_range=(-15, 15),
        delay_offset=(1.3, 1.3),
        peak_counts=(500, 500),
    )
    generator = torch.Generator().manual_seed(1 << 30)
    pulses = sampling.draw_pulses(experiment, 1, generator)
    xuv = pulses.xuv._replace(dispersion=torch.tensor([DISPERSION]) * FS ** torch.arange(2, 6))
    counts = sampling.simulate_counts(experiment, pulses._replace(xuv=xuv), generator)[0]
    rows = ([energy, *row] for energy, row in zip(experiment.energies.tolist(), counts.tolist(), strict=True))
    write_csv(DIRECTORY / "trace.csv", [["eV \\ fs", *experiment.delays.round(6).tolist()], *rows])


if __name__ == "__main__":
    write_spectrum()
    write_trace()
