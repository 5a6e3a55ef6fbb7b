"""Reductions along axes."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import Element, Shape, TensorType, tensor_type
from lowering.expand import cumulative, reduction
from lowering.ir.promotion import Promotion
from xtensor._core.context import as_library, library
from xtensor._core.lengths import for_any_lengths, varies
from xtensor._core.op import Op, Typing
from xtensor._core.operands import as_tensor
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import imag, real
from xtensor._ops.averages import mean_op, mean_square_op
from xtensor._ops.base import (
    AlongAxis,
    as_firm_as,
    broadcast_shapes_of,
    other_axes,
    promoted_element,
    reduced_shape,
    size_along,
    to_axes,
    to_axis,
)
from xtensor._ops.checks import unchecked
from xtensor._ops.comparison import isnan, truth
from xtensor._ops.cones import as_cone
from xtensor._ops.creation import asarray
from xtensor._ops.cumulative import product_of_the_others
from xtensor._ops.dtype_functions import cast_as_asked
from xtensor._ops.matrices import widened
from xtensor._ops.primitives import (
    Extremum,
    Reduction,
    adapted,
    broadcast,
    cast,
    filled,
    max_op,
    reshaped,
    sum_op,
    summed_element,
    transposed,
    where_op,
    with_unit_axes,
)
from xtensor._ops.promote import joined, settled
from xtensor._ops.ranges import index_dtype
from xtensor._ops.shapes import concat, ravel, stack
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "nanmean", "prod", "std", "sum", "var"]


class _Prod(Reduction):
    def element(self, promotion: Promotion, x: TensorType) -> Element:
        promoted_element(self.name, promotion, [x])
        return summed_element(promotion, x)

    def jvp(self, tangents: Sequence[Any], out: Tensor, x: Tensor, axes: Shape) -> Tensor | None:
        """The product rule over halves, which needs no division and so is right at zeros."""
        count = size_along(x.shape, axes)
        if count == 0:
            return None
        if local.state.settings.reproducible or varies(count):
            return self._tangent_whatever_the_padding(tangents[0], x, axes)
        order = [*axes, *other_axes(x.ndim, axes)]
        wide = x.dtype.accumulator.strong
        factors_first = (count, *out.shape)
        x = reshaped(transposed(cast(x, wide), order), factors_first)
        t = reshaped(transposed(cast(tangents[0], wide), order), factors_first)
        while count > 1:
            half = count // 2
            left, right, rest = slice(half), slice(half, 2 * half), slice(2 * half, None)
            t = concat([t[left] * x[right] + x[left] * t[right], t[rest]])
            x = concat([x[left] * x[right], x[rest]])
            count -= half
        return t[0]

    def _tangent_whatever_the_padding(self, tangent: Tensor, x: Tensor, axes: Shape) -> Tensor:
        """The halves would depend on the length. This takes one axis at a time, which has padding only at its ends."""
        x = widened(x)
        tangent = widened(tangent)
        for axis in reversed(axes):
            tangent = sum_op(product_of_the_others(x, axis) * tangent, axes=(axis,))
            x = self(x, axes=(axis,))
        return tangent


class _Position(AlongAxis):
    """`argmax` and `argmin`."""

    differentiable = False

    def infer(self, promotion: Promotion, x: TensorType, axis: int) -> Typing:
        element = promotion.settled(promoted_element(self.name, promotion, [x], "biuf"))
        if x.shape[axis] == 0:
            raise ShapeError(f"[{self.name}] Axis {axis} of shape {x.shape} is empty, so it has no {self.name}.")
        index = index_dtype(promotion, x.shape[axis])
        return Typing([tensor_type(reduced_shape(x.shape, [axis]), index.strong)], element.dtype, (True,))


prod_op = _Prod(cumulative.prod_op)
min_op = Extremum(reduction.min_op)
argmax_op = _Position(reduction.argmax_op)
argmin_op = _Position(reduction.argmin_op)


def reduced_axes(name: str, x: Tensor, axis: Any) -> Shape:
    return tuple(sorted(to_axes(name, axis, x.ndim)))


def keeping_axes(result: Tensor, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return reshaped(result, reduced_shape(x.shape, axes, keepdims=True)) if keepdims else result


@for_any_lengths
def selected(name: str, x: Tensor, where: Any) -> Tensor:
    """A `where=` argument, as a mask of the shape of `x`."""
    mask = asarray(where) if isinstance(where, list | tuple) else as_tensor(where, name)
    if mask.dtype.kind != "b":
        raise DTypeError(f"[{name}] where= must be boolean, not {mask.dtype}. Use != 0.")
    if broadcast_shapes_of(name, [x.shape, mask.shape]) != x.shape:
        raise ShapeError(f"[{name}] where= has shape {mask.shape}, which does not broadcast to {x.shape}.")
    return broadcast(mask, x.shape)


def _reduce(op: Reduction, x: Any, axis: Any, keepdims: bool, dtype: Any, initial: Any, where: Any) -> Tensor:
    x = as_tensor(x, op.name)
    axes = reduced_axes(op.name, x, axis)
    if dtype is None and initial is None and where is None:
        return keeping_axes(op(x, axes=axes), x, axes, keepdims)
    x = settled(x) if dtype is None else cast_as_asked(op.name, x, dtype)
    if initial is not None and (initial := as_tensor(initial, op.name)).ndim:
        raise ShapeError(f"[{op.name}] initial must be a scalar, but has shape {initial.shape}.")
    with unchecked() if dtype is not None else contextlib.nullcontext():  # an explicit dtype allows wrapping
        result = op(_as_terms(op, x, axes, initial, where), axes=axes)
        result = result if dtype is None else cast(result, x.dtype.strong)
        if initial is not None:
            with as_library():
                element = result._value.type.element
                both = stack([broadcast(adapted(initial, element), result.shape), result])
                result = cast(op(both, axes=(0,)), element)
    return keeping_axes(result, x, axes, keepdims)


def _as_terms(op: Reduction, x: Tensor, axes: Shape, initial: Any, where: Any) -> Tensor:
    """`x`, with a neutral value wherever `where` is false, or in place of an empty axis."""
    neutral: Any = op is prod_op
    if op in (max_op, min_op):
        if initial is None:
            raise ArgumentError(f"[{op.name}] where= may leave no element, so it needs initial= too.")
        neutral = adapted(initial, x._value.type.element)
        if size_along(x.shape, axes) == 0:
            return broadcast(neutral, reduced_shape(x.shape, axes, keepdims=True))
    with as_library():
        return x if where is None else where_op(selected(op.name, x, where), x, neutral)


def sum(
    x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """The sum. 16-bit floats accumulate in float32; narrow integers and bools give the default integer.

    An integer sum that overflows raises, unless `dtype` is given. Only the elements that `where` marks count, and
    `initial` is one more.

    >>> xt.sum(xt.asarray([[1, 2], [3, 4]]), axis=0).tolist()
    [4, 6]
    """
    return _reduce(sum_op, x, axis, keepdims, dtype, initial, where)


def prod(
    x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """The product, with the dtypes of `sum`."""
    return _reduce(prod_op, x, axis, keepdims, dtype, initial, where)


def max(x: Any, /, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None) -> Tensor:
    """The largest element. NaN propagates, and ties share the gradient. `where` needs `initial`."""
    return _reduce(max_op, x, axis, keepdims, None, initial, where)


def min(x: Any, /, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None) -> Tensor:
    """The smallest element. NaN propagates, and ties share the gradient. `where` needs `initial`."""
    return _reduce(min_op, x, axis, keepdims, None, initial, where)


def _any_or_all(name: str, op: Reduction, x: Any, axis: Any, keepdims: bool, where: Any) -> Tensor:
    x = truth(x, name)
    x = x if where is None else where_op(selected(name, x, where), x, name == "all")
    axes = reduced_axes(name, x, axis)
    if x.size:
        return keeping_axes(op(x, axes=axes), x, axes, keepdims)
    shape = reduced_shape(x.shape, axes)
    return keeping_axes(filled(tensor_type(shape, dtypes.bool_.strong), name == "all", like=x), x, axes, keepdims)


def any(x: Any, /, axis: Any = None, *, keepdims: bool = False, where: Any = None) -> Tensor:
    """Whether any element is nonzero."""
    return _any_or_all("any", max_op, x, axis, keepdims, where)


def all(x: Any, /, axis: Any = None, *, keepdims: bool = False, where: Any = None) -> Tensor:
    """Whether every element is nonzero."""
    return _any_or_all("all", min_op, x, axis, keepdims, where)


def _position(op: Op, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = settled(as_tensor(x, op.name))
    if axis is None:
        return keeping_axes(op(ravel(x), axis=0), x, tuple(range(x.ndim)), keepdims)
    axis = to_axis(op.name, axis, x.ndim)
    return keeping_axes(op(x, axis=axis), x, (axis,), keepdims)


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element. NaN wins.

    >>> xt.argmax(xt.asarray([1, 7, 7])).item()
    1
    """
    return _position(argmax_op, x, axis, keepdims)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element. NaN wins."""
    return _position(argmin_op, x, axis, keepdims)


def exactly_as_floats(name: str, x: Any, dtype: Any = None) -> tuple[Tensor, Element]:
    """`x` as floats, and the element type of its statistics. Wide integers become float64, to lose fewer digits."""
    x = as_tensor(x, name)
    if dtype is not None and (x := cast_as_asked(name, x, dtype)).dtype.kind not in "fc":
        raise DTypeError(f"[{name}] The result is no {x.dtype}. Pass a float dtype, or round it with xt.astype.")
    x, promotion = settled(x), local.state.settings.promotion
    element = promotion.settled(joined(name, x, lift="f"))
    if x.dtype.kind in "iu" and x.dtype.bits >= 32:
        wide = as_firm_as(element, promotion.canonical(dtypes.float64))
        return cast(x, dtypes.float64.strong), wide if x.dtype.bits == 64 else element
    return cast(x, element), element


def for_deviations(name: str, x: Any, axis: Any) -> tuple[Tensor, Shape, Element]:
    """Prepares a variance. Gives `x` in its accumulator and perhaps shifted, the axes, and the result's element."""
    x = settled(as_tensor(x, name))
    axes, (floats, element) = reduced_axes(name, x, axis), exactly_as_floats(name, x)
    if x.dtype.kind in "iu" and x.dtype.bits == 64 and x.size:  # float64 cannot tell large neighbours apart
        with as_library():
            above = x - with_unit_axes(min_op(x, axes=axes), x.shape, axes)
            floats = cast(cast(above, dtypes.uint64.strong), floats.dtype.strong)
    floats = widened(floats) if floats.dtype.narrow else floats
    return floats, axes, as_firm_as(element, element.dtype.component)


