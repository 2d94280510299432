"""The SONIC layers: initialization, spacing, dropout and argument validation."""

import weakref

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis.profiling import baselines
from sinbasis_kernels.sonic import reference

from ..harness.compare import DEVICE, assert_close, assert_matches, each_dtype, randn


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize(
    ("layer_class", "size"), [(sk.Sonic1d, (1000,)), (sk.Sonic2d, (48, 48)), (sk.Sonic3d, (20, 20, 20))]
)
def test_sonic_layer_at_initialization_preserves_white_noise_variance(layer_class, size, depthwise):
    y = layer_class(48, 48, depthwise=depthwise)(torch.randn(4, 48, *size))
    assert y.var().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("layer_class", [sk.Sonic1d, sk.Sonic2d, sk.Sonic3d])
def test_sonic_layer_at_initialization_has_documented_mode_distribution(layer_class):
    modes = layer_class(2, 2, modes=64).modes
    assert 0.1 <= modes.damping.min() < 0.15
    assert 0.8 < modes.damping.max() <= 1
    assert torch.allclose(modes.amplitude, modes.damping)
    assert ((modes.frequency >= 0) & (modes.frequency <= 2 * modes.damping)).all()
    assert torch.allclose(modes.diffusion, torch.tensor(0.02))
    assert torch.allclose(modes.direction.norm(dim=1), torch.tensor(1.0))
    assert modes.direction.mean(0).norm() < 0.02


def test_sonic_conv_with_layer_modes_matches_layer(backend):
    layer, x = sk.Sonic2d(3, 2, modes=2, diffusion=False, device=DEVICE), randn(1, 3, 5, 6)
    assert not layer.modes.diffusion.any()
    assert_close(sk.sonic_conv(x, layer.modes, layer.in_mix, layer.out_mix, layer.bias), layer(x), 2e-5)


@pytest.mark.parametrize(
    ("columns", "value"), [([2], -100), ([2], 100), ([6], -100), ([6], 100), ([4, 5], 0)]
)
def test_sonic_layer_with_extreme_raw_modes_stays_finite_and_accurate(backend, columns, value):
    layer, x = sk.Sonic2d(2, 2, modes=2, device=DEVICE), randn(1, 2, 8, 8).requires_grad_()
    layer.raw_modes.data[0, columns] = value
    y = layer(x)
    grads = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
    assert all(tensor.isfinite().all() for tensor in (y, *grads))
    if value:  # Outside the clamped range, the parameter has no gradient.
        assert not grads[1][0, columns].any()
    assert_close(y, baselines.make_reference_model(layer)(x.double()), 2e-5)


def test_dropout_in_training_zeroes_entire_modes(backend):
    layer, x = sk.Sonic2d(16, 16, depthwise=True, dropout=0.5, device=DEVICE), randn(1, 16, 4, 4)
    y, y_without_dropout = layer(x), layer.eval()(x)
    is_kept = y.flatten(2).any(2)[0]
    assert 0 < is_kept.sum() < 16
    assert_close(y[:, is_kept], 2 * y_without_dropout[:, is_kept], 1e-5)


def test_dropout_with_probability_one_outputs_only_bias():
    layer = sk.Sonic1d(2, 2, dropout=1.0)
    y = layer(torch.randn(2, 2, 8))
    y.sum().backward()
    assert not y.any()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_set_spacing_after_reload_or_cast_keeps_exact_value():
    model, x = torch.nn.Sequential(sk.Sonic2d(2, 2)), torch.randn(2, 2, 8, 8)
    expected = model[0](x, spacing=(0.7, 1.3))
    sk.set_spacing(model, (0.7, 1.3))
    loaded_model = torch.nn.Sequential(sk.Sonic2d(2, 2))
    loaded_model.load_state_dict(model.state_dict())
    assert torch.equal(loaded_model(x), expected)
    assert torch.equal(model.bfloat16()[0].spacing, torch.tensor([0.7, 1.3]))


def test_spacing_with_row_per_sample_matches_unbatched_call(backend):
    layer, x = sk.Sonic2d(2, 2, modes=2, device=DEVICE), randn(2, 2, 6, 6)
    spacing = torch.tensor([[1.0, 2.0], [0.5, 0.7]], device=DEVICE)
    assert_close(layer(x, spacing)[1], layer(x[1], (0.5, 0.7)), 2e-5)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("modes", [2, 9])
def test_spacing_with_requires_grad_has_reference_gradient(backend, modes, shape):
    layer, x = sk.Sonic3d(2, 3, modes=modes, stride=2, device=DEVICE), randn(2, 2, 4, 5, 6)
    tensors = layer.modes, layer.in_mix, layer.out_mix, layer.bias
    assert_matches(
        lambda spacing: layer(x, spacing),
        lambda spacing: reference.sonic_conv(x, *tensors, stride=2, spacing=spacing.expand(2, 3)),
        {"spacing": torch.rand(shape, device=DEVICE) + 0.5},
    )


@each_dtype
def test_sonic_layer_in_forward_saves_input_and_two_planes_per_mode(backend, dtype):
    layer, x = sk.Sonic2d(6, 5, modes=2, boundary="zeros", device=DEVICE), randn(3, 6, 8, 8, dtype=dtype)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_tensors.append(tensor) or tensor, lambda tensor: tensor
    ):
        layer(x.requires_grad_())
    existing_pointers = {tensor.data_ptr() for tensor in (x, *layer.state_dict().values())}
    saved_bytes = sum(
        tensor.untyped_storage().nbytes()
        for tensor in saved_tensors
        if tensor.data_ptr() not in existing_pointers
    )
    assert saved_bytes == 3 * 2 * 2 * 64 * x.element_size()


