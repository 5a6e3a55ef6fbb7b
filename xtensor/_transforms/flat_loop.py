"""Runs a backward loop so that a second derivative adds in the order of the unrolled program.

In that program, the carry between two steps is one value, which the backward parts of both steps read. Its cotangent is
one running sum. So the backward loop reads each such value from a stack once, and carries it on to its next step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lowering.expand import control
from lowering.ir.graph import Graph
from xtensor._core.op import Call
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.shapes import concat
from xtensor._ops.tips import Marker
from xtensor._transforms.batch import BatchedCall
from xtensor._transforms.graphs import divide
from xtensor._transforms.saving import reproducibly
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, Twins, record_as_operand, sum_if_present

Groups = Sequence[Sequence[Value]]  # a loop's constants, its carry and its stacks


class SavedCarry(NamedTuple):
    """A carry of the forward loop, and which stacks hold its values before and after each step."""

    position: int
    before: int
    after: int


class _Handover(Marker):
    """Returns its first operand. The other two operands are one value, and in the backward pass the second operand
    hands its cotangent so far over to the third."""

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Twins) -> OrderedTapedCall:
        def hand_over(of_operands: Cotangents) -> Cotangents:
            of_value, of_giver, of_taker = of_operands
            if twins[2] is None:
                return of_operands
            return [of_value, None, sum_if_present(of_taker, of_giver, call.operands[2])]

        return record_as_operand(0, primals, twins, hand_over)

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> BatchedCall:
        results = self.bind(values) if batched[1] == batched[2] else values[:1]
        return results, batched[:1]


_handover_op = _Handover(control.marker_op)


def run_carrying(
    run: Callable[[Graph, Groups], Sequence[Value]],
    body: Graph,
    groups: Groups,
    carries: Sequence[SavedCarry],
    ends: tuple[Sequence[Value], Sequence[Value]],
    reverse: bool,
) -> list[Value]:
    """Returns what `run(body, groups)` would for a backward loop, but carries the saved `carries` from step to step.

    `ends` are the first and the last carry of the forward loop, and `reverse` is that loop's direction.
    """
    constants, start, stacks = map(list, groups)
    first, last = ends
    fixed, carried, rows = divide(body.inputs, len(constants), len(start))
    # A carry's value before a step is its value after the previous step.
    for carry in carries:
        initial = wrap(first[carry.position])[None]
        afters = wrap(stacks[carry.after])
        befores = [afters[1:], initial] if reverse else [initial, afters[:-1]]
        stacks[carry.before] = concat(befores)._value

    # The values after a step move from the stacks into the carry, which each step refills from the values before it.
    moved = [carry.after for carry in carries]
    kept = [n for n in range(len(rows)) if n not in moved]
    inputs = fixed + carried + [rows[n] for n in moved + kept]
    following, filled = divide(body.outputs, len(start))
    outputs = following + [rows[carry.before] for carry in carries] + filled
    longer_start = start + [last[carry.position] for carry in carries]
    kept_stacks = [stacks[n] for n in kept]
    returned = run(Graph(inputs, body.nodes, outputs), [constants, longer_start, kept_stacks])
    found, arrived, ys = divide(returned, len(start), len(carries))

    # The first carry may also be read before the loop. The cotangents of those reads come first in its sum, so they
    # are handed over to the value that leaves the backward loop.
    results = found + ys
    with reproducibly():
        for carry, value in zip(carries, arrived):
            results = [_handover_op.bind([result, first[carry.position], value])[0] for result in results]
    return results
