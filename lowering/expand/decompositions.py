"""Matrix decompositions. Each fixes the signs, phases and order that a kernel is free to choose."""

from __future__ import annotations

from lowering import dtypes
from lowering.expand import elementary, solver_calls
from lowering.expand.matrices import (
    adjoint,
    along_columns,
    along_leading,
    conjugate,
    corner,
    diagonal,
    identity,
    moderated,
    moderated_columns,
    offsets,
    or_nan,
    phase,
    scaled,
    scaled_columns,
    screened,
    take_columns,
)
from lowering.ir.ops import elementwise_op, traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

# A vector's anchor is its first element with at least this share of the largest magnitude, and is made real and
# positive. The largest itself would not do: in a symmetric problem, rounding picks it from among equals.
ANCHOR_SHARE = 0.9
# Eigenvalues ascend in `real + EIGENVALUE_TILT * imag`, so that rounding does not order those with one real part.
EIGENVALUE_TILT = 2.0**-10


def _without_imag(where: Term, x: Term) -> Term:
    b = x.builder
    return b.complex(x.real, b.select(where, 0, x.imag)) if x.dtype.kind == "c" else x


def _hermitian_from_lower(a: Term) -> Term:
    offset = offsets(a.builder, a.shape)
    return _without_imag(offset.eq(0), a.builder.select(offset <= 0, a, adjoint(a)))


def _anchored(v: Term) -> tuple[Term, Term]:
    """Turns each column so that its anchor is real and positive. Also gives what each was multiplied by."""
    b = v.builder
    rows = v.ndim - 2
    size = abs(v)
    row = b.iota(v.shape, dtypes.int32, rows)
    threshold = size.reduce(hlo.maximum, 0, [rows]) * ANCHOR_SHARE
    large = size >= along_columns(threshold, v.shape)
    last = v.shape[rows] - 1
    first_large = b.select(large, row, last).reduce(hlo.minimum, last, [rows])
    is_anchor = row.eq(along_columns(first_large, v.shape))
    turn = conjugate(phase(b.select(is_anchor, v, 0).sum([rows])))
    return _without_imag(is_anchor, v * along_columns(turn, v.shape)), turn


def _finished(ok: Term, *results: Term) -> list[Term]:
    """Adding zero clears the sign of a zero, which kernels and turns leave at random."""
    return [or_nan(ok, x.by_parts(lambda part: part + 0.0)) for x in results]


def _of_empty(b: Builder) -> list[Term]:
    """The factors of matrices with no elements: a full basis is the identity, and the rest are empty."""
    return [identity(b, t.shape, t.dtype) if t.size else b.constant(0, t.dtype, t.shape) for t in b.results]


def _resized(x: Term, length: int, fill: float) -> Term:
    """Trims or pads the last axis."""
    missing = length - x.shape[-1]
    return x.extend(x.ndim - 1, fill, after=missing) if missing > 0 else x.slice_axis(-1, 0, length)


@traced_op()
def cholesky_op(b: Builder, a: Term) -> Term:
    a, finite = screened(_hermitian_from_lower(a))
    factor, info = solver_calls.potrf(a)
    roots = diagonal(factor)
    # An overflow inside can leave NaN without a report.
    if a.dtype.kind == "c":
        roots = roots.real
    positive = (roots > 0).all([roots.ndim - 1])
    return or_nan(finite & positive & info.eq(0), b.select(offsets(b, a.shape) <= 0, factor, 0))


@traced_op()
def qr_op(b: Builder, a: Term, complete: bool) -> list[Term]:
    if a.size == 0:
        return _of_empty(b)
    m, n = a.shape[-2:]
    k = min(m, n)
    width = b.results[0].shape[-1]
    a, finite = screened(a)
    a, _, undo = moderated_columns(a)
    packed, scales = solver_calls.geqrf(a)
    q = solver_calls.orgqr(_resized(packed, width, 0), scales)
    turn = phase(diagonal(packed))
    r = corner(packed, width, n)
    offset = offsets(b, r.shape)
    r = _without_imag(offset.eq(0), r * along_leading(conjugate(_resized(turn, width, 1)), r.shape))
    basis = corner(q, m, k)
    basis *= along_columns(turn, basis.shape)
    return _finished(finite, _completed(basis, q), b.select(offset >= 0, scaled_columns(r, undo), 0))


def _completed(basis: Term, whole: Term) -> Term:
    """`basis`, followed by the further columns of `whole`, anchored."""
    if basis.shape == whole.shape:
        return basis
    rest = whole.slice_axis(-1, basis.shape[-1])
    return whole.builder.concat([basis, _anchored(rest)[0]], whole.ndim - 1)


@traced_op()
def eigh_op(b: Builder, a: Term, vectors: bool) -> list[Term]:
    a, finite = screened(_hermitian_from_lower(a))
    a, scale = moderated(a)
    v, w, info = solver_calls.syevd(a, vectors)
    ok = finite & info.eq(0)
    w = scaled(w, scale)
    if not vectors:
        return _finished(ok, w)
    v, _ = _anchored(v)
    return _finished(ok, w, v)


@traced_op()
def svd_op(b: Builder, a: Term, vectors: bool, full: bool) -> list[Term]:
    if a.size == 0:
        return _of_empty(b)
    a, finite = screened(a)
    a, scale = moderated(a)
    u, s, vh, info = solver_calls.gesvd(a, vectors, full)
    ok = finite & info.eq(0)
    s = scaled(s, scale)
    k = s.shape[-1]
    if not vectors:
        return _finished(ok, s)
    u, turn = _anchored(u)
    v = adjoint(vh)
    paired = corner(v, a.shape[-1], k)
    paired *= along_columns(_resized(turn, k, 1), paired.shape)
    return _finished(ok, s, u, adjoint(_completed(paired, v)))


def _ascending_order(key: Term) -> Term:
    """A stable argsort by counting. Its quadratic cost is small beside the decomposition's."""
    b = key.builder
    last = key.ndim
    shape = (*key.shape, key.shape[-1])
    own = along_leading(key, shape)
    other = along_columns(key, shape)
    before = (other < own) | (other.eq(own) & (offsets(b, shape) < 0))
    return solver_calls.inverted(before.to(dtypes.int32).sum([last]))


@traced_op()
def eig_op(b: Builder, a: Term, vectors: bool) -> list[Term]:
    a, finite = screened(a)
    a, scale = moderated(a)
    w, v, info = solver_calls.geev(a, vectors)
    order = _ascending_order(w.real + w.imag * EIGENVALUE_TILT)
    results = [scaled(take_columns(w, order), scale)]
    if vectors:
        v = take_columns(v, order)
        squares = v.real * v.real + v.imag * v.imag
        length = b.map(hlo.sqrt, squares.sum([v.ndim - 2]))
        unit = v.by_parts(lambda part: part / along_columns(length, v.shape))
        anchored, _ = _anchored(unit)
        results.append(anchored)
    return _finished(finite & info.eq(0), *results)


@elementwise_op
def ratio_op(b: Builder, x: Term, y: Term) -> Term:
    return b.select(x.eq(0), x, elementary.divide_op.expand(b, x, y))
