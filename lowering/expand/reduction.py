"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.expand.native_calls import call_kernel, has_kernels
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

# From this many elements the CPU reduces with YNNPACK, which does not order the zeros, and a branch is worth its cost.
_LARGE = 4096
_LONG_ROW = 32
FUSED_TERMS = 16  # on a GPU, XLA fuses a sum of this many terms like an elementwise op
_ROWS_OF_A_KERNEL = 4096  # the most that one of XLA's GPU kernels sums down a column
_COLUMNS_TO_FILL_A_GPU = 512


def free_axes(rank: int, *used: Shape) -> Shape:
    return tuple([axis for axis in range(rank) if axis not in sum(used, ())])


def spread(reduced: Term, shape: Shape, axes: Shape) -> Term:
    """Broadcasts the result of a reduction over `axes` back to `shape`."""
    return reduced.broadcast(shape, free_axes(len(shape), axes))


@traced_op(type_rules.reduces)
def sum_op(b: Builder, x: Term, axes: Shape) -> Term:
    if b.reproducible:  # `exact_sums` rounds this once
        return x.sum(axes) if axes else x.plus_zero()
    wide = x.to(x.dtype.accumulator)
    if b.backend == "cuda" and not b.target.partitioned and _has_long_columns(x.shape, axes):
        # XLA would sum these in two kernels. Here the second step is so short that it joins the kernel that reads it.
        rows = x.size_along(axes)
        groups = wide.reshape((FUSED_TERMS, rows // FUSED_TERMS, *b.result.shape))
        halfway = groups.sum([1])
        return halfway.reduce(hlo.add, -0.0, [0]).plus_zero().to(x.dtype)  # with equal starts, XLA merges them
    total = wide.sum(axes)
    if axes and b.backend == "cuda":
        total = total.plus_zero()
    return total.to(x.dtype)


def _has_long_columns(shape: Shape, axes: Shape) -> bool:
    """Whether this sums many rows of a wide matrix, as the gradient of a bias does over a large batch."""
    rows = math.prod(shape[: len(axes)])
    columns = math.prod(shape[len(axes) :])
    fits = _ROWS_OF_A_KERNEL < rows <= FUSED_TERMS * _ROWS_OF_A_KERNEL and rows % FUSED_TERMS == 0
    return fits and columns >= _COLUMNS_TO_FILL_A_GPU and sorted(axes) == list(range(len(axes)))


def totals(terms: Sequence[Term]) -> list[Term]:
    """The sum of each tensor, in one reduction. They have one type."""
    b = terms[0].builder
    count = len(terms)
    scalar = terms[0].var.type.with_shape(())

    def add_pairwise(*scalars: Term) -> list[Term]:
        return [total + term for total, term in zip(scalars[:count], scalars[count:])]

    combiner = b.region([scalar] * (2 * count), add_pairwise)
    zeros = [b.constant(0, scalar.dtype)] * count
    operands = [*terms, *zeros]
    axes = tuple(range(terms[0].ndim))
    return b.emit_many(hlo.variadic_reduce, operands, [scalar] * count, axes=axes, graphs=(combiner,))


def repaired(plain: Term, doubtful: Term, repair: Callable[..., Term], *operands: Term) -> Term:
    """`repair(plain, *operands)`, which changes only the `doubtful` results of a reduction of the last operand."""
    if not branches_cheaply(plain.builder, operands[-1].size):
        return repair(plain, *operands)
    return unless_none(doubtful, [plain], lambda *terms: [repair(*terms)], *operands)[0]


def branches_cheaply(b: Builder, work: int) -> bool:
    """A GPU would wait for the host at a branch, and a mesh for every device."""
    return b.backend == "cpu" and not b.target.partitioned and work >= _LARGE


def unless_none(
    doubtful: Term, plain: Sequence[Term], repair: Callable[..., list[Term]], *operands: Term
) -> list[Term]:
    """`repair(*plain, *operands)`, or just `plain` if nothing is `doubtful`."""
    choice = doubtful.any(range(doubtful.ndim)).to(dtypes.int32)
    return doubtful.builder.case(choice, [*plain, *operands], lambda *terms: terms[: len(plain)], repair)


def _extremum(x: Term, axes: Shape, largest: bool) -> Term:
    """A plain maximum or minimum, which does not order -0 and 0."""
    lowest, highest = x.dtype.limits
    is_bool = x.dtype.kind == "b"
    if largest:
        return x.reduce(hlo.or_ if is_bool else hlo.maximum, lowest, axes)
    return x.reduce(hlo.and_ if is_bool else hlo.minimum, highest, axes)


def _ordering_zeros(b: Builder, x: Term, axes: Shape, largest: bool) -> Term:
    """A maximum or minimum in which -0 is below 0."""
    if axes and x.dtype.kind == "f" and x.size >= _LARGE and has_kernels(b.target):
        outer = math.prod(x.shape[: axes[0]])
        length = x.size_along(axes)
        inner = math.prod(x.shape[axes[-1] + 1 :])
        adjacent = axes[-1] - axes[0] == len(axes) - 1
        row = inner if inner > 1 else length
        if adjacent and row >= _LONG_ROW:
            return call_kernel("max" if largest else "min", [x.reshape((outer, length, inner))], b.result)
    plain = _extremum(x, axes, largest)
    if b.backend != "cpu" or x.dtype.kind != "f" or x.size < _LARGE or b.allowed.no_signed_zeros:
        return plain

    def is_zero(y: Term, negative: bool) -> Term:
        sign_bit = 1 << (y.dtype.bits - 1)
        return y.to_bits("u").eq(sign_bit if negative else 0)

    def repair(plain: Term, x: Term) -> Term:
        beaten = is_zero(plain, negative=largest) & is_zero(x, negative=not largest).any(axes)
        return b.select(beaten, -plain, plain)

    return repaired(plain, is_zero(plain, negative=largest), repair, x)


@traced_op(keeps_bounds=True)
def max_op(b: Builder, x: Term, axes: Shape) -> Term:
    return _ordering_zeros(b, x, axes, largest=True)


@traced_op(keeps_bounds=True)
def min_op(b: Builder, x: Term, axes: Shape) -> Term:
    return _ordering_zeros(b, x, axes, largest=False)


def _first_position(b: Builder, x: Term, axis: int, largest: bool) -> Term:
    length = x.shape[axis]
    index = dtypes.counting_to(length)
    long_rows = axis == x.ndim - 1 and _LONG_ROW <= length < 2**31 and x.size >= _LARGE
    if long_rows and x.dtype.kind == "f" and has_kernels(b.target):
        found = call_kernel("argmax" if largest else "argmin", [x], b.result.with_element(index.strong))
        return found.to(b.result.dtype)
    # Two plain reductions vectorize, where one over (value, index) pairs does not.
    best = _extremum(x, (axis,), largest)
    found = x.eq(spread(best, x.shape, (axis,)))
    if x.dtype.kind == "f" and not b.allowed.no_nans:
        found = found | x.is_nan()
    positions = b.select(found, b.iota(x.shape, index, axis), length - 1)
    return positions.reduce(hlo.minimum, index.limits[1], [axis]).to(b.result.dtype)


@traced_op()
def argmax_op(b: Builder, x: Term, axis: int, **_: object) -> Term:
    return _first_position(b, x, axis, largest=True)


@traced_op()
def argmin_op(b: Builder, x: Term, axis: int, **_: object) -> Term:
    return _first_position(b, x, axis, largest=False)
