"""Makes the update of a donated argument wait for the last product that reads it.

A backward pass reads each weight after the weight's own gradient is ready. Nothing orders that read before the update,
so XLA would copy the whole weight in order to write over it safely.
"""

from __future__ import annotations

from lowering.expand.control import delayed
from lowering.ir.graph import Graph, Literal, Var
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph

_WORTH_IT = 16384  # elements


def order_updates(graph: HloGraph, plan: Plan) -> HloGraph:
    pairs = [(graph.inputs[n], graph.outputs[result]) for n, result in plan.aliases.items()]
    updated = {new: old for old, new in pairs if old.type.size >= _WORTH_IT}
    if not updated:
        return graph
    b = Builder(plan.target)
    bits = {old: 1 << n for n, old in enumerate(updated.values())}
    products = (hlo.dot_general, hlo.custom_call) if plan.target.reproducible else (hlo.dot_general,)
    last_product = {var: node for node in graph.nodes if node.instruction.op in products for var in node.inputs}
    follows: dict[Var, int] = {}  # the bit of each argument whose last product a value depends on
    for node in graph.nodes:
        after = 0
        for var in node.inputs:
            after |= follows.get(var, 0) | (bits.get(var, 0) if last_product.get(var) is node else 0)
        follows.update(dict.fromkeys(node.outputs, after))
        if node.instruction.op in (hlo.add, hlo.subtract) and (old := updated.get(node.outputs[0])) in last_product:
            awaited, step = last_product[old].outputs[0], Term(b, node.inputs[1])
            # A needless wait would keep the product in memory.
            if awaited in follows and not after & bits[old] and not isinstance(step.var, Literal):
                b.enter(node)
                (step,) = delayed(b, [step], [Term(b, awaited)])
                node = node.with_inputs([node.inputs[0], step.var])
        b.nodes.append(node)
    return Graph(graph.inputs, b.nodes, graph.outputs)
