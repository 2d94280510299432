"""Registering a forward and a backward pass as one differentiable, compilable op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, get_type_hints

import torch
from torch import Tensor

from ..utils.precision import disable_autocast
from ..utils.torch_internals import disable_dynamo, disable_torch_function, get_unchecked_apply
from . import launch_cache
from .backends import get_current_backend
from .call_recorder import get_call_recorder, record_on_first_call
from .fallback import get_decomposition_reason
from .guards import GuardedPlans, Plan, are_plain_tensors, get_eager_settings
from .stages import get_triton_unsupported_reason, is_collecting_steps, record_step

# By op name, the function of the op's flat schema, without launch replay
OP_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}

MAX_BACKWARD_PLANS = 16  # for one forward plan, whose gradients can differ in layout
MAX_RECORDED_CPU_ELEMENTS = 1 << 20  # On a larger input, the time spent in Python is negligible.
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[int]: "int[]",
    torch.dtype: "ScalarType",
    **{scalar_type: scalar_type.__name__ for scalar_type in (bool, int, float, str)},
}


class Op[Args](Protocol):
    def __call__(self, args: Args, fallback_reason: str | None = None) -> Any:
        """Run the registered op, or its decomposition if there is a `fallback_reason`."""


@dataclass(frozen=True)
class _OpPlans:
    """The launch plans of an op in a call plan, which bypass the dispatcher."""

    forward: Plan  # The call plan's guards cover its arguments.
    backward: GuardedPlans


def register_op[Args: tuple[Any, ...]](
    name: str,
    args_type: type[Args],
    *,
    differentiable_input_count: int,
    saved_names: tuple[str, ...] = (),
    auxiliary_output_count: int = 0,
    decomposition: Callable[[Args], Any],
    forward: Callable[[str, Args], Any],
    fake_forward: Callable[[str, Args], Any],
    backward: Callable[..., Any],
    fake_backward: Callable[[Args, bool], Any],
) -> Op[Args]:
    """Register `sinbasis::name` and `sinbasis::name_backward`, and join them in an autograd Function.

    Any result or saved tensor may be None.

    Args:
        name: The op's name in `torch.ops.sinbasis`.
        args_type: A NamedTuple of the op's arguments, tensors first. Its annotations define the schema.
        differentiable_input_count: The number of leading arguments that get a gradient.
        saved_names: The tensors that `forward` returns after the result, for `backward`.
        auxiliary_output_count: The number of leading saved tensors that are differentiable outputs too.
            The op and `decomposition` return them after the result.
        decomposition: `(args) -> result`, in differentiable torch operations.
        forward: `(backend, args) -> (result, *saved)`, or the result alone if nothing is saved.
        fake_forward: The same, with uninitialized tensors.
        backward: `(backend, args, needs_input_grad, grad, *auxiliary_grads, *saved) -> gradients`.
            `needs_input_grad` refers to the first argument.
        fake_backward: `(args, needs_input_grad) -> gradients`, with uninitialized tensors.
    """
    parameters = [f"{_SCHEMA_TYPES[hint]} {field}" for field, hint in get_type_hints(args_type).items()]
    tensor_count = sum(parameter.startswith("Tensor") for parameter in parameters)
    saved_count = len(saved_names)
    backward_parameters = ["Tensor grad"]
    backward_parameters += [f"Tensor? grad_{saved}" for saved in saved_names[:auxiliary_output_count]]
    backward_parameters += [f"Tensor? {saved}" for saved in saved_names]
    args_start = len(backward_parameters)
    option_grads = (None,) * (len(parameters) - differentiable_input_count)

    forward_op = _FlatOp(
        name,
        ["str backend", *parameters],
        result_count=1 + saved_count,
        implementation=lambda backend, *values: forward(backend, args_type(*values)),
        fake=lambda backend, *values: fake_forward(backend, args_type(*values)),
    )
    backward_op = _FlatOp(
        f"{name}_backward",
        ["str backend", "bool needs_input_grad", *backward_parameters, *parameters],
        result_count=differentiable_input_count,
        implementation=lambda backend, needs_input_grad, *values: backward(
            backend, args_type(*values[args_start:]), needs_input_grad, *values[:args_start]
        ),
        fake=lambda backend, needs_input_grad, *values: fake_backward(
            args_type(*values[args_start:]), needs_input_grad
        ),
    )

    def run_decomposition(*values: Any) -> Any:
        with disable_autocast(values[0]):
            return decomposition(args_type(*values))

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, plans: _OpPlans | None, backend: str, *values: Any) -> Any:
            results = (
                forward_op.dispatch(backend, *values) if plans is None else plans.forward(backend, *values)
            )
            result, *saved = results if saved_count else (results,)
            ctx.save_for_backward(*saved, *values[:tensor_count])
            ctx.plans, ctx.backend, ctx.options = plans, backend, values[tensor_count:]
            if plans is None or result._base is not None:
                result = result.detach()  # Autograd forbids in-place changes to a result that is a view.
            return (result, *saved[:auxiliary_output_count]) if auxiliary_output_count else result

        @staticmethod
        def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
            tensors, needs_grad = ctx.saved_tensors, ctx.needs_input_grad[2 : 2 + differentiable_input_count]
            if torch.is_grad_enabled():  # double backward
                values = *tensors[saved_count:], *ctx.options
                grads = _compute_differentiable_grads(run_decomposition, output_grads, values, needs_grad)
            else:
                arguments = ctx.backend, needs_grad[0], *output_grads, *tensors, *ctx.options
                if ctx.plans is None:
                    grads = backward_op.dispatch(*arguments)
                else:
                    grads = backward_op.run_guarded(ctx.plans.backward, arguments, output_grads + tensors)
                grads = grads if differentiable_input_count > 1 else [grads]
            if ctx.plans is None:  # A compiler would compute the gradients that autograd discards.
                grads = [
                    grad if is_needed else None for grad, is_needed in zip(grads, needs_grad, strict=True)
                ]
            return None, None, *grads, *option_grads

    Function.__name__ = Function.__qualname__ = name.title().replace("_", "")

    def call_op(args: Args, fallback_reason: str | None = None) -> Any:
        if reason := fallback_reason or get_decomposition_reason(args[0]):
            record_step(name.replace("_", " "), "torch", reason)
            return run_decomposition(*args)
        arguments = get_current_backend(), *args
        if not (recorder := get_call_recorder()):
            return Function.apply(None, *arguments)
        with disable_torch_function():
            result = Function.apply(None, *arguments)
            forward_plan = forward_op.find_plan(arguments)
        if forward_plan:
            plans = _OpPlans(forward_plan, GuardedPlans(MAX_BACKWARD_PLANS))
            recorder.writer.add_call(result, get_unchecked_apply(Function), (plans, *arguments), {})
        else:
            recorder.is_complete = False
        return result

    return call_op


class _FlatOp:
    """Defines `sinbasis::name`, whose first parameter is the backend. `dispatch` calls it."""

    def __init__(
        self, name: str, parameters: list[str], result_count: int, implementation: Plan, fake: Plan
    ) -> None:
        self.implementation = OP_IMPLEMENTATIONS[name] = implementation
        self.reference_index = [parameter.startswith("Tensor") for parameter in parameters].index(True)
        schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * result_count)})"
        # Not `custom_op`, whose own autograd layer costs as much host time as several launches.
        torch.library.define(f"sinbasis::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(f"sinbasis::{name}", "default", disable_dynamo(lambda *values: self._run(values)))
        torch.library.register_fake(f"sinbasis::{name}", fake)
        self.dispatch = getattr(torch.ops.sinbasis, name).default

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        backend, reference_tensor = arguments[0], arguments[self.reference_index]
        if is_collecting_steps() or get_triton_unsupported_reason(backend, reference_tensor):
            return self.implementation(*arguments)
        return launch_cache.run_cached(
            self.implementation, reference_tensor, arguments, validate=backend == "auto"
        )

    def find_plan(self, arguments: tuple[Any, ...]) -> Plan | None:
        """Return the function that `dispatch` now runs for plain tensors like `arguments`, if it is final."""
        backend, reference_tensor = arguments[0], arguments[self.reference_index]
        if get_triton_unsupported_reason(backend, reference_tensor):
            is_small = reference_tensor.is_cpu and reference_tensor.numel() <= MAX_RECORDED_CPU_ELEMENTS
            return record_on_first_call(self.implementation) if is_small else self.implementation
        return launch_cache.find_launch_plan(self.implementation, reference_tensor, arguments)

    def run_guarded(
        self, plans: GuardedPlans, arguments: tuple[Any, ...], optional_tensors: tuple[Tensor | None, ...]
    ) -> Any:
        """Return dispatch(*arguments). Calls that share `plans` must have the same trailing options."""
        if (settings := get_eager_settings(arguments[self.reference_index])) is None:
            return self.dispatch(*arguments)
        tensors = [tensor for tensor in optional_tensors if tensor is not None]
        key = settings, arguments[: self.reference_index]
        if plan := plans.find(key, tensors):
            return plan(*arguments)
        result = self.dispatch(*arguments)
        if are_plain_tensors(tensors) and (plan := self.find_plan(arguments)):
            plans.add(key, tensors, plan)
        return result


def _compute_differentiable_grads(
    decomposition: Callable[..., Any],
    output_grads: tuple[Tensor, ...],
    values: tuple[Any, ...],
    needs_grad: tuple[bool, ...],
) -> list[Tensor | None]:
    """Return the inputs' gradients with a graph of their own, by running `decomposition` again."""
    # Views keep each gradient a partial derivative when one input is another, or was computed from it.
    inputs = [x.view_as(x) if is_needed else x for x, is_needed in zip(values, needs_grad, strict=False)]
    leaves = [x for x, is_needed in zip(inputs, needs_grad, strict=True) if is_needed]
    results = decomposition(*inputs, *values[len(needs_grad) :])
    pairs = zip(results if len(output_grads) > 1 else [results], output_grads, strict=True)
    outputs, grads = zip(*[(y, grad) for y, grad in pairs if y is not None and y.requires_grad], strict=True)
    input_grads = iter(torch.autograd.grad(outputs, leaves, grads, create_graph=True))
    return [next(input_grads) if is_needed else None for is_needed in needs_grad]
