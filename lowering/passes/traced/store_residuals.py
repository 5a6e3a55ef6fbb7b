"""Makes a GPU's backward pass read what the forward pass stored, where XLA would compute it again.

XLA copies a softmax or a normalization into each kernel that needs it, which keeps all of its operands in memory: the
scores beside the probabilities, and every term of a residual stream beside their sum. Where a large normalization is
not stored, its statistics are, so that no kernel passes over its operand only to find them again.
"""

from __future__ import annotations

from lowering.expand import arithmetic, contraction, control, movement, neural, normalization
from lowering.ir.graph import Graph, Node, Var
from lowering.plan import Plan

_WORTH_A_KERNEL = 2**21  # elements


def store_residuals(graph: Graph, plan: Plan) -> Graph:
    candidates = graph.nodes_of(neural.softmax_op, normalization.standardize_op)
    if not candidates:
        return graph
    readers = graph.readers()
    broadcasts = {node.outputs[0] for node in graph.nodes_of(movement.broadcast_to_op)}
    sums = {node.outputs[0] for node in graph.nodes_of(arithmetic.add_op) if broadcasts.isdisjoint(node.inputs)}

    def is_differentiated_normalization(node: Node) -> bool:
        """Only a derivative reads the gain, which is the second result."""
        return node.instruction.op is normalization.standardize_op and node.outputs[1] in readers

    def is_worth_storing(node: Node) -> bool:
        if node.instruction.op is neural.softmax_op:
            # A product's operand is stored in any case, so the other readers may as well read it.
            reading_ops = {reader.instruction.op for reader in readers[node.outputs[0]]}
            return contraction.dot_op in reading_ops and len(reading_ops) > 1
        return is_differentiated_normalization(node) and node.inputs[0] in sums

    stored = set(filter(is_worth_storing, candidates))
    nodes = []
    for node in graph.nodes:
        if node in stored:
            results = [Var(var.type) for var in node.outputs]
            nodes.append(Node(node.instruction, node.inputs, results, node.source))
            node = node.sibling(control.barrier_op, results, node.outputs)
        elif is_differentiated_normalization(node) and _is_large(node, plan):
            node = node.changed(node.inputs, node.outputs, stores=True)
        nodes.append(node)
    return graph.with_nodes(nodes)


def _is_large(node: Node, plan: Plan) -> bool:
    return plan.target.any_size or node.inputs[0].type.size >= _WORTH_A_KERNEL
