"""The passes in their order, and the driver that runs them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from lowering import fast_math
from lowering.dtypes import TensorType, float0, float64
from lowering.expand.native_calls import has_private_kernels, has_products
from lowering.ir.checks import Check
from lowering.ir.graph import Graph
from lowering.ir.ops import Operation, TracedOp
from lowering.ir.verify import verify
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.expand import expand
from lowering.passes.rewriter import in_every_graph
from lowering.passes.stablehlo.donated_writes import order_scatters, order_updates
from lowering.passes.stablehlo.enforce_ieee import enforce_ieee
from lowering.passes.stablehlo.exact_collectives import exact_collectives
from lowering.passes.stablehlo.fence_reductions import fence_reductions
from lowering.passes.stablehlo.hide_integers import hide_integers
from lowering.passes.stablehlo.isolate_concatenations import isolate_concatenations
from lowering.passes.stablehlo.narrow_operands import narrow_operands
from lowering.passes.stablehlo.native_products import native_products, plan_threads
from lowering.passes.stablehlo.order_effects import order_effects
from lowering.passes.stablehlo.plan_arguments import plan_arguments
from lowering.passes.stablehlo.reproduce import exact_sums, portable_functions
from lowering.passes.stablehlo.separate_updates import separate_updates
from lowering.passes.stablehlo.simplify import simplify
from lowering.passes.traced.choose_kernels import choose_kernels, keep_judged_kernels
from lowering.passes.traced.hoist_transposes import hoist_transposes
from lowering.passes.traced.inline import inline
from lowering.passes.traced.insert_checks import insert_checks
from lowering.passes.traced.insert_converts import insert_converts
from lowering.passes.traced.pack_residuals import pack_residuals
from lowering.passes.traced.planning import plan_numerics, plan_results
from lowering.passes.traced.recompute_activations import recompute_activations
from lowering.passes.traced.sparse_products import sparse_products
from lowering.passes.traced.sparse_updates import sparse_updates
from lowering.passes.traced.splits import constrain_creations, plan_splits
from lowering.passes.traced.store_keys import store_keys
from lowering.passes.traced.store_residuals import store_residuals
from lowering.passes.traced.store_tables import store_tables
from lowering.passes.traced.strip_float0 import strip_float0
from lowering.plan import Plan, ScalarUse
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.module import emit_module
from lowering.target import LoweringTarget, Partitioning


@dataclasses.dataclass(frozen=True)
class Lowering:
    """A program and its calling plan."""

    text: str
    options: dict[str, object]
    arguments: tuple[int, ...]  # the graph inputs that `main` takes, in order
    takes_one: bool  # whether a float32 1.0 follows the arguments
    results: tuple[TensorType, ...]  # every graph output; `main` leaves out the float0 ones
    scalar_uses: tuple[ScalarUse, ...]
    callbacks: tuple[Callable[..., Any], ...]
    partitioning: Partitioning | None = None  # of what `main` takes and returns
    checks: tuple[Check, ...] = ()  # if there are any, the last result is their record

    @property
    def host_only(self) -> bool:
        """Nothing is left for a device to do."""
        return not self.callbacks and all(result.dtype is float0 for result in self.results)


class Pass(NamedTuple):
    """A line of the table of passes."""

    run: Callable[[Graph[Any], Plan], Graph[Any]]
    runs_for: Callable[[LoweringTarget], bool] = lambda target: True
    enters: bool = True  # the driver runs it on each subgraph as well

    @property
    def name(self) -> str:
        return self.run.__name__


def _mesh(target: LoweringTarget) -> bool:
    return target.partitioned


def _one_device(target: LoweringTarget) -> bool:
    return not target.partitioned


def _cpu(target: LoweringTarget) -> bool:
    return target.backend == "cpu"


def _cuda(target: LoweringTarget) -> bool:
    return target.backend == "cuda"


def _one_cpu(target: LoweringTarget) -> bool:
    return target.backend == "cpu" and not target.partitioned


def _one_gpu(target: LoweringTarget) -> bool:
    return target.backend == "cuda" and not target.partitioned


def _reproducible(target: LoweringTarget) -> bool:
    return target.reproducible


TRACED_PASSES = (
    Pass(inline, enters=False),
    Pass(insert_checks, enters=False),
    Pass(choose_kernels, enters=False),
    Pass(remove_dead_code),
    Pass(plan_results, enters=False),
    Pass(strip_float0),
    Pass(constrain_creations, _mesh),
    Pass(plan_splits, _mesh, enters=False),
    Pass(hoist_transposes, _one_cpu),
    Pass(insert_converts),
    Pass(plan_numerics, enters=False),
    Pass(store_keys, _cpu),
    Pass(store_tables, has_private_kernels),
    Pass(sparse_updates, _one_device),
    Pass(sparse_products, has_private_kernels),
    Pass(pack_residuals, _one_gpu, enters=False),
    Pass(recompute_activations, _one_gpu, enters=False),
    Pass(store_residuals, _one_gpu, enters=False),
)
STABLEHLO_PASSES = (
    Pass(expand, enters=False),
    Pass(simplify),
    Pass(portable_functions, _reproducible),
    Pass(exact_sums, _reproducible, enters=False),
    Pass(enforce_ieee, enters=False),
    Pass(hide_integers, enters=False),
    Pass(isolate_concatenations, _cuda),
    Pass(order_effects, enters=False),
    Pass(exact_collectives, _mesh),
    Pass(plan_arguments, enters=False),
    Pass(order_updates, _one_device, enters=False),
    Pass(order_scatters, _one_device, enters=False),
    Pass(plan_threads, has_products, enters=False),
    Pass(native_products, has_products),
    Pass(narrow_operands, has_products),
    Pass(separate_updates, _cpu),
    Pass(fence_reductions, _cpu),
)


class _Inspection(NamedTuple):
    observers: tuple[Callable[[str, Graph[Any]], object], ...]
    choices: dict[str, bool]  # whether a pass runs, whatever the target
    verifies: bool
    target_fields: dict[str, Any]


_inspections = [_Inspection(observers=(), choices={}, verifies=False, target_fields={})]


@contextlib.contextmanager
def inspecting(
    after: Callable[[str, Graph[Any]], object] | None = None,
    skip: Collection[str] = (),
    force: Collection[str] = (),
    verifies: bool = False,
    **target: Any,
) -> Iterator[None]:
    """Changes how the whole process lowers.

    `after(name, graph)` is called after each pass. The passes in `skip` are left out, and the passes in `force` run for
    every target. Other keywords replace fields of the `LoweringTarget`.
    """
    choices = dict.fromkeys(skip, False) | dict.fromkeys(force, True)
    names = {each.name for each in (*TRACED_PASSES, *STABLEHLO_PASSES)}
    if unknown := set(choices) - names:
        raise ValueError(f"no pass is named {unknown.pop()}")
    outer = _inspections[-1]
    inner = _Inspection(
        observers=outer.observers if after is None else (*outer.observers, after),
        choices=outer.choices | choices,
        verifies=outer.verifies or verifies,
        target_fields=outer.target_fields | target,
    )
    _inspections.append(inner)
    try:
        yield
    finally:
        _inspections.pop()


def _run(passes: Sequence[Pass], ir: type[Operation], graph: Graph[Any], plan: Plan) -> Graph[Any]:
    """Runs the passes that apply to the target. Each must give a graph whose ops are of the class `ir`."""
    inspection = _inspections[-1]
    for each in passes:
        if not inspection.choices.get(each.name, each.runs_for(plan.target)):
            continue
        before = graph
        graph = in_every_graph(each.run, graph, plan) if each.enters else each.run(graph, plan)
        if inspection.verifies and graph is not before:
            try:
                verify(graph, ir)
            except ValueError as error:
                raise ValueError(f"after {each.name}: {error}") from None
        for observer in inspection.observers:
            observer(each.name, graph)
    return graph


def flatten(graph: Graph) -> Graph:
    """Removes calls, checks, prints, dead code and float0, so that each op can be run and judged by itself."""

    def pruned(graph: Graph, plan: Plan) -> Graph:
        graph = strip_float0(graph, plan)
        nodes = [node for node in graph.nodes if node.outputs or node.instruction.subgraphs]
        return remove_dead_code(graph.with_nodes(nodes))

    plan = Plan(LoweringTarget("cpu"), graph.inputs, donated=(), partitioning=None, checking=False)
    graph = inline(graph, plan)
    graph = keep_judged_kernels(graph, plan)
    return in_every_graph(pruned, graph, plan)


def formula_of(graph: Graph) -> hlo.HloGraph:
    """Expands reproducible ops on promoted operands into exact ops and sums."""
    target = LoweringTarget("cpu", partitioned=True)  # expansions for a mesh have no branches
    plan = Plan(target, graph.inputs, donated=(), partitioning=None, checking=False)
    expanded = expand(graph, plan)
    return remove_dead_code(portable_functions(expanded, plan))


def lower(
    traced: Graph,
    target: LoweringTarget,
    donated: Collection[int] = (),
    partitioning: Partitioning | None = None,
    checking: bool = True,
) -> Lowering:
    """`partitioning` gives the mesh, and the split of each of the graph's inputs."""
    target = target._replace(partitioned=partitioning is not None, **_inspections[-1].target_fields)
    plan = Plan(target, traced.inputs, donated, partitioning, checking)
    traced = _run(TRACED_PASSES, TracedOp, traced, plan)
    graph = _run(STABLEHLO_PASSES, hlo.HloOp, traced, plan)
    module = emit_module(graph, target.backend, plan.aliases, plan.keeps_subnormals, plan.partitioning)
    return Lowering(
        text=module.text,
        options=_compile_options(graph, plan),
        arguments=plan.arguments,
        takes_one=module.takes_one,
        results=plan.results,
        scalar_uses=plan.scalar_uses,
        callbacks=module.callbacks,
        partitioning=plan.partitioning,
        checks=plan.checks,
    )


