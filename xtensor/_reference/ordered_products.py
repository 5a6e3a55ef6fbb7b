"""References of the products of reproducible mode. Ones are left out, and the other factors are multiplied in pairs
of neighbours, level by level."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.dtypes import DType, Shape
from xtensor._reference import exact, movement
from xtensor._reference.casts import cast


def _times(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(y == 1, x, exact.multiply(x, y))


def _running(x: np.ndarray) -> np.ndarray:
    """Returns the product of each prefix along the first axis, starting with the empty prefix."""
    is_one = x == 1
    products = np.take_along_axis(x, np.argsort(is_one, axis=0, kind="stable"), 0)
    positions = np.arange(len(x))
    for level in range(max(len(x) - 1, 0).bit_length()):
        right_halves = positions[positions >> level & 1 == 1]
        ends_of_left_halves = (right_halves >> level << level) - 1
        products[right_halves] = _times(products[ends_of_left_halves], products[right_halves])
    one = np.ones((1, *x.shape[1:]), x.dtype)
    products = np.take_along_axis(np.concatenate([one, products]), np.cumsum(~is_one, axis=0), 0)
    return np.concatenate([one, products])


def cumulative_prod(dtype: DType, x: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(_running(np.moveaxis(cast(x, dtype.accumulator), axis, 0))[1:], 0, axis)


def prod(dtype: DType, x: np.ndarray, axes: Shape) -> np.ndarray:
    leading = np.moveaxis(cast(x, dtype.accumulator), sorted(axes), range(len(axes)))
    count = math.prod(leading.shape[: len(axes)])
    factors = leading.reshape(count, *leading.shape[len(axes) :])
    return _running(factors)[-1]


def scatter_product(
    dtype: DType, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, combine: str, **place: Any
) -> np.ndarray:
    """Multiplies each element by the product of all the updates that go to it."""

    def multiply(view: np.ndarray, index: tuple[np.ndarray, ...], rows: np.ndarray) -> None:
        lengths = view.shape[: len(index)]
        keys = np.ravel_multi_index(index, lengths)
        order = np.argsort(keys, kind="stable")
        touched, starts = np.unique(keys[order], return_index=True)
        for key, run in zip(touched, np.split(rows[order], starts[1:])):
            position = np.unravel_index(key, lengths)
            view[position] = exact.multiply(view[position], _running(run)[-1])

    return movement.combined(multiply, cast(x, dtype.accumulator), cast(updates, dtype.accumulator), indices, place)


PRODUCTS: dict[str, Callable[..., np.ndarray]] = {"prod": prod, "cumulative_prod": cumulative_prod}
