"""`scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph
from lowering.ir.promotion import Promotion
from xtensor._core.op import Call, Cotangent, Typing
from xtensor._core.stage import replay
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.base import to_shape
from xtensor._ops.primitives import filled, with_axis_moved
from xtensor._ops.shapes import concat
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.batch import BatchedCall, batch_size, row_type, stack_if, stacked_type
from xtensor._transforms.calls import GraphOp
from xtensor._transforms.carries import next_carry, trace_body
from xtensor._transforms.flat import call_user, flatten_values, leaf_path, require_callable, to_arguments, to_tree
from xtensor._transforms.flat_loop import run_carrying
from xtensor._transforms.forward import PushedCall, Tangents
from xtensor._transforms.graphs import (
    Flags,
    chosen,
    chosen_tangents,
    divide,
    fixpoint,
    present,
    scattered,
    with_batch,
    with_tangents,
)
from xtensor._transforms.saving import Saving, recorded_as_needed
from xtensor._transforms.split import forms_of, pack, pack_as, unpack, widest
from xtensor._transforms.split_loop import SplitLoop, split_loop
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall, Twins, sum_if_present
from xtensor.errors import ArgumentError, ShapeError

_Item = TypeVar("_Item")


def interleaved(items: Sequence[_Item], flags: Sequence[bool], *counts: int) -> list[list[_Item]]:
    """Divides primals into groups of these `counts` and a rest, and follows each group with its own tangents.

    `items` are all the primals, and then the tangents of the primals that are marked in `flags`.
    """
    primals, tangents = divide(items, len(flags))
    tangent_counts = [sum(group) for group in divide(flags, *counts)[:-1]]
    primal_groups = divide(primals, *counts)
    tangent_groups = divide(tangents, *tangent_counts)
    return [group + of_group for group, of_group in zip(primal_groups, tangent_groups)]


def joined(groups: Sequence[Sequence[_Item]]) -> list[_Item]:
    return [item for group in groups for item in group]


class _Scan(GraphOp):
    """Its operands are constants, the carry and the stacks to slice, as many of each as `groups` says. Its
    results are the last carry and the stacked outputs."""

    carries_mask = True

    def infer(self, promotion: Promotion, *operands: TensorType, graphs: Sequence[Graph], **params: Any) -> Typing:
        carry, rows = divide(graphs[0].output_types, params["groups"][1])
        return Typing(carry + [stacked_type(row, params["length"]) for row in rows])

    def run(self, body: Graph, groups: Sequence[Sequence[Value]], length: int, reverse: bool) -> Sequence[Value]:
        sizes = tuple(map(len, groups))
        return self.bind(joined(groups), graphs=(body,), groups=sizes, length=length, reverse=reverse)

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        (body,) = call.subgraphs
        fixed, carried, _ = call.groups
        of_constants, of_carry, of_xs = divide(present(tangents), fixed, carried)

        def after_one_step(flags: Flags) -> Flags:
            return with_tangents(body, (*of_constants, *flags, *of_xs)).outputs[:carried]

        live = fixpoint(of_carry, after_one_step)
        given = (*of_constants, *live, *of_xs)
        forced = live + (False,) * (len(body.outputs) - carried)
        graph, outgoing = with_tangents(body, given, forced)
        graph = Graph(
            joined(interleaved(graph.inputs, given, fixed, carried)),
            graph.nodes,
            joined(interleaved(graph.outputs, outgoing, carried)),
        )
        seeds = chosen_tangents(tangents, primals, given)
        groups = interleaved([*primals, *seeds], given, fixed, carried)
        found = self.run(graph, groups, call.params["length"], call.params["reverse"])
        last, last_tangents, ys, y_tangents = divide(found, carried, sum(live), len(outgoing) - carried)
        return last + ys, scattered(last_tangents + y_tangents, outgoing)

    def _record(self, loop: SplitLoop, call: Call, primals: Sequence[Value]) -> TapedCall:
        """Runs the forward loop, for both `record_on_tape` and `record_in_order`.

        The pullback takes a cotangent for each constant, which that constant's sum starts from, and then the results'.
        """
        fixed, carried, _ = call.groups
        length = call.params["length"]
        reverse = call.params["reverse"]
        constants, initial, xs = divide(primals, fixed, carried)
        outputs = self.run(loop.forward, [constants, initial, xs], length, reverse)
        results, stacks = divide(outputs, len(call.results))
        # What the body computes from its constants must not be computed, and so be checked, if the body never runs.
        if length:
            invariants = replay(loop.hoisted, constants + initial)
        else:
            invariants = [filled(type_, 0)._value for type_ in loop.hoisted.output_types]

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            last, rows = divide(cotangents, fixed + carried)
            body, forms, products = loop.backward(forms_of(last), forms_of(rows), tuple(wants_mask))
            start_types = [loop.sum_type(x.type) for x in constants] + list(call.results[:carried])
            start = pack_as(forms[: fixed + carried], last, start_types)
            sliced = chosen(xs, loop.kept_slices) + stacks + pack(rows)
            operands = [invariants, start, sliced]
            run = functools.partial(self.run, length=length, reverse=not reverse)
            if loop.saved_carries and length:
                packed = run_carrying(run, body, operands, loop.saved_carries, (initial, results), reverse)
            else:
                packed = list(run(body, operands))
            found = unpack(forms, packed)
            stacked = [None if of_x is None else of_x.value._value for of_x in found[fixed + carried :]]
            for n, product in products.items():
                found[n] = Cotangent(wrap(product.over_all_steps([*sliced, *stacked])))
            return found

        return results, loop.active_outputs, pullback

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        fixed, carried, _ = call.groups
        loop = split_loop(call.subgraphs[0], tuple(active), fixed, carried, False, Saving.FEWEST)
        results, live, pullback = self._record(loop, call, primals)

        def from_empty_sums(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            sums = [None] * fixed
            return pullback([*sums, *cotangents], wants_mask)

        return results, live, from_empty_sums

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Twins) -> OrderedTapedCall:
        return recorded_as_needed(call, lambda call, saving: self._record_in_order(call, primals, twins, saving))

    def _record_in_order(self, call: Call, primals: Sequence[Value], twins: Twins, saving: Saving) -> OrderedTapedCall:
        fixed, carried, _ = call.groups
        count = len(call.results)
        loop = split_loop(call.subgraphs[0], present(twins), fixed, carried, True, saving)
        results, live, pullback = self._record(loop, call, primals)

        def adding(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            of_results, so_far = divide(cotangents, count)
            last, rows = divide(of_results, carried)
            sums, starts, of_xs = divide(so_far, fixed, carried)
            for n, start in enumerate(starts):
                # If a carry is also stacked, the stack is its last use in the unrolled program. So the cotangent of
                # its row comes first in its sum, before the contributions of the next step.
                stacked = None
                for y, twin in enumerate(loop.twins[carried:]):
                    if twin == loop.twins[n] and twin < count:
                        stacked = sum_if_present(stacked, rows[y], call.results[carried + y])
                        rows[y] = None
                seeds, final = _one_step_later(call, call.results[n], start, stacked)
                rows.append(seeds)
                last[n] = sum_if_present(last[n], final, call.results[n])
            found, of_rows = divide(pullback([*sums, *last, *rows], wants_mask), fixed + carried)
            return found + list(map(sum_if_present, of_xs, of_rows, call.operands[fixed + carried :]))

        return (results, live, adding), range(count)

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> BatchedCall:
        (body,) = call.subgraphs
        fixed, carried, _ = call.groups
        size = batch_size(values, batched)
        of_constants, of_carry, of_xs = divide(batched, fixed, carried)

        def after_one_step(flags: Flags) -> Flags:
            return with_batch(body, (*of_constants, *flags, *of_xs), size).outputs[:carried]

        carries_axis = fixpoint(of_carry, after_one_step)
        forced = carries_axis + (False,) * (len(body.outputs) - carried)
        graph, have_axis = with_batch(body, (*of_constants, *carries_axis, *of_xs), size, forced)
        constants, first, xs = divide(values, fixed, carried)
        groups = [constants, stack_if(carries_axis, first, of_carry, size), _swapped(xs, of_xs)]
        found = self.run(graph, groups, call.params["length"], call.params["reverse"])
        last, ys = divide(found, carried)
        return last + _swapped(ys, have_axis[carried:]), have_axis


scan_op = _Scan(control.scan_op)


def _one_step_later(
    call: Call, row: TensorType, first: Cotangent | None, rows: Cotangent | None
) -> tuple[Cotangent | None, Cotangent | None]:
    """Shifts a stack of cotangents by one step of the loop, with `first` in the first step's place.

    Returns the shifted stack, and the last step's row, which the shift pushes out.
    """
    reverse = call.params["reverse"]
    forms = widest(forms_of([first]), forms_of([rows]))
    packed_first = pack_as(forms, [first], [row])
    packed_rows = pack_as(forms, [rows], [stacked_type(row, call.params["length"])])
    extended = []
    for entering, stack in zip(packed_first, packed_rows):
        new_row = wrap(entering)[None]
        extended.append(concat([wrap(stack), new_row] if reverse else [new_row, wrap(stack)]))

    def part(index: slice | int) -> Cotangent | None:
        return unpack(forms, [stack[index]._value for stack in extended])[0]

    if reverse:
        return part(slice(1, None)), part(0)
    return part(slice(None, -1)), part(-1)


def _swapped(values: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    """Exchanges the batch axis and the axis of steps."""
    return [with_axis_moved(wrap(value), 0, 1)._value if flag else value for value, flag in zip(values, flags)]


def _number_of_steps(length: int | None, stacks: Sequence[Value], xs_tree: PyTreeDef) -> int:
    labels: dict[int, str] = {}  # for each length, the words that say in an error where it first came from
    if length is not None:
        labels[to_shape("scan", length)[0]] = "length is"
    for n, stack in enumerate(stacks):
        if not stack.type.shape:
            raise ShapeError(f"[scan] xs{leaf_path(xs_tree, n)} has no axis to scan along. Close over it instead.")
        if stack.type.shape[0] not in labels:
            labels[stack.type.shape[0]] = f"xs{leaf_path(xs_tree, n)} has"
    if not labels:
        raise ShapeError("[scan] Give xs or length.")
    if len(labels) > 1:
        found = ", ".join(f"{label} {size}" for size, label in labels.items())
        raise ShapeError(f"[scan] The numbers of steps differ: {found}.")
    return next(iter(labels))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`, as one compiled loop.

    Returns the last carry and the stacked `y`s. `length` is needed only without `xs`. `unroll` is accepted for
    JAX's sake, and changes nothing.

    >>> total, before = xt.scan(lambda total, x: (total + x, total), 0, xt.asarray([1, 2, 3]))
    >>> total.item(), before.tolist()
    (6, [0, 1, 3])
    """
    name = "scan"
    require_callable(name, f)
    carry, carry_tree = flatten_values(name, "init", init)
    stacks, xs_tree = flatten_values(name, "xs", xs)
    length = _number_of_steps(length, stacks, xs_tree)
    y_trees = []  # one for each time that the body is traced

    def body(*values: Value) -> list[Value]:
        current, row = divide(values, len(carry))
        result = call_user(f, to_arguments(carry_tree, current), to_arguments(xs_tree, row))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError(f"[{name}] The function must return (carry, y). Use None for a y that is not needed.")
        following = next_carry(name, carry_tree, result[0])
        ys, y_tree = flatten_values(name, "y", result[1])
        y_trees.append(y_tree)
        return following + ys

    rows = [row_type(stack.type) for stack in stacks]
    (graph, captured), first = trace_body(name, body, carry, carry_tree, rows)
    results = scan_op.run(graph, [captured, first, stacks], length, bool(reverse))
    last, ys = divide(results, len(carry))
    return to_tree(carry_tree, last), to_tree(y_trees[-1], ys)
