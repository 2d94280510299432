"""The SONIC block's outputs and gradients match the float64 reference."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinbasis_kernels as sk
from sinbasis_kernels.sonic_block import reference, torch_impl
from sinbasis_kernels.utils.precision import compute_relative_error

from ..harness.compare import (
    DEVICE,
    TOLERANCES,
    assert_close,
    deterministic_mode,
    each_dtype,
    randn,
    to_channels_last,
)


def make_block(rank, *channel_counts, is_training=True, **options):
    """Return a block whose norm, shortcut and bias have random values instead of their initial ones."""
    block = getattr(sk, f"SonicBlock{rank}d")(*channel_counts, **options).train(is_training)
    with torch.no_grad():
        for name, tensor in block.state_dict().items():
            if name in ("norm.weight", "norm.running_var"):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith(("bias", "running_mean")):
                tensor.normal_(std=0.5)
            elif name == "shortcut.weight":
                tensor.normal_(std=tensor.shape[1] ** -0.5)
        block.norm.weight[::3] *= -1
    return block.to(DEVICE)


def assert_block_matches(block, x, spacing=None):
    """Compare the output and every gradient with the reference, away from the activation's kink."""
    output_tolerance, gradient_tolerance = TOLERANCES[x.dtype]
    exact_block, linear_block = copy.deepcopy(block).double(), copy.deepcopy(block)
    x, exact_x = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    expected = reference.sonic_block(exact_block, exact_x, spacing)
    linear_block.activation = None
    preactivation = reference.sonic_block(linear_block, x, spacing).detach()
    is_tie_free = preactivation.abs() > 4 * output_tolerance * preactivation.square().mean().sqrt()
    grad_y = randn(*expected.shape, dtype=x.dtype) * is_tie_free
    extra_leaves = {"spacing": spacing} if getattr(spacing, "requires_grad", False) else {}
    leaves = {"x": x, **dict(block.named_parameters()), **extra_leaves}
    with deterministic_mode():
        y = block(x, spacing)
        grads = torch.autograd.grad(y, list(leaves.values()), grad_y)
    exact_leaves = [exact_x, *exact_block.parameters(), *extra_leaves.values()]
    assert y.dtype == x.dtype
    assert_close(y, expected, output_tolerance)
    for name, grad, expected_grad in zip(
        leaves, grads, torch.autograd.grad(expected, exact_leaves, grad_y.double()), strict=True
    ):
        if expected_grad.norm() < 1e-9:  # The norm cancels the parameter.
            assert grad.norm() < gradient_tolerance * grad_y.norm(), name
        else:
            assert_close(grad, expected_grad, gradient_tolerance, f"the gradient of {name}")
    return y


# Each case is the input's shape, C_out and the block's options.
CASES = {
    "default": ((2, 5, 9, 12), 16, {"modes": 3}),
    "signal with instance norm": ((3, 4, 37), 4, {"modes": 3, "norm": "instance", "shortcut": "identity"}),
    "volume with batch norm": (
        (2, 3, 4, 5, 6),
        10,
        {"modes": 2, "norm": "batch", "activation": "leaky_relu"},
    ),
    "running statistics": (
        (2, 3, 6, 7),
        5,
        {"modes": 2, "norm": "batch", "is_training": False, "bias": True},
    ),
    "GELU and a bias": ((2, 3, 8, 5), 6, {"modes": 2, "num_groups": 2, "activation": "gelu", "bias": True}),
    "no activation or shortcut": ((2, 3, 7, 5), 6, {"modes": 2, "activation": None, "shortcut": None}),
    "stride and zero padding": ((2, 3, 7, 8), 4, {"modes": 2, "stride": (2, 3), "boundary": "zeros"}),
    "strided identity": ((2, 4, 9, 6), 4, {"modes": 2, "stride": 2, "shortcut": "identity"}),
    "more modes than channels": ((2, 1, 6, 8), 9, {"modes": 4, "diffusion": False}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_block_in_float32_matches_reference(backend, case):
    shape, out_channels, options = case
    assert_block_matches(make_block(len(shape) - 2, shape[1], out_channels, **options), randn(*shape).relu())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_block_in_float64_and_small_chunks_matches_reference(monkeypatch, case):
    monkeypatch.setattr(torch_impl, "_CPU_CHUNK_ELEMENTS", 100)
    shape, out_channels, options = case
    block = make_block(len(shape) - 2, shape[1], out_channels, **options).double()
    x = randn(*shape, dtype=torch.float64) + 3
    assert_block_matches(block, x)
    assert_block_matches(block, to_channels_last(x))


@each_dtype
def test_block_on_channels_last_with_per_sample_spacing_matches_reference(backend, dtype):
    x, spacing = to_channels_last(randn(2, 5, 7, 13, dtype=dtype)), 0.5 + torch.rand(2, 2).to(DEVICE)
    y = assert_block_matches(make_block(2, 5, 12, modes=3), x, spacing.requires_grad_())
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "mode_count", "shortcut"),
    [
        (100, 100, 20, "identity"),
        (70, 136, 5, "linear"),
        pytest.param(32, 64, 16, "linear", marks=pytest.mark.slow),
        pytest.param(128, 128, 68, "linear", marks=pytest.mark.slow),
    ],
)
def test_block_wider_than_a_tile_matches_reference(backend, in_channels, out_channels, mode_count, shortcut):
    block = make_block(1, in_channels, out_channels, modes=mode_count, shortcut=shortcut)
    assert_block_matches(block, randn(1, in_channels, 70, dtype=torch.float16) + 2)


