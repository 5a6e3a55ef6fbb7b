"""Checks derivatives against finite differences."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lowering import dtypes
from xtensor import tree
from xtensor._base.arrays import is_inexact
from xtensor._core.config import config
from xtensor._core.operands import OPERAND_TYPES, as_tensor
from xtensor._core.tensor import Tensor
from xtensor._reference.table import widened
from xtensor._transforms.autodiff import jvp, vjp
from xtensor._transforms.flat import require_callable
from xtensor.errors import ArgumentError

_FlatFunction = Callable[..., list[Tensor]]  # from the free leaves to the float and complex results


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

    def flat(*given: Tensor) -> list[Tensor]:
        moved = dict(zip(free, given))
        arguments = structure.unflatten([moved.get(n, x) for n, x in enumerate(leaves)])
        results = tree.leaves(f(*arguments))
        tensors = [as_tensor(y, "check_grads") for y in results]
        return [y for y in tensors if y.dtype.kind in "fc"]

    point = [_wide(leaves[n]) for n in free]
    with config.override(x64=True, default_dtype_bits=64, promotion="standard"):
        _GradientChecker(point, modes, atol, rtol, eps).check(flat, order, ())


def _wide(x: ArrayLike) -> np.ndarray:
    return widened(np.asarray(x))


def _inner(first: Sequence[ArrayLike], second: Sequence[ArrayLike]) -> float:
    """Returns the real part of the inner product of two lists of arrays."""
    return sum(float(np.sum(_wide(a) * _wide(b)).real) for a, b in zip(first, second))


@dataclasses.dataclass
class _GradientChecker:
    point: list[np.ndarray]
    modes: Sequence[str]
    atol: float | None
    rtol: float | None
    eps: float | None

    def __post_init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def _random_like(self, x: np.ndarray | Tensor) -> np.ndarray:
        real, imag = self._generator.normal(size=(2, *x.shape))
        values = real + 1j * imag if x.dtype.kind == "c" else real
        return np.asarray(values).astype(np.dtype(x.dtype))

    def check(self, f: _FlatFunction, order: int, outer_modes: tuple[str, ...]) -> None:
        """Checks `order` derivatives of `f`, which is itself the user's function differentiated in `outer_modes`."""
        __tracebackhide__ = True
        directions = [self._random_like(x) for x in self.point]

        def at(function: _FlatFunction, step: float = 0.0) -> list[Tensor]:
            moved = [x + step * direction for x, direction in zip(self.point, directions)]
            return function(*[as_tensor(x, "check_grads") for x in moved])

        results = at(f)
        if not results:
            raise ArgumentError("[check_grads] No result is a float or complex, so there is nothing to differentiate.")
        precision = max(float(dtypes.finfo(y.dtype).eps) for y in results)
        step = self.eps or precision ** (1 / 3)
        above = [_wide(y) for y in at(f, step)]
        below = [_wide(y) for y in at(f, -step)]
        slopes = [(a - b) / (2 * step) for a, b in zip(above, below)]
        # A finite difference cannot resolve less than the rounding of the values that it subtracts.
        noises = [4 * precision * np.abs(y) / step for y in above]
        cotangents = [self._random_like(y) for y in results]

        def forward(*xs: Tensor) -> list[Tensor]:
            _, tangents = jvp(f, xs, tuple(directions))
            return tangents

        def reverse(*xs: Tensor) -> list[Tensor]:
            _, pullback = vjp(f, *xs)
            return list(pullback(cotangents))

        for mode in self.modes:
            modes = (*outer_modes, mode)
            derivative = forward if mode == "fwd" else reverse
            found = at(derivative)
            if mode == "fwd":
                for tangent, slope, noise in zip(found, slopes, noises):
                    self._require_close(tangent, slope, noise, precision, modes)
            else:
                # A gradient is checked through one number: its inner product with the direction.
                sizes = [np.abs(_wide(cotangent)) for cotangent in cotangents]
                along_direction = _inner(found, directions)
                weighted_slope = _inner(cotangents, slopes)
                self._require_close(along_direction, weighted_slope, _inner(sizes, noises), precision, modes)
            if order > 1:
                self.check(derivative, order - 1, modes)

    def _require_close(
        self, found: ArrayLike, slope: ArrayLike, noise: np.ndarray | float, precision: float, modes: tuple[str, ...]
    ) -> None:
        __tracebackhide__ = True
        found = np.asarray(found)
        slope = np.asarray(slope)
        default_rtol = 1e-5 if precision < 1e-10 else 4 * precision ** (1 / 2)
        default_atol = noise + default_rtol * np.abs(slope).max(initial=0) + default_rtol * 1e-3
        rtol = default_rtol if self.rtol is None else self.rtol
        atol = default_atol if self.atol is None else self.atol
        close = np.abs(widened(found) - slope) <= atol + rtol * np.abs(slope)
        if not close.all():
            raise AssertionError(
                f"The derivative of order {len(modes)} ({' of '.join(reversed(modes))}) along a random direction is "
                f"{found[~close].flat[0]}, but finite differences give {slope[~close].flat[0]}."
            )
