"""A measured XUV spectrum."""

import math
from typing import NamedTuple, Self

import numpy as np

from .. import InputError

FWHM_PER_STD = math.sqrt(8 * math.log(2))
MIN_POINT_COUNT, MAX_POINT_COUNT = 8, 100_000
MAX_EDGE_INTENSITY = 0.1  # of the peak
_MIN_INTENSITY = 1e-4  # of the peak; weaker tails are dropped


class Spectrum(NamedTuple):
    """Intensities per eV, with a peak of 1 and both ends at 0, at ascending photon energies in eV."""

    energies: tuple[float, ...]
    intensities: tuple[float, ...]

    @classmethod
    def from_measurement(cls, energies: np.ndarray, intensities: np.ndarray) -> Self:
        """Normalize a spectrum, and drop the tails that hold only noise. Applying it twice changes nothing.

        Raises:
            InputError: the values are not a complete spectrum. The message has no subject.
        """
        if not MIN_POINT_COUNT <= len(energies) == len(intensities) <= MAX_POINT_COUNT:
            raise InputError(
                f"has {len(energies):,} energies and {len(intensities):,} intensities; "
                f"expected the same number of each, from {MIN_POINT_COUNT} to {MAX_POINT_COUNT:,}"
            )
        if not (np.isfinite(energies + intensities).all() and (np.diff(energies, prepend=0) > 0).all()):
            raise InputError("must have finite values, at positive and ascending energies")
        if not intensities.max() > -4 * intensities.min() or not intensities.any():
            raise InputError(
                f"has intensities from {intensities.min():g} to {intensities.max():g}; "
                "expected a positive peak on a linear scale"
            )
        intensities = intensities / intensities.max()
        if (edge_intensity := intensities[[0, -1]].max()) > MAX_EDGE_INTENSITY:
            raise InputError(
                f"ends at {edge_intensity:.0%} of its peak, and the limit is {MAX_EDGE_INTENSITY:.0%}; "
                "subtract its baseline, or measure a wider range"
            )
        # Noise around a subtracted baseline is about as large above 0 as below.
        threshold = max(_MIN_INTENSITY, -1.5 * intensities.min())
        (indices,) = np.nonzero(intensities[1:-1] > threshold)
        support = slice(indices[0], indices[-1] + 3)  # with one more point at each end
        energies, intensities = energies[support], intensities[support].clip(0)
        if len(energies) < MIN_POINT_COUNT:
            raise InputError(
                f"has a peak of only {len(indices)} points; at least {MIN_POINT_COUNT - 2} must resolve it"
            )
        intensities[[0, -1]] = 0
        return cls(tuple(energies.tolist()), tuple(intensities.tolist()))

    def compute_center_and_bandwidth(self) -> tuple[float, float]:
        """Return the centroid, and the full width at half maximum of a Gaussian with the same variance."""
        energies = np.array(self.energies)
        weights = np.gradient(energies) * self.intensities
        center = np.average(energies, weights=weights)
        variance = np.average((energies - center) ** 2, weights=weights)
        return round(float(center), 4), round(FWHM_PER_STD * math.sqrt(variance), 4)
