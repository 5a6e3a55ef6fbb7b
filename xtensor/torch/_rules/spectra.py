"""Orthogonal and spectral decompositions, and functions of a matrix.

Where a decomposition leaves signs or an order free, the choice is that of `xt.linalg`, and may not be PyTorch's.
"""

from __future__ import annotations

import xtensor as xt
from lowering.ir.checks import Requirement
from xtensor import Tensor
from xtensor._ops.checks import checked
from xtensor.torch._rules.operands import cast
from xtensor.torch._rules.table import AtenCall, rule


def _converged(call: AtenCall, values: Tensor) -> Tensor:
    """`xt.linalg` gives NaN where PyTorch raises."""
    problem = "The algorithm failed to converge, or the input has an element that is not finite"
    checked(
        xt.real(values),
        Requirement(call.op, "ConvergenceError", problem, "Correct the matrix."),
        values == values,
        True,
    )
    return values


@rule("linalg_qr")
def _qr(call: AtenCall, a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    q, r = xt.linalg.qr(a, "complete" if mode == "complete" else "reduced")
    return xt.zeros(0, a.dtype) if mode == "r" else q, r


@rule("linalg_householder_product")
def _product_of_reflections(call: AtenCall, a: Tensor, scales: Tensor) -> Tensor:
    """Each column of `a` holds a reflection's vector below the diagonal, where the vector has a 1."""
    rows, columns = a.shape[-2:]
    identity = xt.eye(rows, columns, dtype=a.dtype)
    vectors = (xt.tril(a, -1) + identity)[..., : scales.shape[-1]]

    def reflect(q: Tensor, reflection: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        vector, scale = reflection
        return q - (scale[..., None] * vector)[..., None] * (xt.conj(vector)[..., None, :] @ q), None

    reflections = xt.moveaxis(vectors, -1, 0), xt.moveaxis(scales, -1, 0)
    return xt.scan(reflect, xt.broadcast_to(identity, a.shape), reflections, reverse=True)[0]


@rule("_linalg_svd")
def _svd(
    call: AtenCall, a: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if not compute_uv:
        return xt.zeros(0, a.dtype), _converged(call, xt.linalg.svdvals(a)), xt.zeros(0, a.dtype)
    u, values, vh = xt.linalg.svd(a, full_matrices)
    return u, _converged(call, values), vh


@rule("_linalg_eigh")
def _eigh(call: AtenCall, a: Tensor, triangle: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    if not compute_v:
        return xt.linalg.eigvalsh(a, triangle.upper()), xt.zeros(0, a.dtype)
    values, vectors = xt.linalg.eigh(a, triangle.upper())
    return values, vectors


@rule("linalg_eig")
def _eig(call: AtenCall, a: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = xt.linalg.eig(a)
    return _converged(call, values), vectors


@rule("_linalg_eigvals")
def _eigenvalues(call: AtenCall, a: Tensor) -> Tensor:
    return _converged(call, xt.linalg.eigvals(a))


@rule("linalg_pinv.atol_rtol_tensor")
def _pseudo_inverse(
    call: AtenCall, a: Tensor, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    """A singular value counts if it is above both tolerances. By default, a positive `atol` turns `rtol` off."""
    if hermitian:  # only the lower triangle is read
        below = xt.tril(a, -1)
        a = below + xt.conj(below.mT) + xt.tril(xt.triu(xt.real(a)))
    u, values, vh = _svd(call, a)
    absolute = cast(0 if atol is None else atol, values.dtype)
    usual = cast(float(xt.finfo(values.dtype).eps) * max(a.shape[-2:]), values.dtype)
    relative = xt.where(absolute > 0, 0, usual) if rtol is None else cast(rtol, values.dtype)
    cutoff = xt.maximum(absolute, relative * xt.max(values, -1, initial=0))
    inverses = xt.where(values > cutoff[..., None], 1 / values, 0)
    return (xt.conj(vh.mT) * inverses[..., None, :]) @ xt.conj(u.mT)


@rule("linalg_matrix_exp")
def _exponential(call: AtenCall, a: Tensor) -> Tensor:
    return xt.linalg.expm(a)
