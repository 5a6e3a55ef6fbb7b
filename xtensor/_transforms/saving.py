"""Whether a reproducible derivative may save memory by computing its residuals again.

`checkpoint` and `scan` recompute residuals in the backward pass. That changes no bit of a first derivative. But a
second one in reverse mode finds two values where the flat program has one, and so rounds their cotangents apart. In
reproducible mode, a derivative that is to be differentiated in reverse therefore saves every residual.

A derivative that is being traced does not know whether it will be. So it is traced both ways, and a marker joins the
two versions of each result. The lowering keeps the first and drops the second as dead code. A tape follows the second.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import cast

from lowering.expand import control
from lowering.ir.graph import Graph, Instruction, Node
from lowering.passes.dead_code import remove_dead_code
from xtensor._core.context import Context, Scope, open_contexts
from xtensor._core.op import Call, Cotangent
from xtensor._core.stage import Stage
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops.primitives import batch_all
from xtensor._ops.tips import Marker
from xtensor._transforms.graphs import derived
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, Tape, Twins, record_as_operand


class Saving(enum.Enum):
    """How many residuals a derivative saves."""

    FEWEST = enum.auto()
    EVERY = enum.auto()
    UNDECIDED = enum.auto()  # it is being traced, so it is recorded both ways


class Decided(Context):
    """Tells the derivatives inside it what to save."""

    __slots__ = ("saving",)

    def __init__(self, saving: Saving) -> None:
        super().__init__("a derivative")
        self.saving = saving

    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        return self.pass_on(call, operands)


def current_saving() -> Saving:
    """Returns what a derivative must save, which depends on the contexts that will see its ops."""
    for context in open_contexts():
        if isinstance(context, Decided):
            return context.saving
        if isinstance(context, Tape):
            return Saving.EVERY
        if isinstance(context, Stage):
            return Saving.UNDECIDED
    return Saving.FEWEST


def _recomputes(instruction: Instruction) -> bool:
    """Whether the instruction is a reproducible loop or `checkpoint`."""
    if instruction.op not in (control.scan_op, control.while_op, control.checkpoint_op):
        return False
    return any(node.instruction.policy.reproducible for node in instruction.subgraphs[-1].walk())


@derived
def has_a_choice(graph: Graph) -> bool:
    """Whether the graph holds a reproducible loop or `checkpoint`."""
    return any(_recomputes(node.instruction) for node in graph.walk())


def _without_effects(call: Call) -> Call:
    if not (call.subgraphs and call.effectful):
        return call
    params = call.params | {"graphs": tuple(map(_graph_without_effects, call.subgraphs))}
    return Call(call.record, params, call.operands, call.settings)


@derived
def _graph_without_effects(graph: Graph) -> Graph:
    nodes = [
        Node(_without_effects(cast(Call, node.instruction)), node.inputs, node.outputs, node.source)
        for node in remove_dead_code(graph, keep_effects=False).nodes
    ]
    return Graph(graph.inputs, nodes, graph.outputs)


class _Versions(Marker):
    """Two ways to compute one value. The lowering takes the first, and a tape the second."""

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, *operands: Tensor) -> Tensor | None:
        first, second = tangents
        return first if first is None or second is None else self(first, second)

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Twins) -> OrderedTapedCall:
        return record_as_operand(1, primals, twins)

    def batch(self, batched: Sequence[bool], value: Tensor, *others: Tensor) -> Tensor:
        return self(*batch_all(batched, [value, *others]))


_versions_op = _Versions(control.marker_op)


def reproducibly() -> Scope:
    """Runs a block in reproducible mode, so that the cotangents of a marker in it are added in order."""
    state = local.state
    return Scope(state.context, state.settings.replace(reproducible=True), state.source)


def _joined(first: Value, second: Value) -> Value:
    with reproducibly():
        return _versions_op.bind([first, second])[0]


def _joined_cotangents(first: Cotangent | None, second: Cotangent | None) -> Cotangent | None:
    if first is None or second is None:
        return first
    return first._replace(value=wrap(_joined(first.value._value, second.value._value)))


def recorded_as_needed(call: Call, record: Callable[[Call, Saving], OrderedTapedCall]) -> OrderedTapedCall:
    """Calls `record` with the saving that the context needs, or with both savings if that is still undecided."""
    if not (_recomputes(call) or any(map(has_a_choice, call.subgraphs))):
        return record(call, Saving.FEWEST)
    saving = current_saving()
    if saving is not Saving.UNDECIDED:
        return record(call, saving)
    with Decided(Saving.FEWEST):
        (results, active, pull_lean), same = record(call, Saving.FEWEST)
    with Decided(Saving.EVERY):
        (flat_results, _, pull_flat), _ = record(_without_effects(call), Saving.EVERY)

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        lean = pull_lean(cotangents, wants_mask)
        flat = pull_flat(cotangents, wants_mask)
        return list(map(_joined_cotangents, lean, flat))

    joined_results = list(map(_joined, results, flat_results))
    return (joined_results, active, pullback), same
