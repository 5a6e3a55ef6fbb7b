"""Triangles, diagonals and coordinate grids."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowering import dtypes
from xtensor._core.tensor import Tensor
from xtensor._ops.base import other_axes, to_axes, to_integer, to_shape
from xtensor._ops.creation import asarray, eye
from xtensor._ops.matrices import diagonal_of, offsets
from xtensor._ops.primitives import broadcast, filled, reshaped, transposed, where_op
from xtensor._ops.shapes import operand
from xtensor._ops.windows import spread
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError

__all__ = ["diag", "diagonal", "identity", "meshgrid", "trace", "tril", "tril_indices", "triu", "triu_indices"]


def _triangle(name: str, x: Any, k: int) -> Tensor:
    x, k = operand(x, name), to_integer(name, "k", k)
    if x.ndim < 2:
        raise ShapeError(f"[{name}] This needs at least two axes, but the shape is {x.shape}.")
    if x.dtype is dtypes.float0:
        return x
    return _masked(x, k=max(-x.shape[-2], min(k, x.shape[-1])), lower=name == "tril")


@fused("k", "lower")
def _masked(x: Tensor, k: int, lower: bool) -> Tensor:
    return where_op(offsets(x) <= k if lower else offsets(x) >= k, x, filled(x._value.type.with_shape(()), 0))


def tril(x: Any, /, k: int = 0) -> Tensor:
    """Each matrix of `x` with zeros above its `k`th diagonal."""
    return _triangle("tril", x, k)


def triu(x: Any, /, k: int = 0) -> Tensor:
    """Each matrix of `x` with zeros below its `k`th diagonal."""
    return _triangle("triu", x, k)


def _triangle_indices(name: str, n: int, k: int, m: int | None) -> tuple[Tensor, Tensor]:
    shape, k = to_shape(name, (n, n if m is None else m)), to_integer(name, "k", k)
    found = getattr(np, name)(shape[0], max(-shape[0], min(k, shape[1])), shape[1])
    return asarray(found[0], int), asarray(found[1], int)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows and columns of what `tril` keeps of an `n` by `m` matrix."""
    return _triangle_indices("tril_indices", n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows and columns of what `triu` keeps of an `n` by `m` matrix."""
    return _triangle_indices("triu_indices", n, k, m)


def identity(n: int, dtype: Any = None, *, device: Any = None) -> Tensor:
    """The identity matrix of order `n`."""
    return eye(n, dtype=dtype, device=device)


def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal of the matrices that two axes span, as the last axis. By default these are the first two axes,
    as in NumPy; `xt.linalg.diagonal` uses the last two."""
    x, offset = operand(x, "diagonal"), to_integer("diagonal", "offset", offset)
    axes = to_axes("diagonal", (axis1, axis2), x.ndim)
    return diagonal_of(transposed(x, [*other_axes(x.ndim, axes), *axes]), offset)


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The sum of `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype=dtype)


def diag(x: Any, /, k: int = 0) -> Tensor:
    """The `k`th diagonal of a matrix, or the matrix that has a vector as its `k`th diagonal."""
    x, k = operand(x, "diag"), to_integer("diag", "k", k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"[diag] This takes a vector or a matrix, but the shape is {x.shape}.")
    n, _ = to_shape("diag", (x.size + abs(k),) * 2)
    return reshaped(spread(x, (n * n,), (k if k >= 0 else -k * n,), (n + 1,)), (n, n))


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Tensor, ...]:
    """Coordinate tensors from vectors. With "ij" indexing each vector runs along its own axis; "xy" swaps the
    first two. `sparse` leaves the other axes at length one."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'[meshgrid] indexing must be "xy" or "ij", not {indexing!r}.')
    vectors = [operand(x, "meshgrid") for x in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    lines = [reshaped(x, tuple([x.size if a == n else 1 for a in axes])) for n, x in enumerate(vectors)]
    return tuple(lines if sparse else [broadcast(x, tuple([vectors[a].size for a in axes])) for x in lines])
