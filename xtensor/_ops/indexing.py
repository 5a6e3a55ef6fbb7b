"""`x[index]`, `x[index] = value` and `x.at[index]`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import Shape, tensor_type
from xtensor._core.context import as_library
from xtensor._core.lengths import for_any_lengths
from xtensor._core.operands import as_tensor
from xtensor._core.state import local
from xtensor._core.tensor import ROW, Tensor, float0_error, wrap
from xtensor._ops.arithmetic import divide_op, maximum_op, minimum_op, multiply_op
from xtensor._ops.base import to_axis, with_length
from xtensor._ops.checks import unchecked
from xtensor._ops.creation import asarray
from xtensor._ops.gather import gather_op, scatter_op
from xtensor._ops.index_plan import IndexPlan, check_range, index_item, is_mask
from xtensor._ops.primitives import (
    adapted,
    add_op,
    broadcast,
    broadcasts_to,
    cast,
    filled,
    inverse_permutation,
    reshaped,
    transposed,
    where_op,
)
from xtensor._ops.promote import joined, settled
from xtensor._ops.quotients import scatter_quotient
from xtensor._ops.ranges import iota
from xtensor._ops.shapes import flip_op, ravel
from xtensor._ops.windows import dynamic_slice_op, slice_op, spread, update_op, window_shape
from xtensor.errors import ArgumentError, DTypeError, IndexingError, ShapeError

__all__ = ["take", "take_along_axis"]

_DENSE = {(int, int, NoneType), (int, NoneType, NoneType), (NoneType, int, NoneType)}  # the parts of a plain slice
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": add_op,
    "multiply": multiply_op,
    "divide": divide_op,
    "min": minimum_op,
    "max": maximum_op,
}


def _window(x: Tensor, plan: IndexPlan) -> Tensor:
    return dynamic_slice_op(x, *plan.starts, axes=tuple(plan.axes), sizes=tuple(plan.sizes)) if plan.axes else x


def _view(x: Tensor, plan: IndexPlan) -> Tensor:
    x = _window(x, plan)
    if max(plan.steps, default=1) > 1:
        x = slice_op(x, starts=(0,) * x.ndim, stops=x.shape, steps=tuple(plan.steps))
    if plan.flipped:
        x = flip_op(x, axes=tuple(plan.flipped))
    return reshaped(x, tuple(plan.view))


@for_any_lengths
def _with_view(x: Tensor, plan: IndexPlan, view: Tensor) -> Tensor:
    """The inverse of `_view`: `x` with `view` written back."""
    axes, sizes, steps = tuple(plan.axes), tuple(plan.sizes), tuple(plan.steps)
    dense = window_shape(x.shape, axes, sizes)
    view = reshaped(view, tuple([-(-n // step) for n, step in zip(dense, steps)]))
    if plan.flipped:
        view = flip_op(view, axes=tuple(plan.flipped))
    if view.shape != dense:
        origin = (0,) * len(dense)
        written = spread(filled(tensor_type(view.shape, dtypes.bool_.strong), True), dense, origin, steps)
        view = where_op(written, spread(view, dense, origin, steps), _window(x, plan))
    return update_op(x, view, *plan.starts, axes=axes, sizes=sizes)


def _indices(plan: IndexPlan) -> list[Tensor]:
    # A scalar keeps its 64 bits.
    return [broadcast(cast(i, i._value.type.dtype.strong) if plan.block else i, plan.block) for i in plan.arrays]


def _mode(mode: str | None, fill_value: Any = None) -> str | None:
    if mode not in (None, "fill", "drop", "clip"):
        raise ArgumentError(f'[at] mode must be None, "fill", "drop" or "clip", not {mode!r}.')
    if fill_value is not None and mode in (None, "clip"):
        raise ArgumentError('[at] fill_value is what an index out of range reads. Pass mode="fill" with it.')
    return "fill" if mode == "drop" else mode


def _checked_unless(mode: str | None) -> Any:
    return unchecked() if mode else contextlib.nullcontext()


def _gathered(x: Tensor, indices: list[Tensor], axes: Shape, batch: int, mode: str | None, fill_value: Any) -> Tensor:
    with _checked_unless(mode):
        found = gather_op(x, *indices, axes=axes, batch=batch, mode=mode or "fill")
    if fill_value is None:
        return found
    fill_value = _new_values("at[].get", found, fill_value, "set")
    with as_library():
        for index, axis in zip(indices, axes):
            outside = (index < -x.shape[axis]) | (index >= x.shape[axis])
            found = where_op(reshaped(outside, index.shape + (1,) * (found.ndim - index.ndim)), fill_value, found)
    return found


def getitem(x: Tensor, index: Any, mode: str | None = None, fill_value: Any = None) -> Tensor:
    shape = x._value.type.shape
    # The commonest two indices, x[i] and x[a:b], need no plan.
    if type(index) is int:
        if shape and 0 <= index < shape[0]:
            return dynamic_slice_op(x, index, axes=(0,), sizes=(None,))
    elif type(index) is slice and shape and type(shape[0]) is int:  # a length that varies needs the plan
        kinds = type(index.start), type(index.stop), type(index.step)
        if kinds in _DENSE:
            start, stop, _ = index.indices(shape[0])
            if 0 < stop - start < shape[0]:
                return dynamic_slice_op(x, start, axes=(0,), sizes=(stop - start,))
    plan = IndexPlan(shape, index, mode)
    result = _view(x, plan)
    if plan.arrays:
        return transposed(_gathered(result, _indices(plan), tuple(plan.array_axes), 0, mode, fill_value), plan.order)
    return wrap(settled(x)._value) if result is x else result


def _new_values(name: str, x: Tensor, value: Any, combine: str) -> Tensor:
    """`value` in the dtype of `x`. Assignment casts as NumPy's does; accumulation refuses a higher kind."""
    value = asarray(value, dtype=x.dtype) if isinstance(value, list | tuple) else value
    if type(value) is int and x.dtype.kind in "fc" and abs(value) >= 2**63:
        value = asarray(value, dtype=x.dtype)
    value = as_tensor(value, name)
    if dtypes.float0 in (x.dtype, value.dtype):
        if x.dtype is not value.dtype and (x.dtype is dtypes.float0 or combine != "add"):
            raise float0_error(name)
        return cast(value, x._value.type.element)
    joined(name, x, value, accepts="biuf" if combine in ("min", "max") else "biufc")
    if value.dtype.rank > x.dtype.rank and (combine != "set" or value.dtype.kind == "c"):
        raise DTypeError(f"[{name}] {value.dtype} values do not fit a {x.dtype} tensor. Cast one with xt.astype.")
    return adapted(value, x._value.type.element)


