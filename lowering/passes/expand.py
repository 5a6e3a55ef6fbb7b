"""Replaces each op with the StableHLO ops that give it its defined meaning."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from lowering.ir.graph import Graph, Instruction, Literal, Var
from lowering.passes.rewriter import in_every_graph
from lowering.passes.stablehlo.enforce_ieee import enforce_ieee
from lowering.passes.stablehlo.reproduce import may_vary
from lowering.passes.stablehlo.simplify import simplify
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph
from lowering.target import Unsupported

_WORTH_A_FUNCTION = 8  # StableHLO ops


def expand(graph: Graph, plan: Plan) -> HloGraph:
    expander = _Expander(plan)
    builder = Builder(plan.target, expander)
    outputs = expander.splice(builder, graph, [Term(builder, var) for var in graph.inputs])
    return Graph(graph.inputs, builder.nodes, [term.var for term in outputs])


def _cannot_reproduce(instruction: Instruction) -> str:
    return (
        f"[{instruction.op.name}] This op has no reproducible form yet: its last digits depend on the device. "
        "To accept that, call it inside `with xt.config.override(reproducible=False):`."
    )


class _Expander:
    """A long expansion that recurs, such as an activation's, becomes a function, and passes see it once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.lengths: dict[Hashable, int] = {}
        self.functions: dict[Hashable, HloGraph] = {}

    def splice(self, builder: Builder, graph: Graph, arguments: list[Term]) -> list[Term]:
        terms = dict(zip(graph.inputs, arguments, strict=True))

        def read(var: Var) -> Term:
            if isinstance(var, Literal):
                return builder.constant(var.value, var.type.dtype, var.type.shape, var.type.element)
            return terms[var]

        outer = builder.node
        for node in graph.nodes:
            instruction = node.instruction
            builder.enter(node)
            reproducible, first = builder.reproducible, len(builder.nodes)
            results: Term | Sequence[Term]
            if not instruction.effectful and all(var.type.size == 0 for var in node.outputs):
                results = [builder.constant(0, var.type.dtype, var.type.shape) for var in node.outputs]
            elif (
                instruction.op.elementwise
                and len(node.inputs) == 1
                and not (builder.target.partitioned or reproducible)
            ):
                results = self._unary(builder, instruction, read(node.inputs[0]))
            else:
                results = instruction.op.expand(builder, *map(read, node.inputs), **instruction.params)
            if reproducible and any(map(may_vary, Graph((), builder.nodes[first:], ()).walk())):
                raise Unsupported(_cannot_reproduce(instruction))
            for var, term in zip(node.outputs, [results] if isinstance(results, Term) else results, strict=True):
                assert term.var.type.mlir == var.type.mlir, f"{instruction.op} gave {term.var.type} for {var.type}"
                terms[var] = term
        if outer is not None:
            builder.enter(outer)
        return [read(var) for var in graph.outputs]

    def _unary(self, builder: Builder, instruction: Instruction, x: Term) -> Term:
        def in_place(operand: Term) -> Term:
            return instruction.op.expand(builder, operand, **instruction.params)

        key = instruction.op, instruction.policy, x.var.type.mlir, *instruction.params.values()
        if x.dtype.kind != "f" or x.literal is not None:
            return in_place(x)
        if self.lengths.get(key, 0) < _WORTH_A_FUNCTION:
            before = len(builder.nodes)
            result = in_place(x)
            self.lengths[key] = len(builder.nodes) - before
            return result
        return self.shared(builder, key, in_place, x)

    def shared(self, builder: Builder, key: Hashable, function: Callable[[Term], Term], x: Term) -> Term:
        key = key, builder.policy, x.var.type.mlir
        if key not in self.functions:
            body = builder.region([x.var.type], lambda operand: [function(operand)])
            self.functions[key] = enforce_ieee(in_every_graph(simplify, body, self.plan), self.plan)
        return builder.emit_many(hlo.function, [x], self.functions[key].output_types, body=self.functions[key])[0]
