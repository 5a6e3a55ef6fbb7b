"""Traces a function for every size in its buckets, ahead of any call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xtensor._base.polynomials import Interval
from xtensor._base.regions import Region, Sizes, guarded_axes, sizes_outside
from xtensor._core.lengths import NeedsExactSize
from xtensor._transforms.jitted import Arguments
from xtensor._transforms.varying.function import MOST_PARTS, Part, VaryingJitted, too_many_parts
from xtensor.errors import ArgumentError

_MOST_BUCKETS = 1024
_MOST_SIZES = 2**26  # of the axes that a bucket's guards speak of, each of which is tried


class Covered(NamedTuple):
    part: Part
    refusal: str | None  # the error that the plain call raises at these sizes, if it raises


def covering_parts(
    jitted: VaryingJitted[..., Any], arguments: Arguments
) -> tuple[dict[str, list[Interval]], list[Covered]]:
    """The buckets of each axis, and parts that hold every size in them."""
    sizes = jitted._measure(arguments)
    ranges = {name: jitted._buckets.ranges_up_to(name, size) for name, size in sizes.items()}
    buckets = list(itertools.islice(itertools.product(*ranges.values()), _MOST_BUCKETS + 1))
    if len(buckets) > _MOST_BUCKETS:
        raise ArgumentError(f"[export] There are more than {_MOST_BUCKETS} buckets. List fewer in buckets=.")
    # The sizes that were given are known to be meant, so an error at those is raised.
    given_bucket = {name: jitted._buckets.range_of(name, size) for name, size in sizes.items()}
    given = jitted._trace_part(arguments, given_bucket, sizes)
    if given.obstacle is not None:
        jitted._trace_anew(arguments)
        raise _cannot_export(given.obstacle)
    return ranges, [each for bucket in buckets for each in _cover(jitted, arguments, dict(zip(ranges, bucket)))]


def _cover(jitted: VaryingJitted[..., Any], arguments: Arguments, bucket: Mapping[str, Interval]) -> Iterator[Covered]:
    parts: list[Part] = []
    while (sizes := sizes_outside(bucket, [part.lengths for part in parts])) is not None:
        if len(parts) == MOST_PARTS:
            raise _cannot_export(too_many_parts(parts))
        part = jitted._trace_part(arguments, bucket, sizes)
        parts.append(part)
        guarded = guarded_axes(each.lengths for each in parts)
        if Region(bucket).count_sizes(guarded) > _MOST_SIZES:
            raise _cannot_export(
                NeedsExactSize("a comparison divides a very large bucket", part.lengths.guards[-1].source)
            )
        yield Covered(part, None if part.obstacle is None else _refusal(jitted, arguments, sizes, part.obstacle))


def _refusal(jitted: VaryingJitted[..., Any], arguments: Arguments, sizes: Sizes, obstacle: NeedsExactSize) -> str:
    """A function may refuse some sizes, such as those that are shorter than its window."""
    try:
        jitted._trace_anew(jitted._with_lengths(arguments, lambda length: length.evaluate(sizes)))
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return f"at {dict(sizes)} it raised {type(error).__name__}: {first_line}"
    raise _cannot_export(obstacle)


def _cannot_export(obstacle: NeedsExactSize) -> ArgumentError:
    return ArgumentError(
        f"[export] One program cannot serve a bucket, because {obstacle.cause}, at {obstacle.source.quoted()}\n"
        "Keep lengths in shapes and in xtensor's functions, or leave that axis out of varying=."
    )
