"""Padded tensors, and the steps that rules take with them.

Padding may hold anything, NaN included. A rule that would read it first replaces it, by selection and never by
multiplying.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from lowering import dtypes
from lowering.dtypes import Shape, TensorType
from lowering.ir.scalars import Scalar
from xtensor._base.polynomials import Polynomial
from xtensor._base.regions import Condition
from xtensor._core.lengths import Lengths, polynomial_of, varies
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._core.values import Value
from xtensor._ops.arithmetic import maximum_op, minimum_op
from xtensor._ops.base import with_length
from xtensor._ops.gather import gather_op
from xtensor._ops.primitives import cast, filled, reshaped, where_op, with_axis_moved
from xtensor._ops.ranges import iota
from xtensor._ops.windows import dynamic_slice_op, pad_op, slice_along
from xtensor._transforms.varying.layouts import ONE, Extent, Layout, capacity_of, is_full, length_of, merged


class Padded(NamedTuple):
    data: Tensor
    layouts: tuple[Layout, ...]  # one for each axis

    @property
    def shape(self) -> tuple[Polynomial, ...]:
        """The true shape."""
        return tuple(map(length_of, self.layouts))

    @property
    def padded_axes(self) -> list[int]:
        return [axis for axis, layout in enumerate(self.layouts) if not is_full(layout)]

    def with_data(self, data: Tensor) -> Padded:
        return Padded(data, self.layouts)

    def with_axis(self, data: Tensor, axis: int, layout: Layout) -> Padded:
        return Padded(data, (*self.layouts[:axis], layout, *self.layouts[axis + 1 :]))


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """`vector`, made to broadcast along one axis of a tensor."""
    return reshaped(vector, with_length((1,) * ndim, axis, vector.shape[0]))


def extended(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """`x` with zeros at the ends of an axis."""
    if not before and not after:
        return x
    none = (0,) * x.ndim
    return pad_op(x, low=with_length(none, axis, before), high=with_length(none, axis, after), interior=none)


def with_capacity(x: Tensor, axis: int, capacity: int) -> Tensor:
    missing = capacity - x.shape[axis]
    return extended(x, axis, 0, missing) if missing > 0 else slice_along(x, axis, 0, capacity)


def selected(condition: Tensor, x: Tensor, other: Tensor | Scalar) -> Tensor:
    """`where`, with exactly the type of `x`."""
    type_ = x._value.type
    other = other if isinstance(other, Tensor) else filled(type_.with_shape(()), other)
    return cast(where_op(condition, x, other), type_.element)


class Padding:
    """Builds one graph. `sizes` holds the true length of each named axis, as a traced scalar."""

    def __init__(self, lengths: Lengths, sizes: Mapping[str, Tensor]) -> None:
        self.lengths = lengths
        self.sizes = sizes
        self.from_lengths: set[Value] = set()  # the Python scalars that the plain call would know while it is traced
        self._scalars: dict[Polynomial, Tensor] = {}
        self._masks: dict[Layout, Tensor] = {}

    def polynomial(self, length: int) -> Polynomial:
        if varies(length) and length.lengths is not self.lengths:
            self.refuse("a length comes from another trace")
        return polynomial_of(length)

    def refuse(self, cause: str) -> NoReturn:
        self.lengths.refuse(cause)

    def is_never_negative(self, polynomial: Polynomial) -> bool:
        return self.lengths.outcome_of(Condition(polynomial + 1, is_equality=False)) is True

    def are_equal(self, first: Polynomial, second: Polynomial) -> bool:
        """Whether they are equal for every size that the trace serves."""
        return first == second or self.lengths.outcome_of(Condition(first - second, is_equality=True)) is True

    def capacity(self, length: Polynomial) -> int:
        return length.number if length.number is not None else max(self.lengths.bounds(length)[1], 1)

    def layout(self, length: Polynomial) -> Layout:
        """The usual layout, which arguments, results and carries have."""
        return (Extent(length, self.capacity(length)),)

    def layouts(self, shape: Shape) -> tuple[Layout, ...]:
        return tuple([self.layout(self.polynomial(length)) for length in shape])

    def padded_type(self, type_: TensorType) -> TensorType:
        return type_.with_shape(tuple(map(capacity_of, self.layouts(type_.shape))))

    def scalar(self, length: Polynomial) -> Tensor:
        """The true value, as an int64. The clamp tells the lowering its bounds, which settles run-time checks."""
        if length not in self._scalars:
            value = cast(as_tensor(length.evaluate(self.sizes), "jit"), dtypes.int64.strong)
            if length.number is None:
                low, high = self.lengths.bounds(length)
                value = minimum_op(maximum_op(value, low), high)
            self._scalars[length] = value
        return self._scalars[length]

    def _digits(self, layout: Layout) -> list[Tensor]:
        """For each place along the axis, its position within each extent."""
        capacity = capacity_of(layout)
        rest = iota((capacity,), dtypes.counting_to(capacity))
        digits = []
        for extent in reversed(layout[1:]):
            digits.append(rest % extent.capacity)
            rest = rest // extent.capacity
        return [rest, *reversed(digits)]

    def _mask(self, layout: Layout) -> Tensor:
        if layout not in self._masks:
            inside = [
                digit < cast(self.scalar(extent.length), digit.dtype.strong)
                for digit, extent in zip(self._digits(layout), layout)
                if not extent.is_full
            ]
            self._masks[layout] = functools.reduce(operator.and_, inside)
        return self._masks[layout]

    def mask(self, x: Padded, axes: Iterable[int] | None = None) -> Tensor | None:
        """Marks the true positions along `axes`, or along all, and broadcasts against `x`. None if all are true."""
        padded_axes = x.padded_axes if axes is None else sorted(set(x.padded_axes).intersection(axes))
        masks = [along(self._mask(x.layouts[axis]), axis, len(x.layouts)) for axis in padded_axes]
        return functools.reduce(operator.and_, masks) if masks else None

    def filled(self, x: Padded, number: Scalar, axes: Iterable[int] | None = None) -> Tensor:
        """The data, with `number` in the padding of `axes`, or of all."""
        mask = self.mask(x, axes)
        return x.data if mask is None or x.data.dtype is dtypes.float0 else selected(mask, x.data, number)

    def is_empty(self, x: Padded) -> bool:
        return not all(self.lengths.decide(Condition(length, is_equality=False)) for length in x.shape)

    def repeating(self, x: Padded) -> Padded:
        """`x`, whose padding repeats its first elements. An op then computes nothing there that it would not anyway."""
        data = x.data
        for axis in x.padded_axes:
            mask = along(self._mask(x.layouts[axis]), axis, data.ndim)
            data = selected(mask, data, slice_along(data, axis, 0, 1))
        return x.with_data(data)

    def shifted(self, x: Tensor, axis: int, offset: Polynomial, capacity: int) -> Tensor:
        """`capacity` elements along an axis, from `offset` on. Those outside `x` are zeros."""
        low, high = self.lengths.bounds(offset)
        before = max(-low, 0)
        x = extended(x, axis, before, max(high + capacity - x.shape[axis], 0))
        if low == high:
            return slice_along(x, axis, low + before, low + before + capacity)
        return dynamic_slice_op(x, self.scalar(offset + before), axes=(axis,), sizes=(capacity,))

    def arranged(self, x: Padded, axis: int, layout: Layout) -> Padded:
        """`x` with another layout along one axis."""
        old = x.layouts[axis]
        if old == layout:
            return x
        if not self.are_equal(length_of(old), length_of(layout)):
            self.refuse(f"the lengths {length_of(old)} and {length_of(layout)} are taken to be equal")
        if len(old) == len(layout) == 1 or not x.data.size:
            return x.with_axis(with_capacity(x.data, axis, capacity_of(layout)), axis, layout)
        places = self._places(old, self._positions(layout))
        found = gather_op(x.data, places, axes=(axis,), batch=0, mode="clip")
        return x.with_axis(with_axis_moved(found, 0, axis), axis, layout)

    def _positions(self, layout: Layout) -> Tensor:
        """For each place along the axis, the position that its element has among the true ones."""
        position, *digits = self._digits(layout)
        for digit, extent in zip(digits, layout[1:]):
            position = position * self.scalar(extent.length) + digit
        return position

    def _places(self, layout: Layout, positions: Tensor) -> Tensor:
        """The inverse of `_positions`."""
        terms = []
        stride = 1
        for extent in reversed(layout[1:]):
            length = maximum_op(self.scalar(extent.length), 1)
            terms.append(positions % length * stride)
            positions = positions // length
            stride *= extent.capacity
        return sum(terms, positions * stride)

    def compact(self, x: Padded, axes: Iterable[int] | None = None) -> Padded:
        """`x` with the usual layout along `axes`, or along all."""
        for axis in range(len(x.layouts)) if axes is None else axes:
            x = self.arranged(x, axis, self.layout(length_of(x.layouts[axis])))
        return x

    def common_layout(self, layouts: Sequence[Layout]) -> Layout:
        """For axes of equal length. One with several extents is kept, since a later reshape will usually undo it."""
        return merged(max(layouts, key=lambda layout: (is_full(layout), len(layout), -capacity_of(layout))))

    def paired(self, values: Sequence[Padded], axes: Sequence[int]) -> list[Padded]:
        """Gives one layout to an axis of each value."""
        layout = self.common_layout([x.layouts[axis] for x, axis in zip(values, axes)])
        return [self.arranged(x, axis, layout) for x, axis in zip(values, axes)]

    def aligned(self, values: Sequence[Padded], shape: Shape) -> tuple[list[Padded], tuple[Layout, ...]]:
        """Values that broadcast to `shape`, made to broadcast with their padding. Also gives the result's layouts."""
        values = list(values)
        layouts = []
        for axis, length in enumerate(map(self.polynomial, shape), -len(shape)):
            having = [n for n, x in enumerate(values) if len(x.layouts) >= -axis]
            long = [n for n in having if self.are_equal(values[n].shape[axis], length)]
            layout = self.common_layout([values[n].layouts[axis] for n in long]) if long else self.layout(length)
            for n in having:
                x = values[n]
                values[n] = self.arranged(x, len(x.layouts) + axis, layout if n in long else self.layout(ONE))
            layouts.append(layout)
        return values, tuple(layouts)
