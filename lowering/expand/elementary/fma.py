"""`x * y + z` with one rounding. StableHLO has no such op, and a compiler's contraction cannot be counted on.

The sum is rounded to odd before it is rounded to nearest, after Boldo and Melquiond.
"""

from __future__ import annotations

from lowering import dtypes
from lowering.expand.conversion import convert
from lowering.expand.elementary.floats import (
    power_of_two,
    select,
    split_exponent,
    sum_to_odd,
    times_power_of_two,
    two_product,
    two_sum,
)
from lowering.stablehlo.builder import Term

# In binary places, from the product to the addend. Above, the product is lost; below, only the addend's sign counts.
_WIDEST_GAP = 60
_LOWEST_GAP = -110


def fma(x: Term, y: Term, z: Term) -> Term:
    if x.dtype is dtypes.float64:
        return _double_fma(x, y, z)
    wide_x, wide_y, wide_z = (convert(v, dtypes.float64) for v in (x, y, z))
    return convert(sum_to_odd(wide_x * wide_y, wide_z), x.dtype)


def _signed_split(x: Term) -> tuple[Term, Term]:
    mantissa, exponent = split_exponent(abs(x))
    return mantissa.copysign(x), exponent


def _double_fma(x: Term, y: Term, z: Term) -> Term:
    """Works on mantissas, where nothing overflows or underflows, and scales at the end."""
    (mx, ex), (my, ey), (mz, ez) = map(_signed_split, (x, y, z))
    exponent = ex + ey
    gap = ez - exponent
    addend = select(z.eq(0), 0, mz * power_of_two(gap.clamp(_LOWEST_GAP, _WIDEST_GAP)))
    product, product_tail = two_product(mx, my)
    head, tail = two_sum(addend, product)
    result = _scale_once(*two_sum(head, sum_to_odd(tail, product_tail)), exponent.clamp(-1200, 1200))
    keeps_z = ~z.is_finite() | ((gap > _WIDEST_GAP) & z.ne(0))
    exact_product = x.eq(0) | y.eq(0) | ~x.is_finite() | ~y.is_finite()
    return select(exact_product, x * y + z, select(keeps_z, z, result))


def _scale_once(value: Term, lost: Term, exponent: Term) -> Term:
    """`(value + lost) * 2**exponent`. A subnormal result rounds again, and `lost` decides a seeming tie."""
    scaled = times_power_of_two(value, exponent)
    dropped = value - times_power_of_two(scaled, -exponent)
    tie = times_power_of_two(abs(dropped), exponent.minimum(0) + 1075).eq(1)
    past_tie = tie & lost.ne(0) & ~((lost < 0) ^ (dropped < 0))
    return select(past_tie, (scaled + scaled.like(5e-324).copysign(dropped)).copysign(value), scaled)
