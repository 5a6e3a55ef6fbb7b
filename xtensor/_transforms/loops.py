"""`while_loop` and `fori_loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.expand import control
from lowering.ir.checks import Requirement
from lowering.ir.graph import Graph, Var
from lowering.ir.promotion import Promotion
from xtensor._core.context import apply, as_library, current_source
from xtensor._core.lengths import larger, varies
from xtensor._core.op import Call, Typing
from xtensor._core.operands import as_tensor
from xtensor._core.stage import replay, trace
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, read, wrap, wrap_argument
from xtensor._core.values import Constant, Tracer, Value
from xtensor._ops import reductions
from xtensor._ops.base import to_integer
from xtensor._ops.checks import checked
from xtensor._ops.promote import promoted
from xtensor._transforms.batch import batch_size, stack_if
from xtensor._transforms.branches import as_index, sharing_captured, switch_op
from xtensor._transforms.calls import GraphOp
from xtensor._transforms.carries import next_carry, trace_body
from xtensor._transforms.flat import call_user, flatten_values, require_callable, to_arguments, to_tree, types_of
from xtensor._transforms.forward import Tangents, or_zeros
from xtensor._transforms.graphs import (
    Flags,
    chosen,
    computing,
    derived,
    divide,
    fixpoint,
    present,
    scattered,
    trace_closed,
    with_batch,
    with_tangents,
)
from xtensor._transforms.scan import interleaved, joined, scan_op
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall, active_outputs, record
from xtensor.errors import ArgumentError, DTypeError

__all__ = ["fori_loop", "while_loop"]

_COUNTER = tensor_type((), dtypes.int64.strong)


class _While(GraphOp):
    """Its graphs are the condition and the body. Both take the constants and then the carry. `max_steps`, if
    given, is a bound that the condition is known to keep."""

    def infer(self, promotion: Promotion, *operands: TensorType, graphs: Sequence[Graph], **_: Any) -> Typing:
        return Typing(graphs[1].output_types)

    def run(self, graphs: tuple[Graph, ...], groups: Sequence[Sequence[Value]], max_steps: int | None) -> Any:
        return self.bind(joined(groups), graphs=graphs, groups=tuple(map(len, groups)), max_steps=max_steps)

    def _live(self, call: Call, given: Sequence[bool]) -> Flags:
        before, carry = divide(given, call.groups.fixed)
        return fixpoint(carry, lambda flags: with_tangents(call.subgraphs[1], (*before, *flags))[1])

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> Any:
        (condition, body), fixed = call.subgraphs, call.groups.fixed
        live = self._live(call, present(tangents))
        given = present(tangents[:fixed]) + live
        body, _ = with_tangents(body, given, live)
        unread = [Var(type_) for type_ in chosen(condition.input_types, given)]
        graphs = tuple(
            Graph(joined(interleaved(inputs, given, fixed)), graph.nodes, graph.outputs)
            for graph, inputs in ((condition, [*condition.inputs, *unread]), (body, body.inputs))
        )
        seeds = [or_zeros(t, x.type) for t, x in chosen(zip(tangents, primals), given)]
        found = self.run(graphs, interleaved([*primals, *seeds], given, fixed), call.params["max_steps"])
        return found[: len(live)], scattered(found[len(live) :], live)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        fixed, max_steps = call.groups.fixed, call.params["max_steps"]
        if max_steps is None:
            source = current_source()

            def refuse(*_: Any) -> Cotangents:
                raise ArgumentError(
                    f"[while_loop] Reverse mode must store every step, so it needs a bound on the loop at {source}. "
                    "Pass max_steps= to while_loop, give fori_loop Python integers as bounds, or use xt.jvp."
                )

            return apply(call, primals), self._live(call, active), refuse
        step = _guarded_step(call.subgraphs[1], call.subgraphs[0], fixed)
        results, recording = record(
            lambda *values: scan_op.run(step, [*divide(values, fixed), []], max_steps, False), primals, active
        )
        return results, active_outputs(recording), lambda cotangents, _: recording.pull(cotangents)

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedTapedCall:
        fixed, max_steps = call.groups.fixed, call.params["max_steps"]
        if max_steps is None:
            return self.record_on_tape(call, primals, present(twins)), range(len(call.results))
        step = _guarded_step(call.subgraphs[1], call.subgraphs[0], fixed)
        groups = (fixed, len(primals) - fixed, 0)
        params = {"graphs": (step,), "groups": groups, "length": max_steps, "reverse": False}
        return scan_op.record_in_order(scan_op.resolve(primals, params), primals, twins)

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        (condition, body), fixed = call.subgraphs, call.groups.fixed
        size = batch_size(values, batched)
        before, carry = divide(batched, fixed)
        wide = fixpoint(carry, lambda flags: with_batch(body, (*before, *flags), size)[1])
        test, (lanes_differ,) = with_batch(condition, (*before, *wide), size)
        if lanes_differ:  # run until every lane has finished, and hold those that have
            body = _guarded_step(body, condition, fixed)
            wide = fixpoint(wide, lambda flags: with_batch(body, (*before, *flags), size)[1])
            test = _any_lane(with_batch(condition, (*before, *wide), size)[0])
        graphs = test, with_batch(body, (*before, *wide), size, wide)[0]
        groups = [values[:fixed], stack_if(wide, values[fixed:], carry, size)]
        return self.run(graphs, groups, call.params["max_steps"]), wide


while_op = _While(control.while_op)


@derived
def _guarded_step(body: Graph, condition: Graph, fixed: int) -> Graph:
    """The body, as a step that leaves the carry alone once the condition is false."""
    inputs = [Var(type_) for type_ in body.input_types]
    hold = Graph(inputs, [], inputs[fixed:])

    def step(*values: Value) -> Sequence[Value]:
        return switch_op.bind([as_index(wrap(replay(condition, values)[0])), *values], graphs=(hold, body))

    return trace_closed(step, body.input_types)


@derived
def _any_lane(condition: Graph) -> Graph:
    return trace_closed(
        lambda *values: [reductions.any(wrap(replay(condition, values)[0]))._value], condition.input_types
    )


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any, *, max_steps: int | None = None
) -> Any:
    """`while cond_fun(value): value = body_fun(value)`, as one compiled loop.

    A loop that needs more than `max_steps` steps raises. Reverse mode needs that bound, and stores that many.

    >>> xt.while_loop(lambda n: n < 100, lambda n: n * 2, 1).item()
    128
    """
    name = "while_loop"
    require_callable(name, cond_fun)
    require_callable(name, body_fun)
    max_steps = None if max_steps is None else max(to_integer(name, "max_steps", max_steps), 0)
    carry, carry_tree = flatten_values(name, "init_val", init_val)
    count = len(carry)
    counter = [] if max_steps is None else [Constant(_COUNTER, 0)]

    def body(*values: Value) -> list[Value]:
        following = next_carry(name, carry_tree, call_user(body_fun, to_arguments(carry_tree, values[:count])))
        with as_library():
            return following + [(wrap(steps) + 1)._value for steps in values[count:]]

    def condition(*values: Value) -> list[Value]:
        result = call_user(cond_fun, to_arguments(carry_tree, values[:count]))
        found, _ = flatten_values(name, "The condition", result)
        if len(found) != 1 or found[0].type.shape or found[0].type.dtype is not dtypes.bool_:
            raise DTypeError(
                f"[{name}] cond_fun must return one bool, but returned {types_of(found)}. Use xt.any or xt.all."
            )
        with as_library():
            return found if max_steps is None else [(wrap(found[0]) & (wrap(values[-1]) < max_steps))._value]

    stepping, first = trace_body(name, body, carry, carry_tree, types_of(counter))
    testing = trace(f"the condition of {name}", condition, types_of(first + counter))
    graphs, captured = sharing_captured([testing, stepping])
    last = while_op.run(graphs, [captured, first + counter], max_steps)
    if max_steps is not None and local.state.settings.checks:
        problem = f"The condition still holds after max_steps={max_steps} steps"
        fix = "Raise max_steps, or count the steps in the carry and stop in the condition."
        unlimited = [*captured, *last[:count], Constant(_COUNTER, -1)]
        (goes_on,) = replay(computing(graphs[0], graphs[0].outputs), unlimited)
        checked(wrap(goes_on), Requirement(name, "LoopLimitError", problem, fix, ((0, 0),)), effectful=True)
    return to_tree(carry_tree, last[:count])


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Tensor, Any], Any], init_val: Any, *, unroll: int | bool | None = None
) -> Any:
    """`for i in range(lower, upper): value = body_fun(i, value)`, as one compiled loop.

    Reverse mode needs bounds that are not traced. `unroll` is accepted for JAX's sake, and changes nothing.

    >>> xt.fori_loop(1, 5, lambda i, product: product * i, 1).item()
    24
    """
    require_callable("fori_loop", body_fun)
    bounds = [as_tensor(bound, "fori_loop") for bound in (lower, upper)]
    if any(bound.ndim or bound.dtype.kind not in "iu" for bound in bounds):
        raise DTypeError(f"[fori_loop] The bounds must be integer scalars, but are {[x._value.type for x in bounds]}.")
    start, stop = (x._value for x in promoted("fori_loop", *bounds))
    carry, carry_tree = flatten_values("fori_loop", "init_val", init_val)

    def body(*values: Value) -> list[Value]:
        result = call_user(body_fun, wrap_argument(values[-1]), to_arguments(carry_tree, values[:-1]))
        following = next_carry("fori_loop", carry_tree, result)
        with as_library():
            return [*following, (wrap(values[-1]) + 1)._value]

    def condition(*values: Value) -> list[Value]:
        return [(wrap(values[-1]) < wrap(stop))._value]

    stepping, first = trace_body("fori_loop", body, carry, carry_tree, [start.type])
    if isinstance(lower, int) and isinstance(upper, int) and varies(upper - lower):
        steps = larger(0, upper - lower)
        last = scan_op.run(stepping.graph, [stepping.captured, [*first, start], []], steps, False)
    elif isinstance(start, Tracer) or isinstance(stop, Tracer):
        graphs, captured = sharing_captured([trace("fori_loop", condition, types_of([*first, start])), stepping])
        last = while_op.run(graphs, [captured, [*first, start]], None)
    else:
        length = max(int(read("fori_loop", stop)) - int(read("fori_loop", start)), 0)
        last = scan_op.run(stepping.graph, [stepping.captured, [*first, start], []], length, False)
    return to_tree(carry_tree, last[:-1])
