"""The verifier, which the tests run after every pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from lowering.dtypes import TensorType, float0
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.ir.ops import Inferred, Operation


def verify(graph: Graph[Any], ir: type[Operation]) -> None:
    """Raises `ValueError` unless each op is of `ir` and well typed, and each value is defined once, before its uses."""
    defined: set[Var] = set()

    def define(variables: Sequence[Var], where: object) -> None:
        for var in variables:
            if var in defined or isinstance(var, Literal):
                raise ValueError(f"{where} redefines a {var.type}")
            defined.add(var)

    def use(variables: Sequence[Var], where: object) -> None:
        for var in variables:
            if var not in defined and not isinstance(var, Literal):
                raise ValueError(f"{where} reads an undefined {var.type}")

    define(graph.inputs, "the input list")
    for node in graph.nodes:
        op = node.instruction.op
        if not isinstance(op, ir):
            raise ValueError(f"{op} is not a {ir.__name__}")
        use(node.inputs, op)
        define(node.outputs, op)
        if not (op.types(node) and _keeps_inferred_types(node)):
            operands = [var.type for var in node.inputs]
            results = [var.type for var in node.outputs]
            raise ValueError(f"{op} does not take {operands} to {results}")
        for subgraph in node.instruction.subgraphs:
            verify(subgraph, ir)
    use(graph.outputs, "the output list")


def _keeps_inferred_types(node: Node[Any]) -> bool:
    """Whether the node still has the types that the front end inferred for it.

    Passes may have stripped float0, and converted and broadcast the operands.
    """
    instruction = node.instruction
    if not isinstance(instruction, Inferred):
        return True
    results = _without_float0(var.type for var in node.outputs)
    inferred_results = _without_float0(instruction.results)
    if [type_.mlir for type_ in results] != [type_.mlir for type_ in inferred_results]:
        return False
    operands = _without_float0(var.type for var in node.inputs)
    for operand, inferred in zip(operands, _without_float0(instruction.operands), strict=True):
        if operand.dtype not in (inferred.dtype, instruction.compute):
            return False
        if operand.shape != inferred.shape and not instruction.op.elementwise:
            return False
    return True


def _without_float0(types: Iterable[TensorType]) -> list[TensorType]:
    return [type_ for type_ in types if type_.dtype is not float0]
