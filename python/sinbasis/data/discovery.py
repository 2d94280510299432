"""Lists the samples at a path: class directories, a manifest, a table of spectra or an archive."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .. import InputError, log_info
from ..config import Config
from . import readers
from .archives import list_archive
from .manifest import SPLIT_ALIASES, Listing, MissingGroupError, make_file_entry, normalize_name
from .readers.arrays import ARCHIVE_SUFFIXES
from .readers.directories import list_visible_files
from .readers.images import is_frame_directory
from .sample import ReadOptions
from .tables import read_table_rows


def walk_directory(directory: Path, frames: bool, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files below `directory`. With `frames`, yield a directory of images as one path."""
    if directory.resolve() in ancestors:
        raise InputError(f"{directory} is a symbolic link to one of its parent directories")
    for path in list_visible_files(directory):
        if not path.is_dir() or (frames and is_frame_directory(path)):
            yield path
        else:
            yield from walk_directory(path, frames, ancestors | {directory.resolve()})


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_visible_files(directory) if path.is_dir()]


def _list_class_directories(root: Path, config: Config, options: ReadOptions) -> Listing:
    """List the samples in ROOT/CLASS/... or ROOT/SPLIT/CLASS/..."""
    message = f"names a column, but {root} is a directory; use a CSV manifest"
    if config.label or config.targets:
        raise InputError(f"{'--label' if config.label else '--targets'} {message}")
    if config.group not in (None, "none"):
        raise MissingGroupError(f"--group {message}")
    splits_by_directory = {path: SPLIT_ALIASES.get(path.name.lower()) for path in _list_subdirectories(root)}
    if "train" not in splits_by_directory.values():
        splits_by_directory = {root: None}
    elif unrecognized := [path for path, split in splits_by_directory.items() if split is None]:
        raise InputError(f"{unrecognized[0]} is a sibling of a train directory, but is not named val or test")
    entries = []
    for split_directory, split in splits_by_directory.items():
        if not (class_directories := _list_subdirectories(split_directory)):
            raise InputError(
                f"{split_directory} has no class directories; create one per class, or use a CSV manifest"
            )
        for class_directory in class_directories:
            for path in list_sample_files(class_directory, bool(options.frames)):
                entry = make_file_entry(path, path.relative_to(root).as_posix(), options)
                entries.append(replace(entry, target=class_directory.name, split=split))
    return Listing(entries, target_names=[])


def list_sample_files(directory: Path, frames: bool) -> list[Path]:
    """List the samples below `directory`. READMEs and unsupported file types are skipped, and counted."""
    paths = list(walk_directory(directory, frames))
    skipped = [
        path
        for path in paths
        if not path.is_dir()
        and (path.suffix.lower() not in readers.SUPPORTED_SUFFIXES or normalize_name(path.stem) == "readme")
    ]
    if len(skipped) == len(paths):
        extensions = " ".join(readers.SUPPORTED_SUFFIXES)
        raise InputError(f"{directory} contains no file with a supported extension: {extensions}")
    if skipped:
        log_info(f"Skipped {len(skipped)} non-data files, such as {skipped[0]}")
    skipped_set = set(skipped)
    return [path for path in paths if path not in skipped_set]


def list_data(config: Config, options: ReadOptions) -> Listing:
    """List the samples at the path `config.data`, with their targets, splits and groups."""
    path = Path(config.data)
    if not path.exists():
        raise InputError(f"--data must be a directory, a file or a simulated dataset; no such file: {path}")
    if path.is_dir():
        return _list_class_directories(path, config, options)
    if path.suffix.lower() in ARCHIVE_SUFFIXES:
        return list_archive(path, config, options)
    if (rows := read_table_rows(path, options)) is None:
        raise InputError(
            f"{path} has no header with the columns path and label, or with a spectrum's axis, "
            "in its first 100 lines"
        )
    return rows.columns.build_listing(rows.entries, config, options)
