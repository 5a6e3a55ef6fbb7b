"""Splits the body of a `scan` into those of its forward and backward loops."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, cast

from lowering.dtypes import TensorType
from lowering.expand import arithmetic, contraction, control, conversion
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from xtensor._core.op import Call
from xtensor._core.stage import replay
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.base import shifted
from xtensor._ops.primitives import add_op
from xtensor._transforms.flat_loop import SavedCarry
from xtensor._transforms.graphs import (
    Flags,
    chosen,
    computing,
    derived,
    divide,
    fixpoint,
    passing_on,
    trace_closed,
    written_out,
)
from xtensor._transforms.saving import Saving
from xtensor._transforms.split import CotangentForm, CotangentForms, pack_as, packed_types, split, unpack, widest

_CHEAPER_THAN_MEMORY = frozenset(
    {arithmetic.add_op, arithmetic.subtract_op, arithmetic.multiply_op, arithmetic.negative_op}
)


class StackedProduct(NamedTuple):
    """A step's share of a weight's gradient, where both factors are rows of stacks that exist in any case. One product
    of the stacks, after the loop, is much faster than a small one in each step."""

    node: Node
    factors: tuple[int, ...]  # among the stacks that the backward loop slices, and then those that it fills

    def over_all_steps(self, stacks: Sequence[Value | None]) -> Value:
        step = cast(Call, self.node.instruction)
        operands = [cast(Value, stacks[n]) for n in self.factors]
        params = {
            "contract": tuple((0, *shifted(axes)) for axes in step.params["contract"]),
            "batch": tuple(map(shifted, step.params["batch"])),
            "preferred": step.results[0].dtype.accumulator,
        }
        call = Call(step.record, params, [x.type for x in operands], step.settings)
        inputs, outputs = [Var(x.type) for x in operands], [Var(call.results[0])]
        return replay(Graph(inputs, [Node(call, inputs, outputs, self.node.source)], outputs), operands)[0]


class BackwardLoop(NamedTuple):
    body: Graph  # it carries the constants' sums
    forms: CotangentForms  # of the operands' cotangents that it gives
    products: dict[int, StackedProduct]  # for the constants whose cotangents it leaves out


class SplitLoop:
    """A body's residuals, sorted by where the backward loop finds them. `hoisted` computes those that are the same
    in every step, once, from the constants and the first carry. Slices of the operands are sliced again, and plain
    arithmetic is done again. `forward` stacks only the rest.

    `in_order`, each step adds its contributions to a constant's sum one at a time, as an unrolled loop would. The
    cotangents of its outputs are then followed by a row for each carry, which that carry's contributions are added to.
    To save `EVERY` residual, it stacks all but the constants and the carries that never change.
    """

    def __init__(self, body: Graph, active: Flags, fixed: int, carried: int, in_order: bool, saving: Saving) -> None:
        count, self._in_order = len(body.outputs), in_order
        if saving is Saving.EVERY:  # A call would give a residual and a result that are one value as two.
            body = written_out(body, (control.call_op, control.checkpoint_op))
        if in_order:
            body = passing_on(body, tuple(range(len(active))), (*range(fixed, fixed + carried), *range(fixed)))
        before, carry, after = divide(active, fixed, carried)
        live = fixpoint(carry, lambda flags: split(body, (*before, *flags, *after), saving).active_outputs[:carried])
        self._parts = parts = split(body, (*before, *live, *after), saving)
        self._groups = fixed, carried
        self._body = body
        self.active_outputs = live + parts.active_outputs[carried:count]
        self.twins = parts.twins[:count]
        self.saved_carries: list[SavedCarry] = []
        self._backward: dict[tuple[CotangentForms, CotangentForms, Flags], BackwardLoop] = {}
        whole = parts.forward
        outputs, computed = divide(whole.outputs, len(body.outputs))
        residuals = chosen(whole.inputs, parts.kept_inputs) + computed
        save = self._save_every if saving is Saving.EVERY else self._save_fewest
        stacked = save(whole, residuals)
        self.forward = Graph(whole.inputs, whole.nodes, outputs[:count] + stacked)

    def _save_fewest(self, whole: Graph, residuals: list[Var]) -> list[Var]:
        """Decides where each residual is found, and gives those to stack."""
        fixed, carried = self._groups
        constants, carry, slices = divide(whole.inputs, fixed, carried)
        invariant = set(constants)
        for node in whole.nodes:
            if not node.instruction.effectful and _reads_only(node, invariant):
                invariant.update(node.outputs)
        self._restore = _from_fewest(whole, residuals, invariant)
        saved = self._restore.inputs
        self.kept_slices = self._parts.kept_inputs[fixed + carried :]
        stacked = [var for var in saved if var not in invariant and var not in slices]
        self._sliced: list[Var] = chosen(slices, self.kept_slices) + stacked
        self.hoisted = computing(whole, [var for var in saved if var in invariant], constants + carry)
        return stacked

    def _save_every(self, whole: Graph, residuals: list[Var]) -> list[Var]:
        constants, befores, slices = divide(whole.inputs, *self._groups)
        afters = whole.outputs[: len(befores)]
        invariant = {*constants, *[before for before, after in zip(befores, afters) if before is after]}
        stacked = [var for var in residuals if var not in invariant]
        made = whole.producers()
        for position, (before, after) in enumerate(zip(befores, afters)):
            is_its_own = after in made and afters.count(after) == 1
            if self.active_outputs[position] and is_its_own and (before in stacked or after in stacked):
                stacked += [var for var in (before, after) if var not in stacked]
                self.saved_carries.append(SavedCarry(position, stacked.index(before), stacked.index(after)))
        self._restore = Graph(residuals, [], residuals)
        self.kept_slices = (False,) * len(slices)
        self._sliced = stacked
        self.hoisted = Graph(constants + befores, [], [var for var in residuals if var in invariant])
        return stacked

    def sum_type(self, constant: TensorType) -> TensorType:
        return constant if self._in_order else constant.with_element(constant.dtype.accumulator.strong)

    def backward(self, last: CotangentForms, rows: CotangentForms, wants_mask: Flags) -> BackwardLoop:
        """`last` has the forms that the constants' sums start from, and then those of the last carry."""
        key = last, rows, wants_mask
        if key not in self._backward:
            self._backward[key] = self._trace_backward(*key)
        return self._backward[key]

    def _trace_backward(self, last: CotangentForms, rows: CotangentForms, wants_mask: Flags) -> BackwardLoop:
        fixed, carried = self._groups
        types = self._body.input_types
        wants_mask = (*wants_mask[:fixed], *[True] * carried, *wants_mask[fixed + carried :])
        start = widest(last)
        while True:
            summed, live = start[:fixed], start[fixed:]
            graph, found = self._parts.backward(live + rows + summed * self._in_order, wants_mask)
            if (grown := widest(start, found[: fixed + carried])) == start:
                break
            start = grown
        carry_types, filled_forms = types[fixed : fixed + carried], widest(found[fixed + carried :])
        products = {} if self._in_order else self._stacked_products(graph, found, len(packed_types(live, carry_types)))
        summed = tuple([CotangentForm.ABSENT if n in products else form for n, form in enumerate(summed)])
        sum_types = list(map(self.sum_type, types[:fixed]))
        unchanging = self.hoisted.outputs
        groups = [
            [var.type for var in unchanging],
            packed_types(summed, sum_types),
            packed_types(live, carry_types),
            [var.type for var in self._sliced],
        ]

        def step(*values: Value) -> list[Value]:
            invariants, sums, carry, sliced, packed = divide(values, *map(len, groups))
            saved = dict(zip([*unchanging, *self._sliced], invariants + sliced))
            residuals = replay(self._restore, [saved[var] for var in self._restore.inputs])
            given = residuals + carry + packed + sums * self._in_order
            terms, earlier, slices = divide(unpack(found, replay(graph, given)), fixed, carried)
            added = pack_as(summed, terms, sum_types)
            added = added if self._in_order else list(map(_added, sums, added))
            return [
                *added,
                *pack_as(live, earlier, carry_types),
                *pack_as(filled_forms, slices, types[fixed + carried :]),
            ]

        inputs = [type_ for group in groups for type_ in group] + packed_types(
            rows, self._body.output_types[carried:][: len(rows)]
        )
        return BackwardLoop(trace_closed(step, inputs), summed + live + filled_forms, products)

    def _stacked_products(self, graph: Graph, found: CotangentForms, carries: int) -> dict[int, StackedProduct]:
        """`graph` is one step backward, and gives the operands' cotangents in the forms `found`."""
        producers = graph.producers()

        def identity(var: Var | None) -> Hashable:
            """In mixed precision, each use of a cotangent casts it anew."""
            node = producers.get(var) if var else None
            if node and node.instruction.op is conversion.convert_op:
                return *node.inputs, node.outputs[0].type
            return var

        residuals, _, packed = divide(graph.inputs, len(self._restore.outputs), carries)
        outputs = iter(graph.outputs)
        parts = [
            [next(outputs) for _ in packed_types((form,), [var.type])] for form, var in zip(found, self._body.inputs)
        ]
        given = [
            None if form in (CotangentForm.ABSENT, CotangentForm.MASKED) else part[0]
            for form, part in zip(found, parts)
        ]
        terms, _, filled = divide(given, *self._groups)
        inner = dict(zip(self._restore.outputs, residuals))
        rows = {identity(var): n for n, var in enumerate([*map(inner.get, self._sliced), *packed, *filled])}
        products = {}
        for n, term in enumerate(terms):
            node = producers.get(term) if term else None
            if node and node.instruction.op is contraction.dot_op and all(identity(var) in rows for var in node.inputs):
                products[n] = StackedProduct(node, tuple(rows[identity(var)] for var in node.inputs))
        return products


