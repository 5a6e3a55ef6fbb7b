"""`scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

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
from xtensor._transforms.batch import batch_size, stack_if, stacked_type
from xtensor._transforms.calls import GraphOp
from xtensor._transforms.carries import next_carry, trace_body
from xtensor._transforms.flat import call_user, flatten_values, leaf_path, require_callable, to_arguments, to_tree
from xtensor._transforms.flat_loop import run_carrying
from xtensor._transforms.forward import Tangents, or_zeros
from xtensor._transforms.graphs import chosen, divide, fixpoint, present, scattered, with_batch, with_tangents
from xtensor._transforms.saving import Saving, recorded_as_needed
from xtensor._transforms.split import forms_of, pack, pack_as, unpack, widest
from xtensor._transforms.split_loop import SplitLoop, split_loop
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall, added
from xtensor.errors import ArgumentError, ShapeError


def interleaved(items: Sequence[Any], flags: Sequence[bool], *counts: int) -> list[list[Any]]:
    """Regroups primals followed by the flagged ones' tangents, so that each group has its own tangents."""
    primals, tangents = divide(items, len(flags))
    tangent_counts = [sum(group) for group in divide(flags, *counts)[:-1]]
    return [a + b for a, b in zip(divide(primals, *counts), divide(tangents, *tangent_counts))]


