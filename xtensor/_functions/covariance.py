"""Covariances and correlations."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.dtypes import DType
from lowering.ir.checks import Requirement
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import in_64_bits, integer_difference
from xtensor._ops.base import to_integer
from xtensor._ops.checks import FINITE_NOT_NEGATIVE, checked, checked_parameter
from xtensor._ops.matrices import by_parts
from xtensor._ops.primitives import cast, rounds_integers
from xtensor._ops.promote import joined
from xtensor._ops.shapes import operand
from xtensor._transforms.jit import fused
from xtensor.errors import ShapeError

__all__ = ["corrcoef", "cov"]


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Tensor:
    """The covariances of the rows of `m` and `y`, or of their columns without `rowvar`, with NumPy's options."""
    parts, dtype = _variables("cov", m, y, rowvar)
    samples = parts[0].shape[1]
    counts, weights = _weights("fweights", fweights, samples), _weights("aweights", aweights, samples)
    ddof = int(not bias) if ddof is None else to_integer("cov", "ddof", ddof)
    return _covariance(parts, ddof, counts, weights, dtype=dtype).squeeze()


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Tensor:
    """Pearson's correlations of the variables that `cov` takes."""
    parts, dtype = _variables("corrcoef", x, y, rowvar)
    return _correlation(parts, dtype=dtype).squeeze()


def _variables(name: str, m: Any, y: Any, rowvar: bool) -> tuple[list[Tensor], DType]:
    """Matrices with a row for each variable and a column for each sample, and the dtype of their statistics."""
    given = [operand(x, name) for x in (m, y) if x is not None]
    dtype = local.state.settings.promotion.settled(joined(name, *given, lift="f")).dtype
    parts = [x.T if x.ndim == 2 and not rowvar else xt.atleast_2d(x) for x in given]
    if any(x.ndim > 2 or x.shape[1] != parts[0].shape[1] for x in parts):
        raise ShapeError(
            f"[{name}] This takes vectors or matrices with equally many samples, not shapes {[x.shape for x in given]}."
        )
    return parts, dtype


def _weights(what: str, given: Any, samples: int) -> Tensor | None:
    if given is None:
        return None
    weights = operand(given, "cov")
    joined("cov", weights, accepts="biuf")
    if weights.shape != (samples,):
        raise ShapeError(f"[cov] fweights and aweights each need one number for each of the {samples} samples.")
    return checked_parameter("cov", f"Each of {what}", weights, FINITE_NOT_NEGATIVE)


@fused("dtype")
def _covariance(parts: list[Tensor], ddof: Any, counts: Tensor | None, weights: Tensor | None, dtype: DType) -> Tensor:
    if counts is not None and counts.dtype.kind == "f":
        rule = Requirement(
            "cov", "ArgumentError", "fweights must be whole numbers, unlike {}", "Pass them as aweights."
        )
        counts = checked(counts, rule, counts == xt.floor(counts))
    x, root = _scaled_rows(_stacked(parts, dtype))
    half_scale = root * root.T  # the whole scale can be out of range where the covariance is not
    found = by_parts(lambda part: part * half_scale * half_scale, _mean_products(x, ddof, counts, weights))
    return cast(found, dtype.strong)


@fused("dtype")
def _correlation(parts: list[Tensor], dtype: DType) -> Tensor:
    x, _ = _scaled_rows(_stacked(parts, dtype))
    covariance = _mean_products(x, 0, None, None)
    deviation = xt.sqrt(xt.diagonal(covariance).real)
    found = covariance / deviation[:, None] / deviation
    return cast(found if dtype.kind == "c" else xt.where(abs(found) > 1, xt.sign(found), found), dtype.strong)


def _stacked(parts: list[Tensor], dtype: DType) -> Tensor:
    """All the variables, in the dtype to compute in. Wide integers are counted from their first sample."""
    working = dtype.accumulator
    if rounds_integers(working, [x._value.type for x in parts]):
        working = dtypes.sized(working.kind, 64)
    shifted = [integer_difference(x, x[:, :1]) if x.dtype.kind in "iu" and x.dtype.bits == 64 else x for x in parts]
    return xt.concat([cast(x, working.strong) for x in shifted])


def _scaled_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row over a power of four near its largest size, and the square roots of those powers.

    That keeps sums of squares in range, and rounds nothing.
    """
    size = xt.stop_gradient(abs(x).max(-1, keepdims=True, initial=0))
    limit = -int(dtypes.finfo(size.dtype).minexp) // 2
    exponent = xt.where(size > 0, xt.clip(xt.floor(xt.log2(size) / 2), -limit, limit), 0)
    root = xt.exp2(exponent)
    return by_parts(lambda part: part * (1 / (root * root)), x), root


def _mean_products(x: Tensor, ddof: Any, counts: Tensor | None, weights: Tensor | None) -> Tensor:
    real = x.dtype.component.strong
    ones = xt.ones(x.shape[1], real.dtype)
    # The scale of the weights cancels. It is taken out before a cast could make them overflow or vanish.
    weights = ones if weights is None else cast(_scaled_rows(in_64_bits(weights))[0], real)
    shares = weights if counts is None else cast(counts, real) * weights
    total = shares.sum()
    deviations = x
    for _ in range(2):  # the second pass removes the rounding of the first mean
        deviations = deviations - (deviations * shares).sum(1, keepdims=True) / total
    freedom = total - ddof * ((shares * weights).sum() / total)
    return (deviations * shares) @ deviations.conj().T / xt.where(freedom > 0, freedom, math.nan)
