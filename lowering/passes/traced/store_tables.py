"""Stores a table of sines or cosines that is broadcast, as in a rotary embedding.

XLA takes those two functions for cheap, and would compute them again for each element of the broadcast.
"""

from __future__ import annotations

from lowering.expand import elementary, movement
from lowering.expand.native_calls import stored_op
from lowering.ir.graph import Graph, Var
from lowering.plan import Plan

_SMALL = 64  # elements; XLA compiles a loop of such ops as one kernel, unless it holds a call


def store_tables(graph: Graph, plan: Plan) -> Graph:
    waves = {node.outputs[0] for node in graph.nodes_of(elementary.sin_op, elementary.cos_op)}
    if not waves:
        return graph
    nodes = []
    for node in graph.nodes:
        if node.instruction.op is movement.broadcast_to_op and node.inputs[0] in waves:
            table = node.inputs[0]
            size = node.outputs[0].type.size
            if size > _SMALL and 1 < table.type.size < size:
                stored = Var(table.type)
                nodes.append(node.sibling(stored_op, [table], [stored]))
                node = node.with_inputs([stored])
        nodes.append(node)
    return graph.with_nodes(nodes)
