"""Runs the passes, and works out how the compiled program is called."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from lowering import fast_math
from lowering.checks import Check
from lowering.dtypes import DType, TensorType, bfloat16, float0
from lowering.emit.module import emit_module
from lowering.ir import Graph, Node, Var
from lowering.partition import Partitioning, Split, constrain_creations, inherited_splits
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.enforce_ieee import enforce_ieee
from lowering.passes.exact_collectives import exact_collectives
from lowering.passes.expand import expand
from lowering.passes.hoist_transposes import hoist_transposes
from lowering.passes.inline import inline
from lowering.passes.insert_checks import insert_checks
from lowering.passes.insert_converts import insert_converts
from lowering.passes.native_products import native_products
from lowering.passes.order_effects import order_effects
from lowering.passes.order_scatters import order_scatters
from lowering.passes.order_updates import order_updates
from lowering.passes.pack_residuals import pack_residuals
from lowering.passes.recompute_activations import recompute_activations
from lowering.passes.simplify import simplify
from lowering.passes.sparse_updates import sparse_updates
from lowering.passes.store_residuals import store_residuals
from lowering.passes.strip_float0 import strip_float0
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


@dataclasses.dataclass(frozen=True)
class Lowering:
    """A program and its calling plan."""

    text: str
    options: dict[str, object]
    arguments: tuple[int, ...]  # the graph inputs that `main` takes, in order
    takes_one: bool  # whether a float32 1.0 follows them
    results: tuple[TensorType, ...]  # every graph output; `main` returns those that are not float0
    scalar_uses: tuple[ScalarUse, ...]
    callbacks: tuple[Callable[..., Any], ...]
    partitioning: Partitioning | None = None  # of what `main` takes and returns
    checks: tuple[Check, ...] = ()  # if there are any, the last result is their record

    @property
    def host_only(self) -> bool:
        """Nothing is left for a device to do."""
        return not self.callbacks and all(result.dtype is float0 for result in self.results)


def lower(
    graph: Graph,
    target: Target,
    donated: Collection[int] = (),
    partitioning: Partitioning | None = None,
    checking: bool = True,
) -> Lowering:
    """`partitioning` gives the mesh, and the split of each of the graph's inputs."""
    graph = inline(graph, keep_checks=checking)
    graph, checks = insert_checks(graph) if checking else (graph, ())
    inputs, results = graph.inputs, tuple(graph.output_types)
    graph = remove_dead_code(graph)
    scalar_uses = _scalar_uses(graph)
    graph = strip_float0(graph)
    if partitioning is not None:
        target, graph = target._replace(partitioned=True), constrain_creations(graph)
        splits = dict(zip(inputs, partitioning.arguments, strict=True))
        result_splits = inherited_splits(graph, splits)
        if checks:  # every process reads the record
            result_splits[-1] = ()
    if target.backend == "cpu" and partitioning is None:
        graph = hoist_transposes(graph)
    graph = insert_converts(graph)
    has_bfloat16 = any(var.type.dtype is bfloat16 for node in graph.walk() for var in (*node.inputs, *node.outputs))
    policies = frozenset(node.instruction.policy for node in graph.walk() if _computes_on_floats(node))
    allowed = fast_math.strictest(policies, target.backend)
    whole_program = allowed if policies else fast_math.STRICT
    target = target._replace(repeatable=not whole_program.nondeterministic)
    if partitioning is None:
        graph = sparse_updates(graph, target)
        if target.backend == "cuda":
            graph = store_residuals(recompute_activations(pack_residuals(graph)))
    graph = enforce_ieee(simplify(expand(graph, target), target.backend), target.backend)
    graph = order_effects(graph)
    if partitioning is not None:
        graph = exact_collectives(graph, target.backend, math.prod(size for _, size in partitioning.mesh))

    read = {var for node in graph.nodes for var in node.inputs}.union(graph.outputs)
    arguments = tuple(n for n, var in enumerate(inputs) if var in read)
    graph = Graph([inputs[n] for n in arguments], graph.nodes, graph.outputs)
    given_away = [position for position, n in enumerate(arguments) if n in donated]
    unsplit = False
    if partitioning is None:
        aliases = _aliases(graph, given_away)
        graph = order_scatters(order_updates(graph, aliases, target), aliases, target)
        if target.matmul_kernel:
            graph, unsplit = native_products(graph, target.matmul_kernel, target.cores)
    else:
        argument_splits = tuple(splits[var] for var in graph.inputs)
        aliases = _split_aliases(graph, given_away, argument_splits, result_splits)
        for n, result in aliases.items():
            result_splits[result] = argument_splits[n] or ()
        partitioning = Partitioning(partitioning.mesh, argument_splits, tuple(result_splits))
    keep_subnormals = target.backend == "cpu" and not allowed.flush_subnormals
    if partitioning is not None and not policies:  # a collective may add where the graph only moves
        keep_subnormals = target.backend == "cpu"
    module = emit_module(graph, target.backend, aliases, keep_subnormals, partitioning)
    options = fast_math.compile_options(whole_program, target.backend)
    if options.get("xla_gpu_ftz") and has_bfloat16:  # ptxas refuses what LLVM then makes of a comparison
        options["xla_gpu_ftz"] = False
    if keep_subnormals and has_bfloat16:
        options["keep_bfloat16_subnormals"] = True
    if unsplit:
        disabled = f"{options['xla_disable_hlo_passes']},cpu-parallel-task-assigner"
        options["xla_disable_hlo_passes"] = disabled.lstrip(",")
    if "keep_nan_in_reductions" in options:
        options["keep_nan_in_reductions"] = any(map(_is_strict_extremum, graph.walk()))
    return Lowering(
        module.text, options, arguments, module.takes_one, results, scalar_uses, module.callbacks, partitioning, checks
    )


def _computes_on_floats(node: Node) -> bool:
    if node.instruction.op in _MOVING_OPS:
        return node.instruction.op == "full" and node.inputs[0].type.dtype is not node.outputs[0].type.dtype
    return any(var.type.dtype.kind in "fc" for var in (*node.inputs, *node.outputs))


def _is_strict_extremum(node: Node) -> bool:
    """Only these need to stay out of the CPU's fastest reductions, which some versions then lose for sums too."""
    instruction = node.instruction
    reduces = instruction.op == "reduce" and instruction.params["combiner"] in ("maximum", "minimum")
    return reduces and node.outputs[0].type.dtype.kind == "f" and not instruction.policy.cpu.no_nans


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
