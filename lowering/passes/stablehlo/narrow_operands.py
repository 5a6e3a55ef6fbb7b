"""Lets the native products and convolutions read 16-bit and 8-bit operands as they are stored, and round a
bfloat16 result themselves.

XLA would first copy each operand to float32, which can take many times as long as the product.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import dtypes
from lowering.dtypes import DType
from lowering.ir.graph import Literal, Node, Var, is_positive_zero
from lowering.ir.promotion import holds_every_value
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp

_NARROW = (dtypes.bfloat16, dtypes.float16, dtypes.int8)
_MOVES = (hlo.reshape, hlo.transpose, hlo.reverse, hlo.slice, hlo.pad)


def narrow_operands(graph: HloGraph, plan: Plan) -> HloGraph:
    if not any(node.inputs[0].type.dtype in _NARROW for node in graph.nodes_of(hlo.convert)):
        return graph
    if not any(hlo.traits_of(call).narrow_operands for call in graph.nodes_of(hlo.custom_call)):
        return graph
    narrowed = remove_dead_code(_Narrower().run(graph))
    return _with_rounded_results(narrowed)


def _with_rounded_results(graph: HloGraph) -> HloGraph:
    """A call whose result is only reshaped and rounded gives bfloat16, and the rounding becomes a reshape."""
    producers = graph.producers()
    uses = graph.use_counts()
    replaced: dict[HloNode, HloNode] = {}
    for rounding in graph.nodes_of(hlo.convert):
        result = rounding.outputs[0].type
        if result.dtype is not dtypes.bfloat16:
            continue
        sums = rounding.inputs[0]
        while uses[sums] == 1 and sums in producers and producers[sums].instruction.op is hlo.reshape:
            sums = producers[sums].inputs[0]
        call = producers.get(sums)
        if uses[sums] != 1 or call is None or call.instruction.op is not hlo.custom_call:
            continue
        if hlo.traits_of(call).rounds_to_bfloat16:
            rounded = Var(sums.type.with_element(result.element))
            replaced[call] = call.changed(call.inputs, [rounded])
            replaced[rounding] = rounding.sibling(hlo.reshape, [rounded], rounding.outputs)
    return remove_dead_code(graph.replacing(replaced))


class _Narrower(Rewriter[HloOp]):
    """Gives a narrow twin to each value that was only widened and moved, and passes the twins to the calls."""

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[Var, Var] = {}

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        op = node.instruction.op
        if op is hlo.convert:
            source = self.twins.get(inputs[0], inputs[0])
            (result,) = node.outputs
            if source.type.dtype in _NARROW and holds_every_value(result.type.dtype, source.type.dtype):
                self.twins[result] = source
        elif op in _MOVES and inputs[0] in self.twins:
            x, *paddings = inputs
            if all(map(is_positive_zero, paddings)):
                self._move_twin(node, self.twins[x], paddings)
        elif op is hlo.custom_call:
            readable = hlo.traits_of(node).narrow_operands
            inputs = [self._narrowed(var, readable) for var in inputs]
        return self.keep(node, inputs)

    def _narrowed(self, var: Var, readable: Sequence[DType]) -> Var:
        twin = self.twins.get(var, var)
        return twin if twin.type.dtype in readable else var

    def _move_twin(self, node: HloNode, twin: Var, paddings: Sequence[Var]) -> None:
        element = twin.type.element
        zero = 0.0 if element.dtype.kind == "f" else 0
        zeros = [Literal(var.type.with_element(element), zero) for var in paddings]
        moved = Var(node.outputs[0].type.with_element(element))
        self.twins[node.outputs[0]] = moved
        self.nodes.append(Node(node.instruction, [twin, *zeros], [moved], node.source))
