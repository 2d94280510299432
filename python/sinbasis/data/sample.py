"""A decoded sample, the options that settle how a file is read, and the errors of reading one."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import InputError

MAX_VALUE_COUNT = 1 << 27
MAX_STEP_RATIO = 8  # A distance between coordinates is a gap if it exceeds this many typical steps.

# This text and the values of `SampleMetadata.kind` are hashed into samples.json, and must not change.
_DIGEST_HEADER = "Form(kind={!r}, shape={!r}, rate={!r}, span={!r}, white={!r})"

type AxisRange = tuple[float, float]
type Axes = tuple[np.ndarray | None, np.ndarray | None]


class SampleFormatError(ValueError):
    """A sample with an invalid shape, dtype or content.

    The message has no subject ("has fewer than 2 frames"): `wrap_read_errors` prepends the sample's name.
    """


class ReadOptions(NamedTuple):
    """Settles how to read a file that has several possible readings. With None, such a file is refused."""

    key: str | None = None  # --key: the array to read from an archive
    frames: bool | None = None  # --frames: whether a stack is a video. With None, only a long TIFF stack is
    channel_axis: str | None = None  # --channel-axis: the channel axis of an array, "first" or "last"
    axes: str | None = None  # --axes: where a text matrix has coordinates: "none", "row", "column" or "both"
    skip_lines: int | None = None  # --skip-lines: the number of lines above the numbers of a text file
    decimal: str | None = None  # --decimal: the decimal mark of a text file, "point" or "comma"
    downmix: bool = False  # average the waveforms of an audio file's channels, as run formats 1 and 2 do
    volumes: bool = False  # --channel-axis none: whether a 3-D array or a TIFF stack is a volume
    channel_count: int | None = None  # of a trained model. It identifies the channel axis of an array
    aligns_targets: bool = True  # whether the input's size identifies the channel axis of a target array


class AxisSummary(NamedTuple):
    """The first and the last coordinate of an axis, and the distances between neighbors."""

    start: float
    stop: float
    step: float  # the mean, without gaps such as an omitted spectral region
    max_step: float


class SampleMetadata(NamedTuple):
    """The properties of a sample that fitting a transform needs, without its values."""

    kind: str  # "audio", "spectrum", "array", "picture" (an image file) or "frames" (a video)
    shape: tuple[int, ...]  # (channels, height, width), or (channels, depth, height, width) for a volume
    sample_rate: float = 0  # audio samples (an int) or video frames per second; 0 if the file has none
    max_value: int = 0  # white: 1 for a 1-bit image, 255 for uint8 data, 65535 for uint16 data, otherwise 0
    axes: tuple[AxisSummary | None, ...] = (None, None)  # of the rows and of the columns
    value_range: tuple[float, float] = (0, 0)  # the minimum and the maximum


class RawSample(NamedTuple):
    """A decoded sample, before preprocessing."""

    metadata: SampleMetadata
    values: np.ndarray  # float32, in the shape of the metadata
    axes: Axes = (None, None)  # the strictly ascending float64 coordinates of the rows and of the columns

    def compute_digest(self) -> str:
        """Return the hash of the metadata and values that samples.json stores."""
        kind, shape, sample_rate, max_value, (_, column_axis), _ = self.metadata
        header = _DIGEST_HEADER.format(
            kind,
            shape,
            sample_rate if kind == "audio" else 0,
            column_axis[:2] if column_axis and kind == "spectrum" else (0, 0),
            max_value if max_value > 1 else 0,
        )
        hasher = hashlib.sha256(header.encode())
        hasher.update(self.values.data)
        return hasher.hexdigest()[:24]

    def compute_axes_digest(self) -> str | None:
        """Return the hash of what `compute_digest` omits: the coordinates, and a video's frame rate."""
        parts = [axis.tobytes() for axis in self.axes if axis is not None]
        if self.metadata.kind == "frames" and self.metadata.sample_rate:
            parts.append(f"{self.metadata.sample_rate:.6g}".encode())
        return hashlib.sha256(b"".join(parts)).hexdigest()[:12] if parts else None


def _summarize_axis(axis: np.ndarray | None) -> AxisSummary | None:
    if axis is None:
        return None
    if len(axis) < 2 or not np.isfinite(axis).all():
        raise SampleFormatError("has an axis with fewer than 2 distinct coordinates, or a non-finite one")
    steps = np.diff(axis)
    step = steps[steps <= MAX_STEP_RATIO * np.sort(steps)[len(steps) // 2]].mean()
    return AxisSummary(*map(float, (axis[0], axis[-1], step, steps.max())))


def make_sample(
    kind: str, values: np.ndarray, axes: Axes = (None, None), **metadata_fields: Any
) -> RawSample:
    """Create a sample from `values` of up to 4 dimensions. Below 3, dimensions of length 1 are prepended."""
    with np.errstate(over="ignore"):
        values = np.array(values, np.float32, order="C", ndmin=3)
    value_range = float(values.min()), float(values.max())
    if not all(map(math.isfinite, value_range)):
        raise SampleFormatError("contains non-finite values")
    summaries = tuple(map(_summarize_axis, axes))
    metadata = SampleMetadata(kind, values.shape, axes=summaries, value_range=value_range, **metadata_fields)
    return RawSample(metadata, values, axes)


def make_spectrum_sample(axis: np.ndarray, values: np.ndarray) -> RawSample:
    """Create a spectrum with an ascending axis. Values at a repeated coordinate are averaged."""
    axis, inverse_indices = np.unique(axis.astype(np.float64), return_inverse=True)
    means = np.bincount(inverse_indices, values) / np.bincount(inverse_indices)
    return make_sample("spectrum", means, (None, axis))


def check_shape_and_dtype(shape: tuple[int, ...], dtype: Any = "f") -> None:
    """Reject a sample that is empty, too large or not real. Call this before allocating it."""
    if np.dtype(dtype).kind not in "biuf":
        raise SampleFormatError(f"has dtype {dtype}; expected real numbers")
    if not 0 < math.prod(shape) <= MAX_VALUE_COUNT:
        raise SampleFormatError(f"has shape {shape}; a sample must have 1 to {MAX_VALUE_COUNT:,} values")


def get_dtype_max_value(values: np.ndarray) -> int:
    """Return `SampleMetadata.max_value` for the dtype of `values`."""
    return {"uint8": 255, "uint16": 65535}.get(values.dtype.name, 0)


@contextlib.contextmanager
def wrap_read_errors(name: object) -> Iterator[None]:
    """Convert errors to an `InputError` that starts with `name`.

    Every exception type is caught, because decoders raise arbitrary ones on a corrupt file.
    """
    try:
        yield
    except (InputError, ImportError):
        raise
    except SampleFormatError as error:
        raise InputError(f"{name} {error}") from None
    except Exception as error:
        raise InputError(f"{name} can't be read: {error}") from None
