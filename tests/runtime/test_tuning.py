"""`sk.autotune` and `sk.precompile`. Without a GPU, the interpreter runs the kernels."""

import concurrent.futures
import copy
import json
import warnings
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sinbasis_kernels as sk
from sinbasis.profiling import baselines
from sinbasis_kernels.runtime import (
    autotune,
    disk_cache,
    extension,
    graph_timing,
    kernel_config,
    search,
    stages,
    tuned_selections,
    validation,
)
from sinbasis_kernels.runtime.kernel_config import DEFAULT_CONFIG, KernelConfig, get_kernel_config
from sinbasis_kernels.runtime.tuned_selections import Candidate
from sinbasis_kernels.sonic import plan

from ..harness import emulator
from ..harness.compare import DEVICE, assert_close, deterministic_mode, randn

pytestmark = pytest.mark.triton
SMALL_TILES, LARGE_TILES = KernelConfig(tile_scale=0.5), KernelConfig(tile_scale=2)


def clear_process_state():
    """Clear the caches, as in a new process."""
    autotune.clear_cached_selections()
    for cache in (autotune._selections_by_bucket, tuned_selections._validated_selections, validation._warned):
        cache.clear()


@pytest.fixture(autouse=True)
def isolate_process_state():
    clear_process_state()
    yield
    clear_process_state()


@pytest.fixture
def seconds(monkeypatch):
    """Mock the timers. Return the device time of each candidate, 20 µs unless a test sets it."""
    seconds = defaultdict(lambda: 2e-5)
    monkeypatch.setattr(autotune, "is_on_gpu", lambda x: True)
    monkeypatch.setattr(
        autotune, "_measure_seconds", lambda implementation, _: 1 if implementation.args[0] == "triton" else 2
    )
    monkeypatch.setattr(search, "measure_candidate", lambda stage, candidate, inputs: seconds[candidate])
    return seconds


class Doubler(torch.nn.Module):
    """One stage, whose launcher logs its configurations and applies `faults[config]` to its result."""

    def __init__(self):
        super().__init__()
        self.configs, self.faults = [], {}
        self.stage = stages.Stage(
            "double", torch_impl=lambda x: 2 * x, triton_impl="double", activation_count=1
        )

    def launch(self, x):
        from sinbasis_kernels.triton_utils.launch import launch_interceptor

        config = get_kernel_config()
        if interceptor := launch_interceptor.get():
            interceptor(mock.Mock(fn=self.launch), (1,), BLOCK=config.scale_tile(64))
        else:
            self.configs.append(config)
        return self.faults.get(config, lambda y, is_dry_run: y)(2 * x, is_dry_run=bool(interceptor))

    def forward(self, x):
        return self.stage("auto", x)


@pytest.fixture
def doubler(monkeypatch, seconds):
    """Return a `Doubler` for which large tiles are fastest, and then small tiles."""
    model, load_launcher = Doubler(), stages.load_launcher
    monkeypatch.setattr(
        stages, "load_launcher", lambda name: model.launch if name == "double" else load_launcher(name)
    )
    seconds.update({Candidate("triton", LARGE_TILES): 5e-6, Candidate("triton", SMALL_TILES): 1e-5})
    return model


def list_launched_configs(model, *shape):
    """Return the configurations that one call launches, including those that it validates."""
    model.configs.clear()
    x = randn(*shape)
    assert torch.equal(model(x), 2 * x)
    return model.configs


def test_autotune_reports_the_gain_of_all_calls(doubler):
    report = sk.autotune(torch.nn.Sequential(doubler, doubler), randn(2, 3, 8))
    assert str(report).splitlines() == [
        "stage   shape  calls  default    µs  tuned µs   gain  selected",
        "double  2×3×8      2  Triton   20.0       5.0  4.00×  Triton, tiles ×2",
        "total                          40.0      10.0  4.00×",
    ]
    assert report.gain == pytest.approx(4)
    assert report.stages[0].candidate_count == 4  # three tile sizes, and torch


