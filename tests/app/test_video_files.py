"""The video readers: containers, animations, TIFF stacks and directories of frames."""

from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sinbasis import InputError
from sinbasis.data.readers import patterns, read_sample
from sinbasis.data.readers.images import is_frame_directory
from sinbasis.data.readers.patterns import apply_timestamps, make_temporal_pattern
from sinbasis.data.sample import ReadOptions, SampleFormatError

FRAMES = np.random.default_rng(0).integers(0, 256, (12, 16, 32), "u1")
PATTERN = make_temporal_pattern(FRAMES).values


def write_video(path, frames=FRAMES, codec="ffv1", pixel_format="gray", rate=10, **options):
    """Encode `frames`. The options are `source_format`, `ticks`, `display` and those of the muxer."""
    source_format, display = options.pop("source_format", "gray"), options.pop("display", None)
    ticks = options.pop("ticks", range(len(frames)))
    with av.open(path, "w", options=options) as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream(codec, rate, width=width, height=height, pix_fmt=pixel_format)
        if display:
            stream.set_display_rotation(**display)
        for tick, pixels in zip(ticks, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), source_format)
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_animation(path, frames=FRAMES, duration=100):
    first, *others = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=others, duration=duration, lossless=True)
    return path


def test_read_sample_with_any_video_container_returns_same_pattern(tmp_path):
    frames = np.zeros((12, 16, 32), "u1")
    frames[np.arange(12), np.arange(12)] = 255  # a horizontal bar that moves down
    tifffile.imwrite(tmp_path / "a.tif", frames)
    tifffile.imwrite(tmp_path / "rgb.tif", np.stack([frames] * 3, -1))
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / "frames" / f"frame{index}.png")
        tifffile.imwrite(tmp_path / "pages.tif", frame, append=True)
    write_video(tmp_path / "a.mkv", frames, pixel_format="bgr0")
    write_video(tmp_path / "a.avi", frames)
    for name in ("a.gif", "a.png", "a.webp"):
        write_animation(tmp_path / name, frames)
    expected = np.stack([np.repeat(frames.mean(2).T, 4, 0), np.full((64, 12), 255 / 16)])
    for path in tmp_path.iterdir():
        sample = read_sample(path, ReadOptions(frames=True))
        np.testing.assert_allclose(sample.values, expected, rtol=1e-6)
        frame_rate = 0 if path.suffix in (".tif", "") else 10
        assert sample.metadata[:4] == ("frames", (2, 64, 12), frame_rate, 255), path


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.m4v", "mpeg4", "yuv420p"),
        ("a.mp4", "libx264", "yuv420p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.mpg", "mpeg2video", "yuv420p"),
        ("a.mts", "libx264", "yuv420p"),
        ("a.wmv", "wmv2", "yuv420p"),
        ("a.gif", "gif", "rgb8"),
    ],
)
def test_read_sample_with_constant_rate_keeps_every_frame(tmp_path, name, codec, pixel_format):
    path = write_video(tmp_path / name, FRAMES, codec, pixel_format, rate=30)
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    sample = read_sample(path)
    assert np.array_equal(sample.values, make_temporal_pattern(frames).values)
    assert sample.metadata.sample_rate == pytest.approx(30, rel=0.01)


@pytest.mark.parametrize("rate", [Fraction(30000, 1001), 24, 60, 240, 600, 1000])
def test_read_sample_with_rounded_matroska_timestamps_keeps_rate(tmp_path, rate):
    sample = read_sample(write_video(tmp_path / "a.mkv", rate=rate))
    assert np.array_equal(sample.values, PATTERN)
    assert sample.metadata.sample_rate == pytest.approx(float(rate), rel=1e-4)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "ffv1"), ("a.mov", "png"), ("a.avi", "ffv1")])
def test_read_sample_with_variable_rate_holds_frames_on_uniform_grid(tmp_path, name, codec):
    ticks = [0, 1, 2, 3, 4, 5, 6, 9, 12, 15, 16, 18]
    sample = read_sample(write_video(tmp_path / name, codec=codec, rate=30, ticks=ticks))
    assert np.array_equal(sample.values, np.repeat(PATTERN, np.diff([*ticks, 19]), -1))
    assert sample.metadata.sample_rate == pytest.approx(30)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_read_sample_with_variable_delays_repeats_frames(tmp_path, name):
    repeat_counts = [1, 1, 3, 1, 2, 1] * 2
    sample = read_sample(write_animation(tmp_path / name, duration=[50 * count for count in repeat_counts]))
    assert np.array_equal(sample.values, np.repeat(PATTERN, repeat_counts, -1))
    assert sample.metadata.sample_rate == pytest.approx(20)


