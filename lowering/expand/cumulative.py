"""Running sums, products and extremes."""

from __future__ import annotations

import math
from typing import Any

from lowering.dtypes import DType
from lowering.expand.arithmetic import multiply_op
from lowering.expand.digits import exact_sum
from lowering.expand.indexing import scatter
from lowering.expand.native_calls import call_kernel, has_kernels
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloOp

_BLOCK = 16


def _in_three_axes(x: Term, axis: int) -> Term:
    return x.reshape((math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def _scan(x: Term, op: HloOp, identity: Any) -> Term:
    """Scans the middle of three axes in short blocks, then the blocks' totals. The work is linear, the order is
    fixed, and rounding errors grow with the logarithm of the length."""
    b = x.builder
    outer, length, inner = x.shape
    if length <= _BLOCK:
        params = {"window": (1, length, 1), "padding": ((0, 0), (length - 1, 0), (0, 0))}
        operands, regions = [x, b.constant(identity, x.dtype)], (b.combiner(op, x.dtype),)
        return b.emit(hlo.reduce_window, operands, x.shape, x.dtype, graphs=regions, **params)
    count = -(-length // _BLOCK)
    padded = x.extend(1, fill=identity, after=-length % _BLOCK)
    blocks = _scan(padded.reshape((outer * count, _BLOCK, inner)), op, identity).reshape((outer, count, _BLOCK, inner))
    totals = blocks.slice((0, 0, _BLOCK - 1, 0), (outer, count - 1, _BLOCK, inner)).reshape((outer, count - 1, inner))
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
    sums = call_kernel("cumulative_sum", [wide]) if has_kernels(b) else _scan(wide, hlo.add, -0.0)
    return sums.to(x.dtype).reshape(x.shape)


def _products_by_pairs(x: Term) -> Term:
    """Scans the middle of three axes by pairs, with no identity: 1 + 0j times an infinity has a NaN part."""
    b, (outer, length, inner) = x.builder, x.shape
    if length < 2:
        return x
    half, first = length // 2, x.slice_axis(1, 0, 1)
    odd = _products_by_pairs(multiply_op.expand(b, x.slice_axis(1, 0, length - 1, 2), x.slice_axis(1, 1, step=2)))
    following = x.slice_axis(1, 2, step=2)
    if length % 2 == 0:  # this element only fills a place, and is cut off below
        following = b.concat([following, first], 1)
    pairs = b.concat([y.reshape((outer, half, 1, inner)) for y in (odd, multiply_op.expand(b, odd, following))], 2)
    return b.concat([first, pairs.reshape((outer, 2 * half, inner)).slice_axis(1, 0, length - 1)], 1)


@traced_op(type_rules.keeps_shape)
def cumulative_prod_op(b: Builder, x: Term, axis: int) -> Term:
    wide = _in_three_axes(x, axis).to(x.dtype.accumulator)
    by_pairs = x.dtype.kind == "c" or (b.reproducible and x.dtype.kind == "f")
    products = _products_by_pairs(wide) if by_pairs else _scan(wide, hlo.multiply, 1)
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
    b, axis = mask.builder, mask.ndim - 1
    positions = b.iota(mask.shape, index, axis)
    slots = b.select(mask, cumulative_sum_op.expand(b, mask.to(index), axis) - 1, ~positions).reshape(mask.shape + (1,))
    return scatter(b.constant(-1, index, mask.shape), positions, slots, (axis,), axis, None, unique=True)
