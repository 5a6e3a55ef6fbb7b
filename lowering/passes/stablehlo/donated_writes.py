"""Makes a write into a donated argument wait for the ops that still read that argument.

XLA orders ops only by the values that they share. If nothing puts a read before the write, XLA copies the whole
argument in order to write over it safely. Each pass here finds such writes, and makes one of their operands depend on
the results of the reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering.expand.control import delayed
from lowering.ir.graph import Literal, Var
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph, HloNode

_SMALLEST_WEIGHT = 2**14  # elements
_SMALLEST_TABLE = 2**18  # elements
_MOST_AWAITED = 4  # each stays in memory until the scatter


def order_updates(graph: HloGraph, plan: Plan) -> HloGraph:
    """Makes the update of a weight wait for the last product that reads the weight.

    A backward pass reads each weight after the weight's own gradient is ready, so nothing orders that read before the
    update.
    """
    weights: dict[Var, Var] = {}  # the donated argument that each result overwrites
    for argument, result in plan.aliases.items():
        if graph.inputs[argument].type.size >= _SMALLEST_WEIGHT:
            weights[graph.outputs[result]] = graph.inputs[argument]
    if not weights:
        return graph
    awaited = _unordered_products(graph, plan, weights)
    return _delay_writes(graph, plan, lambda node, _: awaited.get(node, ()))


def order_scatters(graph: HloGraph, plan: Plan) -> HloGraph:
    """Makes a scatter into a table wait for the ops that use rows of the table.

    XLA fuses a lookup into every op that uses its rows, so each of those ops reads the table itself.
    """
    donated = [graph.inputs[argument] for argument in plan.aliases]
    tables = {var for var in donated if var.type.size >= _SMALLEST_TABLE}
    if not tables:
        return graph

    def awaited_by(node: HloNode, earlier: Sequence[HloNode]) -> Sequence[Var]:
        if node.instruction.op is not hlo.scatter or node.inputs[0] not in tables:
            return ()
        awaited = _unordered_reads(earlier, node)
        return awaited if len(awaited) <= _MOST_AWAITED else ()

    return _delay_writes(graph, plan, awaited_by)


def _delay_writes(
    graph: HloGraph, plan: Plan, awaited_by: Callable[[HloNode, Sequence[HloNode]], Sequence[Var]]
) -> HloGraph:
    """Makes each node wait for the values `awaited_by(node, earlier_nodes)`, if there are any.

    The wait goes on the node's second operand, which is an update's step or a scatter's positions.
    """
    b = Builder(plan.target)
    for node in graph.nodes:
        awaited = awaited_by(node, b.nodes)
        if awaited and not isinstance(node.inputs[1], Literal):
            b.enter(node)
            donated, operand, *others = node.inputs
            (later,) = delayed(b, [Term(b, operand)], [Term(b, var) for var in awaited])
            node = node.with_inputs([donated, later.var, *others])
        b.nodes.append(node)
    return graph.with_nodes(b.nodes)


def _unordered_products(graph: HloGraph, plan: Plan, weights: dict[Var, Var]) -> dict[HloNode, Sequence[Var]]:
    """Maps each update to the result of its weight's last product, unless the update already depends on that result.

    A needless wait would keep the product in memory.
    """
    products = (hlo.dot_general, hlo.custom_call) if plan.target.reproducible else (hlo.dot_general,)
    last_product = {var: node for node in graph.nodes_of(*products) for var in node.inputs}
    # A set of weights is an int with a bit for each, since every node takes a union of such sets.
    bit_of = {weight: 1 << n for n, weight in enumerate(weights.values())}
    finished_before: dict[Var, int] = {}  # for each value so far, the weights whose last product it depends on
    awaited: dict[HloNode, Sequence[Var]] = {}
    for node in graph.nodes:
        finished = 0
        for var in node.inputs:
            finished |= finished_before.get(var, 0)
            if var in bit_of and last_product.get(var) is node:
                finished |= bit_of[var]
        for var in node.outputs:
            finished_before[var] = finished
        if node.instruction.op not in (hlo.add, hlo.subtract):
            continue
        weight = weights.get(node.outputs[0])
        if weight is not None and weight in last_product:
            product = last_product[weight].outputs[0]
            comes_earlier = product in finished_before
            if comes_earlier and not finished & bit_of[weight]:
                awaited[node] = [product]
    return awaited


def _unordered_reads(earlier: Sequence[HloNode], scatter: HloNode) -> list[Var]:
    """A result of each stored op that reads the scatter's table, and that nothing yet puts before the scatter."""
    fused_reads = {scatter.inputs[0]}  # the values that XLA would compute from the table at each use
    readers = set()
    for node in earlier:
        if not fused_reads.isdisjoint(node.inputs):
            if node.instruction.op.stored:
                readers.add(node)
            else:
                fused_reads.update(node.outputs)
    ordered = set(scatter.inputs)  # the values that are ready before the scatter runs
    awaited = []
    for node in reversed(earlier):
        if not ordered.isdisjoint(node.outputs):
            ordered.update(node.inputs)
        elif node in readers:
            floats = [var for var in node.outputs if var.type.dtype.kind in "fc"]  # `delayed` can await only floats
            awaited += floats[:1]
            ordered.update(node.inputs)
    return awaited
