"""Replaces each op with the StableHLO ops that give it its defined meaning."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from lowering.ir import scalars
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.ir.source import Source
from lowering.passes.rewriter import in_every_graph
from lowering.passes.stablehlo.enforce_ieee import enforce_ieee
from lowering.passes.stablehlo.reproduce import may_vary
from lowering.passes.stablehlo.simplify import simplify
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph, HloNode
from lowering.target import Unsupported

_WORTH_A_FUNCTION = 8  # StableHLO ops


def expand(graph: Graph, plan: Plan) -> HloGraph:
    expander = _Expander(plan)
    builder = Builder(plan.target, expander)
    arguments = [Term(builder, var) for var in graph.inputs]
    outputs = expander.splice(builder, graph, arguments)
    return Graph(graph.inputs, builder.nodes, [term.var for term in outputs])


def _cannot_reproduce(instruction: Instruction) -> str:
    return (
        f"[{instruction.op.name}] This op has no reproducible form yet: its last digits depend on the device. "
        "To accept that, call it inside `with xt.config.override(reproducible=False):`."
    )


class _Expander:
    """Expands the nodes of a graph, and builds each distinct expansion only once.

    When a long unary expansion recurs, as an activation's does, it becomes a function, so later passes see it once.
    Any other expansion that recurs is copied, which takes a fraction of the time of building it.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.lengths: dict[Hashable, int] = {}  # how many nodes each unary expansion took
        self.functions: dict[Hashable, HloGraph] = {}
        self.originals: dict[Hashable, HloGraph] = {}  # the expansions that may be copied

    def splice(self, builder: Builder, graph: Graph, arguments: list[Term]) -> list[Term]:
        values = {var: term.var for var, term in zip(graph.inputs, arguments, strict=True)}

        def read(var: Var) -> Var:
            if isinstance(var, Literal):
                return Literal(var.type, scalars.cast(var.value, var.type.dtype))
            return values[var]

        outer = builder.node
        for node in graph.nodes:
            builder.enter(node)
            results = self._expand_or_copy(builder, node, [*map(read, node.inputs)])
            for var, result in zip(node.outputs, results, strict=True):
                assert result.type.mlir == var.type.mlir, f"{node.instruction.op} gave {result.type} for {var.type}"
                values[var] = result
        if outer is not None:
            builder.enter(outer)
        return [Term(builder, read(var)) for var in graph.outputs]

    def _expand_or_copy(self, builder: Builder, node: Node, operands: list[Var]) -> Sequence[Var]:
        repeats_an_operand = len(set(operands)) < len(operands)
        if repeats_an_operand or _may_become_function(builder, node):
            return self._expand(builder, node, operands)
        parts: list[Hashable] = [node.instruction]
        for var in (*operands, *node.outputs):
            parts.append(var.key if isinstance(var, Literal) else var.type)
        key = tuple(parts)
        if (original := self.originals.get(key)) is not None:
            return _copy(original, operands, builder.nodes, node.source)
        first = len(builder.nodes)
        results = self._expand(builder, node, operands)
        built = builder.nodes[first:]
        if all(map(_may_be_copied, built)):
            self.originals[key] = Graph(operands, built, results)
        return results

    def _expand(self, builder: Builder, node: Node, operands: list[Var]) -> list[Var]:
        instruction = node.instruction
        if not instruction.effectful and all(var.type.size == 0 for var in node.outputs):
            return [builder.constant(0, var.type.dtype, var.type.shape).var for var in node.outputs]
        terms = [Term(builder, var) for var in operands]
        if _may_become_function(builder, node):
            return [self._unary(builder, instruction, terms[0]).var]
        first = len(builder.nodes)
        results = instruction.op.expand(builder, *terms, **instruction.params)
        if instruction.policy.reproducible:
            built = Graph((), builder.nodes[first:], ())
            if any(map(may_vary, built.walk())):
                raise Unsupported(_cannot_reproduce(instruction))
        return [results.var] if isinstance(results, Term) else [term.var for term in results]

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
            body = in_every_graph(simplify, body, self.plan)
            self.functions[key] = enforce_ieee(body, self.plan)
        body = self.functions[key]
        return builder.emit_many(hlo.function, [x], body.output_types, body=body)[0]


def _may_become_function(builder: Builder, node: Node) -> bool:
    is_unary = node.instruction.op.elementwise and len(node.inputs) == 1
    return is_unary and not (builder.target.partitioned or builder.reproducible)


def _may_be_copied(node: HloNode) -> bool:
    """A region's values belong to one node alone, and a custom call may carry a number of its own."""
    return len(node.outputs) == 1 and not node.instruction.subgraphs and node.instruction.op is not hlo.custom_call


def _copy(original: HloGraph, operands: Sequence[Var], nodes: list[HloNode], source: Source | None) -> list[Var]:
    """Appends the nodes of `original`, applied to `operands`, and gives its results."""
    copies = dict(zip(original.inputs, operands))
    for node in original.nodes:
        (result,) = node.outputs
        copies[result] = Var(result.type)
        inputs = [*map(copies.get, node.inputs, node.inputs)]  # a literal stands for itself
        nodes.append(Node(node.instruction, inputs, (copies[result],), source))
    return [*map(copies.get, original.outputs, original.outputs)]
