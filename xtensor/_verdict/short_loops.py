"""Makes a loop stop early, so that a search can find the first iteration at which the compiled loop goes wrong."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering import dtypes
from lowering.expand import arithmetic, comparison, control
from lowering.ir.graph import Graph, Literal, Node, Var
from xtensor._reference.table import Arrays


def cut_short(loop: Node, operands: Arrays, count: int) -> tuple[Node, list[np.ndarray]]:
    """Returns a loop that runs only the first `count` iterations of `loop`, and the operands that it takes."""
    if loop.instruction.op is control.scan_op:
        return _short_scan(loop, operands, count)
    return _while_with_countdown(loop), [*operands, np.array(count, np.int64)]


def _short_scan(scan: Node, operands: Arrays, count: int) -> tuple[Node, list[np.ndarray]]:
    fixed, carried, _ = scan.instruction.groups
    first_stack = fixed + carried

    def shortened(stacks: Sequence[Var]) -> list[Var]:
        return [Var(var.type.with_shape((count, *var.type.shape[1:]))) for var in stacks]

    inputs = [*scan.inputs[:first_stack], *shortened(scan.inputs[first_stack:])]
    outputs = [*scan.outputs[:carried], *shortened(scan.outputs[carried:])]
    rows = slice(-count, None) if scan.instruction.params["reverse"] else slice(count)
    stacks = [x[rows] for x in operands[first_stack:]]
    return scan.changed(inputs, outputs, length=count), [*operands[:first_stack], *stacks]


def _while_with_countdown(loop: Node) -> Node:
    """Returns `loop` with one more carry, which counts down. The loop also ends when that carry reaches zero."""
    fixed, carried, _ = loop.instruction.groups
    condition, body = loop.instruction.subgraphs
    counter_type = dtypes.tensor_type((), dtypes.int64.strong)
    remaining = Var(counter_type)

    some_remain = Var(condition.outputs[0].type)
    goes_on = Var(condition.outputs[0].type)
    tests = [
        loop.sibling(comparison.greater_op, [remaining, Literal(counter_type, 0)], [some_remain]),
        loop.sibling(arithmetic.bitwise_and_op, [some_remain, *condition.outputs], [goes_on]),
    ]
    condition = Graph([*condition.inputs, remaining], condition.nodes + tests, [goes_on])

    one_fewer = Var(counter_type)
    countdown = loop.sibling(arithmetic.subtract_op, [remaining, Literal(counter_type, 1)], [one_fewer])
    body = Graph([*body.inputs, remaining], [*body.nodes, countdown], [*body.outputs, one_fewer])

    inputs = [*loop.inputs, Var(counter_type)]
    outputs = [*loop.outputs, Var(counter_type)]
    return loop.changed(inputs, outputs, graphs=(condition, body), groups=(fixed, carried + 1))
