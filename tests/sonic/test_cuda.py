"""Compares the CUDA core with the reference. Without a GPU, the same sources run on host threads.

The sanitizer runs select tests by name, with `-k branches` and `-k "branches or large"`.
"""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinbasis_kernels as sk
from sinbasis.profiling import baselines
from sinbasis_kernels.runtime import extension
from sinbasis_kernels.sonic import reference

from ..harness import emulator
from ..harness.compare import DEVICE, DTYPES, assert_close, assert_matches, each_dtype, randn
from .test_tables import assert_spectral_conv_matches
from .test_values import DEPTHWISE, EVERY_OPTION, Case

pytestmark = pytest.mark.triton  # for the mixers, and the final reduction of the modes' gradient
needs_emulator = pytest.mark.skipif(DEVICE == "cuda", reason="needs the emulated GPUs")
make_core_case = functools.partial(Case, batch_size=1, mode_count=2, **DEPTHWISE)
ON_CHIP = "an FFT on chip"
ONE_PASS, TWO_PASSES = f"{ON_CHIP}, and a pass along one axis", f"{ON_CHIP}, and passes along two axes"


@pytest.fixture(autouse=True)
def select_gpu(monkeypatch):
    """Force the CUDA backend on an emulated H100, and yield a function that selects another emulated GPU."""
    install_emulator = functools.partial(emulator.install_emulator, monkeypatch)
    install_emulator(emulator.H100)
    with sk.backend("cuda"):
        yield install_emulator


def assert_core_matches(case, dtype=torch.float32):
    """Compare with the reference.

    In float32 without mixers, the tolerances are a tenth of the defaults. The gradient of x is a transform
    like the output, so it has the output's tolerance.
    """
    functions = (functools.partial(case.call_function, f) for f in (sk.sonic_conv, reference.sonic_conv))
    is_float32_core = dtype == torch.float32 and not case.in_channels
    tolerances = {"output": 2e-6, "x": 2e-6, "modes": 2e-5, "bias": 2e-5} if is_float32_core else None
    y = assert_matches(*functions, case.make_tensors(dtype), tolerances=tolerances)
    assert y.dtype == dtype
    assert (y.movedim(1, -1) if case.channels_last else y).is_contiguous()


def explain_core(size, **options):
    """Return the step that `sk.explain` reports for a depthwise layer's forward pass on `size`."""
    layer = getattr(sk, f"Sonic{len(size)}d")(1, 1, depthwise=True, device=DEVICE, **options)
    with torch.no_grad():
        return sk.explain(layer, randn(1, *size)).steps[0]


# Each radix as the only stage along the height, and then with twiddles, as the first of two stages.
@pytest.mark.parametrize("radix", [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16])
def test_cuda_core_with_each_radix_matches_reference(radix):
    assert_core_matches(make_core_case((radix, 2 * radix)))
    assert_core_matches(make_core_case((radix * radix, radix)))


@pytest.mark.parametrize("length", [1, 2, 7, 30, 105, 486, 1250, 3375, 4096, 4802, 65536])
def test_cuda_core_on_signals_matches_reference(length):
    assert_core_matches(make_core_case((length,), mean=3))


@pytest.mark.parametrize(
    "size", [(128, 128), (160, 160), (224, 224), (343, 125), (256, 240), (20, 28, 24), (3, 192, 168)], ids=str
)
def test_cuda_core_on_large_planes_and_volumes_matches_reference(size):
    assert_core_matches(make_core_case(size, mode_count=1, mean=3))


# Each case, and its method on a GPU with 12 KB of shared memory. Together they cover every kernel branch.
BRANCH_CASES = {
    "several planes for each block": (make_core_case((8, 16), batch_size=17, spacing="per-sample"), ON_CHIP),
    "saved spectrum in global memory": (make_core_case((30, 40), batch_size=3, spacing=(0.7, 2.5)), ON_CHIP),
    "odd plane": (make_core_case((9, 15), mean=3), ON_CHIP),
    "axes of 1 and 2": (make_core_case((1, 2), batch_size=3), ON_CHIP),
    "plane with every option": (make_core_case((5, 7), channels_last=True, **EVERY_OPTION), ON_CHIP),
    "vectorized accesses and zero boundary": (
        make_core_case((9, 16), boundary="zeros", has_bias=False),
        ON_CHIP,
    ),
    "signal with every option": (make_core_case((35,), **EVERY_OPTION), ON_CHIP),
    "stride greater than the size": (make_core_case((6, 8), stride=(7, 1 << 40)), ON_CHIP),
    "long signal": (make_core_case((4096,), mode_count=1), ONE_PASS),
    "long odd signal": (make_core_case((1575,), mode_count=1, stride=4), ONE_PASS),
    "large plane": (make_core_case((54, 64), mode_count=1), ONE_PASS),
    "large plane with every option": (make_core_case((27, 35), mode_count=1, **EVERY_OPTION), ONE_PASS),
    "volume": (make_core_case((4, 5, 8), spacing=(3.0, 0.7, 0.9), mean=3), ONE_PASS),
    "odd volume": (make_core_case((5, 3, 7), stride=(1, 2, 3)), ONE_PASS),
    "workspace row wider than the tile": (
        make_core_case((1, 4, 3), channels_last=True, **EVERY_OPTION),
        ONE_PASS,
    ),
    "volume of large slices": (make_core_case((3, 28, 56), mode_count=1), TWO_PASSES),
    "volume with every option": (make_core_case((2, 15, 28), mode_count=1, **EVERY_OPTION), TWO_PASSES),
}


