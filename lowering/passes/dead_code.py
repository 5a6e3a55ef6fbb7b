"""Drops the nodes that no output and no side effect needs."""

from __future__ import annotations

from lowering.ir.graph import AnyOp, Graph


def remove_dead_code(graph: Graph[AnyOp], plan: object = None, *, keep_effects: bool = True) -> Graph[AnyOp]:
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if (node.instruction.effectful and keep_effects) or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    if len(kept) == len(graph.nodes):
        return graph
    return graph.with_nodes(kept[::-1])
