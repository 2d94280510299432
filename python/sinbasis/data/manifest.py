"""Entries for samples that have not been read yet, and the columns with their targets, splits and groups."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import InputError
from ..config import Config
from . import readers
from .labels import get_similarity_key, is_missing_value
from .readers import delimited
from .sample import RawSample, ReadOptions

Reader = Callable[..., RawSample]  # A target's reader has the optional keyword `input_metadata`.
Target = str | np.ndarray | Reader  # a class label, numeric values, or a file
LABEL_COLUMN_NAMES = ("label", "labels", "class")
SPLIT_ALIASES = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
SPLIT_ALIASES |= {"test": "test", "testing": "test"}
_NON_TARGET_COLUMN_NAMES = {"", "path", "split", "id", "note", "notes", "comment", "comments"}
_GROUP_NAME_PATTERN = re.compile(
    r"(patient|subject|subj|speaker|spk|talker|participant|person|individual|volunteer|donor|animal|specimen)"
    r"s?[ _.-]*(id|no\.?|nr|num|number|name|code|#)?|(client|user|group)[ _.-]*id"
)
_INTEGER_PATTERN = re.compile(r"[-+]?\d+([.,]0*)?")


class MissingGroupError(InputError):
    """The dataset has no column with the name that `--group` gives."""


@dataclass(frozen=True)
class Entry:
    """A sample that has been listed but not read."""

    name: str  # identifies the sample within its dataset
    display_name: (
        str  # for messages: the path, with a line number or an index if the file has several samples
    )
    read: Reader
    target: Target | None = None
    split: str | None = None
    group: str | None = None
    manifest_location: str = ""  # the path and line number of the manifest row that lists the sample

    @property
    def location(self) -> str:
        """The prefix of an error message about this entry's label, split or group."""
        return self.manifest_location or self.display_name


class Listing(NamedTuple):
    """The entries of a dataset."""

    entries: list[Entry]
    target_names: list[str]  # empty unless the targets are numeric columns
    group_name: str | None = None  # the column of the entries' groups
    ignored_group_name: str | None = None  # a column of groups that the split column divides


def make_file_entry(path: Path, name: str, options: ReadOptions, manifest_location: str = "") -> Entry:
    """Create the entry of a file that holds one sample."""
    return Entry(
        name, str(path), partial(readers.read_sample, path, options), manifest_location=manifest_location
    )


def resolve_listed_file(manifest_path: Path, cell: str, location: str) -> Path:
    """Resolve `cell` relative to the manifest, and check that it exists. `location` prefixes the error."""
    path = manifest_path.parent / cell.replace("\\", "/")
    if not os.path.exists(path):
        raise InputError(f"{location}: no such file: {path}")
    return path


def normalize_name(name: str) -> str:
    """Case-fold `name` and collapse its whitespace."""
    return " ".join(name.casefold().split())


def _is_group_name(name: str) -> bool:
    return _GROUP_NAME_PATTERN.fullmatch(normalize_name(name)) is not None


def _divides_groups(splits: Sequence[str | None], groups: Sequence[str | None]) -> bool:
    """Return whether the dataset has a test split of its own, and a group that is in two splits."""
    return "test" in splits and len(set(zip(groups, splits, strict=True))) > len(set(groups))


