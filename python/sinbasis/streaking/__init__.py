"""Attosecond streaking in the strong-field approximation: batched, differentiable, in atomic units.

Multiply a value by `EV`, `FS`, `MICRON` or `W_PER_CM2` to convert it to atomic units. Since ħ = 1, a photon's
energy equals its angular frequency ω. N is the batch size.
"""

from .simulator import (
    EV,
    FS,
    HELIUM_IONIZATION_ENERGY,
    LIGHT_SPEED,
    MAX_TIME_COUNT,
    MICRON,
    W_PER_CM2,
    Infrared,
    Xuv,
    compute_delays,
    trace,
)

__all__ = [
    "EV",
    "FS",
    "HELIUM_IONIZATION_ENERGY",
    "LIGHT_SPEED",
    "MAX_TIME_COUNT",
    "MICRON",
    "W_PER_CM2",
    "Infrared",
    "Xuv",
    "compute_delays",
    "trace",
]