@for_any_lengths
def _filling(name: str, value: Tensor, shape: Shape) -> Tensor:
    surplus = max(value.ndim - len(shape), 0)
    lengths = value.shape[surplus:]
    if set(value.shape[:surplus]) - {1} or not broadcasts_to(lengths, shape):
        raise ShapeError(f"[{name}] Values of shape {value.shape} do not broadcast to the indexed shape {shape}.")
    return broadcast(reshaped(value, lengths), shape)


@for_any_lengths
def updated(x: Tensor, index: Any, value: Any, combine: str = "set", mode: str | None = None) -> Tensor:
    name = f"at[].{combine}"
    x = settled(x)
    value = _new_values(name, x, value, combine)
    mask = index[0] if type(index) is tuple and len(index) == 1 else index
    if is_mask(mask) and value.size == 1 and mask.shape == x.shape[: mask.ndim] and x.dtype is not dtypes.float0:
        with as_library():  # the shape does not depend on the mask's values, so this works under `jit`
            value = reshaped(value, ())
            selected = reshaped(as_tensor(mask, name), mask.shape + (1,) * (x.ndim - mask.ndim))
            return where_op(selected, value if combine == "set" else _COMBINE[combine](x, value), x)
    plan = IndexPlan(x.shape, index, mode)
    with as_library():
        if plan.arrays:
            gathered, order = plan.gathered, plan.order
            value = _filling(name, value, tuple([gathered[axis] for axis in order]))
            value = transposed(value, inverse_permutation(order))
            place = {"axes": tuple(plan.array_axes), "batch": 0, "mode": mode or "fill"}
            scatter = scatter_quotient if combine == "divide" else functools.partial(scatter_op, combine=combine)
            with _checked_unless(mode):
                view = scatter(_view(x, plan), value, *_indices(plan), **place)
            if not plan.axes and not plan.flipped and view.shape == x.shape:
                return view
        else:
            view = _filling(name, value, tuple(plan.view))
            view = view if combine == "set" else _COMBINE[combine](_view(x, plan), view)
        return wrap(x._value) if x.dtype is dtypes.float0 else _with_view(x, plan, view)


class _Probe:
    """Finds how many references the target of an assignment has if nothing else holds it."""

    references = 0

    def __setitem__(self, index: Any, value: Any) -> None:
        locals()  # as in `setitem`
        _Probe.references = sys.getrefcount(self)


_Probe()[0] = 0


def setitem(x: Tensor, index: Any, value: Any) -> None:
    context = local.state.context
    if context is not None and x._owner not in (context.token, ROW):
        raise ArgumentError(
            f"[setitem] This tensor is an argument of {context.description}, or was captured from outside it, and "
            "the caller would not see the change. Use y = x.at[i].set(v), or assign into x.copy()."
        )
    # Before Python 3.13 a debugger leaves a copy of the variables on the frame. This makes it so in every case.
    locals()
    # From Python 3.14 a local variable's own reference is not counted here.
    unnamed = sys.getrefcount(x) <= _Probe.references and id(x) not in map(id, sys._getframe(1).f_locals.values())
    if unnamed or x._owner is ROW:
        what = "copy of a row" if x._owner is ROW else "temporary copy"
        raise ArgumentError(
            f"[setitem] This assigns into a {what}, so the tensor that it came from would not change. "
            "Index that one in a single step, as in x[i, j] = v, or give a .copy() a name and assign into that."
        )
    x._value = updated(x, index, value)._value


