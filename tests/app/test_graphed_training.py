"""`sinbasis.train` on a GPU's code path, with mock graphs: the results, resuming, and the fallback."""

import contextlib
import functools
import gc
import itertools
import random
import shutil
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("lightning")
import sinbasis
from sinbasis import runs
from sinbasis.data import store
from sinbasis.studies.fitting import InMemoryDataset
from sinbasis.tasks.supervised.batches import SampleBatches
from sinbasis.tasks.supervised.predictor import Predictor
from sinbasis.training import graphs, module, steps
from sinbasis.utils import plots
from sinbasis.utils.atomic_io import read_json

from ..harness.mock_graphs import simulate_gpu_training
from .test_released_runs import FIXTURE_DIRECTORY, TRAINING_TOLERANCE, assert_matches
from .test_training import assert_same_run

# An epoch has 4 training steps, and 2 validation batches of different sizes.
OPTIONS = {"model": "sin-cnn", "data": "fringes", "samples": 40, "size": 8, "width": 4, "depth": 1}
OPTIONS |= {"batch_size": 5, "val_fraction": 0.2, "epochs": 4, "device": "cpu"}
FUSED_ADAM_TOLERANCE = 1e-4  # Fused Adam rounds differently, and its learning rate is float32.


@pytest.fixture(autouse=True)
def _use_small_groups_every_checkpoint_and_no_plots(monkeypatch):
    monkeypatch.setattr(module, "MIN_GRAPHED_CHECKPOINT_INTERVAL", 0)
    monkeypatch.setattr(module, "REPLAYS_PER_LIGHTNING_STEP", 3)
    monkeypatch.setattr(plots, "plot_loss_curves", lambda *args: None)


@contextlib.contextmanager
def simulate_gpu(**options):
    with pytest.MonkeyPatch.context() as patch:
        yield simulate_gpu_training(patch, **options)


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    """A directory with the runs "ordinary" and "graphed" of `OPTIONS`."""
    directory = tmp_path_factory.mktemp("references")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINBASIS_CACHE", str(directory / "cache"))
        sinbasis.train(**OPTIONS, out=directory / "ordinary")
        simulate_gpu_training(patch)
        sinbasis.train(**OPTIONS, out=directory / "graphed")
    return directory


def assert_close_losses(expected_run, actual_run, tolerance=FUSED_ADAM_TOLERANCE):
    expected, actual = (read_json(run / runs.METRICS_FILENAME) for run in (expected_run, actual_run))
    for name in ("train_loss", "val_loss"):
        assert actual[name] == pytest.approx(expected[name], rel=tolerance)


def raise_in_call(monkeypatch, owner, method_name, call_index, error):
    """Make a method raise `error` once, after the call `call_index` has had its effect."""
    method, call_indices = getattr(owner, method_name), itertools.count()

    def call_method(*args):
        result = method(*args)
        if next(call_indices) == call_index:
            raise error
        return result

    monkeypatch.setattr(owner, method_name, call_method)


def test_graphed_run_matches_ordinary_run(reference_runs):
    assert_close_losses(reference_runs / "ordinary", reference_runs / "graphed")


def test_graphed_run_replays_every_step_after_the_warm_up_and_equals_a_run_without_replay(
    reference_runs, tmp_path, monkeypatch
):
    with simulate_gpu() as cuda:
        sinbasis.train(**OPTIONS, out=tmp_path / "replayed")
        assert [graph.replay_count for graph in cuda.graphs] == [13, 1, 1]
        monkeypatch.setattr(graphs, "WARMUP_CALL_COUNT", 1000)
        sinbasis.train(**OPTIONS, out=tmp_path / "eager")
    assert_same_run(tmp_path / "eager", tmp_path / "replayed")
    assert_same_run(reference_runs / "graphed", tmp_path / "replayed")


def test_graphed_run_with_augmentation_and_bfloat16_equals_one_with_data_on_the_cpu(
    manifest, tmp_path, capsys
):
    options = {"model": "sonic", "data": manifest, "width": 4, "depth": 1, "epochs": 3, "batch_size": 6}
    for name, free_byte_count in (("on-gpu", 2**30), ("on-cpu", 1000)):
        with simulate_gpu(free_byte_count=free_byte_count) as cuda:
            sinbasis.train(**options, precision="bfloat16", device="cpu", out=tmp_path / name)
        assert cuda.graphs[0].replay_count == 3
        assert ("Batches are loaded from the CPU" in capsys.readouterr().err) == (name == "on-cpu")
    assert_same_run(tmp_path / "on-cpu", tmp_path / "on-gpu")


