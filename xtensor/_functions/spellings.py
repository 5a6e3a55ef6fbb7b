"""NumPy's names for what the standard spells otherwise."""

from __future__ import annotations

import math
from typing import Any

from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._functions.contractions import tensordot
from xtensor._ops.arithmetic import remainder
from xtensor._ops.creation import array
from xtensor._ops.primitives import reshaped
from xtensor._ops.shapes import concat, operand, parts_of, ravel, shape

__all__ = [
    "atleast_1d", "atleast_2d", "column_stack", "concatenate", "copy", "dot", "hstack", "mod", "outer", "size",
    "vstack",
]  # fmt: skip


def concatenate(arrays: Any, /, axis: int | None = 0) -> Tensor:
    """NumPy's name for `concat`."""
    return concat(arrays, axis)


def mod(x1: Any, x2: Any, /) -> Tensor:
    """NumPy's name for `remainder`."""
    return remainder(x1, x2)


def _at_least(name: str, rank: int, x: Any) -> Tensor:
    x = operand(x, name)
    return reshaped(x, (1,) * (rank - x.ndim) + x.shape)


def atleast_1d(x: Any, /) -> Tensor:
    """`x`, as a vector if it is 0-d."""
    return _at_least("atleast_1d", 1, x)


def atleast_2d(x: Any, /) -> Tensor:
    """`x`, as a matrix of one row if it has fewer than two axes."""
    return _at_least("atleast_2d", 2, x)


def hstack(arrays: Any, /) -> Tensor:
    """Joins tensors along their second axis, or vectors end to end."""
    parts = [atleast_1d(x) for x in parts_of("hstack", arrays)]
    return concat(parts, axis=min(parts[0].ndim - 1, 1))


def vstack(arrays: Any, /) -> Tensor:
    """Joins tensors along their first axis. A vector is a row."""
    return concat([atleast_2d(x) for x in parts_of("vstack", arrays)])


def column_stack(arrays: Any, /) -> Tensor:
    """Joins tensors along their second axis. A vector is a column."""
    return concat([x if x.ndim > 1 else reshaped(x, (x.size, 1)) for x in parts_of("column_stack", arrays)], axis=1)


def dot(a: Any, b: Any, /) -> Tensor:
    """Sums products over the last axis of `a` and the second-to-last, or only, axis of `b`. A scalar multiplies."""
    a, b = as_tensor(a, "dot"), as_tensor(b, "dot")
    return tensordot(a, b, axes=([a.ndim - 1], [max(b.ndim - 2, 0)])) if a.ndim and b.ndim else a * b


def outer(a: Any, b: Any, /) -> Tensor:
    """The matrix of the products of each element of `a` with each element of `b`."""
    return ravel(a)[:, None] * ravel(b)


def copy(x: Any, /) -> Tensor:
    """A tensor with memory of its own, which stays valid when `x` is donated."""
    return array(x)


def size(x: Any, /) -> int:
    """The number of elements of a tensor, an array, a scalar or a nested sequence."""
    return math.prod(shape(x))
