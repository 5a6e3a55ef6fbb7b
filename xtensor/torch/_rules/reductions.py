"""Reductions, running sums and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

import xtensor as xt
from xtensor import Tensor
from xtensor._core.lengths import varies
from xtensor.torch._rules.operands import cast, positions, to_axes, to_axis, widened, working_dtype
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule

Dims = int | Sequence[int] | None
Axes = tuple[int, ...]


def reduced(
    call: AtenCall, function: Callable[[Tensor, Axes], Tensor], x: Tensor, dims: Dims, keepdim: bool = False
) -> Tensor:
    """Calls `function(x, axes)` on the elements where they lie. Their order must not matter to it."""
    axes = to_axes(dims, x)
    original, order = call.transposes.untransposed(x)
    result = function(original, tuple(place for place, axis in enumerate(order) if axis in axes))
    if keepdim:
        result = result.reshape([1 if axis in axes else x.shape[axis] for axis in order])
        return call.transposes.restored(result, order)
    remaining = [axis for axis in order if axis not in axes]
    return call.transposes.permuted(result, [remaining.index(axis) for axis in sorted(remaining)])


def _accumulating(call: AtenCall, x: Tensor) -> Tensor:
    """The operand is first cast to the result's dtype. Naming a dtype for an integer total then lets it wrap."""
    return cast(cast(x, call.dtype), xt.int64 if call.dtype is xt.bool_ else working_dtype(call.dtype))


@rule("sum")
def _sum(
    call: AtenCall, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    def total(x: Tensor, axes: Axes) -> Tensor:
        terms = _accumulating(call, x)
        return xt.sum(terms, axes, dtype=terms.dtype)

    return reduced(call, total, x, dim, keepdim)


@rule("prod")
def _prod(
    call: AtenCall, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    factors = _accumulating(call, x)
    return xt.prod(factors, to_axes(dim, x), dtype=factors.dtype, keepdims=keepdim)


@rule("mean")
def _mean(
    call: AtenCall, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return reduced(call, lambda x, axes: xt.mean(cast(x, working_dtype(call.dtype)), axes), x, dim, keepdim)


@rule("var.correction")
def _variance(
    call: AtenCall, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    def variance(x: Tensor, axes: Axes) -> Tensor:
        count = math.prod(x.shape[axis] for axis in axes)
        deviations = widened(x) - xt.mean(widened(x), axes, keepdims=True)
        squares = xt.sum(xt.real(deviations * xt.conj(deviations)), axes)
        freedom = count - (1 if correction is None else correction)
        return squares / (xt.maximum(freedom, 0.0) if varies(count) else float(max(freedom, 0)))

    return reduced(call, variance, x, dim, keepdim)


@rule("var_mean.correction")
def _variance_and_mean(
    call: AtenCall, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = reduced(call, lambda x, axes: xt.mean(widened(x), axes), x, dim, keepdim)
    return _variance(call, x, dim, correction, keepdim), mean


@rule("linalg_vector_norm")
def vector_norm(
    call: AtenCall, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    def norm(x: Tensor, axes: Axes) -> Tensor:
        sizes = abs(cast(x, xt.promote_types(widened(x).dtype, working_dtype(call.dtype))))
        if math.isinf(ord):
            return xt.max(sizes, axes, initial=0) if ord > 0 else xt.min(sizes, axes, initial=math.inf)
        if ord == 0:
            return xt.sum(cast(sizes != 0, sizes.dtype), axes)
        if ord == 1:
            return xt.sum(sizes, axes)
        return xt.sqrt(xt.sum(sizes * sizes, axes)) if ord == 2 else xt.sum(sizes**ord, axes) ** (1 / ord)

    return reduced(call, norm, x, dim, keepdim)


@rule("amax", "max.default")
def _largest(call: AtenCall, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reduced(call, xt.max, x, dim, keepdim)


@rule("amin", "min.default")
def _smallest(call: AtenCall, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reduced(call, xt.min, x, dim, keepdim)


def _truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(call: AtenCall, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        is_empty_list = isinstance(dim, Sequence) and not dim  # unlike other reductions, these then reduce nothing
        return function(cast(x, xt.bool_), () if is_empty_list else to_axes(dim, x), keepdims=keepdim)

    return apply


rule("any")(_truth(xt.any))
rule("all")(_truth(xt.all))


def _position(function: Callable[..., Tensor], x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return function(x, dim if x.ndim else None, keepdims=keepdim)


@rule("argmax")
def _argmax(call: AtenCall, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position(xt.argmax, x, dim, keepdim)


@rule("argmin")
def _argmin(call: AtenCall, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position(xt.argmin, x, dim, keepdim)


@rule("max.dim")
def _largest_and_position(call: AtenCall, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _largest(call, x, dim, keepdim), _argmax(call, x, dim, keepdim)


@rule("min.dim")
def _smallest_and_position(call: AtenCall, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _smallest(call, x, dim, keepdim), _argmin(call, x, dim, keepdim)


def _running(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(call: AtenCall, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        terms = xt.atleast_1d(_accumulating(call, x))
        return function(terms, to_axis(dim, x), terms.dtype).reshape(x.shape)

    return apply


rule("cumsum")(_running(xt.cumsum))
rule("cumprod")(_running(xt.cumprod))


@rule("cummax", "cummin")
def _running_extreme(call: AtenCall, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Of several equal elements or NaNs, the position is that of the last."""
    rows = xt.atleast_1d(x)
    axis = to_axis(dim, x)
    best = (xt.cummax if call.op == "cummax" else xt.cummin)(rows, axis)
    records = xt.where((rows == best) | (rows != rows), positions(rows.shape[axis], axis, rows.ndim), 0)
    return best.reshape(x.shape), xt.cummax(records, axis).reshape(x.shape)


@rule("logcumsumexp", "_logcumsumexp")
def _running_log_sum(call: AtenCall, x: Tensor, dim: int) -> Tensor:
    """PyTorch accumulates in float64, and its gradient needs that accuracy where the elements are large."""
    if x.dtype.kind != "f":
        raise UnsupportedArguments(f"It takes real floats, not {x.dtype}.")
    return xt.associative_scan(xt.logaddexp, cast(x, xt.float64), axis=to_axis(dim, x)) if x.ndim and x.size else x


def _descending_order(x: Tensor, axis: int) -> Tensor:
    """Ascending from the far end keeps ties in their order, and puts NaN first."""
    return x.shape[axis] - 1 - xt.flip(xt.argsort(xt.flip(x, axis), axis), axis)


@rule("sort")
def _sort(
    call: AtenCall, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """NaN counts as the largest value."""
    if not x.ndim:
        return x, xt.zeros((), xt.int64)
    axis = to_axis(dim, x)
    order = _descending_order(x, axis) if descending else xt.argsort(x, axis)
    return xt.take_along_axis(x, order, axis, mode="clip"), order


@rule("topk")
def _top(
    call: AtenCall, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, xt.zeros((), xt.int64)
    values, order = xt.top_k(x, k, dim, mode="largest" if largest else "smallest")
    return values, order
