"""Finds differences that exist only when ops are compiled together.

A compiled program is right if some legal run, op by op, gives its outputs. The first candidate runs each op alone on
the device. A sum may be ordered otherwise once it is fused, so the next candidates take from the compiled program the
result of every op that may round, provided that the result is within its bound. If the outputs are still unexplained,
bisection finds the shortest prefix of the program that disagrees with the candidate. Its last op is to blame.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.expand import control
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from xtensor._reference.table import Arrays
from xtensor._reference.walk import ArrayWalker, Nesting, Turn, constant
from xtensor._sides.side import Side, StepListener, ignore_step
from xtensor._verdict.bisection import first_where, first_wrong
from xtensor._verdict.dependence import rounded_results
from xtensor._verdict.elements import Digests, digests, identical
from xtensor._verdict.faults import Fault
from xtensor._verdict.judge import judge, judge_whole
from xtensor._verdict.observing import SumCall, TransposedSums, observed_segments, untransposed
from xtensor._verdict.perturbation import order_explains_op
from xtensor._verdict.short_loops import cut_short

_ROUNDS = 4  # how many bisections may end at a legal difference before the search gives up


class FusedFault(Exception):
    """An op that is outside its bound only when it is compiled with its neighbours."""

    def __init__(self, node: Node, nesting: Nesting, fault: Fault) -> None:
        self.node = node
        self.nesting = nesting
        self.fault = fault


def leading_to(graph: Graph, values: Sequence[Var]) -> Graph:
    """Returns the part of `graph` that computes `values`. It takes the same arguments."""
    return remove_dead_code(Graph(graph.inputs, graph.nodes, values))


class Audit:
    """Searches for a legal run that gives the outputs of a compiled program.

    `on_step` is told the results of every step of every candidate run, so the results of the legal run come last.
    """

    def __init__(self, side: Side, on_step: StepListener = ignore_step) -> None:
        self.side = side
        self.on_step = on_step
        self.unchecked: tuple[Node, Nesting] | None = None  # where the search first gave up
        self._checked_control_flow: set[tuple[Node, Nesting, int]] = set()

    def check(self, graph: Graph, arguments: Arrays, outputs: Arrays, nesting: Nesting = ()) -> None:
        """Raises `FusedFault` unless a legal run gives `outputs`."""
        each_op_alone = _Candidate(self, graph, {}).run(graph, arguments, nesting)
        if identical(each_op_alone, outputs):
            return
        # Observing a sum's operands shows what happened before the sum, but may change the order of the sum itself.
        for with_operands in (True, False):
            if identical(self._run_observed(graph, arguments, nesting, with_operands), outputs):
                return
        self._explain(graph, arguments, outputs, nesting)

    def _run_observed(self, graph: Graph, arguments: Arrays, nesting: Nesting, with_operands: bool) -> Arrays:
        """Runs `graph` in segments that give their inner values, checks each segment, and returns the outputs."""
        values = dict(zip(graph.inputs, arguments))
        for segment, dead in observed_segments(graph, with_operands):
            given = [values[var] for var in segment.inputs]
            observed = self.side.run(segment, given)
            self._explain(segment, given, observed, nesting)
            values.update(zip(segment.outputs, observed))
            values = {var: x for var, x in values.items() if var not in dead}
        return [constant(var) if isinstance(var, Literal) else values[var] for var in graph.outputs]

    def _explain(self, graph: Graph, arguments: Arrays, outputs: Arrays, nesting: Nesting) -> None:
        """Bisects for the op at which a candidate run leaves the compiled one. If the op's fused results are legal,
        the candidate adopts them and the search goes on."""
        candidate = _Candidate(self, graph, dict(zip(graph.outputs, outputs)))

        def wrong_in(prefix: Graph) -> list[Var]:
            compiled = self.side.values_of(prefix, arguments)
            return [var for var, x in compiled.items() if digests([x]) != candidate.digests[var]]

        def legal_values(variables: Sequence[Var]) -> Arrays:
            return candidate.run(leading_to(graph, variables), arguments, nesting)

        for _ in range(_ROUNDS):
            if identical(candidate.run(graph, arguments, nesting), outputs):
                return
            culprit = first_wrong(graph, wrong_in)
            if culprit is None:
                break
            node, prefix = culprit
            observed = {var: x for var, x in self.side.values_of(prefix, arguments).items() if var in node.outputs}
            operands = legal_values(node.inputs)
            alone = self.side.step(node, operands)
            fused = [observed.get(var, x) for var, x in zip(node.outputs, alone)]
            fault = self.judge_fused(node, operands, fused, alone)
            if fault is not None and not order_explains_op(self.side, prefix, node, fused, legal_values):
                raise FusedFault(node, nesting, fault)
            candidate.observed |= observed
            candidate.excused.add(node)
        if self.unchecked is None:
            node = next(iter(candidate.excused), graph.nodes[-1])
            self.unchecked = (node, nesting)

    def judge_fused(self, node: Node, operands: Arrays, fused: Arrays, alone: Arrays) -> Fault | None:
        """Checks the results that a node gave in a compiled program. `alone` has the results that it gave by itself."""
        results = {self.side.label: fused, "the op alone": alone}
        if node.instruction.subgraphs:
            return judge_whole(results, rounded_results(node))
        return judge(node, operands, results)

    def check_control_flow(self, node: Node, operands: Arrays, results: Arrays, nesting: Nesting) -> None:
        """Checks each turn of a loop or a branch as a program of its own, then `results` against those turns."""
        key = (node, nesting, digests(operands).bits)
        if key in self._checked_control_flow:
            return
        self._checked_control_flow.add(key)
        walker = _TurnByTurn(self.side, self)
        by_turns = walker.step(node, operands, nesting)
        if identical(results, by_turns):
            return
        turns = list(walker.turns)
        if node.instruction.op is not control.switch_op and turns:

            def both_after(count: int) -> tuple[Arrays, Arrays]:
                loop, given = cut_short(node, operands, count)
                return self.side.step(loop, given), _TurnByTurn(self.side).step(loop, given, nesting)

            first_bad = first_where(lambda n: not identical(*both_after(n + 1)), 0, len(turns) - 1)
            results, by_turns = both_after(first_bad + 1)
            nesting = (*nesting, turns[first_bad])
        fault = judge_whole({self.side.label: results, "turn by turn": by_turns}, rounded_results(node))
        if fault is not None:
            raise FusedFault(node, nesting, fault)


class _Candidate(ArrayWalker):
    """A legal run. It runs each op alone, but adopts a result `observed` in the compiled program if that is legal."""

    def __init__(self, audit: Audit, graph: Graph, observed: dict[Var, np.ndarray]) -> None:
        self._audit = audit
        self.observed = observed
        self.excused: set[Node] = set()  # the nodes whose observed results the audit has found legal
        self.digests: dict[Var, Digests] = {}
        self._transposed_sums = TransposedSums(graph.nodes if observed else ())

    def step(self, node: Node, operands: Arrays, nesting: Nesting) -> Arrays:
        results = self._audit.side.step(node, operands)
        if node.instruction.subgraphs:
            self._audit.check_control_flow(node, operands, results, nesting)
        if self.observed:
            transposed_sum = self._transposed_sums.visit(node, operands)
            fused = [self.observed.get(var, x) for var, x in zip(node.outputs, results)]
            if self._is_legal(node, operands, fused, results, transposed_sum):
                results = fused
            for var, x in zip(node.outputs, results):
                self.digests[var] = digests([x])
        self._audit.on_step(node, nesting, operands, results)
        return results

    def _is_legal(
        self, node: Node, operands: Arrays, fused: Arrays, alone: Arrays, transposed_sum: SumCall | None
    ) -> bool:
        if node in self.excused or identical(fused, alone):
            return True
        if transposed_sum is None:
            return self._audit.judge_fused(node, operands, fused, alone) is None
        fused_sum = [untransposed(node, fused[0])]
        return self._audit.judge_fused(transposed_sum.node, transposed_sum.operands, fused_sum, operands) is None


class _TurnByTurn(ArrayWalker):
    """Runs one loop or branch in Python, and each of its graphs compiled. An `audit` checks each of those runs."""

    def __init__(self, side: Side, audit: Audit | None = None) -> None:
        self._side = side
        self._audit = audit
        self.turns: dict[Turn, None] = {}  # an ordered set, since a `while` runs two graphs in each turn

    def run(self, graph: Graph, arguments: Arrays, nesting: Nesting = ()) -> list[np.ndarray]:
        outputs = self._side.run(graph, arguments)
        self.turns[nesting[-1]] = None
        if self._audit is not None:
            self._audit.check(graph, arguments, outputs, nesting)
        return outputs
