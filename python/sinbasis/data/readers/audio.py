"""Reads audio files.

libsndfile decodes a file whose header gives its length: it opens a file several times faster than FFmpeg, and
the digests in samples.json depend on its rounding. FFmpeg decodes streams and the other codecs.
"""

import contextlib
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..sample import MAX_VALUE_COUNT, RawSample, ReadOptions, SampleFormatError, make_sample

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768000
AUDIO_SUFFIXES = {
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".sph"),
    *(".flac", ".wv", ".ogg", ".oga", ".opus", ".mp3", ".mp2", ".m4a", ".m4b", ".aac", ".wma", ".amr"),
    *(".mka", ".weba"),
}

_UNKNOWN_FRAME_COUNT = (1 << 63) - 1  # libsndfile's SF_COUNT_MAX
_MIN_PLACEHOLDER_SIZE = 0x7F000000  # A program that writes to a pipe declares a size of about 2 or 4 GiB.
# libsndfile reads a truncated file without an error, but logs "data : 192004 (should be 127989)".
_SHORT_CHUNK_PATTERN = re.compile(
    r"^ *(RIF[FX]|riff|Riff size|FORM|data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE
)
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_FILE_SIZE_PATTERN = re.compile(re.escape(_ASF_FILE_PROPERTIES_GUID) + rb".{24}(.{8})", re.DOTALL)
_FLAC_HEADER_PATTERN = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
_TAG_SIGNATURES = (b"ID3", b"id3", b"TAG", b"APETAGEX", b"LYRICSBEGIN", b"LIST")
_BIT_REVERSAL_TABLE = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_TRAILER_READ_SIZE = 1 << 20
_MAX_TRAILER_SIZE = 1024  # bytes after the audio that may be padding or a tag

# The demuxers that FFmpeg may use, which excludes playlists. Each value is the number of samples by which the
# duration in the header may exceed the decoded one, or None if the demuxer only estimates the duration.
_DURATION_TOLERANCES = {
    **dict.fromkeys(("nistsphere", "flac", "wv", "aiff", "au", "caf"), 0),
    **dict.fromkeys(("mov", "matroska"), 4096),
    **dict.fromkeys(("wav", "w64", "ogg", "mp3", "aac", "asf", "amr"), None),
}


class _Waveform(NamedTuple):
    values: np.ndarray  # float32 (length, channels)
    sample_rate: int


def _check_value_count(value_count: int) -> None:
    if value_count > MAX_VALUE_COUNT:
        raise SampleFormatError(
            f"has more than {MAX_VALUE_COUNT:,} values (length times channels); split the recording"
        )


def _concatenate_waveforms(parts: Iterable[_Waveform]) -> _Waveform:
    """Join consecutive parts of a recording, and stop as soon as they exceed `MAX_VALUE_COUNT`."""
    buffer, layout = bytearray(), None
    for values, sample_rate in parts:
        part_layout = (values.shape[1], sample_rate)
        if part_layout != (layout := layout or part_layout):
            raise SampleFormatError(f"changes its (channels, sample rate) from {layout} to {part_layout}")
        _check_value_count(len(buffer) // values.itemsize + values.size)
        buffer.extend(np.ascontiguousarray(values).data)
    if layout is None:
        raise SampleFormatError("has no audio samples")
    return _Waveform(np.frombuffer(buffer, np.float32).reshape(-1, layout[0]), layout[1])


def _check_decoded_length(length: int, declared_length: int, tolerance: int = 0) -> None:
    if length < declared_length - tolerance:
        raise SampleFormatError(
            f"is truncated or corrupt: its header declares {declared_length:,} samples, "
            f"but {length:,} can be decoded"
        )


def _convert_to_float(frame_values: np.ndarray) -> np.ndarray:
    """Scale integer samples to the range -1 to 1, as libsndfile does."""
    values: np.ndarray = frame_values.astype(np.float32)
    if frame_values.dtype.kind == "f":
        return values
    values /= 1 << (8 * frame_values.itemsize - 1)
    return values - 1 if frame_values.dtype.kind == "u" else values


def _get_id3_size(content: bytes) -> int:
    """Return the size of the ID3v1 or ID3v2 tag that starts `content`, or 0."""
    if content.startswith(b"ID3"):
        return 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(content[6:10])))
    return 128 if content.startswith(b"TAG") else 0


