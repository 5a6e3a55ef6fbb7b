"""Dissolves the nodes that matter only to transforms: nested `jit`, custom rules and markers."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.expand.checks import checked_op
from lowering.ir.graph import Graph, Node, Var
from lowering.plan import Plan


def inline(graph: Graph, plan: Plan) -> Graph:
    def dissolves(node: Node) -> bool:
        return node.instruction.op.inlined or (node.instruction.op is checked_op and not plan.checking)

    def splice(graph: Graph, arguments: Sequence[Var]) -> Sequence[Var]:
        renamed = dict(zip(graph.inputs, arguments))
        for node in graph.nodes:
            instruction = node.instruction
            inputs = [renamed.get(var, var) for var in node.inputs]
            outputs: Sequence[Var]
            if dissolves(node):
                outputs = splice(instruction.subgraphs[0], inputs) if instruction.subgraphs else inputs
            else:
                # Fresh variables, because one graph may be spliced in many times.
                outputs = [Var(var.type) for var in node.outputs]
                instruction = instruction.map_subgraphs(lambda subgraph: inline(subgraph, plan))
                nodes.append(Node(instruction, inputs, outputs, node.source))
            renamed.update(zip(node.outputs, outputs))
        return [renamed.get(var, var) for var in graph.outputs]

    if not any(node.instruction.subgraphs or dissolves(node) for node in graph.nodes):
        return graph
    nodes: list[Node] = []
    outputs = splice(graph, graph.inputs)
    return Graph(graph.inputs, nodes, outputs)
