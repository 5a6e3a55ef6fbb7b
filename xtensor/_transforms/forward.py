"""Forward mode: the context that carries a tangent beside each value."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import dtypes
from lowering.dtypes import TensorType
from xtensor._core.context import Context, Scope, apply
from xtensor._core.op import Call
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Tracer, Value
from xtensor._ops.primitives import broadcast, cast, filled, promoted_operands

Tangents = Sequence[Value | None]
# The results of an op, and their tangents.
PushedCall = tuple[Sequence[Value], Tangents]
# An op's `push_forward(call, primals, tangents)`, which runs the op itself and replaces its `jvp`.
PushForward = Callable[[Call, Sequence[Value], Tangents], PushedCall]


class Dual(Tracer):
    __slots__ = ("primal", "tangent")

    def __init__(self, context: Forward, primal: Value, tangent: Value) -> None:
        self.context = context
        self.spec = self.type = primal.type
        self.primal = primal
        self.tangent = tangent

    def underlying(self) -> Value:
        return self.primal


class Forward(Context):
    __slots__ = ()

    def pair(self, primals: Sequence[Value], tangents: Tangents) -> list[Value]:
        return [
            Dual(self, primal, tangent) if tangent is not None and is_inexact(primal.type) else primal
            for primal, tangent in zip(primals, tangents, strict=True)
        ]

    def split(self, values: Sequence[Value]) -> tuple[list[Value], list[Value | None]]:
        """Returns the values without this context's tracers, and their tangents."""
        primals = list(values)
        tangents: list[Value | None] = [None] * len(values)
        for n, value in enumerate(values):
            if type(value) is Dual and value.context is self:
                primals[n] = value.primal
                tangents[n] = value.tangent
        return primals, tangents

    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        primals, tangents = self.split(operands)
        if not call.differentiable or not any(tangents):
            return self.pass_on(call, primals)
        push_forward = call.record.push_forward
        if push_forward is None:
            push_forward = _push_with_jvp
        with Scope(self.parent, call.settings.for_library, local.state.source):
            return self.pair(*push_forward(call, primals, tangents))


def _push_with_jvp(call: Call, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
    results = apply(call, primals)
    return results, result_tangents(call, primals, results, tangents)


def result_tangents(call: Call, primals: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> Tangents:
    """Applies the op's `jvp` rule, in the compute dtype."""
    op = call.record
    operands = promoted_operands(call, primals)
    widened = [
        None if tangent is None else cast(wrap(tangent), operand._value.type.element)
        for tangent, operand in zip(tangents, operands)
    ]
    outs = [wrap(value) for value in results]
    if op.multiple_results:
        found = op.jvp(widened, outs, *operands, **call.params)
    else:
        found = [op.jvp(widened, outs[0], *operands, **call.params)]
    return [
        None if tangent is None or not is_inexact(value.type) else conform(tangent, value.type)._value
        for tangent, value in zip(found, results, strict=True)
    ]


def conform(x: Tensor, type_: TensorType) -> Tensor:
    return broadcast(cast(x, type_.element), type_.shape)


def is_inexact(type_: TensorType) -> bool:
    return type_.dtype.kind in "fc"


def tangent_type(type_: TensorType) -> TensorType:
    return type_ if is_inexact(type_) else type_.with_element(dtypes.float0.strong)


def or_zeros(tangent: Value | None, primal: TensorType) -> Value:
    return filled(tangent_type(primal), 0)._value if tangent is None else tangent


def push(
    function: Callable[..., Sequence[Value]], primals: Sequence[Value], tangents: Tangents, description: str = "jvp"
) -> tuple[list[Value], list[Value | None]]:
    """Returns the results of `function` and their tangents."""
    with Forward(description) as context:
        return context.split(function(*context.pair(primals, tangents)))
