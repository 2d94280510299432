"""Reads a text file as header lines, one rectangular block of numbers, and footer lines.

A header or footer line that could be a row of the block is an error, so that no data is dropped.
"""

import array
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import InputError
from ..sample import ReadOptions
from . import delimited
from .coordinates import is_monotonic
from .delimited import Row
from .numerals import (
    FINITE_PATTERN,
    MALFORMED_NUMBER_PATTERN,
    MISSING_VALUE_PATTERN,
    NumberParser,
    check_last_cell,
)

MAX_HEADER_LINE_COUNT = 10_000
_MAX_METADATA_ROW_COUNT = 3  # More header rows of the block's width are a second block.
_CERTAIN_ROW_COUNT = 32  # This many consecutive rows of numbers are the block, whatever follows.
_SWAP_MARKS = str.maketrans(",.", ".,")


class Block(NamedTuple):
    """The numbers of a text file, and what its header says about their columns."""

    values: np.ndarray  # float64 (rows, columns)
    first_row: Row  # without empty cells
    first_column_name: str | None  # "" if only the other columns have names; None if no column has one
    header_numbers: np.ndarray | None  # a header row with a number above every column, or all but the first


def _split_rows(lines: Iterable[tuple[int, str]], separator: str) -> Iterator[Row]:
    """Yield the rows of the lines that are neither empty nor comments."""
    for line_number, line in lines:
        # A spreadsheet writes a cell as ### if its number is too wide.
        is_comment = line[:2] in ("# ", "##") and not re.match(f"#{{3,}}[{separator}]", line)
        if line.strip() == '""':  # how CSV writers mark a missing value in a single column
            yield Row(line_number, ['""'])
        elif not is_comment and any(cells := delimited.split_line(line, separator)):
            yield Row(line_number, cells)


