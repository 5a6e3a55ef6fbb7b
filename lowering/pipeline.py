"""The passes in their order, and the driver that runs them."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from lowering import fast_math
from lowering import plan as planning
from lowering.dtypes import TensorType, float0
from lowering.ir.checks import Check
from lowering.ir.graph import Graph, Node
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.expand import expand
from lowering.passes.stablehlo.enforce_ieee import enforce_ieee
from lowering.passes.stablehlo.exact_collectives import exact_collectives
from lowering.passes.stablehlo.native_products import native_products
from lowering.passes.stablehlo.order_effects import order_effects
from lowering.passes.stablehlo.order_scatters import order_scatters
from lowering.passes.stablehlo.order_updates import order_updates
from lowering.passes.stablehlo.simplify import simplify
from lowering.passes.traced.hoist_transposes import hoist_transposes
from lowering.passes.traced.inline import inline
from lowering.passes.traced.insert_checks import insert_checks
from lowering.passes.traced.insert_converts import insert_converts
from lowering.passes.traced.pack_residuals import pack_residuals
from lowering.passes.traced.recompute_activations import recompute_activations
from lowering.passes.traced.sparse_updates import sparse_updates
from lowering.passes.traced.splits import Partitioning, constrain_creations
from lowering.passes.traced.store_residuals import store_residuals
from lowering.passes.traced.strip_float0 import strip_float0
from lowering.plan import Plan, ScalarUse
from lowering.stablehlo.module import emit_module
from lowering.target import Target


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


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph, Plan], Graph]
    runs_for: Callable[[Target], bool] = lambda target: True


def _mesh(target: Target) -> bool:
    return target.partitioned


def _one_device(target: Target) -> bool:
    return not target.partitioned


def _one_cpu(target: Target) -> bool:
    return target.backend == "cpu" and not target.partitioned


def _one_gpu(target: Target) -> bool:
    return target.backend == "cuda" and not target.partitioned


def _insert_checks(graph: Graph, plan: Plan) -> Graph:
    if plan.checking:
        graph, plan.checks = insert_checks(graph)
    return graph


def _exact_collectives(graph: Graph, plan: Plan) -> Graph:
    assert plan.partitioning is not None
    return exact_collectives(graph, plan.target.backend, math.prod(size for _, size in plan.partitioning.mesh))


def _native_products(graph: Graph, plan: Plan) -> Graph:
    if plan.target.matmul_kernel:
        graph, unsplit = native_products(graph, plan.target.matmul_kernel, plan.target.cores)
        plan.splits_ops = not unsplit
    return graph


PASSES = (
    # On traced ops.
    Pass("inline", lambda graph, plan: inline(graph, keep_checks=plan.checking)),
    Pass("insert_checks", _insert_checks),
    Pass("dead_code", lambda graph, _: remove_dead_code(graph)),
    Pass("plan_results", planning.plan_results),
    Pass("strip_float0", lambda graph, _: strip_float0(graph)),
    Pass("constrain_creations", lambda graph, _: constrain_creations(graph), _mesh),
    Pass("plan_splits", planning.plan_splits, _mesh),
    Pass("hoist_transposes", lambda graph, _: hoist_transposes(graph), _one_cpu),
    Pass("insert_converts", lambda graph, _: insert_converts(graph)),
    Pass("plan_numerics", planning.plan_numerics),
    Pass("sparse_updates", lambda graph, plan: sparse_updates(graph, plan.target), _one_device),
    Pass("pack_residuals", lambda graph, _: pack_residuals(graph), _one_gpu),
    Pass("recompute_activations", lambda graph, _: recompute_activations(graph), _one_gpu),
    Pass("store_residuals", lambda graph, _: store_residuals(graph), _one_gpu),
    Pass("expand", lambda graph, plan: expand(graph, plan.target)),
    # On StableHLO's ops.
    Pass("simplify", lambda graph, plan: simplify(graph, plan.target.backend)),
    Pass("enforce_ieee", lambda graph, plan: enforce_ieee(graph, plan.target.backend)),
    Pass("order_effects", lambda graph, _: order_effects(graph)),
    Pass("exact_collectives", _exact_collectives, _mesh),
    Pass("plan_arguments", planning.plan_arguments),
    Pass("order_updates", lambda graph, plan: order_updates(graph, plan.aliases, plan.target), _one_device),
    Pass("order_scatters", lambda graph, plan: order_scatters(graph, plan.aliases, plan.target), _one_device),
    Pass("native_products", _native_products, _one_cpu),
)

_Observer = Callable[[str, Graph], object]
_inspections: list[tuple[_Observer | None, Collection[str]]] = []


@contextlib.contextmanager
def inspecting(after: _Observer | None = None, skip: Collection[str] = ()) -> Iterator[None]:
    """In the whole process, calls `after(name, graph)` for each pass, and leaves out those in `skip`."""
    if unknown := set(skip) - {each.name for each in PASSES}:
        raise ValueError(f"no pass is named {unknown.pop()}")
    _inspections.append((after, skip))
    try:
        yield
    finally:
        _inspections.pop()


def lower(
    graph: Graph,
    target: Target,
    donated: Collection[int] = (),
    partitioning: Partitioning | None = None,
    checking: bool = True,
) -> Lowering:
    """`partitioning` gives the mesh, and the split of each of the graph's inputs."""
    plan = Plan(target._replace(partitioned=partitioning is not None), graph.inputs, donated, partitioning, checking)
    for name, run, runs_for in PASSES:
        if runs_for(plan.target) and not any(name in skip for _, skip in _inspections):
            graph = run(graph, plan)
            for after, _ in _inspections:
                if after is not None:
                    after(name, graph)
    module = emit_module(graph, target.backend, plan.aliases, plan.keeps_subnormals, plan.partitioning)
    calling = plan.arguments, module.takes_one, plan.results, plan.scalar_uses, module.callbacks
    return Lowering(module.text, _compile_options(graph, plan), *calling, plan.partitioning, plan.checks)


def _compile_options(graph: Graph, plan: Plan) -> dict[str, object]:
    options = fast_math.compile_options(plan.permissions, plan.target.backend)
    if options.get("xla_gpu_ftz") and plan.has_bfloat16:  # ptxas refuses what LLVM then makes of a comparison
        options["xla_gpu_ftz"] = False
    if plan.keeps_subnormals and plan.has_bfloat16:
        options["keep_bfloat16_subnormals"] = True
    if not plan.splits_ops:
        disabled = f"{options['xla_disable_hlo_passes']},cpu-parallel-task-assigner"
        options["xla_disable_hlo_passes"] = disabled.lstrip(",")
    if "keep_nan_in_reductions" in options:
        options["keep_nan_in_reductions"] = any(map(_is_strict_extremum, graph.walk()))
    return options


def _is_strict_extremum(node: Node) -> bool:
    """Only these need to stay out of the CPU's fastest reductions, which some versions then lose for sums too."""
    instruction = node.instruction
    reduces = instruction.op == "reduce" and instruction.params["combiner"] in ("maximum", "minimum")
    return reduces and node.outputs[0].type.dtype.kind == "f" and not instruction.policy.cpu.no_nans
