"""Works out what depends on what in a graph, through its loops and branches.

Rounding is followed forward, to the outputs that two right runs may give differently. Outputs are followed backward,
to the ops that may be blamed for them.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from lowering.expand import control
from lowering.ir.graph import Graph, Node, Var
from xtensor._reference.interpreter import may_round

# A set of a program's outputs, in which bit n stands for output n. Every node has such a set, so it must be small.
OutputMask = int
_Mark = TypeVar("_Mark", bool, OutputMask)


def mask_of(outputs: Iterable[int]) -> OutputMask:
    return _union(1 << n for n in outputs)


def outputs_in(mask: OutputMask, candidates: Iterable[int]) -> set[int]:
    """Returns the numbers among `candidates` that `mask` holds."""
    return {n for n in candidates if mask & (1 << n)}


def _union(masks: Iterable[OutputMask]) -> OutputMask:
    return functools.reduce(operator.or_, masks, 0)


def _settled_carries(carries: list[_Mark], one_turn: Callable[[list[_Mark]], Sequence[_Mark]]) -> list[_Mark]:
    """Returns the marks of a loop's carries after any number of turns. `one_turn` passes marks through the body."""
    while True:
        grown = [before | after for before, after in zip(carries, one_turn(carries))]
        if grown == carries:
            return carries
        carries = grown


def rounded_outputs(graph: Graph, rounded_inputs: Sequence[bool] = ()) -> list[bool]:
    """Marks the outputs that depend on an op that may round, or on an input that `rounded_inputs` marks."""
    rounded = set(itertools.compress(graph.inputs, rounded_inputs))
    for node in graph.nodes:
        marks = rounded_results(node, [var in rounded for var in node.inputs])
        rounded.update(itertools.compress(node.outputs, marks))
    return [var in rounded for var in graph.outputs]


def rounded_results(node: Node, rounded_operands: Sequence[bool] = ()) -> list[bool]:
    """Marks the results of one node, as `rounded_outputs` marks those of a graph."""
    marks = list(rounded_operands) or [False] * len(node.inputs)
    graphs = node.instruction.subgraphs
    if not graphs:
        return [any(marks) or may_round(node)] * len(node.outputs)
    if node.instruction.op is not control.switch_op:
        return _rounded_results_of_loop(node, marks)
    index_is_rounded, *arguments = marks
    by_branch = [rounded_outputs(branch, arguments) for branch in graphs]
    return [index_is_rounded or any(result) for result in zip(*by_branch)]


def _rounded_results_of_loop(loop: Node, marks: list[bool]) -> list[bool]:
    *conditions, body = loop.instruction.subgraphs
    fixed, carried, _ = loop.instruction.groups

    def with_carries(carries: list[bool]) -> list[bool]:
        return marks[:fixed] + carries + marks[fixed + carried :]

    @functools.lru_cache(maxsize=1)
    def body_results(*carries: bool) -> list[bool]:
        return rounded_outputs(body, with_carries(list(carries)))

    carries = _settled_carries(marks[fixed : fixed + carried], lambda carries: body_results(*carries))
    if any(rounded_outputs(condition, with_carries(carries))[0] for condition in conditions):
        return [True] * len(loop.outputs)  # rounding may change the number of turns
    return carries + body_results(*carries)[carried:]


def outputs_reached(graph: Graph) -> dict[Node | Var, OutputMask]:
    """For each node and value, those of subgraphs included, returns the outputs of `graph` that depend on it."""
    return _reached(graph, [mask_of([n]) for n in range(len(graph.outputs))])


def _reached(graph: Graph, from_outputs: Sequence[OutputMask]) -> dict[Node | Var, OutputMask]:
    """`from_outputs` says which outputs of the whole program each output of `graph` reaches."""
    reached: defaultdict[Node | Var, OutputMask] = defaultdict(int)
    for var, mask in zip(graph.outputs, from_outputs):
        reached[var] |= mask
    for node in reversed(graph.nodes):
        from_results = [reached[var] for var in node.outputs]
        reached[node] = _union(from_results)
        for var in node.inputs:
            reached[var] |= reached[node]
        for subgraph in node.instruction.subgraphs:
            reached.update(dict.fromkeys(subgraph.walk(), reached[node]))
        if node.instruction.subgraphs and node.instruction.op is not control.switch_op:
            reached.update(_reached_from_body(node, from_results))
    return reached


def _reached_from_body(loop: Node, from_results: list[OutputMask]) -> dict[Node | Var, OutputMask]:
    """Gives each op in a loop's body only the outputs that it leads to, where the loop as a whole may reach more."""
    *conditions, body = loop.instruction.subgraphs
    fixed, carried, _ = loop.instruction.groups
    carries = from_results[:carried]
    for condition in conditions:
        # A carry that decides when the loop ends reaches all of the loop's results.
        tested = condition.use_counts()
        for n, var in enumerate(condition.inputs[fixed:]):
            if var in tested:
                carries[n] = _union(from_results)

    @functools.lru_cache(maxsize=1)
    def reached_in_body(*carries: OutputMask) -> dict[Node | Var, OutputMask]:
        return _reached(body, [*carries, *from_results[carried:]])

    def one_turn(carries: list[OutputMask]) -> list[OutputMask]:
        reached = reached_in_body(*carries)
        return [reached[var] for var in body.inputs[fixed : fixed + carried]]

    return reached_in_body(*_settled_carries(carries, one_turn))
