"""Limits how many hashes the CPU chains in one kernel.

A key that is folded and split several times is a chain of hashes, and XLA copies the whole chain into each kernel that
draws from the key. LLVM's vectorizer can take exponential time over such a kernel: in jaxlib 0.11.2 it did not finish
one with five hashes, from GPT-2's dropout. So a key is stored where its chain would grow too long.
"""

from __future__ import annotations

from lowering.expand.threefry import threefry_op
from lowering.ir.graph import Graph, Var
from lowering.plan import Plan

_LONGEST_CHAIN = 3


def store_keys(graph: Graph, plan: Plan) -> Graph:
    if len(graph.nodes_of(threefry_op)) <= _LONGEST_CHAIN:
        return graph
    hashed_again = _hashed_again(graph)
    chain_lengths: dict[Var, int] = {}
    nodes = []
    for node in graph.nodes:
        length = max((chain_lengths.get(var, 0) for var in node.inputs), default=0)
        if node.instruction.op is threefry_op:
            length += 1
            if length == _LONGEST_CHAIN and node.outputs[0] in hashed_again:
                node = node.changed(node.inputs, node.outputs, stores=True)
                length = 0
        chain_lengths.update({var: length for var in node.outputs if _may_hold_key(var)})
        nodes.append(node)
    return graph.with_nodes(nodes)


def _hashed_again(graph: Graph) -> set[Var]:
    """The values from which some hash's key or counter is computed."""
    found: set[Var] = set()
    for node in reversed(graph.nodes):
        if node.instruction.op is threefry_op or not found.isdisjoint(node.outputs):
            found.update(filter(_may_hold_key, node.inputs))
    return found


def _may_hold_key(var: Var) -> bool:
    return var.type.dtype.kind == "u"