def _added(total: Value, term: Value) -> Value:
    """Of two cotangents, or of their masks."""
    return (wrap(total) | wrap(term) if total.type.dtype.kind == "b" else add_op(wrap(total), wrap(term)))._value


def _reads_only(node: Node, known: Collection[Var]) -> bool:
    return all(isinstance(var, Literal) or var in known for var in node.inputs)


def _from_fewest(forward: Graph, residuals: list[Var], invariant: set[Var]) -> Graph:
    """Computes `residuals` from those of them, and the invariants, that are not plain arithmetic on others."""
    known, nodes = {*residuals, *invariant}, []
    for node in forward.nodes:
        is_cheap = node.instruction.op in _CHEAPER_THAN_MEMORY
        if is_cheap and node.outputs[0] not in invariant and _reads_only(node, known):
            known.update(node.outputs)
            nodes.append(node)
    nodes = remove_dead_code(Graph([], nodes, residuals)).nodes
    made = {node.outputs[0] for node in nodes}
    read = dict.fromkeys([*residuals, *[var for node in nodes for var in node.inputs if not isinstance(var, Literal)]])
    return Graph([var for var in read if var not in made], nodes, residuals)


@derived
def split_loop(body: Graph, active: Flags, fixed: int, carried: int, in_order: bool, saving: Saving) -> SplitLoop:
    return SplitLoop(body, active, fixed, carried, in_order, saving)
