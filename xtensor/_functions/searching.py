"""Finding and counting elements."""

from __future__ import annotations

from typing import Any, overload

from lowering import dtypes
from lowering.dtypes import tensor_type
from xtensor._core.context import as_library
from xtensor._core.operands import as_tensor, default_dtype
from xtensor._core.tensor import Tensor
from xtensor._ops.base import to_integer, to_length
from xtensor._ops.comparison import truth
from xtensor._ops.masks import coordinates, flat_positions, known_count, true_positions_op
from xtensor._ops.primitives import cast, filled, where_op
from xtensor._ops.shapes import concat, ravel, stack
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["argwhere", "bincount", "count_nonzero", "flatnonzero", "nonzero", "where"]


def _nonzero(name: str, x: Any, size: int | None, fill_value: int) -> tuple[Tensor, ...]:
    mask = truth(x, name)
    if not mask.ndim:
        raise ShapeError(f"[{name}] A 0-d tensor has no positions. Give it an axis with x[None].")
    if size is None:
        fix = "Pass size= to fix the length of the result, or use xt.where(x, a, b), which keeps the shape"
        return coordinates(flat_positions(name, mask, fix), mask.shape)
    size = to_length(name, "size", size)
    return _first_nonzero(mask, to_integer(name, "fill_value", fill_value), size=size)


@fused("size")
def _first_nonzero(mask: Tensor, fill_value: Any, size: int) -> tuple[Tensor, ...]:
    positions = true_positions_op(ravel(mask))[:size]
    positions = concat([positions, filled(positions._value.type.with_shape((size - positions.size,)), -1)])
    return tuple([where_op(positions < 0, fill_value, index) for index in coordinates(positions, mask.shape)])


def nonzero(x: Any, /, *, size: int | None = None, fill_value: int = 0) -> tuple[Tensor, ...]:
    """The indices of the nonzero elements in row-major order, one tensor for each axis.

    Under `jit` and `vmap`, pass `size`: the result is cut to that length, or filled with `fill_value`.
    """
    return _nonzero("nonzero", x, size, fill_value)


@overload
def where(condition: Any, /, *, size: int | None = None, fill_value: int = 0) -> tuple[Tensor, ...]: ...


@overload
def where(condition: Any, x1: Any, x2: Any, /) -> Tensor: ...


def where(condition: Any, x1: Any = None, x2: Any = None, /, *, size: int | None = None, fill_value: int = 0) -> Any:
    """`x1` where `condition` holds, else `x2`. An element not selected adds exactly zero to any gradient.

    With `condition` alone, this is `nonzero`.

    >>> xt.where(xt.arange(3) > 0, xt.arange(3), -1).tolist()
    [-1, 1, 2]
    """
    if x1 is None and x2 is None:
        return _nonzero("where", condition, size, fill_value)
    if size is not None:
        raise ArgumentError("[where] size= goes with a condition alone. Leave it out.")
    condition = as_tensor(condition, "where")
    if condition.dtype.kind not in "bV":
        condition = cast(condition, dtypes.bool_.strong)
    return where_op(condition, x1, x2)


def flatnonzero(x: Any, /, *, size: int | None = None, fill_value: int = 0) -> Tensor:
    """`nonzero` of the flattened tensor."""
    return _nonzero("flatnonzero", ravel(x), size, fill_value)[0]


def argwhere(x: Any, /, *, size: int | None = None, fill_value: int = 0) -> Tensor:
    """`nonzero` as a matrix, with a row for each element."""
    x = as_tensor(x, "argwhere")
    with as_library():
        return stack(_nonzero("argwhere", x if x.ndim else x[None], size, fill_value), axis=1)[:, : x.ndim]


def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The number of nonzero elements."""
    mask = truth(x, "count_nonzero")
    return mask.sum(axis, dtype=dtypes.int64 if mask.size >= 2**31 else None, keepdims=keepdims)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0, *, length: int | None = None) -> Tensor:
    """How often each of 0, 1, 2, ... occurs in a vector of integers, or the sum of its `weights`.

    Under `jit` and `vmap`, pass `length`: the result has that length, and values outside it are not counted.
    """
    x = as_tensor(x, "bincount")
    weights = None if weights is None else as_tensor(weights, "bincount")
    if x.dtype.kind not in "biu":
        raise DTypeError(f"[bincount] This counts integers, not {x.dtype}. Cast with xt.astype.")
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ShapeError(f"[bincount] This takes a vector, and weights of the same shape; the shape is {x.shape}.")
    if length is None:
        fix = "Pass length= to fix the length of the result"
        low, high = (known_count("bincount", end(), fix) for end in (x.min, x.max)) if x.size else (0, -1)
        if low < 0:
            raise ArgumentError(f"[bincount] {low} is negative, so it has no bin. Subtract the minimum first.")
        length = max(high + 1, to_integer("bincount", "minlength", minlength))
    return _bincount(x, weights, length=to_length("bincount", "length", length))


@fused("length")
def _bincount(x: Tensor, weights: Tensor | None, length: int) -> Tensor:
    dtype = default_dtype("i") if weights is None else weights[:0].sum().dtype
    bins = where_op((x < 0) | (x >= length), length, cast(x, dtypes.int64.strong))
    counts = filled(tensor_type((length + 1,), dtype.strong), 0)  # the last bin takes the values outside
    return counts.at[bins].add(1 if weights is None else weights, mode="drop")[:length]
