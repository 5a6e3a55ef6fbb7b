"""The sizes that one trace is right for: a bucket, less those for which a comparison would go the other way."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowering.ir.source import Source
from xtensor._base.polynomials import Interval, Polynomial

Sizes = Mapping[str, int]  # the true length of each named axis
Grid = dict[str, np.ndarray]  # for each axis, all its sizes along a dimension of their own

_MOST_POINTS = 2**20  # of a grid on which a polynomial is evaluated to learn more than its bounds say
_LARGEST_VALUE = 2**62  # that NumPy's integers hold with room to spare


class Condition(NamedTuple):
    """`polynomial == 0` if it `is_equality`, and otherwise `polynomial > 0`."""

    polynomial: Polynomial
    is_equality: bool

    def holds(self, sizes: Sizes | Grid) -> np.ndarray:
        value = np.asarray(self.polynomial.evaluate(sizes))
        return value == 0 if self.is_equality else value > 0


class Guard(NamedTuple):
    """A condition whose `outcome` a trace has relied on."""

    condition: Condition
    outcome: bool
    source: Source | None = None


class Region:
    def __init__(self, ranges: Mapping[str, Interval], guards: Iterable[Guard] = ()) -> None:
        self.ranges = ranges
        self.guards = list(guards)
        self._outcomes: dict[tuple[Condition, int], bool | None] = {}  # by how many guards there were
        self._bounds: dict[Polynomial, Interval] = {}

    def contains(self, sizes: Sizes) -> bool:
        """Whether `sizes`, which lie in the bucket, pass every guard."""
        return all(guard.condition.holds(sizes) == guard.outcome for guard in self.guards)

    def bounds(self, polynomial: Polynomial) -> Interval:
        """They hold in the whole bucket, so a later guard does not change them."""
        if polynomial not in self._bounds:
            low, high = polynomial.bounds(self.ranges)
            if not polynomial.is_increasing and self._can_try_every_size(polynomial):
                values = np.asarray(polynomial.evaluate(self.grid(polynomial.variables)))
                low = int(values.min())
                high = int(values.max())
            self._bounds[polynomial] = low, high
        return self._bounds[polynomial]

    def outcome_of(self, condition: Condition) -> bool | None:
        """The outcome that the condition has for every size in the region. None if that is not known."""
        key = condition, len(self.guards)
        if key not in self._outcomes:
            self._outcomes[key] = self._decide(condition)
        return self._outcomes[key]

    def _decide(self, condition: Condition) -> bool | None:
        polynomial = condition.polynomial
        low, high = polynomial.bounds(self.ranges)
        if low > 0:
            return not condition.is_equality
        if high < 0:
            return False
        if high == 0 and (low == 0 or not condition.is_equality):
            return condition.is_equality
        for guard in self.guards:
            if guard.condition == condition:
                return guard.outcome
        if not self._can_try_every_size(polynomial):
            return None
        grid = self.grid(polynomial.variables)
        outcomes, inside = np.broadcast_arrays(condition.holds(grid), self.passing(grid))
        if outcomes[inside].all():
            return True
        return None if outcomes[inside].any() else False

    def _can_try_every_size(self, polynomial: Polynomial) -> bool:
        is_small = max(map(abs, polynomial.bounds(self.ranges))) < _LARGEST_VALUE
        return is_small and self.count_sizes(polynomial.variables) <= _MOST_POINTS

    def count_sizes(self, axes: Collection[str]) -> int:
        return math.prod(high - low + 1 for low, high in map(self.ranges.__getitem__, axes))

    def grid(self, axes: Collection[str]) -> Grid:
        names = sorted(axes)
        sizes = [np.arange(self.ranges[name][0], self.ranges[name][1] + 1) for name in names]
        return dict(zip(names, np.ix_(*sizes)))

    def passing(self, grid: Grid) -> np.ndarray:
        """Which points pass the guards that speak of the grid's axes alone."""
        inside = np.asarray(True)
        for guard in self.guards:
            if guard.condition.polynomial.variables <= grid.keys():
                inside = inside & (guard.condition.holds(grid) == guard.outcome)
        return inside


def guarded_axes(regions: Iterable[Region]) -> set[str]:
    """The axes that the regions' guards speak of."""
    guards = [guard for region in regions for guard in region.guards]
    return {name for guard in guards for name in guard.condition.polynomial.variables}


def sizes_outside(ranges: Mapping[str, Interval], regions: Sequence[Region]) -> Sizes | None:
    """The largest sizes of a bucket that lie in none of `regions`, or None if those cover it."""
    sizes = {name: high for name, (_, high) in ranges.items()}
    grid = Region(ranges).grid(guarded_axes(regions))
    outside = np.ones([each.size for each in grid.values()], bool)
    for region in regions:
        outside = outside & ~region.passing(grid)
    if not outside.any():
        return None
    point = np.unravel_index(np.flatnonzero(outside)[-1], outside.shape)
    return sizes | {name: ranges[name][0] + int(offset) for name, offset in zip(grid, point)}
