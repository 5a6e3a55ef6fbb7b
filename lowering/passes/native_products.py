"""Hands float32 matrix products of middling size to the native extension's kernel.

XLA's libraries spend much of such a product on packing its operands. They keep the small ones, which XLA compiles in
line, and the large ones, for which packing pays.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import dtypes
from lowering.expand.native_calls import kernel_attributes
from lowering.ir import Graph, Node, Var
from lowering.passes.rewriter import Rewriter

_FEWEST_PRODUCTS = 2**16
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 2048


def native_products(graph: Graph) -> Graph:
    return _Replacer().run(graph) if any(map(_kernel_for, graph.walk())) else graph


def _kernel_for(node: Node) -> str | None:
    """The kernel's name says whether each operand is as in `matmul` ("n") or transposed ("t")."""
    if node.instruction.op != "dot_general" or node.inputs[0].type.dtype is not dtypes.float32:
        return None
    contract, batch = node.instruction.params["contract"], node.instruction.params["batch"]
    x, y, result = (var.type for var in (*node.inputs, *node.outputs))
    leading = tuple(range(x.ndim - 2))
    if not (x.ndim == y.ndim == result.ndim >= 2 and len(contract[0]) == 1 and tuple(batch) == (leading, leading)):
        return None
    (left,), (right,) = contract
    sides = (*result.shape[-2:], x.shape[left])
    if min(sides) < _SHORTEST_SIDE or max(sides) > _LONGEST_SIDE or result.size * x.shape[left] < _FEWEST_PRODUCTS:
        return None
    return f"matmul_{'tn'[left - len(leading)]}{'nt'[right - len(leading)]}"


class _Replacer(Rewriter):
    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        kernel = _kernel_for(node)
        if kernel is None:
            return self.keep(node, inputs)
        result = node.outputs[0].type
        attributes = kernel_attributes(kernel, [x.type for x in inputs], result)
        return [self.insert(node, "custom_call", inputs, result, attributes=attributes)]