@settings(max_examples=40)
@given(rate=st.floats(0.01, 1e4), seed=st.integers(0, 100))
def test_apply_timestamps_with_jitter_keeps_every_frame(rate, seed):
    timestamps = (5 + np.arange(12) + np.random.default_rng(seed).uniform(-0.1, 0.1, 12)) / rate
    sample = apply_timestamps(make_temporal_pattern(FRAMES), timestamps)
    assert np.array_equal(sample.values, PATTERN)
    assert sample.metadata.sample_rate == pytest.approx(rate, rel=0.02)


def test_apply_timestamps_with_long_gap_fails_before_allocating():
    with pytest.raises(SampleFormatError, match="are more than 32,768 frames"):
        apply_timestamps(make_temporal_pattern(FRAMES), [*range(11), 1e12])


@pytest.mark.parametrize("pixel_format", ["gray16le", "gbrp16le"])
def test_read_sample_with_16_bit_video_keeps_counts(tmp_path, pixel_format):
    frames = FRAMES.astype("u2") + 7000
    stored = frames if pixel_format == "gray16le" else np.stack([frames] * 3, -1)
    sample = read_sample(
        write_video(tmp_path / "a.mkv", stored, "ffv1", pixel_format, source_format=pixel_format)
    )
    assert np.array_equal(sample.values, make_temporal_pattern(frames).values)
    assert sample.metadata.max_value == 65535


@pytest.mark.parametrize("pixel_format", ["gray10le", "gray12le", "yuv420p10le", "yuv444p12le", "gbrp10le"])
def test_read_sample_with_10_or_12_bit_video_resolves_small_steps(tmp_path, pixel_format):
    levels = 50_000 + 100 * np.arange(10, dtype="u2")
    frames = np.broadcast_to(levels[:, None, None], (10, 16, 32))
    sample = read_sample(
        write_video(tmp_path / "a.mkv", frames, "ffv1", pixel_format, source_format="gray16le")
    )
    assert (np.diff(sample.values[0, 0]) > 0).all()
    np.testing.assert_allclose(sample.values[0, 0], levels, rtol=5e-3)


def test_read_sample_with_16_bit_animated_png_keeps_counts(tmp_path):
    frames = FRAMES.astype("u2") + 7000
    (tmp_path / "a.png").write_bytes(imagecodecs.apng_encode(np.stack([frames] * 3, -1)))
    assert np.array_equal(read_sample(tmp_path / "a.png").values, make_temporal_pattern(frames).values)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.mkv"])
