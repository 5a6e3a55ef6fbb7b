"""Summaries of samples: quantiles, covariances and histograms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import xtensor as xt
from lowering.dtypes import Shape, float64, int64
from lowering.ir.checks import Rule
from xtensor._core.context import as_library
from xtensor._core.tensor import Tensor
from xtensor._functions.statistics import sorted_rows
from xtensor._ops.base import reduced_shape, to_integer
from xtensor._ops.checks import checked
from xtensor._ops.matrices import widened
from xtensor._ops.primitives import cast
from xtensor._ops.promote import promoted
from xtensor._ops.reductions import exactly_as_floats, reduced_axes
from xtensor._ops.shapes import operand
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError

__all__ = ["corrcoef", "cov", "histogram", "percentile", "quantile"]

# Where each method reads, for a position between two sorted elements.
_METHODS: dict[str, Any] = {
    "linear": lambda position: position,
    "lower": lambda position: xt.floor(position),
    "higher": lambda position: xt.ceil(position),
    "nearest": lambda position: xt.round(position),
    "midpoint": lambda position: (xt.floor(position) + xt.ceil(position)) / 2,
}


def _in_64_bits(name: str, numbers: Any) -> Tensor:
    """Converts to float64 directly, so that Python numbers keep all their digits."""
    with as_library():
        given = xt.asarray(numbers, float64) if isinstance(numbers, list | tuple | range) else numbers
        return cast(promoted(name, given, accepts="biuf")[0] if np.ndim(given) else xt.positive(given), float64.strong)


def _quantiles(name: str, x: Any, q: Any, whole: int, axis: Any, method: str, keepdims: bool) -> Tensor:
    if not isinstance(method, str) or method not in _METHODS:
        raise ArgumentError(f"[{name}] method is one of {list(_METHODS)}, not {method!r}.")
    x, element = exactly_as_floats(name, promoted(name, x, accepts="biuf")[0])
    axes, q = reduced_axes(name, x, axis), _in_64_bits(name, q)
    rule = Rule(name, "ArgumentError", f"q must be from 0 to {whole}, not {{}}", "Correct it.", ((0, whole),))
    with as_library():
        share = xt.where(checked(q, rule) == q, q, math.nan) / whole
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


def _variables(name: str, m: Any, y: Any, rowvar: bool) -> Tensor:
    """A matrix with a row for each variable and a column for each sample."""
    parts = promoted(name, *[operand(x, name) for x in (m, y) if x is not None], lift="f")
    rows = [x.T if x.ndim == 2 and not rowvar else xt.atleast_2d(x) for x in parts]
    if any(x.ndim > 2 or x.shape[1] != rows[0].shape[1] for x in rows):
        raise ShapeError(
            f"[{name}] This takes vectors or matrices with equally many samples, not shapes {[x.shape for x in parts]}."
        )
    return xt.concat(rows)


@fused()
def _covariance(x: Tensor, ddof: Any, counts: Tensor | None, weights: Tensor | None) -> Tensor:
    deviations, real = widened(x), x.dtype.accumulator.component
    counts, weights = (
        xt.ones(x.shape[1], real) if each is None else cast(each, real.strong) for each in (counts, weights)
    )
    shares = counts * weights
    total = shares.sum()
    for _ in range(2):  # the second pass removes the rounding of the first mean
        deviations = deviations - (deviations * shares).sum(1, keepdims=True) / total
    freedom = total - ddof * ((shares * weights).sum() / total)
    return (deviations * shares) @ deviations.conj().T / xt.where(freedom > 0, freedom, math.nan)


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Tensor:
    """The covariances of the rows of `m` and `y`, or of their columns without `rowvar`, with NumPy's options."""
    x = _variables("cov", m, y, rowvar)
    weights = [None if each is None else abs(operand(each, "cov")) for each in (fweights, aweights)]
    if any(each is not None and each.shape != x.shape[1:] for each in weights):
        raise ShapeError(f"[cov] fweights and aweights each need one number for each of the {x.shape[1]} samples.")
    found = _covariance(x, int(not bias) if ddof is None else to_integer("cov", "ddof", ddof), *weights)
    return cast(found, x.dtype.strong).squeeze()


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Tensor:
    """Pearson's correlations of the variables that `cov` takes."""
    return _correlation(_variables("corrcoef", x, y, rowvar)).squeeze()


@fused()
def _correlation(x: Tensor) -> Tensor:
    wide = widened(x)
    # A power of two for each row keeps the squares in range, and rounds nothing.
    size = xt.stop_gradient(abs(wide).max(1, keepdims=True, initial=0))
    covariance = _covariance(wide / xt.exp2(xt.floor(xt.log2(size))), 0, None, None)
    deviation = xt.sqrt(xt.diagonal(covariance).real)
    found = covariance / deviation[:, None] / deviation
    return cast(found if x.dtype.kind == "c" else xt.where(abs(found) > 1, xt.sign(found), found), x.dtype.strong)


def histogram(
    a: Any, bins: Any = 10, range: Any = None, weights: Any = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    """How many elements fall in each bin, or the sum of their `weights`, and the edges of the bins.

    `bins` is a vector of edges, or a number of equal bins over `range`. Only the last bin includes its right edge.
    """
    name = "histogram"
    a = promoted(name, operand(a, name), accepts="biuf")[0]
    weights = None if weights is None else operand(weights, name)
    if weights is not None and weights.shape != a.shape:
        raise ShapeError(f"[{name}] weights has shape {weights.shape}, but must have that of the samples, {a.shape}.")
    a, element = exactly_as_floats(name, a)
    with as_library():
        if isinstance(bins, list | tuple):
            bins = xt.asarray(bins, a.dtype.accumulator)
        edges = operand(bins, name) if np.ndim(bins) else _equal_bins(a, bins, range, element)
        if edges.ndim != 1 or edges.size < 2:
            raise ShapeError(f"[{name}] bins must be a vector of two or more edges, but has shape {edges.shape}.")
        problem = "The edges must be finite and rising, but one is {}"
        rule = Rule(name, "ArgumentError", problem, "Sort them, or pass range=.")
        checked(edges[1:], rule, edges[1:] >= edges[:-1], effectful=True)
        return _counted(a.ravel(), edges, None if weights is None else weights.ravel(), density=bool(density)), edges


def _equal_bins(a: Tensor, bins: Any, span: Any, element: Any) -> Tensor:
    count = to_integer("histogram", "bins", bins)
    if count < 1 or (span is not None and xt.shape(span) != (2,)):
        raise ArgumentError(
            f"[histogram] This needs at least one bin, and range as (low, high), not {bins} and {span}."
        )
    if span is None:
        span = (a.min(), a.max()) if a.size else (0, 1)
    low, high = (_in_64_bits("histogram", end) for end in span)
    margin = xt.where(low == high, 0.5, 0)
    return cast(xt.linspace(low - margin, high + margin, count + 1, dtype=float64), element)


@fused("density")
def _counted(a: Tensor, edges: Tensor, weights: Tensor | None, density: bool) -> Tensor:
    bins = xt.searchsorted(edges, a, side="right") - 1
    counts = xt.bincount(xt.where(a == edges[-1], edges.size - 2, bins), weights, length=edges.size - 1)
    return counts / xt.diff(edges) / counts.sum() if density else counts
