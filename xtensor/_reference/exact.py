"""References of the exact elementwise ops."""

from __future__ import annotations

import numpy as np

from lowering import dtypes
from xtensor._reference.casts import cast, complex_from
from xtensor._reference.table import Table, widened

reference = Table()

_AS_IN_NUMPY = (
    *("add", "subtract", "negative", "where", "floor", "ceil", "trunc", "signbit", "copysign"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift"),
    *("real", "imag", "conj", "isnan", "isinf", "isfinite"),
)
for _name in _AS_IN_NUMPY:
    reference(_name)(getattr(np, _name))
reference("round")(np.rint)
reference("complex")(complex_from)


@reference("multiply")
def multiply(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return x * y
    real = x.real * y.real - x.imag * y.imag
    imag = x.real * y.imag + x.imag * y.real
    return complex_from(real, imag)


@reference("maximum")
def maximum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    wins_tie = (x == y) & ~np.signbit(x)  # +0 is above -0
    return np.where((x > y) | (x != x) | wins_tie, x, y)


@reference("minimum")
def minimum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    wins_tie = (x == y) & np.signbit(x)
    return np.where((x < y) | (x != x) | wins_tie, x, y)


@reference("nextafter")
def _nextafter(x: np.ndarray, toward: np.ndarray) -> np.ndarray:
    return np.where(x == toward, toward, np.nextafter(x, toward))  # NumPy's float16 keeps the sign of x's zero


def _at_least_float32(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype.kind not in "iu" and x.dtype.itemsize == 2 else x


@reference("remainder")
def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.remainder(_at_least_float32(x), _at_least_float32(y))


@reference("floor_divide")
def _floor_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x = _at_least_float32(x)
    y = _at_least_float32(y)
    if x.dtype.kind in "iu":
        return x // y
    # With an infinity, the Array API asks for the plain quotient, which differs from Python's result.
    return np.where(np.isinf(x) | np.isinf(y), x / y, x // y)


def _comparable(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Prepares two operands for a comparison.

    Operands of different dtypes are either integers, or a tensor and a Python scalar. The scalar is rounded to the
    tensor's dtype, unless it would overflow.
    """
    if x.dtype == y.dtype or (x.dtype.kind in "biu" and y.dtype.kind in "biu"):
        return x, y

    def rank(a: np.ndarray) -> tuple[bool, bool, int]:
        """A scalar comes in 64 bits, so the tensor is the narrower operand of the highest kind."""
        return a.dtype.kind in "biu", a.dtype.kind != "c", a.dtype.itemsize

    tensor = min(x, y, key=rank)

    def rounded(a: np.ndarray) -> np.ndarray:
        near = widened(cast(a, dtypes.BY_NUMPY[tensor.dtype]))
        return np.where(np.isinf(near), a, near)

    return rounded(x), rounded(y)


for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    reference(_name)(lambda x, y, name=_name: getattr(np, name)(*_comparable(x, y)))
