"""The functions that reproducible mode rounds correctly, for float32 and narrower."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable

import numpy as np

from lowering import dtypes
from xtensor._reference.casts import cast, odd_float64

FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "rsqrt", "logistic"),
)
_DOUBT = 2.0**-48  # of a float64 result
_TWO_OVER_ROOT_PI = decimal.Decimal("1.128379167095512573896158903121545171688")


def _erf(x: decimal.Decimal) -> decimal.Decimal:
    return _TWO_OVER_ROOT_PI * sum((-1) ** n * x ** (2 * n + 1) / (math.factorial(n) * (2 * n + 1)) for n in range(150))


# The long double serves the others.
_IN_DECIMAL = {"erf": _erf, "logistic": lambda x: 1 / (1 + (-x).exp()), "log1p": lambda x: (1 + x).ln()}


def correctly_rounded(name: str, evaluate: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """`evaluate` works in float64 for a narrow operand, and in the long double for float64."""
    dtype, near = dtypes.BY_NUMPY[x.dtype], evaluate(x.ravel())
    result = cast(near * (1 - _DOUBT), dtype)
    doubtful = (result != cast(near * (1 + _DOUBT), dtype)) & ~np.isnan(near)
    hard = x.ravel()[doubtful].astype(np.float64)
    with decimal.localcontext(prec=60):
        exact = _IN_DECIMAL.get(name)
        precise = [odd_float64(exact(decimal.Decimal(y))) for y in hard] if exact else evaluate(hard)
        result[doubtful] = cast(precise, dtype)
    return result.reshape(x.shape)
