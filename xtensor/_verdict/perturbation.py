"""Tests whether a difference could come from sums that were added in another order.

A compiler may give an op its own copy of a sum, in another order, and then no output shows that copy. So the sums are
moved at random within their bounds. A difference is legal if it is at most twice the change that those moves cause.
`order_explains_op` asks this of one op's results, and `order_explains_outputs` of a whole program's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lowering.ir.graph import Graph, Node, Var
from xtensor._base.arrays import is_inexact
from xtensor._reference.casts import cast
from xtensor._reference.interpreter import Interpreter, evaluate, promoted, tolerances_of
from xtensor._reference.table import Arrays, Tolerance, ulp, widened
from xtensor._reference.walk import Nesting
from xtensor._sides.side import Side, part_of
from xtensor._verdict.elements import bits_differ, identical, largest_difference, outside, same_outcomes
from xtensor._verdict.observing import is_sum

JUMPS = ("floor", "ceil", "round", "trunc", "sign", "floor_divide")  # these ops give floats that act as indices
_RANDOM_TRIALS = 4
_MARGIN = 2  # how many times larger than the effect of a perturbation a legal difference may be
_SHARE_OF_A_BOUND = 1 / 8  # real orders of summing seldom use more


class _Perturber:
    """Moves the elements of arrays up or down. Its choices are seeded, so that a verdict is the same on every run."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def moved(self, var: Var, x: np.ndarray, distance: np.ndarray | float, signs: Sequence[int]) -> np.ndarray:
        """Returns `x`, the value of `var`, with each element moved by `distance` times a random one of `signs`."""
        directions = self._generator.choice(signs, x.shape)
        return cast(widened(x) + directions * distance, var.type.dtype)


def _bounds_of(node: Node, operands: Arrays, results: Arrays) -> Sequence[Tolerance]:
    return tolerances_of(node, results, promoted(node, operands))


def _since_sums(graph: Graph, last: Node) -> tuple[Graph, list[Node]]:
    """Returns the ops that lead from the nearest sums to `last`, and those sums."""
    needed = set(last.inputs)
    between = [last]
    sums = []
    for node in reversed(graph.nodes[: graph.nodes.index(last)]):
        if needed.isdisjoint(node.outputs) or node.instruction.subgraphs:
            continue
        if is_sum(node):
            sums.append(node)
        else:
            between.append(node)
            needed.update(node.inputs)
    return part_of(between[::-1], last.outputs), sums


def _distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns how far each element has moved. A NaN or an infinity that stays has not moved."""
    distance = np.abs(x.astype(np.complex128) - y.astype(np.complex128))
    distance = np.where(bits_differ(x, y), distance, 0)
    return np.nan_to_num(distance, nan=np.inf, posinf=np.inf)


@np.errstate(all="ignore")
def order_explains_op(
    side: Side, graph: Graph, node: Node, fused: Arrays, legal_values: Callable[[Sequence[Var]], Arrays]
) -> bool:
    """Whether other orders of the sums before `node` explain `fused`, the results that `node` gave in `graph`.

    They do if `node` is right once the sums are held fixed, and if moving the sums within their bounds moves its
    results as far as `fused`. `legal_values` reads values from a legal run.
    """
    tail, sums = _since_sums(graph, node)
    if not sums:
        return False
    without_sums = part_of([each for each in graph.nodes if each not in sums], graph.outputs)
    wanted = [*without_sums.inputs, *tail.inputs, *node.outputs]
    for each in sums:
        wanted += [*each.inputs, *each.outputs]
    legal = dict(zip(wanted, legal_values(wanted)))

    def read(variables: Sequence[Var]) -> list[np.ndarray]:
        return [legal[var] for var in variables]

    with_fixed_sums = side.values_of(without_sums, read(without_sums.inputs))
    for var in node.outputs:
        if var in with_fixed_sums and not identical([with_fixed_sums[var]], [legal[var]]):
            return False

    bounds: dict[Var, Tolerance] = {}
    for each in sums:
        bounds.update(zip(each.outputs, _bounds_of(each, read(each.inputs), read(each.outputs))))
    perturber = _Perturber()

    def perturbed(var: Var, signs: Sequence[int]) -> np.ndarray:
        bound = bounds.get(var)
        return legal[var] if bound is None else perturber.moved(var, legal[var], bound, signs)

    unmoved = side.run(tail, read(tail.inputs))
    spreads = [np.zeros(x.shape) for x in unmoved]
    # The sums move all up, then all down, and then each element at random.
    trials = [(1,), (-1,)] + [(1, -1)] * _RANDOM_TRIALS
    for signs in trials:
        moved = side.run(tail, [perturbed(var, signs) for var in tail.inputs])
        for spread, x, y in zip(spreads, moved, unmoved):
            np.maximum(spread, _MARGIN * _distance(x, y), out=spread)
    return not any(outside(x, y, spread).any() for x, y, spread in zip(fused, unmoved, spreads))


class _PerturbedInterpreter(Interpreter):
    """The reference, which moves each sum by a share of its bound once it has a `perturber`.

    Conditions and indices keep the values of the first run, so that every run takes the same branches.
    """

    def __init__(self) -> None:
        self.perturber: _Perturber | None = None
        self._decisions: dict[tuple[Node, Nesting], Arrays] = {}

    def apply(self, node: Node, operands: Arrays, nesting: Nesting) -> Arrays:
        results = evaluate(node, operands)
        gives_integers = all(var.type.dtype.kind in "biu" for var in node.outputs)
        if gives_integers or node.instruction.op.name in JUMPS:
            return self._decisions.setdefault((node, nesting), results)
        if self.perturber is None or not is_sum(node):
            return results
        for n, bound in enumerate(_bounds_of(node, operands, results)):
            x = results[n]
            if bound is not None and is_inexact(x):
                share = np.nan_to_num(bound, posinf=0) * _SHARE_OF_A_BOUND
                least = np.where(bound > 0, ulp(x), 0)
                distance = np.maximum(share, least)
                results[n] = self.perturber.moved(node.outputs[n], x, distance, (-1, 1))
        return results


@np.errstate(all="ignore")
def order_explains_outputs(graph: Graph, arguments: Arrays, first: Arrays, second: Arrays) -> bool:
    """Whether other orders of the sums in `graph` explain the distance between the outputs of two runs of it."""
    if not same_outcomes(first, second):
        return False
    interpreter = _PerturbedInterpreter()
    unmoved = interpreter.run(graph, arguments)
    interpreter.perturber = _Perturber()
    unexplained = {n: largest_difference(x, y) for n, (x, y) in enumerate(zip(first, second))}
    for _ in range(_RANDOM_TRIALS):
        moved = interpreter.run(graph, arguments)
        for n, difference in list(unexplained.items()):
            spread = _MARGIN * largest_difference(moved[n], unmoved[n])
            if difference <= spread < np.inf:
                del unexplained[n]
        if not unexplained:
            return True
    return False
