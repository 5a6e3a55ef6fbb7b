"""Adds the run-time checks that bounds cannot settle. The graph gains a last output, their record."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, TensorType, tensor_type
from lowering.ir.checks import FIRST_LOOP_SLOT, Check, Rule, Turn, fitting_range
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.traced.bounds import Bounds, holds, whole_range
from lowering.passes.traced.inline import inline

_FLAG = tensor_type((), dtypes.bool_.strong)
_TOTALS = ("sum", "prod", "cumulative_sum", "cumulative_prod")
_NONZERO = ((-math.inf, -1), (1, math.inf))
_OUT_OF_RANGE_FIXES = {
    "gather": 'Correct the index, or say what it reads with x.at[i].get(mode="fill", fill_value=v) or mode="clip".',
    "scatter": 'Correct the index, or skip the write with mode="drop".',
}
_CHECKED_OPS = frozenset({"checked", "floor_divide", "remainder", *_OUT_OF_RANGE_FIXES, *_TOTALS})


def insert_checks(graph: Graph) -> tuple[Graph, tuple[Check, ...]]:
    """`graph` has no calls left. Its scalar arguments are checked on the host."""
    checker = _Checker(graph)
    start = Literal(checker.record_type, 0)
    nodes, record = checker.run(graph, start, Bounds(graph, {}), (), {var for var in graph.inputs if var.type.scalar})
    if record is start:
        return graph, ()
    return inline(Graph(graph.inputs, nodes, [*graph.outputs, record])), tuple(checker.checks)


def _takes_a_weak_value(node: Node) -> bool:
    return any(var.type.weak and not (type(var) is Literal and var.type.scalar) for var in node.inputs) and bool(
        node.outputs
    )


def _loop_depth(graph: Graph) -> int:
    nested = [node.instruction for node in graph.nodes if node.instruction.subgraphs]
    return max([(x.op != "switch") + _loop_depth(subgraph) for x in nested for subgraph in x.subgraphs], default=0)


@functools.cache
def _fitting(op: str, source: DType, dtype: DType) -> Rule | None:
    bounds = fitting_range(source, dtype)
    problem = f"The value {{}} does not fit {dtype}, the dtype that it must take"
    fix = "Give it, or the tensor beside it, a wider dtype with xt.astype."
    return bounds and Rule(op, "ScalarOverflowError", problem, fix, (bounds,))


def _operand_rules(node: Node, on_host: Collection[Var]) -> Iterator[tuple[Rule, Sequence[Var]]]:
    instruction, inputs = node.instruction, node.inputs
    op, params, compute = instruction.op, instruction.params, instruction.compute
    if op == "checked":
        yield params["rule"], inputs
    elif op in _OUT_OF_RANGE_FIXES and params["mode"] == "fill" and not (node.source and node.source.backward):
        for axis, index in zip(params["axes"], inputs[1 + (op == "scatter") :]):
            length = inputs[0].type.shape[axis]
            problem = f"Index {{}} is out of range for an axis of length {length}"
            yield Rule(op, "IndexingError", problem, _OUT_OF_RANGE_FIXES[op], ((-length, length - 1),)), [index]
    if compute is None:
        return
    for var, promoted in zip(inputs, instruction.promoted):
        narrowed = promoted and var.type.weak and var not in on_host and not (type(var) is Literal and var.type.scalar)
        if narrowed and (rule := _fitting(op, var.type.dtype, compute)):
            yield rule, [var]
    if op == "bitwise_left_shift" and node.outputs[0].type.scalar:
        problem, fix = "A Python int shifted by {} does not fit int64", "Compute it in floats."
        yield Rule(op, "ScalarOverflowError", problem, fix, ((0, 62),)), inputs[1:]
    if op in ("floor_divide", "remainder") and compute.kind in "iu":
        fix = "Replace the divisor where it is zero, as in xt.where(d == 0, 1, d)."
        yield Rule(op, "DivisionByZeroError", "An integer is divided by {}", fix, _NONZERO), inputs[1:]


def _overflow_rule(node: Node) -> Rule | None:
    """Other integer arithmetic wraps. A total is no one's choice of width, and a Python int has none."""
    op, result = node.instruction.op, node.outputs[0].type
    if result.dtype.kind != "i" or not (op in _TOTALS or (result.scalar and op in ("multiply", "pow"))):
        return None
    if result.dtype.bits < 64:
        fix = f"Pass dtype=xt.int64, or dtype=xt.{result.dtype} to let it wrap."
    else:
        fix = "Compute it in floats" + (", or pass dtype=xt.int64 to let it wrap." if op in _TOTALS else ".")
    return Rule(op, "ScalarOverflowError", f"The result {{:.16g}} does not fit {result.dtype}", fix)