@pytest.mark.parametrize("name", BRANCH_CASES)
def test_cuda_core_branches_match_reference(select_gpu, name):
    select_gpu(emulator.GPU_WITH_12_KB)
    case, expected = BRANCH_CASES[name]
    assert_core_matches(case)
    assert DEVICE == "cuda" or explain_core(case.size, boundary=case.boundary).method == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [(10, 24), (5, 6), (3, 4, 8), (320,)], ids=str)
def test_cuda_core_branches_in_half_precision_match_reference(size, dtype):
    assert_core_matches(make_core_case(size, mean=3), dtype)


@pytest.mark.parametrize("size", [(14, 14), (7, 9), (1, 2), (20,), (105,), (4, 5, 6), (54, 64)], ids=str)
def test_cuda_core_branches_with_table_match_reference(select_gpu, size):
    select_gpu(emulator.GPU_WITH_12_KB)
    assert_spectral_conv_matches((2, *size), None, 2, None, torch.float32, channels_last=size == (14, 14))


@each_dtype
def test_cuda_backend_with_mixers_runs_them_on_triton(dtype):
    assert_core_matches(Case((12, 10), channels_last=True), dtype)
    layer = sk.Sonic2d(1, 1, modes=8, device=DEVICE)  # Other backends would mix on the spectrum.
    backends = [step.route for step in sk.explain(layer, randn(1, 4, 4, dtype=dtype)).steps]
    assert backends == ["triton", "cuda", "triton"] * 2


SEVEN_SMOOTH_LENGTHS = [n for n in range(1, 700) if 210**10 % n == 0]


@settings(max_examples=30)
@given(
    case=st.builds(
        make_core_case,
        size=st.one_of(
            st.tuples(*[st.sampled_from([n for n in SEVEN_SMOOTH_LENGTHS if n <= max_length])] * rank)
            for rank, max_length in ((1, 700), (2, 36), (3, 10))
        ).filter(lambda size: max(size) > 2),
        batch_size=st.integers(1, 2),
        has_bias=st.booleans(),
        stride=st.integers(1, 3),
        boundary=st.sampled_from(["circular", "zeros"]),
        spacing=st.sampled_from([1.0, 0.6, "per-sample"]),
        channels_last=st.booleans(),
    ),
    dtype=st.sampled_from(DTYPES),
    device_index=st.sampled_from([emulator.GPU_WITH_99_KB, emulator.GPU_WITH_12_KB]),
)
def test_cuda_core_on_generated_cases_matches_reference(select_gpu, case, dtype, device_index):
    torch.manual_seed(0)
    select_gpu(device_index)
    case.assert_matches_reference(dtype)


