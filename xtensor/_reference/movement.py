"""References of the ops that make, move and index elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import Shape, TensorType
from lowering.ir.graph import Params
from lowering.ir.kernels import Kernel
from xtensor._reference.bounds import SHORT, log_sizes, peak_of, product_bound, sum_bound, term_sizes
from xtensor._reference.table import Table, Tolerance, finite_size, widened

reference = Table()

for _name in ("copy", "transfer", "shard", "stop_gradient", "checked", "marker"):
    reference(_name)(lambda x, *others, **_: x)
for _name in ("full", "broadcast_to"):
    reference(_name)(lambda x, shape, **_: np.broadcast_to(x, shape))

reference("reshape")(lambda x, shape: x.reshape(shape))
reference("transpose")(lambda x, axes: x.transpose(axes))
reference("flip")(lambda x, axes: np.flip(x, axes))
reference("concat")(lambda *parts, axis: np.concatenate(parts, axis))
reference("slice")(lambda x, starts, stops, steps: x[tuple(map(slice, starts, stops, steps))])
reference("barrier")(lambda *operands, waiting: list(operands[:waiting]))


def _within_declared_error(
    expected: np.ndarray | list[np.ndarray], *_: np.ndarray, kernel: Kernel, count: int
) -> list[Tolerance]:
    assert kernel.tolerance is not None
    rtol, atol = kernel.tolerance
    results = expected if isinstance(expected, list) else [expected]
    if rtol == 0 and atol == 0:
        return [None] * len(results)
    return [None if x.dtype.kind in "biu" else atol + rtol * finite_size(x) for x in results]


@reference("kernel", _within_declared_error)
def _composite(*operands: np.ndarray, count: int, **_: object) -> list[np.ndarray]:
    """A kernel should give what its formula gave."""
    return list(operands[:count])


@reference("callback")
def _callback(*operands: np.ndarray, function: Callable[..., Any], **_: object) -> list[np.ndarray]:
    return list(function(*operands))


@reference("embedded")
def _embedded(data: bytes, result: TensorType) -> np.ndarray:
    return np.frombuffer(data, result.dtype.dtype).reshape(result.shape)


@reference("iota")
def _iota(shape: Shape, axis: int, **_: object) -> np.ndarray:
    return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)


@reference("pad")
def _pad(x: np.ndarray, low: Shape, high: Shape, interior: Shape) -> np.ndarray:
    """Inserts the zeros between elements, adds the positive padding, and cuts off the negative padding."""
    spread_shape = [n + max(n - 1, 0) * gap for n, gap in zip(x.shape, interior)]
    spread = np.zeros(spread_shape, x.dtype)
    spread[tuple(slice(None, None, gap + 1) for gap in interior)] = x
    grown_shape = []
    placed = []
    kept = []
    for before, n, after in zip(low, spread_shape, high):
        start = max(before, 0)
        length = start + n + max(after, 0)
        grown_shape.append(length)
        placed.append(slice(start, start + n))
        kept.append(slice(max(-before, 0), length + min(after, 0)))
    grown = np.zeros(grown_shape, x.dtype)
    grown[tuple(placed)] = spread
    return grown[tuple(kept)]


def _window(
    shape: Shape, starts: Sequence[np.ndarray], axes: Shape, sizes: Sequence[int | None]
) -> tuple[int | slice, ...]:
    """Returns the index of a window, moved so that it fits in `shape`. A size of None drops its axis."""
    index: list[int | slice] = [slice(None)] * len(shape)
    for start, axis, size in zip(starts, axes, sizes):
        first = min(max(int(start), 0), shape[axis] - (1 if size is None else size))
        index[axis] = first if size is None else slice(first, first + size)
    return tuple(index)


@reference("dynamic_slice")
def _dynamic_slice(x: np.ndarray, *starts: np.ndarray, **window: Any) -> np.ndarray:
    return x[_window(x.shape, starts, **window)]


@reference("dynamic_update_slice")
def _dynamic_update_slice(x: np.ndarray, update: np.ndarray, *starts: np.ndarray, **window: Any) -> np.ndarray:
    result = x.copy()
    result[_window(x.shape, starts, **window)] = update
    return result


def _indexed(
    x: np.ndarray, indices: Sequence[np.ndarray], axes: Shape, batch: int, mode: str
) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]:
    """Prepares a gather or a scatter.

    Returns a view of `x` with the indexed axes first, an index into that view for the positions that are in range, and
    a mask of those positions.
    """
    shape = indices[0].shape
    columns: list[np.ndarray] = list(np.indices(shape, sparse=True)[:batch])
    inside = np.ones(shape, bool)
    for index, axis in zip(indices, axes):
        length = x.shape[axis]
        index = (np.minimum(index, length) if index.dtype == np.uint64 else index).astype(np.int64)
        index = np.where(index < 0, index + length, index)
        columns.append(np.clip(index, 0, length - 1) if mode == "clip" else index)
        inside &= (columns[-1] >= 0) & (columns[-1] < length)
    view = np.moveaxis(x, axes, range(batch, batch + len(axes)))
    return view, tuple(np.broadcast_to(column, shape)[inside] for column in columns), inside


@reference("gather")
def _gather(x: np.ndarray, *indices: np.ndarray, **place: Any) -> np.ndarray:
    view, index, inside = _indexed(x, indices, **place)
    nan = complex(math.nan, math.nan) if x.dtype.kind == "c" else math.nan
    missing = 0 if x.dtype.kind in "biu" or place["mode"] == "zero" else nan
    result = np.full(inside.shape + view.shape[len(index) :], missing, x.dtype)
    result[inside] = view[index]
    return result


def combined(
    how: Callable[..., object], x: np.ndarray, updates: np.ndarray, indices: Sequence[np.ndarray], place: Params
) -> np.ndarray:
    """Returns `x` after a scatter. `how` applies the updates in place, as `np.add.at` does."""
    result = np.array(x)
    view, index, inside = _indexed(result, indices, **place)
    how(view, index, updates[inside])
    return result


def _scatter_tolerance(
    expected: np.ndarray, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, combine: str, **place: Any
) -> Tolerance:
    if combine not in ("add", "multiply"):
        return None

    def total(each: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return combined(np.add.at, each(x), each(updates), indices, place)

    def partial(some: slice) -> np.ndarray:
        result = np.zeros_like(widened(x))
        view = np.moveaxis(result, place["axes"], indexed)
        np.add.at(view, tuple(column[some] for column in index), terms[some])
        return result

    count = total(lambda a: np.ones(a.shape))
    if combine == "multiply":
        rise = total(lambda a: np.maximum(log_sizes(a), 0))
        fall = total(lambda a: np.maximum(-log_sizes(a), 0))
        return product_bound(expected, count, rise, fall)
    _, index, inside = _indexed(x, indices, **place)
    terms = widened(updates)[inside]
    indexed = range(place["batch"], len(index))
    peak = peak_of(partial, len(terms) if count.max(initial=0) > SHORT else 0)
    return sum_bound(expected, count, total(term_sizes), None if peak is None else peak + term_sizes(x))


@reference("scatter", _scatter_tolerance)
def _scatter(x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, combine: str, **place: Any) -> np.ndarray:
    if combine == "set":  # NumPy keeps the last of several writes
        return combined(np.ndarray.__setitem__, x, updates, indices, place)
    ufunc = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}[combine]
    result = combined(ufunc.at, widened(x), widened(updates), indices, place)
    if combine in ("min", "max") and x.dtype.kind not in "biu":  # -0 is below +0
        x_signs = np.copysign(1, widened(x))
        update_signs = np.copysign(1, widened(updates))
        signs = combined(ufunc.at, x_signs, update_signs, indices, place)
        return np.copysign(result, signs)
    return result