@pytest.mark.parametrize(
    ("first_kind", "second_kind"), [("graphed", "graphed"), ("graphed", "ordinary"), ("ordinary", "graphed")]
)
def test_resume_on_either_device_matches_uninterrupted_run(
    reference_runs, tmp_path, monkeypatch, first_kind, second_kind
):
    contexts = {"graphed": simulate_gpu, "ordinary": contextlib.nullcontext}
    raise_in_call(monkeypatch, module.TrainingModule, "_advance_schedule", 9, KeyboardInterrupt)
    with contexts[first_kind](), pytest.raises(KeyboardInterrupt):
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    with contexts[second_kind]() as cuda:
        sinbasis.train(out=tmp_path / "run", resume=True, device="cpu")
    assert cuda is None or cuda.graphs[0].replay_count == 5
    assert_close_losses(reference_runs / "ordinary", tmp_path / "run")
    if first_kind == second_kind:
        assert_same_run(reference_runs / first_kind, tmp_path / "run")


@pytest.mark.parametrize("dataset", ["audio", "arrays"])
def test_resume_of_released_checkpoint_with_graphs_reproduces_released_losses(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY / dataset, tmp_path / dataset))
    monkeypatch.setattr(graphs, "WARMUP_CALL_COUNT", 1)
    with simulate_gpu() as cuda:
        metrics = sinbasis.train(out="interrupted", resume=True, device="cpu")
    assert cuda.graphs[0].replay_count > 0
    assert_matches(metrics, read_json(tmp_path / dataset / "expected.json")["resume"], TRAINING_TOLERANCE)


@pytest.mark.parametrize(
    ("read_value", "cause"),
    [(lambda x: x.sum().item(), "synchronizes"), (lambda x: random.random(), "random numbers on the CPU")],
    ids=["synchronization", "host-rng"],
)
def test_train_when_capture_fails_reports_cause_and_equals_ordinary_run(
    reference_runs, tmp_path, monkeypatch, capsys, read_value, cause
):
    def compute_losses(self, x, y, compute_losses=Predictor.compute_losses):
        read_value(x)
        return compute_losses(self, x, y)

    monkeypatch.setattr(Predictor, "compute_losses", compute_losses)
    with simulate_gpu():
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    (message,) = [line for line in capsys.readouterr().err.splitlines() if "without CUDA graphs" in line]
    assert cause in message
    assert_same_run(reference_runs / "ordinary", tmp_path / "run")


def test_train_when_a_later_validation_runs_out_of_memory_repeats_that_epoch_with_data_on_the_cpu(
    reference_runs, tmp_path, monkeypatch, capsys
):
    error = torch.OutOfMemoryError("CUDA out of memory")
    raise_in_call(monkeypatch, steps.GraphedSteps, "run_validation_step", 4, error)
    raise_in_call(monkeypatch, SampleBatches, "copy_to_device", 2, AssertionError("a second copy was made"))
    with simulate_gpu():
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    output = capsys.readouterr()
    assert "OutOfMemoryError: CUDA out of memory" in output.err
    assert [line[:9] for line in output.out.splitlines()] == [f"Epoch {epoch}/4" for epoch in (1, 2, 3, 4)]
    assert_close_losses(reference_runs / "ordinary", tmp_path / "run")


def test_train_on_gpu_releases_graphs_and_data_before_the_final_evaluation(tmp_path, monkeypatch):
    references, live_counts = [], []

    def record_steps(*args):
        graphed_steps = steps.GraphedSteps(*args)
        references.extend(map(weakref.ref, [graphed_steps._runner, graphed_steps.datasets["train"].inputs]))
        return graphed_steps

    def count_live_objects():
        gc.collect()
        live_counts.append(sum(reference() is not None for reference in references))

    simulate_gpu_training(monkeypatch)
    monkeypatch.setattr(module, "GraphedSteps", record_steps)
    monkeypatch.setattr("sinbasis.training.trainer.release_unused_memory", count_live_objects)
    sinbasis.train(**OPTIONS | {"epochs": 1}, out=tmp_path / "run")
    assert (len(references), live_counts) == (2, [0])


@pytest.mark.slow
def test_compiled_network_does_not_compile_during_a_capture(reference_runs, tmp_path, monkeypatch):
    """Dynamo doesn't run under the mock's dispatch mode, so a graph here calls the function again."""

    def capture_call(self, function, inputs):
        static_inputs, static_output = [tensor.clone() for tensor in inputs], torch.empty(len(inputs[0]))

        def replay_function():
            with torch.compiler.set_stance("fail_on_recompile"):
                if (output := function(*static_inputs)) is not None:
                    static_output.copy_(output)

        return SimpleNamespace(replay=replay_function), static_inputs, static_output

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    monkeypatch.setattr(graphs.GraphRunner, "_capture_call", capture_call)
    monkeypatch.setattr(module.TrainingModule, "training_step", None)  # The fallback must not run.
    with simulate_gpu():
        sinbasis.train(**OPTIONS, compile=True, out=tmp_path / "run")
    assert_close_losses(reference_runs / "ordinary", tmp_path / "run")