def test_auto_in_a_later_process_validates_and_uses_the_winner_for_its_exact_shape(doubler):
    sk.autotune(doubler, randn(2, 3, 64))
    assert list_launched_configs(doubler, 2, 3, 64) == [LARGE_TILES]
    clear_process_state()
    assert list_launched_configs(doubler, 2, 3, 64) == [LARGE_TILES] * 2
    assert list_launched_configs(doubler, 2, 3, 64) == [LARGE_TILES]
    assert list_launched_configs(doubler, 2, 3, 56) == [DEFAULT_CONFIG] * 2


def test_auto_on_another_gpu_model_ignores_the_winner(doubler, monkeypatch):
    sk.autotune(doubler, randn(2, 3, 8))
    clear_process_state()
    monkeypatch.setattr(disk_cache, "get_device_name", lambda device: "another GPU")
    assert set(list_launched_configs(doubler, 2, 3, 8)) == {DEFAULT_CONFIG}


def test_autotune_again_within_the_noise_restores_the_default(doubler, seconds):
    sk.autotune(doubler, randn(2, 3, 8))
    seconds[Candidate("triton")] = 5.1e-6
    assert sk.autotune(doubler, randn(2, 3, 8)).gain == 1
    clear_process_state()
    assert set(list_launched_configs(doubler, 2, 3, 8)) == {DEFAULT_CONFIG}


def raise_at_launch(y, is_dry_run):
    if not is_dry_run:
        raise RuntimeError("out of resource: shared memory")
    return y


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (raise_at_launch, "RuntimeError: out of resource"),
        (lambda y, is_dry_run: y[9], "IndexError"),
        (lambda y, is_dry_run: y + 1, "from the reference"),
        (lambda y, is_dry_run: y.mT.contiguous().mT, "the layouts of its results differ"),
    ],
    ids=["launch error", "launcher error", "wrong values", "other layout"],
)
def test_autotune_with_a_faulty_config_skips_it(doubler, fault, cause):
    doubler.faults[LARGE_TILES] = fault
    report = sk.autotune(doubler, randn(2, 3, 8))
    assert report.stages[0].selected == "Triton, tiles ×0.5"
    assert str(report).splitlines()[-1].startswith("double skipped Triton, tiles ×2: ")
    assert cause in str(report)


def test_auto_with_a_winner_that_became_invalid_warns_and_uses_the_default(doubler):
    sk.autotune(doubler, randn(2, 3, 8))
    clear_process_state()
    doubler.faults[LARGE_TILES] = lambda y, is_dry_run: y + 1
    with pytest.warns(RuntimeWarning, match="ignores its tuned configuration"):
        assert list_launched_configs(doubler, 2, 3, 8)[-1] == DEFAULT_CONFIG


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: text.replace("tile_scale=2", "tile_scale=3"),
        lambda text: json.dumps(json.loads(text) | {"seconds": "fast"}),
    ],
    ids=["truncated", "list", "unknown config", "wrong type"],
)
def test_auto_with_a_corrupt_cache_uses_the_default(doubler, tmp_path, corrupt):
    sk.autotune(doubler, randn(2, 3, 8))
    clear_process_state()
    (path,) = [path for path in (tmp_path / "cache").iterdir() if "candidate" in path.read_text()]
    path.write_text(corrupt(path.read_text()))
    with warnings.catch_warnings(action="error"):
        assert set(list_launched_configs(doubler, 2, 3, 8)) == {DEFAULT_CONFIG}


def test_autotune_with_an_unwritable_cache_applies_to_this_process(doubler, tmp_path):
    (tmp_path / "cache").write_text("a file where the directory should be")
    assert "only this process uses the results" in str(sk.autotune(doubler, randn(2, 3, 8)))
    assert list_launched_configs(doubler, 2, 3, 8) == [LARGE_TILES]


