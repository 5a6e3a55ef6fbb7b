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
    def __init__(self, largest_left: int) -> None:
        super().__init__()
        self.largest_left = largest_left

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        params = node.instruction.params
        if node.instruction.op is not control.scan_op or params["length"] < _FEWEST_STEPS:
            return self.keep(node, inputs)
        (body,), (fixed, *other_groups) = params["graphs"], node.instruction.groups
        outside = dict(zip(body.inputs[:fixed], inputs))
        flipped: dict[Var, Var] = {}
        nodes = []
        for inner in body.nodes:
            instruction = inner.instruction
            if (
                instruction.op is contraction.dot_op
                and (matrix := inner.inputs[1]) in outside
                and matrix.type.size > self.largest_left
                and _is_transposed(inner)
            ):
                twin = flipped.setdefault(matrix, Var(matrix.type.with_shape(matrix.type.shape[::-1])))
                instruction = instruction.with_params(contract=(instruction.params["contract"][0], (0,)))
                inner = Node(instruction, [inner.inputs[0], twin], inner.outputs, inner.source)
            nodes.append(inner)
        added = [
            self.insert(node, movement.transpose_op, [outside[x]], twin.type, axes=(1, 0))
            for x, twin in flipped.items()
        ]
        body = Graph([*flipped.values(), *body.inputs], nodes, body.outputs)
        instruction = node.instruction.with_params(graphs=(body,), groups=(fixed + len(added), *other_groups))
        return self.keep(Node(instruction, inputs, node.outputs, node.source), [*added, *inputs])


def _is_transposed(dot: Node) -> bool:
    params = dot.instruction.params
    return dot.inputs[1].type.ndim == 2 and params["contract"][1] == (1,) and not params["batch"][1]
