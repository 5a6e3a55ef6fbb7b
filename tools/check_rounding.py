"""Checks that reproducible mode rounds its float32 functions correctly, on all 2**32 inputs.

NumPy's or SciPy's float64 function decides nearly every input, and mpmath the rest. `--hardest` stores those nearest to
a tie, for the tests.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import mpmath
import numpy as np
import scipy.special

import xtensor as xt

BLOCK = 2**16
DOUBT = 2.0**-48  # of a float64 result
KEPT = 40  # hard inputs of each function


class Function(NamedTuple):
    ours: Callable[..., Any]
    in_float64: Callable[..., Any]
    precise: Callable[..., Any]
    parity: int = 0  # what negating the input multiplies the result by, if the function is odd or even
    domain: tuple[float, float] = (-math.inf, math.inf)
    saturated: float = math.inf  # a float32 result stays the same past this size, where the libraries are slow


FUNCTIONS = {
    "exp": Function(xt.exp, np.exp, mpmath.exp, saturated=200),
    "expm1": Function(xt.expm1, np.expm1, mpmath.expm1, saturated=200),
    "log": Function(xt.log, np.log, mpmath.log, domain=(0, math.inf)),
    "log1p": Function(xt.log1p, np.log1p, mpmath.log1p, domain=(-1, math.inf)),
    "log2": Function(xt.log2, np.log2, lambda x: mpmath.log(x, 2), domain=(0, math.inf)),
    "log10": Function(xt.log10, np.log10, mpmath.log10, domain=(0, math.inf)),
    "sin": Function(xt.sin, np.sin, mpmath.sin, -1),
    "cos": Function(xt.cos, np.cos, mpmath.cos, 1),
    "tan": Function(xt.tan, np.tan, mpmath.tan, -1),
    "asin": Function(xt.asin, np.arcsin, mpmath.asin, -1, (-1, 1)),
    "acos": Function(xt.acos, np.arccos, mpmath.acos, domain=(-1, 1)),
    "atan": Function(xt.atan, np.arctan, mpmath.atan, -1),
    "sinh": Function(xt.sinh, np.sinh, mpmath.sinh, -1, saturated=200),
    "cosh": Function(xt.cosh, np.cosh, mpmath.cosh, 1, saturated=200),
    "tanh": Function(xt.tanh, np.tanh, mpmath.tanh, -1, saturated=200),
    "asinh": Function(xt.asinh, np.arcsinh, mpmath.asinh, -1),
    "acosh": Function(xt.acosh, np.arccosh, mpmath.acosh, domain=(1, math.inf)),
    "atanh": Function(xt.atanh, np.arctanh, mpmath.atanh, -1, (-1, 1)),
    "erf": Function(xt.erf, scipy.special.erf, mpmath.erf, -1, saturated=6),
    "rsqrt": Function(xt.rsqrt, lambda x: 1 / np.sqrt(x), lambda x: 1 / mpmath.sqrt(x), domain=(0, math.inf)),
    "logistic": Function(xt.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)), mpmath.sigmoid, saturated=200),
}


def rounded(function: Function, x: float, dtype: Any = xt.float32) -> tuple[float, float]:
    """mpmath's result in `dtype`, and its distance from a tie in ulp."""
    info = ml_dtypes.finfo(np.dtype(dtype))
    with mpmath.workprec(300):
        exact = function.precise(mpmath.mpf(x))
        unit = mpmath.ldexp(1, max(mpmath.frexp(exact)[1] - 1, int(info.minexp)) - int(info.nmant))
        nearest = float(mpmath.nint(exact / unit) * unit)
        distance = float(abs(mpmath.frac(exact / unit) - 0.5))
        return math.copysign(math.inf if abs(nearest) > float(info.max) else nearest, exact), distance


@np.errstate(all="ignore")
def estimate(function: Function, x: np.ndarray) -> np.ndarray:
    wide, (low, high) = x.astype(np.float64), function.domain
    if wide.min() > high or wide.max() < low:
        return np.full(x.shape, np.nan)
    return function.in_float64(np.clip(wide, -function.saturated, function.saturated, out=wide))


@np.errstate(all="ignore")
def undecided(found: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Where `found` is not what everything close to `near` rounds to."""
    bits = f"u{found.itemsize}"
    low, high = ((near * factor).astype(found.dtype).view(bits) for factor in (1 - DOUBT, 1 + DOUBT))
    return ((low != found.view(bits)) | (high != low)) & ((found == found) | (near == near))


def check(name: str) -> tuple[dict[float, float], list[float]]:
    """The right result for each input that gave another, and the hardest inputs."""
    function, wrong, distances = FUNCTIONS[name], {}, {}
    ours, counting = xt.jit(function.ours, reproducible=True), np.arange(BLOCK, dtype=np.uint32)
    for start in range(0, 2**31, BLOCK):
        sizes = (counting + start).view(np.float32)
        above = estimate(function, sizes)
        below = above * function.parity if function.parity else estimate(function, -sizes)
        for x, near in ((sizes, above), (-sizes, below)):
            found = np.asarray(ours(x))
            for n in np.flatnonzero(undecided(found, near)):
                right, distances[float(x[n])] = rounded(function, float(x[n]))
                if np.float32(right).tobytes() != found[n].tobytes():
                    wrong[float(x[n])] = right
    print(f"{name}: {len(wrong)} wrong; mpmath decided {len(distances)}.", wrong or "", flush=True)
    return wrong, sorted(distances, key=distances.__getitem__)[:KEPT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FUNCTIONS), help="the functions to check")
    parser.add_argument("--hardest", type=Path, help="a JSON file to write")
    options = parser.parse_args()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(options.names, pool.map(check, options.names)))
    if options.hardest:
        rows = [
            f'"{name}": {json.dumps(np.float32(hard).view(np.uint32).tolist())}' for name, (_, hard) in results.items()
        ]
        options.hardest.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    raise SystemExit(any(wrong for wrong, _ in results.values()))


if __name__ == "__main__":
    main()
