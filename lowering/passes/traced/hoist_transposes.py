"""Transposes a matrix once, before a loop, where each step would multiply by its transpose.

XLA's library repacks a transposed operand at every call. The native kernel, which takes smaller matrices, does not.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.expand import contraction, control, movement
from lowering.ir.graph import Graph, Node, Var
from lowering.ir.subgraphs import bind_invariant_inputs
from lowering.passes.rewriter import Rewriter
from lowering.passes.stablehlo.native_products import MOST_ELEMENTS
from lowering.plan import Plan

_FEWEST_STEPS = 4


def hoist_transposes(graph: Graph, plan: Plan) -> Graph:
    if not any(node.instruction.subgraphs for node in graph.nodes):
        return graph
    largest_skipped = MOST_ELEMENTS if plan.target.matmul_kernel else 0
    return _Hoister(largest_skipped).run(graph)


class _Hoister(Rewriter):
    def __init__(self, largest_skipped: int) -> None:
        super().__init__()
        self.largest_skipped = largest_skipped

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        if node.instruction.op is not control.scan_op or node.instruction.params["length"] < _FEWEST_STEPS:
            return self.keep(node, inputs)
        (body,) = node.instruction.subgraphs
        invariant = bind_invariant_inputs(node.with_inputs(inputs), body)
        transposes: dict[Var, Var] = {}  # the body's new input for each matrix
        nodes = []
        for inner in body.nodes:
            matrix = _transposed_operand(inner)
            if matrix is not None and matrix in invariant and matrix.type.size > self.largest_skipped:
                if matrix not in transposes:
                    transposes[matrix] = Var(matrix.type.with_shape(matrix.type.shape[::-1]))
                contract = inner.instruction.params["contract"][0], (0,)
                inner = inner.changed([inner.inputs[0], transposes[matrix]], inner.outputs, contract=contract)
            nodes.append(inner)
        hoisted = [
            self.insert(node, movement.transpose_op, [invariant[matrix]], transpose.type, axes=(1, 0))
            for matrix, transpose in transposes.items()
        ]
        body = Graph([*transposes.values(), *body.inputs], nodes, body.outputs)
        fixed, carried, sliced = node.instruction.groups
        groups = (fixed + len(hoisted), carried, sliced)
        self.nodes.append(node.changed([*hoisted, *inputs], node.outputs, graphs=(body,), groups=groups))
        return node.outputs


def _transposed_operand(node: Node) -> Var | None:
    """The matrix `w`, if the node is `x @ w.T`."""
    if node.instruction.op is not contraction.dot_op:
        return None
    w = node.inputs[1]
    _, summed_axes = node.instruction.params["contract"]
    _, batch_axes = node.instruction.params["batch"]
    return w if w.type.ndim == 2 and summed_axes == (1,) and not batch_axes else None
