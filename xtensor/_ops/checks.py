"""Run-time checks that a function asks for, beyond those that the lowering makes of each op."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from lowering.dtypes import TensorType
from lowering.expand import checks
from lowering.ir.checks import Ranges, Requirement
from lowering.ir.promotion import Promotion
from lowering.passes.traced.bounds import holds
from xtensor import errors
from xtensor._core.context import Scope
from xtensor._core.op import Op, Typing
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._core.values import Constant
from xtensor._ops.primitives import batch_all, broadcast

_LARGEST = sys.float_info.max
# Ranges that many parameters share. None of them holds NaN.
FINITE: Ranges = ((-_LARGEST, _LARGEST),)
FINITE_NOT_NEGATIVE: Ranges = ((0, _LARGEST),)
FINITE_POSITIVE: Ranges = ((math.ulp(0), _LARGEST),)
FINITE_NOT_ZERO: Ranges = ((-_LARGEST, -math.ulp(0)), *FINITE_POSITIVE)
NOT_NEGATIVE: Ranges = ((0, math.inf),)
POSITIVE: Ranges = ((math.ulp(0), math.inf),)
NOT_NAN: Ranges = ((-math.inf, math.inf),)
_RANGE_WORDS = {
    FINITE: "finite",
    FINITE_NOT_NEGATIVE: "finite and not negative",
    FINITE_POSITIVE: "positive and finite",
    FINITE_NOT_ZERO: "finite and not zero",
    NOT_NEGATIVE: "zero or more",
    POSITIVE: "positive",
    NOT_NAN: "a number",
}


class _Checked(Op):
    """Gives its first operand, which must satisfy `rule`. An `effectful` check runs even if its result is unused."""

    def infer(self, promotion: Promotion, x: TensorType, *right: TensorType, **params: Any) -> Typing:
        return Typing([x])

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, *primals: Tensor, **params: Any) -> Tensor | None:
        return tangents[0]

    def batch(self, batched: Sequence[bool], *operands: Tensor, **params: Any) -> Tensor:
        return self(*batch_all(batched, operands), **params)


checked_op = _Checked(checks.checked_op)


def checked(x: Tensor, rule: Requirement, right: Tensor | None = None, effectful: bool = False) -> Tensor:
    """`x`, whose elements must lie in the rule's ranges, or else be marked in `right`."""
    value = x._value
    if not local.state.settings.checks:
        return x
    if right is not None:
        return checked_op(broadcast(x, right.shape), right, rule=rule, effectful=effectful)
    if not isinstance(value, Constant):
        return checked_op(x, rule=rule, effectful=effectful)
    if not any(holds(each, (value.number, value.number)) for each in rule.ranges):
        raise getattr(errors, rule.error)(f"[{rule.op}] {rule.problem.format(value.number)}. {rule.fix}")
    return x


def checked_parameter(name: str, what: str, x: Tensor, ranges: Ranges) -> Tensor:
    """`x`, which is the parameter `what` of the function `name`, and must lie in one of the shared ranges."""
    problem = f"{what} must be {_RANGE_WORDS[ranges]}, not {{}}"
    return checked(x, Requirement(name, "ArgumentError", problem, "Correct it.", ranges))


def unchecked() -> Scope:
    """Inside, ops give their defined results and raise nothing."""
    state = local.state
    return Scope(state.context, state.settings.unchecked, state.source)
