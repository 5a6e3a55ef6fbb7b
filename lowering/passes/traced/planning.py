"""Notes in the plan what only the traced graph shows: its results, its scalar arguments and its permissions."""

from __future__ import annotations

from collections.abc import Iterator

from lowering import fast_math
from lowering.dtypes import bfloat16
from lowering.expand import movement
from lowering.ir.graph import Graph, Node, Var
from lowering.ir.subgraphs import bind_inputs
from lowering.plan import Plan, ScalarUse


def plan_results(graph: Graph, plan: Plan) -> Graph:
    plan.results = tuple(graph.output_types)
    plan.scalar_uses = _scalar_uses(graph)
    return graph


def plan_numerics(graph: Graph, plan: Plan) -> Graph:
    target = plan.target
    nodes = list(graph.walk())
    policies: frozenset[fast_math.Policy] = frozenset()
    for node in nodes:
        if node.instruction.policy not in policies and _computes_on_floats(node):
            policies |= {node.instruction.policy}
    if policies:
        plan.permissions = fast_math.strictest(policies, target.backend)
    variables = (var for node in nodes for var in (*node.inputs, *node.outputs))
    plan.has_bfloat16 = any(var.type.dtype is bfloat16 for var in variables)
    # Where the graph only moves values, a collective may still add, and XLA still takes bfloat16 through float32.
    computes = bool(policies) or target.partitioned or plan.has_bfloat16
    plan.keeps_subnormals = target.backend == "cpu" and computes and not plan.permissions.flush_subnormals
    reproducible = any(policy.reproducible for policy in policies)
    plan.target = target._replace(repeatable=not plan.permissions.nondeterministic, reproducible=reproducible)
    return graph


def _computes_on_floats(node: Node) -> bool:
    op = node.instruction.op
    if op is movement.full_op:  # it only moves, unless it converts its fill value
        return node.inputs[0].type.dtype is not node.outputs[0].type.dtype
    if op.moves:
        return False
    return any(var.type.dtype.kind in "fc" for var in (*node.inputs, *node.outputs))


def _scalar_uses(graph: Graph) -> tuple[ScalarUse, ...]:
    """For each scalar argument, the first op that converts it to each dtype."""
    arguments = {var: n for n, var in enumerate(graph.inputs) if var.type.scalar}
    if not arguments:
        return ()
    first_uses: dict[tuple[int, str], ScalarUse] = {}
    for use in _conversions(graph, arguments):
        first_uses.setdefault((use.argument, use.dtype.name), use)
    return tuple(first_uses.values())


def _conversions(graph: Graph, arguments: dict[Var, int]) -> Iterator[ScalarUse]:
    """`arguments` maps each input of `graph` that starts from a scalar argument to the position of that argument."""
    for node in graph.nodes:
        instruction = node.instruction
        compute = instruction.compute
        if compute is not None:
            for var, promoted in zip(node.inputs, instruction.promoted):
                if promoted and var in arguments and compute is not var.type.dtype:
                    where = f"{instruction.op.name} at {node.source}" if node.source else instruction.op.name
                    yield ScalarUse(arguments[var], compute, where)
        for subgraph in instruction.subgraphs:
            operands = bind_inputs(subgraph, node.inputs)
            passed = {var: arguments[operand] for var, operand in operands.items() if operand in arguments}
            yield from _conversions(subgraph, passed)
