"""Python scalars on the host: whether one fits a dtype, and what it rounds to."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType

Scalar = bool | int | float | complex


@functools.cache
def _float_format(dtype_name: str) -> tuple[int, int, float]:
    """Significant bits, the exponent of the smallest subnormal, and the largest finite value."""
    info = dtypes.finfo(dtypes.BY_NAME[dtype_name])
    return info.nmant + 1, info.minexp - info.nmant, float(info.max)


def largest(dtype: DType) -> float:
    return _float_format(dtype.name)[2]


def _round_real(value: float, dtype: DType) -> float:
    """Rounds to nearest even in one step. NumPy's casts go through float32 or float64 for some pairs."""
    if value == 0 or (isinstance(value, float) and (dtype is dtypes.float64 or not math.isfinite(value))):
        return float(value)
    return _round_nonzero(value, dtype.name)


@functools.lru_cache(maxsize=4096)
def _round_nonzero(value: float, dtype_name: str) -> float:
    precision, lowest_exponent, maximum = _float_format(dtype_name)
    numerator, denominator = abs(value).as_integer_ratio()
    exponent = 1 - denominator.bit_length()
    surplus = max(numerator.bit_length() - precision, lowest_exponent - exponent)  # the low bits that do not fit
    if surplus > 0:
        numerator, rest = divmod(numerator, 1 << surplus)
        half = 1 << (surplus - 1)
        if rest > half or (rest == half and numerator % 2 == 1):
            numerator += 1
        exponent += surplus
    overflows_float64 = numerator.bit_length() + exponent > 1024
    magnitude = math.inf if overflows_float64 else math.ldexp(numerator, exponent)
    if magnitude > maximum:
        magnitude = math.inf
    return magnitude if value > 0 else -magnitude


def cast(value: Any, dtype: DType) -> Scalar:
    """The Python scalar that a device's cast of `value` to `dtype` gives."""
    if dtype.kind == "b":
        return bool(value)
    if dtype.kind == "c":
        part = dtype.component
        return complex(_round_real(value.real, part), _round_real(value.imag, part))
    value = value.real
    if dtype.kind == "f":
        rounded = _round_real(value, dtype)
        return math.nan if math.isinf(rounded) and not dtype.has_infinity else rounded
    low, high = dtype.limits
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(min(max(value, low), high))
    return (value - low) % (1 << dtype.bits) + low


def fits(value: Any, dtype: DType) -> bool:
    """False for an int out of range, and for a finite number that would become infinite."""
    if dtype.kind in "iu":
        low, high = dtype.limits
        return not isinstance(value, int) or low <= value <= high
    if dtype.kind not in "fc":
        return True
    part = dtype.component
    limit = largest(part)
    return all(
        not limit < abs(component) < math.inf or math.isfinite(_round_real(component, part))
        for component in (value.real, value.imag)
    )


def to_numpy(value: Any, dtype: DType) -> np.ndarray:
    return np.array(cast(value, dtype), dtype.dtype)


def identity(value: Scalar) -> object:
    """A cache key for a scalar. Unlike `==`, it tells 0.0 from -0.0 and 1 from True, and finds NaN equal to itself."""
    if type(value) is float:
        return value.hex()  # which is quicker than `repr`
    return value if isinstance(value, int) and type(value) is not bool else repr(value)
