"""Comparison of a result and its gradients with the float64 reference."""

import contextlib

import pytest
import torch

from sinbasis.profiling import baselines
from sinbasis_kernels.utils.precision import compute_relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The documented relative tolerances of (an output, a gradient). They are repeated here, so that a change to
# the package's constants can't loosen the tests.
TOLERANCES = {
    torch.float32: (2e-5, 2e-4),
    torch.float16: (2e-3, 1e-2),
    torch.bfloat16: (2e-2, 6e-2),
    torch.float64: (1e-11, 1e-10),
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


def randn(*shape, dtype=torch.float32):
    """Return `torch.randn(shape)` on DEVICE. It is sampled on the CPU, so a GPU gets the same values."""
    return torch.randn(shape).to(DEVICE, dtype)


def to_channels_last(x):
    """Return `x`, of any rank, with axis 1 innermost in memory."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@contextlib.contextmanager
def deterministic_mode():
    """Enable deterministic mode, which fills new tensors with NaN and so exposes any unwritten element."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_close(actual, expected, tolerance, name="output"):
    """Assert that the shapes are equal, and that the relative error is at most `tolerance`."""
    assert actual.shape == expected.shape, name
    error = compute_relative_error(actual.detach(), expected.detach())
    assert error <= tolerance, f"{name} has a relative error of {error:.1e}; the tolerance is {tolerance:.0e}"


def assert_matches(function, reference, tensors, dtype=None, tolerances=None):
    """Compare function(**tensors), and every tensor's gradient, with `reference`. Return the output.

    `tolerances` maps "output" or a tensor's name to a tolerance that replaces the default for `dtype`.
    """
    inputs = {name: t.detach().requires_grad_() for name, t in tensors.items() if t is not None}
    float64_inputs = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
    with deterministic_mode():
        output = function(**inputs)
        grad_output = torch.randn_like(output)
        output.backward(grad_output)
    expected = reference(**float64_inputs)
    expected.backward(grad_output.double())
    output_tolerance, gradient_tolerance = TOLERANCES[dtype or output.dtype]
    tolerances = tolerances or {}
    assert_close(output, expected, tolerances.get("output", output_tolerance))
    for name, tensor in inputs.items():
        tolerance = tolerances.get(name, gradient_tolerance)
        assert_close(tensor.grad, float64_inputs[name].grad, tolerance, f"the gradient of {name}")
    return output


def assert_layer_matches(layer, x, grad_mask=1):
    """Apply `assert_matches` to a layer and its reference. `grad_mask` multiplies the output's gradient."""

    def make_functional(module, prefix):
        def call_module(x, **parameters):
            y = torch.func.functional_call(module, {prefix + name: p for name, p in parameters.items()}, x)
            y.register_hook(lambda grad_y: grad_y * grad_mask)
            return y

        return call_module

    tensors = {"x": x, **dict(layer.named_parameters())}
    reference_model = baselines.make_reference_model(layer)
    return assert_matches(make_functional(layer, ""), make_functional(reference_model, "layer."), tensors)
