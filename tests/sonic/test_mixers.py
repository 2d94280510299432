"""The channel mixers alone, at channel counts that select each launch configuration."""

import pytest
import torch

from sinbasis_kernels.sonic.stages import OUT_MIX, OUT_MIX_BACKWARD
from sinbasis_kernels.utils.precision import Tf32

from ..harness.compare import (
    TOLERANCES,
    assert_close,
    deterministic_mode,
    each_dtype,
    randn,
    to_channels_last,
)

CHANNEL_COUNTS = [
    (16, 32),
    (32, 16),
    (64, 64),
    (100, 20),
    (20, 100),
    (128, 32),
    (32, 128),
    (64, 256),
    (256, 64),
    (1, 1),
]


@each_dtype
@pytest.mark.parametrize(("in_channels", "out_channels"), CHANNEL_COUNTS)
@pytest.mark.parametrize(
    ("size", "channels_last"),
    [((7, 7), (False, False)), ((12, 8), (True, False)), ((2, 5, 6), (False, True))],
    ids=["odd", "from channels-last", "to channels-last"],
)
def test_mixer_in_each_layout_matches_reference(
    backend, size, channels_last, in_channels, out_channels, dtype
):
    x, grad_y = randn(3, in_channels, *size, dtype=dtype), randn(3, out_channels, *size, dtype=dtype)
    x, grad_y = (
        to_channels_last(t) if is_channels_last else t
        for t, is_channels_last in zip((x, grad_y), channels_last, strict=True)
    )
    mixer, bias = randn(out_channels, in_channels), randn(out_channels)
    with deterministic_mode():
        y = OUT_MIX(backend, x, mixer, bias, channels_last, Tf32.OFF)
        grads = OUT_MIX_BACKWARD(backend, grad_y, x, mixer, bias, channels_last, Tf32.OFF, True)
    x64, mixer64, bias64 = (t.double().requires_grad_() for t in (x, mixer, bias))
    expected = (x64.movedim(1, -1) @ mixer64.T + bias64).movedim(-1, 1)
    expected_grads = torch.autograd.grad(expected, (x64, mixer64, bias64), grad_y.double())
    assert_close(y, expected, TOLERANCES[dtype][0])
    for actual_grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_close(actual_grad, expected_grad, TOLERANCES[dtype][1])


def test_mixer_on_plane_with_many_chunks_matches_reference(backend):
    x, grad_y = (randn(1, 3, 40, 32, dtype=torch.float16) for _ in range(2))
    mixer, channels_last = randn(3, 3), (False, False)
    y = OUT_MIX(backend, x, mixer, None, channels_last, Tf32.OFF)
    grad_x, grad_mixer, grad_bias = OUT_MIX_BACKWARD(
        backend, grad_y, x, mixer, None, channels_last, Tf32.OFF, False
    )
    assert_close(y, torch.einsum("oi,nihw->nohw", mixer.double(), x.double()), 2e-3)
    assert_close(grad_mixer, torch.einsum("nohw,nihw->oi", grad_y.double(), x.double()), 1e-5)
    assert grad_x is None
    assert grad_bias is None
