"""Lists the samples in a manifest or in a table of spectra."""

import array
import itertools
import os
import re
from collections import Counter, deque
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import InputError
from .manifest import Columns, Entry, make_file_entry, normalize_name, resolve_listed_file
from .readers import delimited
from .readers.coordinates import is_monotonic
from .readers.numerals import MISSING_VALUE_PATTERN, NumberParser, check_last_cell
from .sample import RawSample, ReadOptions, make_spectrum_sample

MAX_ROW_COUNT = 1_500_000  # Each entry takes about 1 KB, however short its row is.
_BATCH_CELL_COUNT = 1 << 15
MIN_AXIS_POINT_COUNT = 8  # A header with at least this many numbers is the axis of a table of spectra.
# Orange writes a row of column types and a row of column roles below the header.
_ORANGE_COLUMN_TYPES = {"c", "d", "s", "t", "continuous", "discrete", "string", "time"}
_ORANGE_HEADER_CELLS = _ORANGE_COLUMN_TYPES | {"", "class", "meta", "ignore"}


class TableRows(NamedTuple):
    """An entry for each row of a table, without its target, and the table's metadata columns."""

    entries: list[Entry]
    columns: Columns


class _ColumnCollector:
    """Collects the cells of the columns at `indices`, and the line number of each row."""

    def __init__(self, path: Path, table: delimited.Table, indices: Sequence[int]) -> None:
        self.path, self.table = path, table
        self.cells_by_index: dict[int, list[str]] = {index: [] for index in indices}
        self.line_numbers = array.array("q")
        self.deduplicate_cell = lru_cache(1 << 16)(str)  # Equal cells share one string.

    def append_row(self, row: delimited.Row) -> None:
        if len(self.line_numbers) == MAX_ROW_COUNT:
            raise InputError(f"{self.path} exceeds the limit for tables, {MAX_ROW_COUNT:,} rows")
        self.line_numbers.append(row.line_number)
        for index, cells in self.cells_by_index.items():
            cells.append(self.deduplicate_cell(row.cells[index]))

    def format_row_location(self, row_index: int) -> str:
        return f"{self.path}, line {self.line_numbers[row_index]}"

    def build_columns(self) -> Columns:
        return Columns(
            source=self.path,
            header_location=f"{self.path}, line {self.table.header_line_number}",
            cells=[(self.table.header[index], cells) for index, cells in self.cells_by_index.items()],
            format_row_location=self.format_row_location,
            separator=self.table.separator,
        )


def _check_no_summary_row(columns: Columns) -> None:
    """Reject a row whose first filled cell is a word such as Total, unless other rows have it as a label."""
    summaries = []
    for row_index, cells in enumerate(zip(*(cells for _, cells in columns.cells), strict=True)):
        if delimited.SUMMARY_PATTERN.fullmatch(cell := next(filter(None, cells), "")):
            summaries.append((row_index, cell))
    counts = Counter(cell for _, cell in summaries)
    for row_index, cell in summaries:
        if counts[cell] == 1:
            location = columns.format_row_location(row_index)
            raise InputError(f"{location}: {cell!r} marks a summary of other rows; delete the row")


def _parse_manifest(path: Path, table: delimited.Table, options: ReadOptions) -> TableRows:
    collector = _ColumnCollector(path, table, range(len(table.header)))
    for row in table.rows:
        collector.append_row(row)
    columns = collector.build_columns()
    entries, row_indices_by_path = [], dict[str, int]()
    try:
        for row_index, cell in enumerate(columns.get_column("path")):
            location = columns.format_row_location(row_index)
            sample_path = resolve_listed_file(path, cell, location)
            first_row_index = row_indices_by_path.setdefault(os.path.realpath(sample_path), row_index)
            if first_row_index != row_index:
                first_location = columns.format_row_location(first_row_index)
                raise InputError(f"{location}: {cell} is listed twice, first at {first_location}")
            entries.append(make_file_entry(sample_path, cell.replace("\\", "/"), options, location))
    except InputError:
        _check_no_summary_row(columns)  # A summary row has no file, and is the more specific cause.
        raise
    return TableRows(entries, columns)


