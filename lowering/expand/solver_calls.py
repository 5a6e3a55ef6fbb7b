"""The calling forms of LAPACK's and cuSOLVER's kernels, behind one function for each routine.

Operands are stacks of finite, non-empty matrices. `info` is an int32 for each matrix, and zero on success.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Shape, TensorType, tensor_type
from lowering.expand.matrices import adjoint, along_columns, corner, take_columns
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term
from lowering.stablehlo.spelling import row_major

_LAPACK_PREFIXES = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}
_COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd"}
_JACOBI_LIMIT = 1024  # past this, cuSOLVER's QR iteration is the faster SVD
_BATCHED_JACOBI_LIMIT = 32  # with both sides up to this there is a batched kernel, which only gives full factors

SolverAttribute = bool | int | str  # a string is one of LAPACK's character flags


def _call(
    routine: str,
    operands: Sequence[Term],
    results: Sequence[TensorType],
    overwrites: int | None = 0,
    column_major: bool = True,
    **settings: SolverAttribute,
) -> list[Term]:
    """The first result reuses the memory of the operand at `overwrites`."""
    a = operands[0]

    def layout(ndim: int) -> Shape:
        order = row_major(ndim)
        return order[1::-1] + order[2:] if column_major and ndim == a.ndim else order

    def encoded(value: SolverAttribute) -> bool | np.uint8:
        return value if isinstance(value, bool) else np.uint8(ord(value) if isinstance(value, str) else value)

    if _on_cpu(a):
        name = _COMPLEX_NAMES.get(routine, routine) if a.dtype.kind == "c" else routine
        target = f"lapack_{_LAPACK_PREFIXES[a.dtype]}{name}_ffi"
    else:
        target = f"cusolver_{routine}_ffi"
    return a.builder.emit_many(
        hlo.custom_call,
        operands,
        results,
        target=target,
        config=tuple((name, encoded(value)) for name, value in settings.items()),
        overwrites=overwrites,
        operand_layouts=tuple(layout(x.ndim) for x in operands),
        result_layouts=tuple(layout(result.ndim) for result in results),
    )


def _on_cpu(a: Term) -> bool:
    return a.builder.backend == "cpu"


def _each(a: Term, *shape: int, dtype: DType | None = None) -> TensorType:
    """The type of a result that has `shape` for each matrix of `a`."""
    return tensor_type(a.shape[:-2] + shape, (dtype or a.dtype).strong)


def _same(a: Term) -> TensorType:
    return _each(a, *a.shape[-2:])


def _info(a: Term) -> TensorType:
    return _each(a, dtype=dtypes.int32)


def getrf(a: Term) -> tuple[Term, Term]:
    """The packed LU factors of square matrices, and the row, from 0, that each step swapped its own with."""
    lu, pivots, _ = _call("getrf", [a], [_same(a), _each(a, a.shape[-1], dtype=dtypes.int32), _info(a)])
    return lu, pivots - 1


def permutation(pivots: Term, inverse: bool) -> Term:
    """The original row that the swaps bring to each place, or the place that they take each row to."""
    b, shape, last = pivots.builder, pivots.shape, pivots.ndim - 1
    if not _on_cpu(pivots):
        rows = b.emit(hlo.custom_call, [pivots], shape, pivots.dtype, target="cu_lu_pivots_to_permutation")
        return inverted(rows) if inverse else rows

    def swap(count: Term, places: Term, pivots: Term) -> list[Term]:
        step = count if inverse else (shape[-1] - 1) - count
        starts = [b.constant(0, dtypes.int32)] * last + [step]
        sizes = (*shape[:-1], 1)
        other = b.emit(hlo.dynamic_slice, [pivots, *starts], sizes, dtypes.int32, sizes=sizes)
        here, there = step.broadcast(shape), other.broadcast(shape)
        return [count + 1, b.select(places.eq(here), there, b.select(places.eq(there), here, places)), pivots]

    state = [b.constant(0, dtypes.int32), b.iota(shape, dtypes.int32, last), pivots]
    return b.loop(state, lambda count, *_: count < shape[-1], swap)[1]


def inverted(order: Term) -> Term:
    """The inverse of each permutation on the last axis."""
    b, shape = order.builder, (*order.shape, order.shape[-1])
    last = order.ndim
    found = along_columns(order, shape).eq(b.iota(shape, dtypes.int32, last - 1))
    return b.select(found, b.iota(shape, dtypes.int32, last), 0).sum([last])


def trsm(a: Term, rhs: Term, lower: bool, unit: bool, transposed: bool = False) -> Term:
    """Solves with one triangle of `a`, or with its transpose."""
    if _on_cpu(a):
        flags = {"uplo": "UL"[lower], "trans_x": "NT"[transposed], "diag": "NU"[unit]}
        return _call("trsm", [a, rhs], [_same(rhs)], 1, True, side="L", **flags)[0]
    params = {"lower": lower, "unit": unit, "transposed": transposed}
    return a.builder.emit(hlo.triangular_solve, [a, rhs], rhs.shape, rhs.dtype, **params)  # XLA calls cuBLAS for this


def potrf(a: Term) -> list[Term]:
    """A matrix whose lower triangle is the Cholesky factor, and `info`."""
    results = [_same(a), _info(a)]
    return _call("potrf", [a], results, uplo="L") if _on_cpu(a) else _call("potrf", [a], results, lower=True)


def geqrf(a: Term) -> list[Term]:
    """R with Householder reflectors below it, and their scales."""
    return _call("geqrf", [a], [_same(a), _each(a, min(a.shape[-2:]))])


def orgqr(reflectors: Term, scales: Term) -> Term:
    return _call("orgqr", [reflectors, scales], [_same(reflectors)])[0]


def syevd(a: Term, vectors: bool) -> list[Term]:
    """The eigenvectors (anything, unless asked for), the ascending eigenvalues and `info`."""
    results = [_same(a), _each(a, a.shape[-1], dtype=a.dtype.component), _info(a)]
    if _on_cpu(a):
        return _call("syevd", [a], results, mode="NV"[vectors], uplo="L")
    return _call("syevd", [a], results, lower=True, algorithm=0)


def gesvd(a: Term, vectors: bool, full: bool) -> list[Term]:
    """U, the descending singular values, the adjoint of V and `info`. Unless asked for, U and V are anything."""
    m, n = a.shape[-2:]
    k = min(m, n)
    left, right = (m, n) if full else (k, k)

    def results(u: Shape, v: Shape) -> list[TensorType]:
        return [_same(a), _each(a, k, dtype=a.dtype.component), _each(a, *u), _each(a, *v), _info(a)]

    if _on_cpu(a):
        mode = "SA"[full] if vectors else "N"
        _, s, u, vh, info = _call("gesdd", [a], results((m, left), (right, n)), mode=mode)
    elif max(m, n) <= _JACOBI_LIMIT:
        whole = (full and vectors) or max(m, n) <= _BATCHED_JACOBI_LIMIT
        types = results((m, m), (n, n)) if whole else results((m, k), (n, k))
        _, s, u, v, info = _call("gesvdj", [a], types, full_matrices=whole, compute_uv=vectors)
        u, vh = corner(u, m, left), adjoint(corner(v, n, right))
    else:
        # This kernel takes no wide matrix. Row by row, one reads as its transpose, whose factors are exchanged.
        wide = m < n
        types = results((right, n), (m, left)) if wide else results((m, left), (right, n))
        if not vectors:
            types[2:4] = [tensor_type((), a.dtype.strong)] * 2
        _, s, u, vh, info = _call(
            "gesvd", [a], types, 0, not wide, full_matrices=full or not vectors, compute_uv=vectors, transposed=wide
        )
        u, vh = (vh, u) if wide else (u, vh)
    return [u, s, vh, info]


def geev(a: Term, vectors: bool) -> list[Term]:
    """The complex eigenvalues, the right eigenvectors (anything, unless asked for) and `info`."""
    n, complex_ = a.shape[-1], dtypes.complex_of(a.dtype)
    is_real = a.dtype is not complex_
    if _on_cpu(a):
        results = [*[_each(a, n)] * (1 + is_real), *[_each(a, n, n, dtype=complex_)] * 2, _info(a)]
        *parts, _, v, info = _call("geev", [a], results, None, compute_left="N", compute_right="NV"[vectors])
        return [a.builder.complex(*parts) if is_real else parts[0], v, info]
    results = [_same(a), _each(a, n, dtype=complex_), _same(a), _same(a), _info(a)]
    _, w, _, v, info = _call("geev", [a], results, None, left=False, right=vectors)
    return [w, _unpacked(w, v) if is_real else v, info]


def _unpacked(w: Term, packed: Term) -> Term:
    """The vector of the first of a conjugate pair has its two parts in adjacent columns."""
    b, shape, last = w.builder, packed.shape, w.ndim
    paired = w.imag.ne(0)
    so_far = b.iota(shape, dtypes.int32, last) <= b.iota(shape, dtypes.int32, last - 1)
    count = (along_columns(paired, shape) & so_far).to(dtypes.int32).sum([last])
    first = paired & (count & 1).eq(1)
    start = b.iota(w.shape, dtypes.int32, last - 1) - (paired & ~first).to(dtypes.int32)
    imag = take_columns(packed, start + 1)
    imag = b.select(along_columns(paired, shape), b.select(along_columns(first, shape), imag, -imag), 0)
    return b.complex(take_columns(packed, start), imag)
