"""The dispatch mode that records a launch plan. It uses private torch APIs, so it is imported on first use.

A compiled kernel takes addresses, not tensors. So a plan creates no view that only kernels read, and it
allocates the temporaries that only kernels read as one workspace.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

from ..utils.torch_internals import disable_all_autocast, tree_leaves
from .launch_cache import BinaryLaunch
from .plan_writer import PlanWriter, Statement, holds_tensors

# A workspace lives until its plan returns, so larger temporaries are allocated and freed one by one.
MAX_WORKSPACE_BYTES = 32 << 20
WORKSPACE_ALIGNMENT = 512  # as in torch's CUDA allocator
_ALLOCATIONS = torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like
# The allocators of Inductor's generated code, which skip argument parsing and the dispatcher
_FAST_ALLOCATORS = {name: getattr(guards, f"_empty_strided_{name}") for name in ("cpu", "cuda")}


class _Allocation(NamedTuple):
    statement: Statement
    byte_count: int
    device: torch.device


class Recorder(TorchDispatchMode):
    """Records the calls and launches of `function(*arguments)`, which the caller runs in this mode."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.function, self.writer = function, PlanWriter()
        self.writer.add_arguments(arguments)
        self.allocations: dict[str, _Allocation] = {}
        self.views: dict[str, tuple[str, int]] = {}  # the name of the base, and the offset from it in bytes
        self.launch_bases: dict[Statement, list[str]] = {}  # the tensors whose addresses each launch takes
        self.last_launch: BinaryLaunch | None = None
        self.needs_autocast_disabled = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, int | float):
            raise RuntimeError(
                f"{func} reads a tensor's values on the host, which a launch plan can't replay"
            )
        if func.overloadpacket in _ALLOCATIONS:
            statement = self._add_allocation(result)
            byte_count = result.untyped_storage().nbytes()
            self.allocations[statement.outputs[0]] = _Allocation(statement, byte_count, result.device)
        elif func.is_view and args[0] in self.writer.tensor_names:
            base, offset = self._get_base(args[0])
            statement = self.writer.add_call(result, func, args, kwargs or {})
            statement.is_pure = True
            for name, view in zip(statement.outputs, tree_leaves(result), strict=True):
                self.views[name] = base, offset + view.data_ptr() - args[0].data_ptr()
        else:
            self.record_call(result, func, *args, **kwargs or {})
        return result

    def pause(self) -> AbstractContextManager[Self]:
        """Return a context in which torch's calls are not recorded."""
        return _pop_mode_temporarily()

    def record_call(self, result: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.writer.add_call(result, function, args, kwargs)
        self.needs_autocast_disabled = True

    def record_launch(self, launch: BinaryLaunch, kernel_arguments: tuple[Any, ...]) -> None:
        self.writer.statements.append(statement := Statement())
        bases = self.launch_bases[statement] = []
        operands = [
            *map(repr, launch.grid),
            "stream",
            *map(self.writer.add_constant, launch.binary_arguments),
            *(self._format_kernel_argument(value, bases) for value in kernel_arguments),
        ]
        statement.source = f"{self.writer.add_constant(launch.run)}({', '.join(operands)})"
        self.last_launch = launch

    def _add_allocation(self, x: Tensor) -> Statement:
        layout = tuple(x.shape), x.stride()
        if allocate := _FAST_ALLOCATORS.get(x.device.type):  # The device of a plan is the current one.
            return self.writer.add_call(x, allocate, (*layout, x.dtype), {})
        return self.writer.add_call(x, torch.empty_strided, layout, {"dtype": x.dtype, "device": x.device})

    def _get_base(self, x: Tensor) -> tuple[str, int]:
        name = self.writer.tensor_names[x]
        return self.views.get(name, (name, 0))

    def _format_kernel_argument(self, value: Any, bases: list[str]) -> str:
        """Return an expression for `value` with addresses for tensors, and add their bases to `bases`."""
        if isinstance(value, tuple) and holds_tensors(value):
            return f"({''.join(f'{self._format_kernel_argument(each, bases)}, ' for each in value)})"
        if not isinstance(value, Tensor):
            return self.writer.add_constant(value)
        if value not in self.writer.tensor_names:
            self.writer.add_constant(value)  # The plan keeps it alive.
            return repr(value.data_ptr())
        base, offset = self._get_base(value)
        bases.append(base)
        return f"{base}_address + {offset}" if offset else f"{base}_address"

    def compile_plan(self, result: Any) -> Callable[..., Any]:
        """Return the launch plan of the recorded call, which returned `result`."""
        writer = self.writer
        writer.add_return(result)
        writer.remove_dead_statements()
        if launch := self.last_launch:
            fallback = f"return {writer.add_constant(self.function)}(*arguments)"
            writer.statements[1:1] = [
                Statement(f"if {writer.add_constant(launch.has_hook)}(): {fallback}"),
                Statement(f"stream = {writer.add_constant(launch.get_stream)}({launch.device_index})"),
            ]
            self._assign_addresses(self._allocate_workspace())
        context = disable_all_autocast if self.needs_autocast_disabled else None
        return writer.compile_plan("launch_plan", context)

    def _allocate_workspace(self) -> set[str]:
        """Move the temporaries that only kernels read into one allocation, and return their names."""
        statements = self.writer.statements
        tensor_names = set().union(*(statement.inputs for statement in statements))
        offsets, byte_count = {}, 0
        for name, allocation in sorted(self.allocations.items(), key=lambda item: item[1].byte_count):
            end = byte_count + -(-allocation.byte_count // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
            if name not in tensor_names and end <= MAX_WORKSPACE_BYTES:
                offsets[name], byte_count, device = byte_count, end, allocation.device
                statements.remove(allocation.statement)
        if offsets:
            workspace = torch.empty(byte_count, dtype=torch.uint8, device=device)
            self._add_allocation(workspace)
            allocation_statement = statements.pop()
            (workspace_name,) = allocation_statement.outputs
            addresses = [f"{name}_address = workspace + {offset}" for name, offset in offsets.items()]
            source = "; ".join([f"workspace = {workspace_name}.data_ptr()", *addresses])
            statements[3:3] = allocation_statement, Statement(source)
            statements[-1].inputs.add(workspace_name)  # It is freed after the last launch.
        return set(offsets)

    def _assign_addresses(self, workspace_names: set[str]) -> None:
        """Read each tensor's address before its first launch, and keep the tensor until its last launch."""
        assigned_names = set(workspace_names)
        for statement, bases in self.launch_bases.items():
            statement.inputs |= set(bases) - workspace_names
            new_names = [name for name in dict.fromkeys(bases) if name not in assigned_names]
            assignments = [f"{name}_address = {name}.data_ptr()" for name in new_names]
            statement.source = "; ".join([*assignments, statement.source])
            assigned_names.update(new_names)
