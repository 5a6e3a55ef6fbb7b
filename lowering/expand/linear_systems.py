"""Linear systems and determinants. Only `lu` shows its pivots, which near a tie vary by device."""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.expand import solver_calls
from lowering.expand.conversion import convert
from lowering.expand.matrices import (
    along_columns,
    along_leading,
    diagonal,
    is_finite,
    moderated_columns,
    not_a_number,
    offsets,
    or_nan,
    phase,
    scaled,
    scaled_columns,
    screened,
    take,
)
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_SAFE_LOG = 700.0  # no product of float64s overflows or underflows if their logs' magnitudes sum to less


def _solution(x: Term, triangle: Term, rhs: Term, ok: Term) -> Term:
    """`x`, with NaN where `triangle` is singular or a column of `rhs` is not finite."""
    row_axis = x.ndim - 2
    pivots = diagonal(triangle)
    ok &= (pivots.ne(0) & is_finite(pivots)).all([row_axis])
    columns = is_finite(rhs).all([row_axis])
    return x.builder.select(along_leading(ok, x.shape) & along_columns(columns, x.shape), x, not_a_number(x))


def _unscaled(x: Term, by_row: Term, by_column: Term) -> Term:
    """The two factors meet first, since either alone could take `x` out of range."""
    factor = along_leading(by_row, x.shape) * along_columns(by_column, x.shape)
    return x.by_parts(lambda part: part * factor)


@traced_op()
def triangular_solve_op(b: Builder, a: Term, rhs: Term, lower: bool, unit: bool) -> Term:
    offset = offsets(b, a.shape)
    a = b.select(offset <= 0 if lower else offset >= 0, a, 0)
    a, finite = screened(b.select(offset.eq(0), 1, a) if unit else a)
    x, _, undo = moderated_columns(rhs)
    if unit:
        return _solution(scaled_columns(solver_calls.trsm(a, x, lower, unit), undo), a, rhs, finite)
    a, factor, _ = moderated_columns(a)
    return _solution(_unscaled(solver_calls.trsm(a, x, lower, unit), factor, undo), a, rhs, finite)


@traced_op()
def solve_op(b: Builder, a: Term, rhs: Term, transposed: bool) -> Term:
    """Both directions factor `a` itself, so that a solve and its derivative share that call."""
    a, finite = screened(a)
    a, factor, _ = moderated_columns(a)
    lu, pivots = solver_calls.getrf(a)
    order = solver_calls.permutation(pivots, inverse=transposed)
    row_axis = a.ndim - 2
    x, _, undo = moderated_columns(scaled(rhs, factor) if transposed else take(rhs, order, row_axis))
    for lower in (not transposed, transposed):
        x = solver_calls.trsm(lu, x, lower, unit=lower, transposed=transposed)
    x = scaled_columns(take(x, order, row_axis), undo) if transposed else _unscaled(x, factor, undo)
    return _solution(x, lu, rhs, finite)


@traced_op()
def lu_op(b: Builder, a: Term) -> list[Term]:
    """The pivots are floats, so that they too can be NaN."""
    a, finite = screened(a)
    a, _, undo = moderated_columns(a)
    lu, pivots = solver_calls.getrf(a)
    lu = b.select(offsets(b, a.shape) < 0, lu, scaled_columns(lu, undo))
    return [or_nan(finite, lu), or_nan(finite, pivots.to(a.dtype.component))]


def _determinant_factors(b: Builder, a: Term) -> tuple[Term, Term, Term]:
    """Numbers, in 64 bits, whose product is the determinant; the logs of their magnitudes; and if `a` is finite."""
    a, finite = screened(a)
    a, _, undo = moderated_columns(a)
    lu, pivots = solver_calls.getrf(a)
    last = pivots.ndim - 1
    wide = dtypes.sized(a.dtype.kind, 64)
    factors = convert(diagonal(lu), wide)
    factors = b.select(pivots.eq(b.iota(pivots.shape, dtypes.int32, last)), factors, -factors)
    factors = b.concat([factors, convert(undo, wide)], last)
    size = abs(factors)
    tiny = size < 2.0**-1000  # XLA's log takes a subnormal for zero
    logs = b.map(hlo.log, b.select(tiny, size * 2.0**100, size))
    return factors, b.select(tiny, logs - 100 * math.log(2), logs), finite


def _sign_and_log(factors: Term, logs: Term) -> tuple[Term, Term]:
    last = [factors.ndim - 1]
    singular = factors.eq(0).any(last)
    sign = factors.builder.select(singular, 0, phase(factors).reduce(hlo.multiply, 1, last))
    return sign, logs.sum(last)


@traced_op()
def slogdet_op(b: Builder, a: Term) -> list[Term]:
    if a.shape[-1] == 0:
        return [b.constant(value, result.dtype, result.shape) for value, result in zip((1, 0), b.results)]
    factors, logs, finite = _determinant_factors(b, a)
    return [or_nan(finite, convert(x, result.dtype)) for x, result in zip(_sign_and_log(factors, logs), b.results)]


@traced_op()
def det_op(b: Builder, a: Term) -> Term:
    if a.shape[-1] == 0:
        return b.constant(1, a.dtype, b.result.shape)
    factors, logs, finite = _determinant_factors(b, a)
    last = [factors.ndim - 1]
    sign, log = _sign_and_log(factors, logs)
    root = b.map(hlo.exponential, (log * 0.5).minimum(_SAFE_LOG))  # in halves, so that the last product rounds
    in_range = abs(logs).sum(last) < _SAFE_LOG
    product = b.select(in_range, factors.reduce(hlo.multiply, 1, last), scaled(scaled(sign, root), root))
    return or_nan(finite, convert(product, a.dtype))
