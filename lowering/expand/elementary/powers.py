"""Powers. Small whole exponents multiply, in the same order whether they are literals or arrive at run time."""

from __future__ import annotations

from lowering import dtypes
from lowering.expand.elementary import complex_arithmetic, complex_functions
from lowering.expand.elementary.complex_arithmetic import Pair, select_pair
from lowering.expand.elementary.exponential import log
from lowering.expand.elementary.floats import INF, NAN, call, negated_where, select, two_sum
from lowering.expand.elementary.trigonometric import from_math_library
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

# The exponents that multiply. Each product adds a rounding, which only a wider type can absorb.
_WIDENED_EXPONENTS = (-63, 63)
_FLOAT64_EXPONENTS = (-2, 4)


def _times(x: Term, y: Term) -> Term:
    if x.dtype.kind != "c":
        return x * y
    return x.builder.complex(*complex_arithmetic.multiply(x.real, x.imag, y.real, y.imag))


def _inverse(x: Term) -> Term:
    if x.dtype.kind != "c":
        return 1 / x
    return x.builder.complex(*complex_arithmetic.divide(x.real.like(1), x.real.like(0), x.real, x.imag))


def repeated_product(x: Term, count: int) -> Term:
    """`x ** count` by squaring."""
    base = _inverse(x) if count < 0 else x
    total = None
    for place in range(abs(count).bit_length()):
        if place > 0:
            base = _times(base, base)
        if abs(count) >> place & 1:
            total = base if total is None else _times(total, base)
    return x.like(1) if total is None else total


def _product_at_run_time(x: Term, y: Term, limits: tuple[int, int]) -> tuple[Term, Term]:
    """Where the real `y` is whole and within `limits`, and what `repeated_product` gives there."""
    count = y.clamp(*limits).to(dtypes.int32)
    size = abs(count)
    base = select(count < 0, _inverse(x), x)
    total = x.like(1)
    for place in range(limits[1].bit_length()):
        base = _times(base, base) if place else base
        product = _times(total, base) if place else base
        if place and x.dtype.kind == "c":  # a product with 1 + 0j changes infinities and zeros
            product = select((size & ((1 << place) - 1)).eq(0), base, product)
        total = select((size & (1 << place)).ne(0), product, total)
    return count.to(y.dtype).eq(y), total


def _whole_literal(y: Term, limits: tuple[int, int]) -> int | None:
    value = y.literal
    if value is None or value.imag or not limits[0] <= value.real <= limits[1] or value.real % 1:
        return None
    return int(value.real)


def integer_power(x: Term, y: Term) -> Term:
    b = x.builder
    if y.literal is not None and y.literal >= 0:
        return repeated_product(x, y.literal)

    def step(total: Term, base: Term, count: Term) -> list[Term]:
        return [select((count & 1).ne(0), total * base, total), base * base, count >> 1]

    def unfinished(total: Term, base: Term, count: Term) -> Term:
        return count.reduce(hlo.maximum, 0, range(count.ndim)) > 0

    # Of a negative exponent only the parity counts, since every base but 1 and -1 then gives 0.
    negative = y < 0
    total = b.loop([x.like(1), x, select(negative, y & 1, y)], unfinished, step)[0]
    return total if x.dtype.kind == "u" else select(negative & x.ne(1) & x.ne(-1), 0, total)


def _root(x: Term) -> Term:
    """`x ** 0.5`, which differs from the square root at -0 and minus infinity."""
    return select(x.eq(-INF), INF, abs(call(hlo.sqrt, x)))


def real_power(x: Term, y: Term) -> Term:
    limits = _FLOAT64_EXPONENTS if x.dtype is dtypes.float64 else _WIDENED_EXPONENTS
    count = _whole_literal(y, limits)
    if count is not None:
        # One rounding gives the same bits in either width.
        narrow = -1 <= count <= 2 or x.builder.allowed.approx
        return repeated_product(x if narrow else x.to(dtypes.float64), count).to(x.dtype)
    if y.literal == 0.5:
        return _root(x)
    general = from_math_library(hlo.power, x, y)
    if y.literal is not None or x.builder.allowed.approx:
        return general
    whole, product = _product_at_run_time(x.to(dtypes.float64), y, limits)
    return select(whole, product.to(x.dtype), select(y.eq(0.5), _root(x), general))


def _polar_power(x: Term, y: Term) -> Pair:
    log_length, angle = complex_functions.log(x.real, x.imag)
    turned = complex_arithmetic.multiply(log_length, angle, y.real, y.imag)
    scaled = log_length * y.real, angle * y.real
    result = complex_functions.exp(*select_pair(y.imag.eq(0) & ~log_length.is_finite(), scaled, turned))
    at_zero = select(y.real > 0, 0, angle.like(NAN))
    return select_pair(x.real.eq(0) & x.imag.eq(0), (at_zero, at_zero), result)


def complex_power(x: Term, y: Term) -> Term:
    """The operands are complex128."""
    count = _whole_literal(y, _WIDENED_EXPONENTS)
    if count is not None:
        return repeated_product(x, count)
    general = x.builder.complex(*_polar_power(x, y))
    if y.literal is not None:
        return general
    whole, product = _product_at_run_time(x, y.real, _WIDENED_EXPONENTS)
    return select(whole & y.imag.eq(0), product, general)


def real_power_term(factor: Term, x: Term, y: Term, lowered_by: int) -> Term:
    """`factor * x ** (y - lowered_by)` in float64, with neither the exponent rounded nor the power out of range."""
    exponent, lost = two_sum(y, y.like(-lowered_by))
    logarithm = log(abs(x))
    halved = abs(exponent * logarithm) > 700
    power = real_power(abs(x), select(halved, exponent * 0.5, exponent))
    correction = lost * logarithm
    term = factor * power * select(halved, power, 1) * select(abs(correction) < 0.5, correction + 1, 1)
    whole = call(hlo.floor, y).eq(y)
    odd = (y - 2 * call(hlo.floor, y * 0.5)).eq(1 - lowered_by % 2)
    is_undefined = (x < 0) & (x > -INF) & ~whole
    is_negative = x.sign_bit() & whole & odd
    signed = select(is_undefined, NAN, negated_where(is_negative, term))
    return select(factor.eq(0), 0, signed)


def complex_power_term(factor: Term, x: Term, y: Term, lowered_by: int) -> Term:
    term = _times(factor, complex_power(x, x.builder.complex(y.real - lowered_by, y.imag)))
    return select(factor.real.eq(0) & factor.imag.eq(0), 0, term)