@pytest.mark.slow
def test_distributed_run_with_data_on_the_device_says_why_it_has_no_graphs_and_equals_cpu_run(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sinbasis, torch
from sinbasis.training import loading, trainer
torch.distributed.init_process_group("gloo")
sinbasis.train(**{OPTIONS}, out="cpu")
trainer._is_gpu_run, loading.measure_free_memory = lambda config: True, lambda device: 2**30
sinbasis.train(**{OPTIONS}, out="gpu")
torch.distributed.destroy_process_group()
""")
    command = "-m torch.distributed.run --standalone --nproc-per-node 2 script.py"
    process = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("without CUDA graphs: capturing DDP") == 1
    assert_same_run(tmp_path / "cpu", tmp_path / "gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", steps.AUTOCAST_DTYPES)
def test_train_with_cuda_graphs_matches_cpu_run(reference_runs, tmp_path, capsys, precision):
    sinbasis.train(**OPTIONS | {"device": "cuda"}, precision=precision, out=tmp_path / "run")
    assert "without CUDA graphs" not in capsys.readouterr().err
    assert_close_losses(
        reference_runs / "ordinary", tmp_path / "run", 1e-2 if precision == "float32" else 0.1
    )


def set_epoch_durations(monkeypatch, seconds_by_epoch):
    durations, clock = iter(seconds_by_epoch), SimpleNamespace(seconds=0)

    def advance_clock(self):
        clock.seconds += next(durations)

    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    monkeypatch.setattr(module.TrainingModule, "on_validation_end", advance_clock)


def test_graphed_run_with_short_epochs_checkpoints_once_a_second_and_resumes_to_the_same_result(
    reference_runs, tmp_path, monkeypatch
):
    monkeypatch.setattr(module, "MIN_GRAPHED_CHECKPOINT_INTERVAL", 1)
    set_epoch_durations(monkeypatch, [0.6] * 5)
    raise_in_call(monkeypatch, module.TrainingModule, "on_train_end", 0, KeyboardInterrupt)
    simulate_gpu_training(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    loss_curves, *_ = torch.load(tmp_path / "run" / runs.CHECKPOINT_FILENAME)["progress"]
    assert len(loss_curves["train_loss"]) == 3  # Epochs 2 and 4 ended 0.6 s after a checkpoint.
    sinbasis.train(out=tmp_path / "run", resume=True, device="cpu")
    assert_same_run(reference_runs / "graphed", tmp_path / "run")


def test_throughput_counts_the_samples_of_full_batches_over_the_epoch_time(tmp_path, monkeypatch, capsys):
    set_epoch_durations(monkeypatch, [10, 0.01, 2, 1])
    metrics = sinbasis.train(**OPTIONS, out=tmp_path / "run")
    assert metrics["samples"]["train"] == 24  # Each epoch drops the 4 that fill no batch.
    throughputs = [line.rpartition(", ")[2] for line in capsys.readouterr().out.splitlines()]
    assert throughputs == [f"{value} samples/s" for value in ("2.0", "2,000", "10.0", "20.0")]
    assert metrics["samples_per_second"] == 15


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 9)),
    input_dtype=st.sampled_from(["u1", "f2", "f4"]),
    target=st.sampled_from([((), "i8"), ((2,), "f8"), ((1, 3, 2), "f4")]),
    max_roll=st.integers(0, 4),
    draw_indices=st.lists(st.integers(0, 10**10), min_size=1, max_size=6),
)
def test_device_batches_equal_cpu_batches(shape, input_dtype, target, max_roll, draw_indices):
    generator, (target_shape, target_dtype) = np.random.default_rng(0), target
    inputs = generator.uniform(0, 255, (700, *shape)).astype(input_dtype)
    targets = generator.uniform(0, 255, (700, *target_shape)).astype(target_dtype)
    samples = store.Samples.write([store.pack_records(inputs, targets)]).subset(generator.permutation(600))
    for dataset in (SampleBatches(samples, 0, max_roll), InMemoryDataset(samples[:])):
        device_dataset = dataset.copy_to_device(torch.device("cpu"))
        actual = steps.gather_batch(device_dataset, device_dataset.__getitems__(draw_indices))
        torch.testing.assert_close(actual, dataset.__getitems__(draw_indices), rtol=0, atol=0)
        assert dataset.count_bytes() >= inputs[:600].nbytes + targets[:600].nbytes
