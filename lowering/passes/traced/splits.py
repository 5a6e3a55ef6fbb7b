"""How a program's arguments and results are split over a mesh. XLA's partitioner works out everything between."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowering.expand import control, sharding
from lowering.ir.graph import Graph, Instruction, Node, Var
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.target import Split


def requested_split(instruction: Instruction) -> Split | None:
    """What the op's `device=` asks for, if that is a sharding."""
    return getattr(instruction.params.get("device"), "_split", None)


def constrain_creations(graph: Graph, plan: Plan) -> Graph:
    """Follows each op that makes a tensor with `device=sharding` by a `shard`."""
    return _Constrainer().run(graph)


class _Constrainer(Rewriter):
    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        outputs = self.keep(node, inputs)
        if node.instruction.op is sharding.shard_op or requested_split(node.instruction) is None:
            return outputs
        device = node.instruction.params["device"]
        for var in outputs:
            device.shard_shape(var.type.shape)  # raises unless it divides
        return [self.insert(node, sharding.shard_op, [var], var.type, device=device, mapped=0) for var in outputs]


class _Ancestor(NamedTuple):
    distance: int
    split: Split | None


def plan_splits(graph: Graph, plan: Plan) -> Graph:
    """Splits each result like the nearest argument or `shard` that it is an elementwise update of.

    Left to XLA, replicated parameters would come back split like their optimizer's moments, and the next step
    would compile again.
    """
    assert plan.partitioning is not None
    arguments = dict(zip(plan.inputs, plan.partitioning.arguments, strict=True))
    ancestors = _output_ancestors(graph, [_Ancestor(0, arguments.get(var)) for var in graph.inputs])
    plan.result_splits = [ancestor and ancestor.split for ancestor in ancestors]
    if plan.checks:  # every process reads the record
        plan.result_splits[-1] = ()
    return graph


def _output_ancestors(graph: Graph, inputs: Sequence[_Ancestor | None]) -> list[_Ancestor | None]:
    ancestors = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        ancestors.update(zip(node.outputs, _node_ancestors(node, [ancestors.get(var) for var in node.inputs])))
    return [ancestors.get(var) for var in graph.outputs]


def _node_ancestors(node: Node, inputs: list[_Ancestor | None]) -> Sequence[_Ancestor | None]:
    instruction = node.instruction
    if instruction.op is sharding.shard_op:
        return [_Ancestor(0, None if instruction.params["mapped"] else requested_split(instruction))]
    if instruction.op in (control.scan_op, control.while_op):
        constants, carried = instruction.groups[:2]
        return inputs[constants : constants + carried]
    if instruction.op is control.switch_op:
        return [_nearest(column) for column in zip(*[_output_ancestors(g, inputs[1:]) for g in instruction.subgraphs])]
    if instruction.op.updates:
        return [_nearest(inputs[:1])]
    if instruction.op.elementwise:
        shape = node.outputs[0].type.shape
        return [_nearest(ancestor for var, ancestor in zip(node.inputs, inputs) if var.type.shape == shape)]
    return []


def _nearest(candidates: Iterable[_Ancestor | None]) -> _Ancestor | None:
    """A tie between different splits is left to XLA."""
    found = [ancestor for ancestor in candidates if ancestor is not None]
    if not found:
        return None
    distance = min(ancestor.distance for ancestor in found)
    splits = {ancestor.split for ancestor in found if ancestor.distance == distance}
    return _Ancestor(distance + 1, splits.pop() if len(splits) == 1 else None)