def _get_filled_cells(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def _find_numeric_columns(row: Row) -> list[int] | None:
    """Return the indices of the non-empty cells, or None unless all of them are finite numbers."""
    if all(map(FINITE_PATTERN.fullmatch, filter(None, row.cells))):
        return [index for index, cell in enumerate(row.cells) if cell]
    return None


def _detect_separator(lines: list[str], decimal: str | None) -> str:
    """Return the separator that splits the most text of `lines` into numbers. Earlier candidates win ties."""
    nonempty_lines = [line for line in lines if not line.isspace()]
    prefixes = [line[:400] for line in nonempty_lines[:: len(nonempty_lines) // 32 | 1]]

    def count_numeric_characters(separator: str) -> int:
        count = 0
        for prefix in prefixes:
            cells = [cell for cell in delimited.split_line(prefix, separator) if cell][:8]
            if len(cells) > 1 and all(map(delimited.is_number, cells)):
                count += len(prefix)
        return count

    allows_comma = decimal != "comma" or any('"' in prefix for prefix in prefixes)
    return max(";\t| ," if allows_comma else ";\t| ", key=count_numeric_characters)


def _locate_block(path: Path, options: ReadOptions) -> tuple[str, list[Row], Row]:
    """Return the separator, the header rows and the first row of the largest run of numeric rows."""
    lines = list(itertools.islice(delimited.read_lines(path, options.skip_lines or 0), MAX_HEADER_LINE_COUNT))
    separator = _detect_separator([line for _, line in lines], options.decimal)
    first_row, max_cell_count = None, 0
    for columns, rows in itertools.groupby(_split_rows(lines, separator), _find_numeric_columns):
        if columns:
            row = next(rows)
            row_count = 1 + sum(1 for _ in itertools.islice(rows, _CERTAIN_ROW_COUNT - 1))
            if row_count * len(columns) > max_cell_count:
                first_row, max_cell_count = row, row_count * len(columns)
            if row_count == _CERTAIN_ROW_COUNT:
                break
    if first_row is None:
        raise InputError(
            f"{path} contains no numeric rows: every line has text, such as a row label or a unit, or a "
            f"missing value. If the header has over {MAX_HEADER_LINE_COUNT:,} lines, pass --skip-lines"
        )
    return separator, list(_split_rows(lines[: first_row.line_number - lines[0][0]], separator)), first_row


class _BlockReader:
    """Reads the block that starts at `first_row`, and checks the lines around it."""

    def __init__(self, path: Path, first_row: Row, parser: NumberParser) -> None:
        self.path, self.first_row, self.parser, self.separator = path, first_row, parser, parser.separator
        self.columns = _find_numeric_columns(first_row) or []
        self.width = len(self.columns)

    def format_location(self, row: Row) -> str:
        return f"{self.path}, line {row.line_number}"

    def _load_plain_lines(self, lines: list[str]) -> np.ndarray | None:
        """Parse `lines` with NumPy. Return None unless each is a row of finite, ungrouped numbers."""
        may_be_ambiguous = not self.parser.decimal and self.separator != "," and "." in "".join(lines)
        if may_be_ambiguous or self.columns[-1] >= self.width:
            return None
        lines = [line.rstrip(self.separator + " \n") for line in lines]
        if self.parser.decimal == "comma" and self.separator != ",":
            lines = "\n".join(lines).translate(_SWAP_MARKS).split("\n")
        if any(map(str.strip, lines)):
            with contextlib.suppress(ValueError):
                values = np.loadtxt(
                    lines, delimiter=self.separator.strip(" ") or None, comments=None, ndmin=2
                )
                return values if values.shape[1] == self.width and np.isfinite(values).all() else None
        return None

    def _parse_rows(self, rows: list[Row], width: int) -> np.ndarray:
        cells = [cell for row in rows for cell in row.cells if cell]
        return self.parser.parse_cells(cells, lambda index: self.format_location(rows[index // width]), width)

    def read_values(self) -> tuple[np.ndarray, int | None]:
        """Return the block's values, and the number of the footer's first line, if there is one."""
        buffer, footer_line_number, last_lines = array.array("d"), None, list[str]()
        for line_number, lines in delimited.read_line_batches(self.path, self.first_row.line_number - 1):
            if (values := self._load_plain_lines(lines)) is None:
                rows = []
                for row in _split_rows(enumerate(lines, line_number), self.separator):
                    if _find_numeric_columns(row) != self.columns:
                        footer_line_number = row.line_number
                        break
                    rows.append(row)
                values = self._parse_rows(rows, self.width)
            buffer.frombytes(values.tobytes())
            if footer_line_number:
                break
            last_lines = [line[-100:] for line in (last_lines + lines[-64:])[-64:]]
        if not footer_line_number and not last_lines[-1].endswith("\n"):
            rows = list(_split_rows(enumerate(last_lines), self.separator))
            if column := [_get_filled_cells(row)[-1] for row in rows]:
                check_last_cell(column, f"{self.path}, line {line_number + len(lines) - 1}")
        return np.frombuffer(buffer).reshape(-1, self.width), footer_line_number

    def _continues_axis(self, cell: str, coordinates: np.ndarray) -> bool:
        """Return whether `cell` is a number up to 3 steps before `coordinates`, one end of an axis."""
        if not FINITE_PATTERN.fullmatch(cell):
            return False
        if coordinates[0] == coordinates[-1]:
            return True
        try:
            coordinate = self.parser.parse_cells([cell], str)[0]
        except InputError:
            return True
        step = (coordinates[0] - coordinates[-1]) / (len(coordinates) - 1)
        return bool(0 <= (coordinate - coordinates[0]) / step <= 3)

    def _resembles_data(self, row: Row, end_rows: np.ndarray, is_adjacent: bool) -> bool:
        """Return whether a header or footer row may be a row of data. `end_rows` start nearest to it."""
        cells = _get_filled_cells(row)
        texts = [cell for cell in cells if not FINITE_PATTERN.fullmatch(cell)]
        number_count = len(cells) - len(texts)
        if texts and all(map(MISSING_VALUE_PATTERN.fullmatch, texts)):
            return number_count > 0 or not set("".join(texts)) <= set("-#")  # Those alone are decoration.
        if self.width > 3:
            if number_count:
                patterns = MALFORMED_NUMBER_PATTERN, MISSING_VALUE_PATTERN
                number_count += sum(any(pattern.fullmatch(text) for pattern in patterns) for text in texts)
            return 2 * number_count >= self.width and not delimited.SUMMARY_PATTERN.fullmatch(cells[0])
        if self.width == 1:
            return number_count == len(cells) == 1 or (is_adjacent and not texts)
        is_swapped = not is_monotonic(end_rows[:, 0]) and is_monotonic(end_rows[:, -1])
        axis_index = -1 if is_swapped else 0
        has_every_cell = len(row.cells) > self.columns[-1]
        if (is_adjacent or has_every_cell) and self._continues_axis(
            cells[axis_index], end_rows[:, axis_index]
        ):
            return True
        is_aligned = is_adjacent and has_every_cell
        if FINITE_PATTERN.fullmatch(cells[0]):  # Whitespace also splits a phrase, such as "3 scans".
            return is_aligned and self.separator != " "
        if not (is_aligned and number_count):
            return False
        is_malformed_number = re.match(r"[-+<>~.(]*\d", cells[0]) is not None
        return is_malformed_number or self._continues_axis(cells[0].split()[-1], end_rows[:, axis_index])

    def _make_row_error(self, row: Row, hint: str = "") -> InputError:
        cells = _get_filled_cells(row)
        if self.width > 3:  # The first cell may be the corner of a matrix with axes, so it is checked last.
            cells = cells[1:] + cells[:1]
        if text := next((cell for cell in cells if not FINITE_PATTERN.fullmatch(cell)), None):
            problem = f"{text[:40]!r} is not a {'finite' if delimited.is_number(text) else 'valid'} number"
        elif len(cells) != self.width:
            problem = f"expected {self.width} values; got {len(cells)}"
        elif _find_numeric_columns(row) != self.columns:
            problem = f"the empty cells differ from those of line {self.first_row.line_number}"
        else:
            problem = "the row has numbers, but text separates it from the other rows"
        return InputError(f"{self.format_location(row)}: {problem}{hint}")

    def check_header(self, header: list[Row], values: np.ndarray) -> None:
        metadata_row_count = 0
        for index in reversed(range(len(header))):
            row, is_adjacent = header[index], index == len(header) - 1
            is_complete = _find_numeric_columns(row) == self.columns
            metadata_row_count += is_complete
            if metadata_row_count > _MAX_METADATA_ROW_COUNT or self._resembles_data(
                row, values[:8], is_adjacent
            ):
                if is_complete:  # Name the line that interrupts the rows.
                    row = next((row for row in header[index:] if not _find_numeric_columns(row)), row)
                hint = f". If the data starts below this line, pass --skip-lines {row.line_number}"
                raise self._make_row_error(row, hint)

    def check_footer(self, line_number: int, values: np.ndarray) -> None:
        first_row = None
        for row in _split_rows(delimited.read_lines(self.path, line_number - 1), self.separator):
            first_row = first_row or row
            if _find_numeric_columns(row):
                hint = "" if row is first_row else f", but line {row.line_number} below it has numbers"
                raise self._make_row_error(first_row, hint)
            if self._resembles_data(row, values[::-1][:8], row is first_row):
                raise self._make_row_error(row)

    def pop_header_numbers(self, header: list[Row]) -> np.ndarray | None:
        """Remove and parse the row of column coordinates, above at most 4 rows of names or units."""
        candidates = []
        for row in reversed(header[-5:]):
            cells = _get_filled_cells(row)
            numbers = list(itertools.takewhile(FINITE_PATTERN.fullmatch, reversed(cells)))[::-1]
            is_pandas_header = not row.cells[0] and cells == [str(index) for index in range(self.width - 1)]
            if is_pandas_header or (self.width > 3 and self.width - len(numbers) in (0, 1)):
                candidates.append((row, self._parse_rows([Row(row.line_number, numbers)], len(numbers))))
        if not candidates:
            return None
        row, coordinates = max(candidates, key=lambda candidate: is_monotonic(candidate[1][1 - self.width :]))
        header.remove(row)
        return coordinates

    def find_first_column_name(self, header: list[Row]) -> str | None:
        for row in header[-3:]:
            cells = _get_filled_cells(row)
            if len(cells) == self.width - 1 and not any(row.cells[: self.columns[0] + 1]):
                return ""
            if len(cells) == self.width:
                return cells[0]
        return None


def read_block(path: Path, options: ReadOptions) -> Block:
    """Read the block of numbers in `path`. Its header and footer may have any 8-bit encoding."""
    separator, header, first_row = _locate_block(path, options)
    reader = _BlockReader(path, first_row, NumberParser(separator, options.decimal))
    values, footer_line_number = reader.read_values()
    first_column_name = reader.find_first_column_name(header)
    header_numbers = reader.pop_header_numbers(header)
    reader.check_header(header, values)
    if footer_line_number:
        reader.check_footer(footer_line_number, values)
    return Block(
        values, Row(first_row.line_number, _get_filled_cells(first_row)), first_column_name, header_numbers
    )
