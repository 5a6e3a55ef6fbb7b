"""Running sums, products and extremes, and the whole product."""

from __future__ import annotations

import math

from lowering.dtypes import DType, Shape, counting_to
from lowering.expand.arithmetic import multiply_op
from lowering.expand.digits import exact_sum
from lowering.expand.indexing import gather, scatter
from lowering.expand.native_calls import call_kernel, has_kernels
from lowering.expand.reduction import free_axes
from lowering.expand.repeatable_scatter import times_unless_one
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.ir.scalars import Scalar
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloOp

_BLOCK = 16


def _in_three_axes(x: Term, axis: int) -> Term:
    outer = math.prod(x.shape[:axis])
    inner = math.prod(x.shape[axis + 1 :])
    return x.reshape((outer, x.shape[axis], inner))


def _scan(x: Term, op: HloOp, identity: Scalar) -> Term:
    """Scans the middle of three axes in short blocks, and then scans the blocks' totals.

    The work is linear, the order is fixed, and rounding errors grow with the logarithm of the length.
    """
    b = x.builder
    outer, length, inner = x.shape
    if length <= _BLOCK:
        window = (1, length, 1)
        padding = ((0, 0), (length - 1, 0), (0, 0))
        operands = [x, b.constant(identity, x.dtype)]
        regions = (b.combiner(op, x.dtype),)
        return b.emit(hlo.reduce_window, operands, x.shape, x.dtype, graphs=regions, window=window, padding=padding)
    count = math.ceil(length / _BLOCK)
    padded = x.extend(1, fill=identity, after=count * _BLOCK - length)
    blocks = _scan(padded.reshape((outer * count, _BLOCK, inner)), op, identity)
    blocks = blocks.reshape((outer, count, _BLOCK, inner))
    totals = blocks.slice((0, 0, _BLOCK - 1, 0), (outer, count - 1, _BLOCK, inner))  # of all blocks but the last
    totals = totals.reshape((outer, count - 1, inner))
    before = _scan(totals, op, identity).extend(1, fill=identity, before=1)
    joined = b.map(op, before.broadcast(blocks.shape, (0, 1, 3)), blocks)
    return joined.reshape(padded.shape).slice_axis(1, 0, length)


@traced_op(type_rules.keeps_shape)
def cumulative_sum_op(b: Builder, x: Term, axis: int) -> Term:
    if b.reproducible and x.dtype.kind in "fc":
        return exact_sum(lambda digits: cumulative_sum_op.expand(b, digits, axis), [x], x.shape[axis])
    if x.dtype.kind == "c":
        return x.by_parts(lambda part: cumulative_sum_op.expand(b, part, axis))
    wide = _in_three_axes(x, axis).to(x.dtype.accumulator)
    sums = call_kernel("cumulative_sum", [wide]) if has_kernels(b.target) else _scan(wide, hlo.add, -0.0)
    return sums.to(x.dtype).reshape(x.shape)


def _products_by_pairs(x: Term) -> Term:
    """Scans the middle of three axes by pairs, with no identity: 1 + 0j times an infinity has a NaN part."""
    b = x.builder
    outer, length, inner = x.shape
    if length < 2:
        return x
    half = length // 2
    first = x.slice_axis(1, 0, 1)
    left = x.slice_axis(1, 0, length - 1, 2)
    right = x.slice_axis(1, 1, step=2)
    at_odd = _products_by_pairs(multiply_op.expand(b, left, right))  # the results at positions 1, 3, 5 and so on
    following = x.slice_axis(1, 2, step=2)
    if length % 2 == 0:  # this element only fills a place, and is cut off below
        following = b.concat([following, first], 1)
    at_even = multiply_op.expand(b, at_odd, following)
    pairs = b.concat([y.reshape((outer, half, 1, inner)) for y in (at_odd, at_even)], 2)
    interleaved = pairs.reshape((outer, 2 * half, inner))
    return b.concat([first, interleaved.slice_axis(1, 0, length - 1)], 1)


