"""Finds differences that exist only when ops are compiled together.

A compiled program is right if some legal run, op by op, gives its outputs. The first try is the device's own ops,
each alone. A sum may be ordered otherwise once it is fused, so the next tries take from the compiled program the
result of every op that may round, where that is within its bound. What is still unexplained is found by bisecting:
the shortest start of the program that disagrees with the op-by-op run ends at the op to blame.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.expand import arithmetic, comparison, control
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.ir.ops import TracedOp
from lowering.passes.dead_code import remove_dead_code
from xtensor._reference.interpreter import Arrays, may_round, rounded_results
from xtensor._reference.walk import Path, Turn, Walker, constant, last_uses
from xtensor._sides.side import Note, Side, part_of
from xtensor._verdict.hidden_sums import order_explains, transposed_sums, untransposed
from xtensor._verdict.judge import Fault, digests, identical, judge, judge_whole

_ROUNDS = 4  # of bisecting that may end at a legal difference, before the search gives up
_LEAST_BUDGET = 16 << 20  # bytes of intermediate values that one run may give


class FusedFault(Exception):
    def __init__(self, node: Node, path: Path, fault: Fault) -> None:
        self.node, self.path, self.fault = node, path, fault


def _start_of(graph: Graph, count: int) -> Graph:
    """The first `count` nodes, giving each value of theirs that is still needed."""
    needed = {var for node in graph.nodes[count:] for var in node.inputs}.union(graph.outputs)
    nodes = graph.nodes[:count]
    return Graph(graph.inputs, nodes, [var for node in nodes for var in node.outputs if var in needed])


def first_wrong(graph: Graph, wrong_in: Callable[[Graph], Sequence[Var]]) -> tuple[Node, Graph] | None:
    """The node that first gives a value that `wrong_in` lists, and the shortest program that shows it."""
    counts = range(len(graph.nodes) + 1)
    count = bisect.bisect_left(counts, True, 1, key=lambda count: bool(wrong_in(_start_of(graph, count))))
    if count not in counts:
        return None
    start = _start_of(graph, count)
    var = wrong_in(start)[0]
    position = next(n for n, node in enumerate(start.nodes) if var in node.outputs)
    if position < count - 1:  # shorter starts gave one of its operands too, which kept that from being fused
        earlier = first_wrong(Graph(graph.inputs, graph.nodes[: position + 1], [var]), wrong_in)
        return earlier or (start.nodes[position], start)
    return start.nodes[position], start


class Audit:
    """It tells `note` the results of each step that it tries, so those of the legal run come last."""

    def __init__(self, side: Side, note: Note = lambda *_: None) -> None:
        self.side, self.note = side, note
        self.unchecked: tuple[Node, Path] | None = None  # where it gave up
        self._entered: set[tuple[Node, Path, int]] = set()

    def check(self, graph: Graph, arguments: Arrays, outputs: Arrays, path: Path = ()) -> None:
        """Raises `FusedFault` unless a legal run gives `outputs`."""
        if identical(_Follower(self, graph, {}).run(graph, arguments, path), outputs):
            return
        # Giving a sum's operands shows what happened before it, but may change the sum itself.
        for with_operands in (True, False):
            values = dict(zip(graph.inputs, arguments))
            for segment, dead in observed_segments(graph, with_operands):
                given = [values[var] for var in segment.inputs]
                seen = self.side.run(segment, given)
                self._reconcile(segment, given, seen, path)
                values.update(zip(segment.outputs, seen))
                values = {var: x for var, x in values.items() if var not in dead}
            if identical([constant(v) if isinstance(v, Literal) else values[v] for v in graph.outputs], outputs):
                return
        self._reconcile(graph, arguments, outputs, path)

    def _reconcile(self, graph: Graph, arguments: Arrays, outputs: Arrays, path: Path) -> None:
        follower = _Follower(self, graph, dict(zip(graph.outputs, outputs)))

        def wrong_in(start: Graph) -> list[Var]:
            results = self.side.run(start, arguments)
            return [var for var, x in zip(start.outputs, results) if digests([x]) != follower.digests[var]]

        def values_of(variables: Sequence[Var]) -> Arrays:
            return follower.run(remove_dead_code(Graph(graph.inputs, graph.nodes, variables)), arguments, path)

        for _ in range(_ROUNDS):
            if identical(follower.run(graph, arguments, path), outputs):
                return
            found = first_wrong(graph, wrong_in)
            if found is None:
                break
            node, start = found
            seen = {v: x for v, x in zip(start.outputs, self.side.run(start, arguments)) if v in node.outputs}
            operands = values_of(node.inputs)
            alone = self.side.step(node, operands)
            fused = [seen.get(var, x) for var, x in zip(node.outputs, alone)]
            fault = self.judge(node, operands, fused, alone)
            if fault is not None and not order_explains(self.side, start, node, fused, values_of):
                raise FusedFault(node, path, fault)
            follower.known |= seen
            follower.excused.add(node)
        self.unchecked = self.unchecked or (next(iter(follower.excused), graph.nodes[-1]), path)

    def judge(self, node: Node, operands: Arrays, fused: Arrays, alone: Arrays) -> Fault | None:
        results = {self.side.label: fused, "the op alone": alone}
        if node.instruction.subgraphs:
            return judge_whole(results, rounded_results(node))
        return judge(node, operands, results)

    def enter(self, node: Node, operands: Arrays, results: Arrays, path: Path) -> None:
        """Checks each turn of a loop or branch as a program of its own, then the compiled whole against those."""
        key = (node, path, digests(operands)[0])
        if key in self._entered:
            return
        self._entered.add(key)
        bodies = _Bodies(self.side, self)
        stepped = bodies.step(node, list(operands), path)
        if identical(results, stepped):
            return
        if node.instruction.op is not control.switch_op and bodies.turns:

            def after(count: int) -> tuple[Arrays, Arrays]:
                short, given = _cut_short(node, operands, count)
                return self.side.step(short, given), _Bodies(self.side).step(short, given, path)

            last = len(bodies.turns) - 1
            turn = bisect.bisect_left(range(last), True, key=lambda n: not identical(*after(n + 1)))
            results, stepped = after(turn + 1)
            path = (*path, list(bodies.turns)[turn])
        fault = judge_whole({self.side.label: results, "turn by turn": stepped}, rounded_results(node))
        if fault is not None:
            raise FusedFault(node, path, fault)


class _Follower(Walker):
    """Runs each op alone, but takes a `known` result that is as legal."""

    def __init__(self, audit: Audit, graph: Graph, known: dict[Var, np.ndarray]) -> None:
        self.audit, self.known = audit, known
        self.excused: set[Node] = set()  # whose known results have been found legal
        self.digests: dict[Var, tuple[int, int]] = {}
        self._sums = transposed_sums(graph) if known else {}
        self._terms: dict[Node, Arrays] = {}  # for each of those transposes, the operands of its sum

    def step(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        results = self.audit.side.step(node, operands)
        if node.instruction.subgraphs:
            self.audit.enter(node, operands, results, path)
        if self.known:
            self._terms.update((transpose, operands) for transpose, maker in self._sums.items() if maker is node)
            fused = [self.known.get(var, x) for var, x in zip(node.outputs, results)]
            if node in self.excused or identical(fused, results) or self._fault(node, operands, fused, results) is None:
                results = fused
            self._terms.pop(node, None)
            self.digests.update((var, digests([x])) for var, x in zip(node.outputs, results))
        self.audit.note(node, path, operands, results)
        return results

    def _fault(self, node: Node, operands: Arrays, fused: Arrays, alone: Arrays) -> Fault | None:
        if node not in self._sums:
            return self.audit.judge(node, operands, fused, alone)
        return self.audit.judge(self._sums[node], self._terms[node], [untransposed(node, fused[0])], operands)


class _Bodies(Walker):
    """Runs one loop or branch in Python, and each of its graphs compiled."""

    def __init__(self, side: Side, audit: Audit | None = None) -> None:
        self.side, self.audit = side, audit
        self.turns: dict[Turn, None] = {}

    def run(self, graph: Graph, arguments: Arrays, path: Path = ()) -> list[np.ndarray]:
        outputs = self.side.run(graph, arguments)
        self.turns[path[-1]] = None
        if self.audit is not None:
            self.audit.check(graph, arguments, outputs, path)
        return outputs


def bytes_of(variables: Sequence[Var]) -> int:
    return sum(var.type.size * var.type.dtype.itemsize for var in variables)


def watched_in(graph: Graph, with_operands: bool) -> list[Var]:
    """The values that only the compiled program can tell."""
    watched = [node.outputs[0] for node in transposed_sums(graph)]
    for node in graph.nodes:
        if node.instruction.subgraphs or may_round(node):
            watched += [*node.outputs, *(node.inputs if with_operands else ())]
    return watched


def observed_segments(graph: Graph, with_operands: bool) -> Iterator[tuple[Graph, set[Var]]]:
    """Consecutive parts of `graph` that also give what each op that may round gave, and the values that are dead
    after each. A part ends once those outweigh the graph's own arguments and results."""
    watched = set(watched_in(graph, with_operands))
    budget = max(_LEAST_BUDGET, bytes_of([*graph.inputs, *graph.outputs]))
    first = held = 0
    for end, node in enumerate(graph.nodes, 1):
        held += bytes_of([var for var in node.outputs if var in watched])
        if held >= budget or end == len(graph.nodes):
            nodes, dead = graph.nodes[first:end], set().union(*last_uses(graph)[first:end])
            yield part_of(nodes, [v for n in nodes for v in n.outputs if v in watched or v not in dead]), dead
            first, held = end, 0


