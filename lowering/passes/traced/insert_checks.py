"""Adds the run-time checks that bounds cannot settle. The graph gains a last output, their record."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, TensorType, tensor_type
from lowering.expand import arithmetic, checks, control, cumulative, elementary, indexing, reduction
from lowering.ir.checks import FIRST_LOOP_SLOT, Check, Rule, Turn, fitting_range
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.ir.ops import TracedOp
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.traced.bounds import Bounds, holds
from lowering.passes.traced.inline import inline
from lowering.plan import Plan

_FLAG = tensor_type((), dtypes.bool_.strong)
_TOTALS = (reduction.sum_op, reduction.prod_op, cumulative.cumulative_sum_op, cumulative.cumulative_prod_op)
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
    checker = _Checker(graph)
    start = Literal(checker.record_type, 0)
    nodes, record = checker.run(graph, start, Bounds(graph, {}), (), {var for var in graph.inputs if var.type.scalar})
    if record is start:
        return graph
    plan.checks = tuple(checker.checks)
    return inline(Graph(graph.inputs, nodes, [*graph.outputs, record]), plan)


def _loop_depth(graph: Graph) -> int:
    nested = [node.instruction for node in graph.nodes if node.instruction.subgraphs]
    return max(
        [(x.op is not control.switch_op) + _loop_depth(subgraph) for x in nested for subgraph in x.subgraphs], default=0
    )


@functools.cache
def _fitting(op: TracedOp, source: DType, dtype: DType) -> Rule | None:
    bounds = fitting_range(source, dtype)
    problem = f"The value {{}} does not fit {dtype}, the dtype that it must take"
    fix = "Give it, or the tensor beside it, a wider dtype with xt.astype."
    return bounds and Rule(op.name, "ScalarOverflowError", problem, fix, (bounds,))


def _operand_rules(node: Node, on_host: Collection[Var]) -> Iterator[tuple[Rule, Sequence[Var]]]:
    instruction, inputs = node.instruction, node.inputs
    op, params, compute = instruction.op, instruction.params, instruction.compute
    if op is checks.checked_op:
        yield params["rule"], inputs
    elif op in _OUT_OF_RANGE_FIXES and params["mode"] == "fill" and not (node.source and node.source.backward):
        for axis, index in zip(params["axes"], inputs[1 + (op is indexing.scatter_op) :]):
            length = inputs[0].type.shape[axis]
            problem = f"Index {{}} is out of range for an axis of length {length}"
            yield Rule(op.name, "IndexingError", problem, _OUT_OF_RANGE_FIXES[op], ((-length, length - 1),)), [index]
    if compute is None:
        return
    for var, promoted in zip(inputs, instruction.promoted):
        narrowed = promoted and var.type.weak and var not in on_host and not (type(var) is Literal and var.type.scalar)
        if narrowed and (rule := _fitting(op, var.type.dtype, compute)):
            yield rule, [var]
    if op is arithmetic.bitwise_left_shift_op and node.outputs[0].type.scalar:
        problem, fix = "A Python int shifted by {} does not fit int64", "Compute it in floats."
        yield Rule(op.name, "ScalarOverflowError", problem, fix, ((0, 62),)), inputs[1:]
    if op in (arithmetic.floor_divide_op, arithmetic.remainder_op) and compute.kind in "iu":
        fix = "Replace the divisor where it is zero, as in xt.where(d == 0, 1, d)."
        yield Rule(op.name, "DivisionByZeroError", "An integer is divided by {}", fix, _NONZERO), inputs[1:]


def _overflow_rule(node: Node) -> Rule | None:
    """Other integer arithmetic wraps. A total is no one's choice of width, and a Python int has none."""
    op, result = node.instruction.op, node.outputs[0].type
    if result.dtype.kind != "i" or not (
        op in _TOTALS or (result.scalar and op in (arithmetic.multiply_op, elementary.pow_op))
    ):
        return None
    if result.dtype.bits < 64:
        fix = f"Pass dtype=xt.int64, or dtype=xt.{result.dtype} to let it wrap."
    else:
        fix = "Compute it in floats" + (", or pass dtype=xt.int64 to let it wrap." if op in _TOTALS else ".")
    return Rule(op.name, "ScalarOverflowError", f"The result {{:.16g}} does not fit {result.dtype}", fix)


def _inserted(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position:]]


def _append(
    nodes: list[Node], near: Node, op: TracedOp, inputs: Sequence[Var], result: TensorType, **params: Any
) -> Var:
    nodes.append(Node(Instruction(op, params, near.instruction.policy), inputs, [Var(result)], near.source))
    return nodes[-1].outputs[0]