def _compile_options(graph: hlo.HloGraph, plan: Plan) -> dict[str, object]:
    options = fast_math.compile_options(plan.permissions, plan.target.backend)
    if options.get("xla_gpu_ftz") and plan.has_bfloat16:  # ptxas refuses what LLVM then makes of a comparison
        options["xla_gpu_ftz"] = False
    if plan.keeps_subnormals and plan.has_bfloat16:
        options["keep_bfloat16_subnormals"] = True
    if plan.target.backend == "cuda" and plan.target.reproducible and any(map(_is_float64_product, graph.walk())):
        options["native_float64_products"] = True
    if plan.target.backend == "cpu" and not plan.target.optimized:
        options["unoptimized"] = True
    if not plan.splits_ops:
        options = fast_math.without_xla_pass(options, "cpu-parallel-task-assigner")
    if "keep_nan_in_reductions" in options:
        reductions = [node for node in graph.walk() if node.instruction.op is hlo.reduce]
        options["keep_nan_in_reductions"] = any(map(_is_strict_extremum, reductions))
    return options


def _is_float64_product(node: hlo.HloNode) -> bool:
    return node.instruction.op is hlo.dot_general and node.outputs[0].type.dtype is float64


def _is_strict_extremum(reduction: hlo.HloNode) -> bool:
    """Whether this is a maximum or minimum of floats that must keep NaN.

    Only such a reduction must avoid the CPU's fastest kernels. On some versions of jaxlib, avoiding them slows the
    program's sums as well.
    """
    instruction = reduction.instruction
    is_extremum = instruction.params["combiner"] in (hlo.maximum, hlo.minimum)
    is_float = reduction.outputs[0].type.dtype.kind == "f"
    return is_extremum and is_float and not instruction.policy.cpu.no_nans
