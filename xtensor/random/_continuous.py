"""Distributions over floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.ir.checks import Requirement
from xtensor._core.context import as_library, library
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.checks import FINITE, checked
from xtensor._ops.dtype_functions import bitcast_op
from xtensor._ops.primitives import cast
from xtensor._ops.special import erf_inv_op, erfc_op
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError
from xtensor.random._keys import raw_bits, sample_shape, subkeys, to_dtype, to_key

_ROOT_TWO = math.sqrt(2)
_TAIL = 2.0  # further out, `erf` is too close to 1 to tell points apart
_FAR_TAIL = 1e10  # further out, every draw rounds to the nearer bound
_UNEVEN = 1e4  # variances with a larger ratio are evened out, since rounding would swamp the small eigenvalues


def to_real(name: str, what: str, value: Any) -> Tensor:
    with as_library():
        found = as_tensor(value, name)
    if found.dtype.kind not in "biuf":
        raise DTypeError(f"[{name}] {what} must be real, not {found.dtype}.")
    return found


def is_fine(name: str, mode: Any) -> bool:
    if mode not in (None, "low", "high"):
        raise ArgumentError(f'[{name}] mode must be "low" or "high", not {mode!r}.')
    return bool(mode == "high")


def _bounds(name: str, labels: tuple[str, str], low: Any, high: Any) -> tuple[Tensor, Tensor]:
    known = isinstance(low, int | float) and isinstance(high, int | float)
    if known and not low <= high:
        raise ArgumentError(f"[{name}] {labels[0]} must not exceed {labels[1]}, but they are {low} and {high}.")
    low, high = to_real(name, labels[0], low), to_real(name, labels[1], high)
    if known:
        return low, high
    sample_shape(name, None, low.shape, high.shape)
    with as_library():
        problem = f"{labels[0]}={{}} exceeds {labels[1]}, or one of them is NaN"
        return checked(low, Requirement(name, "ArgumentError", problem, "Correct the bounds."), low <= high), high


@fused("shape", "dtype")
def unit(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Uniform in [0, 1): a random mantissa under the exponent of 1, less 1."""
    mantissa = dtypes.finfo(dtype).nmant
    drawn = dtypes.sized("u", 8 if mantissa < 8 else dtype.bits)
    fraction = cast(raw_bits(key, shape, drawn), dtypes.sized("u", dtype.bits).strong) >> (drawn.bits - mantissa)
    one = (2 ** (dtype.bits - mantissa - 2) - 1) << mantissa
    return bitcast_op(fraction | one, dtype=dtype) - 1


@xt.custom_jvp
@library
def _rounded_to(x: Tensor, nearby: Tensor) -> Tensor:
    """The value of `nearby`, with the derivatives of `x`."""
    return nearby


