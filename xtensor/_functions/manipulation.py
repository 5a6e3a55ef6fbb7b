"""Splitting, repeating, rolling and padding."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import Shape
from xtensor._core.context import as_library
from xtensor._core.lengths import for_any_lengths, smaller
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import keeps_integers
from xtensor._ops.base import to_axis, to_integer, to_integers, to_length, to_shape, with_length
from xtensor._ops.creation import asarray, filled_with
from xtensor._ops.cumulative import cumulative_sum_op
from xtensor._ops.indexing import take
from xtensor._ops.masks import known_count
from xtensor._ops.primitives import broadcast, cast, reshaped, where_op
from xtensor._ops.promote import promoted
from xtensor._ops.ranges import iota
from xtensor._ops.shapes import along_axis, concat, concat_op, index_along, operand
from xtensor._ops.sorting import searchsorted
from xtensor._ops.windows import pad_op, slice_along
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["array_split", "diff", "pad", "repeat", "roll", "split", "tile"]

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _is_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple | range) or getattr(x, "ndim", 0) > 0


def _split(name: str, x: Any, sections: Any, axis: int, evenly: bool) -> list[Tensor]:
    x = operand(x, name)
    axis = to_axis(name, axis, x.ndim)
    length = x.shape[axis]
    if _is_sequence(sections):
        bounds = [0, *to_integers(name, "Each split point", sections), length]
    else:
        count = to_integer(name, "The number of sections", sections)
        if count < 1 or (evenly and length % count):
            fix = "Use xt.array_split for unequal parts" if count > 0 else "Ask for at least one"
            raise ShapeError(f"[{name}] An axis of length {length} does not split into {count} equal parts. {fix}.")
        size, longer = divmod(length, count)
        bounds = [n * size + min(n, longer) for n in range(count + 1)]
    return [index_along(x, axis, slice(*bound)) for bound in itertools.pairwise(bounds)]


def split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cuts an axis into a number of equal parts, or before each of a sequence of positions."""
    return _split("split", x, indices_or_sections, axis, evenly=True)


