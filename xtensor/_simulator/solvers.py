"""Models of cuSOLVER's calls and cuBLAS's triangular solve, by LAPACK. Each function takes one matrix of a stack."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from xtensor._pjrt.hlo_text import HloInstruction
from xtensor._simulator.libraries import LibraryCalls

_Results = list[np.ndarray | int | None]  # in the order of the call's results; None stands for scratch space


def _routine(name: str, a: np.ndarray) -> Callable[..., Any]:
    from scipy import linalg  # which is slow to import

    if name == "trsm":
        return linalg.get_blas_funcs(name, (a,))
    return linalg.get_lapack_funcs("ungqr" if name == "orgqr" and a.dtype.kind == "c" else name, (a,))


def _getrf(a: np.ndarray) -> _Results:
    lu, pivots, info = _routine("getrf", a)(a)
    return [lu, pivots + 1, info]


def _permutation(pivots: np.ndarray) -> _Results:
    rows = np.arange(len(pivots))
    for row, other in enumerate(pivots):
        rows[[row, other]] = rows[[other, row]]
    return [rows]


def _geqrf(a: np.ndarray) -> _Results:
    return list(_routine("geqrf", a)(a)[:2])


def _orgqr(a: np.ndarray, scales: np.ndarray) -> _Results:
    return [_routine("orgqr", a)(a, scales)[0]]


def _potrf(a: np.ndarray, lower: bool) -> _Results:
    return list(_routine("potrf", a)(a, lower=lower, clean=False))


def _syevd(a: np.ndarray, lower: bool, algorithm: int) -> _Results:
    values, vectors = np.linalg.eigh(a, "L" if lower else "U")
    return [vectors, values, 0]


def _gesvdj(a: np.ndarray, full_matrices: bool, compute_uv: bool) -> _Results:
    _, s, u, vh, info = _gesvd(a, full_matrices, compute_uv, False)
    v = vh.conj().T if isinstance(vh, np.ndarray) else None
    return [None, s, u, v, info]


def _gesvd(a: np.ndarray, full_matrices: bool, compute_uv: bool, transposed: bool) -> _Results:
    if not compute_uv:
        return [None, np.linalg.svdvals(a), None, None, 0]
    u, s, vh = np.linalg.svd(a.T if transposed else a, full_matrices)
    return [None, s, u.T, vh.T, 0] if transposed else [None, s, u, vh, 0]


def _geev(a: np.ndarray, left: bool, right: bool) -> _Results:
    """For a real matrix, the two columns of a conjugate pair hold the real and imaginary parts of its first vector."""
    w, v = np.linalg.eig(a)
    if a.dtype.kind != "c":
        v = np.where(w.imag < 0, -v.imag, v.real)
    return [None, w, None, v, 0]


def _trsm(
    a: np.ndarray, b: np.ndarray, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> _Results:
    transpose = ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT").index(transpose_a)
    return [_routine("trsm", a)(1, a, b, side=not left_side, lower=lower, trans_a=transpose, diag=unit_diagonal)]


def _over_stack(function: Callable[..., _Results], instruction: HloInstruction, *operands: np.ndarray) -> _Results:
    """Calls `function` on each matrix of a stack, and stacks its results."""
    rank = 1 if function is _permutation else 2
    stack = operands[0].shape[:-rank]
    by_matrix = [function(*[x[index] for x in operands], **instruction.config) for index in np.ndindex(stack)]
    results: _Results = []
    for values in zip(*by_matrix):
        is_scratch = values[0] is None
        results.append(None if is_scratch else np.reshape(values, stack + np.shape(values[0])))
    return results


CALLS: LibraryCalls = {
    "__cublas$triangularSolve": ("cuBLAS", functools.partial(_over_stack, _trsm)),
    "cu_lu_pivots_to_permutation": ("cuSOLVER", functools.partial(_over_stack, _permutation)),
    **{
        f"cusolver{function.__name__}_ffi": ("cuSOLVER", functools.partial(_over_stack, function))
        for function in (_getrf, _geqrf, _orgqr, _potrf, _syevd, _gesvdj, _gesvd, _geev)
    },
}
