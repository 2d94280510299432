"""A call plan gives what the function gives, and a call that differs in any way doesn't use it."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import sinbasis_kernels as sk
from sinbasis_kernels.runtime import call_cache, launch_cache
from sinbasis_kernels.runtime.call_cache import cache_call_plans

from ..harness.compare import DEVICE, deterministic_mode, randn, to_channels_last
from .test_launch_cache import LAYERS, run_forward_and_backward

WARMUP_COUNT = 3  # The second call records the function, and the third its ops' torch implementations.


def warm_up(layer, x):
    for _ in range(WARMUP_COUNT):
        run_forward_and_backward(layer, x)


def assert_equals_first_call(call):
    with deterministic_mode() if DEVICE == "cuda" else contextlib.nullcontext():
        results = call()
        launch_cache.clear_launch_plans()
        torch.testing.assert_close(results, call(), rtol=0, atol=0, check_stride=True)


def make_counted(function, tensor_count=1):
    """Return `function` with call plans, and the list to which each of its real calls appends."""
    calls = []
    return cache_call_plans(tensor_count)(lambda *arguments: calls.append(1) or function(*arguments)), calls


@pytest.mark.parametrize("backend_name", ["auto", "torch"])
@pytest.mark.parametrize("name", LAYERS)
def test_call_plan_takes_new_tensors_and_equals_the_first_call(name, backend_name):
    build, shape = LAYERS[name]
    with sk.backend(backend_name):
        warm_up(build().to(DEVICE), randn(*shape))
        layer, x = build().to(DEVICE), randn(*shape)
        plan_count = call_cache._call_plans.plan_count
        assert plan_count > 0
        assert_equals_first_call(lambda: run_forward_and_backward(copy.deepcopy(layer), x))


@pytest.mark.triton
def test_call_plan_skips_the_checks_and_the_dispatcher():
    layer, x = sk.Sonic2d(3, 2, modes=2, device=DEVICE), randn(2, 3, 6, 5)
    with sk.backend("triton"):
        warm_up(layer, x)
        with (
            mock.patch("sinbasis_kernels.sonic.functional.check_operands") as check_operands,
            mock.patch.object(launch_cache, "run_cached") as run_cached,
        ):
            run_forward_and_backward(layer, x)
    check_operands.assert_not_called()
    run_cached.assert_not_called()


CHANGES = {
    "layout": to_channels_last,
    "dtype": torch.Tensor.bfloat16,
    "batch": lambda x: x[:1],
    "strides": lambda x: x.mT.contiguous().mT,
    "alignment": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "negative flag": torch._neg_view,
}


@pytest.mark.parametrize("change", CHANGES)
def test_call_plan_is_not_used_for_a_changed_input(backend, change):
    layer, x = sk.Sonic2d(2, 2, depthwise=True, device=DEVICE), randn(2, 2, 4, 4)
    warm_up(layer, x)
    assert_equals_first_call(lambda: run_forward_and_backward(layer, CHANGES[change](x)))


@pytest.mark.parametrize("change", ["layout", "strides", "alignment", "negative flag", "implicit zeros"])
def test_backward_plan_is_not_used_for_a_changed_gradient(backend, change):
    layer, x = sk.Sonic2d(2, 2, depthwise=True, device=DEVICE), randn(2, 2, 4, 4).requires_grad_()
    warm_up(layer, x)
    grad = CHANGES.get(change, lambda x: torch._efficientzerotensor(x.shape, device=DEVICE))(randn(*x.shape))
    assert_equals_first_call(lambda: torch.autograd.grad(layer(x), [x, layer.raw_modes], grad))


def test_backward_plan_is_not_used_for_a_parameter_that_was_replaced_after_forward(backend):
    layer, x = sk.Sonic2d(2, 3, modes=2, device=DEVICE), randn(2, 2, 4, 4).requires_grad_()
    warm_up(layer, x)
    expected, y = run_forward_and_backward(layer, x)[1], layer(x)
    layer.out_mix.data = layer.out_mix.data.T.contiguous().T
    torch.testing.assert_close(torch.autograd.grad(y, x, y.detach().cos())[0], expected)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast(DEVICE, torch.bfloat16),
        lambda: torch.autocast(DEVICE, torch.float16),
    ],
)
@pytest.mark.parametrize("name", ["plane", "convolution", "SONIC block"])
def test_call_plan_is_specific_to_grad_mode_and_autocast(name, mode):
    build, shape = LAYERS[name]
    layer, x = build().to(DEVICE), randn(*shape)
    with torch.autocast(DEVICE, torch.bfloat16):
        warm_up(layer, x)
    with mode():
        for _ in range(WARMUP_COUNT):
            layer(x)
        assert_equals_first_call(lambda: layer(x))
        for _ in range(WARMUP_COUNT):
            layer(x)
    assert_equals_first_call(lambda: run_forward_and_backward(layer, x))


def test_call_plan_supports_double_backward_and_in_place_changes_of_its_result():
    layer, x = sk.Sonic1d(2, 2, modes=2, device=DEVICE), randn(1, 2, 5).requires_grad_()
    warm_up(layer, x)

    def compute_penalty_gradient():
        (grad_x,) = torch.autograd.grad(layer(x).mul_(2).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad_x.square().sum(), layer.raw_modes)

    assert_equals_first_call(compute_penalty_gradient)


def test_invalid_arguments_are_refused_after_valid_calls():
    x, weight, bias = randn(2, 5), randn(3, 5), randn(3)
    for _ in range(WARMUP_COUNT):
        sk.sin_linear(x, weight, bias)
    with pytest.raises(ValueError, match=r"bias must have the shape \(3,\)"):
        sk.sin_linear(x, weight, bias[:1])
    with pytest.raises(TypeError, match="bias must be a tensor; got list"):
        sk.sin_linear(x, weight, [1, 2, 3])
    with pytest.raises(ValueError, match="basis must be one of"):
        sk.sin_linear(x, weight, bias, basis="tan")


def test_dispatch_mode_sees_the_op_after_a_call_plan_exists():
    layer, x = sk.Sonic2d(3, 2, modes=2, device=DEVICE), randn(2, 3, 6, 5)
    warm_up(layer, x)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    assert set(map(str, counter.get_flop_counts()["Global"])) == {
        "sinbasis.sonic_conv",
        "sinbasis.sonic_conv_backward",
    }


def test_tensor_subclass_keeps_its_type_after_a_call_plan_exists():
    class Subclass(torch.Tensor):
        pass

    layer, x = sk.Sonic1d(2, 2, modes=2, device=DEVICE), randn(1, 2, 5)
    assert [type(layer(each)) for each in [x] * 3 + [x.as_subclass(Subclass)] * 3][2:] == [
        torch.Tensor,
        *[Subclass] * 3,
    ]


def test_call_plan_keeps_no_tensor_of_the_call():
    layer, x = sk.Sonic2d(3, 2, modes=2, device=DEVICE), randn(2, 3, 6, 5)
    warm_up(layer, x)
    storages = [weakref.ref(each.untyped_storage()) for each in (x, layer.spacing, *layer.parameters())]
    del layer, x
    gc.collect()
    assert call_cache._call_plans.plan_count == 1
    assert not any(storage() is not None for storage in storages)


def test_call_plan_count_is_bounded(monkeypatch):
    monkeypatch.setattr(call_cache._call_plans, "max_plan_count", 3)
    negate, _ = make_counted(torch.neg)
    for length in range(1, 8):
        negate(randn(length)), negate(randn(length))
        assert 0 < sum(map(len, call_cache._call_plans.entries.values())) <= 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.arange(3.0).add_(x.cpu()),
        lambda x: torch.arange(3.0),
    ],
    ids=["item", "branch", "mutated constant", "returned constant"],
)
def test_function_that_a_plan_would_not_repeat_runs_every_time(function):
    cached, calls = make_counted(function)
    for x in randn(5, 4)[:, :3]:
        torch.testing.assert_close(cached(x).clone(), function(x))
    assert len(calls) == 5


def test_mutable_option_is_read_on_every_call():
    scale, _ = make_counted(lambda x, factors: x * factors[0])
    x, factors = randn(2), [1]
    for factor in range(1, 5):
        factors[0] = factor
        assert torch.equal(scale(x, factors), x * factor)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 2)), min_size=8, max_size=24))
def test_call_plan_matches_the_function_for_any_sequence_of_aliased_and_missing_tensors(sequence):
    def combine(x, first, second, factor):
        steps = torch.arange(4, device=x.device) * factor
        return (x if first is None else x - first) * steps + (0 if second is None else second[:])

    (cached, _), x = make_counted(combine, tensor_count=3), randn(4)
    for first_index, second_index, factor in sequence:
        candidates = None, randn(4), randn(4)
        arguments = x, candidates[first_index], candidates[second_index], factor
        assert torch.equal(cached(*arguments), combine(*arguments))