def _inserted(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position:]]


def _append(nodes: list[Node], near: Node, op: str, inputs: Sequence[Var], result: TensorType, **params: Any) -> Var:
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
            return _append(nodes, node, "check", [record, *operands], self.record_type, **params)

        for node in graph.nodes:
            instruction = node.instruction
            if instruction.subgraphs:
                through = self._through_branches if instruction.op == "switch" else self._through_loop
                record = through(nodes, node, record, bounds, turns, on_host)
                continue
            nodes.append(node)
            if not instruction.checked or (instruction.op not in _CHECKED_OPS and not _takes_a_weak_value(node)):
                continue
            for rule, operands in _operand_rules(node, on_host):
                if operands[0].type.size and not any(holds(each, bounds.of(operands[0])) for each in rule.ranges):
                    record = check(node, rule, operands)
            if overflow := _overflow_rule(node):
                (result,), exact = node.outputs, bounds.before_wrapping(node)
                if result.type.size and not (exact and holds(whole_range(result.type.dtype), exact)):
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
        unchanging = graph.inputs[: node.instruction.params.get("groups", [None])[0]]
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
            Turn(node.instruction.op, node.source, params["length"] - 1 if params.get("reverse") else 0, slot),
        )
        earlier, before = len(self.checks), Var(self.record_type)

        def after_condition(nodes: list[Node], record: Var, state: Sequence[Var]) -> Var:
            """A condition cannot change the carry, so its checks run again outside it."""
            for condition in conditions:
                given = Var(self.record_type)
                inner, found = self._enter(node, condition, given, bounds, turns, on_host)
                checking = remove_dead_code(Graph([*condition.inputs, given], inner, [found]), keep_effects=False)
                if found is not given:
                    record = _append(nodes, node, "call", [*state, record], self.record_type, graphs=(checking,))
            return record

        steps: list[Node] = []
        inner, after = self._enter(node, body, after_condition(steps, before, body.inputs), bounds, turns, on_host)
        if len(self.checks) == earlier:
            nodes.append(node)
            return record
        steps += inner
        after = _append(steps, node, "count_iterations", [after], self.record_type, slot=slot, restart=False)
        inputs = _inserted(body.inputs, fixed + carried, before)
        graphs = [
            *[self._while_passing(node, x) for x in conditions],
            Graph(inputs, steps, _inserted(body.outputs, carried, after)),
        ]
        instruction = node.instruction.with_params(
            graphs=tuple(map(remove_dead_code, graphs)), groups=(fixed, carried + 1, *sliced)
        )
        start = _append(nodes, node, "count_iterations", [record], self.record_type, slot=slot, restart=True)
        result = Var(self.record_type)
        operands, results = _inserted(node.inputs, fixed + carried, start), _inserted(node.outputs, carried, result)
        nodes.append(Node(instruction, operands, results, node.source))
        return after_condition(nodes, result, [*node.inputs[:fixed], *node.outputs])

    def _while_passing(self, node: Node, condition: Graph) -> Graph:
        nodes, record = list(condition.nodes), Var(self.record_type)
        passing = _append(nodes, node, "passing", [record], _FLAG)
        both = _append(nodes, node, "bitwise_and", [*condition.outputs, passing], _FLAG)
        return Graph([*condition.inputs, record], nodes, [both])
