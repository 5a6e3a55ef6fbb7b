"""How far a sum or a product may be from the exact one, in the orders that kernels use.

Each addition errs by at most half an eps of its partial sum. So the worst order of `n` terms may lose
`n * eps * sum(abs(terms))`, which for a long sum is everything. Kernels add runs of neighbouring terms, or of
interleaved ones, and the partial sums of those can be measured. docs/internals/verdict.md has the bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from lowering import dtypes
from xtensor._compare.reference.table import finite_size, ulp, widened

SHORT = 256  # terms, up to which every order is allowed
_PARTS = 16  # blocks, and interleaved lanes, whose sums are measured
_UNSEEN = 32  # roundings of the whole size, for the partial sums that are not measured
_LONGEST_RUN = 2**17  # terms that a kernel may add one by one


def accumulator_info(x: np.ndarray) -> Any:
    return dtypes.finfo(dtypes.BY_NUMPY[x.dtype].accumulator)


def term_sizes(x: np.ndarray) -> np.ndarray:
    """Magnitudes for `sum_bound`. A NaN stays, since no order of summing may lose it."""
    return np.where(np.isnan(x), np.nan, finite_size(x)) if x.dtype.kind != "c" else finite_size(x)


def peak_of(partial: Callable[[slice], np.ndarray], count: int) -> Any:
    """The size of a long sum's partial sums. `partial` adds some of its terms. None if the sum is short."""
    if count <= SHORT:
        return None
    peak = running = lanes = np.zeros(())
    for n in range(_PARTS):
        running = running + partial(slice(n * count // _PARTS, (n + 1) * count // _PARTS))
        peak = np.maximum(peak, finite_size(running))
        lanes = lanes + finite_size(np.asarray(partial(slice(n, None, _PARTS))))
    return peak + lanes / (_PARTS / 2)  # a lane adds only its share of the terms


def roundings(count: Any, total: Any = 1.0, peak: Any = 1.0) -> Any:
    """A sum's error in units of eps, where `total` adds its terms' sizes. The defaults suit positive terms."""
    if peak is None:
        return count * total
    return np.where(count <= SHORT, count * total, _UNSEEN * total + np.minimum(count, _LONGEST_RUN) / 2 * peak)


def sum_bound(expected: np.ndarray, count: Any, total: np.ndarray, peak: Any = None) -> np.ndarray:
    """Where a partial sum may overflow, the order decides between a number, an infinity and NaN, so all are allowed."""
    info = accumulator_info(expected)
    bound = float(info.eps) * roundings(count, total, peak) + (ulp(expected) if expected.dtype.itemsize == 2 else 0)
    return np.where(total + bound > float(info.max), np.inf, bound)


def _factor_sizes(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Magnitudes for the factors of a product, which were widened from `dtype`.

    A tensor core drops the bits of a sum that lie far below its largest exponent. It gives a 16-bit subnormal the
    exponent of the smallest normal number, and a zero that of float32's smallest normal number.
    """
    sizes = term_sizes(x)
    if dtype not in (np.float16, ml_dtypes.bfloat16):
        return sizes
    least = np.where(x == 0, np.finfo(np.float32).smallest_normal, float(ml_dtypes.finfo(dtype).smallest_normal))
    return np.maximum(sizes, least)


def matrix_product_bound(
    expected: np.ndarray, dtype: np.dtype, left: np.ndarray, right: np.ndarray, arranged: Any
) -> np.ndarray:
    """For `arranged(left @ right)`, of stacks of matrices that were widened from `dtype` to 64 bits."""

    def partial(some: slice) -> np.ndarray:
        return arranged(np.ascontiguousarray(left[..., some]) @ np.ascontiguousarray(right[..., some, :]))

    count = left.shape[-1] * (2 if left.dtype.kind == "c" else 1)
    total = arranged(_factor_sizes(left, dtype) @ _factor_sizes(right, dtype))
    bound = sum_bound(expected, count, total, peak_of(partial, left.shape[-1]))
    bound = bound + count * float(accumulator_info(expected).smallest_subnormal)
    if left.dtype.kind != "c":
        return bound

    def meets(test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return arranged(test(left).any(-1, keepdims=True) | test(right).any(-2, keepdims=True))

    # Which parts an infinity turns into NaN depends on how the products are formed.
    return np.select([meets(np.isinf), meets(np.isnan)], [np.inf, np.nan], bound)


def log_sizes(x: np.ndarray) -> np.ndarray:
    """For `product_bound`. Zeros and real infinities round nothing, and a complex infinity may give anything."""
    size = np.abs(widened(x))
    return np.log(np.where((size == 0) | (np.isinf(size) & (x.dtype.kind != "c")), 1, size))


def largest_run(logs: np.ndarray) -> np.ndarray:
    """Over the last axis, a bound on the sum of a run of neighbours, or of interleaved terms."""
    padded = np.pad(logs, [(0, 0)] * (logs.ndim - 1) + [(_PARTS, -logs.shape[-1] % _PARTS)])
    sums = np.cumsum(padded.reshape(*logs.shape[:-1], padded.shape[-1] // _PARTS, _PARTS), -2)
    return (sums - np.minimum.accumulate(sums, -2)).max(-2).sum(-1)


def product_bound(expected: np.ndarray, count: Any, rise: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """The partial products lie between `exp(-fall)` and `exp(rise)`. One that may overflow allows any result, and
    one that may underflow loses what the other factors can make of the smallest number."""
    info = accumulator_info(expected)
    steps = (4 if expected.dtype.kind == "c" else 1) * count
    underflows = np.exp(-fall) < float(info.smallest_normal)
    lost = np.where(underflows, steps * float(info.smallest_subnormal) * np.exp(rise), 0)
    bound = steps * float(info.eps) * finite_size(expected) + ulp(expected) + lost
    vanishes = (np.exp(-fall) < 2 * float(info.smallest_subnormal)) & ~np.isfinite(expected)  # and meets an infinity
    bound = np.where(((np.exp(rise) > float(info.max) / 2) | vanishes) & (count > 1), np.inf, bound)
    return np.where(np.isnan(rise) & np.isnan(expected), np.nan, np.where(np.isnan(rise), np.inf, bound))
