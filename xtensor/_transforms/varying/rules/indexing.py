"""Reads and writes at computed positions, which count from the true ends of an axis and are checked against them."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.expand import indexing
from lowering.passes.traced.insert_checks import index_requirement
from xtensor._base.polynomials import Polynomial
from xtensor._core.context import Scope, current_source
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._core.values import Constant
from xtensor._ops.arithmetic import maximum_op, minimum_op
from xtensor._ops.checks import checked
from xtensor._ops.primitives import cast, where_op
from xtensor._ops.windows import Sizes, dynamic_slice_op
from xtensor._transforms.varying.layouts import Layout, capacity_of
from xtensor._transforms.varying.padding import Padded, Padding, extended, selected, with_capacity
from xtensor._transforms.varying.rules.pointwise import or_padding, within
from xtensor._transforms.varying.rules.table import PaddedCall, rule

_LARGEST_INDEX = 2**63 - 1


def _as_int64(index: Tensor) -> Tensor:
    if index._value.type.dtype is dtypes.uint64:
        index = minimum_op(index, _LARGEST_INDEX)
    return cast(index, dtypes.int64.strong)


class _Window:
    """A dynamic window of a padded tensor. `data` is that tensor, made long enough for the window's own padding."""

    def __init__(self, padding: Padding, x: Padded, starts: Sequence[Padded], axes: Shape, sizes: Sizes) -> None:
        self.axes: list[int] = []
        self.starts: list[Tensor] = []
        self.sizes: list[int | None] = []
        layouts: dict[int, Layout | None] = dict(enumerate(x.layouts))
        for start, axis, size in zip(starts, axes, sizes):
            length = padding.polynomial(1 if size is None else size)
            if size is not None and length == x.shape[axis]:
                continue  # it takes the whole axis
            x = padding.compact(x, [axis])
            layout = padding.layout(length)
            first, latest = _clamped(padding, start.data, x.shape[axis] - length)
            missing = latest + capacity_of(layout) - x.data.shape[axis]
            x = x.with_data(extended(x.data, axis, 0, max(missing, 0)))
            self.axes.append(axis)
            self.starts.append(first)
            self.sizes.append(None if size is None else capacity_of(layout))
            layouts[axis] = None if size is None else layout
        self.whole = x
        self.layouts = tuple([layout for layout in layouts.values() if layout is not None])

    def read(self) -> Tensor:
        return dynamic_slice_op(self.whole.data, *self.starts, axes=tuple(self.axes), sizes=tuple(self.sizes))


def _clamped(padding: Padding, start: Tensor, last: Polynomial) -> tuple[Tensor, int]:
    """A start that is moved between 0 and `last`, and the most that it can then be."""
    value = start._value
    if isinstance(value, Constant) and value.number >= 0 and padding.is_never_negative(last - value.number):
        return start, value.number
    return minimum_op(maximum_op(_as_int64(start), 0), padding.scalar(last)), padding.lengths.bounds(last)[1]


@rule(indexing.dynamic_slice_op)
def _read_window(node: PaddedCall, x: Padded, *starts: Padded, axes: Shape, sizes: Sizes) -> Padded:
    window = _Window(node.padding, x, starts, axes, sizes)
    return Padded(window.read(), window.layouts)


@rule(indexing.dynamic_update_slice_op)
def _write_window(node: PaddedCall, x: Padded, update: Padded, *starts: Padded, axes: Shape, sizes: Sizes) -> Padded:
    padding = node.padding
    window = _Window(padding, x, starts, axes, sizes)
    for axis, layout in enumerate(window.layouts):
        update = padding.arranged(update, axis, layout)
    dropped = [axis for axis, size in zip(axes, sizes) if size is None]
    kept = [axis for axis in range(len(x.layouts)) if axis not in dropped]
    mask = padding.mask(update, [place for place, axis in enumerate(kept) if axis in window.axes])
    new = update.data
    if mask is not None:  # the update's padding must not cover true elements
        new = selected(mask, new, cast(window.read(), new._value.type.element))
    whole = window.whole
    data = node.apply(whole.data, new, *window.starts, axes=tuple(window.axes), sizes=tuple(window.sizes))
    for axis, layout in enumerate(whole.layouts):
        data = with_capacity(data, axis, capacity_of(layout))
    return whole.with_data(data)


def _aligned_indices(
    padding: Padding, x: Padded, indices: Sequence[Padded], axes: Shape, batch: int
) -> tuple[Padded, list[Padded]]:
    x = padding.compact(x, axes)
    found = list(indices)
    for axis in range(len(found[0].layouts)):
        if axis < batch:
            x, *found = padding.paired([x, *found], [axis] * (1 + len(found)))
        else:
            found = padding.paired(found, [axis] * len(found))
    return x, found


def _checked_index(node: PaddedCall, index: Padded, length: int) -> Tensor:
    """Makes the check that the lowering would make of this op, on the true indices and against the true length."""
    call = node.call
    source = current_source()
    if not call.checked or call.params["mode"] != "fill" or source.backward:
        return index.data
    requirement = index_requirement(call.op, length)
    right = or_padding(node.padding, index.with_data(within(node.padding, index.data, requirement)))
    with Scope(local.state.context, call.settings, source):
        return checked(index.data, requirement._replace(ranges=()), right)


def _positions(node: PaddedCall, x: Padded, indices: Sequence[Padded], axes: Shape, mode: str) -> list[Tensor]:
    """The indices, counted from the start. One that is out of range points past the padding too."""
    positions = []
    for index, axis in zip(indices, axes):
        given = _as_int64(_checked_index(node, index, node.call.operands[0].shape[axis]))
        length = node.padding.scalar(x.shape[axis])
        wrapped = where_op(given < 0, given + length, given)
        if mode == "clip":
            wrapped = maximum_op(minimum_op(wrapped, length - 1), 0)
        positions.append(where_op((wrapped >= 0) & (wrapped < length), wrapped, x.data.shape[axis]))
    return positions


def _gathered_layouts(x: Padded, index: Padded, axes: Shape, batch: int) -> tuple[Layout, ...]:
    rest = [layout for axis, layout in enumerate(x.layouts) if axis >= batch and axis not in axes]
    return (*index.layouts, *rest)


@rule(indexing.gather_op)
def _gather(node: PaddedCall, x: Padded, *given: Padded, axes: Shape, batch: int, mode: str) -> Padded:
    x, indices = _aligned_indices(node.padding, x, given, axes, batch)
    positions = _positions(node, x, indices, axes, mode)
    found = node.unchecked().apply(x.data, *positions, mode="fill" if mode == "clip" else mode)
    return Padded(found, _gathered_layouts(x, indices[0], axes, batch))


@rule(indexing.scatter_op)
def _scatter(
    node: PaddedCall, x: Padded, updates: Padded, *given: Padded, axes: Shape, batch: int, mode: str, combine: str
) -> Padded:
    padding = node.padding
    x, indices = _aligned_indices(padding, x, given, axes, batch)
    for axis, layout in enumerate(_gathered_layouts(x, indices[0], axes, batch)):
        updates = padding.arranged(updates, axis, layout)
    first, *others = _positions(node, x, indices, axes, mode)
    first = padding.filled(indices[0].with_data(first), x.data.shape[axes[0]])  # so that padding writes nothing
    return x.with_data(node.unchecked().apply(x.data, updates.data, first, *others, mode="fill"))
