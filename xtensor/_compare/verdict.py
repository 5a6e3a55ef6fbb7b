"""Whether two runs agree, and if not, which op is to blame."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.ir.graph import Graph, Var
from xtensor._base.source import user_source
from xtensor._compare.fusion import first_wrong
from xtensor._compare.judge import Fault, bits_differ, fault_at, identical, is_inexact, outcomes_differ
from xtensor._compare.reference.interpreter import Arrays, promoted
from xtensor._compare.reference.table import widened
from xtensor._compare.report import Difference, Report
from xtensor._compare.run import Finding, LiveRun, Run, Step, Survey
from xtensor._core.sites import Site, iteration_of
from xtensor.errors import RecordError

_BITS, _OUTCOME = 0, 1  # which of a step's digests


class Bounds(NamedTuple):
    """What is asked of the outputs, beyond each op being within its own bound."""

    rtol: float | None = None
    atol: float | None = None
    exact: bool = False

    @np.errstate(all="ignore")
    def exceeded(self, a: np.ndarray, b: np.ndarray) -> bool:
        if (self.rtol is None and self.atol is None) or not is_inexact(a):
            return False
        a, b = widened(a), widened(b)
        return bool((np.abs(a - b) > (self.atol or 0) + (self.rtol or 0) * np.abs(b)).any())


def require_same_work(a: Run, b: Run) -> None:
    if a.fingerprint != b.fingerprint:
        raise RecordError(
            f"[compare] {a.origin.label} and {b.origin.label} did not run the same computation: {a.name} and {b.name} "
            "differ in their ops, shapes or dtypes. Record both with the same function and the same xtensor version."
        )
    if not identical(a.inputs, b.inputs):
        raise RecordError(
            f"[compare] {a.origin.label} and {b.origin.label} ran {a.name} on different inputs or captured tensors. "
            "Make them the same on both sides, for example with a seeded NumPy generator."
        )


def decide(a: Run, b: Run, bounds: Bounds, notes: Sequence[str] = ()) -> Report:
    require_same_work(a, b)
    if a.origin.label == b.origin.label:
        for n, run in enumerate((a, b), 1):
            run.origin = dataclasses.replace(run.origin, label=f"{run.origin.label} (side {n})")
    labels = a.origin.label, b.origin.label
    outputs = {
        name: fault_at(wrong, (), dict(zip(labels, pair)))
        for name, *pair in zip(a.outputs, a.outputs.values(), b.outputs.values())
        if (wrong := bits_differ(*pair)).any()
    }
    first = None
    if outputs:
        search = _Search(a, b)
        first = search.outside_its_bound() or search.outputs_apart(bounds, outputs)
        if first is None and any(survey.gave_up for survey in search.surveys):
            notes = [*notes, "Some sums change order whenever they are observed, so not every fused op was checked."]
    return Report(a.name, (a.origin, b.origin), first, outputs, tuple(notes))


class _Search:
    def __init__(self, a: Run, b: Run) -> None:
        self.runs = a, b
        self.surveys = a.survey(b), b.survey(a)
        self.live = [run for run in self.runs if isinstance(run, LiveRun)]
        # A live side knows where the lines are now.
        self.sites = self.surveys[not isinstance(a, LiveRun)].sites

    def _difference(self, step: Step, kind: str, fault: Fault | None, side: str | None = None) -> Difference:
        turns = tuple((self.sites[site], number) for site, number in step[1])
        values = {} if fault is None else vars(fault)
        where = {"iteration": iteration_of(turns), "turns": turns, **vars(self.sites[step[0]])}
        fields: dict[str, Any] = values | where | {"kind": kind, "side": side, "fused": False}
        return Difference(**fields)

    def outside_its_bound(self) -> Difference | None:
        def candidates() -> Iterator[tuple[int, Finding, str]]:
            for run, survey, other in zip(self.runs, self.surveys, self.surveys[::-1]):
                for finding in survey.findings:
                    # Sides that are wrong in just the same way still agree.
                    if finding.fused or survey.steps[finding.step] != other.steps.get(finding.step):
                        yield _position(survey, finding.step), finding, run.origin.label

        found = min(candidates(), key=lambda candidate: candidate[0], default=None)
        if found is None:
            return None
        _, (step, fault, fused), side = found
        return dataclasses.replace(self._difference(step, fault.kind, fault, side), fused=fused)

    def outputs_apart(self, bounds: Bounds, faults: dict[str, Fault]) -> Difference | None:
        """Every op is within its bound. The outputs may still be too far apart."""
        a, b = self.runs
        changed = exceeded = unequal = 0
        for n, (name, x, y) in enumerate(zip(a.outputs, a.outputs.values(), b.outputs.values())):
            if name in faults:
                changed |= bool(outcomes_differ(x, y).any()) << n
                exceeded |= bounds.exceeded(x, y) << n
                unequal |= 1 << n
        if not bounds.exact:
            unequal &= ~self.surveys[0].rounded
        outputs = unequal if bounds.exact else changed or exceeded or unequal
        if not outputs:
            return None
        digest = _OUTCOME if changed and not bounds.exact else _BITS
        kind = "rounding" if not bounds.exact and (changed or exceeded) else None
        found = self._first_step(outputs, digest, kind) or self._first_fused(digest, kind)
        if found is not None:
            return found
        fault = faults[list(a.outputs)[outputs.bit_length() - 1]]
        last = [n for n, reached in enumerate(self.surveys[0].reaches) if reached >> outputs.bit_length() - 1 & 1]
        self.sites = [*self.sites, Site.at("result", user_source())]
        return self._difference((last[-1] if last else -1, ()), kind or fault.kind, fault)

    def _first_step(self, outputs: int, digest: int, kind: str | None) -> Difference | None:
        ours, theirs = self.surveys
        for step, found in ours.steps.items():
            if ours.reaches[step[0]] & outputs and found[digest] != theirs.steps.get(step, found)[digest]:
                fault = None
                if len(self.live) == 2:
                    (operands, first), (_, second) = (run.replay(step) for run in self.live)
                    fault = self._between(promoted(self.live[0].nodes[step[0]], operands), first, second, digest)
                return self._difference(step, kind or (fault.kind if fault else "value"), fault)
        return None

    def _first_fused(self, digest: int, kind: str | None) -> Difference | None:
        """The runs op by op do not part, so the order of a fused sum is what matters."""
        if len(self.live) < 2:
            return None
        a, b = self.live

        def both(start: Graph) -> tuple[Arrays, Arrays]:
            twins = [b.nodes[a.numbers[node]] for node in start.nodes]
            twin_of = {var: twin for n, t in zip(start.nodes, twins) for var, twin in zip(n.outputs, t.outputs)}
            other = Graph(b.graph.inputs, twins, [twin_of[var] for var in start.outputs])
            return a.side.run(start, a.inputs), b.side.run(other, b.inputs)

        def wrong_in(start: Graph) -> list[Var]:
            differ = outcomes_differ if digest == _OUTCOME else bits_differ
            return [var for var, x, y in zip(start.outputs, *both(start)) if differ(x, y).any()]

        found = first_wrong(a.graph, wrong_in)
        fault = found and self._between((), *both(found[1]), digest)
        return self._difference((a.numbers[found[0]], ()), kind or fault.kind, fault) if found and fault else None

    def _between(self, operands: Arrays, first: Arrays, second: Arrays, digest: int) -> Fault | None:
        labels = [run.origin.label for run in self.runs]
        for pair in zip(first, second):
            wrong = np.asarray((outcomes_differ if digest == _OUTCOME else bits_differ)(*pair))
            if wrong.any():
                return fault_at(wrong, operands, dict(zip(labels, pair)))
        return None


def _position(survey: Survey, step: Step) -> int:
    """When a step ran. A fault of a loop itself names one of its turns, and counts as the whole loop."""
    wanted = step if step in survey.steps else (step[0], step[1][:-1])
    return next((n for n, each in enumerate(survey.steps) if each == wanted), len(survey.steps))
