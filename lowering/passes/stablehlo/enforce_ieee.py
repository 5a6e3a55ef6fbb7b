"""Stops XLA and LLVM from changing results, where compile options alone do not.

The tool is a multiplication by a 1.0 that arrives at run time. It is exact, stays inside a fusion, and hides
its operand. It is used only where a compiler could really act:

- A product that reaches a sum on the CPU would be contracted into an FMA.
- A sum with a constant zero would be dropped, which keeps -0.
- An inexact function of a constant would be folded by other code than runs on an argument.
- CUDA's float32 division and square root are approximate, so they run in float64, which LLVM would narrow back.
  Most constants divide there as a product with their inverse, which needs no fence and is cheap enough to fuse.
- cuBLAS and cuDNN would take over the scaling, sum or maximum that follows a matrix product or a convolution. They skip
  a rounding, and their maximum may lose NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import dtypes
from lowering.fast_math import FastMath
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.rewriter import Rewriter

# XLA inlines these, so that their first and last steps meet their neighbours.
_INLINED_FUNCTIONS = frozenset(
    {
        *("exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "power", "rsqrt"),
        *("sine", "cosine", "tan", "tanh", "atan2", "cbrt", "function"),
    }
)
# A product's value passes through these unrounded.
_TRANSPARENT = frozenset(
    {
        *(
            "negate",
            "abs",
            "maximum",
            "minimum",
            "select",
            "reshape",
            "broadcast_in_dim",
            "transpose",
            "slice",
            "reverse",
            "pad",
        ),
        *("concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "optimization_barrier"),
        *("real", "imag", "complex", "convert", "reduce", "scatter", "sharding_constraint"),
    }
)
_EPILOGUES = frozenset({"add", "multiply", "maximum"})


def _permits_epilogue(op: str, allowed: FastMath) -> bool:
    return allowed.no_nans if op == "maximum" else allowed.contract and allowed.excess_precision


def enforce_ieee(graph: Graph, backend: str) -> Graph:
    return _Enforcer(backend).run(graph)


class _Enforcer(Rewriter):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.constants: set[Var] = set()  # what the compiler might find to be constant
        self.products: dict[Var, bool] = {}  # whether the product's own node permits contraction
        self.library_results: set[Var] = set()  # of cuBLAS and cuDNN
        self.fences: dict[Var, Var] = {}

    def run(self, graph: Graph) -> Graph:
        outer, self.fences = self.fences, {}
        graph = super().run(graph)
        self.fences = outer
        return graph

    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        instruction = node.instruction
        op = instruction.op
        if op in ("while", "case"):
            return self._control_flow(node, inputs)
        allowed = instruction.policy.on(self.backend)
        real = bool(inputs) and inputs[0].type.dtype.kind == "f"
        if self.library_results and op in _EPILOGUES and not _permits_epilogue(op, allowed):
            inputs = [self._fence(node, x) if x in self.library_results else x for x in inputs]
        if real and (op == "isolate" or op in _INLINED_FUNCTIONS):
            if not allowed.approx:
                inputs = [self._fence(node, x) if self._constant(x) or x in self.products else x for x in inputs]
            if op == "isolate":
                return inputs
        elif op in ("add", "subtract") and inputs[0].type.dtype.kind in "fc":
            inputs = [self._summand(node, x, allowed.contract, allowed.no_signed_zeros) for x in inputs]
        elif op in ("divide", "sqrt") and real and self._approximates(inputs[0]) and not allowed.reciprocal:
            return [self._through_float64(node, inputs)]
        self.nodes.append(node if inputs is node.inputs else Node(instruction, inputs, node.outputs, node.source))
        if self._may_fold(op, inputs):
            self.constants.update(node.outputs)
        if self.backend == "cpu":
            self._note_products(node, inputs, allowed.contract)
        elif node.outputs and node.outputs[0].type.dtype.kind == "f" and self._from_library(op, inputs):
            self.library_results.update(node.outputs)
        return node.outputs

    def _from_library(self, op: str, inputs: Sequence[Var]) -> bool:
        if op in ("reshape", "transpose", "slice", "convert") or op in _EPILOGUES:
            return not self.library_results.isdisjoint(inputs)
        return op in ("dot_general", "convolution")

    def _approximates(self, operand: Var) -> bool:
        return self.backend == "cuda" and operand.type.dtype is not dtypes.float64

    def _constant(self, var: Var) -> bool:
        return isinstance(var, Literal) or var in self.constants

    def _may_fold(self, op: str, inputs: Sequence[Var]) -> bool:
        """Whether the compiler might work this value out, or a slice of it: `i - i` and `i * 0` are constants too."""
        known = [isinstance(x, Literal) or x in self.constants for x in inputs]
        if all(known):
            return op != "runtime_one"
        if not any(known) and (len(inputs) != 2 or inputs[0] is not inputs[1]):
            return False
        if op == "select":
            return known[0] and (known[1] or known[2])
        if op in ("concatenate", "pad", "dynamic_update_slice"):
            return any(known[:2] if op == "dynamic_update_slice" else known)
        if op in ("dynamic_slice", "gather"):
            return known[0]
        if len(inputs) == 2 and (op == "compare" or inputs[0].type.dtype.kind in "biu"):
            first, second = inputs
            ordinary = isinstance(second, Literal) and second.type.dtype.kind == "f" and math.isfinite(second.value)
            return first is second or (any(known) and not ordinary)
        return False

    def _note_products(self, node: Node, inputs: Sequence[Var], may_contract: bool) -> None:
        op = node.instruction.op
        if op in _TRANSPARENT:
            found = [self.products[x] for x in inputs if x in self.products]
            if not found:
                return
            may_contract = all(found)
        elif not (op in ("multiply", "dot_general") or op in _INLINED_FUNCTIONS or self._by_constant(op, inputs)) or (
            op == "dot_general" and _has_sum(node)
        ):
            return
        self.products.update((var, may_contract) for var in node.outputs if var.type.dtype.kind in "fc")

    def _by_constant(self, op: str, inputs: Sequence[Var]) -> bool:
        """LLVM turns a division by a power of two into a product."""
        return op == "divide" and inputs[1] in self.constants

    def _summand(self, node: Node, x: Var, may_contract: bool, may_drop_zero: bool) -> Var:
        contracts = x in self.products and not (may_contract and self.products[x])
        vanishes = not may_drop_zero and (x.value == 0 if isinstance(x, Literal) else x in self.constants)
        return self._fence(node, x) if contracts or vanishes else x

    def _fence(self, node: Node, x: Var) -> Var:
        if x not in self.fences:
            self.fences[x] = self._times_one(node, x)
        return self.fences[x]

    def _times_one(self, node: Node, x: Var) -> Var:
        if x.type.dtype.kind == "c":
            part = x.type.with_element(dtypes.real_of(x.type.dtype).strong)
            parts = [self._times_one(node, self.insert(node, op, [x], part)) for op in ("real", "imag")]
            return self.insert(node, "complex", parts, x.type)
        return self.insert(node, "multiply", [x, self.insert(node, "runtime_one", [], x.type)], x.type)

    def _through_float64(self, node: Node, inputs: Sequence[Var]) -> Var:
        """Rounding twice is harmless here: each format has over twice the digits of the next."""
        result = node.outputs[0].type
        wide, single = (result.with_element(dtype.strong) for dtype in (dtypes.float64, dtypes.float32))
        op, constant, last = node.instruction.op, self._constant(inputs[0]), inputs[-1]
        if not constant and isinstance(last, Literal) and _inverse_divides_exactly(last.value):
            op, operands = "multiply", [self.insert(node, "convert", inputs[:1], wide), Literal(wide, 1 / last.value)]
        else:
            operands = [self.insert(node, "convert", [x], wide) for x in inputs]
            hidden = -1 if constant else 0  # 1.0 times the run-time 1.0 would hide nothing
            operands[hidden] = self._times_one(node, operands[hidden])
        exact = self.insert(node, op, operands, wide)
        narrow = self.insert(node, "convert", [exact], single)
        return narrow if result.dtype is dtypes.float32 else self.insert(node, "convert", [narrow], result)

    def _control_flow(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        """XLA may unroll a loop or resolve a branch, so what crosses a region's edge is assumed the worst of."""
        instruction = node.instruction
        operands = inputs[1:] if instruction.op == "case" else inputs
        crossing = list(node.outputs)
        for region in instruction.subgraphs:
            self.constants.update(var for var, operand in zip(region.inputs, operands) if self._constant(operand))
            crossing += region.inputs
        if self.backend == "cpu":
            may_contract = instruction.policy.cpu.contract
            self.products.update((var, may_contract) for var in crossing if var.type.dtype.kind in "fc")
        self.constants.update(node.outputs)
        return self.keep(node, inputs)


def _inverse_divides_exactly(divisor: float) -> bool:
    """Whether a float32 times the float64 inverse of `divisor` always rounds to float32 as the quotient does.

    The product is within 2**-52 of the quotient, which is either a tie or 2**-49 from one. Only an even integer
    divides into a tie, among the subnormals, and then the inverse must be close enough for the product to be that tie.
    """
    if divisor == 0 or not math.isfinite(divisor):
        return False
    numerator, denominator = (1 / divisor).as_integer_ratio()
    return divisor % 2 != 0 or abs(numerator * int(divisor) - denominator) * 2**54 <= denominator


def _has_sum(dot: Node) -> bool:
    shape = dot.inputs[0].type.shape
    return any(shape[axis] > 1 for axis in dot.instruction.params["contract"][0])
