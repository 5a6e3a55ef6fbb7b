"""Composite ops: a formula of ordinary ops, whose results a kernel may compute in its place.

The formula is traced like any other code, so it gives the derivatives, the batching, the reference and the fallback. A
node after it offers the kernel, and the `choose_kernels` pass keeps one of the two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering.dtypes import TensorType
from lowering.expand import composite, control
from lowering.ir.kernels import Kernel
from lowering.ir.promotion import Promotion
from xtensor._core.op import Call, Cotangent, Op, Typing
from xtensor._core.stage import Stage
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops.primitives import filled
from xtensor._transforms.batch import batch_size, stack_if
from xtensor._transforms.forward import Tangents, is_inexact
from xtensor._transforms.graphs import chosen, present, scattered
from xtensor._transforms.tape import Cotangents, TapedCall, cleared

# Takes a flag for each operand whose gradient is wanted. Gives the kernel for those, if there is one.
GradientKernel = Callable[[tuple[bool, ...]], Kernel | None]


class _PassesOn(Op):
    """Gives its first `count` operands. Derivatives pass through unchanged."""

    multiple_results = True
    carries_mask = True

    def infer(self, promotion: Promotion, *operands: TensorType, count: int, **_: object) -> Typing:
        return Typing(operands[:count])

    def push_forward(
        self, call: Call, primals: Sequence[Value], tangents: Tangents
    ) -> tuple[Sequence[Value], Tangents]:
        return self.again(call, primals), tangents[: len(call.results)]

    def again(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        """The results, for the contexts further out."""
        return operands[: len(call.results)]

    def batch_call(
        self, call: Call, values: Sequence[Value], batched: Sequence[bool]
    ) -> tuple[Sequence[Value], Sequence[bool]]:
        return values[: len(call.results)], batched[: len(call.results)]


class _Composite(_PassesOn):
    def again(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        return self.bind(operands, **call.params)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        count = len(call.results)
        return self.again(call, primals), active[:count], lambda cotangents, _: cotangents

    def batch_call(
        self, call: Call, values: Sequence[Value], batched: Sequence[bool]
    ) -> tuple[Sequence[Value], Sequence[bool]]:
        count = len(call.results)
        kernel = call.params["kernel"]
        mapped = [n < count or kernel.maps(n - count) for n in range(len(values))]
        if not all(chosen(mapped, batched)):
            return super().batch_call(call, values, batched)
        return self.again(call, stack_if(mapped, values, batched, batch_size(values, batched))), [True] * count


class _Entrance(_PassesOn):
    """Stands before a formula. Its first operand is a stand-in for the formula's result, whose cotangent `_Exit` sends
    back here, so the kernel of the gradient can be offered where the formula's own gradients arrive.

    Only the innermost derivative sees it. Those further out also send cotangents to values inside the formula.
    """

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        def pullback(cotangents: Cotangents, _: Sequence[bool]) -> Cotangents:
            of_result, *of_operands = cotangents
            wanted = present(of_operands)
            kernel = call.params["gradient"](wanted) if of_result is not None and any(wanted) else None
            if of_result is None or kernel is None:
                return [None, *of_operands]
            formulas = list(filter(None, of_operands))
            cleared_formulas = list(map(cleared, formulas))
            operands = [cleared(of_result), *map(wrap, primals[1:])]
            offered = offer(kernel, cleared_formulas, operands)
            return [None, *scattered([Cotangent(x, old.mask) for x, old in zip(offered, formulas)], wanted)]

        return primals, [is_inexact(primals[0].type), *active[1:]], pullback


class _Exit(_PassesOn):
    """Gives a formula's result, and sends its cotangent to the stand-in as well."""

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        return primals[:1], active[:1], lambda cotangents, _: [cotangents[0], cotangents[0]]


_composite_op = _Composite(composite.composite_op)
_entrance_op = _Entrance(control.marker_op)
_exit_op = _Exit(control.marker_op)


def offer(kernel: Kernel, results: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    """The `results` of a formula, which `kernel` may compute from `operands` instead."""
    return _composite_op(*results, *operands, count=len(results), kernel=kernel)


def with_gradient_kernel(
    formula: Callable[..., Tensor], operands: Sequence[Tensor], result: TensorType, gradient: GradientKernel
) -> Tensor:
    """`formula(*operands)`, which must read no other tensor. The kernel gets the cotangent, and then the operands."""
    stand_in, *entered = _entrance_op(filled(result, 0), *operands, count=1 + len(operands), gradient=gradient)
    return _exit_op(formula(*entered), stand_in, count=1)[0]


def is_staged() -> bool:
    """Whether ops go into a graph. If they run one by one, a formula has run by the time that its kernel is offered."""
    context = local.state.context
    while context is not None and not isinstance(context, Stage):
        context = context.parent
    return context is not None
