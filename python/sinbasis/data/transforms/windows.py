"""The result of a transform: one model input or, for a long recording, one for each window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """One model input."""

    values: np.ndarray  # float32, in the transform's shape
    interval: tuple[float, float] = (0, 0)  # in seconds, or in frames if the recording has no frame rate
    is_silent: bool = False  # A silent window has no effect on training, or on a recording's prediction.


def tile_windows(length: int, window_length: int, anchor: int = 0) -> Sequence[slice]:
    """Cover `range(length)` with adjacent windows, of which one starts at `anchor`.

    The first and the last window are moved inward to their full length, so they may overlap a neighbor.
    """
    starts = range(anchor % window_length - window_length, length, window_length)
    clamped_starts = {max(0, min(start, length - window_length)) for start in starts}
    return [slice(start, min(length, start + window_length)) for start in sorted(clamped_starts)]
