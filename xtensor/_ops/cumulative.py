"""Running sums, products and extremes along an axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lowering.dtypes import TensorType, tensor_type
from lowering.expand import cumulative
from lowering.ir.promotion import Promotion
from xtensor._core.context import as_library
from xtensor._core.lengths import larger
from xtensor._core.op import Op, Typing
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.base import AlongAxis, LinearOp, promoted_element, with_length
from xtensor._ops.checks import unchecked
from xtensor._ops.dtype_functions import cast_as_asked
from xtensor._ops.matrices import widened
from xtensor._ops.primitives import cast, filled, summed_element, where_op, with_axis_moved
from xtensor._ops.shapes import along_axis, concat_op, flip_op
from xtensor.errors import ArgumentError

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum"]


class _Cumulative(AlongAxis):
    def infer(self, promotion: Promotion, x: TensorType, axis: int) -> Typing:
        promoted_element(self.name, promotion, [x])
        element = summed_element(promotion, x)
        return Typing([x.with_element(element)], element.dtype, (True,))


class _CumulativeSum(_Cumulative, LinearOp):
    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, axis: int) -> Any:
        return [flip_op(self(flip_op(cotangent, axes=(axis,)), axis=axis), axes=(axis,))]


def _doublings(length: int) -> Iterator[int]:
    return (1 << n for n in range(larger(0, length - 1).bit_length()))


def _leading_and_wide(axis: int, *tensors: Any) -> list[Tensor]:
    return [with_axis_moved(widened(x), axis, 0) for x in tensors]


class _CumulativeProd(_Cumulative):
    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, axis: int) -> Tensor:
        """The product rule over spans that double, which needs no division and so is right at zeros."""
        x, t = _leading_and_wide(axis, x, tangents[0])
        for span in _doublings(x.shape[0]):
            t = concat_op(t[:span], t[span:] * x[:-span] + x[span:] * t[:-span], axis=0)
            x = concat_op(x[:span], x[span:] * x[:-span], axis=0)
        return with_axis_moved(t, 0, axis)


class _CumulativeExtremum(_Cumulative):
    def infer(self, promotion: Promotion, x: TensorType, axis: int) -> Typing:
        promoted_element(self.name, promotion, [x], "biuf")
        return Typing([x])

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, axis: int) -> Tensor:
        """Ties share the derivative, as in `max`: each stretch of equal results averages over its winners."""
        x, out, t = _leading_and_wide(axis, x, out, tangents[0])
        winners = (x == out) | (x != x)
        sums = [where_op(winners, t, 0), cast(winners, x.dtype.strong)]
        for span in _doublings(x.shape[0]):
            earlier = out[:-span]
            same = (out[span:] == earlier) | (earlier != earlier)
            sums = [concat_op(s[:span], s[span:] + where_op(same, s[:-span], 0), axis=0) for s in sums]
        return with_axis_moved(sums[0] / sums[1], 0, axis)


cumulative_sum_op = _CumulativeSum(cumulative.cumulative_sum_op)
cumulative_prod_op = _CumulativeProd(cumulative.cumulative_prod_op)
cummax_op = _CumulativeExtremum(cumulative.cummax_op)
cummin_op = _CumulativeExtremum(cumulative.cummin_op)


def product_of_the_others(x: Tensor, axis: int) -> Tensor:
    """For each element, the product of those before it along `axis` times the product of those after it."""

    def of_those_before(rows: Tensor) -> Tensor:
        one = filled(rows._value.type.with_shape((1, *rows.shape[1:])), 1, like=rows)
        return cumulative_prod_op(concat_op(one, rows[:-1], axis=0), axis=0)

    rows = with_axis_moved(x, axis, 0)
    after = flip_op(of_those_before(flip_op(rows, axes=(0,))), axes=(0,))
    return with_axis_moved(of_those_before(rows) * after, 0, axis)


def _accumulate(op: Op, x: Tensor, axis: int, dtype: Any) -> Tensor:
    if dtype is None:
        return op(x, axis=axis)
    x = cast_as_asked(op.name, x, dtype)
    with unchecked():
        return cast(op(x, axis=axis), x.dtype.strong)


def _array_api_form(op: Op, x: Any, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    x = as_tensor(x, op.name)
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"[{op.name}] Shape {x.shape} has several axes. Pass axis=, or flatten it first.")
    x, axis = along_axis(op.name, x, axis)
    result = _accumulate(op, x, axis, dtype)
    if initial is None:
        return result
    first = tensor_type(with_length(x.shape, axis, 1), result._value.type.element)
    with as_library():
        return concat_op(filled(first, initial), result, axis=axis)


def cumulative_sum(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """The running sum along an axis, with the dtypes of `sum`. `include_initial` puts a zero first."""
    return _array_api_form(cumulative_sum_op, x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """The running product along an axis, with the dtypes of `sum`. `include_initial` puts a one first."""
    return _array_api_form(cumulative_prod_op, x, axis, dtype, 1 if include_initial else None)


def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """NumPy's `cumulative_sum`: without an axis it runs over the flattened tensor."""
    return _accumulate(cumulative_sum_op, *along_axis("cumsum", x, axis), dtype)


def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """NumPy's `cumulative_prod`: without an axis it runs over the flattened tensor."""
    return _accumulate(cumulative_prod_op, *along_axis("cumprod", x, axis), dtype)


def _running_extremum(op: Op, x: Any, axis: int | None, reverse: bool) -> Tensor:
    x, axis = along_axis(op.name, x, axis)
    if not reverse:
        return op(x, axis=axis)
    backwards = op(flip_op(x, axes=(axis,)), axis=axis)
    return flip_op(backwards, axes=(axis,))


def cummax(x: Any, /, axis: int | None = 0, *, reverse: bool = False) -> Tensor:
    """The running maximum along an axis. NaN propagates, and ties share the gradient."""
    return _running_extremum(cummax_op, x, axis, reverse)


def cummin(x: Any, /, axis: int | None = 0, *, reverse: bool = False) -> Tensor:
    """The running minimum along an axis. NaN propagates, and ties share the gradient."""
    return _running_extremum(cummin_op, x, axis, reverse)
