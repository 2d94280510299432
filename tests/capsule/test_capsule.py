"""`SinCapsule` against the reference implementation of dynamic routing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinbasis_kernels as sk
from sinbasis_kernels.capsule import reference

from ..harness.compare import DEVICE, DTYPES, assert_close, assert_layer_matches, each_dtype, randn

# Each entry is the batch size, (in_capsules, in_dim, out_capsules, out_dim), and the layer's options.
CASES = {
    "digits": (3, (6, 8, 10, 16), {"tunable": True}),
    "several batch tiles": (19, (5, 4, 3, 5), {"basis": "cos"}),
    "one iteration": (2, (4, 3, 2, 3), {"iterations": 1}),
    "two iterations": (2, (4, 20, 5, 2), {"iterations": 2}),
    "five iterations": (2, (4, 3, 4, 4), {"iterations": 5}),
    "one output capsule": (2, (3, 1, 1, 7), {}),
}


def assert_case_matches(batch_size, sizes, options, dtype):
    layer = sk.SinCapsule(*sizes, **options, device=DEVICE, dtype=torch.promote_types(dtype, torch.float32))
    # Votes of this magnitude give strongly non-uniform coupling coefficients.
    x = (3 * randn(batch_size, *sizes[:2])).to(dtype)
    assert assert_layer_matches(layer, x).dtype == dtype


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_sin_capsule_on_listed_cases_matches_reference(backend, name, dtype):
    assert_case_matches(*CASES[name], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sin_capsule_with_chunked_input_matches_reference(monkeypatch, dtype):
    monkeypatch.setattr("sinbasis_kernels.capsule.torch_impl._CPU_CHUNK_ELEMENTS", 1)
    with sk.backend("torch"):
        assert_case_matches(3, (40, 4, 3, 5), {"iterations": 4}, dtype)


@settings(max_examples=8)
@given(
    batch_size=st.integers(1, 20),
    sizes=st.tuples(st.integers(2, 6), st.integers(2, 17), st.integers(2, 9), st.integers(2, 9)),
    iterations=st.integers(1, 4),
    dtype=st.sampled_from(DTYPES),
)
def test_sin_capsule_on_random_cases_matches_reference(backend, batch_size, sizes, iterations, dtype):
    torch.manual_seed(0)
    assert_case_matches(batch_size, sizes, {"iterations": iterations}, dtype)


def test_reference_route_capsules_on_two_votes_matches_closed_form():
    """The votes are (2, 0). Iteration 1 gives the vote sums (1, 0), outputs (½, 0) and logits (1, 0)."""
    y = reference.route_capsules(torch.ones(1, 1, 1), torch.tensor([[[2.0]], [[0.0]]]), 2, 2)
    vote_sum = 2 * torch.e / (torch.e + 1)
    assert y.flatten().tolist() == pytest.approx([vote_sum**2 / (1 + vote_sum**2), 0])


def test_sin_capsule_with_zero_input_has_zero_output_and_gradients(backend):
    layer = sk.SinCapsule(3, 2, 2, 4, device=DEVICE)
    x = torch.zeros(2, 3, 2, device=DEVICE, requires_grad=True)
    y = layer(x)
    assert not any(tensor.any() for tensor in (y, *torch.autograd.grad(y.sum(), [x, layer.raw_weight])))


def test_sin_capsule_with_nan_in_one_sample_preserves_other_samples(backend):
    layer, x = sk.SinCapsule(3, 2, 2, 4, device=DEVICE), randn(3, 3, 2)
    expected = layer(x)
    x[0, 0, 0] = torch.nan
    assert layer(x)[0].isnan().all()
    assert torch.equal(layer(x)[1:], expected[1:])


def test_sin_capsule_in_forward_does_not_save_votes(backend):
    layer, x, saved_shapes = sk.SinCapsule(5, 4, 10, 16, device=DEVICE), randn(2, 5, 4), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_shapes.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        layer(x)
    assert set(saved_shapes) == {x.shape, layer.raw_weight.shape, (3, 2, 10, 16)}


def test_sin_capsule_with_same_seed_matches_base_class():
    base_layer, x = sk.Capsule(3, 2, 2, 4), torch.randn(2, 3, 2)
    for basis in ("sin", "cos", "identity"):
        torch.manual_seed(0)
        assert_close(sk.SinCapsule(3, 2, 2, 4, basis=basis)(x), base_layer(x), 2e-5)


@pytest.mark.triton
def test_sin_capsule_with_invalid_argument_raises_with_cause():
    with pytest.raises(ValueError, match=r"x must have the shape \(N, 3, 2\).*got \(5, 2, 3\)"):
        sk.SinCapsule(3, 2, 2, 4)(torch.ones(5, 2, 3))
    with pytest.raises(ValueError, match="iterations must be an integer of at least 1; got 0"):
        sk.SinCapsule(3, 2, 2, 4, iterations=0)
    with sk.backend("triton"), pytest.raises(sk.BackendError, match="of up to 8192"):
        sk.SinCapsule(3, 2, 100, 16, device=DEVICE)(randn(1, 3, 2))
