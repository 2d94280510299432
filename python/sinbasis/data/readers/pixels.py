"""Pixel operations that the image and video readers share. Arrays are (..., height, width, channels)."""

import numpy as np

from ..sample import RawSample, SampleFormatError, get_dtype_max_value, make_sample

ORIENTATION_TAG = 274  # in TIFF and EXIF


def get_white_level(pixels: np.ndarray) -> int:
    """Return the value of white: 1, 255 or 65535, or 0 if the dtype has no fixed range."""
    return 1 if pixels.dtype == bool else get_dtype_max_value(pixels)


def make_picture_sample(pixels: np.ndarray) -> RawSample:
    """Create a sample from one image of shape (height, width, channels), or from a stack of slices."""
    return make_sample("picture", np.moveaxis(pixels, -1, 0), max_value=get_white_level(pixels))


def apply_orientation(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Return `pixels` upright. As in viewers, an EXIF `orientation` outside 2 to 8 has no effect."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(-3, -2)
    if orientation in (2, 3, 6, 7):
        pixels = np.flip(pixels, -2)
    if orientation in (3, 4, 7, 8):
        pixels = np.flip(pixels, -3)
    return np.ascontiguousarray(pixels)


def is_uniform(pixels: np.ndarray) -> bool:
    """Return whether all pixels have the same color."""
    return all(channel.min() == channel.max() for channel in np.moveaxis(pixels, -1, 0))


def round_to_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert float `values` to `dtype`. For an integer dtype, they are rounded and clipped in place."""
    if dtype.kind in "iu":
        np.rint(values, out=values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max, out=values)
    return values.astype(dtype)


def composite_on_white(colors: np.ndarray, alpha: np.ndarray, is_premultiplied: bool = False) -> np.ndarray:
    """Return `colors` over a white background. `alpha` has one channel, and the same dtype."""
    white_level = get_white_level(colors) or 1
    if (alpha == white_level).all():
        return colors
    opacity = alpha / np.float32(white_level)
    values = colors.astype(np.float32) if is_premultiplied else colors * opacity
    values += white_level * (1 - opacity)
    composite = round_to_dtype(values, colors.dtype)
    if composite.min() == white_level and not (is_uniform(colors) and is_uniform(alpha)):
        raise SampleFormatError(
            "is blank on a white background, because every pixel is white or transparent; "
            "save it with an opaque background"
        )
    return composite
