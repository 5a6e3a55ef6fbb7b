"""Whether two runs agree, and if not, which op is to blame."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from lowering.ir.graph import Graph, Node, Var
from xtensor._base.source import user_source
from xtensor._checks.sites import Site, iteration_of
from xtensor._reference.interpreter import Arrays, promoted
from xtensor._verdict.demands import Demands, strictest
from xtensor._verdict.fusion import first_wrong
from xtensor._verdict.hidden_sums import JUMPS
from xtensor._verdict.judge import (
    NON_FINITE,
    Fault,
    bits_differ,
    fault_at,
    half_the_digits_differ,
    identical,
    is_inexact,
    kinds_between,
    largest_difference,
    outcomes_differ,
)
from xtensor._verdict.report import Difference, Report
from xtensor._verdict.run import LiveRun, Run, Step, Survey
from xtensor.errors import RecordError

_BITS, _OUTCOME = 0, 1  # which of a step's digests
_DIFFER = {_BITS: bits_differ, _OUTCOME: outcomes_differ}  # the test that each digest stands for
_EVERY_OUTPUT = -1  # as a set of bits
_REORDERED = (
    "On {}, reading the results of ops changed the order of some sums. Each op was checked in that run, and the plain "
    "run is as close to it as other orders allow."
)


def _require_same_work(a: Run, b: Run) -> None:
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


def decide(a: Run, b: Run, demands: Demands, notes: Sequence[str] = ()) -> Report:
    """Where nothing is demanded, a record's own demands hold."""
    _require_same_work(a, b)
    if demands == Demands():
        demands = strictest([run.demands for run in (a, b) if not isinstance(run, LiveRun)])
    if a.origin.label == b.origin.label:
        for n, run in enumerate((a, b), 1):
            run.origin = dataclasses.replace(run.origin, label=f"{run.origin.label} (side {n})")
    labels = a.origin.label, b.origin.label
    pairs = dict(zip(a.outputs, zip(a.outputs.values(), b.outputs.values())))
    outputs = {
        name: fault_at(wrong, dict(zip(labels, pair)))
        for name, pair in pairs.items()
        if (wrong := bits_differ(*pair)).any()
    }
    largest = {name: largest_difference(*pair) for name, pair in pairs.items()}
    first, differences = None, []
    is_live = isinstance(a, LiveRun) or isinstance(b, LiveRun)
    too_far = demands.exact or any(demands.exceeded(*pair) for pair in pairs.values())
    only_non_finite = bool(outputs) and demands.only_non_finite and is_live and not too_far
    if outputs:
        search = _Search(a, b, only_non_finite)
        differences = search.differences()
        first = next((each for each in differences if demands.counts(each.kind)), None)
        if first is None or first.kind == "unchecked":
            first = search.beyond(demands) or first
        if first is not None:
            differences = [each for each in differences if each.kind != first.kind]
            differences = sorted([first, *differences], key=lambda each: each.kind not in NON_FINITE)
        notes = [*notes, *[_REORDERED.format(x) for x, survey in zip(labels, search.surveys) if survey.reordered]]
    return Report(
        a.name, (a.origin, b.origin), first, outputs, tuple(notes), tuple(differences), largest, only_non_finite
    )


