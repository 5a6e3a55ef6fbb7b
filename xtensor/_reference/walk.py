"""Runs a graph one op at a time. Loops and branches run in Python, and a value is dropped after its last use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.expand import control
from lowering.ir import scalars
from lowering.ir.graph import Graph, Literal, Node, Var


class Turn(NamedTuple):
    """An iteration of a loop, or the branch of a switch. A scan's is its position in `xs`, in either direction."""

    node: Node
    number: int


Path = tuple[Turn, ...]  # from the outermost loop or branch inward


def constant(var: Literal) -> np.ndarray:
    if var.type.dtype is float0:
        return np.zeros(var.type.shape, float0.dtype)
    return np.broadcast_to(scalars.to_numpy(var.value, var.type.dtype), var.type.shape)


def last_uses(graph: Graph) -> list[list[Var]]:
    """For each node, the values that nothing after it reads."""
    if last_uses not in graph.derived:
        needed, found = set(graph.outputs), []
        for node in reversed(graph.nodes):
            dead = {var for var in (*node.inputs, *node.outputs) if not isinstance(var, Literal)} - needed
            needed |= dead
            found.append(list(dead))
        graph.derived[last_uses] = found[::-1]
    return graph.derived[last_uses]


class Walker:
    """A subclass says what one op gives. Values are NumPy arrays, unless it also replaces the last four methods."""

    def apply(self, node: Node, operands: list[Any], path: Path) -> Sequence[Any]:
        raise NotImplementedError

    def run(self, graph: Graph, arguments: Sequence[Any], path: Path = ()) -> list[Any]:
        return self.walk(graph, arguments, path, lambda node, operands, _: self.step(node, operands, path))

    def walk(self, graph: Graph, arguments: Sequence[Any], path: Path, step: Callable[..., Sequence[Any]]) -> list[Any]:
        """`step` takes a node, its operands, and every value that is still needed."""
        values = dict(zip(graph.inputs, arguments, strict=True))

        def read(variables: Sequence[Var], node: Node | None) -> list[Any]:
            return [self.literal(var, node, path) if isinstance(var, Literal) else values[var] for var in variables]

        for node, dead in zip(graph.nodes, last_uses(graph)):
            values.update(zip(node.outputs, step(node, read(node.inputs, node), values), strict=True))
            for var in dead:
                del values[var]
        return read(graph.outputs, path[-1].node if path else None)

    def step(self, node: Node, operands: list[Any], path: Path) -> Sequence[Any]:
        op, graphs = node.instruction.op, node.instruction.subgraphs
        if not graphs:
            return self.apply(node, operands, path)
        if op is control.scan_op:
            return self._scan(node, operands, path)
        if op is control.while_op:
            return self._while(node, operands, path)
        if op is control.switch_op:
            index = self.number(operands[0])
            index = index if 0 <= index < len(graphs) else len(graphs) - 1
            return self.run(graphs[index], operands[1:], (*path, Turn(node, index)))
        return self.run(graphs[0], operands, path)

    def _scan(self, node: Node, operands: list[Any], path: Path) -> list[Any]:
        params = node.instruction.params
        fixed, carried, _ = node.instruction.groups
        constants, carry, stacks = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        order = slice(None, None, -1 if params["reverse"] else 1)
        columns: list[list[Any]] = [[] for _ in node.outputs[carried:]]
        for n in range(params["length"])[order]:
            rows = [self.row(stack, n) for stack in stacks]
            results = self.run(params["graphs"][0], constants + carry + rows, (*path, Turn(node, n)))
            carry = results[:carried]
            for column, result in zip(columns, results[carried:]):
                column.append(result)
        return carry + [self.stack(columns.pop(0)[order], var.type) for var in node.outputs[carried:]]

    def _while(self, node: Node, operands: list[Any], path: Path) -> list[Any]:
        (condition, body), fixed = node.instruction.subgraphs, node.instruction.groups.fixed
        constants, carry = operands[:fixed], operands[fixed:]
        for n in itertools.count():
            inside = (*path, Turn(node, n))
            if not self.number(self.run(condition, constants + carry, inside)[0]):
                break
            carry = self.run(body, constants + carry, inside)
        return carry

    def literal(self, var: Literal, reader: Node | None, path: Path) -> Any:
        return constant(var)

    def number(self, value: Any) -> int:
        return int(value)

    def row(self, stack: Any, n: int) -> Any:
        return stack[n, ...]

    def stack(self, rows: list[Any], result: TensorType) -> Any:
        return np.stack(rows) if rows else np.zeros(result.shape, result.dtype.dtype)
