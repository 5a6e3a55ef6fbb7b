"""What the special functions share: they work in float64, and round once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import xtensor as xt
from lowering.dtypes import Element, float64
from xtensor._core.context import library
from xtensor._core.operands import as_tensor
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops.base import broadcast_shapes_of
from xtensor._ops.primitives import adapted, cast, sum_of
from xtensor._ops.promote import joined
from xtensor._transforms import rules
from xtensor._transforms.forward import Tangents, push
from xtensor._transforms.jit import fused

Formula = Callable[..., Tensor]


def in_float64(name: str, formula: Formula, *operands: Any) -> Tensor:
    """`formula` gets broadcast float64 tensors. Integers reach it with all their digits, and so do Python floats,
    unless they are promoted to the dtype of a floating tensor."""
    tensors = [as_tensor(x, name) for x in operands]
    element = local.state.settings.promotion.settled(joined(name, *tensors, accepts="f", lift="f"))
    broadcast_shapes_of(name, [x.shape for x in tensors])
    if any(x.dtype.kind == "f" and not x._value.type.scalar for x in tensors):
        tensors = [adapted(x, element) if x.dtype.kind == "f" else x for x in tensors]
    return _rounded(*tensors, formula=formula, element=element)


@fused("formula", "element")
def _rounded(*operands: Tensor, formula: Formula, element: Element) -> Tensor:
    wide = xt.broadcast_arrays(*[cast(x, float64.strong) for x in operands])
    return cast(formula(*wide), element)


def polynomial(x: Tensor, coefficients: Sequence[Any]) -> Any:
    """The lowest coefficient comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def from_far_end(step: Callable[..., Sequence[Tensor]], count: int, depth: Tensor) -> Sequence[Tensor]:
    """Sums series and continued fractions: applies `step(n, *values)` to `count` zeros, for n from `depth` down to 1.

    Each element's own parameters set its depth. A test for convergence would stop too early for the derivatives.
    """
    depth = xt.stop_gradient(xt.where(depth < math.inf, xt.floor(depth), 0))

    def body(state: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor]]:
        n, values = state
        return n - 1, [xt.where(n <= depth, new, old) for new, old in zip(step(n, *values), values)]

    deepest = depth.max(initial=0)
    zeros = [xt.zeros_like(depth)] * count
    _, values = xt.while_loop(lambda state: state[0] > 0, body, (deepest, zeros))
    return values


def slope_of(formula: Formula, position: int) -> Formula:
    def slope(*operands: Tensor) -> Tensor:
        seeds = [xt.ones_like(x)._value if n == position else None for n, x in enumerate(operands)]
        _, (found,) = push(lambda *values: [formula(*map(wrap, values))._value], [x._value for x in operands], seeds)
        return xt.zeros_like(operands[0]) if found is None else wrap(found)

    return slope


class WithSlopes(rules.CustomRule):
    """An elementwise formula with a formula for its slope along some operands. Forward mode finds the others, and the
    slopes of slopes, so reverse mode stores nothing of a loop inside."""

    name, closed, is_reverse = "special", 0, False

    def __init__(self, formula: Formula, *slopes: Formula | None) -> None:
        self.function, self.slopes = formula, dict(enumerate(slopes))

    def __call__(self, *operands: Tensor) -> Tensor:
        return wrap(rules.apply_rule(self, [x._value for x in operands])[0])

    @library
    def primal(self, *values: Value) -> Sequence[Value]:
        return [self.function(*map(wrap, values))._value]

    @library
    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        operands = list(map(wrap, primals))
        slopes = [WithSlopes(self.slopes.get(n) or slope_of(self.function, n)) for n in range(len(operands))]
        total = sum_of([wrap(t) * slope(*operands) for t, slope in zip(tangents, slopes) if t is not None])
        return [self(*operands)._value], [None if total is None else total._value]
