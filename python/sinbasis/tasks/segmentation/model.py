"""A segmentation network with its sampling grid: construction, loss, and inference on entire scans."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from monai.inferers import sliding_window_inference
from monai.losses import DeepSupervisionLoss, DiceCELoss
from monai.networks.nets import DynUNet
from torch import Tensor, nn

from ... import InputError
from ...models.sonicnet import SonicNet, get_level_widths
from .scans import MAX_VOXEL_COUNT

MAX_PATCH_VOXELS = {2: 512**2, 3: 128**3}  # by spatial rank
# SonicNet runs without resampling if the relative spacing is in this range on every axis, and a window has at
# most MAX_WINDOW_VOXELS.
NATIVE_SPACING_RANGE = (0.25, 8.0)
MAX_WINDOW_VOXELS = 4 * 128**3
# The limits on a relative spacing and on its inverse. Thick slices exceed the mean's limit on one axis, and a
# wrong unit, a factor of 10 or more, exceeds it on all.
MAX_AXIS_SPACING_RATIO = 32
MAX_MEAN_SPACING_RATIO = 8


def format_lengths(lengths: Sequence[float] | np.ndarray) -> str:
    """Format a size or a spacing, as in 0.5×0.5×3."""
    return "×".join(f"{length:.0f}" if length >= 1000 else f"{length:.4g}" for length in lengths)


def check_spacing(name: str, spacing: Sequence[float], median_spacing: Sequence[float]) -> None:
    """Raise InputError if the scan `name` has a spacing far from the training set's median."""
    if len(spacing) != len(median_spacing):
        raise InputError(f"{name} has {len(spacing)} axes, and the training set has {len(median_spacing)}")
    log_ratios = np.log(np.divide(spacing, median_spacing))
    if (
        np.abs(log_ratios).max() > math.log(MAX_AXIS_SPACING_RATIO) + 1e-6
        or abs(log_ratios.mean()) > math.log(MAX_MEAN_SPACING_RATIO) + 1e-6
    ):
        raise InputError(
            f"{name} has a spacing of {format_lengths(spacing)} mm, and the training set's median is "
            f"{format_lengths(median_spacing)} mm; they may differ by a factor of {MAX_AXIS_SPACING_RATIO} "
            f"on one axis and {MAX_MEAN_SPACING_RATIO} on average. "
            "Correct the spacing or the unit in its header"
        )


