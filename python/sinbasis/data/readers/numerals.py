"""Parses the numbers in text cells, with either decimal mark and with thousands separators."""

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from ... import InputError

_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'’"  # These only group digits.
_EXPONENT = r"(?:e[-+−]?\d+)?"
FINITE_PATTERN = re.compile(
    rf"[-+−]?(?:\d[\d.,]*(?<!,)|[.,]\d+|[1-9]\d{{0,2}}(?:[{_SPACES}]\d{{3}})+(?:[.,]\d*)?){_EXPONENT}", re.I
)
MISSING_VALUE_PATTERN = re.compile(
    r"#(n/?[avd]|.*[!?]|##+)|[-+]?(nan|inf|infinity|∞|1\.#\w+)|n[/.]?[ad]\.?|<na>|null|none|missing|err(or)?"
    r'|err:\d+|--?|\?|""',
    re.I,
)
MALFORMED_NUMBER_PATTERN = re.compile(r"\W*\d[\d.,]*\W*")  # such as (5.0) or 5.0-
_NON_FINITE_PATTERN = re.compile(r"[-+]?(?:nan|inf)", re.I)
_AMBIGUOUS_PATTERN = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION_PATTERN = re.compile(r"[.,](\d*)((?:e.*)?)$", re.I)
_PATTERNS_BY_DECIMAL = {
    decimal: re.compile(
        rf"[-+−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}{_SPACES}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        + _EXPONENT,
        re.I,
    )
    for decimal, mark, grouping in (("point", ".", ","), ("comma", ",", "."))
}
_TRANSLATIONS_BY_DECIMAL = {
    "point": str.maketrans("−", "-", "," + _SPACES),
    "comma": str.maketrans("−,", "-.", "." + _SPACES),
}
_DECIMAL_HINT = "specify the decimal mark with --decimal point or --decimal comma"


def is_number(cell: str) -> bool:
    """Return whether `cell` has the syntax of a number, with any decimal mark or thousands separator."""
    return bool(FINITE_PATTERN.fullmatch(cell) or _NON_FINITE_PATTERN.fullmatch(cell))


class NumberParser:
    """Parses the cells of one file in batches. An earlier batch's decimal mark settles an ambiguous one."""

    def __init__(self, separator: str, decimal: str | None) -> None:
        self.separator = separator
        self.decimal = decimal  # "point" or "comma"; None until an option or a cell determines it
        self.is_decimal_specified = decimal is not None

    def _infer_decimal(
        self, cells: Sequence[str], format_location: Callable[[int], str], column_count: int
    ) -> str | None:
        text = "\n".join(cells)
        if both_marks := re.search(r",\d{3}\.|\.\d{3},", text):
            return "point" if both_marks[0].endswith(".") else "comma"
        mark, decimal = (",", "comma") if "," in text else (".", "point")
        if mark not in text:
            return self.decimal
        has_mark = np.array([mark in cell for cell in cells]).reshape(-1, column_count)
        index = int(has_mark.argmax())
        if not is_number(cells[index]):
            return self.decimal  # `parse_cells` reports the cell.
        if mark == "," and "." in text:
            problem = "has a comma, but other numbers have a point"
        elif not all(_AMBIGUOUS_PATTERN.fullmatch(cell) for cell in cells if mark in cell):
            return decimal
        elif self.decimal:
            return self.decimal
        elif mark == "." and (self.separator == "," or (has_mark == has_mark[0]).all()):
            return decimal  # A point is suspect only in a column such as 980, 1.200.
        else:
            problem = f"is ambiguous, because its {decimal} may be a thousands separator"
        raise InputError(f"{format_location(index)}: {cells[index]!r} {problem}; {_DECIMAL_HINT}")

    def parse_cells(
        self, cells: Sequence[str], format_location: Callable[[int], str], column_count: int = 1
    ) -> np.ndarray:
        """Parse `cells`, which are rows of `column_count` cells, as a flat array of finite float64 values."""
        if not self.is_decimal_specified:
            self.decimal = self._infer_decimal(cells, format_location, column_count)
        decimal = self.decimal or "point"
        for cell in itertools.filterfalse(_PATTERNS_BY_DECIMAL[decimal].fullmatch, cells):
            expected = "finite" if _NON_FINITE_PATTERN.fullmatch(cell) else "valid"
            hint = f" with a decimal {decimal}; {_DECIMAL_HINT}" if FINITE_PATTERN.fullmatch(cell) else ""
            raise InputError(
                f"{format_location(cells.index(cell))}: {cell!r} is not a {expected} number{hint}"
            )
        values = np.array("\n".join(cells).translate(_TRANSLATIONS_BY_DECIMAL[decimal]).split(), np.float64)
        if not (is_finite := np.isfinite(values)).all():
            index = int(is_finite.argmin())
            raise InputError(f"{format_location(index)}: {cells[index]!r} is not a finite number")
        return values


def parse_numbers(
    cells: Sequence[str], separator: str, format_location: Callable[[int], str], decimal: str | None = None
) -> np.ndarray:
    """Parse `cells` as finite float64 values.

    Args:
        cells: The cells of one column or row.
        separator: The delimiter of the file that has the cells.
        format_location: Describes a cell index in error messages.
        decimal: "point" or "comma". With None, the cells must determine the decimal mark.
    """
    return NumberParser(separator, decimal).parse_cells(cells, format_location)


def check_last_cell(column: Sequence[str], location: str) -> None:
    """Reject a file that ends within a number. `column` has the final cells of its last rows.

    This is detectable only if the other cells have a fixed number of decimals, as trailing zeros show.
    """
    *matches, last_match = (_FRACTION_PATTERN.search(cell) for cell in column)
    lengths = {len(match[0]) if match else 0 for match in matches}
    is_fixed_format = len(lengths) == 1 and any(match and match[1].endswith("0") for match in matches)
    if is_fixed_format and len(matches) >= 4 and len(last_match[0] if last_match else "") < min(lengths):
        raise InputError(
            f"{location}: the file is truncated: it ends in {column[-1]!r}, which has fewer digits than "
            "the numbers above it. If the value is complete, end the line with a line break"
        )
