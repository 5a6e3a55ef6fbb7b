"""Custom derivative rules on flat values: how each transform applies one, and the op that carries one in a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph, Params
from xtensor._core.context import Context, Scope, open_contexts
from xtensor._core.op import Call
from xtensor._core.stage import replay, trace
from xtensor._core.state import local
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.primitives import add_op, cast, sum_op
from xtensor._transforms.batch import BatchedCall, batch_size, map_batch, stack_if
from xtensor._transforms.branches import yields_to
from xtensor._transforms.calls import GraphOp
from xtensor._transforms.flat import types_of
from xtensor._transforms.forward import Forward, PushedCall, Tangents, is_inexact, or_zeros, push
from xtensor._transforms.graphs import Flags, chosen, divide, not_none, present, scattered, with_batch
from xtensor._transforms.linearity import Demand, Dependences, Linearity
from xtensor._transforms.tape import (
    Cotangents,
    Tape,
    TapedCall,
    active_outputs,
    plain,
    record,
    record_as_call,
    transpose,
    unmasked,
)
from xtensor._transforms.watching.recording import is_recording
from xtensor.errors import ArgumentError

Backward = Callable[[Sequence[Value], Tangents], Tangents]  # takes the residuals and the results' cotangents
Saved = tuple[Sequence[Value], Sequence[Value], Backward]  # the results, the residuals, and the backward function

_ITERATIVE_FIX = "For an iterative solver, use xt.custom_linear_solve, xt.linalg.cg or xt.linalg.gmres."


class CustomRule:
    """A function with its own derivative. A subclass defines `jvp`, or `forward`, or both. A mode that it lacks is the
    transpose of the other, which must be linear.

    The first `closed` operands are not arguments but tensors that the function closes over. The rule says nothing
    of those tensors, so their derivative comes from the function's own ops.
    """

    name: str
    closed: int
    is_reverse: bool  # it defines `forward`
    defines_both = False
    is_cached = False  # a cached trace holds it, so a derivative of that trace must watch what it reads
    is_known_linear = False  # it is transposed without a proof
    function: Callable[..., Any]

    def primal(self, *values: Value) -> Sequence[Value]:
        raise NotImplementedError

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        raise NotImplementedError

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        """Returns the results, the residuals, and a function that gives at least the active operands' cotangents."""
        raise NotImplementedError

    def dependences(self, operands: Dependences) -> Dependences | None:
        """Returns how the results depend on a tangent, given how the operands do, or None if the function's ops say."""
        return None

    def __repr__(self) -> str:
        return self.name


def _added(first: Value | None, second: Value | None) -> Value | None:
    if first is None:
        return second
    if second is None:
        return first
    return cast(add_op(wrap(first), wrap(second)), first.type.element)._value


