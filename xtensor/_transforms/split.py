"""Splits a graph into a forward part that saves residuals and a backward part that reads them. Every op that
holds a graph gets its reverse derivative from this."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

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
from xtensor._transforms.graphs import Flags, chosen, derived, not_none, runner
from xtensor._transforms.saving import Decided, Saving, current_saving, has_a_choice
from xtensor._transforms.tape import Cotangents, active_outputs, cleared, record


class CotangentForm(enum.Enum):
    """How a cotangent crosses the edge of a graph: as no value, as one value, or as a value and its mask."""

    ABSENT = enum.auto()
    PLAIN = enum.auto()
    MASKED = enum.auto()
    MASKED_AND_CLEARED = enum.auto()


CotangentForms = tuple[CotangentForm, ...]


class BackwardGraph(NamedTuple):
    graph: Graph
    forms: CotangentForms  # of the inputs' cotangents, which the graph returns packed


def _form_of(cotangent: Cotangent | None) -> CotangentForm:
    if cotangent is None:
        return CotangentForm.ABSENT
    if cotangent.mask is None:
        return CotangentForm.PLAIN
    return CotangentForm.MASKED_AND_CLEARED if cotangent.cleared else CotangentForm.MASKED


def forms_of(cotangents: Cotangents) -> CotangentForms:
    return tuple(map(_form_of, cotangents))


def pack(cotangents: Cotangents) -> list[Value]:
    """Returns the cotangents as flat values: each present cotangent, followed by its mask if it has one."""
    packed = []
    for cotangent in not_none(cotangents):
        packed.append(cotangent.value._value)
        if cotangent.mask is not None:
            packed.append(cotangent.mask._value)
    return packed


def _mask_type(type_: TensorType) -> TensorType:
    return type_.with_element(dtypes.bool_.strong)


def packed_types(forms: CotangentForms, types: Sequence[TensorType]) -> list[TensorType]:
    packed = []
    for form, type_ in zip(forms, types, strict=True):
        if form is CotangentForm.PLAIN:
            packed.append(type_)
        elif form is not CotangentForm.ABSENT:
            packed += [type_, _mask_type(type_)]
    return packed


def unpack(forms: CotangentForms, values: Iterable[Value]) -> list[Cotangent | None]:
    """The inverse of `pack`, for cotangents of these forms."""
    tensors = map(wrap, values)
    cotangents: list[Cotangent | None] = []
    for form in forms:
        if form is CotangentForm.ABSENT:
            cotangents.append(None)
        elif form is CotangentForm.PLAIN:
            cotangents.append(Cotangent(next(tensors)))
        else:
            value = next(tensors)
            mask = next(tensors)
            cotangents.append(Cotangent(value, mask, cleared=form is CotangentForm.MASKED_AND_CLEARED))
    return cotangents


def widest(*columns: Sequence[CotangentForm]) -> CotangentForms:
    """Returns the forms that cotangents take where several paths meet. Any mask is kept, and the values are cleared."""

    def meeting(*forms: CotangentForm) -> CotangentForm:
        present = set(forms) - {CotangentForm.ABSENT}
        if not present:
            return CotangentForm.ABSENT
        if present == {CotangentForm.PLAIN}:
            return CotangentForm.PLAIN
        return CotangentForm.MASKED_AND_CLEARED

    return tuple(map(meeting, *columns))


def pack_as(forms: CotangentForms, cotangents: Cotangents, types: Sequence[TensorType]) -> list[Value]:
    """Packs cotangents in `forms` that come from `widest`.

    An absent cotangent becomes zeros. Its mask selects nothing, and the mask of a plain cotangent selects everything.
    """
    packed = []
    for form, cotangent, type_ in zip(forms, cotangents, types, strict=True):
        if form is CotangentForm.ABSENT:
            continue
        value = filled(type_, 0) if cotangent is None else cleared(cotangent)
        packed.append(cast(value, type_.element)._value)
        if form is CotangentForm.MASKED_AND_CLEARED:
            if cotangent is None:
                mask = filled(_mask_type(type_), False)
            elif cotangent.mask is None:
                mask = filled(_mask_type(type_), True)
            else:
                mask = cast(cotangent.mask, dtypes.bool_.strong)
            packed.append(mask._value)
    return packed


class _BackwardStage(Stage):
    """Traces a backward graph. The values of the finished forward stage that it reads become its residuals."""

    __slots__ = ("forward", "residuals")

    def __init__(self, forward: Stage) -> None:
        super().__init__("a derivative")
        self.forward = forward
        self.residuals: dict[Var, Var] = {}  # from a variable of the forward graph to its input in this graph

    def var_of(self, value: Value, name: str) -> Var:
        if type(value) is Staged and value.context is self.forward:
            return self.residuals.setdefault(value.var, Var(value.type))
        return super().var_of(value, name)


class SplitGraph:
    """The forward and backward parts of a graph, for the derivative with respect to its `active` inputs.

    `forward` returns the graph's outputs and then the residuals that it computes. The backward graphs take the inputs
    marked in `kept_inputs`, then the computed residuals, and then the packed cotangents.
    """

    def __init__(self, graph: Graph, active: Flags, saving: Saving) -> None:
        self._output_types = graph.output_types
        self._backward: dict[tuple[CotangentForms, Flags], BackwardGraph] = {}
        with Stage("a derivative") as self._stage:
            inputs = [self._stage.new_input(type_) for type_ in graph.input_types]
            with Decided(saving):
                results, self._recording = record(runner(graph), inputs, active, masks=True)
            whole = embed_captured(*self._stage.finish(results))
        self.active_outputs: Flags = tuple(active_outputs(self._recording))
        # An active output's twin is the last output that is the same value. Any other output is its own twin.
        last = {value: n for n, value in enumerate(self._recording.outputs) if self.active_outputs[n]}
        self.twins = [last.get(value, n) for n, value in enumerate(self._recording.outputs)]
        # With every cotangent present, the backward part reads all the residuals that it ever can.
        all_present = tuple([CotangentForm.PLAIN if on else CotangentForm.ABSENT for on in self.active_outputs])
        no_masks = (False,) * len(active)
        backward, read = self._trace_backward(all_present, no_masks)
        self.kept_inputs: Flags = tuple([var in read for var in whole.inputs])
        given = set(whole.inputs)
        computed = [var for var in read if var not in given]
        self._residuals = chosen(whole.inputs, self.kept_inputs) + computed
        self.forward = remove_dead_code(Graph(whole.inputs, whole.nodes, [*whole.outputs, *computed]))
        self._backward[all_present, no_masks] = self._taking_residuals(backward, read)

    def backward(self, forms: CotangentForms, wants_mask: Flags) -> BackwardGraph:
        """Returns the backward graph for outputs' cotangents of these forms."""
        key = (forms, wants_mask)
        if key not in self._backward:
            backward, read = self._trace_backward(forms, wants_mask)
            self._backward[key] = self._taking_residuals(backward, read)
        return self._backward[key]

    def _trace_backward(self, forms: CotangentForms, wants_mask: Flags) -> tuple[BackwardGraph, dict[Var, Var]]:
        """Returns a backward graph whose inputs lack the residuals, and the residuals that it reads."""
        with _BackwardStage(self._stage) as stage:
            inputs = [stage.new_input(type_) for type_ in packed_types(forms, self._output_types)]
            pulled = self._recording.pull(unpack(forms, inputs))
            leaving = [
                cotangent if cotangent is None or keeps_mask else Cotangent(cleared(cotangent))
                for cotangent, keeps_mask in zip(pulled, wants_mask, strict=True)
            ]
            graph = remove_dead_code(embed_captured(*stage.finish(pack(leaving))))
        used = graph.use_counts()
        read = {outer: inner for outer, inner in stage.residuals.items() if inner in used}
        return BackwardGraph(graph, forms_of(leaving)), read

    def _taking_residuals(self, backward: BackwardGraph, read: dict[Var, Var]) -> BackwardGraph:
        """Puts every residual before the graph's inputs, whether or not this graph reads it."""
        assert read.keys() <= set(self._residuals), "a backward graph reads a value that was not saved"
        graph, forms = backward
        residuals = [read[var] if var in read else Var(var.type) for var in self._residuals]
        return BackwardGraph(Graph([*residuals, *graph.inputs], graph.nodes, graph.outputs), forms)


@derived
def _split(graph: Graph, active: Flags, saving: Saving) -> SplitGraph:
    return SplitGraph(graph, active, saving)


def split(graph: Graph, active: Flags, saving: Saving | None = None) -> SplitGraph:
    """Splits `graph`. `saving` is for the loops and checkpoints inside, and by default is what the context needs."""
    if not has_a_choice(graph):
        saving = Saving.FEWEST
    elif saving is None:
        saving = current_saving()
    return _split(graph, active, saving)
