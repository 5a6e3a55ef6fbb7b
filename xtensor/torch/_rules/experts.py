"""The grouped products of a mixture of experts, whose rows are sorted by expert, and the counts that size the groups.

A group's size is known only at run time. So a loop takes the rows in tiles of one fixed height, each within one group,
and runs as many times as the groups need.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._rules.operands import cast, widened, working_dtype
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule

_LOWEST_TILE = 8
_HIGHEST_TILE = 128


class _Tile(NamedTuple):
    group: Tensor
    first_row: Tensor
    inside: Tensor  # a column that says which of the tile's rows belong to the group

    def of(self, padded: Tensor) -> Tensor:
        """The tile's rows, with zeros in place of another group's."""
        rows = xt.dynamic_slice(padded, [self.first_row, 0], [self.inside.shape[0], padded.shape[1]], mode="clip")
        return xt.where(self.inside, rows, 0)


class _Tiles:
    """`ends` has the row where each group ends."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        half_a_group = rows // (2 * ends.shape[0])
        self.height = min(max(2 ** half_a_group.bit_length() // 2, _LOWEST_TILE), _HIGHEST_TILE)
        self._ends = xt.clip(cast(ends, xt.int32), 0, rows)
        self._starts = xt.pad(self._ends[:-1], (1, 0))
        counts = (xt.maximum(self._ends - self._starts, 0) + self.height - 1) // self.height
        self._tile_ends = xt.cumsum(counts, dtype=xt.int32)
        self._tile_starts = self._tile_ends - counts

    def padded(self, x: Tensor) -> Tensor:
        """With room for a last tile that reaches past the end."""
        return xt.pad(x, ((0, self.height), (0, 0)))

    def fold(self, visit: Callable[[_Tile, Tensor], Tensor], initial: Tensor) -> Tensor:
        def step(number: Tensor, carry: Tensor) -> Tensor:
            group = xt.sum(self._tile_ends <= number, dtype=xt.int32)
            start, end, first_tile = (
                x.at[group].get(mode="clip") for x in (self._starts, self._ends, self._tile_starts)
            )
            first_row = start + (number - first_tile) * self.height
            inside = first_row + xt.arange(self.height, dtype=xt.int32)[:, None] < end
            return visit(_Tile(group, first_row, inside), carry)

        return xt.fori_loop(xt.int32(0), self._tile_ends[-1], step, initial)


def _is_transposed(call: AtenCall, matrices: Tensor) -> bool:
    return call.transposes.untransposed(matrices)[1] == (0, 2, 1)


def _swapped(call: AtenCall, x: Tensor) -> Tensor:
    return call.transposes.permuted(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@rule("transformers::grouped_mm_fallback")
def _rows_by_their_matrices(call: AtenCall, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each row times its group's matrix. A row past the last group gives zeros."""
    tiles = _Tiles(ends, x.shape[0])
    padded = tiles.padded(x)
    is_transposed = _is_transposed(call, matrices)
    stored = _swapped(call, matrices) if is_transposed else matrices

    def write(tile: _Tile, result: Tensor) -> Tensor:
        matrix = xt.dynamic_slice(stored, [tile.group, 0, 0], [1, *stored.shape[1:]], mode="clip")[0]
        product = tile.of(padded) @ (matrix.T if is_transposed else matrix)
        return xt.dynamic_update_slice(result, xt.where(tile.inside, product, 0), [tile.first_row, 0], mode="clip")

    return tiles.fold(write, xt.zeros((padded.shape[0], matrices.shape[2]), x.dtype))[: x.shape[0]]


def _products_within_groups(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """For each group, `x.T @ y` over its own rows."""
    tiles = _Tiles(ends, x.shape[0])
    padded = tiles.padded(x), tiles.padded(y)
    dtype = working_dtype(x.dtype)
    shape = x.shape[1], y.shape[1]

    def add(tile: _Tile, totals: Tensor) -> Tensor:
        product = xt.matmul(tile.of(padded[0]).T, tile.of(padded[1]), preferred_element_type=dtype)
        so_far = xt.dynamic_slice(totals, [tile.group, 0, 0], [1, *shape], mode="clip")
        return xt.dynamic_update_slice(totals, so_far + product, [tile.group, 0, 0], mode="clip")

    return tiles.fold(add, xt.zeros((ends.shape[0], *shape), dtype))


@rule("transformers::grouped_mm_fallback_backward")
def _gradients(call: AtenCall, x: Tensor, matrices: Tensor, ends: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    of_x = _rows_by_their_matrices(call, cotangent, _swapped(call, matrices), ends)
    if _is_transposed(call, matrices):  # the gradient lies as the matrices do
        return of_x, _swapped(call, _products_within_groups(cotangent, x, ends))
    return of_x, _products_within_groups(x, cotangent, ends)


@rule("_grouped_mm")
def _grouped_product(
    call: AtenCall,
    x: Tensor,
    y: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The groups divide the rows of `x`, the columns of `y`, or, if both are matrices, the axis between them."""
    if bias is not None:
        raise UnsupportedArguments("It takes no bias.")
    if ends is None:
        return x @ y
    if y.ndim == 3:
        return _rows_by_their_matrices(call, x, y, ends)
    if x.ndim == 3:
        return _swapped(call, _rows_by_their_matrices(call, _swapped(call, y), _swapped(call, x), ends))
    return _products_within_groups(_swapped(call, x), y, ends)


@rule("histc")
def _histogram(call: AtenCall, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Equal bounds stand for the range of the data. An element outside the bounds is not counted."""
    values = widened(x).reshape(-1) if x.dtype.kind == "f" else cast(x, xt.float64).reshape(-1)
    low = cast(min, values.dtype)
    high = cast(max, values.dtype)
    if min == max and values.size:
        is_flat = xt.min(values) == xt.max(values)
        low = xt.min(values) - cast(is_flat, values.dtype)
        high = xt.max(values) + cast(is_flat, values.dtype)
    places = xt.minimum(cast((values - low) * bins / (high - low), xt.int64), bins - 1)
    counted = xt.where((values >= low) & (values <= high), places, bins)
    return xt.zeros(bins, xt.int64).at[counted].add(1, mode="drop")
