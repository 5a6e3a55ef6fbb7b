"""References of the ops that sort, search, accumulate and average."""

from __future__ import annotations

from typing import Literal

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
from xtensor._reference.table import Table, Tolerance, finite_size, ulp, widened

reference = Table()


@reference("argsort")
def _argsort(x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    if not descending:
        return np.argsort(widened(x), axis, kind="stable")
    # Sorting the flipped array and flipping the result keeps equal elements in their order.
    of_flipped = _argsort(np.flip(x, axis), axis, descending=False)
    return x.shape[axis] - 1 - np.flip(of_flipped, axis)


@reference("sort")
def _sort(x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    return np.take_along_axis(x, _argsort(x, axis, descending), axis)


@reference("searchsorted")
def _searchsorted(rows: np.ndarray, queries: np.ndarray, right: bool) -> np.ndarray:
    side: Literal["left", "right"] = "right" if right else "left"
    found = [row.searchsorted(some, side) for row, some in zip(widened(rows), widened(queries))]
    return np.reshape(found, queries.shape)


@reference("true_positions")
def _true_positions(mask: np.ndarray) -> np.ndarray:
    order = np.argsort(~mask, axis=-1, kind="stable")
    return np.where(np.take_along_axis(mask, order, -1), order, -1)


def _counts(x: np.ndarray, axis: int) -> np.ndarray:
    """Returns the number of terms in each running result."""
    positions: np.ndarray = np.indices(x.shape, sparse=True)[axis]
    return positions + 1


def _cumulative_sum_tolerance(expected: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    # The sum of any run of terms is the difference of two running sums.
    peak = 2 * np.maximum.accumulate(finite_size(_cumulative_sum(x, axis)), axis)
    return sum_bound(expected, _counts(x, axis), np.cumsum(term_sizes(x), axis), peak)


def _cumulative_prod_tolerance(expected: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    def largest(logs: np.ndarray) -> np.ndarray:
        """Returns the largest sum of a run of `logs`, up to each position."""
        sums = np.cumsum(logs, axis)
        lowest_so_far = np.minimum(np.minimum.accumulate(sums, axis), 0)
        return np.maximum.accumulate(sums - lowest_so_far, axis)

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
    has_seen_positive = np.logical_or.accumulate(~np.signbit(x), axis)
    return np.where(result == 0, np.where(has_seen_positive, 0.0, -0.0), result)


@reference("cummin")
def _cummin(x: np.ndarray, axis: int) -> np.ndarray:
    return np.minimum.accumulate(x, axis) if x.dtype.kind in "biu" else -_cummax(-widened(x), axis)


def _unit(x: np.ndarray, axes: Shape) -> np.ndarray:
    """Returns a power of two near the largest magnitude. In this unit, no sum leaves the range of float64."""
    sizes = np.maximum(abs(x.real), abs(x.imag))
    largest = np.max(sizes, axes, keepdims=True, initial=0, where=np.isfinite(x))
    return np.ldexp(1.0, np.frexp(largest)[1] - 1)


def _mean_tolerance(expected: np.ndarray, x: np.ndarray, count: np.ndarray, axes: Shape) -> np.ndarray:
    if x.dtype.kind == "c":  # one part may be NaN while the other still rounds
        real = _mean_tolerance(expected.real, x.real, count, axes)
        imag = _mean_tolerance(expected.imag, x.imag, count, axes)
        return np.fmax(real, imag)
    unit = _unit(widened(x), axes)
    terms = in_rows(widened(x) / unit, axes)
    peak = peak_of(lambda some: terms[..., some].sum(-1), terms.shape[-1])
    eps = float(accumulator_info(expected).eps)
    errors = roundings(terms.shape[-1] + 1, term_sizes(terms).sum(-1), peak) * eps
    return errors / np.maximum(widened(count), 1) * unit.squeeze(axes) + ulp(expected)


@reference("mean", _mean_tolerance)
def _mean(x: np.ndarray, count: np.ndarray, axes: Shape) -> np.ndarray:
    x = widened(x)
    if x.dtype.kind == "c":
        return complex_from(_mean(x.real, count, axes), _mean(x.imag, count, axes))
    unit = _unit(x, axes)
    return np.sum(x / unit, axes) / widened(count) * unit.squeeze(axes)


def _mean_square_tolerance(
    expected: np.ndarray, x: np.ndarray, count: np.ndarray, axes: Shape, root: bool
) -> Tolerance:
    relative = roundings(count_along(x, axes) + 3) * float(accumulator_info(expected).eps)
    return finite_size(expected) * relative + ulp(expected)


@reference("mean_square", _mean_square_tolerance)
def _mean_square(x: np.ndarray, count: np.ndarray, axes: Shape, root: bool) -> np.ndarray:
    x = widened(x)
    unit = _unit(x, axes)
    squares = (x.real / unit) ** 2 + (x.imag / unit) ** 2
    scaled = np.sum(squares, axes) / widened(count)
    unit = unit.squeeze(axes)
    return np.sqrt(scaled) * unit if root else scaled * unit * unit
