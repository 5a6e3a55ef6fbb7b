"""Reverse mode: the context that records ops, and the walk back over them.

Most ops are simply noted on the tape, and the walk back calls their `pull_back` or `vjp`, or transposes their `jvp`. An
op that holds graphs records itself, since it must run a forward graph that also returns residuals. It has two ways:

`record_on_tape` treats the op as one step. Its pullback returns a cotangent for each operand, and the tape adds that
to whatever the operand's other uses have contributed.

`record_in_order` serves reproducible mode, where a gradient must have the same bits whether or not its ops are inside a
`jit`, a branch or a loop. Floating-point addition is not associative, so the op cannot sum its own contributions first.
Its pullback is handed each operand's cotangent so far, and adds to it one use at a time, last use first, as a tape of
the written-out graph would. For the same reason, operands or results that are one value must share one running sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from lowering.dtypes import TensorType
from lowering.ir.graph import Graph
from lowering.ir.source import Source
from xtensor._core.context import Context, Scope, current_source
from xtensor._core.lengths import for_any_lengths
from xtensor._core.op import Call, Cotangent
from xtensor._core.settings import Settings
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Tracer, Value, innermost
from xtensor._ops.primitives import add_op, broadcast, cast, max_op, promoted_operands, reshaped, sum_op, where_op
from xtensor._transforms.forward import is_inexact, or_zeros, result_tangents
from xtensor._transforms.graphs import chosen, derived, scattered
from xtensor._transforms.watching.frames import unobserved

Cotangents = Sequence[Cotangent | None]
# Takes the results' cotangents and, for each operand, whether a mask is of use to it. Returns the operands' cotangents.
Pullback = Callable[[Cotangents, Sequence[bool]], Cotangents]

# An op's `vjp(cotangent, wanted, out, *primals, **params)`. It returns a cotangent, or None, for each leading operand.
# If it returns NotImplemented, the tape transposes `jvp` instead.
Vjp = Callable[..., Sequence[Tensor | None]]
# An op's `pull_back(call, cotangent, wanted, out, *primals)`, which is a `vjp` on cotangents that keep their masks.
PullBack = Callable[..., Cotangents]

# The results of a recorded op, which of them are active, and its pullback.
TapedCall = tuple[Sequence[Value], Sequence[bool], Pullback]
# An op's `record_on_tape(call, primals, active)`.
RecordOnTape = Callable[[Call, Sequence[Value], Sequence[bool]], TapedCall]

# For each active operand, the position of the first operand that is the same value. None for an inactive operand.
Twins = Sequence[int | None]
# A `TapedCall` whose pullback takes the operands' cotangents so far after the results', and returns them added to. With
# it comes a position for each result, among the results and then the operands, of the value whose sum it shares.
OrderedTapedCall = tuple[TapedCall, Sequence[int]]
# An op's `record_in_order(call, primals, twins)`.
RecordInOrder = Callable[[Call, Sequence[Value], Twins], OrderedTapedCall]

_UNTAPED = Value()  # fills the place of a value that is not on the tape, and never gets a cotangent


class Taped(Tracer):
    """A value on a tape. `takes_mask` says that whatever made it would make use of a mask on its cotangent."""

    __slots__ = ("primal", "takes_mask")

    def __init__(self, tape: Tape, primal: Value, takes_mask: bool) -> None:
        self.context = tape
        self.spec = self.type = primal.type
        self.primal = primal
        self.takes_mask = takes_mask

    def underlying(self) -> Value:
        return self.primal


class _Entry(NamedTuple):
    """One step on a tape."""

    call: Call | None  # None where a custom rule was applied
    settings: Settings
    inputs: Sequence[Taped | None]  # None for an inactive operand
    outputs: Sequence[Value]  # the values whose cotangents the step takes
    primals: Sequence[Value]
    results: Sequence[Value]
    pullback: Pullback | None  # None if the op's rules give the derivative
    source: Source


class Recording:
    """The ops that a tape saw.

    A recording outlives its tape, which then no longer refers to it. So its buffers are freed without waiting for the
    cycle collector.
    """

    def __init__(self, inputs: Sequence[Taped | None]) -> None:
        self.inputs = inputs
        self.outputs: Sequence[Value] = ()
        self.entries: list[_Entry] = []

    def held_values(self) -> Collection[Value]:
        return [innermost(value) for entry in self.entries for value in (*entry.primals, *entry.results)]

    @unobserved
    def pull(self, cotangents: Cotangents) -> list[Cotangent | None]:
        """Returns the inputs' cotangents for these cotangents of the outputs, computed under the current context."""
        pending: dict[Value, Cotangent] = {}
        state = local.state
        with Scope(state.context, state.settings.for_library, state.source):
            for output, cotangent in zip(self.outputs, cotangents, strict=True):
                if cotangent is not None and type(output) is Taped:
                    _accumulate(pending, output, cotangent)
            for entry in reversed(self.entries):
                arriving = [pending.pop(output, None) for output in entry.outputs]
                if any(arriving):
                    state.settings = entry.settings.for_library
                    state.source = entry.source.as_backward()
                    for target, cotangent in zip(entry.inputs, _step_back(entry, arriving)):
                        if target is not None and cotangent is not None:
                            _accumulate(pending, target, cotangent)
        return [None if value is None else pending.get(value) for value in self.inputs]


