"""Logarithms of the gamma and beta functions, and of densities, in forms where large terms do not cancel."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from xtensor._core.tensor import Tensor
from xtensor._ops.special import polygamma_op
from xtensor.special._wide import in_float64, polynomial

LARGE = 10  # from here Stirling's series is accurate to float64
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400]
_LOG_TWO_PI = 1.8378770664093456


def gammaln(x: Any, /) -> Tensor:
    """SciPy's name for `xt.lgamma`."""
    return xt.lgamma(x)


def digamma(x: Any, /) -> Tensor:
    """The derivative of `gammaln`."""
    return polygamma_op(x, order=0)


def _stirling_rest(x: Tensor) -> Tensor:
    """What `lgamma(x)` has over `(x - 1/2) log(x) - x + log(2 pi) / 2`."""
    return polynomial(1 / (x * x), _STIRLING) / x


def log_deficit(excess: Tensor, ratio: Tensor) -> Tensor:
    """`excess - log(ratio)`, where `ratio` is `1 + excess`."""
    s = excess / (2 + excess)
    near = s * excess - 2 * s**3 * polynomial(s * s, [1 / (2 * n + 3) for n in range(17)])
    return xt.where((excess > -0.5) & (excess < 1), near, excess - xt.log(ratio))


def log_factorial(a: Tensor) -> Tensor:
    """`lgamma(1 + a)`, corrected for the rounding of `1 + a`."""
    return xt.lgamma(1 + a) + digamma(1 + a) * (a - ((1 + a) - 1))


def log_poisson(count: Tensor, rate: Tensor) -> Tensor:
    """The logarithm of `rate**count * exp(-rate) / gamma(count + 1)`."""
    large = (
        -count * log_deficit((rate - count) / count, rate / count)
        - _stirling_rest(count)
        - (_LOG_TWO_PI + xt.log(count)) / 2
    )
    return xt.where(count < LARGE, count * xt.log(rate) - rate - log_factorial(count), large)


def _log_beta(x: Tensor, y: Tensor) -> Tensor:
    a, b = xt.where(x < y, x, y), xt.where(x < y, y, x)
    rest, growth = _stirling_rest(b) - _stirling_rest(a + b), xt.log1p(a / b)
    one_large = xt.lgamma(a) + rest + (a - (b - 0.5) * growth) - a * xt.log(a + b)
    both_large = (_LOG_TWO_PI - xt.log(b)) / 2 - (a - 0.5) * xt.log1p(b / a) - b * growth + (_stirling_rest(a) + rest)
    plain = xt.lgamma(a) + xt.lgamma(b) - xt.lgamma(a + b)
    found = xt.where((b < LARGE) | (a + b < LARGE), plain, xt.where(a < LARGE, one_large, both_large))
    return xt.where((b == math.inf) & (a > 0), -math.inf, found)


def betaln(a: Any, b: Any, /) -> Tensor:
    """The logarithm of the beta function's absolute value."""
    return in_float64("betaln", _log_beta, a, b)


def log_beta_term(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The logarithm of `x**a * (1 - x)**b / beta(a, b)`."""
    total = a + b
    surplus = xt.fma(x, b, -a * (1 - x))
    deficits = a * log_deficit(surplus / a, x * total / a) + b * log_deficit(-surplus / b, (1 - x) * total / b)
    rests = _stirling_rest(total) - _stirling_rest(a) - _stirling_rest(b)
    large = (xt.log(a / total * b) - _LOG_TWO_PI) / 2 + rests - deficits
    return xt.where((a < LARGE) | (b < LARGE), a * xt.log(x) + b * xt.log1p(-x) - _log_beta(a, b), large)
