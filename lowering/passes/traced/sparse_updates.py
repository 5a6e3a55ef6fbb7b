"""Adds an embedding's gradient to only the rows that it touches.

`table - rate * gradient`, where the gradient is a scatter into zeros, would write two tensors of the table's size.
Each row's updates are still summed first and scaled second, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import dtypes
from lowering.expand import arithmetic, indexing, movement
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.target import LoweringTarget

_COST_OF_A_ROW = 32  # in elements, however narrow it is
_GRADIENT_SIDES = {arithmetic.add_op: (1, 0), arithmetic.multiply_op: (1, 0), arithmetic.subtract_op: (1,)}


def sparse_updates(graph: Graph, plan: Plan) -> Graph:
    fewest = _fewest_rows_per_update(plan.target)
    scatters = [node for node in graph.nodes_of(indexing.scatter_op) if _is_sparse_sum(node, fewest)]
    return remove_dead_code(_Folder(graph, scatters).run(graph)) if scatters else graph


def _fewest_rows_per_update(target: LoweringTarget) -> int:
    """From this ratio on, it pays to sum the updates apart from the table. A GPU without atomics always does."""
    return 2 if target.backend == "cpu" else 1 if target.repeatable else 16


def _is_sparse_sum(node: Node, fewest_rows: int) -> bool:
    if node.instruction.params["combine"] != "add":
        return False
    if node.instruction.policy.reproducible:  # its sums are those of `scatter_op`
        return False
    table, updates, index = (var.type for var in node.inputs[:3])
    cost = max(updates.size, _COST_OF_A_ROW * index.size) * fewest_rows
    return table.dtype in (dtypes.float32, dtypes.float64) and updates.size > 0 and cost <= table.size


class _Folder(Rewriter):
    def __init__(self, graph: Graph, scatters: Sequence[Node]) -> None:
        super().__init__()
        self.uses = graph.use_counts()
        zeros: set[Var] = set()
        for node in graph.nodes_of(movement.full_op, movement.broadcast_to_op):
            if node.inputs[0] in zeros or _is_zero(node.inputs[0]):
                zeros.add(node.outputs[0])
        broadcasts = graph.nodes_of(movement.broadcast_to_op)
        self.scalars = {node.outputs[0]: node.inputs[0] for node in broadcasts if not node.inputs[0].type.shape}
        self.gradients: dict[Var, tuple[Node, Var | None]] = {  # each is a scatter into zeros, and any scale of it
            node.outputs[0]: (node, None) for node in scatters if node.inputs[0] in zeros
        }

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        op, policy = node.instruction.op, node.instruction.policy
        for side in _GRADIENT_SIDES.get(op, ()):
            scatter, scale = self.gradients.get(inputs[side], (None, None))
            if scatter is None or self.uses[inputs[side]] > 1 or policy is not scatter.instruction.policy:
                continue
            other, scalar = inputs[1 - side], node.outputs[0].type.with_shape(())
            if op is not arithmetic.multiply_op:
                scale = scale or Literal(scalar, 1.0)
                if op is arithmetic.subtract_op:
                    scale = self._negated(node, scale)
                operands = [other, scatter.inputs[1], scale, *scatter.inputs[2:]]
                params = scatter.instruction.params
                self.nodes.append(node.sibling(indexing.scatter_totals_op, operands, node.outputs, **params))
                return node.outputs
            factor = Literal(scalar, other.value) if isinstance(other, Literal) else self.scalars.get(other)
            if scale is None and factor is not None:
                self.gradients[node.outputs[0]] = scatter, factor
        self.nodes.append(node)
        return node.outputs

    def _negated(self, near: Node, x: Var) -> Var:
        if isinstance(x, Literal):
            return Literal(x.type, -x.value)
        return self.insert(near, arithmetic.negative_op, [x], x.type)


def _is_zero(var: Var) -> bool:
    return isinstance(var, Literal) and repr(var.value) in ("0", "0.0")
