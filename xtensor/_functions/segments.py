"""Sums by segment, and scans with any associative function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import xtensor as xt
from lowering.dtypes import int64
from lowering.ir.checks import Requirement
from xtensor import tree
from xtensor._core.context import as_library
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.base import to_axis, to_shape
from xtensor._ops.checks import checked
from xtensor._ops.masks import known_count
from xtensor._ops.primitives import cast
from xtensor._ops.shapes import index_along, operand
from xtensor._transforms.flat import require_callable
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["associative_scan", "segment_sum"]


def segment_sum(data: Any, segment_ids: Any, num_segments: int | None = None, *, mode: str | None = None) -> Tensor:
    """Row `i` is the sum of the rows of `data` whose id is `i`. Under `jit`, pass `num_segments`.

    An id that is negative or too large raises, unless `mode="drop"` leaves its row out.
    """
    name = "segment_sum"
    data, ids = operand(data, name), operand(segment_ids, name)
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"[{name}] segment_ids must be integers, not {ids.dtype}. Cast them with xt.astype.")
    if ids.shape != data.shape[: ids.ndim]:
        raise ShapeError(f"[{name}] segment_ids has shape {ids.shape}, which must start that of data, {data.shape}.")
    if mode not in (None, "drop"):
        raise ArgumentError(f'[{name}] mode is None or "drop", not {mode!r}.')
    if num_segments is None:
        num_segments = max(known_count(name, ids.max(), "Pass num_segments=") + 1, 0) if ids.size else 0
    (count,) = to_shape(name, num_segments)
    if mode is None:
        problem, fix = f"There is no segment {{}} among {count}", 'Correct it, or pass mode="drop".'
        ids = checked(ids, Requirement(name, "IndexingError", problem, fix, ((0, count - 1),)))
    with as_library():
        terms = cast(data, data.sum().dtype.strong) if data.dtype.kind == "b" else data
        rows = xt.where((ids < 0) | (ids >= count), count, cast(ids, int64.strong))
        return xt.zeros_like(terms, shape=(count, *data.shape[ids.ndim :])).at[rows].add(terms, mode="drop")


def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """The running results of the associative `fn` along an axis of a pytree, in a logarithmic number of steps.

    `fn` combines two such trees elementwise along that axis.

    >>> xt.associative_scan(xt.add, xt.arange(4)).tolist()
    [0, 1, 3, 6]
    """
    name = "associative_scan"
    require_callable(name, fn)
    leaves, structure = tree.flatten(elems)
    leaves = [as_tensor(x, name) for x in leaves]
    axes = [to_axis(name, axis, x.ndim) for x in leaves]
    if len({x.shape[n] for x, n in zip(leaves, axes)}) != 1:
        raise ShapeError(
            f"[{name}] The leaves must have one length on axis {axis}, but are {[x.shape for x in leaves]}."
        )

    def part(xs: list[Tensor], *bounds: int | None) -> list[Tensor]:
        return [index_along(x, n, slice(*bounds)) for x, n in zip(xs, axes)]

    def combined(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        found, given = tree.flatten(fn(structure.unflatten(first), structure.unflatten(second)))
        if given != structure or list(map(xt.shape, found)) != [x.shape for x in first]:
            raise ArgumentError(f"[{name}] fn must return the structure and shapes of each of its arguments.")
        return found

    def scanned(xs: list[Tensor], length: int) -> list[Tensor]:
        if length < 2:
            return xs
        odd = scanned(combined(part(xs, 0, -1, 2), part(xs, 1, None, 2)), length // 2)
        even = combined(part(odd, (length - 1) // 2), part(xs, 2, None, 2)) if length > 2 else part(odd, 0)
        return [_interleaved(*each) for each in zip(part(xs, 1), odd, even, axes)]

    step = -1 if reverse else 1
    results = scanned(part(leaves, None, None, step), leaves[0].shape[axes[0]])
    return structure.unflatten(part(results, None, None, step))


def _interleaved(first: Tensor, odd: Tensor, even: Tensor, axis: int) -> Tensor:
    first, odd, even = (xt.moveaxis(x, axis, 0) for x in (first, odd, even))
    pairs = xt.stack([odd[: len(even)], even], axis=1).reshape(2 * len(even), *odd.shape[1:])
    return xt.moveaxis(xt.concat([first, pairs, odd[len(even) :]]), 0, axis)
