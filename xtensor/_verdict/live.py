"""Runs a function on a side, and surveys that run when its outputs differ from another run's."""

from __future__ import annotations

import dataclasses

from tqdm import tqdm

from lowering.ir.graph import Graph, Node
from xtensor._base.source import user_source
from xtensor._checks.sites import Site
from xtensor._reference.table import Arrays
from xtensor._reference.walk import Nesting
from xtensor._sides.side import OpByOp, Side, StepListener
from xtensor._sides.subject import Subject, with_data
from xtensor._verdict.demands import Demands
from xtensor._verdict.dependence import mask_of, outputs_reached, rounded_outputs
from xtensor._verdict.elements import digests, identical, non_finite_differ, same_non_finite
from xtensor._verdict.fusion import Audit, FusedFault
from xtensor._verdict.judge import faults_of, judge_whole
from xtensor._verdict.non_finite import behind_non_finite
from xtensor._verdict.perturbation import order_explains_outputs
from xtensor._verdict.run import Finding, Run, StepId, Survey
from xtensor._verdict.witness import NonFiniteWitness, Unexplained, Witness


class LiveRun(Run):
    """A run in this process, which can be repeated op by op."""

    def __init__(self, subject: Subject, side: Side) -> None:
        results = with_data(side.run(subject.graph, subject.arguments))
        outputs = dict(zip(subject.output_names, results))
        super().__init__(side.origin(), subject.name, subject.fingerprint, subject.inputs, outputs, Demands())
        self.side = side
        self.graph = subject.flat
        self.nodes = list(self.graph.walk())
        self.site_numbers = {node: n for n, node in enumerate(self.nodes)}
        self._walker: OpByOp | Witness = OpByOp(side)  # it repeats the steps that the survey holds

    @property
    def _results(self) -> Arrays:
        return list(self.outputs.values())

    def step_id(self, node: Node, nesting: Nesting) -> StepId:
        turns = tuple((self.site_numbers[turn.node], turn.number) for turn in nesting)
        return StepId(self.site_numbers[node], turns)

    def survey(self, peer: Run | None, only_non_finite: bool = False) -> Survey:
        survey = self._empty_survey()
        title = f"Checking {self.name} on {self.origin.label}"
        with tqdm(desc=title, total=_estimate_steps(self.graph), unit="op", leave=False, disable=None) as progress:

            def on_step(node: Node, nesting: Nesting, operands: Arrays, results: Arrays) -> None:
                survey.steps[self.step_id(node, nesting)] = digests(results)
                progress.update()

            witness = self._witness(peer, only_non_finite, on_step)
            if not (self.side.compiles and self._passes_quick_check(survey, witness)):
                survey.steps.clear()
                progress.reset()
                live_peer = peer if isinstance(peer, LiveRun) else None
                self._check_op_by_op(survey, live_peer, on_step, only_non_finite)
        # A simulated side may have modelled more parts during the survey.
        self.origin = dataclasses.replace(self.side.origin(), label=self.origin.label)
        return survey

    def _empty_survey(self) -> Survey:
        caller = user_source()
        reached = outputs_reached(self.graph)
        return Survey(
            sites=[Site.of(node, caller) for node in self.nodes],
            reaches=[reached[node] for node in self.nodes],
            rounded=mask_of(n for n, is_rounded in enumerate(rounded_outputs(self.graph)) if is_rounded),
            steps={},
            findings=[],
        )

    def _witness(self, peer: Run | None, only_non_finite: bool, on_step: StepListener) -> Witness:
        # Wrong digits may be the cause of a NaN that only one side has. They are ignored only if there is no such NaN.
        if only_non_finite and peer is not None and same_non_finite(self._results, list(peer.outputs.values())):
            return NonFiniteWitness(self.side, on_step)
        return Witness(self.side, on_step)

    def _passes_quick_check(self, survey: Survey, witness: Witness) -> bool:
        try:
            observed = witness.run(self.graph, self.inputs)
        except Unexplained:
            return False
        if not witness.agree(observed, self._results):
            if not order_explains_outputs(self.graph, self.inputs, self._results, observed):
                return False
            survey.reordered = True
        self._walker = witness
        return True

    def _check_op_by_op(
        self, survey: Survey, peer: LiveRun | None, on_step: StepListener, only_non_finite: bool
    ) -> None:
        """Judges each op alone. If the ops alone do not give this run's outputs, it searches for a fused fault."""
        op_by_op = _Surveyor(self, peer, survey, on_step).run(self.graph, self.inputs)
        if identical(op_by_op, self._results):
            return
        if not self.side.compiles:
            # The reference ran the graph as traced, so the passes that flattened the graph made this difference.
            fault = judge_whole({"as traced": self._results, "flattened": op_by_op})
            if fault and self.nodes:
                self._add_fused(survey, FusedFault(self.graph.nodes[-1], (), fault))
            return

        pairs = zip(self.graph.outputs, op_by_op, self._results)
        changed = [var for var, alone, fused in pairs if non_finite_differ(alone, fused)]
        del op_by_op, pairs  # the searches below need the memory
        cause = behind_non_finite(self.side, self.graph, self.inputs, changed) if changed else None
        non_finite_are_explained = cause is not None or not changed
        if not (only_non_finite and non_finite_are_explained):
            self._audit(survey)
        if cause is not None:
            self._add_fused(survey, cause)

    def _audit(self, survey: Survey) -> None:
        """Searches for a legal run that gives this run's outputs. The survey takes the outcomes of its steps."""

        def update_outcomes(node: Node, nesting: Nesting, operands: Arrays, results: Arrays) -> None:
            step = self.step_id(node, nesting)
            if step in survey.steps:
                survey.steps[step] = survey.steps[step]._replace(outcomes=digests(results).outcomes)

        audit = Audit(self.side, update_outcomes)
        try:
            audit.check(self.graph, self.inputs, self._results)
        except FusedFault as found:
            self._add_fused(survey, found)
        if audit.unchecked is not None:
            survey.unchecked = self.step_id(*audit.unchecked)

    def _add_fused(self, survey: Survey, found: FusedFault) -> None:
        step = self.step_id(found.node, found.nesting)
        survey.findings.append(Finding(step, found.fault, fused=True))

    def replay(self, step: StepId) -> tuple[Arrays, Arrays]:
        """Runs the survey again as far as `step`, and returns the operands and the results of that step."""

        def stop_at_step(node: Node, nesting: Nesting, operands: Arrays, results: Arrays) -> None:
            if self.step_id(node, nesting) == step:
                raise _StepReached(operands, results)

        self._walker.on_step = stop_at_step
        try:
            self._walker.run(self.graph, self.inputs)
        except _StepReached as reached:
            return reached.operands, reached.results
        raise LookupError(step)