def _get_fast_fft_size(coarsest_size: np.ndarray, total_stride: np.ndarray) -> list[int]:
    """Round each length up to one with no prime factor above 7, and multiply it by `total_stride`.

    FFTs are fastest at such lengths. They are the n that divide (2·3·5·7)ⁿ = 210ⁿ.
    """
    fast_lengths = [
        next(n for n in itertools.count(int(length)) if pow(210, n, n) == 0) for length in coarsest_size
    ]
    return (total_stride * fast_lengths).tolist()


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sampling grid of a segmentation network. The field names are keys of config.json.

    A *relative spacing* is a spacing divided by `spacing`. A *window* is the block of voxels that has the
    physical extent of a patch at some relative spacing.
    """

    spacing: Sequence[float]  # the median over the training set
    patch: Sequence[int]  # the patch size at that spacing
    strides: Sequence[Sequence[int]]  # the pooling size between each two levels

    @classmethod
    def fit(
        cls,
        sizes: Sequence[Sequence[int]],
        spacings: Sequence[Sequence[float]],
        patch_size: Sequence[int] | None,
        level_count: int | None,
    ) -> Self:
        """Derive the layout from the size and spacing of each training case.

        Args:
            patch_size: One length, or one for each axis. None selects the median size, shrunk to about
                MAX_PATCH_VOXELS.
            level_count: None selects 3 to 6 levels, until no axis of the patch is longer than 16.
        """
        spacing = np.median(spacings, 0)
        size = np.median(np.multiply(sizes, spacings) / spacing, 0).clip(1)
        while size.prod() > MAX_PATCH_VOXELS[len(size)]:
            size[np.argmax(size * spacing * (size > 8))] *= 0.98
        size = size if patch_size is None else np.broadcast_to(patch_size, len(size)).astype(float)
        strides, total_stride = list[np.ndarray](), np.ones(len(size), int)
        while len(strides) < (level_count or 3) - 1 or (
            not level_count and len(strides) < 5 and (size / total_stride).max() > 16
        ):
            # An axis is pooled only if its spacing is below twice the smallest among the axes of length ≥ 8.
            level_spacing = np.where(size / total_stride >= 8, spacing * total_stride, np.inf)
            strides.append(1 + (level_spacing < 2 * level_spacing.min()))
            total_stride = total_stride * strides[-1]
        patch = _get_fast_fft_size(np.ceil(size.round() / total_stride), total_stride)
        return cls(spacing.tolist(), patch, [stride.tolist() for stride in strides])

    def get_window_size(self, relative_spacing: Sequence[float] | np.ndarray) -> list[int]:
        """Return the window size at `relative_spacing`, rounded to a multiple of the total stride."""
        total_stride = np.prod(self.strides, 0)
        coarsest_size = (np.divide(self.patch, relative_spacing) / total_stride).round().clip(1)
        return _get_fast_fft_size(coarsest_size, total_stride)

    def coarsen_spacing(self, relative_spacing: np.ndarray, max_voxel_count: float) -> np.ndarray:
        """Return `relative_spacing`, scaled up if its window would exceed `max_voxel_count`."""
        voxel_count = np.prod(self.patch / relative_spacing)
        return relative_spacing * max(1, (voxel_count / max_voxel_count) ** (1 / len(relative_spacing)))


def make_dice_cross_entropy_loss() -> DiceCELoss:
    """Create the sum of the cross-entropy and the foreground Dice loss, which is computed over the batch."""
    return DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)


class Segmenter(nn.Module):
    """A SonicNet or a DynUNet with its layout, labels and loss, built from the contents of config.json."""

    def __init__(self, run_config: dict[str, Any]) -> None:
        super().__init__()
        self.run_config = run_config
        self.layout = Layout(**run_config["layout"])
        self.labels = {int(label_id): name for label_id, name in run_config["labels"].items()}
        self.channel_count = len(run_config["modalities"])
        self.is_spacing_aware = run_config["model"] == "sonicnet"
        strides, width = self.layout.strides, run_config["width"]
        self.network: nn.Module
        if run_config["model"] == "unet":
            level_count = len(strides) + 1
            self.network = DynUNet(
                spatial_dims=len(strides[0]),
                in_channels=self.channel_count,
                out_channels=len(self.labels),
                kernel_size=[3] * level_count,
                strides=[1, *strides],
                upsample_kernel_size=strides,
                filters=get_level_widths(width, level_count),
                deep_supervision=run_config["deep_supervision"],
                deep_supr_num=level_count - 2,
            )
        else:
            self.network = SonicNet(
                self.channel_count,
                len(self.labels),
                strides,
                width=width,
                hybrid=not self.is_spacing_aware,
                deep_supervision=run_config["deep_supervision"],
                boundary=run_config["boundary"],
            )
        self.loss = DeepSupervisionLoss(make_dice_cross_entropy_loss())

    def get_working_spacing(self, spacing: Sequence[float]) -> np.ndarray:
        """Return the relative spacing at which the network processes a case that has `spacing`.

        It is 1 for a network with convolutions, which are valid only at the median spacing.
        """
        relative_spacing = np.divide(spacing, self.layout.spacing)
        if not self.is_spacing_aware:
            return np.ones_like(relative_spacing)
        return self.layout.coarsen_spacing(relative_spacing.clip(*NATIVE_SPACING_RANGE), MAX_WINDOW_VOXELS)

    def check_grid(self, name: str, size: Sequence[int], spacing: Sequence[float]) -> None:
        """Raise InputError if the scan `name` has an implausible spacing, or is too large once resampled."""
        check_spacing(name, spacing, self.layout.spacing)
        working_spacing = self.get_working_spacing(spacing) * self.layout.spacing
        working_size = (np.multiply(size, spacing) / working_spacing).round().clip(1)
        if working_size.prod() > MAX_VOXEL_COUNT:
            raise InputError(
                f"{name} has {format_lengths(size)} voxels of {format_lengths(spacing)} mm, which is "
                f"{format_lengths(working_size)} voxels at the model's spacing of "
                f"{format_lengths(working_spacing)} mm; the limit is {MAX_VOXEL_COUNT:,}. Crop the scan"
            )

    def _compute_level_logits(self, x: Tensor, spacing: Tensor) -> list[Tensor]:
        """Return the logits of each supervised level, finest first. DynUNet stacks them along axis 1."""
        y = self.network(x, spacing) if self.is_spacing_aware else self.network(x)
        return y if isinstance(y, list) else list(y.unbind(1)) if y.ndim > x.ndim else [y]

    def forward(self, x: Tensor, spacing: Tensor) -> Tensor:
        """Compute logits `(N, classes, *size)` from images `(N, channels, *size)` and a relative spacing."""
        return self._compute_level_logits(x, spacing)[0]

    def compute_losses(self, x: Tensor, y: Tensor, spacing: Tensor) -> Tensor:
        """Compute Dice plus cross-entropy, `(N,)`. Dice is over the batch, so all N values are equal."""
        level_logits, target = self._compute_level_logits(x, spacing), y[:, None].float()
        # Calling `self.loss` would copy its initial zero from the host, which a CUDA graph can't capture.
        loss = target.new_zeros(())
        for weight, logits in zip(self.loss.get_weights(len(level_logits)), level_logits, strict=True):
            loss = loss + weight * self.loss.get_loss(logits.float(), target)
        return loss.expand(len(x))

    def _compute_slab_logits(
        self, slab: Tensor, relative_spacing: np.ndarray, working_spacing: np.ndarray
    ) -> Tensor:
        """Run MONAI's sliding window at `working_spacing`, and return `(1, classes, *slab.shape[2:])`."""
        mode, device = "trilinear" if slab.ndim == 5 else "bilinear", next(self.parameters()).device
        size, window_size = list(slab.shape[2:]), self.layout.get_window_size(working_spacing)
        scale = relative_spacing / working_spacing
        working_size = np.multiply(size, scale).round().clip(1).astype(int).tolist()
        working_size[0] = min(working_size[0], window_size[0])
        spacing = torch.tensor(working_spacing, dtype=torch.float32, device=device)
        x = slab if working_size == size else F.interpolate(slab, working_size, mode=mode)
        logits: Any = sliding_window_inference(
            x,
            window_size,
            sw_batch_size=1,
            predictor=functools.partial(self, spacing=spacing),
            overlap=0.5,
            mode="gaussian",
            sw_device=device,
            device="cpu",
        )
        return logits if working_size == size else F.interpolate(logits, size, mode=mode)

    @torch.no_grad()
    def segment(self, image: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        """Predict the mask of one case.

        The first spatial axis is split into slabs, one window thick, that overlap by half and are blended
        with Gaussian weights. Only one slab's logits are in memory at a time.

        Args:
            image: A standardized image, `(channels, *size)`.
            spacing: Its spacing along each axis, in the unit of `layout.spacing`.

        Returns:
            Class indices, `size`, as uint8.
        """
        relative_spacing = np.divide(spacing, self.layout.spacing)
        working_spacing = self.get_working_spacing(spacing)
        length, window_length = image.shape[1], self.layout.get_window_size(working_spacing)[0]
        thickness = min(length, max(1, round(window_length * working_spacing[0] / relative_spacing[0])))
        slab_count = math.ceil((length - thickness) / max(1, thickness // 2)) + 1
        starts = np.linspace(0, length - thickness, slab_count).round().astype(int)
        blend_weight = (-8 * torch.linspace(-1, 1, thickness) ** 2).exp().view(-1, *[1] * (image.ndim - 2))
        mask = np.empty(image.shape[1:], np.uint8)
        overlap_logits = torch.zeros(len(self.labels), 0, *image.shape[2:])  # the sum over earlier slabs
        for start, stop in itertools.pairwise([*starts, length]):
            slab = torch.tensor(image[None, :, start : start + thickness])
            logits = self._compute_slab_logits(slab, relative_spacing, working_spacing)[0]
            logits.mul_(blend_weight)[:, : overlap_logits.shape[1]] += overlap_logits
            mask[start:stop] = logits[:, : stop - start].max(0).indices.numpy()
            overlap_logits = logits[:, stop - start :]
        return mask
