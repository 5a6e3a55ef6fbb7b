"""Reads a NumPy-style index into a window, strides, flips and integer tensors."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import Shape
from xtensor._core.lengths import Length, for_any_lengths, larger, smaller, varies
from xtensor._core.operands import ForeignArray, as_tensor, host_array
from xtensor._core.tensor import Tensor, read
from xtensor._core.values import Constant
from xtensor._ops.base import MAX_RANK, broadcast_shapes_of
from xtensor._ops.creation import asarray, holds_tensors
from xtensor._ops.masks import coordinates, flat_positions, known_count
from xtensor._ops.windows import count_between, span_of
from xtensor.errors import ConcretizationError, IndexingError, ShapeError

_INTEGERS = (int, Length)
_MASK_FIX = "Use xt.where(mask, x, fill), which keeps the shape, or index with xt.nonzero(mask, size=n)"


class IndexPlan:
    """An index, applied in three steps.

    1. A dense window: `starts` and `sizes` along `axes`, where an integer drops its axis.
    2. `steps` and `flipped` on the window's axes, and then a reshape to `view`, which adds the new axes.
    3. The tensors in `arrays`, which broadcast to `block`, index `array_axes` of the view. NumPy puts the block
       at `block_position` of the result.
    """

    __slots__ = (
        "array_axes",
        "arrays",
        "axes",
        "block",
        "block_position",
        "flipped",
        "sizes",
        "starts",
        "steps",
        "view",
    )

    def __init__(self, shape: Shape, index: Any, mode: str | None = None) -> None:
        self.axes: list[int] = []
        self.starts: list[int] = []
        self.sizes: list[int | None] = []
        self.steps: list[int] = []
        self.flipped: list[int] = []
        self.view: list[int] = []
        self.arrays: list[Any] = []
        self.array_axes: list[int] = []
        self.block: Shape = ()
        self.block_position = 0

        items = _spelled_out(shape, index if type(index) is tuple else (index,))
        axis = 0
        advanced: list[tuple[int, int]] = []  # NumPy counts integers too, when it places the block
        for position, item in enumerate(items):
            if type(item) in _INTEGERS and mode == "fill" and not -shape[axis] <= item < shape[axis]:
                item = np.asarray(shape[axis])
            if item is None:
                self.view.append(1)
            elif type(item) is slice:
                self._add_slice(axis, shape[axis], item)
                axis += 1
            elif type(item) in _INTEGERS:
                advanced.append((position, len(self.view)))
                self.axes.append(axis)
                self.starts.append(_in_range(item, axis, shape[axis], mode == "clip"))
                self.sizes.append(None)
                axis += 1
            elif item is not Ellipsis:
                advanced.append((position, len(self.view)))
                self.array_axes.append(len(self.view))
                if type(item) is bool:  # a new axis, of which it takes all or nothing
                    self.view.append(1)
                    self.arrays.append(np.zeros(int(item), np.int32))
                else:
                    self.arrays.append(item)
                    self.view.append(shape[axis])
                    self.steps.append(1)
                    axis += 1
        if self.arrays:
            self._finish_arrays(mode)
            if advanced[-1][0] - advanced[0][0] == len(advanced) - 1:
                self.block_position = advanced[0][1]
        if (len(self.gathered) if self.arrays else len(self.view)) > MAX_RANK:
            raise IndexingError(f"[index] The result would be past the limit of {MAX_RANK} axes. Add fewer.")

    @for_any_lengths
    def _add_slice(self, axis: int, length: int, item: slice) -> None:
        try:
            first, stop, step = _slice_bounds(item, length)
        except ConcretizationError:
            raise
        except (TypeError, ValueError):
            raise IndexingError(f"[index] A slice takes integers, and a step other than 0, but got {item}.") from None
        count = count_between(first, stop, step)
        span = span_of(count, abs(step))
        start = 0 if count == 0 else first if step > 0 else first + 1 - span
        has_order = count not in (0, 1)
        if span != length:
            self.axes.append(axis)
            self.starts.append(start)
            self.sizes.append(span)
        if step < 0 and has_order:
            self.flipped.append(len(self.steps))
        self.steps.append(abs(step) if has_order else 1)
        self.view.append(count)

    def _finish_arrays(self, mode: str | None) -> None:
        try:
            self.block = broadcast_shapes_of("index", [array.shape for array in self.arrays])
        except ShapeError as error:
            raise IndexingError(error.args[0]) from None
        for axis, array in zip(self.array_axes, self.arrays):
            if isinstance(array, np.ndarray) and 0 not in self.block:
                check_range(array, self.view[axis], mode)
        self.arrays = [as_tensor(array, "index") for array in self.arrays]

    @property
    def gathered(self) -> Shape:
        """The result's shape with the block first."""
        return self.block + tuple([n for axis, n in enumerate(self.view) if axis not in self.array_axes])

    @property
    def order(self) -> list[int]:
        """The permutation from `gathered` to the result."""
        count, before = len(self.block), self.block_position
        return [*range(count, count + before), *range(count), *range(count + before, len(self.gathered))]