class _Search:
    def __init__(self, a: Run, b: Run, only_non_finite: bool) -> None:
        self.runs = a, b
        self.only_non_finite = only_non_finite
        self.labels = a.origin.label, b.origin.label
        self.surveys = a.survey(b, only_non_finite), b.survey(a, only_non_finite)
        self.live = [run for run in self.runs if isinstance(run, LiveRun)]
        # A live side knows where the lines are now.
        self.sites = self.surveys[not isinstance(a, LiveRun)].sites

    def _difference(self, step: Step, kind: str, fault: Fault | None, side: str | None = None) -> Difference:
        turns = tuple((self.sites[site], number) for site, number in step[1])
        values = {} if fault is None else vars(fault)
        where = {"iteration": iteration_of(turns), "turns": turns, **vars(self.sites[step[0]])}
        fields: dict[str, Any] = values | where | {"kind": kind, "side": side, "fused": False}
        return Difference(**fields)

    def _outputs(self, test: Callable[[np.ndarray, np.ndarray], Any]) -> int:
        """A bit for each output that passes."""
        pairs = zip(*[run.outputs.values() for run in self.runs])
        return sum(bool(not identical([x], [y]) and test(x, y)) << n for n, (x, y) in enumerate(pairs))

    def _name(self, outputs: int) -> str:
        """The name of the first of `outputs`."""
        return list(self.runs[0].outputs)[(outputs & -outputs).bit_length() - 1]

    def _reaches(self, step: Step) -> int:
        return self.surveys[0].reaches[step[0]]

    def _findings(self) -> list[tuple[Step, Difference]]:
        """The ops that are outside their bounds, in the order of execution."""
        found = []
        for label, survey, other in zip(self.labels, self.surveys, self.surveys[::-1]):
            for step, fault, fused in survey.findings:
                if fused or survey.steps[step] != other.steps.get(step):  # sides that are wrong alike still agree
                    difference = self._difference(step, fault.kind, fault, label)
                    found.append((_position(survey, step), step, dataclasses.replace(difference, fused=fused)))
        return [(step, difference) for _, step, difference in sorted(found, key=lambda item: item[0])]

    def differences(self) -> list[Difference]:
        """The first of each kind."""
        findings, firsts = self._findings(), {}
        for kind in NON_FINITE:
            if outputs := self._outputs(lambda x, y, kind=kind: kind in kinds_between(x, y)):  # type: ignore[misc]
                firsts[kind] = self._behind(kind, outputs, findings)
        blamed = 0
        for step, difference in sorted(findings, key=lambda item: item[1].kind not in NON_FINITE):
            firsts.setdefault(difference.kind, difference)
            blamed |= self._reaches(step)
        if self.only_non_finite:
            return [difference for kind, difference in firsts.items() if kind in NON_FINITE]
        if any(finding.fused for survey in self.surveys for finding in survey.findings):
            blamed = _EVERY_OUTPUT  # the search ended at that fault, which may have hidden others
        if outputs := self._outputs(lambda x, y: True) & ~(self.surveys[0].rounded | self.surveys[1].rounded) & ~blamed:
            difference = self._parting(outputs, _BITS, None)
            firsts.setdefault(difference.kind, difference)
            blamed |= outputs
        if outputs := self._outputs(lambda x, y: not is_inexact(x)) & ~blamed:
            firsts["rounding"] = self._parting(outputs, _OUTCOME, "rounding")
        elif flip := self._first_flip(self._outputs(half_the_digits_differ) & ~blamed):
            firsts["rounding"] = self._at(flip, _BITS, "rounding")
        for step in filter(None, [survey.unchecked for survey in self.surveys]):
            firsts.setdefault("unchecked", self._difference(step, "unchecked", None))
        return list(firsts.values())

    def beyond(self, demands: Demands) -> Difference | None:
        """Outputs that are further apart than `exact`, `rtol` and `atol` allow."""
        outputs = self._outputs(lambda x, y: demands.exact or demands.exceeded(x, y))
        return self._parting(outputs, _BITS, None if demands.exact else "rounding") if outputs else None

    def _behind(self, kind: str, outputs: int, findings: list[tuple[Step, Difference]]) -> Difference:
        """Why `outputs` differ in NaN or infinities: an op that differs so, or else the last one that is outside its
        bound before the sides first differ so, or else the op at which they do."""
        upstream = [(step, difference) for step, difference in findings if self._reaches(step) & outputs]
        causes = [item for item in upstream if item[1].kind == kind][:1]
        if not causes and (parting := self._first_step(outputs, _OUTCOME)):
            survey = self.surveys[0]
            causes = [item for item in upstream if _position(survey, item[0]) <= _position(survey, parting)]
        if upstream:
            step, difference = (causes or upstream)[-1]
            return dataclasses.replace(difference, kind=kind, output=self._name(outputs & self._reaches(step)))
        return dataclasses.replace(self._parting(outputs, _OUTCOME, kind), output=self._name(outputs))

    def _first_flip(self, outputs: int) -> Step | None:
        """The first condition or index that differs on the way to `outputs`."""
        steps = [self._first_step(outputs, _OUTCOME), self._first_step(outputs, _BITS, JUMPS)]
        return min(filter(None, steps), key=lambda step: _position(self.surveys[0], step), default=None)

    def _first_step(self, outputs: int, digest: int, ops: Collection[str] = ()) -> Step | None:
        ours, theirs = self.surveys
        for step, found in ours.steps.items() if outputs else ():
            differs = found[digest] != theirs.steps.get(step, found)[digest]
            if differs and self._reaches(step) & outputs and (not ops or self.sites[step[0]].op in ops):
                return step
        return None

    def _at(self, step: Step, digest: int, kind: str | None) -> Difference:
        fault = None
        if len(self.live) == 2:
            (operands, first), (_, second) = (run.replay(step) for run in self.live)
            node = self.live[0].nodes[step[0]]
            fault = self._between(first, second, digest, node, promoted(node, operands))
        return self._difference(step, kind or (fault.kind if fault else "value"), fault)

    def _parting(self, outputs: int, digest: int, kind: str | None) -> Difference:
        """Where the sides first differ on the way to `outputs`."""
        if step := self._first_step(outputs, digest):
            return self._at(step, digest, kind)
        if found := self._first_fused(digest, kind):
            return found
        pair = [run.outputs[self._name(outputs)] for run in self.runs]
        fault = fault_at(np.asarray(bits_differ(*pair)), dict(zip(self.labels, pair)))
        last = [n for n, reached in enumerate(self.surveys[0].reaches) if reached & outputs & -outputs]
        self.sites = [*self.sites, Site.at("result", user_source())]
        return self._difference((last[-1] if last else -1, ()), kind or fault.kind, fault)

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
            return [var for var, x, y in zip(start.outputs, *both(start)) if _DIFFER[digest](x, y).any()]

        found = first_wrong(a.graph, wrong_in)
        fault = found and self._between(*both(found[1]), digest)
        return self._difference((a.numbers[found[0]], ()), kind or fault.kind, fault) if found and fault else None

    def _between(
        self, first: Arrays, second: Arrays, digest: int, node: Node | None = None, operands: Arrays = ()
    ) -> Fault | None:
        for pair in zip(first, second):
            wrong = np.asarray(_DIFFER[digest](*pair))
            if wrong.any():
                return fault_at(wrong, dict(zip(self.labels, pair)), node=node, operands=operands)
        return None


def _position(survey: Survey, step: Step) -> int:
    """When a step ran. A fault of a loop itself names one of its turns, and counts as the whole loop."""
    wanted = step if step in survey.steps else (step[0], step[1][:-1])
    return next((n for n, each in enumerate(survey.steps) if each == wanted), len(survey.steps))
