"""The regularized incomplete beta function.

The continued fraction is the form that DiDonato and Morris give, in which nothing cancels for a huge parameter.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import xtensor as xt
from lowering.ir.checks import Requirement
from xtensor._core.tensor import Tensor
from xtensor._ops.checks import checked
from xtensor.special._gamma import LARGE, log_factorial, log_factorial_change, poisson_exponent
from xtensor.special._wide import WithSlopes, from_far_end, in_float64, slope_of

_LARGEST = 1e8  # of the smaller parameter, which sets the depth of the continued fraction
_UNDERFLOW = -800  # the exponential of this is zero
_TINY = 1e-200  # if both parameters are smaller, the distribution is a coin that falls on 0 or 1


class _Point(NamedTuple):
    """The arguments of `betainc`, and two numbers that cannot be found from them once they are swapped."""

    a: Tensor
    b: Tensor
    x: Tensor
    y: Tensor  # 1 - x
    shortfall: Tensor  # a - (a + b) * x, which is positive below the mean

    def swapped_unless(self, kept: Tensor) -> _Point:
        """The lower tail at the swapped point is the upper tail at this one."""
        swapped = self.b, self.a, self.y, self.x, -self.shortfall
        return _Point(*[xt.where(kept, own, other) for own, other in zip(self, swapped)])


def _point(a: Tensor, b: Tensor, x: Tensor) -> _Point:
    """Near the mean the terms of the shortfall cancel, so their rounding errors are kept."""
    ax, bx = a * x, b * x
    ay = a - ax
    errors = ((a - ay) - ax) - xt.fma(a, x, -ax) - xt.fma(b, x, -bx)
    return _Point(a, b, x, 1 - x, (ay - bx) + errors)


def _log_product(x: Tensor, y: Tensor) -> Tensor:
    """`log(x * y)`, even where the product underflows."""
    return xt.where(x * y > 1e-290, xt.log(x * y), xt.log(x) + xt.log(y))


def _binomial_term(point: _Point) -> tuple[Tensor, Tensor]:
    """`x**a * y**b * (a + b)! / (a! * b!)`, as an exponent and a factor.

    It is the product of two Poisson probabilities over a third, and the large terms of each cancel analytically.
    """
    a, b, x, y, shortfall = point
    total = a + b
    a_exponent, a_divisor = poisson_exponent(a, total * x, -shortfall, _log_product(total, x))
    b_exponent, b_divisor = poisson_exponent(b, total * y, shortfall, _log_product(total, y))
    exponent, divisor = poisson_exponent(total, total, xt.zeros_like(total), xt.log(total))
    return a_exponent + b_exponent - exponent, divisor / a_divisor / b_divisor


def _share(part: Tensor, other: Tensor) -> Tensor:
    """`part / (part + other)`, in a form whose derivatives do not cancel."""
    return xt.where(other < part, 1 - other / (part + other), part / (part + other))


def _tails(point: _Point, depth: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper tail, for `x` below `(a + 1) / (a + b + 2)`."""
    a, b, x, y, shortfall = point

    def step(n: Tensor, fraction: Tensor, series: Tensor) -> list[Tensor]:
        # Each factor is of moderate size, so that no derivative underflows when a parameter is huge.
        shared = n * ((b - n) * x)
        numerator = shared * ((a + b + (n - 1)) * x / (a + (2 * n - 1)))
        even = shared / (a + (2 * n - 1))
        odd = (a + n) / (a + (2 * n + 1)) * (shortfall + 1 + n * (1 + y) + fraction)
        return [numerator / (n + even + odd), (n - b) * x / n * (1 / (a + n) + series)]

    fraction, series = from_far_end(step, 2, depth)
    exponent, factor = _binomial_term(point)
    # The weight is `b * (a + 1) / (a + b)`, in a form that suits the size of `a`.
    for_small_a = _share(b, a) * (a + 1)
    for_large_a = b * ((a + 1) / (a + b))
    weight = xt.where(a < xt.maximum(b, 1), for_small_a, for_large_a)
    lower = xt.where(exponent < _UNDERFLOW, 0, xt.exp(exponent) * (factor * (weight / (shortfall + 1 + fraction))))

    # For a small `a` the lower tail is near 1 almost at once. A power series gives what it lacks.
    leading = a * _log_product(x, b + LARGE + a) + log_factorial_change(b, a) - log_factorial(a)
    lacking = _share(a, b) - _share(b, a) * (xt.expm1(leading) + xt.exp(leading) * (a * series))
    is_near_one = (a < 1) & (lower > 0.9)
    return xt.where(is_near_one, 1 - lacking, lower), xt.where(is_near_one, lacking, 1 - lower)


def _lower_tail(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    point, smaller = _point(a, b, x), xt.minimum(a, b)
    below = point.shortfall + (point.y - x) > 0
    near, far = _tails(point.swapped_unless(below), xt.where(smaller <= _LARGEST, 120 + 6 * xt.sqrt(smaller), 0))
    found = xt.where((x == 0) | (x == 1), xt.floor(x), xt.where(below, near, far))
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)  # where all the probability lies
    found = xt.where(at_zero, xt.ceil(x), xt.where(at_one, xt.floor(x), found))
    defined = (smaller >= 0) & ~_is_past_limit(a, b) & (x >= 0) & (x <= 1) & ~(at_zero & at_one)
    return xt.where(defined, found, math.nan)


def _density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    exponent, factor = _binomial_term(_point(a, b, x))
    smaller, larger = xt.where(a < b, a, b), xt.where(a < b, b, a)
    scale = xt.log(smaller) + xt.log(factor * _share(larger, smaller)) - xt.log(x) - xt.log1p(-x)
    at_zero = b * x ** (a - 1)
    at_one = a * (1 - x) ** (b - 1)
    inside = xt.exp(exponent + scale)
    return xt.where(x == 0, at_zero, xt.where(x == 1, at_one, inside))


def _slope_along(position: int, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """A coin's tail is `b / (a + b)`. Its slope is written out, since the terms of the general one overflow."""
    total = a + b
    of_coin = (a if position else -b) / total / total
    is_coin = (total < _TINY) & (xt.minimum(a, b) > 0) & (x > 0) & (x < 1)
    return xt.where(is_coin, of_coin, slope_of(_lower_tail, position)(a, b, x))


_lower_tail_with_slopes = WithSlopes(_lower_tail, partial(_slope_along, 0), partial(_slope_along, 1), _density)


def _is_past_limit(a: Tensor, b: Tensor) -> Tensor:
    return (xt.minimum(a, b) > _LARGEST) & (xt.maximum(a, b) < math.inf)


def _checked_lower_tail(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    problem = "Both a and b are past the limit of 1e8: the smaller is {}"
    rule = Requirement("betainc", "ArgumentError", problem, "Use ndtr, which the distribution approaches.")
    checked(xt.minimum(a, b), rule, ~_is_past_limit(a, b), effectful=True)
    return _lower_tail_with_slopes(a, b, x)


def betainc(a: Any, b: Any, x: Any, /) -> Tensor:
    """The probability that a beta variable with these parameters is below `x`. One of them must be at most 1e8."""
    return in_float64("betainc", _checked_lower_tail, a, b, x)
