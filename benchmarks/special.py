"""The worst relative error of each special function against mpmath, in units of the dtype's epsilon."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath
import numpy as np

import xtensor as xt

Draw = Callable[[np.random.Generator, int], list[np.ndarray]]


class Case(NamedTuple):
    precise: Callable[..., Any]
    draw: Draw
    bounds: tuple[float, float]  # for float32 and float64
    size: Callable[..., Any] = lambda result, *_: abs(result)  # what the error is relative to


def spread(rng: np.random.Generator, count: int, low: float, high: float) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def signed(*ranges: tuple[float, float]) -> Draw:
    return lambda rng, n: [np.concatenate([spread(rng, n, *each) * rng.choice([-1, 1], n) for each in ranges])]


def chances(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    return [
        np.concatenate(
            [rng.random(n), spread(rng, n, 1e-300, 1), spread(rng, n, 1e-37, 1), 1 - spread(rng, n, 1e-7, 1)]
        )
    ]


def gamma_points(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    a = np.concatenate([spread(rng, n, 1e-10, 1), spread(rng, 2 * n, 0.1, 1e3), spread(rng, n // 8, 1e3, 3e5)])
    near = abs(a + (np.sqrt(a) + 0.3) * rng.normal(size=a.size) * rng.choice([1, 8], a.size))
    return [a, np.where((rng.random(a.size) < 0.3) & (a < 1e3), spread(rng, a.size, 1e-8, 600), near)]


def beta_points(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    a, b = spread(rng, 2 * n, 0.01, 1e3), spread(rng, 2 * n, 0.01, 1e3)
    return [a, b, np.where(rng.random(2 * n) < 0.5, rng.beta(a + 0.3, b + 0.3), rng.random(2 * n))]


def quantile(p: Any) -> Any:
    smaller = min(p, 1 - p)
    return mpmath.findroot(
        lambda x: mpmath.log(mpmath.ncdf(x) / smaller), -mpmath.sqrt(-mpmath.log(smaller))
    ) * mpmath.sign(0.5 - p)


def lower_gamma(a: Any, x: Any) -> Any:
    return mpmath.hyp1f1(1, a + 1, x, maxterms=10**6) * mpmath.exp(a * mpmath.log(x) - x - mpmath.loggamma(a + 1))


def upper_gamma(a: Any, x: Any) -> Any:
    with mpmath.workprec(1300):
        return 1 - lower_gamma(a, x)


def lower_beta(a: Any, b: Any, x: Any) -> Any:
    with mpmath.workprec(1300):
        if x > a / (a + b):
            return 1 - lower_beta(b, a, 1 - x)
        return mpmath.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6) * x**a * (1 - x) ** b / (a * mpmath.beta(a, b))


def with_exponent(result: Any, *_: Any) -> Any:
    """A far tail is an exponential, which magnifies the rounding of its argument."""
    return result * max(1, abs(mpmath.log(result)))


def pairs(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    return [np.concatenate([spread(rng, n, 1e-3, 1e3), spread(rng, n, 1e-20, 1e20)]) for _ in "xy"]


CASES = {
    "erfc": Case(mpmath.erfc, signed((1e-9, 27), (0.3, 9)), (4, 4)),
    "erfinv": Case(mpmath.erfinv, lambda rng, n: [1 - 2 * chances(rng, n)[0]], (4, 4)),
    "ndtr": Case(mpmath.ncdf, signed((1e-9, 38), (1, 38)), (1, 5)),
    "log_ndtr": Case(
        lambda x: mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else mpmath.log(mpmath.ncdf(x)),
        signed((1e-9, 1e15), (1, 38)),
        (1, 5),
    ),
    "ndtri": Case(quantile, chances, (1, 5)),
    "gammaln": Case(mpmath.loggamma, lambda rng, n: pairs(rng, n)[:1], (1, 4)),
    "digamma": Case(mpmath.digamma, lambda rng, n: pairs(rng, n)[:1], (1, 8)),
    "betaln": Case(
        lambda a, b: mpmath.loggamma(a) + mpmath.loggamma(b) - mpmath.loggamma(a + b),
        pairs,
        (1, 32),
        lambda result, *_: max(abs(result), 1),
    ),
    "gammainc": Case(lower_gamma, gamma_points, (1, 48), with_exponent),
    "gammaincc": Case(upper_gamma, gamma_points, (1, 48), with_exponent),
    "betainc": Case(lower_beta, beta_points, (1, 4000), with_exponent),
    "i0e": Case(lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)), signed((1e-9, 1e30), (1, 40)), (1, 10)),
    "i1e": Case(lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), signed((1e-9, 1e30), (1, 40)), (1, 10)),
    "expit": Case(mpmath.sigmoid, signed((1e-9, 700), (1, 80)), (4, 4)),
    "logit": Case(lambda p: mpmath.log(p / (1 - p)), chances, (1, 4)),
    "xlogy": Case(lambda x, y: x * mpmath.log(y), pairs, (4, 4)),
    "xlog1py": Case(lambda x, y: x * mpmath.log1p(y), pairs, (4, 4)),
}


def worst_error(name: str, dtype: Any, count: int) -> float:
    """Results below the normal range count as if they were at its edge."""
    case, info = CASES[name], np.finfo(dtype)
    operands = np.array(case.draw(np.random.default_rng(0), count)).astype(dtype)
    operands = operands[:, ((operands != 0) & (abs(operands) != 1)).all(0)]
    worst = 0.0
    with mpmath.workprec(250):
        for found, *point in zip(getattr(xt.special, name)(*operands).tolist(), *operands.tolist()):
            exact = case.precise(*map(mpmath.mpf, point))
            size = max(case.size(exact, *point) if exact > 1e-320 or exact < -1e-320 else 0, float(info.tiny))
            error = float(abs(found - exact) / size / float(info.eps))
            worst = max(worst, error if error == error else np.inf)
    return worst


if __name__ == "__main__":
    print("| Function | float32 | float64 | Bounds |\n|---|--:|--:|---|")
    for name, case in CASES.items():
        single, double = (worst_error(name, dtype, 400) for dtype in (np.float32, np.float64))
        print(f"| `{name}` | {single:.2f} | {double:.1f} | {case.bounds[0]}; {case.bounds[1]} |", flush=True)
