"""What the passes of one lowering share, and the steps that work out how the compiled program is called."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lowering import fast_math
from lowering.dtypes import DType, TensorType, bfloat16
from lowering.ir.checks import Check
from lowering.ir.graph import Graph, Node, Var
from lowering.passes.traced.splits import Partitioning, Split, inherited_splits
from lowering.target import Target

# These only move floats, so no permission changes them, and they have no say in the compile options.
_MOVING_OPS = frozenset(
    {
        *("full", "broadcast_to", "reshape", "transpose", "flip", "concat", "slice", "dynamic_slice"),
        *("dynamic_update_slice", "scan", "while", "switch", "barrier", "shard"),
    }
)


class ScalarUse(NamedTuple):
    """A scalar argument that `node` takes as `dtype`, so each call must check that it fits."""

    argument: int
    dtype: DType
    node: Node


@dataclasses.dataclass
class Plan:
    """It starts with what the caller asks for. Passes fill in the rest."""

    target: Target
    inputs: Sequence[Var]
    donated: Collection[int]
    partitioning: Partitioning | None
    checking: bool
    checks: tuple[Check, ...] = ()
    results: tuple[TensorType, ...] = ()
    scalar_uses: tuple[ScalarUse, ...] = ()
    result_splits: list[Split | None] = dataclasses.field(default_factory=list)
    permissions: fast_math.FastMath = fast_math.STRICT  # those that every op on floats grants
    keeps_subnormals: bool = False
    has_bfloat16: bool = False
    arguments: tuple[int, ...] = ()
    aliases: dict[int, int] = dataclasses.field(default_factory=dict)
    splits_ops: bool = True  # between the CPU's threads


def plan_results(graph: Graph, plan: Plan) -> Graph:
    plan.results, plan.scalar_uses = tuple(graph.output_types), _scalar_uses(graph)
    return graph


def plan_splits(graph: Graph, plan: Plan) -> Graph:
    assert plan.partitioning is not None
    plan.result_splits = inherited_splits(graph, dict(zip(plan.inputs, plan.partitioning.arguments, strict=True)))
    if plan.checks:  # every process reads the record
        plan.result_splits[-1] = ()
    return graph


def plan_numerics(graph: Graph, plan: Plan) -> Graph:
    target, nodes = plan.target, list(graph.walk())
    policies = frozenset(node.instruction.policy for node in nodes if _computes_on_floats(node))
    if policies:
        plan.permissions = fast_math.strictest(policies, target.backend)
    computes = bool(policies) or target.partitioned  # a collective may add where the graph only moves
    plan.keeps_subnormals = target.backend == "cpu" and computes and not plan.permissions.flush_subnormals
    plan.has_bfloat16 = any(var.type.dtype is bfloat16 for node in nodes for var in (*node.inputs, *node.outputs))
    plan.target = target._replace(repeatable=not plan.permissions.nondeterministic)
    return graph


def plan_arguments(graph: Graph, plan: Plan) -> Graph:
    """Drops the arguments that nothing reads, and gives the memory of donated ones to results."""
    read = {var for node in graph.nodes for var in node.inputs}.union(graph.outputs)
    plan.arguments = tuple(n for n, var in enumerate(plan.inputs) if var in read)
    graph = Graph([plan.inputs[n] for n in plan.arguments], graph.nodes, graph.outputs)
    donated = [position for position, n in enumerate(plan.arguments) if n in plan.donated]
    if plan.partitioning is None:
        plan.aliases = _aliases(graph, donated)
        return graph
    splits = tuple(plan.partitioning.arguments[n] for n in plan.arguments)
    plan.aliases = _split_aliases(graph, donated, splits, plan.result_splits)
    for n, result in plan.aliases.items():
        plan.result_splits[result] = splits[n] or ()
    plan.partitioning = Partitioning(plan.partitioning.mesh, splits, tuple(plan.result_splits))
    return graph


def _computes_on_floats(node: Node) -> bool:
    if node.instruction.op in _MOVING_OPS:
        return node.instruction.op == "full" and node.inputs[0].type.dtype is not node.outputs[0].type.dtype
    return any(var.type.dtype.kind in "fc" for var in (*node.inputs, *node.outputs))


def _scalar_uses(graph: Graph) -> tuple[ScalarUse, ...]:
    scalars = {var: n for n, var in enumerate(graph.inputs) if var.type.scalar}
    uses: dict[tuple[int, str], ScalarUse] = {}

    def visit(graph: Graph, scalars: dict[Var, int]) -> None:
        for node in graph.nodes:
            instruction = node.instruction
            for var, promoted in zip(node.inputs, instruction.promoted):
                if promoted and var in scalars and instruction.compute not in (None, var.type.dtype):
                    assert instruction.compute is not None
                    use = ScalarUse(scalars[var], instruction.compute, node)
                    uses.setdefault((use.argument, use.dtype.name), use)
            for subgraph in instruction.subgraphs:
                pairs = zip(reversed(subgraph.inputs), reversed(node.inputs))
                visit(subgraph, {inner: scalars[outer] for inner, outer in pairs if outer in scalars})

    if scalars:
        visit(graph, scalars)
    return tuple(uses.values())


def _aliases(graph: Graph, donated: list[int]) -> dict[int, int]:
    """Pairs each donated argument with the next result of its type, as in `state = step(state)`."""
    free: defaultdict[str, deque[int]] = defaultdict(deque)
    for n, var in enumerate(graph.outputs):
        free[var.type.mlir].append(n)
    return {n: results.popleft() for n in donated if (results := free[graph.inputs[n].type.mlir])}


def _split_aliases(
    graph: Graph, donated: list[int], arguments: Sequence[Split | None], results: Sequence[Split | None]
) -> dict[int, int]:
    """On a mesh the result must be split as the argument is, or else be free to be."""
    free: defaultdict[tuple[str, Split | None], deque[int]] = defaultdict(deque)
    for n, var in enumerate(graph.outputs):
        free[var.type.mlir, results[n]].append(n)
    aliases = {}
    for n in donated:
        mlir = graph.inputs[n].type.mlir
        if found := free[mlir, arguments[n] or ()] or free[mlir, None]:
            aliases[n] = found.popleft()
    return aliases
