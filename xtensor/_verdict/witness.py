"""The quick check of a compiled program: one more run, which also gives the operands and results of ops that may round.

The reference computes the exact ops in between. If that gives what the program gave, and every observed result is
within its bound, then the program is right as it was compiled, and no op needs a program of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lowering.dtypes import tensor_type
from lowering.expand import control
from lowering.ir.graph import Graph, Node, Var
from xtensor._reference.interpreter import Interpreter, may_round
from xtensor._reference.table import Arrays
from xtensor._reference.walk import Nesting
from xtensor._sides.side import Side, StepListener
from xtensor._verdict.elements import identical, same_non_finite
from xtensor._verdict.judge import has_non_finite_fault, judge
from xtensor._verdict.observing import TransposedSums, bytes_of, observed_segments, untransposed, values_to_observe

_LARGEST_STACKS = 64 << 20  # bytes of observed values that a scan may give; a larger scan is run turn by turn

_Observations = dict[Var, np.ndarray]


class Unexplained(Exception):
    """The quick check has failed, so the program must be checked op by op."""


class _ObservationPlan(NamedTuple):
    """How to check one graph."""

    segments: dict[Node, Graph]  # the programs to run, by their first node
    transposed_sums: TransposedSums
    rounding: set[Node]  # the ops that may round


class Witness(Interpreter):
    """Walks a graph beside a run that gives its inner values. It raises `Unexplained` at the first disagreement."""

    def __init__(self, side: Side, on_step: StepListener) -> None:
        self._side = side
        self.on_step = on_step
        self._plans: dict[int, _ObservationPlan] = {}  # by the id of the graph
        # For each scan that is observed as a whole, the output that stacks each observed value of its body.
        self._stack_outputs: dict[Node, dict[Var, Var]] = {}
        # The values of those outputs, for the scans that the walk is inside.
        self._stacks: dict[Node, _Observations] = {}

    def agree(self, first: Arrays, second: Arrays) -> bool:
        return identical(first, second)

    def _within_bound(self, node: Node, operands: Arrays, results: Arrays) -> bool:
        return judge(node, operands, {"": results}) is None

    def _with_observed_scans(self, graph: Graph) -> Graph:
        """Returns `graph` with more outputs, in which its scans give the observed values of every iteration."""
        nodes = []
        outputs = list(graph.outputs)
        for node in graph.nodes:
            observed = self._observed_scan(node) if node.instruction.op is control.scan_op else node
            nodes.append(observed)
            outputs += observed.outputs[len(node.outputs) :]
        return Graph(graph.inputs, nodes, outputs)

    def _observed_scan(self, scan: Node) -> Node:
        """Returns `scan` with an output for each observed value of its body, or unchanged if those are too large."""
        (body,) = scan.instruction.subgraphs
        made = body.producers()
        wanted = dict.fromkeys(var for var in values_to_observe(body, with_operands=True) if var in made)
        observed_body = self._with_observed_scans(Graph(body.inputs, body.nodes, [*body.outputs, *wanted]))
        observed = observed_body.outputs[len(body.outputs) :]
        length = scan.instruction.params["length"]
        stacks = [Var(tensor_type((length, *var.type.shape), var.type.dtype.strong)) for var in observed]
        if bytes_of(stacks) > _LARGEST_STACKS:
            return scan
        self._stack_outputs[scan] = dict(zip(observed, stacks))
        return scan.changed(scan.inputs, [*scan.outputs, *stacks], graphs=(observed_body,))

    def _plan(self, graph: Graph, already_observed: bool) -> _ObservationPlan:
        if id(graph) not in self._plans:
            segments = {}
            if not already_observed:
                for segment, _ in observed_segments(graph, with_operands=True):
                    segments[segment.nodes[0]] = self._with_observed_scans(segment)
            rounding = {node for node in graph.nodes if may_round(node) and not node.instruction.subgraphs}
            self._plans[id(graph)] = _ObservationPlan(segments, TransposedSums(graph.nodes), rounding)
        return self._plans[id(graph)]

    def run(self, graph: Graph, arguments: Arrays, nesting: Nesting = ()) -> list[np.ndarray]:
        observed: _Observations = {}
        in_observed_scan = bool(nesting) and nesting[-1].node in self._stacks
        if in_observed_scan:
            scan, iteration = nesting[-1]
            observed = {var: stack[iteration, ...] for var, stack in self._stacks[scan].items()}
        plan = self._plan(graph, in_observed_scan)

        def step(node: Node, operands: Arrays, live: Mapping[Var, np.ndarray]) -> Arrays:
            if segment := plan.segments.get(node):
                observed.update(self._side.values_of(segment, [live[var] for var in segment.inputs]))
            results = self._checked_results(node, operands, nesting, plan, observed)
            self.on_step(node, nesting, operands, results)
            return results

        return self.walk(graph, arguments, nesting, step)

    def _checked_results(
        self, node: Node, operands: Arrays, nesting: Nesting, plan: _ObservationPlan, observed: _Observations
    ) -> Arrays:
        """Returns the results of `node`, and removes them from `observed`. Raises `Unexplained` if they are wrong."""
        transposed_sum = plan.transposed_sums.visit(node, operands)
        if transposed_sum is not None:
            results = [observed.pop(node.outputs[0])]
            of_sum = [untransposed(node, results[0])]
            is_right = identical(of_sum, operands) or self._within_bound(*transposed_sum, of_sum)
        elif node in plan.rounding:
            results = [observed.pop(var) for var in node.outputs]
            is_right = self._within_bound(node, operands, results)
        else:
            if node in self._stack_outputs:
                self._stacks[node] = {var: observed.pop(stack) for var, stack in self._stack_outputs[node].items()}
            computed = self.step(node, operands, nesting)
            self._stacks.pop(node, None)
            results = [observed.pop(var, x) for var, x in zip(node.outputs, computed)]
            is_right = self.agree(results, computed)
        if not is_right:
            raise Unexplained
        return results


class NonFiniteWitness(Witness):
    """Checks only the places of NaNs and infinities, whatever the digits of the other elements."""

    def agree(self, first: Arrays, second: Arrays) -> bool:
        return same_non_finite(first, second)

    def _within_bound(self, node: Node, operands: Arrays, results: Arrays) -> bool:
        return not has_non_finite_fault(node, operands, results)
