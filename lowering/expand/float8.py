"""Casts between float32 and the 8-bit floats. They work on bits, since a GPU's own instruction saturates."""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.dtypes import DType
from lowering.stablehlo.builder import Term

# The layout of a float32.
_FRACTION = 23
_LOWEST_EXPONENT = -126
_INFINITY = 0x7F80_0000

# Codes of a float8.
_SIGN = 0x80
_NAN = 0x7F


def _format(dtype: DType) -> tuple[int, int, int]:
    """Its bits of fraction, the exponent of its smallest normal number, and its first code that is not finite."""
    info = dtypes.finfo(dtype)
    fraction = int(info.nmant)
    overflow = _SIGN - (1 << fraction) if dtype.has_infinity else _NAN
    return fraction, int(info.minexp), overflow


def _bias_difference(lowest: int) -> int:
    """What turns a float8's exponent field into float32's, in the bits of a float32."""
    return (lowest - _LOWEST_EXPONENT) << _FRACTION


def narrowed(x: Term, dtype: DType) -> Term:
    b = x.builder
    fraction, lowest, overflow = _format(dtype)
    dropped = _FRACTION - fraction
    bits = x.bitcast(dtypes.uint32)
    size = bits & 0x7FFF_FFFF
    just_under_half = (1 << (dropped - 1)) - 1
    rounded = size + just_under_half + ((size >> dropped) & 1)  # to nearest even
    normal = (rounded - _bias_difference(lowest)) >> dropped
    # A sum with this number rounds to the spacing of the subnormals.
    with b.permitting(contract=False, reassoc=False):
        anchor = x.like(2.0 ** (lowest + dropped))
        subnormal = (size.bitcast(x.dtype) + anchor).bitcast(dtypes.uint32) - anchor.bitcast(dtypes.uint32)
    smallest_normal = _bias_difference(lowest) + (1 << _FRACTION)
    code = b.select(size < smallest_normal, subnormal, normal.minimum(overflow))
    code = b.select(size > _INFINITY, _NAN, code)
    sign = (bits >> 24) & _SIGN
    return (code | sign).to(dtypes.uint8).bitcast(dtype)


def widened(x: Term) -> Term:
    b = x.builder
    fraction, lowest, overflow = _format(x.dtype)
    bits = x.bitcast(dtypes.uint8).to(dtypes.uint32)
    code = bits & 0x7F
    aligned = code << (_FRACTION - fraction)
    normal = (aligned + _bias_difference(lowest)).bitcast(dtypes.float32)
    is_subnormal = code < (1 << fraction)
    subnormal = code.to(dtypes.float32) * 2.0 ** (lowest - fraction)
    size = b.select(is_subnormal, subnormal, normal)
    size = b.select(code.eq(overflow), math.inf if x.dtype.has_infinity else math.nan, size)
    size = b.select(code > overflow, math.nan, size)
    magnitude = size.bitcast(dtypes.uint32)
    sign = (bits & _SIGN) << 24
    return (magnitude | sign).bitcast(dtypes.float32)
