"""Splits the body of a `scan` into those of its forward and backward loops."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, cast

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.ir import Graph, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from xtensor._core.op import Call
from xtensor._core.stage import replay
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops import primitives
from xtensor._ops.base import shifted
from xtensor._transforms.forward import or_zeros
from xtensor._transforms.graphs import (
    Flags,
    cast_to,
    chosen,
    computing,
    derived,
    divide,
    fixpoint,
    scattered,
    trace_closed,
)
from xtensor._transforms.split import Form, Forms, packed_types, plain_forms, split

_CHEAPER_THAN_MEMORY = frozenset({"add", "subtract", "multiply", "negative"})


def accumulator(type_: TensorType) -> TensorType:
    return type_.with_element(dtypes.accumulator_of(type_.dtype).strong)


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
            "preferred": dtypes.accumulator_of(step.results[0].dtype),
        }
        call = Call(step.record, params, [x.type for x in operands], step.settings)
        inputs, outputs = [Var(x.type) for x in operands], [Var(call.results[0])]
        return replay(Graph(inputs, [Node(call, inputs, outputs, self.node.source)], outputs), operands)[0]


class BackwardLoop(NamedTuple):
    body: Graph  # it carries the constants' sums
    reached: Flags  # the operands whose cotangents it gives
    products: dict[int, StackedProduct]  # for the constants whose cotangents it leaves out


class SplitLoop:
    """A body's residuals, sorted by where the backward loop finds them. `hoisted` computes those that are the same
    in every step, once. Slices of the operands are sliced again, and plain arithmetic is done again. `forward` stacks
    only the rest."""

    def __init__(self, body: Graph, active: Flags, fixed: int, carried: int) -> None:
        before, carry, after = divide(active, fixed, carried)
        live = fixpoint(carry, lambda flags: split(body, (*before, *flags, *after)).active_outputs[:carried])
        self._parts = parts = split(body, (*before, *live, *after))
        self._groups = fixed, carried
        self._body = body
        self.active_outputs = live + parts.active_outputs[carried:]
        whole = parts.forward
        constants, _, slices = divide(whole.inputs, fixed, carried)
        outputs, computed = divide(whole.outputs, len(body.outputs))
        invariant = set(constants)
        for node in whole.nodes:
            if not node.instruction.effectful and _reads_only(node, invariant):
                invariant.update(node.outputs)
        self._restore = _from_fewest(whole, chosen(whole.inputs, parts.kept_inputs) + computed, invariant)
        saved = self._restore.inputs
        self.kept_slices = parts.kept_inputs[fixed + carried :]
        stacked = [var for var in saved if var not in invariant and var not in slices]
        self._sliced: list[Var] = chosen(slices, self.kept_slices) + stacked
        self.hoisted = computing(whole, [var for var in saved if var in invariant], constants)
        self.forward = Graph(whole.inputs, whole.nodes, outputs + stacked)
        self._backward: dict[tuple[Flags, Forms], BackwardLoop] = {}

    def backward(self, last: Flags, rows: Forms) -> BackwardLoop:
        if (last, rows) not in self._backward:
            self._backward[last, rows] = self._trace_backward(last, rows)
        return self._backward[last, rows]

    def _trace_backward(self, last: Flags, rows: Forms) -> BackwardLoop:
        fixed, carried = self._groups
        types = self._body.input_types

        def one_step(flags: Flags) -> tuple[Graph, Flags]:
            graph, forms = self._parts.backward(plain_forms(flags) + rows, (False,) * len(types))
            return graph, tuple([form is not Form.ABSENT for form in forms])

        live = fixpoint(last, lambda flags: one_step(flags)[1][fixed : fixed + carried])
        graph, found = one_step(live)
        products = self._stacked_products(graph, found, sum(live))
        summed = tuple([found[n] and n not in products for n in range(fixed)])
        sum_types = [accumulator(type_) for type_ in chosen(types, summed)]
        carry_types = chosen(types[fixed:], live)
        unchanging = self.hoisted.outputs

        def step(*values: Value) -> list[Value]:
            invariants, sums, carry, sliced, packed = divide(
                values, len(unchanging), len(sum_types), len(carry_types), len(self._sliced)
            )
            saved = dict(zip([*unchanging, *self._sliced], invariants + sliced))
            residuals = replay(self._restore, [saved[var] for var in self._restore.inputs])
            terms, earlier, slices = divide(scattered(replay(graph, residuals + carry + packed), found), fixed, carried)
            added = [
                primitives.add_op(wrap(total), primitives.cast(wrap(term), total.type.element))._value
                for total, term in zip(sums, filter(None, chosen(terms, summed)))
            ]
            carry = cast_to(map(or_zeros, chosen(earlier, live), carry_types), carry_types)
            return [*added, *carry, *filter(None, slices)]

        inputs = [var.type for var in unchanging] + sum_types + carry_types + [var.type for var in self._sliced]
        inputs += packed_types(rows, self._body.output_types[carried:])
        return BackwardLoop(trace_closed(step, inputs), (*summed, *live, *found[fixed + carried :]), products)

    def _stacked_products(self, graph: Graph, found: Flags, carries: int) -> dict[int, StackedProduct]:
        """`graph` is one step backward, and `found` marks the operands whose cotangents it gives."""
        producers = graph.producers()

        def identity(var: Var | None) -> Hashable:
            """In mixed precision, each use of a cotangent casts it anew."""
            node = producers.get(var) if var else None
            return (*node.inputs, node.outputs[0].type) if node and node.instruction.op == "convert" else var

        residuals, _, packed = divide(graph.inputs, len(self._restore.outputs), carries)
        terms, _, filled = divide(scattered(graph.outputs, found), *self._groups)
        inner = dict(zip(self._restore.outputs, residuals))
        rows = {identity(var): n for n, var in enumerate([*map(inner.get, self._sliced), *packed, *filled])}
        products = {}
        for n, term in enumerate(terms):
            node = producers.get(term) if term else None
            if node and node.instruction.op == "dot" and all(identity(var) in rows for var in node.inputs):
                products[n] = StackedProduct(node, tuple(rows[identity(var)] for var in node.inputs))
        return products


def _reads_only(node: Node, known: Collection[Var]) -> bool:
    return all(isinstance(var, Literal) or var in known for var in node.inputs)


def _from_fewest(forward: Graph, residuals: list[Var], invariant: set[Var]) -> Graph:
    """Computes `residuals` from those of them, and the invariants, that are not plain arithmetic on others."""
    known, nodes = {*residuals, *invariant}, []
    for node in forward.nodes:
        if (
            node.instruction.op in _CHEAPER_THAN_MEMORY
            and node.outputs[0] not in invariant
            and _reads_only(node, known)
        ):
            known.update(node.outputs)
            nodes.append(node)
    nodes = remove_dead_code(Graph([], nodes, residuals)).nodes
    made = {node.outputs[0] for node in nodes}
    read = dict.fromkeys([*residuals, *[var for node in nodes for var in node.inputs if not isinstance(var, Literal)]])
    return Graph([var for var in read if var not in made], nodes, residuals)


@derived
def split_loop(body: Graph, active: Flags, fixed: int, carried: int) -> SplitLoop:
    return SplitLoop(body, active, fixed, carried)
