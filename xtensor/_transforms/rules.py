"""Custom derivative rules on flat values: how each transform applies one, and the op that carries one in a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph, Params
from xtensor._core.context import Scope
from xtensor._core.op import Call
from xtensor._core.stage import replay, trace
from xtensor._core.state import local
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.primitives import add_op, cast, sum_op
from xtensor._transforms.batch import batch_size, map_batch, stack_if
from xtensor._transforms.branches import yields_to
from xtensor._transforms.calls import GraphOp
from xtensor._transforms.flat import types_of
from xtensor._transforms.forward import Forward, Tangents, is_inexact, or_zeros, push
from xtensor._transforms.graphs import Flags, chosen, divide, present, scattered, with_batch
from xtensor._transforms.linearity import Demand, Dependences, Linearity
from xtensor._transforms.tape import Cotangents, Tape, TapedCall, active_outputs, plain, record, transpose, unmasked
from xtensor._transforms.watching.recording import is_recording
from xtensor.errors import ArgumentError

Backward = Callable[[Sequence[Value], Tangents], Tangents]  # takes the residuals and the results' cotangents
Saved = tuple[Sequence[Value], Sequence[Value], Backward]

_ITERATIVE_FIX = "For an iterative solver, use xt.custom_linear_solve, xt.linalg.cg or xt.linalg.gmres."


class CustomRule:
    """A function with its own derivative. A subclass defines `jvp`, or `forward`, or both. A mode that it lacks is the
    transpose of the other, which must be linear.

    The first `closed` operands are not arguments but tensors that the function closes over. The rule says nothing
    of those, so their derivative is that of the function's own ops.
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

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        raise NotImplementedError

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        """The results, the residuals, and the function that gives at least the active operands' cotangents."""
        raise NotImplementedError

    def dependences(self, operands: Dependences) -> Dependences | None:
        """How the results depend on a tangent, given how the operands do. None leaves that to the function's ops."""
        return None

    def __repr__(self) -> str:
        return self.name


def _added(first: Tangents, second: Tangents) -> Tangents:
    return [cast(add_op(wrap(a), wrap(b)), a.type.element)._value if a and b else a or b for a, b in zip(first, second)]


