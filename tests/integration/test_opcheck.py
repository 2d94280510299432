"""The registered ops and their backward ops pass `torch.library.opcheck`."""

import pytest
import torch

from ..harness.compare import randn


@pytest.fixture
def x():
    return randn(2, 4, 6, 5)


def opcheck_forward_and_backward(name, backend, arguments, differentiable_output_count=1):
    """Run `opcheck` on an op and its backward op. `arguments` follows the op's schema, after `backend`."""
    forward, backward = (getattr(torch.ops.sinbasis, op) for op in (name, f"{name}_backward"))
    results = forward(backend, *arguments)
    results = results if isinstance(results, tuple) else (results,)
    for op, op_arguments in (
        (forward, arguments),
        (backward, (True, *results[:differentiable_output_count], *results[1:], *arguments)),
    ):
        report = torch.library.opcheck(op, (backend, *op_arguments))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels-last"])
def test_sonic_and_sine_conv_ops_pass_opcheck(backend, x, channels_last):
    sonic_tensors = (x, randn(2, 7), randn(2, 4), randn(3, 2), randn(3), None)
    sonic_arguments = (*sonic_tensors, [1, 2], False, True, False, channels_last)
    sine_params = (randn(3, 4, 3, 3), randn(3), None, randn(3))
    weight_arguments = (*sine_params, "sin", torch.float16, channels_last, False)
    conv_arguments = (x, *sine_params, randn(3), "cos", [1, 1], [1, 1], [1, 1], 1, channels_last)
    cases = {"sonic_conv": sonic_arguments, "sine_weight": weight_arguments, "sine_conv": conv_arguments}
    for name, arguments in cases.items():
        opcheck_forward_and_backward(name, backend, arguments)


@pytest.mark.slow
def test_sonic_block_op_passes_opcheck(backend, x):
    tensors = (
        x,
        randn(6, 7),
        randn(6, 4),
        randn(3, 6),
        randn(3),
        randn(3),
        randn(3),
        randn(3, 4),
        *[None] * 3,
    )
    options = ([1, 1], False, 0, 1e-5, "relu", True, True, False, True)
    opcheck_forward_and_backward("sonic_block", backend, (*tensors, *options), 3)


@pytest.mark.parametrize("uses_batch_statistics", [True, False])
def test_block_linear_and_capsule_ops_pass_opcheck(backend, x, uses_batch_statistics):
    pool_arguments = ([2, 3], uses_batch_statistics)
    row_count = 2 if uses_batch_statistics else 70
    sine_params = (randn(3, 4, 1, 3), randn(3), None, randn(3))
    cases = {
        "max_pool_stats": (x, randn(4), *pool_arguments),
        "sine_conv_max_pool_stats": (x, *sine_params, randn(3), "sin", *pool_arguments),
        "norm_relu": (x, randn(4), randn(4).exp(), randn(4), randn(4), 1e-5, uses_batch_statistics),
        "sine_linear": (randn(row_count, 5), randn(3, 5), *sine_params[1:], randn(3), "cos"),
        "route_capsules": (x[0], randn(6, 6, 5), 2, 3),
    }
    for name, arguments in cases.items():
        opcheck_forward_and_backward(name, backend, arguments, 3 if "pool_stats" in name else 1)
