"""Exclusive access to a command's output file or directory.

The operating system releases a lock when its process ends. The lock file of a killed process therefore blocks
nothing, and the next command on that output deletes it.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from sinbasis_kernels.utils.files import PARTIAL_FILE_PATTERN, remove_abandoned_files

from .. import InputError

LOCK_FILENAME = ".sinbasis.lock"
STAGING_DIRECTORY_NAME = ".sinbasis.staging"


class OutputInUseError(InputError):
    """An output has content already, or another process is writing it."""


def expand_path(path: str | os.PathLike) -> Path:
    """Expand a leading `~` or `~user`. Unlike `Path.expanduser`, this accepts a name such as `~draft.csv`."""
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def _hold_lock(lock_path: Path, output_path: Path) -> Iterator[None]:
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OutputInUseError(
            f"another process is writing to {output_path}; wait until it ends, or choose another --out"
        ) from None
    try:
        yield
    finally:
        # Deleting the file after the release could delete the next holder's lock.
        with contextlib.suppress(OSError):
            lock_path.unlink()
        lock.release()


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, and delete the temporary files that a killed process left in it.

    A directory that this call created is removed on exit if it is still empty.

    Raises:
        OutputInUseError: `directory` is a file, or another process holds its lock.
    """
    is_new = not os.path.lexists(directory)
    if not (is_new or directory.is_dir()):
        raise OutputInUseError(f"{directory} already exists and is not a directory; choose another --out")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with _hold_lock(directory / LOCK_FILENAME, directory):
            shutil.rmtree(directory / STAGING_DIRECTORY_NAME, ignore_errors=True)
            for partial_path in directory.glob(PARTIAL_FILE_PATTERN):
                partial_path.unlink(missing_ok=True)
            yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                directory.rmdir()


def check_empty(directory: Path, ignored_names: Collection[str] = (), hint: str = "") -> None:
    """Raise `OutputInUseError`, ending in `hint`, if a locked directory has more than `ignored_names`."""
    if set(os.listdir(directory)) - {LOCK_FILENAME, *ignored_names}:
        raise OutputInUseError(
            f"{directory} already exists and is not an empty directory; choose another --out{hint}"
        )


@contextlib.contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Lock a new or empty `directory`, and yield a subdirectory whose files move into it on success.

    A command that fails or is killed while it writes therefore leaves nothing that blocks a retry.

    Raises:
        OutputInUseError: `directory` is not empty, or another process holds its lock.
    """
    with lock_directory(directory):
        check_empty(directory)
        staging_directory = directory / STAGING_DIRECTORY_NAME
        staging_directory.mkdir()
        try:
            yield staging_directory
            with contextlib.ExitStack() as rollback:
                for path in sorted(staging_directory.iterdir()):
                    rollback.callback(path.replace(directory / path.name).unlink)
                rollback.pop_all()
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


@contextlib.contextmanager
def lock_new_file(path: Path) -> Iterator[None]:
    """Reserve `path` for a file that the caller writes atomically, and create its parent directories.

    Raises:
        OutputInUseError: `path` exists, or another process holds its lock.
    """

    def check_absent() -> None:
        if os.path.lexists(path):
            raise OutputInUseError(f"{path} already exists; choose another --out")

    check_absent()
    path.parent.mkdir(parents=True, exist_ok=True)
    with _hold_lock(path.with_name(f".{path.name}.lock"), path):
        check_absent()  # The previous holder may have finished since the first check.
        remove_abandoned_files(path.parent)
        yield
