"""Directory listings."""

from pathlib import Path

_SYSTEM_FILE_NAMES = ("thumbs.db", "desktop.ini", "__macosx")


def list_visible_files(directory: Path) -> list[Path]:
    """List files and subdirectories in natural order (frame2 before frame10), except hidden and OS files."""
    from natsort import natsorted

    paths = (
        path
        for path in directory.iterdir()
        if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_FILE_NAMES
    )
    return natsorted(paths, key=str)
