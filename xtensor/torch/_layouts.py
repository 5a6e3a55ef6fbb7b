"""PyTorch's strides, as transposes of xtensor's row-major tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

import xtensor as xt
from lowering.dtypes import DType, Shape
from xtensor import Tensor
from xtensor._core.lengths import for_any_lengths

Order = tuple[int, ...]  # a tensor's axes, from the one with the largest stride to the one with the smallest
_ANY_LENGTH = 8  # stands for a symbolic length, which PyTorch takes to be at least 2


class Layout(NamedTuple):
    shape: Shape
    order: Order
    dtype: DType


class Stored(NamedTuple):
    """A PyTorch tensor's elements as they lie in memory. An expanded axis has length 1 in `data`."""

    data: Tensor
    layout: Layout


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """An axis with one element in memory has no order of its own, and keeps its place."""
    long_axes = [axis for axis, length in enumerate(shape) if length != 1 and strides[axis] != 0]
    order = list(range(len(shape)))
    for place, axis in zip(long_axes, sorted(long_axes, key=lambda axis: -strides[axis])):
        order[place] = axis
    return tuple(order)


def traced_order(traced: torch.Tensor) -> Order:
    """The order that PyTorch gave a tensor while it traced the graph."""
    return memory_order([_typical(n) for n in traced.shape], [_typical(n) for n in traced.stride()])


def _typical(number: int | torch.SymInt) -> int:
    if isinstance(number, int):
        return number
    expression = number.node.expr
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, _ANY_LENGTH)))


class Transposes:
    """Remembers which tensors of one program are transposes of others.

    A rule can then work on the elements where they lie, and a transpose that nothing reads is never run. That is how
    a convolution's channels stay last through the norms and activations that follow it.
    """

    def __init__(self) -> None:
        # Each entry holds the transposed tensor, so that no other can take its id.
        self._known: dict[int, tuple[Tensor, Tensor, Order]] = {}

    def untransposed(self, x: Tensor) -> tuple[Tensor, Order]:
        """The tensor that `x` is a transpose of, and the axes of `x` that it has, in its order."""
        if id(x) not in self._known:
            return x, tuple(range(x.ndim))
        _, original, order = self._known[id(x)]
        return original, order

    def permuted(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        original, order = self.untransposed(x)
        places = inverse(order)
        composed = tuple(places[axis] for axis in axes)
        if composed == tuple(range(x.ndim)):
            return original
        result = xt.permute_dims(original, composed)
        self._known[id(result)] = result, original, inverse(composed)
        return result

    def restored(self, x: Tensor, order: Order) -> Tensor:
        """Undoes `permuted(x, order)`."""
        return self.permuted(x, inverse(order))

    @for_any_lengths
    def loaded(self, data: Tensor, layout: Layout) -> Tensor:
        """The tensor that PyTorch sees in stored data."""
        expanded = tuple(layout.shape[axis] for axis in layout.order)
        if data.shape != expanded:
            data = xt.broadcast_to(data, expanded)
        return self.restored(data, layout.order)
