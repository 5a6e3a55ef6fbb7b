"""Runs a graph one op at a time. Loops and branches run in Python, and a value is dropped after its last use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.expand import control
from lowering.ir import scalars
from lowering.ir.graph import AnyOp, Graph, Literal, Node, Var

_Value = TypeVar("_Value")


class Turn(NamedTuple):
    """An iteration of a loop, or a branch of a switch. A scan's number is the position in `xs`, even in reverse."""

    node: Node
    number: int


Nesting = tuple[Turn, ...]  # the turns that an op runs in, from the outermost loop or branch inward


def constant(var: Literal) -> np.ndarray:
    if var.type.dtype is float0:
        return np.zeros(var.type.shape, float0.dtype)
    return np.broadcast_to(scalars.to_numpy(var.value, var.type.dtype), var.type.shape)


def last_uses(graph: Graph[AnyOp]) -> list[list[Var]]:
    """For each node, returns the values that nothing after it reads."""
    if last_uses not in graph.derived:
        needed = set(graph.outputs)
        found = []
        for node in reversed(graph.nodes):
            touched = {var for var in (*node.inputs, *node.outputs) if not isinstance(var, Literal)}
            found.append(list(touched - needed))
            needed |= touched
        graph.derived[last_uses] = found[::-1]
    return graph.derived[last_uses]


def run_nodes(
    graph: Graph[AnyOp],
    arguments: Sequence[_Value],
    literal: Callable[[Literal, Node[AnyOp] | None], _Value],
    step: Callable[[Node[AnyOp], list[_Value], Mapping[Var, _Value]], Sequence[_Value]],
) -> list[_Value]:
    """Runs the nodes of a graph of either IR in order, and returns its outputs.

    `literal` takes a literal and the node that reads it, which is None for an output. `step` takes a node, its
    operands and every value that is still live, and gives the node's results.
    """
    live = dict(zip(graph.inputs, arguments, strict=True))

    def read(variables: Sequence[Var], reader: Node[AnyOp] | None) -> list[_Value]:
        return [literal(var, reader) if isinstance(var, Literal) else live[var] for var in variables]

    for node, dead in zip(graph.nodes, last_uses(graph)):
        live.update(zip(node.outputs, step(node, read(node.inputs, node), live), strict=True))
        for var in dead:
            del live[var]
    return read(graph.outputs, None)


class Walker(Generic[_Value]):
    """Runs a traced graph, and follows its loops and branches. A subclass says what its values are and what ops do."""

    def apply(self, node: Node, operands: Sequence[_Value], nesting: Nesting) -> Sequence[_Value]:
        """Returns the results of an op that holds no graph."""
        raise NotImplementedError

    def literal(self, var: Literal, reader: Node | None, nesting: Nesting) -> _Value:
        raise NotImplementedError

    def as_int(self, value: _Value) -> int:
        """Reads a loop's condition or a switch's index."""
        raise NotImplementedError

    def row(self, stack: _Value, n: int) -> _Value:
        raise NotImplementedError

    def stack(self, rows: list[_Value], result: TensorType) -> _Value:
        raise NotImplementedError

    def run(self, graph: Graph, arguments: Sequence[_Value], nesting: Nesting = ()) -> list[_Value]:
        return self.walk(graph, arguments, nesting, lambda node, operands, _: self.step(node, operands, nesting))

    def walk(
        self,
        graph: Graph,
        arguments: Sequence[_Value],
        nesting: Nesting,
        step: Callable[[Node, list[_Value], Mapping[Var, _Value]], Sequence[_Value]],
    ) -> list[_Value]:
        """Runs `graph` with the given `step`, which is called as in `run_nodes`."""
        enclosing = nesting[-1].node if nesting else None

        def literal(var: Literal, reader: Node | None) -> _Value:
            return self.literal(var, reader or enclosing, nesting)

        return run_nodes(graph, arguments, literal, step)

    def step(self, node: Node, operands: Sequence[_Value], nesting: Nesting) -> Sequence[_Value]:
        """Returns the results of any node."""
        op = node.instruction.op
        if not node.instruction.subgraphs:
            return self.apply(node, operands, nesting)
        if op is control.scan_op:
            return self._scan(node, operands, nesting)
        if op is control.while_op:
            return self._while(node, operands, nesting)
        if op is control.switch_op:
            return self._switch(node, operands, nesting)
        return self.run(node.instruction.subgraphs[0], operands, nesting)

    def _switch(self, node: Node, operands: Sequence[_Value], nesting: Nesting) -> list[_Value]:
        branches = node.instruction.subgraphs
        index = self.as_int(operands[0])
        if not 0 <= index < len(branches):
            index = len(branches) - 1
        return self.run(branches[index], operands[1:], (*nesting, Turn(node, index)))

    def _scan(self, node: Node, operands: Sequence[_Value], nesting: Nesting) -> list[_Value]:
        (body,) = node.instruction.subgraphs
        params = node.instruction.params
        fixed, carried, _ = node.instruction.groups
        constants = operands[:fixed]
        carry = operands[fixed : fixed + carried]
        stacks = operands[fixed + carried :]
        order = slice(None, None, -1 if params["reverse"] else 1)
        columns: list[list[_Value]] = [[] for _ in node.outputs[carried:]]
        steps = self.as_int(carry[0]) if params.get("stops_early") else params["length"]
        for n in range(steps)[order]:
            rows = [self.row(stack, n) for stack in stacks]
            results = self.run(body, [*constants, *carry, *rows], (*nesting, Turn(node, n)))
            carry = results[:carried]
            for column, result in zip(columns, results[carried:]):
                column.append(result)
        # Each column is dropped as soon as it is stacked, to save memory.
        outputs = [self.stack(columns.pop(0)[order], var.type) for var in node.outputs[carried:]]
        return [*carry, *outputs]

    def _while(self, node: Node, operands: Sequence[_Value], nesting: Nesting) -> list[_Value]:
        condition, body = node.instruction.subgraphs
        fixed = node.instruction.groups.fixed
        constants = operands[:fixed]
        carry = list(operands[fixed:])
        for n in itertools.count():
            inside = (*nesting, Turn(node, n))
            goes_on = self.run(condition, [*constants, *carry], inside)[0]
            if not self.as_int(goes_on):
                break
            carry = self.run(body, [*constants, *carry], inside)
        return carry


def stacked(rows: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
    """Stacks the rows that a scan gave. One that stopped early gave fewer than its result has."""
    stack = np.zeros(result.shape, result.dtype.dtype)
    if rows:
        np.stack(rows, out=stack[: len(rows)])
    return stack


class ArrayWalker(Walker[np.ndarray]):
    """A walker whose values are NumPy arrays."""

    def literal(self, var: Literal, reader: Node | None, nesting: Nesting) -> np.ndarray:
        return constant(var)

    def as_int(self, value: np.ndarray) -> int:
        return int(value)

    def row(self, stack: np.ndarray, n: int) -> np.ndarray:
        return stack[n, ...]

    def stack(self, rows: list[np.ndarray], result: TensorType) -> np.ndarray:
        return stacked(rows, result)