def test_save_selection_by_four_ranks_on_a_cold_cache_is_always_readable(tmp_path):
    candidates = [Candidate("triton", config) for config in kernel_config.VARIATIONS[:4]]

    def save_and_read(rank):
        signature = tuned_selections.CallSignature("stage", "()", torch.device("cpu", rank))
        assert tuned_selections.save_selection(signature, candidates[rank % 4], 1.0, 2.0) is None
        del tuned_selections._validated_selections[signature]
        return tuned_selections.load_selection(signature, lambda: candidates, lambda _: None).config

    with concurrent.futures.ThreadPoolExecutor(4) as ranks:
        assert set(ranks.map(save_and_read, range(40))) <= set(kernel_config.VARIATIONS[:4])
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_deterministic_mode_ignores_winners_and_tunes_nothing(doubler):
    sk.autotune(doubler, randn(2, 3, 8))
    with deterministic_mode():
        assert set(list_launched_configs(doubler, 2, 3, 8)) == {DEFAULT_CONFIG}
        assert "deterministic mode" in str(sk.autotune(doubler, randn(2, 3, 8)))


class StatefulModel(torch.nn.Module):
    """Changes its input in place, has statistics and dropout, and runs again in backward."""

    def __init__(self, use_reentrant):
        super().__init__()
        layers = torch.nn.BatchNorm1d(2), torch.nn.Dropout(), sk.Sonic1d(2, 2, depthwise=True)
        self.layers, self.use_reentrant = torch.nn.Sequential(*layers), use_reentrant
        self.gain = torch.ones((), device=DEVICE, requires_grad=True)

    def forward(self, x, *, offset):
        x = x.add_(offset) * self.gain
        return {"y": checkpoint(self.layers, x, use_reentrant=self.use_reentrant), "count": 1}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_autotune_on_a_stateful_model_changes_no_state(seconds, monkeypatch, use_reentrant):
    monkeypatch.setattr(stages, "VARIATIONS", (DEFAULT_CONFIG,))
    model, x = StatefulModel(use_reentrant).to(DEVICE), randn(2, 2, 8).requires_grad_()
    offset, state = randn(8).requires_grad_(), copy.deepcopy(model.state_dict())
    x_before, rng_state = x.clone(), torch.get_rng_state()
    report = sk.autotune(model, x, offset=offset)
    assert [row.stage for row in report.stages] == ["spectral core", "spectral core backward"]
    assert [t.grad for t in (x, offset, model.gain, *model.parameters()) if t.grad is not None] == []
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, x_before)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["DDP", "torch.compile"])
def test_autotune_on_a_wrapped_model_finds_its_stages_and_leaves_it_trainable(
    seconds, monkeypatch, request, wrapper
):
    monkeypatch.setattr(stages, "VARIATIONS", (DEFAULT_CONFIG,))
    layer, x = sk.Sonic1d(2, 2, depthwise=True, device=DEVICE), randn(2, 2, 8)
    if wrapper == "DDP":
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        request.addfinalizer(torch.distributed.destroy_process_group)
        model = torch.nn.parallel.DistributedDataParallel(layer)
    else:
        model = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert [row.stage for row in sk.autotune(model, x).stages] == ["spectral core", "spectral core backward"]
    assert all(parameter.grad is None for parameter in layer.parameters())
    with stages.collect_steps() as steps:
        model(x).sum().backward()
    assert [step.reason.partition(" ")[0] for step in steps] == ["tuned"] * 2


def test_autotune_after_replayed_calls_replaces_the_launch_plan(seconds, monkeypatch):
    from sinbasis_kernels.sonic.kernels import fused_plane

    monkeypatch.setattr(extension, "_import_extension", lambda: "not built")
    monkeypatch.setattr(stages, "VARIATIONS", (DEFAULT_CONFIG, SMALL_TILES))
    seconds[Candidate("triton", SMALL_TILES._replace(method=plan.AXIS_DFT))] = 1e-5
    layer, x = sk.Sonic2d(1, 1, depthwise=True, device=DEVICE), randn(1, 1, 6, 6)
    with torch.no_grad():
        untuned = [layer(x) for _ in range(3)][-1]
        assert len(sk.autotune(layer, x).stages) == 1
        monkeypatch.setattr(fused_plane, "_plane_kernel", None)
        tuned = [layer(x) for _ in range(3)][-1]
        (step,) = sk.explain(layer, x).steps
    assert not torch.equal(tuned, untuned)
    assert_close(tuned, baselines.make_reference_model(layer)(x.double()), 2e-5)
    assert (step.route, step.method) == ("triton", plan.AXIS_DFT)
    assert step.reason.endswith("tiles ×0.5): 10.0 µs on the device, and 20.0 µs untuned")


