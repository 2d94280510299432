"""A mock of CUDA graphs for the CPU, which records ATen calls and replays them on the same memory.

As on a GPU, a capture has no effect on tensors, a replay runs no Python code of the captured function, and
a graph doesn't keep alive the tensors that were allocated before it.
"""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sinbasis.training import graphs

aten = torch.ops.aten


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class CaptureChecker(TorchDispatchMode):
    """Raises an error at each call that synchronizes or copies from the host if it runs on a GPU.

    With a model on the meta device, tensors on the CPU stand for host memory, and may be used by themselves.
    """

    def __init__(self, device_type):
        super().__init__()
        self.device_type = device_type

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        inputs, result = list_tensors((args, kwargs)), op(*args, **(kwargs or {}))
        if any(tensor.device.type == self.device_type for tensor in inputs + list_tensors(result)):
            if op is aten.lift_fresh.default or any(x.device.type != self.device_type for x in inputs):
                raise RuntimeError(f"{op} copies from the host")
            has_dynamic_shape = torch.Tag.dynamic_output_shape in op.tags
            if op in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
                has_dynamic_shape = any(index.dtype == torch.bool for index in list_tensors(args[1]))
            if has_dynamic_shape or torch.Tag.data_dependent_output in op.tags:
                raise RuntimeError(f"{op} synchronizes")
        return result


class _TensorAddress:
    """The memory and the layout of a tensor at one moment."""

    def __init__(self, tensor):
        self.storage_reference, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()
        self.requires_grad = tensor.requires_grad  # It selects the algorithm of a `matmul` inside an op.

    def make_tensor(self):
        storage = self.storage_reference()
        assert storage is not None, "the graph uses memory that was freed after the capture"
        tensor = torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)
        tensor = tensor.conj() if self.is_conj else tensor
        return (tensor._neg_view() if self.is_neg else tensor).requires_grad_(self.requires_grad)


class MockGraph(TorchDispatchMode):
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        super().__init__()
        self.calls, self.pool, self.replay_count = [], set(), 0
        self._original_bytes = {}  # of each storage that was allocated before the capture

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        input_storages = {tensor.untyped_storage() for tensor in list_tensors((args, kwargs))}
        for storage in input_storages - self.pool - self._original_bytes.keys():
            self._original_bytes[storage] = storage.clone()
        arguments = tree_map_only(torch.Tensor, _TensorAddress, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        new_outputs = {
            index: output
            for index, output in enumerate(tree_leaves(result))
            if isinstance(output, torch.Tensor) and output.untyped_storage() not in input_storages
        }
        self.pool.update(output.untyped_storage() for output in new_outputs.values())
        if (new_outputs or op._schema.is_mutable) and torch.Tag.inplace_view not in op.tags:
            addresses = {index: _TensorAddress(output) for index, output in new_outputs.items()}
            self.calls.append((op, arguments, addresses, torch.is_grad_enabled()))
        return result

    @contextlib.contextmanager
    def capture_calls(self):
        try:
            with torch.random.fork_rng(devices=[]), self, CaptureChecker("cpu"):
                yield
        finally:
            while self._original_bytes:
                storage, original = self._original_bytes.popitem()
                storage.copy_(original)
            self._overwrite_pool()

    def _overwrite_pool(self):
        """Fill the graph's own memory with NaN, as another graph in its pool may."""
        for storage in self.pool:
            storage.fill_(255)

    def replay(self):
        self.replay_count += 1
        self._overwrite_pool()
        for op, arguments, output_addresses, is_grad_enabled in self.calls:
            args, kwargs = tree_map_only(_TensorAddress, _TensorAddress.make_tensor, arguments)
            with torch.set_grad_enabled(is_grad_enabled), torch._C._AutoDispatchBelowAutograd():
                outputs = tree_leaves(op(*args, **kwargs))
            for index, address in output_addresses.items():
                address.make_tensor().copy_(outputs[index])


class _TorchWithMockCuda:
    def __init__(self, cuda):
        self.cuda = cuda

    def __getattr__(self, name):
        return getattr(torch, name)


def install_mock_graphs(monkeypatch):
    """Replace `torch.cuda` for `sinbasis.training.graphs`. Return the mock, whose `graphs` lists the graphs.

    The functions check their arguments against the signatures in the installed torch.
    """
    function_names = "graph", "stream", "graph_pool_handle", "current_stream", "current_device"
    function_names += "get_sync_debug_mode", "set_sync_debug_mode"
    cuda = SimpleNamespace(
        **{name: mock.create_autospec(getattr(torch.cuda, name)) for name in function_names}
    )
    cuda.graphs, cuda.default_generators = [], [mock.create_autospec(torch.Generator, instance=True)]
    cuda.Stream = cuda.current_stream.side_effect = lambda: stream
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    cuda.current_device.return_value = cuda.get_sync_debug_mode.return_value = 0
    cuda.stream.side_effect = contextlib.nullcontext
    cuda.CUDAGraph = lambda: cuda.graphs.append(MockGraph()) or cuda.graphs[-1]
    cuda.graph.side_effect = lambda graph, *args, **kwargs: graph.capture_calls()
    mock_torch = _TorchWithMockCuda(cuda)
    mock_torch._C = mock.Mock(["_cuda_endAllocateToPool"])
    monkeypatch.setattr(graphs, "torch", mock_torch)
    # SONIC layers check the values of a spacing only if it is on the CPU.
    monkeypatch.setattr("sinbasis_kernels.sonic.functional._is_host_readable", lambda values: False)
    return cuda


def simulate_gpu_training(monkeypatch, free_byte_count=2**30):
    """Make `sinbasis.train` take a GPU's code path on the CPU. Return the result of `install_mock_graphs`."""
    monkeypatch.setattr("sinbasis.training.trainer._is_gpu_run", lambda config: True)
    monkeypatch.setattr("sinbasis.training.trainer.release_unused_memory", lambda: None)
    monkeypatch.setattr("sinbasis.training.loading.measure_free_memory", lambda device: free_byte_count)
    return install_mock_graphs(monkeypatch)
