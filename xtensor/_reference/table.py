"""The record of what one op should give, and of how far a device may be from that result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

Arrays = Sequence[np.ndarray]
Tolerance = np.ndarray | float | None  # the absolute error allowed in each element, or None where bits must be equal
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Reference(NamedTuple):
    """`evaluate(*operands, **params)` takes NumPy arrays, promoted and (for an elementwise op) broadcast. It gives
    an array, or a list for an op with several results, which the caller rounds once to the result's dtype. So it
    may compute in a wider type.

    `tolerance(expected, *operands, **params)` takes that rounded result, and gives the absolute error allowed in
    each element (a list for several results). Without one, or where it gives None, the op is exact. Where
    it gives infinity anything is allowed, and where it gives NaN the result must hold a NaN. Integers and bools
    are always exact, so it is not called for an op that gives only those.
    """

    evaluate: Callable[..., Any]
    tolerance: Callable[..., Any] | None = None
    # Whether a real zero must have the reference's sign, in any order of computing. Elementwise ops always demand it.
    signs_zeros: bool = False


class Table(dict[str, Reference]):
    """The references of one family, by the name of the op. Used as a decorator, the table adds a reference."""

    def __call__(
        self, op: str, tolerance: Callable[..., Any] | None = None, signs_zeros: bool = False
    ) -> Callable[[_Function], _Function]:
        def add(evaluate: _Function) -> _Function:
            self[op] = Reference(evaluate, tolerance, signs_zeros)
            return evaluate

        return add


def widened(x: np.ndarray) -> np.ndarray:
    """Returns a float array as float64 and a complex array as complex128. Other arrays are unchanged."""
    if x.dtype.kind in "biu":
        return x
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def ulp(x: np.ndarray) -> np.ndarray:
    """The spacing of the dtype of `x` at each element's magnitude, as float64."""
    info = ml_dtypes.finfo(x.dtype)
    magnitude = np.nan_to_num(np.abs(widened(x)))
    magnitude = np.clip(magnitude, float(info.smallest_normal), float(info.max))
    return np.ldexp(float(info.eps), np.frexp(magnitude)[1] - 1)


def finite_size(x: np.ndarray) -> np.ndarray:
    """A float64 bound on the magnitude of each element, where NaN and infinity count as zero."""
    if x.dtype.kind == "c":
        return finite_size(x.real) + finite_size(x.imag)
    return np.where(np.isfinite(x), np.abs(x), 0).astype(np.float64)
