"""One side's run of a function: its outputs, and what each op did. A record stores exactly this."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from lowering.expand import control
from lowering.ir.graph import Graph, Node, Var
from xtensor._base.source import user_source
from xtensor._checks.sites import Site
from xtensor._reference.interpreter import Arrays, rounded_outputs
from xtensor._reference.walk import Path
from xtensor._sides.side import Alone, Note, Provenance, Side
from xtensor._sides.subject import Subject, with_data
from xtensor._verdict.demands import Demands
from xtensor._verdict.fusion import Audit, FusedFault
from xtensor._verdict.hidden_sums import reordering_explains
from xtensor._verdict.judge import (
    Fault,
    digests,
    faults_of,
    identical,
    is_inexact,
    judge_whole,
    outcomes_differ,
    same_non_finite,
)
from xtensor._verdict.non_finite import behind_non_finite
from xtensor._verdict.witness import NonFiniteWitness, Unexplained, Witness

Turns = tuple[tuple[int, int], ...]  # for each enclosing loop or branch, its site and its turn
Step = tuple[int, Turns]  # one execution of the op at a site


class Finding(NamedTuple):
    step: Step
    fault: Fault
    fused: bool


@dataclasses.dataclass
class Survey:
    """A run op by op. Sites are numbered in the order of `Graph.walk`."""

    sites: list[Site]
    reaches: list[int]  # for each site, a bit for each output that depends on it
    rounded: int  # a bit for each output that depends on an op that may round
    steps: dict[Step, tuple[int, int]]  # the `digests` of each step's results, in the order of execution
    findings: list[Finding]
    unchecked: Step | None = None  # where the search for a legal run gave up
    reordered: bool = False  # only a run that gave its inner results could be checked op by op


@dataclasses.dataclass
class Run:
    origin: Provenance
    name: str
    fingerprint: str
    inputs: list[np.ndarray]
    outputs: dict[str, np.ndarray]
    demands: Demands  # those that a record was made with

    def survey(self, peer: Run | None, only_non_finite: bool = False) -> Survey:
        """With `only_non_finite`, faults that lead to no NaN or infinity may be left unfound."""
        raise NotImplementedError


class LiveRun(Run):
    def __init__(self, subject: Subject, side: Side) -> None:
        outputs = dict(zip(subject.output_names, with_data(side.run(subject.graph, subject.arguments))))
        super().__init__(side.origin(), subject.name, subject.fingerprint, subject.inputs, outputs, Demands())
        self.side, self.graph = side, subject.flat
        self.nodes = list(self.graph.walk())
        self.numbers = {node: n for n, node in enumerate(self.nodes)}
        self._walker: Alone = Alone(side)  # the one whose steps the survey holds

    def step_of(self, node: Node, path: Path) -> Step:
        return self.numbers[node], tuple((self.numbers[turn.node], turn.number) for turn in path)

    def survey(self, peer: Run | None, only_non_finite: bool = False) -> Survey:
        reaches, here = _reaches(self.graph), user_source()
        rounded = sum(mark << n for n, mark in enumerate(rounded_outputs(self.graph)))
        survey = Survey([Site.of(node, here) for node in self.nodes], [reaches[x] for x in self.nodes], rounded, {}, [])
        title = f"Checking {self.name} on {self.origin.label}"
        with tqdm(desc=title, total=_count_steps(self.graph), unit="op", leave=False, disable=None) as progress:

            def note(node: Node, path: Path, operands: Arrays, results: Arrays) -> None:
                survey.steps[self.step_of(node, path)] = digests(results)
                progress.update()

            # A wrong value may be the cause of a NaN that only one side has, so that calls for the strict witness.
            ignores_digits = only_non_finite and peer is not None and self._same_non_finite(peer)
            witness = NonFiniteWitness(self.side, note) if ignores_digits else Witness(self.side, note)
            if not (self.side.compiles and self._witnessed(survey, witness)):
                survey.steps.clear()
                progress.reset()
                self._op_by_op(survey, peer if isinstance(peer, LiveRun) else None, note, only_non_finite)
        self.origin = dataclasses.replace(self.side.origin(), label=self.origin.label)  # more may have been modelled
        return survey

    def _same_non_finite(self, peer: Run) -> bool:
        return same_non_finite(list(self.outputs.values()), list(peer.outputs.values()))

    def _witnessed(self, survey: Survey, witness: Witness) -> bool:
        plain = list(self.outputs.values())
        try:
            observed = witness.run(self.graph, self.inputs)
        except Unexplained:
            return False
        if not witness.agree(observed, plain):
            if not reordering_explains(self.graph, self.inputs, plain, observed):
                return False
            survey.reordered = True
        self._walker = witness
        return True

    def _op_by_op(self, survey: Survey, peer: LiveRun | None, note: Note, only_non_finite: bool) -> None:
        def add(found: FusedFault) -> None:
            survey.findings.append(Finding(self.step_of(found.node, found.path), found.fault, True))

        def note_outcome(node: Node, path: Path, operands: Arrays, results: Arrays) -> None:
            if (step := self.step_of(node, path)) in survey.steps:
                survey.steps[step] = survey.steps[step][0], digests(results)[1]

        stepped, outputs = _Surveyor(self, peer, survey, note).run(self.graph, self.inputs), list(self.outputs.values())
        if identical(stepped, outputs):
            return
        if not self.side.compiles:  # its plain run used no pass, so this checks those that flattened the graph
            fault = judge_whole({"as traced": outputs, "flattened": stepped})
            if fault and self.nodes:
                add(FusedFault(self.graph.nodes[-1], (), fault))
            return
        changed = [
            v for v, x, y in zip(self.graph.outputs, stepped, outputs) if is_inexact(x) and outcomes_differ(x, y).any()
        ]
        del stepped
        cause = behind_non_finite(self.side, self.graph, self.inputs, changed) if changed else None
        non_finite_are_explained = cause is not None or not changed
        if not (only_non_finite and non_finite_are_explained):
            audit = Audit(self.side, note_outcome)
            try:
                audit.check(self.graph, self.inputs, outputs)
            except FusedFault as found:
                add(found)
            survey.unchecked = audit.unchecked and self.step_of(*audit.unchecked)
        if cause is not None:
            add(cause)

    def replay(self, step: Step) -> tuple[Arrays, Arrays]:
        """The operands and results of one step of the survey."""

        def note(node: Node, path: Path, operands: Arrays, results: Arrays) -> None:
            if self.step_of(node, path) == step:
                raise _Reached(operands, results)

        try:
            self._walker.note = note
            self._walker.run(self.graph, self.inputs)
        except _Reached as reached:
            return reached.args
        raise LookupError(step)


class _Surveyor(Alone):
    """Judges each op on this side's own inputs. Where a live peer gives the same bits for those, the two agree, and
    the reference is not needed."""

    def __init__(self, run: LiveRun, peer: LiveRun | None, survey: Survey, note: Note) -> None:
        super().__init__(run.side, note)
        self.owner, self.peer, self.survey = run, peer, survey
        self.found: set[tuple[Node, str]] = set()

    def apply(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        side, peer = self.side, self.peer
        results = side.step(node, operands)
        if not side.compiles:
            return results
        computed = {self.owner.origin.label: results}
        if peer and peer.side.compiles:
            computed[peer.origin.label] = peer.side.step(peer.nodes[self.owner.numbers[node]], operands)
            if identical(results, computed[peer.origin.label]):
                return results
        for fault in faults_of(node, operands, computed):
            if (node, fault.kind) not in self.found:
                self.found.add((node, fault.kind))
                self.survey.findings.append(Finding(self.owner.step_of(node, path), fault, False))
        return results


class _Reached(Exception):
    pass


def _count_steps(graph: Graph) -> int:
    """A guess, since it takes a `while` to run once."""
    inner = [(node.instruction.params.get("length", 1), node.instruction.subgraphs) for node in graph.nodes]
    return sum(1 + turns * max(map(_count_steps, graphs), default=0) for turns, graphs in inner)


def _reaches(graph: Graph, outputs: Sequence[int] | None = None) -> dict[Node | Var, int]:
    """For each node and value, a bit for each output of the program that depends on it."""
    found: defaultdict[Node | Var, int] = defaultdict(int)
    for n, var in enumerate(graph.outputs):
        found[var] |= 1 << n if outputs is None else outputs[n]
    for node in reversed(graph.nodes):
        found[node] = functools.reduce(operator.or_, [found[var] for var in node.outputs], 0)
        for var in node.inputs:
            found[var] |= found[node]
        for subgraph in node.instruction.subgraphs:
            found.update(dict.fromkeys(subgraph.walk(), found[node]))
        if node.instruction.subgraphs and node.instruction.op is not control.switch_op:
            found.update(_reaches_in_body(node, [found[var] for var in node.outputs]))
    return found


def _reaches_in_body(loop: Node, results: list[int]) -> dict[Node | Var, int]:
    (*conditions, body), (fixed, carried, _) = loop.instruction.subgraphs, loop.instruction.groups
    tested = {var for condition in conditions for node in condition.nodes for var in node.inputs}
    for condition in conditions:  # what ends the loop decides all of its results
        everything, carries = functools.reduce(operator.or_, results, 0), condition.inputs[fixed:]
        results = [everything if var in tested or var in condition.outputs else x for var, x in zip(carries, results)]
    while True:
        found = _reaches(body, results)
        grown = [x | found[var] for x, var in zip(results, body.inputs[fixed : fixed + carried])] + results[carried:]
        if grown == results:
            return found
        results = grown
