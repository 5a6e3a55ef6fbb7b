"""How a program's arguments and results are split over a mesh. XLA's partitioner works out everything between."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lowering.ir.graph import Graph, Instruction, Node, Var
from lowering.passes.rewriter import Rewriter

MeshShape = tuple[tuple[str, int], ...]
# For each leading dimension of a tensor, the mesh axes that divide it, the major one first. () is replicated.
Split = tuple[tuple[str, ...], ...]

# Besides elementwise ops, these give an updated first operand.
_UPDATING_OPS = frozenset({"convert", "scatter", "dynamic_update_slice"})


class Partitioning(NamedTuple):
    """None marks an argument that is not on the mesh, and arrives replicated, or a result that XLA may split
    as it likes."""

    mesh: MeshShape
    arguments: tuple[Split | None, ...]
    results: tuple[Split | None, ...] = ()


def requested_split(instruction: Instruction) -> Split | None:
    """What the op's `device=` asks for, if that is a sharding."""
    return getattr(instruction.params.get("device"), "_split", None)


def constrain_creations(graph: Graph) -> Graph:
    """Follows each op that makes a tensor with `device=sharding` by a `shard`."""
    return _Constrainer().run(graph)


class _Constrainer(Rewriter):
    def rewrite(self, node: Node, inputs: Sequence[Var]) -> Sequence[Var]:
        outputs = self.keep(node, inputs)
        if node.instruction.op == "shard" or requested_split(node.instruction) is None:
            return outputs
        device = node.instruction.params["device"]
        for var in outputs:
            device.shard_shape(var.type.shape)  # raises unless it divides
        return [self.insert(node, "shard", [var], var.type, device=device, mapped=0) for var in outputs]


class _Origin(NamedTuple):
    distance: int
    split: Split | None


def inherited_splits(graph: Graph, arguments: Mapping[Var, Split | None]) -> list[Split | None]:
    """Splits each result like the nearest argument or `shard` that it is an elementwise update of.

    Left to XLA, replicated parameters would come back split like their optimizer's moments, and the next step
    would compile again.
    """
    origins = _output_origins(graph, [_Origin(0, arguments.get(var)) for var in graph.inputs])
    return [origin and origin.split for origin in origins]


def _output_origins(graph: Graph, inputs: Sequence[_Origin | None]) -> list[_Origin | None]:
    origins = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        origins.update(zip(node.outputs, _node_origins(node, [origins.get(var) for var in node.inputs])))
    return [origins.get(var) for var in graph.outputs]


def _node_origins(node: Node, inputs: list[_Origin | None]) -> Sequence[_Origin | None]:
    instruction = node.instruction
    if instruction.op == "shard":
        return [_Origin(0, None if instruction.params["mapped"] else requested_split(instruction))]
    if instruction.op in ("scan", "while"):
        constants, carried = instruction.params["groups"][:2]
        return inputs[constants : constants + carried]
    if instruction.op == "switch":
        return [_nearest(column) for column in zip(*[_output_origins(g, inputs[1:]) for g in instruction.subgraphs])]
    if instruction.op in _UPDATING_OPS:
        return [_nearest(inputs[:1])]
    if instruction.elementwise:
        shape = node.outputs[0].type.shape
        return [_nearest(origin for var, origin in zip(node.inputs, inputs) if var.type.shape == shape)]
    return []


def _nearest(candidates: Iterable[_Origin | None]) -> _Origin | None:
    """A tie between different splits is left to XLA."""
    found = [origin for origin in candidates if origin is not None]
    if not found:
        return None
    distance = min(origin.distance for origin in found)
    splits = {origin.split for origin in found if origin.distance == distance}
    return _Origin(distance + 1, splits.pop() if len(splits) == 1 else None)
