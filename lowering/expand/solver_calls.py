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
        if not column_major or ndim != a.ndim:
            return order
        columns, rows, *stack = order
        return (rows, columns, *stack)

    def encoded(value: SolverAttribute) -> bool | np.uint8:
        if isinstance(value, bool):
            return value
        return np.uint8(ord(value) if isinstance(value, str) else value)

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
    pivots_type = _each(a, a.shape[-1], dtype=dtypes.int32)
    lu, pivots, _ = _call("getrf", [a], [_same(a), pivots_type, _info(a)])
    return lu, pivots - 1


def permutation(pivots: Term, inverse: bool) -> Term:
    """The original row that the swaps bring to each place, or the place that they take each row to."""
    b = pivots.builder
    shape = pivots.shape
    last = pivots.ndim - 1
    if not _on_cpu(pivots):
        rows = b.emit(hlo.custom_call, [pivots], shape, pivots.dtype, target="cu_lu_pivots_to_permutation")
        return inverted(rows) if inverse else rows

    def swap(count: Term, places: Term, pivots: Term) -> list[Term]:
        step = count if inverse else (shape[-1] - 1) - count
        starts = [b.constant(0, dtypes.int32)] * last + [step]
        sizes = (*shape[:-1], 1)
        other = b.emit(hlo.dynamic_slice, [pivots, *starts], sizes, dtypes.int32, sizes=sizes)
        here = step.broadcast(shape)
        there = other.broadcast(shape)
        following = count + 1
        is_here = places.eq(here)
        is_there = places.eq(there)
        swapped = b.select(is_here, there, b.select(is_there, here, places))
        return [following, swapped, pivots]

    state = [b.constant(0, dtypes.int32), b.iota(shape, dtypes.int32, last), pivots]
    return b.loop(state, lambda count, *_: count < shape[-1], swap)[1]


def inverted(order: Term) -> Term:
    """The inverse of each permutation on the last axis."""
    b = order.builder
    shape = (*order.shape, order.shape[-1])
    last = order.ndim
    found = along_columns(order, shape).eq(b.iota(shape, dtypes.int32, last - 1))
    return b.select(found, b.iota(shape, dtypes.int32, last), 0).sum([last])


def trsm(a: Term, rhs: Term, lower: bool, unit: bool, transposed: bool = False) -> Term:
    """Solves with one triangle of `a`, or with its transpose."""
    if _on_cpu(a):
        (solution,) = _call(
            "trsm",
            [a, rhs],
            [_same(rhs)],
            overwrites=1,
            side="L",
            uplo="L" if lower else "U",
            trans_x="T" if transposed else "N",
            diag="U" if unit else "N",
        )
        return solution
    params = {"lower": lower, "unit": unit, "transposed": transposed}
    return a.builder.emit(hlo.triangular_solve, [a, rhs], rhs.shape, rhs.dtype, **params)  # XLA calls cuBLAS for this


def potrf(a: Term) -> list[Term]:
    """A matrix whose lower triangle is the Cholesky factor, and `info`."""
    results = [_same(a), _info(a)]
    if _on_cpu(a):
        return _call("potrf", [a], results, uplo="L")
    return _call("potrf", [a], results, lower=True)


def geqrf(a: Term) -> list[Term]:
    """R with Householder reflectors below it, and their scales."""
    return _call("geqrf", [a], [_same(a), _each(a, min(a.shape[-2:]))])


def orgqr(reflectors: Term, scales: Term) -> Term:
    return _call("orgqr", [reflectors, scales], [_same(reflectors)])[0]


def syevd(a: Term, vectors: bool) -> list[Term]:
    """The eigenvectors (anything, unless asked for), the ascending eigenvalues and `info`."""
    results = [_same(a), _each(a, a.shape[-1], dtype=a.dtype.component), _info(a)]
    if _on_cpu(a):
        return _call("syevd", [a], results, mode="V" if vectors else "N", uplo="L")
    return _call("syevd", [a], results, lower=True, algorithm=0)


