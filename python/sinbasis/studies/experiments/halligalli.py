"""HalliGalli: classify whether two of the shapes in an image's corners match.

The logits are read at the center of the feature map, so the receptive field must include the corners.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import Config
from ...data import shapes, transforms
from ..fitting import InMemoryDataset, Scores, fit_model
from ..mixers import MixerNetwork

NOISE_LEVELS = 0.5, 1  # in standard deviations of the input


@functools.lru_cache(1)
def _generate_samples(sample_count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return standardized images `(N, 3, size, size)`, match labels `(N,)` and corner classes `(N, 4)`."""
    samples = [
        (transforms.resize_array(image, (size, size)), corner_classes)
        for image, corner_classes in map(shapes.draw_halligalli, range(sample_count))
    ]
    images, corner_classes = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*samples, strict=True))
    return F.group_norm(images, 1), torch.arange(sample_count) % 2, corner_classes


class _HalliGalliClassifier(nn.Module):
    """Outputs two logits for the match label, and then one for each shape class in each corner."""

    def __init__(self, network: MixerNetwork, use_auxiliary_loss: bool) -> None:
        super().__init__()
        self.network, self.use_auxiliary_loss = network, use_auxiliary_loss

    def forward(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        center = slice((logits.shape[-1] - 1) // 2, logits.shape[-1] // 2 + 1)
        return logits[..., center, center].mean((2, 3))

    def compute_losses(self, x: Tensor, labels: Tensor, corner_classes: Tensor) -> Tensor:
        logits = self(x)
        auxiliary_loss = F.cross_entropy(logits[:, 2:].unflatten(1, (-1, 4)), corner_classes)
        return F.cross_entropy(logits[:, :2], labels) + self.use_auxiliary_loss * auxiliary_loss


def run_trial(config: Config, tested: int, mixer: str, modes: int, hints: bool = True) -> Scores:
    """Train a classifier, and measure its accuracy on clean and on noisy images.

    Args:
        tested: The number of test samples.
        mixer: The spatial mixer of `MixerNetwork`.
        modes: The number of modes of each SONIC layer.
        hints: Whether to add an auxiliary loss on the shape class of each corner.
    """
    size, width = (config.size or [shapes.IMAGE_SIZE])[0], config.width or 1
    images, labels, corner_classes = _generate_samples(tested + (config.samples or 0), size)
    torch.manual_seed(config.seed)
    stem_conv = nn.Conv2d(3, width, kernel_size=size // 4, stride=2, padding=size // 8 - 1)
    network = MixerNetwork(
        nn.Sequential(stem_conv, nn.BatchNorm2d(width), nn.ReLU()),
        out_channels=2 + 4 * len(shapes.CLASS_NAMES),
        size=size // 2,
        width=width,
        depth=config.depth or 1,
        mixer=mixer,
        mode_count=modes,
        boundary=config.boundary or "zeros",
        patch_size=size // 16,
    )
    model = _HalliGalliClassifier(network, use_auxiliary_loss=hints)
    train_split = InMemoryDataset([images[tested:], labels[tested:], corner_classes[tested:]])
    scores = fit_model(model, {"train": train_split}, config)

    test_images, test_labels = images[:tested], labels[:tested]
    noise = torch.randn(test_images.shape, generator=torch.Generator().manual_seed(0))
    for name, level in {"clean": 0, **{f"noise {level}": level for level in NOISE_LEVELS}}.items():
        batches = (test_images + level * noise).split(64)
        with torch.no_grad():
            logits = torch.cat([model(batch.to(config.device)).cpu() for batch in batches])
        scores[name] = (logits[:, :2].argmax(1) == test_labels).float().mean().item()
    return scores