def _continues_axis(name: str, coordinate: float, neighbor: float) -> bool:
    """Return whether a column name, such as "ca. 800", has the number one step past `coordinate`."""
    step = coordinate - neighbor
    numbers = [float(word) for word in name.split() if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", word)]
    return abs(coordinate) > 10 * abs(step) and any(
        abs(x - coordinate - step) < abs(step) / 4 for x in numbers
    )


def _parse_spectra_table(path: Path, table: delimited.Table, options: ReadOptions) -> TableRows:
    """Parse a table with one spectrum per row, whose numeric header cells are the axis."""
    axis_indices = [index for index, name in enumerate(table.header) if delimited.is_number(name)]
    metadata_indices = [index for index, name in enumerate(table.header) if not delimited.is_number(name)]
    parser, point_count = NumberParser(table.separator, options.decimal), len(axis_indices)

    def parse_rows(rows: Sequence[delimited.Row]) -> np.ndarray:
        def format_location(cell_index: int) -> str:
            row_index, point_index = divmod(cell_index, point_count)
            return f"{path}, line {rows[row_index].line_number}, column {axis_indices[point_index] + 1}"

        cells = [row.cells[index] for row in rows for index in axis_indices]
        return parser.parse_cells(cells, format_location, point_count)

    header_location = f"{path}, line {table.header_line_number}"
    for index in metadata_indices:
        name = table.header[index]
        is_unnamed = not name and max(1, axis_indices[0] - 1) <= index < axis_indices[-1]
        is_invalid_number = not name.isalpha() and (
            MISSING_VALUE_PATTERN.fullmatch(name) or re.fullmatch(r"\W*\d[\d\W]*", name)
        )
        if is_unnamed or (is_invalid_number and axis_indices[0] - 1 <= index <= axis_indices[-1] + 1):
            raise InputError(f"{header_location}: column {index + 1} has no name or axis coordinate")
    collector, buffer = _ColumnCollector(path, table, metadata_indices), array.array("d")
    final_cells = deque[str](maxlen=64)
    data_rows = itertools.dropwhile(
        lambda row: {cell.lower() for cell in row.cells} <= _ORANGE_HEADER_CELLS, table.rows
    )
    for rows in itertools.batched(data_rows, _BATCH_CELL_COUNT // len(table.header) + 1):
        for row in rows:
            collector.append_row(row)
            final_cells.append(row.cells[-1])
        buffer.frombytes(parse_rows(rows).tobytes())
    if not is_monotonic(axis := parse_rows([delimited.Row(table.header_line_number, table.header)])):
        raise InputError(
            f"{header_location}: the numbers in the header must be monotonic. If the header is below this "
            f"line, pass --skip-lines {table.header_line_number}"
        )
    for index, axis_end in ((axis_indices[0] - 1, axis[:2]), (axis_indices[-1] + 1, axis[:-3:-1])):
        cells = collector.cells_by_index.get(index)
        if cells and all(map(delimited.is_number, cells)) and _continues_axis(table.header[index], *axis_end):
            raise InputError(
                f"{header_location}: the column {table.header[index]!r} continues the axis; "
                "make its name a number, or move it"
            )
    columns, spectra = collector.build_columns(), np.frombuffer(buffer).reshape(-1, point_count)
    _check_no_summary_row(columns)
    if len(spectra) > 3 and spectra[-1].any() and np.allclose(spectra[-1], spectra[:-1].sum(0), 1e-4, 0):
        raise InputError(f"{columns.format_row_location(-1)}: the row is the sum of the others; delete it")
    if final_cells and not delimited.ends_with_line_break(path):
        check_last_cell(final_cells, columns.format_row_location(-1))

    def read_spectrum(row_index: int) -> RawSample:
        return make_spectrum_sample(axis, spectra[row_index])

    entries = [
        Entry(f"{path.name}:{index + 1}", columns.format_row_location(index), partial(read_spectrum, index))
        for index in range(len(spectra))
    ]
    return TableRows(entries, columns)


def read_table_rows(path: Path, options: ReadOptions, allow_spectra: bool = True) -> TableRows | None:
    """Read a manifest or, with `allow_spectra`, a table of spectra. Return None for any other text file.

    `options.skip_lines` applies to a table of spectra and to the files in a manifest, not to the manifest.
    """

    def is_manifest_header(cells: list[str]) -> bool:
        return "path" in map(normalize_name, cells)

    def is_header(row: delimited.Row) -> bool:
        return is_manifest_header(row.cells) or (
            allow_spectra
            and row.line_number > (options.skip_lines or 0)
            and sum(map(delimited.is_number, row.cells)) >= MIN_AXIS_POINT_COUNT
        )

    if (table := delimited.read_table(path, is_header)) is None:
        return None
    if is_manifest_header(table.header):
        return _parse_manifest(path, table, options)
    return _parse_spectra_table(path, table, options)