class _StepReached(Exception):
    def __init__(self, operands: Arrays, results: Arrays) -> None:
        self.operands = operands
        self.results = results


class _Surveyor(OpByOp):
    """Judges each op on this side's own operands, and adds the first fault of each op and kind to the survey.

    If a live peer gives the same bits for those operands, the two sides agree, and the reference is not needed.
    """

    def __init__(self, run: LiveRun, peer: LiveRun | None, survey: Survey, on_step: StepListener) -> None:
        super().__init__(run.side, on_step)
        self._run = run
        self._peer = peer
        self._survey = survey
        self._reported: set[tuple[Node, str]] = set()

    def apply(self, node: Node, operands: Arrays, nesting: Nesting) -> Arrays:
        results = self.side.step(node, operands)
        if not self.side.compiles:
            return results
        by_side = {self._run.origin.label: results}
        peer = self._peer
        if peer is not None and peer.side.compiles:
            twin = peer.nodes[self._run.site_numbers[node]]
            peer_results = peer.side.step(twin, operands)
            if identical(results, peer_results):
                return results
            by_side[peer.origin.label] = peer_results
        for fault in faults_of(node, operands, by_side):
            if (node, fault.kind) not in self._reported:
                self._reported.add((node, fault.kind))
                self._survey.findings.append(Finding(self._run.step_id(node, nesting), fault, fused=False))
        return results


def _estimate_steps(graph: Graph) -> int:
    """Counts the steps of a survey, for its progress bar. It assumes that a `while` runs once."""
    total = 0
    for node in graph.nodes:
        turns = node.instruction.params.get("length", 1)
        steps_per_turn = max(map(_estimate_steps, node.instruction.subgraphs), default=0)
        total += 1 + turns * steps_per_turn
    return total
