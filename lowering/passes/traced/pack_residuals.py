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
    writers = {var: node for node in scans for var in node.outputs[node.instruction.groups.carried :]}
    groups: defaultdict[tuple[Node, Node, str], list[Var]] = defaultdict(list)
    for reader in scans:
        for var in reader.inputs[sum(reader.instruction.groups[:2]) :]:
            small = var.type.ndim > 1 and 0 < var.type.size <= _LARGEST_ROW * var.type.shape[0]
            if small and var in writers and uses[var] == 1:
                groups[writers[var], reader, var.type.mlir].append(var)
    current = {node: node for node in scans}
    for (writer, reader, _), stacks in groups.items():
        if len(stacks) > 1:
            length, rows, *rest = stacks[0].type.shape
            packed = Var(stacks[0].type.with_shape((length, rows * len(stacks), *rest)))
            current[writer] = _writing(current[writer], stacks, packed)
            current[reader] = _reading(current[reader], stacks, packed)
    return Graph(graph.inputs, [current.get(node, node) for node in graph.nodes], graph.outputs)


def _row_of(stack: Var) -> Var:
    return Var(stack.type.with_shape(stack.type.shape[1:]))


def _parted(
    outer: Sequence[Var], inner: Sequence[Var], stacks: Sequence[Var]
) -> tuple[list[Var], list[Var], list[Var]]:
    """The loop's other variables, their counterparts in the body, and the counterparts of `stacks`."""
    kept = [n for n, var in enumerate(outer) if var not in stacks]
    return [outer[n] for n in kept], [inner[n] for n in kept], [inner[outer.index(var)] for var in stacks]


def _writing(scan: Node, stacks: Sequence[Var], packed: Var) -> Node:
    (body,), row = scan.instruction.subgraphs, _row_of(packed)
    outputs, inner, parts = _parted(scan.outputs, body.outputs, stacks)
    join = scan.sibling(movement.concat_op, parts, [row], axis=0)
    body = Graph(body.inputs, [*body.nodes, join], [*inner, row])
    return scan.changed(scan.inputs, [*outputs, packed], graphs=(body,))


def _reading(scan: Node, stacks: Sequence[Var], packed: Var) -> Node:
    (body,), row = scan.instruction.subgraphs, _row_of(packed)
    inputs, inner, parts = _parted(scan.inputs, body.inputs, stacks)
    height, *rest = parts[0].type.shape
    slices, steps = [], (1,) * row.type.ndim
    for n, part in enumerate(parts):
        starts, stops = (n * height, *[0] * len(rest)), ((n + 1) * height, *rest)
        slices.append(scan.sibling(movement.slice_op, [row], [part], starts=starts, stops=stops, steps=steps))
    fixed, carried, sliced = scan.instruction.groups
    body = Graph([*inner, row], [*slices, *body.nodes], body.outputs)
    groups = (fixed, carried, sliced + 1 - len(stacks))
    return scan.changed([*inputs, packed], scan.outputs, graphs=(body,), groups=groups)
