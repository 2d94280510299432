"""Measuring device time by CUDA graph replay, which excludes the host time of a call."""

import functools
import statistics
from collections.abc import Callable

import torch

Call = Callable[[], object]
CALLS_PER_GRAPH = 8  # The graph's own launch takes as long as a small kernel.
REPLAY_COUNT = 7


@functools.cache  # cuBLAS keeps a workspace for each stream that it has used.
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def capture_graph(call: Call, repeat_count: int = 1) -> Call:
    """Return a function that replays `repeat_count` calls of `call` as a CUDA graph on the current GPU."""
    stream, graph = _get_capture_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(stream)
    # In the default mode, a CUDA call of a data loader's or NCCL's thread would invalidate the capture.
    # The outer context restores the current stream even if ending the capture fails.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        for _ in range(repeat_count):
            call()

    def replay(captured_call: Call = call) -> None:  # The default keeps the graph's inputs alive.
        graph.replay()

    return replay


def measure_device_seconds(call: Call) -> float:
    """Return the median device time of `call` on the current GPU."""
    replay = capture_graph(call, CALLS_PER_GRAPH)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT + 1)]
    for event in events:  # The first replay uploads the graph, and is not timed.
        replay()
        event.record()
    events[-1].synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return milliseconds / 1e3 / CALLS_PER_GRAPH
