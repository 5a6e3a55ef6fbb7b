"""One side's run of a function: its outputs, and what each op did. A record stores exactly this."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from lowering.ir.graph import Graph, Node, Var
from xtensor._base.source import user_source
from xtensor._compare.fusion import Audit, FusedFault
from xtensor._compare.judge import Fault, digests, identical, judge, judge_whole
from xtensor._compare.reference.interpreter import Arrays, may_round
from xtensor._compare.reference.walk import Path, Walker
from xtensor._compare.sides import Provenance, Side
from xtensor._compare.subject import Subject, with_data
from xtensor._core.sites import Site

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
    gave_up: bool = False


@dataclasses.dataclass
class Run:
    origin: Provenance
    name: str
    fingerprint: str
    inputs: list[np.ndarray]
    outputs: dict[str, np.ndarray]

    def survey(self, peer: Run | None) -> Survey:
        raise NotImplementedError


class LiveRun(Run):
    def __init__(self, subject: Subject, side: Side) -> None:
        outputs = dict(zip(subject.output_names, with_data(side.run(subject.graph, subject.arguments))))
        super().__init__(side.origin(), subject.name, subject.fingerprint, subject.inputs, outputs)
        self.side, self.graph = side, subject.flat
        self.nodes = list(self.graph.walk())
        self.numbers = {node: n for n, node in enumerate(self.nodes)}

    def step_of(self, node: Node, path: Path) -> Step:
        return self.numbers[node], tuple((self.numbers[turn.node], turn.number) for turn in path)

    def survey(self, peer: Run | None) -> Survey:
        reaches, here = _reaches(self.graph), user_source()
        survey = Survey([Site.of(node, here) for node in self.nodes], [reaches[node] for node in self.nodes], 0, {}, [])
        for node in filter(may_round, self.graph.nodes):
            survey.rounded |= reaches[node]
        stepped = _Surveyor(self, peer if isinstance(peer, LiveRun) else None, survey).run(self.graph, self.inputs)
        outputs = list(self.outputs.values())
        if not self.side.compiles:  # its plain run used no pass, so this checks those that flattened the graph
            fault = judge_whole({"as traced": outputs, "flattened": stepped}, rounds=False)
            if fault and self.nodes:
                survey.findings.append(Finding(self.step_of(self.graph.nodes[-1], ()), fault, True))
        elif not identical(stepped, outputs):
            del stepped
            audit = Audit(self.side)
            try:
                audit.check(self.graph, self.inputs, outputs)
            except FusedFault as found:
                survey.findings.append(Finding(self.step_of(found.node, found.path), found.fault, True))
            survey.gave_up = audit.gave_up
        self.origin = dataclasses.replace(self.side.origin(), label=self.origin.label)  # more may have been modelled
        return survey

    def replay(self, step: Step) -> tuple[Arrays, Arrays]:
        """The operands and results of one step of the survey."""
        try:
            _Replayer(self, step).run(self.graph, self.inputs)
        except _Reached as reached:
            return reached.args
        raise LookupError(step)


class _Surveyor(Walker):
    """Judges each op on this side's own inputs. Where a live peer gives the same bits for those, the two agree, and
    the reference is not needed."""

    def __init__(self, run: LiveRun, peer: LiveRun | None, survey: Survey) -> None:
        self.owner, self.peer, self.survey = run, peer, survey
        self.faulty: set[Node] = set()

    def step(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        results = super().step(node, operands, path)
        self.survey.steps[self.owner.step_of(node, path)] = digests(results)
        return results

    def apply(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        side, peer = self.owner.side, self.peer
        results = side.step(node, operands)
        if not side.compiles or node in self.faulty or (peer and self.faulty):
            return results
        computed = {self.owner.origin.label: results}
        if peer and peer.side.compiles:
            computed[peer.origin.label] = peer.side.step(peer.nodes[self.owner.numbers[node]], operands)
            if identical(results, computed[peer.origin.label]):
                return results
        fault = judge(node, operands, computed)
        if fault is not None:
            self.faulty.add(node)
            self.survey.findings.append(Finding(self.owner.step_of(node, path), fault, False))
        return results


class _Reached(Exception):
    pass


class _Replayer(Walker):
    def __init__(self, run: LiveRun, wanted: Step) -> None:
        self.owner, self.wanted = run, wanted

    def step(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        control = node.instruction.subgraphs
        results = super().step(node, operands, path) if control else self.owner.side.step(node, operands)
        if self.owner.step_of(node, path) == self.wanted:
            raise _Reached(operands, results)
        return results


def _reaches(graph: Graph) -> dict[Node, int]:
    bits: dict[Var, int] = {}
    for n, var in enumerate(graph.outputs):
        bits[var] = bits.get(var, 0) | 1 << n
    found = {}
    for node in reversed(graph.nodes):
        reached = 0
        for var in node.outputs:
            reached |= bits.get(var, 0)
        for var in node.inputs:
            bits[var] = bits.get(var, 0) | reached
        found[node] = reached
        found.update((inner, reached) for subgraph in node.instruction.subgraphs for inner in subgraph.walk())
    return found
