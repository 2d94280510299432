"""Reads a signal, a spectrum or a matrix from a text file."""

from pathlib import Path

import numpy as np

from ..sample import (
    Axes,
    RawSample,
    ReadOptions,
    SampleFormatError,
    check_shape_and_dtype,
    make_sample,
    make_spectrum_sample,
)
from .blocks import Block, read_block
from .coordinates import (
    compute_step_spread,
    count_steps,
    find_coordinate_column,
    is_index,
    is_monotonic,
    is_strictly_monotonic,
    starts_with_coordinates,
)

TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".asc", ".dpt", ".xy"}
_AXES_HINT = (
    "Pass --axes row, column or both if the first row, the first column or both hold coordinates, or "
    "--axes none if every number is a measurement"
)
_MAX_EVEN_STEP_SPREAD = 0.1


def _make_first_row_error(block: Block, problem: str) -> SampleFormatError:
    line_number = block.first_row.line_number
    return SampleFormatError(
        f"has an ambiguous line {line_number}: {problem}. Pass --skip-lines {line_number} if it is a header, "
        f"or --skip-lines {line_number - 1} if it is data"
    )


def _drop_pandas_header(block: Block) -> np.ndarray:
    """Return the values of one or two columns, without the column names "0" or "0,1" that pandas writes."""
    values, width = block.values, block.values.shape[1]
    if block.first_row.cells != ["0", "1"][:width] or len(values) < 4 or block.first_column_name is not None:
        return values
    if width == 2:
        first_step, second_step = np.diff(values[:3, 0])
        if not (second_step and 0.5 < first_step / second_step < 2):
            return values[1:]
    elif (values[:4096] % 1 == 0).all() and values[1:].min() <= 0:  # counts that include 0
        return values
    raise _make_first_row_error(block, "it may hold the default column names of pandas")


def _select_axis(pair: np.ndarray, direction: str, options: ReadOptions) -> int:
    """Return which of the two sequences in `pair` is the axis. `direction` is "row" or "column"."""
    first, second = pair
    if is_monotonic(first) and (options.axes == direction or not is_monotonic(second)):
        return 0
    if is_monotonic(second) and options.axes != direction:
        first_spread, second_spread = compute_step_spread(first), compute_step_spread(second)
        if is_monotonic(first):
            if first_spread <= max(_MAX_EVEN_STEP_SPREAD, second_spread):
                return 0
            raise SampleFormatError(
                f"has two monotonic {direction}s, and either may be the axis. Put the axis first, and pass "
                f"--axes {direction}"
            )
        if max(_MAX_EVEN_STEP_SPREAD, second_spread) < first_spread:
            return 1
    increase_count, decrease_count = count_steps(first)
    is_reversal = first[1:] < first[:-1] if increase_count >= decrease_count else first[1:] > first[:-1]
    index = int(is_reversal.argmax())
    raise SampleFormatError(
        f"has two {direction}s, but no monotonic axis: in the first {direction}, value {index + 2} is "
        f"{first[index + 1]:g}, after {first[index]:g}. Save each sweep or spectrum in its own file, or pass "
        "--skip-lines if the first numbers are a header"
    )


def _read_spectrum(block: Block, values: np.ndarray, options: ReadOptions) -> RawSample:
    direction, pair = ("column", values.T) if values.shape[1] == 2 else ("row", values)
    axis_index = _select_axis(pair, direction, options)
    axis, intensities = pair[axis_index], pair[1 - axis_index]
    hint = f"If all values belong to one spectrum, put the axis first, and pass --axes {direction}"
    if options.axes != direction and 2 * (max(count_steps(axis)) + 1) <= len(axis):
        raise SampleFormatError(f"repeats its coordinates, as several spectra in one file do. {hint}")
    if options.axes != direction and len(axis) > 8:
        max_gap = 5 * np.abs(np.diff(axis[1:-1])).max()
        if abs(axis[1] - axis[0]) > max_gap and options.skip_lines is None and direction == "column":
            raise _make_first_row_error(block, f"the axis jumps from {axis[0]:g} to {axis[1]:g}")
        if abs(axis[-1] - axis[-2]) > max_gap:
            raise SampleFormatError(
                f"has an axis that ends in a jump from {axis[-2]:g} to {axis[-1]:g}. {hint}"
            )
    if not is_strictly_monotonic(axis):
        return make_spectrum_sample(axis, intensities)
    # The same result with half the memory. Averaging also turns -0.0 into 0.0, which affects the digest.
    step = 1 if axis[0] < axis[-1] else -1
    return make_sample("spectrum", intensities[::step] + 0.0, (None, axis[::step].copy()))


