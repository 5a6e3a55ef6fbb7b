"""The `buckets=` option: which sizes of each named axis share a program."""

from __future__ import annotations

import bisect
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence

from xtensor._base.polynomials import Interval
from xtensor.errors import ArgumentError

BucketsOption = Mapping[str, Iterable[int]] | Iterable[int]
_LARGEST_BUCKET = 2**40


def power_of_two_for(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Buckets:
    """A bucket is named by its largest size. Past those that are listed for an axis, they are the powers of two."""

    def __init__(self, caller: str, given: BucketsOption | None, axes: Collection[str]) -> None:
        by_axis = given if isinstance(given, Mapping) else dict.fromkeys(axes if given is not None else (), given)
        for name in by_axis:
            if name not in axes:
                raise ArgumentError(
                    f"[{caller}] buckets= lists {name!r}, but the axes that varying= names are {sorted(axes)}. "
                    "Use one of those."
                )
        self.listed = {name: bucket_sizes(caller, repr(name), sizes) for name, sizes in by_axis.items()}

    def range_of(self, axis: str, size: int) -> Interval:
        """The sizes that share a program with `size`. An empty axis shares none."""
        if size == 0:
            return 0, 0
        listed = self.listed.get(axis, ())
        place = bisect.bisect_left(listed, size)
        below = listed[place - 1] if place else 0
        if place < len(listed):
            return below + 1, listed[place]
        power = power_of_two_for(size)
        return max(below, power // 2) + 1, power

    def ranges_up_to(self, axis: str, size: int) -> list[Interval]:
        """Every listed bucket, or if none is listed, those up to that of `size`."""
        last = max(self.listed.get(axis, [size]))
        ranges = [self.range_of(axis, 1)]
        while ranges[-1][1] < last:
            ranges.append(self.range_of(axis, ranges[-1][1] + 1))
        return ranges


def bucket_sizes(caller: str, axis: str, given: Iterable[int] | None) -> Sequence[int]:
    sizes = list(given) if isinstance(given, Iterable) else []
    are_integers = all(isinstance(size, numbers.Integral) and not isinstance(size, bool) for size in sizes)
    if not sizes or not are_integers or not all(1 <= size <= _LARGEST_BUCKET for size in sizes):
        raise ArgumentError(
            f"[{caller}] The buckets of {axis} are {given!r}. List the largest size of each, from 1 to 2**40, "
            "as in (32, 128, 512)."
        )
    return sorted(set(map(int, sizes)))
