"""Changing the shape of tensors, and joining them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.expand import movement
from lowering.ir.promotion import Promotion
from xtensor._core.lengths import for_any_lengths
from xtensor._core.op import Op, Typing
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor, wrap
from xtensor._ops.base import (
    AlongAxes,
    broadcast_shapes_of,
    moved,
    other_axes,
    promoted_element,
    reduced_shape,
    to_axes,
    to_axis,
    to_integers,
    to_shape,
    with_length,
)
from xtensor._ops.devices import apart_from, copy_op
from xtensor._ops.primitives import Rearrangement, batch_all, broadcast, reshape_op, reshaped, transposed, zeros_for
from xtensor._ops.promote import promoted, settled
from xtensor._ops.windows import slice_along
from xtensor.errors import ArgumentError, ShapeError

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip", "matrix_transpose",
    "moveaxis", "ndim", "permute_dims", "ravel", "reshape", "shape", "squeeze", "stack", "swapaxes", "transpose",
    "unstack",
]  # fmt: skip


class _Flip(Rearrangement, AlongAxes):
    def infer(self, promotion: Promotion, x: TensorType, axes: Shape) -> Typing:
        return moved(promotion, x, x.shape)

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, axes: Shape) -> Any:
        return [self(cotangent, axes=axes)]


class _Concat(Op):
    def infer(self, promotion: Promotion, *parts: TensorType, axis: int) -> Typing:
        first = parts[0].shape
        others = other_axes(len(first), (axis,))
        for part in parts:
            has_same_rank = part.ndim == len(first)
            if not has_same_rank or any(first[n] != part.shape[n] for n in others):
                raise ShapeError(
                    f"[concat] Shapes {first} and {part.shape} cannot be joined along axis {axis}. "
                    "Every other axis must have the same length."
                )
        shape = with_length(first, axis, sum(part.shape[axis] for part in parts))
        if all(part.dtype is dtypes.float0 for part in parts):
            return Typing([parts[0].with_shape(shape)])
        element = promoted_element(self.name, promotion, parts)
        return Typing([tensor_type(shape, element)], element.dtype, (True,) * len(parts))

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, *parts: Tensor, axis: int) -> Tensor:
        return self(*[zeros_for(x) if t is None else t for t, x in zip(tangents, parts)], axis=axis)

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, *parts: Tensor, axis: int) -> Any:
        bounds = itertools.pairwise(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        return [slice_along(cotangent, axis, *bound) if want else None for want, bound in zip(wanted, bounds)]

    def batch(self, batched: Sequence[bool], *parts: Tensor, axis: int) -> Tensor:
        return self(*batch_all(batched, parts), axis=axis + 1)


flip_op = _Flip(movement.flip_op)
concat_op = _Concat(movement.concat_op)


def operand(x: Any, name: str) -> Tensor:
    """A new handle, so that a function with nothing to do does not return its argument."""
    return wrap(settled(as_tensor(x, name))._value)


def shape(x: Any, /) -> Shape:
    """The shape of a tensor, an array, a scalar or a nested sequence."""
    return x.shape if isinstance(x, Tensor) else tuple(np.shape(x))


def ndim(x: Any, /) -> int:
    """The number of axes of a tensor, an array, a scalar or a nested sequence."""
    return len(shape(x))


@for_any_lengths
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order, in a new shape. One length may be -1.

    >>> xt.reshape(xt.arange(4), (2, -1)).tolist()
    [[0, 1], [2, 3]]
    """
    x = operand(x, "reshape")
    lengths = asked = to_integers("reshape", "Each length of a shape", shape)
    if lengths.count(-1) == 1 and (known := -math.prod(lengths)) > 0:
        lengths = tuple([x.size // known if n == -1 else n for n in lengths])
    surplus = math.prod(lengths) - x.size  # for lengths that vary, the test of this guards the trace
    if any(n < 0 for n in lengths) or surplus:
        raise ShapeError(
            f"[reshape] Shape {x.shape} has {x.size} elements, which do not fill {asked}. "
            "The lengths must multiply to that; one of them may be -1."
        )
    if lengths == x.shape:
        return copy_op(x) if copy else x
    return reshape_op(x, shape=to_shape("reshape", lengths))


def ravel(x: Any, /) -> Tensor:
    """The elements in row-major order, on one axis."""
    x = operand(x, "ravel")
    return reshaped(x, (x.size,))


def flatten(x: Tensor, /) -> Tensor:
    """Like `ravel`, but always with memory of its own."""
    return apart_from(ravel(x), x)


def along_axis(name: str, x: Any, axis: int | None) -> tuple[Tensor, int]:
    """The operand and axis of a function that flattens its operand when it is given no axis."""
    x = operand(x, name)
    return (reshaped(x, (x.size,)), 0) if axis is None else (x, to_axis(name, axis, x.ndim))


def permute_dims(x: Any, /, axes: Any) -> Tensor:
    """Reorders the axes: axis `i` of the result is axis `axes[i]` of `x`."""
    x = operand(x, "permute_dims")
    order = to_axes("permute_dims", axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"[permute_dims] {axes} must name each axis of shape {x.shape} once.")
    return transposed(x, order)


def transpose(x: Any, /, axes: Any = None) -> Tensor:
    """`permute_dims`, reversing the axes by default."""
    return permute_dims(x, range(ndim(x))[::-1] if axes is None else axes)


def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """Exchanges two axes."""
    x = operand(x, "swapaxes")
    order = list(range(x.ndim))
    first, second = to_axis("swapaxes", axis1, x.ndim), to_axis("swapaxes", axis2, x.ndim)
    order[first], order[second] = second, first
    return transposed(x, order)


def matrix_transpose(x: Any, /) -> Tensor:
    """Exchanges the last two axes."""
    if ndim(x) < 2:
        raise ShapeError(f"[matrix_transpose] This needs at least two axes, but the shape is {shape(x)}.")
    return swapaxes(x, -1, -2)


def moveaxis(x: Any, source: Any, destination: Any, /) -> Tensor:
    """Moves axes to new positions, keeping the order of the rest."""
    x = operand(x, "moveaxis")
    sources, destinations = to_axes("moveaxis", source, x.ndim), to_axes("moveaxis", destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"[moveaxis] {source} and {destination} must name as many axes as each other.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources)):
        order.insert(to, axis)
    return transposed(x, order)


def expand_dims(x: Any, /, axis: Any = 0) -> Tensor:
    """Inserts axes of length one, at these positions of the result."""
    x = operand(x, "expand_dims")
    rank = x.ndim + len(to_integers("expand_dims", "axis", axis))
    new, lengths = to_axes("expand_dims", axis, rank), iter(x.shape)
    return reshaped(x, to_shape("expand_dims", [1 if n in new else next(lengths) for n in range(rank)]))


def squeeze(x: Any, /, axis: Any = None) -> Tensor:
    """Removes axes of length one: those named, or all of them."""
    x = operand(x, "squeeze")
    axes = [n for n, length in enumerate(x.shape) if length == 1] if axis is None else to_axes("squeeze", axis, x.ndim)
    if any(x.shape[n] != 1 for n in axes):
        raise ShapeError(f"[squeeze] Axis {axis} of shape {x.shape} does not have length one.")
    return reshaped(x, reduced_shape(x.shape, axes))


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """Repeats `x` to fill `shape`."""
    return broadcast(operand(x, "broadcast_to"), to_shape("broadcast_to", shape))


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that an elementwise op on these shapes has."""
    return broadcast_shapes_of("broadcast_shapes", [to_shape("broadcast_shapes", one) for one in shapes])


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """The tensors, each broadcast to their common shape."""
    tensors = [operand(x, "broadcast_arrays") for x in arrays]
    common = broadcast_shapes_of("broadcast_arrays", [x.shape for x in tensors])
    return tuple([broadcast(x, common) for x in tensors])


def flip(x: Any, /, axis: Any = None) -> Tensor:
    """Reverses the order of elements along axes, all of them by default."""
    x = operand(x, "flip")
    axes = tuple(sorted(to_axes("flip", axis, x.ndim)))
    return flip_op(x, axes=axes) if axes else x


def parts_of(name: str, arrays: Any) -> list[Tensor]:
    if not isinstance(arrays, Sequence | Tensor | np.ndarray) or len(arrays) == 0:
        raise ArgumentError(f"[{name}] Pass a list or tuple of at least one tensor.")
    return [as_tensor(x, name) for x in arrays]


def concat(arrays: Any, /, axis: int | None = 0) -> Tensor:
    """Joins tensors along an existing axis. With `axis=None` they are flattened first.

    >>> xt.concat([xt.arange(2), xt.arange(1)]).tolist()
    [0, 1, 0]
    """
    parts = parts_of("concat", arrays)
    if axis is None:
        parts, axis = [ravel(x) for x in parts], 0
    return concat_op(*parts, axis=to_axis("concat", axis, parts[0].ndim))


def stack(arrays: Any, /, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis.

    >>> xt.stack([xt.arange(2), xt.arange(2)], axis=1).tolist()
    [[0, 0], [1, 1]]
    """
    parts = parts_of("stack", arrays)
    shapes = list(dict.fromkeys(x.shape for x in parts))
    if len(shapes) > 1:
        raise ShapeError(f"[stack] Every tensor must have the same shape, but got {shapes[0]} and {shapes[1]}.")
    axis = to_axis("stack", axis, parts[0].ndim + 1)
    if any(x._value.type.scalar for x in parts):
        parts = promoted("stack", *parts)  # a scalar is rounded to the joint dtype, not to the default first
    return concat_op(*[expand_dims(x, axis) for x in parts], axis=axis)


def unstack(x: Any, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis."""
    x = operand(x, "unstack")
    axis = to_axis("unstack", axis, x.ndim)
    return tuple([index_along(x, axis, n) for n in range(x.shape[axis])])


def index_along(x: Tensor, axis: int, index: int | slice) -> Tensor:
    return x[(slice(None),) * axis + (index,)]
