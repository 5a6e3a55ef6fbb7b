"""The regularized incomplete gamma and beta functions.

Series and continued fractions are summed from their far end, at a depth that each element's own parameters set. A
test for convergence would stop too early for the derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import xtensor as xt
from lowering.dtypes import float64
from lowering.ir.checks import Rule
from xtensor._core.tensor import Tensor
from xtensor._ops.checks import checked
from xtensor._ops.primitives import cast
from xtensor._ops.special import erfc_op, gaussian_op
from xtensor.special._gamma import log_beta_term, log_deficit, log_factorial, log_poisson
from xtensor.special._wide import WithSlopes, in_float64, polynomial

_HUGE = 1e5  # from here Temme's expansion is accurate to float64
_TEMME = [
    [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600, -281 / 151559100],
    [-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860],
    [25 / 6048, -139 / 51840],
]
_LARGEST_BETA = 1e8  # of the smaller parameter, which sets the depth


def _from_far_end(step: Callable[..., Sequence[Tensor]], count: int, depth: Tensor) -> Sequence[Tensor]:
    """Applies `step(n, *values)` to `count` zeros, for n from `depth` down to 1."""
    depth = xt.stop_gradient(xt.where(depth < math.inf, xt.floor(depth), 0))

    def body(state: Any) -> Any:
        n, values = state
        return n - 1, [xt.where(n <= depth, new, old) for new, old in zip(step(n, *values), values)]

    return xt.while_loop(lambda state: state[0] > 0, body, (depth.max(initial=0), [xt.zeros_like(depth)] * count))[1]


def _tail_of_huge(a: Tensor, x: Tensor) -> Tensor:
    """The smaller tail. Past these bounds it underflows."""
    excess = xt.clip((x - a) / a, -0.2, 0.2)
    curvature = xt.where(abs(excess) < 1e-9, 0.5 - excess / 3, log_deficit(excess, 1 + excess) / excess**2)
    eta = excess * xt.sqrt(2 * curvature)
    side, scaled = 1 - 2 * cast(x < a + 1, float64.strong), eta * xt.sqrt(a / 2)
    series = polynomial(1 / a, [polynomial(eta, row) for row in _TEMME])
    return erfc_op(side * scaled) / 2 + side * gaussian_op(scaled) * series / xt.sqrt(2 * math.pi * a)


def _gamma_tails(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    def step(n: Tensor, series: Tensor, fraction: Tensor, alternating: Tensor) -> list[Tensor]:
        return [
            (series + 1) * x / (a + n),
            n * (n - a) / ((x - a) + (2 * n + 1) - fraction),
            -x / n * (1 / (a + n) + alternating),
        ]

    series, fraction, alternating = _from_far_end(step, 3, xt.where(a < _HUGE, 100 + 9 * xt.sqrt(a), 0))
    term, below = xt.exp(log_poisson(a, x)), x < a + 1
    tail = xt.where(below, term * (series + 1), term * a / ((x - a) + 1 - fraction))
    tail = xt.where((x == 0) | (x == math.inf) | (a == math.inf), 0, xt.where(a < _HUGE, tail, _tail_of_huge(a, x)))
    leading = a * xt.log(x) - log_factorial(a)  # for a small `a` the lower tail is near 1 almost at once
    other = xt.where(below & (a < 1) & (x > 0), -xt.expm1(leading) - xt.exp(leading) * a * alternating, 1 - tail)
    lower = xt.where(below & (other < 0.5), 1 - other, xt.where(below, tail, other))
    defined = (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < math.inf)))
    return xt.where(defined, lower, math.nan), xt.where(defined, xt.where(below, other, tail), math.nan)


def gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return xt.where(x == math.inf, 0, xt.where(x == 0, x ** (a - 1), xt.exp(log_poisson(a, x) + xt.log(a) - xt.log(x))))


lower_gamma = WithSlopes(lambda a, x: _gamma_tails(a, x)[0], None, gamma_density)
_upper_gamma = WithSlopes(lambda a, x: _gamma_tails(a, x)[1], None, lambda a, x: -gamma_density(a, x))


def gammainc(a: Any, x: Any, /) -> Tensor:
    """The probability that a gamma variable of shape `a` is below `x`."""
    return in_float64("gammainc", lower_gamma, a, x)


def gammaincc(a: Any, x: Any, /) -> Tensor:
    """`1 - gammainc(a, x)`, without cancellation."""
    return in_float64("gammaincc", _upper_gamma, a, x)


def _beta_tail(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    below = x * (a + b + 2) < a + 1
    p, q, y = xt.where(below, a, b), xt.where(below, b, a), xt.where(below, x, 1 - x)

    def step(n: Tensor, rest: Tensor) -> list[Tensor]:
        even = n * (q - n) * y / ((p + 2 * n - 1) * (p + 2 * n))
        odd = -(p + n - 1) * (p + q + n - 1) * y / ((p + 2 * (n - 1)) * (p + 2 * n - 1))
        return [odd / (1 + even / (1 + rest))]

    smaller = xt.minimum(a, b)
    (fraction,) = _from_far_end(step, 1, xt.where(smaller <= _LARGEST_BETA, 120 + 6 * xt.sqrt(smaller), 0))
    tail = xt.exp(log_beta_term(a, b, x)) / (p * (1 + fraction))
    found = xt.where((x == 0) | (x == 1), xt.floor(x), xt.where(below, tail, 1 - tail))
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)  # where all the probability lies
    found = xt.where(at_zero, xt.ceil(x), xt.where(at_one, xt.floor(x), found))
    defined = (smaller >= 0) & (smaller <= _LARGEST_BETA) & (x >= 0) & (x <= 1) & ~(at_zero & at_one)
    return xt.where(defined, found, math.nan)


def _beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    inside = xt.exp(log_beta_term(a, b, x) - xt.log(x) - xt.log1p(-x))
    return xt.where(x == 0, b * x ** (a - 1), xt.where(x == 1, a * (1 - x) ** (b - 1), inside))


_lower_beta = WithSlopes(_beta_tail, None, None, _beta_density)


def _checked_beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    problem = "Both a and b are past the limit of 1e8: the smaller is {}"
    fix = "Use ndtr, which the distribution approaches."
    rule = Rule("betainc", "ArgumentError", problem, fix, ((-math.inf, _LARGEST_BETA),))
    checked(xt.minimum(a, b), rule, effectful=True)
    return _lower_beta(a, b, x)


def betainc(a: Any, b: Any, x: Any, /) -> Tensor:
    """The probability that a beta variable with these parameters is below `x`. One of them must be at most 1e8."""
    return in_float64("betainc", _checked_beta, a, b, x)
