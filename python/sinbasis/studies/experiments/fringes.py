"""Phase unwrapping of interferograms: from a crop's wrapped phase to its zero-mean unwrapped phase.

Interferograms of one scene share their ground motion. The test crops therefore come from the last third of
the columns, and the training crops from the first two thirds.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import InputError, models
from ...config import Config
from ...data import readers
from ...data.discovery import walk_directory
from ...tasks.supervised.predictor import compute_losses
from ..fitting import InMemoryDataset, Scores, fit_model

CROP_SIZE = 32
TEST_CROP_COUNT = 512
FEW_SHOT_SCENE_COUNT = 2  # interferograms whose unwrapped phase is available for fine-tuning
GRADIENT_REVERSAL_SCALE = 0.1  # DANN's λ, which grows from 0 to about this during training


def list_data_files(directory: Path) -> list[Path]:
    """List the TIFF files under `directory` whose names contain "unw"."""
    paths = [
        path
        for path in (walk_directory(directory, False) if directory.is_dir() else [])
        if "unw" in path.stem.lower() and path.suffix.lower() in (".tif", ".tiff")
    ]
    if not paths:
        raise InputError(
            f"{directory} must be a directory of unwrapped phases: TIFF files with unw in their names"
        )
    return paths


def _read_scene(path: Path) -> Tensor:
    values = torch.from_numpy(readers.read_sample(path).values)
    if len(values) != 1 or values.shape[1] < CROP_SIZE or values.shape[2] < 3 * CROP_SIZE:
        raise InputError(
            f"{path} must have one band of at least {CROP_SIZE}×{3 * CROP_SIZE}; "
            f"got the shape {tuple(values.shape)}"
        )
    return values


def sample_crops(paths: Sequence[Path], is_test: bool, crop_count: int, seed: int) -> Tensor:
    """Sample about `crop_count` crops `(N, 1, CROP_SIZE, CROP_SIZE)` from the test or the training columns.

    No crop contains a zero, which marks missing data.
    """
    crops, rng = [], np.random.default_rng(seed)
    for scene in map(_read_scene, paths):
        region = scene.tensor_split([2 * scene.shape[2] // 3], 2)[is_test]
        is_missing = (region == 0).float()
        has_missing = F.max_pool2d(F.max_pool2d(is_missing, (CROP_SIZE, 1), 1), (1, CROP_SIZE), 1)
        if len(valid_origins := (has_missing[0] == 0).nonzero().numpy()):
            origins = rng.choice(valid_origins, -(-crop_count // len(paths)))
            crops += [region[:, y : y + CROP_SIZE, x : x + CROP_SIZE].clone() for y, x in origins]
    if not crops:
        raise InputError(
            f"{paths[0]} and the other scenes have no {CROP_SIZE}×{CROP_SIZE} crop without a zero"
        )
    return torch.stack(crops)


def simulate_phases(sample_count: int, seed: int) -> Tensor:
    """Simulate crops `(N, 1, CROP_SIZE, CROP_SIZE)` of random fields with turbulence's power-law spectrum.

    Their standard deviations are uniform from 0.3 to 4 radians.
    """
    generator, size = torch.Generator().manual_seed(seed), (2 * CROP_SIZE, 2 * CROP_SIZE)
    exponent_fraction, std_fraction = torch.rand(2, sample_count, 1, 1, 1, generator=generator)
    frequency = torch.fft.fftfreq(size[0])[:, None].hypot(torch.fft.rfftfreq(size[1])).clamp(min=1 / size[0])
    noise = torch.randn(sample_count, 1, *frequency.shape, dtype=torch.complex64, generator=generator)
    spectrum = noise * frequency ** -(1.3 + 1.2 * exponent_fraction)
    fields = torch.fft.irfft2(spectrum, size)[..., :CROP_SIZE, :CROP_SIZE]
    return fields / fields.std((2, 3), keepdim=True) * (0.3 + 3.7 * std_fraction)


def _subtract_mean(phase: Tensor) -> Tensor:
    return phase - phase.mean((2, 3), keepdim=True)


def _encode_wrapped_phase(phase: Tensor) -> Tensor:
    """Return the cosine and sine as two channels, which determine the phase only modulo 2π."""
    return torch.cat([phase.cos(), phase.sin()], 1).contiguous(memory_format=torch.channels_last)


def _augment_phase(phase: Tensor) -> Tensor:
    """Rotate the batch by a random multiple of 90°, and give each sample a random sign and phase offset."""
    sign_draw, offset_fraction = torch.rand(2, len(phase), 1, 1, 1, device=phase.device)
    rotated = phase.rot90(int(torch.randint(4, ())), (2, 3))
    return rotated * (sign_draw - 0.5).sign() + 2 * math.pi * offset_fraction


class Unwrapper(nn.Module):
    """A network that unwraps phase, and `critic`, DANN's domain discriminator on its last feature map."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        options = {name: getattr(config, name) for name in ("width", "tunable", "basis", "boundary")}
        size = CROP_SIZE, CROP_SIZE
        self.network = models.build_network(
            models.Architecture(config.model, inputs=(2, *size), outputs=(1, *size), **options)
        )
        width = config.width or 1
        self.critic = nn.Sequential(nn.Conv2d(width, 4 * width, 4, 4), nn.ReLU(), nn.Conv2d(4 * width, 1, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, phase: Tensor) -> Tensor:
        return _subtract_mean(self.network(_encode_wrapped_phase(phase)))

    def compute_losses(
        self, phase: Tensor, real_phase: Tensor | None = None, progress: Tensor | None = None
    ) -> Tensor:
        """Compute each sample's MSE, plus DANN's domain loss if `real_phase` and `progress` are given.

        Args:
            phase: The labeled crops, which are simulated in DANN.
            real_phase: Real crops. Only their wrapped phase is used.
            progress: The completed fraction of training.
        """
        phase = _augment_phase(phase)
        if real_phase is None or progress is None:
            return compute_losses(self(phase), _subtract_mean(phase))
        features = self.network.compute_features(
            _encode_wrapped_phase(torch.cat([phase, _augment_phase(real_phase)]))
        )
        # Gradient reversal: the values are unchanged, and the gradient is multiplied by −λ.
        reversed_features = features.detach().lerp(features, -GRADIENT_REVERSAL_SCALE * (5 * progress).tanh())
        simulated_logits, real_logits = self.critic(reversed_features).chunk(2)
        domain_loss = (F.softplus(simulated_logits) + F.softplus(-real_logits)).mean((1, 2, 3)) / 2
        predicted = _subtract_mean(self.network.head(features[: len(phase)]))
        return compute_losses(predicted, _subtract_mean(phase)) + domain_loss


class _DannDataset(InMemoryDataset):
    """A batch is simulated crops, real crops, and the completed fraction of training."""

    def __init__(self, simulated: Tensor, real: Tensor, epoch_count: int) -> None:
        super().__init__([simulated, real[torch.arange(len(simulated)) % len(real)]])
        self.total_draw_count = epoch_count * len(simulated)

    def __getitems__(self, draw_indices: Sequence[int]) -> tuple[Tensor, ...]:
        return *super().__getitems__(draw_indices), torch.tensor(draw_indices[0] / self.total_draw_count)


def unwrap_by_path_integration(phase: Tensor) -> Tensor:
    """Unwrap classically: integrate the wrapped differences down the first column, and along each row."""
    wrapped = phase.numpy() % (2 * math.pi)
    return _subtract_mean(torch.from_numpy(np.unwrap(np.unwrap(wrapped, axis=2), axis=3)))


def _train_unwrapper(config: Config, paths: Sequence[Path], source: str) -> tuple[Unwrapper, Scores]:
    sample_count, seed = config.samples or 1, config.seed
    torch.manual_seed(seed)
    model = Unwrapper(config)
    few_shot_indices = np.random.default_rng(seed).permutation(len(paths))[:FEW_SHOT_SCENE_COUNT]
    few_shot_paths = [paths[index] for index in few_shot_indices.tolist()]

    def sample_training_crops(scene_paths: Sequence[Path]) -> Tensor:
        return sample_crops(scene_paths, is_test=False, crop_count=sample_count, seed=seed)

    dataset_factories = {
        "real": lambda: InMemoryDataset([sample_training_crops(paths)]),
        "few": lambda: InMemoryDataset([sample_training_crops(few_shot_paths)]),
        "simulated": lambda: InMemoryDataset([simulate_phases(sample_count, seed)]),
        "dann": lambda: _DannDataset(
            simulate_phases(sample_count, seed), sample_training_crops(paths), config.epochs or 1
        ),
    }
    first_source = "simulated" if source == "fine-tuned" else source
    scores = fit_model(model, {"train": dataset_factories[first_source]()}, config)
    if source == "fine-tuned":
        fine_tuning_config = Config.from_options(
            vars(config) | {"lr": (config.lr or 0) / 10, "epochs": 1 + (config.epochs or 0) // 5}
        )
        scores = fit_model(model, {"train": dataset_factories["few"]()}, fine_tuning_config, "fine-tuning")
    return model, scores


def run_trial(config: Config, digest: str, source: str = "real") -> Scores:
    """Train an unwrapping network, and measure its error in radians on real test crops.

    Args:
        digest: The digest of the data files. It only distinguishes the trial file names.
        source: The training data: "real" (all scenes), "few" (FEW_SHOT_SCENE_COUNT scenes), "simulated",
            "fine-tuned" ("simulated" and then "few"), or "dann" ("simulated" and unlabeled real crops).
            "none" trains nothing and uses `unwrap_by_path_integration`.
    """
    paths = list_data_files(Path(config.data))
    test_crops = sample_crops(paths, is_test=True, crop_count=TEST_CROP_COUNT, seed=0)
    if source == "none":
        predicted, scores = unwrap_by_path_integration(test_crops), {"parameters": 0}
    else:
        model, scores = _train_unwrapper(config, paths, source)
        with torch.no_grad():
            predicted = torch.cat([model(batch.to(config.device)).cpu() for batch in test_crops.split(64)])
    mse = compute_losses(predicted, _subtract_mean(test_crops))
    return scores | {"RMSE": mse.mean().sqrt().item(), "median RMSE": mse.median().sqrt().item()}
