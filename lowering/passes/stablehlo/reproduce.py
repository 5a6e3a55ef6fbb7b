"""Replaces what a backend would compute in its own way, in the nodes of reproducible mode.

Both passes follow `simplify`, which has merged equal sums and functions, and folded transposes into products.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.expand import elementary
from lowering.expand.digits import exact_sum
from lowering.expand.elementary import portable
from lowering.expand.exact_kernels import kernel_sum, kernels_take
from lowering.expand.exact_products import exact_dot
from lowering.ir.graph import Var
from lowering.ir.type_rules import AxesOfEach
from lowering.passes.rewriter import Rewriter, in_every_graph
from lowering.passes.stablehlo.simplify import simplify
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp

# Each function takes a node's operands and parameters, and builds its result. It gives None to keep the node.
_Replacements = Mapping[HloOp, Callable[..., Term | None]]


class _Replacer(Rewriter[HloOp]):
    def __init__(self, replacements: _Replacements, plan: Plan) -> None:
        super().__init__()
        self.replacements = replacements
        self.b = Builder(plan.target)

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        instruction = node.instruction
        replace = self.replacements.get(instruction.op)
        if replace is None or not instruction.policy.reproducible or inputs[0].type.dtype.kind not in "fc":
            return self.keep(node, inputs)
        b = self.b
        b.enter(node)
        b.nodes = []
        result = replace(*[Term(b, var) for var in inputs], **instruction.params)
        if result is None:
            return self.keep(node, inputs)
        built = HloGraph((), b.nodes, [result.var])
        if self.replacements is _FUNCTIONS:  # one function may be built from others
            built = self.run(built)
        self.nodes += built.nodes
        return built.outputs


def _exp(x: Term) -> Term:
    return portable.exp(x) if x.dtype is dtypes.float64 else elementary.exp_op.expand(x.builder, x)


def _sum(x: Term, _: Term, combiner: HloOp, axes: Shape) -> Term | None:
    if combiner is not hlo.add:
        return None
    if kernels_take(x.builder, x.dtype):
        return kernel_sum(x, axes)
    return exact_sum(lambda digits: digits.sum(axes), [x], x.size_along(axes))


def _dot(x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, **_: object) -> Term:
    return exact_dot(x, y, contract, batch, x.builder.result.dtype)


_FUNCTIONS: _Replacements = {
    hlo.exponential: _exp,
    hlo.log: portable.log,
    hlo.power: portable.power,
    hlo.sine: portable.sin,
    hlo.cosine: portable.cos,
    hlo.tan: portable.tan,
    hlo.atan2: portable.atan2,
    hlo.erf: portable.erf,
}
_SUMS: _Replacements = {hlo.reduce: _sum, hlo.dot_general: _dot}
# These have no replacement.
_LIBRARY_ROUTINES = (hlo.convolution, hlo.fft, hlo.triangular_solve)
_LIBRARY_FUNCTIONS = (hlo.exponential_minus_one, hlo.log_plus_one, hlo.rsqrt, hlo.tanh)


def portable_functions(graph: HloGraph, plan: Plan) -> HloGraph:
    return _Replacer(_FUNCTIONS, plan).run(graph)


def exact_sums(graph: HloGraph, plan: Plan) -> HloGraph:
    replaced = in_every_graph(lambda inner, _: _Replacer(_SUMS, plan).run(inner), graph, plan)
    return in_every_graph(simplify, replaced, plan)


def may_vary(node: HloNode) -> bool:
    """Whether a backend has a say in this node's bits, even after these passes."""
    instruction = node.instruction
    op = instruction.op
    if not instruction.policy.reproducible or not any(var.type.dtype.kind in "fc" for var in node.inputs):
        return False
    dtype = node.inputs[0].type.dtype
    if op is hlo.custom_call:
        return not hlo.traits_of(node).reproducible
    if op is hlo.reduce:
        return instruction.params["combiner"] is hlo.multiply
    if op in (hlo.scatter, hlo.reduce_window, hlo.variadic_reduce):
        combiner = instruction.subgraphs[0]
        return bool(combiner.nodes_of(hlo.add, hlo.multiply))
    if op in (hlo.multiply, hlo.divide, hlo.abs, hlo.sqrt, hlo.sign):
        return dtype.kind == "c"
    if op in _FUNCTIONS:
        has_replacement = dtype is dtypes.float64 or (op is hlo.exponential and dtype.kind == "f")
        return not has_replacement
    return op in _LIBRARY_ROUTINES or op in _LIBRARY_FUNCTIONS
