"""cuDNN's fused attention and its gradient. The last operand, a bias of four axes, is optional."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.expand import fused_attention
from lowering.expand.fused_attention import refused
from lowering.ir.promotion import Promotion
from xtensor._core.op import Op, Typing
from xtensor._core.tensor import Tensor
from xtensor._ops.primitives import batch_all, broadcast, reshaped, sum_op
from xtensor._ops.shapes import concat, index_along
from xtensor.errors import ArgumentError

# Before cuDNN 9.25, a repeatable backward call on Hopper takes 2 bytes of workspace for each of its scores.
_MOST_SCORES = 2**28


class _Kernel(Op):
    multiple_results = True

    def jvp(self, *_: Any, **params: Any) -> Any:
        raise ArgumentError(refused("has a first reverse-mode derivative only"))

    def batch(self, batched: Sequence[bool], *operands: Tensor, **params: Any) -> Any:
        whole = batch_all(batched, operands)
        size, examples = whole[0].shape[:2]
        spread = [broadcast(x, (size, examples, *x.shape[2:])) for x in whole]  # the examples may share a bias
        results = self(*[reshaped(x, (size * examples, *x.shape[2:])) for x in spread], **params)
        results = [reshaped(y, (size, examples, *y.shape[1:])) for y in results]
        if params.get("of_bias") and whole[-1].shape[1] != examples:
            results[-1] = reshaped(sum_op(results[-1], axes=(1,)), whole[-1].shape)
        return results


class _Forward(_Kernel):
    def infer(self, promotion: Promotion, q: TensorType, *others: TensorType, **params: Any) -> Typing:
        return Typing([q, tensor_type(q.shape[:3], dtypes.float32.strong)])

    def vjp(self, cotangents: Any, wanted: Sequence[bool], out: Any, *operands: Tensor, **params: Any) -> Any:
        return backward_op(*out, cotangents[0], *operands, **params, of_bias=any(wanted[3:]))


class _Backward(_Kernel):
    """Takes the forward results, the output's cotangent, and the forward operands."""

    def infer(self, promotion: Promotion, *operands: TensorType, **params: Any) -> Typing:
        return Typing(operands[3 : 6 + params["of_bias"]])

    def __call__(self, *operands: Tensor, **params: Any) -> Any:
        """Halves the batch, and then the heads, until each call's workspace is small."""
        q, k = operands[3:5]
        axis = 0 if q.shape[0] > 1 else 1
        groups = k.shape[axis]
        if groups == 1 or math.prod(q.shape[:3]) * k.shape[2] <= _MOST_SCORES:
            return super().__call__(*operands, **params)

        def part(x: Tensor, start: int, stop: int) -> Tensor:
            each = x.shape[axis] // groups  # 0 for a shared bias
            return index_along(x, axis, slice(start * each, stop * each)) if each else x

        bounds = (0, groups // 2), (groups // 2, groups)
        halves = [self(*[part(x, *ends) for x in operands], **params) for ends in bounds]
        gradients = []
        for x, first, second in zip(operands[3:], *halves):
            is_shared = x.shape[axis] <= 1
            gradients.append(first + second if is_shared else concat([first, second], axis=axis))
        return gradients


forward_op = _Forward(fused_attention.cudnn_attention_op)
backward_op = _Backward(fused_attention.cudnn_attention_gradient_op)
