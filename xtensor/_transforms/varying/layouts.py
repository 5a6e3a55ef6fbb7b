"""Where the true elements lie along one axis of a padded tensor.

Most axes are one `Extent`: the true elements, and then padding. A reshape that merges axes keeps an extent for each of
them, so the padding stays where it was and no element moves. A layout lists an axis's extents in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xtensor._base.polynomials import Polynomial, product_of

ONE = Polynomial.constant(1)


class Extent(NamedTuple):
    length: Polynomial
    capacity: int

    @property
    def is_full(self) -> bool:
        return self.length.number == self.capacity


Layout = tuple[Extent, ...]


def full_extent(count: int) -> Extent:
    return Extent(Polynomial.constant(count), count)


def length_of(layout: Layout) -> Polynomial:
    return product_of(extent.length for extent in layout)


def capacity_of(layout: Layout) -> int:
    return math.prod(extent.capacity for extent in layout)


def is_full(layout: Layout) -> bool:
    return all(extent.is_full for extent in layout)


def merged(extents: Iterable[Extent]) -> Layout:
    """The shortest layout of these extents. A full one joins the one before, since no padding lies between them."""
    layout = [full_extent(1)]
    for extent in extents:
        last = layout[-1]
        if extent.is_full or last == full_extent(1):
            layout[-1] = Extent(last.length * extent.length, last.capacity * extent.capacity)
        else:
            layout.append(extent)
    return tuple(layout)


def regrouped(layouts: Sequence[Layout], shape: Sequence[Polynomial]) -> list[Layout] | None:
    """The layouts that a reshape to `shape` gives if it moves no element. None if it has to move some."""
    remaining = list(merged(extent for layout in layouts for extent in layout))
    result = []
    for length in reversed(shape):
        taken: list[Extent] = []
        while length != ONE:
            extent = _take_last(remaining, length)
            if extent is None:
                return None
            taken.insert(0, extent)
            rest = length.divided_exactly(extent.length)
            assert rest is not None
            length = rest
        result.append(merged(taken))
    return result[::-1] if merged(remaining) == (full_extent(1),) else None


def _take_last(extents: list[Extent], wanted: Polynomial) -> Extent | None:
    """Removes from the end of `extents` as much as divides `wanted`: a whole extent, or else a full part of one."""
    if not extents or not wanted.terms:
        return None
    last = extents[-1]
    if wanted.divided_exactly(last.length) is not None:
        return extents.pop()
    common = math.gcd(wanted.content, last.length.content, last.capacity)
    if common == 1:
        return None
    extents[-1] = Extent(last.length // common, last.capacity // common)
    return full_extent(common)
