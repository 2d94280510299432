"""The image readers, on files as cameras, microscopes and libraries write them."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from sinbasis import InputError
from sinbasis.data.readers import read_sample
from sinbasis.data.sample import ReadOptions

GRAY = np.random.default_rng(0).integers(0, 250, (6, 9), "u1")
RGB = np.random.default_rng(1).integers(0, 256, (16, 24, 3), "u1")
STACK = np.random.default_rng(2).integers(0, 4096, (6, 16, 24), "u2")


def read_pixels(path, **options):
    sample = read_sample(path, ReadOptions(**options))
    assert sample.metadata.kind == "picture"
    return np.moveaxis(sample.values, 0, -1)


def write_pages(path, *pages):
    with tifffile.TiffWriter(path) as writer:
        for pixels, options in pages:
            writer.write(pixels, **{"metadata": None, **options})


IMAGE_WRITERS = {
    **{
        name: lambda path: Image.fromarray(GRAY).save(path, lossless=True)
        for name in ("8.png", "still.gif", "a.bmp", "a.pgm", "a.webp")
    },
    "16.PNG": lambda path: Image.fromarray(GRAY.astype("u2") * 257).save(path),
    "16.pgm": lambda path: Image.fromarray(GRAY.astype("u2") * 257).save(path),
    "a.ppm": lambda path: Image.fromarray(GRAY).convert("RGB").save(path),
    "alpha.png": lambda path: Image.fromarray(GRAY).convert("RGBA").save(path),
    "gray_alpha.png": lambda path: Image.fromarray(GRAY).convert("LA").save(path),
    "palette.png": lambda path: Image.fromarray(GRAY).convert("P").save(path),
    "palette.tif": lambda path: Image.fromarray(GRAY).convert("P").save(path),
    "alpha.tif": lambda path: Image.fromarray(GRAY).convert("RGBA").save(path),
    "gray_alpha.tif": lambda path: Image.fromarray(GRAY).convert("LA").save(path),
    "tiff.png": lambda path: Image.fromarray(GRAY).save(path, "TIFF"),
    "png.tif": lambda path: Image.fromarray(GRAY).save(path, "PNG"),
    "16.tif": lambda path: tifffile.imwrite(path, GRAY.astype("u2") * 257, byteorder=">", compression="lzw"),
    "big.btf": lambda path: tifffile.imwrite(path, GRAY, bigtiff=True, tile=(16, 16)),
    "float.tiff": lambda path: tifffile.imwrite(path, GRAY.astype("f4")),
    "negative.tif": lambda path: tifffile.imwrite(path, 255 - GRAY, photometric="miniswhite"),
    "colormap8.tif": lambda path: tifffile.imwrite(
        path, 255 - GRAY, photometric="palette", colormap=np.tile(np.arange(256, dtype="u2")[::-1], (3, 1))
    ),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_read_sample_with_any_image_format_returns_same_values(tmp_path, name):
    IMAGE_WRITERS[name](tmp_path / name)
    metadata, values, _ = read_sample(tmp_path / name)
    assert metadata.kind == "picture"
    assert len(values) in (1, 3)
    for channel in values * (255 / (metadata.max_value or 255)):
        # A TIFF's palette has 16 bits, and Pillow fills only the upper 8.
        np.testing.assert_allclose(channel, GRAY, rtol=4e-3 if name == "palette.tif" else 1e-6)


@settings(max_examples=30)
@given(height=st.integers(1, 7), width=st.integers(1, 7), channel_count=st.integers(1, 4))
def test_read_sample_with_16_bit_png_keeps_depth_and_layout(tmp_path, height, width, channel_count):
    pixels = np.random.default_rng(0).integers(0, 1024, (height, width, channel_count), "u2")
    color_count = 1 if channel_count <= 2 else 3
    pixels[..., color_count:] = 65535
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    assert np.array_equal(read_pixels(tmp_path / "a.png"), pixels[..., :color_count])
    assert read_sample(tmp_path / "a.png").metadata.max_value == 65535


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize(("bits", "scale", "max_value"), [(1, 1, 1), (4, 17, 255), (12, 1, 65535)])
def test_read_sample_with_packed_tiff_keeps_levels(tmp_path, photometric, bits, scale, max_value):
    levels = STACK[0] >> (12 - bits)
    stored = levels if photometric == "minisblack" else 2**bits - 1 - levels
    dtype = {1: bool, 4: "u1", 12: "u2"}[bits]
    tifffile.imwrite(tmp_path / "a.tif", stored.astype(dtype), bitspersample=bits, photometric=photometric)
    sample = read_sample(tmp_path / "a.tif")
    assert np.array_equal(sample.values[0], levels * scale)
    assert sample.metadata.max_value == max_value


@pytest.mark.parametrize("name", ["a.png", "a.pbm"])
def test_read_sample_with_1_bit_image_returns_black_and_white(tmp_path, name):
    Image.fromarray(GRAY > 100).save(tmp_path / name)
    assert np.array_equal(read_pixels(tmp_path / name)[..., 0], 255 * (GRAY > 100))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "16.png", "a.webp", "a.tif"])
def test_read_sample_with_orientation_tag_returns_upright_image(tmp_path, name, orientation):
    image = Image.fromarray(GRAY.astype("u2") if name == "16.png" else GRAY)
    image.getexif()[274] = orientation
    image.save(tmp_path / name, quality=100, lossless=True, exif=image.getexif())
    expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_allclose(read_pixels(tmp_path / name)[..., 0], expected, atol=2 * (name == "a.jpg"))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("YCbCr", None), ("YCbCr", "tiff_lzw"), ("CMYK", None), ("LAB", None)],
)
def test_read_sample_with_other_color_space_returns_rgb(tmp_path, mode, compression):
    image = Image.fromarray(RGB // 2 + 64).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression)
    np.testing.assert_allclose(read_pixels(tmp_path / "a.tif"), np.asarray(image.convert("RGB")), atol=2)


def test_read_sample_with_jpeg_compressed_tiff_converts_ycbcr_once(tmp_path):
    pixels = np.full((16, 16, 3), (200, 90, 30), "u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, compression="jpeg")
    np.testing.assert_allclose(read_pixels(tmp_path / "a.tif"), pixels, atol=2)


def test_read_sample_with_16_bit_cmyk_applies_black_ink(tmp_path):
    inks = np.full((5, 6, 4), (0, 65535, 13107, 13107), "u2")
    tifffile.imwrite(tmp_path / "a.tif", inks, photometric="separated")
    assert read_pixels(tmp_path / "a.tif")[0, 0].tolist() == [52428, 0, 41942]


def test_read_sample_with_unsupported_color_space_names_it(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((5, 6, 4), "f4"), photometric="separated")
    with pytest.raises(InputError, match="has the color space SEPARATED with 4 float32 samples"):
        read_sample(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_read_sample_with_transparency_composites_on_white(tmp_path, name):
    alpha = np.zeros(RGB.shape[:2], "u1")
    alpha[4:9], alpha[9] = 255, 100
    image = Image.fromarray(np.dstack([RGB, alpha]))
    image.save(tmp_path / name, lossless=True)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert np.array_equal(read_pixels(tmp_path / name), expected)


@pytest.mark.parametrize(
    ("name", "mode", "white"), [("a.png", "L", 255), ("a.png", "I;16", 65535), ("a.gif", "P", 255)]
)
def test_read_sample_with_transparent_color_shows_white(tmp_path, name, mode, white):
    Image.fromarray(np.eye(4, dtype="u1") * 7).convert(mode).save(tmp_path / name, transparency=0)
    assert np.array_equal(read_pixels(tmp_path / name)[..., 0], np.where(np.eye(4), 7, white))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_sample_with_content_only_in_alpha_shows_it_or_refuses(tmp_path, name):
    Image.fromarray(np.dstack([0 * GRAY, GRAY])).save(tmp_path / name)
    assert np.array_equal(read_pixels(tmp_path / name)[..., 0], 255 - GRAY)
    Image.fromarray(np.dstack([0 * GRAY + 255, GRAY])).save(tmp_path / name)
    with pytest.raises(InputError, match="every pixel is white or transparent"):
        read_sample(tmp_path / name)


def test_read_sample_with_premultiplied_alpha_adds_background(tmp_path):
    pixels = np.full((5, 6, 4), (50, 20, 0, 100), "u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert read_pixels(tmp_path / "a.tif")[0, 0].tolist() == [205, 175, 155]


@pytest.mark.parametrize(("dtype", "channel_count"), [("u1", 3), ("u2", 4), ("f4", 4)])
def test_read_sample_with_fourth_band_tagged_as_alpha_keeps_colors(tmp_path, dtype, channel_count):
    planes = STACK[:4].astype(dtype)
    options = dict(photometric="rgb", planarconfig="separate", extrasamples=["unassalpha"])
    tifffile.imwrite(tmp_path / "a.tif", planes, **options)
    assert np.array_equal(read_sample(tmp_path / "a.tif").values, planes[:channel_count])


def test_read_sample_with_mpo_jpeg_returns_primary_image(tmp_path):
    primary, preview = Image.new("RGB", (9, 6), "white"), Image.new("RGB", (3, 2))
    primary.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    assert np.array_equal(read_pixels(tmp_path / "a.jpg"), primary)


PREVIEW_LAYOUTS = {
    "last": [(STACK[0], {}), (RGB[:4, :5], {"subfiletype": 1})],
    "first": [(RGB[:4, :5], {"subfiletype": 1}), (STACK[0], {})],
    "shaped": [(STACK[0], {"metadata": {}}), (RGB[:4, :5], {"subfiletype": 1, "metadata": {}})],
    "pyramid": [(STACK[0], {}), (STACK[0, ::2, ::2], {"subfiletype": 1})],
    "subifd": [(STACK[0], {"subifds": 1}), (STACK[0, ::2, ::2], {"subfiletype": 1})],
    "mask": [(STACK[0], {}), (STACK[0] >= 0, {"subfiletype": 4, "photometric": "mask"})],
}


@pytest.mark.parametrize("layout", PREVIEW_LAYOUTS)
@pytest.mark.parametrize("frames", [False, True])
def test_read_sample_with_preview_page_returns_full_image(tmp_path, layout, frames):
    write_pages(tmp_path / "a.tif", *PREVIEW_LAYOUTS[layout])
    assert np.array_equal(read_pixels(tmp_path / "a.tif", frames=frames)[..., 0], STACK[0])


def test_read_sample_with_unrelated_pages_lists_them(tmp_path):
    write_pages(tmp_path / "a.tif", (STACK[0], {}), (GRAY, {}))
    with pytest.raises(InputError, match=r"has 2 separate images \(\(16, 24\) uint16, \(6, 9\) uint8\)"):
        read_sample(tmp_path / "a.tif")


STACK_WRITERS = {
    "shaped": lambda path: tifffile.imwrite(path, STACK),
    "compressed": lambda path: tifffile.imwrite(path, STACK, compression="zlib"),
    "shaped_one_ifd": lambda path: tifffile.imwrite(path, STACK, truncate=True),
    "pages": lambda path: write_pages(path, *[(page, {}) for page in STACK]),
    "appended": lambda path: [tifffile.imwrite(path, page, append=True) for page in STACK],
    "mixed_compression": lambda path: write_pages(
        path, *[(page, {"compression": "zlib" if index % 2 else None}) for index, page in enumerate(STACK)]
    ),
    "planar": lambda path: tifffile.imwrite(path, STACK, photometric="minisblack", planarconfig="separate"),
    "interleaved": lambda path: tifffile.imwrite(
        path, np.moveaxis(STACK, 0, -1), photometric="minisblack", planarconfig="contig"
    ),
    "named_axes": lambda path: tifffile.imwrite(path, np.moveaxis(STACK, 0, -1), metadata={"axes": "YXC"}),
    "imagej": lambda path: tifffile.imwrite(path, STACK.reshape(3, 2, 16, 24), imagej=True),
    "imagej_one_ifd": lambda path: tifffile.imwrite(path, STACK, imagej=True, truncate=True),
    "ome": lambda path: tifffile.imwrite(path, STACK, ome=True, metadata={"axes": "ZYX"}),
}


@pytest.mark.parametrize("layout", STACK_WRITERS)
def test_read_sample_with_six_bands_returns_channels_and_with_unnamed_pages_frames(tmp_path, layout):
    STACK_WRITERS[layout](tmp_path / "a.tif")
    has_bands = layout in ("planar", "interleaved", "named_axes", "imagej", "imagej_one_ifd")
    assert read_sample(tmp_path / "a.tif").metadata.kind == ("picture" if has_bands else "frames")
    for options in ({"frames": False}, {"channel_axis": "first"}):
        assert np.array_equal(read_pixels(tmp_path / "a.tif", **options), np.moveaxis(STACK, 0, -1))


def test_read_sample_with_one_page_per_row_needs_channel_axis(tmp_path):
    pixels = np.moveaxis(STACK, 0, -1)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(InputError, match=r"shape \(16, 24, 6\) with unnamed axes; pass --channel-axis"):
        read_sample(tmp_path / "a.tif")
    assert np.array_equal(read_pixels(tmp_path / "a.tif", channel_axis="last"), pixels)
    assert read_pixels(tmp_path / "a.tif", channel_axis="first").shape == (24, 6, 16)
    tifffile.imwrite(tmp_path / "a.tif", pixels[..., :2])
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), pixels[..., :2])


@pytest.mark.parametrize("layout", STACK_WRITERS)
def test_read_sample_with_truncated_tiff_never_returns_part(tmp_path, layout):
    STACK_WRITERS[layout](tmp_path / "a.tif")
    content = (tmp_path / "a.tif").read_bytes()
    # An ImageJ file ends with page headers that repeat what its first page states.
    for size in range(5, STACK.nbytes if layout == "imagej" else len(content) - 32, 97):
        (tmp_path / "a.tif").write_bytes(content[:size])
        with pytest.raises(InputError):
            read_sample(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.png", "16.png", "a.jpg", "a.bmp", "a.webp", "a.gif", "a.ppm"])
def test_read_sample_with_truncated_image_fails(tmp_path, name):
    Image.fromarray(STACK[0] if name == "16.png" else RGB).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{name} (can't be read|is truncated)"):
        read_sample(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_sample_with_invalid_content_reports_path(tmp_path, name):
    (tmp_path / name).write_text("damaged")
    with pytest.raises(InputError, match=f"{name} can't be read"):
        read_sample(tmp_path / name)


def test_read_sample_with_16_bit_color_ppm_fails(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 2 2 4095 " + bytes(24))
    with pytest.raises(InputError, match="color PPM with more than 8 bits"):
        read_sample(tmp_path / "a.ppm")


def test_read_sample_with_huge_declared_size_fails_before_decoding(tmp_path):
    content = bytearray(imagecodecs.png_encode(RGB))
    content[16:24] = struct.pack(">II", 10_000, 10_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    tifffile.imwrite(tmp_path / "a.tif", GRAY, metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        for tag_name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[tag_name].overwrite(60_000)
    for name in ("a.png", "a.tif"):
        with pytest.raises(InputError, match="a sample must have 1 to"):
            read_sample(tmp_path / name)


def test_read_sample_with_float_mask_as_fourth_band_keeps_all_bands(tmp_path):
    bands = np.dstack([RGB, RGB[..., 0] > 100]).astype("f4")
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb")
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), bands)
