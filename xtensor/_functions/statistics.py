"""Reductions that are composed of several ops."""

from __future__ import annotations

import math
from typing import Any

from lowering.dtypes import Shape
from xtensor._core.context import as_library
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import real
from xtensor._ops.averages import mean_op, mean_square_op
from xtensor._ops.comparison import isfinite, isnan
from xtensor._ops.elementary import exp, log1p
from xtensor._ops.primitives import as_firm_as, cast, max_op, reshaped, sum_op, transposed, where_op, with_unit_axes
from xtensor._ops.promote import promoted
from xtensor._ops.reductions import (
    exactly_as_floats,
    for_deviations,
    keeping_axes,
    min_op,
    one_correction,
    reduced_axes,
)
from xtensor._ops.shapes import operand
from xtensor._ops.sorting import sort
from xtensor._transforms.autodiff import stop_gradient
from xtensor._transforms.jit import fused
from xtensor.errors import ShapeError

__all__ = ["logsumexp", "median", "nanmax", "nanmin", "nanstd", "nansum", "nanvar"]


def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow, in at least float32. If every term is -inf, or there are none, the
    result is -inf and its gradient is zero."""
    (x,) = promoted("logsumexp", x, lift="f")
    return _logsumexp(x, axes=reduced_axes("logsumexp", x, axis), keepdims=bool(keepdims))


@fused("axes", "keepdims")
def _logsumexp(x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    wide = cast(x, x.dtype.accumulator.strong)
    largest = stop_gradient(max_op(real(wide), axes=axes) if x.size else sum_op(real(wide), axes=axes))
    shift = where_op(isfinite(largest), largest, 0)
    shifted = wide - with_unit_axes(shift, x.shape, axes)
    ones = cast(shifted == 0, wide.dtype.strong)  # counted apart, so that a total just over 1 keeps its digits
    excess = sum_op(exp(shifted) - ones, axes=axes) + (sum_op(ones, axes=axes) - 1)
    result = where_op(excess == -1, -math.inf, log1p(excess) + shift)
    return keeping_axes(cast(result, x._value.type.element), x, axes, keepdims)


def nansum(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum of the elements that are not NaN."""
    x = operand(x, "nansum")
    with as_library():
        return (where_op(isnan(x), 0, x) if x.dtype.kind in "fc" else x).sum(axis, dtype=dtype, keepdims=keepdims)


def _nan_extremum(name: str, x: Any, axis: Any, keepdims: bool) -> Tensor:
    (x,) = promoted(name, x, accepts="biuf")
    axes = reduced_axes(name, x, axis)
    if any(x.shape[a] == 0 for a in axes):
        raise ShapeError(f"[{name}] An empty axis of shape {x.shape} has no {name}.")
    return keeping_axes(_extremum_of_numbers(x, axes=axes, largest=name == "nanmax"), x, axes, keepdims)


@fused("axes", "largest")
def _extremum_of_numbers(x: Tensor, axes: Shape, largest: bool) -> Tensor:
    op = max_op if largest else min_op
    if x.dtype.kind != "f":
        return op(x, axes=axes)
    missing = isnan(x)
    found = op(where_op(missing, -math.inf if largest else math.inf, x), axes=axes)
    return where_op(missing.all(axes), math.nan, found)


def nanmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The largest element that is not NaN; NaN if there is none."""
    return _nan_extremum("nanmax", x, axis, keepdims)


def nanmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element that is not NaN; NaN if there is none."""
    return _nan_extremum("nanmin", x, axis, keepdims)


def _nan_variance(name: str, x: Any, axis: Any, correction: float, keepdims: bool) -> Tensor:
    x, axes, element = for_deviations(name, x, axis)
    result = _variance_of_numbers(x, correction, axes=axes, root=name == "nanstd")
    return keeping_axes(cast(result, as_firm_as(element, element.dtype.component)), x, axes, keepdims)


@fused("axes", "root")
def _variance_of_numbers(x: Tensor, correction: Any, axes: Shape, root: bool) -> Tensor:
    missing = isnan(x)
    count = cast(sum_op(~missing, axes=axes), x.dtype.component.strong)
    deviations = where_op(missing, 0, x)
    for _ in range(2):  # the second pass removes the rounding of the first mean
        average = with_unit_axes(mean_op(deviations, count, axes=axes), x.shape, axes)
        deviations = where_op(missing, 0, deviations - average)
    freedom = where_op(count > correction, count - correction, math.nan)
    return mean_square_op(deviations, freedom, axes=axes, root=root)


def nanvar(x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0) -> Tensor:
    """`var` of the elements that are not NaN."""
    return _nan_variance("nanvar", x, axis, one_correction("nanvar", correction, ddof), keepdims)


def nanstd(x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0) -> Tensor:
    """`std` of the elements that are not NaN."""
    return _nan_variance("nanstd", x, axis, one_correction("nanstd", correction, ddof), keepdims)


def median(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The middle element in sorted order, or the mean of the middle two. NaN propagates."""
    x, element = exactly_as_floats("median", promoted("median", x, accepts="biuf")[0])
    axes = reduced_axes("median", x, axis)
    return keeping_axes(cast(_median(x, axes=axes), element), x, axes, keepdims)


@fused("axes")
def _median(x: Tensor, axes: Shape) -> Tensor:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = sort(reshaped(transposed(x, [*kept, *axes]), (*[x.shape[axis] for axis in kept], count)))
    return where_op(isnan(rows[..., -1:]).any(-1), math.nan, rows[..., (count - 1) // 2 : count // 2 + 1].mean(-1))
