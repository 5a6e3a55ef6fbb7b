"""The quick way to check a compiled program: one more run, which also gives what goes into and comes out of
each op that may round.

The reference computes the exact ops in between. If that gives what the program gave, and every result that was read is
within its bound, then the program is right as it was compiled, and no op needs a program of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.dtypes import tensor_type
from lowering.expand import control
from lowering.ir.graph import Graph, Node, Var
from xtensor._reference.interpreter import Arrays, evaluate, may_round
from xtensor._reference.walk import Path, Walker
from xtensor._sides.side import Alone, Note, Side
from xtensor._verdict.fusion import bytes_of, observed_segments, watched_in
from xtensor._verdict.hidden_sums import transposed_sums, untransposed
from xtensor._verdict.judge import has_non_finite_fault, identical, judge, same_non_finite

_LARGEST_STACKS = 64 << 20  # bytes that a scan may give for its iterations; a larger one is run turn by turn


class Unexplained(Exception):
    pass


class _Plan(NamedTuple):
    segments: dict[Node, Graph]  # by their first node
    transposes: dict[Node, Node]
    rounding: set[Node]


class Witness(Alone):
    """Raises `Unexplained` at the first doubt."""

    def __init__(self, side: Side, note: Note) -> None:
        super().__init__(side, note)
        self._plans: dict[int, _Plan] = {}
        self._stacks: dict[Node, dict[Var, Var]] = {}  # of each scan: where it gives the values of its body
        self._rows: dict[Node, dict[Var, np.ndarray]] = {}  # those values, for the scans that are being walked

    def agree(self, first: Arrays, second: Arrays) -> bool:
        return identical(first, second)

    def _within_bound(self, node: Node, operands: Arrays, results: Arrays) -> bool:
        return not judge(node, operands, {"": results})

    def _opened(self, graph: Graph) -> Graph:
        """`graph`, whose scans also give the watched values of every iteration."""
        nodes, outputs = [], list(graph.outputs)
        for node in graph.nodes:
            if node.instruction.op is control.scan_op:
                (body,), length = node.instruction.subgraphs, node.instruction.params["length"]
                made = body.producers()
                watched = dict.fromkeys(var for var in watched_in(body, with_operands=True) if var in made)
                opened = self._opened(Graph(body.inputs, body.nodes, [*body.outputs, *watched]))
                shown = opened.outputs[len(body.outputs) :]
                stacks = [Var(tensor_type((length, *var.type.shape), var.type.dtype.strong)) for var in shown]
                if bytes_of(stacks) <= _LARGEST_STACKS:
                    self._stacks[node] = dict(zip(shown, stacks))
                    instruction = node.instruction.with_params(graphs=(opened,))
                    node = Node(instruction, node.inputs, [*node.outputs, *stacks], node.source)
                    outputs += stacks
            nodes.append(node)
        return Graph(graph.inputs, nodes, outputs)

    def _plan(self, graph: Graph, is_read: bool) -> _Plan:
        if id(graph) not in self._plans:
            parts = [] if is_read else [part for part, _ in observed_segments(graph, with_operands=True)]
            rounding = {node for node in graph.nodes if may_round(node) and not node.instruction.subgraphs}
            segments = {part.nodes[0]: self._opened(part) for part in parts}
            self._plans[id(graph)] = _Plan(segments, transposed_sums(graph), rounding)
        return self._plans[id(graph)]

    def run(self, graph: Graph, arguments: Sequence[Any], path: Path = ()) -> list[Any]:
        rows = self._rows.get(path[-1].node) if path else None
        segments, transposes, rounding = self._plan(graph, is_read=rows is not None)
        seen: dict[Var, Any] = {var: x[path[-1].number, ...] for var, x in (rows or {}).items()}
        terms: dict[Node, Arrays] = {}

        def step(node: Node, operands: list[Any], values: dict[Var, Any]) -> Arrays:
            if part := segments.get(node):
                seen.update(zip(part.outputs, self.side.run(part, [values[var] for var in part.inputs])))
            results: Any = [seen.pop(var, None) for var in node.outputs]
            if maker := transposes.get(node):  # the lowering makes one product of the two, whose order may be its own
                undone = [untransposed(node, results[0])]
                right = identical(undone, operands) or self._within_bound(maker, terms[maker], undone)
            elif node in rounding:
                right = self._within_bound(node, operands, results)
                if node in transposes.values():
                    terms[node] = operands
            else:
                if node in self._stacks:
                    self._rows[node] = {var: seen.pop(stack) for var, stack in self._stacks[node].items()}
                observed, computed = results, Walker.step(self, node, operands, path)
                self._rows.pop(node, None)
                results = [y if x is None else x for x, y in zip(observed, computed)]
                right = self.agree(results, computed)
            if not right:
                raise Unexplained
            self.note(node, path, operands, results)
            return results

        return self.walk(graph, arguments, path, step)

    def apply(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        return evaluate(node, operands)


class NonFiniteWitness(Witness):
    """Doubts only where NaN and infinities are, whatever the digits of the other elements."""

    def agree(self, first: Arrays, second: Arrays) -> bool:
        return same_non_finite(first, second)

    def _within_bound(self, node: Node, operands: Arrays, results: Arrays) -> bool:
        return not has_non_finite_fault(node, operands, results)
