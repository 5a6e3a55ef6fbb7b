"""The walks that passes share: into subgraphs, and node by node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic

from lowering.dtypes import TensorType
from lowering.fast_math import Policy
from lowering.ir.graph import AnyOp, Graph, Instruction, Node, Var
from lowering.plan import Plan
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloNode, HloOp
from lowering.target import LoweringTarget


def in_every_graph(run: Callable[[Graph[AnyOp], Plan], Graph[AnyOp]], graph: Graph[AnyOp], plan: Plan) -> Graph[AnyOp]:
    """Runs a pass on the graph's subgraphs, the innermost first, and then on the graph."""

    def enter(subgraph: Graph[AnyOp]) -> Graph[AnyOp]:
        return in_every_graph(run, subgraph, plan)

    nodes = [node.map_subgraphs(enter) if node.instruction.subgraphs else node for node in graph.nodes]
    if nodes != graph.nodes:
        graph = graph.with_nodes(nodes)
    return run(graph, plan)


class Rewriter(Generic[AnyOp]):
    """Copies a graph, letting `rewrite` replace each node. Kept nodes keep their output variables."""

    def __init__(self) -> None:
        self.nodes: list[Node[AnyOp]] = []
        # Inserted nodes without parameters share their instructions.
        self._shared: dict[tuple[AnyOp, Policy, TensorType], Instruction[AnyOp]] = {}

    def rewrite(self, node: Node[AnyOp], inputs: Sequence[Var]) -> Sequence[Var]:
        """Appends what replaces `node`, and returns the values that stand for its outputs."""
        raise NotImplementedError

    def run(self, graph: Graph[AnyOp]) -> Graph[AnyOp]:
        """`rewrite` may call this for a subgraph."""
        outer_nodes = self.nodes
        self.nodes = []
        replaced: dict[Var, Var] = {}
        none_is_replaced = replaced.keys().isdisjoint
        for node in graph.nodes:
            inputs = node.inputs
            if not none_is_replaced(inputs):
                inputs = [replaced.get(var, var) for var in inputs]
            outputs = self.rewrite(node, inputs)
            if outputs is not node.outputs:
                replaced.update(zip(node.outputs, outputs, strict=True))
        rewritten = Graph(graph.inputs, self.nodes, [replaced.get(var, var) for var in graph.outputs])
        self.nodes = outer_nodes
        return rewritten

    def keep(self, node: Node[AnyOp], inputs: Sequence[Var]) -> Sequence[Var]:
        """Appends `node`, with `inputs` as its operands."""
        if inputs != node.inputs:
            node = Node(node.instruction, inputs, node.outputs, node.source)
        self.nodes.append(node)
        return node.outputs

    def insert(self, near: Node[AnyOp], op: AnyOp, inputs: Sequence[Var], result: TensorType, **params: object) -> Var:
        """Appends a new node with the policy and source line of `near`."""
        policy = near.instruction.policy
        if params:
            instruction = Instruction(op, params, policy)
        elif (key := (op, policy, result)) in self._shared:
            instruction = self._shared[key]
        else:
            instruction = self._shared[key] = Instruction(op, params, policy)
        output = Var(result)
        self.nodes.append(Node(instruction, inputs, (output,), near.source))
        return output


class BuildingRewriter(Rewriter[HloOp]):
    """A rewriter of StableHLO that can write its replacements with `Term`s, as expansions do."""

    def __init__(self, target: LoweringTarget) -> None:
        super().__init__()
        self.b = Builder(target)

    def terms(self, near: HloNode, variables: Sequence[Var]) -> list[Term]:
        """Wraps `variables`. Nodes that are built from them are appended, with the policy and source line of `near`."""
        self.b.enter(near)
        self.b.nodes = self.nodes
        return [Term(self.b, var) for var in variables]
