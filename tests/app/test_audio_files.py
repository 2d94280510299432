"""The audio reader, on files as recorders, encoders and pipes write them."""

import io

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from sinbasis import InputError
from sinbasis.data.readers import audio, read_sample
from sinbasis.data.sample import ReadOptions

RATE = 48000
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (RATE + 1, 2))
TONE = 0.4 * np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)[:, None] * [1, 0.5]
SOUNDFILE_FORMATS = [
    *[("wav", "WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")],
    *[("wav", "WAV", subtype) for subtype in ("ULAW", "IMA_ADPCM", "MS_ADPCM")],
    *[("sph", "NIST", subtype) for subtype in ("PCM_S8", "PCM_16", "PCM_24", "PCM_32", "ULAW")],
    ("WAV", "WAVEX", "PCM_24"),
    ("rf64", "RF64", "PCM_16"),
    ("w64", "W64", "PCM_16"),
    ("aiff", "AIFF", "PCM_16"),
    ("aifc", "AIFF", "FLOAT"),
    ("au", "AU", "PCM_16"),
    ("caf", "CAF", "PCM_16"),
    ("flac", "FLAC", "PCM_24"),
    ("ogg", "OGG", "VORBIS"),
    ("opus", "OGG", "OPUS"),
    ("mp3", "MP3", "MPEG_LAYER_III"),
]


def encode_with_soundfile(values, file_format, subtype=None, rate=RATE):
    buffer = io.BytesIO()
    soundfile.write(buffer, values, rate, subtype, format=file_format)
    return buffer.getvalue()


def encode_with_ffmpeg(path, codec, values=TONE, codec_options=None, stream_count=1, **muxer_options):
    with av.open(path, "w", container_options=muxer_options) as container:
        streams = [
            container.add_stream(codec, RATE, codec_options, layout="stereo") for _ in range(stream_count)
        ]
        for stream in streams:
            stream.codec_context.bit_rate = 128000
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(values.T, "f4"), "fltp", "stereo")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(stream.encode(frame) + stream.encode())
    return path


def read_content(path, content):
    """Write `content` to `path`, and return its waveform as (length, channels)."""
    path.write_bytes(content)
    return read_sample(path).values[:, 0].T


@pytest.mark.parametrize(("suffix", "file_format", "subtype"), SOUNDFILE_FORMATS)
def test_read_audio_with_declared_length_equals_libsndfile(tmp_path, suffix, file_format, subtype):
    path = tmp_path / f"a.{suffix}"
    actual = read_content(path, encode_with_soundfile(NOISE, file_format, subtype))
    with soundfile.SoundFile(path) as file:
        expected = file.read(dtype="float32")
    assert np.array_equal(actual, expected)
    downmixed = read_sample(path, ReadOptions(downmix=True))
    assert downmixed.values.tobytes() == expected.mean(1).tobytes()
    assert repr(downmixed.metadata[:3]) == repr(("audio", (1, 1, len(expected)), RATE))


