"""Adds the run-time checks that bounds cannot settle. The graph gains a last output, their record."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, tensor_type
from lowering.expand import arithmetic, checks, control, indexing
from lowering.ir.checks import FIRST_LOOP_SLOT, Check, Enclosure, Requirement, fitting_range
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.ir.ops import TracedOp
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.traced import overflow
from lowering.passes.traced.bounds import Bounds, holds
from lowering.passes.traced.inline import inline
from lowering.plan import Plan

_FLAG = tensor_type((), dtypes.bool_.strong)
_NONZERO = ((-math.inf, -1), (1, math.inf))
_OUT_OF_RANGE_FIXES = {
    indexing.gather_op: (
        'Correct the index, or say what it reads with x.at[i].get(mode="fill", fill_value=v) or mode="clip".'
    ),
    indexing.scatter_op: 'Correct the index, or skip the write with mode="drop".',
}


def insert_checks(graph: Graph, plan: Plan) -> Graph:
    """`graph` has no calls left. Its scalar arguments are checked on the host."""
    if not plan.checking:
        return graph
    start = Literal(tensor_type((FIRST_LOOP_SLOT + _loop_depth(graph),), dtypes.uint64.strong), 0)
    checker = _Checker([], start, Bounds(graph, {}), (), {var for var in graph.inputs if var.type.scalar})
    checker.visit(graph)
    if not checker.checks:
        return graph
    plan.checks = tuple(checker.checks)
    return inline(Graph(graph.inputs, checker.nodes, [*graph.outputs, checker.record]), plan)


def may_fail(node: Node) -> bool:
    """Whether some values of the node's operands would fail one of its checks."""
    bounds = Bounds(Graph(node.inputs, [], []), {})
    for rule, operands in _operand_rules(node, ()):
        if not any(holds(each, bounds.of(operands[0])) for each in rule.ranges):
            return True
    return any(overflow.estimate_rules(node, bounds))


def _loop_depth(graph: Graph) -> int:
    nested = [(node.instruction.op, subgraph) for node in graph.nodes for subgraph in node.instruction.subgraphs]
    return max([(op is not control.switch_op) + _loop_depth(subgraph) for op, subgraph in nested], default=0)


@functools.cache
def _fitting(op: TracedOp, source: DType, dtype: DType) -> Requirement | None:
    bounds = fitting_range(source, dtype)
    problem = f"The value {{}} does not fit {dtype}, the dtype that it must take"
    fix = "Give it, or the tensor beside it, a wider dtype with xt.astype."
    return bounds and Requirement(op.name, "ScalarOverflowError", problem, fix, (bounds,))


def index_requirement(op: TracedOp, length: int) -> Requirement:
    problem = f"Index {{}} is out of range for an axis of length {length}"
    return Requirement(op.name, "IndexingError", problem, _OUT_OF_RANGE_FIXES[op], ((-length, length - 1),))


def _operand_rules(node: Node, on_host: Collection[Var]) -> Iterator[tuple[Requirement, Sequence[Var]]]:
    instruction, inputs = node.instruction, node.inputs
    op, params, compute = instruction.op, instruction.params, instruction.compute
    if op is checks.checked_op:
        yield params["rule"], inputs
    elif op in _OUT_OF_RANGE_FIXES and params["mode"] == "fill" and not (node.source and node.source.backward):
        for axis, index in zip(params["axes"], inputs[1 + (op is indexing.scatter_op) :]):
            yield index_requirement(op, inputs[0].type.shape[axis]), [index]
    if compute is None:
        return
    for var, promoted in zip(inputs, instruction.promoted):
        narrowed = promoted and var.type.weak and var not in on_host and not (type(var) is Literal and var.type.scalar)
        if narrowed and (rule := _fitting(op, var.type.dtype, compute)):
            yield rule, [var]
    if rule := overflow.shift_rule(node):
        yield rule, inputs[1:]
    if op in (arithmetic.floor_divide_op, arithmetic.remainder_op) and compute.kind in "iu":
        fix = "Replace the divisor where it is zero, as in xt.where(d == 0, 1, d)."
        yield Requirement(op.name, "DivisionByZeroError", "An integer is divided by {}", fix, _NONZERO), inputs[1:]


def _inserted(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position:]]


