"""Compares the length of a file's voxel data with its header, in constant memory.

The decoders allocate the declared size before they read, and ITK returns uninitialized memory for a
compressed MetaImage whose stream is too short.
"""

import math
import os
import zlib
from pathlib import Path
from typing import NamedTuple

from ....data.sample import SampleFormatError

CHUNK_BYTES = 1 << 13  # Deflate expands a chunk at most 1,032 times.
ZLIB_OR_GZIP_WBITS = 32 + zlib.MAX_WBITS


class Payload(NamedTuple):
    """The location of the voxel data of a scan."""

    path: Path
    offset: int  # of the data or of its compressed stream in the file, in bytes
    is_compressed: bool
    skipped_bytes: int = 0  # before the first voxel, after decompression
    allows_excess: bool = False  # whether the length of the data may exceed that of the voxels

    def _count_bytes(self, expected_count: int) -> int:
        """Return the decompressed length. Counting stops at twice `expected_count`."""
        if not self.is_compressed:
            return self.path.stat().st_size - self.offset
        byte_count, decompressor = 0, zlib.decompressobj(ZLIB_OR_GZIP_WBITS)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while byte_count < 2 * expected_count and (chunk := file.read(CHUNK_BYTES)):
                byte_count += len(decompressor.decompress(chunk))
                if decompressor.eof and byte_count >= expected_count:
                    break
                if decompressor.eof:  # A gzip file may have several members.
                    file.seek(-len(decompressor.unused_data), os.SEEK_CUR)
                    decompressor = zlib.decompressobj(ZLIB_OR_GZIP_WBITS)
        return byte_count

    def check_length(self, shape: tuple[int, ...], item_size: int) -> None:
        """Raise SampleFormatError if the data is too short for `shape`, or too long by a slice or more."""
        if not self.path.is_file():
            raise SampleFormatError(f"has its voxels in {self.path}, which does not exist")
        declared_count = math.prod(shape) * item_size
        stored_count = max(0, self._count_bytes(self.skipped_bytes + declared_count) - self.skipped_bytes)
        declaration = f"its header declares the shape {shape}, or {declared_count:,} bytes"
        if stored_count < declared_count:
            raise SampleFormatError(
                f"can't be read: it has {stored_count:,} bytes of voxels, and {declaration}"
            )
        if stored_count - declared_count >= math.prod(shape[:2]) * item_size and not self.allows_excess:
            raise SampleFormatError(f"has at least {stored_count:,} bytes of voxels, and {declaration}")
