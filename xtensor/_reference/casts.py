"""Casts in NumPy that round once and leave nothing undefined."""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from lowering.dtypes import DType
from xtensor._reference.table import Table, widened

reference = Table()


def complex_from(real: np.ndarray, imag: np.ndarray | float) -> np.ndarray:
    """Joins two parts. The expression `real + 1j * imag` would turn an infinite part into NaN."""
    z = np.empty(real.shape, np.result_type(real.dtype, np.complex64))
    z.real = real
    z.imag = imag
    return z


def cast(x: ArrayLike, dtype: DType) -> np.ndarray:
    x = np.asarray(x)
    if x.dtype == dtype.dtype:
        return x
    if dtype.kind == "b":
        return np.asarray(x != 0)
    if dtype.kind == "c":
        part = dtype.component
        return complex_from(cast(x.real, part), cast(x.imag, part) if x.dtype.kind == "c" else 0)
    if x.dtype.kind == "c":
        return cast(x.real, dtype)
    if dtype.kind in "iu" and x.dtype.kind not in "biu":
        return _saturated(widened(x), dtype)
    if dtype.narrow:
        x = _odd_float32(x)
    return x.astype(dtype.dtype)


def _saturated(x: np.ndarray, dtype: DType) -> np.ndarray:
    low, high = dtype.limits
    above = x >= float(high)
    below = x <= float(low)
    result = np.where(above | below | np.isnan(x), 0, x).astype(dtype.dtype)
    result[above] = high
    result[below] = low
    return result


def _odd_float32(x: np.ndarray) -> np.ndarray:
    """Rounds to the odd one of the two float32 neighbours, so that a second rounding gives what a single one would."""
    if x.dtype.kind in "iu":
        x = x.astype(np.longdouble)
    nearest = x.astype(np.float32)
    if x.dtype.itemsize <= 4:
        return nearest
    toward_x = np.where(x > nearest, np.float32(np.inf), np.float32(-np.inf))
    other = np.nextafter(nearest, toward_x)
    return np.where((x == nearest) | (nearest.view(np.uint32) % 2 == 1), nearest, other)


def odd_float64(x: Decimal | Fraction) -> float:
    """Rounds an exact number to the odd one of its two float64 neighbours, for the same reason as `_odd_float32`."""
    nearest = float(x)
    is_even = nearest / math.ulp(nearest) % 2 == 0
    if x == nearest or not is_even:
        return nearest
    return math.nextafter(nearest, math.inf if x > nearest else -math.inf)


@reference("convert")
def _convert(x: np.ndarray, **_: object) -> np.ndarray:
    return x  # the interpreter casts every result


@reference("bitcast")
def _bitcast(x: np.ndarray, dtype: DType) -> np.ndarray:
    return x.view(dtype.dtype)
