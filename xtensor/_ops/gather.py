"""Reads and writes at the positions that integer tensors give.

The indices, one for each of `axes`, share a shape. Its first `batch` axes pair with the first `batch` axes of the
operand. What is read or written has that shape, followed by the operand's remaining axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.expand import indexing
from lowering.ir.promotion import Promotion
from xtensor._core.op import Op, Typing
from xtensor._core.tensor import Tensor
from xtensor._ops.base import LinearOp, moved, shifted, written
from xtensor._ops.primitives import batch_all, broadcast, cast, filled, reshaped, where_op, with_axis_moved, zeros_for
from xtensor._ops.ranges import iota


def gathered_shape(operand: Shape, index: Shape, axes: Shape, batch: int) -> Shape:
    return index + tuple([n for axis, n in enumerate(operand) if axis >= batch and axis not in axes])


class _Gather(LinearOp):
    """`mode` says what an index out of range reads: "fill" NaN, "zero" 0, and "clip" the nearest element."""

    def infer(
        self, promotion: Promotion, x: TensorType, *indices: TensorType, axes: Shape, batch: int, mode: str
    ) -> Typing:
        return moved(promotion, x, gathered_shape(x.shape, indices[0].shape, axes, batch), len(indices))

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, *indices: Tensor, **params: Any) -> Any:
        return read_or_zero(tangents[0], *indices, **params)

    def vjp(
        self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, *indices: Tensor, **params: Any
    ) -> Any:
        return [scatter_op(zeros_for(x), cotangent, *indices, **params, combine="add")]

    def batch(self, batched: Sequence[bool], x: Tensor, *indices: Tensor, axes: Shape, batch: int, mode: str) -> Tensor:
        if batch == 0 and not batched[0]:
            return self(x, *batch_all(batched[1:], indices), axes=axes, batch=0, mode=mode)
        if batch == 0 and not any(batched[1:]):
            return with_axis_moved(self(x, *indices, axes=shifted(axes), batch=0, mode=mode), indices[0].ndim, 0)
        return self(*batch_all(batched, [x, *indices]), axes=shifted(axes), batch=batch + 1, mode=mode)


class _Scatter(Op):
    """`combine` is "set", "add", "multiply", "min" or "max". Of several writes to one place, the last is set."""

    def takes_float8(self, **params: Any) -> bool:
        return bool(params["combine"] == "set")

    def infer(
        self, promotion: Promotion, x: TensorType, updates: TensorType, *indices: TensorType, **params: Any
    ) -> Typing:
        return written(promotion, x, updates, len(indices))

    def jvp(self, tangents: Sequence[Any], out: Tensor, *operands: Tensor, combine: str, **place: Any) -> Tensor:
        x, updates, *indices = operands

        def write(base: Tensor, values: Tensor, how: str) -> Tensor:
            return self(base, values, *indices, **place, combine=how)

        def read(source: Tensor) -> Tensor:
            return read_or_zero(source, *indices, **place)

        dx, du = (zeros_for(primal) if t is None else t for t, primal in zip(tangents, (x, updates)))
        if combine in ("add", "set"):
            return write(dx, du, combine)
        if combine == "multiply":
            return _product_tangent(write, read, x, updates, dx, du)
        stays, wins = x == out, updates == read(out)
        count = write(cast(stays, x.dtype.strong), cast(wins, x.dtype.strong), "add")
        return write(where_op(stays, dx, 0), where_op(wins, du, 0), "add") / count

    def vjp(self, cotangent: Tensor, wanted: Any, out: Tensor, *operands: Tensor, combine: str, **place: Any) -> Any:
        x, updates, *indices = operands
        if combine not in ("add", "set"):
            return NotImplemented
        picked = read_or_zero(cotangent, *indices, **place) if wanted[1] else None
        if combine == "add":
            return [cotangent, picked]
        if picked is not None and indices[0].ndim > place["batch"]:
            picked = where_op(_is_last_write(x, updates, indices, **place), picked, 0)
        return [self(cotangent, zeros_for(updates), *indices, **place, combine="set") if wanted[0] else None, picked]

    def batch(
        self, batched: Sequence[bool], *operands: Tensor, axes: Shape, batch: int, mode: str, combine: str
    ) -> Tensor:
        return self(*batch_all(batched, operands), axes=shifted(axes), batch=batch + 1, mode=mode, combine=combine)


gather_op = _Gather(indexing.gather_op)
scatter_op = _Scatter(indexing.scatter_op)


def read_or_zero(x: Any, *indices: Tensor, axes: Shape, batch: int, mode: str) -> Tensor:
    return gather_op(x, *indices, axes=axes, batch=batch, mode="clip" if mode == "clip" else "zero")


def _is_last_write(x: Tensor, updates: Tensor, indices: Sequence[Tensor], axes: Shape, batch: int, mode: str) -> Tensor:
    shape = indices[0].shape
    order = reshaped(iota((indices[0].size,), dtypes.int64), shape)
    slots = filled(tensor_type(x.shape[:batch] + tuple(x.shape[axis] for axis in axes), dtypes.int64.strong), 0)
    place: dict[str, Any] = {"axes": tuple(range(batch, batch + len(axes))), "batch": batch, "mode": mode}
    latest = read_or_zero(scatter_op(slots, order, *indices, **place, combine="max"), *indices, **place)
    return broadcast(reshaped(latest == order, shape + (1,) * (updates.ndim - len(shape))), updates.shape)


def _product_tangent(write: Any, read: Any, x: Tensor, updates: Tensor, dx: Tensor, du: Tensor) -> Tensor:
    """The product of the other factors is the total over this one, with zero factors counted apart."""
    is_zero = updates == 0
    safe = where_op(is_zero, 1, updates)
    nonzero_product = write(x, safe, "multiply")
    zeros = write(zeros_for(x), cast(is_zero, x.dtype.strong), "add")
    # A lone zero is kept as a factor of the others' terms, so that second derivatives see it.
    lone_zero = where_op(
        zeros == 0, 1, where_op(zeros == 1, write(zeros_for(x), where_op(is_zero, updates, 0), "add"), 0)
    )
    through_nonzero = write(zeros_for(x), where_op(is_zero, 0, du / safe), "add") * lone_zero
    other_zero = where_op(
        read(zeros) == 1,
        1,
        where_op(read(zeros) == 2, read(write(zeros_for(x), where_op(is_zero, updates, 0), "add")) - updates, 0),
    )
    through_zero = write(zeros_for(x), where_op(is_zero, du * other_zero, 0), "add")
    factors = write(filled(x._value.type, 1), updates, "multiply")
    return dx * factors + nonzero_product * (through_nonzero + through_zero)
