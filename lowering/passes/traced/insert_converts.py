"""Makes promotion explicit: converts each operand to its op's compute dtype, then broadcasts it.

An elementwise op that computes in a wider dtype than its result's is followed by a conversion too.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.dtypes import DType
from lowering.expand import conversion, movement
from lowering.ir import scalars
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan


def insert_converts(graph: Graph, plan: Plan) -> Graph:
    return _Promoter().run(graph)


class _Promoter(Rewriter):
    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        inputs = list(inputs)
        if (dtype := node.instruction.compute) is not None:
            for position, var in enumerate(inputs):
                if node.instruction.promoted[position] and (var.type.dtype is not dtype or isinstance(var, Literal)):
                    inputs[position] = self._convert(node, var, dtype)
        if node.instruction.op.elementwise:
            for position, var in enumerate(inputs):
                if var.type.shape != node.outputs[0].type.shape:
                    inputs[position] = self._broadcast(node, var)
            result = node.outputs[0].type.dtype
            if dtype is not None and dtype is not result and dtype.kind == result.kind and dtype.kind in "fc":
                return [self._computed_then_rounded(node, inputs, dtype)]
        return self.keep(node, inputs)

    def _computed_then_rounded(self, node: Node, inputs: Sequence[Var], dtype: DType) -> Var:
        result = node.outputs[0].type
        instruction = node.instruction
        wide = self.insert(node, instruction.op, inputs, result.with_element(dtype.strong), **instruction.params)
        return self.insert(node, conversion.convert_op, [wide], result)

    def _convert(self, node: Node, var: Var, dtype: DType) -> Var:
        converted = var.type.with_element(dtype.strong)
        if isinstance(var, Literal):
            return Literal(converted, scalars.cast(var.value, dtype))
        return self.insert(node, conversion.convert_op, [var], converted)

    def _broadcast(self, node: Node, var: Var) -> Var:
        result = var.type.with_shape(node.outputs[0].type.shape)
        if isinstance(var, Literal):
            return Literal(result, var.value)
        return self.insert(node, movement.broadcast_to_op, [var], result)
