"""Runs an exported function that has a program for each bucket of sizes."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.dtypes import TensorType
from lowering.ir.graph import Graph, Node, Var
from lowering.ir.source import Source
from xtensor._base.polynomials import Interval, Polynomial
from xtensor._base.regions import Region, Sizes
from xtensor._checks.sites import SITE, Origin, Site
from xtensor._core.hazards import Hazard
from xtensor._core.op import Call
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._export import bucket_format
from xtensor._export.modules import StoredOp, common_results, read_lowerings
from xtensor._export.signature import Parameters, dotted
from xtensor._transforms.varying.axes import VaryingLeaf, measure
from xtensor._transforms.varying.buckets import Buckets
from xtensor._transforms.varying.graphs import SIZE_TYPE
from xtensor._transforms.varying.programs import PaddedProgram
from xtensor._transforms.varying.resizing import resized
from xtensor.errors import NonFiniteError, ShapeError, XtensorError


class _LoadedPart(NamedTuple):
    region: Region
    program: PaddedProgram | None = None
    captured: Sequence[int] = ()  # positions among the file's tensors
    refusal: str = ""


class BucketedProgram:
    """`results` has the types that the program of the last bucket gives."""

    def __init__(
        self,
        path: Any,
        device: Any,
        fields: Any,
        artifacts: Iterator[np.ndarray],
        captured: Sequence[TensorType],
        parameters: Parameters,
    ) -> None:
        self._name = parameters.name
        self._path = path
        self._device = device
        self._parameters = parameters
        self._axes = sorted(fields["buckets"])
        self.buckets = Buckets("load_program", fields["buckets"], self._axes)
        self._leaves = list(_varying_leaves(parameters))
        self._parts: defaultdict[tuple[Interval, ...], list[_LoadedPart]] = defaultdict(list)
        self.backends: list[str] = []
        self.results: Sequence[TensorType] = ()
        for own in fields["parts"]:
            part = self._read_part(own, artifacts, captured)
            self._parts[tuple(part.region.ranges.values())].append(part)

    def _read_part(self, fields: Any, artifacts: Iterator[np.ndarray], captured: Sequence[TensorType]) -> _LoadedPart:
        region = bucket_format.read_region(fields, self._axes)
        if "refusal" in fields:
            return _LoadedPart(region, refusal=str(fields["refusal"]))
        positions = [range(len(captured))[n] for n in fields["captured"]]
        types = [SIZE_TYPE for _ in self._axes]
        types += [captured[n] for n in positions]
        types += self._padded_arguments(region)
        lowerings = read_lowerings(self._path, fields["backends"], artifacts, len(types))
        self.backends = list(lowerings)
        self.results = common_results(lowerings)
        shapes = bucket_format.read_shapes(fields, self._axes)
        if list(map(len, shapes)) != [type_.ndim for type_ in self.results]:
            raise ValueError("the results do not have the listed shapes")
        plain = local.state.settings.replace(debug_nans=False, debug_infs=False, checks=False)  # each call has its own
        call = Call(StoredOp(self._name, lowerings, self.results), {}, types, plain)
        inputs = list(map(Var, types))
        outputs = list(map(Var, self.results))
        graph = Graph(inputs, [Node(call, inputs, outputs, None)], outputs)
        placeholders = bucket_format.read_placeholders(fields, self._axes)
        return _LoadedPart(region, PaddedProgram(self._name, graph, shapes, placeholders), positions)

    def _padded_arguments(self, region: Region) -> Iterator[TensorType]:
        for path, type_ in self._parameters.types.items():
            names = self._parameters.axis_names.get(path, ())
            shape = [region.ranges[name][1] if name else n for name, n in itertools.zip_longest(names, type_.shape)]
            yield type_.with_shape(tuple(shape))

    def _part_for(self, sizes: Sizes) -> _LoadedPart:
        for name, size in sizes.items():
            largest = self.buckets.listed[name][-1]
            if not 1 <= size <= largest:
                raise ShapeError(
                    f"[{self._name}] The axis {name!r} has length {size}, but this was exported for 1 to {largest}. "
                    "Divide the input, or export the function with a bucket that holds it."
                )
        bucket = tuple([self.buckets.range_of(name, size) for name, size in sizes.items()])
        missing = _LoadedPart(Region({}), refusal="the file has no program for them")
        return next((part for part in self._parts.get(bucket, ()) if part.region.contains(sizes)), missing)

    def run(self, captured: Sequence[Tensor], values: Sequence[Value]) -> list[Tensor]:
        sizes = measure(self._name, self._leaves, [values[leaf.position].type.shape for leaf in self._leaves])
        _, program, positions, refusal = self._part_for(sizes)
        if program is None:
            raise ShapeError(f"[{self._name}] The function does not take the sizes {sizes}: {refusal}")
        padded = program.padded([*[captured[n]._value for n in positions], *values])
        sized = program.sized_for(padded, sizes, local.state.settings, self._device)
        results = program.run(sized, padded)
        hazard = sized.hazard_in(results)
        if hazard is not None:
            raise self._non_finite(hazard, values)
        return list(map(wrap, results))

    def _non_finite(self, hazard: Hazard, values: Sequence[Value]) -> XtensorError:
        story = f"It was made by {SITE}"
        for path, value in zip(self._parameters.types, values):
            given = resized(self._name, value, value.type.shape)
            if hazard.is_in_buffer(given, self._name):
                story = f"It was already in the argument {dotted(path)} of {SITE}"
                break
        origin = Origin(story, Site.at(self._name, Source(os.fspath(self._path), 1, stored_text="")))
        return origin.error(NonFiniteError, f"[{hazard.setting}] The result of {self._name} holds {hazard.noun}. ")


def _varying_leaves(parameters: Parameters) -> Iterator[VaryingLeaf]:
    for position, path in enumerate(parameters.types):
        if names := parameters.axis_names.get(path):
            lengths = tuple([Polynomial.variable(name) if name else None for name in names])
            yield VaryingLeaf(position, dotted(path), lengths, dotted(path))
