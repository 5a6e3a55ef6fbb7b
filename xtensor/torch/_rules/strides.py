"""Ops that read a tensor's memory by strides. They see the layout that PyTorch traced, whichever we compute in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Node
from torch.fx.node import map_arg

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._layouts import inverse, traced_order
from xtensor.torch._nodes import base_of, first_operand, is_view, traced_value
from xtensor.torch._rules.operands import cast, positions, to_axis
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule


class _Placement(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides))

    def addresses(self) -> Tensor:
        rank = len(self.shape)
        steps = [positions(self.shape[axis], axis, rank) * self.strides[axis] for axis in range(rank)]
        return sum(steps, cast(self.offset, xt.int64))

    def covered(self, length: int) -> np.ndarray:
        """For each address below `length`, whether an element lies there."""
        marks = np.zeros(max(length, self.end), bool)
        np.lib.stride_tricks.as_strided(marks[self.offset :], self.shape, self.strides)[...] = True
        return marks[:length]


def _traced(node: Node) -> torch.Tensor:
    traced = traced_value(node)
    assert isinstance(traced, torch.Tensor)
    return traced


def _value(call: AtenCall, node: Node) -> Tensor:
    value = call.values[node]
    assert isinstance(value, Tensor)
    return value


def _known(call: AtenCall, number: int | torch.SymInt) -> int:
    """The value of a symbolic number, from the lengths that the program has met so far."""
    if isinstance(number, int):
        return number
    symbols: dict[object, int] = {}
    for node, value in call.values.items():
        traced = traced_value(node)
        if isinstance(traced, torch.Tensor) and isinstance(value, Tensor):
            symbols |= {n.node.expr: own for n, own in zip(traced.shape, value.shape) if isinstance(n, torch.SymInt)}
        elif isinstance(traced, torch.SymInt) and isinstance(value, int):
            symbols[traced.node.expr] = value
    expression = number.node.expr.subs(symbols)
    if expression.free_symbols:
        raise UnsupportedArguments("Its operand has a symbolic stride or offset that its shape does not give.")
    return int(expression)


def _placement(call: AtenCall, node: Node) -> _Placement:
    without_data = _without_data(call, node)
    assert isinstance(without_data, torch.Tensor)
    return _Placement(tuple(without_data.shape), without_data.stride(), without_data.storage_offset())


def _without_data(call: AtenCall, node: Node) -> object:
    """The node's result as PyTorch would lay it out. A view is made again, since its offset may depend on data."""
    if is_view(node):
        args, kwargs = map_arg((node.args[1:], node.kwargs), call.values.__getitem__)
        return node.target(_without_data(call, first_operand(node)), *args, **kwargs)
    traced = _traced(node)
    strides = tuple(_known(call, stride) for stride in traced.stride())
    own = _Placement(_value(call, node).shape, strides, _known(call, traced.storage_offset()))
    return torch.empty(own.end, dtype=traced.dtype, device="meta").as_strided(*own)


def _view(call: AtenCall, size: Sequence[int], strides: Sequence[int], offset: int | None) -> _Placement:
    """With no offset, a view starts where its operand does."""
    start = _placement(call, first_operand(call.node)).offset if offset is None else offset
    return _Placement(tuple(size), tuple(strides), start)


def _storage(call: AtenCall, read: _Placement) -> Tensor:
    """The storage behind the first operand, as a vector. `read` is what must be known of it."""
    node = base_of(first_operand(call.node))
    base = _value(call, node)
    traced = _traced(node)
    if base.dtype is not _value(call, first_operand(call.node)).dtype or _traced(first_operand(call.node)).is_conj():
        raise UnsupportedArguments("Its operand is a conjugate view, or a view with another dtype.")
    start = _known(call, traced.storage_offset())
    if is_non_overlapping_and_dense_or_false(traced):
        is_known = start <= read.offset and read.end <= start + base.size
        storage = xt.pad(call.transposes.permuted(base, traced_order(traced)).reshape(-1), (start, 0))
    else:
        own = _placement(call, node)
        is_known = own.covered(read.end)[read.covered(read.end)].all()
        storage = xt.zeros(own.end, base.dtype).at[own.addresses()].set(base, mode="drop")
    if not is_known and 0 not in read.shape:
        raise UnsupportedArguments("It reads memory that lies outside the tensor that the graph was given.")
    return storage


@rule("as_strided", "as_strided_copy")
def _strided(
    call: AtenCall, x: Tensor, size: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    view = _view(call, size, strides, offset)
    if 0 in view.shape:
        return xt.zeros(view.shape, x.dtype)
    storage = _storage(call, view)
    order = sorted(range(len(size)), key=lambda axis: -strides[axis])
    lengths = [size[axis] for axis in order]
    if all(size[axis] == 1 or strides[axis] == math.prod(lengths[place + 1 :]) for place, axis in enumerate(order)):
        return call.transposes.permuted(storage[view.offset : view.end].reshape(lengths), inverse(order))
    return xt.take(storage, view.addresses(), mode="clip")


@rule("as_strided_scatter")
def _with_strided(
    call: AtenCall, x: Tensor, part: Tensor, size: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    if not x.size or not part.size:
        return x
    own = _placement(call, first_operand(call.node))
    written = _view(call, size, strides, offset).addresses()
    storage = _storage(call, own).at[written].set(cast(part, x.dtype), mode="drop")
    return xt.take(storage, own.addresses(), mode="clip")


@rule("resize")
def _resized(call: AtenCall, x: Tensor, size: Sequence[int], memory_format: torch.memory_format = None) -> Tensor:
    """The elements keep their addresses. PyTorch leaves any new ones unset, and here they are zero."""
    count = math.prod(size)
    kept = _view(call, [min(count, x.size)], [1], None)
    elements = xt.pad(_storage(call, kept)[kept.offset : kept.end], (0, count - kept.shape[0]))
    order = traced_order(_traced(call.node))
    return call.transposes.restored(elements.reshape([size[axis] for axis in order]), order)


@rule("unfold")
def _windows(call: AtenCall, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape(1)[:size]
    axis = to_axis(dim, x)
    count = (x.shape[axis] - size) // step + 1
    windows = xt.take(x, positions(count, 0, 2) * step + positions(size, 1, 2), axis, mode="clip")
    return xt.moveaxis(windows, axis + 1, -1)


@rule("sym_stride.int")
def _stride(call: AtenCall, x: Tensor, dim: int) -> int:
    return _placement(call, first_operand(call.node)).strides[dim]


@rule("sym_storage_offset")
def _offset(call: AtenCall, x: Tensor) -> int:
    return _placement(call, first_operand(call.node)).offset


@rule("sym_is_contiguous")
def is_contiguous(call: AtenCall, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    shape, strides, _ = _placement(call, first_operand(call.node))
    return bool(torch.empty_strided(shape, strides, device="meta").is_contiguous(memory_format=memory_format))
