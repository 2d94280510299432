"""Splits delimited text into lines and cells, without holding the file in memory."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ... import InputError
from .numerals import is_number, parse_numbers

__all__ = ["is_number", "parse_numbers"]

MAX_FILE_BYTES = 256 << 20
MAX_LINE_LENGTH = 16 << 20
SEPARATORS = ";\t|,"
SUMMARY_PATTERN = re.compile(
    r"(.* )?(sub)?totals?:?|(sum|summe|gesamt|mean|average|avg|median|mittelwert|moyenne|std ?dev|stdev)\W*",
    re.I,
)
_BATCH_LENGTH = 1 << 17  # in characters


class Row(NamedTuple):
    line_number: int  # 1-based
    cells: list[str]


class Table(NamedTuple):
    header: list[str]
    header_line_number: int
    separator: str
    rows: Iterator[Row]  # each with as many cells as the header


def read_line_batches(path: Path, skip_count: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield the lines after the first `skip_count` in batches, each with the number of its first line."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds the size limit for text files, {MAX_FILE_BYTES >> 20} MiB")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line_number = 1 + sum(1 for _ in itertools.islice(file, skip_count))
        while lines := file.readlines(_BATCH_LENGTH):
            if len(lines[-1]) > MAX_LINE_LENGTH:  # A long line ends its batch.
                location = f"{path}, line {line_number + len(lines) - 1}"
                raise InputError(f"{location}: the line exceeds the limit of {MAX_LINE_LENGTH:,} characters")
            if "\0" in "".join(lines):
                raise InputError(f"{path} is not UTF-8 text (it contains null bytes); save it as CSV UTF-8")
            yield line_number, lines
            line_number += len(lines)


def read_lines(path: Path, skip_count: int = 0) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line after the first `skip_count`."""
    for line_number, lines in read_line_batches(path, skip_count):
        yield from enumerate(lines, line_number)


def ends_with_line_break(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, 2)
        return file.read() in b"\r\n"


def split_line(line: str, separator: str) -> list[str]:
    """Split `line` into stripped cells. The separator " " stands for any run of whitespace."""
    if separator == " ":
        return line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:  # A cell exceeds the field size limit, so it is neither a name nor a number.
        return [line]


def read_table(path: Path, is_header: Callable[[Row], bool]) -> Table | None:
    """Read the table below the first line that satisfies `is_header`, which also determines the separator.

    Returns None if none of the first 100 lines does.
    """
    for line_number, line in itertools.islice(read_lines(path), 100):
        for separator in sorted(SEPARATORS, key=lambda separator: separator not in line):
            if is_header(header := Row(line_number, split_line(line, separator))):
                return Table(header.cells, line_number, separator, _iterate_rows(path, header, separator))
    return None


def _iterate_rows(path: Path, header: Row, separator: str) -> Iterator[Row]:
    """Yield the non-empty rows below `header`, padded to its length."""
    is_exhausted, column_count = False, len(header.cells)

    def iterate_lines() -> Iterator[str]:
        nonlocal is_exhausted
        for line_number, line in read_lines(path, header.line_number - 1):
            if "\N{REPLACEMENT CHARACTER}" in line:
                raise InputError(f"{path}, line {line_number}: the text is not UTF-8; save it as CSV UTF-8")
            if line_number > header.line_number:
                yield line
        is_exhausted = True

    reader = csv.reader(iterate_lines(), delimiter=separator, skipinitialspace=True)
    line_number = header.line_number + 1
    try:
        for cells in reader:
            if is_exhausted:  # The reader passes the last line within a row only to find a closing quote.
                raise csv.Error("unterminated quote")
            cells = [cell.strip() for cell in cells]
            if any(cells[column_count:]):
                raise csv.Error(
                    f"the row has more cells than the header; quote a value that contains {separator!r}"
                )
            if any(cells):
                yield Row(line_number, cells[:column_count] + [""] * (column_count - len(cells)))
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: {error}") from None
