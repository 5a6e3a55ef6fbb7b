"""The node-by-node walk that most passes share."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.dtypes import TensorType
from lowering.ir.graph import Graph, Instruction, Node, Var


class Rewriter:
    """Copies a graph, letting `rewrite` replace each node. Kept nodes keep their output variables."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        """Appends what replaces `node`, and returns the values that stand for its outputs."""
        raise NotImplementedError

    def run(self, graph: Graph) -> Graph:
        outer, self.nodes = self.nodes, []
        replaced: dict[Var, Var] = {}
        unreplaced = replaced.keys().isdisjoint
        for node in graph.nodes:
            inputs = node.inputs
            if not unreplaced(inputs):
                inputs = [replaced.get(var, var) for var in inputs]
            outputs = self.rewrite(node, inputs)
            if outputs is not node.outputs:
                replaced.update(zip(node.outputs, outputs, strict=True))
        nodes, self.nodes = self.nodes, outer
        return Graph(graph.inputs, nodes, [replaced.get(var, var) for var in graph.outputs])

    def keep(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        instruction = node.instruction
        if instruction.subgraphs:
            node = Node(instruction.map_subgraphs(self.run), inputs, node.outputs, node.source)
        elif inputs is not node.inputs:
            node = Node(instruction, inputs, node.outputs, node.source)
        self.nodes.append(node)
        return node.outputs

    def insert(self, near: Node, op: str, inputs: Sequence[Var], result: TensorType, **params: object) -> Var:
        """Appends a new node with the policy and source line of `near`."""
        output = Var(result)
        self.nodes.append(Node(Instruction(op, params, near.instruction.policy), inputs, (output,), near.source))
        return output
