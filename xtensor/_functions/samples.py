"""Summaries of samples: quantiles and histograms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import xtensor as xt
from lowering.dtypes import DType, Shape, float64, int64
from lowering.ir.checks import Requirement
from xtensor._core.context import as_library
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import in_64_bits, neighbour_differences
from xtensor._functions.statistics import sorted_rows
from xtensor._ops.base import reduced_shape, to_integer
from xtensor._ops.checks import checked
from xtensor._ops.primitives import cast
from xtensor._ops.promote import promoted
from xtensor._ops.reductions import exactly_as_floats, reduced_axes
from xtensor._ops.shapes import operand
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError

__all__ = ["histogram", "percentile", "quantile"]

# Where each method reads, for a position between two sorted elements.
_METHODS: dict[str, Any] = {
    "linear": lambda position: position,
    "lower": lambda position: xt.floor(position),
    "higher": lambda position: xt.ceil(position),
    "nearest": lambda position: xt.round(position),
    "midpoint": lambda position: (xt.floor(position) + xt.ceil(position)) / 2,
}


def _as_float64(name: str, numbers: Any) -> Tensor:
    """Converts to float64 directly, so that Python numbers keep all their digits."""
    with as_library():
        given = xt.asarray(numbers, float64) if isinstance(numbers, list | tuple | range) else numbers
        return cast(promoted(name, given, accepts="biuf")[0] if np.ndim(given) else xt.positive(given), float64.strong)


def _quantiles(name: str, x: Any, q: Any, whole: int, axis: Any, method: str, keepdims: bool) -> Tensor:
    if not isinstance(method, str) or method not in _METHODS:
        raise ArgumentError(f"[{name}] method is one of {list(_METHODS)}, not {method!r}.")
    x, element = exactly_as_floats(name, promoted(name, x, accepts="biuf")[0])
    axes, q = reduced_axes(name, x, axis), _as_float64(name, q)
    rule = Requirement(name, "ArgumentError", f"q must be from 0 to {whole}, not {{}}", "Correct it.", ((0, whole),))
    with as_library():
        share = checked(q, rule) / whole
        found = cast(_quantile(x, share, axes=axes, method=method), element)
    return found.reshape(*q.shape, *reduced_shape(x.shape, axes, keepdims=True)) if keepdims else found


@fused("axes", "method")
def _quantile(x: Tensor, share: Tensor, axes: Shape, method: str) -> Tensor:
    rows = xt.moveaxis(sorted_rows(x, axes), -1, 0)
    if not len(rows):
        return xt.full(share.shape + rows.shape[1:], math.nan)
    position = _METHODS[method](share * (len(rows) - 1))
    low, high = (
        cast(rows.at[cast(end(position), int64.strong)].get(mode="clip"), float64.strong) for end in (xt.floor, xt.ceil)
    )
    beyond = (position - xt.floor(position)).reshape(share.shape + (1,) * (rows.ndim - 1))
    between = xt.where(xt.isfinite(high - low), low + (high - low) * beyond, low * (1 - beyond) + high * beyond)
    return xt.where(xt.isnan(rows[-1]), math.nan, xt.where(beyond == 0, low, between))


def quantile(x: Any, q: Any, /, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The value below which the share `q` of the elements lies, with the axes of `q` first. NaN propagates.

    `method` is "linear", "lower", "higher", "nearest" or "midpoint", as in NumPy.
    """
    return _quantiles("quantile", x, q, 1, axis, method, keepdims)


def percentile(x: Any, q: Any, /, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return _quantiles("percentile", x, q, 100, axis, method, keepdims)


def histogram(
    a: Any, bins: Any = 10, range: Any = None, weights: Any = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    """How many elements fall in each bin, or the sum of their `weights`, and the edges of the bins.

    `bins` is a vector of edges, or a number of equal bins over `range`. Only the last bin includes its right edge.
    Equal bins have float32 edges for 16-bit floats, and float64 edges for 32-bit and 64-bit integers.
    """
    name = "histogram"
    a = promoted(name, operand(a, name), accepts="biuf")[0]
    weights = None if weights is None else operand(weights, name)
    if weights is not None and weights.shape != a.shape:
        raise ShapeError(f"[{name}] weights has shape {weights.shape}, but must have that of the samples, {a.shape}.")
    floats, element = exactly_as_floats(name, a)
    # 16 bits cannot keep edges apart, and neither can float32 among large integers.
    edge_dtype, density_dtype = floats.dtype.accumulator, element.dtype.accumulator
    stored_dtype = local.state.settings.promotion.canonical(edge_dtype)
    with as_library():
        if isinstance(bins, list | tuple):
            whole = a.dtype.kind in "iu" and a.dtype.bits == 64 and all(type(edge) is int for edge in bins)
            edges = xt.asarray(bins, a.dtype if whole and min(bins, default=0) >= 0 else edge_dtype)
        else:
            edges = operand(bins, name) if np.ndim(bins) else _equal_bins(floats, bins, range, edge_dtype)
        if edges.ndim != 1 or edges.size < 2:
            raise ShapeError(f"[{name}] bins must be a vector of two or more edges, but has shape {edges.shape}.")
        rule = Requirement(name, "ArgumentError", "The edges must rise, but one is {}", "Sort them.")
        checked(edges[1:], rule, edges[1:] >= edges[:-1], effectful=True)
        weights = None if weights is None else weights.ravel()
        counts = _counted(a.ravel(), edges, weights, density_dtype if density else None)
        return counts, cast(edges, stored_dtype.strong) if edges.dtype is edge_dtype else edges


def _equal_bins(a: Tensor, bins: Any, span: Any, dtype: DType) -> Tensor:
    count = to_integer("histogram", "bins", bins)
    if count < 1 or (span is not None and xt.shape(span) != (2,)):
        raise ArgumentError(
            f"[histogram] This needs at least one bin, and range as (low, high), not {bins} and {span}."
        )
    if span is None:
        span = (a.min(), a.max()) if a.size else (0, 1)
    low, high = (_as_float64("histogram", end) for end in span)
    margin = xt.where(low == high, 0.5, 0)
    edges = cast(xt.linspace(low - margin, high + margin, count + 1, dtype=float64), dtype.strong)
    problem = f"The edges must be finite and rising in {dtype}, but one is {{}}"
    fix = "Pass a finite range=(low, high) or fewer bins, or cast the samples to float64."
    rising = (edges[1:] > edges[:-1]) & xt.isfinite(edges[1:]) & xt.isfinite(edges[:-1])
    checked(edges[1:], Requirement("histogram", "ArgumentError", problem, fix), rising, effectful=True)
    return edges


@fused("density_dtype")
def _counted(a: Tensor, edges: Tensor, weights: Tensor | None, density_dtype: DType | None) -> Tensor:
    """The counts, or the density if it has a dtype. The edges and the weights may widen that."""
    bins = xt.searchsorted(edges, a, side="right") - 1
    bins = xt.where(a == edges[-1], edges.size - 2, bins)
    if density_dtype is None:
        return xt.bincount(bins, weights, length=edges.size - 1)
    counts = xt.bincount(bins, None if weights is None else in_64_bits(weights), length=edges.size - 1)
    widening = [x for x in (weights, None if a.dtype.kind in "iu" else edges) if x is not None]
    dtype = xt.result_type(density_dtype, *widening)
    return cast(counts / neighbour_differences(edges, float64) / in_64_bits(counts).sum(), dtype.strong)
