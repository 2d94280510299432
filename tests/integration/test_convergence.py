"""Training with the fused layers matches training with their float64 references."""

import pytest
import torch
from torch import nn

import sinbasis_kernels as sk
from sinbasis.profiling import baselines

from ..harness.compare import DEVICE, assert_close, randn


def train_model(model, x, y):
    """Run 200 steps of SGD, and yield the loss of each."""
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.8)
    for _ in range(200):
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.slow
def test_training_for_200_steps_matches_reference(backend):
    """The model is smooth, because with a ReLU or max pooling any rounding error makes two runs diverge."""
    if backend == "triton" and DEVICE == "cpu":
        layers = [sk.SinConv2d(1, 2, 3, padding=1, tunable=True), nn.Tanh(), sk.Sonic2d(2, 1, modes=1)]
    else:  # This model would be too slow in the interpreter.
        layers = [sk.SinConv2d(1, 4, 3, padding=1, tunable=True), nn.Tanh(), sk.Sonic2d(4, 4, modes=2)]
        layers += [sk.GlobalFilter2d(4, 6), sk.SinLinear(6, 6, tunable=True), sk.Sonic2d(4, 1, modes=3)]
    model, x = nn.Sequential(*layers).to(DEVICE), randn(1, 1, 6, 6)
    reference_model, y = baselines.make_reference_model(model), (x + x.roll(1, -1)).tanh()
    actual, expected = (
        list(train_model(model, x, y)),
        list(train_model(reference_model, x.double(), y.double())),
    )
    assert expected[-1] < expected[0] / 5
    assert actual == pytest.approx(expected, rel=1e-3)
    for parameter, expected_parameter in zip(model.parameters(), reference_model.parameters(), strict=True):
        assert_close(parameter, expected_parameter, 1e-3)
