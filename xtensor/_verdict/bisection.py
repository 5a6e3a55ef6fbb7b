"""Finds the op behind a difference that shows only in a compiled program, by running ever shorter prefixes of it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lowering.ir.graph import Graph, Node, Var
from xtensor._reference.table import Arrays


class Culprit(NamedTuple):
    """The first node that gives a wrong value, and the shortest program that shows the value."""

    node: Node
    prefix: Graph


def first_where(holds: Callable[[int], object], start: int, stop: int) -> int:
    """Returns the first number from `start` on for which `holds` is true, or `stop` if no smaller number passes.

    It bisects, so `holds` should stay true once it is true.
    """
    return bisect.bisect_left(range(stop), True, start, key=lambda n: bool(holds(n)))


def _prefix(graph: Graph, count: int) -> Graph:
    """Returns the first `count` nodes, as a graph that gives each of their values that the rest still needs."""
    needed = set(graph.outputs)
    for node in graph.nodes[count:]:
        needed.update(node.inputs)
    nodes = graph.nodes[:count]
    outputs = [var for node in nodes for var in node.outputs if var in needed]
    return Graph(graph.inputs, nodes, outputs)


def first_wrong(graph: Graph, wrong_in: Callable[[Graph], Sequence[Var]]) -> Culprit | None:
    """Finds the first node that gives a wrong value. `wrong_in` runs a prefix, and lists its wrong outputs."""
    count = first_where(lambda count: wrong_in(_prefix(graph, count)), 1, len(graph.nodes) + 1)
    if count > len(graph.nodes):
        return None
    prefix = _prefix(graph, count)
    wrong = wrong_in(prefix)[0]
    position = next(n for n, node in enumerate(prefix.nodes) if wrong in node.outputs)
    culprit = Culprit(prefix.nodes[position], prefix)
    if position == count - 1:
        return culprit
    # The shorter prefixes gave one of the node's operands too, which kept that operand from being fused.
    only_wrong_value = Graph(graph.inputs, graph.nodes[: position + 1], [wrong])
    return first_wrong(only_wrong_value, wrong_in) or culprit


class TwoRuns(NamedTuple):
    """Two ways to run a graph, and the test of whether a value differs between them."""

    run_both: Callable[[Graph], tuple[Arrays, Arrays]]
    differ: Callable[[np.ndarray, np.ndarray], object]

    def differing_outputs(self, graph: Graph) -> list[Var]:
        first, second = self.run_both(graph)
        return [var for var, x, y in zip(graph.outputs, first, second) if self.differ(x, y)]

    def first_parting(self, graph: Graph) -> Culprit | None:
        """Finds the first node of `graph` whose results differ between the two runs."""
        return first_wrong(graph, self.differing_outputs)
