"""`sin_linear` and `SinLinear`."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sinbasis_kernels as sk
from sinbasis_kernels.sine import reference

from ..harness.compare import DEVICE, DTYPES, assert_close, assert_matches, each_dtype, randn
from .test_values import TUNABLE_NAMES

# Each entry is the shape of x, out_features, and the options of `assert_case_matches`.
CASES = {
    "tunable": ((16, 200), 70, {}),
    "fixed": ((3, 64), 130, {"tunable_names": (), "has_bias": False}),
    "batch of 64": ((64, 20), 9, {"basis": "cos"}),
    "large batch": ((5, 13, 20), 9, {}),
    "no batch axis": ((7,), 5, {"tunable_names": ("phase",), "basis": "identity"}),
    "sizes of 1": ((4, 1), 1, {"tunable_names": ("amplitude",)}),
    "angles up to 100": ((2, 3, 40), 16, {"weight_scale": 25}),
}


def assert_case_matches(
    shape, out_features, dtype, tunable_names=TUNABLE_NAMES, has_bias=True, basis="sin", weight_scale=1
):
    tensors = {
        "x": randn(*shape, dtype=dtype),
        "weight": randn(out_features, shape[-1]) * weight_scale,
        "bias": randn(out_features) if has_bias else None,
        **{name: 1 + randn(out_features) / 4 for name in tunable_names},
    }
    if dtype == torch.float64:
        tensors = {name: None if tensor is None else tensor.double() for name, tensor in tensors.items()}
    functions = (
        functools.partial(function, basis=basis) for function in (sk.sin_linear, reference.sin_linear)
    )
    assert assert_matches(*functions, tensors).dtype == dtype


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_sin_linear_on_listed_cases_matches_reference(backend, name, dtype):
    shape, out_features, options = CASES[name]
    assert_case_matches(shape, out_features, dtype, **options)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["tunable", "fixed", "large batch"])
def test_sin_linear_with_chunked_rows_matches_reference(monkeypatch, name, dtype):
    monkeypatch.setattr("sinbasis_kernels.sine.torch_impl._CPU_CHUNK_ELEMENTS", 100)
    shape, out_features, options = CASES[name]
    with sk.backend("torch"):
        assert_case_matches(shape, out_features, dtype, **options)


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(2, 70), st.integers(2, 150)),
    out_features=st.integers(4, 150),
    dtype=st.sampled_from(DTYPES),
    tunable_names=st.sets(st.sampled_from(TUNABLE_NAMES)).map(sorted),
    has_bias=st.booleans(),
)
def test_sin_linear_on_random_cases_matches_reference(
    backend, shape, out_features, dtype, tunable_names, has_bias
):
    torch.manual_seed(0)
    assert_case_matches(shape, out_features, dtype, tunable_names, has_bias)


@pytest.mark.parametrize("basis", ["sin", "cos", "identity"])
def test_sin_linear_layer_with_same_seed_matches_base_class(backend, basis):
    base_layer = nn.Linear(6, 4).to(DEVICE)
    torch.manual_seed(0)
    layer, x = sk.SinLinear(6, 4, tunable=True, basis=basis).to(DEVICE), randn(5, 3, 6).transpose(0, 1)
    assert isinstance(layer, nn.Linear)
    assert_close(layer(x).relu_(), base_layer(x).relu(), 2e-5)


def test_sin_linear_with_invalid_argument_raises_with_argument_name():
    with pytest.raises(ValueError, match=r"x must have 6 features on its last axis; got the shape \(2, 5\)"):
        sk.SinLinear(6, 4)(torch.ones(2, 5))
    with pytest.raises(ValueError, match=r"weight must have the shape \(out_features, in_features\)"):
        sk.sin_linear(torch.ones(2, 5), torch.ones(5))
    with pytest.raises(ValueError, match=r"frequency must have the shape \(4,\)"):
        sk.sin_linear(torch.ones(2, 5), torch.ones(4, 5), frequency=torch.ones(5))
