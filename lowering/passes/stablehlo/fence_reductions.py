"""Limits what the CPU's library fuses into a large reduction.

XLA hands such a reduction to YNNPACK, together with the ops before and after it, and YNNPACK's versions of those ops
mean something else. Its maximum loses NaN, its negation keeps the sign of 0, its casts round where they should truncate
or are skipped, its 8-bit integers saturate, and its matrix product can lose columns. So the library may take only the
sums, differences, products and movements that feed a reduction, and a barrier stands before everything else.

`xtensor/_pjrt/library_fusions.py` checks the compiled program by the same rule, since XLA's rewrites can make
reductions that this pass never sees.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lowering import dtypes
from lowering.ir.graph import Node, Var
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode

LIBRARY_REDUCES = 4096  # the fewest elements of a reduction, or of an elementwise op, that the library takes

_Readers = Mapping[Var, Sequence[HloNode]]

_WIDE_FLOATS = (dtypes.float32, dtypes.float64)
_LIBRARY_DTYPES = (*dtypes.FLOATS, dtypes.int8, dtypes.uint8)
_TRUSTED_ARITHMETIC = (hlo.add, hlo.subtract, hlo.multiply, hlo.abs, hlo.runtime_one)
_MOVEMENTS = (
    hlo.reshape, hlo.transpose, hlo.broadcast_in_dim, hlo.slice, hlo.pad, hlo.concatenate, hlo.sharding_constraint,
)  # fmt: skip
# The library has no version of these, so they end a fusion by themselves.
_NEVER_TAKEN = (
    hlo.select, hlo.compare, hlo.bitcast_convert, hlo.reverse, hlo.dynamic_slice, hlo.dynamic_update_slice, hlo.gather,
    hlo.scatter, hlo.sort, hlo.custom_call, hlo.callback, hlo.while_, hlo.case, hlo.optimization_barrier,
)  # fmt: skip


def fence_reductions(graph: HloGraph, plan: Plan) -> HloGraph:
    reductions = {node for node in graph.nodes_of(hlo.reduce) if _goes_to_library(node)}
    if not reductions:
        return graph
    producers = graph.producers()
    readers = graph.readers()
    fused = _fused_into(graph, reductions, readers)
    totals = {var for reduction in reductions for var in reduction.outputs}
    nodes: list[HloNode] = []
    for node in graph.nodes:
        if node not in fused and totals.isdisjoint(node.inputs):
            nodes.append(node)
            continue
        inputs = list(node.inputs)
        for position, operand in enumerate(inputs):
            producer = producers.get(operand)
            if producer is None:
                continue
            if node in fused:
                needs_barrier = _may_be_taken(producer) and (producer in reductions or producer not in fused)
            else:
                needs_barrier = producer in reductions and _leads_to_library(node, readers)
            if needs_barrier:
                if node in fused and producer.instruction.op is hlo.broadcast_in_dim and _is_trusted(producer):
                    nodes += _own_broadcast(producer)
                else:
                    nodes.append(_barrier(node, operand))
                inputs[position] = nodes[-1].outputs[0]
        nodes.append(node.with_inputs(inputs))
    return graph.with_nodes(nodes)


def _barrier(reader: HloNode, operand: Var) -> HloNode:
    return reader.sibling(hlo.optimization_barrier, [operand], [Var(operand.type)])


def _own_broadcast(shared: HloNode) -> list[HloNode]:
    """A barrier on the broadcast's operand, and a copy of the broadcast for the fusion.

    A barrier stores its operand, so a barrier after the broadcast would store the large tensor.
    """
    barrier = _barrier(shared, shared.inputs[0])
    copy = Node(shared.instruction, barrier.outputs, [Var(shared.outputs[0].type)], shared.source)
    return [barrier, copy]


def _goes_to_library(reduction: HloNode) -> bool:
    operand = reduction.inputs[0].type
    combiner = reduction.instruction.params["combiner"]
    supported = operand.dtype in _LIBRARY_DTYPES and combiner in (hlo.add, hlo.maximum, hlo.minimum)
    return supported and operand.size >= LIBRARY_REDUCES


def _fused_into(graph: HloGraph, reductions: Collection[HloNode], readers: _Readers) -> dict[HloNode, HloNode]:
    """Maps each reduction, and each trusted node that nothing but its fusion reads, to that reduction."""
    fused = {node: node for node in reductions}
    results = set(graph.outputs)
    operands = {var for node in reductions for var in node.inputs}
    for node in reversed(graph.nodes):
        if not operands.isdisjoint(node.outputs) and _is_trusted(node) and node.outputs[0] not in results:
            fusions = {fused.get(reader) for reader in readers[node.outputs[0]]}
            if len(fusions) == 1 and (reduction := fusions.pop()):
                fused[node] = reduction
                operands.update(node.inputs)
    return fused


def _is_trusted(node: HloNode) -> bool:
    """Whether the library may take this node into a fusion.

    XLA surrounds an op on 16-bit floats with casts, so not even a movement of them is trusted.
    """
    op = node.instruction.op
    if op is hlo.convert:
        operand = node.inputs[0].type.dtype
        result = node.outputs[0].type.dtype
        widens = operand in _LIBRARY_DTYPES and result in _WIDE_FLOATS and operand.bits < result.bits
        return widens and _is_large(node)
    if op in _MOVEMENTS or (op in _TRUSTED_ARITHMETIC and _is_large(node)):
        return node.outputs[0].type.dtype in _WIDE_FLOATS
    return False


def _is_large(node: HloNode) -> bool:
    return node.largest_size() >= LIBRARY_REDUCES


def _may_be_taken(node: HloNode) -> bool:
    """Whether the library might fuse this node, or a cast that XLA puts beside it, given the chance."""
    op = node.instruction.op
    if op in _MOVEMENTS or op is hlo.dot_general or op is hlo.convolution:
        return True
    if op is hlo.convert and node.inputs[0].type.dtype not in _LIBRARY_DTYPES:
        return node.outputs[0].type.dtype.narrow
    narrow = any(var.type.dtype.narrow for var in node.outputs)
    return _is_large(node) and (narrow or op not in _NEVER_TAKEN)


def _leads_to_library(node: HloNode, readers: _Readers) -> bool:
    """Whether a fusion that grows through this node would take in more than movements."""
    if node.instruction.op in _MOVEMENTS:
        following = readers[node.outputs[0]]
        return len(set(following)) == 1 and _leads_to_library(following[0], readers)
    return _may_be_taken(node)
