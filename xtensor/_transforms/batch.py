"""Batching: the context whose values carry a hidden leading axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering.dtypes import TensorType
from lowering.ir.checks import fitting_range
from xtensor._core.context import Context, Scope
from xtensor._core.op import Call
from xtensor._core.state import local
from xtensor._core.tensor import wrap
from xtensor._core.values import Tracer, Value
from xtensor._ops.primitives import adapted, cast, promoted_operands, with_batch_axis

# The results of a batched op, and which of them have the batch axis.
BatchedCall = tuple[Sequence[Value], Sequence[bool]]
# An op's `batch_call(call, values, batched)`, which replaces its `batch`. The values marked in `batched` have the axis.
BatchCall = Callable[[Call, Sequence[Value], Sequence[bool]], BatchedCall]


class Batched(Tracer):
    """One lane of `stacked`, which has this value's dtype, though not always its weakness."""

    __slots__ = ("stacked",)

    def __init__(self, context: Batch, stacked: Value, type_: TensorType) -> None:
        self.context = context
        self.spec = self.type = type_
        self.stacked = stacked

    def origin(self) -> str:
        return f"batched by {self.context.description}, and has a different value in each lane."


class Batch(Context):
    __slots__ = ()

    def split(self, values: Sequence[Value]) -> tuple[list[Value], list[bool]]:
        """Returns the values without this context's tracers, and which of them have the batch axis."""
        unwrapped = list(values)
        batched = [False] * len(values)
        for n, value in enumerate(values):
            if type(value) is Batched and value.context is self:
                unwrapped[n] = value.stacked
                batched[n] = True
        return unwrapped, batched

    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        values, batched = self.split(operands)
        if not any(batched):
            return self.pass_on(call, operands)
        op = call.record
        with Scope(self.parent, call.settings.for_library, local.state.source):
            if op.batch_call is not None:
                results, have_axis = op.batch_call(call, values, batched)
            else:
                operands_cast = promoted_operands(call, _narrowed(call, values, batched))
                found = op.batch(batched, *operands_cast, **call.params)
                tensors = found if op.multiple_results else [found]
                results = [
                    x._value if x.dtype is type_.dtype else cast(x, type_.dtype.strong)._value
                    for x, type_ in zip(tensors, call.results, strict=True)
                ]
                have_axis = [True] * len(results)
        return [
            Batched(self, result, type_) if has_axis else result
            for result, type_, has_axis in zip(results, call.results, have_axis)
        ]


def _narrowed(call: Call, values: Sequence[Value], batched: Sequence[bool]) -> list[Value]:
    """Converts each weak, batched operand that may overflow the compute dtype, with an op that checks that it fits.

    A batching rule gets its operands already cast, so the op itself can no longer make that check.
    """
    values = list(values)
    if call.compute is None:
        return values
    for n, (type_, promoted) in enumerate(zip(call.operands, call.promoted)):
        if batched[n] and promoted and type_.weak and fitting_range(type_.dtype, call.compute):
            weak = cast(wrap(values[n]), type_.dtype.weak)
            values[n] = adapted(weak, call.compute.strong)._value
    return values


def stacked_type(type_: TensorType, size: int) -> TensorType:
    """Returns the type of `size` values of `type_`, stacked along a new leading axis."""
    element = type_.dtype.strong if type_.scalar else type_.element
    return type_.with_shape((size, *type_.shape)).with_element(element)


def row_type(stack: TensorType) -> TensorType:
    """Returns the type of one slice along the leading axis."""
    return stack.with_shape(stack.shape[1:])


def batch_size(values: Sequence[Value], batched: Sequence[bool]) -> int:
    return values[list(batched).index(True)].type.shape[0]


def stack_if(wanted: Sequence[bool], values: Sequence[Value], batched: Sequence[bool], size: int) -> list[Value]:
    """Gives the batch axis to the wanted values that lack it."""
    return [
        with_batch_axis(wrap(value), size)._value if want and not has_axis else value
        for want, value, has_axis in zip(wanted, values, batched, strict=True)
    ]


def map_batch(
    function: Callable[..., Sequence[Value]],
    values: Sequence[Value],
    batched: Sequence[bool],
    description: str = "vmap",
) -> tuple[list[Value], list[bool]]:
    """Calls `function` on one lane of the batched values. Returns its results, and which have the batch axis."""
    with Batch(description) as context:
        lanes = [
            Batched(context, value, row_type(value.type)) if has_axis else value
            for value, has_axis in zip(values, batched, strict=True)
        ]
        return context.split(function(*lanes))
