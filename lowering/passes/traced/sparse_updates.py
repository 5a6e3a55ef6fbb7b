"""Adds an embedding's gradient to only the rows that it touches.

`table - rate * gradient`, where the gradient is a scatter into zeros, would write two tensors of the table's size.
Each row's updates are still summed first and scaled second, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowering import dtypes
from lowering.expand import arithmetic, indexing, movement
from lowering.ir.graph import Graph, Literal, Node, Var, is_positive_zero
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.target import LoweringTarget

_COST_OF_A_ROW = 32  # in elements, however narrow the row is
# The operands of each op that may be the gradient, in the order in which they are tried.
_GRADIENT_SIDES = {arithmetic.add_op: (1, 0), arithmetic.multiply_op: (1, 0), arithmetic.subtract_op: (1,)}


def sparse_updates(graph: Graph, plan: Plan) -> Graph:
    fewest = _fewest_rows_per_update(plan.target)
    scatters = [node for node in graph.nodes_of(indexing.scatter_op) if _is_sparse_sum(node, fewest)]
    return remove_dead_code(_Folder(graph, scatters).run(graph)) if scatters else graph


def _fewest_rows_per_update(target: LoweringTarget) -> int:
    """From this ratio on, it pays to sum the updates apart from the table. A GPU without atomics always does so."""
    if target.backend == "cpu":
        return 2
    return 1 if target.repeatable else 16


def _is_sparse_sum(node: Node, fewest_rows: int) -> bool:
    if node.instruction.params["combine"] != "add":
        return False
    if node.instruction.policy.reproducible:  # only `scatter_op` has exact sums
        return False
    table, updates, index = (var.type for var in node.inputs[:3])
    cost = max(updates.size, _COST_OF_A_ROW * index.size) * fewest_rows
    return table.dtype in (dtypes.float32, dtypes.float64) and updates.size > 0 and cost <= table.size


class _Gradient(NamedTuple):
    """A scatter into zeros, perhaps times a scalar."""

    scatter: Node
    scale: Var | None = None


class _Folder(Rewriter):
    def __init__(self, graph: Graph, scatters: Sequence[Node]) -> None:
        super().__init__()
        self.uses = graph.use_counts()
        zeros: set[Var] = set()
        for node in graph.nodes_of(movement.full_op, movement.broadcast_to_op):
            if node.inputs[0] in zeros or is_positive_zero(node.inputs[0]):
                zeros.add(node.outputs[0])
        self.scalars: dict[Var, Var] = {}  # the scalar behind each broadcast of one
        for node in graph.nodes_of(movement.broadcast_to_op):
            if not node.inputs[0].type.shape:
                self.scalars[node.outputs[0]] = node.inputs[0]
        self.gradients = {node.outputs[0]: _Gradient(node) for node in scatters if node.inputs[0] in zeros}

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        op = node.instruction.op
        for side in _GRADIENT_SIDES.get(op, ()):
            gradient = self.gradients.get(inputs[side])
            if gradient is None or self.uses[inputs[side]] > 1:
                continue
            if node.instruction.policy is not gradient.scatter.instruction.policy:
                continue
            other = inputs[1 - side]
            if op is not arithmetic.multiply_op:
                self._add_to_rows(node, other, gradient)
                return node.outputs
            factor = self._scalar_behind(node, other)
            if gradient.scale is None and factor is not None:
                self.gradients[node.outputs[0]] = _Gradient(gradient.scatter, factor)
        self.nodes.append(node)
        return node.outputs

    def _scalar_behind(self, product: Node, factor: Var) -> Var | None:
        if isinstance(factor, Literal):
            return Literal(product.outputs[0].type.with_shape(()), factor.value)
        return self.scalars.get(factor)

    def _add_to_rows(self, node: Node, table: Var, gradient: _Gradient) -> None:
        """Replaces `node`, which is the sum or the difference of `table` and `gradient`."""
        scatter, scale = gradient
        if scale is None:
            scale = Literal(node.outputs[0].type.with_shape(()), 1.0)
        if node.instruction.op is arithmetic.subtract_op:
            scale = self._negated(node, scale)
        _, updates, *indices = scatter.inputs
        operands = [table, updates, scale, *indices]
        params = scatter.instruction.params
        self.nodes.append(node.sibling(indexing.scatter_totals_op, operands, node.outputs, **params))

    def _negated(self, near: Node, x: Var) -> Var:
        if isinstance(x, Literal):
            return Literal(x.type, -x.value)
        return self.insert(near, arithmetic.negative_op, [x], x.type)
