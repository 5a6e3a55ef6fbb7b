"""PyTorch's conventions for dtypes, axes and broadcasting, which the rules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

import xtensor as xt
from lowering.dtypes import DType
from xtensor import Tensor
from xtensor._core.lengths import at_most, varies
from xtensor.torch._dtypes import from_torch_dtype, to_torch_dtype
from xtensor.torch._rules.table import AtenCall, Operand


def working_dtype(dtype: DType) -> DType:
    """PyTorch computes each op on narrow floats in float32, and rounds its result once."""
    return xt.float32 if dtype.kind == "f" and dtype.bits < 32 else dtype


def cast(x: Operand, dtype: DType) -> Tensor:
    """A number becomes a tensor with no axes. One that does not fit wraps or becomes infinite, as in PyTorch."""
    if varies(x):
        return cast(xt.asarray(x, xt.int64), dtype)
    if isinstance(x, Tensor):
        if x.dtype.kind == "c" and dtype.kind not in "cb":
            x = xt.real(x)
        if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.bits < 32:  # so that -1.0 wraps to 255
            x = xt.astype(x, xt.int64)
        return x if x.dtype is dtype and not x.weak_type else xt.astype(x, dtype, copy=False)
    with np.errstate(all="ignore"):
        return xt.asarray(np.array(x).astype(dtype.dtype).item(), dtype)


def widened(x: Tensor) -> Tensor:
    return cast(x, working_dtype(x.dtype))


def promoted_dtype(first: Operand, second: Operand) -> DType:
    """PyTorch's promotion, in which a tensor with axes outranks one with none, and that outranks a number."""

    def stand_in(x: Operand) -> object:
        if not isinstance(x, Tensor):
            return 0 if varies(x) else x
        return torch.empty((1,) if x.ndim else (), dtype=to_torch_dtype(x.dtype), device="meta")

    return from_torch_dtype(torch.result_type(stand_in(first), stand_in(second)))


def to_axis(dim: int, x: Tensor) -> int:
    """PyTorch lets a tensor with no axes be taken along the axis 0 or -1."""
    return dim % max(x.ndim, 1)


def to_axes(dims: int | Sequence[int] | None, x: Tensor) -> tuple[int, ...]:
    """For a reduction, where None and an empty list both mean every axis."""
    listed = [dims] if isinstance(dims, int) else dims
    if not listed or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(sorted(dim % x.ndim for dim in listed))


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """One number, or a list of one, stands for the same on each axis."""
    listed = [values] if isinstance(values, int) else values
    return tuple(listed) * rank if len(listed) == 1 else tuple(listed)


def along(x: Tensor, axis: int, index: slice | int) -> Tensor:
    return x[(*[slice(None)] * axis, index)]


def positions(length: int, axis: int, rank: int) -> Tensor:
    """The numbers below `length`, on one axis of `rank`."""
    return xt.arange(length, dtype=xt.int64).reshape([length if each == axis else 1 for each in range(rank)])


def elementwise(call: AtenCall, function: Callable[..., Tensor], *operands: Operand | None) -> Tensor:
    """Applies `function` to the operands where the largest of them lies, so that it is not transposed first."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    rank = max((x.ndim for x in tensors), default=0)
    largest = max((x for x in tensors if x.ndim == rank), key=lambda x: at_most(x.size), default=None)
    order = () if largest is None else call.transposes.untransposed(largest)[1]
    if order == tuple(range(rank)):
        return function(*operands)

    def in_order(x: Operand | None) -> Operand | None:
        if not isinstance(x, Tensor) or not x.ndim:
            return x
        with_every_axis = x if x.ndim == rank else x.reshape((1,) * (rank - x.ndim) + x.shape)
        return call.transposes.permuted(with_every_axis, order)

    return call.transposes.restored(function(*map(in_order, operands)), order)


def channels_last(call: AtenCall, x: Tensor) -> Tensor:
    """From PyTorch's `(batch, channels, *spatial)` to xtensor's `(batch, *spatial, channels)`."""
    return call.transposes.permuted(x, (0, *range(2, x.ndim), 1))


def channels_first(call: AtenCall, x: Tensor) -> Tensor:
    return call.transposes.restored(x, (0, *range(2, x.ndim), 1))
