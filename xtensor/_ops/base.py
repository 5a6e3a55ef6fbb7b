"""Kinds of op that many records share, and the type and axis checks of their rules."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, Element, Shape, TensorType, tensor_type
from lowering.ir.promotion import Promotion
from xtensor._core.lengths import for_any_lengths, varies
from xtensor._core.op import Op, Typing, join
from xtensor._core.tensor import Tensor, float0_error
from xtensor.errors import ArgumentError, ConcretizationError, DTypeError, IndexingError, ShapeError

MAX_RANK = 64  # NumPy's limit
_KIND_NAMES = {"b": "bool", "i": "integer", "f": "real floating", "c": "complex"}


class LinearOp(Op):
    """An op that is linear in its first operand. Any others are integers."""

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, *rest: Tensor, **params: Any) -> Any:
        return self(tangents[0], *rest, **params)


class Stackable(Op):
    """An op of one operand that treats all leading axes alike, so a batch axis is just one more."""

    def batch(self, batched: Sequence[bool], x: Tensor, **params: Any) -> Any:
        return self(x, **params)


class AlongAxis(Op):
    """An op of one operand that works along its parameter `axis`."""

    def batch(self, batched: Sequence[bool], x: Tensor, axis: int, **params: Any) -> Any:
        return self(x, axis=axis + 1, **params)


class AlongAxes(Op):
    """An op of one operand that works along its parameter `axes`."""

    def batch(self, batched: Sequence[bool], x: Tensor, axes: Shape, **params: Any) -> Any:
        return self(x, axes=shifted(axes), **params)


def moved(promotion: Promotion, x: TensorType, shape: Shape, others: int = 0) -> Typing:
    """The typing of an op that only moves the elements of its first operand, and has `others` after it."""
    element = promotion.settled(x.element)
    if element.dtype is x.dtype and not x.scalar:
        return Typing([tensor_type(shape, element)])
    return Typing([tensor_type(shape, element)], element.dtype, (True,) + (False,) * others)


def written(promotion: Promotion, x: TensorType, update: TensorType, others: int) -> Typing:
    """The typing of an op that writes its second operand into its first, and has `others` after them."""
    if x.dtype is dtypes.float0:
        if update.dtype is not dtypes.float0:
            raise float0_error("at")
        return Typing([x])
    element = promotion.settled(x.element)
    return Typing([x.with_element(element)], element.dtype, (True, True) + (False,) * others)


def as_firm_as(model: Element, dtype: DType) -> Element:
    """`dtype`, as weak or as scalar as `model`."""
    if model.scalar:
        return dtypes.SCALARS[dtype.kind]
    return dtype.weak if model.weak else dtype.strong


def promoted_element(
    name: str, promotion: Promotion, operands: Sequence[TensorType], accepts: str = "biufc", lift: str = ""
) -> Element:
    """Promotes `operands` for an op defined on the dtype kinds in `accepts`.

    `lift="f"` takes integers and bools to the default float, and `lift="i"` takes bools to the default int.
    """
    if any(x.dtype is dtypes.float0 for x in operands):
        raise float0_error(name)
    element = join(name, promotion, [x.element for x in operands])
    if lift and element.dtype.kind in ("b" if lift == "i" else "biu"):
        element = as_firm_as(element, promotion.default(lift))
    if element.dtype.kind not in accepts:
        kinds = " or ".join(label for kind, label in _KIND_NAMES.items() if kind in accepts)
        given = " and ".join(str(promotion.settled(x.element).dtype) for x in operands)
        fix = "Use ^ or ~ on bools, or cast" if element.dtype.kind == "b" else "Cast"
        raise DTypeError(f"[{name}] This op takes {kinds} operands, but got {given}. {fix} with xt.astype.")
    return element


@for_any_lengths
def broadcast_shapes_of(name: str, shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, -len(shape)):
            if length != 1 and result[axis] not in (1, length):
                raise ShapeError(
                    f"[{name}] Shapes {' and '.join(map(str, shapes))} do not broadcast: axis {axis} has lengths "
                    f"{result[axis]} and {length}. Lengths must be equal or 1; add an axis with x[..., None]."
                )
            if length != 1:
                result[axis] = length
    return tuple(result)


def to_integer(name: str, what: str, value: Any) -> int:
    if varies(value):
        value.lengths.require_use()
        return value
    try:
        return operator.index(value)
    except ConcretizationError:
        raise
    except TypeError:
        raise ArgumentError(f"[{name}] {what} must be an integer, not {value!r}.") from None


def to_integers(name: str, what: str, values: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    several = isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
    return tuple([n if type(n) is int else to_integer(name, what, n) for n in (values if several else [values])])


@for_any_lengths
def to_shape(name: str, shape: Any) -> Shape:
    lengths = to_integers(name, "Each length of a shape", shape)
    size = 1
    for length in lengths:
        if length < 0:
            raise ShapeError(f"[{name}] A shape has no negative lengths, but got {lengths}.")
        if length != 0:
            size *= length
    if len(lengths) > MAX_RANK or size >= 2**59:
        raise ShapeError(f"[{name}] Shape {lengths} is past the limit of {MAX_RANK} axes and 2**59 elements.")
    return lengths


def to_length(name: str, what: str, value: Any) -> int:
    return to_shape(name, to_integer(name, what, value))[0]


def to_axis(name: str, axis: Any, ndim: int) -> int:
    axis = axis if type(axis) is int else to_integer(name, "axis", axis)
    if not -ndim <= axis < ndim:
        valid = f"Use {-ndim} to {ndim - 1}" if ndim else "It has no axes"
        raise IndexingError(f"[{name}] Axis {axis} is out of range for a {ndim}-d tensor. {valid}.")
    return axis % ndim


def to_axes(name: str, axes: Any, ndim: int) -> tuple[int, ...]:
    """Distinct non-negative axes, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple([to_axis(name, axis, ndim) for axis in to_integers(name, "axis", axes)])
    if len(set(found)) < len(found):
        raise ShapeError(f"[{name}] An axis is repeated in {axes}.")
    return found


def shifted(axes: Iterable[int]) -> Shape:
    """`axes`, once a batch axis stands before them."""
    return tuple([axis + 1 for axis in axes])


def other_axes(ndim: int, axes: Sequence[int]) -> Shape:
    return tuple([axis for axis in range(ndim) if axis not in axes])


def size_along(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod([shape[axis] for axis in axes])


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool = False) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else n for axis, n in enumerate(shape)])
    return tuple([n for axis, n in enumerate(shape) if axis not in axes])


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
