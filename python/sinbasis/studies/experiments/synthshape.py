"""Segmentation of SynthShape: Dice on clean images, on perturbed ones, and at other resolutions."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import Config
from ...data import shapes
from ...models.sonicnet import PointwiseConv
from ...tasks.segmentation import perturbations
from ...tasks.segmentation.cases import Case, draw_synthetic_case
from ...tasks.segmentation.metrics import compute_dice
from ...tasks.segmentation.model import make_dice_cross_entropy_loss
from ..fitting import InMemoryDataset, Scores, fit_model
from ..mixers import MixerNetwork

CLASS_COUNT = 1 + len(shapes.CLASS_NAMES)
PERTURBATION_LEVELS: dict[str, list[float]] = {
    "rotation": [30],
    "shift": [0.2],
    "scale": [0.75, 1.5],
    "distortion": [4],
    "noise": [1],
}
TEST_SIZES = 32, 48, 96, 128


def _stack_cases(cases: Iterable[Case]) -> tuple[Tensor, Tensor]:
    """Return images `(N, 3, H, W)` and masks `(N, 1, H, W)`."""
    cases = list(cases)
    images, masks = np.stack([case.image for case in cases]), np.stack([case.mask for case in cases])
    return torch.from_numpy(images), torch.from_numpy(masks)[:, None]


def _resize_images(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images, size, mode="bicubic", antialias=True)


@functools.lru_cache(1)
def _generate_splits(test_count: int, train_count: int) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the images and masks of "train", of the "clean" test split, and of each perturbation of it."""
    test_cases = [draw_synthetic_case(index) for index in range(test_count)]
    splits = {
        "train": _stack_cases(map(draw_synthetic_case, range(test_count, test_count + train_count))),
        "clean": _stack_cases(test_cases),
    }
    for name, perturbation in perturbations.IMAGE_PERTURBATIONS.items():
        for level in PERTURBATION_LEVELS[name]:
            splits[f"{name} {level}"] = _stack_cases(perturbation.apply(case, level) for case in test_cases)
    return splits


class _ShapeSegmenter(nn.Module):
    def __init__(self, network: MixerNetwork) -> None:
        super().__init__()
        self.network, self.loss = network, make_dice_cross_entropy_loss()

    def compute_losses(self, images: Tensor, masks: Tensor) -> Tensor:
        return self.loss(self.network(images), masks.float())

    @torch.no_grad()
    def compute_mean_dice(self, images: Tensor, masks: Tensor) -> float:
        """Average Dice over the images, and then over the classes. The logits are resized to the masks."""
        dice_batches, device = [], self.network.head.weight.device
        classes = torch.arange(CLASS_COUNT)[:, None, None]
        spacing = torch.full([2], shapes.IMAGE_SIZE / images.shape[-1], device=device)
        for image_batch, mask_batch in zip(images.split(8), masks.split(8), strict=True):
            logits = self.network(image_batch.to(device), spacing)
            logits = F.interpolate(logits, shapes.IMAGE_SIZE, mode="bilinear", antialias=True)
            predicted = logits.max(1, keepdim=True).indices.cpu()
            dice_batches.append(
                compute_dice(predicted == classes, mask_batch == classes, include_background=False)
            )
        return torch.cat(dice_batches).nanmean(0).nanmean().item()


def run_trial(config: Config, tested: int, mixer: str, modes: int) -> Scores:
    """Train a segmenter, and measure Dice at each perturbation level and each of TEST_SIZES.

    Args:
        tested: The number of test samples.
        mixer: The spatial mixer of `MixerNetwork`.
        modes: The number of modes of each SONIC layer.
    """
    splits, width = dict(_generate_splits(tested, config.samples)), config.width or 1
    torch.manual_seed(config.seed)
    network = MixerNetwork(
        nn.Sequential(PointwiseConv(3, width), nn.ReLU()),
        out_channels=CLASS_COUNT,
        size=shapes.IMAGE_SIZE,
        width=width,
        depth=config.depth or 1,
        mixer=mixer,
        mode_count=modes,
        boundary="circular",
        patch_size=8,
    )
    model = _ShapeSegmenter(network)
    scores = fit_model(model, {"train": InMemoryDataset(splits.pop("train"))}, config)
    scores |= {name: model.compute_mean_dice(images, masks) for name, (images, masks) in splits.items()}
    images, masks = splits["clean"]
    for size in TEST_SIZES:
        scores[f"{size}²"] = model.compute_mean_dice(_resize_images(images, size), masks)
    for size in (TEST_SIZES[0], TEST_SIZES[-1]):
        resampled_images = _resize_images(_resize_images(images, size), shapes.IMAGE_SIZE)
        scores[f"{size}², resampled"] = model.compute_mean_dice(resampled_images, masks)
    return scores
