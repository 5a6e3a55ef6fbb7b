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
_FLOAT64_ERROR = 2.0**-48  # a bound on the relative error of a float64 result
_TWO_OVER_ROOT_PI = decimal.Decimal("1.128379167095512573896158903121545171688")


def _erf(x: decimal.Decimal) -> decimal.Decimal:
    total = decimal.Decimal(0)
    for n in range(150):
        power = 2 * n + 1
        total += (-1) ** n * x**power / (math.factorial(n) * power)
    return _TWO_OVER_ROOT_PI * total


# For the other functions, the long double is precise enough.
_IN_DECIMAL = {
    "erf": _erf,
    "logistic": lambda x: 1 / (1 + (-x).exp()),
    "log1p": lambda x: (1 + x).ln(),
}


def correctly_rounded(name: str, evaluate: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Rounds a float64 result, and computes again more precisely wherever the rounding could go either way.

    `evaluate` works in float64 for a narrow operand, and in the long double for a float64 operand.
    """
    dtype = dtypes.BY_NUMPY[x.dtype]
    near = evaluate(x.ravel())
    result = cast(near * (1 - _FLOAT64_ERROR), dtype)
    doubtful = (result != cast(near * (1 + _FLOAT64_ERROR), dtype)) & ~np.isnan(near)
    hard = x.ravel()[doubtful].astype(np.float64)
    with decimal.localcontext(prec=60):
        exact = _IN_DECIMAL.get(name)
        precise = [odd_float64(exact(decimal.Decimal(y))) for y in hard] if exact else evaluate(hard)
        result[doubtful] = cast(precise, dtype)
    return result.reshape(x.shape)