def _clean_mp3_packets(packets: Iterable[Any]) -> Iterator[Any]:
    """Remove the tags between and after MP3 frames, which FFmpeg rejects, and refuse an incomplete frame."""
    import av

    frame_sizes: dict[bytes, int] = {}  # Frames with equal headers have equal sizes.
    for packet in packets:
        content = bytes(packet)
        while tag_size := _get_id3_size(content):
            content = content[tag_size:]
        if _is_tag_or_padding(content):
            continue
        if len(content) < frame_sizes.setdefault(content[:3], len(content)):
            raise SampleFormatError(f"is truncated or corrupt at byte {packet.pos}")
        yield av.Packet(content)


def _decode_with_ffmpeg(source: Path | bytes, is_streamed: bool = False) -> _Waveform:
    """Decode a file's audio stream. With `is_streamed`, the last packet may be incomplete."""
    import av

    def decode_frames(stream: av.AudioStream) -> Iterator[_Waveform]:
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        packets = container.demux(stream)
        for packet in _clean_mp3_packets(packets) if container.format.name == "mp3" else packets:
            if packet.is_corrupt and not is_streamed:
                raise SampleFormatError(f"is truncated or corrupt at byte {packet.pos}")
            for frame in stream.decode(packet):
                values = _convert_to_float(frame.to_ndarray())
                values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
                yield _Waveform(values, frame.sample_rate)

    # Pass a file object, so that FFmpeg never interprets the file name as a protocol.
    options = {"protocol_whitelist": "", "format_whitelist": ",".join(_DURATION_TOLERANCES)}
    try:
        with (
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
            av.open(file, "r", options=options) as container,
        ):
            if len(container.streams.audio) != 1:
                raise SampleFormatError(f"has {len(container.streams.audio)} audio streams; expected 1")
            stream = container.streams.audio[0]
            waveform = _concatenate_waveforms(decode_frames(stream))
            if (tolerance := _DURATION_TOLERANCES[container.format.name.split(",")[0]]) is not None:
                seconds = (container.duration or 0) / av.time_base
                if stream.duration and stream.time_base:
                    seconds = float(stream.duration * stream.time_base)
                _check_decoded_length(len(waveform.values), round(seconds * waveform.sample_rate), tolerance)
            return waveform
    except av.FFmpegError as error:
        raise SampleFormatError(
            f"is not readable audio: it is truncated, corrupt or in an unknown format ({error.strerror})"
        ) from None


def _is_tag_or_padding(trailer: bytes) -> bool:
    return not (trailer := trailer.lstrip(b"\0")) or trailer.startswith(_TAG_SIGNATURES)


def _check_declared_size(declared_size: int, actual_size: int) -> None:
    if actual_size < declared_size < _MIN_PLACEHOLDER_SIZE:
        raise SampleFormatError(
            f"is truncated: its header declares {declared_size:,} bytes, but it has {actual_size:,}"
        )


def _check_chunk_sizes(log: str) -> None:
    """Refuse a file whose libsndfile `log` shows a chunk that is shorter than its header declares."""
    for name, declared_size, actual_size in _SHORT_CHUNK_PATTERN.findall(log) if "should be" in log else ():
        # Some writers include the 8-byte chunk header in the RIFF size.
        if name != "RIFF" or int(declared_size) > int(actual_size) + 8:
            _check_declared_size(int(declared_size), int(actual_size))


def _check_wav_trailer(file: BinaryIO, header: bytes) -> None:
    """Refuse a WAV file with audio after its declared end, which both decoders would ignore."""
    end = 8 + int.from_bytes(header[4:8], "little")
    if match := re.search(rb"data(.{4})", header, re.DOTALL):
        if not (data_size := int.from_bytes(match[1], "little")):
            return  # The length is unknown.
        end = max(end, match.end() + data_size)
    trailer_size = file.seek(0, io.SEEK_END) - end
    if trailer_size > _MAX_TRAILER_SIZE:
        file.seek(end)
        if not _is_tag_or_padding(file.read(_TRAILER_READ_SIZE)):
            raise SampleFormatError(
                f"has {trailer_size:,} bytes after the end that its header declares: "
                "the recording was interrupted, or files were concatenated"
            )


