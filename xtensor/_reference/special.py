"""References of the error and gamma functions, which NumPy lacks."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from xtensor._reference.elementary import longer, within_bound
from xtensor._reference.table import Table, widened

reference = Table()

_SHIFT = 24  # the asymptotic series start this far out
_BERNOULLI = [Fraction(b) for b in ("1/6", "-1/30", "1/42", "-1/30", "5/66", "-691/2730", "7/6", "-3617/510")]
_PI = 4 * np.arctan(np.longdouble(1))


def _on_floats(op: str, function: Callable[[float], float]) -> None:
    """Registers a function of Python floats. A float64 result gets twice the bound, for the C library's own error."""

    def tolerance(expected: np.ndarray, x: np.ndarray) -> np.ndarray:
        return within_bound(expected) * (2 if expected.dtype == np.float64 else 1)

    reference(op, tolerance)(lambda x: np.vectorize(function, [np.float64])(widened(x)))


def _erf_inv(x: float) -> float:
    size = abs(x)
    if not size < 1:
        return math.copysign(math.inf, x) if size == 1 else math.nan
    guess = -statistics.NormalDist().inv_cdf((1 - size) / 2) / math.sqrt(2)
    for _ in range(2):  # Newton's steps restore the digits that 1 - size lost
        miss = math.erf(guess) - size if size < 0.5 else (1 - size) - math.erfc(guess)
        guess -= miss * math.exp(guess * guess) * (math.sqrt(math.pi) / 2)
    return math.copysign(guess, x)


_on_floats("erf", math.erf)
_on_floats("erfc", math.erfc)
_on_floats("erf_inv", _erf_inv)
reference("gaussian", within_bound)(lambda x: np.exp(-longer(x) * longer(x)))


def _series(z: np.ndarray, derivative: int) -> np.ndarray:
    """Returns the given `derivative` of the powers of 1 / z in Stirling's series."""
    total = np.zeros_like(z)
    for n, b in enumerate(_BERNOULLI, 1):
        weight = b * math.factorial(2 * n - 2 + derivative) / math.factorial(2 * n)
        coefficient = np.longdouble(weight.numerator) / weight.denominator
        total = total + coefficient * z ** (1 - 2 * n - derivative)
    return (-1) ** derivative * total


def _positive_lgamma(x: np.ndarray) -> np.ndarray:
    z = x + _SHIFT
    stirling = (z - 0.5) * np.log(z) - z + np.log(2 * _PI) / 2 + _series(z, 0)
    shifted_back = stirling - sum(np.log(x + n) for n in range(_SHIFT))
    return np.where((x == 1) | (x == 2), 0, shifted_back)


def _lgamma_tolerance(expected: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The reference's own sum cancels near the roots, and the reflection formula cancels on any device."""
    x = widened(x).astype(np.longdouble)
    own_error = 512 * float(np.finfo(np.longdouble).eps)
    floor = np.where(x < 0, np.maximum(1, _positive_lgamma(1 - x)), 0)
    return within_bound(expected, floor=floor) + own_error


@reference("lgamma", _lgamma_tolerance)
def _lgamma(x: np.ndarray) -> np.ndarray:
    x = widened(x).astype(np.longdouble)
    sine = np.sin(_PI * (x - np.rint(x)))
    reflected = np.log(_PI / abs(sine)) - _positive_lgamma(1 - x)
    result = np.where(x < 0, reflected, _positive_lgamma(abs(x)))
    return np.where(np.isinf(x), np.inf, result)


def _positive_polygamma(x: np.ndarray, order: int) -> np.ndarray:
    z = x + _SHIFT
    sign = (-1) ** (order + 1)
    scale = math.factorial(order)
    leading = sign * scale / order * z**-order if order else np.log(z)
    power = -(order + 1)
    powers = z**power / 2 + sum((x + n) ** power for n in range(_SHIFT))
    return leading + sign * scale * powers + _series(z, order + 1)


def _reflection_terms(x: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two terms whose sum is polygamma at a negative `x`.

    The second term has period 1, so it is computed between 0 and 1.
    """
    offset = x - np.rint(x)
    sign = (-1) ** order
    near = _positive_polygamma(abs(offset), order)
    far = _positive_polygamma(1 - abs(offset), order)
    return sign * _positive_polygamma(1 - x, order), np.where(offset > 0, near - sign * far, far - sign * near)


def _polygamma_tolerance(expected: np.ndarray, x: np.ndarray, order: int) -> np.ndarray:
    x = widened(x).astype(np.longdouble)
    floor = np.where(x < 0, abs(_reflection_terms(x, order)[0]), 0)
    own_error = 64 * float(np.finfo(np.longdouble).eps) if order == 0 else 0.0  # digamma cancels near its root
    return (order + 4) * within_bound(expected, floor=floor) + own_error


@reference("polygamma", _polygamma_tolerance)
def _polygamma(x: np.ndarray, order: int) -> np.ndarray:
    x = widened(x).astype(np.longdouble)
    result = np.where(x < 0, sum(_reflection_terms(x, order)), _positive_polygamma(x, order))
    at_pole = np.inf if order % 2 else np.where(x == 0, -1 / x, np.nan)
    return np.where((x <= 0) & (x - np.rint(x) == 0), at_pole, result)
