"""Joins the small stacks that one loop fills only for another to read, as a forward pass does for its backward pass.

A GPU launches a kernel for each stack at each step, and for small rows the launches take longer than the step's work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from lowering.expand import control, movement
from lowering.ir.graph import Graph, Node, Var
from lowering.plan import Plan

_LARGEST_ROW = 2**17  # elements


def pack_residuals(graph: Graph, plan: Plan) -> Graph:
    scans = graph.nodes_of(control.scan_op)
    if len(scans) < 2:
        return graph
    uses = graph.use_counts()
    writers = {stack: scan for scan in scans for stack in scan.outputs[scan.instruction.groups.carried :]}
    packs: defaultdict[tuple[Node, Node, str], list[Var]] = defaultdict(list)  # by writer, reader and type
    for reader in scans:
        for stack in reader.inputs[reader.instruction.groups.first_sliced :]:
            if stack in writers and uses[stack] == 1 and _has_small_rows(stack):
                packs[writers[stack], reader, stack.type.mlir].append(stack)
    current = {scan: scan for scan in scans}  # a scan may be rewritten for several packs
    for (writer, reader, _), stacks in packs.items():
        if len(stacks) > 1:
            length, height, *rest = stacks[0].type.shape
            packed = Var(stacks[0].type.with_shape((length, height * len(stacks), *rest)))
            current[writer] = _writing(current[writer], stacks, packed)
            current[reader] = _reading(current[reader], stacks, packed)
    return graph.replacing(current)


def _has_small_rows(stack: Var) -> bool:
    return stack.type.ndim > 1 and 0 < stack.type.size <= _LARGEST_ROW * stack.type.shape[0]


def _row_of(stack: Var) -> Var:
    return Var(stack.type.with_shape(stack.type.shape[1:]))


def _without_stacks(
    outer: Sequence[Var], inner: Sequence[Var], stacks: Sequence[Var]
) -> tuple[list[Var], list[Var], list[Var]]:
    """Takes `stacks` out of a scan's operands or results, which are `outer`. `inner` is the body's side of those.

    Returns what is left of `outer`, what is left of `inner`, and the body's row of each stack.
    """
    kept = [n for n, var in enumerate(outer) if var not in stacks]
    rows = [inner[outer.index(stack)] for stack in stacks]
    return [outer[n] for n in kept], [inner[n] for n in kept], rows


def _writing(scan: Node, stacks: Sequence[Var], packed: Var) -> Node:
    """The scan, changed to fill `packed` in place of `stacks`."""
    (body,) = scan.instruction.subgraphs
    outputs, body_outputs, rows = _without_stacks(scan.outputs, body.outputs, stacks)
    packed_row = _row_of(packed)
    join = scan.sibling(movement.concat_op, rows, [packed_row], axis=0)
    body = Graph(body.inputs, [*body.nodes, join], [*body_outputs, packed_row])
    return scan.changed(scan.inputs, [*outputs, packed], graphs=(body,))


def _reading(scan: Node, stacks: Sequence[Var], packed: Var) -> Node:
    """The scan, changed to read `packed` in place of `stacks`."""
    (body,) = scan.instruction.subgraphs
    inputs, body_inputs, rows = _without_stacks(scan.inputs, body.inputs, stacks)
    packed_row = _row_of(packed)
    height, *rest = rows[0].type.shape
    steps = (1,) * packed_row.type.ndim
    slices = []
    for n, row in enumerate(rows):
        starts = (n * height,) + (0,) * len(rest)
        stops = ((n + 1) * height, *rest)
        slices.append(scan.sibling(movement.slice_op, [packed_row], [row], starts=starts, stops=stops, steps=steps))
    body = Graph([*body_inputs, packed_row], [*slices, *body.nodes], body.outputs)
    fixed, carried, sliced = scan.instruction.groups
    groups = (fixed, carried, sliced + 1 - len(stacks))
    return scan.changed([*inputs, packed], scan.outputs, graphs=(body,), groups=groups)
