"""Makes a GPU's backward pass read what the forward pass stored, where XLA would compute it again.

XLA copies a softmax or a normalization into each kernel that needs it, which keeps all of its operands in memory: the
scores beside the probabilities, and every term of a residual stream beside their sum. Where a large normalization is
not stored, its statistics are, so that no kernel passes over its operand only to find them again.
"""

from __future__ import annotations

from collections import defaultdict

from lowering.expand import arithmetic, contraction, control, movement, neural, normalization
from lowering.ir.graph import Graph, Instruction, Node, Var
from lowering.ir.ops import TracedOp
from lowering.plan import Plan

_WORTH_A_KERNEL = 2**21  # elements


def store_residuals(graph: Graph, plan: Plan) -> Graph:
    candidates = [
        node for node in graph.nodes if node.instruction.op in (neural.softmax_op, normalization.standardize_op)
    ]
    if not candidates:
        return graph
    readers: defaultdict[Var, set[TracedOp]] = defaultdict(set)
    for node in graph.nodes:
        for var in node.inputs:
            readers[var].add(node.instruction.op)
    broadcasts = {node.outputs[0] for node in graph.nodes if node.instruction.op is movement.broadcast_to_op}
    sums = {
        node.outputs[0]
        for node in graph.nodes
        if node.instruction.op is arithmetic.add_op and broadcasts.isdisjoint(node.inputs)
    }

    def is_worth_storing(node: Node) -> bool:
        if node.instruction.op is neural.softmax_op:  # a product's operand is stored in any case
            return readers[node.outputs[0]] > {contraction.dot_op}
        return node.inputs[0] in sums and node.outputs[1] in readers  # only a derivative reads the gain

    stored = set(filter(is_worth_storing, candidates))
    nodes = []
    for node in graph.nodes:
        if node in stored:
            results = [Var(var.type) for var in node.outputs]
            nodes.append(Node(node.instruction, node.inputs, results, node.source))
            node = Node(
                Instruction(control.barrier_op, {}, node.instruction.policy), results, node.outputs, node.source
            )
        elif (
            node.instruction.op is normalization.standardize_op and node.outputs[1] in readers and _is_large(node, plan)
        ):
            node = Node(node.instruction.with_params(stores=True), node.inputs, node.outputs, node.source)
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _is_large(node: Node, plan: Plan) -> bool:
    return plan.target.any_size or node.inputs[0].type.size >= _WORTH_A_KERNEL
