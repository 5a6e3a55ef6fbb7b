"""Gives each composite op to its kernel, or else to its formula. Drops what only the discarded side needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

from lowering.expand.composite import composite_op, kernel_call_op
from lowering.expand.control import scan_op
from lowering.ir.graph import Graph, Node, Var
from lowering.passes.rewriter import Rewriter, in_every_graph
from lowering.plan import Plan


def choose_kernels(graph: Graph, plan: Plan) -> Graph:
    def chosen(node: Node) -> Node | None:
        kernel = node.instruction.params["kernel"]
        if not kernel.serves(plan.target, node.instruction.policy):
            return None
        operands = node.inputs[len(node.outputs) :]  # the formula's results come first
        return node.sibling(kernel_call_op, operands, node.outputs, kernel=kernel)

    return _replaced(graph, plan, chosen)


def keep_judged_kernels(graph: Graph, plan: Plan) -> Graph:
    """Keeps each composite op whose kernel has a tolerance for `compare` to judge, and gives the rest to formulas."""

    def judged(node: Node) -> Node | None:
        return None if node.instruction.params["kernel"].tolerance is None else node

    return _replaced(graph, plan, judged)


def _replaced(graph: Graph, plan: Plan, replace: Callable[[Node], Node | None]) -> Graph:
    """`replace` gives the node that stands for a composite op, or None for its formula."""
    if not any(node.instruction.op is composite_op for node in graph.walk()):
        return graph
    return _pruned(in_every_graph(lambda inner, _: _Chooser(replace).run(inner), graph, plan))


class _Chooser(Rewriter):
    def __init__(self, replace: Callable[[Node], Node | None]) -> None:
        super().__init__()
        self.replace = replace

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        if node.instruction.op is not composite_op:
            return self.keep(node, inputs)
        replacement = self.replace(node.with_inputs(inputs))
        if replacement is None:
            return inputs[: len(node.outputs)]
        self.nodes.append(replacement)
        return node.outputs


def _pruned(graph: Graph) -> Graph:
    """Drops dead code, and the residuals that one scan stacks for another that no longer reads them."""
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.instruction.effectful or not live.isdisjoint(node.outputs):
            if node.instruction.op is scan_op:
                node = _pruned_scan(node, live)
            kept.append(node)
            live.update(node.inputs)
    return graph.with_nodes(kept[::-1])


def _pruned_scan(node: Node, live: set[Var]) -> Node:
    """Drops the scan's dead results, and then the operands that its body does not read. The carry always stays."""
    (body,) = node.instruction.subgraphs
    fixed, carried, _ = node.instruction.groups
    first_sliced = fixed + carried

    keeps_output = [n < carried or var in live for n, var in enumerate(node.outputs)]
    outputs = list(compress(node.outputs, keeps_output))
    body_outputs = list(compress(body.outputs, keeps_output))
    body = _pruned(Graph(body.inputs, body.nodes, body_outputs))

    read = body.use_counts()
    keeps_input = [fixed <= n < first_sliced or var in read for n, var in enumerate(body.inputs)]
    inputs = list(compress(node.inputs, keeps_input))
    body_inputs = list(compress(body.inputs, keeps_input))
    body = Graph(body_inputs, body.nodes, body.outputs)

    groups = sum(keeps_input[:fixed]), carried, sum(keeps_input[first_sliced:])
    return node.changed(inputs, outputs, graphs=(body,), groups=groups)
