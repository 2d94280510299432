"""Reads image files, animations, and directories of video frames."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..sample import RawSample, ReadOptions, SampleFormatError, check_shape_and_dtype, wrap_read_errors
from .directories import list_visible_files
from .patterns import apply_timestamps, check_frame_count, make_temporal_pattern
from .pixels import ORIENTATION_TAG, apply_orientation, composite_on_white, make_picture_sample
from .tiff import TIFF_SUFFIXES, is_tiff_stack, read_tiff_frames
from .video import read_video

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

IMAGE_SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".webp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", *TIFF_SUFFIXES),
}

# Pillow identifies a file by its content, which in downloaded images often differs from the extension.
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "GIF", "PPM", "AVIF")
_GIF_TRAILER = b"\x00;"


def read_image(path: Path, options: ReadOptions) -> RawSample:
    """Read an image file. An animation, or a TIFF with a time axis, is a video.

    With `options.volumes`, the pages of a TIFF are the slices of a volume.
    """
    if _is_tiff(path):
        frames, timestamps = read_tiff_frames(
            path, options._replace(frames=options.volumes or options.frames)
        )
        if len(frames) == 1 or options.volumes:
            return make_picture_sample(frames[0] if len(frames) == 1 else frames)
        pattern = make_temporal_pattern(frames)
        return pattern if timestamps is None else apply_timestamps(pattern, timestamps)
    with _open_image(path) as image:
        if image.format == "GIF" and not path.read_bytes().rstrip(b"\0\r\n").endswith(_GIF_TRAILER):
            raise SampleFormatError("is truncated: it doesn't end with the GIF trailer")
        if _is_animated(image):
            return _read_animation(path, image, options)
        return make_picture_sample(_decode_image(path, image))


def is_frame_directory(path: Path) -> bool:
    """Return whether `path` is a directory of still images, which are the frames of one video."""
    return path.is_dir() and not all(map(_has_several_frames, _list_frames(path)))


def read_frame_directory(directory: Path) -> RawSample:
    """Read the images in `directory`, in natural order, as one video."""
    paths = _list_frames(directory)
    check_frame_count(len(paths))
    return make_temporal_pattern(map(_read_frame, paths))


def _list_frames(directory: Path) -> list[Path]:
    """List the images in `directory`, except animated GIFs, which are often saved there as previews."""
    paths = [path for path in list_visible_files(directory) if path.suffix.lower() in IMAGE_SUFFIXES]
    return [path for path in paths if not (path.suffix.lower() == ".gif" and _has_several_frames(path))]


def _has_several_frames(path: Path) -> bool:
    # Decoders raise arbitrary exceptions on a corrupt file, which is reported when it is read.
    with contextlib.suppress(Exception):
        if _is_tiff(path):
            return is_tiff_stack(path)
        with _open_image(path) as image:
            return _is_animated(image)
    return False


def _read_frame(path: Path) -> np.ndarray:
    with wrap_read_errors(path):
        if _has_several_frames(path):
            raise SampleFormatError("has several pages or frames, so it can't be one frame of a video")
        if _is_tiff(path):
            return read_tiff_frames(path, ReadOptions()).pixels[0]
        with _open_image(path) as image:
            return _decode_image(path, image)


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def _open_image(path: Path) -> "ImageFile":
    """Read the header of an image. Its size is checked against this package's limit before decoding."""
    from PIL import Image

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(path, formats=_PILLOW_FORMATS)


def _is_animated(image: "ImageFile") -> bool:
    # The further images of an MPO file are previews, gain maps or other views.
    return image.format != "MPO" and getattr(image, "is_animated", False)


def _decode_image(path: Path, image: "ImageFile") -> np.ndarray:
    """Return the current frame as (height, width, 1 or 3): upright, opaque and at its bit depth."""
    is_gray = image.mode in ("1", "L", "LA", "I", "I;16", "F")
    check_shape_and_dtype((image.height, image.width, 1 if is_gray else 3))
    decoder_arguments = image.tile[0].args if image.tile else None
    if image.format == "PNG" and ";16" in str(decoder_arguments):  # Pillow truncates 16-bit color to 8 bits.
        from imagecodecs import png_decode

        pixels = png_decode(path.read_bytes())
    elif image.mode in ("I", "F"):  # a 16-bit or floating-point PGM
        pixels = np.asarray(image, np.uint16 if image.mode == "I" else np.float32)
    elif image.format == "PPM" and isinstance(decoder_arguments, tuple) and decoder_arguments[-1] > 255:
        raise SampleFormatError("is a color PPM with more than 8 bits; save it as PNG or TIFF")
    else:
        pixels = np.asarray(image.convert(("L" if is_gray else "RGB") + "A" * image.has_transparency_data))
    pixels = np.atleast_3d(pixels)
    if pixels.shape[-1] in (2, 4):
        pixels = composite_on_white(pixels[..., :-1], pixels[..., -1:])
    return apply_orientation(pixels, image.getexif().get(ORIENTATION_TAG))


def _read_animation(path: Path, image: "ImageFile", options: ReadOptions) -> RawSample:
    check_shape_and_dtype((image.height, image.width))
    if image.format == "PNG":
        image.verify()  # FFmpeg, which keeps 16 bits, stops silently at the end of a truncated file.
    if image.format in ("GIF", "PNG"):
        return read_video(path, options)
    durations_ms: list[float] = []
    pattern = make_temporal_pattern(_decode_animation(path, image, durations_ms))
    return apply_timestamps(pattern, np.cumsum([0, *durations_ms[:-1]]) / 1000)


def _decode_animation(path: Path, image: "ImageFile", durations_ms: list[float]) -> Iterator[np.ndarray]:
    """Yield the frames of `image`, and append their durations to `durations_ms`."""
    from PIL import ImageSequence

    for _ in ImageSequence.Iterator(image):
        yield _decode_image(path, image)
        durations_ms.append(image.info["duration"])
