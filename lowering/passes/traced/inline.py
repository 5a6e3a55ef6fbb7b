"""Dissolves the nodes that matter only to transforms: nested `jit`, custom rules and markers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lowering.ir.graph import Graph, Node, Var

CALLS = frozenset({"call", "checkpoint", "custom"})
IDENTITIES = frozenset({"stop_gradient", "transfer", "copy"})
_WITH_CHECKS = IDENTITIES | {"checked"}


def inline(graph: Graph, keep_checks: bool = True) -> Graph:
    dropped = IDENTITIES if keep_checks else _WITH_CHECKS
    if not any(node.instruction.subgraphs or node.instruction.op in dropped for node in graph.nodes):
        return graph
    nodes: list[Node] = []
    return Graph(graph.inputs, nodes, _splice(graph, graph.inputs, nodes, keep_checks))


def _splice(graph: Graph, arguments: Sequence[Var], nodes: list[Node], keep_checks: bool) -> Sequence[Var]:
    dropped, again = IDENTITIES if keep_checks else _WITH_CHECKS, functools.partial(inline, keep_checks=keep_checks)
    renamed = dict(zip(graph.inputs, arguments))
    for node in graph.nodes:
        instruction = node.instruction
        inputs = [renamed.get(var, var) for var in node.inputs]
        outputs: Sequence[Var]
        if instruction.op in CALLS:
            outputs = _splice(instruction.subgraphs[0], inputs, nodes, keep_checks)
        elif instruction.op in dropped:
            outputs = inputs
        else:
            # Fresh variables, because one graph may be spliced in many times.
            outputs = [Var(var.type) for var in node.outputs]
            nodes.append(Node(instruction.map_subgraphs(again), inputs, outputs, node.source))
        renamed.update(zip(node.outputs, outputs))
    return [renamed.get(var, var) for var in graph.outputs]
