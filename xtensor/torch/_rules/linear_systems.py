"""Linear systems, and the LU and Cholesky factors that solve them.

An op whose name ends in `_ex` also gives LAPACK's `info`, which is 0 for a matrix that it could factorize.
"""

from __future__ import annotations

import xtensor as xt
from lowering.ir.checks import Requirement
from xtensor import Tensor
from xtensor._ops.checks import checked
from xtensor.torch._rules.operands import cast, positions
from xtensor.torch._rules.strides import is_contiguous
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule


@rule("_linalg_check_errors")
def _require_success(call: AtenCall, info: Tensor, name: str, is_matrix: bool = True) -> Tensor:
    if "cholesky" in name:
        problem = "The input is not positive-definite: its leading minor of order {} is not"
    else:
        problem = "The input is singular: diagonal element {} of its factor, counted from 1, is zero"
    # PyTorch's program sees this error as `torch.linalg.LinAlgError`.
    return checked(info, Requirement(name, "ConvergenceError", problem, "Correct the matrix."), info == 0, True)


def _checked_if(check_errors: bool, call: AtenCall, info: Tensor) -> Tensor:
    return _require_success(call, info, call.op) if check_errors else info


def _first_bad_minor(a: Tensor, upper: bool, has_failed: Tensor) -> Tensor:
    """The order of the first leading minor that is not positive definite, by bisection."""
    rows = a.shape[-1]
    orders = xt.maximum(positions(rows, 0, 2), positions(rows, 1, 2)) + 1

    def halve(step: Tensor, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        good, bad = bounds
        middle = (good + bad) >> 1
        minor = xt.where(orders <= middle[..., None, None], a, xt.eye(rows, dtype=a.dtype))
        fails = xt.isnan(xt.linalg.cholesky(minor, upper=upper)[..., 0, 0])
        return xt.where(fails, good, middle), xt.where(fails, middle, bad)

    zeros = xt.zeros(a.shape[:-2], xt.int64)
    return xt.fori_loop(0, rows.bit_length(), halve, (zeros, xt.where(has_failed, rows, zeros)))[1]


@rule("linalg_cholesky_ex")
def _cholesky(call: AtenCall, a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factor = xt.linalg.cholesky(a, upper=upper)
    info = xt.zeros(a.shape[:-2], xt.int64)
    if a.size:
        has_failed = xt.isnan(factor[..., 0, 0])
        info = xt.cond(xt.any(has_failed), lambda: _first_bad_minor(a, upper, has_failed), lambda: info)
    return factor, _checked_if(check_errors, call, info)


@rule("cholesky")
def _checked_cholesky(call: AtenCall, a: Tensor, upper: bool = False) -> Tensor:
    return _cholesky(call, a, upper, check_errors=True)[0]


@rule("cholesky_solve")
def _cholesky_solve(call: AtenCall, b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    return xt.linalg.cho_solve((factor, not upper), b)


@rule("cholesky_inverse")
def _cholesky_inverse(call: AtenCall, factor: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(call, xt.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@rule("linalg_solve_triangular")
def _solve_triangular(
    call: AtenCall, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return xt.linalg.solve_triangular(a, b, lower=not upper, unit_diagonal=unitriangular)
    return xt.linalg.solve_triangular(a, b.mT, "T", lower=not upper, unit_diagonal=unitriangular).mT


@rule("triangular_solve")
def _solution_and_matrix(
    call: AtenCall, b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = xt.linalg.solve_triangular(a, b, int(transpose), lower=not upper, unit_diagonal=unitriangular)
    return x, xt.broadcast_to(a, x.shape[:-2] + a.shape[-2:])


@rule("linalg_lu_factor_ex")
def _lu(call: AtenCall, a: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch counts pivots from 1. Zeros that make the matrix square change none of its factors."""
    if not pivot:
        raise UnsupportedArguments("It always pivots.")
    rows, columns = a.shape[-2:]
    side = max(rows, columns)
    steps = min(rows, columns)
    square = xt.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, side - rows), (0, side - columns)])
    factors, pivots = xt.linalg.lu_factor(square)
    factors = factors[..., :rows, :columns]
    zeros = xt.where(xt.linalg.diagonal(factors) == 0, xt.arange(1, steps + 1, dtype=xt.int64), steps + 1)
    info = xt.min(zeros, -1, initial=steps + 1) % (steps + 1)
    return factors, pivots[..., :steps] + 1, _checked_if(check_errors, call, info)


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    """Where each row came from, after each in turn was swapped with its pivot."""
    numbers = xt.arange(rows, dtype=xt.int64)

    def swap(order: Tensor, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        row, pivot = pair
        other = cast(pivot, xt.int64)[..., None] - 1
        sources = xt.where(numbers == row, other, xt.where(numbers == other, row, numbers))
        return xt.take_along_axis(order, sources, -1, mode="clip"), None

    unchanged = xt.broadcast_to(numbers, (*pivots.shape[:-1], rows))
    return xt.scan(swap, unchanged, (numbers[: pivots.shape[-1]], xt.moveaxis(pivots, -1, 0)))[0]


@rule("lu_unpack")
def _unpacked(
    call: AtenCall, factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = factors.shape[-2:]
    steps = min(rows, columns)
    permutation = lower = upper = xt.zeros(0, factors.dtype)
    if unpack_pivots:
        permutation = positions(rows, 0, 2) == _row_order(pivots, rows)[..., None, :]
    if unpack_data:
        lower = xt.tril(factors[..., :steps], -1) + xt.eye(rows, steps, dtype=factors.dtype)
        upper = xt.triu(factors[..., :steps, :])
    return permutation, lower, upper


@rule("linalg_lu")
def _lu_apart(call: AtenCall, a: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, _ = _lu(call, a, pivot)
    return _unpacked(call, factors, pivots)


@rule("linalg_lu_solve")
def _lu_solve(
    call: AtenCall, factors: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:  # X A = B is the adjoint system for the adjoint of X
        return xt.conj(_lu_solve(call, factors, pivots, xt.conj(b.mT), True, not adjoint).mT)
    return xt.linalg.lu_solve((factors, pivots - 1), b, "C" if adjoint else "N")


@rule("_linalg_solve_ex")
def _solve(call: AtenCall, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info = _lu(call, a, check_errors=check_errors)
    are_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(call, factors, pivots, b[..., None] if are_vectors else b, left)
    return x[..., 0] if are_vectors else x, factors, pivots, info


@rule("linalg_inv_ex")
def _inverse(call: AtenCall, a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factors, pivots, info = _lu(call, a, check_errors=check_errors)
    return _lu_solve(call, factors, pivots, xt.eye(a.shape[-1], dtype=a.dtype)), info


def _saved_factors(call: AtenCall, a: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of a determinant expects those of the transpose, if the matrix is real and contiguous."""
    return _lu(call, a.mT if a.dtype.kind == "f" and is_contiguous(call, a) else a)[:2]


@rule("_linalg_det")
def _determinant(call: AtenCall, a: Tensor) -> tuple[Tensor, ...]:
    return xt.linalg.det(a), *_saved_factors(call, a)


@rule("_linalg_slogdet")
def _log_determinant(call: AtenCall, a: Tensor) -> tuple[Tensor, ...]:
    return *xt.linalg.slogdet(a), *_saved_factors(call, a)