@pytest.mark.parametrize(("suffix", "file_format", "subtype"), SOUNDFILE_FORMATS)
def test_read_audio_with_truncated_file_is_refused(tmp_path, suffix, file_format, subtype):
    content = encode_with_soundfile(NOISE, file_format, subtype)
    for size in (len(content) // 3, len(content) * 2 // 3 + 1, len(content) - 16):
        with pytest.raises(InputError, match="truncated"):
            read_content(tmp_path / f"a.{suffix}", content[:size])


@pytest.mark.parametrize(("suffix", "file_format", "subtype"), SOUNDFILE_FORMATS[-4:])
def test_read_audio_with_zeroed_bytes_is_refused(tmp_path, suffix, file_format, subtype):
    content = bytearray(encode_with_soundfile(np.tile(NOISE, (3, 1)), file_format, subtype))
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    with pytest.raises(InputError, match="corrupt"):
        read_content(tmp_path / f"a.{suffix}", content)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_read_audio_with_one_changed_ogg_byte_is_refused(tmp_path, subtype):
    content = encode_with_soundfile(np.tile(NOISE, (3, 1)), "OGG", subtype)
    for offset in (*range(5000, len(content), len(content) // 5), len(content) - 9):
        with pytest.raises(InputError, match="corrupt"):
            read_content(
                tmp_path / "a.ogg", content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
            )


@settings(max_examples=25)
@given(
    length=st.integers(1, 5000),
    channel_count=st.integers(1, 6),
    subtype=st.sampled_from(["PCM_U8", "PCM_16", "PCM_24", "FLOAT"]),
    sizes=st.sampled_from([None, (0, 0), (36, 0), (0xFFFFFFFF, 0xFFFFFFFF), (0x7FFFF024, 0x7FFFF000)]),
)
def test_read_audio_with_streamed_wav_returns_all_samples(tmp_path, length, channel_count, subtype, sizes):
    values = np.resize(NOISE, (2 * length, channel_count))
    content = bytearray(encode_with_soundfile(values, "WAV", subtype))
    expected = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0]
    if sizes:
        offset = content.index(b"data") + 4
        content[4:8], content[offset : offset + 4] = (size.to_bytes(4, "little") for size in sizes)
    assert np.array_equal(read_content(tmp_path / "a.wav", content), expected)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_read_audio_with_streamed_flac_returns_all_samples(tmp_path, subtype):
    content = bytearray(encode_with_soundfile(NOISE, "FLAC", subtype))
    expected = read_content(tmp_path / "a.flac", content)
    content[21:42] = bytes([content[21] & 0xF0]) + bytes(20)  # STREAMINFO's length and MD5 digest
    assert np.array_equal(read_content(tmp_path / "a.flac", content), expected)
    with pytest.raises(InputError, match="truncated"):
        read_content(tmp_path / "a.flac", content[:-1000])


def test_read_audio_with_data_after_wav_accepts_only_tags(tmp_path):
    content = encode_with_soundfile(NOISE, "WAV")
    assert len(read_content(tmp_path / "a.wav", content + b"ID3" + b"cover" * 1000)) == len(NOISE)
    stale_header = encode_with_soundfile(NOISE[:1000], "WAV")[:44]
    for invalid_content in (content * 2, stale_header + content[44:]):
        with pytest.raises(InputError, match="bytes after the end that its header declares"):
            read_content(tmp_path / "a.wav", invalid_content)


def test_read_audio_with_odd_size_and_no_pad_byte_returns_all_samples(tmp_path):
    content = encode_with_soundfile(NOISE[:101, 0], "WAV", "PCM_U8")
    assert len(read_content(tmp_path / "a.wav", content[: 44 + 101])) == 101


def test_read_audio_with_gsm_wav_returns_all_samples(tmp_path):
    content = encode_with_soundfile(TONE[:6400, 0], "WAV", "GSM610", 8000)
    actual = read_content(tmp_path / "a.wav", content)
    assert actual.shape == (6400, 1)
    assert np.corrcoef(actual[:, 0], TONE[:6400, 0])[0, 1] > 0.95


@pytest.mark.parametrize("is_loud_first", [True, False])
def test_read_audio_with_headerless_vbr_mp3_returns_all_frames(tmp_path, is_loud_first):
    parts = [NOISE[:9000], np.zeros((RATE, 2))][:: 1 if is_loud_first else -1]
    path = encode_with_ffmpeg(
        tmp_path / "a.mp3", "libmp3lame", np.concatenate([*parts, TONE]), {"abr": "1"}, write_xing="0"
    )
    with av.open(path) as container:
        expected = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)
    assert expected.shape[1] >= 9000 + 2 * RATE
    np.testing.assert_allclose(read_sample(path).values[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("write_xing", ["0", "1"])
def test_read_audio_with_tagged_cbr_mp3_equals_libsndfile(tmp_path, write_xing):
    path = encode_with_ffmpeg(tmp_path / "a.mp3", "libmp3lame", write_xing=write_xing)
    actual = read_content(path, path.read_bytes() + b"TAG\xe9t\xe9".ljust(128, b"\0"))
    with soundfile.SoundFile(path) as file:
        assert np.array_equal(actual, file.read(dtype="float32"))


@pytest.mark.parametrize("write_xing", ["0", "1"])
def test_read_audio_with_concatenated_mp3_returns_both_parts(tmp_path, write_xing):
    content = encode_with_ffmpeg(tmp_path / "a.mp3", "libmp3lame", write_xing=write_xing).read_bytes()
    assert len(read_content(tmp_path / "a.mp3", (content + b"TAG".ljust(128)) * 2)) >= 2 * len(TONE)


def test_read_audio_with_concatenated_flac_is_refused(tmp_path):
    with pytest.raises(InputError, match="several concatenated FLAC files"):
        read_content(tmp_path / "a.flac", encode_with_soundfile(TONE, "FLAC") * 2)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_read_audio_with_chained_ogg_returns_all_links(tmp_path, subtype):
    links = [encode_with_soundfile(values, "OGG", subtype) for values in (TONE, NOISE, TONE[:500])]
    expected = np.concatenate([read_content(tmp_path / "a.ogg", link) for link in links])
    assert np.array_equal(read_content(tmp_path / "a.ogg", b"".join(links)), expected)
    with pytest.raises(InputError, match=r"changes its .* from \(2, 48000\) to \(1, 48000\)"):
        read_content(tmp_path / "a.ogg", links[0] + encode_with_soundfile(TONE[:, 0], "OGG", subtype))


FFMPEG_FORMATS = [
    ("a.m4a", "aac", {}),
    ("a.m4a", "aac", {"movflags": "faststart"}),
    ("a.m4a", "alac", {"movflags": "faststart"}),
    ("a.aac", "aac", {}),
    ("a.wma", "wmav2", {}),
    ("a.wv", "wavpack", {}),
    ("a.mka", "libopus", {}),
    ("a.oga", "flac", {}),
    ("a.mp3", "libmp3lame", {"write_xing": "0"}),
    ("a.mp2", "mp2", {}),
]


@pytest.mark.parametrize(("name", "codec", "muxer_options"), FFMPEG_FORMATS, ids=str)
def test_read_audio_with_other_codec_returns_whole_tone(tmp_path, name, codec, muxer_options):
    sample = read_sample(encode_with_ffmpeg(tmp_path / name, codec, **muxer_options))
    assert sample.metadata.sample_rate == RATE
    assert sample.values.shape[:2] == (2, 1)
    assert abs(sample.values.shape[2] - RATE) <= 2048  # A codec pads the signal to whole frames.
    np.testing.assert_allclose(sample.values[:, 0, 4000:-4000].std(1), TONE.std(0), rtol=0.05)


@pytest.mark.parametrize(("name", "codec", "muxer_options"), FFMPEG_FORMATS, ids=str)
def test_read_audio_with_truncated_other_codec_is_refused(tmp_path, name, codec, muxer_options):
    content = encode_with_ffmpeg(tmp_path / name, codec, NOISE, **muxer_options).read_bytes()
    for size in (len(content) // 2 + 7, len(content) * 9 // 10 + 1):
        with pytest.raises(InputError, match="truncated"):
            read_content(tmp_path / name, content[:size])


def test_read_audio_with_long_recording_is_limited_only_by_value_count(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.wav", np.zeros(100 * 1000), 1000)
    assert read_sample(tmp_path / "a.wav").values.shape == (1, 1, 100 * 1000)
    monkeypatch.setattr(audio, "MAX_VALUE_COUNT", 90_000)
    for path in (tmp_path / "a.wav", encode_with_ffmpeg(tmp_path / "a.aac", "aac")):
        with pytest.raises(InputError, match="has more than 90,000 values"):
            read_sample(path)


def test_read_audio_with_two_streams_is_refused(tmp_path):
    with pytest.raises(InputError, match="has 2 audio streams"):
        read_sample(encode_with_ffmpeg(tmp_path / "a.m4a", "aac", stream_count=2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not readable audio"),
        (b"damaged", "is not readable audio"),
        (b"ffconcat version 1.0\nfile b.wav\n", "is not readable audio"),
        (encode_with_soundfile(NOISE[:0], "WAV"), "has no audio samples"),
        (encode_with_soundfile(NOISE[:9], "WAV", rate=999), "has a sample rate of 999 Hz"),
        (encode_with_soundfile(np.array([0, np.nan]), "WAV", "FLOAT"), "contains non-finite values"),
    ],
    ids=["empty", "text", "playlist", "no samples", "rate", "nan"],
)
def test_read_audio_with_invalid_file_reports_path_and_cause(tmp_path, content, message):
    soundfile.write(tmp_path / "b.wav", TONE, RATE)
    with pytest.raises(InputError, match=f"a.wav {message}"):
        read_content(tmp_path / "a.wav", content)
