"""Real exponentials and logarithms.

On CUDA, XLA calls libdevice for `exp` and `log`, which is within 2 ulp and 1 ulp everywhere. Its CPU versions are
as good, except at the ends of the range.
"""

from __future__ import annotations

import math

from lowering.expand.elementary import coefficients
from lowering.expand.elementary.floats import (
    INF,
    LN2,
    call,
    multiply_add,
    polynomial,
    power_of_two,
    select,
    smallest_normal,
    split_exponent,
    sum_to_odd,
    times_power_of_two,
    two_sum,
)
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

# Constants in two parts. The first is short, so that its product with any exponent is exact.
LN2_PARTS = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
_LOG10_2_PARTS = {32: (0.30078125, 2.487456639811952e-4), 64: (0.30102999566361177, 3.694239077158931e-13)}
_PAST_OVERFLOW = {32: 89.6, 64: 710.6}  # even exp(x) / 2 is infinite here


def _library_suffices(x: Term) -> bool:
    return x.builder.backend == "cuda" or x.builder.allowed.approx or x.builder.reproducible


def reduce_exponential(x: Term) -> tuple[Term, Term]:
    """`exp(x)` as `(1 + p) * 2**k`, with k an integer and p below 0.42. `x` is at most a few thousand."""
    high, low = LN2_PARTS[x.dtype.bits]
    k = call(hlo.round_nearest_even, x * (1 / LN2))
    r = multiply_add(k, -low, multiply_add(k, -high, x))
    return multiply_add(r * r, polynomial(r, coefficients.EXPM1), r), k.to(x.to_bits().dtype)


def exp(x: Term) -> Term:
    if _library_suffices(x):
        return call(hlo.exponential, x)
    if x.dtype.bits == 64:
        # XLA flushes subnormal results. Adding 64 is exact there.
        far = x < -708
        shifted = call(hlo.exponential, select(far, x + 64, x))
        return shifted * select(far, x.like(math.exp(-64)), 1)
    # It also loses digits just below overflow.
    far = abs(x) > 87.3
    root = call(hlo.exponential, select(far, x * 0.5, x))
    return root * select(far, root, 1)


def decay(x: Term) -> Term:
    """`exp(x)` for `x <= 0` within about 1 ulp, for the functions that add roundings of their own."""
    b = x.builder
    if b.allowed.approx or (b.backend == "cpu" and x.dtype.bits == 32):
        return exp(x)
    p, k = reduce_exponential(x.maximum(-110 if x.dtype.bits == 32 else -760))
    return times_power_of_two(p + 1, k)


def half_expm1(x: Term) -> Term:
    """`expm1(x) / 2`, which stays finite as long as `sinh` does."""
    p, k = reduce_exponential(x.clamp(-40, _PAST_OVERFLOW[x.dtype.bits]))
    quarter = power_of_two(k - 2)
    return multiply_add(quarter, p, quarter - 0.25) * 2


def expm1(x: Term) -> Term:
    return select(abs(x) < 2.0**-60, x, half_expm1(x) * 2)


def logistic(x: Term) -> Term:
    small = decay(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def logistic_to_round(x: Term) -> Term:
    """In float64, for a narrower result. Near 0, `1/2 + x/4` is often a tie that only the next term breaks."""
    is_tiny = abs(x) < 2.0**-13
    series = x * (0.25 - x * x * (1 / 48))
    return select(is_tiny, sum_to_odd(x.like(0.5), series), logistic(x))


def plain_logistic(x: Term) -> Term:
    return 1 / (call(hlo.exponential, -x) + 1)


def log(x: Term) -> Term:
    if _library_suffices(x):
        return call(hlo.log, x)
    # XLA takes a subnormal for the smallest normal number.
    subnormal = x < smallest_normal(x)
    scaled = x * select(subnormal, x.like(2.0**64), 1)
    with x.builder.permitting(contract=True):
        return call(hlo.log, scaled) - select(subnormal, x.like(64 * LN2), 0)


def log1p(x: Term, tail: Term | None = None) -> Term:
    """`log(1 + x + tail)`, where `tail` is as small as a rounding error of `x`."""
    if x.builder.allowed.approx:
        return call(hlo.log_plus_one, x)
    total = x + 1
    lost = x + (1 - total)  # XLA's simplifier, where it is permitted, would cancel `total - 1`
    rough = call(hlo.log, total)
    corrected = rough + (lost if tail is None else lost + tail) / total
    return select(x.eq(0), x, select(rough.is_finite(), corrected, rough))


def split_log(x: Term) -> tuple[Term, Term]:
    """`log(x)` as `k * log(2) + rest`, with k whole and the rest below 0.35. Special values go to the rest."""
    m, k = split_exponent(x, math.sqrt(0.5))
    ordinary = (x > 0) & (x < INF)
    return k.to(x.dtype), call(hlo.log, select(ordinary, m, select(x < 0, -1, x)))


def log2(x: Term) -> Term:
    k, rest = split_log(x)
    return multiply_add(rest, 1 / LN2, k)


def log10(x: Term) -> Term:
    k, rest = split_log(x)
    high, low = _LOG10_2_PARTS[x.dtype.bits]
    # log10(e) is split too, since it lies far from any float.
    small = multiply_add(rest, -0.003205518096748172, k * low)
    return select(rest.is_finite(), multiply_add(k, high, multiply_add(rest, 0.4375, small)), rest)


def logaddexp(x: Term, y: Term) -> Term:
    larger = x.maximum(y)
    gap, lost = two_sum(x.minimum(y), -larger)
    ratio = decay(gap)
    return select(larger.is_inf(), larger, larger + log1p(ratio, ratio * lost))
