"""The SONIC block as a module: its children, statistics, saved tensors and argument checks."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sinbasis_kernels as sk
from sinbasis_kernels.runtime import autotune
from sinbasis_kernels.sonic_block import reference

from ..harness.compare import DEVICE, assert_close, deterministic_mode, randn
from .test_values import make_block


def call_children(block, x):
    return (block.norm(block.filter(x)) + block.shortcut(x)).relu()


def test_block_by_default_has_sonicnet_state_dict_keys():
    filter_keys = [f"filter.{name}" for name in ("raw_modes", "in_mix", "out_mix", "spacing")]
    block = sk.SonicBlock3d(12, 12)
    assert list(block.state_dict()) == [*filter_keys, "norm.weight", "norm.bias", "shortcut.weight"]
    assert block.norm.num_groups == 4
    assert torch.equal(block.shortcut.weight, torch.eye(12))


@pytest.mark.parametrize("momentum", [0.3, None])
def test_block_running_statistics_match_batch_norm(backend, momentum):
    block = make_block(1, 3, 5, modes=2, norm="batch", stride=2, bias=True)
    block.norm.momentum = momentum
    unfused = copy.deepcopy(block)
    for is_training in (True, True, False):
        x = randn(3, 3, 11) + 2
        assert_close(block.train(is_training)(x), call_children(unfused.train(is_training), x), 2e-5)
    for actual, expected in zip(block.norm.buffers(), unfused.norm.buffers(), strict=True):
        assert_close(actual.float(), expected.float(), 2e-5)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("options", [{"norm": "batch"}, {"norm": "instance", "stride": 2}], ids=str)
def test_block_in_float64_passes_gradgradcheck(options, is_training):
    block = make_block(1, 2, 2, modes=2, activation="gelu", is_training=is_training, **options).double()
    x = randn(2, 2, 7, dtype=torch.float64).requires_grad_()
    (grad_x,) = torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
    assert_close(grad_x, torch.autograd.grad(reference.sonic_block(block, x).square().sum(), x)[0], 1e-10)
    assert torch.autograd.gradgradcheck(block, x, fast_mode=True)


@pytest.mark.parametrize("child", ["filter", "norm", "shortcut"])
def test_block_with_hook_on_child_calls_it_and_keeps_autocast_dtype(child):
    block, x, outputs = make_block(2, 3, 4, modes=2, stride=2), randn(2, 3, 7, 8), []
    expected = block(x)
    block.get_submodule(child).register_forward_hook(lambda module, args, y: outputs.append(y))
    assert_close(block(x), expected, 2e-5)
    assert [y.shape for y in outputs] == [expected.shape]
    assert sk.explain(block, x).steps[0].reason == "a child module has a hook"
    with torch.autocast(DEVICE, torch.bfloat16):
        assert block(x).dtype == torch.bfloat16
    assert block(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "child"),
    [
        ("norm", nn.Identity()),
        ("norm", nn.GroupNorm(2, 4, affine=False)),
        ("norm", nn.InstanceNorm2d(4, affine=True, track_running_stats=True).eval()),
        ("filter", nn.Conv2d(3, 4, 3, padding=1)),
        ("shortcut", nn.Conv2d(3, 4, 1)),
    ],
    ids=str,
)
def test_block_with_replaced_child_calls_it(name, child):
    block, x = sk.SonicBlock2d(3, 4, modes=2), randn(2, 3, 7, 8)
    block.set_submodule(name, child)
    assert torch.equal(block.to(DEVICE)(x), call_children(block, x))


@pytest.mark.triton
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"norm": "instance", "bias": True}, torch.bfloat16),
        ({"norm": "batch", "activation": "gelu"}, torch.float32),
        ({"norm": "batch", "is_training": False, "shortcut": None}, torch.float16),
    ],
    ids=str,
)
def test_block_kernels_pass_the_validation_of_auto(monkeypatch, options, dtype):
    """Validation gives each stage random saved tensors, which need not be consistent with each other."""
    monkeypatch.setattr(autotune, "is_on_gpu", lambda x: True)
    monkeypatch.setattr(autotune, "_selections_by_call", {})
    monkeypatch.setattr(autotune, "_selections_by_bucket", {})
    x = randn(2, 5, 8, 12, dtype=dtype).requires_grad_()
    with deterministic_mode():  # It selects the first valid kernel.
        steps = sk.explain(make_block(2, 5, 12, modes=3, **options), x).steps
    assert [step for step in steps if step.route == "torch"] == []


@pytest.mark.triton
def test_block_modeled_bytes_are_within_the_documented_formula():
    block, x = make_block(2, 16, 16, modes=4), randn(1, 16, 64, 64, dtype=torch.bfloat16).requires_grad_()
    with sk.backend("triton"):
        assert sk.explain(block, x).moved / x.nbytes == pytest.approx(8.25 + 12 * 4 / 16, rel=0.01)


def test_block_under_compile_updates_running_statistics():
    torch.compiler.reset()
    block, x = make_block(2, 3, 4, modes=2, norm="batch", stride=2), randn(2, 3, 7, 8).requires_grad_()
    twin = copy.deepcopy(block)
    outputs = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)(x), twin(x)
    assert_close(*outputs, 1e-6)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs), 1e-6)
    assert_close(block.norm.running_var, twin.norm.running_var, 1e-6)


def test_block_depthwise_matches_reference():
    block, x = make_block(2, 4, 4, depthwise=True), randn(2, 4, 7, 8)
    assert_close(block(x), reference.sonic_block(block, x), 2e-5)


def test_block_saves_input_mode_planes_and_one_bit_per_output():
    block, x, saved_sizes = sk.SonicBlock2d(32, 32, modes=8), torch.randn(2, 32, 64, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_sizes.append(t.nbytes), lambda _: None):
        y = block(x)
    plane_bytes = x.nbytes // 32
    activation_sizes = [size for size in saved_sizes if size > block.shortcut.weight.nbytes]
    assert sorted(activation_sizes) == [y.numel() // 8, 8 * plane_bytes, 8 * plane_bytes, x.nbytes]


@pytest.mark.parametrize("norm", ["group", "instance", "batch"])
def test_block_on_empty_batch_gives_empty_output(norm):
    block = sk.SonicBlock2d(3, 4, modes=2, norm=norm, stride=2)
    assert block(torch.zeros(0, 3, 5, 6)).shape == (0, 4, 3, 3)
    assert all(buffer.isfinite().all() for buffer in block.buffers())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter warns about NaN.
def test_block_with_nan_in_one_sample_keeps_it_there(backend):
    block, x = make_block(1, 3, 4, modes=2), randn(2, 3, 9)
    expected = block(x)
    x[0, 0, 0] = torch.nan
    y = block(x)
    assert y[0].isnan().all()
    assert torch.equal(y[1], expected[1])


@pytest.mark.parametrize(("log_damping", "dropout"), [(100, 0), (-100, 0), (0, 1)])
def test_block_with_degenerate_modes_on_constant_input_is_finite(backend, log_damping, dropout):
    block = make_block(1, 2, 2, modes=2, dropout=dropout)
    block.filter.raw_modes.data[:, 2], block.filter.raw_modes.data[:, 4] = log_damping, 0
    y = block(torch.ones(1, 2, 8, device=DEVICE))
    assert all(t.isfinite().all() for t in (y, *torch.autograd.grad(y.sum(), list(block.parameters()))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "layer"}, "norm must be one of group, instance, batch; got 'layer'"),
        ({"activation": "tanh"}, "activation must be one of relu, leaky_relu, gelu, None; got 'tanh'"),
        ({"shortcut": "conv"}, "shortcut must be one of linear, identity, None; got 'conv'"),
        ({"shortcut": "identity"}, "requires out_channels to equal in_channels, 3; got 4"),
        ({"num_groups": 3}, "num_groups must divide out_channels, 4; got 3"),
        ({"num_groups": 0}, "num_groups must be an integer of at least 1; got 0"),
        ({"num_groups": 2, "norm": "batch"}, "num_groups must be None with norm='batch'; got 2"),
    ],
    ids=str,
)
def test_block_with_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        sk.SonicBlock2d(3, 4, **options)


@pytest.mark.parametrize(
    ("shape", "spacing", "message"),
    [
        ((2, 5, 4, 4), None, "x must have 3 channels; got 5"),
        ((4, 4), None, "x must have 4 axes"),
        ((2, 3, 4, 4), 0.0, "spacing must be a positive, finite number"),
        ((1, 3, 1, 1), None, "more than one output per channel for batch statistics"),
    ],
    ids=str,
)
def test_block_with_invalid_input_raises(shape, spacing, message):
    with pytest.raises(ValueError, match=message):
        sk.SonicBlock2d(3, 4, norm="batch")(torch.zeros(shape), spacing)


def run_sync_norm_rank(rank, store_path):
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
    torch.manual_seed(0)
    block = make_block(3, 3, 4, modes=2, norm="batch", stride=(1, 1, 2), bias=True).cpu()
    x, grad_y = torch.randn(3, 3, 4, 5, 6) + 2, torch.randn(3, 4, 4, 5, 3)
    initial_block = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block))
    expected = block(x)
    expected_grads = torch.autograd.grad(expected, list(block.parameters()), grad_y)
    # The ranks have different batch sizes. Then one has a hook, and then it has no samples.
    for first_count, has_hook in ((1, False), (1, True), (0, False)):
        synced, samples = copy.deepcopy(initial_block), slice(first_count, 3) if rank else slice(first_count)
        if has_hook and rank == 0:
            synced.norm.register_forward_hook(lambda *_: None)
        y = synced(x[samples])
        y.backward(grad_y[samples])
        assert_close(y, expected[samples], 2e-5)
        assert_close(synced.norm.running_var, block.norm.running_var, 2e-5)
        grads = torch.cat([parameter.grad.flatten() for parameter in synced.parameters()])
        dist.all_reduce(grads)
        assert_close(grads, torch.cat([grad.flatten() for grad in expected_grads]), 2e-4)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down.


@pytest.mark.slow
def test_block_with_sync_batch_norm_on_two_ranks_matches_single_process(tmp_path):
    torch.multiprocessing.spawn(run_sync_norm_rank, (tmp_path / "store",), nprocs=2)


def test_block_on_a_small_cpu_input_calls_its_children(monkeypatch):
    block, x = sk.SonicBlock2d(3, 4, modes=2), torch.randn(2, 3, 5, 6)
    fused = block(x)
    monkeypatch.setattr("sinbasis_kernels.sonic_block.layers.MIN_FUSED_CPU_ELEMENTS", x.numel() + 1)
    assert "fits the CPU's cache" in sk.explain(block, x).steps[0].reason
    torch.testing.assert_close(block(x), fused, rtol=1e-4, atol=1e-4)
