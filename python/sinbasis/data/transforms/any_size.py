"""The transform with which a trained model reads images, arrays and volumes of another size."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Self

from ...utils.interpolation import format_size
from ..sample import RawSample, SampleFormatError
from .image import ImageTransform

MIN_LENGTH = 4
MAX_COARSENING = 16  # the largest ratio of an axis's training length to its length
MAX_DISTORTION = 8  # the largest ratio between the scale factors of two axes


def _compute_distortion(size: Sequence[int], training_size: Sequence[int]) -> float:
    """Return the largest scale factor of an axis over the smallest, which is 1 for equal proportions."""
    factors = [length / other for length, other in zip(size, training_size, strict=True) if other > 1]
    return max(factors, default=1) / min(factors, default=1)


@dataclasses.dataclass(frozen=True)
class AnySizeTransform(ImageTransform):
    """Takes a sample without axes to cover the training extent, whatever its size. No run stores it."""

    keeps_size: bool = False  # whether such a sample keeps its size, instead of being resized to `shape`

    @classmethod
    def from_transform(cls, transform: ImageTransform, keeps_size: bool) -> Self:
        """Extend a fitted transform."""
        return cls(**vars(transform), keeps_size=keeps_size)

    def _check_size(self, size: tuple[int, ...], required_size: tuple[int, ...]) -> None:
        """Reject an array that is more likely transposed, or of another kind, than on another grid."""
        prefix = f"is {format_size(size)}, and the training arrays are {format_size(required_size)}"
        min_size = [
            min(length, max(MIN_LENGTH, math.ceil(length / MAX_COARSENING))) for length in self.shape[1:]
        ]
        if any(length < min_length for length, min_length in zip(size, min_size, strict=True)):
            raise SampleFormatError(f"{prefix}; the coarsest grid for this model is {format_size(min_size)}")
        distortion = _compute_distortion(size, required_size)
        for permuted_size in itertools.permutations(size) if min(size) > 1 else ():
            if _compute_distortion(permuted_size, required_size) ** 2 < distortion:
                raise SampleFormatError(
                    f"{prefix}, so its axes appear to be swapped; "
                    "transpose it or, if they are in order, resample it to the training proportions"
                )
        if distortion > MAX_DISTORTION:
            raise SampleFormatError(
                f"{prefix}; the proportions may differ by a factor of at most {MAX_DISTORTION}"
            )

    def _select_size(self, sample: RawSample) -> tuple[int, ...]:
        is_kept = self.keeps_size and not any(self._find_resampled_axes(sample))
        return sample.metadata.shape[1:] if is_kept else self.shape[1:]
