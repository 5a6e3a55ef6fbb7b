"""Comparisons. Those of integers, with anything real, are exact, and so is a scalar too large for its partner."""

from __future__ import annotations

import math
import operator

from lowering import dtypes
from lowering.dtypes import DType
from lowering.expand.conversion import convert
from lowering.ir import scalars
from lowering.ir.ops import TracedOp, elementwise, elementwise_op
from lowering.ir.promotion import holds_every_value
from lowering.stablehlo.builder import Builder, Term

_MIRRORED = {"EQ": "EQ", "NE": "NE", "LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def _compare(b: Builder, direction: str, x: Term, y: Term) -> Term:
    if x.dtype is y.dtype:
        return x.compare(direction, y)
    if x.dtype.kind in "biu" and y.dtype.kind in "biu":
        return _compare_integers(b, direction, x, y)
    assert b.node is not None and b.node.instruction.compute is not None
    instruction = b.node.instruction
    dtype = b.node.instruction.compute
    if not any(instruction.promoted):  # integers with floats
        if y.dtype.kind in "iu":
            return _compare_with_floats(b, _MIRRORED[direction], y, x)
        return _compare_with_floats(b, direction, x, y)
    if x.dtype is not dtype:  # the scalar goes on the right
        x, y = y, x
        direction = _MIRRORED[direction]
    return convert(x, dtype).compare(direction, _stand_in(b, direction, y, dtype))


def _compare_integers(b: Builder, direction: str, x: Term, y: Term) -> Term:
    def holds(dtype: DType, term: Term) -> bool:
        if term.literal is not None and dtype.kind != "b":
            return scalars.fits(term.literal, dtype)
        return holds_every_value(dtype, term.dtype)

    for dtype in sorted((x.dtype, y.dtype, *dtypes.SIGNED), key=operator.attrgetter("bits")):
        if holds(dtype, x) and holds(dtype, y):
            return x.to(dtype).compare(direction, y.to(dtype))
    if x.dtype is dtypes.uint64:
        x, y = y, x
        direction = _MIRRORED[direction]
    as_unsigned = x.to(dtypes.uint64).compare(direction, y)
    return b.select(x < 0, direction in ("LT", "LE", "NE"), as_unsigned)


def _compare_with_floats(b: Builder, direction: str, x: Term, y: Term) -> Term:
    wide = dtypes.float32 if x.dtype.bits < 32 and y.dtype.bits < 64 else dtypes.float64
    near = x.to(wide)
    y = convert(y, wide)
    if x.dtype.bits < 64:
        return near.compare(direction, y)
    beyond = y >= 2.0 ** x.dtype.limits[1].bit_length()
    if_tied = b.select(beyond, direction in ("LT", "LE", "NE"), x.compare(direction, y.to(x.dtype)))
    return b.select(near.eq(y), if_tied, near.compare(direction, y))


def _stand_in(b: Builder, direction: str, scalar: Term, dtype: DType) -> Term:
    """`scalar` rounded to `dtype`. Where that overflows, it is a value that gives every comparison the same answer."""
    if dtype.kind == "c":
        part = dtype.component
        if scalar.dtype.kind != "c":
            return convert(_stand_in(b, direction, scalar, part), dtype)
        return b.complex(_stand_in(b, direction, scalar.real, part), _stand_in(b, direction, scalar.imag, part))
    rounded = convert(scalar, dtype)
    if scalar.literal is not None and scalars.fits(scalar.literal, dtype):
        return rounded
    limit = scalars.largest(dtype)
    if direction in ("EQ", "NE"):
        above = below = math.nan
    else:
        above, below = (math.inf, -limit) if direction in ("LT", "GE") else (limit, -math.inf)
    overflowed = rounded.is_inf() & ~scalar.is_inf() if scalar.dtype.kind == "f" else rounded.is_inf()
    return b.select(overflowed, b.select(rounded > 0, rounded.like(above), below), rounded)


def _comparison(name: str, direction: str) -> TracedOp:
    return elementwise(name, lambda b, x, y: _compare(b, direction, x, y))


equal_op = _comparison("equal", "EQ")
not_equal_op = _comparison("not_equal", "NE")
less_op = _comparison("less", "LT")
less_equal_op = _comparison("less_equal", "LE")
greater_op = _comparison("greater", "GT")
greater_equal_op = _comparison("greater_equal", "GE")


@elementwise_op
def isnan_op(b: Builder, x: Term) -> Term:
    return x.real.is_nan() | x.imag.is_nan() if x.dtype.kind == "c" else x.is_nan()


@elementwise_op
def isinf_op(b: Builder, x: Term) -> Term:
    return x.real.is_inf() | x.imag.is_inf() if x.dtype.kind == "c" else x.is_inf()


@elementwise_op
def isfinite_op(b: Builder, x: Term) -> Term:
    return x.real.is_finite() & x.imag.is_finite() if x.dtype.kind == "c" else x.is_finite()
