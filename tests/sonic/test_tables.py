"""`spectral_conv` and `GlobalFilter2d`: SONIC's kernels, with a table instead of the resolvent."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinbasis_kernels as sk
from sinbasis_kernels.sonic import reference

from ..harness.compare import DEVICE, assert_close, assert_matches, each_dtype, randn, to_channels_last

# (batch size, *size), in_channels, filter_count and out_channels. None omits that mixer.
CASES = {
    "14 in a loop of samples": ((11, 14, 14), None, 3, None),
    "56": ((2, 56, 56), None, 2, None),
    "odd plane with mixers": ((2, 7, 9), 4, 2, 3),
    "axes of 1 and 2": ((3, 1, 2), None, 2, None),
    "signals": ((35, 20), None, 2, None),
    "odd signal too long for one tile": ((2, 131), None, 2, None),
    "large plane": ((1, 130, 10), None, 2, None),
    "volume": ((2, 4, 5, 6), None, 2, None),
    "odd volume": ((1, 5, 6, 7), None, 2, None),
    "long signal": ((2, 600), None, 5, None),
    "volume with a short inner axis": ((2, 4, 2, 6), None, 2, None),
    "many filters": ((2, 6, 5), 1, 9, 2),
}


def assert_spectral_conv_matches(shape, in_channels, filter_count, out_channels, dtype, channels_last=False):
    """Compare with the reference for a random response, whose bins at 0 and Nyquist are not Hermitian."""
    batch_size, *size = shape
    x = (randn(batch_size, in_channels or filter_count, *size).relu() + 3).to(dtype)
    tensors = {
        "x": to_channels_last(x) if channels_last else x,
        "table": randn(filter_count, *size[:-1], size[-1] // 2 + 1, 2),
        "in_mix": in_channels and randn(filter_count, in_channels),
        "out_mix": out_channels and randn(out_channels, filter_count),
    }

    def wrap_with_real_table(function):
        return lambda x, table, **mixers: function(x, torch.view_as_complex(table), **mixers)

    assert_matches(
        wrap_with_real_table(sk.spectral_conv), wrap_with_real_table(reference.spectral_conv), tensors
    )


@each_dtype
@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_spectral_conv_on_listed_cases_matches_reference(backend, case, dtype):
    assert_spectral_conv_matches(*case, dtype)


@settings(max_examples=12)
@given(size=st.lists(st.integers(1, 9), min_size=1, max_size=3), channels_last=st.booleans())
def test_spectral_conv_on_generated_sizes_matches_reference(backend, size, channels_last):
    torch.manual_seed(0)
    assert_spectral_conv_matches((2, *size), None, 2, None, torch.float32, channels_last)


def test_spectral_conv_with_conjugate_view_and_unbatched_input_matches_reference(backend):
    x, response = randn(2, 6, 5), torch.view_as_complex(randn(2, 6, 3, 2)).conj()
    assert_close(sk.spectral_conv(x, response), reference.spectral_conv(x[None], response)[0], 2e-5)


def test_spectral_conv_in_float64_passes_gradcheck():
    x, response = torch.randn(1, 2, 4, 6, dtype=torch.float64), torch.randn(2, 4, 4, dtype=torch.complex128)
    arguments = x.requires_grad_(), response.requires_grad_()
    assert torch.autograd.gradcheck(sk.spectral_conv, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(sk.spectral_conv, arguments, fast_mode=True)


def compute_gfnet_filter(x, complex_weight):
    """Compute GFNet's global filter on 14 × 14 tokens, of shape (N, 196, C)."""
    spectrum = torch.fft.rfft2(x.cpu().unflatten(1, (14, 14)), dim=(1, 2), norm="ortho")
    spectrum = spectrum * torch.view_as_complex(complex_weight.cpu())
    return torch.fft.irfft2(spectrum, (14, 14), (1, 2), norm="ortho").flatten(1, 2).to(x.device)


@each_dtype
def test_global_filter_with_gfnet_tokens_and_weight_matches_gfnet(backend, dtype):
    layer = sk.GlobalFilter2d(3, 14, device=DEVICE)
    tensors = {"x": randn(2, 196, 3, dtype=dtype), "complex_weight": randn(14, 8, 3, 2)}
    y = assert_matches(
        lambda x, **weight: torch.func.functional_call(layer, weight, x), compute_gfnet_filter, tensors
    )
    assert y.is_contiguous()
    assert {name: p.shape for name, p in layer.state_dict().items()} == {"complex_weight": (14, 8, 3, 2)}


def test_global_filter_on_impulse_matches_its_kernel_response_and_token_output():
    layer, x = sk.GlobalFilter2d(3, (5, 6)), torch.zeros(3, 5, 6)
    x[:, 2, 3] = 1
    assert_close(layer.spatial_kernel(), layer(x), 1e-5)
    assert_close(sk.spectral_conv(x, layer.frequency_response()), layer(x), 1e-5)
    assert_close(layer(x.flatten(1).T[None])[0], layer(x).flatten(1).T, 1e-5)


def test_global_filter_compiled_or_exported_matches_gfnet(backend):
    torch.compiler.reset()
    layer, x = sk.GlobalFilter2d(3, 14, device=DEVICE), randn(2, 196, 3)
    expected = compute_gfnet_filter(x.double(), layer.complex_weight.double())
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert_close(y, expected, 2e-5)
    assert_close(
        *(torch.autograd.grad(t.square().sum(), layer.complex_weight)[0] for t in (y, expected)), 2e-4
    )
    assert_close(torch.export.export(layer, (x,)).module()(x), expected, 2e-5)


def make_response(*shape):
    return torch.ones(shape, dtype=torch.complex64)


INVALID_CALLS = [
    (
        lambda: sk.spectral_conv(torch.ones(2, 4, 4), torch.ones(2, 4, 3)),
        "response must be a complex tensor; got torch.float32",
    ),
    (lambda: sk.spectral_conv(torch.ones(2, 4, 4), make_response(2)), "1, 2 or 3 of frequency; got"),
    (
        lambda: sk.spectral_conv(torch.ones(2, 4, 4), make_response(2, 4, 4)),
        r"response must have the shape \(M, 4, 3\)",
    ),
    (lambda: sk.spectral_conv(torch.ones(5, 4, 4), make_response(2, 4, 3)), "x must have 2 channels; got 5"),
    (
        lambda: sk.GlobalFilter2d(3, 4)(torch.ones(2, 3, 4, 5)),
        r"\(N, 3, 4, 4\), or \(N, 16, 3\) as tokens; got",
    ),
    (lambda: sk.GlobalFilter2d(3, (4, 4, 4)), "size must be one number or 2"),
]


@pytest.mark.parametrize(
    ("invalid_call", "message"), INVALID_CALLS, ids=[message for _, message in INVALID_CALLS]
)
def test_spectral_conv_and_global_filter_errors_name_the_argument(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()
