"""Batches of augmented training patches. A batch depends only on the seed and on its draw indices."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from monai import transforms
from scipy.spatial.transform import Rotation
from torch import Tensor

from .cases import Case, Cases
from .model import Layout, Segmenter

FOREGROUND_PROBABILITY = 1 / 3  # that a patch is centered near a voxel of a random foreground class
AFFINE_PROBABILITY = 0.3  # that a patch is rotated by up to 15° about each axis, and scaled by up to 15%
RESPACING_PROBABILITY = 0.3  # that a batch for SonicNet is sampled at another spacing
MAX_VOXEL_RATIO = 2.5  # At a finer spacing, a patch may have up to this many times the voxels.
MIN_DRAW_COUNT = 200  # patches per epoch, for a dataset with fewer than half as many cases


def _get_bounding_box(coordinates: np.ndarray, size: Sequence[int]) -> tuple[slice, ...]:
    """Return the non-empty block of a case of `size` that interpolation at `coordinates` reads."""
    points = coordinates.reshape(-1, coordinates.shape[-1])
    start = np.floor(points.min(0)).astype(int).clip(0, np.subtract(size, 1))
    stop = np.ceil(points.max(0)).astype(int).clip(start, np.subtract(size, 1)) + 1
    return tuple(map(slice, start.tolist(), stop.tolist()))


def _normalize_coordinates(coordinates: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    """Map voxel coordinates to those of `grid_sample`, in which `box` spans −1 to 1."""
    start, stop = np.array([(axis.start, axis.stop) for axis in box]).T
    return (2 * (coordinates - start) + 1) / (stop - start) - 1


def _interpolate_box(image: Tensor, mask: Tensor, normalized_coordinates: Tensor) -> tuple[Tensor, Tensor]:
    grid = normalized_coordinates.float().flip(-1)[None]
    image = F.grid_sample(image[None], grid, "bilinear", align_corners=False)
    mask = F.grid_sample(mask[None, None].float(), grid, "nearest", align_corners=False)
    return image[0], mask[0, 0].byte()


def sample_patch(case: Case, coordinates: np.ndarray) -> tuple[Tensor, Tensor]:
    """Sample the image linearly and the mask by nearest neighbor, at voxel `coordinates` `(*size, rank)`.

    Values outside the case are zero. Only the bounding box of the coordinates is read.
    """
    box = _get_bounding_box(coordinates, case.mask.shape)
    image, mask = torch.tensor(case.image[:, *box]), torch.tensor(case.mask[box])
    return _interpolate_box(image, mask, torch.from_numpy(_normalize_coordinates(coordinates, box)))


def _sample_affine_patch(
    image: Tensor, mask: Tensor, size: Sequence[int], center: np.ndarray, steps: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Compute `sample_patch` at `center + make_offset_grid(size) @ steps`, on the device of `image`."""
    rank, device = len(size), image.device
    corners = center + (make_offset_grid([2] * rank) * np.subtract(size, 1)) @ steps
    box = _get_bounding_box(corners, mask.shape)
    normalized_center = _normalize_coordinates(center, box)
    normalized_steps = _normalize_coordinates(center + steps, box) - normalized_center
    affine_rows = torch.from_numpy(np.vstack([normalized_center, normalized_steps]))
    coordinates, *axis_steps = affine_rows.to(device, non_blocking=True)
    for length, step in zip(size, axis_steps, strict=True):  # Each iteration adds an axis.
        offsets = torch.arange((1 - length) / 2, length / 2, dtype=torch.float64, device=device)
        coordinates = torch.addcmul(coordinates[..., None, :], offsets[:, None], step)
    return _interpolate_box(image[:, *box], mask[box], coordinates)


def make_offset_grid(size: Sequence[int]) -> np.ndarray:
    """Return each voxel's offset from the center, `(*size, rank)`."""
    axes = [np.arange(length) - (length - 1) / 2 for length in size]
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1)


