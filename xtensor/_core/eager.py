"""Eager execution: each op is a one-node graph, lowered and compiled as under `jit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lowering.expand import control
from lowering.ir.graph import Graph, Node, Var
from xtensor._core.placement import placement_on
from xtensor._core.program import build_program
from xtensor._core.values import Buffer, Tracer, Value

if TYPE_CHECKING:
    from xtensor._core.op import Call


def run_eagerly(call: Call, operands: Sequence[Value]) -> Sequence[Value]:
    key = tuple([value.spec for value in operands])
    program = call.programs.get(key)
    if program is not None:
        return program.run(operands)
    for value in operands:
        if isinstance(value, Tracer):
            raise value.escaped(call.op.name)
    if call.record.run_eagerly is not None:
        return call.record.run_eagerly(call, operands)
    device = call.params.get("device")
    if call.record.aliases_operand and operands[0].type.dtype is call.results[0].dtype:
        source = operands[0]
        if isinstance(source, Buffer):
            moved = source.moved(call.op.name, placement_on(device, True)) if device else source
            if moved.type is call.results[0]:
                return [moved]
            spec = moved.spec.placement.spec(call.results[0])
            return [Buffer(spec, moved.live_array(call.op.name), moved.pending)]
    inputs = [Var(value.type) for value in operands]
    outputs = [Var(result) for result in call.results]
    graph = Graph(inputs, [Node(call, inputs, outputs, None)], outputs)
    is_op = call.op is not control.call_op
    program = build_program(call.op.name, graph, operands, call.settings, device, is_op=is_op)
    return call.programs.store(key, program).run(operands)
