"""The sizes that each program of an export serves, to JSON and back. docs/export.md describes the format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xtensor._base.polynomials import Polynomial
from xtensor._base.regions import Condition, Guard, Region
from xtensor._core.lengths import placeholder_of
from xtensor._export.format import read_polynomial, write_polynomial
from xtensor._transforms.varying.function import Part


def write_part(part: Part, refusal: str | None) -> dict[str, object]:
    guards = [
        [write_polynomial(condition.polynomial), "==" if condition.is_equality else ">", outcome]
        for condition, outcome, _ in part.lengths.guards
    ]
    fields: dict[str, object] = {"sizes": part.lengths.ranges, "guards": guards}
    if part.program is None:
        return fields | {"refusal": refusal}
    fields["shapes"] = [list(map(write_polynomial, shape)) for shape in part.program.result_shapes]
    fields["lengths"] = list(map(write_polynomial, part.program.placeholders.values()))
    return fields


def read_region(fields: Any, axes: Sequence[str]) -> Region:
    ranges = {}
    for name in axes:
        low, high = fields["sizes"][name]
        ranges[name] = int(low), int(high)
    guards = [
        Guard(Condition(read_polynomial(terms, axes), {"==": True, ">": False}[relation]), bool(outcome))
        for terms, relation, outcome in fields["guards"]
    ]
    return Region(ranges, guards)


def read_shapes(fields: Any, axes: Sequence[str]) -> list[list[Polynomial]]:
    return [[read_polynomial(terms, axes) for terms in shape] for shape in fields["shapes"]]


def read_placeholders(fields: Any, axes: Sequence[str]) -> dict[str, Polynomial]:
    lengths = [read_polynomial(terms, axes) for terms in fields["lengths"]]
    return {placeholder_of(length): length for length in lengths}
