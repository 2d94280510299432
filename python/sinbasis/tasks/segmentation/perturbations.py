"""Perturbations of cases, for robustness tests. They are deterministic, so all models get the same inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.interpolation import interpolate_last_axis
from .cases import Case
from .patches import make_offset_grid, sample_patch
from .scans import standardize_channels


def resample_case(case: Case, factors: Sequence[float]) -> Case:
    """Resample a case linearly to its spacing times `factors`, keeping the first voxel's position.

    Each voxel of the mask gets the class whose interpolated indicator is largest.
    """

    def resample_array(values: np.ndarray) -> Tensor:
        x = torch.tensor(values, dtype=torch.float32)
        for axis, factor in enumerate(factors, -len(factors)):
            positions = torch.arange(0, x.shape[axis] - 1 + 1e-3, factor, dtype=torch.float32)
            x = interpolate_last_axis(x.movedim(axis, -1), positions).movedim(-1, axis)
        return x

    image = resample_array(case.image)
    max_weight, mask = torch.zeros(image.shape[1:]), torch.zeros(image.shape[1:], dtype=torch.uint8)
    generator = torch.Generator().manual_seed(0)  # Noise breaks ties between classes without bias.
    for class_index in np.unique(case.mask):
        weight = resample_array(case.mask == class_index) + 1e-3 * torch.rand(mask.shape, generator=generator)
        mask[weight > max_weight] = class_index
        max_weight = max_weight.maximum(weight)
    spacing = tuple(np.multiply(case.spacing, factors).tolist())
    return Case(case.name, standardize_channels(image.numpy()), mask.numpy(), spacing)


def crop_around_foreground(case: Case, size: Sequence[int]) -> Case:
    """Crop a case to at most `size` around its foreground's median, to bound the cost of upsampling it."""
    coordinates = case.mask.nonzero() if case.mask.any() else np.divide(case.mask.shape, 2)
    starts = [
        int(np.clip(np.median(axis_coordinates) - crop_length / 2, 0, max(0, length - crop_length)))
        for axis_coordinates, crop_length, length in zip(coordinates, size, case.mask.shape, strict=True)
    ]
    box = tuple(slice(start, start + crop_length) for start, crop_length in zip(starts, size, strict=True))
    return case._replace(image=case.image[(slice(None), *box)], mask=case.mask[box])


def _warp_case(case: Case, matrix: Any = ((1, 0), (0, 1)), offsets: Any = 0) -> Case:
    """Resample a 2-D case so that pixel p shows center + matrix @ (p − center) + offsets.

    Pixels from outside get each channel's median, because most of an image is background.
    """
    size, background = np.array(case.mask.shape), np.median(case.image, (1, 2), keepdims=True)
    coordinates = (size - 1) / 2 + make_offset_grid(case.mask.shape) @ np.transpose(matrix) + offsets
    image, mask = sample_patch(case._replace(image=case.image - background), coordinates)
    return case._replace(image=image.numpy() + background, mask=mask.numpy())


def _make_case_rng(case: Case) -> np.random.Generator:
    return np.random.default_rng(list(case.name.encode()))


def _rotate_case(case: Case, degrees: float) -> Case:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return _warp_case(case, matrix=((cos, -sin), (sin, cos)))


def _shift_case(case: Case, fraction: float) -> Case:
    return _warp_case(case, offsets=-(fraction * np.array(case.mask.shape)).round())


def _scale_case(case: Case, scale: float) -> Case:
    return _warp_case(case, matrix=np.eye(2) / scale)


def _distort_case(case: Case, displacement_std: float) -> Case:
    """Apply an elastic deformation, interpolated from 5×5 normally distributed displacements in pixels."""
    displacements = torch.from_numpy(_make_case_rng(case).normal(0, displacement_std, (1, 2, 5, 5)))
    offsets = F.interpolate(displacements, case.mask.shape, mode="bicubic")[0].movedim(0, -1)
    return _warp_case(case, offsets=offsets.numpy())


def _add_noise(case: Case, std: float) -> Case:
    noise = _make_case_rng(case).normal(0, std, case.image.shape)
    return case._replace(image=standardize_channels(case.image + noise))


class CasePerturbation(NamedTuple):
    levels: Sequence[float]  # the levels that `evaluate` tests
    apply: Callable[[Case, float], Case]


IMAGE_PERTURBATIONS = {  # for 2-D cases
    "rotation": CasePerturbation((0, 15, 30, 45), _rotate_case),
    "shift": CasePerturbation((0, 0.1, 0.2, 0.3), _shift_case),
    "scale": CasePerturbation((0.75, 1, 1.5), _scale_case),
    "distortion": CasePerturbation((0, 2, 4, 6), _distort_case),
    "noise": CasePerturbation((0, 0.5, 1), _add_noise),
}
SCAN_PERTURBATIONS = {  # for 3-D cases
    "spacing": CasePerturbation((0.5, 1), lambda case, factor: resample_case(case, [factor] * 3)),
    "slice_spacing": CasePerturbation((1, 2), lambda case, factor: resample_case(case, [1, 1, factor])),
}
