"""Elementwise functions that are composed of others."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from lowering import dtypes
from xtensor._core.context import as_library
from xtensor._core.tensor import Tensor
from xtensor._ops.primitives import cast
from xtensor._ops.promote import promoted
from xtensor._transforms.jit import fused

__all__ = ["angle", "exp2", "rint", "sinc"]


def angle(z: Any, /, deg: bool = False) -> Tensor:
    """The angle of a complex number from the positive real axis, in radians or degrees."""
    (z,) = promoted("angle", z, lift="f")
    with as_library():
        turned = xt.atan2(z.imag, z.real)
        return turned * (180 / math.pi) if deg else turned


def exp2(x: Any, /) -> Tensor:
    """`2 ** x`, which is exact for a whole `x`."""
    (x,) = promoted("exp2", x, lift="f")
    with as_library():
        return 2.0**x


def rint(x: Any, /) -> Tensor:
    """`round`, with a float result."""
    return xt.round(promoted("rint", x, lift="f")[0])


def sinc(x: Any, /) -> Tensor:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0 and exactly 0 at every other integer."""
    return _sinc(*promoted("sinc", x, lift="f"))


@fused()
def _sinc(given: Tensor) -> Tensor:
    x = cast(given, dtypes.sized(given.dtype.kind, 64).strong)
    whole, square, series = xt.round(x.real), (math.pi * x) ** 2, xt.ones_like(x)
    for n in range(18, 0, -2):  # near 0 the quotient's derivatives would cancel
        series = 1 - series * square / (n * (n + 1))
    far = xt.sin(math.pi * (x - whole)) * (1 - 2 * (whole % 2)) / math.pi / x
    return cast(xt.where(abs(x) < 0.25, series, xt.where(xt.isinf(x.real), 0, far)), given._value.type.element)
