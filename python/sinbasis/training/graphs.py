"""Capturing functions of tensors as CUDA graphs, and replaying them."""

import collections
import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import log_info

# A sinbasis op selects its backend in a shape's first call, and builds its launch plan in the second.
WARMUP_CALL_COUNT = 3
MAX_GRAPH_COUNT = 32
MAX_QUEUED_REPLAY_COUNT = 16  # A queued replay may hold a batch in pinned memory.


class CaptureError(RuntimeError):
    """A function cannot be captured as a CUDA graph. The message gives the cause."""


class _CapturedCall(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_output: Any


def _serialize_host_rng_states(device: torch.device) -> bytes:
    """Return the states of the global generators whose draws a graph on `device` would keep as constants."""
    torch_state = None if device.type == "cpu" else torch.get_rng_state().numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), torch_state))


@contextlib.contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make torch raise an error before it synchronizes, since that would invalidate a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class GraphRunner:
    """Runs functions on the current GPU: eagerly at first, and then from a graph for each set of shapes.

    Every call takes effect exactly once, so warm-up calls do real work. A function must keep its state in
    tensors that it updates in place. All graphs share one memory pool, so a result is valid only until the
    next call.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Autograd nodes and cuBLAS workspaces belong to a stream, so warm-up uses the capture's stream.
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._eager_call_counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._captured_calls: dict[tuple[Any, ...], _CapturedCall] = {}
        self._replay_events: collections.deque[torch.cuda.Event] = collections.deque()

    def run_function(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """Return `function(*inputs)`, with `inputs` copied from any device to the GPU.

        Raises:
            CaptureError: The capture failed. The current stream and the GPU's generator remain usable, but
                the Python state of `function` is undefined, and this runner must be discarded.
        """
        key = function, *((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._captured_calls:
            if self._eager_call_counts[key] < WARMUP_CALL_COUNT or self._is_full():
                self._eager_call_counts[key] += 1
                with self._use_capture_stream():
                    return function(*(tensor.to(self.device, non_blocking=True) for tensor in inputs))
            self._captured_calls[key] = self._capture_call(function, inputs)
            if self._is_full():
                log_info(f"Reached {MAX_GRAPH_COUNT} CUDA graphs; batches of other shapes run without one")
        graph, static_inputs, static_output = self._captured_calls[key]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        graph.replay()
        self._replay_events.append(torch.cuda.current_stream().record_event())
        if len(self._replay_events) > MAX_QUEUED_REPLAY_COUNT:
            self._replay_events.popleft().synchronize()
        return static_output

    def _is_full(self) -> bool:
        return len(self._captured_calls) >= MAX_GRAPH_COUNT

    @contextlib.contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Queue the enclosed work on the capture stream, in order with the current stream's work."""
        current_stream = torch.cuda.current_stream()
        self._stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current_stream.wait_stream(self._stream)

    def _capture_call(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> _CapturedCall:
        """Record the kernels of `function(*inputs)` without running them."""
        graph = torch.cuda.CUDAGraph()
        static_inputs = [tensor.to(self.device, copy=True) for tensor in inputs]
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state, host_rng_states = generator.clone_state(), _serialize_host_rng_states(self.device)
        try:
            # If ending the capture fails, `torch.cuda.graph` doesn't restore the stream. The outer context
            # does. The default error mode would forbid the CUDA calls of the loader's pinning thread.
            with (
                self._use_capture_stream(),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
                _forbid_synchronization(),
            ):
                static_output = function(*static_inputs)
        except Exception as error:  # CUDA libraries and compilers raise any type.
            # An invalidated capture can leave the generator and the allocator in their capture modes:
            # https://github.com/pytorch/pytorch/issues/171263 and /pull/190308.
            generator.graphsafe_set_state(generator_state)
            with contextlib.suppress(AttributeError, RuntimeError):  # The allocator may have left it.
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            # An error from ending the capture has the one that invalidated the capture as its context.
            raise CaptureError(str(error.__context__ or error)) from error
        if _serialize_host_rng_states(self.device) != host_rng_states:
            raise CaptureError("the step draws random numbers on the CPU, which a graph would repeat")
        return _CapturedCall(graph, static_inputs, static_output)
