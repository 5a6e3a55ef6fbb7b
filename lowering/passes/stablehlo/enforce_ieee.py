"""Stops XLA and LLVM from changing results, where compile options alone do not.

A fence is a multiplication by a 1.0 that arrives at run time. It is exact, stays inside a fusion, and hides its
operand from the compiler. It is used only where a compiler could really act:

- A product that reaches a sum on the CPU would be contracted into an FMA.
- A sum with a constant zero would be dropped, which keeps -0.
- An inexact function of a constant would be folded, by different code from the code that runs on an argument.
- `atan2` of two zeros would be folded to NaN. No permission allows that, so its operands are always hidden.
- CUDA's float32 division and square root are approximate, so they run in float64, which LLVM would narrow back.
  Most constants divide there as a product with their inverse, which needs no fence and is cheap enough to fuse.
- cuBLAS and cuDNN would take over the scaling, sum or maximum that follows a matrix product or a convolution.
  `epilogues.py` says where they must not.
- The CPU's library would reduce bfloat16 with instructions that flush subnormals.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import dtypes
from lowering.ir.graph import Literal, Var
from lowering.ir.subgraphs import bind_inputs
from lowering.passes.rewriter import Rewriter
from lowering.passes.stablehlo.epilogues import Epilogues
from lowering.passes.stablehlo.fence_reductions import LIBRARY_REDUCES
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import Flow, HloGraph, HloNode, HloOp


def enforce_ieee(graph: HloGraph, plan: Plan) -> HloGraph:
    """This pass enters subgraphs by itself, since what it knows of an operand holds inside them."""
    return _Enforcer(plan.target.backend, plan.target.partitioned).run(graph)


class _Enforcer(Rewriter[HloOp]):
    def __init__(self, backend: str, partitioned: bool) -> None:
        super().__init__()
        self.backend = backend
        self.constants: set[Var] = set()  # what the compiler might find to be constant
        # What the compiler might find to be a product, and whether the product's own node permits contraction.
        self.products: dict[Var, bool] = {}
        self.epilogues = Epilogues(partitioned)
        self.widened: set[Var] = set()  # from bfloat16
        self.fences: dict[Var, Var] = {}  # in the current graph alone, since a region cannot read outer values

    def run(self, graph: HloGraph) -> HloGraph:
        outer = self.fences
        self.fences = {}
        graph = super().run(graph)
        self.fences = outer
        return graph

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        instruction = node.instruction
        op = instruction.op
        if op in (hlo.while_, hlo.case):
            return self._control_flow(node, inputs)
        allowed = instruction.policy.on(self.backend)
        is_real = bool(inputs) and inputs[0].type.dtype.kind == "f"
        if self.backend == "cuda":
            inputs = self._guard_epilogue(node, inputs)
        if is_real and op.inlined:
            if op is hlo.atan2:
                inputs = [self._fence(node, x) for x in inputs]
            elif not allowed.approx:
                inputs = [self._function_argument(node, x) for x in inputs]
            if op is hlo.isolate:
                return inputs
        elif op.product is Flow.JOINS and inputs[0].type.dtype.kind in "fc":
            inputs = [self._summand(node, x, allowed.contract, allowed.no_signed_zeros) for x in inputs]
        elif op in (hlo.divide, hlo.sqrt) and is_real and self._approximates(inputs[0]) and not allowed.reciprocal:
            return [self._through_float64(node, inputs)]
        elif op is hlo.reduce and self.backend == "cpu" and not allowed.flush_subnormals:
            if inputs[0].type.size >= LIBRARY_REDUCES and self._holds_bfloat16(inputs[0]):
                return [self._in_float32(node, *inputs)]
        elif is_real and (op is hlo.convert or op.moves == 1) and self._holds_bfloat16(inputs[0]):
            self.widened.update(node.outputs)
        self.keep(node, inputs)
        if self._may_fold(op, inputs):
            self.constants.update(node.outputs)
        if self.backend == "cpu":
            self._note_products(node, inputs, allowed.contract)
        return node.outputs

    def _guard_epilogue(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        has_constant = any(map(self._constant, inputs))
        if hidden := self.epilogues.to_hide(node, inputs, has_constant):
            inputs = [self._fence(node, x) if x in hidden else x for x in inputs]
        self.epilogues.note(node, inputs, has_constant)
        return inputs

    def _holds_bfloat16(self, var: Var) -> bool:
        return var.type.dtype is dtypes.bfloat16 or var in self.widened

    def _in_float32(self, node: HloNode, x: Var, start: Var) -> Var:
        result = node.outputs[0].type
        if result.dtype is dtypes.bfloat16:
            x = self.insert(node, hlo.convert, [x], x.type.with_element(dtypes.float32.strong))
            assert isinstance(start, Literal)
            start = Literal(x.type.with_shape(()), start.value)
        wide = result.with_element(x.type.element)
        operands = [self._fence(node, x), start]
        reduced = self.insert(node, hlo.reduce, operands, wide, **node.instruction.params)
        if result.dtype is dtypes.bfloat16:
            return self.insert(node, hlo.convert, [reduced], result)
        return reduced

    def _approximates(self, operand: Var) -> bool:
        return self.backend == "cuda" and operand.type.dtype is not dtypes.float64

    def _constant(self, var: Var) -> bool:
        return isinstance(var, Literal) or var in self.constants

    def _may_fold(self, op: HloOp, inputs: Sequence[Var]) -> bool:
        """Whether the compiler might work this value out, or a slice of it."""
        known = [isinstance(x, Literal) or x in self.constants for x in inputs]
        if all(known):
            return op is not hlo.runtime_one
        if op is hlo.select:
            return known[0] and (known[1] or known[2])
        if op.moves:
            return any(known[: op.moves])
        if len(inputs) != 2:
            return False
        first, second = inputs
        if first.type.dtype.kind in "biu":  # LLVM knows too many identities to list, such as `(i + j) - (j + i) == 0`
            return True
        if op is not hlo.compare:
            return False
        # A comparison with NaN or an infinity can have one answer for every operand.
        is_finite = isinstance(second, Literal) and second.type.dtype.kind == "f" and math.isfinite(second.value)
        return first is second or (any(known) and not is_finite)

    def _note_products(self, node: HloNode, inputs: Sequence[Var], may_contract: bool) -> None:
        """Records the node's results in `products`, if the CPU's compiler might find them to be products."""
        op = node.instruction.op
        if op.product is Flow.PASSES:
            if self.products.keys().isdisjoint(inputs):
                return
            found = [self.products[x] for x in inputs if x in self.products]
            may_contract = all(found)
        elif op.product is Flow.STARTS:
            if op is hlo.dot_general and _has_sum(node):
                return
        elif op is not hlo.divide or inputs[1] not in self.constants:  # LLVM divides by a power of two with a product
            return
        for var in node.outputs:
            if var.type.dtype.kind in "fc":
                self.products[var] = may_contract

    def _function_argument(self, node: HloNode, x: Var) -> Var:
        """`x`, fenced if an inexact function of it could be folded, or contracted with it."""
        return self._fence(node, x) if self._constant(x) or x in self.products else x

    def _summand(self, node: HloNode, x: Var, may_contract: bool, may_drop_zero: bool) -> Var:
        """`x`, fenced if a sum could be contracted with it, or dropped because it is zero."""
        contracts = x in self.products and not (may_contract and self.products[x])
        vanishes = not may_drop_zero and (x.value == 0 if isinstance(x, Literal) else x in self.constants)
        return self._fence(node, x) if contracts or vanishes else x

    def _fence(self, node: HloNode, x: Var) -> Var:
        if x not in self.fences:
            self.fences[x] = self._times_one(node, x)
        return self.fences[x]

    def _times_one(self, node: HloNode, x: Var) -> Var:
        if x.type.dtype.kind == "c":
            part = x.type.with_element(x.type.dtype.component.strong)
            real = self._times_one(node, self.insert(node, hlo.real, [x], part))
            imag = self._times_one(node, self.insert(node, hlo.imag, [x], part))
            return self.insert(node, hlo.complex, [real, imag], x.type)
        one = self.insert(node, hlo.runtime_one, [], x.type)
        return self.insert(node, hlo.multiply, [x, one], x.type)

    def _through_float64(self, node: HloNode, inputs: Sequence[Var]) -> Var:
        """Divides, or takes a square root, in float64.

        Rounding twice is harmless here: each format has over twice the digits of the next.
        """
        op = node.instruction.op
        result = node.outputs[0].type
        wide = result.with_element(dtypes.float64.strong)
        first_is_constant = self._constant(inputs[0])
        last = inputs[-1]
        if not first_is_constant and isinstance(last, Literal) and _inverse_divides_exactly(last.value):
            op = hlo.multiply
            operands = [self.insert(node, hlo.convert, inputs[:1], wide), Literal(wide, 1 / last.value)]
        else:
            operands = [self.insert(node, hlo.convert, [x], wide) for x in inputs]
            hidden = -1 if first_is_constant else 0  # 1.0 times the run-time 1.0 would hide nothing
            operands[hidden] = self._times_one(node, operands[hidden])
        exact = self.insert(node, op, operands, wide)
        single = self.insert(node, hlo.convert, [exact], result.with_element(dtypes.float32.strong))
        if result.dtype is dtypes.float32:
            return single
        return self.insert(node, hlo.convert, [single], result)

    def _control_flow(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        """XLA may unroll a loop or resolve a branch, so any value that enters or leaves one may be a product."""
        instruction = node.instruction
        crossing = list(node.outputs)
        for region in instruction.subgraphs:
            for var, operand in bind_inputs(region, inputs).items():
                if self._constant(operand):
                    self.constants.add(var)
            crossing += region.inputs
        if self.backend == "cpu":
            may_contract = instruction.policy.cpu.contract
            self.products.update((var, may_contract) for var in crossing if var.type.dtype.kind in "fc")
        else:
            self.epilogues.note_control_flow(node, inputs)
        self.constants.update(node.outputs)
        return self.keep(node.map_subgraphs(self.run), inputs)


def _inverse_divides_exactly(divisor: float) -> bool:
    """Whether a float32 times the float64 inverse of `divisor` always rounds to float32 as the quotient does.

    The product is within 2**-52 of the quotient, which is either a tie or 2**-49 from one. Only an even integer
    divides into a tie, among the subnormals, and then the inverse must be close enough for the product to be that tie.
    """
    if divisor == 0 or not math.isfinite(divisor):
        return False
    numerator, denominator = (1 / divisor).as_integer_ratio()
    if divisor % 2 != 0:
        return True
    inverse_error = abs(numerator * int(divisor) - denominator)  # relative, in units of 1 / denominator
    return inverse_error * 2**54 <= denominator


def _has_sum(dot: HloNode) -> bool:
    shape = dot.inputs[0].type.shape
    return any(shape[axis] > 1 for axis in dot.instruction.params["contract"][0])
