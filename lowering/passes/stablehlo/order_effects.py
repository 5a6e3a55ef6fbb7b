"""Makes host callbacks with side effects run in program order.

XLA orders operations only by the values that they share. So each such callback takes a byte from the one before it
and gives a byte to the next, and loops and branches carry that byte.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowering import dtypes
from lowering.ir.graph import Graph, Literal, Var
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode

_BATON = dtypes.tensor_type((), dtypes.uint8.strong)


def order_effects(graph: HloGraph, plan: Plan) -> HloGraph:
    if not graph.effectful:
        return graph
    return Graph(graph.inputs, _chained(graph, Literal(_BATON, 0))[0], graph.outputs)


def _chained(graph: HloGraph, baton: Var) -> tuple[list[HloNode], Var]:
    nodes = []
    for node in graph.nodes:
        instruction = node.instruction
        if instruction.effectful:
            inputs, baton = [*node.inputs, baton], Var(_BATON)
            outputs = [*node.outputs, baton]
            if instruction.op is hlo.callback:
                node = node.changed(inputs, outputs, function=_passing_baton(instruction.params["function"]))
            else:
                tests = 1 if instruction.op is hlo.while_ else 0  # a loop's condition gives nothing but its answer
                regions = [_region(region, n >= tests) for n, region in enumerate(instruction.subgraphs)]
                node = node.changed(inputs, outputs, graphs=tuple(regions))
        nodes.append(node)
    return nodes, baton


def _region(graph: HloGraph, gives_baton: bool) -> HloGraph:
    first = Var(_BATON)
    nodes, last = _chained(graph, first)
    return Graph([*graph.inputs, first], nodes, [*graph.outputs, last] if gives_baton else graph.outputs)


def _passing_baton(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: (*function(*arrays[:-1]), arrays[-1].copy())
