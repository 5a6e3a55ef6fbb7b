"""Finds the op behind a NaN or an infinity that comes or goes only when ops are compiled together."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence

from lowering.ir.graph import Graph, Var
from lowering.passes.dead_code import remove_dead_code
from xtensor._reference.interpreter import Arrays
from xtensor._sides.side import Alone, Side, part_of
from xtensor._verdict.fusion import Audit, FusedFault, first_wrong
from xtensor._verdict.judge import is_inexact, kinds_between, outcomes_differ


def behind_non_finite(side: Side, graph: Graph, arguments: Arrays, wanted: Sequence[Var]) -> FusedFault | None:
    """The op that is to blame where the compiled program has NaN or infinities in other places of `wanted` than its
    ops give alone. That is the last one outside its bound before the place where the two part."""
    graph = remove_dead_code(Graph(graph.inputs, graph.nodes, wanted))

    def both(part: Graph, given: Arrays) -> tuple[Arrays, Arrays]:
        return side.run(part, given), Alone(side).run(part, given)

    def wrong_in(part: Graph, given: Arrays = arguments) -> list[Var]:
        pairs = zip(part.outputs, *both(part, given))
        return [var for var, x, y in pairs if is_inexact(x) and outcomes_differ(x, y).any()]

    def last_ops(count: int) -> tuple[Graph, Arrays]:
        part = part_of(leading[-count:], node.outputs)
        return part, Alone(side).run(remove_dead_code(Graph(graph.inputs, leading, part.inputs)), arguments)

    found = first_wrong(graph, wrong_in)
    if found is None:
        return None
    node, start = found
    fused, alone = next((x, y) for x, y in zip(*both(start, arguments)) if outcomes_differ(x, y).any())
    kind = "nan" if "nan" in kinds_between(fused, alone) else "inf"
    leading = remove_dead_code(Graph(graph.inputs, start.nodes, node.outputs)).nodes
    count = bisect.bisect_left(range(len(leading)), True, 1, key=lambda count: bool(wrong_in(*last_ops(count))))
    part, given = last_ops(count)
    try:
        Audit(side).check(part, given, side.run(part, given))
    except FusedFault as cause:
        return FusedFault(cause.node, cause.path, dataclasses.replace(cause.fault, kind=kind))
    return None
