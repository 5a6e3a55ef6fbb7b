"""Factors that are kept, and solving with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import xtensor as xt
from lowering.ir.checks import Requirement
from xtensor._core.context import library
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import keeps_integers
from xtensor._ops.checks import checked
from xtensor._ops.decompositions import lu_op
from xtensor._ops.matrices import adjoint, as_column, identity, widened
from xtensor._ops.primitives import cast
from xtensor.errors import ArgumentError, ShapeError
from xtensor.linalg._arguments import in_working_precision, matrices
from xtensor.linalg._decompositions import cholesky
from xtensor.linalg._solving import linear_system, solve_triangular, transposition


def _places(pivots: Tensor) -> Tensor:
    """The position of each row after the swaps in `pivots`."""

    def swap(places: Tensor, step: Any) -> tuple[Tensor, None]:
        here, there = step[0], as_column(step[1])
        return xt.where(places == here, there, xt.where(places == there, here, places)), None

    rows = xt.arange(pivots.shape[-1], dtype=pivots.dtype)
    return xt.scan(swap, xt.broadcast_to(rows, pivots.shape), (rows, xt.moveaxis(pivots, -1, 0)))[0]


def _permute_rows(x: Tensor, order: Tensor) -> Tensor:
    rank = max(x.ndim, order.ndim + 1)
    x, order = (y.reshape((1,) * (rank - y.ndim) + y.shape) for y in (x, as_column(order)))
    return xt.take_along_axis(x, order, axis=-2)


@xt.custom_jvp
@library
def _factors(a: Tensor) -> tuple[Tensor, Tensor]:
    lu, pivots = lu_op(a)
    return lu, xt.where(xt.isnan(pivots), xt.arange(a.shape[-1], dtype=xt.int32), cast(pivots, xt.int32.strong))


@_factors.defjvp
@library
def _factors_jvp(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    lu, pivots = _factors(*primals)
    left = solve_triangular(lu, _permute_rows(tangents[0], xt.argsort(_places(pivots))), lower=True, unit_diagonal=True)
    middle = solve_triangular(lu, left.mT, "T").mT
    lower = xt.tril(lu, -1) + identity(lu, lu.shape[-1])
    return (lu, pivots), (lower @ xt.tril(middle, -1) + xt.triu(middle) @ xt.triu(lu), None)


@in_working_precision()
def _lu_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    return _factors(a)


@keeps_integers("a")
def lu_factor(a: Any, /) -> tuple[Tensor, Tensor]:
    """The factors L and U of a square matrix in one, and the row that each row was swapped with, as in SciPy."""
    return _lu_factor(matrices("lu_factor", a, square=True))


def _pair(name: str, given: Any, source: str) -> Sequence[Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ArgumentError(f"[{name}] The first argument is the pair that {source} gives.")
    return given


def lu_solve(lu_and_piv: Any, b: Any, /, trans: int | str = 0) -> Tensor:
    """`solve`, from what `lu_factor` gives. `trans` is that of `solve_triangular`."""
    lu, pivots = _pair("lu_solve", lu_and_piv, "lu_factor")
    lu, b = linear_system("lu_solve", lu, b)
    pivots = xt.asarray(pivots)
    if pivots.dtype.kind not in "iu" or pivots.shape != lu.shape[:-1]:
        raise ShapeError(f"[lu_solve] The pivots must be integers of shape {lu.shape[:-1]}, not {pivots._value.type}.")
    rows = lu.shape[-1]
    problem, fix = f"The pivot {{}} is not one of the {rows} rows", "Pass what lu_factor gives, which counts from 0."
    pivots = checked(pivots, Requirement("lu_solve", "IndexingError", problem, fix, ((0, rows - 1),)))
    return _lu_solve(lu, pivots, b, trans if transposition("lu_solve", trans) else 0)


@in_working_precision("trans")
def _lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, trans: Any) -> Tensor:
    places, x = _places(pivots), widened(as_column(b) if b.ndim == 1 else b)
    x = x if trans else _permute_rows(x, xt.argsort(places))
    for lower in (not trans, bool(trans)):
        x = solve_triangular(lu, x, trans, lower=lower, unit_diagonal=lower)
    x = _permute_rows(x, places) if trans else x
    return x[..., 0] if b.ndim == 1 else x


def cho_factor(a: Any, /, lower: bool = False) -> tuple[Tensor, bool]:
    """The upper (or `lower`) Cholesky factor, and `lower`, for `cho_solve`."""
    return cholesky(a, upper=not lower), lower


def cho_solve(c_and_lower: Any, b: Any, /) -> Tensor:
    """`solve` for a positive definite matrix, from its Cholesky factor and whether that is the lower one."""
    factor, lower = _pair("cho_solve", c_and_lower, "cho_factor")
    return _cho_solve(*linear_system("cho_solve", factor, b), bool(lower))


@in_working_precision("lower")
def _cho_solve(factor: Tensor, b: Tensor, lower: bool) -> Tensor:
    factor = factor if lower else adjoint(factor)
    x = widened(as_column(b) if b.ndim == 1 else b)
    x = solve_triangular(factor, solve_triangular(factor, x, lower=True), "C", lower=True)
    return x[..., 0] if b.ndim == 1 else x
