"""Finds copies of a scan whose digests differ: rescaled, requantized, flipped or with permuted axes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

THUMBNAIL_HALF_LENGTH = 4
MAX_RMS_DIFFERENCE = 0.05  # in standard deviations; quantization to 8 bits gives about 0.01
MAX_RANGE_FRACTION = 0.01  # the largest difference at any voxel, relative to the range of the values


def _iterate_orientations(image: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a view of `image`, `(channels, *size)`, for each permutation and flip of its spatial axes."""
    for axes in itertools.permutations(range(1, image.ndim)):
        for steps in itertools.product((1, -1), repeat=len(axes)):
            yield image.transpose(0, *axes)[:, *(slice(None, None, step) for step in steps)]


def _sample_thumbnail(image: np.ndarray) -> np.ndarray:
    """Sample `image` on a grid that every permutation and flip of the axes maps to itself."""
    fractions = (np.arange(THUMBNAIL_HALF_LENGTH) + 1.5) / (2 * THUMBNAIL_HALF_LENGTH + 2)
    halves = [((fractions * length).astype(int), length) for length in image.shape[1:]]
    indices = [np.r_[half, length - 1 - half[::-1]] for half, length in halves]
    return image[np.ix_(np.arange(len(image)), *indices)]


def _compute_signature(image: np.ndarray) -> np.ndarray:
    """Return a short vector that does not depend on the orientation of `image`."""
    mean_thumbnail = np.mean(list(_iterate_orientations(_sample_thumbnail(image[:1]))), 0)
    corner_indices = itertools.combinations_with_replacement(range(THUMBNAIL_HALF_LENGTH), image.ndim - 1)
    return np.array([mean_thumbnail[0, *index] for index in corner_indices])


def _is_copy(image: np.ndarray, other: np.ndarray) -> bool:
    """Return whether some orientation of `other` equals `image`, up to quantization."""
    thumbnail = _sample_thumbnail(image)
    for view, other_thumbnail in zip(
        _iterate_orientations(other), _iterate_orientations(_sample_thumbnail(other)), strict=True
    ):
        if view.shape != image.shape or np.std(thumbnail - other_thumbnail) > MAX_RMS_DIFFERENCE:
            continue
        tolerance = MAX_RANGE_FRACTION * np.ptp(image)
        plane_pairs = zip(image.swapaxes(0, 1), view.swapaxes(0, 1), strict=True)
        if all(np.abs(plane - other_plane).max() <= tolerance for plane, other_plane in plane_pairs):
            return True
    return False


def find_copies(images: Sequence[np.ndarray]) -> dict[int, int]:
    """Return the index of the earlier image that each copy duplicates. `images` are standardized."""
    indices_by_size = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_size[tuple(sorted(image.shape[1:]))].append(index)
    original_by_copy: dict[int, int] = {}
    for indices in indices_by_size.values():
        tree = KDTree([_compute_signature(images[index]) for index in indices])
        for first, second in sorted(tree.query_pairs(MAX_RMS_DIFFERENCE, p=np.inf)):
            original, candidate = indices[first], indices[second]
            if candidate not in original_by_copy and _is_copy(images[original], images[candidate]):
                original_by_copy[candidate] = original
    return original_by_copy
