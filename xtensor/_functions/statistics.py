"""Reductions that are composed of several ops."""

from __future__ import annotations

import math
from typing import Any

from lowering.dtypes import Shape
from xtensor._core.context import as_library
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import real
from xtensor._ops.averages import mean_square_op
from xtensor._ops.base import other_axes, reduced_shape, size_along
from xtensor._ops.comparison import isfinite, isnan
from xtensor._ops.elementary import exp, log1p
from xtensor._ops.matrices import widened
from xtensor._ops.primitives import cast, max_op, reshaped, sum_op, transposed, where_op, with_unit_axes
from xtensor._ops.promote import promoted
from xtensor._ops.reductions import (
    correction_or_ddof,
    deviations_of,
    exactly_as_floats,
    for_deviations,
    keeping_axes,
    min_op,
    numbers_in,
    reduced_axes,
    selected,
)
from xtensor._ops.shapes import operand
from xtensor._ops.sorting import sort
from xtensor._transforms.autodiff import stop_gradient
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError

__all__ = ["logsumexp", "median", "nanmax", "nanmin", "nanstd", "nansum", "nanvar"]


def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False, where: Any = None) -> Tensor:
    """`log(sum(exp(x)))` without overflow, in at least float32. If every term is -inf, or there are none, the
    result is -inf and its gradient is zero."""
    (x,) = promoted("logsumexp", x, lift="f")
    with as_library():
        x = x if where is None else where_op(selected("logsumexp", x, where), x, -math.inf)
    return _logsumexp(x, axes=reduced_axes("logsumexp", x, axis), keepdims=bool(keepdims))


@fused("axes", "keepdims")
def _logsumexp(x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    wide = widened(x)
    largest = stop_gradient(max_op(real(wide), axes=axes) if x.size else sum_op(real(wide), axes=axes))
    shift = where_op(isfinite(largest), largest, 0)
    shifted = wide - with_unit_axes(shift, x.shape, axes)
    ones = cast(shifted == 0, wide.dtype.strong)  # counted apart, so that a total just over 1 keeps its digits
    excess = sum_op(exp(shifted) - ones, axes=axes) + (sum_op(ones, axes=axes) - 1)
    result = where_op(excess == -1, -math.inf, log1p(excess) + shift)
    return keeping_axes(cast(result, x._value.type.element), x, axes, keepdims)


def nansum(
    x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """The sum of the elements that are not NaN."""
    x = operand(x, "nansum")
    with as_library():
        x = where_op(isnan(x), 0, x) if x.dtype.kind in "fc" else x
        return x.sum(axis, dtype=dtype, keepdims=keepdims, initial=initial, where=where)


def _nan_extremum(name: str, x: Any, axis: Any, keepdims: bool, initial: Any, where: Any) -> Tensor:
    (x,) = promoted(name, x, accepts="biuf")
    axes = reduced_axes(name, x, axis)
    if initial is not None:
        with as_library():
            reduce = x.max if name == "nanmax" else x.min
            return reduce(axes, keepdims=keepdims, initial=initial, where=numbers_in(name, x, where))
    if where is not None:
        raise ArgumentError(f"[{name}] where= may leave no element, so it needs initial= too.")
    if size_along(x.shape, axes) == 0:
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


def nanmax(x: Any, /, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None) -> Tensor:
    """The largest element that is not NaN; NaN if there is none."""
    return _nan_extremum("nanmax", x, axis, keepdims, initial, where)


def nanmin(x: Any, /, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None) -> Tensor:
    """The smallest element that is not NaN; NaN if there is none."""
    return _nan_extremum("nanmin", x, axis, keepdims, initial, where)


def _nan_variance(name: str, x: Any, axis: Any, correction: float, keepdims: bool, where: Any) -> Tensor:
    x, axes, element = for_deviations(name, x, axis)
    mask = None if where is None else selected(name, x, where)
    result = _variance_of_numbers(x, mask, correction, axes=axes, root=name == "nanstd")
    return keeping_axes(cast(result, element), x, axes, keepdims)


@fused("axes", "root")
def _variance_of_numbers(x: Tensor, where: Tensor | None, correction: Any, axes: Shape, root: bool) -> Tensor:
    return mean_square_op(*deviations_of(x, numbers_in("nanvar", x, where), axes, correction), axes=axes, root=root)


def nanvar(
    x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0, where: Any = None
) -> Tensor:
    """`var` of the elements that are not NaN."""
    return _nan_variance("nanvar", x, axis, correction_or_ddof("nanvar", correction, ddof), keepdims, where)


def nanstd(
    x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0, where: Any = None
) -> Tensor:
    """`std` of the elements that are not NaN."""
    return _nan_variance("nanstd", x, axis, correction_or_ddof("nanstd", correction, ddof), keepdims, where)


def median(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The middle element in sorted order, or the mean of the middle two. NaN propagates."""
    x, element = exactly_as_floats("median", promoted("median", x, accepts="biuf")[0])
    axes = reduced_axes("median", x, axis)
    return keeping_axes(cast(_median(x, axes=axes), element), x, axes, keepdims)


def sorted_rows(x: Tensor, axes: Shape) -> Tensor:
    """Merges `axes` into one last axis, and sorts along it."""
    rows = transposed(x, [*other_axes(x.ndim, axes), *axes])
    return sort(reshaped(rows, (*reduced_shape(x.shape, axes), size_along(x.shape, axes))))


@fused("axes")
def _median(x: Tensor, axes: Shape) -> Tensor:
    rows = sorted_rows(x, axes)
    count = rows.shape[-1]
    return where_op(isnan(rows[..., -1:]).any(-1), math.nan, rows[..., (count - 1) // 2 : count // 2 + 1].mean(-1))
