"""The transform from a video's temporal pattern to windows at the training time scale."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from ...config import Config
from ..sample import RawSample, SampleFormatError, SampleMetadata
from .image import fit_max_value, rescale_values, resize_array
from .windows import Window, tile_windows

MAX_PATTERN_WIDTH = 256
MIN_WINDOW_FRACTION = 0.5  # A video must fill this fraction of a window. Its mean frame pads the rest.
MIN_RATE_FRACTION = 0.75  # of the frame rate that the model sees. Below it, fast motion would be aliased.


@dataclasses.dataclass(frozen=True)
class VideoTransform:
    """Cuts a temporal pattern into windows of equal duration, and resizes each to `shape`."""

    kinds: ClassVar = ("frames",)

    shape: tuple[int, ...]  # (2, height, width)
    max_value: int = 0  # videos are rescaled so that white has this value; 0 disables rescaling
    frame_count: int | None = None  # of a window, at `frame_rate`; None stretches each video to one window
    frame_rate: float = 0  # per second; 0 if unknown, and then every video is taken to have the same rate
    min_frame_rate: float = 0

    @classmethod
    def fit(cls, metadata_list: Sequence[SampleMetadata], config: Config) -> Self:
        """Select the median frame rate and the median duration."""
        rates = sorted(metadata.sample_rate for metadata in metadata_list if metadata.sample_rate) or [0]
        frame_rate = config.sample_rate or statistics.median_low(rates)
        frame_count = statistics.median_low(
            round(metadata.shape[2] * (frame_rate / metadata.sample_rate if metadata.sample_rate else 1))
            for metadata in metadata_list
        )
        frame_count = max(2, frame_count)
        height, width = metadata_list[0].shape[1], min(frame_count, MAX_PATTERN_WIDTH)
        if config.size:
            height, width = config.size[0], config.size[-1]
        column_rate = frame_rate * min(1, width / frame_count)
        min_frame_rate = MIN_RATE_FRACTION * min(column_rate, rates[len(rates) // 10] or column_rate)
        return cls((2, height, width), fit_max_value(metadata_list), frame_count, frame_rate, min_frame_rate)

    def describe(self) -> str:
        """Return the size and the time scale, for the log."""
        window = f" for each {self.frame_count} frames" if self.frame_count else ""
        rate = f" at {self.frame_rate:g} frames per second" if self.frame_rate else ""
        return f"a temporal pattern of {self.shape[1]}×{self.shape[2]}{window}{rate}"

    def __call__(self, sample: RawSample) -> list[Window]:
        values, length = (
            rescale_values(sample.values, sample.metadata, self.max_value),
            sample.values.shape[2],
        )
        frame_rate = sample.metadata.sample_rate or self.frame_rate
        if frame_rate < self.min_frame_rate:
            raise SampleFormatError(
                f"has {frame_rate:g} frames per second, but must have at least {self.min_frame_rate:g}; "
                f"replace it, or train with --sample-rate {max(1, round(frame_rate))}"
            )
        rate_ratio = frame_rate / self.frame_rate if self.frame_rate else 1
        window_length = max(1, round(self.frame_count * rate_ratio)) if self.frame_count else length
        if length < MIN_WINDOW_FRACTION * window_length:
            raise SampleFormatError(
                f"has {length} frames, fewer than half of the {window_length} that the model reads at a time"
            )
        if (padding := window_length - length) > 0:
            padded = np.pad(values, ((0, 0), (0, 0), (padding // 2, padding - padding // 2)), "mean")
            return [Window(resize_array(padded, self.shape[1:]))]
        time_unit = frame_rate or 1
        return [
            Window(
                resize_array(values[..., frames], self.shape[1:]),
                (frames.start / time_unit, frames.stop / time_unit),
            )
            for frames in tile_windows(length, window_length)
        ]
