"""Every model, on the input shapes of images, spectrograms and spectra."""

import hashlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinbasis_kernels as sk
from sinbasis import InputError
from sinbasis.config import MODELS, SEGMENTERS
from sinbasis.models import Architecture, build_network, resampling
from sinbasis.models.families import SonicStage
from sinbasis.models.sonicnet import ResidualBlock, SonicNet
from sinbasis_kernels.sine.layers import SineLayer

from ..harness.compare import assert_close

input_shapes = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 9, 20]), st.integers(4, 41))

# `hash_state_dict_keys` of each model in version 0.1.0. Saved runs load only while these keys stay.
RELEASED_KEY_DIGESTS = {
    "sin-cnn": "221427dca852",
    "sin-vit": "b3b42efde3cf",
    "sin-capsule": "a5d8001c07c3",
    "sonic": "5875295b97cc",
    "cnn": "4a3380c27d47",
    "vit": "d9480aacb56b",
    "capsule": "ee2480829aec",
    "fourier-cnn": "56c3942a5527",
    "fourier-vit": "53a6b6267b87",
    "fno": "2976b37e6b7a",
    "siren": "f321a5c486c5",
    "sonic-resnet18": "5fd446f9a5c0",
    "sonic-resnet50": "8679a8249bf4",
    "sonicnet": "1cb8b628dd5f",
    "sonicnet-hybrid": "64b56946e21d",
    "unet": "8fdbbd048ad1",
}
RELEASED_IMAGE_OUTPUT_KEY_DIGESTS = {
    "sin-cnn": "3f55390cf671",
    "cnn": "19f22b72f01d",
    "fourier-cnn": "11ad68a58c25",
    "sonic": "a2a4fc290c2c",
    "fno": "1cfcf1918918",
}
RELEASED_TUNABLE_KEY_DIGESTS = {
    "sin-cnn": "44062230eaaa",
    "sin-vit": "391c78d1895a",
    "sin-capsule": "85bc4d83bc28",
}


def get_released_state_dict(module):
    """Return the state dict with the released keys of `SonicStage`, which it renames when loading."""
    return {
        key.replace(".block.filter.", ".0.").replace(".block.norm.", ".1."): value
        for key, value in module.state_dict().items()
    }


def hash_state_dict_keys(module):
    return hashlib.sha256("\n".join(sorted(get_released_state_dict(module))).encode()).hexdigest()[:12]


def run_forward_backward(network, input_shape):
    """Check that every trainable parameter gets a finite gradient, and return the shape of one output."""
    memory_format = torch.channels_last_3d if len(input_shape) == 4 else torch.channels_last
    y = network.to(memory_format=memory_format)(torch.randn(3, *input_shape))
    (y * torch.randn_like(y)).sum().backward()
    assert all(
        parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.requires_grad
    )
    return y.shape[1:]


