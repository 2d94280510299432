"""The planner's choices, and the properties that hold for each method of the core."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sinbasis_kernels as sk
from sinbasis_kernels.sonic import plan, stages
from sinbasis_kernels.sonic.params import SpectralCoreArgs, TransformConfig
from sinbasis_kernels.utils.precision import Tf32

from ..harness.compare import DEVICE, assert_close, each_dtype, randn, to_channels_last

# The size, channel count and mode count, and the method that the Triton implementation selects.
METHOD_CASES = {
    "plane": ((12, 15), 3, 2, plan.FUSED_PLANE),
    "signal": ((30,), 3, 2, plan.AXIS_DFT),
    "large plane": ((135, 6), 3, 2, plan.AXIS_DFT),
    "volume": ((6, 5, 8), 3, 2, plan.SLICE_DFT),
    "wide volume": ((3, 3, 130), 2, 1, plan.AXIS_DFT),
    "long signal": ((600,), 3, 2, plan.LIBRARY_FFT),
    "many modes": ((6, 5, 4), 1, 8, plan.LIBRARY_FFT),
}


@pytest.fixture(params=METHOD_CASES)
def case(request, backend):
    """Return a layer, an input size, and the expected method."""
    size, channel_count, mode_count, method = METHOD_CASES[request.param]
    layer = getattr(sk, f"Sonic{len(size)}d")(channel_count, channel_count, modes=mode_count, device=DEVICE)
    return layer, size, method if backend == "triton" else plan.TORCH_FFT


def test_explain_reports_the_selected_method(case):
    layer, size, method = case
    steps = sk.explain(layer, randn(1, layer.in_channels, *size)).steps
    assert [step.method.startswith(method) for step in steps if "core" in step.stage] == [True, True]


def test_sonic_layer_commutes_with_shifts_on_each_axis(case):
    layer, size, _ = case
    x, axes = randn(layer.in_channels, *size), range(1, len(size) + 1)
    y, *shifted_outputs = layer(torch.stack([x, *(x.roll(axis, axis) for axis in axes)]))
    for axis, result in zip(axes, shifted_outputs, strict=True):
        assert_close(result, y.roll(axis, axis), 2e-5)


def test_sonic_layer_on_finer_grid_samples_the_same_function(case):
    layer, size, _ = case
    factors = (2, 1, 3)[: len(size)]

    def sample_sinusoids(size):
        angles = torch.meshgrid(
            [torch.arange(n, dtype=torch.float64) * (2 * torch.pi / n) for n in size], indexing="ij"
        )
        x = torch.sin(sum(angles) + 1) + torch.cos(2 * angles[0] - sum(angles))
        return x.expand(layer.in_channels, *size).to(DEVICE, torch.float32)

    fine_output = layer(
        sample_sinusoids([n * f for n, f in zip(size, factors, strict=True)]),
        spacing=[1 / f for f in factors],
    )
    assert_close(
        fine_output[(..., *(slice(None, None, f) for f in factors))], layer(sample_sinusoids(size)), 2e-5
    )


@pytest.mark.slow
@each_dtype
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_sonic_layer_with_nan_sample_leaves_other_samples_bitwise_equal(case, dtype):
    layer, size, _ = case
    x = randn(5 if layer.rank == 2 else 2, layer.in_channels, *size, dtype=dtype)
    x_with_nan = x.clone()
    x_with_nan.view(-1)[0] = torch.nan
    results = []
    for inputs in (x.requires_grad_(), x_with_nan.requires_grad_()):
        y = layer(inputs)
        results.append((y, *torch.autograd.grad(y, inputs, y)))
    for expected, actual in zip(*results, strict=True):
        assert actual[0].isnan().all()
        assert torch.equal(expected[1:], actual[1:])


@pytest.mark.parametrize(
    ("size", "dtype", "has_wgmma", "method"),
    [
        ((128, 128), torch.bfloat16, True, plan.FUSED_PLANE),
        ((128, 128), torch.float32, True, plan.AXIS_DFT),
        ((128, 128), torch.bfloat16, False, plan.AXIS_DFT),
        ((512, 512), torch.bfloat16, True, plan.AXIS_DFT),
        ((513, 8), torch.bfloat16, True, plan.LIBRARY_FFT),
        ((128, 128, 128), torch.bfloat16, True, plan.SLICE_DFT),
        ((128, 128, 128), torch.float16, True, plan.AXIS_DFT),
        ((19, 384, 384), torch.bfloat16, True, plan.AXIS_DFT),
        ((300, 1), torch.float32, True, plan.LIBRARY_FFT),
    ],
    ids=str,
)
def test_select_triton_plan_depends_on_size_dtype_and_wgmma(size, dtype, has_wgmma, method):
    config = TransformConfig((1,) * len(size), False, True, (False, False))
    assert plan.select_triton_plan(size, config, False, dtype, Tf32.OFF, has_wgmma).method == method


@pytest.mark.parametrize(
    ("channel_counts", "dtype", "uses_triton", "expected"),
    [
        ((32, 16, 32), torch.float32, False, (False, False)),
        ((1, 16, 32), torch.float32, False, (True, False)),
        ((1, 16, 32), torch.float32, True, (True, False)),
        ((1, 16, 32), torch.bfloat16, True, (False, False)),
        ((4, 32, 4), torch.bfloat16, True, (True, True)),
        ((4, 64, 4), torch.bfloat16, True, (False, False)),
        ((4, 64, 4), torch.bfloat16, False, (True, True)),
    ],
    ids=str,
)
def test_select_spectral_mixers_depends_on_channel_counts(channel_counts, dtype, uses_triton, expected):
    assert plan.select_spectral_mixers(*channel_counts, 3, dtype, uses_triton) == expected


class AllocationRecorder(TorchDispatchMode):
    """Records the size in bytes of each image or volume that a torch operation allocates."""

    def __init__(self):
        super().__init__()
        self.allocated_bytes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if (
            isinstance(result, torch.Tensor)
            and result.ndim > 3
            and not any(r.alias_info for r in function._schema.returns)
        ):
            self.allocated_bytes.append(result.nbytes)
        return result


@pytest.mark.triton
@pytest.mark.parametrize(
    ("size", "stride", "zero_padded", "channels_last"),
    [
        ((9, 12), 2, True, False),
        ((9, 12), 1, False, True),
        ((131, 5), 2, False, False),
        ((5, 6, 7), 1, False, False),
        ((5, 6, 7), 2, True, True),
    ],
    ids=str,
)
def test_triton_core_allocates_only_the_planned_temporaries(size, stride, zero_padded, channels_last):
    config = TransformConfig((stride,) * len(size), zero_padded, True, (channels_last, channels_last))
    x, grad_y = (
        randn(*shape, dtype=torch.bfloat16)
        for shape in ((1, 2, *size), config.get_output_shape((1, 2, *size)))
    )
    x, grad_y = (to_channels_last(t) if channels_last else t for t in (x, grad_y))
    arguments = x, SpectralCoreArgs(randn(2, 5 + len(size)), None, None, None, None, config), Tf32.OFF
    for stage, grad_arguments, result in ((stages.CORE, (), grad_y), (stages.CORE_BACKWARD, (grad_y,), x)):
        with AllocationRecorder() as recorder:
            stage("triton", *grad_arguments, *arguments)
        method, temporary_bytes = stage.describe("triton", *grad_arguments, *arguments)
        mean_reduction_bytes = (
            0 if zero_padded or method == plan.FUSED_PLANE else sum(t.nbytes for t in (*grad_arguments, x))
        )
        assert temporary_bytes == 2 * (sum(recorder.allocated_bytes) - result.nbytes) + mean_reduction_bytes


def test_explain_reports_total_bytes_moved(backend):
    """With C channels and M modes, the fused plane kernel moves (5 + 10 M/C) · x.nbytes, plus parameters."""
    layer, x = sk.Sonic2d(8, 8, modes=2, device=DEVICE), randn(2, 8, 32, 32).requires_grad_()
    explanation = sk.explain(layer, x)
    # The torch implementation also writes and reads five half spectra.
    plane_count = 10 if backend == "triton" else 10 + 5 * 2 * 34 / 32
    assert explanation.moved == pytest.approx((5 + plane_count / 4) * x.nbytes, rel=0.01)
    assert f"{explanation.moved / 1e6:.2f} MB" in str(explanation)
