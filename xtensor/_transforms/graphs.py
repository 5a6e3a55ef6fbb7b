"""Graphs derived from graphs, by replaying them under a transform. Each is made once and kept with its source."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate, compress, pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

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
from xtensor._transforms.forward import Tangents, or_zeros, push
from xtensor._transforms.watching.guards import Watch
from xtensor._transforms.watching.notes import named
from xtensor._transforms.watching.recording import ReadLog, depend_on

if TYPE_CHECKING:
    from xtensor._transforms.rules import CustomRule

_Item = TypeVar("_Item")
_Function = TypeVar("_Function", bound=Callable[..., object])
Flags = tuple[bool, ...]
_NOTHING_READ = Watch()


def derived(function: _Function) -> _Function:
    """Caches `function(graph, *hashable)` on the graph. What its custom rules read is watched, as under `jit`."""

    @functools.wraps(function)
    def cached(graph: Graph, *arguments: Hashable) -> object:
        key = (function, *arguments)
        entry = graph.derived.get(key)
        if entry is not None:
            result, watch = entry
            if watch.holds():
                depend_on(watch)
                return result
        if any(rule.is_cached for rule in custom_rules(graph)):
            log = ReadLog()
            log.add_objects(named(rule, "a custom rule") for rule in custom_rules(graph))
            result, watch = log.run(lambda: function(graph, *arguments))
        else:
            result = function(graph, *arguments)
            watch = _NOTHING_READ
        graph.derived[key] = (result, watch)
        return result

    return cast(_Function, cached)


def custom_rules(graph: Graph) -> list[CustomRule]:
    """Returns the custom rules in `graph` and in its subgraphs."""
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
    """Returns a function that replays `graph` on its arguments."""
    return lambda *arguments: replay(graph, arguments)


def _replay_written_out(graph: Graph, ops: Sequence[TracedOp], arguments: Sequence[Value]) -> list[Value]:
    values = dict(zip(graph.inputs, arguments))
    for node in graph.nodes:
        # Each node is replayed as a graph of its own, whose inputs are the node's operands other than literals.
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
    """Returns `graph`, with each call of one of `ops` replaced by the nodes of the graph that it calls."""
    return trace_closed(lambda *values: _replay_written_out(graph, ops, values), graph.input_types)


def divide(items: Sequence[_Item], *counts: int) -> list[list[_Item]]:
    """Returns consecutive groups of these sizes, and then one group of the remaining items."""
    edges = [*accumulate(counts, initial=0), len(items)]
    return [list(items[start:stop]) for start, stop in pairwise(edges)]


def chosen(items: Iterable[_Item], flags: Iterable[object]) -> list[_Item]:
    """Returns the items whose flags are true."""
    return list(compress(items, flags))


def scattered(items: Iterable[_Item], flags: Iterable[object]) -> list[_Item | None]:
    """The inverse of `chosen`: returns the next item for each true flag, and None for each false one."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def present(items: Iterable[object]) -> Flags:
    """Returns a flag for each item, which is true unless the item is None."""
    return tuple([item is not None for item in items])


def not_none(items: Iterable[_Item | None]) -> list[_Item]:
    return [item for item in items if item is not None]


def either(*flags: Sequence[bool]) -> Flags:
    """Returns the elementwise `or` of several rows of flags."""
    return tuple(map(any, zip(*flags, strict=True)))


def fixpoint(flags: Sequence[bool], step: Callable[[Flags], Sequence[bool]]) -> Flags:
    """Spreads a property of a loop's carries, such as being batched, until one more iteration flags no other carry."""
    flags = tuple(flags)
    while (grown := either(flags, step(flags))) != flags:
        flags = grown
    return flags


def cast_to(values: Iterable[Value], types: Iterable[TensorType]) -> list[Value]:
    return [primitives.adapted(wrap(value), type_.element)._value for value, type_ in zip(values, types, strict=True)]


def computing(graph: Graph, outputs: Sequence[Var], inputs: Sequence[Var] | None = None) -> Graph:
    """Returns the part of `graph` that computes `outputs`, without its side effects."""
    if inputs is None:
        inputs = graph.inputs
    return remove_dead_code(Graph(inputs, graph.nodes, outputs), keep_effects=False)


class TransformedGraph(NamedTuple):
    graph: Graph
    outputs: Flags  # which outputs of the original graph have gained a tangent, or a batch axis


@derived
def with_tangents(graph: Graph, given: Flags, forced: Flags | None = None) -> TransformedGraph:
    """Returns a graph from the inputs and then the `given` inputs' tangents to the outputs and then their tangents.

    The outputs marked in `forced` get a tangent even if it is zero.
    """
    have_tangent: Flags = ()

    def pushed(*values: Value) -> list[Value]:
        nonlocal have_tangent
        primals, tangents = divide(values, len(given))
        results, outgoing = push(runner(graph), primals, scattered(tangents, given))
        have_tangent = present(outgoing)
        if forced is not None:
            have_tangent = either(have_tangent, forced)
        return results + chosen_tangents(outgoing, results, have_tangent)

    traced = trace_closed(pushed, graph.input_types + chosen(graph.input_types, given))
    return TransformedGraph(traced, have_tangent)


def chosen_tangents(tangents: Tangents, primals: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    """Returns the tangents of the flagged primals, with zeros for the absent ones."""
    return [or_zeros(tangent, primal.type) for tangent, primal, flag in zip(tangents, primals, flags) if flag]


@derived
def with_batch(graph: Graph, given: Flags, size: int, forced: Flags | None = None) -> TransformedGraph:
    """Returns `graph` for a batch axis on the `given` inputs. The outputs marked in `forced` get one in any case."""
    wanted: Flags = ()

    def mapped(*values: Value) -> list[Value]:
        nonlocal wanted
        results, have_axis = map_batch(runner(graph), values, given)
        wanted = tuple(have_axis) if forced is None else either(have_axis, forced)
        stacks = stack_if(wanted, results, have_axis, size)
        return cast_to(stacks, stacked_types(graph.output_types, wanted, size))

    traced = trace_closed(mapped, stacked_types(graph.input_types, given, size))
    return TransformedGraph(traced, wanted)


def stacked_types(types: Iterable[TensorType], flags: Iterable[bool], size: int) -> list[TensorType]:
    return [stacked_type(type_, size) if flag else type_ for type_, flag in zip(types, flags, strict=True)]


@derived
def passing_on(graph: Graph, twins: tuple[int, ...], passed: tuple[int, ...]) -> Graph:
    """Returns a graph that reads input `twins[n]` wherever `graph` reads input `n`, and that has the inputs at `passed`
    as more outputs.

    The cotangents of those outputs reach the inputs first, so a backward pass adds its own contributions to them.
    """

    def extended(*values: Value) -> list[Value]:
        results = replay(graph, [values[n] for n in twins])
        return results + [values[n] for n in passed]

    return trace_closed(extended, graph.input_types)
