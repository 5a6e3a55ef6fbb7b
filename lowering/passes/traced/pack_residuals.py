"""Joins the small stacks that one loop fills only for another to read, as a forward pass does for its backward pass.

A GPU launches a kernel for each stack at each step, and for small rows the launches take longer than the step's work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from lowering.expand import control, movement
from lowering.ir.graph import Graph, Instruction, Node, Var
from lowering.plan import Plan

_LARGEST_ROW = 2**17  # elements


def pack_residuals(graph: Graph, plan: Plan) -> Graph:
    scans = [node for node in graph.nodes if node.instruction.op is control.scan_op]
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
    """A loop's variables and its body's without `stacks`, and the body's for `stacks`."""
    kept = [n for n, var in enumerate(outer) if var not in stacks]
    return [outer[n] for n in kept], [inner[n] for n in kept], [inner[outer.index(var)] for var in stacks]


def _writing(scan: Node, stacks: Sequence[Var], packed: Var) -> Node:
    (body,), row = scan.instruction.subgraphs, _row_of(packed)
    outputs, inner, parts = _parted(scan.outputs, body.outputs, stacks)
    join = Node(Instruction(movement.concat_op, {"axis": 0}, scan.instruction.policy), parts, [row], scan.source)
    body = Graph(body.inputs, [*body.nodes, join], [*inner, row])
    return Node(scan.instruction.with_params(graphs=(body,)), scan.inputs, [*outputs, packed], scan.source)


def _reading(scan: Node, stacks: Sequence[Var], packed: Var) -> Node:
    (body,), row = scan.instruction.subgraphs, _row_of(packed)
    inputs, inner, parts = _parted(scan.inputs, body.inputs, stacks)
    height, *rest = parts[0].type.shape
    slices = []
    for n, part in enumerate(parts):
        bounds = {"starts": (n * height, *[0] * len(rest)), "stops": ((n + 1) * height, *rest)}
        instruction = Instruction(
            movement.slice_op, {**bounds, "steps": (1,) * part.type.ndim}, scan.instruction.policy
        )
        slices.append(Node(instruction, [row], [part], scan.source))
    fixed, carried, sliced = scan.instruction.groups
    body = Graph([*inner, row], [*slices, *body.nodes], body.outputs)
    instruction = scan.instruction.with_params(graphs=(body,), groups=(fixed, carried, sliced + 1 - len(stacks)))
    return Node(instruction, [*inputs, packed], scan.outputs, scan.source)
