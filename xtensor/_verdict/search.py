"""Finds the ops that are to blame for the outputs in which two runs differ. Outputs are named by their numbers."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from lowering.ir.graph import Graph, Node, Var
from xtensor._base.source import user_source
from xtensor._checks.sites import Site, iteration_of
from xtensor._reference.interpreter import promoted
from xtensor._reference.table import Arrays
from xtensor._verdict.bisection import TwoRuns
from xtensor._verdict.demands import Demands
from xtensor._verdict.dependence import mask_of, outputs_in
from xtensor._verdict.elements import (
    NON_FINITE,
    Digests,
    bits_differ,
    half_the_digits_differ,
    identical,
    is_inexact,
    kinds_between,
    outcomes_differ,
)
from xtensor._verdict.faults import Fault, fault_at
from xtensor._verdict.live import LiveRun
from xtensor._verdict.perturbation import JUMPS
from xtensor._verdict.report import Difference
from xtensor._verdict.run import Run, StepId


class _Criterion(NamedTuple):
    """What counts as a difference: as a checksum of a step, and as a test of elements."""

    checksum: Callable[[Digests], int]
    differ: Callable[[np.ndarray, np.ndarray], np.ndarray]


_BITS = _Criterion(operator.attrgetter("bits"), bits_differ)
_OUTCOMES = _Criterion(operator.attrgetter("outcomes"), outcomes_differ)


class _Suspect(NamedTuple):
    """A step that is outside its op's bound on one side."""

    step: StepId
    difference: Difference


