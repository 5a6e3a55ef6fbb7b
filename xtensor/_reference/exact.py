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
    return complex_from(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@reference("maximum")
def maximum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where((x > y) | (x != x) | ((x == y) & ~np.signbit(x)), x, y)


@reference("minimum")
def minimum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where((x < y) | (x != x) | ((x == y) & np.signbit(x)), x, y)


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
    x, y = _at_least_float32(x), _at_least_float32(y)
    # The Array API's infinities, which are not Python's.
    return x // y if x.dtype.kind in "iu" else np.where(np.isinf(x) | np.isinf(y), x / y, x // y)


def _comparable(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Operands of two dtypes are integers, or a tensor and a Python scalar. That is rounded unless it overflows."""
    if x.dtype == y.dtype or (x.dtype.kind in "biu" and y.dtype.kind in "biu"):
        return x, y
    tensor = min(x, y, key=lambda a: (a.dtype.kind in "biu", a.dtype.kind != "c", a.dtype.itemsize))

    def rounded(a: np.ndarray) -> np.ndarray:
        near = widened(cast(a, dtypes.BY_NUMPY[tensor.dtype]))
        return np.where(np.isinf(near), a, near)

    return rounded(x), rounded(y)


for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    reference(_name)(lambda x, y, name=_name: getattr(np, name)(*_comparable(x, y)))
