"""CUDA graphs and streams, with the state that "auto" and replay keep between calls."""

import copy

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis.profiling import baselines

from ..harness import emulator
from ..harness.compare import assert_close, deterministic_mode, randn

pytestmark = [pytest.mark.gpu, pytest.mark.triton]


def compute_output_and_gradients(layer, x):
    y = layer(x.requires_grad_())
    return y.detach(), *torch.autograd.grad(y, (x, *layer.parameters()), y.detach())


@pytest.mark.parametrize("backend_name", ["auto", "triton"])
def test_capture_of_a_new_size_in_a_known_bucket_does_not_synchronize(backend_name, monkeypatch):
    layer = sk.Sonic2d(4, 4, depthwise=True, device="cuda")
    warmup_input, capture_input = (randn(2, 4, size, size, dtype=torch.float16) for size in (28, 20))
    graph = torch.cuda.CUDAGraph()
    monkeypatch.setattr("sinbasis_kernels.sonic.kernels.dft._matrix_cache", {})
    with (
        deterministic_mode(),
        sk.backend(backend_name),
        torch.no_grad(),
    ):  # Deterministic mode selects Triton.
        for _ in range(3):
            layer(warmup_input)
        with torch.cuda.graph(graph):
            captured_output = layer(capture_input)
        direct_output = layer(capture_input)  # before the graph has computed its own DFT matrices
    graph.replay()
    assert torch.equal(captured_output, direct_output)
    assert_close(captured_output, baselines.make_reference_model(layer)(capture_input.double()), 2e-3)


@pytest.mark.parametrize("backend_name", ["triton", "cuda"])
def test_launch_plan_follows_the_current_stream(backend_name, monkeypatch):
    emulator.install_emulator(monkeypatch)
    layer, x = sk.Sonic2d(4, 4, depthwise=True, device="cuda"), randn(2, 4, 16, 16)
    with sk.backend(backend_name):
        for _ in range(3):
            expected = compute_output_and_gradients(layer, x.clone())
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            delayed_input = torch.zeros_like(x)
            torch.cuda._sleep(200_000_000)  # A launch on another stream would read zeros.
            actual = compute_output_and_gradients(layer, delayed_input.copy_(x))
        torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("backend_name", ["auto", "triton"])
def test_reduce_overhead_mode_captures_the_layer(backend_name):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    layer = sk.Sonic2d(4, 4, depthwise=True, device="cuda")
    reference, compiled = copy.deepcopy(layer), torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        x = randn(2, 4, 16, 16)
        for module, name in ((compiled, backend_name), (reference, "torch")):
            module.zero_grad()
            with sk.backend(name):
                module(x).square().mean().backward()
        assert_close(layer.raw_modes.grad, reference.raw_modes.grad, 2e-4)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
