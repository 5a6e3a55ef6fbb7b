"""Makes host callbacks with side effects run in program order.

XLA orders operations only by the values that they share. So each such callback takes a byte, the baton, from the
previous callback and gives it to the next. Loops and branches carry the baton too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lowering import dtypes
from lowering.ir.graph import Graph, Literal, Var
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode

_BATON = dtypes.tensor_type((), dtypes.uint8.strong)


def order_effects(graph: HloGraph, plan: Plan) -> HloGraph:
    if not graph.effectful:
        return graph
    nodes, _ = _chained(graph, Literal(_BATON, 0))
    return graph.with_nodes(nodes)


def _chained(graph: HloGraph, baton: Var) -> tuple[list[HloNode], Var]:
    """Passes `baton` through each node with a side effect. Returns the nodes, and the baton after the last of them."""
    nodes = []
    for node in graph.nodes:
        instruction = node.instruction
        if instruction.effectful:
            inputs = [*node.inputs, baton]
            baton = Var(_BATON)
            outputs = [*node.outputs, baton]
            if instruction.op is hlo.callback:
                node = node.changed(inputs, outputs, function=_passing_baton(instruction.params["function"]))
            else:
                node = node.changed(inputs, outputs, graphs=_regions_with_baton(node))
        nodes.append(node)
    return nodes, baton


def _regions_with_baton(node: HloNode) -> tuple[HloGraph, ...]:
    regions = node.instruction.subgraphs
    if node.instruction.op is hlo.while_:  # its condition gives nothing but its answer
        condition, body = regions
        return _with_baton(condition, gives_baton=False), _with_baton(body, gives_baton=True)
    return tuple(_with_baton(region, gives_baton=True) for region in regions)


def _with_baton(region: HloGraph, gives_baton: bool) -> HloGraph:
    first = Var(_BATON)
    nodes, last = _chained(region, first)
    outputs = [*region.outputs, last] if gives_baton else region.outputs
    return Graph([*region.inputs, first], nodes, outputs)


def _passing_baton(function: Callable[..., Sequence[np.ndarray]]) -> Callable[..., Sequence[np.ndarray]]:
    def with_baton(*arrays: np.ndarray) -> Sequence[np.ndarray]:
        *operands, baton = arrays
        return (*function(*operands), baton.copy())

    return with_baton
