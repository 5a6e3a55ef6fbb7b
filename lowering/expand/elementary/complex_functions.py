"""Complex elementary functions on pairs of float64 terms, with the special values and branch cuts of C99.

The inverse functions and `tanh` follow Kahan's "Branch Cuts for Complex Elementary Functions".
"""

from __future__ import annotations

import math
from collections.abc import Callable

from lowering.expand.elementary import exponential, trigonometric
from lowering.expand.elementary.complex_arithmetic import Pair, divide, multiply, select_pair, sqrt
from lowering.expand.elementary.floats import INF, LN2, NAN, negated_where, power_of_two, select
from lowering.expand.elementary.roots import scaled_hypot
from lowering.expand.elementary.trigonometric import atan2
from lowering.stablehlo.builder import Term

_HUGE = 2.0**500  # squares below this are finite


def _exp_times(x: Term, factors: Pair, halved: bool = False) -> Pair:
    """`exp(x)` times each factor, which is finite wherever the product is."""
    p, k = exponential.reduce_exponential(x.clamp(-800, 1500))
    k = k - int(halved)
    first = k.clamp(-1000, 1000)
    second = (k - first).minimum(1000)
    real, imag = (
        factor * power_of_two(first) * (p + 1) * power_of_two(second) * power_of_two(k - first - second)
        for factor in factors
    )
    return real, imag


def exp(x: Term, y: Term) -> Pair:
    real, imag = _exp_times(x, (trigonometric.cos(y), trigonometric.sin(y)))
    lost_angle = x.is_inf() & ~y.is_finite()
    limit = select_pair(x < 0, (0, x.like(0).copysign(y)), (x, x.like(NAN)))
    return select_pair(lost_angle, limit, (real, select(y.eq(0), y, imag)))


def expm1(x: Term, y: Term) -> Pair:
    real, imag = exp(x, y)
    sine = trigonometric.sin(y * 0.5)
    near = exponential.expm1(x) * trigonometric.cos(y) - 2 * sine * sine
    is_zero = x.eq(0) & y.eq(0)
    real = select(abs(x) < 1, near, real - 1)
    return select(is_zero, 0, real), imag


def _hyperbolic_times(x: Term, for_cosh: Term, for_sinh: Term) -> Pair:
    """`cosh(x)` and `sinh(x)`, each times a factor."""
    far = _exp_times(abs(x), (for_cosh, negated_where(x < 0, for_sinh)), halved=True)
    near = trigonometric.cosh(x) * for_cosh, trigonometric.sinh(x) * for_sinh
    return select_pair(abs(x) > 700, far, near)


def cosh(x: Term, y: Term) -> Pair:
    real, imag = _hyperbolic_times(x, trigonometric.cos(y), trigonometric.sin(y))
    is_nan_at_zero_x = real.is_nan() & x.eq(0)
    is_nan_at_zero_y = real.is_nan() & y.eq(0)
    imag = select(is_nan_at_zero_x, 0, select(is_nan_at_zero_y, y, imag))
    return select(x.is_inf() & ~y.is_finite(), INF, real), imag


def sinh(x: Term, y: Term) -> Pair:
    imag, real = _hyperbolic_times(x, trigonometric.sin(y), trigonometric.cos(y))
    has_finite_y = y.is_finite()
    special = select(x.eq(0), x, select(x.is_inf(), INF, real))
    real = select(has_finite_y, real, special)
    return real, select(y.eq(0), y, imag)


def tanh(x: Term, y: Term) -> Pair:
    tangent = trigonometric.tan(y)
    sine = trigonometric.sinh(x)
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * sine * sine
    near = secant_squared * trigonometric.cosh(x) * sine / divisor, tangent / divisor
    one = x.like(1).copysign(x)
    small = exponential.exp(-abs(x))
    far = one, 4 * tangent / secant_squared * small * small
    real, imag = select_pair((abs(x) > 22) & y.is_finite(), far, near)
    is_at_limit = x.is_inf() & ~y.is_finite()
    limit = one, x.like(0).copysign(y)
    real, imag = select_pair(is_at_limit, limit, (real, imag))
    return select(x.eq(0), x, real), select(y.eq(0), y, imag)