@each_dtype
@pytest.mark.parametrize("norm", ["instance", "batch"])
def test_block_at_a_mean_of_100_deviations_matches_reference(backend, norm, dtype):
    """No shortcut, and no difference between channels, hides the error of the variation."""
    block = make_block(2, 4, 6, modes=3, norm=norm, shortcut=None)
    assert_block_matches(block, (randn(2, 4, 12, 10) + 100).to(dtype))


def make_cancelling_block(fraction):
    """Return a block whose channels have `fraction` of the modes' deviation. A variance squares that."""
    block = make_block(2, 4, 6, modes=2, norm="instance", activation=None, shortcut=None)
    with torch.no_grad():
        layer = block.filter
        layer.raw_modes[1] = layer.raw_modes[0]
        layer.in_mix[1] = layer.in_mix[0] + fraction * layer.in_mix[0].roll(1) * randn(4).sign()
        layer.out_mix[:, 1] = -layer.out_mix[:, 0]
    return block


def test_block_in_float32_with_cancelling_modes_matches_reference(backend):
    """The fractions are about the smallest at which each backend's SONIC layer meets its own bound."""
    assert_block_matches(make_cancelling_block(0.04 if backend == "torch" else 0.3), randn(2, 4, 16, 20))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_block_in_half_precision_with_cancelling_modes_is_as_precise_as_its_children(backend, dtype):
    """Cancellation amplifies the rounding error of the mode planes, which both forms store."""
    block, x = make_cancelling_block(0.04), randn(2, 4, 16, 20, dtype=dtype)
    expected = reference.sonic_block(block, x)
    assert_close(
        block(x), expected, 1.2 * compute_relative_error(block.norm(block.filter(x).float()), expected)
    )


@pytest.mark.parametrize("deviation", [1e-2, 1e3])
def test_block_in_float16_at_extreme_scales_matches_reference(backend, deviation):
    block = make_block(2, 4, 8, modes=2, num_groups=2, shortcut=None)
    assert_block_matches(block, (deviation * randn(1, 4, 8, 8)).half())


@settings(max_examples=25)
@given(
    size=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    channel_counts=st.tuples(st.integers(2, 20), st.integers(1, 20)),
    channels_last=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "modes": st.integers(2, 6),
            "norm": st.sampled_from(["group", "instance", "batch"]),
            "activation": st.sampled_from(["relu", "leaky_relu", "gelu", None]),
            "shortcut": st.sampled_from(["linear", None]),
            "stride": st.integers(1, 2),
            "boundary": st.sampled_from(["circular", "zeros"]),
            "bias": st.booleans(),
            "is_training": st.booleans(),
        }
    ),
)
def test_block_with_random_options_matches_reference(size, channel_counts, channels_last, options):
    size[0] += 8
    block = make_block(len(size), *channel_counts, **options).double()
    x = randn(2, channel_counts[0], *size, dtype=torch.float64) + 2
    assert_block_matches(block, to_channels_last(x) if channels_last else x)