@pytest.mark.parametrize("winner", ["cuda", "torch"])
def test_autotune_with_another_backend_fastest_selects_it(seconds, monkeypatch, winner):
    emulator.install_emulator(monkeypatch)
    monkeypatch.setattr(stages, "VARIATIONS", (DEFAULT_CONFIG,))
    seconds[Candidate(winner)] = 1e-5
    layer, x = sk.Sonic1d(1, 1, depthwise=True, device=DEVICE), randn(1, 1, 8)
    assert sk.autotune(layer, x).gain == pytest.approx(2)
    clear_process_state()
    assert sk.explain(layer, x).route == winner


def test_autotune_without_a_gpu_input_or_a_stage_says_why(request):
    assert "GPU" in str(sk.autotune(sk.Sonic1d(2, 2), torch.randn(1, 2, 8)))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module; got function"):
        sk.autotune(lambda x: x, torch.randn(1))
    request.getfixturevalue("seconds")
    assert "no stage of the model uses a kernel" in str(sk.autotune(torch.nn.ReLU(), randn(2)))


def test_precompile_compiles_the_default_configs_and_launches_nothing(doubler, monkeypatch):
    from sinbasis_kernels.triton_utils import compilation

    intercept_launch = mock.create_autospec(
        compilation._Compiler.intercept_launch, side_effect=compilation._Compiler.intercept_launch
    )
    monkeypatch.setattr(compilation._Compiler, "intercept_launch", intercept_launch)
    with sk.backend("torch"):
        sk.precompile(doubler, randn(2, 3, 8))
    sk.precompile(doubler, randn(2, 3, 8))
    assert [call.kwargs for call in intercept_launch.call_args_list] == [{"BLOCK": 64}]
    assert doubler.configs == []


def test_measure_device_seconds_returns_the_median_time_of_one_call(monkeypatch):
    clock, durations = SimpleNamespace(milliseconds=0), iter([90, 8, 8, 8, 16, 16, 16, 80])

    class Event:
        def __init__(self, enable_timing): ...
        def synchronize(self): ...
        def record(self):
            self.milliseconds = clock.milliseconds

        def elapsed_time(self, end):
            return end.milliseconds - self.milliseconds

    def replay():
        clock.milliseconds += next(durations)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(graph_timing, "capture_graph", lambda call, repeat_count: replay)
    assert graph_timing.measure_device_seconds(None) == pytest.approx(2e-3)


@pytest.mark.gpu
def test_measure_device_seconds_on_this_gpu_grows_with_the_work():
    small, large = (torch.ones(1 << exponent, device="cuda") for exponent in (10, 27))
    small_seconds, large_seconds = (graph_timing.measure_device_seconds(x.neg) for x in (small, large))
    assert 0 < 10 * small_seconds < large_seconds


@pytest.mark.gpu
def test_autotune_on_this_gpu_validates_every_candidate_and_keeps_results():
    layer, x = sk.Sonic2d(16, 16, modes=4).cuda(), randn(2, 16, 32, 32, dtype=torch.bfloat16)
    rng_state = torch.cuda.get_rng_state()
    report = sk.autotune(layer, x)
    assert [row.failures for row in report.stages] == [{}] * 6
    assert report.gain >= 1
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)
    clear_process_state()
    assert all(step.reason.startswith("tuned") for step in sk.explain(layer, x).steps)
    assert_close(layer(x), baselines.make_reference_model(layer)(x.double()), 2e-2)