class Tape(Context):
    __slots__ = ("entries",)

    entries: list[_Entry]

    def split(self, values: Sequence[Value]) -> tuple[list[Value], list[Taped | None]]:
        """Returns the values without this tape's tracers, and those tracers, with None for any other value."""
        primals = list(values)
        ours: list[Taped | None] = [None] * len(values)
        for n, value in enumerate(values):
            if type(value) is Taped and value.context is self:
                primals[n] = value.primal
                ours[n] = value
        return primals, ours

    def add_step(self, inputs: Sequence[Taped | None], primals: Sequence[Value], step: TapedCall) -> Sequence[Value]:
        """Records a step that is not an op, such as a custom rule."""
        results, active, pullback = step
        outputs = self._taped_results(results, active)
        settings = local.state.settings
        self.entries.append(_Entry(None, settings, inputs, outputs, primals, results, pullback, current_source()))
        return outputs

    def _taped_results(self, results: Sequence[Value], active: Sequence[bool]) -> list[Value]:
        return [Taped(self, value, True) if is_active else value for value, is_active in zip(results, active)]

    @unobserved
    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        primals, inputs = self.split(operands)
        if not call.differentiable or not any(inputs):
            return self.pass_on(call, primals)
        op = call.record
        if op.record_in_order is not None and (call.policy.reproducible or any(map(_is_reproducible, call.subgraphs))):
            return self._apply_in_order(op.record_in_order, call, primals, inputs)
        pullback = None
        active: Sequence[bool]
        if op.record_on_tape is None:
            results = self.pass_on(call, primals)
            active = list(map(is_inexact, call.results))
        else:
            with Scope(self.parent, call.settings.for_library, local.state.source):
                results, active, pullback = op.record_on_tape(call, primals, [x is not None for x in inputs])
        outputs = [Taped(self, value, op.carries_mask) if on else value for value, on in zip(results, active)]
        self.entries.append(_Entry(call, call.settings, inputs, outputs, primals, results, pullback, current_source()))
        return outputs

    def _apply_in_order(
        self, record_in_order: RecordInOrder, call: Call, primals: list[Value], inputs: list[Taped | None]
    ) -> Sequence[Value]:
        firsts: dict[Taped, int] = {}
        twins = tuple([None if x is None else firsts.setdefault(x, n) for n, x in enumerate(inputs)])
        with Scope(self.parent, call.settings.for_library, local.state.source):
            (results, active, pullback), same = record_in_order(call, primals, twins)
        operands = [_UNTAPED if x is None else x for x in inputs]
        candidates = self._taped_results(results, active) + operands
        outputs = [candidates[n] for n in same]
        settings = call.settings.replace(reproducible=True)
        # The operands count as outputs too, so the walk back takes their sums so far and hands them to the pullback.
        entry = _Entry(call, settings, inputs, outputs + operands, primals, results, pullback, current_source())
        self.entries.append(entry)
        return outputs


@derived
def _is_reproducible(graph: Graph) -> bool:
    return any(node.instruction.policy.reproducible for node in graph.walk())


def record(
    function: Callable[..., Sequence[Value]],
    primals: Sequence[Value],
    active: Sequence[bool] | None = None,
    description: str = "vjp",
    masks: bool = False,
) -> tuple[list[Value], Recording]:
    """Runs `function` on a tape. With `masks`, the inputs' cotangents keep their masks through broadcasts."""
    with Tape(description) as tape:
        inputs = [
            Taped(tape, value, masks) if is_inexact(value.type) and (active is None or active[n]) else None
            for n, value in enumerate(primals)
        ]
        recording = Recording(inputs)
        tape.entries = recording.entries
        arguments = [value if taped is None else taped for taped, value in zip(inputs, primals)]
        try:
            outputs = function(*arguments)
        finally:
            del tape.entries
    results, ours = tape.split(outputs)
    recording.outputs = [_UNTAPED if taped is None else taped for taped in ours]
    return results, recording


def record_as_call(
    function: Callable[..., Sequence[Value]], primals: Sequence[Value], active: Sequence[bool]
) -> TapedCall:
    """Runs `function` on a tape of its own, and returns that as one step for another tape."""
    results, recording = record(function, primals, active)

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        return recording.pull(cotangents)

    return results, active_outputs(recording), pullback


