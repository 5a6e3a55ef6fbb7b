"""Sampling by rejection, and the Poisson distribution."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import xtensor as xt
from lowering.dtypes import DType, Shape, float64, uint64
from lowering.ir.checks import Requirement
from xtensor._core.tensor import Tensor
from xtensor._ops.checks import FINITE_NOT_NEGATIVE, checked, checked_parameter
from xtensor._ops.primitives import cast
from xtensor._transforms.jit import fused
from xtensor.random._continuous import to_real, unit
from xtensor.random._keys import sample_shape, to_dtype, to_key
from xtensor.special._gamma import LARGE, log_poisson

_MOST_BY_INVERSION = 64  # at a rate below LARGE, a larger count is less likely than 2**-53
_WHOLE = 2.0**52  # from here every float64 is an integer, and soon not every integer is a float64


def above_zero(key: Tensor, shape: Shape) -> Tensor:
    """Uniform in (0, 1], in float64."""
    return 1 - unit(key, shape, float64)


def by_rejection(key: Tensor, attempt: Callable[[Tensor], tuple[Tensor, Tensor]], like: Tensor) -> Tensor:
    """Each element's first candidate that is not rejected. `attempt(key)` gives candidates and rejections, and must
    reject none for a NaN."""

    def retry(state: Any) -> Any:
        count, found, pending = state
        candidates, rejected = attempt(xt.random.fold_in(key, count))
        return count + 1, xt.where(pending, candidates, found), pending & rejected

    return xt.while_loop(lambda state: state[2].any(), retry, (xt.uint32(0), like, xt.ones_like(like, bool)))[1]


def _by_inversion(key: Tensor, rate: Tensor) -> Tensor:
    def step(n: Tensor, state: Any) -> Any:
        count, term, rest = state
        return count + (rest > term), term * rate / (n + 1), rest - term

    start = xt.zeros_like(rate), xt.exp(-rate), unit(key, rate.shape, float64)
    return xt.fori_loop(0, _MOST_BY_INVERSION, step, start)[0]


def _by_transformed_rejection(key: Tensor, rate: Tensor, base: Tensor) -> Tensor:
    """Hörmann's method, for a rate of at least 10. It gives what each count has over the integer `base`."""
    b = 0.931 + 2.53 * xt.sqrt(rate)
    a, scale = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4)

    def attempt(key: Tensor) -> tuple[Tensor, Tensor]:
        u, v = xt.moveaxis(above_zero(key, (*rate.shape, 2)), -1, 0)
        edge = 0.5 - abs(u - 0.5)
        offset = xt.floor((2 * a / edge + b) * (u - 0.5) + (rate - base) + 0.43)
        count = base + offset
        outside = (count < 0) | (edge == 0)
        return offset, outside | (xt.log(v * scale / (a / (edge * edge) + b)) > log_poisson(count, rate))

    return by_rejection(key, attempt, rate)


@fused("shape", "dtype")
def _poisson(key: Tensor, lam: Tensor, shape: Shape, dtype: DType) -> Tensor:
    rate = xt.broadcast_to(xt.stop_gradient(cast(lam, float64.strong)), shape)
    rate = checked_parameter("random.poisson", "lam", rate, FINITE_NOT_NEGATIVE)
    first, second = xt.random.split(key)
    base = xt.where(rate < _WHOLE, 0, rate)
    of_large = _by_transformed_rejection(second, xt.maximum(rate, LARGE), base)
    offset = xt.where(rate < LARGE, _by_inversion(first, rate), of_large)

    most = dtype.limits[1]
    problem = f"A count drawn with lam={{}} is past {most}, the largest {dtype}"
    fix = "Pass a wider dtype=. Past 1.8e19, draw lam + sqrt(lam) * normal, which is the limit."
    fits = (offset < float(most + 1) - base) & (base < 2.0**64)
    is_sound = checked(rate, Requirement("random.poisson", "ArgumentError", problem, fix), fits) >= 0
    start = cast(base, uint64.strong)
    distance = cast(abs(offset), uint64.strong)
    counts = xt.where(offset < 0, start - distance, start + distance)
    return cast(xt.where(is_sound & fits, counts, 0), dtype.strong)


def poisson(key: Any, lam: Any, shape: Any = None, dtype: Any = None) -> Tensor:
    """Poisson integers with the mean `lam`."""
    name, lam = "random.poisson", to_real("random.poisson", "lam", lam)
    return _poisson(to_key(name, key), lam, sample_shape(name, shape, lam.shape), to_dtype(name, dtype, "iu"))
