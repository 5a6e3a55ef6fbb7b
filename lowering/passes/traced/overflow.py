"""Which integer results must not wrap, and how a program finds out whether one has.

An integer may wrap only at a width that the user chose. The user did not choose the width of a sum or product over an
axis, nor the width of a weak result, which comes from Python numbers alone. Such a result is computed again in float64,
and compared with that estimate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from lowering import dtypes
from lowering.expand import arithmetic, cumulative, elementary, reduction
from lowering.ir.checks import Requirement
from lowering.ir.graph import Instruction, Literal, Node, Var
from lowering.ir.ops import TracedOp
from lowering.passes.traced.bounds import Bounds, holds

_TOTALS = (reduction.sum_op, cumulative.prod_op, cumulative.cumulative_sum_op, cumulative.cumulative_prod_op)
_GROWING = (
    arithmetic.add_op,
    arithmetic.subtract_op,
    arithmetic.multiply_op,
    arithmetic.negative_op,
    arithmetic.floor_divide_op,
    arithmetic.bitwise_left_shift_op,
    elementary.abs_op,
    elementary.pow_op,
)
_SHIFTS = (arithmetic.bitwise_left_shift_op, arithmetic.bitwise_right_shift_op)
_NOT_A_FRACTION = ((-math.inf, -1), (0, 0), (1, math.inf))


def shift_requirement(node: Node) -> Requirement | None:
    """The requirement on the count, if the node shifts a Python int."""
    op = node.instruction.op
    if op not in _SHIFTS or not node.outputs[0].type.weak:
        return None
    problem = "A Python int is shifted by the negative count {}"
    return Requirement(op.name, "ScalarOverflowError", problem, "Shift it the other way.", ((0, math.inf),))


def estimate_requirements(node: Node, bounds: Bounds) -> Iterator[Requirement]:
    """The requirements whose checks need the node's float64 estimate.

    A requirement with ranges tests the estimate alone. A requirement without them compares it with the node's result.
    """
    op = node.instruction.op
    result = node.outputs[0].type
    if op is arithmetic.add_op and result.scalar and result.dtype is dtypes.bool_:
        problem = "Python bools add up to {:.0f}, which is no bool"
        fix = "Make one of them an int, as in 1 * a + b, or write a | b."
        yield Requirement(op.name, "ScalarOverflowError", problem, fix, ((0, 1),))
    if result.dtype.kind not in "iu" or not result.size:
        return
    must_not_wrap = op in _TOTALS or (result.weak and op in _GROWING)
    if not must_not_wrap:
        return
    if op is elementary.pow_op and bounds.of(node.inputs[1])[0] < 0:
        problem = "A Python int to a negative power gives {:.16g}, which is not an integer"
        fix = "Write the base as a float, as in 10.0**n."
        yield Requirement(op.name, "ScalarOverflowError", problem, fix, _NOT_A_FRACTION)
    exact = bounds.before_wrapping(node)
    if exact is None or not holds(result.dtype.limits, exact):
        problem = f"The result {{:.16g}} does not fit {result.dtype}"
        yield Requirement(op.name, "ScalarOverflowError", problem, _fix(node))


def _fix(node: Node) -> str:
    dtype = node.outputs[0].type.dtype
    widest = dtypes.sized(dtype.kind, 64)
    if node.instruction.op in _TOTALS:
        if dtype is widest:
            return f"Compute it in floats, or pass dtype=xt.{dtype} to let it wrap."
        return f"Pass dtype=xt.{widest}, or dtype=xt.{dtype} to let it wrap."
    if dtype is widest:
        return f"Compute it in floats, or cast an operand with xt.{dtype}(n) to let it wrap."
    return f"Give an operand, or a loop's first value, a dtype: xt.{widest}(n) has room, and xt.{dtype}(n) wraps."


def estimate(node: Node) -> list[Node]:
    """The nodes that compute the result of `node` in float64, where nothing wraps. The last of them gives it."""
    wide = node.outputs[0].type.with_element(dtypes.float64.strong)

    def in_floats(op: TracedOp, inputs: Sequence[Var], **params: object) -> Node:
        promoted = (True,) * len(inputs)
        instruction = Instruction(op, params, node.instruction.policy, dtypes.float64, promoted)
        return Node(instruction, inputs, [Var(wide)], node.source)

    op = node.instruction.op
    if op is arithmetic.floor_divide_op:
        return [in_floats(elementary.divide_op, node.inputs)]
    if op is arithmetic.bitwise_left_shift_op:
        x, count = node.inputs
        power = in_floats(elementary.pow_op, [Literal(wide, 2.0), count])
        return [power, in_floats(arithmetic.multiply_op, [x, *power.outputs])]
    return [in_floats(op, node.inputs, **node.instruction.params)]
