"""A replayed call gives what a direct one gives, whatever has changed since it was recorded."""

import copy
import ctypes
import gc
import importlib
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis_kernels.runtime import backends, launch_cache, stages, validation

from ..harness import emulator
from ..harness.compare import DEVICE, deterministic_mode, randn, to_channels_last

pytestmark = pytest.mark.triton

LAYERS = {
    "plane": (lambda: sk.Sonic2d(3, 2, modes=2), (2, 3, 6, 5)),
    "signal": (lambda: sk.Sonic1d(2, 2, modes=2, stride=2, boundary="zeros"), (2, 2, 9)),
    "volume": (lambda: sk.Sonic3d(1, 1, depthwise=True), (1, 1, 3, 4, 4)),
    "mixed on the spectrum": (lambda: sk.Sonic2d(1, 1, modes=4), (1, 1, 4, 4)),
    "SONIC block": (lambda: sk.SonicBlock2d(3, 4, modes=2, stride=(1, 2)), (2, 3, 4, 5)),
    "global filter": (lambda: sk.GlobalFilter2d(2, (4, 6)), (2, 2, 4, 6)),
    "convolution": (lambda: sk.SinConv2d(2, 3, 3, tunable=True), (2, 2, 5, 6)),
    "grouped": (lambda: sk.SinConv2d(4, 2, 3, groups=2), (1, 4, 5, 5)),
    "depthwise": (lambda: sk.SinConv1d(2, 2, 3, groups=2), (2, 2, 7)),
    "linear": (lambda: sk.SinLinear(5, 3, tunable=True), (2, 5)),
    "linear on a large batch": (lambda: sk.SinLinear(5, 3), (70, 5)),
    "thin block": (lambda: sk.SinConvBlock2d(1, 2), (2, 1, 4, 4)),
    "block": (lambda: sk.SinConvBlock2d(4, 2), (2, 4, 4, 4)),
    "capsule": (lambda: sk.SinCapsule(3, 4, 2, 4, iterations=2), (2, 3, 4)),
}


@pytest.fixture(autouse=True)
def _use_triton():
    with sk.backend("triton"):
        yield


def run_forward_and_backward(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach().cos())


def record_and_make_new_layer(name):
    build, shape = LAYERS[name]
    layer = build().to(DEVICE)
    for _ in range(2):
        run_forward_and_backward(layer, randn(*shape))
    return build().to(DEVICE), randn(*shape)


def assert_equals_direct_call(call):
    results = call()
    launch_cache.clear_launch_plans()
    torch.testing.assert_close(results, call(), rtol=0, atol=0, check_stride=True)


def assert_replays(name, monkeypatch):
    with deterministic_mode():
        layer, x = record_and_make_new_layer(name)
        with monkeypatch.context() as patch:
            patch.delattr(stages.Stage, "__call__")
            replayed = run_forward_and_backward(copy.deepcopy(layer), x)
        launch_cache.clear_launch_plans()
        torch.testing.assert_close(
            replayed, run_forward_and_backward(layer, x), rtol=0, atol=0, check_stride=True
        )


@pytest.mark.parametrize("name", LAYERS)
def test_third_call_runs_no_stage_and_takes_new_tensors(name, monkeypatch):
    assert_replays(name, monkeypatch)


def test_cuda_core_is_replayed(monkeypatch):
    emulator.install_emulator(monkeypatch)
    with sk.backend("cuda"):
        assert_replays("plane", monkeypatch)


@pytest.mark.parametrize(
    "change",
    [to_channels_last, torch.Tensor.bfloat16, lambda x: x[:1], lambda x: x.flip(3).mT.contiguous().mT,
     lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)],
    ids=["layout", "dtype", "batch", "strides", "alignment"],
)  # fmt: skip
def test_launch_plan_is_specific_to_layout_dtype_shape_and_alignment(change):
    layer, x = record_and_make_new_layer("plane")
    plan_count = len(launch_cache._launch_plans)
    run_forward_and_backward(layer, change(x))
    assert len(launch_cache._launch_plans) == plan_count + 2


