"""References of reductions and matrix products."""

from __future__ import annotations

import math

import numpy as np

from lowering.dtypes import DType, Shape
from xtensor._reference.bounds import (
    MatrixProduct,
    largest_run,
    log_sizes,
    matrix_product_bound,
    peak_of,
    product_bound,
    sum_bound,
    term_sizes,
)
from xtensor._reference.table import Table, Tolerance, widened

reference = Table()

AxesPair = tuple[Shape, Shape]  # some axes of the left operand, and the matching axes of the right


def count_along(x: np.ndarray, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def in_rows(x: np.ndarray, axes: Shape) -> np.ndarray:
    """Returns `x` with `axes` merged into one last axis."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    lengths = [x.shape[axis] for axis in kept]
    return x.transpose(*kept, *axes).reshape(*lengths, count_along(x, axes))


def _wide_dtype(x: np.ndarray) -> np.dtype:
    return widened(np.empty(0, x.dtype)).dtype


def _sum_tolerance(expected: np.ndarray, x: np.ndarray, axes: Shape) -> Tolerance:
    terms = in_rows(widened(x), axes)
    count = count_along(x, axes)
    peak = peak_of(lambda some: terms[..., some].sum(-1), count)
    return sum_bound(expected, count, term_sizes(terms).sum(-1), peak)


@reference("sum", _sum_tolerance)
def _sum(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.sum(x, axes, _wide_dtype(x))


def _prod_tolerance(expected: np.ndarray, x: np.ndarray, axes: Shape) -> Tolerance:
    logs = in_rows(log_sizes(x), axes)
    return product_bound(expected, count_along(x, axes), largest_run(logs), largest_run(-logs))


@reference("prod", _prod_tolerance, signs_zeros=True)
def _prod(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.prod(x, axes, _wide_dtype(x))


@reference("max")
@reference("first_max")
def largest(x: np.ndarray, axes: Shape) -> np.ndarray:
    found = np.max(x, axes)
    if x.dtype.kind in "biu":
        return found
    # NumPy leaves the order of the two zeros to the machine.
    return np.where(np.signbit(x).all(axes), -np.abs(found), np.abs(found))


@reference("min")
def _min(x: np.ndarray, axes: Shape) -> np.ndarray:
    return np.min(x, axes) if x.dtype.kind in "biu" else -largest(-x, axes)


reference("argmax")(lambda x, axis, **_: np.argmax(widened(x), axis))
reference("argmin")(lambda x, axis, **_: np.argmin(widened(x), axis))


def _as_stack(x: np.ndarray, batch: Shape, contract: Shape) -> tuple[np.ndarray, Shape]:
    """Returns `x` as a stack of matrices whose columns are contracted, and the lengths of the axes in their rows."""
    free = tuple(axis for axis in range(x.ndim) if axis not in contract + batch)
    lengths = [count_along(x, axes) for axes in (batch, free, contract)]
    stack = x.transpose(batch + free + contract).reshape(lengths)
    return stack, tuple(x.shape[axis] for axis in free)


def as_matrices(x: np.ndarray, y: np.ndarray, contract: AxesPair, batch: AxesPair) -> MatrixProduct:
    left, rows = _as_stack(widened(x), batch[0], contract[0])
    right, columns = _as_stack(widened(y), batch[1], contract[1])
    shape = tuple(x.shape[axis] for axis in batch[0]) + rows + columns
    return MatrixProduct(left, right.mT, lambda z: z.reshape(shape))


def _dot_tolerance(
    expected: np.ndarray, x: np.ndarray, y: np.ndarray, contract: AxesPair, batch: AxesPair, **_: object
) -> Tolerance:
    left, right, arranged = as_matrices(x, y, contract, batch)
    wide = np.result_type(left, np.float64)
    product = MatrixProduct(left.astype(wide, copy=False), right.astype(wide, copy=False), arranged)
    return matrix_product_bound(expected, x.dtype, product)


@reference("dot", _dot_tolerance)
def _dot(x: np.ndarray, y: np.ndarray, contract: AxesPair, batch: AxesPair, preferred: DType | None) -> np.ndarray:
    if x.dtype.kind in "biu" and preferred is not None:
        summed = np.float64 if preferred.kind in "fc" else preferred.dtype
        x = x.astype(summed)
        y = y.astype(summed)
    left, right, arranged = as_matrices(x, y, contract, batch)
    return arranged(left @ right)
