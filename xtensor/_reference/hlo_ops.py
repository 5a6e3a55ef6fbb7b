"""The ops of HLO in NumPy, by their names in StableHLO. The caller rounds each result to its dtype.

Reproducible mode's formulas are worked out with these, and so are the simulator's tensor-core kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from xtensor._reference import exact
from xtensor._reference.casts import complex_from
from xtensor._reference.table import widened

_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _in_64_bits(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """NumPy's narrow versions of a function are less accurate, and differ between processors."""
    return lambda *operands: function(*map(widened, operands))


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy import special  # which is slow to import

    return special.erf(x)


def _sign(x: np.ndarray) -> np.ndarray:
    """A zero keeps its sign."""
    return np.where(x == 0, x, np.sign(x))


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A quotient of integers is rounded toward zero."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _shift_right(kind: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The op says whether the bits are read as signed ("i") or unsigned ("u"), whatever their dtype."""

    def shift(x: np.ndarray, count: np.ndarray) -> np.ndarray:
        bits = f"{kind}{x.dtype.itemsize}"
        return np.right_shift(x.view(bits), count.view(bits)).view(x.dtype)

    return shift


ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": np.fmod,
    "negate": np.negative,
    "abs": np.abs,
    "sign": _sign,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round_nearest_even": np.rint,
    "maximum": exact.maximum,
    "minimum": exact.minimum,
    "clamp": lambda low, x, high: exact.minimum(exact.maximum(x, low), high),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": _shift_right("i"),
    "shift_right_logical": _shift_right("u"),
    "real": np.real,
    "imag": np.imag,
    "complex": complex_from,
    "select": np.where,
    "compare": lambda x, y, direction: _COMPARISONS[direction](x, y),
    "convert": np.asarray,
    "exponential": _in_64_bits(np.exp),
    "exponential_minus_one": _in_64_bits(np.expm1),
    "log": _in_64_bits(np.log),
    "log_plus_one": _in_64_bits(np.log1p),
    "power": _in_64_bits(np.power),
    "rsqrt": _in_64_bits(lambda x: 1 / np.sqrt(x)),
    "sine": _in_64_bits(np.sin),
    "cosine": _in_64_bits(np.cos),
    "tan": _in_64_bits(np.tan),
    "tanh": _in_64_bits(np.tanh),
    "atan2": _in_64_bits(np.arctan2),
    "erf": _in_64_bits(_erf),
}


def broadcast_in_dim(x: np.ndarray, shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """`axes` says which axis of the result each axis of `x` becomes."""
    in_order = np.transpose(x, np.argsort(axes))
    new_axes = [axis for axis in range(len(shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(in_order, new_axes), shape)


def bitcast_convert(x: np.ndarray, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(x).view(dtype).reshape(shape)


def iota(shape: Sequence[int], axis: int) -> np.ndarray:
    return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)