def test_launch_plan_follows_the_tf32_switch():
    layer, x = record_and_make_new_layer("plane")
    torch.backends.cuda.matmul.allow_tf32 = True
    assert_equals_direct_call(lambda: run_forward_and_backward(layer, x))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)])
@pytest.mark.parametrize("name", ["mixed on the spectrum", "linear on a large batch"])
def test_launch_plan_is_valid_outside_its_recording_mode(name, mode):
    build, shape = LAYERS[name]
    layer, x = build().to(DEVICE), randn(*shape, dtype=torch.bfloat16)
    with mode():
        layer(x), layer(x)
    assert all(launch_cache._launch_plans.values())
    assert_equals_direct_call(lambda: run_forward_and_backward(layer, x))


def test_launch_plan_recorded_with_aliased_arguments_takes_distinct_ones():
    x, weight, a, b = randn(2, 5), randn(3, 5), randn(3), randn(3)
    for _ in range(2):
        sk.sin_linear(x, weight, amplitude=a, phase=a)
    assert_equals_direct_call(lambda: sk.sin_linear(x, weight, amplitude=a, phase=b))


def test_launch_plan_keeps_no_tensor_of_the_call():
    layer, x = sk.Sonic2d(3, 2, modes=2, device=DEVICE), randn(2, 3, 6, 5)
    run_forward_and_backward(layer, x)
    storages = [
        weakref.ref(t.untyped_storage())
        for t in (x, *layer.parameters(), *run_forward_and_backward(layer, x))
    ]
    del layer, x
    gc.collect()
    assert all(launch_cache._launch_plans.values())
    assert not any(storage() is not None for storage in storages)


def test_launch_plan_count_is_bounded(monkeypatch):
    monkeypatch.setattr(launch_cache, "MAX_LAUNCH_PLANS", 3)
    layer = sk.SinLinear(2, 2, device=DEVICE)
    for batch in range(1, 6):
        layer(randn(batch, 2))
        assert 0 < len(launch_cache._launch_plans) <= 3


def test_recorder_refuses_a_host_read_of_tensor_values():
    with pytest.raises(RuntimeError, match="reads a tensor's values on the host"):
        launch_cache.record_launch_plan(lambda x: x * x.sum().item(), (randn(2),))