@pytest.mark.parametrize("shortcut", ["linear", None])
def test_sonic_stage_on_cpu_equals_pooled_block(shortcut):
    stage, x = SonicStage(3, 8, (2, 2), modes=4, shortcut=shortcut), torch.randn(2, 3, 9, 12)
    torch.testing.assert_close(stage(x), stage.pool(stage.block(x)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("outputs", [(3,), (2, 16, 16)])
def test_sonic_network_with_released_keys_loads_every_tensor(outputs):
    source, network = (build_network(Architecture("sonic", (1, 16, 16), outputs, width=4)) for _ in range(2))
    x = torch.randn(3, 1, 16, 16)
    source(x)  # updates the running statistics
    network.load_state_dict(get_released_state_dict(source))
    assert torch.equal(network.eval()(x), source.eval()(x))


@pytest.mark.parametrize(
    ("inputs", "outputs", "width"), [((1, 40, 64), (10,), 16), ((2, 32, 32), (1, 32, 32), 8)]
)
def test_sonic_hybrid_has_at_most_third_of_cnn_parameters(inputs, outputs, width):
    networks = (
        build_network(Architecture(name, inputs, outputs, width, shifts=True))
        for name in ("sonic-hybrid", "cnn")
    )
    hybrid_count, cnn_count = (
        sum(parameter.numel() for parameter in network.parameters()) for network in networks
    )
    assert 3 * hybrid_count <= cnn_count


@pytest.mark.parametrize("name", [name for name in MODELS if name in RELEASED_KEY_DIGESTS])
def test_state_dict_keys_with_vector_output_equal_released_keys(name):
    if "resnet" in name:
        pytest.importorskip("timm")
    network = build_network(Architecture(name, (1, 16, 16), (3,), width=4))
    assert hash_state_dict_keys(network) == RELEASED_KEY_DIGESTS[name]


@pytest.mark.parametrize("name", RELEASED_IMAGE_OUTPUT_KEY_DIGESTS)
def test_state_dict_keys_with_image_output_equal_released_keys(name):
    network = build_network(Architecture(name, (1, 16, 16), (2, 6, 7), width=4))
    assert hash_state_dict_keys(network) == RELEASED_IMAGE_OUTPUT_KEY_DIGESTS[name]


@pytest.mark.parametrize("name", RELEASED_TUNABLE_KEY_DIGESTS)
def test_state_dict_keys_with_tunable_sine_equal_released_keys(name):
    network = build_network(Architecture(name, (1, 16, 16), (3,), width=4, tunable=True))
    assert hash_state_dict_keys(network) == RELEASED_TUNABLE_KEY_DIGESTS[name]


@pytest.mark.parametrize("name", SEGMENTERS)
def test_state_dict_keys_of_segmenter_equal_released_keys(name):
    segmentation_model = pytest.importorskip("sinbasis.tasks.segmentation.model")
    run_config = {
        "model": name,
        "layout": {"spacing": [1, 1, 1], "patch": [16, 16, 8], "strides": [[2, 2, 1], [2, 2, 2]]},
        "labels": {0: "background", 1: "foreground"},
        "modalities": ["T1"],
        "width": 4,
        "deep_supervision": True,
        "boundary": "circular",
    }
    assert hash_state_dict_keys(segmentation_model.Segmenter(run_config)) == RELEASED_KEY_DIGESTS[name]


@pytest.mark.parametrize("name", [name for name in MODELS if "resnet" not in name])
@settings(max_examples=5)
@given(input_shape=input_shapes, output_count=st.integers(1, 5), shifts=st.booleans())
def test_network_vector_output_has_shape_and_finite_gradients(name, input_shape, output_count, shifts):
    network = build_network(Architecture(name, input_shape, (output_count,), width=4, shifts=shifts))
    assert run_forward_backward(network, input_shape) == (output_count,)


@pytest.mark.parametrize("name", ["sin-cnn", "cnn", "fourier-cnn", "sonic", "sonic-hybrid", "fno"])
@settings(max_examples=4)
@given(input_shape=input_shapes, output_size=st.sampled_from([None, (6, 7)]))
def test_network_image_output_has_shape_and_finite_gradients(name, input_shape, output_size):
    output_shape = 2, *(output_size or input_shape[1:])
    network = build_network(Architecture(name, input_shape, output_shape, width=4))
    assert run_forward_backward(network, input_shape) == output_shape


@pytest.mark.parametrize("name", [*MODELS[:-1], "sonicnet"])
def test_network_under_compile_has_no_graph_break(name):
    if "resnet" in name:
        pytest.importorskip("timm")
    torch.compiler.reset()
    if name == "sonicnet":
        network = SonicNet(1, 2, [[2, 2]], width=2)
    else:
        network = build_network(Architecture(name, (1, 8, 8), (3,), width=4, depth=1))
    x = torch.randn(2, 1, 8, 8)
    assert_close(torch.compile(network, backend="eager", fullgraph=True)(x), network(x), 1e-4)


def test_fno_layer_matches_fft_reference():
    layer = build_network(Architecture("fno", (1, 20, 21), (3,), width=3, depth=1)).stages[-1]
    x = torch.randn(2, 3, 20, 21)
    matrices, rows = torch.view_as_complex(layer.weight).view(15, 8, 3, 3), torch.arange(-7, 8)
    spectrum = torch.zeros(2, 3, 20, 21, dtype=torch.complex64)
    spectrum[:, :, rows, :8] = torch.einsum("nihw,hwio->nohw", torch.fft.fft2(x)[:, :, rows, :8], matrices)
    assert_close(layer(x), torch.nn.functional.gelu(2 * torch.fft.ifft2(spectrum).real + layer.mix(x)), 1e-5)


@pytest.mark.parametrize(
    ("training_size", "size"),
    [((1, 80), (1, 9)), ((16, 16), (6, 41)), ((8, 6, 9), (8, 6, 9)), ((8, 8, 8), (4, 5, 16))],
    ids=str,
)
def test_fno_layer_at_any_size_matches_fft_of_resolved_frequencies(training_size, size):
    architecture = Architecture("fno", (1, *training_size), (3,), width=3, depth=1, revision=2)
    layer, x = build_network(architecture).stages[-1], torch.randn(2, 3, *size)
    matrices, dims = torch.view_as_complex(layer.weight).view(-1, 3, 3), tuple(range(2, x.ndim))
    *full_counts, last_count = layer.mode_counts
    axes = [torch.arange(count) - count // 2 for count in full_counts] + [torch.arange(last_count)]
    x_spectrum, spectrum = torch.fft.fftn(x, dim=dims), torch.zeros_like(x, dtype=torch.complex64)
    for matrix, (*frequencies, last) in zip(matrices, torch.cartesian_prod(*axes).tolist(), strict=True):
        if last <= size[-1] // 2 and all(-n <= 2 * k < n for k, n in zip(frequencies, size, strict=False)):
            spectrum[:, :, *frequencies, last] = x_spectrum[:, :, *frequencies, last] @ matrix
    expected = torch.nn.functional.gelu(2 * torch.fft.ifftn(spectrum, dim=dims).real + layer.mix(x))
    assert_close(layer(x), expected, 1e-5)


@pytest.mark.parametrize("name", ["sonic", "fno"])
@pytest.mark.parametrize("is_field", [False, True])
@settings(max_examples=4)
@given(size=st.sampled_from([(1, 40), (9, 12), (5, 6, 8)]), factor=st.sampled_from([0.5, 1, 1.7]))
def test_latest_network_at_any_size_has_shape_and_finite_gradients(name, is_field, size, factor):
    outputs = (2, *size) if is_field else (3,)
    architecture = Architecture(name, (2, *size), outputs, width=4, depth=2, is_field=is_field, revision=2)
    new_size = [math.ceil(length * factor) if length > 1 else 1 for length in size]
    expected = (2, *new_size) if is_field else (3,)
    assert run_forward_backward(build_network(architecture), (2, *new_size)) == expected


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [((1, 32, 64), [[1 / 8, 1 / 2], [1 / 4, 1], [1 / 2, 2]]), ((3,), [[1 / 2, 2], [1, 1], [1, 1]])],
    ids=["field", "vector"],
)
def test_sonic_network_at_other_size_scales_spacing_by_size_and_stride(outputs, expected):
    network, spacings = build_network(Architecture("sonic", (1, 32, 64), outputs, 4, 3, revision=2)), []
    for block in network.modules():
        if isinstance(block, sk.SonicBlock2d):
            block.register_forward_pre_hook(
                lambda block, args: spacings.append([block.filter.spacing, *args[1:]][-1])
            )
    network(torch.randn(2, 1, 64, 32))
    assert torch.stack(spacings).tolist() == expected


def test_sonic_operator_under_compile_has_no_graph_break():
    torch.compiler.reset()
    network = build_network(Architecture("sonic", (1, 8, 8), (1, 8, 8), width=4, depth=1, revision=2)).eval()
    x = torch.randn(2, 1, 12, 16)
    assert_close(torch.compile(network, backend="eager", fullgraph=True)(x), network(x), 1e-4)


def test_build_network_unsupported_image_output_raises():
    with pytest.raises(InputError, match="sin-vit does not support image outputs"):
        build_network(Architecture("sin-vit", (1, 8, 8), (1, 8, 8)))


@pytest.mark.parametrize(("family", "sine_layer_count"), [("cnn", 3), ("vit", 1), ("capsule", 1)])
@pytest.mark.parametrize("options", [{}, {"tunable": True}, {"basis": "cos"}], ids=str)
def test_build_network_same_seed_sine_variant_matches_baseline(family, sine_layer_count, options):
    def build_seeded(name, **options):
        torch.manual_seed(1)
        return build_network(Architecture(name, (1, 16, 20), (3,), width=4, **options))

    baseline, variant = build_seeded(family), build_seeded(f"sin-{family}", **options)
    x = torch.randn(4, 1, 16, 20)
    assert not any(isinstance(layer, SineLayer) for layer in baseline.modules())
    actual = [(layer.tunable, layer.basis) for layer in variant.modules() if isinstance(layer, SineLayer)]
    assert actual == [(options.get("tunable", False), options.get("basis", "sin"))] * sine_layer_count
    assert_close(variant(x), baseline(x), 1e-4)


@pytest.mark.parametrize("tunable", [False, True])
def test_fourier_features_are_saved_and_trainable_only_if_tunable(tunable):
    network = build_network(Architecture("fourier-vit", (1, 8, 8), (3,), width=4, tunable=tunable))
    assert network.lift.projection.requires_grad == tunable
    assert "lift.projection" in network.state_dict()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_backbone_accepts_spectrum_and_rejects_unknown_name(name):
    pytest.importorskip("timm")
    network = build_network(Architecture(f"timm:{name}", (2, 1, 30), (3,)))
    assert run_forward_backward(network, (2, 1, 30)) == (3,)
    with pytest.raises(InputError, match="timm has no model named 'resnet0'"):
        build_network(Architecture("timm:resnet0", (1, 8, 8), (3,)))


@pytest.mark.parametrize(("depth", "sonic_layer_count"), [(18, 16), (50, 16)])
def test_sonic_resnet_sets_boundary_and_is_registered_with_timm(depth, sonic_layer_count):
    timm = pytest.importorskip("timm")
    network = build_network(Architecture(f"sonic-resnet{depth}", (1, 9, 9), (3,), boundary="zeros"))
    boundaries = [layer.boundary for layer in network.modules() if isinstance(layer, sk.Sonic2d)]
    assert boundaries == ["zeros"] * sonic_layer_count
    model = timm.create_model(f"sonic_resnet{depth}", num_classes=3, in_chans=2)
    assert run_forward_backward(model, (2, 33, 40)) == (3,)


@settings(max_examples=6)
@given(size=st.lists(st.integers(5, 13), min_size=2, max_size=3))
def test_sonicnet_at_any_size_uses_per_sample_spacing(size):
    network = SonicNet(2, 3, [[2] * len(size), [1, *[2] * (len(size) - 1)]], width=4)
    x, spacing = torch.randn(2, 2, *size), 0.5 + torch.rand(2, len(size))
    y = network(x, spacing)
    assert y.shape == (2, 3, *size)
    assert_close(y[1:], network(x[1:], spacing[1]), 1e-4)
    # The meta device takes the same code path as a GPU.
    assert SonicNet(2, 3, network.strides).to("meta")(x.to("meta")).shape == y.shape
    assert not torch.allclose(y, network(x), atol=1e-3)


@pytest.mark.parametrize("size", [(20, 20, 2), (1, 9, 1), (1, 1, 1), (7, 1), (1, 1)], ids=str)
@pytest.mark.parametrize("hybrid", [False, True])
def test_sonicnet_axis_shorter_than_stride_keeps_size(size, hybrid):
    network = SonicNet(1, 2, [[2] * len(size), [3] * len(size)], width=4, hybrid=hybrid)
    y = network(torch.randn(2, 1, *size))
    y.square().sum().backward()
    assert y.shape == (2, 2, *size)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize(("size", "stride"), [((7, 8, 1), (2, 1, 2)), ((8, 10), (3, 2)), ((4, 200), (2, 2))])
def test_add_upsampled_matches_interpolate_and_keeps_autocast_dtype(size, stride):
    skip = torch.randn(2, 3, *size)
    x = resampling.downsample(torch.randn_like(skip), stride)
    upsampled = torch.nn.functional.interpolate(
        x, scale_factor=stride, mode=("bi", "tri")[x.ndim - 4] + "linear"
    )
    expected = skip + upsampled[tuple(map(slice, skip.shape))]
    assert_close(resampling.add_upsampled(skip, x, stride), expected, 1e-6)
    with torch.autocast("cpu", torch.bfloat16):
        assert resampling.add_upsampled(skip.bfloat16(), x.bfloat16(), stride).dtype == torch.bfloat16


def test_sonicnet_with_same_seed_matches_unfused_blocks():
    torch.manual_seed(1)
    blocks = SonicNet(1, 2, [[2, 2]], width=16).down
    torch.manual_seed(1)
    unfused = [
        ResidualBlock(2, *arguments, "circular") for arguments in ((1, 16, 12), (16, 48, 32), (48, 48, 32))
    ]
    x = torch.randn(2, 1, 6, 7)
    for block, expected in zip([*blocks[0], *blocks[1]], unfused, strict=False):
        assert [name for name, _ in block.named_parameters()] == [
            name for name, _ in expected.named_parameters()
        ]
        assert all(map(torch.equal, block.parameters(), expected.parameters()))
        assert_close(block(x), x := expected(x, None), 2e-5)