def squared_magnitude(x: Tensor) -> Tensor:
    return real(x) * real(x) + imag(x) * imag(x) if x.dtype.kind == "c" else x * x


def mean(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, where: Any = None) -> Tensor:
    """The arithmetic mean, even where the sum would overflow. Of integers, 64-bit ones give float64.

    >>> xt.mean(xt.asarray([[1, 2], [3, 4]]), axis=1, keepdims=True).tolist()
    [[1.5], [3.5]]
    """
    x = as_tensor(x, "mean")
    if x.dtype is dtypes.float0:
        return sum(x, axis, keepdims=keepdims)
    (x, element), axes = exactly_as_floats("mean", x, dtype), reduced_axes("mean", x, axis)
    count = size_along(x.shape, axes)
    result = mean_op(x, count, axes=axes) if where is None else _mean_of(x, selected("mean", x, where), axes)
    return keeping_axes(cast(result, element), x, axes, keepdims)


@library
def _mean_of(x: Tensor, counted: Tensor, axes: Shape) -> Tensor:
    return mean_op(where_op(counted, x, 0), sum_op(counted, axes=axes), axes=axes)


def numbers_in(name: str, x: Tensor, where: Any) -> Tensor:
    """Marks what `where` selects and is not NaN."""
    return ~isnan(x) if where is None else ~isnan(x) & selected(name, x, where)


