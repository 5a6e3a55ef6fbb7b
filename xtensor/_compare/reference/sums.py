"""References of reductions and matrix products, and the bounds on sums and products in any order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Shape
from xtensor._compare.reference.exact import finite_size
from xtensor._compare.reference.table import Table, ulp, widened

reference = Table()


def _accumulator_info(x: np.ndarray) -> Any:
    return dtypes.finfo(dtypes.BY_NUMPY[x.dtype].accumulator)


def term_sizes(x: np.ndarray) -> np.ndarray:
    """Magnitudes for `sum_bound`. A NaN stays, since no order of summing may lose it."""
    return np.where(np.isnan(x), np.nan, finite_size(x)) if x.dtype.kind != "c" else finite_size(x)


def sum_bound(expected: np.ndarray, count: Any, total: np.ndarray) -> np.ndarray:
    """`count * eps * total`, where `total` sums the terms' sizes and `eps` is that of the accumulator.

    Where a partial sum may overflow, the order decides between a number, an infinity and NaN, so all are allowed.
    """
    info = _accumulator_info(expected)
    bound = count * float(info.eps) * total + (ulp(expected) if expected.dtype.itemsize == 2 else 0)
    return np.where(total + bound > float(info.max), np.inf, bound)


def product_bound(expected: np.ndarray, count: Any, fold: Callable[[Callable[..., Any]], np.ndarray]) -> np.ndarray:
    """`fold(each)` multiplies `each(factor)` over the factors. Any result is allowed where a partial product may
    leave the normal range, or meets a complex factor that is not finite."""
    info = _accumulator_info(expected)

    def size(x: np.ndarray) -> np.ndarray:
        magnitude = np.abs(widened(x))
        if x.dtype.kind == "c":
            return np.where(np.isfinite(magnitude), magnitude + (magnitude == 0), np.inf)
        return np.where((magnitude == 0) | np.isinf(magnitude), 1, magnitude)

    highest, lowest = fold(lambda x: np.maximum(size(x), 1)), fold(lambda x: np.minimum(size(x), 1))
    leaves_range = (highest > float(info.max) / 2) | (lowest < float(info.smallest_normal))
    rounding = (4 if expected.dtype.kind == "c" else 1) * count * float(info.eps) * finite_size(expected)
    return np.where(leaves_range & (count > 1), np.inf, rounding + ulp(expected))


def _count(x: np.ndarray, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _wide_dtype(x: np.ndarray) -> np.dtype[Any]:
    return widened(np.empty(0, x.dtype)).dtype


def _sum_tolerance(expected: np.ndarray, x: np.ndarray, axes: Shape) -> Any:
    return None if x.dtype.kind in "biu" else sum_bound(expected, _count(x, axes), term_sizes(x).sum(axes))


@reference("sum", _sum_tolerance)
def _sum(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.sum(x, axes, _wide_dtype(x))


def _prod_tolerance(expected: np.ndarray, x: np.ndarray, axes: Shape) -> Any:
    return None if x.dtype.kind in "biu" else product_bound(expected, _count(x, axes), lambda each: each(x).prod(axes))


@reference("prod", _prod_tolerance)
def _prod(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.prod(x, axes, _wide_dtype(x))


@reference("max")
def _max(x: np.ndarray, axes: Shape) -> np.ndarray:
    found = np.max(x, axes)
    return found if x.dtype.kind in "biu" else np.where(np.signbit(x).all(axes), -np.abs(found), np.abs(found))


@reference("min")
def _min(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.min(x, axes) if x.dtype.kind in "biu" else -_max(-x, axes)


reference("argmax")(lambda x, axis, **_: np.argmax(widened(x), axis))
reference("argmin")(lambda x, axis, **_: np.argmin(widened(x), axis))


def _contracted(x: np.ndarray, y: np.ndarray, contract: tuple[Shape, Shape], batch: tuple[Shape, Shape]) -> np.ndarray:
    def as_matrices(a: np.ndarray, side: int) -> tuple[np.ndarray, Shape]:
        free = tuple(axis for axis in range(a.ndim) if axis not in contract[side] + batch[side])
        groups = (batch[side], free, contract[side])
        return a.transpose(sum(groups, ())).reshape([_count(a, g) for g in groups]), tuple(a.shape[n] for n in free)

    (left, rows), (right, columns) = as_matrices(x, 0), as_matrices(y, 1)
    return (left @ right.mT).reshape(tuple(x.shape[axis] for axis in batch[0]) + rows + columns)


def _dot_tolerance(expected: np.ndarray, x: np.ndarray, y: np.ndarray, contract: Any, batch: Any, **_: object) -> Any:
    if expected.dtype.kind in "biu":
        return None
    count = _count(x, contract[0]) * (2 if x.dtype.kind == "c" else 1)
    total = _contracted(term_sizes(x), term_sizes(y), contract, batch)
    bound = sum_bound(expected, count, total) + count * float(_accumulator_info(expected).smallest_subnormal)
    if x.dtype.kind == "c":  # which parts an infinity turns into NaN depends on how the products are formed
        ones = np.ones(x.shape), np.ones(y.shape)
        spoiled = _contracted(~np.isfinite(x), ones[1], contract, batch) + _contracted(
            ones[0], ~np.isfinite(y), contract, batch
        )
        return np.where(spoiled > 0, np.inf, bound)
    return bound


@reference("dot", _dot_tolerance)
def _dot(x: np.ndarray, y: np.ndarray, contract: Any, batch: Any, preferred: DType | None) -> np.ndarray:
    if x.dtype.kind in "biu" and preferred is not None:
        summed = np.float64 if preferred.kind in "fc" else preferred.dtype
        x, y = x.astype(summed), y.astype(summed)
    return _contracted(widened(x), widened(y), contract, batch)