def array_split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Like `split`, but if the parts cannot be equal the first ones are longer by one."""
    return _split("array_split", x, indices_or_sections, axis, evenly=False)


def tile(x: Any, repetitions: Any, /) -> Tensor:
    """Repeats the whole tensor along each axis. The shorter of its shape and `repetitions` gains leading ones."""
    x, counts = operand(x, "tile"), to_shape("tile", repetitions)
    counts, shape = (1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape
    to_shape("tile", [count * n for count, n in zip(counts, shape)])
    return _tiled(reshaped(x, shape), counts=counts)


@fused("counts")
@for_any_lengths
def _tiled(x: Tensor, counts: Shape) -> Tensor:
    for axis, count in enumerate(counts):
        x = x if count == 1 else _copies(x, axis, axis, count)
    return x


def _copies(x: Tensor, axis: int, position: int, count: int) -> Tensor:
    """Broadcasts along a new axis at `position`, just before or after `axis`, and merges the two."""
    before, after = x.shape[:position], x.shape[position:]
    copies = broadcast(reshaped(x, (*before, 1, *after)), (*before, count, *after))
    return reshaped(copies, with_length(x.shape, axis, x.shape[axis] * count))


def repeat(x: Any, repeats: Any, /, axis: int | None = None, *, total_repeat_length: int | None = None) -> Tensor:
    """Repeats each element along an axis, or of the flattened tensor. `repeats` is one count, or one for each.

    Traced counts need `total_repeat_length`. The result is cut to that length, or filled with the last element.
    """
    x, axis = along_axis("repeat", x, axis)
    length = x.shape[axis]
    repeats = to_integers("repeat", "Each count", repeats) if isinstance(repeats, list | tuple) else repeats
    counts = repeats if isinstance(repeats, Tensor) else np.asarray(repeats)
    if counts.dtype.kind not in "biu" and counts.size:
        raise DTypeError(f"[repeat] The counts must be integers of at most 64 bits, not {counts.dtype}.")
    if counts.shape not in ((), (1,), (length,)):
        raise ShapeError(f"[repeat] Give one count, or one for each of {length} elements; not shape {counts.shape}.")
    with as_library():
        if total_repeat_length is None:
            total_repeat_length = _total(counts, length)
            if counts.size == 1 and length:
                to_shape("repeat", with_length(x.shape, axis, total_repeat_length))
                return _copies(x, axis, axis + 1, total_repeat_length // length)
        total = to_length("repeat", "total_repeat_length", total_repeat_length)
        if total and not length:
            raise ShapeError(f"[repeat] An empty axis has no element to fill a length of {total} with.")
        return _repeated(x, asarray(counts, dtypes.int64), axis=axis, total=total)


def _total(counts: Tensor | np.ndarray, length: int) -> int:
    fix = "Pass total_repeat_length=, or counts that are Python or NumPy integers"
    if isinstance(counts, Tensor):
        total, negative = (known_count("repeat", n.sum(dtype=dtypes.int64), fix) for n in (counts, counts < 0))
    else:
        total, negative = sum(counts.ravel().tolist()), int((counts < 0).any())
    if negative:
        raise ArgumentError("[repeat] A count is negative. Each must be zero or more.")
    return total * length if counts.size == 1 else total


@fused("axis", "total")
def _repeated(x: Tensor, counts: Tensor, axis: int, total: int) -> Tensor:
    ends = cumulative_sum_op(broadcast(counts, (x.shape[axis],)), axis=0)
    return take(x, searchsorted(ends, iota((total,), dtypes.int64), side="right"), axis, mode="clip")


def roll(x: Any, /, shift: Any, axis: Any = None) -> Tensor:
    """Shifts elements along axes, and brings those that fall off round to the front. A shift may be traced."""
    x = operand(x, "roll")
    if axis is None:
        return reshaped(roll(reshaped(x, (x.size,)), shift, 0), x.shape)
    axes = [to_axis("roll", one, x.ndim) for one in to_integers("roll", "axis", axis)]
    shifts = list(shift) if _is_sequence(shift) else [shift]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"[roll] There are {len(shifts)} shifts for {len(axes)} axes. Give one, or one for each.")
    for one, amount in zip(axes * len(shifts) if len(axes) == 1 else axes, itertools.cycle(shifts)):
        if not isinstance(amount, Tensor):
            amount = to_integer("roll", "shift", amount)
        elif amount.ndim or amount.dtype.kind not in "iu":
            raise DTypeError(f"[roll] A shift must be an integer, not a {amount._value.type} tensor.")
        x = _rolled(x, one, amount) if x.size else x
    return x


def _rolled(x: Tensor, axis: int, shift: int | Tensor) -> Tensor:
    length = x.shape[axis]
    with as_library():
        if isinstance(shift, Tensor):
            shift = shift if shift.dtype is dtypes.uint64 else cast(shift, dtypes.int64.strong)
            return take(x, iota((length,), dtypes.int64) - cast(shift % length, dtypes.int64.strong), axis)
        cut = -shift % length
        return concat_op(slice_along(x, axis, cut, length), slice_along(x, axis, 0, cut), axis=axis) if cut else x


def _pairs_by_axis(what: str, given: Any, ndim: int) -> list[list[Any]]:
    """NumPy's forms: one value, a (before, after) pair, or a pair for each axis."""

    def entries(value: Any, count: int) -> list[Any]:
        items = list(value) if _is_sequence(value) else [value]
        if len(items) not in (1, count):
            raise ShapeError(f"[pad] {what} must be one value, a (before, after) pair, or {ndim} pairs; not {given}.")
        return items * count if len(items) == 1 else items

    rows = entries(given, ndim) if _is_sequence(given) and all(map(_is_sequence, given)) else [given] * ndim
    return [entries(row, 2) for row in rows]


