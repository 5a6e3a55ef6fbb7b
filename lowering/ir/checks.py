"""What a run-time check asks, and how to read the record in which a program reports the first that failed.

A record holds uint64s: the check's number, counted from 1, or 0; the scrambled bits of a value that failed it; and how
many iterations each enclosing loop had finished.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from lowering import dtypes
from lowering.dtypes import DType
from lowering.ir import scalars
from lowering.ir.source import Source

FIRST_LOOP_SLOT = 2
# Scrambling leaves 0 free to mean that nothing failed. A value with these very bits is reported one off.
SCRAMBLE = 0x7FF8_5EED_5EED_5EED

Ranges = tuple[tuple[Any, Any], ...]  # each includes its ends


class Requirement(NamedTuple):
    """Values must lie in one of `ranges`, or else be marked as right by another operand. NaN lies in no range, but it
    and the infinities pass the check that a value fits a dtype."""

    op: str
    error: str  # a name in xtensor.errors
    problem: str  # may have a place for the value
    fix: str
    ranges: Ranges = ()


class Enclosure(NamedTuple):
    """A branch, or a loop whose iteration is `abs(start - record[slot])`."""

    op: str
    source: Source | None
    start: int
    slot: int | None = None


class Check(NamedTuple):
    rule: Requirement
    source: Source | None
    kind: str  # of the value's dtype
    turns: tuple[Enclosure, ...]


@functools.cache
def fitting_range(source: DType, dtype: DType) -> tuple[Any, Any] | None:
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
        return (low, high) if least < low or most > high else None
    return (low, high) if dtype.kind in "fc" and scalars.largest(source.component) > high else None
