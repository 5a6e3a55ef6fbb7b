"""One side's run of a function: its outputs, and what each op did. A record stores exactly this."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from xtensor._checks.sites import Site
from xtensor._sides.provenance import Provenance
from xtensor._verdict.demands import Demands
from xtensor._verdict.dependence import OutputMask
from xtensor._verdict.elements import Digests
from xtensor._verdict.faults import Fault

TurnIds = tuple[tuple[int, int], ...]  # for each enclosing loop or branch, the number of its site and of its turn


class StepId(NamedTuple):
    """Names one execution of an op, in numbers that are the same on every side."""

    site: int
    turns: TurnIds = ()


class Finding(NamedTuple):
    """A step that is outside its op's bound. If it is `fused`, it is so only when compiled with its neighbours."""

    step: StepId
    fault: Fault
    fused: bool


@dataclasses.dataclass
class Survey:
    """A run op by op. Sites are numbered in the order of `Graph.walk`."""

    sites: list[Site]
    reaches: list[OutputMask]  # for each site, the outputs that depend on it
    rounded: OutputMask  # the outputs that depend on an op that may round
    steps: dict[StepId, Digests]  # the checksums of each step's results, in the order of execution
    findings: list[Finding]
    unchecked: StepId | None = None  # where the search for a legal run gave up
    reordered: bool = False  # observing the program changed its sums, and only the observed run could be checked

    def position(self, step: StepId) -> int:
        """Returns how many steps ran before `step`."""
        if step not in self.steps:  # a fault of a loop itself names one of its turns, and counts as the whole loop
            step = StepId(step.site, step.turns[:-1])
        return next((n for n, each in enumerate(self.steps) if each == step), len(self.steps))


@dataclasses.dataclass
class Run:
    """What a verdict needs from one side. A subclass either runs the function or reads a record."""

    origin: Provenance
    name: str
    fingerprint: str
    inputs: list[np.ndarray]
    outputs: dict[str, np.ndarray]
    demands: Demands  # the demands that a record was made with

    def survey(self, peer: Run | None, only_non_finite: bool = False) -> Survey:
        """Returns what each op did. `peer` is the run that this run is compared with.

        With `only_non_finite`, a fault that leads to no NaN or infinity may be left unfound.
        """
        raise NotImplementedError
