"""References of reductions and matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowering.dtypes import DType, Shape
from xtensor._reference.bounds import (
    largest_run,
    log_sizes,
    matrix_product_bound,
    peak_of,
    product_bound,
    sum_bound,
    term_sizes,
)
from xtensor._reference.table import Table, widened

reference = Table()


def count_along(x: np.ndarray, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def in_rows(x: np.ndarray, axes: Shape) -> np.ndarray:
    """With `axes` as one last axis."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.transpose(*kept, *axes).reshape(*[x.shape[axis] for axis in kept], count_along(x, axes))


def _wide_dtype(x: np.ndarray) -> np.dtype[Any]:
    return widened(np.empty(0, x.dtype)).dtype


def _sum_tolerance(expected: np.ndarray, x: np.ndarray, axes: Shape) -> Any:
    terms, count = in_rows(widened(x), axes), count_along(x, axes)
    return sum_bound(expected, count, term_sizes(terms).sum(-1), peak_of(lambda some: terms[..., some].sum(-1), count))


@reference("sum", _sum_tolerance)
def _sum(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.sum(x, axes, _wide_dtype(x))


def _prod_tolerance(expected: np.ndarray, x: np.ndarray, axes: Shape) -> Any:
    logs = in_rows(log_sizes(x), axes)
    return product_bound(expected, count_along(x, axes), largest_run(logs), largest_run(-logs))


@reference("prod", _prod_tolerance, signs_zeros=True)
def _prod(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.prod(x, axes, _wide_dtype(x))


@reference("max")
@reference("first_max")
def largest(x: np.ndarray, axes: Shape) -> np.ndarray:
    found = np.max(x, axes)
    return found if x.dtype.kind in "biu" else np.where(np.signbit(x).all(axes), -np.abs(found), np.abs(found))


@reference("min")
def _min(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.min(x, axes) if x.dtype.kind in "biu" else -largest(-x, axes)


reference("argmax")(lambda x, axis, **_: np.argmax(widened(x), axis))
reference("argmin")(lambda x, axis, **_: np.argmin(widened(x), axis))


def as_matrices(x: np.ndarray, y: np.ndarray, contract: Any, batch: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Two stacks of matrices, and what gives their product the shape of the result."""

    def stacked(a: np.ndarray, side: int) -> tuple[np.ndarray, Shape]:
        free = tuple(axis for axis in range(a.ndim) if axis not in contract[side] + batch[side])
        lengths = [count_along(a, axes) for axes in (batch[side], free, contract[side])]
        return a.transpose(batch[side] + free + contract[side]).reshape(lengths), tuple(a.shape[n] for n in free)

    (left, rows), (right, columns) = stacked(widened(x), 0), stacked(widened(y), 1)
    return left, right.mT, lambda z: z.reshape(tuple(x.shape[axis] for axis in batch[0]) + rows + columns)


def _dot_tolerance(expected: np.ndarray, x: np.ndarray, y: np.ndarray, contract: Any, batch: Any, **_: object) -> Any:
    left, right, arranged = as_matrices(x, y, contract, batch)
    wide = np.result_type(left, np.float64)
    return matrix_product_bound(
        expected, x.dtype, left.astype(wide, copy=False), right.astype(wide, copy=False), arranged
    )


@reference("dot", _dot_tolerance)
def _dot(x: np.ndarray, y: np.ndarray, contract: Any, batch: Any, preferred: DType | None) -> np.ndarray:
    if x.dtype.kind in "biu" and preferred is not None:
        summed = np.float64 if preferred.kind in "fc" else preferred.dtype
        x, y = x.astype(summed), y.astype(summed)
    left, right, arranged = as_matrices(x, y, contract, batch)
    return arranged(left @ right)
