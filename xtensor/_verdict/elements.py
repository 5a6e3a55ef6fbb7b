"""Compares two arrays element by element: in their bits, in their outcomes, or within a tolerance.

An element's outcome is what rounding should never change. For a float, it is whether the element is finite, NaN, -inf
or +inf. For an integer or a bool, it is the value.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from xtensor._base.arrays import is_inexact
from xtensor._reference.casts import complex_from
from xtensor._reference.table import Arrays, Tolerance, finite_size, widened

KINDS = ("nan", "inf", "value", "subnormal", "signed_zero")  # if an op shows several kinds, the earliest is reported
NON_FINITE = ("nan", "inf")
_SMALL_ARRAY = 4096  # bytes; below this size, comparing copies of the bytes is quicker than calling NumPy
_FINITE, _NAN, _NEGATIVE_INFINITY, _POSITIVE_INFINITY = np.arange(4, dtype=np.int8)  # records hold checksums of these


class Digests(NamedTuple):
    """Two checksums of a list of arrays. They differ where `bits_differ` does and where `outcomes_differ` does."""

    bits: int
    outcomes: int


def parts_of(x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the real and imaginary parts of a complex array, or else the array itself."""
    return (x.real, x.imag) if x.dtype.kind == "c" else (x,)


def _in_either_part(test: Callable[[np.ndarray, np.ndarray], np.ndarray], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Applies a test of real arrays to `a` and `b`. A complex element passes if either of its parts does."""
    masks = [test(x, y) for x, y in zip(parts_of(a), parts_of(b))]
    return masks[0] if len(masks) == 1 else masks[0] | masks[1]


def _not_both_nan(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x == x) | (y == y)


@np.errstate(all="ignore")
def bits_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Marks the elements whose bits differ. Any NaN equals any other NaN, and -0 differs from 0."""
    if a.dtype.itemsize == 0:
        return np.zeros(a.shape, bool)
    if not is_inexact(a):
        return np.asarray(a != b)
    unsigned = f"u{a.real.dtype.itemsize}"

    def differ(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x.view(unsigned) != y.view(unsigned)) & _not_both_nan(x, y)

    return _in_either_part(differ, a, b)


def identical(first: Arrays, second: Arrays) -> bool:
    """Whether `bits_differ` finds no difference between two lists of arrays."""
    for a, b in zip(first, second, strict=True):
        if a.nbytes < _SMALL_ARRAY and a.tobytes() == b.tobytes():
            continue
        if bits_differ(a, b).any():
            return False
    return True


@np.errstate(all="ignore")
def _outcomes(part: np.ndarray) -> np.ndarray:
    """Returns a code for the outcome of each element of a real array."""
    non_finite = np.where(part < 0, _NEGATIVE_INFINITY, _NAN)
    non_finite = np.where(part > 0, _POSITIVE_INFINITY, non_finite)
    return np.where(np.isfinite(part), _FINITE, non_finite)


def outcomes_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Marks the elements that differ by more than digits: in a NaN, an infinity, an integer or a bool."""
    if not is_inexact(a):
        return bits_differ(a, b)
    return _in_either_part(lambda x, y: _outcomes(x) != _outcomes(y), a, b)


def non_finite_differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays have their NaNs and infinities in different places."""
    return is_inexact(a) and bool(outcomes_differ(a, b).any())


def same_non_finite(first: Arrays, second: Arrays) -> bool:
    """Whether two lists of arrays have their NaNs and infinities in the same places."""
    return not any(non_finite_differ(a, b) for a, b in zip(first, second, strict=True))


def same_outcomes(first: Arrays, second: Arrays) -> bool:
    """Whether `outcomes_differ` finds no difference between two lists of arrays."""
    return not any(outcomes_differ(a, b).any() for a, b in zip(first, second))


@np.errstate(all="ignore")
def largest_difference(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the largest absolute difference. It is infinite if only one array has a NaN or an infinity somewhere."""
    wrong = bits_differ(a, b)
    a = a[wrong]
    b = b[wrong]
    if not is_inexact(a):
        return float(np.abs(a.astype(np.longdouble) - b).max(initial=0))
    pairs = zip(parts_of(widened(a)), parts_of(widened(b)))
    gaps = [np.where(bits_differ(x, y), np.abs(x - y), 0) for x, y in pairs]
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


@np.errstate(all="ignore")
def half_the_digits_differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether some finite element differs within the first half of its digits.

    A sum that cancels keeps few digits, so the median size of the elements is added to each element's own size.
    """
    if not is_inexact(a):
        return False
    size = np.maximum(finite_size(a), finite_size(b))
    tolerance = math.sqrt(ml_dtypes.finfo(a.dtype).eps) * (size + np.median(size))
    return bool((outside(a, b, tolerance) & ~outcomes_differ(a, b)).any())


@np.errstate(all="ignore")
def outside(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, zeros_signed: bool = False) -> np.ndarray:
    """Marks the elements of `actual` that are not within `tolerance` of `expected`.

    A tolerance of None demands equal bits, an infinite tolerance allows anything, and a NaN tolerance allows any NaN.
    With `zeros_signed`, a zero of the wrong sign is outside a finite tolerance.
    """
    wrong = bits_differ(actual, expected)
    if tolerance is None or not wrong.any():
        return wrong
    if not is_inexact(actual):
        close = np.abs(actual.astype(np.float64) - expected) <= tolerance
        return wrong & ~close
    largest = float(ml_dtypes.finfo(actual.dtype).max)

    def part_outside(a: np.ndarray, e: np.ndarray) -> np.ndarray:
        a = np.asarray(a)
        e = np.asarray(e)
        # An error within the bound can make a number near the largest one overflow.
        reached = np.where(np.isinf(a) & np.isfinite(e), np.copysign(largest, a), a)
        close = np.isfinite(e) & (np.abs(reached - e) <= tolerance)
        return bits_differ(a, e) & (~close | (zeros_signed & (a == e)))

    wrong = _in_either_part(part_outside, widened(actual), widened(expected))
    allowed = np.isposinf(tolerance) | (np.isnan(tolerance) & np.isnan(actual))
    return wrong & ~allowed


@np.errstate(all="ignore")
def flushed(x: np.ndarray) -> np.ndarray:
    """Returns `x` with each subnormal replaced by a zero of the same sign."""
    if not is_inexact(x):
        return x
    if x.dtype.kind == "c":
        return complex_from(flushed(x.real), flushed(x.imag))
    is_subnormal = np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal
    return np.where(is_subnormal, x * np.zeros((), x.dtype), x)


@np.errstate(all="ignore")
def kind_numbers(actual: np.ndarray, expected: np.ndarray, flushing_explains: np.ndarray | bool = False) -> np.ndarray:
    """For each element that differs, returns the position in `KINDS` of its kind of difference.

    `flushing_explains` marks the elements that would be right if the op's subnormal operands were zeros.
    """
    value = KINDS.index("value")
    if not is_inexact(actual):
        return np.where(flushing_explains, KINDS.index("subnormal"), np.full(actual.shape, value))
    numbers_differ = _in_either_part(lambda x, y: (x != y) & _not_both_nan(x, y), actual, expected)
    nans_differ = _in_either_part(lambda x, y: np.isnan(x) != np.isnan(y), actual, expected)
    # The first of these that marks an element decides its kind.
    masks = {
        "signed_zero": ~numbers_differ,
        "subnormal": np.asarray(flushing_explains | (flushed(actual) == flushed(expected))),
        "nan": nans_differ,
        "inf": outcomes_differ(actual, expected),
    }
    return np.select(list(masks.values()), [KINDS.index(kind) for kind in masks], value)


def kinds_between(a: np.ndarray, b: np.ndarray) -> set[str]:
    """Returns every kind of difference between two arrays."""
    wrong = bits_differ(a, b)
    return {KINDS[n] for n in np.unique(kind_numbers(a[wrong], b[wrong]))}


@np.errstate(all="ignore")
def digests(arrays: Iterable[np.ndarray]) -> Digests:
    bits = 0
    outcomes = 0
    for x in arrays:
        if x.dtype.itemsize == 0:
            continue
        for part in parts_of(x):
            if not is_inexact(part):
                outcomes = _checksum(part, outcomes)
            elif not np.isfinite(part).all():
                outcomes = _checksum(_outcomes(part), outcomes)
                part = np.where(part == part, part, np.array(np.nan, part.dtype))  # every NaN gets the same bits
            bits = _checksum(part, bits)
    return Digests(bits, outcomes)


def _checksum(x: np.ndarray, start: int) -> int:
    data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    return zlib.crc32(data.data, start)
