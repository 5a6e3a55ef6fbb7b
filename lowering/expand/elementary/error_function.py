"""The error function, its complement, its inverse and its slope."""

from __future__ import annotations

from lowering.expand.elementary import coefficients
from lowering.expand.elementary.exponential import decay
from lowering.expand.elementary.floats import INF, call, multiply_add, negated_where, polynomial, select
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

_PAST_UNDERFLOW = {32: 10.25, 64: 27.5}  # exp(-x**2) is zero here


def erf(x: Term) -> Term:
    if x.dtype.bits == 64:
        return call(hlo.erf, x)
    size = abs(x)
    near = multiply_add(x, polynomial(x * x, coefficients.ERF_NEAR), x)
    with x.builder.permitting(contract=True):
        far = 1 - call(hlo.exponential, polynomial(size.minimum(4), coefficients.ERF_FAR))
    return select(size < 1, near, negated_where(x < 0, far))


def _rough_gaussian(size: Term) -> tuple[Term, Term]:
    """`exp(-size**2)` as `value * (1 + correction)`. The exponential magnifies the rounding of the square."""
    square = size * size
    cleared = 12 if size.dtype.bits == 32 else 27  # low bits, so that the head's square is exact
    head = (size.to_bits() & -(1 << cleared)).bitcast(size.dtype)
    return decay(-square), multiply_add(head - size, head + size, multiply_add(-head, head, square))


def _bounded_size(x: Term) -> Term:
    return abs(x).minimum(_PAST_UNDERFLOW[x.dtype.bits])


def gaussian(x: Term) -> Term:
    value, correction = _rough_gaussian(_bounded_size(x))
    return multiply_add(value, correction, value)


def plain_gaussian(x: Term) -> Term:
    return call(hlo.exponential, -(x * x))


def erfc(x: Term) -> Term:
    size = _bounded_size(x)
    t = size / (size + 3)
    value, correction = _rough_gaussian(size)
    with x.builder.permitting(contract=True):
        excess = t * polynomial(t - 0.5, coefficients.ERFC)
        excess = excess + (excess * correction + correction)
        tail = (value * excess + value) / (size + size + 1)
    return select(x < 0, 2 - tail, tail)


def erf_inv(x: Term) -> Term:
    w = -call(hlo.log, (1 - x) * (1 + x))
    far = polynomial(call(hlo.sqrt, w) - (3 if x.dtype.bits == 32 else 4), coefficients.ERF_INV_FAR)
    return x * select(w < 4, polynomial(w, coefficients.ERF_INV_NEAR), select(w.eq(INF), INF, far))
