"""Detects inputs whose values are in another unit than the training samples'."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Self

import numpy as np

from .. import InputError

MAX_MAGNITUDE_RATIO = 8  # between a new input and the nearest training sample
MAX_MAGNITUDE_GAP = 30  # between a training sample and the next smaller one of its class
MAX_OUTLIER_FRACTION = 0.25
_HINT = "convert it to the same unit, or pass --extrapolate"


def stack_slices(batch: np.ndarray) -> np.ndarray:
    """Return a batch of images or volumes as (sample_count, channels, row_count, width)."""
    return batch.reshape(*batch.shape[:2], -1, batch.shape[-1])


def compute_magnitudes(values: np.ndarray) -> np.ndarray:
    """Return the root mean square of each plane of `values`, (..., height, width)."""
    return np.sqrt(np.square(values, dtype=np.float64).mean((-2, -1)))


@dataclasses.dataclass(frozen=True)
class ValueRange:
    """The extremes of the preprocessed training inputs, by channel. The fields are keys of config.json."""

    minimum: Sequence[float]
    maximum: Sequence[float]
    min_magnitude: Sequence[float]  # the smallest nonzero root mean square of one sample
    max_magnitude: Sequence[float]

    @classmethod
    def fit(cls, batches: Iterable[np.ndarray]) -> Self:
        """Measure batches of inputs, (sample_count, channels, *size)."""
        statistics = [
            (x.min((2, 3)), x.max((2, 3)), compute_magnitudes(x)) for x in map(stack_slices, batches)
        ]
        minima, maxima, magnitudes = map(np.concatenate, zip(*statistics, strict=True))
        max_magnitude = magnitudes.max(0)
        min_magnitude = np.where(magnitudes > 0, magnitudes, max_magnitude).min(0)
        return cls(*(x.tolist() for x in (minima.min(0), maxima.max(0), min_magnitude, max_magnitude)))

    def check(self, values: np.ndarray, has_color_channels: bool, sample_name: str) -> None:
        """Raise `InputError` if `values`, (channels, *size), have a very different scale or offset.

        Zero is valid in any unit. With `has_color_channels` the channels share one unit, so they are compared
        with the range of all channels, and one of them may be dark.
        """
        (values,) = stack_slices(values[None])
        minimum, maximum, min_magnitude, max_magnitude = map(np.array, dataclasses.astuple(self))
        magnitudes, means = compute_magnitudes(values), values.mean((1, 2), np.float64)
        if has_color_channels:
            minimum, min_magnitude = minimum.min(keepdims=True), min_magnitude.min(keepdims=True)
            maximum, max_magnitude = maximum.max(keepdims=True), max_magnitude.max(keepdims=True)
            magnitudes, means = magnitudes.max(keepdims=True), means.mean(keepdims=True)
        margin = maximum - minimum + 1e-6 * max_magnitude
        is_mismatch = (
            (magnitudes > MAX_MAGNITUDE_RATIO * max_magnitude)
            | ((magnitudes > 0) & (MAX_MAGNITUDE_RATIO * magnitudes < min_magnitude))
            | (means < minimum - margin)
            | (means > maximum + margin)
        )
        if is_mismatch.any():
            channel = is_mismatch.argmax()
            plane, where = (values[channel], f" in channel {channel}") if len(means) > 1 else (values, "")
            raise InputError(
                f"{sample_name} has values from {plane.min():.4g} to {plane.max():.4g}{where}, but the "
                f"training samples had {minimum[channel]:.4g} to {maximum[channel]:.4g}; {_HINT}"
            )


def check_training_magnitudes(
    magnitudes: Sequence[float], labels: Sequence[Hashable], names: Sequence[str]
) -> None:
    """Raise `InputError` if a few samples are far larger than the rest of their class.

    They would dominate the dataset's standard deviation, and leave the other samples almost constant.
    """
    indices_by_label = defaultdict(list)
    for index in sorted(range(len(magnitudes)), key=magnitudes.__getitem__):
        if magnitudes[index] > 0:
            indices_by_label[labels[index]].append(index)
    for indices in indices_by_label.values():
        for position in range(len(indices) - int(MAX_OUTLIER_FRACTION * len(indices)), len(indices)):
            if (
                ratio := magnitudes[indices[position]] / magnitudes[indices[position - 1]]
            ) > MAX_MAGNITUDE_GAP:
                raise InputError(
                    f"{names[indices[position]]} has values {ratio:.3g} times as large as those of "
                    f"{position} similar samples; {_HINT}, or train with --normalise sample"
                )