def test_read_sample_with_transparent_frames_composites_on_white(tmp_path, name):
    frames = np.zeros((4, 16, 32, 4), "u1")
    for index, frame in enumerate(frames):
        frame[: index + 1, :, 3] = 255
    if name == "a.mkv":
        write_video(tmp_path / name, frames, pixel_format="bgra", source_format="rgba")
    else:
        write_animation(tmp_path / name, frames)
    assert np.array_equal(read_sample(tmp_path / name).values, make_temporal_pattern(~frames[..., 3]).values)


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_read_sample_with_display_matrix_returns_upright_frames(tmp_path, degrees, hflip):
    path = write_video(tmp_path / "a.mov", codec="png", display=dict(degrees=degrees, hflip=hflip))
    displayed = np.rot90(FRAMES, degrees // 90, (1, 2))[..., :: -1 if hflip else 1]
    np.testing.assert_allclose(read_sample(path).values, make_temporal_pattern(displayed).values, rtol=1e-6)


def test_read_sample_with_oblique_display_matrix_names_angle(tmp_path):
    with pytest.raises(InputError, match="has a display rotation of 45°"):
        read_sample(write_video(tmp_path / "a.mov", codec="png", display=dict(degrees=45)))


VIDEO_WRITERS = {
    "a.mkv": write_video,
    "a.avi": write_video,
    "a.mp4": lambda path: write_video(path, FRAMES, "libx264", "yuv420p", movflags="faststart"),
    "a.mov": lambda path: write_video(path, codec="png"),
    **dict.fromkeys(["a.gif", "a.png", "a.webp"], write_animation),
}


@pytest.mark.parametrize("name", VIDEO_WRITERS)
def test_read_sample_with_truncated_video_fails(tmp_path, name):
    content = VIDEO_WRITERS[name](tmp_path / name).read_bytes()
    with av.open(tmp_path / name) as container:
        packet_offsets = [packet.pos for packet in container.demux(video=0) if packet.size and packet.pos]
    for size in [*range(7, len(content) - 200, 211), *packet_offsets]:
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(InputError, match=name):
            read_sample(tmp_path / name)


def test_read_sample_with_live_matroska_recording_reads_all_frames(tmp_path):
    assert np.array_equal(read_sample(write_video(tmp_path / "a.mkv", live="1")).values, PATTERN)


@pytest.mark.parametrize(
    ("options", "metadata", "frame_rate"),
    [
        ({"imagej": True}, {}, 0),
        ({"imagej": True}, {"finterval": 0.04}, 25),
        ({"imagej": True, "truncate": True}, {"finterval": 2, "tunit": "ms"}, 500),
        ({"ome": True}, {"TimeIncrement": 0.5, "TimeIncrementUnit": "min"}, 1 / 30),
        ({"ome": True}, {"Plane": {"DeltaT": [index / 8 for index in range(12)]}}, 8),
        ({}, {}, 0),
    ],
    ids=str,
)
def test_read_sample_with_tiff_time_axis_returns_video(tmp_path, options, metadata, frame_rate):
    tifffile.imwrite(tmp_path / "a.tif", FRAMES, metadata={"axes": "TYX", **metadata}, **options)
    sample = read_sample(tmp_path / "a.tif")
    assert np.array_equal(sample.values, PATTERN)
    assert sample.metadata.sample_rate == pytest.approx(frame_rate)


@pytest.mark.parametrize("axes", ["TCYX", "CTYX"])
def test_read_sample_with_hyperstack_averages_all_channels(tmp_path, axes):
    stack = np.stack([FRAMES * (index == 4) for index in range(5)], axes.index("C"))
    tifffile.imwrite(tmp_path / "a.tif", stack, ome=True, metadata={"axes": axes})
    np.testing.assert_allclose(read_sample(tmp_path / "a.tif").values, PATTERN / 5, rtol=1e-6)


def test_read_sample_with_frames_of_mixed_depths_scales_to_16_bits(tmp_path):
    for index, frame in enumerate(FRAMES):
        pixels = frame if index % 2 else np.dstack([frame.astype("u2") * 257] * 3)
        (tmp_path / f"{index}.png").write_bytes(imagecodecs.png_encode(pixels))
    sample = read_sample(tmp_path)
    np.testing.assert_allclose(sample.values, PATTERN * 257, rtol=1e-6)
    assert sample.metadata.max_value == 65535


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (FRAMES[0].astype("f4"), "the dtype of frame 2 has no fixed range"),
        (FRAMES[0].T, r"frame 1 is \(16, 32\), and frame 2 is \(32, 16\)"),
        (FRAMES, "2.tif has several pages or frames"),
    ],
)
def test_read_sample_with_incompatible_frame_names_it(tmp_path, pixels, message):
    tifffile.imwrite(tmp_path / "1.tif", FRAMES[0])
    tifffile.imwrite(tmp_path / "2.tif", pixels)
    with pytest.raises(InputError, match=message):
        read_sample(tmp_path)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_is_frame_directory_with_still_or_animated_files_requires_stills(tmp_path, suffix, frame_count):
    assert not is_frame_directory(tmp_path)
    for index in range(2):
        write_animation(tmp_path / f"{index}{suffix}", FRAMES[:frame_count])
    assert is_frame_directory(tmp_path) == (frame_count == 1)


def test_read_sample_with_too_many_frames_states_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_FRAME_COUNT", 11)
    with pytest.raises(InputError, match="has more than 11 frames"):
        read_sample(write_video(tmp_path / "a.mkv"))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_make_temporal_pattern_with_color_frames_equals_float32_mean_exactly(dtype, order):
    frames = (np.random.default_rng(0).random((3, 16, 32, 3)) * 255).astype(dtype, order=order)
    expected = make_temporal_pattern(frame.mean(2, dtype="f4") for frame in frames)
    assert np.array_equal(make_temporal_pattern(frames).values, expected.values)
