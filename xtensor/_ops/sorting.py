"""Sorting. Every sort is stable, NaN is larger than any number, and the two zeros are equal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.expand import sorting
from lowering.ir.promotion import Promotion, holds_every_value
from xtensor._core.context import as_library, library
from xtensor._core.op import Op, Typing
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import imag, real
from xtensor._ops.base import AlongAxis, promoted_element, to_axis, to_integer
from xtensor._ops.comparison import isnan
from xtensor._ops.indexing import take, take_along_axis
from xtensor._ops.primitives import batch_all, cast, reshaped, where_op
from xtensor._ops.promote import comparable, joined
from xtensor._ops.ranges import index_dtype
from xtensor._ops.shapes import along_axis
from xtensor._ops.windows import slice_along
from xtensor.errors import ArgumentError, ShapeError

__all__ = ["argsort", "searchsorted", "sort", "top_k"]


class _Sort(AlongAxis):
    def infer(self, promotion: Promotion, x: TensorType, axis: int, descending: bool) -> Typing:
        promoted_element(self.name, promotion, [x], "biuf")
        return Typing([x])

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, axis: int, descending: bool) -> Tensor:
        return take_along_axis(tangents[0], argsort_op(x, axis=axis, descending=descending), axis, mode="clip")


class _Argsort(_Sort):
    differentiable = False

    def infer(self, promotion: Promotion, x: TensorType, axis: int, descending: bool) -> Typing:
        promoted_element(self.name, promotion, [x], "biuf")
        return Typing([x.with_element(index_dtype(promotion, x.shape[axis]).strong)])


class _Searchsorted(Op):
    """Searches each row of a matrix for the elements in the same row of another, of the same dtype."""

    differentiable = False

    def infer(self, promotion: Promotion, rows: TensorType, queries: TensorType, right: bool) -> Typing:
        return Typing([tensor_type(queries.shape, index_dtype(promotion, rows.shape[1]).strong)])

    def batch(self, batched: Sequence[bool], rows: Tensor, queries: Tensor, right: bool) -> Tensor:
        if not batched[0]:  # the lanes share the rows, which are not copied
            size, count, length = queries.shape
            found = self(rows, reshaped(queries.swapaxes(0, 1), (count, size * length)), right=right)
            return reshaped(found, (count, size, length)).swapaxes(0, 1)
        rows, queries = batch_all(batched, [rows, queries])
        matrices = [reshaped(x, (math.prod(x.shape[:2]), x.shape[2])) for x in (rows, queries)]
        return reshaped(self(*matrices, right=right), queries.shape)


sort_op = _Sort(sorting.sort_op)
argsort_op = _Argsort(sorting.argsort_op)
searchsorted_op = _Searchsorted(sorting.searchsorted_op)


@library
def _complex_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """NumPy's order: by real part, then by imaginary part, with every number before anything that holds a NaN."""
    order = argsort_op(imag(x), axis=axis, descending=descending)
    for key in (real(x), cast(where_op(isnan(real(x)), 2, isnan(x)), dtypes.uint8.strong)):
        refined = argsort_op(take_along_axis(key, order, axis), axis=axis, descending=descending)
        order = take_along_axis(order, refined, axis)
    return order


def argsort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort `x` along an axis. Equal elements keep their order, whatever `stable` says."""
    x, axis = along_axis("argsort", x, axis)
    if x.dtype.kind == "c":
        return _complex_order(x, axis, bool(descending))
    return argsort_op(x, axis=axis, descending=bool(descending))


def sort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along an axis. NaN counts as the largest value, so it comes last unless `descending`."""
    x, axis = along_axis("sort", x, axis)
    if x.dtype.kind == "c":
        return take_along_axis(x, _complex_order(x, axis, bool(descending)), axis)
    return sort_op(x, axis=axis, descending=bool(descending))


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def top_k(x: Any, /, k: int, axis: int = -1, *, mode: str = "largest") -> TopK:
    """The `k` "largest" or "smallest" elements along an axis, best first, and their positions. Of equal
    elements the earlier comes first, and NaN counts as the largest value."""
    x, k = as_tensor(x, "top_k"), to_integer("top_k", "k", k)
    axis = to_axis("top_k", axis, x.ndim)
    joined("top_k", x, accepts="biuf")
    if mode not in ("largest", "smallest"):
        raise ArgumentError(f'[top_k] mode must be "largest" or "smallest", not {mode!r}.')
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"[top_k] k is {k}, but axis {axis} has {x.shape[axis]} elements. Use 0 to {x.shape[axis]}.")
    indices = slice_along(argsort_op(x, axis=axis, descending=mode == "largest"), axis, 0, k)
    return TopK(take_along_axis(x, indices, axis, mode="clip"), indices)


def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each element of `x2` would go in the sorted vector `x1`: before equal elements, or to their "right".
    Integers of any two dtypes compare exactly."""
    x1, x2 = as_tensor(x1, "searchsorted"), as_tensor(x2, "searchsorted")
    if side not in ("left", "right"):
        raise ArgumentError(f'[searchsorted] side must be "left" or "right", not {side!r}.')
    if x1.ndim != 1:
        raise ShapeError(f"[searchsorted] The sorted tensor must have one axis, but its shape is {x1.shape}.")
    if sorter is not None:
        if as_tensor(sorter, "searchsorted").shape != x1.shape:
            raise ShapeError(f"[searchsorted] sorter must have the shape {x1.shape} of the tensor that it sorts.")
        x1 = take(x1, sorter)
    joined("searchsorted", x1, x2, accepts="biuf")
    if x1.dtype.kind not in "iu" or x2.dtype.kind not in "iu":
        x1, x2 = comparable("searchsorted", x1, x2)
        return _search(x1, x2, side)
    with as_library():
        x2 = cast(x2, x2._value.type.dtype.strong)  # a scalar keeps its 64 bits
        found = _search(x1, cast(x2, x1.dtype.strong), side)
        if holds_every_value(x1.dtype, x2.dtype):
            return found
        low, high = x1.dtype.limits
        return where_op(x2 < low, 0, where_op(x2 > high, x1.size, found))


def _search(vector: Tensor, queries: Tensor, side: str) -> Tensor:
    rows = [reshaped(x, (1, x.size)) for x in (vector, queries)]
    return reshaped(searchsorted_op(*rows, right=side == "right"), queries.shape)
