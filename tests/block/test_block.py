"""`SinConvBlock2d` against the equivalent sequence of four `torch.nn` modules."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sinbasis_kernels as sk
from sinbasis.profiling import baselines
from sinbasis_kernels.utils.layout import get_memory_format

from ..harness.compare import (
    DEVICE,
    DTYPES,
    TOLERANCES,
    assert_close,
    assert_layer_matches,
    each_dtype,
    randn,
    to_channels_last,
)

# Each entry is the shape of x, out_channels, and the block's options.
# With a small fan-in, the pooling operator also computes the convolution.
CASES = {
    "small fan-in": ((3, 1, 16, 20), 32, {}),
    "small fan-in, with a pooling remainder": ((2, 3, 11, 9), 40, {"pool": (3, 2), "tunable": True}),
    "small fan-in, with a pool size of 1": ((2, 1, 5, 6), 4, {"pool": 1, "kernel_size": 5, "basis": "cos"}),
    "large fan-in": ((2, 32, 8, 8), 70, {}),
    "large fan-in, with a pooling remainder": ((5, 5, 13, 11), 6, {"pool": (2, 4), "tunable": True}),
    "even kernel": ((2, 1, 8, 9), 5, {"kernel_size": (2, 4)}),
}
each_fan_in = pytest.mark.parametrize("in_channels", [1, 4], ids=["small fan-in", "large fan-in"])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def make_block(in_channels, out_channels, **options):
    """Return a block whose norm has weights of both signs, and non-default running statistics."""
    block = sk.SinConvBlock2d(in_channels, out_channels, **options, device=DEVICE)
    norm = block.norm
    norm.weight.data.uniform_(0.5, 1.5)[::2] *= -1
    for tensor, low, high in (
        (norm.bias, -0.5, 0.5),
        (norm.running_mean, -0.2, 0.2),
        (norm.running_var, 0.2, 1),
    ):
        tensor.data.uniform_(low, high)
    return block


def make_unfused_baseline(block):
    """Return a float64 copy of `block` as an `nn.Sequential` of `torch.nn` modules."""
    baseline = copy.deepcopy(block).double()
    sk.fold(baseline)
    assert [type(module) for module in baseline] == [nn.Conv2d, type(block.norm), nn.ReLU, nn.MaxPool2d]
    return baseline


def assert_case_matches(shape, out_channels, options, dtype, training=True, channels_last=False):
    block, x = make_block(shape[1], out_channels, **options).train(training), randn(*shape, dtype=dtype)
    block.to(
        torch.promote_types(dtype, torch.float32),
        memory_format=get_memory_format(4, channels_last and shape[1] == 1),
    )
    if block.conv.tunable:  # With a small eps, the norm cancels the amplitude, whose gradient is near 0.
        block.norm.eps = 0.5
    y = assert_layer_matches(
        block, to_channels_last(x) if channels_last else x, baselines.get_tie_free_mask(block, x, dtype)
    )
    assert y.dtype == dtype
    assert (y.movedim(1, -1) if channels_last else y).is_contiguous()


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_block_in_training_matches_reference(backend, name, dtype):
    assert_case_matches(*CASES[name], dtype)


@pytest.mark.parametrize("name", CASES)
def test_block_in_evaluation_on_channels_last_matches_reference(backend, name):
    assert_case_matches(*CASES[name], torch.float32, training=False, channels_last=True)


@settings(max_examples=10)
@given(
    shape=st.tuples(st.integers(2, 3), st.integers(1, 5), st.integers(6, 14), st.integers(6, 14)),
    out_channels=st.integers(3, 40),
    pool=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    dtype=st.sampled_from(DTYPES),
    training=st.booleans(),
    channels_last=st.booleans(),
)
def test_block_on_random_cases_matches_reference(
    backend, shape, out_channels, pool, dtype, training, channels_last
):
    torch.manual_seed(0)
    assert_case_matches(shape, out_channels, {"pool": pool}, dtype, training, channels_last)


@each_fan_in
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_block_with_chunked_batch_matches_reference(monkeypatch, in_channels, dtype):
    monkeypatch.setattr("sinbasis_kernels.block.torch_impl._CPU_CHUNK_ELEMENTS", 200)
    with sk.backend("torch"):
        assert_case_matches((5, in_channels, 5, 6), 3, {}, dtype)


@each_fan_in
@pytest.mark.parametrize(
    "norm_options", [{}, {"momentum": None}, {"track_running_stats": False, "eps": 0.1}], ids=str
)
def test_block_after_training_steps_has_baseline_running_statistics(backend, in_channels, norm_options):
    block = make_block(in_channels, 3)
    block.norm = nn.BatchNorm2d(3, **norm_options, device=DEVICE)
    baseline = make_unfused_baseline(block)
    for step in range(3):
        x = randn(2, in_channels, 5, 7) + step
        assert_close(block(x), baseline(x.double()), 2e-5)
    for actual, expected in zip(block.buffers(), baseline.buffers(), strict=True):
        assert_close(actual, expected, 2e-5)
    assert_close(block.eval()(x), baseline.eval()(x.double()), 2e-5)


@pytest.mark.parametrize("in_channels", [1, 40], ids=["small fan-in", "large fan-in"])
def test_block_with_large_mean_has_accurate_statistics(backend, in_channels):
    """The input is integers, which the convolution copies exactly. Its mean is 10,000 standard deviations."""
    block = sk.SinConvBlock2d(in_channels, 2, 1, basis="identity", device=DEVICE)
    block.conv.raw_weight.data.zero_()[:, 0] = 1
    block.norm.momentum = 1
    x, baseline = randn(9, in_channels, 30, 30).round() + 10000, make_unfused_baseline(block)
    assert_close(block(x), baseline(x.double()), 1e-3)  # float32 rounds the mean by up to 5e-4.
    assert_close(block.norm.running_var, baseline.norm.running_var, 2e-5)
    assert_close(block.norm.running_mean, baseline.norm.running_mean, 2e-7)


@each_fan_in
def test_block_with_pooling_ties_selects_first_element(backend, in_channels):
    """Zero input makes all elements of a pooling window equal, as does a norm weight of zero."""
    block, x = make_block(in_channels, 4), randn(2, in_channels, 8, 8)
    x[:, :, :5] = 0
    block.norm.weight.data[1], block.norm.bias.data[:] = 0, 1
    assert_layer_matches(block, x)


@each_fan_in
def test_block_in_evaluation_with_nan_propagates_it_like_baseline(backend, in_channels):
    block, x = make_block(in_channels, 4).eval(), randn(2, in_channels, 8, 8)
    x[0, 0, 4, 4] = torch.nan
    y = block(x)
    assert y[0].isnan().any()
    assert torch.equal(y.isnan(), make_unfused_baseline(block)(x.double()).isnan())


@each_fan_in
def test_block_in_float64_passes_gradcheck_and_gradgradcheck(in_channels):
    block, x = (
        make_block(in_channels, 2).double(),
        randn(2, in_channels, 4, 5, dtype=torch.float64).requires_grad_(),
    )
    with sk.backend("torch"):
        assert torch.autograd.gradcheck(block, x, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(block, x, fast_mode=True, nondet_tol=1e-12)


@each_fan_in
@torch._dynamo.config.patch(error_on_recompile=True)
def test_block_under_compile_matches_baseline_without_recompiling(backend, in_channels):
    torch.compiler.reset()
    block = make_block(in_channels, 3)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    baseline = make_unfused_baseline(block)
    for shape in [(5, in_channels, 6, 7), (3, in_channels, 9, 10)]:
        x = randn(*shape).requires_grad_()
        results = compiled(x), baseline(x.double())
        assert_close(*results, 2e-5)
        assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), 2e-4)
    assert_close(block.norm.running_var, baseline.norm.running_var, 2e-5)


def test_block_with_small_fan_in_does_not_save_convolution_output(backend):
    block, saved_sizes = make_block(1, 8), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        block(randn(2, 1, 8, 8))
    assert max(saved_sizes) == 2 * 8 * 4 * 4


def test_block_with_hooked_or_replaced_child_calls_children(backend):
    block, x, hooked_shapes = make_block(1, 4), randn(2, 1, 7, 7), []
    with block.conv.register_forward_hook(lambda module, args, y: hooked_shapes.append(y.shape)):
        block(x)
    assert hooked_shapes == [(2, 4, 7, 7)]
    for name, child in {
        "pool": nn.MaxPool2d(2, ceil_mode=True),
        "norm": nn.GroupNorm(2, 4),
        "relu": nn.GELU(),
    }.items():
        modified_block = copy.deepcopy(block)
        setattr(modified_block, name, child.to(DEVICE))
        assert torch.equal(modified_block(x), nn.Sequential(*modified_block.children())(x))


@each_fan_in
def test_block_with_zero_norm_weight_has_zero_gradients(backend, in_channels):
    block = sk.SinConvBlock2d(in_channels, 3, device=DEVICE)
    nn.init.zeros_(block.norm.weight)
    block(randn(2, in_channels, 4, 4)).sum().backward()
    assert not any(parameter.grad.any() for parameter in block.parameters())


def test_block_with_invalid_input_raises_with_cause(backend):
    for shape, message in {
        (2, 3, 4, 4): "x must have 1 channels; got 3",
        (2, 1, 1, 4): r"at least as large as the pooling window, \(2, 2\)",
    }.items():
        with pytest.raises(ValueError, match=message):
            make_block(1, 4)(randn(*shape))
    with pytest.raises(ValueError, match="more than one value per channel"):
        make_block(1, 4, pool=1)(randn(1, 1, 1, 1))


def run_sync_batch_norm_rank(rank, store_path):
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
    # Each case is in_channels, the batch size on rank 0, and the child that has a hook on rank 0.
    cases = (1, 1, None), (4, 3, None), (1, 0, None), (1, 1, "conv"), (4, 3, "norm"), (1, 0, "norm")
    for in_channels, split_index, hooked_child in cases:
        torch.manual_seed(0)
        local_block, x, grad_y = (
            make_block(in_channels, 3),
            randn(4, in_channels, 6, 6) + 2,
            randn(4, 3, 3, 3),
        )
        block = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(local_block))
        rank_slice = (slice(split_index), slice(split_index, 4))[rank]
        hook = mock.Mock(return_value=None)
        if is_hooked := hooked_child is not None and rank == 0:
            getattr(block, hooked_child).register_forward_hook(hook)
        baseline = baselines.make_reference_model(local_block)
        x_reference, x_local = x.double().requires_grad_(), x[rank_slice].requires_grad_()
        y, y_reference = block(x_local), baseline(x_reference)
        assert hook.call_count == is_hooked
        y.backward(grad_y[rank_slice])
        y_reference.backward(grad_y.double())
        assert_close(y, y_reference[rank_slice], TOLERANCES[torch.float32][0])
        assert_close(x_local.grad, x_reference.grad[rank_slice], 2e-4)
        for actual, expected in zip(block.parameters(), baseline.parameters(), strict=True):
            dist.all_reduce(actual.grad)
            assert_close(actual.grad, expected.grad, 2e-4)
        for actual, expected in zip(block.buffers(), baseline.buffers(), strict=True):
            assert_close(actual, expected, 2e-5)
    dist.destroy_process_group()


def test_block_with_sync_batch_norm_on_uneven_or_hooked_ranks_matches_reference(tmp_path):
    torch.multiprocessing.spawn(run_sync_batch_norm_rank, (tmp_path / "store",), nprocs=2)
