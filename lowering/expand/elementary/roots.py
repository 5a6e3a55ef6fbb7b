"""Real square roots and lengths."""

from __future__ import annotations

from lowering import dtypes
from lowering.expand.elementary.floats import INF, call, select
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term


def rsqrt(x: Term) -> Term:
    # CUDA's exact root and quotient both run in float64, so one trip there serves the two.
    wide = x.to(dtypes.float64) if x.builder.backend == "cuda" else x
    return (1 / call(hlo.sqrt, wide)).to(x.dtype)


def scaled_hypot(x: Term, y: Term) -> tuple[Term, Term]:
    """The length of a float64 pair after scaling by a power of two that keeps its squares in range, and that power."""
    larger = abs(x).maximum(abs(y))
    is_huge = larger > 2.0**500
    is_tiny = larger < 2.0**-500
    scale = select(is_huge, 2.0**-600, select(is_tiny, x.like(2.0**600), 1))
    return _length(x * scale, y * scale), scale


def _length(x: Term, y: Term) -> Term:
    return select(x.is_inf() | y.is_inf(), INF, call(hlo.sqrt, x * x + y * y))


def hypot(x: Term, y: Term) -> Term:
    if x.dtype is dtypes.float32:
        with x.builder.permitting(contract=True):  # the squares are exact
            return _length(x.to(dtypes.float64), y.to(dtypes.float64)).to(x.dtype)
    length, scale = scaled_hypot(x, y)
    return length / scale
