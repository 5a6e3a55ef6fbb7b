"""The program that runs when `debug_nans`, `debug_infs` or `checks` is True."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np

from lowering.dtypes import float0
from lowering.ir.graph import Graph
from lowering.pipeline import flatten
from xtensor import _pjrt
from xtensor._base.source import user_source
from xtensor._core.context import current_source
from xtensor._core.op import Call
from xtensor._core.program import choose_placement, held_arrays, program_on
from xtensor._core.settings import Settings
from xtensor._core.signals import hold_until_assigned
from xtensor._core.values import Buffer, Value
from xtensor._debug import held
from xtensor._debug.origins import INFINITY, NAN, Hazard, blame_results
from xtensor._sides.side import DeviceSide


class WatchedProgram:
    """Runs the usual compiled program and looks at its results. Only a bad one is run again, op by op.

    That needs the arguments, so XLA is given none of their memory. They count as donated once the call has succeeded.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        arguments: Sequence[Value],
        settings: Settings,
        device: Any = None,
        donated: Collection[int] = (),
        names: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        self.name, self.graph, self.donated, self.names = name, graph, donated, names
        scopes = {settings, *(cast(Call, node.instruction).settings for node in graph.walk())}
        self.hazards = [hazard for hazard in (NAN, INFINITY) if any(getattr(s, hazard.setting) for s in scopes)]
        self.is_step = settings.internal or (len(graph.nodes) == 1 and graph.nodes[0].source is None)
        placement = choose_placement(name, graph, arguments, settings, device)
        self.program = program_on(name, graph, arguments, placement, settings)
        self.program.waits = True
        self.side = DeviceSide(placement.device if isinstance(placement.device, _pjrt.Device) else settings.device)

    def run(self, values: Sequence[Any]) -> list[Value]:
        results = self.program.run(values)
        # An eager op's infinity may cause a NaN in a later one.
        for hazard in [*self.hazards, *[INFINITY] * (self.is_step and self.hazards == [NAN])]:
            if any(x.type.dtype.kind in "fc" and hazard.find(self._read(x)) is not None for x in results):
                self._explain(hazard, values, results)
        if self.donated:
            in_use = held_arrays()
            hold_until_assigned()
            for n in self.donated:
                if isinstance(values[n], Buffer) and id(values[n].array) not in in_use:
                    values[n].array = user_source()
        return results

    def _read(self, value: Any) -> np.ndarray:
        return value.to_numpy(self.name)

    @functools.cached_property
    def _flat(self) -> Graph:
        return flatten(self.graph)

    def _explain(self, hazard: Hazard, values: Sequence[Value], results: Sequence[Value]) -> None:
        given = list(self.names())
        names = [None] * (len(values) - len(given)) + given  # captured tensors come first
        names = [name for name, x in zip(names, values) if x.type.dtype is not float0]
        values, results = ([x for x in group if x.type.dtype is not float0] for group in (values, results))
        blames = blame_results(
            self._flat,
            [self._read(value) for value in values],
            lambda hazard: [held.blame_of(hazard, value) for value in values],
            names,
            [self._read(result) for result in results],
            hazard,
            self.side,
            self.name,
            current_source(),
        )
        for result, blame in zip(results, blames):
            if blame is None:
                continue
            if hazard not in self.hazards:
                held.remember_infinity(cast(Buffer, result), blame)
            elif not (self.is_step and held.hold(hazard, cast(Buffer, result), blame)):
                raise held.report(hazard, blame, f"The result of {self.name}")
