"""Tests that tell a row or column of coordinates from one of measurements.

They allocate no array of floats as long as their input, which may have 2**26 values.
"""

import numpy as np

_SUBSAMPLE_SIZE = 4096
_MIN_SIGNIFICANT_LENGTH = 8  # A shorter sequence of noise is often monotonic by chance.


def count_steps(values: np.ndarray) -> tuple[int, int]:
    """Return the numbers of increases and decreases between consecutive `values`."""
    return int(np.count_nonzero(values[1:] > values[:-1])), int(np.count_nonzero(values[1:] < values[:-1]))


def is_monotonic(values: np.ndarray) -> bool:
    """Return whether `values` is monotonic and not constant."""
    return min(step_counts := count_steps(values)) == 0 < max(step_counts)


def is_strictly_monotonic(values: np.ndarray) -> bool:
    return max(count_steps(values)) == len(values) - 1


def is_index(values: np.ndarray) -> bool:
    """Return whether `values` is 0, 1, 2, ..."""
    return values[0] == 0 and values[-1] == len(values) - 1 and np.array_equal(values, np.arange(len(values)))


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    stride = len(first) // _SUBSAMPLE_SIZE + 1
    return np.abs(first[::stride] - second[::stride])


def _compute_median_distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.median(_compute_distances(first, second)))


def compute_step_spread(values: np.ndarray) -> float:
    """Return the interdecile range of the step sizes over their median: 0 for evenly spaced `values`."""
    low, median, high = np.quantile(_compute_distances(values[1:], values[:-1]), [0.1, 0.5, 0.9])
    return float((high - low) / median) if median else np.inf


def starts_with_coordinates(matrix: np.ndarray) -> bool:
    """Return whether row 0 is monotonic and unlike the rows below it. Column 0 is ignored."""
    if len(matrix) < 3 or not is_monotonic(matrix[0, 1:]):
        return False
    first, second, *others = matrix[:5, 1:]
    # Rows of measurements differ from each other about as much as from the first, unless it is an axis.
    reference_distance = max(map(_compute_median_distance, [second, *others], others))
    repeat_distance = _compute_median_distance(first, others[0])  # small if axes and measurements alternate
    is_long = len(first) >= _MIN_SIGNIFICANT_LENGTH
    distance = _compute_median_distance(first, second)
    if distance > 4 * reference_distance:
        return True
    return is_strictly_monotonic(first) and (
        (is_long and (min(count_steps(second)) > len(second) / 4 or distance > 100 * repeat_distance))
        or compute_step_spread(first) < 0.02 < compute_step_spread(second) / 5
    )


def find_coordinate_column(matrix: np.ndarray) -> int | None:
    """Return the index of a column that may hold an axis or a stage position, or None."""
    row_count, column_count = matrix.shape
    for index in range(3):
        if starts_with_coordinates(matrix.T[index:]):
            return index
    if starts_with_coordinates(matrix.T[::-1]):
        return column_count - 1
    if column_count <= 8 and row_count >= max(16, 4 * column_count):
        # The long layout has one row per point, and its axis restarts at each position or time.
        for index, column in enumerate(matrix.T):
            if max(count_steps(column)) >= 0.75 * row_count:
                return index
    return None
