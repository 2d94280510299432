"""`SonicSpectralConv`, alone and inside the neuraloperator package's FNO."""

import functools
import math

import pytest
import torch

from sinbasis_kernels.neuralop import SonicSpectralConv

from ..harness.compare import assert_close


@pytest.fixture(scope="module")
def fno_class():
    return pytest.importorskip("neuralop.models").FNO


def make_waves(size, channel_count):
    """Return one band-limited function for each channel, sampled on a grid of `size`."""
    grid = torch.meshgrid([torch.arange(length) / length for length in size], indexing="ij")
    return torch.stack([(2 * math.pi * sum(grid) + phase).sin() for phase in range(channel_count)])[None]


@pytest.mark.parametrize("size", [(12,), (8, 12), (4, 6, 8)], ids=str)
def test_conv_on_finer_grid_samples_same_function(size):
    conv, factors = SonicSpectralConv(2, 3, n_modes=(6,) * len(size)), (2, 3, 1)[: len(size)]
    fine_output = conv(make_waves([length * factor for length, factor in zip(size, factors, strict=True)], 2))
    assert_close(
        fine_output[..., *(slice(None, None, step) for step in factors)], conv(make_waves(size, 2)), 1e-4
    )


def test_conv_under_dynamic_compile_does_not_recompile_for_new_size():
    torch.compiler.reset()
    conv = SonicSpectralConv(2, 3, n_modes=(8, 8))
    compiled = torch.compile(conv, backend="eager", fullgraph=True, dynamic=True)
    compiled(torch.randn(4, 2, 12, 14))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(4, 2, 8, 8), torch.randn(4, 2, 20, 18)):
            assert_close(compiled(x), conv(x), 1e-5)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"complex_data": True}, ValueError, "complex_data must be False"),
        ({"n_modes": (4,) * 4}, ValueError, "n_modes must have 1, 2 or 3 axes"),
        ({"resolution_scaling_factor": (1, 2, 3)}, ValueError, "resolution_scaling_factor must be"),
        ({"mode": 4}, TypeError, "unexpected keyword argument 'mode'"),
    ],
)
def test_conv_with_invalid_option_names_it(options, error_type, message):
    with pytest.raises(error_type, match=message):
        SonicSpectralConv(2, 2, **{"n_modes": (4, 4)} | options)


@pytest.mark.parametrize(
    ("n_modes", "options"),
    [
        ((8,), {}),
        ((8, 8), {"domain_padding": 0.25, "norm": "group_norm"}),
        ((8, 8), {"resolution_scaling_factor": [2, 1], "separable": True}),
        ((4, 4, 4), {"factorization": "tucker", "rank": 0.5}),
    ],
    ids=str,
)
def test_fno_with_sonic_layers_has_own_output_shape_and_all_gradients(fno_class, n_modes, options):
    build_fno = functools.partial(fno_class, n_modes, 2, 3, hidden_channels=4, n_layers=2, **options)
    model, x = build_fno(conv_module=SonicSpectralConv), torch.randn(2, 2, *[12] * len(n_modes))
    y = model(x)
    assert y.shape == build_fno()(x).shape
    y.square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_fno_with_sonic_layers_transfers_to_finer_grid_and_reloads(fno_class):
    build_fno = functools.partial(
        fno_class, (8, 8), 2, 3, hidden_channels=4, n_layers=2, positional_embedding=None,
        conv_module=functools.partial(SonicSpectralConv, modes=3),
    )  # fmt: skip
    model, reloaded = build_fno(), build_fno()
    reloaded.load_state_dict(model.state_dict())
    reloaded.n_modes = (4, 4)
    fine_output = reloaded(make_waves((64, 64), 2))
    assert_close(fine_output[..., ::2, ::2], model(make_waves((32, 32), 2)), 1e-4)
    assert model(make_waves((16, 16), 2), output_shape=(20, 24)).shape == (1, 3, 20, 24)
