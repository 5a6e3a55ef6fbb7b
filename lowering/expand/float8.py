"""Casts between float32 and the 8-bit floats. They work on bits, since a GPU's own instruction saturates."""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.dtypes import DType
from lowering.stablehlo.builder import Term

_FRACTION, _LOWEST_EXPONENT = 23, -126  # of float32
_NAN = 0x7F


def _format(dtype: DType) -> tuple[int, int, int]:
    """Its bits of fraction, the exponent of its smallest normal number, and its first code that is not finite."""
    info = dtypes.finfo(dtype)
    return int(info.nmant), int(info.minexp), 0x80 - (1 << int(info.nmant)) if dtype.has_infinity else _NAN


def narrowed(x: Term, dtype: DType) -> Term:
    b, (fraction, lowest, overflow) = x.builder, _format(dtype)
    bits, dropped = x.bitcast(dtypes.uint32), _FRACTION - fraction
    size = bits & 0x7FFF_FFFF
    rounded = size + ((1 << dropped - 1) - 1) + (size >> dropped & 1)  # to nearest even
    normal = (rounded - (lowest - _LOWEST_EXPONENT << _FRACTION)) >> dropped
    # A sum with this number rounds to the spacing of the subnormals.
    with b.permitting(contract=False, reassoc=False):
        anchor = x.like(2.0 ** (lowest + dropped))
        subnormal = (size.bitcast(x.dtype) + anchor).bitcast(dtypes.uint32) - anchor.bitcast(dtypes.uint32)
    code = b.select(size < lowest - _LOWEST_EXPONENT + 1 << _FRACTION, subnormal, normal.minimum(overflow))
    code = b.select(size > 0x7F80_0000, _NAN, code)
    return (code | (bits >> 24 & 0x80)).to(dtypes.uint8).bitcast(dtype)


def widened(x: Term) -> Term:
    b, (fraction, lowest, overflow) = x.builder, _format(x.dtype)
    bits = x.bitcast(dtypes.uint8).to(dtypes.uint32)
    code = bits & 0x7F
    normal = ((code << _FRACTION - fraction) + (lowest - _LOWEST_EXPONENT << _FRACTION)).bitcast(dtypes.float32)
    size = b.select(code < 1 << fraction, code.to(dtypes.float32) * 2.0 ** (lowest - fraction), normal)
    size = b.select(code.eq(overflow), math.inf if x.dtype.has_infinity else math.nan, size)
    size = b.select(code > overflow, math.nan, size)
    return (size.bitcast(dtypes.uint32) | (bits & 0x80) << 24).bitcast(dtypes.float32)
