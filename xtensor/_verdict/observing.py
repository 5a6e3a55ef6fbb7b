"""Chooses the intermediate values to read from a compiled program, and cuts the program into parts that give them.

The reference can compute every exact op by itself. Only the results of ops that may round need to be read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lowering.expand import movement
from lowering.ir.graph import Graph, Node, Var
from xtensor._reference.interpreter import may_round
from xtensor._reference.table import Arrays
from xtensor._reference.walk import last_uses
from xtensor._sides.side import part_of

_LEAST_BUDGET = 16 << 20  # bytes of intermediate values that one run may give


def is_sum(node: Node) -> bool:
    """Whether a compiler may choose the order of the node's arithmetic, as it may for a sum or a matrix product."""
    instruction = node.instruction
    return not instruction.subgraphs and not instruction.op.elementwise and may_round(node)


class SumCall(NamedTuple):
    """One execution of a sum."""

    node: Node
    operands: Arrays


class TransposedSums:
    """The transposes of sums in a graph, and the operands of those sums during a walk over the graph.

    The lowering makes one product of a product and its transpose, and that product may add in an order of its own. So
    the result of such a transpose is judged as a result of the sum.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        makers = {node.outputs[0]: node for node in nodes if len(node.outputs) == 1}
        self.transposes_of: dict[Node, list[Node]] = {}
        for node in nodes:
            if node.instruction.op is movement.transpose_op:
                maker = makers.get(node.inputs[0])
                if maker is not None and is_sum(maker):
                    self.transposes_of.setdefault(maker, []).append(node)
        self._calls: dict[Node, SumCall] = {}  # by the transposes that the walk has yet to reach

    def visit(self, node: Node, operands: Arrays) -> SumCall | None:
        """Takes each node of the walk in turn. For the transpose of a sum, it returns the execution of that sum."""
        for transpose in self.transposes_of.get(node, ()):
            self._calls[transpose] = SumCall(node, operands)
        return self._calls.pop(node, None)


def untransposed(transpose: Node, result: np.ndarray) -> np.ndarray:
    return result.transpose(np.argsort(transpose.instruction.params["axes"]))


def bytes_of(variables: Sequence[Var]) -> int:
    return sum(var.type.size * var.type.dtype.itemsize for var in variables)


def values_to_observe(graph: Graph, with_operands: bool) -> list[Var]:
    """Returns the values that only the compiled program can tell, and optionally the operands behind them."""
    by_sum = TransposedSums(graph.nodes).transposes_of
    transposes = {node for nodes in by_sum.values() for node in nodes}
    values = [node.outputs[0] for node in graph.nodes if node in transposes]
    for node in graph.nodes:
        if node.instruction.subgraphs or may_round(node):
            values += node.outputs
            if with_operands:
                values += node.inputs
    return values


class ObservedSegment(NamedTuple):
    """Consecutive nodes of a graph. They give the values to observe, and the values that later nodes read."""

    graph: Graph
    dead: set[Var]  # the values that nothing after the segment reads


def observed_segments(graph: Graph, with_operands: bool) -> Iterator[ObservedSegment]:
    """Cuts `graph` into segments. One ends when its observed values outweigh the graph's arguments and results."""
    observed = set(values_to_observe(graph, with_operands))
    budget = max(_LEAST_BUDGET, bytes_of([*graph.inputs, *graph.outputs]))
    start = 0
    held = 0
    for end, node in enumerate(graph.nodes, 1):
        held += bytes_of([var for var in node.outputs if var in observed])
        if held < budget and end < len(graph.nodes):
            continue
        nodes = graph.nodes[start:end]
        dead = set().union(*last_uses(graph)[start:end])
        made = [var for each in nodes for var in each.outputs]
        outputs = [var for var in made if var in observed or var not in dead]
        yield ObservedSegment(part_of(nodes, outputs), dead)
        start = end
        held = 0
