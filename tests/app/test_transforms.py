"""Transforms: resampling by axes, value scales, spectrograms, and the windows of long recordings."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sinbasis import InputError
from sinbasis.config import Config
from sinbasis.data import readers, transforms
from sinbasis.data.sample import make_sample, make_spectrum_sample
from sinbasis.data.transforms import Axis, ImageTransform, MelTransform, SpectrumTransform, VideoTransform
from sinbasis.data.transforms.windows import tile_windows

from .conftest import make_gaussian_peak

MEL = MelTransform(sample_rate=8000, frame_count=24)
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 6, 9))


def fit_transform(samples, **options):
    return transforms.fit_transform([sample.metadata for sample in samples], Config(**options))


def transform_whole(transform, sample):
    (window,) = transforms.apply_transform(transform, sample, "sample")
    return window.values


def make_clip(*channels, rate=8000):
    return make_sample("audio", np.stack(channels)[:, None], sample_rate=rate)


def make_tone(hertz, seconds, rate=8000):
    return np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b.wav", {"subtype": "PCM_U8"}),
        ("b.wav", {"subtype": "PCM_24"}),
        ("b.wav", {"subtype": "FLOAT", "level": 1e-3}),
        ("b.wav", {"channels": 2}),
        ("b.wav", {"rate": 44100}),
        ("b.FLAC", {}),
    ],
    ids=str,
)
def test_mel_with_any_audio_encoding_returns_same_spectrogram(write_tone, name, options):
    paths = write_tone("a.wav"), write_tone(name, **options)
    expected, actual = (transform_whole(MEL, readers.read_sample(path)) for path in paths)
    audible_mask = expected > 0.5  # within 40 dB of the peak, which 8 bits still resolve
    assert np.abs(expected - actual)[audible_mask].max() < 0.02
    # 467 Hz is 11 of 41 mel steps up to 4 kHz.
    assert expected[0, :, 12].argmax() == actual[0, :, 12].argmax() == 10


def test_mel_with_silent_or_one_sample_clip_is_finite():
    assert not transform_whole(MEL, make_clip(np.zeros(100))).any()
    assert np.isfinite(transform_whole(MEL, make_clip(np.ones(1), rate=44100))).all()


@pytest.mark.parametrize("gains", [(1, -1), (0, 1), (1, -0.5, -0.5)], ids=str)
def test_mel_with_channels_that_cancel_or_are_silent_equals_mono(gains):
    tone = make_tone(467, 0.3)
    actual = transform_whole(MEL, make_clip(*(gain * tone for gain in gains)))
    np.testing.assert_allclose(actual, transform_whole(MEL, make_clip(tone)), atol=1e-3)


@pytest.mark.parametrize(("rate", "band_count"), [(8000, 128), (8000, 512), (2000, 40), (44100, 256)])
def test_mel_with_more_bands_than_bins_has_no_blank_band(rate, band_count):
    clip = make_clip(np.random.default_rng(0).normal(size=rate // 2), rate=rate)
    spectrogram = transform_whole(fit_transform([clip], size=[band_count, 32]), clip)
    assert spectrogram.shape == (1, band_count, 32)
    assert spectrogram.max(2).min() > 0.5


def test_mel_with_lower_sample_rate_than_training_is_rejected():
    clips = {rate: make_clip(make_tone(467, 0.3, rate), rate=rate) for rate in (8000, 44100, 48000, 96000)}
    transform = fit_transform([clips[48000]] * 19 + [clips[8000]])
    for rate in (44100, 96000):
        assert transform_whole(transform, clips[rate]).max() == 1
    with pytest.raises(InputError, match=r"lacks the frequencies from 4000 to 24000 Hz.*--sample-rate 8000"):
        transform_whole(transform, clips[8000])
    for mixed_transform in (
        fit_transform([clips[48000]] * 15 + [clips[8000]] * 5),
        fit_transform([clips[48000]], sample_rate=8000),
    ):
        assert transform_whole(mixed_transform, clips[8000]).max() == 1


def test_mel_with_isolated_sound_in_long_clip_has_one_audible_window_around_it():
    waveform = 1e-3 * np.random.default_rng(0).normal(size=80000) + 0.1
    waveform[30000:32400] += make_tone(467, 0.3)
    windows = MEL(make_clip(waveform))
    (audible,) = (window for window in windows if not window.is_silent)
    assert audible.interval[0] <= 3.75 < 4.05 <= audible.interval[1]
    assert (windows[0].interval[0], windows[-1].interval[1]) == (0, 10)


@given(st.integers(1, 500), st.integers(1, 50), st.integers(0, 500))
def test_tile_windows_with_any_length_covers_it_with_full_windows(length, window_length, anchor):
    windows = tile_windows(length, window_length, anchor)
    assert (windows[0].start, windows[-1].stop) == (0, length)
    assert all(first.start < second.start <= first.stop for first, second in itertools.pairwise(windows))
    assert {window.stop - window.start for window in windows} == {min(length, window_length)}
    assert len(windows) <= length // window_length + 2


def make_video(seconds, rate, has_rate=True):
    """A temporal pattern that oscillates at 2 Hz."""
    brightness = np.sin(4 * np.pi * (np.arange(round(seconds * rate)) + 0.5) / rate)
    return make_sample("frames", np.tile(brightness, (2, 64, 1)), sample_rate=rate * has_rate)


@pytest.mark.parametrize(("rate", "has_rate"), [(30, False), (30, True), (25, True), (120, True)])
def test_video_with_longer_duration_or_other_rate_keeps_time_scale(rate, has_rate):
    training_video = make_video(2, 30)
    windows = fit_transform([training_video])(make_video(6, rate, has_rate))
    assert [window.interval for window in windows] == [(0, 2), (2, 4), (4, 6)]
    for window in windows:
        np.testing.assert_allclose(window.values[..., 1:-1], training_video.values[..., 1:-1], atol=0.05)


def test_video_when_shorter_is_padded_and_when_too_short_or_slow_is_rejected():
    transform = fit_transform([make_video(2, 30)] * 3 + [make_video(0.2, 30)])
    short_video = make_video(1, 30)
    assert np.array_equal(transform_whole(transform, short_video)[..., 15:45], short_video.values)
    with pytest.raises(InputError, match="has 6 frames, fewer than half of the 60"):
        transform_whole(transform, make_video(0.2, 30))
    with pytest.raises(InputError, match=r"has 5 frames per second, but must have at least 22\.5"):
        transform_whole(transform, make_video(2, 5))


def make_peak_spectrum(axis):
    return make_spectrum_sample(axis, make_gaussian_peak(axis, 1500))


def test_spectrum_with_different_axes_resamples_to_common_range():
    axes = np.linspace(4000, 400, 901), np.geomspace(450, 4100, 2000), np.linspace(300, 3900, 1000)
    samples = list(map(make_peak_spectrum, axes))
    transform = fit_transform(samples)
    assert (transform.start, transform.stop) == (450, 3900)
    expected = make_gaussian_peak(transform.coordinates, 1500)
    for sample in samples:
        np.testing.assert_allclose(transform_whole(transform, sample).ravel(), expected, atol=5e-3)


@pytest.mark.parametrize("sample_count", [4, 160])
@pytest.mark.parametrize(
    ("kept", "message"),
    [
        (np.r_[:160], "from 400 to 1990, but must cover 400 to 3200"),
        (np.r_[:270], "from 400 to 3090, but must cover"),
        (np.r_[20:281], "from 600 to 3200, but must cover"),
        (np.r_[:100, 150:281], "with no point between 1390 and 1900"),
    ],
)
def test_spectrum_with_one_incomplete_sample_keeps_axis_and_rejects_sample(kept, message, sample_count):
    axis = np.arange(400, 3201, 10.0)
    incomplete = make_peak_spectrum(axis[kept])
    transform = fit_transform([incomplete] + [make_peak_spectrum(axis)] * (sample_count - 1))
    assert np.array_equal(transform.coordinates, axis)
    with pytest.raises(InputError, match=f"{message}.*--axis-range"):
        transform_whole(transform, incomplete)


def test_spectrum_with_axis_range_or_shared_gap_accepts_samples():
    short, long = (make_peak_spectrum(np.arange(400, stop, 10.0)) for stop in (1801, 3201))
    transform = fit_transform([short, long], axis_range=[400, 1800])
    assert np.array_equal(transform_whole(transform, long), short.values)
    excised = make_peak_spectrum(np.r_[400:1800:10, 2800:3200:10])
    assert transform_whole(fit_transform([excised]), excised).max() == 1


def test_spectrum_when_downsampling_preserves_narrow_peak():
    values = np.zeros(100001)
    values[50301] = 100
    sample = make_spectrum_sample(np.arange(100001), values)
    assert transform_whole(SpectrumTransform(0, 100000, 1001), sample).sum() == pytest.approx(1)


def make_map(rows, columns, transpose=False):
    values = np.sin(rows[:, None] / 30) * np.cos(columns / 5)
    return (
        make_sample("array", values.T, (columns, rows))
        if transpose
        else make_sample("array", values, (rows, columns))
    )


@pytest.mark.parametrize("transpose", [False, True])
def test_matrix_on_other_axes_is_resampled_by_them(transpose):
    training_map = make_map(np.linspace(55, 175, 32), np.linspace(-10, 10, 24))
    wider_map = make_map(np.geomspace(40, 300, 200), np.linspace(-14, 20, 90), transpose)
    transform = fit_transform([training_map])
    np.testing.assert_allclose(transform_whole(transform, wider_map), training_map.values, atol=5e-3)


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        ((80, 175), (-10, 10), "has a row axis from 80 to 175, but must cover 55 to 175"),
        ((55, 175), (0, 20), "has a column axis from 0 to 20, but must cover -10 to 10"),
        ((55, 175), (-10000, 10000), "has a column axis with no point between"),
    ],
)
def test_matrix_on_axes_that_miss_model_range_is_rejected(rows, columns, message):
    training_map = make_map(np.linspace(55, 175, 32), np.linspace(-10, 10, 24))
    new_map = make_map(np.linspace(*rows, 32), np.linspace(*columns, 24))
    with pytest.raises(InputError, match=message):
        transform_whole(fit_transform([training_map]), new_map)
    assert np.array_equal(
        transform_whole(fit_transform([training_map], axis_range="none"), new_map), new_map.values
    )


IMAGES = {
    "8-bit": make_sample("picture", PIXELS, max_value=255),
    "16-bit": make_sample("picture", 257 * PIXELS, max_value=65535),
    "float": make_sample("picture", PIXELS / 255),
    "rgb": make_sample("picture", PIXELS.repeat(3, 0), max_value=255),
}


@pytest.mark.parametrize("new_name", IMAGES)
@pytest.mark.parametrize("training_name", IMAGES)
def test_image_in_any_depth_is_converted_to_training_scale(training_name, new_name):
    actual = transform_whole(fit_transform([IMAGES[training_name]]), IMAGES[new_name])
    np.testing.assert_allclose(actual, IMAGES[training_name].values, rtol=1e-6)


def test_image_transform_of_integer_arrays_does_not_rescale_arrays():
    transform = fit_transform([make_sample("array", PIXELS, max_value=255)])
    for sample in (make_sample("array", PIXELS, max_value=65535), make_sample("array", PIXELS / 255)):
        assert np.array_equal(transform_whole(transform, sample), sample.values)


@pytest.mark.parametrize(
    ("transform", "text"),
    [
        (
            MelTransform(8000, 24, 32, 0.5, 0.25, 60.0, 4000.0, 512, True, False),
            '{"kind": "mel", "rate": 8000, "frames": 24, "bands": 32, "window_seconds": 0.5, '
            '"hop_seconds": 0.25, "range_db": 60.0, "bandwidth": 4000.0, "fft_length": 512, "downmix": true, '
            '"crops": false}',
        ),
        (
            SpectrumTransform(1.5, 9.5, 5, 0.1, 16, 64),
            '{"kind": "axis", "start": 1.5, "stop": 9.5, "points": 5, "tolerance": 0.1, "max_step": 16, '
            '"max_oversampling": 64}',
        ),
        (
            ImageTransform((1, 4, 6), 255, (4, 6), (None, Axis(0, 5, 6))),
            '{"kind": "grid", "shape": [1, 4, 6], "white": 255, "exact": [4, 6], "axes": [null, {"start": 0, '
            '"stop": 5, "points": 6, "tolerance": 0.01, "max_step": null, "max_oversampling": null}], '
            '"native": false}',
        ),
        (
            VideoTransform((2, 64, 8), 255, 16, 30, 10),
            '{"kind": "pattern", "shape": [2, 64, 8], "white": 255, "frames": 16, "frame_rate": 30, '
            '"min_frame_rate": 10}',
        ),
    ],
    ids=["mel", "axis", "grid", "pattern"],
)
def test_transform_json_for_each_kind_round_trips_with_stored_keys(transform, text):
    assert json.dumps(transforms.to_json(transform)) == text
    assert transforms.from_json(json.loads(text)) == transform
