"""Hands float32 matrix products of middling size to the native extension's kernel.

XLA's libraries spend much of such a product on setting up. XLA keeps the smallest, which it compiles in line, and those
that overflow the cache, where its libraries are as fast or faster.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lowering import dtypes
from lowering.expand.native_calls import kernel_attributes
from lowering.ir.graph import Graph, Node, Var
from lowering.passes.rewriter import Rewriter

_FEWEST_PRODUCTS = 2**16
_SHORTEST_SIDE = 8
_MOST_ELEMENTS = 2**19  # about a core's cache
_PRODUCTS_PER_ELEMENT = 16  # for each core


def native_products(graph: Graph, kernel: str, cores: int) -> tuple[Graph, bool]:
    """The graph with the kernel's calls, and whether it runs best with no op split between threads."""
    forms = {node: form for node in graph.walk() if (form := _form_of(node))}
    if not forms:
        return graph, False
    return _Replacer(kernel, forms).run(graph), _runs_best_unsplit(graph, forms, cores)


def _runs_best_unsplit(graph: Graph, native: Collection[Node], cores: int) -> bool:
    """Splitting an op moves the program to whichever thread finishes last. Where the ops are short and the products are
    most of the work, that costs more than it saves."""
    products, sizes = 0, [0]
    for node in graph.walk():
        if node in native:
            products += node.outputs[0].type.size * node.inputs[0].type.shape[node.instruction.params["contract"][0][0]]
        elif node.instruction.op not in ("broadcast_in_dim", "reshape", "runtime_one"):
            sizes.append(max((var.type.size for var in (*node.inputs, *node.outputs)), default=0))
    return max(sizes) <= _MOST_ELEMENTS and products > sum(sizes) * cores * _PRODUCTS_PER_ELEMENT


def _form_of(node: Node) -> str | None:
    """Whether each operand is as in `matmul` ("n") or transposed ("t"). None if the product is left to XLA."""
    if node.instruction.op != "dot_general" or node.inputs[0].type.dtype is not dtypes.float32:
        return None
    contract, batch = node.instruction.params["contract"], node.instruction.params["batch"]
    x, y, result = (var.type for var in (*node.inputs, *node.outputs))
    leading = tuple(range(x.ndim - 2))
    if not (x.ndim == y.ndim == result.ndim >= 2 and len(contract[0]) == 1 and tuple(batch) == (leading, leading)):
        return None
    (left,), (right,) = contract
    shortest, middle, longest = sorted((*result.shape[-2:], x.shape[left]))
    if shortest < _SHORTEST_SIDE or middle * longest > _MOST_ELEMENTS or shortest * middle * longest < _FEWEST_PRODUCTS:
        return None
    return f"{'tn'[left - len(leading)]}{'nt'[right - len(leading)]}"


class _Replacer(Rewriter):
    def __init__(self, kernel: str, forms: dict[Node, str]) -> None:
        super().__init__()
        self.kernel, self.forms = kernel, forms

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        form = self.forms.get(node)
        if form is None:
            return self.keep(node, inputs)
        result = node.outputs[0].type
        attributes = kernel_attributes(f"{self.kernel}_{form}", [x.type for x in inputs], result)
        return [self.insert(node, "custom_call", inputs, result, attributes=attributes)]
