"""Adds the run-time checks that bounds cannot settle. The graph gains a last output, their record."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence

from lowering import dtypes
from lowering.dtypes import DType, tensor_type
from lowering.expand import arithmetic, checks, control, indexing
from lowering.ir.checks import FIRST_LOOP_SLOT, Check, Enclosure, Requirement, fitting_range
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.ir.ops import TracedOp
from lowering.ir.subgraphs import bind_invariant_inputs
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
    """Expects a graph whose calls are inlined. Scalar arguments get no checks here, because the host checks them."""
    if not plan.checking:
        return graph
    slots = FIRST_LOOP_SLOT + _loop_depth(graph)
    blank_record = Literal(tensor_type((slots,), dtypes.uint64.strong), 0)
    on_host = {var for var in graph.inputs if var.type.scalar}
    checker = _Checker(checks=[], record=blank_record, bounds=Bounds(graph, {}), enclosures=(), on_host=on_host)
    checker.visit(graph)
    if not checker.checks:
        return graph
    plan.checks = tuple(checker.checks)
    return inline(Graph(graph.inputs, checker.nodes, [*graph.outputs, checker.record]), plan)


def may_fail(node: Node) -> bool:
    """Whether some values of the node's operands would fail one of its checks."""
    bounds = Bounds(Graph(node.inputs, [], []), {})
    for requirement, operands in _operand_requirements(node, ()):
        if not any(holds(allowed, bounds.of(operands[0])) for allowed in requirement.ranges):
            return True
    return any(overflow.estimate_requirements(node, bounds))


def _loop_depth(graph: Graph) -> int:
    deepest = 0
    for node in graph.nodes:
        for subgraph in node.instruction.subgraphs:
            depth = _loop_depth(subgraph)
            if node.instruction.op is not control.switch_op:
                depth += 1
            deepest = max(deepest, depth)
    return deepest


@functools.cache
def _fitting(op: TracedOp, source: DType, dtype: DType) -> Requirement | None:
    bounds = fitting_range(source, dtype)
    if bounds is None:
        return None
    problem = f"The value {{}} does not fit {dtype}, the dtype that it must take"
    fix = "Give it, or the tensor beside it, a wider dtype with xt.astype."
    return Requirement(op.name, "ScalarOverflowError", problem, fix, (bounds,))


def _operand_requirements(node: Node, on_host: Collection[Var]) -> Iterator[tuple[Requirement, Sequence[Var]]]:
    """Yields each requirement on the node's operands, with the values that its check reads."""
    instruction = node.instruction
    op = instruction.op
    if op is checks.checked_op:
        yield instruction.params["rule"], node.inputs
    elif op in _OUT_OF_RANGE_FIXES:
        yield from _index_requirements(node)
    compute = instruction.compute
    if compute is None:
        return
    for var, promoted in zip(node.inputs, instruction.promoted):
        if not (promoted and var.type.weak):
            continue
        is_checked_on_host = var in on_host or (isinstance(var, Literal) and var.type.scalar)
        if not is_checked_on_host and (requirement := _fitting(op, var.type.dtype, compute)):
            yield requirement, [var]
    if requirement := overflow.shift_requirement(node):
        yield requirement, node.inputs[1:]
    if op in (arithmetic.floor_divide_op, arithmetic.remainder_op) and compute.kind in "iu":
        fix = "Replace the divisor where it is zero, as in xt.where(d == 0, 1, d)."
        requirement = Requirement(op.name, "DivisionByZeroError", "An integer is divided by {}", fix, _NONZERO)
        yield requirement, node.inputs[1:]


def _index_requirements(node: Node) -> Iterator[tuple[Requirement, Sequence[Var]]]:
    """Yields the requirement on each index of a gather or a scatter."""
    op = node.instruction.op
    params = node.instruction.params
    is_backward = node.source is not None and node.source.backward
    if params["mode"] != "fill" or is_backward:
        return
    first_index = 2 if op is indexing.scatter_op else 1  # a scatter's updates come before its indices
    for axis, index in zip(params["axes"], node.inputs[first_index:]):
        yield index_requirement(op, node.inputs[0].type.shape[axis]), [index]


