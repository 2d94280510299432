"""Reads video files, and animated GIF and PNG files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ..sample import MAX_VALUE_COUNT, RawSample, ReadOptions, SampleFormatError, check_shape_and_dtype
from .patterns import apply_timestamps, check_frame_count, make_temporal_pattern
from .pixels import apply_orientation, composite_on_white

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".wmv"),
}

# The EXIF orientation for the signs of the upper left 2×2 block of a display matrix.
_ORIENTATIONS_BY_MATRIX = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


def read_video(path: Path, options: ReadOptions) -> RawSample:
    """Read the first video stream of a file, upright, at its bit depth and with a constant frame rate."""
    import av

    decoder_options = {"protocol_whitelist": "", "max_pixels": str(MAX_VALUE_COUNT)}
    # Pass a file object, so that FFmpeg never interprets the file name as a protocol.
    with path.open("rb") as file, av.open(file, "r", options=decoder_options) as container:
        cover_art = av.stream.Disposition.attached_pic
        stream = next((item for item in container.streams.video if not item.disposition & cover_art), None)
        if stream is None:
            raise SampleFormatError("has no video stream")
        _check_complete(path, stream)
        if stream.codec_context is None:
            raise SampleFormatError("has a video codec that FFmpeg can't decode")
        check_shape_and_dtype((stream.codec_context.height or 1, stream.codec_context.width or 1))
        check_frame_count(len(stream.index_entries))
        timestamps: list[float | None] = []
        frame_rate = float(stream.guessed_rate or 0)
        pattern = make_temporal_pattern(_decode_frames(container, stream, timestamps), frame_rate)
        return apply_timestamps(pattern, np.array(timestamps, float), float(stream.time_base or 0))


def _decode_frames(
    container: "av.container.InputContainer", stream: "av.VideoStream", timestamps: list[float | None]
) -> Iterator[np.ndarray]:
    """Yield the upright frames of `stream`, and append their presentation times to `timestamps`."""
    orientation = None
    for packet in container.demux(stream):
        frames = [] if packet.is_corrupt else stream.decode(packet)
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise SampleFormatError(f"is truncated or corrupt after frame {len(timestamps)}")
        for frame in frames:
            orientation = orientation or _get_orientation(frame)
            timestamps.append(frame.time)
            yield apply_orientation(_convert_frame(frame, stream.codec_context.name), orientation)


def _get_orientation(frame: "av.VideoFrame") -> int:
    """Return the EXIF orientation that is equivalent to the display matrix of `frame`."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    block = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]]
    if block.any() and tuple(np.sign(block)) not in _ORIENTATIONS_BY_MATRIX:
        raise SampleFormatError(f"has a display rotation of {frame.rotation}°; expected a multiple of 90°")
    return _ORIENTATIONS_BY_MATRIX.get(tuple(np.sign(block)), 1)


def _convert_frame(frame: "av.VideoFrame", codec_name: str) -> np.ndarray:
    """Return (height, width, channels): uint8, uint16 for more than 8 bits, or float32."""
    components = frame.format.components
    if frame.format.name in ("grayf32le", "gbrpf32le"):
        return np.atleast_3d(frame.to_ndarray())
    if sum(component.bits for component in components) <= 8 * len(components):
        color_format, alpha_format = "rgb24", "rgba"
    else:
        color_format, alpha_format = "gray16le" if len(components) <= 2 else "rgb48le", "rgba64le"
    colors = np.atleast_3d(frame.to_ndarray(format=color_format))
    # FFmpeg's GIF decoder already fills transparent pixels with white.
    if codec_name == "gif" or not (len(components) in (2, 4) or frame.format.has_palette):
        return colors
    alpha = frame.to_ndarray(format=alpha_format)[..., 3:]
    # Screen recorders pad RGB to 32 bits with zeros, which FFmpeg reports as alpha.
    return composite_on_white(colors, alpha) if alpha.any() or codec_name == "apng" else colors


def _check_complete(path: Path, stream: "av.VideoStream") -> None:
    """Compare the file's size with what its header and index declare: FFmpeg stops silently at the end."""
    with path.open("rb") as file:
        declared_size = _read_declared_size(file)
    declared_size = max([declared_size, *(entry.pos + entry.size for entry in stream.index_entries)])
    if (size := path.stat().st_size) < declared_size:
        raise SampleFormatError(f"is truncated: it has {size:,} bytes, but declares {declared_size:,}")


def _read_declared_size(file: BinaryIO) -> int:
    """Return the file size in an AVI or Matroska header, or 0 if there is none, as in a live recording."""
    header = file.read(128)
    if header.startswith(b"RIFF"):
        end = 0
        while header.startswith(b"RIFF"):  # An AVI file has one RIFF chunk per GiB.
            if (size := int.from_bytes(header[4:8], "little")) in (0, 0xFFFFFFFF):
                break
            end = file.seek(size + 8 - len(header), os.SEEK_CUR)
            header = file.read(8)
        return end
    if (start := header.find(_MATROSKA_SEGMENT_ID) + 4) >= 4:
        # The size is an EBML integer: leading zeros give its length, and all ones means unknown.
        length = 9 - header[start].bit_length()
        mask = (1 << 7 * length) - 1
        size = int.from_bytes(header[start : start + length]) & mask
        return 0 if size == mask else start + length + size
    return 0
