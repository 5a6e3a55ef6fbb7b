"""Neural network ops whose derivative rules are much cheaper than differentiating their parts.

All but `relu` and `first_max` take float32 or float64. A rule may call `softmax_op` on the operand again: the
lowering merges that with the forward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import Shape, TensorType
from lowering.expand import neural, normalization
from lowering.expand.neural import SATURATED
from lowering.ir.promotion import Promotion
from xtensor._core.op import Op, Typing
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import clip
from xtensor._ops.base import AlongAxes, AlongAxis, moved, reduced_shape, size_along
from xtensor._ops.elementary import expm1_op
from xtensor._ops.primitives import (
    Elementwise,
    Reduction,
    batch_all,
    reshaped,
    sum_of,
    sum_op,
    where_op,
    with_unit_axes,
)
from xtensor._ops.ranges import iota
from xtensor._ops.reductions import min_op
from xtensor._ops.special import logistic_op


def _total(x: Tensor, axes: Shape) -> Tensor:
    return with_unit_axes(sum_op(x, axes=axes), x.shape, axes)


class _KeepsShape(AlongAxis):
    def infer(self, promotion: Promotion, x: TensorType, **params: Any) -> Typing:
        return moved(promotion, x, x.shape)


class _Softmax(_KeepsShape):
    """A row that is all minus infinity gives zeros if `masked`, and NaN otherwise."""

    def jvp(self, tangents: Sequence[Any], out: Tensor, x: Tensor, axis: int, masked: bool) -> Tensor:
        # A weight of zero hides its tangent, which may have overflowed, as it does for a masked key in float16.
        tangent = where_op(out == 0, 0, tangents[0])
        return out * (tangent - _total(out * tangent, (axis,)))

    def vjp(self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, **params: Any) -> Any:
        return [self.jvp([cotangent], out, x, **params)]  # the Jacobian is symmetric


class _LogSoftmax(_KeepsShape):
    def jvp(self, tangents: Sequence[Any], out: Tensor, x: Tensor, axis: int) -> Tensor:
        weighted = softmax_op(x, axis=axis, masked=False) * tangents[0]
        return (weighted - _total(weighted, (axis,))) - tangents[0] * expm1_op(out)

    def vjp(self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, axis: int) -> Any:
        """Each element's own term is computed separately, since `1 - softmax` cancels where softmax is near 1."""
        others = _total(cotangent, (axis,)) - cotangent
        return [-(cotangent * expm1_op(out)) - softmax_op(x, axis=axis, masked=False) * others]