class BlameSearch:
    """Surveys two runs of the same work, and explains their differences from the surveys."""

    def __init__(self, a: Run, b: Run, only_non_finite: bool) -> None:
        self.labels = (a.origin.label, b.origin.label)
        self.surveys = (a.survey(b, only_non_finite), b.survey(a, only_non_finite))
        self._only_non_finite = only_non_finite
        self._live = [run for run in (a, b) if isinstance(run, LiveRun)]
        self._names = list(a.outputs)
        self._pairs = list(zip(a.outputs.values(), b.outputs.values()))
        self._unequal = {n for n, (x, y) in enumerate(self._pairs) if not identical([x], [y])}
        # A record's source lines may have moved since it was written, so a live side's lines are preferred.
        self._sites = self.surveys[0].sites if isinstance(a, LiveRun) else self.surveys[1].sites

    def first_of_each_kind(self) -> list[Difference]:
        """Returns the first difference of each kind, with NaN and infinity before the other kinds."""
        suspects = self._suspects()
        firsts: dict[str, Difference] = {}
        for kind in NON_FINITE:
            if outputs := self._outputs_where(functools.partial(_differ_in_kind, kind)):
                firsts[kind] = self._behind_non_finite(kind, outputs, suspects)
        for _, difference in sorted(suspects, key=lambda suspect: suspect.difference.kind not in NON_FINITE):
            firsts.setdefault(difference.kind, difference)
        if self._only_non_finite:
            return [difference for kind, difference in firsts.items() if kind in NON_FINITE]

        unexplained = self._unexplained_by(suspects)
        rounded = outputs_in(self.surveys[0].rounded | self.surveys[1].rounded, unexplained)
        if should_be_exact := unexplained - rounded:
            difference = self._parting(should_be_exact, _BITS, None)
            firsts.setdefault(difference.kind, difference)
        if difference_by_rounding := self._changed_by_rounding(rounded):
            firsts["rounding"] = difference_by_rounding
        for survey in self.surveys:
            if survey.unchecked is not None:
                firsts.setdefault("unchecked", self._difference(survey.unchecked, "unchecked", None))
        return list(firsts.values())

    def beyond(self, demands: Demands) -> Difference | None:
        """Explains the outputs that are further apart than `exact`, `rtol` and `atol` allow, if there are any."""
        if demands.exact:
            return self._parting(self._unequal, _BITS, None)
        if outputs := self._outputs_where(demands.exceeded):
            return self._parting(outputs, _BITS, "rounding")
        return None

    def _outputs_where(self, test: Callable[[np.ndarray, np.ndarray], bool]) -> set[int]:
        """Returns the outputs whose bits differ and whose two values pass `test`."""
        return {n for n in self._unequal if test(*self._pairs[n])}

    def _reached_by(self, step: StepId, outputs: Iterable[int]) -> set[int]:
        """Returns the members of `outputs` that depend on `step`."""
        return outputs_in(self.surveys[0].reaches[step.site], outputs)

    def _suspects(self) -> list[_Suspect]:
        """Returns the steps that are outside their bounds, in the order of execution."""
        found = []
        for label, survey, other in zip(self.labels, self.surveys, reversed(self.surveys)):
            for step, fault, fused in survey.findings:
                if not fused and survey.steps[step] == other.steps.get(step):
                    continue  # sides that are wrong in the same way still agree
                difference = self._difference(step, fault.kind, fault)
                difference = dataclasses.replace(difference, side=label, fused=fused)
                found.append((survey.position(step), _Suspect(step, difference)))
        found.sort(key=operator.itemgetter(0))
        return [suspect for _, suspect in found]

    def _unexplained_by(self, suspects: list[_Suspect]) -> set[int]:
        """Returns the outputs that differ although they depend on none of the `suspects`."""
        if any(finding.fused for survey in self.surveys for finding in survey.findings):
            return set()  # the audit ended at that fault, which may have hidden others
        unexplained = set(self._unequal)
        for suspect in suspects:
            unexplained -= self._reached_by(suspect.step, unexplained)
        return unexplained

    def _behind_non_finite(self, kind: str, outputs: set[int], suspects: list[_Suspect]) -> Difference:
        """Explains why `outputs` differ in `kind`, which is "nan" or "inf"."""
        upstream = [suspect for suspect in suspects if self._reached_by(suspect.step, outputs)]
        if not upstream:
            difference = self._parting(outputs, _OUTCOMES, kind)
            return dataclasses.replace(difference, output=self._names[min(outputs)])
        step, difference = self._likeliest_cause(kind, outputs, upstream)
        first_output = min(self._reached_by(step, outputs))
        return dataclasses.replace(difference, kind=kind, output=self._names[first_output])

    def _likeliest_cause(self, kind: str, outputs: set[int], upstream: list[_Suspect]) -> _Suspect:
        """Picks the first suspect whose own fault is of `kind`, or else the last one before the outcomes part."""
        for suspect in upstream:
            if suspect.difference.kind == kind:
                return suspect
        parting = self._first_differing_step(outputs, _OUTCOMES)
        if parting is not None:
            position = self.surveys[0].position
            for suspect in reversed(upstream):
                if position(suspect.step) <= position(parting):
                    return suspect
        return upstream[-1]

    def _changed_by_rounding(self, outputs: set[int]) -> Difference | None:
        """Finds the condition or index where legal rounding first changes the outcome, on the way to `outputs`."""
        if integers := {n for n in outputs if not is_inexact(self._pairs[n][0])}:
            return self._parting(integers, _OUTCOMES, "rounding")
        far_apart = {n for n in outputs if half_the_digits_differ(*self._pairs[n])}
        candidates = [
            self._first_differing_step(far_apart, _OUTCOMES),
            self._first_differing_step(far_apart, _BITS, ops=JUMPS),
        ]
        flips = [step for step in candidates if step is not None]
        if not flips:
            return None
        return self._difference_with_values(min(flips, key=self.surveys[0].position), _BITS, "rounding")

    def _first_differing_step(
        self, outputs: set[int], criterion: _Criterion, ops: Collection[str] | None = None
    ) -> StepId | None:
        """Returns the first step that differs and leads to one of `outputs`. If `ops` are given, only those count."""
        if not outputs:
            return None
        first, second = self.surveys
        wanted = mask_of(outputs)
        for step, ours in first.steps.items():
            theirs = second.steps.get(step)
            if theirs is None or criterion.checksum(ours) == criterion.checksum(theirs):
                continue
            if first.reaches[step.site] & wanted and (ops is None or self._sites[step.site].op in ops):
                return step
        return None

    def _parting(self, outputs: set[int], criterion: _Criterion, kind: str | None) -> Difference:
        """Finds where the sides first differ on the way to `outputs`. Without a `kind`, the values decide the kind."""
        step = self._first_differing_step(outputs, criterion)
        if step is not None:
            return self._difference_with_values(step, criterion, kind)
        return self._parting_when_fused(criterion, kind) or self._parting_at_output(min(outputs), kind)

    def _parting_when_fused(self, criterion: _Criterion, kind: str | None) -> Difference | None:
        """Bisects the two compiled programs. Their runs op by op agree, so the order of a fused sum must matter."""
        if len(self._live) < 2:
            return None
        a, b = self._live

        def run_both(prefix: Graph) -> tuple[Arrays, Arrays]:
            return a.side.run(prefix, a.inputs), b.side.run(_twin_of(prefix, a, b), b.inputs)

        runs = TwoRuns(run_both, lambda x, y: criterion.differ(x, y).any())
        culprit = runs.first_parting(a.graph)
        if culprit is None:
            return None
        fault = self._fault_between(*run_both(culprit.prefix), criterion)
        if fault is None:
            return None
        return self._difference(a.step_id(culprit.node, ()), kind or fault.kind, fault)

    def _parting_at_output(self, output: int, kind: str | None) -> Difference:
        """Blames the last op that leads to `output`, or the call itself if no op does."""
        pair = self._pairs[output]
        fault = fault_at(np.asarray(bits_differ(*pair)), dict(zip(self.labels, pair)))
        site = Site.at("result", user_source())
        for candidate, reached in zip(self._sites, self.surveys[0].reaches):
            if outputs_in(reached, [output]):
                site = candidate
        return _difference_at(site, (), kind or fault.kind, fault)

    def _difference_with_values(self, step: StepId, criterion: _Criterion, kind: str | None) -> Difference:
        """Describes a step that differs. Only two live sides can show its values, since a record holds checksums."""
        fault = None
        if len(self._live) == 2:
            a, b = self._live
            operands, first = a.replay(step)
            _, second = b.replay(step)
            node = a.nodes[step.site]
            fault = self._fault_between(first, second, criterion, node, promoted(node, operands))
        if kind is None:
            kind = "value" if fault is None else fault.kind
        return self._difference(step, kind, fault)

    def _fault_between(
        self, first: Arrays, second: Arrays, criterion: _Criterion, node: Node | None = None, operands: Arrays = ()
    ) -> Fault | None:
        """Describes the first pair of arrays that differs."""
        for pair in zip(first, second):
            wrong = np.asarray(criterion.differ(*pair))
            if wrong.any():
                return fault_at(wrong, dict(zip(self.labels, pair)), node=node, operands=operands)
        return None

    def _difference(self, step: StepId, kind: str, fault: Fault | None) -> Difference:
        turns = tuple((self._sites[site], number) for site, number in step.turns)
        return _difference_at(self._sites[step.site], turns, kind, fault)


def _difference_at(site: Site, turns: tuple[tuple[Site, int], ...], kind: str, fault: Fault | None) -> Difference:
    difference = Difference(**vars(site), kind=kind, side=None, fused=False, iteration=iteration_of(turns), turns=turns)
    if fault is None:
        return difference
    return dataclasses.replace(
        difference, dtype=fault.dtype, count=fault.count, size=fault.size, examples=fault.examples
    )


def _differ_in_kind(kind: str, x: np.ndarray, y: np.ndarray) -> bool:
    return kind in kinds_between(x, y)


def _twin_of(prefix: Graph, a: LiveRun, b: LiveRun) -> Graph:
    """Returns the part of `b`'s graph that matches `prefix`, a part of `a`'s. Their policies may differ."""
    twins = [b.nodes[a.site_numbers[node]] for node in prefix.nodes]
    twin_values: dict[Var, Var] = {}
    for node, twin in zip(prefix.nodes, twins):
        twin_values.update(zip(node.outputs, twin.outputs))
    return Graph(b.graph.inputs, twins, [twin_values[var] for var in prefix.outputs])