def pad(x: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Extends each axis at both ends, as `np.pad` does. `pad_width` and `constant_values` are one value, a
    (before, after) pair, or a pair for each axis. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap"."""
    x = operand(x, "pad")
    if mode not in _PAD_MODES:
        raise ArgumentError(f"[pad] There is no mode {mode!r}. The modes are {', '.join(map(repr, _PAD_MODES))}.")
    widths = tuple([to_integers("pad", "Each width", pair) for pair in _pairs_by_axis("pad_width", pad_width, x.ndim)])
    if any(width < 0 for pair in widths for width in pair):
        raise ShapeError(f"[pad] A width is negative in {pad_width}. To remove elements, slice.")
    to_shape("pad", [n + sum(pair) for n, pair in zip(x.shape, widths)])
    if mode != "constant":
        if any(n == 0 and any(pair) for n, pair in zip(x.shape, widths)):
            raise ShapeError(f'[pad] An empty axis of shape {x.shape} has nothing to copy. Use mode="constant".')
        return _padded_with_copies(x, widths=widths, mode=mode)
    if type(constant_values) is int and constant_values == 0:
        low, high = (tuple([pair[side] for pair in widths]) for side in (0, 1))
        return pad_op(x, low=low, high=high, interior=(0,) * x.ndim) if x.ndim else x
    element, pairs = x._value.type.element, _pairs_by_axis("constant_values", constant_values, x.ndim)
    fills = [[cast(filled_with("pad", (), fill, x.dtype, None), element) for fill in pair] for pair in pairs]
    return _padded_with_constants(x, fills, widths=widths)


@fused("widths")
def _padded_with_constants(x: Tensor, fills: list[list[Tensor]], widths: tuple[Shape, ...]) -> Tensor:
    for axis, sides in enumerate(zip(fills, widths)):
        before, after = (broadcast(fill, with_length(x.shape, axis, n)) for fill, n in zip(*sides))
        x = concat_op(before, x, after, axis=axis)
    return x


@fused("widths", "mode")
def _padded_with_copies(x: Tensor, widths: tuple[Shape, ...], mode: str) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        length = x.shape[axis]
        if before or after:
            sides = [iota((before,), dtypes.int64) - before, iota((after,), dtypes.int64) + length]
            first, last = (take(x, _source(outside, length, mode), axis, mode="clip") for outside in sides)
            x = concat_op(first, x, last, axis=axis)
    return x


def _source(position: Tensor, length: int, mode: str) -> Tensor:
    """The element that a position outside an axis copies."""
    if mode == "edge" or length == 1:
        return position.clip(0, length - 1)
    if mode == "wrap":
        return position % length
    repeats_edge = mode == "symmetric"
    period = 2 * (length - 1 + repeats_edge)
    position = position % period
    return where_op(position < length, position, period - repeats_edge - position)


@keeps_integers("x", "prepend", "append", lift="")
def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The `n`th differences of neighbours along an axis, after joining `prepend` and `append` to it."""
    x, n = operand(x, "diff"), to_integer("diff", "n", n)
    axis = to_axis("diff", axis, x.ndim)
    if n < 0:
        raise ArgumentError(f"[diff] n must be zero or more, not {n}.")
    if n and (prepend is not None or append is not None):
        parts = promoted("diff", *[part for part in (prepend, x, append) if part is not None])
        edge = with_length(x.shape, axis, 1)
        x = concat([part if part.ndim else broadcast(part, edge) for part in parts], axis)
    return _differences(x, n=smaller(n, x.shape[axis]), axis=axis)


@fused("n", "axis")
def _differences(x: Tensor, n: int, axis: int) -> Tensor:
    for _ in range(n):
        later, earlier = slice_along(x, axis, 1, x.shape[axis]), slice_along(x, axis, 0, x.shape[axis] - 1)
        x = later != earlier if x.dtype is dtypes.bool_ else later - earlier
    return x