class _CrossEntropy(Op):
    """The loss of each row along the last axis. A label is a class, or -1 for a NaN with no derivative."""

    def infer(self, promotion: Promotion, logits: TensorType, labels: TensorType) -> Typing:
        return moved(promotion, logits, labels.shape, 1)

    def _scaled_slope(self, factor: Tensor, loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        axis = labels.ndim
        labels = reshaped(labels, (*labels.shape, 1))
        probabilities = softmax_op(logits, axis=axis, masked=False)
        is_label = labels == iota(logits.shape, labels.dtype, axis)
        slope = where_op(is_label, expm1_op(-reshaped(loss, labels.shape)), probabilities)
        return where_op(labels < 0, 0, slope * factor)

    def jvp(self, tangents: Sequence[Any], out: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        return sum_op(self._scaled_slope(tangents[0], out, logits, labels), axes=(labels.ndim,))

    def vjp(self, cotangent: Tensor, wanted: Any, out: Tensor, logits: Tensor, labels: Tensor) -> Any:
        return [self._scaled_slope(reshaped(cotangent, (*labels.shape, 1)), out, logits, labels)]

    def batch(self, batched: Sequence[bool], *operands: Tensor) -> Tensor:
        return self(*batch_all(batched, operands))


class _Standardize(AlongAxes):
    """Gives `d * gain` and `gain = 1 / sqrt(mean(d * d) + eps)`, where `d` is `x`, less its mean if `center`."""

    multiple_results = True

    def infer(self, promotion: Promotion, x: TensorType, *counted: TensorType, axes: Shape, **_: object) -> Typing:
        typing = moved(promotion, x, x.shape, len(counted))
        (result,) = typing.results
        gain = result.with_shape(reduced_shape(x.shape, axes, keepdims=True))
        return typing._replace(results=[result, gain])

    def _projected(self, t: Tensor, y: Tensor, along: Tensor, axes: Shape, center: bool) -> Tensor:
        return t - y * along - _total(t, axes) / size_along(y.shape, axes) if center else t - y * along

    def jvp(self, tangents: Sequence[Any], out: Any, x: Tensor, axes: Shape, eps: float, center: bool) -> Any:
        (t,), (y, gain) = tangents, out
        along = _total(t * y, axes) / size_along(x.shape, axes)
        return [gain * self._projected(t, y, along, axes, center), -gain * (gain * along)]

    def vjp(self, cotangents: Any, wanted: Any, out: Any, x: Tensor, axes: Shape, eps: float, center: bool) -> Any:
        (t, of_gain), (y, gain) = cotangents, out
        terms = [None if t is None else _total(t * y, axes), None if of_gain is None else of_gain * gain]
        total = sum_of(terms)
        assert total is not None
        along = total / size_along(x.shape, axes)
        return [gain * (-y * along if t is None else self._projected(t, y, along, axes, center))]


class _FirstMax(Reduction):
    """`max`, except that the first of tied elements gets the whole derivative."""

    def _is_first(self, out: Tensor, x: Tensor, axes: Shape) -> Tensor:
        count = size_along(x.shape, axes)
        window = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
        order = reshaped(iota((count,), dtypes.int32), window)
        candidates = where_op((x == with_unit_axes(out, x.shape, axes)) | (x != x), order, count)
        return order == with_unit_axes(min_op(candidates, axes=axes), x.shape, axes)

    def jvp(self, tangents: Sequence[Any], out: Tensor, x: Tensor, axes: Shape) -> Tensor:
        return sum_op(where_op(self._is_first(out, x, axes), tangents[0], 0), axes=axes)

    def vjp(self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, axes: Shape) -> Any:
        return [where_op(self._is_first(out, x, axes), with_unit_axes(cotangent, x.shape, axes), 0)]


class _FinitePart(Elementwise):
    """Zeroes NaN and infinity. The cotangent passes back unchanged, so the operand need not be kept for it."""

    def pull_back(self, call: Any, cotangent: Any, *_: Any) -> list[Any]:
        return [cotangent]


def _gate_curvature(t: Tensor, out: Tensor, x: Tensor, linear: float, cubic: float) -> Tensor:
    x = clip(x, -SATURATED, SATURATED)
    u, du = x * (linear + cubic * x * x), linear + 3 * cubic * x * x
    opened, closed = logistic_op(u), logistic_op(-u)
    return t * (opened * closed * (2 * du + 6 * cubic * x * x + x * du * du * (closed - opened)))


# `x * sigmoid(linear * x + cubic * x**3)`, which is SiLU or GELU's tanh form, and its slope.
gate_op = Elementwise(neural.gate_op, lambda t, out, x, **shape: t * gate_slope_op(x, **shape), accepts="f")
gate_slope_op: Elementwise = Elementwise(neural.gate_slope_op, _gate_curvature, accepts="f")
# The rule reads the result, which the next layer keeps anyway, so the operand need not be stored.
relu_op = Elementwise(neural.relu_op, lambda t, out, x: where_op(out <= 0, 0, t), accepts="iuf")
first_max_op = _FirstMax(neural.first_max_op)
softmax_op = _Softmax(neural.softmax_op)
log_softmax_op = _LogSoftmax(neural.log_softmax_op)
cross_entropy_op = _CrossEntropy(neural.cross_entropy_op)
standardize_op = _Standardize(normalization.standardize_op)
finite_part_op = _FinitePart(neural.finite_part_op, lambda t, out, x: where_op(out == x, t, 0), accepts="f")