def _infer_axes(block: Block) -> str:
    """Return the value of --axes that the matrix determines."""
    values, header_numbers = block.values, block.header_numbers
    if header_numbers is not None:
        column_axis = header_numbers[1 - values.shape[1] :]
        has_corner = len(column_axis) == len(header_numbers) or header_numbers[0] == 0
        if has_corner and is_strictly_monotonic(column_axis) and is_strictly_monotonic(values[:, 0]):
            return "both"
        raise SampleFormatError(
            f"has a line of numbers above line {block.first_row.line_number} that is neither a complete row "
            "nor a monotonic axis above a column of coordinates. Correct its first cell if it is data. Pass "
            f"--axes row or both if it holds coordinates, or --skip-lines {block.first_row.line_number - 1} "
            "if it is metadata"
        )
    has_axis_row, has_axis_column = starts_with_coordinates(values), starts_with_coordinates(values.T)
    has_monotonic_edges = is_strictly_monotonic(values[0, 1:]) and is_strictly_monotonic(values[1:, 0])
    has_zero_corner = has_monotonic_edges and values[0, 0] == 0
    has_smooth_values = is_monotonic(values[1, 1:]) or is_monotonic(values[1:, 1])
    if (
        has_monotonic_edges
        and has_axis_row
        and has_axis_column
        and (has_zero_corner or not has_smooth_values)
    ):
        return "both"
    may_have_both_axes = has_zero_corner or (
        has_monotonic_edges and not has_smooth_values and min(values.shape) > 5
    )
    axes, name = "none", block.first_column_name
    if is_index(values[0]) and (has_axis_row or not is_monotonic(values[1])):
        axes, values = "row", values[1:]
    elif has_axis_row or (may_have_both_axes and name is None):
        line_number = block.first_row.line_number
        raise SampleFormatError(f"may have coordinates on line {line_number}. {_AXES_HINT}")
    elif is_strictly_monotonic(values[:, 0]) and name is not None and (has_axis_column or not name):
        axes, values = "column", values[:, 1:]
    if starts_with_coordinates(values[1:]) or starts_with_coordinates(values[::-1]):
        raise SampleFormatError(f"may have coordinates in its second or last row. {_AXES_HINT}")
    if (index := find_coordinate_column(values)) is not None:
        raise SampleFormatError(
            f"may have coordinates, such as an axis or a stage position, in column "
            f"{index + 1 + (axes == 'column')}. A spectrum has only two columns. {_AXES_HINT}"
        )
    return axes


def _split_axes(block: Block, options: ReadOptions) -> tuple[np.ndarray, Axes]:
    """Return the float32 measurements of a matrix and its axes, in the order of the file."""
    values, row_axis, column_axis = block.values, None, block.header_numbers
    if options.axes is None and min(values.shape) < 4:
        raise SampleFormatError(
            f"has {len(values)} rows of {values.shape[1]} numbers. A spectrum has two columns, of which one "
            f"is monotonic, and a matrix has at least 4 rows and 4 columns. {_AXES_HINT}"
        )
    axes = options.axes or _infer_axes(block)
    if axes in ("row", "both") and column_axis is None:
        column_axis, values = values[0].copy(), values[1:]
    if axes in ("column", "both"):
        if np.array_equal(values[:, 0], values[:, 2]):
            raise SampleFormatError("repeats its axis in columns 1 and 3; keep only the first axis column")
        row_axis, values = values[:, 0].copy(), values[:, 1:]
        column_axis = None if column_axis is None or axes == "column" else column_axis[-values.shape[1] :]
    if column_axis is not None and (axes == "none" or len(column_axis) != values.shape[1]):
        raise SampleFormatError(
            f"has a header row of {len(column_axis)} numbers, which --axes {axes} does not account for. Pass "
            f"--axes both, or --skip-lines {block.first_row.line_number - 1}"
        )
    if options.axes is None and all(axis is None or is_index(axis) for axis in (row_axis, column_axis)):
        row_axis = column_axis = None  # pandas' default labels
    return make_sample("array", values).values[0], (row_axis, column_axis)


def _sort_by_axes(values: np.ndarray, axes: Axes) -> RawSample:
    sorted_axes = list(axes)
    for dimension, axis in enumerate(axes):
        if axis is not None:
            sorted_axes[dimension], order = np.unique(axis, return_index=True)
            if len(order) < len(axis):
                raise SampleFormatError(f"repeats a coordinate in its first {('column', 'row')[dimension]}")
            values = values.take(order, dimension)
    return make_sample("array", values, (sorted_axes[0], sorted_axes[1]))


def read_text(path: Path, options: ReadOptions) -> RawSample:
    """Read one row or column as a signal, two as a spectrum, and more as a matrix."""
    block = read_block(path, options)
    values = block.values
    check_shape_and_dtype(values.shape)
    if values.shape[1] == 3 and block.first_column_name == "" and is_strictly_monotonic(values[:, 0]):
        if is_index(values[:, 0] - values[0, 0]):  # the row index that pandas and R write
            values = values[:, 1:]
    elif values.shape[1] <= 2 and options.skip_lines is None:
        values = _drop_pandas_header(block)
    has_axis_header = block.header_numbers is not None and values.shape[1] > 3
    if min(values.shape) == 1 and not has_axis_header:
        return make_sample("array", values.ravel())
    if min(values.shape) == 2 and not has_axis_header:
        return _read_spectrum(block, values, options)
    values, axes = _split_axes(block, options)
    del block  # Sorting copies the values, so the float64 ones are released first.
    return _sort_by_axes(values, axes)
