"""The side "cuda-sim": a graph lowered and compiled for CUDA, whose kernels run on the CPU."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

import numpy as np

from lowering.dtypes import float0
from lowering.ir.graph import Graph
from lowering.pipeline import Lowering
from xtensor._core.program import lower_for
from xtensor._core.state import local
from xtensor._pjrt import cuda_schedule, offline
from xtensor._reference.table import Arrays
from xtensor._sides.provenance import Provenance
from xtensor._sides.side import CompiledSide
from xtensor._simulator.program import Simulation


@functools.lru_cache(maxsize=512)
def _schedule(
    text: str, options: tuple[tuple[str, object], ...], target: str, cache_dir: Path | None
) -> cuda_schedule.LaunchSchedule:
    return cuda_schedule.schedule_of(text, dict(options), target, cache_dir)


class SimulatedSide(CompiledSide):
    def __init__(self, name: str, target: str) -> None:
        offline.require_compiler(target)
        super().__init__(name, "cuda")
        self.hardware = f"{target} simulated on the CPU"
        self._target = target
        self._lowerings: dict[Graph, Lowering] = {}
        self._modelled: set[str] = set()

    def origin(self) -> Provenance:
        return dataclasses.replace(super().origin(), simulated=True, modelled=tuple(sorted(self._modelled)))

    def run(self, graph: Graph, arguments: Arrays) -> list[np.ndarray]:
        if graph not in self._lowerings:
            self._lowerings[graph] = lower_for(graph, "cuda", checking=False)
        lowering = self._lowerings[graph]
        computed = [] if lowering.host_only else self._simulate(graph, lowering, arguments)
        remaining = iter(computed)
        # A result of float0 has no buffer in the program.
        return [np.zeros(t.shape, float0.dtype) if t.dtype is float0 else next(remaining) for t in lowering.results]

    def _simulate(self, graph: Graph, lowering: Lowering, arguments: Arrays) -> list[np.ndarray]:
        options = lowering.options
        schedule = _schedule(lowering.text, tuple(options.items()), self._target, local.state.settings.cache_dir)
        simulation = Simulation(
            schedule,
            self._target,
            lowering.callbacks,
            may_contract=any(node.instruction.policy.cuda.contract for node in graph.walk()),
            may_race=not options["xla_gpu_deterministic_ops"],
        )
        given = [arguments[n] for n in lowering.arguments]
        if lowering.takes_one:
            given.append(np.ones((), np.float32))
        results = simulation.run(given)
        self._modelled |= simulation.modelled
        return results
