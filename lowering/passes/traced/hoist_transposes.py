"""Transposes a matrix once, before a loop, where each step would multiply by its transpose.

XLA's library repacks a transposed operand at every call. The native kernel, which takes smaller matrices, does not.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.expand import contraction, control, movement
from lowering.ir.graph import Graph, Node, Var
from lowering.passes.rewriter import Rewriter
from lowering.passes.stablehlo.native_products import MOST_ELEMENTS
from lowering.plan import Plan

_FEWEST_STEPS = 4


def hoist_transposes(graph: Graph, plan: Plan) -> Graph:
    if not any(node.instruction.subgraphs for node in graph.nodes):
        return graph
    return _Hoister(MOST_ELEMENTS if plan.target.matmul_kernel else 0).run(graph)


class _Hoister(Rewriter):
    def __init__(self, largest_skipped: int) -> None:
        super().__init__()
        self.largest_skipped = largest_skipped

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        if node.instruction.op is not control.scan_op or node.instruction.params["length"] < _FEWEST_STEPS:
            return self.keep(node, inputs)
        (body,), (fixed, *other_groups) = node.instruction.subgraphs, node.instruction.groups
        outside = dict(zip(body.inputs[:fixed], inputs))
        flipped: dict[Var, Var] = {}
        nodes = []
        for inner in body.nodes:
            matrix = _transposed_operand(inner)
            if matrix is not None and matrix in outside and matrix.type.size > self.largest_skipped:
                twin = flipped.setdefault(matrix, Var(matrix.type.with_shape(matrix.type.shape[::-1])))
                contract = inner.instruction.params["contract"][0], (0,)
                inner = inner.changed([inner.inputs[0], twin], inner.outputs, contract=contract)
            nodes.append(inner)
        added = [
            self.insert(node, movement.transpose_op, [outside[x]], twin.type, axes=(1, 0))
            for x, twin in flipped.items()
        ]
        body = Graph([*flipped.values(), *body.inputs], nodes, body.outputs)
        groups = (fixed + len(added), *other_groups)
        self.nodes.append(node.changed([*added, *inputs], node.outputs, graphs=(body,), groups=groups))
        return node.outputs


def _transposed_operand(node: Node) -> Var | None:
    """The matrix `w`, if the node is `x @ w.T`."""
    if node.instruction.op is not contraction.dot_op:
        return None
    w, params = node.inputs[1], node.instruction.params
    return w if w.type.ndim == 2 and params["contract"][1] == (1,) and not params["batch"][1] else None
