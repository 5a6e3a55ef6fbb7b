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
from lowering.passes.rewriter import Rewriter, in_every_graph
from lowering.passes.stablehlo.simplify import simplify
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp

_Rules = Mapping[HloOp, Callable[..., Term | None]]


class _Replacer(Rewriter[HloOp]):
    def __init__(self, rules: _Rules, plan: Plan) -> None:
        super().__init__()
        self.rules, self.b = rules, Builder(plan.target)

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        b, instruction = self.b, node.instruction
        if instruction.op in self.rules and instruction.policy.reproducible and inputs[0].type.dtype.kind in "fc":
            b.enter(node)
            b.nodes = []
            found = self.rules[instruction.op](*[Term(b, var) for var in inputs], **instruction.params)
            if found is not None:  # it may use functions in turn
                built = HloGraph((), b.nodes, [found.var])
                built = self.run(built) if self.rules is _FUNCTIONS else built
                self.nodes += built.nodes
                return built.outputs
        return self.keep(node, inputs)


def _exp(x: Term) -> Term:
    return portable.exp(x) if x.dtype is dtypes.float64 else elementary.exp_op.expand(x.builder, x)


def _sum(x: Term, _: Term, combiner: HloOp, axes: Shape) -> Term | None:
    if combiner is not hlo.add:
        return None
    if kernels_take(x.builder, x.dtype):
        return kernel_sum(x, axes)
    return exact_sum(lambda digits: digits.sum(axes), [x], x.size_along(axes))


_FUNCTIONS: _Rules = {
    hlo.exponential: _exp,
    hlo.log: portable.log,
    hlo.power: portable.power,
    hlo.sine: portable.sin,
    hlo.cosine: portable.cos,
    hlo.tan: portable.tan,
    hlo.atan2: portable.atan2,
    hlo.erf: portable.erf,
}
_SUMS: _Rules = {
    hlo.reduce: _sum,
    hlo.dot_general: lambda x, y, contract, batch, **_: exact_dot(x, y, contract, batch, x.builder.result.dtype),
}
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
    instruction, op = node.instruction, node.instruction.op
    if not instruction.policy.reproducible or not any(var.type.dtype.kind in "fc" for var in node.inputs):
        return False
    dtype = node.inputs[0].type.dtype
    if op is hlo.custom_call:
        return not instruction.params["target"].startswith("xtensor_")
    if op is hlo.reduce:
        return instruction.params["combiner"] is hlo.multiply
    if op in (hlo.scatter, hlo.reduce_window, hlo.variadic_reduce):
        return any(inner.instruction.op in (hlo.add, hlo.multiply) for inner in instruction.subgraphs[0].nodes)
    if op in (hlo.multiply, hlo.divide, hlo.abs, hlo.sqrt, hlo.sign):
        return dtype.kind == "c"
    if op in _FUNCTIONS:
        return dtype is not dtypes.float64 and not (op is hlo.exponential and dtype.kind == "f")
    return op in _LIBRARY_ROUTINES or op in _LIBRARY_FUNCTIONS
