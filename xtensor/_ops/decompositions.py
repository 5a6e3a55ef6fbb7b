"""The ops that decompose stacks of matrices, whose dtype has at least 32 bits.

The rules differentiate the results as `lowering.expand.decompositions` normalizes them. A basis that only completes
another is not determined by the operand, and its tangent is the least one that keeps the two orthogonal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, TensorType, tensor_type
from lowering.expand import decompositions, linear_systems
from lowering.expand.decompositions import ANCHOR_SHARE
from lowering.ir.promotion import Promotion
from xtensor._core.op import Typing
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import imag, real
from xtensor._ops.base import Stackable
from xtensor._ops.linear_systems import solve_op, triangular_solve_op
from xtensor._ops.matrices import (
    adjoint,
    as_column,
    as_row,
    conjugated,
    diagonal_of,
    flipped,
    hermitian_from_lower,
    offsets,
)
from xtensor._ops.primitives import cast, max_op, sum_op, where_op
from xtensor._ops.ranges import iota
from xtensor._ops.ratios import ratio_op
from xtensor._ops.reductions import argmax
from xtensor._ops.shapes import concat
from xtensor._ops.windows import spread


class MatrixOp(Stackable):
    """An op on each matrix of one operand."""

    multiple_results = True


def for_each(a: TensorType, *shape: int, dtype: DType | None = None) -> TensorType:
    """The type of a result that has `shape` for each matrix of `a`."""
    return tensor_type(a.shape[:-2] + shape, (dtype or a.dtype).strong)


def _column_sums(x: Tensor) -> Tensor:
    return as_row(sum_op(x, axes=(x.ndim - 2,)))


def _over_gaps(x: Tensor, w: Tensor) -> Tensor:
    """`x[i, j] / (w[j] - w[i])`, and zero on the diagonal."""
    on_diagonal = offsets(x) == 0
    return where_op(on_diagonal, 0, ratio_op(x, where_op(on_diagonal, 1, as_row(w) - as_column(w))))


def _anchoring_turn(v: Tensor, dv: Tensor) -> Tensor:
    """The imaginary multiple of each complex column that, added to its tangent, keeps its anchor real."""
    size, rows = abs(v), v.ndim - 2
    first = argmax(size >= as_row(max_op(size, axes=(rows,))) * ANCHOR_SHARE, axis=rows, keepdims=True)
    is_anchor = iota((v.shape[rows], 1), first.dtype) == first
    return _column_sums(where_op(is_anchor, imag(dv), 0)) / _column_sums(where_op(is_anchor, real(v), 0)) * -1j


def _anchored(v: Tensor, dv: Tensor) -> Tensor:
    return dv + v * _anchoring_turn(v, dv) if v.dtype.kind == "c" else dv


def _completed(whole: Tensor, tangent: Tensor) -> Tensor:
    """Extends the `tangent` of the first columns of the orthonormal `whole` to the rest."""
    k = tangent.shape[-1]
    if k == whole.shape[-1]:
        return tangent
    rest = whole[..., k:]
    return concat([tangent, _anchored(rest, -(whole[..., :k] @ (adjoint(tangent) @ rest)))], axis=-1)


class _Cholesky(MatrixOp):
    """The lower factor. It reads the lower triangle."""

    multiple_results = False

    def infer(self, promotion: Promotion, a: TensorType) -> Typing:
        return Typing([for_each(a, *a.shape[-2:])])

    def jvp(self, tangents: Sequence[Any], out: Tensor, a: Tensor) -> Tensor:
        half = triangular_solve_op(out, hermitian_from_lower(tangents[0]), lower=True, unit=False)
        inner = triangular_solve_op(out, adjoint(half), lower=True, unit=False)
        offset = offsets(a)
        return out @ where_op(offset < 0, inner, where_op(offset == 0, real(inner) * 0.5, 0))


class _QR(MatrixOp):
    def infer(self, promotion: Promotion, a: TensorType, complete: bool) -> Typing:
        m, n = a.shape[-2:]
        width = m if complete else min(m, n)
        return Typing([for_each(a, m, width), for_each(a, width, n)])

    def jvp(self, tangents: Sequence[Any], out: Sequence[Tensor], a: Tensor, complete: bool) -> Any:
        if not a.size:
            return [None, None]
        da, k = tangents[0], min(a.shape[-2:])
        q, r = out[0][..., :k], out[1][..., :k, :]
        moved = flipped(triangular_solve_op(flipped(r[..., :k]), flipped(da[..., :k]), lower=True, unit=False))
        inner = adjoint(q) @ moved
        offset = offsets(inner)
        lower = where_op(offset < 0, inner, where_op(offset == 0, inner * 0.5, 0))
        rotation = lower - adjoint(lower)
        dr = where_op(offsets(r) >= 0, adjoint(q) @ da - rotation @ r, 0)
        dq = moved + q @ (rotation - inner)
        return [_completed(out[0], dq), spread(dr, out[1].shape, (0,) * a.ndim, (1,) * a.ndim)]


class _Eigh(MatrixOp):
    """The eigenvalues, and the `vectors` if asked. It reads the lower triangle."""

    def infer(self, promotion: Promotion, a: TensorType, vectors: bool) -> Typing:
        n = a.shape[-1]
        return Typing([for_each(a, n, dtype=a.dtype.component), for_each(a, n, n)][: 1 + vectors])

    def jvp(self, tangents: Sequence[Any], out: Sequence[Tensor], a: Tensor, vectors: bool) -> Any:
        if not a.size:
            return [None] * len(out)
        w, v = out if vectors else self(a, vectors=True)
        moved = hermitian_from_lower(tangents[0]) @ v
        dw = real(sum_op(conjugated(v) * moved, axes=(a.ndim - 2,)))
        return [dw, _anchored(v, v @ _over_gaps(adjoint(v) @ moved, w))] if vectors else [dw]


class _Eig(MatrixOp):
    """The eigenvalues, and the right `vectors` if asked."""

    def infer(self, promotion: Promotion, a: TensorType, vectors: bool) -> Typing:
        n, dtype = a.shape[-1], dtypes.complex_of(a.dtype)
        return Typing([for_each(a, n, dtype=dtype), for_each(a, n, n, dtype=dtype)][: 1 + vectors])

    def jvp(self, tangents: Sequence[Any], out: Sequence[Tensor], a: Tensor, vectors: bool) -> Any:
        if not a.size:
            return [None] * len(out)
        w, v = out if vectors else self(a, vectors=True)
        inner = solve_op(v, cast(tangents[0], v.dtype.strong) @ v, transposed=False)
        if not vectors:
            return [diagonal_of(inner)]
        dv = v @ _over_gaps(inner, w)
        return [diagonal_of(inner), _anchored(v, dv - v * _column_sums(real(conjugated(v) * dv)))]


class _SVD(MatrixOp):
    """The singular values, and if asked the `vectors`: U and the adjoint of V, square if `full`."""

    def infer(self, promotion: Promotion, a: TensorType, vectors: bool, full: bool) -> Typing:
        m, n = a.shape[-2:]
        k = min(m, n)
        factors = [for_each(a, m, m if full else k), for_each(a, n if full else k, n)]
        return Typing([for_each(a, k, dtype=a.dtype.component), *factors * vectors])

    def jvp(self, tangents: Sequence[Any], out: Sequence[Tensor], a: Tensor, vectors: bool, full: bool) -> Any:
        if not a.size:
            return [None] * len(out)
        da, (m, n), is_complex = tangents[0], a.shape[-2:], a.dtype.kind == "c"
        s, whole_u, vh = out if vectors else self(a, vectors=True, full=False)
        whole_v = adjoint(vh)
        u, v = whole_u[..., : min(m, n)], whole_v[..., : min(m, n)]
        moved = da @ v
        ds = real(sum_op(conjugated(u) * moved, axes=(a.ndim - 2,)))
        if not vectors:
            return [ds]
        inner = adjoint(u) @ moved
        sums = as_row(s) + as_column(s)
        shared = _over_gaps(inner + adjoint(inner), s) * 0.5
        opposed = ratio_op(
            (inner - adjoint(inner)) * 0.5, sums if is_complex else where_op(offsets(inner) == 0, 1, sums)
        )
        du, dv = u @ (shared + opposed), v @ (shared - opposed)
        if m > n:
            du += ratio_op(moved - u @ inner, as_row(s))
        if n > m:
            dv += ratio_op(adjoint(da) @ u - v @ adjoint(inner), as_row(s))
        if is_complex:
            turn = _anchoring_turn(u, du)
            du, dv = du + u * turn, dv + v * turn
        return [ds, _completed(whole_u, du), adjoint(_completed(whole_v, dv))]


cholesky_op = _Cholesky(decompositions.cholesky_op)
qr_op = _QR(decompositions.qr_op)
eigh_op = _Eigh(decompositions.eigh_op)
eig_op = _Eig(decompositions.eig_op)
svd_op = _SVD(decompositions.svd_op)


class _LU(MatrixOp):
    """`linalg.lu_factor` gives it a derivative."""

    differentiable = False

    def infer(self, promotion: Promotion, a: TensorType) -> Typing:
        factors = for_each(a, *a.shape[-2:])
        pivots = for_each(a, a.shape[-1], dtype=a.dtype.component)
        return Typing([factors, pivots])


lu_op = _LU(linear_systems.lu_op)