class _Checker:
    def __init__(self, graph: Graph) -> None:
        self.checks: list[Check] = []
        self.record_type = tensor_type((FIRST_LOOP_SLOT + _loop_depth(graph),), dtypes.uint64.strong)

    def run(
        self, graph: Graph, record: Var, bounds: Bounds, turns: tuple[Turn, ...], on_host: Collection[Var]
    ) -> tuple[list[Node], Var]:
        """The nodes with their checks, and the record after them, which is the same if there are none."""
        nodes: list[Node] = []

        def check(node: Node, rule: Rule, operands: Sequence[Var]) -> Var:
            self.checks.append(Check(rule, node.source, operands[0].type.dtype.kind, turns))
            params = {"number": len(self.checks), "ranges": rule.ranges}
            return _append(nodes, node, checks.check_op, [record, *operands], self.record_type, **params)

        for node in graph.nodes:
            instruction = node.instruction
            if instruction.subgraphs:
                through = self._through_branches if instruction.op is control.switch_op else self._through_loop
                record = through(nodes, node, record, bounds, turns, on_host)
                continue
            nodes.append(node)
            if not (instruction.checked and node.outputs):
                continue
            for rule, operands in _operand_rules(node, on_host):
                if operands[0].type.size and not any(holds(each, bounds.of(operands[0])) for each in rule.ranges):
                    record = check(node, rule, operands)
            if overflow := _overflow_rule(node):
                (result,), exact = node.outputs, bounds.before_wrapping(node)
                if result.type.size and not (exact and holds(result.type.dtype.limits, exact)):
                    in_floats = instruction.with_params()
                    in_floats.compute = dtypes.float64
                    estimate = Var(result.type.with_element(dtypes.float64.strong))
                    nodes.append(Node(in_floats, node.inputs, [estimate], node.source))
                    record = check(node, overflow, [estimate, result])
        return nodes, record

    def _enter(
        self, node: Node, graph: Graph, record: Var, bounds: Bounds, turns: tuple[Turn, ...], on_host: Collection[Var]
    ) -> tuple[list[Node], Var]:
        operands = node.inputs[len(node.inputs) - len(graph.inputs) :]
        unchanging = graph.inputs[: None if node.instruction.op is control.switch_op else node.instruction.groups.fixed]
        passed_in = {inner for inner, outer in zip(unchanging, operands) if outer in on_host}
        return self.run(graph, record, bounds.inside(node, graph), turns, passed_in)

    def _through_branches(
        self, nodes: list[Node], node: Node, record: Var, bounds: Bounds, turns: tuple[Turn, ...], on_host: Any
    ) -> Var:
        earlier, graphs = len(self.checks), []
        for n, graph in enumerate(node.instruction.subgraphs):
            before = Var(self.record_type)
            inner, after = self._enter(node, graph, before, bounds, (*turns, Turn("switch", node.source, n)), on_host)
            graphs.append(Graph([*graph.inputs, before], inner, [*graph.outputs, after]))
        if len(self.checks) == earlier:
            nodes.append(node)
            return record
        instruction, result = (
            node.instruction.with_params(graphs=tuple(map(remove_dead_code, graphs))),
            Var(record.type),
        )
        nodes.append(Node(instruction, [*node.inputs, record], [*node.outputs, result], node.source))
        return result

    def _through_loop(
        self, nodes: list[Node], node: Node, record: Var, bounds: Bounds, turns: tuple[Turn, ...], on_host: Any
    ) -> Var:
        """The record is the last of the carry. A `while` ends at a failure, since it might never end otherwise."""
        params, (*conditions, body) = node.instruction.params, node.instruction.subgraphs
        fixed, carried, *sliced = params["groups"]
        slot = FIRST_LOOP_SLOT + sum(turn.slot is not None for turn in turns)
        turns = (
            *turns,
            Turn(node.instruction.op.name, node.source, params["length"] - 1 if params.get("reverse") else 0, slot),
        )
        earlier, before = len(self.checks), Var(self.record_type)

        def after_condition(nodes: list[Node], record: Var, state: Sequence[Var]) -> Var:
            """A condition cannot change the carry, so its checks run again outside it."""
            for condition in conditions:
                given = Var(self.record_type)
                inner, found = self._enter(node, condition, given, bounds, turns, on_host)
                checking = remove_dead_code(Graph([*condition.inputs, given], inner, [found]), keep_effects=False)
                if found is not given:
                    record = _append(
                        nodes, node, control.call_op, [*state, record], self.record_type, graphs=(checking,)
                    )
            return record

        steps: list[Node] = []
        inner, after = self._enter(node, body, after_condition(steps, before, body.inputs), bounds, turns, on_host)
        if len(self.checks) == earlier:
            nodes.append(node)
            return record
        steps += inner
        after = _append(steps, node, checks.count_iterations_op, [after], self.record_type, slot=slot, restart=False)
        inputs = _inserted(body.inputs, fixed + carried, before)
        graphs = [
            *[self._while_passing(node, x) for x in conditions],
            Graph(inputs, steps, _inserted(body.outputs, carried, after)),
        ]
        instruction = node.instruction.with_params(
            graphs=tuple(map(remove_dead_code, graphs)), groups=(fixed, carried + 1, *sliced)
        )
        start = _append(nodes, node, checks.count_iterations_op, [record], self.record_type, slot=slot, restart=True)
        result = Var(self.record_type)
        operands, results = _inserted(node.inputs, fixed + carried, start), _inserted(node.outputs, carried, result)
        nodes.append(Node(instruction, operands, results, node.source))
        return after_condition(nodes, result, [*node.inputs[:fixed], *node.outputs])

    def _while_passing(self, node: Node, condition: Graph) -> Graph:
        nodes, record = list(condition.nodes), Var(self.record_type)
        passing = _append(nodes, node, checks.passing_op, [record], _FLAG)
        both = _append(nodes, node, arithmetic.bitwise_and_op, [*condition.outputs, passing], _FLAG)
        return Graph([*condition.inputs, record], nodes, [both])
