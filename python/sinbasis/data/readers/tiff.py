"""Reads the pages of a TIFF file as the channels of an image, or as the frames of a video."""

import math
import struct
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..sample import ReadOptions, SampleFormatError, check_shape_and_dtype
from .array_layouts import MAX_COLOR_CHANNEL_COUNT
from .patterns import check_frame_count
from .pixels import ORIENTATION_TAG, apply_orientation
from .tiff_colors import convert_samples

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPageSeries

TIFF_SUFFIXES = {".tif", ".tiff", ".btf"}

_DESCRIPTION_TAG = 270
_UNNAMED_AXES = "IQZ"  # ImageJ calls the pages of any plain stack slices, Z.
_PREVIEW_SERIES_NAMES = ("Thumbnail", "Label", "Macro")  # in whole-slide images
_SECONDS_BY_UNIT = dict(nanosecond=1e-9, microsecond=1e-6, millisecond=1e-3, second=1, minute=60, hour=3600)


class TiffFrames(NamedTuple):
    """The upright pixels of a TIFF file."""

    pixels: np.ndarray  # (frames, height, width, channels); an image has one frame
    timestamps: np.ndarray | None  # the time of each frame in seconds, if the file states it


def is_tiff_stack(path: Path) -> bool:
    """Return whether the file has several pages, not counting previews."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = _list_image_series(file)
        return len(series) > 1 or series[0].size > series[0].keyframe.size


def read_tiff_frames(path: Path, options: ReadOptions) -> TiffFrames:
    """Read a TIFF file. Its bands are channels, and its pages are channels or frames."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = _merge_series(_list_image_series(file))
        check_shape_and_dtype(series.shape, series.dtype)
        _check_complete(file, series)
        page = series.keyframe
        is_channels_last = _is_channels_last(series, options)
        plane_count, _, height, width, interleaved_count = page.shaped
        samples = np.moveaxis(series.asarray().reshape(-1, *page.shaped), 1, -2)
        pixels = convert_samples(samples.reshape(-1, height, width, plane_count * interleaved_count), page)
        if is_channels_last:
            pixels = pixels.reshape(-1, *series.shape[-3:])
        pixels = apply_orientation(pixels, page.tags.valueof(ORIENTATION_TAG))
        time_index = _find_time_axis(series, len(pixels), options)
        outer_shape = (1, 1) if time_index is None else series.shape[: time_index + 1]
        check_frame_count(frame_count := outer_shape[-1])
        # Move the page axes before and after the time axis into the channel axis.
        pixels = pixels.reshape(math.prod(outer_shape[:-1]), frame_count, -1, *pixels.shape[1:])
        pixels = pixels.transpose(1, 3, 4, 0, 2, 5)
        return TiffFrames(pixels.reshape(*pixels.shape[:3], -1), _get_timestamps(series))


def _list_image_series(file: "TiffFile") -> list["TiffPageSeries"]:
    """List the full-resolution series, without thumbnails, pyramid levels and masks."""
    if not file.series:
        raise SampleFormatError("is truncated or corrupt: it has no readable page")
    return [
        series
        for series in file.series
        if not (series.keyframe.is_reduced or series.keyframe.is_mask or series.name in _PREVIEW_SERIES_NAMES)
    ] or list(file.series)


def _merge_series(series_list: list["TiffPageSeries"]) -> "TiffPageSeries":
    """Return one series with all pages in file order. Some writers store each page as a separate series."""
    from tifffile import TiffPageSeries

    if len(series_list) == 1:
        return series_list[0]
    keyframes = [series.keyframe for series in series_list]
    is_one_stack = all(
        series.size == series.keyframe.size
        or (set(series.axes) <= set("IQYXS") and len(series) * series.keyframe.size == series.size)
        for series in series_list
    )
    if not is_one_stack or len({(page.shaped, page.dtype, page.photometric) for page in keyframes}) > 1:
        layouts = ", ".join(f"{series.shape} {series.dtype}" for series in series_list[:4])
        raise SampleFormatError(
            f"has {len(series_list)} separate images ({layouts}); save each in its own file"
        )
    pages = [page for series in series_list for page in series]
    pages.sort(key=lambda page: page.treeindex if page else ())
    return TiffPageSeries(pages, (len(pages), *keyframes[0].shape), axes="I" + keyframes[0].axes)


