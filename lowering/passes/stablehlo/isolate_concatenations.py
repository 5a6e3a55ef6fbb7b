"""Keeps each concatenation out of the Triton kernel that XLA makes of a normalization.

XLA gives Triton a reduction whose result is broadcast back over its operand, as in a softmax, and then grows that
kernel by its neighbours. If one of them is a concatenation, XLA tiles it wrongly: the kernel may not compile, or may
read the wrong elements. A barrier ends the kernel where it would meet a concatenation.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.ir.graph import Literal, Var
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp


def isolate_concatenations(graph: HloGraph, plan: Plan) -> HloGraph:
    if not any(node.instruction.op is hlo.concatenate for node in graph.nodes):
        return graph
    normalized = _normalized(graph)
    if not normalized:
        return graph
    return _Isolator(normalized, _leading_to(normalized, graph)).run(graph)


def _fuses(node: HloNode) -> bool:
    """Whether a Triton kernel might compute this op together with its operands and its users."""
    op = node.instruction.op
    return op is hlo.reduce or not (op.stored or op in (hlo.optimization_barrier, hlo.gather))


def _origins(graph: HloGraph) -> dict[Var, Var]:
    """Maps each value that is computed from a single tensor of its own size to that tensor, its origin.

    Broadcasts and literals do not count as tensors here.
    """
    origins: dict[Var, Var] = {}
    broadcasts: set[Var] = set()
    for node in filter(_fuses, graph.nodes):
        if node.instruction.op in (hlo.broadcast_in_dim, hlo.runtime_one):
            broadcasts.update(node.outputs)
            continue
        operands = [x for x in node.inputs if not isinstance(x, Literal) and x not in broadcasts]
        tensors = {origins.get(x, x) for x in operands}
        if len(tensors) == 1:
            (origin,) = tensors
            origins.update((x, origin) for x in node.outputs if x.type.size == origin.type.size)
    return origins


def _normalized(graph: HloGraph) -> set[Var]:
    """The values in which a tensor meets a reduction of itself, and all that the same kernel could compute after."""
    origins = _origins(graph)
    reduced: dict[Var, set[Var]] = {}  # the origins of the tensors whose reductions a value depends on
    normalized: set[Var] = set()
    for node in filter(_fuses, graph.nodes):
        op = node.instruction.op
        if op is hlo.concatenate:  # it will not be fused with a normalized operand
            continue
        read = {origins.get(x, x) for x in node.inputs}
        behind = {origin for x in node.inputs for origin in reduced.get(x, ())}
        if read & behind or not normalized.isdisjoint(node.inputs):
            normalized.update(node.outputs)
        elif op is hlo.reduce and node.outputs[0].type.size < node.inputs[0].type.size:
            reduced[node.outputs[0]] = behind | {origins.get(node.inputs[0], node.inputs[0])}
        elif behind:
            reduced.update(dict.fromkeys(node.outputs, behind))
    return normalized


def _leading_to(values: set[Var], graph: HloGraph) -> set[Var]:
    """Returns the values that a kernel could compute on its way to one of `values`."""
    found = set(values)
    for node in filter(_fuses, reversed(graph.nodes)):
        if node.instruction.op is not hlo.concatenate and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


class _Isolator(Rewriter[HloOp]):
    def __init__(self, normalized: set[Var], leading: set[Var]) -> None:
        super().__init__()
        self._normalized = normalized
        self._leading = leading

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        if node.instruction.op is not hlo.concatenate:
            return self.keep(node, inputs)
        operands = list(inputs)
        for position, original in enumerate(node.inputs):
            if original in self._normalized:
                operands[position] = self._stored(node, operands[position])
        (result,) = self.keep(node, operands)
        return [self._stored(node, result) if result in self._leading else result]

    def _stored(self, node: HloNode, x: Var) -> Var:
        return self.insert(node, hlo.optimization_barrier, [x], x.type)
