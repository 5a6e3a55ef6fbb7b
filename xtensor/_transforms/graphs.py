"""Graphs derived from graphs, by replaying them under a transform. Each is made once and kept with its source."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, compress, pairwise
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph, Node, Var
from lowering.ir.ops import TracedOp
from lowering.passes.dead_code import remove_dead_code
from xtensor._core.stage import replay, trace
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops import primitives
from xtensor._ops.constants import embed_captured
from xtensor._transforms.batch import map_batch, stack_if, stacked_type
from xtensor._transforms.forward import or_zeros, push
from xtensor._transforms.watching.guards import Watch
from xtensor._transforms.watching.notes import named
from xtensor._transforms.watching.recording import ReadLog, depend_on

if TYPE_CHECKING:
    from xtensor._transforms.rules import CustomRule

_Item = TypeVar("_Item")
_Function = TypeVar("_Function", bound=Callable[..., Any])
Flags = tuple[bool, ...]
_NOTHING_READ = Watch()


def derived(function: _Function) -> _Function:
    """Caches `function(graph, *hashable)` on the graph. What its custom rules read is watched, as under `jit`."""

    @functools.wraps(function)
    def cached(graph: Graph, *arguments: Any) -> Any:
        key = (function, *arguments)
        found = graph.derived.get(key)
        if found is not None and found[1].holds():
            depend_on(found[1])
        elif any(rule.is_cached for rule in custom_rules(graph)):
            recording = ReadLog()
            recording.add_objects(named(rule, "a custom rule") for rule in custom_rules(graph))
            found = graph.derived[key] = recording.run(lambda: function(graph, *arguments))
        else:
            found = graph.derived[key] = function(graph, *arguments), _NOTHING_READ
        return found[0]

    return cast(_Function, cached)


def custom_rules(graph: Graph) -> list[CustomRule]:
    if custom_rules not in graph.derived:
        nodes = [node for node in graph.walk() if node.instruction.op is control.custom_op]
        graph.derived[custom_rules] = [node.instruction.params["rule"] for node in nodes]
    return graph.derived[custom_rules]


def trace_closed(function: Callable[..., Iterable[Value]], types: Iterable[TensorType]) -> Graph:
    """Traces library code to a graph of its arguments alone, and drops what it computed in vain."""
    return remove_dead_code(embed_captured(*trace("a transform", function, types)))


def without_sources(graph: Graph) -> Graph:
    nodes = [
        Node(node.instruction.map_subgraphs(without_sources), node.inputs, node.outputs, None) for node in graph.nodes
    ]
    return Graph(graph.inputs, nodes, graph.outputs)


def runner(graph: Graph) -> Callable[..., list[Value]]:
    return lambda *arguments: replay(graph, arguments)


def _replay_written_out(graph: Graph, ops: Sequence[TracedOp], arguments: Sequence[Value]) -> list[Value]:
    values = dict(zip(graph.inputs, arguments))
    for node in graph.nodes:
        known = [var for var in dict.fromkeys(node.inputs) if var in values]
        operands = [values[var] for var in known]
        if node.instruction.op in ops:
            given = replay(Graph(known, [], node.inputs), operands)
            found = _replay_written_out(node.instruction.subgraphs[0], ops, given)
        else:
            found = replay(Graph(known, [node], node.outputs), operands)
        values.update(zip(node.outputs, found))
    return replay(Graph(list(values), [], graph.outputs), list(values.values()))


def written_out(graph: Graph, ops: Sequence[TracedOp]) -> Graph:
    """`graph`, with each call of one of `ops` replaced by the nodes of its own graph."""
    return trace_closed(lambda *values: _replay_written_out(graph, ops, values), graph.input_types)


def divide(items: Sequence[_Item], *counts: int) -> list[list[_Item]]:
    """Consecutive groups of these sizes, and then the rest."""
    return [list(items[a:b]) for a, b in pairwise([*accumulate(counts, initial=0), len(items)])]


def chosen(items: Iterable[_Item], flags: Iterable[object]) -> list[_Item]:
    return list(compress(items, flags))


def scattered(items: Iterable[_Item], flags: Iterable[object]) -> list[_Item | None]:
    """The inverse of `chosen`, with None in the gaps."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def present(items: Iterable[object]) -> Flags:
    return tuple([item is not None for item in items])


def either(*flags: Sequence[bool]) -> Flags:
    return tuple(map(any, zip(*flags, strict=True)))


def fixpoint(flags: Sequence[bool], step: Callable[[Flags], Sequence[bool]]) -> Flags:
    """Grows a property of loop carries (active, batched) until one more iteration adds nothing."""
    flags = tuple(flags)
    while (grown := either(flags, step(flags))) != flags:
        flags = grown
    return flags


def cast_to(values: Iterable[Value], types: Iterable[TensorType]) -> list[Value]:
    return [primitives.adapted(wrap(value), type_.element)._value for value, type_ in zip(values, types, strict=True)]


def computing(graph: Graph, outputs: Sequence[Var], inputs: Sequence[Var] | None = None) -> Graph:
    """The part of `graph` that makes `outputs`, without its side effects."""
    return remove_dead_code(Graph(graph.inputs if inputs is None else inputs, graph.nodes, outputs), keep_effects=False)


@derived
def with_tangents(graph: Graph, given: Flags, forced: Flags | None = None) -> tuple[Graph, Flags]:
    """Maps the inputs and their `given` tangents to the outputs and theirs. Says which outputs have one."""
    found: list[bool] = []

    def pushed(*values: Value) -> list[Value]:
        primals, tangents = divide(values, len(given))
        results, outgoing = push(runner(graph), primals, scattered(tangents, given))
        found.extend(present(outgoing) if forced is None else either(present(outgoing), forced))
        return results + [or_zeros(t, x.type) for t, x in chosen(zip(outgoing, results), found)]

    return trace_closed(pushed, graph.input_types + chosen(graph.input_types, given)), tuple(found)


@derived
def with_batch(graph: Graph, given: Flags, size: int, forced: Flags | None = None) -> tuple[Graph, Flags]:
    """`graph`, where the `given` inputs have a batch axis. Says which outputs have one."""
    found: list[bool] = []

    def mapped(*values: Value) -> list[Value]:
        results, have_axis = map_batch(runner(graph), values, given)
        found.extend(have_axis if forced is None else either(have_axis, forced))
        return cast_to(stack_if(found, results, have_axis, size), stacked_types(graph.output_types, found, size))

    return trace_closed(mapped, stacked_types(graph.input_types, given, size)), tuple(found)


def stacked_types(types: Iterable[TensorType], flags: Iterable[bool], size: int) -> list[TensorType]:
    return [stacked_type(type_, size) if flag else type_ for type_, flag in zip(types, flags, strict=True)]


@derived
def passing_on(graph: Graph, twins: tuple[int, ...], passed: tuple[int, ...]) -> Graph:
    """`graph`, reading each input from its twin, with the inputs at `passed` as more outputs. The cotangents of those
    come first, so a backward pass adds to them."""

    def extended(*values: Value) -> list[Value]:
        return replay(graph, [values[n] for n in twins]) + [values[n] for n in passed]

    return trace_closed(extended, graph.input_types)
