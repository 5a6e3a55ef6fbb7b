"""What the special functions share: they work in float64, and round once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import xtensor as xt
from lowering.dtypes import float64
from xtensor._core.context import library
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops.primitives import cast, sum_of
from xtensor._ops.promote import promoted
from xtensor._transforms import rules
from xtensor._transforms.forward import Tangents, push
from xtensor._transforms.jit import fused

Formula = Callable[..., Tensor]


def in_float64(name: str, formula: Formula, *operands: Any) -> Tensor:
    """`formula` gets broadcast float64 tensors."""
    return _rounded(*promoted(name, *operands, accepts="f", lift="f"), formula=formula)


@fused("formula")
def _rounded(*operands: Tensor, formula: Formula) -> Tensor:
    wide = xt.broadcast_arrays(*[cast(x, float64.strong) for x in operands])
    return cast(formula(*wide), operands[0]._value.type.element)


def polynomial(x: Tensor, coefficients: Sequence[Any]) -> Any:
    """The lowest coefficient comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def slope_of(formula: Formula, position: int) -> Formula:
    def slope(*operands: Tensor) -> Tensor:
        seeds = [xt.ones_like(x)._value if n == position else None for n, x in enumerate(operands)]
        _, (found,) = push(lambda *values: [formula(*map(wrap, values))._value], [x._value for x in operands], seeds)
        return xt.zeros_like(operands[0]) if found is None else wrap(found)

    return slope


class WithSlopes(rules.Rule):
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
