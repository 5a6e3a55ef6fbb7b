"""Finishes reading a tensor before a part of it is written over another part, as in `x.at[1:].set(x[:-1])`.

The CPU writes a window in place, and may compute the new values in the same loop. XLA keeps the two apart if it sees
that the values come from the tensor being written, but it does not see that through a reshape, and its simplifier adds
reshapes. The loop then reads what it has just written. A barrier makes XLA store the new values first.
"""

from __future__ import annotations

from collections.abc import Mapping

from lowering.expand.control import delayed
from lowering.ir.graph import Literal, Var
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph, HloNode

# For each op that writes in place, the operand that holds the new values. XLA turns a scatter to one place into a write
# of a window.
_UPDATE_OPERAND = {hlo.dynamic_update_slice: 1, hlo.scatter: 2}
_CHEAP_TO_COPY = 64  # elements


def separate_updates(graph: HloGraph, plan: Plan) -> HloGraph:
    if not any(map(_writes_a_window, graph.nodes_of(*_UPDATE_OPERAND))):
        return graph
    producers = graph.producers()
    order = {var: position for position, node in enumerate(graph.nodes) for var in node.outputs}
    b = Builder(plan.target)
    for node in graph.nodes:
        if _writes_a_window(node):
            storage = _storage_of(node.inputs[0], producers)
            may_be_reshaped = storage is not node.inputs[0] or plan.permissions.simplify
            if may_be_reshaped and _reads_elsewhere(node, storage, producers, order):
                node = _separated(b, node)
        b.nodes.append(node)
    return graph.with_nodes(b.nodes)


def _separated(b: Builder, write: HloNode) -> HloNode:
    """The write, with a barrier on its new values.

    A small tensor is copied instead, since XLA cannot compile a loop with a barrier as one kernel.
    """
    b.enter(write)
    operands = [Term(b, var) for var in write.inputs]
    if operands[0].size <= _CHEAP_TO_COPY:
        (operands[0],) = delayed(b, operands[:1], [])
    else:
        position = _UPDATE_OPERAND[write.instruction.op]
        operands[position] = b.map(hlo.optimization_barrier, operands[position])
    return write.with_inputs([x.var for x in operands])


def _writes_a_window(node: HloNode) -> bool:
    """A single element is read before it is written, so it is always safe."""
    op = node.instruction.op
    if op is hlo.scatter:
        positions = node.inputs[1].type
        has_one_position = positions.size == positions.shape[-1]
        return has_one_position and node.inputs[2].type.size > 1
    return op is hlo.dynamic_update_slice and node.inputs[1].type.size > 1


def _storage_of(var: Var, producers: Mapping[Var, HloNode]) -> Var:
    """The value whose memory `var` may share."""
    while var in producers and producers[var].instruction.op in (hlo.reshape, hlo.transpose):
        var = producers[var].inputs[0]
    return var


def _reads_elsewhere(write: HloNode, storage: Var, producers: Mapping[Var, HloNode], order: Mapping[Var, int]) -> bool:
    """Whether a loop that computes the new values could read `storage` anywhere but at the element that it writes."""
    update = write.inputs[_UPDATE_OPERAND[write.instruction.op]]
    pending = [(update, True)]  # each value, and whether its elements line up with the update's
    seen = set(pending)
    while pending:
        var, lines_up = pending.pop()
        if var is storage:
            return True
        if order.get(var, -1) <= order.get(storage, -1):  # it is too early to depend on `storage`
            continue
        node = producers[var]
        op = node.instruction.op
        if lines_up and _reads_window_of(node, write):
            continue
        lines_up = lines_up and (op is hlo.reshape or not (op.moves or op.stored))
        for operand in node.inputs:
            if (operand, lines_up) not in seen:
                seen.add((operand, lines_up))
                pending.append((operand, lines_up))
    return False


def _reads_window_of(read: HloNode, write: HloNode) -> bool:
    """Whether `read` slices out exactly the window that `write` replaces."""
    op = read.instruction.op
    params = read.instruction.params
    if op not in (hlo.slice, hlo.dynamic_slice) or write.instruction.op is hlo.scatter:
        return False
    target, update, *starts = write.inputs
    if read.inputs[0] is not target or read.outputs[0].type.shape != update.type.shape:
        return False
    written = [_start(var) for var in starts]
    if op is hlo.slice:
        return list(params["starts"]) == written and set(params["steps"]) == {1}
    return [_start(var) for var in read.inputs[1:]] == written


def _start(var: Var) -> int | Var:
    return var.value if isinstance(var, Literal) else var
