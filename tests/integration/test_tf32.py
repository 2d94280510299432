"""TF32 operands are rounded to nearest, so a layer has no systematic gain error."""

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis.profiling import baselines

from ..harness.compare import DEVICE, assert_close, randn

pytestmark = pytest.mark.triton
LAYERS = {
    "convolution": (lambda: sk.SinConv2d(16, 32, 3, padding=1, bias=False), (2, 16, 12, 12)),
    "linear": (lambda: sk.SinLinear(96, 96, bias=False), (32, 96)),
    "mixers": (lambda: sk.Sonic1d(64, 64, modes=16, bias=False), (2, 64, 64)),
    "SONIC block": (lambda: sk.SonicBlock1d(32, 32, modes=8, activation="gelu"), (2, 32, 64)),
    "small fan-in block": (lambda: sk.SinConvBlock2d(3, 32, pool=1).eval(), (2, 3, 12, 12)),
}


@pytest.fixture(autouse=True)
def _enable_tf32_kernels():
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    with sk.backend("triton"):
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_tf32_output_and_gradient_have_unit_gain(name):
    """Truncation gives a gain error of −7e-4 for each product."""
    build_layer, shape = LAYERS[name]
    layer, x = build_layer().to(DEVICE), randn(*shape).requires_grad_()
    outputs = layer(x), baselines.make_reference_model(layer)(x.double())
    gradients = [torch.autograd.grad(y, x, outputs[1].detach().to(y.dtype))[0] for y in outputs]
    for actual, expected in (outputs, gradients):
        assert_close(actual, expected, 2e-3)
        gain = (actual.double() * expected).sum() / expected.double().square().sum()
        assert abs(gain.item() - 1) < 1e-4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter warns about the invalid values.
def test_tf32_rounding_keeps_nan_and_infinity():
    canonical_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32).item()
    x = torch.tensor(
        [[canonical_nan], [torch.inf], [-torch.inf], [0.0], [1 + 2**-10 - 2**-13]], device=DEVICE
    )
    expected = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [0.0], [1 + 2**-10]], device=DEVICE)
    actual = sk.sin_linear(x, torch.ones(1, 1, device=DEVICE), basis="identity")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