@dataclasses.dataclass
class _Checker:
    """Copies the nodes of one graph, and adds their checks. Each subgraph gets a checker of its own."""

    checks: list[Check]  # of the whole program
    record: Var  # after the nodes so far
    bounds: Bounds
    turns: tuple[Enclosure, ...]  # the branches and loops around this graph
    on_host: Collection[Var]  # the inputs that the host checks
    nodes: list[Node] = dataclasses.field(default_factory=list)
    made: set[tuple[Requirement, tuple[Var, ...]]] = dataclasses.field(default_factory=set)  # the checks so far

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if not node.instruction.subgraphs:
                self.nodes.append(node)
                if node.instruction.checked and node.outputs:
                    self._add_checks(node)
            elif node.instruction.op is control.switch_op:
                self._visit_branches(node)
            else:
                self._visit_loop(node)

    def _add_checks(self, node: Node) -> None:
        for rule, operands in _operand_rules(node, self.on_host):
            if operands[0].type.size and not self._is_settled(node, rule, operands[0]):
                self._check(node, rule, operands)
        if node.outputs[0].type.dtype.kind in "fc":  # a float overflows to infinity, which is no error
            return
        if rules := list(overflow.estimate_rules(node, self.bounds)):
            self.nodes += overflow.estimate(node)
            (estimate,) = self.nodes[-1].outputs
            for rule in rules:
                self._check(node, rule, [estimate] if rule.ranges else [estimate, *node.outputs])

    def _is_settled(self, node: Node, rule: Requirement, var: Var) -> bool:
        """Bounds say nothing of NaN and infinity, which a function's own rule may refuse."""
        if node.instruction.op is checks.checked_op and var.type.dtype.kind == "f":
            return False
        return any(holds(each, self.bounds.of(var)) for each in rule.ranges)

    def _check(self, node: Node, rule: Requirement, operands: Sequence[Var]) -> None:
        if (rule, tuple(operands)) in self.made:  # only the first failure is reported
            return
        self.made.add((rule, tuple(operands)))
        self.checks.append(Check(rule, node.source, operands[0].type.dtype.kind, self.turns))
        inputs = [self.record, *operands]
        finite_only = node.instruction.op is not checks.checked_op
        self._update_record(
            node, checks.check_op, inputs, number=len(self.checks), ranges=rule.ranges, finite_only=finite_only
        )

    def _update_record(self, near: Node, op: TracedOp, inputs: Sequence[Var], **params: Any) -> None:
        self.record = Var(self.record.type)
        self.nodes.append(near.sibling(op, inputs, [self.record], **params))

    def _inside(self, node: Node, graph: Graph, turns: tuple[Enclosure, ...]) -> _Checker:
        """A checker for a subgraph of `node`. Its first record is to become an input of that subgraph."""
        operands = node.inputs[len(node.inputs) - len(graph.inputs) :]
        unchanging = graph.inputs[: None if node.instruction.op is control.switch_op else node.instruction.groups.fixed]
        on_host = {inner for inner, outer in zip(unchanging, operands) if outer in self.on_host}
        return _Checker(self.checks, Var(self.record.type), self.bounds.inside(node, graph), turns, on_host)

    def _visit_branches(self, node: Node) -> None:
        earlier, graphs = len(self.checks), []
        for n, graph in enumerate(node.instruction.subgraphs):
            inner = self._inside(node, graph, (*self.turns, Enclosure("switch", node.source, n)))
            inputs = [*graph.inputs, inner.record]
            inner.visit(graph)
            graphs.append(Graph(inputs, inner.nodes, [*graph.outputs, inner.record]))
        if len(self.checks) > earlier:
            operands, self.record = [*node.inputs, self.record], Var(self.record.type)
            node = node.changed(operands, [*node.outputs, self.record], graphs=tuple(map(remove_dead_code, graphs)))
        self.nodes.append(node)

    def _visit_loop(self, node: Node) -> None:
        """The record is the last of the carry. A `while` ends at a failure, since it might never end otherwise."""
        params, (*conditions, body) = node.instruction.params, node.instruction.subgraphs
        fixed, carried, *sliced = params["groups"]
        slot = FIRST_LOOP_SLOT + sum(turn.slot is not None for turn in self.turns)
        first_iteration = params["length"] - 1 if params.get("reverse") else 0
        turns = (*self.turns, Enclosure(node.instruction.op.name, node.source, first_iteration, slot))

        def repeat_condition(checker: _Checker, state: Sequence[Var]) -> None:
            """A condition cannot change the carry, so its checks run again outside it."""
            for condition in conditions:
                alone = self._inside(node, condition, turns)
                given = alone.record
                alone.visit(condition)
                if alone.record is not given:
                    whole = Graph([*condition.inputs, given], alone.nodes, [alone.record])
                    checking = remove_dead_code(whole, keep_effects=False)
                    checker._update_record(node, control.call_op, [*state, checker.record], graphs=(checking,))

        earlier, inner = len(self.checks), self._inside(node, body, turns)
        inputs = _inserted(body.inputs, fixed + carried, inner.record)
        repeat_condition(inner, body.inputs)
        inner.visit(body)
        if len(self.checks) == earlier:
            self.nodes.append(node)
            return
        inner._update_record(node, checks.count_iterations_op, [inner.record], slot=slot, restart=False)
        body = Graph(inputs, inner.nodes, _inserted(body.outputs, carried, inner.record))
        graphs = tuple(map(remove_dead_code, [*[self._while_passing(node, x) for x in conditions], body]))
        self._restart_count(node, slot)
        operands = _inserted(node.inputs, fixed + carried, self.record)
        self.record = Var(self.record.type)
        results = _inserted(node.outputs, carried, self.record)
        self.nodes.append(node.changed(operands, results, graphs=graphs, groups=(fixed, carried + 1, *sliced)))
        repeat_condition(self, [*node.inputs[:fixed], *node.outputs])

    def _restart_count(self, loop: Node, slot: int) -> None:
        params = loop.instruction.params
        if params.get("stops_early") and params["reverse"]:
            inputs = [self.record, loop.inputs[loop.instruction.groups.fixed]]
            self._update_record(
                loop, checks.count_iterations_op, inputs, slot=slot, restart=True, length=params["length"]
            )
        else:
            self._update_record(loop, checks.count_iterations_op, [self.record], slot=slot, restart=True)

    def _while_passing(self, node: Node, condition: Graph) -> Graph:
        record, passing, both = Var(self.record.type), Var(_FLAG), Var(_FLAG)
        test = node.sibling(checks.passing_op, [record], [passing])
        join = node.sibling(arithmetic.bitwise_and_op, [*condition.outputs, passing], [both])
        return Graph([*condition.inputs, record], [*condition.nodes, test, join], [both])
