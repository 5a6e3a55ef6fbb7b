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
from xtensor._transforms.split import (
    CotangentForm,
    CotangentForms,
    SplitGraph,
    pack_as,
    packed_types,
    split,
    unpack,
    widest,
)

_CHEAPER_THAN_MEMORY = frozenset(
    {arithmetic.add_op, arithmetic.subtract_op, arithmetic.multiply_op, arithmetic.negative_op}
)


class StackedProduct(NamedTuple):
    """A step's share of a weight's gradient, where both factors are rows of stacks that exist in any case. One product
    of the stacks, after the loop, is much faster than a small one in each step."""

    node: Node
    factors: tuple[int, ...]  # positions among the stacks that the backward loop slices, and then those that it fills

    def over_all_steps(self, stacks: Sequence[Value | None]) -> Value:
        step = cast(Call, self.node.instruction)
        operands = [cast(Value, stacks[n]) for n in self.factors]
        params = {
            "contract": tuple((0, *shifted(axes)) for axes in step.params["contract"]),
            "batch": tuple(map(shifted, step.params["batch"])),
            "preferred": step.results[0].dtype.accumulator,
        }
        call = Call(step.record, params, [x.type for x in operands], step.settings)
        inputs = [Var(x.type) for x in operands]
        outputs = [Var(call.results[0])]
        graph = Graph(inputs, [Node(call, inputs, outputs, self.node.source)], outputs)
        return replay(graph, operands)[0]


class BackwardLoop(NamedTuple):
    body: Graph  # it carries the constants' sums
    forms: CotangentForms  # of the operands' cotangents that it gives
    products: dict[int, StackedProduct]  # for the constants whose cotangents it leaves out


