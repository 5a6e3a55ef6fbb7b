"""Reads and writes of rectangular windows.

A dynamic window starts at operands, one for each of `axes`, so that a new offset does not compile anew. A start
is clamped so that the window fits. A size of None takes one element and drops the axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import Shape, TensorType
from lowering.expand import indexing, movement
from lowering.ir.checks import Requirement
from lowering.ir.promotion import Promotion
from xtensor._core.context import as_library
from xtensor._core.lengths import for_any_lengths, larger
from xtensor._core.op import Op, Typing
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import maximum_op, minimum_op
from xtensor._ops.base import LinearOp, moved, other_axes, shifted, to_shape, written
from xtensor._ops.checks import checked
from xtensor._ops.gather import gather_op, scatter_op
from xtensor._ops.primitives import (
    batch_all,
    broadcast,
    cast,
    inverse_permutation,
    reshaped,
    transposed,
    where_op,
    zeros_for,
)
from xtensor._ops.promote import promoted
from xtensor._ops.ranges import iota
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["dynamic_slice", "dynamic_update_slice"]

Sizes = tuple[int | None, ...]


def window_shape(shape: Shape, axes: Shape, sizes: Sizes) -> Shape:
    lengths = dict(enumerate(shape)) | dict(zip(axes, sizes))
    return tuple([n for n in lengths.values() if n is not None])


def count_between(start: int, stop: int, step: int) -> int:
    """`len(range(start, stop, step))`, for lengths that may vary."""
    return larger(0, -((start - stop) // step))


def span_of(count: int, step: int) -> int:
    """How much of an axis `count` elements cover, if they are `step` apart."""
    return larger(0, (count - 1) * step + 1)


class _Slice(LinearOp):
    def infer(self, promotion: Promotion, x: TensorType, starts: Shape, stops: Shape, steps: Shape) -> Typing:
        return moved(promotion, x, tuple(map(count_between, starts, stops, steps)))

    def vjp(
        self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, starts: Shape, stops: Shape, steps: Shape
    ) -> Any:
        return [spread(cotangent, x.shape, starts, steps)]

    def batch(self, batched: Sequence[bool], x: Tensor, starts: Shape, stops: Shape, steps: Shape) -> Tensor:
        return self(x, starts=(0, *starts), stops=(x.shape[0], *stops), steps=(1, *steps))


class _Pad(LinearOp):
    """Puts zeros before, after and between the elements of each axis."""

    def infer(self, promotion: Promotion, x: TensorType, low: Shape, high: Shape, interior: Shape) -> Typing:
        spans = [span_of(n, gap + 1) for n, gap in zip(x.shape, interior)]
        return moved(promotion, x, tuple(map(sum, zip(low, spans, high))))

    def vjp(
        self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, low: Shape, high: Shape, interior: Shape
    ) -> Any:
        stops = tuple(n - after for n, after in zip(out.shape, high))
        return [slice_op(cotangent, starts=low, stops=stops, steps=shifted(interior))]

    def batch(self, batched: Sequence[bool], x: Tensor, low: Shape, high: Shape, interior: Shape) -> Tensor:
        return self(x, low=(0, *low), high=(0, *high), interior=(0, *interior))


class _DynamicSlice(LinearOp):
    def infer(self, promotion: Promotion, x: TensorType, *starts: TensorType, axes: Shape, sizes: Sizes) -> Typing:
        return moved(promotion, x, window_shape(x.shape, axes, sizes), len(starts))

    def vjp(self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, *starts: Tensor, **params: Any) -> Any:
        return [update_op(zeros_for(x), cotangent, *starts, **params)]

    def batch(self, batched: Sequence[bool], x: Tensor, *starts: Tensor, axes: Shape, sizes: Sizes) -> Tensor:
        if not any(batched[1:]):
            return self(x, *starts, axes=shifted(axes), sizes=sizes)
        lane = x.shape[batched[0] :]
        indices, order = _window_indices(lane, batch_all(batched[1:], starts), axes, sizes)
        found = gather_op(x, *indices, axes=shifted(axes) if batched[0] else axes, batch=int(batched[0]), mode="clip")
        return transposed(found, inverse_permutation(order))


class _DynamicUpdateSlice(Op):
    def infer(
        self, promotion: Promotion, x: TensorType, update: TensorType, *starts: TensorType, **params: Any
    ) -> Typing:
        return written(promotion, x, update, len(starts))

    def jvp(
        self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, update: Tensor, *starts: Tensor, **params: Any
    ) -> Tensor:
        dx, du = (zeros_for(primal) if t is None else t for t, primal in zip(tangents, (x, update)))
        return self(dx, du, *starts, **params)

    def vjp(
        self, cotangent: Tensor, wanted: Any, out: Tensor, x: Tensor, update: Tensor, *starts: Tensor, **params: Any
    ) -> Any:
        return [
            self(cotangent, zeros_for(update), *starts, **params) if wanted[0] else None,
            dynamic_slice_op(cotangent, *starts, **params) if wanted[1] else None,
        ]

    def batch(
        self, batched: Sequence[bool], x: Tensor, update: Tensor, *starts: Tensor, axes: Shape, sizes: Sizes
    ) -> Tensor:
        if not any(batched[2:]):
            return self(*batch_all(batched[:2], [x, update]), *starts, axes=shifted(axes), sizes=sizes)
        x, update, *lanes = batch_all(batched, [x, update, *starts])
        indices, order = _window_indices(x.shape[1:], lanes, axes, sizes)
        return scatter_op(
            x, transposed(update, order), *indices, axes=shifted(axes), batch=1, mode="clip", combine="set"
        )


slice_op = _Slice(movement.slice_op)
pad_op = _Pad(movement.pad_op)
dynamic_slice_op = _DynamicSlice(indexing.dynamic_slice_op)
update_op = _DynamicUpdateSlice(indexing.dynamic_update_slice_op)


def _window_indices(shape: Shape, starts: Sequence[Tensor], axes: Shape, sizes: Sizes) -> tuple[list[Tensor], Shape]:
    """The indices that gather each lane's window, and the order of the window's axes in what they gather."""
    grid = starts[0].shape + tuple(size for size in sizes if size is not None)
    indices, position = [], 0
    for start, axis, size in zip(starts, axes, sizes):
        start = minimum_op(maximum_op(cast(start, dtypes.int64.strong), 0), shape[axis] - (1 if size is None else size))
        index = broadcast(reshaped(start, grid[:1] + (1,) * (len(grid) - 1)), grid)
        position += size is not None
        indices.append(index if size is None else index + iota(grid, dtypes.int64, position))
    dropped = [axis for axis, size in zip(axes, sizes) if size is None]
    kept = other_axes(len(shape), dropped)
    gathered = [axis for axis in axes if axis not in dropped] + [axis for axis in kept if axis not in axes]
    return indices, (0, *(kept.index(axis) + 1 for axis in gathered))


@for_any_lengths
def slice_along(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """`x[start:stop]` along one axis, for bounds in range."""
    return x if stop - start == x.shape[axis] else dynamic_slice_op(x, start, axes=(axis,), sizes=(stop - start,))


def spread(x: Tensor, shape: Shape, starts: Shape, steps: Shape) -> Tensor:
    """Zeros of `shape`, with `x` at a strided slice of them."""
    spans = map(span_of, x.shape, steps)
    high = tuple(whole - start - span for whole, start, span in zip(shape, starts, spans))
    return pad_op(x, low=starts, high=high, interior=tuple(step - 1 for step in steps))


def _starts(name: str, x: Tensor, start_indices: Any, sizes: Shape, mode: str | None) -> list[Tensor]:
    starts = [as_tensor(start, name) for start in start_indices]
    if len(starts) != x.ndim or len(sizes) != x.ndim or any(size > n for size, n in zip(sizes, x.shape)):
        raise ShapeError(
            f"[{name}] A window of shape {sizes} with {len(starts)} start indices does not fit shape {x.shape}. "
            "Give a start and a size for each axis."
        )
    if any(start.ndim or start.dtype.kind not in "iu" for start in starts):
        raise DTypeError(f"[{name}] Each start index must be an integer or a 0-d integer tensor.")
    if mode not in (None, "clip"):
        raise ArgumentError(f'[{name}] mode must be None or "clip", not {mode!r}.')
    with as_library():
        if mode is None:
            starts = [checked(start, _fits_rule(name, size, n)) for start, size, n in zip(starts, sizes, x.shape)]
        return [_counted_from_start(given, start, n) for given, start, n in zip(start_indices, starts, x.shape)]


def _fits_rule(name: str, size: int, length: int) -> Requirement:
    problem = f"A window of {size} that starts at {{}} does not fit an axis of length {length}"
    fix = 'Correct the start, or move the window into range with mode="clip".'
    return Requirement(name, "IndexingError", problem, fix, ((0, length - size), (-length, -size)))


def _counted_from_start(given: Any, start: Tensor, length: int) -> Any:
    if isinstance(given, int):
        return given + length if given < 0 else given
    if start.dtype.kind == "u":
        return start
    start = start if start._value.type.dtype.bits >= 32 else cast(start, dtypes.int32.strong)
    return where_op(start < 0, start + length, start)


def dynamic_slice(operand: Any, start_indices: Any, slice_sizes: Any, *, mode: str | None = None) -> Tensor:
    """A window of fixed size at offsets that may be traced. A negative offset counts from the end.

    A window that does not fit raises, unless `mode="clip"` moves it into range.
    """
    x, sizes = as_tensor(operand, "dynamic_slice"), to_shape("dynamic_slice", slice_sizes)
    starts = _starts("dynamic_slice", x, list(start_indices), sizes, mode)
    return dynamic_slice_op(x, *starts, axes=tuple(range(x.ndim)), sizes=sizes)


def dynamic_update_slice(operand: Any, update: Any, start_indices: Any, *, mode: str | None = None) -> Tensor:
    """`operand` with `update` written at offsets that may be traced, as in `dynamic_slice`."""
    x, new = (as_tensor(y, "dynamic_update_slice") for y in (operand, update))
    if x.dtype is not dtypes.float0:
        x, new = promoted("dynamic_update_slice", x, new)
    starts = _starts("dynamic_update_slice", x, list(start_indices), new.shape, mode)
    return update_op(x, new, *starts, axes=tuple(range(x.ndim)), sizes=new.shape)