def _check_complete(file: "TiffFile", series: "TiffPageSeries") -> None:
    """Refuse a file with missing pages or data, which tifffile skips or fills with zeros."""
    page_count, handle = len(file.pages), file.filehandle
    if not (file.is_ndpi or file.is_scanimage):  # tifffile doesn't follow the page offsets of these formats
        handle.seek(file.pages.next_page_offset or 0)
        if handle.read(file.tiff.offsetsize) != struct.pack(file.tiff.offsetformat, 0):
            raise SampleFormatError(f"is truncated or corrupt after page {page_count}")
    if _DESCRIPTION_TAG in _read_tag_codes(file) and _DESCRIPTION_TAG not in file.pages.first.tags:
        raise SampleFormatError("is truncated: its ImageDescription, which may name its axes, is incomplete")
    declared_count = (file.imagej_metadata or {}).get("images", 1)
    if series.kind in ("generic", "uniform") and declared_count > page_count:
        raise SampleFormatError(f"is truncated: its ImageJ header declares {declared_count} images")
    if series.dataoffset is not None:  # Contiguous data is read in one call, which checks its length.
        return
    for number, page in enumerate(series, 1):
        if page is None or any(
            offset + size > page.parent.filehandle.size
            for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True)
        ):
            raise SampleFormatError(f"is truncated: the data of page {number} is missing")


def _read_tag_codes(file: "TiffFile") -> list[int]:
    """Return the codes of the first page's tags, including those that tifffile skips as unreadable."""
    layout, handle = file.tiff, file.filehandle
    handle.seek(file.pages.first.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    return [
        struct.unpack_from(file.byteorder + "H", handle.read(layout.tagsize))[0] for _ in range(tag_count)
    ]


def _is_channels_last(series: "TiffPageSeries", options: ReadOptions) -> bool:
    """Return whether tifffile has stored a (height, width, channels) array with one page per row."""
    if series.kind != "shaped" or series.ndim < 3 or series.keyframe.shape != series.shape[-2:]:
        return False
    if not series.axes.endswith("QYX"):
        return series.axes[-3:-1] == "YX"
    if options.channel_axis:
        return options.channel_axis == "last"
    page_count, height, width = series.shape[-3:]
    if width <= 4 < page_count:
        return True
    if width < min(page_count, height) and not options.frames:
        raise SampleFormatError(
            f"has an array of shape {series.shape} with unnamed axes; "
            "pass --channel-axis first or --channel-axis last for an image, or --frames for a video"
        )
    return False


def _find_time_axis(series: "TiffPageSeries", page_count: int, options: ReadOptions) -> int | None:
    """Return the index of the axis T or, if the stack is a video, of the first axis that spans pages."""
    page_axes = [
        index
        for index, size in enumerate(series.shape)
        if size > 1 and math.prod(series.shape[: index + 1]) <= page_count
    ]
    if (index := series.axes.find("T")) in page_axes:
        return index
    if not page_axes:
        return None
    index = page_axes[0]
    is_long_stack = series.shape[index] > MAX_COLOR_CHANNEL_COUNT and series.axes[index] in _UNNAMED_AXES
    is_video = is_long_stack and not options.channel_axis if options.frames is None else options.frames
    return index if is_video else None


def _get_timestamps(series: "TiffPageSeries") -> np.ndarray | None:
    if "T" not in series.axes or (unit := series.coord_units.get("T")) not in _SECONDS_BY_UNIT:
        return None
    return series.coords["T"] * _SECONDS_BY_UNIT[unit]