def push_rule(rule: CustomRule, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
    """Forward mode: the rule pushes the arguments' tangents, and the function's ops those of the captured tensors."""
    closed, given = divide(tangents, rule.closed)
    through_closure = closed + [None] * len(given)
    if not any(given):
        return push(rule.primal, primals, through_closure)
    explicit = [None] * len(closed) + given
    if rule.is_reverse and not rule.defines_both:
        results, found = _push_by_transposing(rule, primals, explicit)
    else:
        results, found = rule.jvp(primals, explicit)
    if not any(closed):
        return results, found
    _, from_closure = push(rule.primal, primals, through_closure)
    return results, list(map(_added, found, from_closure))


def _push_by_transposing(rule: CustomRule, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
    results, residuals, backward = rule.forward(primals, present(tangents))

    def linear(seeds: Tangents) -> Tangents:
        if rule.is_known_linear:
            return backward(residuals, seeds)
        fix = f"Make bwd linear in the cotangent, or use reverse mode alone. {_ITERATIVE_FIX}"
        with Linearity(Demand(rule.name, "bwd", fix)) as proof:
            cotangents = backward(residuals, proof.arguments(seeds))
        return proof.proved([None if tangent is None else found for tangent, found in zip(tangents, cotangents)])

    wanted = [is_inexact(result.type) for result in results]
    return results, unmasked(transpose(linear, results, wanted, plain(tangents)))


class _Transposition(NamedTuple):
    """A rule whose `jvp` is being transposed."""

    identity: object
    outside: Context | None  # the context that was current when that began


_transposing: ContextVar[tuple[_Transposition, ...]] = ContextVar("transposing", default=())


def _identity(rule: CustomRule) -> object:
    """Returns what identifies the rule's function, even if that function is defined anew at each call."""
    return getattr(rule.function, "__code__", rule.function)


def _is_applied_to_a_tangent(rule: CustomRule) -> bool:
    """Whether the rule's function is being called by its own `jvp`, while that `jvp` is transposed.

    A tape further out than the transposition sees only primals, and so still needs the rule.
    """
    contexts = [*open_contexts(), None]
    return any(identity == _identity(rule) and outside in contexts for identity, outside in _transposing.get())


def record_rule(rule: CustomRule, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
    """Reverse mode: the rule gives the arguments' cotangents, and the function's ops those of the captured tensors."""
    closed, given = divide(active, rule.closed)
    if not rule.is_reverse and _is_applied_to_a_tangent(rule):
        closed = list(active)
        given = []
    if not any(closed):
        return _record_explicit(rule, primals, active)
    through_closure = record_as_call(rule.primal, primals, closed + [False] * len(given))
    if not any(given):
        return through_closure
    _, _, pull_closed = through_closure
    results, _, pull_arguments = _record_explicit(rule, primals, [False] * len(closed) + given)

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        of_closed = pull_closed(cotangents, wants_mask)[: rule.closed]
        of_arguments = pull_arguments(cotangents, wants_mask)[rule.closed :]
        return [*of_closed, *of_arguments]

    return results, [is_inexact(result.type) for result in results], pullback


def _record_explicit(rule: CustomRule, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
    """Records the rule itself: its `forward` if it has one, and otherwise the transpose of its `jvp`."""
    if not rule.is_reverse:
        return _record_by_transposing(rule, primals, active)
    results, residuals, backward = rule.forward(primals, active)

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        return plain(backward(residuals, unmasked(cotangents)))

    return results, [is_inexact(result.type) for result in results], pullback


def _record_by_transposing(rule: CustomRule, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
    outside = local.state.context
    fix = f"Make the rule linear in the tangents, or write it with xt.custom_vjp. {_ITERATIVE_FIX}"

    def linear(*seeds: Value) -> list[Value]:
        outer = _transposing.set((*_transposing.get(), _Transposition(_identity(rule), outside)))
        try:
            with Linearity(Demand(rule.name, "its rule", fix)) as proof:
                results, tangents = rule.jvp(primals, proof.arguments(scattered(seeds, active)))
        finally:
            _transposing.reset(outer)
        results = list(map(proof.inner, results))
        tangents = proof.proved(tangents)
        # The result fills the place of an absent tangent. It is not on the tape, so that output is not active.
        return results + [result if tangent is None else tangent for tangent, result in zip(tangents, results)]

    # The tangents are linear in the seeds, so a tape of them at zero is the transpose.
    zeros = [or_zeros(None, x.type) for x in chosen(primals, active)]
    found, recording = record(linear, zeros, masks=True)
    count = len(found) // 2

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        of_results = [None] * count
        return scattered(recording.pull([*of_results, *cotangents]), active)

    return found[:count], active_outputs(recording)[count:], pullback


def apply_rule(rule: CustomRule, values: Sequence[Value]) -> Sequence[Value]:
    """Under `grad` and `jvp` the rule runs at once, so it may use Python's `if`. Elsewhere it goes into a node."""
    state = local.state
    context = state.context
    if context is None:
        return rule.primal(*values)
    outside = Scope(context.parent, state.settings, state.source)
    if isinstance(context, Forward):
        primals, tangents = context.split(values)
        with outside:
            if not any(tangents):
                return apply_rule(rule, primals)
            return context.pair(*push_rule(rule, primals, tangents))
    if isinstance(context, Tape):
        primals, inputs = context.split(values)
        with outside:
            if not any(inputs):
                return apply_rule(rule, primals)
            return context.add_step(inputs, primals, record_rule(rule, primals, present(inputs)))
    if isinstance(context, Linearity):
        if not any(map(context.owns, values)):
            with outside:
                return apply_rule(rule, values)
        if not rule.is_reverse and _is_applied_to_a_tangent(rule):
            return rule.primal(*values)
    graph, captured = trace(rule.name, rule.primal, types_of(values))
    return custom_op.bind([*captured, *values], graphs=(graph,), rule=rule, captured=len(captured))


class _Wrapper(CustomRule):
    """A rule that adapts another `rule`, and has its traits."""

    _watched_attributes = ("rule",)

    def __init__(self, rule: CustomRule) -> None:
        self.rule = rule
        self.name = rule.name
        self.function = rule.function
        self.closed = rule.closed
        self.is_reverse = rule.is_reverse
        self.defines_both = rule.defines_both
        self.is_known_linear = rule.is_known_linear


class _Traced(_Wrapper):
    """A node's rule. Its function is the node's graph, whose captured values come before the rule's operands."""

    def __init__(self, graph: Graph, rule: CustomRule, captured: int) -> None:
        super().__init__(rule)
        self.graph = graph
        self.captured = captured
        self.closed += captured

    def dependences(self, operands: Dependences) -> Dependences | None:
        return self.rule.dependences(operands[self.captured :])

    def primal(self, *values: Value) -> Sequence[Value]:
        return replay(self.graph, values)

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        results, found = self.rule.jvp(primals[self.captured :], tangents[self.captured :])
        return self._as_declared(results), self._as_declared(found)

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        results, residuals, backward = self.rule.forward(primals[self.captured :], active[self.captured :])

        def with_captured(residuals: Sequence[Value], cotangents: Tangents) -> Tangents:
            of_captured = [None] * self.captured
            return [*of_captured, *backward(residuals, cotangents)]

        return self._as_declared(results), residuals, with_captured

    def _as_declared(self, values: Tangents) -> list[Any]:
        """Casts the rule's results, or their tangents, to the types of the graph's outputs. A None stays None."""
        types = self.graph.output_types
        agree = all(x is None or _compatible(x.type, type_) for x, type_ in zip(values, types))
        if len(values) != len(types) or not agree:
            raise ArgumentError(
                f"[{self.name}] The function returns {types}, but its rule returns "
                f"{types_of(not_none(values))}. They must agree."
            )
        return [None if x is None else cast(wrap(x), type_.element)._value for x, type_ in zip(values, types)]


def _compatible(first: TensorType, second: TensorType) -> bool:
    return yields_to(first, second) or yields_to(second, first)


class _Batched(_Wrapper):
    """A rule mapped over the operands that have a batch axis. Every result has one."""

    def __init__(self, rule: CustomRule, batched: Flags, size: int) -> None:
        super().__init__(rule)
        self.batched = batched
        self.size = size

    def dependences(self, operands: Dependences) -> Dependences | None:
        return self.rule.dependences(operands)

    def _map(self, function: Callable[..., Tangents], values: Tangents, batched: Sequence[bool]) -> list[Any]:
        """Maps a function whose arguments and results may be None, and stacks every result."""
        outgoing: list[bool] = []

        def on_one_lane(*lanes: Value) -> list[Value]:
            results = function(*scattered(lanes, present(values)))
            outgoing.extend(present(results))
            return not_none(results)

        found, have_axis = map_batch(on_one_lane, not_none(values), chosen(batched, present(values)))
        return scattered(stack_if([True] * len(found), found, have_axis, self.size), outgoing)

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        def pushed(*lanes: Value | None) -> Tangents:
            lane_primals, lane_tangents = divide(lanes, len(primals))
            results, out_tangents = self.rule.jvp(not_none(lane_primals), lane_tangents)
            return [*results, *out_tangents]

        found = self._map(pushed, [*primals, *tangents], self.batched + self.batched)
        results, out_tangents = divide(found, len(found) // 2)
        return results, out_tangents

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        count: int
        lane_backward: Backward

        def forward_on_one_lane(*lanes: Value) -> list[Value]:
            nonlocal count, lane_backward
            results, residuals, lane_backward = self.rule.forward(lanes, active)
            count = len(results)
            return [*results, *residuals]

        found, have_axis = map_batch(forward_on_one_lane, primals, self.batched)
        results, residuals = divide(found, count)
        results_batched, residuals_batched = divide(have_axis, count)

        def backward_on_one_lane(*lanes: Value | None) -> Tangents:
            lane_residuals, lane_cotangents = divide(lanes, len(residuals_batched))
            return lane_backward(not_none(lane_residuals), lane_cotangents)

        def backward(residuals: Sequence[Value], cotangents: Tangents) -> Tangents:
            stacks = self._map(backward_on_one_lane, [*residuals, *cotangents], residuals_batched + [True] * count)
            # An operand that all lanes share gets the sum of their cotangents.
            return [
                stack if stack is None or has_axis else sum_op(wrap(stack), axes=(0,))._value
                for stack, has_axis in zip(stacks, self.batched)
            ]

        return stack_if([True] * count, results, results_batched, self.size), residuals, backward


class _Custom(GraphOp):
    carries_mask = True

    def resolve(self, values: Sequence[Value], params: Params) -> Call:
        """Each call has a rule of its own, which may read anything, so there is nothing to share."""
        params["rule"].is_cached |= is_recording()
        return Call(self, params, types_of(values), local.state.settings)

    def _rule(self, call: Call) -> CustomRule:
        return _Traced(call.subgraphs[0], call.params["rule"], call.params["captured"])

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        return push_rule(self._rule(call), primals, tangents)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        return record_rule(self._rule(call), primals, active)

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> BatchedCall:
        size = batch_size(values, batched)
        graph, have_axis = with_batch(call.subgraphs[0], tuple(batched), size, (True,) * len(call.results))
        rule = _Batched(self._rule(call), tuple(batched), size)
        return self.bind(values, graphs=(graph,), rule=rule, captured=0), have_axis


custom_op = _Custom(control.custom_op)
