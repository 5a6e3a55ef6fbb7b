"""Complex numbers as pairs of float64 terms: products, quotients, roots and directions."""

from __future__ import annotations

from lowering.expand.elementary.floats import INF, NAN, call, select
from lowering.expand.elementary.roots import scaled_hypot
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

Pair = tuple[Term, Term]


def select_pair(condition: Term, if_true: tuple[Term | float, Term | float], if_false: Pair) -> Pair:
    return select(condition, if_true[0], if_false[0]), select(condition, if_true[1], if_false[1])


def multiply(a: Term, b: Term, c: Term, d: Term) -> Pair:
    return a * c - b * d, a * d + b * c


def _moderated(x: Term, y: Term) -> tuple[Term, Term, Term]:
    """The number as a pair that is far from both ends of the range, times a real factor that may be infinite."""
    larger = abs(x).maximum(abs(y))
    scale = select(larger > 2.0**1020, 0.25, select(larger < 2.0**-960, x.like(2.0**110), 1))
    infinite = x.is_inf() | y.is_inf()
    x, y = (select(infinite, part.is_inf().to(part.dtype).copysign(part), part * scale) for part in (x, y))
    return x, y, select(infinite, INF, 1 / scale)


def divide(a: Term, b: Term, c: Term, d: Term) -> Pair:
    """Smith's method, with C99's infinities. A real divisor divides each part, which keeps the signs of zeros."""
    by_real = a / c, b / c
    is_real = d.eq(0)
    a, b, above = _moderated(a, b)
    c, d, below = _moderated(c, d)
    steep = abs(c) < abs(d)
    larger, smaller = select_pair(steep, (d, c), (c, d))
    first, second = select_pair(steep, (b, a), (a, b))
    ratio = smaller / larger
    divisor = larger + smaller * ratio
    factor = above / below
    real = (first + second * ratio) / divisor
    imag = select(steep, first * ratio - second, second - first * ratio) / divisor
    return select_pair(is_real, by_real, (real * factor, imag * factor))


def sqrt(x: Term, y: Term) -> Pair:
    length, scale = scaled_hypot(x, y)
    larger = call(hlo.sqrt, (abs(x) * scale + length) * 0.5) / call(hlo.sqrt, scale)
    smaller = select(larger.eq(0), 0, abs(y) / (larger + larger))
    real, imag = select_pair(x < 0, (smaller, larger), (larger, smaller))
    return select_pair(y.is_inf(), (INF, y), (real, imag.copysign(y)))


def direction(x: Term, y: Term) -> Pair:
    """`z / abs(z)`, or 0 at 0. A number with one infinite part points along that axis."""
    length, scale = scaled_hypot(x, y)
    real, imag = (select(part.is_inf(), part.like(1).copysign(part), part * scale / length) for part in (x, y))
    undefined = x.is_nan() | y.is_nan() | (x.is_inf() & y.is_inf())
    return select_pair(undefined, (NAN, NAN), select_pair(length.eq(0), (0, 0), (real, imag)))
