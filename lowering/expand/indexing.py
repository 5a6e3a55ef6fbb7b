"""Reads and writes at computed positions. An index out of range reads NaN or 0, and writes nothing."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from lowering import dtypes
from lowering.dtypes import Shape, tensor_type
from lowering.expand.arithmetic import multiply_op
from lowering.expand.digits import exact_sum
from lowering.expand.native_calls import call_in_place, call_kernel, has_private_kernels
from lowering.expand.repeatable_scatter import (
    ends_of_runs,
    flat_keys,
    products_of_runs,
    running_sums,
    sorted_with_order,
    starts_of_runs,
)
from lowering.ir import type_rules
from lowering.ir.graph import is_positive_zero
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloOp

_COMBINERS = {"add": hlo.add, "multiply": hlo.multiply, "min": hlo.minimum, "max": hlo.maximum}
_BOOL_COMBINERS = {"add": hlo.or_, "multiply": hlo.and_, "min": hlo.and_, "max": hlo.or_}
_ORDERED_BY_BITS = (hlo.minimum, hlo.maximum)  # on CUDA, whose kernel for floats takes -0 for 0
_MOST_UPDATES = 2**16
_MOST_UPDATES_TO_A_SMALL_TABLE = 2**13
# The fewest elements of a tensor whose window a native kernel reads or writes.
_WORTH_A_READ = 2**18
_WORTH_A_WRITE = 2**12
_SHORTEST_READ = 32  # elements that lie together, in each window that the kernel gathers
_WIDER = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}


def _clamped(x: Term, starts: Sequence[Term], axes: Shape, sizes: Sequence[int | None]) -> list[Term]:
    """Moves each start so that the window fits. XLA should do so, but its partitioner and simplifier forget to."""
    index = _index_dtype(x.shape)
    clamped = []
    for start, axis, size in zip(starts, axes, sizes):
        last = x.shape[axis] - (1 if size is None else size)
        if start.literal is not None:
            clamped.append(x.builder.constant(min(max(start.literal, 0), last), index))
        else:
            wide = start if start.dtype is index else _as_int64(start)
            clamped.append(wide.clamp(0, last).to(index))
    return clamped


def _window(x: Term, starts: Sequence[Term], axes: Shape, sizes: Sequence[int | None]) -> tuple[list[Term], Shape]:
    """A start and a size for every axis of `x`. The window must fit."""
    b = x.builder
    index = _index_dtype(x.shape)
    offsets = [b.constant(0, index)] * x.ndim
    shape = list(x.shape)
    for start, axis, size in zip(starts, axes, sizes):
        shape[axis] = 1 if size is None else size
        offsets[axis] = start.to(index)
    return offsets, tuple(shape)


def _is_widened_by_xla(x: Term, fewest: int) -> bool:
    """To write a window of bfloat16, or to read one in a loop, the CPU would copy the whole tensor to float32."""
    is_large_bfloat16 = x.dtype is dtypes.bfloat16 and x.size >= fewest
    return is_large_bfloat16 and x.literal is None and has_private_kernels(x.builder.target)


def _corner(offsets: Sequence[Term]) -> Term:
    """The offsets as one vector, for a native kernel."""
    parts = [offset.to(dtypes.int64).reshape((1,)) for offset in offsets]
    return offsets[0].builder.concat(parts, 0)


def read_window(x: Term, starts: Sequence[Term], axes: Shape, sizes: Sequence[int | None]) -> Term:
    offsets, shape = _window(x, starts, axes, sizes)
    if all(offset.literal is not None for offset in offsets):
        first = tuple(offset.literal for offset in offsets)
        return x.slice(first, tuple(map(operator.add, first, shape)))
    if _is_widened_by_xla(x, _WORTH_A_READ) and 0 not in shape:
        return call_kernel("read_window", [x, _corner(offsets)], x.var.type.with_shape(shape))
    return x.builder.emit(hlo.dynamic_slice, [x, *offsets], shape, x.dtype, sizes=shape)


def write_window(x: Term, update: Term, starts: Sequence[Term], axes: Shape, sizes: Sequence[int | None]) -> Term:
    offsets, shape = _window(x, starts, axes, sizes)
    if 0 in shape:
        return x
    if shape == x.shape:
        return update.reshape(shape)
    if _is_widened_by_xla(x, _WORTH_A_WRITE) and 8 * update.size <= x.size:
        return call_in_place("write_window", x, update.reshape(shape), _corner(offsets))
    return x.builder.map(hlo.dynamic_update_slice, x, update.reshape(shape), *offsets)


@traced_op(moves=True, keeps_bounds=True)
def dynamic_slice_op(b: Builder, x: Term, *starts: Term, axes: Shape, sizes: Sequence[int | None]) -> Term:
    return read_window(x, _clamped(x, starts, axes, sizes), axes, sizes).reshape(b.result.shape)


@traced_op(moves=True, updates=True)
def dynamic_update_slice_op(
    b: Builder, x: Term, update: Term, *starts: Term, axes: Shape, sizes: Sequence[int | None]
) -> Term:
    clamped = _clamped(x, starts, axes, sizes)
    writes_into_zeros = x.dtype.kind != "c" and is_positive_zero(x.var)
    if writes_into_zeros and update.size and update.literal is None:
        offsets, shape = _window(x, clamped, axes, sizes)
        if all(offset.literal is not None for offset in offsets):  # a pad fuses with its neighbours
            low = tuple(offset.literal for offset in offsets)
            high = tuple(whole - before - n for whole, before, n in zip(x.shape, low, shape))
            operands = [update.reshape(shape), b.constant(0, x.dtype)]
            return b.emit(hlo.pad, operands, x.shape, x.dtype, low=low, high=high, interior=(0,) * len(low))
    return write_window(x, update, clamped, axes, sizes)


def _index_dtype(shape: Shape) -> dtypes.DType:
    return dtypes.counting_to(max(shape, default=0) + 1)


def _as_int64(index: Term) -> Term:
    if index.dtype is dtypes.uint64:
        index = index.minimum(2**63 - 1)
    return index.to(dtypes.int64)


def positions_in(x: Term, indices: Sequence[Term], axes: Shape, clip: bool) -> tuple[Term, Term]:
    """The indices stacked on a last axis, with negative ones wrapped, and which of them are in range."""
    b = x.builder
    dtype = _index_dtype(x.shape)
    columns = []
    checks = []
    for index, axis in zip(indices, axes):
        length = x.shape[axis]
        index = index.to(dtype) if index.dtype.bits < 32 or index.dtype is dtype else _as_int64(index)
        wrapped = b.select(index < 0, index + length, index)
        if clip:
            wrapped = wrapped.clamp(0, length - 1)
        inside = wrapped.to_bits("u") < length
        checks.append(inside)
        if wrapped.dtype is not dtype:
            wrapped = b.select(inside, wrapped, length).to(dtype)
        columns.append(wrapped.reshape(index.shape + (1,)))
    return b.concat(columns, indices[0].ndim), functools.reduce(operator.and_, checks)


def gather(x: Term, positions: Term, axes: Shape, batch: int) -> Term:
    rank = positions.ndim - 1
    kept = [n for axis, n in enumerate(x.shape) if axis >= batch and axis not in axes]
    shape = (*positions.shape[:-1], *kept)
    kept_axes = tuple(range(rank, len(shape)))
    params = {"axes": axes, "batch": batch, "kept": kept_axes, "index_axis": rank}
    return x.builder.emit(hlo.gather, [x, positions], shape, x.dtype, **params)


def scatter(
    x: Term, updates: Term, positions: Term, axes: Shape, batch: int, combiner: HloOp | None, unique: bool = False
) -> Term:
    """A promise that the positions are `unique` spares a GPU the sort that makes repeated writes repeatable."""
    b = x.builder
    if b.backend == "cuda" and not unique:
        if combiner in _ORDERED_BY_BITS and x.dtype.kind == "f":
            nan_is_largest = combiner is hlo.maximum
            keys = _ordered_bits(x, nan_is_largest)
            update_keys = _ordered_bits(updates, nan_is_largest)
            keys = scatter(keys, update_keys, positions, axes, batch, combiner)
            return _flip_negatives(keys).bitcast(x.dtype)
        flushes = combiner is hlo.add and x.dtype in _WIDER and not b.target.repeatable
        if flushes and not b.allowed.flush_subnormals:  # float32's atomic sum flushes them, and float64's does not
            wide = _WIDER[x.dtype]
            return scatter(x.to(wide), updates.to(wide), positions, axes, batch, combiner).to(x.dtype)
    if b.backend == "cuda":  # XLA's rewrite for that sort mixes in int64, which only its simplifier would repair
        positions = positions.to(dtypes.int64)
    if combiner is None:
        scalar = tensor_type((), x.dtype.strong)
        region = b.region([scalar, scalar], lambda old, new: [new])
    else:
        region = b.combiner(combiner, x.dtype)
    params = {"axes": axes, "batch": batch, "unique": unique, "graphs": (region,)}
    return b.emit(hlo.scatter, [x, positions, updates], x.shape, x.dtype, **params)


def _ordered_bits(x: Term, nan_is_largest: bool) -> Term:
    """Integers in the order of the floats, with -0 below 0, and NaN at one end."""
    signed = dtypes.sized("i", x.dtype.bits)
    lowest, highest = signed.limits
    nan_key = highest if nan_is_largest else lowest
    return x.builder.select(x.is_nan(), nan_key, _flip_negatives(x.bitcast(signed)))


def _flip_negatives(bits: Term) -> Term:
    return bits.builder.select(bits < 0, bits ^ bits.dtype.limits[1], bits)


def _missing_value(dtype: dtypes.DType, mode: str) -> complex:
    if mode == "zero" or dtype.kind not in "fc":
        return 0
    return complex(math.nan, math.nan) if dtype.kind == "c" else math.nan


@traced_op(takes_float8=True)
def gather_op(b: Builder, x: Term, *indices: Term, axes: Shape, batch: int, mode: str) -> Term:
    """`mode` says what an index out of range reads: "fill" NaN, "zero" 0, and "clip" the nearest element."""
    missing = _missing_value(x.dtype, mode)
    if x.size == 0:
        return b.constant(missing, x.dtype, b.result.shape)
    positions, inside = positions_in(x, indices, axes, clip=mode == "clip")
    row_length = math.prod(x.shape[max(axes) + 1 :])
    reads_a_few_rows = row_length >= _SHORTEST_READ and 2 * b.result.size <= x.size
    if reads_a_few_rows and not batch and _is_widened_by_xla(x, _WORTH_A_READ):
        found = _gather_natively(x, positions, axes).reshape(b.result.shape)
    else:
        found = gather(x, positions, axes, batch)
    if mode == "clip":
        return found
    return b.select(inside.broadcast(found.shape, range(inside.ndim)), found, missing)


def _gather_natively(x: Term, positions: Term, axes: Shape) -> Term:
    b = x.builder
    count = positions.size // len(axes)
    positions = positions.reshape((count, len(axes))).to(dtypes.int64)
    starts = [b.constant(0, dtypes.int64, (count, 1))] * x.ndim
    for n, axis in enumerate(axes):
        starts[axis] = positions.slice_axis(1, n, n + 1).clamp(0, x.shape[axis] - 1)
    window = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return call_kernel("read_window", [x, b.concat(starts, 1)], x.var.type.with_shape((count, *window)))


@traced_op(updates=True)
def scatter_op(
    b: Builder, x: Term, updates: Term, *indices: Term, axes: Shape, batch: int, mode: str, combine: str
) -> Term:
    exact = b.reproducible and combine == "add" and x.dtype.kind in "fc"
    if updates.size == 0:
        return x.plus_zero() if exact else x
    positions, inside = positions_in(x, indices, axes, clip=mode == "clip")
    if exact:
        return _exact_scatter(x, updates, positions, inside, axes, batch)
    if b.reproducible and combine == "multiply" and x.dtype.kind in "fc":
        return _ordered_product(x, updates, positions, axes, batch) if x.size else x
    unique = math.prod(positions.shape[batch:-1]) == 1
    if combine == "set":
        if b.backend == "cuda" and not unique:  # a GPU writes equal positions in any order
            order, last = _last_writes(x, positions, axes, batch)
            positions = _keep_only(last.eq(order), positions)
            unique = True
        return scatter(x, updates, positions, axes, batch, None, unique)
    combiners = _BOOL_COMBINERS if x.dtype.kind == "b" else _COMBINERS
    combiner = combiners[combine]
    wide = _summing_dtype(x, updates, positions) if combiner is hlo.add else x.dtype.accumulator
    updates = updates.to(wide)
    if _sorts(b) and combiner is hlo.add and wide.kind in "fc" and not unique and x.size:
        updates, positions = _totals_by_sorting(x, updates, positions, axes, batch)
        axes = (*range(batch), *axes)
        batch = 0
        unique = True
    return scatter(x.to(wide), updates, positions, axes, batch, combiner, unique).to(x.dtype)


def _exact_scatter(x: Term, updates: Term, positions: Term, inside: Term, axes: Shape, batch: int) -> Term:
    count = inside.size
    if x.size <= updates.size:
        add = functools.partial(scatter, axes=axes, batch=batch, combiner=hlo.add)
        return exact_sum(add, [x, updates], count + 1, [positions])
    # Of a large table, only the rows that are touched are summed.
    order, last = _last_writes(x, positions, axes, batch)
    slots = x.builder.select(inside, last, count).reshape((count, 1))
    rows_shape = (count, *updates.shape[order.ndim :])
    old_rows = gather(x, positions, axes, batch).reshape(rows_shape)
    totals = _exact_scatter(old_rows, updates.reshape(rows_shape), slots, inside, (0,), 0)
    totals = totals.reshape(updates.shape)
    table = x.plus_zero()
    last_positions = _keep_only(last.eq(order), positions)
    return scatter(table, totals, last_positions, axes, batch, None, unique=True)


def _ordered_product(x: Term, updates: Term, positions: Term, axes: Shape, batch: int) -> Term:
    wide = x.dtype.accumulator
    keys, rows, positions = _sorted_updates(x, updates.to(wide), positions, axes, batch)
    axes = (*range(batch), *axes)
    old = gather(x, positions, axes, 0).to(wide)
    new = multiply_op.expand(x.builder, old, products_of_runs(keys, rows).reshape(old.shape)).to(x.dtype)
    return scatter(x, new, _keep_only(starts_of_runs(keys), positions), axes, 0, None, unique=True)


@traced_op(type_rules.keeps_shape)
def scatter_totals_op(
    b: Builder, x: Term, updates: Term, scale: Term, *indices: Term, axes: Shape, batch: int, mode: str, **_: object
) -> Term:
    """`x` plus the scalar `scale` times the scatter of `updates` into zeros."""
    positions, inside = positions_in(x, indices, axes, clip=mode == "clip")
    if _sorts(b):
        totals, positions = _totals_by_sorting(x, updates, positions, axes, batch)
        totals = totals + 0  # the scatter into zeros would turn -0 into 0
        axes = (*range(batch), *axes)
        batch = 0
    else:
        order, last = _last_writes(x, positions, axes, batch)
        count = order.size
        slots = b.select(inside, last, count).reshape((count, 1))
        rows = updates.reshape((count, *updates.shape[order.ndim :]))
        rows = rows.to(_summing_dtype(x, updates, positions))
        totals = scatter(rows.like(0), rows, slots, (0,), 0, hlo.add)
        totals = totals.to(x.dtype).reshape(updates.shape)
        positions = _keep_only(last.eq(order), positions)
    steps = (totals * scale.broadcast(totals.shape)).isolated()

    def every_row(_: Term, x: Term, positions: Term, steps: Term, scale: Term) -> list[Term]:
        """Also adds `scale * 0` to the rows that are not touched. It leaves steps of -0, which change nothing."""
        rows = gather(x, positions, axes, batch) + steps
        x = x + (scale.isolated() * 0).broadcast(x.shape)
        x = scatter(x, rows, positions, axes, batch, None, unique=True)
        return [b.constant(False, dtypes.bool_), x, positions, steps.like(-0.0), scale]

    # Under a finite negative scale the other rows add -0, and stay as they are.
    other_rows_may_change = ~((scale < 0) & (scale > -math.inf))
    state = [other_rows_may_change, x, positions, steps, scale]
    if scale.literal is None and b.backend == "cpu":  # a loop of at most one step works in place, and a branch copies
        _pending, x, _positions, steps, _scale = b.loop(state, lambda pending, *_: pending, every_row)
    elif scale.literal is None or not -math.inf < scale.literal < 0:
        return every_row(*state)[1]
    return scatter(x, steps, positions, axes, batch, hlo.add, unique=True)


def _summing_dtype(x: Term, updates: Term, positions: Term) -> dtypes.DType:
    """Unless they are sorted, a position's updates are added one by one, and many of them lose float32's digits."""
    dtype = x.dtype.accumulator
    count = math.prod(positions.shape[:-1])
    most = _MOST_UPDATES if x.size > updates.size else _MOST_UPDATES_TO_A_SMALL_TABLE
    return _WIDER.get(dtype, dtype) if count > most and not _sorts(x.builder) else dtype


def _sorts(b: Builder) -> bool:
    return b.backend == "cuda" and b.target.repeatable and not b.target.partitioned


def _keep_only(kept: Term, positions: Term) -> Term:
    """Moves each position that is not `kept` out of range, each to a different place."""
    b = kept.builder
    outside = ~b.iota((kept.size,), positions.dtype, 0).reshape(kept.shape)
    leading = range(kept.ndim)
    return b.select(kept.broadcast(positions.shape, leading), positions, outside.broadcast(positions.shape, leading))


def _totals_by_sorting(x: Term, updates: Term, positions: Term, axes: Shape, batch: int) -> tuple[Term, Term]:
    """Gives updates and unique positions, without batch axes.

    The last update of each run of equal positions holds the run's total. The other updates are moved out of range.
    """
    window = updates.shape[positions.ndim - 1 :]
    keys, rows, positions = _sorted_updates(x, updates, positions, axes, batch)
    totals = running_sums(keys, rows).reshape((*keys.shape, *window))
    return totals, _keep_only(ends_of_runs(keys), positions)


def _sorted_updates(x: Term, updates: Term, positions: Term, axes: Shape, batch: int) -> tuple[Term, Term, Term]:
    """Sorts the updates stably by position.

    For each update, it returns a key, a flat row, and a position that includes the batch axes.
    """
    b = x.builder
    shape = positions.shape[:-1]
    count = math.prod(shape)
    row_length = math.prod(updates.shape[len(shape) :])
    axes = (*range(batch), *axes)
    lengths = tuple([x.shape[axis] for axis in axes])
    dtype = dtypes.int64 if positions.dtype is dtypes.int64 else _index_dtype((math.prod(lengths), count))
    lanes = [b.iota((*shape, 1), dtype, axis) for axis in range(batch)]
    positions = b.concat([*lanes, positions.to(dtype)], len(shape))
    positions = positions.reshape((count, len(axes)))
    keys, order = sorted_with_order(flat_keys(positions, lengths, dtype), math.prod(lengths))
    order = order.reshape((count, 1))
    rows = gather(updates.reshape((count, row_length)), order, (0,), 0)
    return keys, rows, gather(positions, order, (0,), 0)


def _last_writes(x: Term, positions: Term, axes: Shape, batch: int) -> tuple[Term, Term]:
    """Numbers the writes in order. For each write, returns its number and the number of the last write to its place."""
    b = x.builder
    shape = positions.shape[:-1]
    count = math.prod(shape)
    dtype = _index_dtype((count,))
    order = b.iota((count,), dtype, 0).reshape(shape)
    slots = b.constant(0, dtype, x.shape[:batch] + tuple(x.shape[axis] for axis in axes))
    slot_axes = tuple(range(batch, batch + len(axes)))
    latest = scatter(slots, order, positions, slot_axes, batch, hlo.maximum)
    return order, gather(latest, positions, slot_axes, batch)