def _is_ogg_page_intact(page: bytes) -> bool:
    """Verify a page's checksum, which is zlib's CRC-32 with reversed bits and no inversions."""
    page = page.translate(_BIT_REVERSAL_TABLE)
    checksum = zlib.crc32(page[:22] + bytes(4) + page[26:], 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4) == page[22:26]


def _split_ogg_chain(content: bytes) -> Iterator[bytes]:
    """Yield each link of an Ogg file (RFC 3533). libsndfile reads only the first, and skips corrupt pages."""
    link_start = offset = 0
    was_first_page = True
    while content.startswith(b"OggS", offset):
        body_start = offset + 27 + int.from_bytes(content[offset + 26 : offset + 27])
        end = body_start + sum(content[offset + 27 : body_start])
        if not _is_ogg_page_intact(content[offset:end]):
            break
        is_first_page = bool(content[offset + 5] & 2)
        if is_first_page and not was_first_page:
            yield content[link_start:offset]
            link_start = offset
        offset, was_first_page = end, is_first_page
    if b"OggS" in (trailer := content[offset:]) or not _is_tag_or_padding(trailer):
        raise SampleFormatError(f"is truncated or corrupt at byte {offset:,}")
    yield content[link_start:offset]


def _has_mp3_length_header(path: Path) -> bool:
    """Return whether an MP3 file starts with a Xing header that covers all of it."""
    with path.open("rb") as file:
        start = file.seek(_get_id3_size(file.read(10)))
        match = re.search(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(2048))
        if not match:
            return False
        file.seek(start + int.from_bytes(match[1]))
        trailer = file.read(_TRAILER_READ_SIZE)
    # An ID3 tag followed by more data starts a concatenated file.
    return len(trailer) <= _MAX_TRAILER_SIZE or not any(trailer) or trailer.startswith(b"APETAGEX")


def _decode_stream(source: Path | bytes) -> _Waveform:
    """Decode a file, or one link of an Ogg file."""
    import soundfile

    try:
        file = soundfile.SoundFile(source if isinstance(source, Path) else io.BytesIO(source))
    except soundfile.LibsndfileError:  # an unknown container or codec
        return _decode_with_ffmpeg(source)
    with file:
        _check_chunk_sizes(file.extra_info)
        if file.frames in (0, _UNKNOWN_FRAME_COUNT) or file.format == "NIST":  # It ignores NIST's length.
            return _decode_with_ffmpeg(source, is_streamed=True)
        if file.format == "MP3" and isinstance(source, Path) and not _has_mp3_length_header(source):
            # libsndfile stops at a length that it estimates from the first frame's bit rate. Its samples
            # are used only if they are complete.
            waveform = _decode_with_ffmpeg(source)
            with contextlib.suppress(soundfile.LibsndfileError):
                values = file.read(min(file.frames, 2 * len(waveform.values)), "float32", always_2d=True)
                if len(values) >= len(waveform.values):
                    return _Waveform(values, file.samplerate)
            return waveform
        _check_value_count(file.frames * file.channels)
        try:
            values = file.read(file.frames, "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise SampleFormatError(f"is truncated or corrupt ({error.error_string})") from None
        _check_decoded_length(len(values), file.frames)
        return _Waveform(values, file.samplerate)


def read_audio(path: Path, options: ReadOptions) -> RawSample:
    """Read a whole recording as (channels, 1, length), or with `options.downmix` as its channel mean."""
    with path.open("rb", buffering=0) as file:
        if (header := file.read(4096)).startswith(b"RIFF"):
            _check_wav_trailer(file, header)
    if match := _ASF_FILE_SIZE_PATTERN.search(header):  # FFmpeg reads a truncated WMA file without an error.
        _check_declared_size(int.from_bytes(match[1], "little"), path.stat().st_size)
    if header.startswith(b"fLaC") and len(_FLAC_HEADER_PATTERN.findall(path.read_bytes())) > 1:
        raise SampleFormatError("holds several concatenated FLAC files; split them")
    if header.startswith(b"OggS"):
        values, sample_rate = _concatenate_waveforms(map(_decode_stream, _split_ogg_chain(path.read_bytes())))
    else:
        values, sample_rate = _decode_stream(path)
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise SampleFormatError(
            f"has a sample rate of {sample_rate} Hz; "
            f"it must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
        )
    values = values.mean(1) if options.downmix else values.T[:, None]
    return make_sample("audio", values, sample_rate=sample_rate)
