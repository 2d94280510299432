"""Orients a measured trace, and selects the part of it that an experiment describes."""

from collections.abc import Sequence

import numpy as np

from ...data.sample import RawSample, SampleFormatError
from ...data.transforms import Axis
from ...streaking.experiment import Experiment
from ...streaking.retrieval import Measurement

MAX_DELAY_COUNT = 2048  # within the experiment's delay range
_UNITS_HINT = "Energies are kinetic and in eV, and delays are in fs"


def _list_orientations(sample: RawSample, experiment: Experiment) -> list[Measurement]:
    """Return the trace and its transpose, if each has axes. A missing axis is the experiment's."""
    values, orientations = sample.values[0].astype(np.float64), []
    for matrix, (energies, delays) in ((values, sample.axes), (values.T, sample.axes[::-1])):
        energies = experiment.energies if energies is None else energies
        delays = experiment.delays if delays is None else delays
        if matrix.shape == (len(energies), len(delays)):
            orientations.append(Measurement(matrix, energies, delays))
    if not orientations:
        raise SampleFormatError(
            f"is {values.shape[0]}×{values.shape[1]} and lacks an axis, so it must have the run's "
            f"{experiment.energy_points} energies and {experiment.delay_points} delays; add both axes to it"
        )
    return orientations


def _compute_yield_variation(measurement: Measurement) -> float:
    """Return how much the total yield varies between delays. Streaking moves electrons, and loses none."""
    return float(measurement.values.mean(0).std())


def _select_covering_slice(coordinates: np.ndarray, axis: Axis) -> slice:
    """Return the shortest slice of `coordinates` that covers `axis`, as far as they do."""
    start = np.searchsorted(coordinates, axis.start, "right") - 1
    return slice(max(int(start), 0), int(np.searchsorted(coordinates, axis.stop)) + 1)


def _find_delay_shift(measurement: Measurement, experiment: Experiment, axis: Axis) -> float:
    """Return the shift that moves the infrared peak toward `delay_offset`, and keeps `axis` covered."""
    delays = measurement.delays
    weights = measurement.estimate_vector_potential() ** 4 * np.gradient(delays) + 1e-300
    shift = np.mean(experiment.delay_offset) - np.average(delays, weights=weights)
    min_shift, max_shift = axis.stop - delays[-1], axis.start - delays[0]
    return float(
        np.clip(shift, min_shift, max_shift) if min_shift < max_shift else (min_shift + max_shift) / 2
    )


def _check_signal(values: np.ndarray) -> None:
    if not np.ptp(values):
        raise SampleFormatError("is constant within the run's energy and delay ranges")


def align_trace(sample: RawSample, experiment: Experiment, axes: Sequence[Axis]) -> tuple[Measurement, float]:
    """Return the part of a trace that covers the network's `axes`, and the shift from its delays to those.

    Raises:
        SampleFormatError: the sample is not a trace, or does not cover the axes in either orientation.
    """
    if (
        sample.metadata.kind not in ("array", "picture")
        or len(sample.values) > 1
        or 1 in sample.values.shape[1:]
    ):
        raise SampleFormatError(f"has shape {sample.metadata.shape}, and a trace is one matrix")
    energy_axis, delay_axis = axes
    orientations = _list_orientations(sample, experiment)
    matches = [candidate for candidate in orientations if not energy_axis.find_mismatch(candidate.energies)]
    if not matches:
        energies = min(
            (candidate.energies for candidate in orientations),
            key=lambda energies: abs(energies[0] - energy_axis.start) + abs(energies[-1] - energy_axis.stop),
        )
        raise SampleFormatError(f"has an energy axis {energy_axis.find_mismatch(energies)}. {_UNITS_HINT}")
    values, energies, delays = min(matches, key=_compute_yield_variation)
    rows = _select_covering_slice(energies, energy_axis)
    values, energies = values[rows], energies[rows]
    _check_signal(values)
    shift = _find_delay_shift(Measurement(values, energies, delays), experiment, delay_axis)
    if delay_axis.find_mismatch(delays + shift):
        raise SampleFormatError(
            f"has delays that span {np.ptp(delays):g} in steps of up to {np.diff(delays).max():.3g}, but "
            f"they must span {delay_axis.stop - delay_axis.start:g} in steps of at most "
            f"{delay_axis.max_step:.3g}. {_UNITS_HINT}"
        )
    columns = _select_covering_slice(delays + shift, delay_axis)
    values, delays = values[:, columns], delays[columns]
    _check_signal(values)
    if len(delays) > MAX_DELAY_COUNT:
        raise SampleFormatError(
            f"has {len(delays):,} delays in the run's range, and the limit is {MAX_DELAY_COUNT:,}; "
            "sum adjacent ones"
        )
    return Measurement(values, energies, delays), shift
