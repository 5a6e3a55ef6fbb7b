"""Ops that move elements without changing them. A view is an ordinary value here, since the graph writes to nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

import xtensor as xt
from xtensor import Tensor
from xtensor._core.lengths import for_any_lengths
from xtensor.torch._rules.operands import along, cast, elementwise, positions, to_axis
from xtensor.torch._rules.table import AtenCall, Number, Operand, rule


@rule("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy")
def _same(call: AtenCall, x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    return x


@rule("_to_copy", "prims::convert_element_type")
def _converted(call: AtenCall, x: Operand, *args: object, **options: object) -> Tensor:
    return elementwise(call, lambda x: cast(x, call.dtype), x)


@rule("copy")
def _copied_into(call: AtenCall, target: Tensor, x: Operand, non_blocking: bool = False) -> Tensor:
    return _expand(call, _converted(call, x), target.shape)


@rule("view.default", "_unsafe_view", "_reshape_alias")
@for_any_lengths
def _reshape(call: AtenCall, x: Tensor, size: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    return x if x.shape == tuple(size) else xt.reshape(x, tuple(size))


@rule("permute")
def _permute(call: AtenCall, x: Tensor, dims: Sequence[int]) -> Tensor:
    return call.transposes.permuted(x, [dim % x.ndim for dim in dims])


@rule("transpose.int", "t")
def _transpose(call: AtenCall, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swapped = {to_axis(first, x): to_axis(second, x), to_axis(second, x): to_axis(first, x)}
    return call.transposes.permuted(x, [swapped.get(axis, axis) for axis in range(x.ndim)])


@rule("expand")
@for_any_lengths
def _expand(call: AtenCall, x: Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    aligned = (1,) * (len(size) - x.ndim) + x.shape
    shape = tuple(own if length == -1 else length for length, own in zip(size, aligned))
    return x if shape == x.shape else xt.broadcast_to(x, shape)


@rule("unsqueeze")
def _unsqueeze(call: AtenCall, x: Tensor, dim: int) -> Tensor:
    return xt.expand_dims(x, dim)


@rule("squeeze")
def _squeeze(call: AtenCall, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    listed = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {to_axis(dim, x) for dim in listed}
    return x.reshape([length for axis, length in enumerate(x.shape) if length != 1 or axis not in axes])


@rule("slice.Tensor")
@for_any_lengths
def _slice(
    call: AtenCall, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    axis = to_axis(dim, x)
    original, order = call.transposes.untransposed(x)
    part = along(original, order.index(axis), slice(start, end, step))
    return x if part.shape == original.shape else call.transposes.restored(part, order)


@rule("select.int")
def _select(call: AtenCall, x: Tensor, dim: int, index: int) -> Tensor:
    return along(x, to_axis(dim, x), index)


@rule("split_with_sizes", "unsafe_split_with_sizes")
def _split_by_lengths(call: AtenCall, x: Tensor, lengths: Sequence[int], dim: int = 0) -> list[Tensor]:
    edges = itertools.accumulate(lengths, initial=0)
    return [_slice(call, x, dim, start, end) for start, end in itertools.pairwise(edges)]


@rule("split.Tensor", "unsafe_split.Tensor")
def _split(call: AtenCall, x: Tensor, length: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, max(x.shape[dim], 1), max(length, 1))
    return [_slice(call, x, dim, start, start + length) for start in starts]


@rule("unbind.int")
def _unbind(call: AtenCall, x: Tensor, dim: int = 0) -> list[Tensor]:
    return list(xt.unstack(x, dim))


@rule("diagonal.default")
def _diagonal(call: AtenCall, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    return xt.diagonal(x, offset, first, second)


@rule("cat")
@for_any_lengths
def _concatenate(call: AtenCall, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [x for x in tensors if x.shape != (0,)]  # PyTorch lets an empty vector join tensors of any rank
    if not parts:
        return tensors[0]
    _, order = call.transposes.untransposed(parts[0])
    in_order = [cast(call.transposes.permuted(x, order), call.dtype) for x in parts]
    return call.transposes.restored(xt.concat(in_order, order.index(to_axis(dim, parts[0]))), order)


@rule("stack")
def _stack(call: AtenCall, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return xt.stack([cast(x, call.dtype) for x in tensors], dim)


@rule("flip")
def _flip(call: AtenCall, x: Tensor, dims: Sequence[int]) -> Tensor:
    return xt.flip(x, tuple(dims)) if x.ndim else x


@rule("repeat")
def _repeat(call: AtenCall, x: Tensor, counts: Sequence[int]) -> Tensor:
    return xt.tile(x, tuple(counts))


@rule("tril")
def _lower_triangle(call: AtenCall, x: Tensor, diagonal: int = 0) -> Tensor:
    return xt.tril(x, diagonal)


@rule("triu")
def _upper_triangle(call: AtenCall, x: Tensor, diagonal: int = 0) -> Tensor:
    return xt.triu(x, diagonal)


@rule("constant_pad_nd")
def _pad(call: AtenCall, x: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    """`pad` has the two ends of the last axis first. A negative width crops."""
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    padded = xt.pad(x, added, constant_values=cast(value, x.dtype)) if x.ndim else x
    kept = [slice(max(-before, 0), length + min(after, 0)) for (before, after), length in zip(widths, padded.shape)]
    return padded[tuple(kept)]


@rule("slice_scatter")
def _with_slice(
    call: AtenCall,
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    return x.at[(*[slice(None)] * to_axis(dim, x), slice(start, end, step))].set(cast(part, x.dtype))


@rule("select_scatter")
def _with_selection(call: AtenCall, x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    return x.at[(*[slice(None)] * to_axis(dim, x), index)].set(cast(part, x.dtype))


@rule("diagonal_scatter")
def _with_diagonal(call: AtenCall, x: Tensor, part: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    if not part.size:
        return x
    matrices = xt.moveaxis(x, (first, second), (-2, -1))
    steps = positions(part.shape[-1], 0, 1)
    diagonal = matrices.at[..., steps + max(-offset, 0), steps + max(offset, 0)]
    return xt.moveaxis(diagonal.set(cast(part, x.dtype), mode="drop"), (-2, -1), (first, second))


@rule("slice_backward")
def _slice_gradient(
    call: AtenCall, cotangent: Tensor, size: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    """As the transpose of a slice it is a padding, which the lowering can join with its neighbours."""
    zeros = xt.zeros(tuple(size), cotangent.dtype)
    (gradient,) = xt.vjp(lambda x: along(x, dim % len(size), slice(start, end, step)), zeros)[1](cotangent)
    return gradient
