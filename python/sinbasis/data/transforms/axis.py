"""Resampling by physical coordinates, such as wavenumbers or delays."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from ... import InputError
from ...config import Config
from ..sample import MAX_STEP_RATIO, AxisRange, RawSample, SampleFormatError, SampleMetadata
from .windows import Window

MAX_POINT_COUNT = 4096
MIN_TOLERANCE, MAX_TOLERANCE = 0.01, 0.1  # the bounds of `Axis.tolerance`


def _find_shared_range(ranges: Sequence[AxisRange]) -> tuple[AxisRange, float]:
    """Return the intersection of the typical `ranges`, and how far a typical one is from the median range.

    A truncated sample is not typical, so it does not shorten the result.
    """
    starts, stops = np.array(ranges).T
    start, stop = statistics.median_low(starts), statistics.median_high(stops)
    interquartile_range = np.ptp(np.quantile(ranges, [0.25, 0.75], axis=0), axis=0).sum()
    spread = min(2 * interquartile_range, MAX_TOLERANCE * (stop - start))
    shared_range = starts[starts <= start + spread].max(), stops[stops >= stop - spread].min()
    return (float(shared_range[0]), float(shared_range[1])), float(spread)


@dataclasses.dataclass(frozen=True)
class Axis:
    """Uniform, ascending coordinates onto which samples are interpolated."""

    start: float
    stop: float  # inclusive
    point_count: int
    tolerance: float = MIN_TOLERANCE  # the fraction of the axis that a sample may lack; edge values pad it
    max_step: float | None = None  # the largest accepted distance between a sample's coordinates
    max_oversampling: int | None = None  # limits the number of values that are averaged for each point

    @classmethod
    def fit_dimension(
        cls,
        metadata_list: Sequence[SampleMetadata],
        dimension: int,
        point_count: int | None,
        requested_range: Sequence[float] | None,
    ) -> Self:
        """Fit the axis of the rows (`dimension` 0) or of the columns (1).

        By default it spans the range that the samples share, at their median step.
        """
        axes = [axis for metadata in metadata_list if (axis := metadata.axes[dimension])]
        shared_range, spread = _find_shared_range([(axis.start, axis.stop) for axis in axes])
        start, stop = requested_range or shared_range
        step = statistics.median(axis.step for axis in axes)
        point_count = point_count or min(max(2, round((stop - start) / step) + 1), MAX_POINT_COUNT)
        tolerance = max(MIN_TOLERANCE, min(MAX_TOLERANCE, max(spread, step) / (stop - start)))
        # A gap that most samples have, such as a silent spectral region, is accepted.
        max_step = max(
            MAX_STEP_RATIO * max(step, (stop - start) / max(1, point_count - 1)),
            1.5 * statistics.median(axis.max_step for axis in axes),
        )
        return cls(start, stop, point_count, tolerance, max_step)

    @property
    def coordinates(self) -> np.ndarray:
        """The coordinate of each output point."""
        return np.linspace(self.start, self.stop, self.point_count)

    def describe(self) -> str:
        """Return the point count and the range, for the log."""
        return f"{self.point_count:,} points from {self.start:g} to {self.stop:g}"

    def find_mismatch(self, coordinates: np.ndarray) -> str | None:
        """Return why `coordinates` do not cover this axis, or None if they do."""
        low, high = coordinates[[0, -1]]
        if max(0, low - self.start) + max(0, self.stop - high) > self.tolerance * (self.stop - self.start):
            return f"from {low:g} to {high:g}, but must cover {self.start:g} to {self.stop:g}"
        steps = np.diff(coordinates.clip(self.start, self.stop))
        if steps[index := steps.argmax()] > (self.max_step or math.inf):
            return (
                f"with no point between {coordinates[index]:g} and {coordinates[index + 1]:g}, "
                f"but must have steps of at most {self.max_step:g} from {self.start:g} to {self.stop:g}"
            )
        return None

    def resample(self, values: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Resample the last dimension of `values`, which is at `coordinates`.

        Each point is the mean of enough interpolated values that downsampling loses no peak.
        """
        source_point_count = ((coordinates >= self.start) & (coordinates <= self.stop)).sum()
        oversampling = max(1, round(source_point_count / self.point_count))
        oversampling = min(oversampling, self.max_oversampling or oversampling)
        relative_offsets = (np.arange(oversampling) + 0.5) / oversampling - 0.5
        offsets = relative_offsets * (self.stop - self.start) / max(1, self.point_count - 1)
        positions = self.coordinates[:, None] + offsets
        rows = [
            np.interp(positions, coordinates, row).mean(1) for row in values.reshape(-1, len(coordinates))
        ]
        return np.array(rows, np.float32).reshape(*values.shape[:-1], self.point_count)


class SpectrumTransform(Axis):
    """Resamples a spectrum to shape (1, 1, point_count)."""

    kinds: ClassVar = ("spectrum",)

    @classmethod
    def fit(cls, metadata_list: Sequence[SampleMetadata], config: Config) -> Self:
        """Fit the axis. `config.size` and `config.axis_range` override its point count and its range."""
        if isinstance(config.axis_range, str) or len(config.axis_range or ()) > 2:
            raise InputError(f"--axis-range must be LOW,HIGH for spectra; got {config.axis_range}")
        return cls.fit_dimension(
            metadata_list, 1, config.size[-1] if config.size else None, config.axis_range
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, 1, self.point_count

    def __call__(self, sample: RawSample) -> list[Window]:
        _, coordinates = sample.axes
        assert coordinates is not None
        if mismatch := self.find_mismatch(coordinates):
            raise SampleFormatError(
                f"has an axis {mismatch}; replace it, or train with --axis-range LOW,HIGH"
            )
        return [Window(self.resample(sample.values, coordinates))]