@pytest.mark.parametrize(
    ("layer_class", "size"), [(sk.Sonic1d, (9,)), (sk.Sonic2d, (6, 7)), (sk.Sonic3d, (4, 5, 6))]
)
def test_spatial_kernel_and_frequency_response_when_applied_match_layer(layer_class, size):
    layer, impulse = layer_class(3, 3, depthwise=True), torch.zeros(3, *size)
    impulse[(..., *(length // 2 for length in size))] = 1
    sk.set_spacing(layer, 0.7)
    assert_close(layer.spatial_kernel(size), layer(impulse), 1e-5)
    x = torch.randn(2, 3, *size)
    assert_close(sk.spectral_conv(x, layer.frequency_response(size, spacing=2)), layer(x, spacing=2), 1e-5)


@pytest.mark.triton
def test_dft_matrix_cache_with_400_lengths_keeps_256_matrices():
    from sinbasis_kernels.sonic.kernels import dft

    reference_tensor = torch.empty(0, device=DEVICE)
    matrix_references = [
        weakref.ref(dft.get_dft_matrix(length, 8, 1, 1, torch.bfloat16, reference_tensor)[0])
        for length in range(8, 408)
    ]
    assert sum(matrix() is not None for matrix in matrix_references) == 256


def call_sonic_conv(x=None, mode_overrides=None, **overrides):
    layer = sk.Sonic2d(3, 4, modes=2)
    arguments = {"in_mix": layer.in_mix, "out_mix": layer.out_mix} | overrides
    x = torch.randn(2, 3, 4, 4) if x is None else x
    return sk.sonic_conv(x, layer.modes._replace(**mode_overrides or {}), **arguments)


ERROR_CASES = [
    (lambda: call_sonic_conv(torch.randn(2, 5, 4, 4)), "x must have 3 channels; got 5"),
    (lambda: call_sonic_conv(torch.randn(4, 4)), r"x must have 4 axes .* got the shape \(4, 4\)"),
    (lambda: call_sonic_conv(torch.randn(2, 3, 0, 4)), "only the batch of x may be empty"),
    (
        lambda: call_sonic_conv(torch.ones(2, 3, 4, 4, dtype=torch.int64)),
        "x must be float16, .* got torch.int64",
    ),
    (lambda: call_sonic_conv([1.0]), "x must be a tensor; got list"),
    (
        lambda: call_sonic_conv(in_mix=torch.randn(5, 3)),
        r"in_mix must have the shape \(2, C_in\).* got \(5, 3\)",
    ),
    (
        lambda: call_sonic_conv(out_mix=torch.randn(4, 2).double()),
        "out_mix must be float32 or .* got torch.float64",
    ),
    (
        lambda: call_sonic_conv(out_mix=torch.randn(4, 2, device="meta")),
        "out_mix must be on the input's device, cpu; got meta",
    ),
    (lambda: call_sonic_conv(bias=torch.randn(3)), r"bias must have the shape \(4,\)"),
    (
        lambda: call_sonic_conv(mode_overrides={"phase": torch.randn(3)}),
        r"modes.phase must have the shape \(2,\)",
    ),
    (lambda: call_sonic_conv(mode_overrides={"damping": torch.zeros(2)}), "modes.damping must be above 0"),
    (lambda: call_sonic_conv(mode_overrides={"direction": torch.randn(2, 4)}), "1, 2 or 3 components; got 4"),
    (lambda: call_sonic_conv(stride=0), "stride must be an integer of at least 1; got 0"),
    (lambda: call_sonic_conv(boundary="reflect"), "boundary must be one of circular, zeros; got 'reflect'"),
    (lambda: call_sonic_conv(spacing=0), "spacing must be a positive, finite number, or 2 of them; got 0"),
    (lambda: call_sonic_conv(spacing=(1, float("nan"))), "spacing must be a positive"),
    (lambda: call_sonic_conv(spacing=(1, 2, 3)), "spacing must be a positive"),
    (
        lambda: call_sonic_conv(spacing=torch.tensor([1.0, -2.0])),
        "spacing must be positive and finite; got -2",
    ),
    (
        lambda: call_sonic_conv(spacing=torch.ones(3, 2)),
        r"spacing must have the shape \(2,\) or \(2, 2\); got \(3, 2\)",
    ),
    (lambda: sk.Sonic2d(3, 4, depthwise=True), "out_channels to equal in_channels, 3; got 4"),
    (lambda: sk.Sonic2d(3, 4, modes=0), "modes must be an integer"),
    (lambda: sk.Sonic2d(3, 4, dropout=2), "dropout must be between 0 and 1; got 2"),
    (lambda: sk.Sonic2d(3, 4, kernel_size=3), "kernel_size"),
    (lambda: sk.set_spacing(sk.Sonic2d(3, 4), -1), "spacing must be a positive"),
    (lambda: sk.set_spacing(torch.nn.ReLU(), 1), "model must contain a SONIC layer"),
]


@pytest.mark.parametrize(
    ("invalid_call", "message"), ERROR_CASES, ids=[message for _, message in ERROR_CASES]
)
def test_sonic_with_invalid_argument_raises_with_argument_name(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()


@pytest.mark.parametrize("field", ["damping", "diffusion"])
def test_sonic_conv_with_a_negative_value_after_a_nan_raises(field):
    modes = sk.Sonic1d(2, 2, modes=2).modes._replace(**{field: torch.tensor([torch.nan, -1.0])})
    with pytest.raises(ValueError, match="must be above 0"):
        sk.sonic_conv(torch.zeros(1, 2, 4), modes)
