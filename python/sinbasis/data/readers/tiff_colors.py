"""Converts the samples of a TIFF page to grayscale, RGB or data bands."""

from typing import TYPE_CHECKING

import numpy as np

from ..sample import SampleFormatError, check_shape_and_dtype
from .pixels import composite_on_white, get_white_level, is_uniform, round_to_dtype

if TYPE_CHECKING:
    from tifffile import TiffPage


def convert_samples(samples: np.ndarray, page: "TiffPage") -> np.ndarray:
    """Apply the color space and alpha channel of `page` to `samples`, of shape (..., samples per pixel)."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    if 1 < page.bitspersample < 8 and page.photometric != PHOTOMETRIC.PALETTE:
        samples = round_to_dtype(samples * np.float32(255 / (2**page.bitspersample - 1)), samples.dtype)
    color_count = samples.shape[-1] - len(page.extrasamples)
    colors, extras = _convert_colors(samples[..., :color_count], page), samples[..., color_count:]
    if not page.extrasamples:
        return colors
    if colors.dtype != extras.dtype:
        raise SampleFormatError("has a palette and extra samples; save it as RGB")
    if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
        return composite_on_white(colors, extras, is_premultiplied=True)
    if page.extrasamples == (EXTRASAMPLE.UNASSALPHA,):
        if _is_transparency_mask(extras, colors):
            return composite_on_white(colors, extras)
        if extras.dtype == np.uint8 or (is_uniform(extras) and extras.any()):
            return colors
    return np.concatenate([colors, extras], -1)


def _is_transparency_mask(alpha: np.ndarray, colors: np.ndarray) -> bool:
    """Return whether `alpha` outlines the content. Libraries also tag any fourth data band as alpha."""
    if not (opaque_value := get_white_level(alpha)) or not alpha.any():
        return False
    is_mostly_binary = alpha.max() == opaque_value and ((alpha == 0) | (alpha == opaque_value)).mean() > 0.5
    return bool(is_mostly_binary) or is_uniform(colors)


def _convert_colors(samples: np.ndarray, page: "TiffPage") -> np.ndarray:
    from tifffile import PHOTOMETRIC

    is_unsigned = samples.dtype.name in ("uint8", "uint16")
    match page.photometric if "PhotometricInterpretation" in page.tags else PHOTOMETRIC.MINISBLACK:
        case PHOTOMETRIC.MINISWHITE if samples.dtype.kind == "u":
            return 2 ** max(8, page.bitspersample) - 1 - samples
        case PHOTOMETRIC.MINISWHITE:
            return ~samples if samples.dtype == bool else samples
        case PHOTOMETRIC.MINISBLACK | PHOTOMETRIC.RGB | PHOTOMETRIC.MASK | PHOTOMETRIC.CFA:
            return samples
        case PHOTOMETRIC.PALETTE if page.colormap is not None:
            check_shape_and_dtype((*samples.shape[:-1], 3))
            # The standard specifies 16-bit entries, but many writers store 8-bit ones.
            colormap = page.colormap.astype(np.uint8) if page.colormap.max() < 256 else page.colormap
            return colormap.T[samples[..., 0].view(np.uint8) if samples.dtype == bool else samples[..., 0]]
        case PHOTOMETRIC.YCBCR if _is_decoded_to_rgb(page) or samples.shape[-1] == 1:
            return samples
        case PHOTOMETRIC.YCBCR if is_unsigned:
            return _convert_ycbcr(samples, page)
        case PHOTOMETRIC.SEPARATED if is_unsigned and samples.shape[-1] == 4:
            brightness = ~samples[..., 3:] / np.float32(get_white_level(samples))
            return round_to_dtype(~samples[..., :3] * brightness, samples.dtype)
        case PHOTOMETRIC.CIELAB | PHOTOMETRIC.ICCLAB if is_unsigned and samples.shape[-1] == 3:
            return _convert_lab(samples, is_signed=page.photometric == PHOTOMETRIC.CIELAB)
    raise SampleFormatError(
        f"has the color space {getattr(page.photometric, 'name', page.photometric)} with "
        f"{samples.shape[-1]} {samples.dtype} samples per pixel; save it as grayscale or RGB"
    )


def _is_decoded_to_rgb(page: "TiffPage") -> bool:
    """Return whether tifffile's JPEG decoder converts the YCbCr samples of `page`."""
    from tifffile import COMPRESSION, PLANARCONFIG

    is_jpeg = page.compression in (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY)
    return is_jpeg and page.planarconfig == PLANARCONFIG.CONTIG and not page.extrasamples


def _read_rationals(page: "TiffPage", tag_name: str, default: list[float]) -> np.ndarray:
    terms = page.tags.valueof(tag_name)
    return np.array(default if terms is None else np.divide(terms[::2], terms[1::2]), np.float32)


def _convert_ycbcr(samples: np.ndarray, page: "TiffPage") -> np.ndarray:
    """Convert YCbCr to RGB, as section 21 of TIFF 6.0 specifies."""
    white = get_white_level(samples)
    red, green, blue = _read_rationals(page, "YCbCrCoefficients", [0.299, 0.587, 0.114])
    references = _read_rationals(page, "ReferenceBlackWhite", [0, white, *[white // 2 + 1, white] * 2])
    offsets, scales = references[::2], np.array([white, white // 2, white // 2], np.float32)
    rows = [[red, green, blue], [-red, -green, 1 - blue], [1 - red, -green, -blue]]
    rgb_to_ycbcr = np.divide(rows, [[1], [2 - 2 * blue], [2 - 2 * red]], dtype=np.float32)
    ycbcr_to_rgb = np.linalg.inv(rgb_to_ycbcr) * scales / (references[1::2] - offsets)
    return round_to_dtype((samples - offsets) @ ycbcr_to_rgb.T, samples.dtype)


def _convert_lab(samples: np.ndarray, is_signed: bool) -> np.ndarray:
    """Convert L*a*b* to sRGB. Little CMS expects a* and b* as unsigned numbers with an offset."""
    from imagecodecs import cms_profile, cms_transform

    offset = get_white_level(samples) // 2 + 1 if is_signed else 0
    lab = (samples ^ np.array([0, offset, offset], samples.dtype)).reshape(-1, *samples.shape[-2:])
    rgb = cms_transform(lab, cms_profile("lab4"), cms_profile("srgb"), colorspace="lab", planar=False)
    return rgb.reshape(samples.shape)
