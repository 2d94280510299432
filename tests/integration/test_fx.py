"""`torch.fx` traces every layer and function, and the traced module computes what the original does."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn

import sinbasis_kernels as sk

from ..harness.compare import DEVICE, randn
from ..runtime.test_launch_cache import LAYERS


def assert_same_module(traced, original, x):
    """Compare the outputs, gradients and states after a training step and in evaluation mode."""
    results = []
    for module in (traced, original):
        module.train()(x).square().sum().backward()
        grads = {name: parameter.grad for name, parameter in module.named_parameters()}
        results.append((module.eval()(x), grads, module.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_root", [False, True], ids=["child", "root"])
@pytest.mark.parametrize("name", LAYERS)
def test_symbolic_trace_of_a_layer_matches_the_layer(name, is_root):
    build, shape = LAYERS[name]
    model = (build() if is_root else nn.Sequential(build())).to(DEVICE)
    traced = fx.symbolic_trace(copy.deepcopy(model))
    assert is_root or [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    assert_same_module(traced, model, randn(*shape))


class DoubledLinear(sk.SinLinear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_symbolic_trace_runs_hooks_and_subclass_code_once():
    model = nn.Sequential(sk.SinLinear(3, 3), DoubledLinear(3, 2)).to(DEVICE)
    model[0].register_forward_hook(lambda module, args, y: y + 1)
    x = randn(4, 3)
    torch.testing.assert_close(fx.symbolic_trace(model)(x), model(x))
    torch.testing.assert_close(fx.symbolic_trace(model[1])(x), model[1](x))


def apply_functions(x, weight, response, modes):
    y = sk.sonic_conv(sk.sin_conv(x, weight, padding="same"), sk.Modes(*[modes[i] for i in range(6)]))
    return sk.sin_linear(sk.spectral_conv(y, response), weight.flatten(1)[:, :4])


def test_symbolic_trace_of_the_functions_matches_them_after_pickling():
    modes = [each.detach() for each in sk.Sonic2d(2, 2, modes=2, device=DEVICE).modes]
    inputs = randn(1, 3, 4, 4), randn(2, 3, 3, 3), torch.view_as_complex(randn(2, 4, 3, 2)), modes
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(apply_functions)))
    torch.testing.assert_close(traced(*inputs), apply_functions(*inputs))


@pytest.mark.parametrize("to", ["tunable", "sonic"])
def test_feature_extractor_of_a_converted_model_returns_the_named_layer(to):
    torchvision = pytest.importorskip("torchvision")
    from torchvision.models.feature_extraction import create_feature_extractor

    model, x = (
        torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4).eval(),
        randn(1, 3, 16, 16),
    )
    sk.convert(model.to(DEVICE), to, include=["conv1", "layer1"])
    features = create_feature_extractor(model, ["conv1", "layer1"])(x)
    stem = model.conv1(x)
    expected = {"conv1": stem, "layer1": model.layer1(model.maxpool(model.bn1(stem).relu()))}
    torch.testing.assert_close(features, expected)