def sech_squared(x: Term, y: Term) -> Pair:
    sech = divide(x.like(1), x.like(0), *cosh(x, y))
    return multiply(*sech, *sech)


def _log_length(x: Term, y: Term, log: Callable[[Term], Term] = exponential.log, base: float = math.e) -> Term:
    larger = abs(x).maximum(abs(y))
    smaller = abs(x).minimum(abs(y))
    near_one = exponential.log1p((larger - 1) * (larger + 1) + smaller * smaller) * (0.5 / math.log(base))
    length, scale = scaled_hypot(x, y)
    shift = 600 * LN2 / math.log(base)
    far = log(length) + select(scale < 1, shift, select(scale > 1, x.like(-shift), 0))
    return select((larger > 0.6) & (larger < 1.5), near_one, far)


def log(x: Term, y: Term) -> Pair:
    return _log_length(x, y), atan2(y, x)


def log2(x: Term, y: Term) -> Pair:
    return _log_length(x, y, exponential.log2, 2), atan2(y, x) / LN2


def log10(x: Term, y: Term) -> Pair:
    return _log_length(x, y, exponential.log10, 10), atan2(y, x) * math.log10(math.e)


def log1p(x: Term, y: Term) -> Pair:
    real, imag = log(x + 1, y)
    near = exponential.log1p(x * (x + 2) + y * y) * 0.5
    return select((x > -0.4) & (x < 1) & (abs(y) < 1), near, real), imag


def _inverse_parts(x: Term, y: Term) -> tuple[Term, Term, Term]:
    """The real parts of `asin` and `acos`, and the size of the imaginary part that they share."""
    height = abs(y)
    a, b = sqrt(1 - x, height)
    c, d = sqrt(1 + x, height)
    huge = (abs(x) > _HUGE) | (height > _HUGE)
    of_asin = atan2(x, select(huge, height, a * c + b * d))
    of_acos = atan2(*select_pair(huge, (height, x), (a, c))) * select(huge, 1, x.like(2))
    length, _ = scaled_hypot(x, y)
    size = select(huge, exponential.log(length) + 601 * LN2, trigonometric.asinh(a * d + b * c))
    return select(x.eq(0), x, of_asin), select(x.eq(0), math.pi / 2, of_acos), size


def asin(x: Term, y: Term) -> Pair:
    real, _, size = _inverse_parts(x, y)
    return real, size.copysign(y)


def acos(x: Term, y: Term) -> Pair:
    _, real, size = _inverse_parts(x, y)
    return real, -size.copysign(y)


def acosh(x: Term, y: Term) -> Pair:
    _, angle, size = _inverse_parts(x, y)
    return size, angle.copysign(y)


def atanh(x: Term, y: Term) -> Pair:
    width = abs(x)
    height = abs(y)
    gap = 1 - width
    real = exponential.log1p(4 * width / (gap * gap + y * y)) * 0.25
    real = select(gap.eq(0) & (height < 1 / _HUGE), (LN2 - exponential.log(height)) * 0.5, real)
    imag = atan2(height + height, gap * (1 + width) - y * y) * 0.5
    length, scale = scaled_hypot(x, y)
    far = (
        select(length.eq(INF), 0, width * scale / length / length * scale),
        select(length.is_nan() | y.is_nan(), NAN, y.like(math.pi / 2)),
    )
    real, imag = select_pair((width > _HUGE) | (height > _HUGE), far, (real, imag))
    return select(x.eq(0), x, real.copysign(x)), imag.copysign(y)


def _rotated(function: Callable[[Term, Term], Pair]) -> Callable[[Term, Term], Pair]:
    """`-i f(i z)`, for an odd f that commutes with the conjugate. It comes down to swapping the parts."""

    def rotated(x: Term, y: Term) -> Pair:
        imag, real = function(y, x)
        return real, imag

    return rotated


sin, tan, asinh, atan = map(_rotated, (sinh, tanh, asin, atanh))


def cos(x: Term, y: Term) -> Pair:
    return cosh(-y, x)
