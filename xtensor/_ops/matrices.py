"""Parts of stacks of matrices, for the linear algebra ops and their rules. Nothing here checks its arguments."""

from __future__ import annotations

from collections.abc import Callable

from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import complex_op, conj, imag, real
from xtensor._ops.primitives import broadcast, cast, reshaped, where_op, with_axis_moved
from xtensor._ops.ranges import diagonal_offsets


def flipped(x: Tensor) -> Tensor:
    return with_axis_moved(x, x.ndim - 1, x.ndim - 2)


def conjugated(x: Tensor) -> Tensor:
    return conj(x) if x.dtype.kind == "c" else x


def adjoint(x: Tensor) -> Tensor:
    return conjugated(flipped(x))


def as_row(x: Tensor) -> Tensor:
    return reshaped(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Tensor) -> Tensor:
    return reshaped(x, (*x.shape, 1))


def offsets(x: Tensor) -> Tensor:
    """Column minus row, at each place of the matrices of `x`."""
    return diagonal_offsets(x.shape[-2:])


def diagonal_of(x: Tensor, offset: int = 0) -> Tensor:
    rows, columns = x.shape[-2:]
    count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = max(offset, -offset * columns) if count else 0
    stride = columns + 1
    flat = reshaped(x, (*x.shape[:-2], rows * columns))
    return flat[..., start : start + count * stride : stride]


def identity(like: Tensor, size: int) -> Tensor:
    """Identity matrices with the leading axes and the dtype of `like`."""
    ones = cast(diagonal_offsets((size, size)) == 0, like.dtype.strong)
    return broadcast(ones, (*like.shape[:-2], size, size))


def hermitian_from_lower(x: Tensor) -> Tensor:
    offset = offsets(x)
    return where_op(offset < 0, x, where_op(offset > 0, adjoint(x), real(x)))


def by_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a real scaling to each part, where complex arithmetic would mix an infinity into the other."""
    return complex_op(function(real(x)), function(imag(x))) if x.dtype.kind == "c" else function(x)


def widened(x: Tensor) -> Tensor:
    """`x` as a strong tensor of at least 32 bits, if it is a float."""
    return cast(x, x.dtype.accumulator.strong)