@dataclass(frozen=True)
class Columns:
    """The named columns of a manifest, table or archive, with one cell per sample."""

    source: Path
    header_location: str  # for messages about column names
    cells: list[tuple[str, list[str]]]  # (column name, cells); names may repeat
    format_row_location: Callable[[int], str]  # for messages about a row index
    separator: str = ","

    def find_column_index(self, name: str) -> int | None:
        """Return the index of the column `name`, ignoring case and spacing, or None if there is none."""
        indices = [
            index
            for index, (column_name, _) in enumerate(self.cells)
            if normalize_name(column_name) == normalize_name(name)
        ]
        if len(indices) > 1:
            raise InputError(f"{self.header_location}: two columns are named {name}")
        return indices[0] if indices else None

    def _find_column(self, name: str, error_class: type[InputError] = InputError) -> list[str]:
        if (index := self.find_column_index(name)) is None:
            available = ", ".join(column_name for column_name, _ in self.cells if column_name)
            raise error_class(f"{self.header_location}: no column is named {name!r}; available: {available}")
        return self.cells[index][1]

    def get_column(self, name: str) -> list[str]:
        """Return the cells of the column `name`, which must exist and have no empty cell."""
        if "" in (cells := self._find_column(name)):
            raise InputError(f"{self.format_row_location(cells.index(''))}: the {name} is empty")
        return cells

    def _select_target_columns(
        self, config: Config, is_required: bool = True
    ) -> tuple[str | None, list[str]]:
        """Return (label column, []) or (None, target columns). An ambiguous choice is an error."""
        if config.label or config.targets:
            return config.label, list(config.targets or [])
        for name in LABEL_COLUMN_NAMES:
            if self.find_column_index(name) is not None:
                return name, []
        excluded_names = _NON_TARGET_COLUMN_NAMES | {normalize_name(config.group or "")}
        candidates = {
            name: cells
            for name, cells in self.cells
            if normalize_name(name) not in excluded_names and any(cells)
        }
        candidates = {
            name: cells for name, cells in candidates.items() if not _is_group_name(name)
        } or candidates
        if target_names := [name for name in candidates if normalize_name(name).startswith("target")]:
            return None, target_names
        numeric_names = [name for name, cells in candidates.items() if any(map(delimited.is_number, cells))]
        if len(candidates) == 1 and not numeric_names:
            return next(iter(candidates)), []
        # A column of integers is ambiguous: it may hold class labels or quantities.
        if candidates and all(
            name in numeric_names and not all(map(_INTEGER_PATTERN.fullmatch, cells))
            for name, cells in candidates.items()
        ):
            return None, numeric_names
        if not is_required:
            return None, []
        raise InputError(
            f"{self.header_location}: specify the target, with --label COLUMN for classes or "
            f"--targets COLUMN,... for numbers. Candidate columns: {', '.join(candidates) or '(none)'}"
        )

    def _format_cell_location(self, column_name: str, row_index: int) -> str:
        return f"{self.format_row_location(row_index)}, column {column_name}"

    def _parse_splits(self) -> list[str]:
        cells = self.get_column("split")
        for row_index, cell in enumerate(cells):
            if cell.lower() not in SPLIT_ALIASES:
                location = self.format_row_location(row_index)
                raise InputError(f"{location}: the split must be train, val or test; got {cell!r}")
        return [SPLIT_ALIASES[cell.lower()] for cell in cells]

    def _select_group_column(self, config: Config) -> str | None:
        """Return `config.group` or, by default, the column whose name identifies a patient or the like."""
        if config.group:
            return None if config.group == "none" else config.group
        label_name, target_names = self._select_target_columns(config, is_required=False)
        excluded_names = {normalize_name(name) for name in (label_name or "", *target_names)}
        candidates = [
            name
            for name, cells in self.cells
            if _is_group_name(name) and normalize_name(name) not in excluded_names and any(cells)
        ]
        if len(candidates) > 1:
            raise InputError(
                f"{self.header_location}: the columns {' and '.join(candidates)} each identify groups; "
                "select one with --group COLUMN, or pass --group none"
            )
        return candidates[0] if candidates else None

    def _parse_groups(self, name: str) -> list[str]:
        """Return each row's group, with the different spellings of one ID merged."""
        cells = self._find_column(name, MissingGroupError)
        for row_index, cell in enumerate(cells):
            if not cell or is_missing_value(cell):
                raise InputError(
                    f"{self.format_row_location(row_index)}: the {name} is missing; "
                    "fill it in, or pass --group none"
                )
        return [get_similarity_key(cell) for cell in cells]

    def _parse_targets(self, config: Config, options: ReadOptions) -> tuple[Iterable[Target], list[str]]:
        """Return each row's target and, if the targets are numeric, their column names."""
        label_name, target_names = self._select_target_columns(config)
        if label_name:
            return self.get_column(label_name), []
        columns = [self.get_column(name) for name in target_names]
        if len(target_names) == 1 and Path(columns[0][0]).suffix.lower() in readers.SUPPORTED_SUFFIXES:
            paths = [
                resolve_listed_file(self.source, cell, self.format_row_location(row_index))
                for row_index, cell in enumerate(columns[0])
            ]
            return [partial(readers.read_target, path, options._replace(frames=False)) for path in paths], []
        values = [
            delimited.parse_numbers(
                cells, self.separator, partial(self._format_cell_location, name), options.decimal
            )
            for name, cells in zip(target_names, columns, strict=True)
        ]
        return np.stack(values, 1), target_names

    def build_listing(
        self,
        entries: list[Entry],
        config: Config,
        options: ReadOptions,
        target_readers: list[Reader] | None = None,
    ) -> Listing:
        """Set each entry's target, split and group. `target_readers` replace the target columns."""
        if not entries:
            raise InputError(f"{self.source} lists no samples")
        unset = [None] * len(entries)
        targets, target_names = (
            (target_readers, []) if target_readers else self._parse_targets(config, options)
        )
        splits = unset if self.find_column_index("split") is None else self._parse_splits()
        group_name, ignored_group_name = self._select_group_column(config), None
        groups = self._parse_groups(group_name) if group_name else unset
        if group_name and not config.group and _divides_groups(splits, groups):
            group_name, ignored_group_name, groups = None, group_name, unset
        completed_entries = [
            replace(entry, target=target, split=split, group=group)
            for entry, target, split, group in zip(entries, targets, splits, groups, strict=True)
        ]
        return Listing(completed_entries, target_names, group_name, ignored_group_name)
