"""Real circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.expand.elementary import coefficients, portable
from lowering.expand.elementary.exponential import half_expm1, log1p
from lowering.expand.elementary.floats import LN2, NAN, call, multiply_add, negated_where, polynomial, select
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term
from lowering.stablehlo.ops import HloOp

_HUGE = 2.0**28  # 1 is lost beside the square of this
_HALF_PI_PARTS = {32: (1.5707963705062866, -4.371139000186243e-8), 64: (math.pi / 2, 6.123233995736766e-17)}


def from_math_library(op: HloOp, *operands: Term) -> Term:
    """libdevice's float32 `tan`, `atan2` and `pow` divide approximately, and use up most of the error bound."""
    b = operands[0].builder
    dtype = operands[0].dtype
    wide = dtypes.float64 if b.reproducible or (b.backend == "cuda" and not b.allowed.approx) else dtype
    return call(op, *(x.to(wide) for x in operands)).to(dtype)


def _library_reduces_poorly(x: Term) -> bool:
    """XLA's CPU backend calls glibc, which keeps only 93 bits when it reduces a huge float64 angle. Beside a multiple
    of pi/2 that leaves about 35 right bits, which is enough for a narrower result alone. Reproducible mode replaces
    the library in a later pass."""
    b = x.builder
    if b.backend != "cpu" or b.reproducible or b.allowed.approx:
        return False
    return b.result.dtype.component is dtypes.float64


def sin(x: Term) -> Term:
    return portable.sin(x) if _library_reduces_poorly(x) else call(hlo.sine, x)


def cos(x: Term) -> Term:
    return portable.cos(x) if _library_reduces_poorly(x) else call(hlo.cosine, x)


def tan(x: Term) -> Term:
    return portable.tan(x) if _library_reduces_poorly(x) else from_math_library(hlo.tan, x)


def atan2(y: Term, x: Term) -> Term:
    return from_math_library(hlo.atan2, y, x)


def atan(x: Term) -> Term:
    return atan2(x, x.like(1))


def _reduced_asin(x: Term) -> tuple[Term, Term]:
    """Where `|x| <= 1/2`; and `asin(|x|)` there, or `acos(|x|) / 2` elsewhere."""
    size = abs(x)
    near = size <= 0.5
    square = select(near, x * x, (1 - size) * 0.5)
    root = select(near, size, call(hlo.sqrt, square))
    return near, multiply_add(root, square * polynomial(square, coefficients.ASIN), root)


def _from_half_pi(x: Term) -> Term:
    high, low = _HALF_PI_PARTS[x.dtype.bits]
    return high - (x - low)


def asin(x: Term) -> Term:
    near, angle = _reduced_asin(x)
    return select(near, angle, _from_half_pi(angle + angle)).copysign(x)


def acos(x: Term) -> Term:
    near, angle = _reduced_asin(x)
    far = select(x < 0, _from_half_pi(angle), angle)
    return select(near, _from_half_pi(angle.copysign(x)), far + far)


def sinh(x: Term) -> Term:
    half = half_expm1(abs(x))
    bounded = half.minimum(_HUGE)
    return select(abs(x) < 1 / _HUGE, x, negated_where(x < 0, half + bounded / (bounded + bounded + 1)))


def cosh(x: Term) -> Term:
    half = half_expm1(abs(x)) + 0.5
    return half + 0.25 / half


def tanh(x: Term) -> Term:
    size = abs(x)
    square = x * x
    near = x * multiply_add(square, polynomial(square, coefficients.TANH), 1)
    with x.builder.permitting(contract=True):
        far = 1 - 2 / (call(hlo.exponential, size + size) + 1)
    return select(size < 0.625, near, negated_where(x < 0, far))


def sech_squared(x: Term) -> Term:
    small = call(hlo.exponential, -abs(x))
    sech = (small + small) / multiply_add(small, small, 1)
    return sech * sech


def plain_sech_squared(x: Term) -> Term:
    value = call(hlo.tanh, x)
    return (1 - value) * (1 + value)


def _log1p_or_doubled(size: Term, argument: Term) -> Term:
    """`log1p(argument)`, or `log(2 * size)` where `size` is so large that the argument may have overflowed."""
    huge = size > _HUGE
    return log1p(select(huge, size, argument)) + select(huge, LN2 - 1 / size, 0)


def asinh(x: Term) -> Term:
    size = abs(x)
    square = x * x
    return _log1p_or_doubled(size, size + square / (call(hlo.sqrt, square + 1) + 1)).copysign(x)


def acosh(x: Term) -> Term:
    above = x - 1
    return select(x < 1, NAN, _log1p_or_doubled(x, above + call(hlo.sqrt, multiply_add(above, above, above + above))))


def atanh(x: Term) -> Term:
    size = abs(x)
    twice = size + size
    is_outside = size > 1
    magnitude = log1p(multiply_add(twice, size / (1 - size), twice)) * 0.5
    return select(is_outside, NAN, magnitude.copysign(x))
