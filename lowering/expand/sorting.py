"""Stable sorts. Elements are ordered by unsigned keys, which both devices can sort by radix."""

from __future__ import annotations

from lowering import dtypes
from lowering.expand.indexing import gather
from lowering.expand.native_calls import call_kernel, has_kernels
from lowering.ir.ops import traced_op
from lowering.stablehlo.builder import Builder, Term


def _keys(x: Term, descending: bool) -> Term:
    """Unsigned integers in the order of `x`. The two zeros share a key, and every NaN has the largest."""
    b = x.builder
    if x.dtype.kind == "b":
        keys = x.to(dtypes.uint8)
    else:
        keys = x.to_bits("u")
        sign = 1 << (x.dtype.bits - 1)
        if x.dtype.kind == "i":
            keys = keys ^ sign
        elif x.dtype.kind == "f":
            infinity = sign - (1 << int(dtypes.finfo(x.dtype).nmant))
            magnitude = keys & (sign - 1)
            keys = b.select(magnitude > infinity, 2 * sign - 1, b.select(keys < sign, keys | sign, sign - magnitude))
    return ~keys if descending else keys


def _sort_by_key(keys: Term, values: Term, axis: int) -> Term:
    b = keys.builder
    if has_kernels(b.target):
        order = [*range(axis), *range(axis + 1, keys.ndim), axis]
        result = call_kernel("sort_by_key", [keys.transpose(order), values.transpose(order)])
        return result.transpose([order.index(n) for n in range(keys.ndim)])
    return b.sort([keys, values], axis)[1]


@traced_op(keeps_bounds=True)
def sort_op(b: Builder, x: Term, axis: int, descending: bool) -> Term:
    return _sort_by_key(_keys(x, descending), x, axis)


@traced_op()
def argsort_op(b: Builder, x: Term, axis: int, descending: bool) -> Term:
    positions = b.iota(x.shape, dtypes.counting_to(x.shape[axis]), axis)
    return _sort_by_key(_keys(x, descending), positions, axis).to(b.result.dtype)


@traced_op()
def searchsorted_op(b: Builder, rows: Term, queries: Term, right: bool) -> Term:
    """Bisects each row of a matrix for the same row of `queries`, fixing one bit of the answer at each step."""
    length = rows.shape[1]
    index = b.result.dtype
    if length == 0:
        return b.constant(0, index, queries.shape)

    def step(bit: Term, count: Term, rows: Term, queries: Term) -> list[Term]:
        candidate = count + bit.broadcast(count.shape)
        last = gather(rows, (candidate - 1).reshape(count.shape + (1,)), (1,), 1)  # XLA clamps the position
        before = (last <= queries if right else last < queries) & (candidate <= length)
        return [bit >> 1, b.select(before, candidate, count), rows, queries]

    highest = b.constant(1 << (length.bit_length() - 1), index)
    state = [highest, b.constant(0, index, queries.shape), _keys(rows, False), _keys(queries, False)]
    return b.loop(state, lambda bit, *_: bit > 0, step)[1]
