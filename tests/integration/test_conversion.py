"""`convert` and `fold`."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import sinbasis_kernels as sk

from ..harness.compare import assert_close


def make_network():
    features = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, 2, groups=4, bias=False)
    )
    return nn.Sequential(features, nn.Conv2d(4, 2, 1), nn.Flatten(2), nn.Conv1d(2, 3, 3), nn.Linear(7, 5))


@pytest.mark.parametrize("to", ["sin", "tunable"])
def test_convert_followed_by_fold_preserves_function_hooks_and_state_dict(to):
    model, x, hook_calls = make_network().eval(), torch.randn(2, 2, 8, 8), []
    model[0][0].register_forward_hook(lambda *_: hook_calls.append(1))
    model[1].requires_grad_(False)
    original, y = copy.deepcopy(model), model(x)
    report = sk.convert(model, to)
    assert list(report.changed) == ["0.0", "0.2", "1", "3", "4"]
    assert "changed  4    Linear → " in str(report)
    assert (type(model[4]), model[4].tunable, model[4].training) == (sk.SinLinear, to == "tunable", False)
    assert not any(parameter.requires_grad for parameter in model[1].parameters())
    assert_close(model(x), y, 1e-6)
    assert_close(pickle.loads(pickle.dumps(model[4])).weight, original[4].weight, 1e-6)

    assert len(sk.fold(model).changed) == 5
    assert repr(model) == repr(original)
    assert list(model.state_dict()) == list(original.state_dict())
    assert [parameter.requires_grad for parameter in model.parameters()] == [
        parameter.requires_grad for parameter in original.parameters()
    ]
    assert type(model[4].weight) is nn.Parameter
    assert_close(model(x), y, 1e-6)
    assert len(hook_calls) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_convert_with_large_weight_skips_or_scales_without_clipping(dtype):
    layer = nn.Linear(3, 2, dtype=dtype)
    layer.weight.data[0, 0], layer.weight.data[1] = -1.7, 0.1
    weight = layer.weight.detach().clone()
    assert "max|weight| is 1.7" in sk.convert(layer).skipped[""]
    assert type(layer) is nn.Linear
    assert "(the model)" in str(sk.convert(layer, "tunable"))
    assert layer.amplitude.tolist() == [2 * -weight[0, 0].item(), 1]
    assert_close(layer.weight, weight, torch.finfo(dtype).eps)


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_convert_with_unsupported_layers_reports_and_preserves_them():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(4, 4),
            **{name: nn.Linear(4, 4) for name in ("tied", "pruned", "patched", "infinite")},
            "subclass": ScaledLinear(4, 4),
            "normed": parametrizations.weight_norm(nn.Linear(4, 4)),
            "attention": nn.MultiheadAttention(4, 1),
            "transposed": nn.ConvTranspose2d(1, 1, 2),
            "lazy": nn.LazyLinear(4),
            "meta": nn.Linear(4, 4, device="meta"),
            "sine": sk.SinLinear(4, 4),
        }
    )
    model.tied.weight, model.patched.forward = model.embedding.weight, torch.sin
    model.infinite.weight.data[0, 0] = torch.inf
    prune.l1_unstructured(model.pruned, "weight", 0.5)
    original_repr, report = repr(model), sk.convert(model, "tunable")
    expected_reasons = {
        "tied": "tied", "pruned": "pruning", "patched": "forward", "infinite": "inf", "subclass": "subclass",
        "normed": "subclass", "attention": "attention", "attention.out_proj": "attention",
        "transposed": "not supported", "lazy": "subclass", "meta": "meta device", "sine": "already",
    }  # fmt: skip
    assert list(report.skipped) == list(expected_reasons)
    assert all(reason in report.skipped[name] for name, reason in expected_reasons.items())
    assert (report.changed, repr(model)) == ({}, original_repr)


def test_convert_with_shared_layer_and_transformer_fast_path_preserves_function():
    shared_layer = nn.Linear(8, 8)
    model = nn.Sequential(
        shared_layer, nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), shared_layer
    ).eval()
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        y = model(x)
        assert list(sk.convert(model).changed) == ["0", "1.linear1", "1.linear2"]
        assert_close(model(x), y, 1e-6)


@pytest.mark.parametrize(
    ("include", "expected_names"),
    [
        ("0", ["0.0", "0.2"]),
        ("*.2", ["0.2"]),
        (["4", "[13]"], ["1", "3", "4"]),
        (lambda name, layer: isinstance(layer, nn.Linear), ["4"]),
    ],
)
def test_convert_with_include_changes_only_matching_layers(include, expected_names):
    assert list(sk.convert(make_network(), include=include).changed) == expected_names


def test_convert_and_fold_with_invalid_argument_raise_and_preserve_model():
    model = make_network()
    with pytest.raises(ValueError, match=r"include must match a layer, such as 0\.0, 0\.2, 1; got 'stem'"):
        sk.convert(model, include=["0", "stem"])
    with pytest.raises(ValueError, match="to must be one of sin, tunable, sonic; got 'sine'"):
        sk.convert(model, "sine")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module; got OrderedDict"):
        sk.fold(model.state_dict())
    assert repr(model) == repr(make_network())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv1d(2, 3, 5, padding=2),
        nn.Conv2d(2, 3, 3, 2, 1, bias=False),
        nn.Conv2d(2, 3, (3, 4)),
        nn.Conv2d(2, 2, 4, 2, 1, groups=2),
        nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2)),
        nn.Conv2d(2, 3, 3, padding=(3, 0)),
        nn.Conv3d(2, 4, 3, (1, 2, 3), groups=2, dtype=torch.float64),
    ],
    ids=str,
)
def test_convert_to_sonic_preserves_output_shape(conv):
    converted = copy.deepcopy(conv).eval()
    report = sk.convert(converted, "sonic")
    assert "start untrained" in str(report)
    assert not any(
        isinstance(module, nn.modules.conv._ConvNd) or module.training for module in converted.modules()
    )
    for length in (9, 10, 11):
        x = torch.randn(1, 2, *[length] * len(conv.stride), dtype=conv.weight.dtype)
        assert converted(x).shape == conv(x).shape


def test_convert_to_sonic_skips_patch_pointwise_and_linear_layers():
    report = sk.convert(nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 1), nn.Linear(2, 2)), "sonic")
    assert (
        list(report.skipped.values())
        == ["it is a patch embedding: stride equals kernel_size"] + ["it is not a spatial convolution"] * 2
    )


@pytest.mark.parametrize("to", ["sin", "tunable", "sonic"])
@pytest.mark.parametrize("fresh_value", [0.1, 3.0, torch.nan, torch.inf, "meta"])
def test_convert_with_saved_report_loads_checkpoint_for_any_fresh_weights(to, fresh_value):
    model, x = make_network(), torch.randn(2, 2, 8, 8)
    model[1].weight.data[0, 0] = 1.2
    report = sk.convert(model, to, include=["0", "1", "4"])
    rebuilt = make_network()
    if fresh_value == "meta":
        rebuilt.to("meta")
    else:
        for parameter in rebuilt.parameters():
            parameter.data.fill_(fresh_value)
    new_report = sk.convert(rebuilt, json.loads(json.dumps(report.to_dict())))
    assert (new_report.changed, new_report.skipped) == (report.changed, report.skipped)
    if fresh_value == "meta":
        rebuilt.to_empty(device="cpu")
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt.eval()(x), model.eval()(x))


def test_convert_with_report_notes_whether_weights_were_clamped():
    report, small_layer, large_layer = sk.convert(nn.Linear(4, 2)), nn.Linear(4, 2), nn.Linear(4, 2)
    weight = small_layer.weight.detach().clone()
    assert "unchanged" in sk.convert(small_layer, report).note
    assert_close(small_layer.weight, weight, 1e-6)
    nn.init.constant_(large_layer.weight, -4)
    assert "clamped" in sk.convert(large_layer, report).note
    assert_close(large_layer.weight, torch.full((2, 4), -0.95), 1e-6)


def test_convert_with_mismatched_report_raises_and_preserves_model():
    report, model = sk.convert(make_network()), make_network()
    with pytest.raises(ValueError, match="applied to 4: the model has no such layer"):
        sk.convert(model[:4], report)
    with pytest.raises(ValueError, match="applied to 4: it is a Conv1d, not a Linear"):
        sk.convert(model[:4].append(nn.Conv1d(3, 3, 1)), report)
    with pytest.raises(ValueError, match="include must be None"):
        sk.convert(model, report, include="0")
    with pytest.raises(ValueError, match="must be a report of convert"):
        sk.convert(model, sk.fold(sk.SinLinear(2, 2)))
    assert repr(model) == repr(make_network())


def test_fold_with_pruned_raw_weight_skips_layer():
    layer = prune.l1_unstructured(sk.SinLinear(4, 4), "raw_weight", 0.5)
    assert "pruning" in sk.fold(layer).skipped[""]
    assert torch.equal(layer.weight, layer.raw_weight.sin())


def test_fold_with_trained_block_and_capsule_preserves_function():
    model = nn.Sequential(
        sk.SinConvBlock2d(1, 3, tunable=True), nn.Flatten(2), sk.SinCapsule(3, 4, 2, 5, basis="cos")
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 3
    x = torch.randn(2, 1, 4, 4)
    y = model.eval()(x)
    sk.fold(model)
    assert [type(module) for module in model] == [nn.Sequential, nn.Flatten, sk.Capsule]
    assert_close(model(x), y, 1e-5)


def test_convert_to_sonic_applies_modes_and_boundary_and_its_report_repeats_them():
    model, rebuilt = (nn.Sequential(nn.Conv2d(3, 4, 3, padding=1)) for _ in range(2))
    report = sk.convert(model, "sonic", modes=5, boundary="zeros")
    assert "with the zeros boundary" in repr(report)
    sk.convert(rebuilt, report.to_dict())
    assert [(len(each[0].raw_modes), each[0].boundary) for each in (model, rebuilt)] == [(5, "zeros")] * 2


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("sin", {"modes": 4}, 'modes must be None unless to is "sonic"; got 4'),
        ("sonic", {"modes": 0}, "modes must be an integer of at least 1; got 0"),
        ("sonic", {"boundary": "reflect"}, "boundary must be one of circular, zeros; got 'reflect'"),
    ],
)
def test_convert_with_an_invalid_sonic_option_changes_nothing(to, options, message):
    conv = nn.Conv2d(3, 4, 3)
    with pytest.raises(ValueError, match=message):
        sk.convert(conv, to, **options)
    assert type(conv) is nn.Conv2d


def test_group_parameters_keeps_weight_decay_off_the_modes_and_the_sine_parameters():
    model = nn.Sequential(sk.SonicBlock1d(2, 2, modes=2), sk.SinLinear(3, 3, tunable=True))
    for parameter in model.parameters():
        nn.init.ones_(parameter).grad = torch.zeros_like(parameter)
    torch.optim.AdamW(sk.group_parameters(model), lr=0.1, weight_decay=1).step()
    unchanged_names = [name for name, parameter in model.named_parameters() if (parameter == 1).all()]
    assert unchanged_names == ["0.filter.raw_modes", "1.amplitude", "1.frequency", "1.phase"]
