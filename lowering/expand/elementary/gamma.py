"""The logarithm of the gamma function and its derivatives, in float64."""

from __future__ import annotations

import math

from lowering.expand.elementary import coefficients
from lowering.expand.elementary.exponential import LN2_PARTS, log, split_log
from lowering.expand.elementary.floats import INF, NAN, call, horner, multiply_add, negated_where, polynomial, select
from lowering.expand.elementary.powers import repeated_product
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

# B(2), B(4), ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
_ASYMPTOTIC = 8  # from here on, those terms reach full precision
_DIGAMMA_ROOT_PARTS = (1.4616321449683622, 9.549995429965697e-17)


def _from_nearest_integer(x: Term) -> Term:
    return x - call(hlo.round_nearest_even, x)


def _stirling(x: Term) -> Term:
    inverse = 1 / x
    series = horner(inverse * inverse, [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)])
    k, rest = split_log(x)
    high, low = LN2_PARTS[64]
    log_less_one = multiply_add(k, high, -1) + multiply_add(k, low, rest)
    return multiply_add(x - 0.5, log_less_one, multiply_add(series, inverse, 0.4189385332046727))


def lgamma(x: Term) -> Term:
    size = abs(x)
    small = size < 0.5
    # Both roots are factors, so that the result keeps its digits beside them.
    y = select(small, x + 1, size)
    roots = select(small, x * (x - 1), select(y.eq(1), 0, (y - 1) * (y - 2)))
    low, high = (
        polynomial((y - center) / (y + center), table)
        for center, table in ((1, coefficients.LGAMMA_LOW), (4, coefficients.LGAMMA_HIGH))
    )
    direct = select(y < _ASYMPTOTIC, roots * select(y < 2, low, high), _stirling(y))
    sine = abs(call(hlo.sine, _from_nearest_integer(x) * math.pi))
    logarithm = log(select(small, size, size * sine / math.pi))
    result = select(small, direct - logarithm, select(x < 0, -logarithm - direct, direct))
    return select(size.eq(INF) | ((x < 0) & sine.eq(0)), INF, result)


def _digamma(x: Term) -> Term:
    """For `x >= 1/2`."""
    high, low = _DIGAMMA_ROOT_PARTS
    near = ((x - high) - low) / x * polynomial((x - 2) / (x + 2), coefficients.DIGAMMA)
    inverse = 1 / x
    series = horner(inverse * inverse, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)])
    return select(x < _ASYMPTOTIC, near, call(hlo.log, x) - inverse * multiply_add(series, inverse, 0.5))


def _polygamma_size(x: Term, order: int) -> Term:
    """`order!` times the sum of `(x + n) ** -(order + 1)` over all n: the first terms, then Euler and Maclaurin."""
    terms = _ASYMPTOTIC + 2 + order
    inverse = 1 / (x + terms)
    weights = [b * math.perm(2 * n + order - 1, 2 * n - 1) / math.factorial(2 * n) for n, b in enumerate(_BERNOULLI, 1)]
    rest = multiply_add(multiply_add(horner(inverse * inverse, weights), inverse, 0.5), inverse, 1 / order)
    total = rest * repeated_product(inverse, order)
    for n in reversed(range(terms)):
        total = total + repeated_product(1 / (x + n), order + 1)
    return total * float(math.factorial(order))


def _cotangent_derivative(x: Term, order: int) -> Term:
    """The derivative of this `order` of `pi * cot(pi * x)`, which is a polynomial in the cotangent."""
    offset = _from_nearest_integer(x)
    steep = abs(offset) < 0.25
    tangent = call(hlo.tan, select(steep, offset, x.like(0.5).copysign(offset) - offset) * math.pi)
    weights = [0, 1]
    for _ in range(order):
        slope = [n * weight for n, weight in enumerate(weights)][1:]
        weights = [-(p + q) for p, q in zip([*slope, 0, 0], [0, 0, *slope])]
    cotangent = select(steep, 1 / tangent, tangent)
    if order == 0:
        return cotangent * math.pi
    # An odd order has only even powers of the cotangent, and an even order has only odd powers.
    is_odd = order % 2 == 1
    nonzero = weights[0::2] if is_odd else weights[1::2]
    total = horner(cotangent * cotangent, [float(weight) for weight in nonzero])
    if not is_odd:
        total = total * cotangent
    return total * math.pi ** (order + 1)


def polygamma(x: Term, order: int) -> Term:
    """The derivative of `lgamma` of order `order + 1`."""
    reflected = x < 0.5
    y = select(reflected, 1 - x, x)
    if order == 0:
        direct = _digamma(y)
    else:
        direct = negated_where(reflected, _polygamma_size(y, order)) if order % 2 else -_polygamma_size(y, order)
    pole = _from_nearest_integer(x).eq(0)
    # Beside a pole, an even order has opposite signs. Zero alone says from which side it is met.
    at_pole = x.like(INF) if order % 2 else select(x.eq(0), -1 / x, NAN)
    return select(reflected, select(pole, at_pole, direct - _cotangent_derivative(x, order)), direct)