def index_requirement(op: TracedOp, length: int) -> Requirement:
    problem = f"Index {{}} is out of range for an axis of length {length}"
    in_range = (-length, length - 1)
    return Requirement(op.name, "IndexingError", problem, _OUT_OF_RANGE_FIXES[op], (in_range,))


def _inserted(items: Sequence[Var], position: int, item: Var) -> list[Var]:
    return [*items[:position], item, *items[position:]]


@dataclasses.dataclass
class _Checker:
    """Copies the nodes of one graph, and adds their checks. Each subgraph gets a checker of its own."""

    checks: list[Check]  # of the whole program
    record: Var  # after the nodes so far
    bounds: Bounds
    enclosures: tuple[Enclosure, ...]  # the branches and loops around this graph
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
        for requirement, operands in _operand_requirements(node, self.on_host):
            if operands[0].type.size and not self._is_settled(node, requirement, operands[0]):
                self._check(node, requirement, operands)
        if node.outputs[0].type.dtype.kind in "fc":  # a float overflows to infinity, which is no error
            return
        if requirements := list(overflow.estimate_requirements(node, self.bounds)):
            self.nodes += overflow.estimate(node)
            (estimate,) = self.nodes[-1].outputs
            for requirement in requirements:
                operands = [estimate] if requirement.ranges else [estimate, *node.outputs]
                self._check(node, requirement, operands)

    def _is_settled(self, node: Node, requirement: Requirement, var: Var) -> bool:
        """Whether the bounds of `var` prove the requirement, so that it needs no check."""
        # Bounds say nothing of NaN and infinity, which a function's own requirement may refuse.
        if node.instruction.op is checks.checked_op and var.type.dtype.kind == "f":
            return False
        return any(holds(allowed, self.bounds.of(var)) for allowed in requirement.ranges)

    def _check(self, node: Node, requirement: Requirement, operands: Sequence[Var]) -> None:
        key = requirement, tuple(operands)
        if key in self.made:  # only the first failure is reported
            return
        self.made.add(key)
        self.checks.append(Check(requirement, node.source, operands[0].type.dtype.kind, self.enclosures))
        inputs = [self.record, *operands]
        finite_only = node.instruction.op is not checks.checked_op
        self._update_record(
            node, checks.check_op, inputs, number=len(self.checks), ranges=requirement.ranges, finite_only=finite_only
        )

    def _update_record(self, near: Node, op: TracedOp, inputs: Sequence[Var], **params: object) -> None:
        self.record = Var(self.record.type)
        self.nodes.append(near.sibling(op, inputs, [self.record], **params))

    def _inside(self, node: Node, subgraph: Graph, enclosure: Enclosure) -> _Checker:
        """A checker for a subgraph of `node`. The caller must make its initial record an input of that subgraph."""
        invariant = bind_invariant_inputs(node, subgraph)
        return _Checker(
            checks=self.checks,
            record=Var(self.record.type),
            bounds=self.bounds.inside(node, subgraph),
            enclosures=(*self.enclosures, enclosure),
            on_host={var for var, operand in invariant.items() if operand in self.on_host},
        )

    def _visit_branches(self, node: Node) -> None:
        """The record becomes the last operand and the last result, if any branch has a check."""
        checks_before = len(self.checks)
        branches = []
        for n, branch in enumerate(node.instruction.subgraphs):
            inner = self._inside(node, branch, Enclosure("switch", node.source, n))
            inputs = [*branch.inputs, inner.record]
            inner.visit(branch)
            branches.append(Graph(inputs, inner.nodes, [*branch.outputs, inner.record]))
        if len(self.checks) > checks_before:
            operands = [*node.inputs, self.record]
            self.record = Var(self.record.type)
            results = [*node.outputs, self.record]
            node = node.changed(operands, results, graphs=tuple(map(remove_dead_code, branches)))
        self.nodes.append(node)

    def _visit_loop(self, node: Node) -> None:
        """The record becomes the last value of the carry, if the loop has a check."""
        *conditions, body = node.instruction.subgraphs  # a `while` has one condition, and a `scan` has none
        groups = node.instruction.groups
        enclosure = self._loop_enclosure(node)
        checks_before = len(self.checks)

        inner = self._inside(node, body, enclosure)
        body_inputs = _inserted(body.inputs, groups.first_sliced, inner.record)
        for condition in conditions:
            inner._call_checks(node, self._checks_of_condition(node, condition, enclosure), body.inputs)
        inner.visit(body)
        if len(self.checks) == checks_before:
            self.nodes.append(node)
            return
        inner._update_record(node, checks.count_iterations_op, [inner.record], slot=enclosure.slot, restart=False)
        body_outputs = _inserted(body.outputs, groups.carried, inner.record)
        subgraphs = [self._while_passing(node, condition) for condition in conditions]
        subgraphs.append(Graph(body_inputs, inner.nodes, body_outputs))

        self._restart_count(node, enclosure)
        operands = _inserted(node.inputs, groups.first_sliced, self.record)
        self.record = Var(self.record.type)
        results = _inserted(node.outputs, groups.carried, self.record)
        fixed, carried, *sliced = node.instruction.params["groups"]  # a `while` has only two groups
        graphs = tuple(map(remove_dead_code, subgraphs))
        self.nodes.append(node.changed(operands, results, graphs=graphs, groups=(fixed, carried + 1, *sliced)))

        final_state = [*node.inputs[:fixed], *node.outputs]
        for condition in conditions:
            self._call_checks(node, self._checks_of_condition(node, condition, enclosure), final_state)

    def _restart_count(self, loop: Node, enclosure: Enclosure) -> None:
        inputs = [self.record]
        params: dict[str, object] = {"slot": enclosure.slot, "restart": True}
        own = loop.instruction.params
        if own.get("stops_early") and own["reverse"]:
            inputs.append(loop.inputs[loop.instruction.groups.fixed])  # the number of steps
            params["length"] = own["length"]
        self._update_record(loop, checks.count_iterations_op, inputs, **params)

    def _loop_enclosure(self, loop: Node) -> Enclosure:
        params = loop.instruction.params
        outer_loops = [enclosure for enclosure in self.enclosures if enclosure.slot is not None]
        first_iteration = params["length"] - 1 if params.get("reverse") else 0
        return Enclosure(loop.instruction.op.name, loop.source, first_iteration, FIRST_LOOP_SLOT + len(outer_loops))

    def _checks_of_condition(self, loop: Node, condition: Graph, enclosure: Enclosure) -> Graph | None:
        """A graph that takes the loop's state and a record, and runs only the condition's checks. None if it has none.

        A condition cannot change the carry, so its checks run outside it: at the start of the body, and after the loop.
        """
        checker = self._inside(loop, condition, enclosure)
        initial_record = checker.record
        checker.visit(condition)
        if checker.record is initial_record:
            return None
        whole = Graph([*condition.inputs, initial_record], checker.nodes, [checker.record])
        return remove_dead_code(whole, keep_effects=False)

    def _call_checks(self, loop: Node, checking: Graph | None, state: Sequence[Var]) -> None:
        if checking is not None:
            self._update_record(loop, control.call_op, [*state, self.record], graphs=(checking,))

    def _while_passing(self, node: Node, condition: Graph) -> Graph:
        """Makes the condition false after a failed check, since the loop might never end otherwise."""
        record = Var(self.record.type)
        passing = Var(_FLAG)
        both = Var(_FLAG)
        test = node.sibling(checks.passing_op, [record], [passing])
        join = node.sibling(arithmetic.bitwise_and_op, [*condition.outputs, passing], [both])
        return Graph([*condition.inputs, record], [*condition.nodes, test, join], [both])
