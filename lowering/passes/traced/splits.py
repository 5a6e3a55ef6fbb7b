"""How a program's arguments and results are split over a mesh. XLA's partitioner works out everything between."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lowering.expand import control, sharding
from lowering.ir.graph import Graph, Instruction, Node, Var
from lowering.ir.subgraphs import bind_inputs, carries_of
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.target import Split


def requested_split(instruction: Instruction) -> Split | None:
    """What the op's `device=` asks for, if that is a sharding."""
    return getattr(instruction.params.get("device"), "_split", None)


def constrain_creations(graph: Graph, plan: Plan) -> Graph:
    """Adds a `shard` after each op that makes a tensor with `device=sharding`."""
    return _Constrainer().run(graph)


class _Constrainer(Rewriter):
    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        outputs = self.keep(node, inputs)
        if node.instruction.op is sharding.shard_op or requested_split(node.instruction) is None:
            return outputs
        device = node.instruction.params["device"]
        for var in outputs:
            device.shard_shape(var.type.shape)  # raises unless the split divides the shape
        return [self.insert(node, sharding.shard_op, [var], var.type, device=device, mapped=0) for var in outputs]


class _Ancestor(NamedTuple):
    """The argument or `shard` that a value is an elementwise update of."""

    distance: int  # in nodes
    split: Split | None


def plan_splits(graph: Graph, plan: Plan) -> Graph:
    """Splits each result like the nearest argument or `shard` that it is an elementwise update of.

    Left to XLA, replicated parameters would come back split like their optimizer's moments, and the next step
    would compile again.
    """
    assert plan.partitioning is not None
    arguments = dict(zip(plan.inputs, plan.partitioning.arguments, strict=True))
    inputs = {var: _Ancestor(0, arguments.get(var)) for var in graph.inputs}
    ancestors = _output_ancestors(graph, inputs)
    plan.result_splits = [None if ancestor is None else ancestor.split for ancestor in ancestors]
    if plan.checks:  # every process reads the record
        plan.result_splits[-1] = ()
    return graph


def _output_ancestors(graph: Graph, inputs: Mapping[Var, _Ancestor | None]) -> list[_Ancestor | None]:
    ancestors = dict(inputs)
    for node in graph.nodes:
        ancestors.update(zip(node.outputs, _node_ancestors(node, ancestors)))
    return [ancestors.get(var) for var in graph.outputs]


def _node_ancestors(node: Node, known: Mapping[Var, _Ancestor | None]) -> Sequence[_Ancestor | None]:
    """The ancestors of the node's leading results. Any further results have none."""
    instruction = node.instruction
    if instruction.op is sharding.shard_op:
        split = None if instruction.params["mapped"] else requested_split(instruction)
        return [_Ancestor(0, split)]
    if instruction.is_loop:
        return [known.get(carry.initial) for carry in carries_of(node)]
    if instruction.op is control.switch_op:
        operands = [known.get(var) for var in node.inputs]
        by_branch = [_output_ancestors(branch, bind_inputs(branch, operands)) for branch in instruction.subgraphs]
        return [_nearest(candidates) for candidates in zip(*by_branch)]
    if instruction.op.updates:
        return [_nearest([known.get(node.inputs[0])])]
    if instruction.op.elementwise:
        shape = node.outputs[0].type.shape
        return [_nearest(known.get(var) for var in node.inputs if var.type.shape == shape)]
    return []


def _nearest(candidates: Iterable[_Ancestor | None]) -> _Ancestor | None:
    """The nearest candidate, as seen from one node further on. A tie between different splits is left to XLA."""
    found = [ancestor for ancestor in candidates if ancestor is not None]
    if not found:
        return None
    distance = min(ancestor.distance for ancestor in found)
    splits = {ancestor.split for ancestor in found if ancestor.distance == distance}
    return _Ancestor(distance + 1, splits.pop() if len(splits) == 1 else None)
