"""Backends, `explain`, and the autotuning that "auto" does on a GPU."""

import concurrent.futures
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis.profiling import baselines
from sinbasis_kernels.runtime import (
    autotune,
    disk_cache,
    extension,
    fallback,
    launch_cache,
    stages,
    validation,
)
from sinbasis_kernels.sonic.stages import CORE
from sinbasis_kernels.utils.precision import Tf32

from ..harness import emulator
from ..harness.compare import DEVICE, assert_close, deterministic_mode, randn


def run_python(code, **environment):
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | paths | environment, capture_output=True, text=True
    )


def get_stage_backends(layer, x):
    return {step.stage: step.route for step in sk.explain(layer, x).steps}


def test_explain_lists_every_stage(backend):
    model = torch.nn.Sequential(
        sk.SinConv2d(1, 2, 3), torch.nn.BatchNorm2d(2), sk.Sonic2d(2, 2, modes=2, dropout=0.5)
    )
    x = randn(2, 1, 6, 6)
    state = torch.get_rng_state()
    explanation = sk.explain(model.to(DEVICE), x)
    assert explanation.route == backend
    assert "spectral core backward" in str(explanation)
    assert f'the backend is "{backend}"' in str(explanation)
    assert all(p.grad is None for p in model.parameters())
    assert model[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_auto_uses_torch_on_a_cpu():
    assert "uncounted" in str(sk.explain(sk.SinConv1d(2, 2, 3), torch.randn(2, 8)))
    assert "the Triton kernels need a GPU" in str(sk.explain(sk.Sonic1d(2, 2, modes=2), torch.randn(2, 8)))


@pytest.mark.triton
def test_forced_backend_raises_on_an_unsupported_call():
    layer, x = sk.Sonic2d(2, 2, modes=2, device=DEVICE), randn(1, 2, 4, 4, dtype=torch.float64)
    reason = "the input is float64"
    with sk.backend("triton"):
        assert reason in str(sk.explain(layer, x))
        with pytest.raises(sk.BackendError, match=reason):
            layer(x)


def test_backend_raises_if_unknown_or_not_built(monkeypatch):
    with (
        pytest.raises(ValueError, match="backend must be one of auto, torch, triton, cuda; got 'fast'"),
        sk.backend("fast"),
    ):
        pass
    monkeypatch.setitem(sys.modules, "sinbasis_kernels._cuda", None)
    monkeypatch.setattr(extension, "_import_extension", extension._import_extension.__wrapped__)
    with sk.backend("cuda"), pytest.raises(sk.BackendError, match="no CUDA extension"):
        sk.Sonic1d(1, 1, depthwise=True)(torch.randn(1, 4))


@pytest.mark.triton
def test_backward_uses_the_backend_of_forward():
    with sk.backend("triton"):
        y = sk.Sonic2d(2, 2, modes=2, device=DEVICE)(randn(1, 2, 4, 4))
    with sk.backend("torch"), stages.collect_steps() as steps:
        y.sum().backward()
    assert [step.route for step in steps] == ["triton"] * 3


def test_missing_private_forward_ad_level_falls_back_to_torch_operations(backend, monkeypatch):
    layer, x = sk.Sonic2d(2, 2, modes=2, device=DEVICE), randn(1, 2, 4, 4)
    monkeypatch.setattr("sinbasis_kernels.utils.torch_internals.forward_ad", object())
    assert sk.explain(layer, x).route == "torch"
    assert_close(layer(x), baselines.make_reference_model(layer)(x.double()), 2e-5)


def test_layers_need_neither_triton_nor_cuda():
    code = """
import sys, torch
sys.modules["triton"] = None
import sinbasis_kernels as sk
layer, x = sk.Sonic2d(1, 1, modes=1), torch.randn(1, 4, 4)
with sk.backend("auto"):
    layer(sk.SinConv2d(1, 1, 1)(x)).sum().backward()
assert not torch.cuda.is_initialized()
layer(x)
"""
    assert run_python(code, SINBASIS_BACKEND="triton").stderr.endswith("'in_mix': Triton is not installed\n")


@pytest.mark.triton
class TestAutotuning:
    """Without a GPU, the interpreter runs the kernels. The timer is a mock in either case."""

    @pytest.fixture(autouse=True)
    def mock_timer(self, monkeypatch):
        self.seconds = {"triton": 1e-5, "torch": 2e-5, "cuda forward": 5e-6, "cuda backward": 3e-5}
        self.timing_count = 0

        def measure_seconds(implementation, arguments):
            self.timing_count += 1
            name = implementation.args[0]
            if name == "cuda":  # The core's backward takes a gradient too.
                name += " backward" if len(arguments) == 4 else " forward"
            return self.seconds[name]

        self.import_extension = extension._import_extension
        monkeypatch.setattr(extension, "_import_extension", lambda: "not built")
        monkeypatch.setattr(autotune, "is_on_gpu", lambda x: True)
        monkeypatch.setattr(autotune, "_measure_seconds", measure_seconds)
        self.launch_bound_element_count = fallback.LAUNCH_BOUND_ELEMENT_COUNT
        monkeypatch.setattr(fallback, "LAUNCH_BOUND_ELEMENT_COUNT", 0)
        self.clear_process_state()
        yield
        self.clear_process_state()

    def clear_process_state(self):
        """Clear the caches, as in a new process."""
        for cache in (
            autotune._selections_by_call,
            autotune._selections_by_bucket,
            validation._warned,
            launch_cache._launch_plans,
        ):
            cache.clear()

    def make_depthwise_layer(self):
        return sk.Sonic2d(2, 2, depthwise=True, device=DEVICE)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_auto_selects_valid_and_faster_kernels(self, dtype):
        layers = (
            sk.SinConv2d(1, 4, 3, tunable=True),
            sk.SinConv2d(4, 2, 3, groups=2),
            sk.Sonic2d(2, 2, modes=2),
        )
        model, x = torch.nn.Sequential(*layers).to(DEVICE), randn(2, 1, 9, 9, dtype=dtype).requires_grad_()
        before, state = x.clone(), torch.get_rng_state()
        assert_close(
            model(x),
            baselines.make_reference_model(model)(x.double()),
            2e-5 if dtype == torch.float32 else 2e-2,
        )
        assert torch.equal(torch.get_rng_state(), state)
        backends = get_stage_backends(model, x)
        assert backends.pop("convolution") == "torch"
        assert list(backends.values()) == ["triton"] * 10
        assert torch.equal(x, before)

    @pytest.mark.parametrize("training", [True, False])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_auto_validates_every_sine_kernel(self, dtype, training):
        blocks = sk.SinConvBlock2d(1, 4), sk.SinConv2d(4, 4, 3, padding=1, groups=4), sk.SinConvBlock2d(4, 3)
        model = torch.nn.Sequential(
            *blocks, torch.nn.Flatten(2), sk.SinLinear(6, 4), sk.SinCapsule(3, 4, 2, 2)
        )
        backends = get_stage_backends(
            model.to(DEVICE).train(training), randn(2, 1, 8, 12, dtype=dtype).requires_grad_()
        )
        assert list(backends.values()) == ["triton"] * 16

    @pytest.mark.parametrize(
        ("layer", "shape", "route"),
        [
            (lambda: sk.SinConv2d(1, 4, 3, tunable=True), (2, 1, 6, 6), "torch"),
            (lambda: sk.SinConv2d(30, 2, 3), (1, 30, 4, 4), "torch"),
            (lambda: sk.SinConv2d(30, 2, 3, tunable=True), (1, 30, 4, 4), "torch+triton"),
            (lambda: sk.SinLinear(4, 4), (2, 4), "torch"),
            (lambda: sk.SinConvBlock2d(1, 4), (2, 1, 6, 6), "torch"),
            (lambda: sk.Capsule(3, 4, 2, 2), (2, 3, 4), "triton"),
            (lambda: sk.Sonic2d(2, 2, modes=2), (1, 2, 4, 4), "triton"),
        ],
    )
    def test_auto_on_a_small_input_minimizes_host_time(self, monkeypatch, layer, shape, route):
        monkeypatch.setattr(fallback, "LAUNCH_BOUND_ELEMENT_COUNT", self.launch_bound_element_count)
        layer, x = layer().to(DEVICE), randn(*shape)
        assert sk.explain(layer, x).route == route
        assert_close(layer(x), baselines.make_reference_model(layer)(x.double()), 2e-5)

    @pytest.mark.parametrize("fault", ["skipped launch", "stale input", "crash"])
    def test_faulty_launch_plan_warns_once_and_falls_back_to_direct_launches(self, monkeypatch, fault):
        record = launch_cache.record_launch_plan

        def record_with_fault(function, arguments):
            launch_plan = record(function, arguments)
            return {
                "skipped launch": lambda *inputs: (torch.zeros_like(inputs[1]), None, None),
                "stale input": lambda *inputs: launch_plan(*arguments),
                "crash": lambda *inputs: launch_plan(),
            }[fault]

        monkeypatch.setattr(launch_cache, "record_launch_plan", record_with_fault)
        layer = self.make_depthwise_layer()
        inputs = [torch.zeros(1, 2, 4, 4, device=DEVICE)] * 2 + [randn(1, 2, 4, 4), randn(1, 2, 4, 4)]
        with pytest.warns(RuntimeWarning, match="without replay") as caught:
            outputs = [layer(x) for x in inputs]
        assert len(caught) == 1
        for x, y in zip(inputs, outputs, strict=True):
            assert_close(y, baselines.make_reference_model(layer)(x.double()), 2e-5)
        assert get_stage_backends(layer, inputs[0])["spectral core"] == "triton"

    def test_correct_launch_plans_pass_validation(self):
        layers = sk.SinConvBlock2d(1, 2), sk.Sonic2d(2, 2, modes=2), sk.SinLinear(2, 2)
        model = torch.nn.Sequential(*layers).to(DEVICE)
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            for _ in range(2):
                model(randn(2, 1, 4, 4)).sum().backward()
        assert {launch_plan.__name__ for launch_plan in launch_cache._launch_plans.values()} == {
            "launch_plan"
        }

    def test_auto_rejects_a_slower_kernel(self):
        self.seconds["triton"] = 3e-5
        core, _ = sk.explain(self.make_depthwise_layer(), randn(2, 4, 4)).steps
        assert (core.route, core.reason) == (
            "torch",
            "Triton took 30 µs and torch 20 µs; CUDA is unsupported: not built",
        )

    @pytest.fixture
    def cuda(self, monkeypatch, mock_timer):
        monkeypatch.setattr(extension, "_import_extension", self.import_extension)
        emulator.install_emulator(monkeypatch)

    def test_auto_selects_the_fastest_of_three_and_caches_the_timings(self, cuda):
        for _ in range(2):
            core, backward = sk.explain(self.make_depthwise_layer(), randn(2, 4, 4)).steps
            assert (core.route, core.reason) == ("cuda", "CUDA took 5 µs, Triton took 10 µs and torch 20 µs")
            assert (backward.route, self.timing_count) == ("triton", 6)
            self.clear_process_state()

    def test_auto_uses_triton_for_sizes_of_a_bucket_that_cuda_does_not_support(self, cuda):
        layer = self.make_depthwise_layer()
        backends = [sk.explain(layer, randn(2, height, 8)).steps[0] for height in (15, 13, 9, 11)]
        assert [step.route for step in backends] == ["cuda", "triton"] * 2
        assert backends[1].reason.endswith("CUDA is unsupported: an axis's length has a prime factor above 7")

    def test_deterministic_mode_gives_float32_to_cuda(self, cuda):
        with deterministic_mode():
            for dtype, route in ((torch.float32, "cuda"), (torch.bfloat16, "triton")):
                assert set(
                    get_stage_backends(self.make_depthwise_layer(), randn(2, 4, 4, dtype=dtype)).values()
                ) == {route}
        assert self.timing_count == 0

    def test_auto_after_a_cuda_failure_warns_once_and_uses_triton(self, cuda, monkeypatch):
        monkeypatch.setattr(extension, "get_device_index", lambda x: 99)
        with pytest.warns(RuntimeWarning, match="CUDA failed to select the GPU") as caught:
            assert set(get_stage_backends(self.make_depthwise_layer(), randn(2, 4, 4)).values()) == {"triton"}
        assert len(caught) == 1

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize(
        ("layer", "shape"),
        [
            (lambda: sk.Sonic3d(2, 2, depthwise=True), (2, 4, 5, 6)),
            (lambda: sk.Sonic1d(1, 2, modes=4), (1, 600)),
            (lambda: sk.GlobalFilter2d(2, (4, 6)), (2, 24, 2)),
        ],
        ids=["passes", "library", "table"],
    )
    def test_auto_validates_every_core_method(self, layer, shape, dtype):
        assert set(get_stage_backends(layer().to(DEVICE), randn(*shape, dtype=dtype)).values()) == {"triton"}

    def test_auto_uses_torch_only_for_the_unsupported_stage(self, monkeypatch):
        def raise_unsupported(*_):
            raise sk.BackendError("not this one")

        load = stages.load_launcher
        monkeypatch.setattr(
            stages,
            "load_launcher",
            lambda name: raise_unsupported if name == CORE.triton_impl else load(name),
        )
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            backends = get_stage_backends(sk.Sonic1d(2, 2, modes=2, device=DEVICE), randn(1, 2, 20))
        assert [stage for stage, route in backends.items() if route == "torch"] == ["spectral core"]

    @pytest.mark.parametrize("fault", ["wrong", "nan", "crash"])
    def test_auto_warns_once_and_disables_a_faulty_kernel(self, monkeypatch, fault):
        def broken(u, *_):
            if fault == "crash":
                raise RuntimeError("Failed to find C compiler")
            return u * (torch.nan if fault == "nan" else 1)

        monkeypatch.setattr(stages, "load_launcher", lambda name: broken)
        layer = self.make_depthwise_layer()
        with pytest.warns(
            RuntimeWarning, match="C compiler" if fault == "crash" else "from the reference"
        ) as caught:
            results = [
                (layer(x), x) for x in (torch.zeros(2, 4, 4, device=DEVICE), randn(2, 4, 4), randn(2, 9, 9))
            ]
        assert len(caught) == 1
        for y, x in results:
            assert_close(y, baselines.make_reference_model(layer)(x[None].double())[0], 2e-5)

    def test_timing_cache_is_reused_and_replaced_if_corrupt(self, tmp_path):
        layer, x = self.make_depthwise_layer(), randn(2, 4, 4)
        counts = []
        for should_corrupt in (False, True, False, False):
            layer(x)
            counts.append(self.timing_count)
            self.clear_process_state()
            (file,) = (tmp_path / "cache").iterdir()
            if should_corrupt:
                file.write_bytes(b'\xff{"tri')
        assert counts == [2, 2, 4, 4]

    def test_auto_uses_torch_in_both_passes_below_capability_8(self, monkeypatch):
        import triton

        from sinbasis_kernels.triton_utils import device

        layer, x = sk.Sonic2d(2, 2, modes=2, device=DEVICE), randn(2, 2, 4, 4, dtype=torch.bfloat16)
        with sk.backend("triton"):
            layer(x).sum().backward()  # The kernels are defined while the interpreter is on.
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(triton.runtime.driver, "_active", mock.Mock())
        monkeypatch.setattr(device, "_query_device_properties", lambda index: device.DeviceProperties(75, 40))
        assert set(get_stage_backends(layer, x).values()) == {"torch"}
        assert "compute capability 8.0 or later" in str(sk.explain(layer, x))

    def test_timing_cache_with_four_writers_is_never_partial(self, tmp_path):
        record, seconds = (
            tmp_path / "cache" / "a.json",
            {"torch": 1.0} | dict.fromkeys(map(str, range(999)), 2.0),
        )

        def rank(_):
            return [
                disk_cache.write_entry(record, seconds) or autotune._read_timings(record) for _ in range(20)
            ]

        with concurrent.futures.ThreadPoolExecutor(4) as ranks:
            assert list(ranks.map(rank, range(4))) == [[seconds] * 20] * 4
        assert list(record.parent.iterdir()) == [record]

    def test_auto_works_with_an_unwritable_cache(self, tmp_path):
        (tmp_path / "cache").write_text("a file where the directory should be")
        assert set(get_stage_backends(self.make_depthwise_layer(), randn(2, 4, 4)).values()) == {"triton"}

    def test_deterministic_mode_validates_without_timing(self):
        with deterministic_mode():
            assert set(get_stage_backends(self.make_depthwise_layer(), randn(2, 4, 4)).values()) == {"triton"}
        assert self.timing_count == 0

    def test_auto_on_300_lengths_tunes_few_buckets(self, monkeypatch):
        stage = stages.Stage("stage", torch_impl=lambda x: x + 1, triton_impl="unused", activation_count=1)
        monkeypatch.setattr(stages, "load_launcher", lambda name: stage.torch_impl)
        for length in range(100, 400):
            stage("auto", randn(2, 3, length))
        assert self.timing_count == 2 * 3 * 4  # three powers of two, and four alignments

    def test_validation_tolerance_widens_with_tf32(self):
        result, exact = torch.full((4,), 1.001), torch.ones(4)
        validation.check_results(result, exact, [exact, Tf32.ON])
        with pytest.raises(ArithmeticError, match=r"1\.0e-03 from"):
            validation.check_results(result, exact, [exact, Tf32.OFF])


def test_measure_seconds_calls_the_implementation():
    calls = []
    assert autotune._measure_seconds(launch_cache.record_as_single_call(calls.append), ("argument",)) > 0
    assert calls == ["argument"] * 10  # one to record, and nine to time


@pytest.mark.gpu
def test_auto_validates_every_kernel_on_this_gpu():
    model = torch.nn.Sequential(sk.SinConv2d(1, 32, 3, padding=1), sk.Sonic2d(32, 32)).cuda()
    assert "failed" not in str(sk.explain(model, randn(64, 1, 56, 56, dtype=torch.bfloat16)))
