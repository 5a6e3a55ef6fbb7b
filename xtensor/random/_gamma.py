"""The gamma distribution, and those that are made from it. Each is drawn in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import xtensor as xt
from lowering.dtypes import DType, Shape, float64
from lowering.ir.checks import Rule
from xtensor._core.context import as_library, library
from xtensor._core.tensor import Tensor
from xtensor._ops.checks import checked
from xtensor._ops.neural import softmax_op
from xtensor._ops.primitives import cast
from xtensor._ops.special import logistic_op
from xtensor._transforms.jit import fused
from xtensor.errors import ShapeError
from xtensor.random._continuous import normal, to_real
from xtensor.random._keys import sample_shape, to_dtype, to_key
from xtensor.random._rejection import above_zero, by_rejection
from xtensor.special._incomplete import gamma_density, lower_gamma
from xtensor.special._wide import WithSlopes, slope_of


def _positive(name: str, what: str, value: Any) -> Tensor:
    rule = Rule(name, "ArgumentError", f"{what} must be positive, not {{}}", "Correct it.", ((math.ulp(0), math.inf),))
    with as_library():
        x = cast(to_real(name, what, value), float64.strong)
        return xt.where(checked(x, rule) > 0, x, math.nan)


@xt.custom_jvp
@library
def _at_least_one(key: Tensor, a: Tensor) -> Tensor:
    """Marsaglia and Tsang's method, for `a >= 1`."""
    d = a - 1 / 3

    def attempt(key: Tensor) -> tuple[Tensor, Tensor]:
        first, second = xt.random.split(key)
        x = normal(first, a.shape, float64)
        step = x / xt.sqrt(9 * d)
        bound = x * x / 2 - d * (3 * (step - xt.log1p(step)) + step * step * (3 + step))
        return d * (1 + step) ** 3, (step <= -1) | (xt.log(above_zero(second, a.shape)) >= bound)

    return by_rejection(key, attempt, a)


@_at_least_one.defjvp
@library
def _implicit_jvp(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A sample moves so that the probability below it stays the same."""
    a, x = primals[1], _at_least_one(*primals)
    return x, tangents[1] * (-WithSlopes(slope_of(lower_gamma.function, 0))(a, x) / gamma_density(a, x))


def _in_two_parts(key: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """A sample is `base * exp(exponent)`. This gives the two apart, since the product underflows for a small `a`."""
    first, second = xt.random.split(key)
    return _at_least_one(first, xt.where(a < 1, a + 1, a)), xt.where(a < 1, xt.log(above_zero(second, a.shape)) / a, 0)


def _logarithms(key: Tensor, a: Tensor, shape: Shape) -> Tensor:
    base, exponent = _in_two_parts(key, xt.broadcast_to(a, shape))
    return xt.log(base) + exponent


@fused("shape", "dtype")
def _gamma(key: Tensor, a: Tensor, shape: Shape, dtype: DType) -> Tensor:
    base, exponent = _in_two_parts(key, xt.broadcast_to(a, shape))
    return cast(base * xt.exp(exponent), dtype.strong)


def gamma(key: Any, a: Any, shape: Any = None, dtype: Any = None) -> Tensor:
    """Gamma floats of shape parameter `a` and scale 1. They can be differentiated by `a`."""
    name, a = "random.gamma", _positive("random.gamma", "a", a)
    return _gamma(to_key(name, key), a, sample_shape(name, shape, a.shape), to_dtype(name, dtype, "f"))


@fused("shape", "dtype")
def _beta(key: Tensor, a: Tensor, b: Tensor, shape: Shape, dtype: DType) -> Tensor:
    both = _logarithms(key, xt.stack(xt.broadcast_arrays(a, b), axis=-1), (*shape, 2))
    return cast(logistic_op(both[..., 0] - both[..., 1]), dtype.strong)


def beta(key: Any, a: Any, b: Any, shape: Any = None, dtype: Any = None) -> Tensor:
    """Beta floats, from 0 to 1."""
    name = "random.beta"
    a, b = _positive(name, "a", a), _positive(name, "b", b)
    return _beta(to_key(name, key), a, b, sample_shape(name, shape, a.shape, b.shape), to_dtype(name, dtype, "f"))


@fused("shape", "dtype")
def _dirichlet(key: Tensor, alpha: Tensor, shape: Shape, dtype: DType) -> Tensor:
    logarithms = _logarithms(key, alpha, (*shape, alpha.shape[-1]))
    return cast(softmax_op(logarithms, axis=len(shape), masked=False), dtype.strong)


def dirichlet(key: Any, alpha: Any, shape: Any = None, dtype: Any = None) -> Tensor:
    """Shares that sum to 1 along a last axis, which is that of `alpha` and follows `shape`."""
    name, alpha = "random.dirichlet", _positive("random.dirichlet", "alpha", alpha)
    if not alpha.ndim:
        raise ShapeError(f"[{name}] alpha needs an axis, with a number for each share.")
    return _dirichlet(to_key(name, key), alpha, sample_shape(name, shape, alpha.shape[:-1]), to_dtype(name, dtype, "f"))


@fused("shape", "dtype")
def _t(key: Tensor, df: Tensor, shape: Shape, dtype: DType) -> Tensor:
    first, second = xt.random.split(key)
    spread = xt.where(df == math.inf, 1, xt.exp((xt.log(df / 2) - _logarithms(second, df / 2, shape)) / 2))
    return cast(normal(first, shape, float64) * spread, dtype.strong)


def t(key: Any, df: Any, shape: Any = None, dtype: Any = None) -> Tensor:
    """Student's t floats, with `df` degrees of freedom."""
    name, df = "random.t", _positive("random.t", "df", df)
    return _t(to_key(name, key), df, sample_shape(name, shape, df.shape), to_dtype(name, dtype, "f"))