class SplitLoop:
    """The bodies of the forward and backward loops, and where the backward loop finds each residual.

    `hoisted` computes the residuals that are the same in every step, once, from the constants and the first carry.
    Slices of the operands are sliced again, and plain arithmetic is done again. `forward` stacks only the rest. With
    `Saving.EVERY`, it stacks every residual but the constants and the carries that never change.

    With `in_order`, each backward step adds its contributions to a constant's sum one at a time, as an unrolled loop
    would. The step then also takes, after its outputs' cotangents, a row for each carry, to which it adds that carry's
    contributions.
    """

    def __init__(self, body: Graph, active: Flags, fixed: int, carried: int, in_order: bool, saving: Saving) -> None:
        count = len(body.outputs)
        if saving is Saving.EVERY:  # A call would give a residual and a result that are one value as two.
            body = written_out(body, (control.call_op, control.checkpoint_op))
        if in_order:
            own_twins = tuple(range(len(active)))
            carry_then_constants = (*range(fixed, fixed + carried), *range(fixed))
            body = passing_on(body, own_twins, carry_then_constants)
        of_constants, of_carry, of_xs = divide(active, fixed, carried)

        def split_for(of_carry: Flags) -> SplitGraph:
            return split(body, (*of_constants, *of_carry, *of_xs), saving)

        live = fixpoint(of_carry, lambda flags: split_for(flags).active_outputs[:carried])
        parts = split_for(live)
        self._parts = parts
        self._in_order = in_order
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
        """Decides where the backward loop finds each residual, and returns the residuals to stack."""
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
        """Like `_save_fewest`, but computes nothing again. It stacks a saved carry both before and after a step."""
        constants, befores, slices = divide(whole.inputs, *self._groups)
        afters = whole.outputs[: len(befores)]
        unchanged = [before for before, after in zip(befores, afters) if before is after]
        invariant = {*constants, *unchanged}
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
        """Returns the type in which the backward loop sums the cotangents of a constant."""
        if self._in_order:
            return constant
        return constant.with_element(constant.dtype.accumulator.strong)

    def backward(self, last: CotangentForms, rows: CotangentForms, wants_mask: Flags) -> BackwardLoop:
        """Returns the backward loop for cotangents of these forms.

        `last` has the forms that the constants' sums start from, and then the last carry's. `rows` has the stacks'.
        """
        key = last, rows, wants_mask
        if key not in self._backward:
            self._backward[key] = self._trace_backward(*key)
        return self._backward[key]

    def _trace_backward(self, last: CotangentForms, rows: CotangentForms, wants_mask: Flags) -> BackwardLoop:
        fixed, carried = self._groups
        constant_types, carry_types, slice_types = divide(self._body.input_types, fixed, carried)
        of_constants, _, of_slices = divide(wants_mask, fixed, carried)
        wants_mask = tuple(of_constants + [True] * carried + of_slices)
        # The backward loop carries the sums and the carry's cotangents, so their forms must hold still across a step.
        start = widest(last)
        while True:
            sum_forms = start[:fixed]
            carry_forms = start[fixed:]
            arriving = carry_forms + rows
            if self._in_order:
                arriving += sum_forms
            graph, leaving = self._parts.backward(arriving, wants_mask)
            grown = widest(start, leaving[: fixed + carried])
            if grown == start:
                break
            start = grown
        slice_forms = widest(leaving[fixed + carried :])
        packed_carry = packed_types(carry_forms, carry_types)
        products = {} if self._in_order else self._stacked_products(graph, leaving, len(packed_carry))
        sum_forms = tuple([CotangentForm.ABSENT if n in products else form for n, form in enumerate(sum_forms)])
        sum_types = list(map(self.sum_type, constant_types))
        groups = [
            self.hoisted.output_types,
            packed_types(sum_forms, sum_types),
            packed_carry,
            [var.type for var in self._sliced],
        ]

        def step(*values: Value) -> list[Value]:
            invariants, sums, carry, sliced, of_rows = divide(values, *map(len, groups))
            saved = dict(zip([*self.hoisted.outputs, *self._sliced], invariants + sliced))
            residuals = replay(self._restore, [saved[var] for var in self._restore.inputs])
            given = residuals + carry + of_rows
            if self._in_order:
                given += sums
            terms, earlier, slices = divide(unpack(leaving, replay(graph, given)), fixed, carried)
            next_sums = pack_as(sum_forms, terms, sum_types)
            if not self._in_order:  # In order, the graph has added its terms to the sums itself.
                next_sums = list(map(_added, sums, next_sums))
            next_carry = pack_as(carry_forms, earlier, carry_types)
            return next_sums + next_carry + pack_as(slice_forms, slices, slice_types)

        row_types = self._body.output_types[carried : carried + len(rows)]
        inputs = [type_ for group in groups for type_ in group] + packed_types(rows, row_types)
        return BackwardLoop(trace_closed(step, inputs), sum_forms + carry_forms + slice_forms, products)

    def _stacked_products(self, graph: Graph, forms: CotangentForms, carries: int) -> dict[int, StackedProduct]:
        """Finds the constants whose cotangent in each step is a product of two rows of stacks.

        `graph` is one step backward. It takes `carries` packed values for the carry's cotangents, and returns the
        operands' cotangents in `forms`.
        """
        producers = graph.producers()

        def identity(var: Var | None) -> Hashable:
            """Equal casts of one value count as one, since in mixed precision each use of a cotangent casts it anew."""
            node = None if var is None else producers.get(var)
            if node is not None and node.instruction.op is conversion.convert_op:
                return *node.inputs, node.outputs[0].type
            return var

        # Each operand's cotangent, unless it is absent or still needs its mask.
        cotangents: list[Var | None] = []
        position = 0
        for form, operand in zip(forms, self._body.inputs):
            is_usable = form in (CotangentForm.PLAIN, CotangentForm.MASKED_AND_CLEARED)
            cotangents.append(graph.outputs[position] if is_usable else None)
            position += len(packed_types((form,), [operand.type]))
        terms, _, of_slices = divide(cotangents, *self._groups)

        residuals, _, of_rows = divide(graph.inputs, len(self._restore.outputs), carries)
        inner = dict(zip(self._restore.outputs, residuals))
        sliced = [inner.get(var) for var in self._sliced]
        rows = {identity(var): n for n, var in enumerate([*sliced, *of_rows, *of_slices])}
        products = {}
        for n, term in enumerate(terms):
            node = None if term is None else producers.get(term)
            if node is None or node.instruction.op is not contraction.dot_op:
                continue
            factors = [identity(var) for var in node.inputs]
            if all(factor in rows for factor in factors):
                products[n] = StackedProduct(node, tuple([rows[factor] for factor in factors]))
        return products


def _added(total: Value, term: Value) -> Value:
    """Adds two cotangents, or joins two masks."""
    if total.type.dtype.kind == "b":
        return (wrap(total) | wrap(term))._value
    return add_op(wrap(total), wrap(term))._value


def _reads_only(node: Node, known: Collection[Var]) -> bool:
    return all(isinstance(var, Literal) or var in known for var in node.inputs)


def _from_fewest(forward: Graph, residuals: list[Var], invariant: set[Var]) -> Graph:
    """Returns a graph that computes `residuals` from as few saved values as plain arithmetic allows.

    Its inputs are invariants, and the residuals that are not plain arithmetic on invariants and other residuals.
    """
    known = {*residuals, *invariant}
    nodes = []
    for node in forward.nodes:
        is_cheap = node.instruction.op in _CHEAPER_THAN_MEMORY
        if is_cheap and node.outputs[0] not in invariant and _reads_only(node, known):
            known.update(node.outputs)
            nodes.append(node)
    nodes = remove_dead_code(Graph([], nodes, residuals)).nodes
    made = {node.outputs[0] for node in nodes}
    read = list(residuals)
    for node in nodes:
        read += [var for var in node.inputs if not isinstance(var, Literal)]
    inputs = [var for var in dict.fromkeys(read) if var not in made]
    return Graph(inputs, nodes, residuals)


@derived
def split_loop(body: Graph, active: Flags, fixed: int, carried: int, in_order: bool, saving: Saving) -> SplitLoop:
    return SplitLoop(body, active, fixed, carried, in_order, saving)
