"""Convolution and its two transposes.

`sum(conv(x, w) * y)` is linear in each of the input `x`, the kernel `w` and the output `y`. Each op here gives its
derivative for one of the three from the other two, so their own derivatives are again these ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.expand import convolution
from lowering.expand.geometry import Geometry
from lowering.ir.ops import TracedOp
from lowering.ir.promotion import Promotion
from xtensor._core.lengths import larger
from xtensor._core.op import Typing
from xtensor._core.tensor import Tensor
from xtensor._ops.base import promoted_element
from xtensor._ops.primitives import Bilinear, batch_all, reshaped, with_axis_moved

_INPUT, _KERNEL, _OUTPUT = range(3)


class _Convolution(Bilinear):
    """Gives the tensor in `role`, from the other two in their order."""

    def __init__(self, traced: TracedOp, role: int) -> None:
        super().__init__(traced)
        self.role = role
        self.given = [other for other in range(3) if other != role]

    def _shape(self, first: Shape, second: Shape, geometry: Geometry) -> Shape:
        if self.role == _OUTPUT:
            return (first[0], *geometry.output_lengths, second[-1])
        if self.role == _INPUT:
            return (second[0], *geometry.lengths, first[-2] * geometry.groups)
        return (*geometry.window, first[-1] // larger(1, geometry.groups), second[-1])

    def infer(self, promotion: Promotion, first: TensorType, second: TensorType, geometry: Geometry) -> Typing:
        element = promotion.settled(promoted_element("conv", promotion, [first, second], "f"))
        shape = self._shape(first.shape, second.shape, geometry)
        return Typing([tensor_type(shape, element)], element.dtype, (True, True))

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, *operands: Tensor, **params: Any) -> Any:
        by_role = [*operands[: self.role], cotangent, *operands[self.role :]]
        ops = [_BY_ROLE[role] for role in self.given]
        return [op(*[by_role[n] for n in op.given], **params) if want else None for op, want in zip(ops, wanted)]

    def batch(self, batched: Sequence[bool], first: Tensor, second: Tensor, geometry: Geometry) -> Tensor:
        operands = [first, second]
        size = operands[list(batched).index(True)].shape[0]
        lane = self._shape(first.shape[batched[0] :], second.shape[batched[1] :], geometry)
        if self.role != _KERNEL and not batched[self.given.index(_KERNEL)]:  # the lanes become extra examples
            operands = [reshaped(x, (size * lane[0], *x.shape[2:])) if on else x for x, on in zip(operands, batched)]
            return reshaped(self(*operands, geometry=geometry), (size, *lane))
        # Otherwise they become extra groups. In all three tensors, the group is the major part of the last axis.
        moved = [with_axis_moved(x, 0, x.ndim - 2) for x in batch_all(batched, operands)]
        operands = [reshaped(x, (*x.shape[:-2], size * x.shape[-1])) for x in moved]
        result = self(*operands, geometry=geometry._replace(groups=geometry.groups * size))
        return with_axis_moved(reshaped(result, (*lane[:-1], size, lane[-1])), len(lane) - 1, 0)


conv_op = _Convolution(convolution.conv_op, _OUTPUT)
conv_transpose_op = _Convolution(convolution.conv_input_gradient_op, _INPUT)
_BY_ROLE = (conv_transpose_op, _Convolution(convolution.conv_kernel_gradient_op, _KERNEL), conv_op)
