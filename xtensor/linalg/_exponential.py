"""The matrix exponential, from a Taylor polynomial of a scaled matrix, which is then squared."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.ir.checks import Requirement
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import keeps_integers
from xtensor._ops.base import to_integer
from xtensor._ops.checks import checked
from xtensor._ops.matrices import by_parts, identity
from xtensor._ops.primitives import cast
from xtensor._transforms.jit import fused
from xtensor.linalg._arguments import matrices

_DEGREE, _REACH = 19, 1.3  # up to this norm, a polynomial of this degree is accurate to float64


@keeps_integers("a")
def expm(a: Any, /, *, max_squarings: int = 32) -> Tensor:
    """The matrix exponential, computed in 64 bits. A norm past `2**max_squarings` raises, and a gradient stores that
    many matrices."""
    return _expm(matrices("expm", a, square=True), most=to_integer("expm", "max_squarings", max_squarings))


def _squarings(a: Tensor) -> Tensor:
    """Roots of the norms of powers bound the error, and are often far below the norm, as Al-Mohy and Higham show."""

    def norm(x: Tensor) -> Tensor:
        return abs(x).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)

    square = a @ a
    fourth = square @ square
    size = xt.maximum(norm(fourth) ** (1 / 4), norm(fourth @ a) ** (1 / 5))
    size = xt.where(size < math.inf, size, norm(a))
    return xt.where(size < math.inf, xt.maximum(xt.ceil(xt.log2(size / _REACH)), 0), 0)


@fused("most")
def _expm(given: Tensor, most: int) -> Tensor:
    a = cast(given, dtypes.sized(given.dtype.kind, 64).strong)
    problem, fix = f"The matrix needs {{:.0f}} squarings, over {most}", "Raise max_squarings, or scale it down."
    counts = checked(_squarings(xt.stop_gradient(a)), Requirement("expm", "LoopLimitError", problem, fix, ((0, most),)))
    powers = [identity(a, a.shape[-1]), by_parts(lambda part: part * xt.exp2(-counts), a)]
    for _ in range(3):
        powers.append(powers[-1] @ powers[1])

    def block(first: int) -> Any:
        return sum(powers[n] * (1 / math.factorial(first + n)) for n in (3, 2, 1, 0))

    total = block(_DEGREE - 3)
    for first in range(_DEGREE - 7, -1, -4):
        total = total @ powers[4] + block(first)

    def squared(state: Any) -> Any:
        done, x = state
        return done + 1, xt.where(done < counts, x @ x, x)

    needed = xt.minimum(counts.max(initial=0), most)
    _, total = xt.while_loop(lambda state: state[0] < needed, squared, (xt.zeros_like(needed), total), max_steps=most)
    sound = xt.isfinite(a).all((-2, -1), keepdims=True) & (counts <= most)
    return cast(xt.where(sound, total, math.nan), given.dtype.strong)
