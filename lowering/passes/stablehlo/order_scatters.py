"""Makes a scatter into a donated argument wait for what still reads that argument.

XLA fuses a lookup into whatever uses its rows. Unless each of those comes before the scatter, it copies the whole table
in order to change a few rows.
"""

from __future__ import annotations

from lowering.expand.control import delayed
from lowering.ir.graph import Graph, Literal, Var
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph, HloNode

_WORTH_IT = 2**18  # elements
_MOST_AWAITED = 4  # each stays in memory until the scatter


def order_scatters(graph: HloGraph, plan: Plan) -> HloGraph:
    tables = {graph.inputs[n] for n in plan.aliases if graph.inputs[n].type.size >= _WORTH_IT}
    if not tables:
        return graph
    b = Builder(plan.target)
    for node in graph.nodes:
        if node.instruction.op is hlo.scatter and node.inputs[0] in tables:
            table, positions, updates = node.inputs
            awaited = _unordered_reads(b.nodes, node)
            if 0 < len(awaited) <= _MOST_AWAITED and not isinstance(positions, Literal):
                b.enter(node)
                (later,) = delayed(b, [Term(b, positions)], [Term(b, var) for var in awaited])
                node = node.with_inputs([table, later.var, updates])
        b.nodes.append(node)
    return Graph(graph.inputs, b.nodes, graph.outputs)


def _unordered_reads(earlier: list[HloNode], scatter: HloNode) -> list[Var]:
    """The stored results that read the scatter's table, and that nothing yet puts before it."""
    reading, readers = {scatter.inputs[0]}, set()
    for node in earlier:
        if not reading.isdisjoint(node.inputs):
            if node.instruction.op.stored:
                readers.add(node)
            else:
                reading.update(node.outputs)
    before, awaited = set(scatter.inputs), []
    for node in reversed(earlier):
        if not before.isdisjoint(node.outputs):
            before.update(node.inputs)
        elif node in readers:
            awaited += [var for var in node.outputs if var.type.dtype.kind in "fc"][:1]
            before.update(node.inputs)
    return awaited
