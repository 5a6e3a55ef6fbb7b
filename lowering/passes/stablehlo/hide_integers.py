"""Hides integers from three of XLA's analyses, which draw wrong conclusions about them.

- It counts a loop's iterations by a formula that holds only for `i < n` with steps of 1. It then skips a loop that
  should run once, or runs one that should not run. So any other counter starts from a value known only at run time.
- On CUDA it tries to evaluate each index inside a loop while compiling, and fails if an inner loop computes that index.
  So such an index arrives at run time too.
- Its simplifier takes a square or an absolute value to be at least 0, though a signed one can wrap. So these are
  computed in unsigned integers, which costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import dtypes
from lowering.ir.graph import Literal, Var
from lowering.passes.rewriter import BuildingRewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode

_INDEX_OPERANDS = {
    hlo.dynamic_slice: slice(1, None),
    hlo.dynamic_update_slice: slice(2, None),
    hlo.gather: slice(1, 2),
    hlo.scatter: slice(1, 2),
}


def hide_integers(graph: HloGraph, plan: Plan) -> HloGraph:
    """This pass enters subgraphs by itself, since it must know which of them are inside a loop."""
    if not plan.permissions.simplify and not graph.nodes_of(hlo.while_, hlo.case):
        return graph
    return _Hider(plan, in_loop=False).run(graph)


class _Hider(BuildingRewriter):
    def __init__(self, plan: Plan, in_loop: bool) -> None:
        super().__init__(plan.target)
        self.plan = plan
        self.in_loop = in_loop
        self.from_inner_loop: set[Var] = set()

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        op = node.instruction.op
        if self.in_loop and self.plan.target.backend == "cuda":
            if op is hlo.while_ or not self.from_inner_loop.isdisjoint(node.inputs):
                self.from_inner_loop.update(node.outputs)
            if op in _INDEX_OPERANDS:
                indices = range(len(inputs))[_INDEX_OPERANDS[op]]
                computed_by_loop = [n for n in indices if node.inputs[n] in self.from_inner_loop]
                inputs = self._hidden(node, inputs, computed_by_loop)
        if op is hlo.while_:
            inputs = self._hidden(node, inputs, _miscounted_counters(node))
        if op in (hlo.while_, hlo.case):
            inner = _Hider(self.plan, in_loop=self.in_loop or op is hlo.while_)
            return self.keep(node.map_subgraphs(inner.run), inputs)
        if self.plan.permissions.simplify and _may_wrap_below_zero(node):
            return [self._through_unsigned(node, inputs)]
        return self.keep(node, inputs)

    def _hidden(self, node: HloNode, inputs: Sequence[Var], positions: Sequence[int]) -> Sequence[Var]:
        """`inputs`, with a zero that arrives at run time added to the operands at `positions`."""
        if not positions:
            return inputs
        operands = self.terms(node, inputs)
        for position in positions:
            x = operands[position]
            one = self.b.emit(hlo.runtime_one, [], (), dtypes.float32)
            zero = (one < 0).to(x.dtype)
            operands[position] = x + zero.broadcast(x.shape)
        return [x.var for x in operands]

    def _through_unsigned(self, node: HloNode, inputs: Sequence[Var]) -> Var:
        if node.instruction.op is hlo.abs:
            (x,) = self.terms(node, inputs)
            unsigned = self.b.select(x < 0, (-x).to_bits("u"), x.to_bits("u"))
        else:
            x, y = self.terms(node, inputs)
            unsigned = x.to_bits("u") * y.to_bits("u")
        return unsigned.bitcast(x.dtype).var


def _may_wrap_below_zero(node: HloNode) -> bool:
    """Any two factors that are not literals may turn out to be equal."""
    if node.instruction.op not in (hlo.abs, hlo.multiply) or node.outputs[0].type.dtype.kind != "i":
        return False
    return not any(isinstance(var, Literal) for var in node.inputs)


def _miscounted_counters(loop: HloNode) -> list[int]:
    """The positions of the integers that the condition reads and the body adds to, except in `i < n; i += 1`."""
    condition, body = loop.instruction.subgraphs
    read = condition.use_counts()
    test = condition.producers().get(condition.outputs[0])
    steps = body.producers()
    counters = []
    for position, (tested, before, after) in enumerate(zip(condition.inputs, body.inputs, body.outputs)):
        step = steps.get(after)
        if not read[tested] or before.type.size != 1 or before.type.dtype.kind not in "iu":
            continue
        if step is None or step.instruction.op not in (hlo.add, hlo.subtract):
            continue
        is_plain = test is not None and _is_below_limit(test, tested) and _adds_one(step, before)
        if not is_plain:
            counters.append(position)
    return counters


def _is_below_limit(test: HloNode, counter: Var) -> bool:
    is_less = test.instruction.op is hlo.compare and test.instruction.params["direction"] == "LT"
    return is_less and test.inputs[0] is counter


def _adds_one(step: HloNode, counter: Var) -> bool:
    first, second = step.inputs
    return step.instruction.op is hlo.add and first is counter and isinstance(second, Literal) and second.value == 1
