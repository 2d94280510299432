"""Trains neuraloperator's FNO on Darcy flow, with its own layer and with SONIC: `python -m bench.darcy DATA`.

DATA is a directory with train_16.npz, test_16.npz and test_32.npz. docs/results.md gives their source.
"""

import functools
import sys
from pathlib import Path

import numpy as np
import torch
from neuralop.layers.spectral_convolution import SpectralConv
from neuralop.models import FNO
from torch import Tensor, nn

from sinbasis_kernels.neuralop import SonicSpectralConv

SPLIT_NAMES = ("train_16", "test_16", "test_32")
CONV_MODULES = {"SpectralConv": SpectralConv, "SONIC": functools.partial(SonicSpectralConv, modes=12)}
EPOCH_COUNT, BATCH_SIZE, PEAK_LR = 30, 32, 8e-3


def read_split(path: Path) -> tuple[Tensor, Tensor]:
    """Return an archive's permeabilities and pressures, each (N, 1, H, W)."""
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x"]).float()[:, None], torch.from_numpy(arrays["y"])[:, None]


def compute_relative_l2(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the mean over the samples of ‖prediction − y‖ / ‖y‖. `x` is 0 or 1."""
    return ((model(2 * x - 1) - y).flatten(1).norm(dim=1) / y.flatten(1).norm(dim=1)).mean()


def train_model(model: nn.Module, x: Tensor, y: Tensor) -> None:
    """Minimize the relative L2 error with AdamW and a one-cycle schedule."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-4)
    step_count = EPOCH_COUNT * -(-len(x) // BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LR, step_count, pct_start=0.1)
    for _ in range(EPOCH_COUNT):
        for indices in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            compute_relative_l2(model, x[indices], y[indices]).backward()
            optimizer.step()
            scheduler.step()


def main(data_directory: Path) -> None:
    training_split, *test_splits = (read_split(data_directory / f"{name}.npz") for name in SPLIT_NAMES)
    for name, conv_module in CONV_MODULES.items():
        torch.manual_seed(0)
        model = FNO((12, 12), in_channels=1, out_channels=1, hidden_channels=24, conv_module=conv_module)
        train_model(model, *training_split)
        real_parameter_count = sum(p.numel() * (1 + p.is_complex()) for p in model.parameters())
        with torch.no_grad():
            errors = [f"{compute_relative_l2(model.eval(), *split):.3f}" for split in test_splits]
        print(f"{name}: {real_parameter_count:,} parameters, relative L2 {' and '.join(errors)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