def nanmean(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, where: Any = None) -> Tensor:
    """The mean of the elements that are not NaN; NaN if there are none."""
    x, element = exactly_as_floats("nanmean", x, dtype)
    axes = reduced_axes("nanmean", x, axis)
    with as_library():
        return keeping_axes(cast(_mean_of(x, numbers_in("nanmean", x, where), axes), element), x, axes, keepdims)


def correction_or_ddof(name: str, correction: Any, ddof: Any) -> float:
    if not isinstance(correction, numbers.Real) or not isinstance(ddof, numbers.Real) or (correction and ddof):
        raise ArgumentError(f"[{name}] Pass a number as either correction or ddof, not {correction!r} and {ddof!r}.")
    return float(correction or ddof)


@library
def deviations_of(x: Tensor, counted: Tensor | None, axes: Shape, correction: Any) -> tuple[Tensor, Any]:
    """The deviations from the mean of the `counted` elements (zero elsewhere), and the degrees of freedom."""

    def kept(y: Tensor) -> Tensor:
        return y if counted is None else where_op(counted, y, 0)

    count: Any = size_along(x.shape, axes)
    count = count if counted is None else cast(sum_op(counted, axes=axes), x.dtype.component.strong)
    deviations = kept(x)
    for _ in range(2):  # the second pass removes the rounding of the first mean
        deviations = kept(deviations - with_unit_axes(mean_op(deviations, count, axes=axes), x.shape, axes))
    if counted is None and not varies(count):
        return deviations, count - correction if count > correction else math.nan
    count = as_tensor(count, "var")
    return deviations, where_op(count > correction, count - correction, math.nan)


def _variance(name: str, x: Any, axis: Any, correction: float, keepdims: bool, where: Any) -> Tensor:
    x, axes, element = for_deviations(name, x, axis)
    with as_library():
        deviations, freedom = deviations_of(x, None if where is None else selected(name, x, where), axes, correction)
        result = mean_square_op(deviations, freedom, axes=axes, root=name == "std")
        result = keeping_axes(cast(result, element), x, axes, keepdims)
    if name == "std":
        shape = result.shape
        return as_cone(result, lambda: reshaped(mean_square_op(deviations, freedom, axes=axes, root=False), shape))
    return result


def var(
    x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0, where: Any = None
) -> Tensor:
    """The variance, over `n - correction`. `ddof` is NumPy's name for `correction`."""
    return _variance("var", x, axis, correction_or_ddof("var", correction, ddof), keepdims, where)


def std(
    x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0, where: Any = None
) -> Tensor:
    """The square root of `var`."""
    return _variance("std", x, axis, correction_or_ddof("std", correction, ddof), keepdims, where)