def record_as_operand(
    position: int, primals: Sequence[Value], twins: Twins, adjust: Callable[[Cotangents], Cotangents] | None = None
) -> OrderedTapedCall:
    """The `record_in_order` of a marker whose one result is the very value of its operand at `position`.

    The two share one running sum. `adjust` may move cotangents between the operands on the way back.
    """

    def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
        of_result, *of_operands = cotangents
        if of_result is not None:  # The result has taken the shared sum.
            of_operands[position] = of_result
        return of_operands if adjust is None else adjust(of_operands)

    is_active = twins[position] is not None
    same = 1 + position if is_active else 0
    return ([primals[position]], [is_active], pullback), [same]


def active_outputs(recording: Recording) -> list[bool]:
    return [value is not _UNTAPED for value in recording.outputs]


def cleared(cotangent: Cotangent) -> Tensor:
    """Returns the cotangent's value with zeros outside its mask."""
    if cotangent.cleared or cotangent.mask is None:
        return cotangent.value
    return where_op(cotangent.mask, cotangent.value, 0)


def unmasked(cotangents: Cotangents) -> list[Value | None]:
    return [None if cotangent is None else cleared(cotangent)._value for cotangent in cotangents]


def plain(values: Sequence[Value | None]) -> list[Cotangent | None]:
    """Returns the values as cotangents without masks."""
    return [None if value is None else Cotangent(wrap(value)) for value in values]


def _step_back(entry: _Entry, arriving: Cotangents) -> Cotangents:
    """Returns the cotangents of a step's operands, given those `arriving` at its outputs."""
    if entry.pullback is not None:
        return entry.pullback(arriving, [x is not None and x.takes_mask for x in entry.inputs])
    call = entry.call
    assert call is not None
    op = call.record
    wanted = [x is not None for x in entry.inputs]
    operands = promoted_operands(call, entry.primals)
    outs = list(map(wrap, entry.results))
    if op.pull_back is not None:
        return op.pull_back(call, arriving[0], wanted, outs[0], *operands)
    if op.vjp is not None:
        values = [None if cotangent is None else cleared(cotangent) for cotangent in arriving]
        if op.multiple_results:
            found = op.vjp(values, wanted, outs, *operands, **call.params)
        else:
            found = op.vjp(values[0], wanted, outs[0], *operands, **call.params)
        if found is not NotImplemented:
            return [None if x is None else Cotangent(x) for x in found]
    jvp = functools.partial(result_tangents, call, entry.primals, entry.results)
    return transpose(jvp, entry.primals, wanted, arriving)


def transpose(
    linear: Callable[[list[Value | None]], Sequence[Value | None]],
    primals: Sequence[Value],
    wanted: Sequence[bool],
    cotangents: Cotangents,
) -> Cotangents:
    """Pulls `cotangents` back through a linear function of the wanted primals' tangents, by taping it at zero."""

    def of_wanted(*tangents: Value) -> list[Value]:
        return [_UNTAPED if value is None else value for value in linear(scattered(tangents, wanted))]

    zeros = [or_zeros(None, x.type) for x in chosen(primals, wanted)]
    _, recording = record(of_wanted, zeros, masks=True)
    return scattered(recording.pull(cotangents), wanted)


def _accumulate(pending: dict[Value, Cotangent], target: Taped, cotangent: Cotangent) -> None:
    cotangent = _fit(cotangent, target.type, target.takes_mask)
    earlier = pending.get(target)
    pending[target] = cotangent if earlier is None else added(earlier, cotangent, target.type, target.takes_mask)


def added(first: Cotangent, second: Cotangent, type_: TensorType, keep_mask: bool = True) -> Cotangent:
    mask = None
    if keep_mask and first.mask is not None and second.mask is not None:
        mask = first.mask | second.mask
    total = add_op(cleared(first), cleared(second))
    return Cotangent(cast(total, type_.element), mask)


def sum_if_present(first: Cotangent | None, second: Cotangent | None, type_: TensorType) -> Cotangent | None:
    """Like `added`, where either cotangent may be absent."""
    if first is None:
        return second
    if second is None:
        return first
    return added(first, second, type_)


@for_any_lengths
def _fit(cotangent: Cotangent, type_: TensorType, keep_mask: bool) -> Cotangent:
    """Gives a cotangent its primal's type. It sums over the broadcast axes first, while the dtype is still wide."""
    value, mask, is_cleared = cotangent
    if value._value.type is type_:
        return cotangent
    if value.shape != type_.shape:
        value = cleared(cotangent)
        extra = value.ndim - type_.ndim
        lengths = zip(value.shape[extra:], type_.shape)
        if extra < 0 or any(have == 1 and want != 1 for have, want in lengths):
            return _fit(Cotangent(broadcast(value, type_.shape)), type_, keep_mask)
        axes = tuple(
            axis for axis, length in enumerate(value.shape) if axis < extra or length != type_.shape[axis - extra]
        )
        if keep_mask and mask is not None and value.size > 0:
            mask = reshaped(max_op(mask, axes=axes), type_.shape)
        else:
            mask = None
        value = reshaped(sum_op(value, axes=axes), type_.shape)
        is_cleared = True
    return Cotangent(cast(value, type_.element), mask, is_cleared)
