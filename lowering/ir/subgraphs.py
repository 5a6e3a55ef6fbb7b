"""How values enter and leave the subgraphs of a loop or a branch.

| Op | Operands | Inputs of each subgraph | Outputs of the body or branch |
|---|---|---|---|
| `switch` | index, arguments | arguments | results |
| `while` | fixed, carry | fixed, carry | carry |
| `scan` | fixed, carry, stacks | fixed, carry, a row of each stack | carry, rows to stack |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from lowering.ir.graph import AnyOp, Graph, Node, Var

_Fact = TypeVar("_Fact")


class Carry(NamedTuple):
    """The four variables of one value that a loop carries from step to step."""

    initial: Var  # an operand of the loop
    before_step: Var  # an input of its body
    after_step: Var  # an output of its body
    final: Var  # a result of the loop


def bind_inputs(subgraph: Graph[AnyOp], operands: Sequence[_Fact]) -> dict[Var, _Fact]:
    """Maps each input of `subgraph` to the operand of its node that it starts from, or to a fact about that operand."""
    skipped = len(operands) - len(subgraph.inputs)  # a branch does not receive the index that chose it
    return dict(zip(subgraph.inputs, operands[skipped:]))


def bind_invariant_inputs(node: Node, subgraph: Graph) -> dict[Var, Var]:
    """Like `bind_inputs`, for only the inputs that equal their operand every time that `subgraph` runs."""
    if not node.instruction.is_loop:
        return bind_inputs(subgraph, node.inputs)
    fixed = node.instruction.groups.fixed
    return dict(zip(subgraph.inputs[:fixed], node.inputs))


def carries_of(loop: Node) -> list[Carry]:
    body = loop.instruction.subgraphs[-1]
    span = loop.instruction.groups.carry_span
    return list(map(Carry, loop.inputs[span], body.inputs[span], body.outputs, loop.outputs))
