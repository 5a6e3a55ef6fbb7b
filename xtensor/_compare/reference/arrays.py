"""References of the ops that sort, search, accumulate and average."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from lowering.dtypes import Shape
from xtensor._compare.reference.exact import finite_size
from xtensor._compare.reference.table import Table, ulp, widened

reference = Table()


@reference("argsort")
def _argsort(x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    if not descending:
        return np.argsort(widened(x), axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(_argsort(np.flip(x, axis), axis, False), axis)


@reference("sort")
def _sort(x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    return np.take_along_axis(x, _argsort(x, axis, descending), axis)


@reference("searchsorted")
def _searchsorted(rows: np.ndarray, queries: np.ndarray, right: bool) -> np.ndarray:
    found = [row.searchsorted(some, "right" if right else "left") for row, some in zip(widened(rows), widened(queries))]
    return np.reshape(found, queries.shape)


@reference("true_positions")
def _true_positions(mask: np.ndarray) -> np.ndarray:
    order = np.argsort(~mask, axis=-1, kind="stable")
    return np.where(np.take_along_axis(mask, order, -1), order, -1)


def _rounding(expected: np.ndarray, terms: int, magnitude: Any) -> np.ndarray | None:
    """The error of `terms` roundings in at least float32, and one more in the result's dtype."""
    if expected.dtype.kind in "biu":
        return None
    eps = min(float(ml_dtypes.finfo(expected.dtype).eps), float(np.finfo(np.float32).eps))
    return terms * eps * magnitude + ulp(expected)


def _cumulative_sum_tolerance(expected: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray | None:
    # One part of a complex number may be NaN while the other still rounds.
    sizes = finite_size(x) if x.dtype.kind == "c" else abs(widened(x))
    return _rounding(expected, x.shape[axis], np.cumsum(sizes, axis))


@reference("cumulative_sum", _cumulative_sum_tolerance)
def _cumulative_sum(x: np.ndarray, axis: int) -> np.ndarray:
    return np.cumsum(widened(x), axis)


@reference("cumulative_prod", lambda out, x, axis: _rounding(out, 2 * x.shape[axis], abs(widened(out))))
def _cumulative_prod(x: np.ndarray, axis: int) -> np.ndarray:
    return np.cumprod(widened(x), axis)


@reference("cummax")
def _cummax(x: np.ndarray, axis: int) -> np.ndarray:
    x = widened(x)
    result = np.maximum.accumulate(x, axis)
    if x.dtype.kind != "f":
        return result
    # NumPy leaves the order of the two zeros to the machine.
    return np.where(result == 0, np.where(np.logical_or.accumulate(~np.signbit(x), axis), 0.0, -0.0), result)


@reference("cummin")
def _cummin(x: np.ndarray, axis: int) -> np.ndarray:
    return np.minimum.accumulate(x, axis) if x.dtype.kind in "biu" else -_cummax(-widened(x), axis)


def _terms(x: np.ndarray, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes) + 1


def _unit(x: np.ndarray, axes: Shape) -> np.ndarray:
    """A power of two near the largest magnitude, in units of which no sum leaves the range of float64."""
    largest = np.max(np.maximum(abs(x.real), abs(x.imag)), axes, keepdims=True, initial=0, where=np.isfinite(x))
    return np.ldexp(1.0, np.frexp(largest)[1] - 1)


def _mean_tolerance(expected: np.ndarray, x: np.ndarray, count: np.ndarray, axes: Shape) -> np.ndarray | None:
    return _rounding(expected, _terms(x, axes), _mean(abs(widened(x)), count, axes))


@reference("mean", _mean_tolerance)
def _mean(x: np.ndarray, count: np.ndarray, axes: Shape) -> np.ndarray:
    x = widened(x)
    if x.dtype.kind == "c":
        return np.stack([_mean(part, count, axes) for part in (x.real, x.imag)], -1).view(x.dtype)[..., 0]
    unit = _unit(x, axes)
    return np.sum(x / unit, axes) / widened(count) * unit.squeeze(axes)


@reference("mean_square", lambda out, x, count, axes, root: _rounding(out, _terms(x, axes) + 2, widened(out)))
def _mean_square(x: np.ndarray, count: np.ndarray, axes: Shape, root: bool) -> np.ndarray:
    x = widened(x)
    unit = _unit(x, axes)
    scaled, unit = np.sum((x.real / unit) ** 2 + (x.imag / unit) ** 2, axes) / widened(count), unit.squeeze(axes)
    return np.sqrt(scaled) * unit if root else scaled * unit * unit
