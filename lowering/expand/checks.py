"""The steps that keep a program's record of its run-time checks."""

from __future__ import annotations

import functools
import math
import operator

from lowering import dtypes
from lowering.ir import type_rules
from lowering.ir.checks import FIRST_LOOP_SLOT, SCRAMBLE, Ranges
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term


def _within(x: Term, ranges: Ranges) -> Term:
    least, most = x.dtype.limits
    bounds = [(max(low, least), min(high, most)) for low, high in ranges]
    if x.dtype.kind in "iu":
        bounds = [(math.ceil(low), math.floor(high)) for low, high in bounds if low <= high]
    tests = [(x >= low) & (x <= high) for low, high in bounds if low <= high]
    return functools.reduce(operator.or_, tests) if tests else x.builder.constant(False, dtypes.bool_, x.shape)


@traced_op(keeps_bounds=True, takes_float8=True)
def checked_op(b: Builder, x: Term, *_: Term, **params: object) -> Term:
    return x


@traced_op(type_rules.passes_on)
def check_op(b: Builder, record: Term, x: Term, *witness: Term, number: int, ranges: Ranges, finite_only: bool) -> Term:
    """Notes check `number` in the record, if an element of `x` fails it and no earlier check has failed.

    A `witness` replaces `ranges`. It is either a mask of the right elements, or an integer result that must not have
    wrapped, of which `x` is then the float estimate. With `finite_only`, NaN and infinities pass whatever the ranges.
    """
    if x.dtype.kind == "c":
        for part in (x.real, x.imag):
            record = check_op.expand(b, record, part, number=number, ranges=ranges, finite_only=finite_only)
        return record
    if x.dtype.kind in "bf":
        x = x.to(dtypes.float64 if x.dtype.kind == "f" else dtypes.int32)
    if not witness:
        right = _within(x, ranges)
        if finite_only and x.dtype.kind == "f":
            right = right | ~x.is_finite()
    elif witness[0].dtype is dtypes.bool_:
        right = witness[0]
    else:
        integers = witness[0]
        distance = abs(x - integers.to(x.dtype))
        right = ~(distance >= 2.0 ** (integers.dtype.bits - 1))
    bits = x.to(dtypes.sized(x.dtype.kind, 64)).bitcast(dtypes.uint64)
    scrambled = (bits ^ SCRAMBLE).maximum(1)
    worst = b.select(right, 0, scrambled).reduce(hlo.maximum, 0, range(x.ndim))
    iterations = record.slice_axis(0, FIRST_LOOP_SLOT)
    numbered = b.constant(number, dtypes.uint64, (1,))
    failed = b.concat([numbered, worst.reshape((1,)), iterations], 0)
    is_first_failure = passing_op.expand(b, record) & worst.ne(0)
    return b.select(is_first_failure.broadcast(record.shape), failed, record)


@traced_op(lambda node: type_rules.gives_flag(node.outputs))
def passing_op(b: Builder, record: Term) -> Term:
    return record.slice_axis(0, 0, 1).reshape(()).eq(0)


@traced_op(type_rules.passes_on)
def count_iterations_op(b: Builder, record: Term, *steps: Term, slot: int, restart: bool, length: int = 0) -> Term:
    """The count stands still from the first failure on.

    A loop that runs backward for only `steps` of its `length` restarts with the steps that it skips already counted.
    """
    first = (length - steps[0]).to(record.dtype).broadcast(record.shape) if steps else 0
    passing = passing_op.expand(b, record).broadcast(record.shape)
    is_slot = b.iota(record.shape, dtypes.int32, 0).eq(slot)
    return b.select(passing & is_slot, first if restart else record + 1, record)
