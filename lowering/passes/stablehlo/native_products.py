"""Hands float32 matrix products of middling size to the native extension's kernel.

XLA's libraries spend much of such a product on setting up. XLA keeps the smallest, which it compiles in line, and those
that overflow the cache, where its libraries are as fast or faster.
"""

from __future__ import annotations

from lowering import dtypes
from lowering.ir.graph import Graph
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode

_FEWEST_PRODUCTS = 2**16
_SHORTEST_SIDE = 8
MOST_ELEMENTS = 2**19  # about a core's cache
_PRODUCTS_PER_ELEMENT = 16  # for each core


def native_products(graph: HloGraph, plan: Plan) -> HloGraph:
    def replaced(node: HloNode, form: str) -> HloNode:
        target = f"xtensor_{plan.target.matmul_kernel}_{form}"
        return node.sibling(hlo.custom_call, node.inputs, node.outputs, target=target)

    nodes = [replaced(node, form) if (form := _form_of(node)) else node for node in graph.nodes]
    return Graph(graph.inputs, nodes, graph.outputs)


def plan_threads(graph: HloGraph, plan: Plan) -> HloGraph:
    """Splitting an op moves the program to whichever thread finishes last. Where the ops are short and the products are
    most of the work, that costs more than it saves."""
    native = set(filter(_form_of, graph.walk()))
    products, sizes = 0, [0]
    for node in graph.walk() if native else ():
        if node in native:
            products += node.outputs[0].type.size * node.inputs[0].type.shape[node.instruction.params["contract"][0][0]]
        elif node.instruction.op not in (hlo.broadcast_in_dim, hlo.reshape, hlo.runtime_one):
            sizes.append(max((var.type.size for var in (*node.inputs, *node.outputs)), default=0))
    plan.splits_ops = max(sizes) > MOST_ELEMENTS or products <= sum(sizes) * plan.target.cores * _PRODUCTS_PER_ELEMENT
    return graph


def _form_of(node: HloNode) -> str | None:
    """Whether each operand is as in `matmul` ("n") or transposed ("t"). None if the product is left to XLA."""
    if node.instruction.op is not hlo.dot_general or node.inputs[0].type.dtype is not dtypes.float32:
        return None
    contract, batch = node.instruction.params["contract"], node.instruction.params["batch"]
    x, y, result = (var.type for var in (*node.inputs, *node.outputs))
    leading = tuple(range(x.ndim - 2))
    if not (x.ndim == y.ndim == result.ndim >= 2 and len(contract[0]) == 1 and tuple(batch) == (leading, leading)):
        return None
    (left,), (right,) = contract
    shortest, middle, longest = sorted((*result.shape[-2:], x.shape[left]))
    if shortest < _SHORTEST_SIDE or middle * longest > MOST_ELEMENTS or shortest * middle * longest < _FEWEST_PRODUCTS:
        return None
    return f"{'tn'[left - len(leading)]}{'nt'[right - len(leading)]}"