def _ones_last(rows: Term) -> tuple[Term, Term]:
    """Each row with its ones moved to the end, and the running count of its other elements.

    Reproducible products start with this, so that padding does not change which factors are neighbours.
    """
    b = rows.builder
    index = counting_to(rows.shape[1] + 1)
    counts_as_factor = rows.ne(1)
    counts = cumulative_sum_op.expand(b, counts_as_factor.to(index), 1)
    slots = b.select(counts_as_factor, counts - 1, ~b.iota(rows.shape, index, 1))
    slots = slots.reshape((*rows.shape, 1))
    return scatter(rows.like(1), rows, slots, (1,), 1, None, unique=True), counts


def _reproducible_prod(rows: Term) -> Term:
    """Multiplies neighbours in pairs, level by level."""
    b = rows.builder
    level, _ = _ones_last(rows)
    while (length := level.shape[1]) > 1:
        left = level.slice_axis(1, 0, length - 1, 2)
        right = level.slice_axis(1, 1, length, 2)
        products = times_unless_one(left, right)
        unpaired = level.slice_axis(1, length - length % 2)
        level = b.concat([products, unpaired], 1)
    return level


def _reproducible_running_prod(rows: Term) -> Term:
    """Sklansky's scan, which gives each prefix the bits of `_reproducible_prod`."""
    b = rows.builder
    count, length = rows.shape
    levels = (length - 1).bit_length()
    factors, counts = _ones_last(rows)
    products = factors.extend(1, fill=1, after=2**levels - length)
    for level in range(levels):
        span = 2**level
        blocks = products.reshape((products.size // (2 * span), 2 * span))
        left = blocks.slice_axis(1, 0, span)
        last = left.slice_axis(1, span - 1).reshape(left.shape[:1])
        total = last.broadcast(left.shape, (0,))
        products = b.concat([left, times_unless_one(total, blocks.slice_axis(1, span))], 1)
    products = products.reshape((count, 2**levels)).extend(1, fill=1, before=1)
    return gather(products, counts.reshape((count, length, 1)), (1,), 1)


@traced_op(type_rules.reduces)
def prod_op(b: Builder, x: Term, axes: Shape) -> Term:
    wide = x.to(x.dtype.accumulator)
    if not (b.reproducible and x.dtype.kind in "fc" and x.size):
        return wide.reduce(hlo.multiply, 1, axes).to(x.dtype)
    reduced_axes_last = wide.transpose((*free_axes(x.ndim, axes), *sorted(axes)))
    rows = reduced_axes_last.reshape((b.result.size, x.size_along(axes)))
    return _reproducible_prod(rows).reshape(b.result.shape).to(x.dtype)


@traced_op(type_rules.keeps_shape)
def cumulative_prod_op(b: Builder, x: Term, axis: int) -> Term:
    wide = _in_three_axes(x, axis).to(x.dtype.accumulator)
    if b.reproducible and x.dtype.kind in "fc" and x.size:
        outer, length, inner = wide.shape
        rows = _reproducible_running_prod(wide.transpose((0, 2, 1)).reshape((outer * inner, length)))
        products = rows.reshape((outer, inner, length)).transpose((0, 2, 1))
    else:
        products = _products_by_pairs(wide) if x.dtype.kind == "c" else _scan(wide, hlo.multiply, 1)
    return products.to(x.dtype).reshape(x.shape)


@traced_op()
def cummax_op(b: Builder, x: Term, axis: int) -> Term:
    op = hlo.or_ if x.dtype.kind == "b" else hlo.maximum
    return _scan(_in_three_axes(x, axis), op, x.dtype.limits[0]).reshape(x.shape)


@traced_op()
def cummin_op(b: Builder, x: Term, axis: int) -> Term:
    op = hlo.and_ if x.dtype.kind == "b" else hlo.minimum
    return _scan(_in_three_axes(x, axis), op, x.dtype.limits[1]).reshape(x.shape)


@traced_op()
def true_positions_op(b: Builder, mask: Term) -> Term:
    return true_positions(mask, b.result.dtype)


def true_positions(mask: Term, index: DType) -> Term:
    """A running count gives each true element its own slot. The false ones are written out of range."""
    b = mask.builder
    axis = mask.ndim - 1
    positions = b.iota(mask.shape, index, axis)
    counts = cumulative_sum_op.expand(b, mask.to(index), axis)
    slots = b.select(mask, counts - 1, ~positions).reshape(mask.shape + (1,))
    return scatter(b.constant(-1, index, mask.shape), positions, slots, (axis,), axis, None, unique=True)