def _cut_short(loop: Node, operands: Arrays, count: int) -> tuple[Node, list[np.ndarray]]:
    """A loop that stops after its first `count` turns, and its operands."""
    instruction = loop.instruction
    fixed, carried = instruction.groups[:2]
    if instruction.op is control.scan_op:
        rows = slice(-count, None) if instruction.params["reverse"] else slice(count)

        def cut(variables: Sequence[Var], whole: int) -> list[Var]:
            short = [Var(var.type.with_shape((count, *var.type.shape[1:]))) for var in variables[whole:]]
            return [*variables[:whole], *short]

        inputs, outputs = cut(loop.inputs, fixed + carried), cut(loop.outputs, carried)
        node = Node(instruction.with_params(length=count), inputs, outputs, loop.source)
        return node, [*operands[: fixed + carried], *[x[rows] for x in operands[fixed + carried :]]]
    condition, body = instruction.subgraphs
    counter, flag = dtypes.tensor_type((), dtypes.int64.strong), condition.outputs[0].type
    left, fewer, some, going = Var(counter), Var(counter), Var(flag), Var(flag)

    def op(traced: TracedOp, inputs: list[Var], output: Var) -> Node:
        return Node(Instruction(traced, {}, instruction.policy), inputs, [output], loop.source)

    tests = [
        op(comparison.greater_op, [left, Literal(counter, 0)], some),
        op(arithmetic.bitwise_and_op, [some, *condition.outputs], going),
    ]
    countdown = op(arithmetic.subtract_op, [left, Literal(counter, 1)], fewer)
    graphs = (
        Graph([*condition.inputs, left], condition.nodes + tests, [going]),
        Graph([*body.inputs, left], [*body.nodes, countdown], [*body.outputs, fewer]),
    )
    limited = instruction.with_params(graphs=graphs, groups=(fixed, carried + 1))
    node = Node(limited, [*loop.inputs, Var(counter)], [*loop.outputs, Var(counter)], loop.source)
    return node, [*operands, np.array(count, np.int64)]
