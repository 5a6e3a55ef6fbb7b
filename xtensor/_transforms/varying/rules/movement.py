"""Ops that make or move elements."""

from __future__ import annotations

from collections.abc import Iterable

from lowering.dtypes import Shape
from lowering.expand import movement
from xtensor._base.polynomials import Polynomial
from xtensor._ops.base import with_length
from xtensor._ops.primitives import cast, reshaped
from xtensor._ops.windows import pad_op, slice_op, span_of, update_op
from xtensor._transforms.varying.layouts import Layout, capacity_of, merged, regrouped
from xtensor._transforms.varying.padding import Padded, Padding, with_capacity
from xtensor._transforms.varying.rules.table import PaddedCall, rule


@rule(movement.full_op, movement.iota_op)
def _created(node: PaddedCall, *operands: Padded, shape: Shape, **params: object) -> Padded:
    layouts = node.padding.layouts(shape)
    return Padded(node.apply(*[x.data for x in operands], shape=tuple(map(capacity_of, layouts))), layouts)


@rule(movement.broadcast_to_op)
def _broadcast(node: PaddedCall, x: Padded, shape: Shape) -> Padded:
    (x,), layouts = node.padding.aligned([x], shape)
    return Padded(node.apply(x.data, shape=tuple(map(capacity_of, layouts))), layouts)


@rule(movement.transpose_op)
def _transpose(node: PaddedCall, x: Padded, axes: Shape) -> Padded:
    return Padded(node.apply(x.data), tuple([x.layouts[axis] for axis in axes]))


@rule(movement.reshape_op)
def _reshape(node: PaddedCall, x: Padded, shape: Shape) -> Padded:
    lengths = [node.padding.polynomial(length) for length in shape]
    layouts = regrouped(x.layouts, lengths)
    if layouts is None:
        x, layouts = _moved_for_reshape(node.padding, x, lengths)
    return Padded(node.apply(x.data, shape=tuple(map(capacity_of, layouts))), tuple(layouts))


def _count_equal(first: Iterable[Polynomial], second: Iterable[Polynomial]) -> int:
    """How many lengths two shapes share before their first difference."""
    count = 0
    for one, other in zip(first, second):
        if one != other:
            break
        count += 1
    return count


def _moved_for_reshape(padding: Padding, x: Padded, shape: list[Polynomial]) -> tuple[Padded, list[Layout]]:
    """Moves the elements to where a plain reshape finds them. The axes that stay at either end are left alone."""
    leading = _count_equal(shape, x.shape)
    trailing = _count_equal(reversed(shape[leading:]), reversed(x.shape[leading:]))
    before = x.layouts[:leading]
    after = x.layouts[len(x.layouts) - trailing :]
    old = x.layouts[leading : len(x.layouts) - trailing]
    new = [padding.layout(length) for length in shape[leading : len(shape) - trailing]]
    flat_layouts = (*before, merged(extent for layout in old for extent in layout), *after)
    flat = Padded(reshaped(x.data, tuple(map(capacity_of, flat_layouts))), flat_layouts)
    moved = padding.arranged(flat, leading, merged(extent for layout in new for extent in layout))
    return moved, [*before, *new, *after]


@rule(movement.flip_op)
def _flip(node: PaddedCall, x: Padded, axes: Shape) -> Padded:
    x = node.padding.compact(x, axes)
    data = node.apply(x.data)
    for axis in axes:
        capacity = data.shape[axis]
        data = node.padding.shifted(data, axis, -x.shape[axis] + capacity, capacity)
    return x.with_data(data)


@rule(movement.concat_op)
def _concat(node: PaddedCall, *operands: Padded, axis: int) -> Padded:
    padding = node.padding
    parts = [padding.compact(part, [axis]) for part in operands]
    for other in range(len(node.shape)):
        if other != axis:
            parts = padding.paired(parts, [other] * len(parts))
    layout = padding.layout(padding.polynomial(node.shape[axis]))
    whole = node.apply(*[part.data for part in parts])
    # Each part then moves up to the true end of the one before. No part starts later than it does in `whole`.
    start = Polynomial.constant(0)
    place = 0
    for part in parts:
        if start.number != place and part.data.size:
            data = cast(part.data, whole._value.type.element)
            whole = update_op(whole, data, padding.scalar(start), axes=(axis,), sizes=(data.shape[axis],))
        start += part.shape[axis]
        place += part.data.shape[axis]
    return parts[0].with_axis(with_capacity(whole, axis, capacity_of(layout)), axis, layout)


@rule(movement.slice_op)
def _slice(node: PaddedCall, x: Padded, starts: Shape, stops: Shape, steps: Shape) -> Padded:
    padding = node.padding
    for axis, (start, step) in enumerate(zip(map(padding.polynomial, starts), steps)):
        count = padding.polynomial(node.shape[axis])
        if count == x.shape[axis] and step == 1:
            continue
        layout = padding.layout(count)
        data = padding.shifted(padding.compact(x, [axis]).data, axis, start, span_of(capacity_of(layout), step))
        if step > 1:
            origin = (0,) * data.ndim
            data = slice_op(data, starts=origin, stops=data.shape, steps=with_length((1,) * data.ndim, axis, step))
        x = x.with_axis(data, axis, layout)
    return x


@rule(movement.pad_op)
def _pad(node: PaddedCall, x: Padded, low: Shape, high: Shape, interior: Shape) -> Padded:
    padding = node.padding
    for axis, (before, gap) in enumerate(zip(map(padding.polynomial, low), interior)):
        length = padding.polynomial(node.shape[axis])
        if length == x.shape[axis] and not before.terms and not gap:
            continue
        data = padding.filled(padding.compact(x, [axis]), 0, [axis])
        if gap:
            none = (0,) * data.ndim
            data = pad_op(data, low=none, high=none, interior=with_length(none, axis, gap))
        layout = padding.layout(length)
        x = x.with_axis(padding.shifted(data, axis, -before, capacity_of(layout)), axis, layout)
    return x