def gesvd(a: Term, vectors: bool, full: bool) -> list[Term]:
    """U, the descending singular values, the adjoint of V and `info`. Unless asked for, U and V are anything."""
    m, n = a.shape[-2:]
    k = min(m, n)
    left = m if full else k  # the columns of U
    right = n if full else k  # the columns of V

    def results(u: Shape, v: Shape) -> list[TensorType]:
        values = _each(a, k, dtype=a.dtype.component)
        return [_same(a), values, _each(a, *u), _each(a, *v), _info(a)]

    if _on_cpu(a):
        mode = "N"
        if vectors:
            mode = "A" if full else "S"
        _, s, u, vh, info = _call("gesdd", [a], results((m, left), (right, n)), mode=mode)
    elif max(m, n) <= _JACOBI_LIMIT:
        whole = (full and vectors) or max(m, n) <= _BATCHED_JACOBI_LIMIT
        types = results((m, m), (n, n)) if whole else results((m, k), (n, k))
        _, s, u, v, info = _call("gesvdj", [a], types, full_matrices=whole, compute_uv=vectors)
        u = corner(u, m, left)
        vh = adjoint(corner(v, n, right))
    else:
        # This kernel takes no wide matrix. Row by row, a wide matrix reads as its transpose, with exchanged factors.
        wide = m < n
        types = results((right, n), (m, left)) if wide else results((m, left), (right, n))
        if not vectors:
            placeholder = tensor_type((), a.dtype.strong)
            types[2:4] = [placeholder, placeholder]
        full_matrices = full or not vectors
        _, s, u, vh, info = _call(
            "gesvd", [a], types, column_major=not wide, full_matrices=full_matrices, compute_uv=vectors, transposed=wide
        )
        if wide:
            u, vh = vh, u
    return [u, s, vh, info]


def geev(a: Term, vectors: bool) -> list[Term]:
    """The complex eigenvalues, the right eigenvectors (anything, unless asked for) and `info`."""
    n = a.shape[-1]
    complex_ = dtypes.complex_of(a.dtype)
    is_real = a.dtype is not complex_
    if _on_cpu(a):
        # A real matrix gives the real and imaginary parts of its eigenvalues as two results.
        part_types = [_each(a, n), _each(a, n)] if is_real else [_each(a, n)]
        vectors_type = _each(a, n, n, dtype=complex_)
        results = [*part_types, vectors_type, vectors_type, _info(a)]
        right = "V" if vectors else "N"
        *parts, _, v, info = _call("geev", [a], results, overwrites=None, compute_left="N", compute_right=right)
        w = a.builder.complex(*parts) if is_real else parts[0]
        return [w, v, info]
    results = [_same(a), _each(a, n, dtype=complex_), _same(a), _same(a), _info(a)]
    _, w, _, v, info = _call("geev", [a], results, overwrites=None, left=False, right=vectors)
    return [w, _unpacked(w, v) if is_real else v, info]


def _unpacked(w: Term, packed: Term) -> Term:
    """The complex eigenvectors of a real matrix, whose eigenvalues are `w`.

    For each conjugate pair, `packed` holds the real and imaginary parts of the first vector in adjacent columns.
    """
    b = w.builder
    shape = packed.shape
    last = w.ndim
    paired = w.imag.ne(0)
    so_far = b.iota(shape, dtypes.int32, last) <= b.iota(shape, dtypes.int32, last - 1)
    count = (along_columns(paired, shape) & so_far).to(dtypes.int32).sum([last])
    is_first = paired & (count & 1).eq(1)
    column = b.iota(w.shape, dtypes.int32, last - 1)
    is_second = paired & ~is_first
    start = column - is_second.to(dtypes.int32)
    imag = take_columns(packed, start + 1)
    has_imag = along_columns(paired, shape)
    signed = b.select(along_columns(is_first, shape), imag, -imag)
    imag = b.select(has_imag, signed, 0)
    return b.complex(take_columns(packed, start), imag)
