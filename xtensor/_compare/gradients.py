"""Checks derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from xtensor import tree
from xtensor._core.config import config
from xtensor._core.operands import OPERAND_TYPES, as_tensor
from xtensor._core.tensor import Tensor
from xtensor._reference.table import widened
from xtensor._transforms.autodiff import jvp, vjp
from xtensor._transforms.flat import require_callable
from xtensor._verdict.judge import is_inexact
from xtensor.errors import ArgumentError

_Flat = Callable[..., list[Tensor]]


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raises `AssertionError` unless the derivatives of `f(*args)` match central differences along a random direction.

    Every mix of `modes` is checked, up to `order`. Float and complex leaves are widened to 64 bits first, and other
    leaves are held fixed. `eps` is the step. It and the tolerances default to what suits the results' precision.
    """
    __tracebackhide__ = True
    require_callable("check_grads", f)
    if not isinstance(args, tuple | list):
        raise ArgumentError("[check_grads] args must be a tuple of the function's arguments, such as (x,).")
    if type(order) is not int or order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise ArgumentError('[check_grads] order must be at least 1, and modes must list "fwd", "rev" or both.')
    leaves, structure = tree.flatten(tuple(args))
    free = [n for n, x in enumerate(leaves) if isinstance(x, OPERAND_TYPES) and is_inexact(np.asarray(x))]
    if not free:
        raise ArgumentError("[check_grads] No argument is a float or complex, so there is nothing to differentiate.")

    def flat(*given: Any) -> list[Tensor]:
        moved = dict(zip(free, given))
        results = tree.leaves(f(*structure.unflatten([moved.get(n, x) for n, x in enumerate(leaves)])))
        return [y for y in (as_tensor(y, "check_grads") for y in results) if y.dtype.kind in "fc"]

    point = [widened(np.asarray(leaves[n])) for n in free]
    with config.override(x64=True, default_dtype_bits=64, promotion="standard"):
        _Checker(point, modes, atol, rtol, eps).check(flat, order, ())


def _inner(first: Sequence[Any], second: Sequence[Any]) -> float:
    return sum(float(np.sum(widened(np.asarray(a)) * widened(np.asarray(b))).real) for a, b in zip(first, second))


class _Checker:
    def __init__(self, point: list[np.ndarray], modes: Sequence[str], atol: Any, rtol: Any, eps: Any) -> None:
        self.point, self.modes, self.atol, self.rtol, self.eps = point, modes, atol, rtol, eps
        self.generator = np.random.default_rng(0)

    def _random_like(self, x: Any) -> np.ndarray:
        real, imag = self.generator.normal(size=(2, *x.shape))
        return np.asarray(real + 1j * imag if x.dtype.kind == "c" else real).astype(np.dtype(x.dtype))

    def check(self, f: _Flat, order: int, outer: tuple[str, ...]) -> None:
        __tracebackhide__ = True

        def at(function: _Flat, step: float = 0.0) -> list[Tensor]:
            return function(*[as_tensor(x + step * d, "check_grads") for x, d in zip(self.point, directions)])

        directions = [self._random_like(x) for x in self.point]
        results = at(f)
        if not results:
            raise ArgumentError("[check_grads] No result is a float or complex, so there is nothing to differentiate.")
        precision = max(float(dtypes.finfo(y.dtype).eps) for y in results)
        step = self.eps or precision ** (1 / 3)
        above, below = ([widened(np.asarray(y)) for y in at(f, sign * step)] for sign in (1, -1))
        slopes = [(a - b) / (2 * step) for a, b in zip(above, below)]
        weights = [self._random_like(y) for y in results]
        derivatives: dict[str, _Flat] = {
            "fwd": lambda *xs: jvp(f, xs, tuple(directions))[1],
            "rev": lambda *xs: list(vjp(f, *xs)[1](weights)),
        }
        # A difference cannot resolve less than the rounding of the values that it subtracts.
        noise = [4 * precision * np.abs(y) / step for y in above]
        for mode in self.modes:
            found = at(derivatives[mode])
            if mode == "fwd":
                rows: list[Any] = list(zip(found, slopes, noise))
            else:
                sizes = [np.abs(widened(w)) for w in weights]
                rows = [(_inner(found, directions), _inner(weights, slopes), _inner(sizes, noise))]
            for derivative, slope, floor in rows:
                self._require_close(np.asarray(derivative), np.asarray(slope), floor, precision, (*outer, mode))
            if order > 1:
                self.check(derivatives[mode], order - 1, (*outer, mode))

    def _require_close(self, found: Any, slope: Any, noise: Any, precision: float, modes: tuple[str, ...]) -> None:
        __tracebackhide__ = True
        usual = 1e-5 if precision < 1e-10 else 4 * precision ** (1 / 2)
        atol = noise + usual * np.abs(slope).max(initial=0) + usual * 1e-3 if self.atol is None else self.atol
        wrong = ~(np.abs(widened(found) - slope) <= atol + (usual if self.rtol is None else self.rtol) * np.abs(slope))
        if wrong.any():
            raise AssertionError(
                f"The derivative of order {len(modes)} ({' of '.join(reversed(modes))}) along a random direction is "
                f"{found[wrong].flat[0]}, but finite differences give {slope[wrong].flat[0]}."
            )
