"""The float64 functions that other modes take from a backend's library, built from exact ops alone.

Each polynomial is the start of a Taylor series. Changing any step changes the bits of reproducible mode.
"""

from __future__ import annotations

import math

from lowering.expand.elementary.angles import HALF_PI, quarter_turns
from lowering.expand.elementary.error_function import erfc
from lowering.expand.elementary.exponential import LN2_PARTS, reduce_exponential
from lowering.expand.elementary.floats import (
    INF,
    NAN,
    call,
    horner,
    negated_where,
    select,
    split_exponent,
    times_power_of_two,
    two_product,
    two_sum,
)
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

_ATANH = [2 / (2 * n + 3) for n in range(12)]
_ATAN = [(-1) ** (n + 1) / (2 * n + 3) for n in range(23)]
_SINE = [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in range(8)]
_COSINE = [(-1) ** n / math.factorial(2 * n + 4) for n in range(8)]
_ERF = [(-1) ** n * 1.1283791670955126 / (math.factorial(n) * (2 * n + 1)) for n in range(1, 19)]
# Constants in two parts.
_ATAN_OF_HALF = 0.4636476090008061, 2.2698777452961687e-17
_TWO_THIRDS = 0.6666666666666666, 3.700743415417188e-17


def exp(x: Term, tail: Term | None = None) -> Term:
    """`tail` is as small as a rounding error of `x`."""
    p, k = reduce_exponential(x.clamp(-760, 720))
    return times_power_of_two((p if tail is None else p + tail * (p + 1)) + 1, k)


def _logarithm_or_special(x: Term, ordinary: Term) -> Term:
    return select(x > 0, select(x < INF, ordinary, x), select(x.eq(0), -INF, x.like(NAN)))


def log(x: Term) -> Term:
    """`log(1 + f)` is `2 * atanh(s)`, with `s = f / (2 + f)`, and `2 * s` is `f - s * f`."""
    m, exponent = split_exponent(x, math.sqrt(0.5))
    f = m - 1
    k = exponent.to(x.dtype)
    high, low = LN2_PARTS[64]
    s = f / (m + 1)
    square = s * s
    leading = k * high
    correction = s * (f - square * horner(square, _ATANH[:10])) - k * low
    return _logarithm_or_special(x, leading + (f - correction))


def _long_log(x: Term) -> tuple[Term, Term]:
    """In two parts, with 64 right bits, for a positive finite `x`."""
    m, exponent = split_exponent(x, math.sqrt(0.5))
    k = exponent.to(x.dtype)
    divisor, divisor_tail = two_sum(m, m.like(1))
    s = (m - 1) / divisor
    product, lost = two_product(s, divisor)
    s_tail = ((((m - 1) - product) - lost) - s * divisor_tail) / divisor
    square, square_tail = two_product(s, s)
    cube, cube_tail = two_product(square, s)
    cubic, cubic_tail = two_product(cube, cube.like(_TWO_THIRDS[0]))
    rest = cubic_tail + (cube_tail + square_tail * s) * _TWO_THIRDS[0] + cube * _TWO_THIRDS[1]
    rest = rest + (s_tail + s_tail) / (1 - square) + k * LN2_PARTS[64][1]
    series, first = two_sum(s + s, cubic)
    total, second = two_sum(k * LN2_PARTS[64][0], series)
    return two_sum(total, (rest + first + second) + cube * square * horner(square, _ATANH[1:]))


def power(x: Term, y: Term) -> Term:
    size = abs(x)
    bounded = y.clamp(-(2.0**70), 2.0**70)
    head, tail = _long_log(size)
    product, lost = two_product(head, bounded)
    ordinary = exp(product, select(abs(product) < 800, lost + tail * bounded, 0))
    is_extreme = size.eq(0) | size.eq(INF)
    grows = (size > 1) ^ (y < 0)
    result = select(is_extreme, select(grows, INF, x.like(0)), ordinary)
    whole = call(hlo.floor, bounded).eq(bounded)
    result = negated_where(x.sign_bit() & whole & call(hlo.floor, bounded * 0.5).ne(bounded * 0.5), result)
    undefined = x.is_nan() | y.is_nan() | ((x < 0) & (x > -INF) & ~whole)
    return select(x.eq(1) | y.eq(0), 1, select(undefined, NAN, result))


def _sine_and_cosine(x: Term) -> tuple[Term, Term]:
    turns, r, tail = quarter_turns(abs(x))
    square = r * r
    sine = r + (r * square * horner(square, _SINE) + tail * (1 - square * 0.5))
    cosine = 1 - (square * 0.5 - (square * square * horner(square, _COSINE) - tail * r))
    odd = (turns & 1).ne(0)
    sine, cosine = select(odd, cosine, sine), select(odd, sine, cosine)
    sine = negated_where((turns & 2).ne(0) ^ x.sign_bit(), sine)
    cosine = negated_where(((turns + 1) & 2).ne(0), cosine)
    return sine, cosine


def sin(x: Term) -> Term:
    return _sine_and_cosine(x)[0]


def cos(x: Term) -> Term:
    return _sine_and_cosine(x)[1]


def tan(x: Term) -> Term:
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine


def atan2(y: Term, x: Term) -> Term:
    """The angle in the first octant is taken from the nearest of 0, `atan(1/2)` and `pi/4`."""
    smaller = abs(x).minimum(abs(y))
    larger = abs(x).maximum(abs(y))
    t = select(smaller.eq(0), 0, select(smaller.eq(INF), 1, smaller / larger))

    def by_part(at_half: float, at_one: float) -> Term:
        return select(t < 7 / 16, 0, select(t < 11 / 16, at_half, t.like(at_one)))

    center = by_part(0.5, 1)
    u = (t - center) / (t * center + 1)
    high, low = (by_part(at_half, quarter / 2) for at_half, quarter in zip(_ATAN_OF_HALF, HALF_PI))
    angle = high + (u + (low + u * (u * u) * horner(u * u, _ATAN)))
    steep = abs(y) > abs(x)
    angle = negated_where(steep ^ x.sign_bit(), angle)
    quarters = select(steep, 1, select(x.sign_bit(), 2, t.like(0)))
    return (quarters * HALF_PI[0] + (angle + quarters * HALF_PI[1])).copysign(y)


def erf(x: Term) -> Term:
    near = x + x * horner(x * x, [0.1283791670955126, *_ERF])
    return select(abs(x) < 1, near, negated_where(x < 0, 1 - erfc(abs(x))))
