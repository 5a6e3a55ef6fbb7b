"""Tracing a function to a graph, and replaying a graph under the current context."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

from lowering.dtypes import TensorType
from lowering.ir.graph import Graph, Literal, Node, Var
from xtensor._base.source import user_source
from xtensor._core.context import Context, apply
from xtensor._core.op import Call
from xtensor._core.state import local
from xtensor._core.tensor import check_fits
from xtensor._core.values import Constant, Tracer, Value


class Staged(Tracer):
    """A value that is a variable of the graph being traced."""

    __slots__ = ("var",)

    def __init__(self, stage: Stage, var: Var) -> None:
        self.context = stage
        self.spec = self.type = var.type
        self.var = var

    def origin(self) -> str:
        stage = cast(Stage, self.context)
        for node in stage.nodes:
            if self.var in node.outputs and node.source is not None:
                return f"made under {stage.description} by {node.instruction.op} at {node.source.quoted()}"
        return f"an argument of {stage.description}."


class Stage(Context):
    """Appends every op to a graph. A value from outside is captured, and becomes one more input."""

    __slots__ = ("captured", "inputs", "nodes")

    def __init__(self, description: str) -> None:
        super().__init__(description)
        self.inputs: list[Var] = []
        self.nodes: list[Node] = []
        self.captured: dict[Value, Var] = {}

    def new_input(self, type_: TensorType) -> Staged:
        var = Var(type_)
        self.inputs.append(var)
        return Staged(self, var)

    def var_of(self, value: Value, name: str) -> Var:
        """Returns the variable that stands for `value` in the graph. `name` is the op to blame if it has escaped."""
        if type(value) is Staged and value.context is self:
            return value.var
        if isinstance(value, Constant):
            return Literal(value.type, value.number)
        var = self.captured.get(value)
        if var is None:
            if isinstance(value, Tracer) and not value.context.alive:
                raise value.escaped(name)
            var = self.captured[value] = Var(value.type)
        return var

    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        inputs = []
        for n, value in enumerate(operands):
            if type(value) is Staged and value.context is self:
                inputs.append(value.var)
                continue
            if type(value) is Constant and value.type.scalar and call.compute is not None and call.promoted[n]:
                check_fits(call.op.name, value.number, call.compute)
            inputs.append(self.var_of(value, call.op.name))
        outputs = list(map(Var, call.results))
        self.nodes.append(Node(call, inputs, outputs, local.state.source or user_source()))
        results = []
        for var in outputs:
            results.append(Staged(self, var))
        return results

    def finish(self, results: Iterable[Value]) -> Closure:
        outputs = [self.var_of(value, self.description) for value in results]
        graph = Graph([*self.captured.values(), *self.inputs], self.nodes, outputs)
        return Closure(graph, list(self.captured))


class Closure(NamedTuple):
    """A graph, and the outside values that its first inputs stand for."""

    graph: Graph
    captured: list[Value]


def trace(description: str, function: Callable[..., Iterable[Value]], types: Iterable[TensorType]) -> Closure:
    """Traces `function`, called on one value of each of `types`."""
    with Stage(description) as stage:
        return stage.finish(function(*[stage.new_input(type_) for type_ in types]))


def replay(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Applies each node as it was traced: with the same dtypes, policy and source line."""
    values = dict(zip(graph.inputs, arguments, strict=True))

    def read(var: Var) -> Value:
        return Constant(var.type, var.value) if isinstance(var, Literal) else values[var]

    state = local.state
    outer = state.source
    try:
        for node in graph.nodes:
            state.source = node.source
            operands = [read(var) for var in node.inputs]
            results = apply(cast(Call, node.instruction), operands)
            values.update(zip(node.outputs, results))
    finally:
        state.source = outer
    return [read(var) for var in graph.outputs]
