"""Finds `table.at[rows].add(weights[:, None] * x[columns])`, and hands it to a kernel that stores none of those rows.

That is how a program multiplies by a sparse matrix, or passes messages along a graph's edges. Its gradient for `x` has
the same form.
"""

from __future__ import annotations

from lowering import dtypes
from lowering.expand import arithmetic, indexing, movement
from lowering.expand.composite import kernel_call_op
from lowering.expand.native_sparse import SparseProduct
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.ir.ops import TracedOp
from lowering.passes.dead_code import remove_dead_code
from lowering.plan import Plan

_FEWEST_PRODUCTS = 2**14
_NARROWEST = 8  # columns; for fewer, grouping the entries by row takes longer than the sums
_LONGEST = 2**31 - 4  # the kernel counts in int32


def sparse_products(graph: Graph, plan: Plan) -> Graph:
    scatters = [node for node in graph.nodes_of(indexing.scatter_op) if _adds_many_rows(node)]
    if not scatters:
        return graph
    finder = _Finder(graph)
    calls = {node: call for node in scatters if (call := finder.call_for(node, plan))}
    return remove_dead_code(graph.replacing(calls))


def _indexes_rows(node: Node) -> bool:
    """Whether a gather or a scatter takes whole rows by one vector of indices, at sizes that the kernel can count."""
    params = node.instruction.params
    matrix = node.inputs[0].type
    index = node.inputs[-1].type
    if params["axes"] != (0,) or params["batch"] or index.ndim != 1:
        return False
    return matrix.size > 0 and max(matrix.shape[0], index.size) <= _LONGEST


def _adds_many_rows(scatter: Node) -> bool:
    table, updates = (var.type for var in scatter.inputs[:2])
    if scatter.instruction.params["combine"] != "add" or not _indexes_rows(scatter):
        return False
    is_large = updates.size >= _FEWEST_PRODUCTS and table.size >= _NARROWEST * table.shape[0]
    # The kernel writes the whole table, where a scatter of a few rows works in place.
    return is_large and updates.size >= table.size and table.dtype in (dtypes.float32, dtypes.float64)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.producers = graph.producers()

    def call_for(self, scatter: Node, plan: Plan) -> Node | None:
        table, updates, rows = scatter.inputs
        for gathered, weights in self._factors(updates):
            gather = self._made_by(gathered, indexing.gather_op)
            if gather is not None and _indexes_rows(gather):
                kernel = SparseProduct(scatter.instruction.params["mode"], gather.instruction.params["mode"])
                if kernel.serves(plan.target, scatter.instruction.policy):
                    operands = [table, rows, weights, *gather.inputs]
                    return scatter.sibling(kernel_call_op, operands, scatter.outputs, kernel=kernel)
        return None

    def _factors(self, updates: Var) -> list[tuple[Var, Var]]:
        """Each way to read `updates` as rows times a weight for each row."""
        count = updates.type.shape[0]
        product = self._made_by(updates, arithmetic.multiply_op)
        if product is None:
            return [(updates, Literal(updates.type.with_shape((count,)), 1.0))]
        column = (count,) + (1,) * (updates.type.ndim - 1)
        found = []
        for rows, other in (product.inputs, product.inputs[::-1]):
            broadcast = self._made_by(other, movement.broadcast_to_op)
            if broadcast is not None and broadcast.inputs[0].type.shape == column:
                found.append((rows, broadcast.inputs[0]))
        return found

    def _made_by(self, var: Var, op: TracedOp) -> Node | None:
        node = self.producers.get(var)
        return node if node is not None and node.instruction.op is op else None
