"""Readers that decode one file into one sample. Each imports its decoding library on first use."""

from pathlib import Path

from ..sample import RawSample, ReadOptions, SampleFormatError, SampleMetadata, wrap_read_errors
from . import arrays, audio, images, text, video

_READERS_BY_SUFFIX = {
    suffix: reader
    for suffixes, reader in (
        (arrays.ARRAY_SUFFIXES, arrays.read_array),
        (audio.AUDIO_SUFFIXES, audio.read_audio),
        (images.IMAGE_SUFFIXES, images.read_image),
        (text.TEXT_SUFFIXES, text.read_text),
        (video.VIDEO_SUFFIXES, video.read_video),
    )
    for suffix in suffixes
}
SUPPORTED_SUFFIXES = sorted(_READERS_BY_SUFFIX)
DEFAULT_OPTIONS = ReadOptions()


def read_sample(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> RawSample:
    """Read a file, by its extension, or a directory of video frames."""
    with wrap_read_errors(path):
        if path.is_dir():
            return images.read_frame_directory(path)
        if (reader := _READERS_BY_SUFFIX.get(path.suffix.lower())) is None:
            raise SampleFormatError(f"has an unknown extension; supported: {' '.join(SUPPORTED_SUFFIXES)}")
        return reader(path, options)


def read_target(path: Path, options: ReadOptions, input_metadata: SampleMetadata | None = None) -> RawSample:
    """Read a target file: a curve, an image or a volume. `input_metadata` settles an array's layout."""
    if path.suffix.lower() not in arrays.ARRAY_SUFFIXES:
        return read_sample(path, options)
    with wrap_read_errors(path):
        return arrays.read_target_array(path, options, input_metadata)