class Indexer:
    """`x.at`."""

    __slots__ = ("_x",)

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Selection:
        return Selection(self._x, index)


class Selection:
    """`x.at[index]`. Each method returns a new tensor. A repeated index is applied each time it appears.

    An index out of range raises, unless `mode` says what it means: "clip" uses the nearest element, "drop" writes
    nothing, and "fill" reads `fill_value`, by default NaN or 0.
    """

    __slots__ = ("_index", "_x")

    def __init__(self, x: Tensor, index: Any) -> None:
        self._x, self._index = x, index

    def get(self, *, mode: str | None = None, fill_value: Any = None) -> Tensor:
        return getitem(self._x, self._index, _mode(mode, fill_value), fill_value)

    def set(self, values: Any, *, mode: str | None = None) -> Tensor:
        return updated(self._x, self._index, values, "set", _mode(mode))

    def add(self, values: Any, *, mode: str | None = None) -> Tensor:
        return updated(self._x, self._index, values, "add", _mode(mode))

    def subtract(self, values: Any, *, mode: str | None = None) -> Tensor:
        x = settled(self._x)
        return updated(x, self._index, -_new_values("at[].subtract", x, values, "add"), "add", _mode(mode))

    def divide(self, values: Any, *, mode: str | None = None) -> Tensor:
        """Integers give the default float."""
        x = cast(self._x, joined("at[].divide", settled(self._x), lift="f"))
        return updated(x, self._index, values, "divide", _mode(mode))

    def multiply(self, values: Any, *, mode: str | None = None) -> Tensor:
        return updated(self._x, self._index, values, "multiply", _mode(mode))

    def min(self, values: Any, *, mode: str | None = None) -> Tensor:
        return updated(self._x, self._index, values, "min", _mode(mode))

    def max(self, values: Any, *, mode: str | None = None) -> Tensor:
        return updated(self._x, self._index, values, "max", _mode(mode))


def take(
    x: Any, indices: Any, /, axis: int | None = None, *, mode: str | None = None, fill_value: Any = None
) -> Tensor:
    """The elements at `indices` along an axis, or of the flattened tensor.

    `mode` is that of `x.at[i].get`, except that "clip" takes a negative index to 0, as NumPy does.

    >>> xt.take(xt.asarray([10, 20]), [1, 5], mode="fill", fill_value=-1).tolist()
    [20, -1]
    """
    x = ravel(x) if axis is None else as_tensor(x, "take")
    indices = index_item(indices)
    if is_mask(indices) or type(indices) is bool or not isinstance(indices, int | Tensor | np.ndarray):
        raise IndexingError("[take] The indices must be integers. For a mask or a slice, use x[index].")
    if mode == "clip":
        with as_library():
            indices = maximum_op(indices, 0) if isinstance(indices, Tensor) else indices * (indices > 0)
    index = (slice(None),) * to_axis("take", axis or 0, x.ndim) + (indices,)
    return getitem(x, index, _mode(mode, fill_value), fill_value)


@for_any_lengths
def take_along_axis(
    x: Any, indices: Any, /, axis: int = -1, *, mode: str | None = None, fill_value: Any = None
) -> Tensor:
    """For each position of the other axes, the elements at `indices` along `axis`."""
    x = as_tensor(x, "take_along_axis")
    given = indices
    indices = as_tensor(given, "take_along_axis")
    axis = to_axis("take_along_axis", axis, x.ndim)
    if indices.dtype.kind not in "iu":
        raise IndexingError(f"[take_along_axis] The indices must be integers, not {indices.dtype}.")
    pairs = list(zip(x.shape, indices.shape))
    others = pairs[:axis] + pairs[axis + 1 :]
    if indices.ndim != x.ndim or any(n != m and 1 not in (n, m) for n, m in others):
        raise ShapeError(
            f"[take_along_axis] Indices of shape {indices.shape} must broadcast against shape {x.shape} on every "
            f"axis but {axis}."
        )
    shape = tuple([m if a == axis or n == 1 else n for a, (n, m) in enumerate(pairs)])
    if isinstance(given, np.ndarray) and 0 not in shape:
        check_range(given, x.shape[axis], _mode(mode))
    with as_library():
        x = broadcast(x, with_length(shape, axis, x.shape[axis]))
        after = [iota(shape, dtypes.int32, a) for a in range(axis + 1, x.ndim)]
        axes = tuple(range(axis, x.ndim))
        return _gathered(x, [broadcast(indices, shape), *after], axes, axis, _mode(mode, fill_value), fill_value)
