"""Adds an embedding's gradient to only the rows that it touches.

`table - rate * gradient`, where the gradient is a scatter into zeros, would write two tensors of the table's size.
Each row's updates are still summed first and scaled second, so no bit changes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import dtypes
from lowering.expand import arithmetic, indexing, movement
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.target import Target

_COST_OF_A_ROW = 32  # in elements, however narrow it is
_GRADIENT_SIDES = {arithmetic.add_op: (1, 0), arithmetic.multiply_op: (1, 0), arithmetic.subtract_op: (1,)}


def sparse_updates(graph: Graph, plan: Plan) -> Graph:
    fewest = _fewest_rows_per_update(plan.target)
    scatters = [node for node in graph.nodes if _is_sparse_sum(node, fewest)]
    return remove_dead_code(_Folder(graph, scatters).run(graph)) if scatters else graph


def _fewest_rows_per_update(target: Target) -> int:
    """Where it pays to sum each row's updates apart from the table. A GPU without atomics does that in any case."""
    return 2 if target.backend == "cpu" else 1 if target.repeatable else 16


def _is_sparse_sum(node: Node, fewest_rows: int) -> bool:
    if node.instruction.op is not indexing.scatter_op or node.instruction.params["combine"] != "add":
        return False
    table, updates, index = (var.type for var in node.inputs[:3])
    cost = max(updates.size, _COST_OF_A_ROW * index.size) * fewest_rows
    return table.dtype in (dtypes.float32, dtypes.float64) and updates.size > 0 and cost <= table.size


class _Folder(Rewriter):
    def __init__(self, graph: Graph, scatters: Sequence[Node]) -> None:
        super().__init__()
        self.uses = graph.use_counts()
        zeros: set[Var] = set()
        for node in graph.nodes:
            if node.instruction.op in (movement.full_op, movement.broadcast_to_op) and (
                node.inputs[0] in zeros or _is_zero(node.inputs[0])
            ):
                zeros.add(node.outputs[0])
        self.gradients: dict[Var, tuple[Node, float]] = {  # each is a scatter into zeros, times a number
            node.outputs[0]: (node, 1.0) for node in scatters if node.inputs[0] in zeros
        }

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        op, policy = node.instruction.op, node.instruction.policy
        for side in _GRADIENT_SIDES.get(op, ()):
            scatter, scale = self.gradients.get(inputs[side], (None, 0.0))
            if scatter is None or self.uses[inputs[side]] > 1 or policy is not scatter.instruction.policy:
                continue
            other = inputs[1 - side]
            signed = scale if op is arithmetic.add_op else -scale
            if op is not arithmetic.multiply_op and _keeps_signs_of_zero(signed):
                instruction = Instruction(
                    indexing.scatter_totals_op, scatter.instruction.params | {"scale": signed}, policy
                )
                self.nodes.append(Node(instruction, [other, *scatter.inputs[1:]], node.outputs, node.source))
                return node.outputs
            if (
                op is arithmetic.multiply_op
                and scale == 1
                and isinstance(other, Literal)
                and math.isfinite(other.value)
            ):
                self.gradients[node.outputs[0]] = scatter, other.value
        self.nodes.append(node)
        return node.outputs


def _keeps_signs_of_zero(scale: float) -> bool:
    """A positive scale first turns each -0 of the table into 0, which is wrong where an update underflows to -0."""
    return math.copysign(1, scale) < 0 or scale >= 1


def _is_zero(var: Var) -> bool:
    return isinstance(var, Literal) and repr(var.value) in ("0", "0.0")