def joined(groups: Sequence[Sequence[Any]]) -> list[Any]:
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

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> Any:
        (body,), (fixed, carried, _) = call.subgraphs, call.groups
        before, carry, after = divide(present(tangents), fixed, carried)
        live = fixpoint(carry, lambda flags: with_tangents(body, (*before, *flags, *after))[1][:carried])
        given = (*before, *live, *after)
        graph, outgoing = with_tangents(body, given, live + (False,) * (len(body.outputs) - carried))
        graph = Graph(
            joined(interleaved(graph.inputs, given, fixed, carried)),
            graph.nodes,
            joined(interleaved(graph.outputs, outgoing, carried)),
        )
        seeds = [or_zeros(t, x.type) for t, x in chosen(zip(tangents, primals), given)]
        groups = interleaved([*primals, *seeds], given, fixed, carried)
        found = self.run(graph, groups, call.params["length"], call.params["reverse"])
        last, last_tangents, ys, y_tangents = divide(found, carried, sum(live), len(outgoing) - carried)
        return last + ys, scattered(last_tangents + y_tangents, outgoing)

    def _record(self, loop: SplitLoop, call: Call, primals: Sequence[Value]) -> TapedCall:
        """The way back takes what the constants' sums start from, before the results' cotangents."""
        (fixed, carried, _), length, reverse = (call.params[name] for name in ("groups", "length", "reverse"))
        constants, initial, xs = groups = divide(primals, fixed, carried)
        results, stacks = divide(self.run(loop.forward, groups, length, reverse), len(call.results))
        # What the body computes from its constants must not be computed, and so be checked, if the body never runs.
        if length:
            invariants = replay(loop.hoisted, constants + initial)
        else:
            invariants = [filled(type_, 0)._value for type_ in loop.hoisted.output_types]

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            last, rows = divide(cotangents, fixed + carried)
            body, forms, products = loop.backward(forms_of(last), forms_of(rows), tuple(wants_mask))
            first = [loop.sum_type(x.type) for x in constants] + list(call.results[:carried])
            start = pack_as(forms[: fixed + carried], last, first)
            sliced = chosen(xs, loop.kept_slices) + stacks + pack(rows)
            operands = [invariants, start, sliced]
            run = functools.partial(self.run, length=length, reverse=not reverse)
            if loop.saved_carries and length:
                packed = run_carrying(run, body, operands, loop.saved_carries, (initial, results), reverse)
            else:
                packed = list(run(body, operands))
            found = unpack(forms, packed)
            stacked = [cotangent and cotangent.value._value for cotangent in found[fixed + carried :]]
            for n, product in products.items():
                found[n] = Cotangent(wrap(product.over_all_steps([*sliced, *stacked])))
            return found

        return results, loop.active_outputs, pullback

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        fixed, carried, _ = call.groups
        loop = split_loop(call.subgraphs[0], tuple(active), fixed, carried, False, Saving.FEWEST)
        results, live, pullback = self._record(loop, call, primals)
        return results, live, lambda cotangents, wants_mask: pullback([*[None] * fixed, *cotangents], wants_mask)

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedTapedCall:
        return recorded_as_needed(call, lambda call, saving: self._record_in_order(call, primals, twins, saving))

    def _record_in_order(
        self, call: Call, primals: Sequence[Value], twins: Sequence[int | None], saving: Saving
    ) -> OrderedTapedCall:
        (fixed, carried, _), count = call.groups, len(call.results)
        loop = split_loop(call.subgraphs[0], present(twins), fixed, carried, True, saving)
        results, live, pullback = self._record(loop, call, primals)

        def adding(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            last, rows, sums, starts, of_xs = divide(cotangents, carried, count - carried, fixed, carried)
            for n, start in enumerate(starts):
                # A carry that is stacked too is used there last, so its row comes before the next step's contributions.
                stacked = None
                for y, twin in enumerate(loop.twins[carried:]):
                    if twin == loop.twins[n] < count:
                        stacked = _sum_of(stacked, rows[y], call.results[carried + y])
                        rows[y] = None
                seeds, final = _one_step_later(call, call.results[n], start, stacked)
                rows.append(seeds)
                last[n] = _sum_of(last[n], final, call.results[n])
            found, of_rows = divide(pullback([*sums, *last, *rows], wants_mask), fixed + carried)
            return found + list(map(_sum_of, of_xs, of_rows, call.operands[fixed + carried :]))

        return (results, live, adding), range(count)

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        (body,), (fixed, carried, _) = call.subgraphs, call.groups
        size = batch_size(values, batched)
        before, carry, after = divide(batched, fixed, carried)
        wide = fixpoint(carry, lambda flags: with_batch(body, (*before, *flags, *after), size)[1][:carried])
        graph, have_axis = with_batch(
            body, (*before, *wide, *after), size, wide + (False,) * (len(body.outputs) - carried)
        )
        constants, first, xs = divide(values, fixed, carried)
        groups = [constants, stack_if(wide, first, carry, size), _swapped(xs, after)]
        last, ys = divide(self.run(graph, groups, call.params["length"], call.params["reverse"]), carried)
        return last + _swapped(ys, have_axis[carried:]), have_axis


scan_op = _Scan(control.scan_op)


def _sum_of(first: Cotangent | None, second: Cotangent | None, type_: TensorType) -> Cotangent | None:
    return added(first, second, type_) if first and second else first or second


def _one_step_later(call: Call, row: TensorType, first: Cotangent | None, rows: Cotangent | None) -> Cotangents:
    """`first` and then all but the last of `rows`, in the order of the steps; and that last one."""
    forms, length, reverse = widest(forms_of([first]), forms_of([rows])), call.params["length"], call.params["reverse"]
    parts = pack_as(forms, [first], [row]), pack_as(forms, [rows], [stacked_type(row, length)])
    whole = [concat([wrap(x)[None], wrap(rest)][:: -1 if reverse else 1]) for x, rest in zip(*parts)]
    indices = (slice(1, None), 0) if reverse else (slice(-1), -1)
    return [unpack(forms, [x[index]._value for x in whole])[0] for index in indices]


def _swapped(values: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    """Exchanges the batch axis and the axis of steps."""
    return [with_axis_moved(wrap(value), 0, 1)._value if flag else value for value, flag in zip(values, flags)]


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
    lengths = {} if length is None else {to_shape(name, length)[0]: "length is"}
    for n, stack in enumerate(stacks):
        if not stack.type.shape:
            raise ShapeError(f"[{name}] xs{leaf_path(xs_tree, n)} has no axis to scan along. Close over it instead.")
        if stack.type.shape[0] not in lengths:
            lengths[stack.type.shape[0]] = f"xs{leaf_path(xs_tree, n)} has"
    if len(lengths) != 1:
        found = ", ".join(f"{label} {size}" for size, label in lengths.items())
        raise ShapeError(f"[{name}] " + (f"The numbers of steps differ: {found}." if found else "Give xs or length."))
    y_trees = []

    def body(*values: Value) -> list[Value]:
        current, row = divide(values, len(carry))
        result = call_user(f, to_arguments(carry_tree, current), to_arguments(xs_tree, row))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError(f"[{name}] The function must return (carry, y). Use None for a y that is not needed.")
        following = next_carry(name, carry_tree, result[0])
        ys, y_tree = flatten_values(name, "y", result[1])
        y_trees.append(y_tree)
        return following + ys

    rows = [stack.type.with_shape(stack.type.shape[1:]) for stack in stacks]
    (graph, captured), first = trace_body(name, body, carry, carry_tree, rows)
    last, ys = divide(scan_op.run(graph, [captured, first, stacks], next(iter(lengths)), bool(reverse)), len(carry))
    return to_tree(carry_tree, last), to_tree(y_trees[-1], ys)