@_rounded_to.defjvp
@library
def _rounded_to_jvp(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return _rounded_to(*primals), tangents[0]


def _inside(x: Tensor, low: Tensor | None, high: Tensor) -> Tensor:
    """Moves what has rounded onto an excluded bound back to the nearest float inside."""
    high = xt.stop_gradient(high)
    moved = xt.where(x >= high, xt.nextafter(high, -math.inf), xt.stop_gradient(x))
    if low is not None:
        low = xt.stop_gradient(low)
        moved = xt.where(low < high, xt.where(moved <= low, xt.nextafter(low, math.inf), moved), low)
    return _rounded_to(x, moved)


@fused("shape", "dtype")
def _uniform(key: Tensor, low: Tensor, high: Tensor, shape: Shape, dtype: DType) -> Tensor:
    low, high, u = cast(low, dtype.strong), cast(high, dtype.strong), unit(key, shape, dtype)
    span = high - low
    x = xt.where(xt.isinf(span), u * high + (1 - u) * low, u * span + low)
    return xt.where(span <= 0, low, _inside(x, None, high))


@fused("shape", "dtype")
def _normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    if dtype.kind == "c":
        real, imag = (_normal(part, shape, dtype.component) for part in subkeys(key, (2,)))
        return (real + 1j * imag) / _ROOT_TWO
    return cast(_ROOT_TWO * erf_inv_op(_signed_unit(key, shape, dtype)), dtype.strong)


def _signed_unit(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Uniform in (-1, 1)."""
    wide = dtype.accumulator  # 16-bit uniforms have too few values to reach the tails
    return unit(key, shape, wide) * 2 + (float(dtypes.finfo(wide).epsneg) - 1)


def _log_mills_ratio(x: Tensor) -> Tensor:
    """The log of the upper tail's probability over the density. A series takes over before `erfc` underflows."""
    near, y = xt.minimum(x, 36.0), 1 / (x * x)
    direct = xt.log(erfc_op(near / _ROOT_TWO) * math.sqrt(math.pi / 2)) + near * near / 2
    return xt.where(x < 36, direct, xt.log1p(y * (-1 + y * (3 + y * (-15 + y * 105)))) - xt.log(x))


def _tail_quantile(u: Tensor, near: Tensor, far: Tensor) -> Tensor:
    """The quantile `u` between two bounds past `_TAIL`, by Newton's method on the log of the tail's probability."""
    start = _log_mills_ratio(near)

    def decay(x: Tensor, log_ratio: Tensor) -> Tensor:
        return (x - near) * (x + near) / 2 + (start - log_ratio)

    far = xt.minimum(far, near + 40)  # no probability lies beyond, and an infinity would make NaN
    wanted = -xt.log1p(u * xt.expm1(-decay(far, _log_mills_ratio(far))))

    def improved(x: Tensor, _: None) -> tuple[Tensor, None]:
        log_ratio = _log_mills_ratio(x)
        return x - (decay(x, log_ratio) - wanted) * xt.exp(log_ratio), None

    return xt.scan(improved, xt.sqrt(near * near + 2 * wanted), None, length=4)[0]


@fused("shape", "dtype", "central")
def _truncated_normal(key: Tensor, lower: Tensor, upper: Tensor, shape: Shape, dtype: DType, central: bool) -> Tensor:
    wide = dtype.accumulator
    u, below_one = unit(key, shape, wide), 1 - float(dtypes.finfo(wide).epsneg)
    a, b = (xt.erf(cast(bound, wide.strong) / _ROOT_TWO) for bound in (lower, upper))
    x = _ROOT_TWO * erf_inv_op(xt.clip(u * (b - a) + a, -below_one, below_one))
    if not central:
        u, low, high = (cast(y, dtypes.float64.strong) for y in (u, lower, upper))
        sign = 1 - 2 * cast(high < 0, dtypes.float64.strong)
        near, far = xt.minimum(sign * low, sign * high), xt.maximum(sign * low, sign * high)
        tail = _tail_quantile(u, xt.clip(near, _TAIL, _FAR_TAIL), xt.maximum(far, _TAIL))
        tail = sign * xt.where(near < _FAR_TAIL, tail, near)
        x = xt.where(near > _TAIL, cast(tail, wide.strong), x)
    return _inside(cast(x, dtype.strong), cast(lower, dtype.strong), cast(upper, dtype.strong))


@fused("shape", "dtype", "fine")
def gumbel_noise(key: Tensor, shape: Shape, dtype: DType, fine: bool) -> Tensor:
    wide = dtype.accumulator
    info = dtypes.finfo(wide)
    if fine:
        coarse, rest = unit(key, (2, *shape), wide)
        waiting = -xt.log1p(-xt.where(coarse >= 0.5, coarse, coarse + float(info.eps) * rest + float(info.tiny)))
    else:
        waiting = -xt.log(unit(key, shape, wide) + float(info.tiny))
    return cast(-xt.log(waiting), dtype.strong)


def uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0) -> Tensor:
    """Floats in [minval, maxval). The bounds broadcast to `shape`."""
    name = "random.uniform"
    low, high = _bounds(name, ("minval", "maxval"), minval, maxval)
    key, shape, dtype = to_key(name, key), sample_shape(name, shape, low.shape, high.shape), to_dtype(name, dtype, "f")
    if any(isinstance(bound, float) and math.isinf(bound) for bound in (minval, maxval)):
        raise ArgumentError(f"[{name}] The bounds must be finite, but they are {minval} and {maxval}.")
    if isinstance(minval, int | float) and isinstance(maxval, int | float) and (minval, maxval) == (0, 1):
        return unit(key, shape, dtype)
    most = float(dtypes.finfo(dtype).max)
    problem = f"The bounds must be finite in {dtype}, unlike {{}}"
    rule = Requirement(name, "ArgumentError", problem, "Pass nearer bounds, or a wider dtype=.", ((-most, most),))
    with as_library():
        low = low if isinstance(minval, int | float) else checked(low, rule)
        high = high if isinstance(maxval, int | float) else checked(high, rule)
    return _uniform(key, low, high, shape, dtype)


def normal(key: Any, shape: Any = (), dtype: Any = None) -> Tensor:
    """Standard normal floats. A complex dtype gives each part a variance of one half."""
    name = "random.normal"
    return _normal(to_key(name, key), sample_shape(name, shape), to_dtype(name, dtype, "fc"))


def truncated_normal(key: Any, lower: Any, upper: Any, shape: Any = None, dtype: Any = None) -> Tensor:
    """Standard normal floats, given that they lie strictly between `lower` and `upper`."""
    name = "random.truncated_normal"
    central = isinstance(lower, int | float) and isinstance(upper, int | float) and max(lower, -upper) <= _TAIL
    lower, upper = _bounds(name, ("lower", "upper"), lower, upper)
    shape = sample_shape(name, shape, lower.shape, upper.shape)
    return _truncated_normal(to_key(name, key), lower, upper, shape, to_dtype(name, dtype, "f"), central)


def gumbel(key: Any, shape: Any = (), dtype: Any = None, mode: str | None = None) -> Tensor:
    """Standard Gumbel floats. `mode="high"` draws twice the bits, to reach further into the upper tail."""
    name = "random.gumbel"
    return gumbel_noise(to_key(name, key), sample_shape(name, shape), to_dtype(name, dtype, "f"), is_fine(name, mode))


@fused("shape", "dtype")
def _exponential(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    return cast(-xt.log1p(-unit(key, shape, dtype.accumulator)), dtype.strong)


def exponential(key: Any, shape: Any = (), dtype: Any = None) -> Tensor:
    """Exponential floats with mean 1."""
    name = "random.exponential"
    return _exponential(to_key(name, key), sample_shape(name, shape), to_dtype(name, dtype, "f"))


@fused("shape", "dtype")
def _laplace(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    u = _signed_unit(key, shape, dtype)
    return cast(xt.sign(u) * xt.log1p(-abs(u)), dtype.strong)


def laplace(key: Any, shape: Any = (), dtype: Any = None) -> Tensor:
    """Laplace floats with mean 0 and scale 1."""
    name = "random.laplace"
    return _laplace(to_key(name, key), sample_shape(name, shape), to_dtype(name, dtype, "f"))


def _divided(cov: Tensor, scales: Tensor) -> Tensor:
    return cov / scales[..., :, None] / scales[..., None, :]


def _evening_scales(cov: Tensor) -> Tensor:
    """About the standard deviations if they are uneven or extreme, and otherwise ones.

    Small variances that are only rounding errors are left alone. They show as negative eigenvalues once scaled.
    """
    variances = xt.linalg.diagonal(cov)
    largest = variances.max(-1, keepdims=True, initial=0)
    is_uneven = ((variances > 0) & (variances < largest / _UNEVEN)).any(-1, keepdims=True)
    is_extreme = (largest < 1e-20) | (largest > 1e20)
    is_scaled = (is_uneven | is_extreme) & (variances > 0)
    # The scaled variances are kept distinct, since the eigenvectors of equal eigenvalues have no derivative.
    distinct = xt.linspace(1, 0.7, cov.shape[-1], dtype=cov.dtype)
    scales = xt.where(is_scaled, xt.sqrt(xt.where(is_scaled, variances, 1)) * distinct, 1)
    evened = xt.stop_gradient(_divided(cov, scales))

    def lowest_eigenvalue() -> Tensor:
        return xt.linalg.eigvalsh(evened).min(-1, keepdims=True, initial=0)

    lowest = xt.cond(is_scaled.any(), lowest_eigenvalue, lambda: xt.zeros_like(largest))
    return xt.where(lowest >= -math.sqrt(dtypes.finfo(cov.dtype).eps), scales, 1)


def _spectral_factor(cov: Tensor, method: str) -> Tensor:
    """A matrix whose product with its transpose is `cov`, or one with NaN if there is none."""
    scales = _evening_scales(cov)
    if method == "eigh":
        values, vectors = xt.linalg.eigh(_divided(cov, scales))
        is_negative = values < 0
    else:
        vectors, values, right = xt.linalg.svd(_divided(cov, scales))
        is_negative = xt.sum(vectors * right.mT, -2) < 0.5
    sizes = abs(values)
    largest = sizes.max(-1, keepdims=True, initial=0)
    eps = float(dtypes.finfo(cov.dtype).eps)
    roots = xt.where(sizes > values.shape[-1] * eps * largest, xt.sqrt(sizes), values * 0)
    roots = xt.where(is_negative & (sizes > math.sqrt(eps) * largest), math.nan, roots)
    return scales[..., :, None] * vectors * roots[..., None, :]


@fused("shape", "dtype", "method")
def _multivariate(key: Tensor, mean: Tensor, cov: Tensor, shape: Shape, dtype: DType, method: str) -> Tensor:
    mean, cov = (cast(x, dtype.accumulator.strong) for x in (mean, cov))
    if method == "cholesky":
        factor = xt.linalg.cholesky(cov)
        problem, fix = "positive definite", 'If it is singular, pass method="eigh".'
    else:
        factor = _spectral_factor(cov, method)
        problem, fix = "positive semidefinite", "If rounding is the cause, add a little to its diagonal."
    problem = f"cov must be finite and {problem} as {cov.dtype}, but its factor holds {{}}"
    factor = checked(factor, Requirement("random.multivariate_normal", "ArgumentError", problem, fix, FINITE))
    draws = _normal(key, (*shape, mean.shape[-1]), mean.dtype)
    return cast(mean + xt.einsum("...ij,...j->...i", factor, draws), dtype.strong)


def multivariate_normal(
    key: Any, mean: Any, cov: Any, shape: Any = None, dtype: Any = None, method: str = "cholesky"
) -> Tensor:
    """Normal vectors along a last axis, which follows `shape`. A singular `cov` needs `method="eigh"` or `"svd"`."""
    name = "random.multivariate_normal"
    mean, cov = to_real(name, "mean", mean), to_real(name, "cov", cov)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ShapeError(
            f"[{name}] mean is (..., n) and cov is (..., n, n), but they are {mean.shape} and {cov.shape}."
        )
    if method not in ("cholesky", "eigh", "svd"):
        raise ArgumentError(f'[{name}] method is "cholesky", "eigh" or "svd", not {method!r}.')
    own = xt.result_type(mean, cov)
    dtype = to_dtype(name, own if dtype is None and own.kind == "f" else dtype, "f")
    key, shape = to_key(name, key), sample_shape(name, shape, mean.shape[:-1], cov.shape[:-2])
    return _multivariate(key, mean, cov, shape, dtype, method)
