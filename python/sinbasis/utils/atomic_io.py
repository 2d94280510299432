"""JSON and CSV files. Writes are atomic: a reader sees the old file or the new one, never a partial one."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sinbasis_kernels.utils.files import atomic_write

from .. import InputError

FORMULA_PREFIXES = tuple("=+-@＝＋－＠")  # East Asian spreadsheets also accept the full-width forms.
# `float` also accepts "-inf", "+nan" and "-1_000", which a spreadsheet evaluates as formulas.
DECIMAL_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def read_json(path: Path) -> Any:
    """Parse a JSON file, and raise `InputError` if it is malformed."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically as indented JSON."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str) or (DECIMAL_NUMBER.fullmatch(cell) and math.isfinite(float(cell))):
        return cell
    is_formula = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` atomically as UTF-8 CSV, with spreadsheet formulas escaped."""
    with atomic_write(path) as file:
        text_stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        csv.writer(text_stream).writerows(map(_escape_formula, row) for row in rows)
        text_stream.detach()