def push_rule(rule: CustomRule, primals: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
    closed, given = divide(tangents, rule.closed)
    through_closure = [*closed, *[None] * len(given)]
    if not any(given):
        return push(rule.primal, primals, through_closure)
    explicit = [*[None] * len(closed), *given]
    if rule.is_reverse and not rule.defines_both:
        results, found = _push_by_transposing(rule, primals, explicit)
    else:
        results, found = rule.jvp(primals, explicit)
    return results, _added(found, push(rule.primal, primals, through_closure)[1]) if any(closed) else found


def _push_by_transposing(
    rule: CustomRule, primals: Sequence[Value], tangents: Tangents
) -> tuple[Sequence[Value], Tangents]:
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


_transposing: ContextVar[tuple[Any, ...]] = ContextVar("transposing", default=())


def _identity(rule: CustomRule) -> Any:
    """The same for a function that is defined anew at each call."""
    return getattr(rule.function, "__code__", rule.function)


def _is_applied_to_a_tangent(rule: CustomRule) -> bool:
    """By its own `jvp`, while that is transposed. A tape further out sees only primals, and needs the rule."""
    contexts = [local.state.context]
    while contexts[-1] is not None:
        contexts.append(contexts[-1].parent)
    return any(identity == _identity(rule) and outside in contexts for identity, outside in _transposing.get())


def record_rule(rule: CustomRule, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
    closed, given = divide(active, rule.closed)
    if not rule.is_reverse and _is_applied_to_a_tangent(rule):
        closed, given = list(active), []
    if not any(closed):
        return _record_explicit(rule, primals, active)
    results: Sequence[Value]
    results, recording = record(rule.primal, primals, closed + [False] * len(given))
    if not any(given):
        return results, active_outputs(recording), lambda cotangents, _: recording.pull(cotangents)
    results, _, explicit = _record_explicit(rule, primals, [False] * len(closed) + given)

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        return [*recording.pull(cotangents)[: rule.closed], *explicit(cotangents, wants_mask)[rule.closed :]]

    return results, [is_inexact(result.type) for result in results], pullback


def _record_explicit(rule: CustomRule, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
    if rule.is_reverse:
        results, residuals, backward = rule.forward(primals, active)
        inexact = [is_inexact(result.type) for result in results]
        return results, inexact, lambda cotangents, _: plain(backward(residuals, unmasked(cotangents)))

    outside = local.state.context
    fix = f"Make the rule linear in the tangents, or write it with xt.custom_vjp. {_ITERATIVE_FIX}"

    def linear(*seeds: Value) -> list[Value]:
        outer = _transposing.set((*_transposing.get(), (_identity(rule), outside)))
        try:
            with Linearity(Demand(rule.name, "its rule", fix)) as proof:
                results, tangents = rule.jvp(primals, proof.arguments(scattered(seeds, active)))
        finally:
            _transposing.reset(outer)
        results, tangents = list(map(proof.inner, results)), proof.proved(tangents)
        return [*results, *[tangent or result for tangent, result in zip(tangents, results)]]

    # The tangents are linear in the seeds, so a tape of them at zero is the transpose.
    found, recording = record(linear, [or_zeros(None, x.type) for x in chosen(primals, active)], masks=True)
    count = len(found) // 2

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        return scattered(recording.pull([*[None] * count, *cotangents]), active)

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
            return context.pair(*push_rule(rule, primals, tangents)) if any(tangents) else apply_rule(rule, primals)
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
    """Another rule, in another form."""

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

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        results, found = self.rule.jvp(primals[self.captured :], tangents[self.captured :])
        return self._as_declared(results), self._as_declared(found)

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        results, residuals, backward = self.rule.forward(primals[self.captured :], active[self.captured :])
        return self._as_declared(results), residuals, lambda *given: [*[None] * self.captured, *backward(*given)]

    def _as_declared(self, values: Tangents) -> list[Any]:
        types = self.graph.output_types
        if len(values) != len(types) or not all(x is None or _compatible(x.type, t) for x, t in zip(values, types)):
            raise ArgumentError(
                f"[{self.name}] The function returns {types}, but its rule returns "
                f"{[x.type for x in values if x]}. They must agree."
            )
        return [x and cast(wrap(x), type_.element)._value for x, type_ in zip(values, types)]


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
            return list(filter(None, results))

        found, have_axis = map_batch(on_one_lane, list(filter(None, values)), chosen(batched, values))
        return scattered(stack_if([True] * len(found), found, have_axis, self.size), outgoing)

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        def pushed(*lanes: Any) -> Tangents:
            results, found = self.rule.jvp(*divide(lanes, len(primals)))
            return [*results, *found]

        found = self._map(pushed, [*primals, *tangents], self.batched * 2)
        return found[: len(found) // 2], found[len(found) // 2 :]

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        inner: list[Any] = []

        def on_one_lane(*lanes: Value) -> list[Value]:
            results, residuals, backward = self.rule.forward(lanes, active)
            inner.extend((len(results), backward))
            return [*results, *residuals]

        found, have_axis = map_batch(on_one_lane, primals, self.batched)
        count, inner_backward = inner

        def backward(residuals: Sequence[Value], cotangents: Tangents) -> Tangents:
            stacks = self._map(
                lambda *lanes: inner_backward(*divide(lanes, len(residuals))),
                [*residuals, *cotangents],
                have_axis[count:] + [True] * count,
            )
            return [
                x if x is None or own else sum_op(wrap(x), axes=(0,))._value for x, own in zip(stacks, self.batched)
            ]

        return stack_if([True] * count, found[:count], have_axis[:count], self.size), found[count:], backward


class _Custom(GraphOp):
    carries_mask = True

    def resolve(self, values: Sequence[Value], params: Params) -> Call:
        """Each call has a rule of its own, which may read anything, so there is nothing to share."""
        params["rule"].is_cached |= is_recording()
        return Call(self, params, types_of(values), local.state.settings)

    def _rule(self, call: Call) -> CustomRule:
        return _Traced(call.subgraphs[0], call.params["rule"], call.params["captured"])

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> Any:
        return push_rule(self._rule(call), primals, tangents)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        return record_rule(self._rule(call), primals, active)

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        size = batch_size(values, batched)
        graph, have_axis = with_batch(call.subgraphs[0], tuple(batched), size, (True,) * len(call.results))
        rule = _Batched(self._rule(call), tuple(batched), size)
        return self.bind(values, graphs=(graph,), rule=rule, captured=0), have_axis


custom_op = _Custom(control.custom_op)
