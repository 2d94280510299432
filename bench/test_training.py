"""Data loading, the training step, and an epoch of graph replays: `pytest -s bench/test_training.py`."""

import statistics
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("lightning")
import sinbasis
from sinbasis import runs, tasks
from sinbasis.config import Config
from sinbasis.data.synthetic import SOURCES
from sinbasis.training import graphs, module
from tests.harness.mock_graphs import simulate_gpu_training


def test_streaking_simulator_on_16_traces(benchmark):
    benchmark(SOURCES["streaking"].generate_chunk, (128, 128), torch.Generator())


@pytest.mark.parametrize("part", ["loading", "step"])
@pytest.mark.parametrize(
    ("model", "data"), [("sin-cnn", "streaking"), ("sin-cnn", "fringes"), ("sonicnet", "synthshape")]
)
def test_batch_loading_and_step(benchmark, model, data, part):
    task_adapter = tasks.load_task(
        Config.from_options({"model": model, "data": data, "out": "unused", "samples": 1000})
    )
    settings = task_adapter.resolve_settings()
    network = runs.build_model(settings)
    dataset, random = task_adapter.build_dataset("train", network), np.random.default_rng(0)

    def load_batch():
        return dataset.__getitems__(random.integers(len(dataset), size=settings["batch_size"]).tolist())

    batch, benchmark.group = load_batch(), f"{model} on {data}"
    benchmark(load_batch if part == "loading" else lambda: network.compute_losses(*batch).mean().backward())


def test_graphed_epoch_host_time(tmp_path, monkeypatch):
    """Print the CPU time of an epoch whose replays do nothing, for streaking's model and sample count.

    It excludes the driver's time to launch a graph and to copy, and the wait for the disk.
    """
    cuda, epoch_start_times = simulate_gpu_training(monkeypatch), []
    stream = SimpleNamespace(record_event=lambda: stream, synchronize=list, wait_stream=id)
    cuda.current_stream = lambda: stream  # A call of a `Mock` costs more than one of torch.

    def capture_nothing(self, function, inputs):
        return SimpleNamespace(replay=list), [x.clone() for x in inputs], torch.ones(len(inputs[0]))

    def record_time(self, start_epoch=module.TrainingModule.on_train_epoch_start):
        epoch_start_times.append(time.process_time())
        start_epoch(self)

    monkeypatch.setattr(graphs.GraphRunner, "_capture_call", capture_nothing)
    monkeypatch.setattr(module.TrainingModule, "on_train_epoch_start", record_time)
    options = {"model": "sin-cnn", "data": "fringes", "samples": 8000, "size": 8, "depth": 4, "epochs": 16}
    metrics = sinbasis.train(**options, patience=16, device="cpu", out=tmp_path / "run")
    step_count, seconds = metrics["samples"]["train"] // 64, statistics.median(np.diff(epoch_start_times))
    print(
        f"{seconds * 1e3:.1f} ms for an epoch of {step_count} steps, {seconds / step_count * 1e6:.0f} µs each"
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_streaking_epoch_time_over_kernel_time(tmp_path, monkeypatch, precision):
    """Print the median epoch's wall-clock time, and the GPU time of the last epoch, which is profiled."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    epoch_start_times = []

    def record_time(self, start_epoch=module.TrainingModule.on_train_epoch_start):
        epoch_start_times.append(time.perf_counter())
        if self.current_epoch + 1 == self.config.epochs:
            profiler.start()
        start_epoch(self)

    monkeypatch.setattr(module.TrainingModule, "on_train_epoch_start", record_time)
    monkeypatch.setattr(module.TrainingModule, "on_train_end", lambda self: profiler.stop())
    sinbasis.train(model="sin-cnn", data="streaking", precision=precision, out=tmp_path / "run")
    gpu_events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernel_seconds = sum(event.time_range.elapsed_us() for event in gpu_events) / 1e6
    seconds = statistics.median(np.diff(epoch_start_times))
    print(f"{seconds * 1e3:.0f} ms for an epoch, {seconds / kernel_seconds:.2f} times its kernels' time")
