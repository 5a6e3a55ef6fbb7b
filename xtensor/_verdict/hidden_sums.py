"""Tells an op that is wrong from one that only shows that a sum before it changed its order.

A compiler may give an op its own copy of a sum, in another order, and then no output shows that copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.expand import movement
from lowering.ir.graph import Graph, Node, Var
from xtensor._reference.casts import cast
from xtensor._reference.interpreter import Arrays, evaluate, may_round, promoted, tolerances_of
from xtensor._reference.table import ulp, widened
from xtensor._reference.walk import Path, Walker
from xtensor._sides.side import Side, part_of
from xtensor._verdict.judge import bits_differ, identical, is_inexact, largest_difference, outcomes_differ, outside

_RANDOM_SHIFTS = 4
_SHARE_OF_A_BOUND = 1 / 8  # real orders seldom use more
JUMPS = ("floor", "ceil", "round", "trunc", "sign", "floor_divide")  # these give floats that act as indices


def _is_sum(node: Node) -> bool:
    """Whether the order of its arithmetic is free."""
    return not node.instruction.subgraphs and not node.instruction.op.elementwise and may_round(node)


def transposed_sums(graph: Graph) -> dict[Node, Node]:
    """Each transpose of a sum, and that sum. The lowering makes one product of the two, so these are common."""
    makers = {node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1}
    pairs = [(node, makers.get(node.inputs[0])) for node in graph.nodes if node.instruction.op is movement.transpose_op]
    return {node: maker for node, maker in pairs if maker is not None and _is_sum(maker)}


def untransposed(transpose: Node, result: np.ndarray) -> np.ndarray:
    return result.transpose(np.argsort(transpose.instruction.params["axes"]))


def _since_sums(graph: Graph, last: Node) -> tuple[Graph, list[Node]]:
    """The ops that lead from the nearest sums to `last`, and those sums."""
    needed, between, sums = set(last.inputs), [last], []
    for node in reversed(graph.nodes[: graph.nodes.index(last)]):
        if needed.isdisjoint(node.outputs) or node.instruction.subgraphs:
            continue
        if _is_sum(node):
            sums.append(node)
        else:
            between.append(node)
            needed.update(node.inputs)
    return part_of(between[::-1], last.outputs), sums


@np.errstate(all="ignore")
def order_explains(
    side: Side, graph: Graph, node: Node, fused: Arrays, values_of: Callable[[Sequence[Var]], Arrays]
) -> bool:
    """True if `node` is right once the sums before it are held fixed, and if moving those within their bounds moves
    its results as far as `fused`. `graph` is the program that gave `fused`; `values_of` reads a legal run."""
    tail, sums = _since_sums(graph, node)
    if not sums:
        return False
    pinned = part_of([each for each in graph.nodes if each not in sums], graph.outputs)
    wanted = [*pinned.inputs, *tail.inputs, *node.outputs, *(v for each in sums for v in (*each.inputs, *each.outputs))]
    values = dict(zip(wanted, values_of(wanted)))
    seen = dict(zip(pinned.outputs, side.run(pinned, [values[var] for var in pinned.inputs])))
    if not all(identical([seen[var]], [values[var]]) for var in node.outputs if var in seen):
        return False
    given = [values[var] for var in tail.inputs]
    settled = side.run(tail, given)
    slack = {}
    for each in sums:
        operands = promoted(each, [values[var] for var in each.inputs])
        bounds = tolerances_of(each, [values[var] for var in each.outputs], operands)
        slack.update({var: bound for var, bound in zip(each.outputs, bounds) if bound is not None})
    generator = np.random.default_rng(0)
    spreads = [np.zeros(x.shape) for x in settled]
    for signs in [(1,), (-1,), *[(1, -1)] * _RANDOM_SHIFTS]:
        moved = [
            cast(widened(x) + generator.choice(signs, x.shape) * slack[var], var.type.dtype) if var in slack else x
            for var, x in zip(tail.inputs, given)
        ]
        for spread, x, y in zip(spreads, side.run(tail, moved), settled):
            distance = np.abs(x.astype(np.complex128) - y.astype(np.complex128))
            distance = np.where(bits_differ(x, y), distance, 0)  # a NaN or an infinity that stays has not moved
            np.maximum(spread, 2 * np.nan_to_num(distance, nan=np.inf, posinf=np.inf), out=spread)
    return not any(outside(x, y, spread).any() for x, y, spread in zip(fused, settled, spreads))


class _Nudged(Walker):
    """The reference, with each sum moved by a part of its bound. Conditions and indices keep their first values."""

    def __init__(self) -> None:
        self.fixed: dict[tuple[Node, Path], Arrays] = {}
        self.generator: np.random.Generator | None = None

    def apply(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        results = evaluate(node, operands)
        if node.instruction.op.name in JUMPS or all(var.type.dtype.kind in "biu" for var in node.outputs):
            return self.fixed.setdefault((node, path), results)
        if self.generator is None or not _is_sum(node):
            return results
        for n, bound in enumerate(tolerances_of(node, results, promoted(node, operands))):
            if bound is not None and is_inexact(x := results[n]):
                step = np.maximum(np.nan_to_num(bound, posinf=0) * _SHARE_OF_A_BOUND, np.where(bound > 0, ulp(x), 0))
                signs = self.generator.choice([-1, 1], x.shape)
                results[n] = cast(widened(x) + signs * step, node.outputs[n].type.dtype)
        return results


@np.errstate(all="ignore")
def reordering_explains(graph: Graph, arguments: Arrays, plain: Arrays, observed: Arrays) -> bool:
    """Whether two runs of a program are no further apart than other orders of its sums take them."""
    if any(outcomes_differ(x, y).any() for x, y in zip(plain, observed)):
        return False
    walker = _Nudged()
    settled = walker.run(graph, arguments)
    walker.generator = np.random.default_rng(0)
    unexplained = list(range(len(plain)))
    for _ in range(_RANDOM_SHIFTS):
        moved = walker.run(graph, arguments)
        spreads = {n: largest_difference(moved[n], settled[n]) for n in unexplained}
        unexplained = [
            n for n in unexplained if not largest_difference(plain[n], observed[n]) <= 2 * spreads[n] < np.inf
        ]
        if not unexplained:
            return True
    return False
