"""Runs a backward loop so that a second derivative adds in the order of the unrolled program.

In that program, the carry between two steps is one value, which the backward parts of both steps read. Its cotangent is
one running sum. So the backward loop reads each such value from a stack once, and carries it on to its next step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lowering.expand import control
from lowering.ir.graph import Graph
from xtensor._core.op import Call
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.shapes import concat
from xtensor._ops.tips import Marker
from xtensor._transforms.graphs import divide
from xtensor._transforms.saving import reproducibly
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, added

Groups = Sequence[Sequence[Value]]  # a loop's constants, its carry and its stacks


class SavedCarry(NamedTuple):
    """A carry of the forward loop, and which stacks hold its values before and after each step."""

    position: int
    before: int
    after: int


class _Handover(Marker):
    """Gives its first operand. The others are one value, and the second hands its cotangent so far to the third."""

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedTapedCall:
        def pullback(cotangents: Cotangents, _: Sequence[bool]) -> Cotangents:
            of_result, of_value, given, taken = cotangents
            if given is not None and twins[2] is not None:
                taken = given if taken is None else added(taken, given, call.operands[2])
                given = None
            return [of_result or of_value, given, taken]

        is_active = twins[0] is not None
        return (primals[:1], [is_active], pullback), [1 if is_active else 0]

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        return self.bind(values) if batched[1] == batched[2] else values[:1], batched[:1]


_handover_op = _Handover(control.marker_op)


def run_carrying(
    run: Callable[[Graph, Groups], Sequence[Value]],
    body: Graph,
    groups: Groups,
    carries: Sequence[SavedCarry],
    ends: tuple[Sequence[Value], Sequence[Value]],
    reverse: bool,
) -> list[Value]:
    """`run(body, groups)` for a backward loop. `ends` are the first and the last carry of the forward loop, and
    `reverse` is that loop's direction."""
    constants, start, stacks = map(list, groups)
    first, last = ends
    fixed, carried, rows = divide(body.inputs, len(constants), len(start))
    for carry in carries:
        initial, afters = wrap(first[carry.position])[None], wrap(stacks[carry.after])
        stacks[carry.before] = concat([afters[1:], initial] if reverse else [initial, afters[:-1]])._value

    moved = [carry.after for carry in carries]
    kept = [n for n in range(len(rows)) if n not in moved]
    inputs = [*fixed, *carried, *[rows[n] for n in (*moved, *kept)]]
    following, filled = divide(body.outputs, len(start))
    outputs = [*following, *[rows[carry.before] for carry in carries], *filled]
    operands = [constants, start + [last[carry.position] for carry in carries], [stacks[n] for n in kept]]
    found, arrived, ys = divide(run(Graph(inputs, body.nodes, outputs), operands), len(start), len(carries))

    # The first carry may be read before the loop too. Those uses come first in its sum, so they enter the loop with it.
    results = found + ys
    with reproducibly():
        for carry, value in zip(carries, arrived):
            results = [_handover_op.bind([result, first[carry.position], value])[0] for result in results]
    return results
