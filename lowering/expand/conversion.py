"""Casts: every one rounds once, and none is undefined."""

from __future__ import annotations

from lowering import dtypes
from lowering.dtypes import DType
from lowering.expand import float8
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.stablehlo.builder import Builder, Term


@traced_op(type_rules.keeps_shape, keeps_bounds=True, updates=True, takes_float8=True)
def convert_op(b: Builder, x: Term, **_: object) -> Term:
    return convert(x, b.result.dtype)


@traced_op(takes_float8=True)
def bitcast_op(b: Builder, x: Term, **_: object) -> Term:
    return x.bitcast(b.result.dtype)


def convert(x: Term, dtype: DType) -> Term:
    source = x.dtype
    if source is dtype or x.literal is not None:
        return x.to(dtype)
    if source.storage_only:
        return convert(float8.widened(x), dtype)
    if dtype.storage_only:
        x = x.real if source.kind == "c" else x  # every integer that float32 rounds overflows in any case
        return float8.narrowed(_round_to_odd(x) if x.dtype is dtypes.float64 else x.to(dtypes.float32), dtype)
    if dtype.kind == "b":
        return x.real.ne(0) | x.imag.ne(0) if source.kind == "c" else x.ne(0)
    if dtype.kind == "c":
        part = dtype.component
        real = convert(x, part)
        return x.builder.complex(real, x.imag.to(part) if source.kind == "c" else real.like(0))
    if source.kind == "c":
        return convert(x.real, dtype)
    if dtype is dtypes.bfloat16 and source.kind in "iu" and source.bits >= 32:
        return convert(_exactly_as_float64(x), dtype)
    if dtype.narrow and source is dtypes.float64:
        return _round_to_odd(x).to(dtype)
    if source.narrow:
        return x.to(dtypes.float32).to(dtype)
    return x.to(dtype)


def _round_to_odd(x: Term) -> Term:
    """Narrows float64 to float32 so that a second rounding gives what a single one would."""
    b = x.builder
    nearest = x.to(dtypes.float32)
    magnitude = abs(x)
    rounded = abs(nearest.to(dtypes.float64))
    bits = nearest.bitcast(dtypes.int32)
    toward_zero = b.select(rounded > magnitude, bits - 1, bits)
    inexact = (rounded > magnitude) | (rounded < magnitude)
    return b.select(inexact, toward_zero | 1, bits).bitcast(dtypes.float32)


def _exactly_as_float64(x: Term) -> Term:
    """An integer past 2**53 keeps its lost bits as one odd bit, which is all that a later rounding needs."""
    if x.dtype.bits < 64:
        return x.to(dtypes.float64)
    sticky = x.builder.select((x & 0x7FF).ne(0), (x & ~0x7FF) | 0x800, x)
    large = x > 2**53 if x.dtype.kind == "u" else (x > 2**53) | (x < -(2**53))
    return x.builder.select(large, sticky, x).to(dtypes.float64)
