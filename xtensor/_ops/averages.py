"""The ops behind means and variances. Each divides by `count`, a constant that broadcasts to its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.expand import averages
from lowering.ir.promotion import Promotion
from xtensor._core.op import Op, Typing
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import conj, real
from xtensor._ops.base import LinearOp, as_firm_as, reduced_shape, shifted
from xtensor._ops.primitives import align_batch, batch_all, broadcast, cast, reshaped, sum_op, where_op, with_unit_axes
from xtensor._ops.tips import length_of, pulled_through


class _Average(Op):
    def infer(self, promotion: Promotion, x: TensorType, count: TensorType, axes: Shape, **_: Any) -> Typing:
        return Typing([x.with_shape(reduced_shape(x.shape, axes))])

    def batch(self, batched: Sequence[bool], x: Tensor, count: Tensor, axes: Shape, **params: Any) -> Tensor:
        x = batch_all(batched, [x, count])[0] if not batched[0] else x
        count = align_batch(count, x.ndim - 1 - len(axes)) if batched[1] else count
        return self(x, count, axes=shifted(axes), **params)


def _against(x: Tensor, count: Tensor, out: Tensor, axes: Shape) -> Tensor:
    """`count` as a float that broadcasts against `x`."""
    count = cast(count, x.dtype.component.accumulator.strong)
    return with_unit_axes(broadcast(count, out.shape), x.shape, axes) if count.ndim else count


class _Mean(_Average, LinearOp):
    def vjp(self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, count: Tensor, axes: Shape) -> Any:
        return [broadcast(with_unit_axes(cotangent, x.shape, axes) / _against(x, count, out, axes), x.shape)]


class _MeanSquare(_Average):
    """The mean of `abs(x) ** 2`, or its square `root`, for 32-bit and 64-bit parts."""

    def infer(self, promotion: Promotion, x: TensorType, count: TensorType, axes: Shape, **_: Any) -> Typing:
        return Typing([tensor_type(reduced_shape(x.shape, axes), as_firm_as(x.element, x.dtype.component))])

    def __call__(self, x: Tensor, count: Any, *, axes: Shape, root: bool) -> Any:  # type: ignore[override]
        result = super().__call__(x, count, axes=axes, root=root)
        if not root or local.state.context is None:
            return result
        return reshaped(length_of(x, reshaped(result, reduced_shape(x.shape, axes, keepdims=True))), result.shape)

    def _slopes(self, out: Tensor, x: Tensor, count: Tensor, axes: Shape, root: bool) -> Tensor:
        count = _against(x, count, out, axes)
        # Where the root is zero so is `x`, which makes the slope zero.
        scaled = x / with_unit_axes(where_op(out == 0, 1, out), x.shape, axes) if root else x
        return conj(scaled / (count if root else count * 0.5))

    def jvp(self, tangents: Sequence[Any], out: Tensor, x: Tensor, count: Tensor, axes: Shape, root: bool) -> Tensor:
        return sum_op(real(self._slopes(out, x, count, axes, root) * tangents[0]), axes=axes)

    def vjp(
        self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, count: Tensor, axes: Shape, root: bool
    ) -> list[Tensor]:
        cotangent = with_unit_axes(cotangent, x.shape, axes)
        found = self._slopes(out, x, count, axes, root) * cotangent
        return [pulled_through(x, with_unit_axes(out, x.shape, axes), cotangent, found) if root else found]


mean_op = _Mean(averages.mean_op)
mean_square_op = _MeanSquare(averages.mean_square_op)
