"""The cache directory, and the atomic write that both packages use."""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PARTIAL_FILE_PATTERN = f".*.{'[0-9a-f]' * 8}.partial"


def get_cache_directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "sinbasis"
    return Path(os.path.expanduser(os.environ.get("SINBASIS_CACHE") or home))


@contextlib.contextmanager
def name_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            raise
        message = f"cannot write to {path}: {error.strerror or error}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from None


def _lock_file(file: IO[bytes], blocking: bool) -> None:
    """Lock `file` until it is closed or the process ends, or raise `OSError`."""
    if sys.platform == "win32":
        raise OSError("flock is not available on Windows")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _create_partial_file(path: Path) -> tuple[Path, IO[bytes]]:
    """Create and lock a temporary file beside `path`, and return its path and the open file."""
    while True:
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        file = partial.open("wb")
        with contextlib.suppress(OSError):  # Without lock support, no process removes the file either.
            _lock_file(file, blocking=True)
        if partial.exists():  # `remove_abandoned_files` may have deleted it before it was locked.
            return partial, file
        file.close()


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` on success, so that a reader never sees a partial file.

    The partial file is locked while it exists, which protects it from `remove_abandoned_files`.
    """
    partial, file = _create_partial_file(path)
    try:
        with name_write_errors(path), file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            # NumPy writes arrays through C's stdio, and ignores an error in the last buffer.
            if (stored_byte_count := os.fstat(file.fileno()).st_size) < file.tell():
                raise OSError(
                    f"only {stored_byte_count} of {file.tell()} bytes were stored; is the disk full?"
                )
            if sys.platform == "win32":
                file.close()  # Windows cannot rename an open file.
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned_files(directory: Path) -> None:
    """Delete the partial files in `directory` whose process was killed during `atomic_write`."""
    for partial in directory.glob(PARTIAL_FILE_PATTERN):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            _lock_file(file, blocking=False)
            partial.unlink()
