"""Removes every float0 value. The calling plan rebuilds float0 results on the host."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from lowering.dtypes import float0
from lowering.expand import arithmetic, conversion, movement
from lowering.ir import scalars
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan


def strip_float0(graph: Graph, plan: Plan) -> Graph:
    variables = [var for node in graph.nodes for var in (*node.inputs, *node.outputs)]
    variables += (*graph.inputs, *graph.outputs)
    if len(_with_data(variables)) == len(variables):
        return graph
    graph = _Stripper().run(graph)
    return Graph(_with_data(graph.inputs), graph.nodes, _with_data(graph.outputs))


def _with_data(variables: Sequence[Var]) -> list[Var]:
    return [var for var in variables if var.type.dtype is not float0]


class _Stripper(Rewriter):
    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        operands = _with_data(inputs)
        results = _with_data(node.outputs)
        if len(operands) == len(inputs) and len(results) == len(node.outputs):
            return self.keep(node, inputs)
        instruction = node.instruction
        if not results and not instruction.effectful:
            return node.outputs
        if instruction.op is conversion.convert_op:
            return [Literal(results[0].type, scalars.cast(0, results[0].type.dtype))]
        if instruction.op in (arithmetic.add_op, arithmetic.subtract_op):
            negate = instruction.op is arithmetic.subtract_op and operands[0] is inputs[1]
            return [self._sum_with_zero(node, operands[0], negate)]
        if instruction.is_loop:
            edges = accumulate(instruction.params["groups"], initial=0)
            groups = [_with_data(inputs[start:stop]) for start, stop in pairwise(edges)]
            instruction = instruction.with_params(groups=tuple(map(len, groups)))
        self.nodes.append(Node(instruction, operands, results, node.source))
        return node.outputs

    def _sum_with_zero(self, node: Node, x: Var, negate: bool) -> Var:
        result = node.outputs[0].type
        if x.type.element is not result.element:
            x = self.insert(node, conversion.convert_op, [x], x.type.with_element(result.element))
        if negate:
            x = self.insert(node, arithmetic.negative_op, [x], x.type)
        return self.insert(node, movement.broadcast_to_op, [x], result)
