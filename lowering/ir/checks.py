"""What a run-time check requires, and the layout of the record in which a program reports its first failed check.

A record is a vector of uint64:

- Slot 0 holds the number of the failed check, counted from 1. It is 0 if no check failed.
- Slot 1 holds the scrambled bits of a value that failed the check.
- Each later slot holds how many iterations an enclosing loop had finished.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from lowering import dtypes
from lowering.dtypes import DType
from lowering.ir import scalars
from lowering.ir.source import Source

FIRST_LOOP_SLOT = 2
# A value is xor-ed with this, so that 0 can mean no failure. A value with exactly these bits is reported off by one.
SCRAMBLE = 0x7FF8_5EED_5EED_5EED

Interval = tuple[float, float]  # includes its ends, which are exact where they are Python ints
Ranges = tuple[Interval, ...]


class Requirement(NamedTuple):
    """Each value must lie in one of `ranges`. Without ranges, a second operand of the check says which are right.

    NaN lies in no range. But NaN and the infinities do pass the check that a value fits a dtype.
    """

    op: str
    error: str  # a name in xtensor.errors
    problem: str  # may hold a format field for the value
    fix: str
    ranges: Ranges = ()


class Enclosure(NamedTuple):
    """A branch or a loop around a check.

    For a branch, `start` is its index and `slot` is None. A loop's iteration is `abs(start - record[slot])`.
    """

    op: str
    source: Source | None
    start: int
    slot: int | None = None


class Check(NamedTuple):
    requirement: Requirement
    source: Source | None
    kind: str  # of the value's dtype
    enclosures: tuple[Enclosure, ...]  # the outermost first


@functools.cache
def fitting_range(source: DType, dtype: DType) -> Interval | None:
    """The range of `source` that converts to `dtype` without overflow, or None if all of it does."""
    if source.kind not in "iufc" or dtype.kind not in "iufc":
        return None
    high: float
    low: float
    if dtype.kind in "iu":
        low, high = dtype.limits
    else:
        largest = scalars.largest(dtype.component)
        if largest == scalars.largest(dtypes.float64):
            return None
        edge = (largest + 2.0 ** math.frexp(largest)[1]) / 2  # the first number that rounds to infinity
        high = int(edge) - 1 if source.kind in "iu" else math.nextafter(edge, 0)
        low = -high
    if source.kind in "iu":
        least, most = source.limits
        may_overflow = least < low or most > high
    else:
        may_overflow = dtype.kind in "fc" and scalars.largest(source.component) > high
    return (low, high) if may_overflow else None
