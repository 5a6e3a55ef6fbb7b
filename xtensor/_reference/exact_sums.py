"""References of the sums of reproducible mode, in Python's integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.dtypes import DType, Shape
from xtensor._reference import convolution, movement, sums
from xtensor._reference.casts import cast, complex_from
from xtensor._reference.table import widened


def _integers(*arrays: np.ndarray) -> tuple[list[np.ndarray], int]:
    """The finite elements as multiples of one power of two, and its exponent."""
    parts = [np.frexp(np.where(np.isfinite(x), x, 0)) for x in arrays]
    low = min(int(np.min(exponents, initial=0)) for _, exponents in parts)
    whole = [np.asarray((x * 2.0**53).astype(np.int64)).astype(object) << np.asarray(n - low, object) for x, n in parts]
    return [np.asarray(x, object) for x in whole], low - 53


def _nearest(integers: Any, exponent: int, dtype: DType) -> np.ndarray:
    def as_float(n: int) -> float:
        dropped = 0 if dtype.bits == 64 else max(abs(n).bit_length() - 52, 0)
        n, place = n >> dropped | (n % (1 << dropped) != 0), exponent + dropped  # odd, where it rounds again
        try:
            return (n << max(place, 0)) / (1 << max(-place, 0))
        except OverflowError:
            return math.inf if n > 0 else -math.inf

    return cast(np.vectorize(as_float, [np.float64])(np.asarray(integers, object)), dtype)


def _added(add: Callable[..., Any], dtype: DType, *terms: np.ndarray) -> np.ndarray:
    if dtype.kind == "c":
        parts = [x.real for x in terms], [x.imag for x in terms]
        return complex_from(*[_added(add, dtype.component, *part) for part in parts])
    wide = [widened(x) for x in terms]
    special, (integers, exponent) = add(*[np.where(np.isfinite(x), 0, x) for x in wide]), _integers(*wide)
    return np.where(special == 0, _nearest(add(*integers), exponent, dtype), cast(special, dtype))


def _multiplied(left: np.ndarray, right: np.ndarray, dtype: DType, narrow: bool) -> np.ndarray:
    """Of stacks of matrices. For `narrow` operands float64 holds each product, and decides most entries."""
    if left.dtype.kind == "c":
        both, seconds = np.concatenate([left.real, left.imag], 2), [(right.real, -right.imag), (right.imag, right.real)]
        return complex_from(*[_multiplied(both, np.concatenate(z, 1), dtype.component, narrow) for z in seconds])
    left, right, dtype = left.astype(np.float64), right.astype(np.float64), dtype.component
    special = np.matmul(*[np.where(np.isfinite(x), np.sign(x), x) for x in (left, right)])
    near, error = left @ right + 0.0, abs(left) @ abs(right) * ((left.shape[2] + 2) * 2.0**-52)
    low, high = cast(near - error, dtype), cast(near + error, dtype)
    decided = narrow & (low == high) & (np.signbit(low) == np.signbit(high))
    result, undecided = np.where(np.isfinite(special), low, cast(special, dtype)), np.isfinite(special) & ~decided
    for n, i in zip(*np.nonzero(undecided.any(2))):
        (row, columns), exponent = _integers(left[n, i], right[n][:, undecided[n, i]])
        result[n, i, undecided[n, i]] = _nearest(row @ columns, 2 * exponent, dtype)
    return result


def _product(dtype: DType, x: np.ndarray, matrices: Any) -> np.ndarray:
    left, right, arranged = matrices
    return arranged(_multiplied(left, right, dtype, x.real.itemsize <= 4 and x.dtype.kind not in "iu"))


def _sum(dtype: DType, x: np.ndarray, axes: Shape) -> np.ndarray:
    if dtype.kind == "c":
        return complex_from(*[_sum(dtype.component, part, axes) for part in (x.real, x.imag)])
    *shape, length = (rows := sums.in_rows(x, axes)).shape
    terms = rows.reshape(1, math.prod(shape), length).mT
    return _multiplied(np.ones((1, 1, length)), terms, dtype, dtype.bits < 64).reshape(shape)


def _scatter(dtype: DType, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, combine: str, **place: Any) -> Any:
    return _added(lambda x, updates: movement.combined(np.add.at, x, updates, indices, place), dtype, x, updates)


# Each takes the result's dtype before the operands.
EXACT_SUMS: dict[str, Callable[..., np.ndarray]] = {
    "sum": _sum,
    "cumulative_sum": lambda dtype, x, axis: _added(lambda terms: np.cumsum(terms, axis), dtype, x),
    "scatter": _scatter,
    "dot": lambda dtype, x, y, contract, batch, **_: _product(dtype, x, sums.as_matrices(x, y, contract, batch)),
    **{
        op: lambda dtype, x, y, geometry, form=form: _product(dtype, x, form(x, y, geometry))
        for op, form in convolution.AS_PRODUCTS.items()
    },
}
