"""References of the sums of reproducible mode, in Python's integers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.dtypes import DType, Shape
from lowering.expand.geometry import Geometry
from xtensor._reference import convolution, movement, sums
from xtensor._reference.bounds import MatrixProduct
from xtensor._reference.casts import cast, complex_from
from xtensor._reference.table import widened


def _integers(*arrays: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Writes all finite elements as multiples of one power of two. Returns the multiples, and the power's exponent."""
    split = [np.frexp(np.where(np.isfinite(x), x, 0)) for x in arrays]
    lowest = min(int(np.min(exponents, initial=0)) for _, exponents in split)
    multiples = []
    for fractions, exponents in split:
        significands = np.asarray((fractions * 2.0**53).astype(np.int64)).astype(object)
        shifts = np.asarray(exponents - lowest, object)
        multiples.append(np.asarray(significands << shifts, object))
    return multiples, lowest - 53


def _nearest(integers: np.ndarray, exponent: int, dtype: DType) -> np.ndarray:
    """Rounds `integers * 2**exponent` once, to `dtype`."""

    def as_float(n: int) -> float:
        # For a narrower dtype, the number is first rounded to odd, so that the cast below is its only real rounding.
        dropped = 0 if dtype.bits == 64 else max(abs(n).bit_length() - 52, 0)
        is_inexact = n % (1 << dropped) != 0
        n >>= dropped
        if is_inexact:
            n |= 1
        place = exponent + dropped
        try:
            return (n << max(place, 0)) / (1 << max(-place, 0))
        except OverflowError:
            return math.inf if n > 0 else -math.inf

    return cast(np.vectorize(as_float, [np.float64])(np.asarray(integers, object)), dtype)


def _added(add: Callable[..., np.ndarray], dtype: DType, *terms: np.ndarray) -> np.ndarray:
    """Computes `add(*terms)` exactly, and rounds once. `add` may do nothing but add elements."""
    if dtype.kind == "c":
        real = _added(add, dtype.component, *[x.real for x in terms])
        imag = _added(add, dtype.component, *[x.imag for x in terms])
        return complex_from(real, imag)
    wide = [widened(x) for x in terms]
    non_finite = add(*[np.where(np.isfinite(x), 0, x) for x in wide])
    integers, exponent = _integers(*wide)
    return np.where(non_finite == 0, _nearest(add(*integers), exponent, dtype), cast(non_finite, dtype))


def _multiplied(left: np.ndarray, right: np.ndarray, dtype: DType, narrow: bool) -> np.ndarray:
    """Multiplies stacks of matrices exactly, and rounds once.

    If the operands are `narrow`, float64 holds each term exactly, and a float64 sum decides most entries.
    """
    dtype = dtype.component
    if left.dtype.kind == "c":
        parts = np.concatenate([left.real, left.imag], 2)
        real = _multiplied(parts, np.concatenate([right.real, -right.imag], 1), dtype, narrow)
        imag = _multiplied(parts, np.concatenate([right.imag, right.real], 1), dtype, narrow)
        return complex_from(real, imag)
    left = left.astype(np.float64)
    right = right.astype(np.float64)
    # A product of signs cannot overflow, so it is NaN or infinite exactly where the true product is.
    signs = [np.where(np.isfinite(x), np.sign(x), x) for x in (left, right)]
    of_signs = np.matmul(*signs)
    is_finite = np.isfinite(of_signs)

    near = left @ right + 0.0
    error = abs(left) @ abs(right) * ((left.shape[2] + 2) * 2.0**-52)
    low = cast(near - error, dtype)
    high = cast(near + error, dtype)
    decided = narrow & (low == high) & (np.signbit(low) == np.signbit(high))
    result = np.where(is_finite, low, cast(of_signs, dtype))

    undecided = is_finite & ~decided
    for n, i in zip(*np.nonzero(undecided.any(2))):
        (row, columns), exponent = _integers(left[n, i], right[n][:, undecided[n, i]])
        result[n, i, undecided[n, i]] = _nearest(row @ columns, 2 * exponent, dtype)
    return result


def _product(dtype: DType, x: np.ndarray, product: MatrixProduct) -> np.ndarray:
    narrow = x.real.itemsize <= 4 and x.dtype.kind not in "iu"
    return product.arranged(_multiplied(product.left, product.right, dtype, narrow))


def _sum(dtype: DType, x: np.ndarray, axes: Shape) -> np.ndarray:
    if dtype.kind == "c":
        return complex_from(_sum(dtype.component, x.real, axes), _sum(dtype.component, x.imag, axes))
    rows = sums.in_rows(x, axes)
    *shape, length = rows.shape
    terms = rows.reshape(1, math.prod(shape), length).mT
    return _multiplied(np.ones((1, 1, length)), terms, dtype, dtype.bits < 64).reshape(shape)


def _cumulative_sum(dtype: DType, x: np.ndarray, axis: int) -> np.ndarray:
    return _added(lambda terms: np.cumsum(terms, axis), dtype, x)


def _scatter(
    dtype: DType, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, combine: str, **place: Any
) -> np.ndarray:
    return _added(lambda x, updates: movement.combined(np.add.at, x, updates, indices, place), dtype, x, updates)


def _dot(
    dtype: DType, x: np.ndarray, y: np.ndarray, contract: sums.AxesPair, batch: sums.AxesPair, **_: object
) -> np.ndarray:
    return _product(dtype, x, sums.as_matrices(x, y, contract, batch))


def _convolution(op: str, dtype: DType, x: np.ndarray, y: np.ndarray, geometry: Geometry) -> np.ndarray:
    return _product(dtype, x, convolution.AS_PRODUCTS[op](x, y, geometry))


# Each function takes the result's dtype before the operands.
EXACT_SUMS: dict[str, Callable[..., np.ndarray]] = {
    "sum": _sum,
    "cumulative_sum": _cumulative_sum,
    "scatter": _scatter,
    "dot": _dot,
    **{op: functools.partial(_convolution, op) for op in convolution.AS_PRODUCTS},
}
