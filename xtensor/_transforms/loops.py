"""`while_loop` and `fori_loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.expand import control
from lowering.ir.checks import Requirement
from lowering.ir.graph import Graph, Params, Var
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
from xtensor._transforms.batch import BatchedCall, batch_size, stack_if
from xtensor._transforms.branches import as_index, sharing_captured, switch_op
from xtensor._transforms.calls import GraphOp
from xtensor._transforms.carries import next_carry, trace_body
from xtensor._transforms.flat import call_user, flatten_values, require_callable, to_arguments, to_tree, types_of
from xtensor._transforms.forward import PushedCall, Tangents
from xtensor._transforms.graphs import (
    Flags,
    chosen,
    chosen_tangents,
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
from xtensor._transforms.tape import (
    OrderedTapedCall,
    TapedCall,
    Twins,
    record_as_call,
)
from xtensor.errors import ArgumentError, DTypeError

__all__ = ["fori_loop", "while_loop"]

_COUNTER = tensor_type((), dtypes.int64.strong)


class _While(GraphOp):
    """Its graphs are the condition and the body. Both take the constants and then the carry. `max_steps`, if
    given, is a bound that the condition is known to keep."""

    def infer(self, promotion: Promotion, *operands: TensorType, graphs: Sequence[Graph], **_: object) -> Typing:
        return Typing(graphs[1].output_types)

    def run(
        self, graphs: tuple[Graph, ...], groups: Sequence[Sequence[Value]], max_steps: int | None
    ) -> Sequence[Value]:
        return self.bind(joined(groups), graphs=graphs, groups=tuple(map(len, groups)), max_steps=max_steps)

    def _live(self, call: Call, given: Sequence[bool]) -> Flags:
        """Returns which carries ever have a tangent, if the `given` operands start with one."""
        _, body = call.subgraphs
        of_constants, of_carry = divide(given, call.groups.fixed)
        return fixpoint(of_carry, lambda flags: with_tangents(body, (*of_constants, *flags)).outputs)

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        condition, body = call.subgraphs
        fixed = call.groups.fixed
        live = self._live(call, present(tangents))
        given = present(tangents[:fixed]) + live
        body = with_tangents(body, given, live).graph

        def regrouped(graph: Graph, inputs: Sequence[Var]) -> Graph:
            return Graph(joined(interleaved(inputs, given, fixed)), graph.nodes, graph.outputs)

        unread_tangents = [Var(type_) for type_ in chosen(condition.input_types, given)]
        graphs = (regrouped(condition, [*condition.inputs, *unread_tangents]), regrouped(body, body.inputs))
        seeds = chosen_tangents(tangents, primals, given)
        groups = interleaved([*primals, *seeds], given, fixed)
        last, last_tangents = divide(self.run(graphs, groups, call.params["max_steps"]), len(live))
        return last, scattered(last_tangents, live)

    def _as_scan(self, call: Call) -> Params:
        """Returns the parameters of a `scan` of `max_steps` steps that computes the same, and so has a derivative."""
        condition, body = call.subgraphs
        fixed, carried, _ = call.groups
        step = _guarded_step(body, condition, fixed)
        return {"graphs": (step,), "groups": (fixed, carried, 0), "length": call.params["max_steps"], "reverse": False}

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        if call.params["max_steps"] is None:
            source = current_source()

            def refuse(*_: object) -> NoReturn:
                raise ArgumentError(
                    f"[while_loop] Reverse mode must store every step, so it needs a bound on the loop at {source}. "
                    "Pass max_steps= to while_loop, give fori_loop Python integers as bounds, or use xt.jvp."
                )

            return apply(call, primals), self._live(call, active), refuse
        params = self._as_scan(call)
        return record_as_call(lambda *values: scan_op.bind(values, **params), primals, active)

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Twins) -> OrderedTapedCall:
        if call.params["max_steps"] is None:
            return self.record_on_tape(call, primals, present(twins)), range(len(call.results))
        scan = scan_op.resolve(primals, self._as_scan(call))
        return scan_op.record_in_order(scan, primals, twins)

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> BatchedCall:
        condition, body = call.subgraphs
        fixed = call.groups.fixed
        size = batch_size(values, batched)
        of_constants, of_carry = divide(batched, fixed)

        def spread(body: Graph, start: Sequence[bool]) -> Flags:
            return fixpoint(start, lambda flags: with_batch(body, (*of_constants, *flags), size).outputs)

        have_axis = spread(body, of_carry)
        test, (lanes_differ,) = with_batch(condition, (*of_constants, *have_axis), size)
        if lanes_differ:  # Run until every lane has finished, and hold the carries of the lanes that finish early.
            body = _guarded_step(body, condition, fixed)
            have_axis = spread(body, have_axis)
            test = _any_lane(with_batch(condition, (*of_constants, *have_axis), size).graph)
        step = with_batch(body, (*of_constants, *have_axis), size, have_axis).graph
        constants, carry = divide(values, fixed)
        groups = [constants, stack_if(have_axis, carry, of_carry, size)]
        return self.run((test, step), groups, call.params["max_steps"]), have_axis


while_op = _While(control.while_op)


@derived
def _guarded_step(body: Graph, condition: Graph, fixed: int) -> Graph:
    """Returns the body as a step that leaves the carry alone once the condition is false."""
    inputs = [Var(type_) for type_ in body.input_types]
    hold = Graph(inputs, [], inputs[fixed:])

    def step(*values: Value) -> Sequence[Value]:
        (goes_on,) = replay(condition, values)
        return switch_op.bind([as_index(wrap(goes_on)), *values], graphs=(hold, body))

    return trace_closed(step, body.input_types)


@derived
def _any_lane(condition: Graph) -> Graph:
    def in_any_lane(*values: Value) -> list[Value]:
        (goes_on,) = replay(condition, values)
        return [reductions.any(wrap(goes_on))._value]

    return trace_closed(in_any_lane, condition.input_types)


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
    if max_steps is not None:
        max_steps = max(to_integer(name, "max_steps", max_steps), 0)
    carry, carry_tree = flatten_values(name, "init_val", init_val)
    count = len(carry)
    counter = [] if max_steps is None else [Constant(_COUNTER, 0)]

    def body(*values: Value) -> list[Value]:
        result = call_user(body_fun, to_arguments(carry_tree, values[:count]))
        following = next_carry(name, carry_tree, result)
        with as_library():
            return following + [(wrap(steps) + 1)._value for steps in values[count:]]

    def condition(*values: Value) -> list[Value]:
        result = call_user(cond_fun, to_arguments(carry_tree, values[:count]))
        found, _ = flatten_values(name, "The condition", result)
        if len(found) != 1 or found[0].type.shape or found[0].type.dtype is not dtypes.bool_:
            raise DTypeError(
                f"[{name}] cond_fun must return one bool, but returned {types_of(found)}. Use xt.any or xt.all."
            )
        if max_steps is None:
            return found
        with as_library():
            is_within_bound = wrap(values[-1]) < max_steps
            return [(wrap(found[0]) & is_within_bound)._value]

    stepping, first = trace_body(name, body, carry, carry_tree, types_of(counter))
    testing = trace(f"the condition of {name}", condition, types_of(first + counter))
    graphs, captured = sharing_captured([testing, stepping])
    last = while_op.run(graphs, [captured, first + counter], max_steps)
    if max_steps is not None and local.state.settings.checks:
        problem = f"The condition still holds after max_steps={max_steps} steps"
        fix = "Raise max_steps, or count the steps in the carry and stop in the condition."
        unlimited = [*captured, *last[:count], Constant(_COUNTER, -1)]  # with this count, the bound never stops it
        (goes_on,) = replay(computing(graphs[0], graphs[0].outputs), unlimited)
        requirement = Requirement(name, "LoopLimitError", problem, fix, ranges=((0, 0),))
        checked(wrap(goes_on), requirement, effectful=True)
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
        last = scan_op.run(stepping.graph, [stepping.captured, [*first, start], []], steps, reverse=False)
    elif isinstance(start, Tracer) or isinstance(stop, Tracer):
        testing = trace("fori_loop", condition, types_of([*first, start]))
        graphs, captured = sharing_captured([testing, stepping])
        last = while_op.run(graphs, [captured, [*first, start]], max_steps=None)
    else:
        length = max(int(read("fori_loop", stop)) - int(read("fori_loop", start)), 0)
        last = scan_op.run(stepping.graph, [stepping.captured, [*first, start], []], length, reverse=False)
    return to_tree(carry_tree, last[:-1])
