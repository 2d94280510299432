"""The sine convolution layers against their `torch.nn` base classes, and their read-only weight."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import sinbasis_kernels as sk

from ..harness.compare import DEVICE, assert_close, randn

# Each entry is the rank, and the positional and keyword arguments of the layer.
LAYER_ARGUMENTS = [
    (1, (4, 6, 5, 2, 2), {}),
    (1, (4, 6, 4), {"padding": "same", "padding_mode": "circular"}),
    (2, (4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2, False, "reflect"), {}),
    (2, (4, 6, (2, 3)), {"padding": "same", "padding_mode": "replicate"}),
    (2, (4, 6, 3), {"padding": "valid"}),
    (3, (4, 4, 3), {"padding": 1, "groups": 4}),
]


@pytest.mark.parametrize("basis", ["sin", "cos", "identity"])
@pytest.mark.parametrize(("rank", "args", "kwargs"), LAYER_ARGUMENTS)
def test_sin_conv_layer_with_same_seed_matches_base_class(backend, rank, args, kwargs, basis):
    base_class = getattr(nn, f"Conv{rank}d")
    base_layer = base_class(*args, **kwargs).to(DEVICE)
    torch.manual_seed(0)
    layer = getattr(sk, f"SinConv{rank}d")(*args, **kwargs, tunable=basis == "cos", basis=basis).to(DEVICE)
    x = randn(2, 4, *[7] * rank)
    assert isinstance(layer, base_class)
    assert_close(layer.weight, base_layer.weight, 2e-6)
    assert_close(layer(x), base_layer(x), 2e-5)


def test_reset_parameters_with_same_seed_restores_initial_state():
    layer = sk.SinConv2d(2, 3, 3, tunable=True)
    initial_state = copy.deepcopy(layer.state_dict())
    for parameter in layer.parameters():
        parameter.data += 1
    torch.manual_seed(0)
    layer.reset_parameters()
    assert all(torch.equal(initial_state[name], value) for name, value in layer.state_dict().items())


def test_weight_when_read_returns_differentiable_effective_weight():
    layer = sk.SinConv1d(2, 3, 3, tunable=True)
    layer.amplitude.data.fill_(2)
    assert torch.equal(layer.weight, 2 * layer.raw_weight.sin())
    layer.weight.sum().backward()
    assert torch.allclose(layer.raw_weight.grad, 2 * layer.raw_weight.cos())
    weight = layer.weight.detach()
    for weight_copy in (
        weight.clone(),
        weight * 1,
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
    ):
        assert type(weight_copy) is torch.Tensor
        assert torch.equal(weight_copy, weight)


def test_load_state_dict_with_base_class_checkpoint_raises():
    with pytest.raises(RuntimeError, match=r'Missing key.*"raw_weight"'):
        sk.SinConv2d(2, 3, 3).load_state_dict(nn.Conv2d(2, 3, 3).state_dict())


WRITE_STATEMENTS = [
    "nn.init.zeros_(layer.weight)",
    "nn.init.kaiming_normal_(layer.weight)",
    "nn.init.trunc_normal_(layer.weight)",
    "layer.weight.data.normal_()",
    "layer.weight.data *= 2",
    "layer.weight.data = torch.zeros(3, 2, 3, 3)",
    "layer.weight[0] = 0",
    "layer.weight[0].detach().fill_(0)",
    "torch.zeros(3, 2, 3, 3, out=layer.weight.data)",
    "torch._foreach_zero_([layer.weight])",
    "layer.weight.requires_grad = False",
    "layer.weight = nn.Parameter(torch.zeros(3, 2, 3, 3))",
    "nn.utils.fuse_conv_bn_eval(layer.eval(), nn.BatchNorm2d(3).eval())",
    "prune.l1_unstructured(layer, 'weight', 0.5)",
    "nn.utils.parametrizations.weight_norm(layer)",
]


@pytest.mark.parametrize("statement", WRITE_STATEMENTS)
@pytest.mark.parametrize("basis", ["sin", "identity"])
def test_weight_when_written_raises_and_preserves_state(statement, basis):
    layer = sk.SinConv2d(2, 3, 3, basis=basis)
    initial_state = copy.deepcopy(layer.state_dict())
    with pytest.raises((RuntimeError, ValueError), match=r"fold the layer first|does not have a parameter"):
        exec(statement, {"layer": layer, "nn": nn, "torch": torch, "prune": prune})
    assert layer.state_dict().keys() == initial_state.keys()
    assert torch.equal(layer.raw_weight, initial_state["raw_weight"])


def call_sin_conv(x_shape=(2, 4, 5, 5), weight_shape=(6, 4, 3, 3), **options):
    return sk.sin_conv(torch.randn(x_shape), torch.randn(weight_shape), **options)


ERROR_CASES = [
    (lambda: call_sin_conv(x_shape=(2, 3, 5, 5)), "x must have 4 channels; got 3"),
    (lambda: call_sin_conv(x_shape=(2, 4, 5, 5, 5)), "x must have 4 axes"),
    (lambda: call_sin_conv(x_shape=(2, 4, 2, 5)), r"at least as large as the kernel, \(3, 3\)"),
    (lambda: call_sin_conv(weight_shape=(6, 4)), "weight must have 3, 4 or 5 axes"),
    (lambda: call_sin_conv(amplitude=torch.ones(5)), r"amplitude must have the shape \(6,\).* got \(5,\)"),
    (lambda: call_sin_conv(phase=0.5), "phase must be a tensor; got float"),
    (lambda: call_sin_conv(groups=4), "groups must divide the 6 output channels; got 4"),
    (lambda: call_sin_conv(padding=-1), "padding must be an integer of at least 0; got -1"),
    (lambda: call_sin_conv(padding="full"), "padding must be one of same, valid; got 'full'"),
    (lambda: call_sin_conv(padding="same", stride=2), "stride must be 1"),
    (lambda: call_sin_conv(dilation=(1, 1, 1)), "dilation must be one number or 2"),
    (lambda: sk.SinConv2d(1, 1, 1, basis="tan"), "basis must be one of sin, cos, identity; got 'tan'"),
]


@pytest.mark.parametrize(
    ("invalid_call", "message"), ERROR_CASES, ids=[message for _, message in ERROR_CASES]
)
def test_sin_conv_with_invalid_argument_raises_with_argument_name(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()
