"""Finds the op behind a NaN or an infinity that comes or goes only when ops are compiled together."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from lowering.ir.graph import Graph, Var
from xtensor._reference.table import Arrays
from xtensor._sides.side import OpByOp, Side, part_of
from xtensor._verdict.bisection import TwoRuns, first_where
from xtensor._verdict.elements import kinds_between, non_finite_differ, outcomes_differ
from xtensor._verdict.fusion import Audit, FusedFault, leading_to


def _fused_and_alone(side: Side, arguments: Arrays, graph: Graph) -> tuple[Arrays, Arrays]:
    return side.run(graph, arguments), OpByOp(side).run(graph, arguments)


def _runs_on(side: Side, arguments: Arrays) -> TwoRuns:
    return TwoRuns(functools.partial(_fused_and_alone, side, arguments), non_finite_differ)


def _kind_of_parting(fused: Arrays, alone: Arrays) -> str:
    x, y = next(pair for pair in zip(fused, alone) if outcomes_differ(*pair).any())
    return "nan" if "nan" in kinds_between(x, y) else "inf"


def behind_non_finite(side: Side, graph: Graph, arguments: Arrays, outputs: Sequence[Var]) -> FusedFault | None:
    """Explains `outputs`, whose NaNs or infinities differ between the compiled program and its ops run alone.

    It finds the op at which the two runs part. The last op up to there that is outside its bound is to blame.
    """
    graph = leading_to(graph, outputs)
    runs = _runs_on(side, arguments)
    parting = runs.first_parting(graph)
    if parting is None:
        return None
    kind = _kind_of_parting(*runs.run_both(parting.prefix))
    upstream = leading_to(parting.prefix, parting.node.outputs)

    def last_ops(count: int) -> tuple[Graph, Arrays]:
        """Returns the last `count` ops up to the parting, and their arguments from a run op by op."""
        tail = part_of(upstream.nodes[-count:], parting.node.outputs)
        return tail, OpByOp(side).run(leading_to(upstream, tail.inputs), arguments)

    def shows_the_difference(count: int) -> bool:
        tail, given = last_ops(count)
        return bool(_runs_on(side, given).differing_outputs(tail))

    tail, given = last_ops(first_where(shows_the_difference, 1, len(upstream.nodes)))
    try:
        Audit(side).check(tail, given, side.run(tail, given))
    except FusedFault as cause:
        return FusedFault(cause.node, cause.nesting, dataclasses.replace(cause.fault, kind=kind))
    return None
