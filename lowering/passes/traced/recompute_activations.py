"""Computes a layer's input again for its weight's gradient, from what the backward pass keeps in any case.

An activation's operand and result would both stay in a GPU's memory. Without tensor cores a product is so slow that one
more elementwise kernel beside it costs little, so this is only for products that use all of float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import dtypes
from lowering.expand import contraction, control, movement
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.plan import Plan

_WORTH_A_KERNEL = 2**18  # elements
_FEWEST_PRODUCTS_PER_ELEMENT = 64
_LONGEST_CHAIN = 6


def recompute_activations(graph: Graph, plan: Plan) -> Graph:
    slow = {node for node in graph.nodes if _is_slow_product(node, plan.target.any_size)}
    if not slow:
        return graph
    position = {node: n for n, node in enumerate(graph.nodes)}
    producers = graph.producers()
    readers = graph.readers()
    outputs = set(graph.outputs)
    recomputed: dict[Var, Var] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if node in slow:
            x, cotangent = node.inputs

            def is_kept(var: Var, now: int = position[node]) -> bool:
                """Whether `var` is still in memory at this product, as an argument or for a later reader."""
                return var not in producers or position[readers[var][-1]] > now

            if x in producers and x not in outputs and _first_weight_gradient(x, readers[x], slow) is node:
                chain = _chain_to(producers[x], producers, is_kept)
                if chain:
                    chain.sort(key=position.__getitem__)
                    nodes += _repeated_after(chain, cotangent)
                    recomputed[x] = nodes[-1].outputs[0]
            if x in recomputed:
                node = node.with_inputs([recomputed[x], cotangent])
        nodes.append(node)
    return graph.with_nodes(nodes)


def _is_slow_product(node: Node, any_size: bool) -> bool:
    instruction = node.instruction
    if instruction.op is not contraction.dot_op or instruction.policy.cuda.tf32:
        return False
    x, y = (var.type for var in node.inputs)
    columns = [n for axis, n in enumerate(y.shape) if axis not in instruction.params["contract"][1]]
    large = x.size >= _WORTH_A_KERNEL and max(columns, default=1) >= _FEWEST_PRODUCTS_PER_ELEMENT
    return x.dtype is dtypes.float32 and (large or any_size)


def _first_weight_gradient(x: Var, readers: Sequence[Node], slow: set[Node]) -> Node | None:
    """The first reader that contracts other axes of `x` than the forward pass did.

    It is None unless every reader is a slow product that has `x` as its left operand alone.
    """
    if not all(node in slow and node.inputs[1] is not x for node in readers):
        return None
    forward_axes = readers[0].instruction.params["contract"][0]
    for node in readers:
        if node.instruction.params["contract"][0] != forward_axes:
            return node
    return None


def _chain_to(last: Node, producers: dict[Var, Node], is_kept: Callable[[Var], bool]) -> list[Node]:
    """The elementwise nodes that lead from kept values to `last`. Empty if that takes other ops, or too many."""
    chain = [last]
    for node in chain:  # which grows as it is walked
        op = node.instruction.op
        if len(chain) > _LONGEST_CHAIN or not (op.elementwise or op is movement.broadcast_to_op):
            return []
        chain += [producers[var] for var in set(node.inputs) if not is_kept(var) and producers[var] not in chain]
    return chain


def _repeated_after(chain: Sequence[Node], awaited: Var) -> list[Node]:
    """A copy of `chain` that XLA can neither merge with the original nor run before `awaited` is ready."""
    copies: dict[Var, Var] = {}
    nodes = []
    for node in chain:
        for var in node.inputs:
            if var not in copies and not isinstance(var, Literal):
                copies[var] = Var(var.type)
                nodes.append(node.sibling(control.barrier_op, [var, awaited], [copies[var]], fuses=True))
        (result,) = node.outputs
        inputs = [copies.get(var, var) for var in node.inputs]
        copies[result] = Var(result.type)
        nodes.append(Node(node.instruction, inputs, [copies[result]], node.source))
    return nodes
