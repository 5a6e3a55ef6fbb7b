"""Reverse mode: the context that records ops, and the walk back over them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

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
# Takes the results' cotangents, and says for each operand whether a mask is of use to it.
Pullback = Callable[[Cotangents, Sequence[bool]], Cotangents]
TapedCall = tuple[Sequence[Value], Sequence[bool], Pullback]  # results, which of them are active, and the way back
# In reproducible mode, the way back takes the operands' cotangents so far after the results', and adds to them.
# Each result also has the position, among the results and then the operands, of one that is the same value.
OrderedTapedCall = tuple[TapedCall, Sequence[int]]


class Taped(Tracer):
    """`takes_mask` says that whatever made this value would make use of a mask on its cotangent."""

    __slots__ = ("primal", "takes_mask")

    def __init__(self, tape: Tape, primal: Value, takes_mask: bool) -> None:
        self.context = tape
        self.spec = self.type = primal.type
        self.primal = primal
        self.takes_mask = takes_mask

    def underlying(self) -> Value:
        return self.primal


class _Entry(NamedTuple):
    call: Call | None  # None where a custom rule was applied
    settings: Settings
    inputs: Sequence[Taped | None]
    outputs: Sequence[Value]
    primals: Sequence[Value]
    results: Sequence[Value]
    pullback: Pullback | None
    source: Source


class Recording:
    """The ops that a tape saw. It outlives the tape's context, and the tape does not refer back to it then, so
    that its buffers are freed without waiting for the cycle collector."""

    def __init__(self, inputs: Sequence[Taped | None]) -> None:
        self.inputs = inputs
        self.outputs: Sequence[Value] = ()
        self.entries: list[_Entry] = []

    def held_values(self) -> Collection[Value]:
        return [innermost(value) for entry in self.entries for value in (*entry.primals, *entry.results)]

    @unobserved
    def pull(self, cotangents: Cotangents) -> list[Cotangent | None]:
        """The inputs' cotangents, computed under the current context."""
        pending: dict[Value, Cotangent] = {}
        state = local.state
        with Scope(state.context, state.settings.for_library, state.source):
            for output, cotangent in zip(self.outputs, cotangents, strict=True):
                if cotangent is not None and type(output) is Taped:
                    _accumulate(pending, output, cotangent)
            for entry in reversed(self.entries):
                arriving = [pending.pop(output, None) for output in entry.outputs]
                if any(arriving):
                    state.settings, state.source = entry.settings.for_library, entry.source.as_backward()
                    for target, cotangent in zip(entry.inputs, _step_back(entry, arriving)):
                        if target is not None and cotangent is not None:
                            _accumulate(pending, target, cotangent)
        return [pending.get(value) if value else None for value in self.inputs]


class Tape(Context):
    __slots__ = ("entries",)

    entries: list[_Entry]

    def split(self, values: Sequence[Value]) -> tuple[list[Value], list[Taped | None]]:
        primals = list(values)
        ours: list[Taped | None] = [None] * len(values)
        for n, value in enumerate(values):
            if type(value) is Taped and value.context is self:
                primals[n] = value.primal
                ours[n] = value
        return primals, ours

    def add_step(self, inputs: Sequence[Taped | None], primals: Sequence[Value], step: TapedCall) -> Sequence[Value]:
        """Records a step that is not an op."""
        results, active, pullback = step
        outputs = [Taped(self, value, True) if on else value for value, on in zip(results, active)]
        settings = local.state.settings
        self.entries.append(_Entry(None, settings, inputs, outputs, primals, results, pullback, current_source()))
        return outputs

    @unobserved
    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        primals, inputs = self.split(operands)
        if not call.differentiable or not any(inputs):
            return self.pass_on(call, primals)
        op, pullback = call.record, None
        if op.record_in_order is not None and (call.policy.reproducible or any(map(_is_reproducible, call.subgraphs))):
            return self._apply_in_order(call, primals, inputs)
        active: Sequence[bool]
        if op.record_on_tape is None:
            results = self.pass_on(call, primals)
            active = list(map(is_inexact, call.results))
        else:
            # `record_on_tape(call, primals, active)` gives a Step.
            with Scope(self.parent, call.settings.for_library, local.state.source):
                results, active, pullback = op.record_on_tape(call, primals, [x is not None for x in inputs])
        outputs = [Taped(self, value, op.carries_mask) if on else value for value, on in zip(results, active)]
        self.entries.append(_Entry(call, call.settings, inputs, outputs, primals, results, pullback, current_source()))
        return outputs

    def _apply_in_order(self, call: Call, primals: list[Value], inputs: list[Taped | None]) -> Sequence[Value]:
        """Contributions to a value are added as if the op's graphs were written out: one at a time, last use first."""
        firsts: dict[Taped, int] = {}
        # `record_in_order(call, primals, twins)` gives an OrderedStep. An active operand's twin is its first position.
        twins = tuple([None if x is None else firsts.setdefault(x, n) for n, x in enumerate(inputs)])
        with Scope(self.parent, call.settings.for_library, local.state.source):
            (results, active, pullback), same = call.record.record_in_order(call, primals, twins)
        made = [Taped(self, value, True) if on else value for value, on in zip(results, active)]
        operands = [x or _UNTAPED for x in inputs]
        outputs = [(made + operands)[n] for n in same]
        settings, source = call.settings.replace(reproducible=True), current_source()
        self.entries.append(_Entry(call, settings, inputs, outputs + operands, primals, results, pullback, source))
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
    """Runs `function` on a tape. With `masks`, the inputs' cotangents keep theirs through broadcasts."""
    with Tape(description) as tape:
        inputs = [
            Taped(tape, value, masks) if is_inexact(value.type) and (active is None or active[n]) else None
            for n, value in enumerate(primals)
        ]
        recording = Recording(inputs)
        tape.entries = recording.entries
        try:
            outputs = function(*[taped or value for taped, value in zip(inputs, primals)])
        finally:
            del tape.entries
    results, ours = tape.split(outputs)
    recording.outputs = [taped or _UNTAPED for taped in ours]
    return results, recording


