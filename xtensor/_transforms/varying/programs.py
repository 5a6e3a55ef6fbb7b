"""Runs a padded graph at the true sizes of one call."""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from lowering.dtypes import Shape
from lowering.ir.graph import Graph
from lowering.pipeline import Lowering
from xtensor import _pjrt
from xtensor._base.polynomials import Polynomial
from xtensor._base.regions import Sizes
from xtensor._core.cache import BoundedCache
from xtensor._core.hazards import Hazard, hazards_under
from xtensor._core.lengths import Lengths, polynomial_of, with_true_lengths
from xtensor._core.placement import placement_on, to_device
from xtensor._core.program import Program, choose_placement, program_on, settings_in, upload_constant
from xtensor._core.settings import Settings
from xtensor._core.values import Buffer, Constant, Value
from xtensor._transforms.varying.graphs import SIZE_TYPE, padded_graph
from xtensor._transforms.varying.resizing import resized

Place = _pjrt.Device | _pjrt.Sharding | None
_CACHE_SIZE = 512


class SizedProgram(NamedTuple):
    """A bucket's program, with all that depends on the true sizes."""

    program: Program  # its checks name the true lengths
    sizes: list[Value]
    result_shapes: list[Shape]
    hazards: Collection[Hazard]  # what `debug_nans` and `debug_infs` look for

    def hazard_in(self, results: Sequence[Value]) -> Hazard | None:
        """The first of `hazards` that the true results hold."""
        for hazard in self.hazards:
            if any(hazard.is_in_buffer(x, self.program.name) for x in results):
                return hazard
        return None


class PaddedProgram:
    """`graph` takes the true sizes, in the order of their names, and then the padded values."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        result_shapes: Sequence[Sequence[Polynomial]],
        placeholders: Mapping[str, Polynomial],
    ) -> None:
        self.name = name
        self.graph = graph
        self.result_shapes = result_shapes
        self.placeholders = placeholders
        self.programs: BoundedCache[Hashable, Program] = BoundedCache(_CACHE_SIZE, holds_programs=True)
        self._sized: BoundedCache[Hashable, SizedProgram] = BoundedCache(_CACHE_SIZE, holds_programs=True)
        self._used_settings = settings_in(graph)
        self._lock = threading.RLock()

    @classmethod
    def of(cls, name: str, graph: Graph, lengths: Lengths) -> PaddedProgram:
        padded = padded_graph(graph, lengths)
        with lengths.in_use():
            shapes = [list(map(polynomial_of, type_.shape)) for type_ in graph.output_types]
        return cls(name, padded, shapes, lengths.placeholders())

    def padded(self, values: Sequence[Value]) -> list[Value]:
        inputs = self.graph.inputs[len(self.graph.inputs) - len(values) :]
        return [
            x if type(x) is Buffer and x.type is var.type else resized(self.name, x, var.type.shape)
            for x, var in zip(values, inputs)
        ]

    def sized_for(
        self, padded: Sequence[Value], sizes: Sizes, settings: Settings, device: Place, donated: Collection[int] = ()
    ) -> SizedProgram:
        key = (settings, device, *[x.spec for x in padded])
        found = self._sized.get((key, *sizes.values()))
        if found is None:
            hazards = hazards_under([settings, *self._used_settings])
            with self._lock:  # so that threads which arrive together compile once
                program = self.programs.get(key)
                if program is None:
                    # An explanation of a NaN runs the function again, so it needs the arguments.
                    program = self._compile(padded, sizes, settings, device, () if hazards else donated)
                    self.programs.store(key, program)
            shapes = [tuple([length.evaluate(sizes) for length in shape]) for shape in self.result_shapes]
            reworded = copy.copy(program)
            reworded.lowering = self._reworded(program.lowering, sizes)
            found = SizedProgram(reworded, _uploaded(sizes, program.placement.site), shapes, hazards)
            self._sized.store((key, *sizes.values()), found)
        return found

    def _compile(
        self, padded: Sequence[Value], sizes: Sizes, settings: Settings, device: Place, donated: Collection[int]
    ) -> Program:
        placement = choose_placement(self.name, self.graph, padded, settings, device)
        operands = [*_uploaded(sizes, placement.site), *padded]
        shifted = frozenset([n + len(sizes) for n in donated])
        program = program_on(self.name, self.graph, operands, placement, settings, shifted)
        used = [settings, *self._used_settings]
        program.waits = bool(hazards_under(used)) or any(each.checks is True for each in used)
        return program

    def _reworded(self, lowering: Lowering, sizes: Sizes) -> Lowering:
        checks = []
        for check in lowering.checks:
            problem = with_true_lengths(check.requirement.problem, self.placeholders, sizes)
            fix = with_true_lengths(check.requirement.fix, self.placeholders, sizes)
            checks.append(check._replace(requirement=check.requirement._replace(problem=problem, fix=fix)))
        return dataclasses.replace(lowering, checks=tuple(checks))

    def run(self, sized: SizedProgram, padded: Sequence[Value]) -> list[Value]:
        """The results, at their true sizes."""
        results = sized.program.run([*sized.sizes, *padded])
        return [resized(self.name, x, shape) for x, shape in zip(results, sized.result_shapes)]


def _uploaded(sizes: Sizes, site: _pjrt.Device | _pjrt.Mesh) -> list[Value]:
    everywhere = to_device(site)
    assert everywhere is not None
    spec = placement_on(everywhere, False).spec(SIZE_TYPE)
    return [Buffer(spec, upload_constant(Constant(SIZE_TYPE, size), everywhere)) for size in sizes.values()]
