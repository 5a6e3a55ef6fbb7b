"""Offers the CPU's fused kernels in place of attention's formula and its gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import xtensor as xt
from lowering import dtypes
from lowering.expand.native_attention import Attention, AttentionGradient
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._transforms.composite import is_staged, offer, with_gradient_kernel
from xtensor.nn._attention_blocks import is_long, stages_of

_DTYPES = (dtypes.float32, dtypes.bfloat16, dtypes.float16)
Formula = Callable[
    [Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor], Tensor
]  # of q, k, v, mask, bias, scale


def has_kernel(q: Tensor, k: Tensor, v: Tensor, scale: Tensor | float) -> bool:
    if not is_staged() or xt.config.reproducible:
        return False
    if xt.result_type(xt.float32, scale) is not dtypes.float32:
        return False
    return q.dtype in _DTYPES and q.dtype is k.dtype is v.dtype and q.size > 0 and v.size > 0


@dataclasses.dataclass(frozen=True)
class _Gradient:
    forward: Attention
    takes_bias: bool

    def __call__(self, wanted: tuple[bool, ...]) -> AttentionGradient | None:
        of_scale, *of_tensors = wanted
        if of_scale or (self.forward.has_bias and of_tensors[3] and not self.takes_bias):
            return None
        return AttentionGradient(self.forward, tuple(of_tensors))


def with_kernels(
    formula: Formula,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | float,
    lead: int | None,
) -> Tensor:
    def of_operands(scale: Tensor, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor) -> Tensor:
        return formula(q, k, v, mask, None if bias is None else optional[0], scale)

    stages = tuple([(stage.stop - stage.start, stage.keys) for stage in stages_of(q, k, lead)])
    kernel = Attention(lead, stages, has_bias=bias is not None, has_mask=mask is not None)
    operands = [as_tensor(scale, "attention"), q, k, v, *[x for x in (bias, mask) if x is not None]]
    # The gradient of the bias is summed from that of all the scores, which long attention must not hold.
    takes_bias = not is_long(q, k) or (bias is not None and bias.ndim > 1 and bias.shape[-2] > 1)
    result = q._value.type.with_shape((*q.shape[:3], v.shape[3]))
    out = with_gradient_kernel(of_operands, operands, result, _Gradient(kernel, takes_bias))
    return offer(kernel, [out], operands)[0]
