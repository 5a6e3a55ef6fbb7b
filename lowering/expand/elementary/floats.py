"""Building blocks for float32 and float64: polynomials, exponent bits and error-free sums."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from lowering import dtypes
from lowering.stablehlo.builder import Term
from lowering.stablehlo.ops import HloOp

INF = math.inf
NAN = math.nan
LN2 = math.log(2)
FRACTION_BITS = {32: 23, 64: 52}
BIAS = {32: 127, 64: 1023}


def select(condition: Term, if_true: Term | float, if_false: Term | float) -> Term:
    return condition.builder.select(condition, if_true, if_false)


def call(op: HloOp, *operands: Term) -> Term:
    """StableHLO's own function."""
    return operands[0].builder.map(op, *operands)


def smallest_normal(x: Term) -> float:
    return 2.0 ** (1 - BIAS[x.dtype.bits])


def negated_where(condition: Term, x: Term) -> Term:
    return select(condition, -x, x)


def horner(x: Term, coefficients: Sequence[float]) -> Term:
    """The polynomial whose lowest coefficient comes first. It may use FMAs, but no bound relies on them."""
    with x.builder.permitting(contract=True):
        total = x.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total * x + coefficient
        return total


def polynomial(x: Term, table: Mapping[int, Sequence[float]]) -> Term:
    return horner(x, table[x.dtype.bits])


def multiply_add(x: Term, y: Term | float, z: Term | float) -> Term:
    """`x * y + z`, rounded once or twice."""
    with x.builder.permitting(contract=True):
        return x * y + z


def power_of_two(exponent: Term) -> Term:
    """The float as wide as the integer `exponent`, which must be that of a normal number."""
    bits = exponent.dtype.bits
    return ((exponent + BIAS[bits]) << FRACTION_BITS[bits]).bitcast(dtypes.sized("f", bits))


def times_power_of_two(x: Term, exponent: Term) -> Term:
    """Takes twice the exponents that `power_of_two` does. It rounds once if half of the scaling is exact."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def split_exponent(x: Term, lowest: float = 1.0) -> tuple[Term, Term]:
    """A positive finite `x` as `m * 2**k`, with m in [lowest, 2 * lowest) and k an integer."""
    shift = FRACTION_BITS[x.dtype.bits]
    subnormal = x < smallest_normal(x)
    bits = select(subnormal, x * 2.0**shift, x).to_bits()
    exponent = (bits - x.like(lowest).to_bits()) >> shift
    return (bits - (exponent << shift)).bitcast(x.dtype), select(subnormal, exponent - shift, exponent)


def two_sum(x: Term, y: Term) -> tuple[Term, Term]:
    """The rounded sum, and exactly what the rounding lost."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def sum_to_odd(x: Term, y: Term) -> Term:
    total, lost = two_sum(x, y)
    bits = total.to_bits()
    toward_zero = select((lost < 0) ^ (total < 0), bits - 1, bits)
    return select(abs(lost) > 0, toward_zero | 1, bits).bitcast(x.dtype)


def _halves(x: Term) -> tuple[Term, Term]:
    spread = x * (2.0**27 + 1)
    head = spread - (spread - x)
    return head, x - head


def two_product(x: Term, y: Term) -> tuple[Term, Term]:
    x_head, x_tail = _halves(x)
    y_head, y_tail = _halves(y)
    product = x * y
    return product, (((x_head * y_head - product) + x_head * y_tail) + x_tail * y_head) + x_tail * y_tail
