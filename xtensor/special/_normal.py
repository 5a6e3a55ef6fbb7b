"""The normal distribution and the error function, right far into the tails."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from xtensor._core.tensor import Tensor
from xtensor._ops.special import erf_inv_op, erfc_op, gaussian_op
from xtensor.special._wide import WithSlopes, in_float64, polynomial

_ROOT_HALF = 0.7071067811865476, -4.833646656726457e-17  # the nearest float64, and its rounding error
_ROOT_TWO_PI, _LOG_ROOT_TWO_PI = 2.5066282746310007, 0.9189385332046728
_FAR = 20  # from here the tail's asymptotic series is accurate to float64
_TAIL_SERIES = [(-1) ** n * float(math.prod(range(1, 2 * n, 2))) for n in range(11)]


def erfc(x: Any, /) -> Tensor:
    """`1 - erf(x)`, without cancellation."""
    return erfc_op(x)


def erfinv(x: Any, /) -> Tensor:
    """The inverse of `erf`."""
    return erf_inv_op(x)


def _scaled(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x / sqrt(2)`, and the factor by which its rounding has changed `exp(-x**2 / 2)`."""
    x = xt.clip(x, -40, 40)
    t = x * _ROOT_HALF[0]
    return t, 1 - 2 * t * (xt.fma(x, _ROOT_HALF[0], -t) + x * _ROOT_HALF[1])


def _density(x: Tensor) -> Tensor:
    t, correction = _scaled(x)
    return gaussian_op(t) * (correction / _ROOT_TWO_PI)


def _lower_tail(x: Tensor) -> Tensor:
    t, correction = _scaled(x)
    return erfc_op(-t) * xt.where(x < 0, correction / 2, 0.5)


def _far_ratio(x: Tensor) -> Tensor:
    """The lower tail over the density."""
    return polynomial(1 / (x * x), _TAIL_SERIES) / -x


def _log_lower_tail(x: Tensor) -> Tensor:
    smaller = _lower_tail(-abs(x))
    far = xt.log(_far_ratio(x)) - _LOG_ROOT_TWO_PI - x / 2 * x
    return xt.where(x > 0, xt.log1p(-smaller), xt.where(x < -_FAR, far, xt.log(smaller)))


def _hazard(x: Tensor) -> Tensor:
    return xt.where(x < -_FAR, 1 / _far_ratio(x), _normal_density(x) / _ndtr(x))


def _quantile(p: Tensor) -> Tensor:
    smaller = xt.minimum(p, 1 - p)
    wanted = xt.log(smaller)

    def improved(x: Tensor, _: None) -> tuple[Tensor, None]:
        return x - (_log_lower_tail(x) - wanted) / _hazard(x), None

    # Newton's method, from the start of the tail's asymptotic form.
    start = -xt.sqrt(xt.maximum(-2 * wanted - xt.log(-4 * math.pi * wanted), 0.5))
    tail = xt.where(smaller == 0, -math.inf, xt.scan(improved, start, None, length=5)[0])
    return xt.where(smaller >= 0.25, erf_inv_op(2 * p - 1) / _ROOT_HALF[0], xt.where(p < 0.5, tail, -tail))


_normal_density: WithSlopes = WithSlopes(_density, lambda x: -xt.clip(x, -40, 40) * _normal_density(x))
_ndtr = WithSlopes(_lower_tail, _normal_density)
_log_ndtr = WithSlopes(_log_lower_tail, _hazard)
_ndtri: WithSlopes = WithSlopes(_quantile, lambda p: 1 / _normal_density(_ndtri(p)))


def ndtr(x: Any, /) -> Tensor:
    """The probability that a standard normal number is below `x`."""
    return in_float64("ndtr", _ndtr, x)


def log_ndtr(x: Any, /) -> Tensor:
    """The logarithm of `ndtr`, finite where that underflows."""
    return in_float64("log_ndtr", _log_ndtr, x)


def ndtri(p: Any, /) -> Tensor:
    """The inverse of `ndtr`."""
    return in_float64("ndtri", _ndtri, p)