def _slice_bounds(item: slice, length: int) -> tuple[int, int, int]:
    """`item.indices(length)`, for lengths that may vary."""
    if not (varies(length) or varies(item.start) or varies(item.stop)):
        return item.indices(length)
    step = slice(None, None, item.step).indices(0)[2]
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)

    def inside(bound: Any, default: int) -> int:
        if bound is None:
            return default
        position = bound if varies(bound) else operator.index(bound)
        return larger(lowest, position + length) if position < 0 else smaller(highest, position)

    if step > 0:
        return inside(item.start, lowest), inside(item.stop, highest), step
    return inside(item.start, highest), inside(item.stop, lowest), step


def _in_range(index: int, axis: int | None, length: int, clip: bool) -> int:
    wrapped = index + length if index < 0 else index
    if clip and length:
        return smaller(larger(wrapped, 0), length - 1)
    if not 0 <= wrapped < length:
        which = "an axis" if axis is None else f"axis {axis}"
        raise IndexingError(f"[index] Index {index} is out of range for {which} of length {length}.")
    return wrapped


def check_range(indices: np.ndarray, length: int, mode: str | None) -> None:
    """Indices on the host count as literals."""
    for bound in (indices.min(), indices.max()) if mode != "fill" else ():
        _in_range(int(bound), None, length, mode == "clip")


def _from_sequence(items: Any) -> Tensor | np.ndarray:
    if holds_tensors(items):
        return asarray(items)
    try:
        array = np.asarray(items)
    except ValueError:
        raise IndexingError("[index] The nested sequences of an index differ in length.") from None
    return array if array.size else array.astype(np.int32)


def index_item(item: Any) -> Any:
    """One part of an index as None, Ellipsis, a slice, an int, a bool, an array or a tensor."""
    if item is None or item is Ellipsis or type(item) in (slice, bool, *_INTEGERS):
        return item
    if isinstance(item, list | tuple | range):
        item = _from_sequence(item)
    elif not isinstance(item, Tensor) and isinstance(item, ForeignArray):
        item = host_array(item)
    if isinstance(item, Tensor) and isinstance(item._value, Constant) and item.dtype is not dtypes.float0:
        item = read("index", item._value)
    if isinstance(item, Tensor | np.ndarray | np.generic):
        if item.dtype.kind not in "biu":
            raise IndexingError(f"[index] An index must hold integers or bools, not {item.dtype}. Use xt.astype.")
        return item if isinstance(item, Tensor) or item.ndim else item.item()
    if hasattr(item, "__index__"):
        return item.__index__()
    raise IndexingError(f"[index] An index is an int, a slice, None, ..., or integers or bools; not {item!r}.")


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype.kind == "b"


def _spelled_out(shape: Shape, index: tuple[Any, ...]) -> list[Any]:
    """The index with one item for every axis. An Ellipsis stays, since even an empty one separates arrays."""
    items = [index_item(item) for item in index]
    used = ellipses = 0
    masks = False
    for item in items:
        if item is Ellipsis:
            ellipses += 1
        elif type(item) in (slice, *_INTEGERS):
            used += 1
        elif is_mask(item):
            used += item.ndim
            masks = True
        elif item is not None and type(item) is not bool:
            used += 1
    if ellipses > 1:
        raise IndexingError("[index] An index can have only one `...`.")
    if used > len(shape):
        raise IndexingError(f"[index] There are {used} indices for a tensor of shape {shape}.")
    rest = [slice(None)] * (len(shape) - used)
    if ellipses:
        after = next(n for n, item in enumerate(items) if item is Ellipsis) + 1
        items[after:after] = rest
    else:
        items += rest
    return _without_masks(shape, items) if masks else items


def _without_masks(shape: Shape, items: list[Any]) -> list[Any]:
    spelled, axis = [], 0
    for item in items:
        if not is_mask(item):
            spelled.append(item)
            axis += not (item is None or item is Ellipsis or type(item) is bool)
            continue
        covered = shape[axis : axis + item.ndim]
        if any(n not in (0, m) for n, m in zip(item.shape, covered)):
            raise IndexingError(f"[index] A mask of shape {item.shape} does not match the axes {covered} it covers.")
        if isinstance(item, np.ndarray):
            spelled += np.nonzero(item)
        elif item.ndim:
            spelled += coordinates(flat_positions("index", item, _MASK_FIX), item.shape)
        else:
            spelled.append(bool(known_count("index", item, _MASK_FIX)))
        axis += item.ndim
    return spelled