@pytest.mark.parametrize("diffusion", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_core_with_extreme_raw_modes_matches_reference(diffusion, dtype):
    layer = sk.Sonic2d(4, 4, depthwise=True, diffusion=diffusion, device=DEVICE, dtype=dtype)
    layer.raw_modes.data[0, 2], layer.raw_modes.data[1, 2] = 100, -100
    layer.raw_modes.data[2, 4:6], layer.raw_modes.data[3, 1] = 0, 1000
    x, reference_model = randn(2, 4, 6, 8, dtype=dtype), baselines.make_reference_model(layer)
    y, expected = layer(x), reference_model(x.double())
    grads = [
        torch.autograd.grad(t.sum(), next(m.parameters()))[0]
        for t, m in ((y, layer), (expected, reference_model))
    ]
    for channel in range(4):
        assert_close(y[:, channel], expected[:, channel], 2e-6 if dtype == torch.float32 else 2e-2)
    assert_close(*grads, 2e-4 if dtype == torch.float32 else 6e-2)


def test_cuda_core_with_misaligned_input_and_table_matches_reference():
    x, table = randn(2 * 8 * 16 + 1)[1:].view(1, 2, 8, 16), randn(8 * 9 * 2 + 1)[1:].view(8, 9, 1, 2)
    layer = sk.GlobalFilter2d(1, (8, 16), device=DEVICE)
    layer.complex_weight.data = table
    assert_close(
        layer(x.view(2, 1, 8, 16)), baselines.make_reference_model(layer)(x.view(2, 1, 8, 16).double()), 2e-6
    )


@pytest.mark.parametrize("size", [(6, 8), (3, 4, 5)], ids=str)
def test_cuda_core_with_nan_sample_leaves_other_samples_bitwise_equal(size):
    layer = getattr(sk, f"Sonic{len(size)}d")(1, 1, depthwise=True, device=DEVICE)
    x, results = randn(70 if len(size) == 2 else 3, 1, *size), []
    x_with_nan = x.clone()
    x_with_nan.view(-1)[0] = torch.nan
    for inputs in (x.requires_grad_(), x_with_nan.requires_grad_()):
        y = layer(inputs)
        results.append((y, *torch.autograd.grad(y, inputs, y)))
    for expected, actual in zip(*results, strict=True):
        assert actual[0].isnan().all()
        assert torch.equal(expected[1:], actual[1:])


def test_cuda_core_in_float16_has_no_intermediate_overflow():
    case = make_core_case((256, 256), mode_count=1, has_bias=False)
    tensors = case.make_tensors(torch.float16)
    tensors["x"].fill_(600)
    assert_close(
        case.call_function(sk.sonic_conv, **tensors),
        case.call_function(reference.sonic_conv, **tensors),
        2e-3,
    )


@needs_emulator
@pytest.mark.parametrize(
    ("size", "device_index", "expected"),
    [
        ((224, 224), emulator.H100, ON_CHIP),
        ((160, 160), emulator.GPU_WITH_99_KB, ONE_PASS),
        ((128, 128), emulator.GPU_WITH_99_KB, ON_CHIP),
        ((49152,), emulator.H100, ON_CHIP),
        ((2, 160, 160), emulator.H100, ONE_PASS),
        ((2, 128, 128), emulator.GPU_WITH_99_KB, TWO_PASSES),
    ],
    ids=str,
)
def test_cuda_plan_method_depends_on_shared_memory(select_gpu, size, device_index, expected):
    select_gpu(device_index)
    step = explain_core(size)
    pass_count = [ON_CHIP, ONE_PASS, TWO_PASSES].index(expected)
    assert (step.route, step.method) == ("cuda", expected)
    assert step.moved == pytest.approx((2 + 4 * pass_count) * 4 * torch.Size(size).numel(), abs=100)


@pytest.mark.parametrize(
    ("size", "reason"),
    [((11, 8), "a prime factor above 7"), ((4096, 64), "too long"), ((2, 65536), "too long")],
)
def test_cuda_plan_with_unsupported_size_reports_reason(size, reason):
    step = explain_core(size)
    assert step.route == "none"
    assert step.reason.startswith("CUDA can't run the stage 'spectral core'")
    assert reason in step.reason


def test_cuda_core_in_float64_raises_backend_error():
    with pytest.raises(sk.BackendError, match="the input is float64"):
        sk.Sonic1d(1, 1, depthwise=True, device=DEVICE)(randn(1, 8, dtype=torch.float64))


@needs_emulator
def test_cuda_plan_with_invalid_device_raises_runtime_error(monkeypatch):
    monkeypatch.setattr(extension, "get_device_index", lambda x: 99)
    with pytest.raises(RuntimeError, match="CUDA failed to select the GPU: invalid device ordinal"):
        sk.Sonic1d(1, 1, depthwise=True)(randn(1, 8))


def test_cuda_core_under_compile_has_no_graph_break():
    torch.compiler.reset()
    layer, x = sk.Sonic2d(1, 2, modes=8, device=DEVICE), randn(2, 1, 6, 8)
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert_close(y, baselines.make_reference_model(layer)(x.double()), 2e-5)


@pytest.mark.gpu
def test_cuda_core_in_cuda_graph_on_side_stream_uses_updated_modes():
    from sinbasis.profiling.timing import capture_graph

    layer, x, results = sk.Sonic3d(4, 4, modes=2, device=DEVICE), randn(2, 4, 8, 16, 16), []
    replay = capture_graph(lambda: results.append(layer(x).detach()))
    layer.raw_modes.data *= 1.5
    replay()
    assert_close(results[-1], baselines.make_reference_model(layer)(x.double()), 2e-5)
