"""How far a sum or a product may be from the exact one, in the orders that kernels use.

Each addition errs by at most half an eps of its partial sum. So the worst order of `n` terms may lose
`n * eps * sum(abs(terms))`, which for a long sum is everything. Kernels add runs of neighbouring terms, or of
interleaved ones, and the partial sums of those can be measured. docs/internals/verdict.md has the bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lowering import dtypes
from xtensor._reference.table import finite_size, ulp, widened

SHORT = 256  # up to this many terms, every order of summing is allowed
_PARTS = 16  # the sums of this many blocks, and of as many interleaved lanes, are measured
_UNSEEN = 32  # this many roundings of the total size are allowed for partial sums that are not measured
_LONGEST_RUN = 2**17  # the most terms that a kernel may add one by one


class MatrixProduct(NamedTuple):
    """An op written as `arranged(left @ right)`, where `left` and `right` are stacks of matrices."""

    left: np.ndarray
    right: np.ndarray
    arranged: Callable[[np.ndarray], np.ndarray]


def accumulator_info(x: np.ndarray) -> Any:
    return dtypes.finfo(dtypes.BY_NUMPY[x.dtype].accumulator)


def term_sizes(x: np.ndarray) -> np.ndarray:
    """Returns the magnitudes that `sum_bound` needs. A real NaN stays, since no order of summing may lose it."""
    if x.dtype.kind == "c":
        return finite_size(x)
    return np.where(np.isnan(x), np.nan, finite_size(x))


def peak_of(partial: Callable[[slice], np.ndarray], count: int) -> np.ndarray | None:
    """Measures the partial sums of a long sum, or returns None for a short sum. `partial` adds a slice of the terms."""
    if count <= SHORT:
        return None
    peak = running = lanes = np.zeros(())
    for n in range(_PARTS):
        block = slice(n * count // _PARTS, (n + 1) * count // _PARTS)
        running = running + partial(block)
        peak = np.maximum(peak, finite_size(running))
        lanes = lanes + finite_size(np.asarray(partial(slice(n, None, _PARTS))))
    return peak + lanes / (_PARTS / 2)  # a lane adds only its share of the terms


def roundings(
    count: np.ndarray | int, total: np.ndarray | float = 1.0, peak: np.ndarray | float | None = 1.0
) -> np.ndarray:
    """Returns a sum's error in units of eps. `total` is the sum of the terms' sizes, and `peak` is from `peak_of`.

    The defaults give the relative error of a sum of positive terms.
    """
    if peak is None:
        return np.asarray(count * total)
    if_long = _UNSEEN * total + np.minimum(count, _LONGEST_RUN) / 2 * peak
    return np.where(count <= SHORT, count * total, if_long)


def sum_bound(
    expected: np.ndarray, count: np.ndarray | int, total: np.ndarray, peak: np.ndarray | None = None
) -> np.ndarray:
    """Returns the tolerance of a sum.

    Where a partial sum may overflow, the order decides between a number, an infinity and NaN, so all are allowed.
    """
    info = accumulator_info(expected)
    last_rounding = ulp(expected) if expected.dtype.itemsize == 2 else 0  # from the accumulator to a 16-bit result
    bound = float(info.eps) * roundings(count, total, peak) + last_rounding
    return np.where(total + bound > float(info.max), np.inf, bound)


def _factor_sizes(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns the magnitudes of the factors of a product, which were widened from `dtype`.

    A tensor core drops the bits of a sum that lie far below its largest exponent. It gives a 16-bit subnormal the
    exponent of the smallest normal number, and a zero the exponent of float32's smallest normal number.
    """
    sizes = term_sizes(x)
    if dtype not in (np.float16, ml_dtypes.bfloat16):
        return sizes
    least = np.where(x == 0, np.finfo(np.float32).smallest_normal, float(ml_dtypes.finfo(dtype).smallest_normal))
    return np.maximum(sizes, least)


def matrix_product_bound(expected: np.ndarray, dtype: np.dtype, product: MatrixProduct) -> np.ndarray:
    """Returns the tolerance of a product whose factors were widened from `dtype` to 64 bits."""
    left, right, arranged = product

    def partial(some: slice) -> np.ndarray:
        return arranged(np.ascontiguousarray(left[..., some]) @ np.ascontiguousarray(right[..., some, :]))

    count = left.shape[-1] * (2 if left.dtype.kind == "c" else 1)
    total = arranged(_factor_sizes(left, dtype) @ _factor_sizes(right, dtype))
    bound = sum_bound(expected, count, total, peak_of(partial, left.shape[-1]))
    bound = bound + count * float(accumulator_info(expected).smallest_subnormal)
    if left.dtype.kind != "c":
        return bound

    def meets(test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        in_row = test(left).any(-1, keepdims=True)
        in_column = test(right).any(-2, keepdims=True)
        return arranged(np.asarray(in_row | in_column))

    # Which parts an infinity turns into NaN depends on how the products are formed.
    return np.select([meets(np.isinf), meets(np.isnan)], [np.inf, np.nan], bound)


def log_sizes(x: np.ndarray) -> np.ndarray:
    """Returns the logarithms of the magnitudes of a product's factors.

    Zeros and real infinities round nothing, so they count as 1. A complex infinity may give anything.
    """
    size = np.abs(widened(x))
    is_real_infinity = np.isinf(size) & (x.dtype.kind != "c")
    return np.log(np.where((size == 0) | is_real_infinity, 1, size))


def largest_run(logs: np.ndarray) -> np.ndarray:
    """Bounds the sum of any run of neighbouring or interleaved terms along the last axis."""
    *leading, length = logs.shape
    padding = [(0, 0)] * len(leading) + [(_PARTS, -length % _PARTS)]
    padded = np.pad(logs, padding)
    by_lane = padded.reshape(*leading, padded.shape[-1] // _PARTS, _PARTS)
    sums = np.cumsum(by_lane, -2)
    return (sums - np.minimum.accumulate(sums, -2)).max(-2).sum(-1)


def product_bound(expected: np.ndarray, count: np.ndarray | int, rise: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """Returns the tolerance of a product whose partial products lie between `exp(-fall)` and `exp(rise)`.

    A partial product that may overflow allows any result. A partial product that may underflow loses as much as the
    other factors can make of the smallest number.
    """
    info = accumulator_info(expected)
    steps = (4 if expected.dtype.kind == "c" else 1) * count
    underflows = np.exp(-fall) < float(info.smallest_normal)
    lost = np.where(underflows, steps * float(info.smallest_subnormal) * np.exp(rise), 0)
    bound = steps * float(info.eps) * finite_size(expected) + ulp(expected) + lost
    overflows = np.exp(rise) > float(info.max) / 2
    zero_meets_infinity = (np.exp(-fall) < 2 * float(info.smallest_subnormal)) & ~np.isfinite(expected)
    bound = np.where((overflows | zero_meets_infinity) & (count > 1), np.inf, bound)
    with_nan_factor = np.where(np.isnan(expected), np.nan, np.inf)
    return np.where(np.isnan(rise), with_nan_factor, bound)
