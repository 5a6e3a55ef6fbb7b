"""Drops the arguments that nothing reads, and gives the memory of donated ones to results."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from lowering.ir.graph import Graph
from lowering.plan import Plan
from lowering.stablehlo.ops import HloGraph
from lowering.target import Partitioning, Split


def plan_arguments(graph: HloGraph, plan: Plan) -> HloGraph:
    read = {var for node in graph.nodes for var in node.inputs}.union(graph.outputs)
    plan.arguments = tuple(n for n, var in enumerate(plan.inputs) if var in read)
    graph = Graph([plan.inputs[n] for n in plan.arguments], graph.nodes, graph.outputs)
    donated = [position for position, n in enumerate(plan.arguments) if n in plan.donated]
    if plan.partitioning is None:
        unsplit_arguments = [None] * len(graph.inputs)
        unsplit_results = [None] * len(graph.outputs)
        plan.aliases = _aliases(graph, donated, unsplit_arguments, unsplit_results)
        return graph
    splits = tuple(plan.partitioning.arguments[n] for n in plan.arguments)
    plan.aliases = _aliases(graph, donated, splits, plan.result_splits)
    for n, result in plan.aliases.items():
        plan.result_splits[result] = splits[n] or ()
    plan.partitioning = Partitioning(plan.partitioning.mesh, splits, tuple(plan.result_splits))
    return graph


def _aliases(
    graph: HloGraph, donated: list[int], arguments: Sequence[Split | None], results: Sequence[Split | None]
) -> dict[int, int]:
    """Pairs each donated argument with the next result of its type, as in `state = step(state)`.

    On a mesh the result must be split as the argument is, or have no split yet.
    """
    free: defaultdict[tuple[str, Split | None], deque[int]] = defaultdict(deque)
    for n, var in enumerate(graph.outputs):
        free[var.type.mlir, results[n]].append(n)
    aliases = {}
    for n in donated:
        mlir = graph.inputs[n].type.mlir
        split = arguments[n] or ()  # an argument that is not on the mesh arrives replicated
        candidates = free[mlir, split]
        if not candidates:
            candidates = free[mlir, None]
        if candidates:
            aliases[n] = candidates.popleft()
    return aliases
