"""Splits a graph into a forward part that saves residuals and a backward part that reads them. Every op that
holds a graph gets its reverse derivative from this."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.ir.graph import Graph, Var
from lowering.passes.dead_code import remove_dead_code
from xtensor._core.op import Cotangent
from xtensor._core.stage import Stage, Staged
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.constants import embed_captured
from xtensor._ops.primitives import cast, filled
from xtensor._transforms.graphs import Flags, chosen, derived, runner
from xtensor._transforms.saving import Decided, Saving, current_saving, has_a_choice
from xtensor._transforms.tape import Cotangents, active_outputs, cleared, record


class CotangentForm(enum.Enum):
    """How a cotangent crosses the edge of a graph: as no value, one, or one and a mask."""

    ABSENT = enum.auto()
    PLAIN = enum.auto()
    MASKED = enum.auto()
    MASKED_AND_CLEARED = enum.auto()


CotangentForms = tuple[CotangentForm, ...]


def forms_of(cotangents: Cotangents) -> CotangentForms:
    def form(cotangent: Cotangent | None) -> CotangentForm:
        if cotangent is None or cotangent.mask is None:
            return CotangentForm.ABSENT if cotangent is None else CotangentForm.PLAIN
        return CotangentForm.MASKED_AND_CLEARED if cotangent.cleared else CotangentForm.MASKED

    return tuple(map(form, cotangents))


def pack(cotangents: Cotangents) -> list[Value]:
    return [x._value for c in cotangents if c is not None for x in (c.value, c.mask) if x is not None]


def packed_types(forms: CotangentForms, types: Sequence[TensorType]) -> list[TensorType]:
    packed = []
    for form, type_ in zip(forms, types, strict=True):
        if form is not CotangentForm.ABSENT:
            packed += [type_] if form is CotangentForm.PLAIN else [type_, type_.with_element(dtypes.bool_.strong)]
    return packed


def unpack(forms: CotangentForms, values: Iterable[Value]) -> list[Cotangent | None]:
    def take(form: CotangentForm, rest: Iterator[Value]) -> Cotangent:
        value = wrap(next(rest))
        return (
            Cotangent(value)
            if form is CotangentForm.PLAIN
            else Cotangent(value, wrap(next(rest)), form is not CotangentForm.MASKED)
        )

    rest = iter(values)
    return [None if form is CotangentForm.ABSENT else take(form, rest) for form in forms]


def widest(*columns: Sequence[CotangentForm]) -> CotangentForms:
    """The forms that cotangents take where several paths meet. Any mask is kept, and the values are cleared."""

    def meeting(*forms: CotangentForm) -> CotangentForm:
        present = set(forms) - {CotangentForm.ABSENT}
        return (
            CotangentForm.ABSENT
            if not present
            else CotangentForm.PLAIN
            if present == {CotangentForm.PLAIN}
            else CotangentForm.MASKED_AND_CLEARED
        )

    return tuple(map(meeting, *columns))


def pack_as(forms: CotangentForms, cotangents: Cotangents, types: Sequence[TensorType]) -> list[Value]:
    """For forms from `widest`. An absent cotangent is zeros that nothing selected."""
    packed = []
    for form, cotangent, type_ in zip(forms, cotangents, types, strict=True):
        if form is not CotangentForm.ABSENT:
            packed.append(cast(filled(type_, 0) if cotangent is None else cleared(cotangent), type_.element)._value)
        if form is CotangentForm.MASKED_AND_CLEARED:
            mask = cotangent and cotangent.mask
            everywhere = type_.with_element(dtypes.bool_.strong)
            packed.append(
                (filled(everywhere, cotangent is not None) if mask is None else cast(mask, everywhere.element))._value
            )
    return packed


class _BackwardStage(Stage):
    """Reads the values of the finished forward stage, which become its residuals."""

    __slots__ = ("forward", "residuals")

    def __init__(self, forward: Stage) -> None:
        super().__init__("a derivative")
        self.forward = forward
        self.residuals: dict[Var, Var] = {}

    def var_of(self, value: Value, name: str) -> Var:
        if type(value) is Staged and value.context is self.forward:
            return self.residuals.setdefault(value.var, Var(value.type))
        return super().var_of(value, name)


class SplitGraph:
    """`forward` gives the graph's outputs and then the residuals that it computes. The backward graphs take the
    inputs marked in `kept_inputs`, then those residuals, then the packed cotangents."""

    def __init__(self, graph: Graph, active: Flags, saving: Saving) -> None:
        self._output_types = graph.output_types
        self._backward: dict[tuple[CotangentForms, Flags], tuple[Graph, CotangentForms]] = {}
        with Stage("a derivative") as self._stage:
            inputs = [self._stage.new_input(type_) for type_ in graph.input_types]
            with Decided(saving):
                results, self._recording = record(runner(graph), inputs, active, masks=True)
            whole = embed_captured(*self._stage.finish(results))
        self.active_outputs: Flags = tuple(active_outputs(self._recording))
        # For each output, the last that is the same active value.
        last = {value: n for n, value in enumerate(self._recording.outputs) if self.active_outputs[n]}
        self.twins = [last.get(value, n) for n, value in enumerate(self._recording.outputs)]
        # With every cotangent present, the backward part reads all that it ever can.
        key = (
            tuple([CotangentForm.PLAIN if on else CotangentForm.ABSENT for on in self.active_outputs]),
            (False,) * len(active),
        )
        backward, read, forms = self._trace_backward(*key)
        self.kept_inputs: Flags = tuple([var in read for var in whole.inputs])
        given = set(whole.inputs)
        computed = [var for var in read if var not in given]
        self._residuals = chosen(whole.inputs, self.kept_inputs) + computed
        self.forward = remove_dead_code(Graph(whole.inputs, whole.nodes, [*whole.outputs, *computed]))
        self._backward[key] = self._taking_residuals(backward, read), forms

    def backward(self, forms: CotangentForms, wants_mask: Flags) -> tuple[Graph, CotangentForms]:
        """The graph for cotangents of these forms, and the forms of the inputs' cotangents that it gives."""
        key = forms, wants_mask
        if key not in self._backward:
            backward, read, outgoing = self._trace_backward(*key)
            self._backward[key] = self._taking_residuals(backward, read), outgoing
        return self._backward[key]

    def _trace_backward(self, forms: CotangentForms, wants_mask: Flags) -> tuple[Graph, dict[Var, Var], CotangentForms]:
        with _BackwardStage(self._stage) as stage:
            arriving = unpack(forms, [stage.new_input(t) for t in packed_types(forms, self._output_types)])
            leaving = [
                c if c is None or keep else Cotangent(cleared(c))
                for c, keep in zip(self._recording.pull(arriving), wants_mask, strict=True)
            ]
            graph = remove_dead_code(embed_captured(*stage.finish(pack(leaving))))
        used = {var for node in graph.nodes for var in node.inputs}.union(graph.outputs)
        return graph, {outer: inner for outer, inner in stage.residuals.items() if inner in used}, forms_of(leaving)

    def _taking_residuals(self, graph: Graph, read: dict[Var, Var]) -> Graph:
        assert read.keys() <= set(self._residuals), "a backward graph reads a value that was not saved"
        residuals = [read.get(var) or Var(var.type) for var in self._residuals]
        return Graph([*residuals, *graph.inputs], graph.nodes, graph.outputs)


@derived
def _split(graph: Graph, active: Flags, saving: Saving) -> SplitGraph:
    return SplitGraph(graph, active, saving)


def split(graph: Graph, active: Flags, saving: Saving | None = None) -> SplitGraph:
    """`saving` is for the loops and checkpoints inside. By default it is what the current context needs."""
    if not has_a_choice(graph):
        return _split(graph, active, Saving.FEWEST)
    return _split(graph, active, saving or current_saving())
