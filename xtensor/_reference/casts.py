"""Casts in NumPy that round once and leave nothing undefined."""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from lowering.dtypes import DType
from xtensor._reference.table import Table, widened

reference = Table()


def complex_from(real: np.ndarray, imag: Any) -> np.ndarray:
    """`real + 1j * imag` would turn an infinite part into NaN."""
    z = np.empty(real.shape, np.result_type(real.dtype, np.complex64))
    z.real, z.imag = real, imag
    return z


def cast(x: Any, dtype: DType) -> np.ndarray:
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
    above, below = x >= float(high), x <= float(low)
    result = np.where(above | below | np.isnan(x), 0, x).astype(dtype.dtype)
    result[above], result[below] = high, low
    return result


def _odd_float32(x: np.ndarray) -> np.ndarray:
    """Of the two float32 neighbours, the odd one, so that rounding it again gives what one rounding would."""
    if x.dtype.kind in "iu":
        x = x.astype(np.longdouble)
    nearest = x.astype(np.float32)
    if x.dtype.itemsize <= 4:
        return nearest
    other = np.nextafter(nearest, np.where(x > nearest, np.float32(np.inf), np.float32(-np.inf)))
    return np.where((x == nearest) | (nearest.view(np.uint32) % 2 == 1), nearest, other)


def odd_float64(x: Decimal | Fraction) -> float:
    """The same, of the two float64 neighbours of an exact number."""
    nearest = float(x)
    is_even = nearest / math.ulp(nearest) % 2 == 0
    return math.nextafter(nearest, math.inf if x > nearest else -math.inf) if is_even and x != nearest else nearest


@reference("convert")
def _convert(x: np.ndarray, **_: object) -> np.ndarray:
    return x  # the interpreter casts every result


@reference("bitcast")
def _bitcast(x: np.ndarray, dtype: DType) -> np.ndarray:
    return x.view(dtype.dtype)