@pytest.mark.gpu
def test_launch_hook_sees_replayed_launches(monkeypatch):
    import triton

    (layer, x), launches = record_and_make_new_layer("plane"), []
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [launches.append])
    layer(x)
    assert [launch.get()["name"] for launch in launches] == ["_mix_kernel", "_plane_kernel", "_mix_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("has_hook", [False, True], ids=["None", "function"])
def test_replay_accepts_a_launch_hook_that_is_no_chain(monkeypatch, has_hook):
    import triton

    (layer, x), launches = record_and_make_new_layer("plane"), []
    expected = layer(x)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", launches.append if has_hook else None)
    monkeypatch.setattr(triton.knobs.runtime, "launch_exit_hook", None)
    assert torch.equal(layer(x), expected)
    assert len(launches) == 3 * has_hook


@pytest.mark.parametrize("cause", ["SINBASIS_REPLAY", "newer torch"])
def test_disabled_replay_records_nothing(monkeypatch, cause):
    if cause == "SINBASIS_REPLAY":
        monkeypatch.setenv("SINBASIS_REPLAY", "0")
    else:
        monkeypatch.setitem(backends.NEWEST_TESTED_VERSIONS, "torch", (2, 0))
    record = mock.Mock()
    monkeypatch.setattr(launch_cache, "record_launch_plan", record)
    layer, x = record_and_make_new_layer("linear")
    assert_equals_direct_call(lambda: run_forward_and_backward(layer, x))
    record.assert_not_called()


def test_replay_setting_other_than_0_or_1_is_refused(monkeypatch):
    monkeypatch.setenv("SINBASIS_REPLAY", "off")
    with pytest.raises(ValueError, match="SINBASIS_REPLAY must be 0 or 1; got 'off'"):
        record_and_make_new_layer("linear")


@pytest.mark.gpu
def test_replay_on_a_newer_triton_uses_the_public_launch(monkeypatch):
    monkeypatch.setitem(backends.NEWEST_TESTED_VERSIONS, "triton", (3, 0))
    monkeypatch.delattr("sinbasis_kernels.triton_utils.launch.make_binary_launcher")
    assert_replays("plane", monkeypatch)


def test_missing_private_torch_api_falls_back_to_direct_launches(monkeypatch):
    monkeypatch.setitem(sys.modules, "sinbasis_kernels.runtime.recorder", None)
    monkeypatch.setattr(validation, "_warned", set())
    with pytest.warns(RuntimeWarning, match="without replay"):
        layer, x = record_and_make_new_layer("linear")
    assert_equals_direct_call(lambda: run_forward_and_backward(layer, x))


def test_every_kernel_has_the_recording_wrapper():
    from sinbasis_kernels.triton_utils.launch import Kernel

    root = Path(sk.__file__).parent
    names = [
        ".".join(path.relative_to(root).with_suffix("").parts) for path in root.glob("*/kernels/[a-z]*.py")
    ]
    modules = [
        importlib.import_module(f"sinbasis_kernels.{name}") for name in (*names, "triton_utils.reduction")
    ]
    kinds = {type(v) for module in modules for name, v in vars(module).items() if name.endswith("_kernel")}
    assert kinds == {Kernel}


class TestAddressLaunches:
    """Compiled kernels take addresses. A function of addresses on the CPU stands in for one."""

    def launch_add(self, output, operands):
        """Set `output` to the sum of `operands`, and record the launch."""
        with launch_cache.pause_recording() if launch_cache.get_recorder() else nullcontext() as recorder:
            output.copy_(sum(operands))
        if recorder:
            launch = launch_cache.BinaryLaunch(
                run=self.run_add,
                grid=(len(output), 1, 1),
                binary_arguments=(),
                get_stream=lambda device_index: 0,
                device_index=0,
                has_hook=lambda: self.has_hook,
            )
            recorder.record_launch(launch, (output, operands))

    def run_add(self, length, _y, _z, _stream, output_address, operand_addresses):
        output, *operands = [
            (ctypes.c_float * length).from_address(address)
            for address in (output_address, *operand_addresses)
        ]
        output[:] = list(map(sum, zip(*operands, strict=True)))
        self.output_addresses.append(output_address)

    def compute(self, x):
        first, second, y = x.new_empty(3), x.new_empty(2, 3), x.new_empty(3)
        self.launch_add(first, (x[1:4], self.constant))
        for row in second.unbind():
            self.launch_add(row, (first, x[:3]))
        self.launch_add(y, (second[0], second[1], x.neg()[2:]))
        return y[1:]

    @pytest.fixture(autouse=True)
    def _reset(self):
        self.constant, self.has_hook, self.output_addresses = torch.tensor([1.0, 2.0, 3.0]), False, []

    @pytest.mark.parametrize("max_workspace_bytes", [0, 512, 1024])
    def test_launch_plan_passes_addresses_of_views_constants_and_the_workspace(
        self, monkeypatch, max_workspace_bytes
    ):
        monkeypatch.setattr("sinbasis_kernels.runtime.recorder.MAX_WORKSPACE_BYTES", max_workspace_bytes)
        launch_plan = launch_cache.record_launch_plan(self.compute, (torch.zeros(5),))
        x = torch.arange(5.0)
        expected, self.constant = self.compute(x), None
        assert torch.equal(launch_plan(x), expected)
        first, second, *_ = self.output_addresses
        assert max_workspace_bytes < 1024 or second == first + 512

    def test_launch_plan_calls_the_function_while_a_launch_hook_is_set(self):
        launch_plan = launch_cache.record_launch_plan(self.compute, (torch.zeros(5),))
        self.has_hook = True
        assert torch.equal(launch_plan(torch.ones(5)), self.compute(torch.ones(5)))
        assert not self.output_addresses
