"""Makes a second derivative NaN where it cannot be known: at the tip of a cone, where a length such as a norm is zero.

A length's slope is taken as 0 there. A second derivative of `f(length)` has the term `f'' * slope * slope`, which would
then vanish, though it is all of the Hessian of `cos(norm(x))`. So the first derivative leaves markers. Each gives its
first operand and is removed by the lowering, but a second derivative finds a NaN in place of the product of the slopes.

The NaN comes only if the direction of the derivative moves `x`, so the distance of a point to itself has none. It
follows the length's uses, so it ends at a `where` or a `maximum` that does not select the length.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.promotion import Promotion
from xtensor._core.lengths import for_any_lengths
from xtensor._core.op import Call, Cotangent, Op, Typing
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Tracer, Value
from xtensor._ops.primitives import align_batch, reshaped, sum_of, sum_op, where_op, with_batch_axis
from xtensor._ops.ratios import ratio_op


class Marker(Op):
    """Gives its first operand. The others matter only to derivatives, and have no more axes than the first."""

    aliases_operand = True
    carries_mask = True

    def infer(self, promotion: Promotion, value: TensorType, *others: TensorType) -> Typing:
        return Typing([value])

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, *operands: Tensor) -> Tensor | None:
        return tangents[0]

    def pull_back(self, call: Call, cotangent: Cotangent, wanted: Sequence[bool], *_: Tensor) -> list[Cotangent | None]:
        return [cotangent]

    def batch(self, batched: Sequence[bool], value: Tensor, *others: Tensor) -> Tensor:
        if not batched[0]:
            value = with_batch_axis(value, others[list(batched[1:]).index(True)].shape[0])
        return self(value, *[align_batch(x, value.ndim - 1) if on else x for x, on in zip(others, batched[1:])])


def _unknown(direction: Tensor, length: Tensor) -> Tensor:
    """NaN where `direction` leaves a tip, and zero elsewhere."""
    return where_op(length == 0, ratio_op(direction, math.nan), 0)


class _Length(Marker):
    """A length and the `x` that it measures, before any derivative."""

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Sequence[Value | None]) -> Any:
        length, x = map(wrap, primals)
        slope, direction = tangents
        if local.state.context is None or slope is None or direction is None:
            return [self(length, x)._value], [slope]
        return [_differentiated_op(length, x)._value], [_pushed_op(wrap(slope), wrap(direction), x, length)._value]

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> Any:
        results = primals[:1] if local.state.context is None else _differentiated_op.bind(primals)
        return results, active[:1], lambda cotangents, _: cotangents


class _Differentiated(Marker):
    """A length and its `x`, under a first derivative. This serves a second one in forward mode."""

    @for_any_lengths
    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, *operands: Tensor) -> Tensor | None:
        slope, direction = tangents
        if direction is None:
            return slope
        unknown = _unknown(direction, out)
        axes = tuple([axis for axis in range(out.ndim) if out.shape[axis] != unknown.shape[axis]])
        change = reshaped(sum_op(unknown, axes=axes), out.shape) if axes else unknown
        return sum_of([slope, change])


class _Pushed(Marker):
    """The tangent of a length, that of `x`, `x` and the length. This serves reverse mode over forward mode."""

    def pull_back(self, call: Call, cotangent: Cotangent, wanted: Sequence[bool], *given: Tensor) -> Any:
        _, _, direction, _, length = given
        if not wanted[2]:
            return [cotangent]
        leaves_a_tip = (length == 0) & (direction != 0)
        if cotangent.mask is not None:
            leaves_a_tip = leaves_a_tip & cotangent.mask
        return [cotangent, None, Cotangent(where_op(leaves_a_tip, cotangent.value * math.nan, 0))]


class _Pulled(Marker):
    """The cotangent of `x`, that of the length, `x` and the length. This serves reverse mode over reverse mode."""

    def pull_back(self, call: Call, cotangent: Cotangent, wanted: Sequence[bool], *given: Tensor) -> Any:
        # If `x` is not differentiated, this only transposes the first derivative.
        if not (wanted[1] and wanted[2]):
            return [cotangent]
        return [cotangent, Cotangent(_unknown(cotangent.value, given[-1]), cotangent.mask, cleared=False)]


length_op = _Length(control.marker_op)
_differentiated_op = _Differentiated(control.marker_op)
_pushed_op = _Pushed(control.marker_op)
_pulled_op = _Pulled(control.marker_op)


def length_of(x: Tensor, length: Tensor) -> Tensor:
    """Marks `length` as a cone in `x`. It has all the axes of `x`, and those that it sums over have length 1."""
    is_differentiable = isinstance(length._value, Tracer) and isinstance(x._value, Tracer) and x.dtype.kind in "fc"
    return length_op(length, x) if is_differentiable else length


def pulled_through(x: Tensor, length: Tensor, of_length: Tensor, of_x: Tensor) -> Tensor:
    """Marks `of_x`, the cotangent that the rule of a length found for `x` from the cotangent `of_length`."""
    return of_x if local.state.context is None else _pulled_op(of_x, of_length, x, length)
