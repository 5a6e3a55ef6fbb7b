"""Bounds on a graph's values that hold whatever its arguments are. They settle checks before the program runs."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable

from lowering.expand import (
    arithmetic,
    comparison,
    control,
    conversion,
    cumulative,
    indexing,
    movement,
    reduction,
    sorting,
)
from lowering.ir.checks import Interval
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.ir.ops import TracedOp
from lowering.ir.subgraphs import Carry, bind_inputs, carries_of

_DEEPEST = 24  # how many producers are followed back from a value
_MONOTONE: dict[TracedOp, Callable[[float, float], float]] = {
    arithmetic.add_op: operator.add,
    arithmetic.subtract_op: operator.sub,
    arithmetic.multiply_op: operator.mul,
    arithmetic.maximum_op: max,
    arithmetic.minimum_op: min,
}
# For each comparison of integers that is true: the position of the smaller operand, and the least gap to the larger.
_ORDERINGS = {
    comparison.less_op: (0, 1),
    comparison.less_equal_op: (0, 0),
    comparison.greater_op: (1, 1),
    comparison.greater_equal_op: (1, 0),
}


def holds(outer: Interval, inner: Interval) -> bool:
    return bool(outer[0] <= inner[0] and inner[1] <= outer[1])


def _spanning(*numbers: float) -> Interval:
    return min(numbers), max(numbers)


def _spanning_corners(combine: Callable[[float, float], float], x: Interval, y: Interval) -> Interval:
    """The bounds of a function that is monotone in each operand, and so has its extremes where they have theirs."""
    return _spanning(*itertools.starmap(combine, itertools.product(x, y)))


class Bounds:
    """Works out bounds as they are asked for. The bounds of a float cover only its finite values.

    `known` holds the bounds of some of the graph's inputs.
    """

    def __init__(self, graph: Graph, known: dict[Var, Interval]) -> None:
        self._graph = graph
        self._known = known

    @functools.cached_property
    def _producers(self) -> dict[Var, Node]:
        return self._graph.producers()

    def of(self, var: Var, depth: int = 0) -> Interval:
        if isinstance(var, Literal):
            size = abs(var.value) if isinstance(var.value, complex) else var.value
            return (size, size) if math.isfinite(size) else (0, 0)
        if var not in self._known:
            whole = var.type.dtype.limits
            node = self._producers.get(var)
            found = self.before_wrapping(node, depth + 1) if node and depth < _DEEPEST else None
            self._known[var] = found if found and holds(whole, found) else whole
        return self._known[var]

    def before_wrapping(self, node: Node, depth: int = 0) -> Interval | None:
        """The bounds that the node's result would have if its dtype had no limits."""
        op = node.instruction.op
        params = node.instruction.params
        result = node.outputs[0].type

        def operand(n: int) -> Interval:
            found = self.of(node.inputs[n], depth)
            exact = op is conversion.convert_op or node.instruction.compute is None or holds(result.dtype.limits, found)
            return found if exact else result.dtype.limits

        if op.keeps_bounds:
            # NaN and infinity lie outside a float's bounds, and a cast makes ordinary integers of them.
            casts_float_to_integer = node.inputs[0].type.dtype.kind not in "biu" and result.dtype.kind not in "fc"
            return None if casts_float_to_integer else operand(0)
        if op in (arithmetic.where_op, movement.concat_op):
            first = 1 if op is arithmetic.where_op else 0  # the condition gives no elements
            return _spanning(*[end for n in range(first, len(node.inputs)) for end in operand(n)])
        if result.dtype.kind not in "iu":
            return None
        if op is movement.iota_op:
            return 0, result.shape[params["axis"]] - 1
        if op in (reduction.argmax_op, reduction.argmin_op, sorting.argsort_op):
            return 0, node.inputs[0].type.shape[params["axis"]] - 1
        if op is indexing.gather_op:
            return _spanning(0, *operand(0))
        if op in (reduction.sum_op, cumulative.cumulative_sum_op):
            shape = node.inputs[0].type.shape
            axes = params["axes"] if op is reduction.sum_op else [params["axis"]]
            count = math.prod([shape[axis] for axis in axes])
            return _spanning(0, *[end * count for end in operand(0)])
        if op is arithmetic.remainder_op and operand(1)[0] > 0:
            return 0, operand(1)[1] - 1
        if op is arithmetic.negative_op:
            return _spanning(*[-end for end in operand(0)])
        if op is arithmetic.floor_divide_op and not holds(operand(1), (0, 0)):
            return _spanning_corners(operator.floordiv, operand(0), operand(1))
        if op in _MONOTONE:
            return _spanning_corners(_MONOTONE[op], operand(0), operand(1))
        return None

    def inside(self, node: Node, subgraph: Graph) -> Bounds:
        """The bounds inside a branch of `node`, or inside its loop's body or condition."""
        instruction = node.instruction
        known = {var: self.of(operand) for var, operand in bind_inputs(subgraph, node.inputs).items()}
        inner = Bounds(subgraph, known)
        if not instruction.is_loop:
            return inner
        # The carry changes from step to step, so the bounds of its initial value do not hold.
        for var in subgraph.inputs[instruction.groups.carry_span]:
            del known[var]
        if instruction.op is not control.while_op:
            for carry in carries_of(node):
                inner._note_counter(carry, self.of(carry.initial), instruction.params["length"])
            return inner
        condition, body = instruction.subgraphs
        if subgraph is body:  # it runs only where the condition is true
            tested = self.inside(node, condition)
            tested._assume(condition.outputs[0])
            for in_condition, in_body in zip(condition.inputs, body.inputs):
                known[in_body] = tested.of(in_condition)
        return inner

    def _note_counter(self, carry: Carry, initial: Interval, length: int) -> None:
        """Bounds a scan's carry inside the body, if it is an integer to which each step adds a constant."""
        counter = carry.before_step
        step = self._producers.get(carry.after_step)
        if step is None or step.instruction.op is not arithmetic.add_op or step.inputs[0] is not counter:
            return
        stride = step.inputs[1]
        if counter.type.dtype.kind not in "iu" or not isinstance(stride, Literal):
            return
        at_last_step = [end + stride.value * (length - 1) for end in initial]
        counted = _spanning(*initial, *at_last_step)
        if holds(counter.type.dtype.limits, counted):
            self._known[counter] = counted

    def _assume(self, flag: Var) -> None:
        """Narrows the bounds of the integers that the scalar `flag` compares, given that `flag` is true."""
        node = self._producers.get(flag)
        if node is None:
            return
        op = node.instruction.op
        if op is arithmetic.bitwise_and_op:
            for part in node.inputs:
                self._assume(part)
        if op not in _ORDERINGS or any(var.type.dtype.kind not in "iu" for var in node.inputs):
            return
        position_of_smaller, gap = _ORDERINGS[op]
        smaller = node.inputs[position_of_smaller]
        larger = node.inputs[1 - position_of_smaller]
        low, high = self.of(smaller)
        least, most = self.of(larger)
        if low + gap <= most:
            self._known[smaller] = low, min(high, most - gap)
            self._known[larger] = max(least, low + gap), most
