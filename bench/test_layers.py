"""The standard shapes on pytest-benchmark: `make bench`, or `pytest bench -k "sonic and eager"`."""

import pytest
import torch

from sinbasis.profiling import timing, validation
from sinbasis.profiling.catalogue import KINDS
from sinbasis.profiling.workloads import list_standard_workloads

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
WORKLOADS = [workload for kind in KINDS for workload in list_standard_workloads(kind, DEVICE)]


@pytest.mark.parametrize("contender", ["sinbasis", "eager", "plain"])
@pytest.mark.parametrize("clock", ["wall", "graph"] if GPU else ["wall"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"] if GPU else ["float32"])
@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_forward_and_backward(benchmark, workload, dtype, clock, contender):
    torch.backends.cudnn.benchmark = True
    # An eager sine layer is at its best channels-last, and cuFFT on contiguous planes.
    model, x = workload.build(DEVICE, getattr(torch, dtype), channels_last="sin" in workload.kind)
    module = validation.build_contender(contender, model, x)
    benchmark.extra_info["error"] = validation.check_contender(
        contender, module, model, x
    )  # It raises on a wrong result.
    call = validation.make_pass("forward+backward", module, validation.prepare_input(contender, x))
    benchmark.group = f"{workload}, {dtype}, {clock}"
    benchmark(
        timing.measure_seconds_per_call, timing.capture_graph(call) if clock == "graph" else call, x.device
    )
