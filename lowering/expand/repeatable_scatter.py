"""Scatters without atomics: updates are sorted by position, and each run of equal positions is combined.

XLA's own rewrite sorts every element of the updates, where this sorts one key for each row of them.
"""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.expand.arithmetic import multiply_op
from lowering.expand.reduction import FUSED_TERMS
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term


def sorted_with_order(keys: Term, largest: int) -> list[Term]:
    """Sorts a vector of integers from 0 to `largest` stably. Also returns the position that each came from."""
    b = keys.builder
    (count,) = keys.shape
    order = b.iota(keys.shape, dtypes.counting_to(count), 0)
    bits = (count - 1).bit_length()
    if largest.bit_length() + bits < 32:  # one integer holds both, so half as much is moved, and no two are equal
        (packed,) = b.sort([keys.to(dtypes.int32) << bits | order], 0, stable=False)
        return [(packed >> bits).to(keys.dtype), packed & (2**bits - 1)]
    return b.sort([keys, order], 0)


def flat_keys(positions: Term, lengths: Shape, dtype: dtypes.DType) -> Term:
    """One key for each row of a matrix of positions. The rows that are out of range share the largest key."""
    b = positions.builder
    count = positions.shape[0]
    keys = b.constant(0, dtype, (count,))
    inside = b.constant(True, dtypes.bool_, (count,))
    for n, length in enumerate(lengths):
        column = positions.slice_axis(1, n, n + 1).reshape((count,)).to(dtype)
        keys = keys * length + column
        inside = inside & (column >= 0) & (column < length)
    return b.select(inside, keys, math.prod(lengths))


def running_sums(keys: Term, rows: Term) -> Term:
    """Each row of a matrix plus the earlier rows with its key. The keys are sorted, and none is negative."""
    b = keys.builder
    length, width = rows.shape
    block = min(length, FUSED_TERMS)
    count = math.ceil(length / block)
    missing = count * block - length
    keys = keys.extend(0, fill=-1, after=missing).reshape((count, block))
    rows = rows.extend(0, fill=0, after=missing).reshape((count, block, width))
    nothing = complex(-0.0, -0.0) if rows.dtype.kind == "c" else -0.0

    # Inside a block, each row is compared with every other. The axes are (block, term, sum).
    pairs = (count, block, block)
    contributes = keys.broadcast(pairs, (0, 1)).eq(keys.broadcast(pairs, (0, 2)))
    contributes &= b.iota(pairs, dtypes.int32, 1) <= b.iota(pairs, dtypes.int32, 2)
    contributes = contributes.broadcast((*pairs, width), (0, 1, 2))
    terms = b.select(contributes, rows.broadcast((*pairs, width), (0, 1, 3)), nothing)
    sums = terms.reduce(hlo.add, nothing, [1])
    if count > 1:  # a run may continue from the blocks before
        last_keys = keys.slice((0, block - 1), (count - 1, block)).reshape((count - 1,))
        last_sums = sums.slice((0, block - 1, 0), (count - 1, block, width))
        last_sums = last_sums.reshape((count - 1, width))
        carried = running_sums(last_keys, last_sums).extend(0, fill=0, before=1)
        continues = last_keys.extend(0, fill=-2, before=1).broadcast(keys.shape, (0,)).eq(keys)
        continues = continues.broadcast(sums.shape, (0, 1))
        sums = sums + b.select(continues, carried.broadcast(sums.shape, (0, 2)), nothing)
    return sums.reshape((count * block, width)).slice_axis(0, 0, length)


def times_unless_one(x: Term, y: Term) -> Term:
    """`x * y`, or just `x` where `y` is 1. A complex 1 would change the sign of a zero, and give an infinity a NaN."""
    product = multiply_op.expand(x.builder, x, y)
    return x.builder.select(y.eq(1), x, product) if x.dtype.kind == "c" else product


def products_of_runs(keys: Term, rows: Term) -> Term:
    """The first row of each run of equal keys becomes the run's product, taken in pairs as reproducible `prod` does."""
    b = keys.builder
    length = rows.shape[0]
    # This sort moves the ones of each run to its end.
    doubled_keys = keys.to(dtypes.int64).broadcast(rows.shape, (0,)) * 2
    is_one = rows.eq(1).to(dtypes.int64)
    _, rows = b.sort([doubled_keys + is_one, rows], 0)
    for level in range((length - 1).bit_length()):
        step = 2**level
        near = rows.slice_axis(0, 0, length - step)
        far = rows.slice_axis(0, step)
        same = keys.slice_axis(0, 0, length - step).eq(keys.slice_axis(0, step))
        paired = b.select(same.broadcast(near.shape, (0,)), times_unless_one(near, far), near)
        rows = b.concat([paired, rows.slice_axis(0, length - step)], 0)
    return rows


def starts_of_runs(keys: Term) -> Term:
    return keys.slice_axis(0, 0, keys.size - 1).extend(0, fill=-1, before=1).ne(keys)


def ends_of_runs(keys: Term) -> Term:
    return keys.slice_axis(0, 1).extend(0, fill=-1, after=1).ne(keys)
