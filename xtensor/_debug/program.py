"""The program that runs when `debug_nans`, `debug_infs` or `checks` is True."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import cast

import numpy as np

from lowering.dtypes import float0
from lowering.ir.graph import Graph
from lowering.pipeline import flatten
from xtensor import _pjrt
from xtensor._core.context import current_source
from xtensor._core.hazards import INFINITY, NAN, Hazard, hazards_under
from xtensor._core.program import choose_placement, mark_as_if_donated, program_on, settings_in
from xtensor._core.settings import Settings
from xtensor._core.values import Buffer, Constant, Value
from xtensor._debug import held
from xtensor._debug.blame import report
from xtensor._debug.origins import SuspectCall, blame_results
from xtensor._sides.side import DeviceSide


class DebugProgram:
    """Runs the usual compiled program and looks at its results. Only a call with a hazard is run again, op by op.

    The second run needs the arguments, so XLA gets none of their memory. They count as donated once the call succeeds.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        arguments: Sequence[Value],
        settings: Settings,
        device: _pjrt.Device | _pjrt.Sharding | None = None,
        donated: Collection[int] = (),
        names: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        self.name = name
        self.graph = graph
        self.donated = donated
        self.names = names
        self.hazards = hazards_under({settings, *settings_in(graph)})
        # An eager op, or a program inside a library function, may give a hazard that the function then discards.
        is_eager_op = len(graph.nodes) == 1 and graph.nodes[0].source is None
        self.is_intermediate = settings.internal or is_eager_op
        self._followed = list(self.hazards)
        if self.is_intermediate and self.hazards == [NAN]:
            self._followed.append(INFINITY)  # an infinity is no error here, but it may cause a NaN in a later op
        placement = choose_placement(name, graph, arguments, settings, device)
        self.program = program_on(name, graph, arguments, placement, settings)
        self.program.waits = True
        self.side = DeviceSide(placement.device if isinstance(placement.device, _pjrt.Device) else settings.device)

    def run(self, values: Sequence[Value]) -> list[Value]:
        results = self.program.run(values)
        floats = [x for x in results if x.type.dtype.kind in "fc"]
        for hazard in self._followed:
            if any(hazard.is_in(self._read(x)) for x in floats):
                self._explain(hazard, values, results)
        if self.donated:
            mark_as_if_donated(values, self.donated)
        return results

    def _read(self, value: Value) -> np.ndarray:
        return cast("Buffer | Constant", value).to_numpy(self.name)

    @functools.cached_property
    def _flat(self) -> Graph:
        return flatten(self.graph)

    def _explain(self, hazard: Hazard, values: Sequence[Value], results: Sequence[Value]) -> None:
        """Finds the origins of the hazards in `results`. It raises an error, or keeps the origins for a later one."""
        given = self.names()
        names = [None] * (len(values) - len(given)) + list(given)  # captured tensors come first
        names = [name for name, x in zip(names, values) if x.type.dtype is not float0]
        values = [x for x in values if x.type.dtype is not float0]
        results = [x for x in results if x.type.dtype is not float0]
        call = SuspectCall(
            name=self.name,
            caller=current_source(),
            side=self.side,
            graph=self._flat,
            arguments=[self._read(value) for value in values],
            argument_names=names,
            blame_arguments=lambda hazard: [held.blame_of(hazard, value) for value in values],
        )
        blames = blame_results(call, [self._read(result) for result in results], hazard)
        for result, blame in zip(results, blames):
            if blame is None:
                continue
            buffer = cast(Buffer, result)
            if hazard not in self.hazards:
                held.remember_infinity(buffer, blame)
            elif not (self.is_intermediate and held.hold(hazard, buffer, blame)):
                raise report(hazard, blame, f"The result of {self.name}")
