"""Modified Bessel functions, scaled so that they do not overflow."""

from __future__ import annotations

import functools
import math
from typing import Any

import xtensor as xt
from xtensor._core.tensor import Tensor
from xtensor.special._wide import in_float64, polynomial

_FAR = 19  # from here the asymptotic series is accurate to float64
_TERMS = 36


def _scaled_bessel(x: Tensor, order: int) -> Tensor:
    rising = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    falling = [
        math.prod((2 * n - 1) ** 2 - 4 * order for n in range(1, k + 1)) / (math.factorial(k) * 8**k)
        for k in range(_TERMS)
    ]
    size = abs(x)
    near = polynomial(x * x / 4, rising) * xt.exp(-size)
    far = polynomial(1 / size, falling) / xt.sqrt(size) / math.sqrt(2 * math.pi)
    return xt.where(size < _FAR, near * (x / 2), far * xt.sign(x)) if order else xt.where(size < _FAR, near, far)


# These are made once, since a formula is part of the key of its compiled program.
_OF_ORDER = [functools.partial(_scaled_bessel, order=order) for order in (0, 1)]


def i0e(x: Any, /) -> Tensor:
    """The modified Bessel function of order 0, times `exp(-abs(x))`."""
    return in_float64("i0e", _OF_ORDER[0], x)


def i1e(x: Any, /) -> Tensor:
    """The modified Bessel function of order 1, times `exp(-abs(x))`."""
    return in_float64("i1e", _OF_ORDER[1], x)
