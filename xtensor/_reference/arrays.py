"""References of the ops that sort, search, accumulate and average."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowering.dtypes import Shape
from xtensor._reference.bounds import (
    accumulator_info,
    log_sizes,
    peak_of,
    product_bound,
    roundings,
    sum_bound,
    term_sizes,
)
from xtensor._reference.casts import complex_from
from xtensor._reference.sums import count_along, in_rows
from xtensor._reference.table import Table, finite_size, ulp, widened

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


def _counts(x: np.ndarray, axis: int) -> Any:
    return np.indices(x.shape, sparse=True)[axis] + 1


def _cumulative_sum_tolerance(expected: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    peak = 2 * np.maximum.accumulate(finite_size(_cumulative_sum(x, axis)), axis)  # a run is a difference of two
    return sum_bound(expected, _counts(x, axis), np.cumsum(term_sizes(x), axis), peak)


def _cumulative_prod_tolerance(expected: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    def largest(logs: np.ndarray) -> np.ndarray:
        sums = np.cumsum(logs, axis)
        return np.maximum.accumulate(sums - np.minimum(np.minimum.accumulate(sums, axis), 0), axis)

    return product_bound(expected, _counts(x, axis), largest(log_sizes(x)), largest(-log_sizes(x)))


@reference("cumulative_sum", _cumulative_sum_tolerance, signs_zeros=True)
def _cumulative_sum(x: np.ndarray, axis: int) -> np.ndarray:
    return np.cumsum(widened(x), axis)


@reference("cumulative_prod", _cumulative_prod_tolerance, signs_zeros=True)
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


def _unit(x: np.ndarray, axes: Shape) -> np.ndarray:
    """A power of two near the largest magnitude, in units of which no sum leaves the range of float64."""
    largest = np.max(np.maximum(abs(x.real), abs(x.imag)), axes, keepdims=True, initial=0, where=np.isfinite(x))
    return np.ldexp(1.0, np.frexp(largest)[1] - 1)


def _mean_tolerance(expected: np.ndarray, x: np.ndarray, count: np.ndarray, axes: Shape) -> np.ndarray:
    if x.dtype.kind == "c":  # one part may be NaN while the other still rounds
        return np.fmax(*[_mean_tolerance(part(expected), part(x), count, axes) for part in (np.real, np.imag)])
    unit = _unit(widened(x), axes)
    terms = in_rows(widened(x) / unit, axes)
    peak = peak_of(lambda some: terms[..., some].sum(-1), terms.shape[-1])
    errors = roundings(terms.shape[-1] + 1, term_sizes(terms).sum(-1), peak) * float(accumulator_info(expected).eps)
    return errors / np.maximum(widened(count), 1) * unit.squeeze(axes) + ulp(expected)


@reference("mean", _mean_tolerance)
def _mean(x: np.ndarray, count: np.ndarray, axes: Shape) -> np.ndarray:
    x = widened(x)
    if x.dtype.kind == "c":
        return complex_from(_mean(x.real, count, axes), _mean(x.imag, count, axes))
    unit = _unit(x, axes)
    return np.sum(x / unit, axes) / widened(count) * unit.squeeze(axes)


def _mean_square_tolerance(expected: np.ndarray, x: np.ndarray, count: np.ndarray, axes: Shape, root: bool) -> Any:
    relative = roundings(count_along(x, axes) + 3) * float(accumulator_info(expected).eps)
    return finite_size(expected) * relative + ulp(expected)


@reference("mean_square", _mean_square_tolerance)
def _mean_square(x: np.ndarray, count: np.ndarray, axes: Shape, root: bool) -> np.ndarray:
    x = widened(x)
    unit = _unit(x, axes)
    scaled, unit = np.sum((x.real / unit) ** 2 + (x.imag / unit) ** 2, axes) / widened(count), unit.squeeze(axes)
    return np.sqrt(scaled) * unit if root else scaled * unit * unit
