"""Reduces the frames of a video to a temporal pattern on a uniform time grid."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from ..sample import RawSample, SampleFormatError, make_sample
from .pixels import get_white_level, is_uniform

MAX_FRAME_COUNT = 1 << 15
MAX_FRAME_SIDE = 1 << 16
PROFILE_BIN_COUNT = 64  # the height of a temporal pattern
MAX_JITTER = 0.25  # the timestamp error, in frame intervals, up to which a frame rate counts as constant


def check_frame_count(frame_count: int) -> None:
    """Raise `SampleFormatError` if `frame_count` exceeds the limit."""
    if frame_count > MAX_FRAME_COUNT:
        raise SampleFormatError(f"has more than {MAX_FRAME_COUNT:,} frames")


def make_temporal_pattern(frames: Iterable[np.ndarray], frame_rate: float = 0) -> RawSample:
    """Reduce a video to shape (2, PROFILE_BIN_COUNT, frame_count).

    Channel 0 holds the mean brightness of each frame's rows, and channel 1 that of its columns.

    Args:
        frames: Arrays of shape (height, width) or (height, width, channels). Frames of different bit depths
            are scaled to the greatest.
        frame_rate: Frames per second, or 0 if unknown.
    """
    profiles, white_levels, frame_size = list[np.ndarray](), list[int](), None
    for frame in frames:
        if frame.shape[:2] != (frame_size := frame_size or frame.shape[:2]):
            raise SampleFormatError(
                f"has frames of different shapes: frame 1 is {frame_size}, "
                f"and frame {len(profiles) + 1} is {frame.shape[:2]}"
            )
        check_frame_count(len(profiles) + 1)
        profiles.append(_compute_profiles(np.atleast_3d(frame)))
        white_levels.append(get_white_level(frame))
    if len(profiles) < 2:
        raise SampleFormatError("has fewer than 2 frames")
    values, max_value = np.stack(profiles, -1), max(white_levels)
    if max_value:
        if 0 in white_levels:
            raise SampleFormatError(
                f"has 8-bit or 16-bit frames, but the dtype of frame {white_levels.index(0) + 1} has no "
                "fixed range; save all frames with one dtype"
            )
        values *= max_value // np.array(white_levels)
    return make_sample("frames", values, sample_rate=frame_rate, max_value=max_value)


def _compute_profiles(frame: np.ndarray) -> np.ndarray:
    if max(frame.shape[:2]) > MAX_FRAME_SIDE:
        raise SampleFormatError(
            f"has frames of shape {frame.shape[:2]}; a side is at most {MAX_FRAME_SIDE:,}"
        )
    if frame.shape[2] == 4 and is_uniform(frame[..., 3:]):  # opaque RGBA
        frame = frame[..., :3]
    grayscale = frame[..., 0].astype(np.float32)
    for index in range(1, frame.shape[2]):  # NumPy reduces a short last axis several times slower.
        np.add(grayscale, frame[..., index], out=grayscale, dtype=np.float32)
    grayscale /= frame.shape[2]
    return np.stack([_rebin_profile(grayscale.mean(axis)) for axis in (1, 0)])


def _rebin_profile(profile: np.ndarray) -> np.ndarray:
    return np.repeat(profile, PROFILE_BIN_COUNT).reshape(PROFILE_BIN_COUNT, -1).mean(1)


def apply_timestamps(pattern: RawSample, timestamps: npt.ArrayLike, resolution: float = 0) -> RawSample:
    """Return `pattern` with a constant frame rate, which its metadata states.

    If the rate varies, each time step gets the frame that a player displays at that time.

    Args:
        pattern: A temporal pattern. Its `sample_rate` is the nominal frame rate, or 0.
        timestamps: The presentation time of each frame in seconds, or NaN if unknown.
        resolution: The unit in seconds to which the file rounds `timestamps`.
    """
    times = np.sort(np.asarray(timestamps, np.float64))  # AVI stores them in decoding order.
    times -= times[0]
    duration, indices = times[-1], np.arange(len(times))
    if not duration > 0:
        return pattern
    nominal_rate = pattern.metadata.sample_rate
    if nominal_rate and np.ptp(times - indices / nominal_rate) < 0.999 * resolution:
        return pattern
    if np.abs(times / duration * indices[-1] - indices).max() > MAX_JITTER:
        indices = _select_displayed_frames(times)
    frame_rate = float(f"{(len(indices) - 1) / duration:.9g}")
    return make_sample(
        "frames", pattern.values[..., indices], sample_rate=frame_rate, max_value=pattern.metadata.max_value
    )


def _select_displayed_frames(times: np.ndarray) -> np.ndarray:
    """Return the index of the frame at each step of a uniform grid from 0 to the last of `times`."""
    intervals = np.diff(np.unique(times))
    # A low quantile resolves the fastest part of the video, and ignores an isolated short interval.
    short_interval = np.quantile(intervals, 0.1, method="lower")
    step = intervals[np.abs(intervals / short_interval - 1) <= MAX_JITTER].mean()
    frame_count = round(times[-1] / step) + 1
    if frame_count > MAX_FRAME_COUNT:
        raise SampleFormatError(
            f"has a variable frame rate, and its {times[-1]:g} s at {1 / step:g} frames per second "
            f"are more than {MAX_FRAME_COUNT:,} frames"
        )
    return np.searchsorted(times, np.linspace(0, times[-1], frame_count) + step / 2) - 1