class PatchDataset(torch.utils.data.Dataset):
    """Random patches of `cases`, at the spacings that `model` processes them at.

    Draw indices keep increasing across epochs. Each selects the case `draw_index % len(cases)`, and the first
    of a batch seeds its random numbers.
    """

    def __init__(self, cases: Cases, model: Segmenter, seed: int, augment: bool) -> None:
        self.cases, self.seed, self.augment = cases, seed, augment
        self.layout: Layout = model.layout
        self._device_cases: list[tuple[Tensor, Tensor]] = []  # images and masks, after `copy_to_device`
        self.working_spacings = [model.get_working_spacing(record.spacing) for record in cases.records]
        self.augment_spacing = augment and model.is_spacing_aware
        self.intensity_transform = transforms.Compose(
            [
                transforms.RandAdjustContrast(prob=0.15, gamma=(0.7, 1.5), retain_stats=True),
                transforms.RandScaleIntensity(factors=0.25, prob=0.3),
                transforms.RandShiftIntensity(offsets=0.1, prob=0.3),
                transforms.RandGaussianNoise(prob=0.15, std=0.2),
            ]
        )

    def __len__(self) -> int:
        case_count = len(self.cases)
        draws_per_case = -(-MIN_DRAW_COUNT // case_count) if 2 * case_count < MIN_DRAW_COUNT else 1
        return case_count * draws_per_case

    def count_bytes(self) -> int:
        return sum(case.image.nbytes + case.mask.nbytes for case in self.cases)

    def copy_to_device(self, device: torch.device) -> Self:
        """Return a dataset that resamples and augments on `device`. Its patches differ only by rounding."""
        dataset = copy.copy(self)
        dataset._device_cases = [
            (torch.tensor(case.image, device=device), torch.tensor(case.mask, device=device))
            for case in self.cases
        ]
        return dataset

    def __getitems__(self, draw_indices: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return images, masks and the batch's relative spacing, which derives from its first case."""
        rng = np.random.default_rng([self.seed, draw_indices[0]])
        case_indices = [draw_index % len(self.cases) for draw_index in draw_indices]
        relative_spacing = self.working_spacings[case_indices[0]].copy()
        if self.augment_spacing and rng.random() < RESPACING_PROBABILITY:
            rank = len(relative_spacing)
            axis = rng.integers(rank)
            axis_factor, other_factor = (2, 1) if rng.random() < 0.6 else (0.6, 0.85)
            relative_spacing *= np.where(np.arange(rank) == axis, axis_factor, other_factor)
            relative_spacing = np.where(np.equal(self.layout.patch, 1), 1, relative_spacing)
        max_voxel_count = MAX_VOXEL_RATIO * np.prod(self.layout.patch)
        relative_spacing = self.layout.coarsen_spacing(relative_spacing, max_voxel_count)
        patches = [self._draw_patch(case_index, relative_spacing, rng) for case_index in case_indices]
        images, masks = (torch.stack(tensors) for tensors in zip(*patches, strict=True))
        return images, masks, torch.from_numpy(relative_spacing).float()

    def _draw_patch(
        self, case_index: int, relative_spacing: np.ndarray, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        case, rank = self.cases[case_index], len(relative_spacing)
        voxels_by_class = self.cases.records[case_index].foreground_voxels
        patch_size = self.layout.get_window_size(relative_spacing)
        patch_spacing = relative_spacing * self.layout.spacing

        # The distance from the first voxel to the last, and the patch's first voxel, in the case's voxels.
        patch_span = (np.array(patch_size) - 1) * patch_spacing / case.spacing
        case_span = np.array(case.mask.shape) - 1
        min_origin, max_origin = np.sort([np.zeros(rank), case_span - patch_span], 0)
        origin = rng.uniform(min_origin - 0.5, max_origin + 0.5)
        if voxels_by_class and rng.random() < FOREGROUND_PROBABILITY:
            foreground_voxel = rng.choice(voxels_by_class[rng.integers(len(voxels_by_class))])
            origin = foreground_voxel - patch_span * rng.uniform(0.3, 0.7, rank)

        matrix = np.diag(patch_spacing)
        if self.augment and rng.random() < AFFINE_PROBABILITY:
            # Rotate about an axis only if the aspect ratio perpendicular to it is below 3. A thin slab
            # therefore rotates only about its normal.
            extent = np.resize(np.multiply(patch_size, patch_spacing), 3) * (1, 1, rank == 3)
            plane_extents = [np.delete(extent, axis) for axis in range(3)]
            can_rotate = [lengths.min() > lengths.max() / 3 for lengths in plane_extents]
            rotation = Rotation.from_rotvec(rng.uniform(-15, 15, 3) * can_rotate, degrees=True).as_matrix()
            matrix = rng.uniform(0.85, 1.15) * rotation[:rank, :rank] @ matrix

        center = origin.clip(min_origin, max_origin).round() + patch_span / 2
        if self._device_cases:
            steps = matrix.T / case.spacing
            image, mask = _sample_affine_patch(*self._device_cases[case_index], patch_size, center, steps)
        else:
            image, mask = sample_patch(case, center + make_offset_grid(patch_size) @ matrix.T / case.spacing)
        if self.augment:
            transform = self.intensity_transform.set_random_state(int(rng.integers(2**31)))
            image = transform(image).as_subclass(Tensor)
        return image, mask