_UNTAPED = Value()


def active_outputs(recording: Recording) -> list[bool]:
    return [value is not _UNTAPED for value in recording.outputs]


def cleared(cotangent: Cotangent) -> Tensor:
    """The cotangent with zeros outside its mask."""
    if cotangent.cleared or cotangent.mask is None:
        return cotangent.value
    return where_op(cotangent.mask, cotangent.value, 0)


def unmasked(cotangents: Cotangents) -> list[Value | None]:
    return [None if cotangent is None else cleared(cotangent)._value for cotangent in cotangents]


def plain(values: Sequence[Value | None]) -> list[Cotangent | None]:
    return [None if value is None else Cotangent(wrap(value)) for value in values]


def _step_back(entry: _Entry, arriving: Cotangents) -> Cotangents:
    if entry.pullback is not None:
        return entry.pullback(arriving, [x is not None and x.takes_mask for x in entry.inputs])
    call = entry.call
    assert call is not None
    op = call.record
    wanted = [x is not None for x in entry.inputs]
    operands = promoted_operands(call, entry.primals)
    outs = list(map(wrap, entry.results))
    if op.pull_back is not None:
        # `pull_back(call, cotangent, wanted, out, *primals)` is `vjp` on cotangents that keep their masks.
        return op.pull_back(call, arriving[0], wanted, outs[0], *operands)
    if op.vjp is not None:
        values = [None if cotangent is None else cleared(cotangent) for cotangent in arriving]
        given: Any = (values, outs) if op.multiple_results else (values[0], outs[0])
        found = op.vjp(given[0], wanted, given[1], *operands, **call.params)
        if found is not NotImplemented:
            return [None if x is None else Cotangent(x) for x in found]
    return transpose(
        functools.partial(result_tangents, call, entry.primals, entry.results), entry.primals, wanted, arriving
    )


def transpose(
    linear: Callable[[list[Value | None]], Sequence[Value | None]],
    primals: Sequence[Value],
    wanted: Sequence[bool],
    cotangents: Cotangents,
) -> Cotangents:
    """Pulls `cotangents` back through a linear function of the wanted primals' tangents, by taping it at zero."""

    def at(*tangents: Value) -> list[Value]:
        return [value or _UNTAPED for value in linear(scattered(tangents, wanted))]

    _, recording = record(at, [or_zeros(None, x.type) for x in chosen(primals, wanted)], masks=True)
    return scattered(recording.pull(cotangents), wanted)


def _accumulate(pending: dict[Value, Cotangent], target: Taped, cotangent: Cotangent) -> None:
    cotangent = _fit(cotangent, target.type, target.takes_mask)
    earlier = pending.get(target)
    pending[target] = cotangent if earlier is None else added(earlier, cotangent, target.type, target.takes_mask)


def added(first: Cotangent, second: Cotangent, type_: TensorType, keep_mask: bool = True) -> Cotangent:
    mask = first.mask | second.mask if keep_mask and first.mask is not None and second.mask is not None else None
    return Cotangent(cast(add_op(cleared(first), cleared(second)), type_.element), mask)


@for_any_lengths
def _fit(cotangent: Cotangent, type_: TensorType, keep_mask: bool) -> Cotangent:
    """Sums a cotangent over the axes that were broadcast, while it is wide, and then narrows it."""
    value, mask, is_cleared = cotangent
    if value._value.type is type_:
        return cotangent
    if value.shape != type_.shape:
        value = cleared(cotangent)
        if value.ndim < type_.ndim or any(n == 1 != m for n, m in zip(value.shape[::-1], type_.shape[::-1])):
            return _fit(Cotangent(broadcast(value, type_.shape)), type_, keep_mask)
        extra = value.ndim - type_.ndim
        axes = tuple(a for a, n in enumerate(value.shape) if a < extra or n != type_.shape[a - extra])
        keep_mask = keep_mask and mask is not None and value.size > 0
        mask = reshaped(max_op(mask, axes=axes), type_.shape) if keep_mask else None
        value, is_cleared = reshaped(sum_op(value, axes=axes), type_.shape), True
    return Cotangent(cast(value, type_.element), mask, is_cleared)
