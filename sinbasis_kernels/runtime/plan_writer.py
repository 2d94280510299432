"""Generating a straight-line Python function from recorded calls, for call plans and launch plans."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..utils.torch_internals import tree_leaves


@dataclass(eq=False)
class Statement:
    """One line of a plan, and the variables that it assigns and reads."""

    source: str = ""
    outputs: list[str] = field(default_factory=list)
    inputs: set[str] = field(default_factory=set)
    is_pure: bool = False  # whether the line can be removed if no other line reads its outputs


class PlanWriter:
    """Names each tensor that a statement assigns. Every other value becomes a constant of the plan."""

    def __init__(self) -> None:
        self.tensor_names, self._name_counter = WeakIdKeyDictionary(), itertools.count()
        self.constants: dict[str, Any] = {}
        self.statements: list[Statement] = []

    def format_target(self, value: Any, statement: Statement) -> str:
        """Return the left-hand side of an assignment that names each tensor in `value`."""
        if isinstance(value, tuple | list) and holds_tensors(value):
            return f"({''.join(f'{self.format_target(each, statement)}, ' for each in value)})"
        if not isinstance(value, Tensor):
            return "_"
        self.tensor_names[value] = name = f"t{next(self._name_counter)}"
        statement.outputs.append(name)
        return name

    def format_expression(self, value: Any, statement: Statement) -> str:
        """Return an expression that evaluates to `value` in the plan."""
        if isinstance(value, Tensor) and value in self.tensor_names:
            statement.inputs.add(self.tensor_names[value])
            return self.tensor_names[value]
        if isinstance(value, tuple | list) and holds_tensors(value):
            items = f"({''.join(f'{self.format_expression(each, statement)}, ' for each in value)})"
            if type(value) is tuple:
                return items
            return f"{self.add_constant(getattr(value, '_make', type(value)))}({items})"
        return self.add_constant(value)

    def add_constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        self.constants[name := f"c{next(self._name_counter)}"] = value
        return name

    def add_arguments(self, arguments: tuple[Any, ...]) -> None:
        """Add the statement that names the tensors among the plan's arguments."""
        self.statements.append(statement := Statement())
        statement.source = f"{self.format_target(arguments, statement)} = arguments"

    def add_call(
        self, result: Any, function: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]
    ) -> Statement:
        """Add and return the statement `result = function(*args, **kwargs)`."""
        self.statements.append(statement := Statement())
        operands = [self.format_expression(value, statement) for value in args]
        operands += [f"{name}={self.format_expression(value, statement)}" for name, value in kwargs.items()]
        target = self.format_target(result, statement)
        statement.source = f"{target} = {self.add_constant(function)}({', '.join(operands)})"
        return statement

    def add_return(self, result: Any) -> None:
        self.statements.append(statement := Statement())
        statement.source = f"return {self.format_expression(result, statement)}"

    def remove_dead_statements(self) -> None:
        """Remove the pure statements whose outputs nothing reads."""
        live_names: set[str] = set()
        live_statements = []
        for statement in reversed(self.statements):
            if not statement.is_pure or live_names.intersection(statement.outputs):
                live_statements.append(statement)
                live_names |= statement.inputs
        self.statements = live_statements[::-1]

    def compile_plan(self, name: str, context: Callable[[], Any] | None = None) -> Callable[..., Any]:
        """Return the statements as a function, which runs them in `context()` if there is one."""
        header = f"def {name}(*arguments):" + (f"\n with {self.add_constant(context)}():" if context else "")
        exec("\n  ".join([header, *self._iterate_lines()]), self.constants)
        return self.constants.pop(name)

    def _iterate_lines(self) -> Iterator[str]:
        """Yield each statement, and delete each temporary after its last use, as the recorded code did."""
        arguments, *body, last = self.statements
        last_uses = {name: each for each in body for name in (*each.outputs, *each.inputs)}
        kept_names = {*arguments.outputs, *last.inputs}
        for statement in self.statements:
            yield statement.source
            names = {*statement.outputs, *statement.inputs} - kept_names
            if dead_names := sorted(name for name in names if last_uses[name] is statement):
                yield f"del {', '.join(dead_names)}"


def holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
