"""The CPU's kernels for attention and its gradient. native/attention.h describes their operands."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Shape, TensorType, tensor_type
from lowering.expand.conversion import convert
from lowering.expand.native_calls import has_products, sum_of_shares
from lowering.fast_math import Policy
from lowering.ir.kernels import Kernel
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.target import LoweringTarget

_QUERIES_OF_A_SHARE = 96  # at least


@dataclasses.dataclass(frozen=True)
class Attention(Kernel):
    """Its operands are the scale, q, k and v, and then the bias and the mask that it has."""

    lead: int | None  # query `i` sees the keys up to `i + lead`
    stages: tuple[tuple[int, int], ...]  # runs of queries: the length of each, and the keys that its formula reads
    has_bias: bool
    has_mask: bool
    # If the operands are padded, the last holds the `limits` of native/attention.h, in place of `lead` and `stages`.
    takes_limits: bool = dataclasses.field(default=False, repr=False)

    def serves(self, target: LoweringTarget, policy: Policy) -> bool:
        return has_products(target)

    def expand(self, b: Builder, *operands: Term) -> Sequence[Term]:
        (out,) = self.call(b, "attention", operands, [], [b.result.shape])
        return [convert(out, b.result.dtype)]

    def call(
        self, b: Builder, name: str, operands: Sequence[Term], more: Sequence[Term], shapes: Sequence[Shape]
    ) -> list[Term]:
        scale, q, k, v, *optional = operands
        given_limits = optional.pop() if self.takes_limits else None
        bias = _for_each_key(optional[0] if self.has_bias else None, k, dtypes.float32)
        mask = _for_each_key(optional[-1] if self.has_mask else None, k, dtypes.bool_)
        scale = convert(scale, dtypes.float32)
        limits = self._limits(b, k.shape[2]) if given_limits is None else given_limits
        given = [q, k, v, mask, bias, scale, limits, *more]
        results = [tensor_type(shape, dtypes.float32.strong) for shape in shapes]
        return b.emit_many(hlo.custom_call, given, results, target=f"xtensor_{b.target.matmul_kernel}_{name}")

    def _limits(self, b: Builder, keys: int) -> Term:
        if self.lead is None:
            return b.constant(0, dtypes.int32, (0, 2))
        lengths, read = zip(*self.stages)
        seen = np.clip(np.arange(sum(lengths)) + self.lead + 1, 0, keys)
        limits = np.stack([seen, np.repeat(read, lengths)], axis=1).astype(np.int32)
        return b.emit(hlo.constant, [], limits.shape, dtypes.int32, data=limits.tobytes())


def _for_each_key(x: Term | None, k: Term, dtype: DType) -> Term:
    if x is None:
        return k.builder.constant(0, dtype, (1, 1, 1, 0))
    x = convert(x, dtype).reshape((1,) * (4 - x.ndim) + x.shape)
    return x.broadcast((*x.shape[:3], k.shape[2]), range(4))


@dataclasses.dataclass(frozen=True)
class AttentionGradient(Kernel):
    """Its operands are the cotangent, and then those of `forward`. It gives the gradients that are `wanted`."""

    forward: Attention
    wanted: tuple[bool, ...]  # of q, k, v and the bias

    def serves(self, target: LoweringTarget, policy: Policy) -> bool:
        return has_products(target)

    def expand(self, b: Builder, *operands: Term) -> Sequence[Term]:
        cotangent, _, q, k, v = operands[:5]
        shares = _shares(q.shape, k.shape, b.target.cores)
        shapes = [q.shape, (shares, *k.shape), (shares, *v.shape)]
        of_bias = self.forward.has_bias and self.wanted[3]
        if of_bias:
            shapes.append((*q.shape[:3], k.shape[2]))
        found = self.forward.call(b, "attention_gradient", operands[1:], [cotangent], shapes)
        found[1:3] = map(sum_of_shares, found[1:3])
        return [_summed_to(x, result) for x, result in zip(compress(found, self.wanted), b.results, strict=True)]


def _shares(q: Shape, k: Shape, cores: int) -> int:
    """Threads that work on the same keys each sum their own gradients. With this many, every core has equal work."""
    groups, queries = k[0] * k[1], q[1] // k[1] * q[2]
    if groups >= 4 * cores:
        return 1
    return max(min(cores // math.gcd(groups, cores), math.ceil(4 * cores / groups), queries // _QUERIES_OF_A_SHARE), 1)


def _summed_to(x: Term, result: TensorType) -> Term:
    padded = (1,) * (x.ndim - result.ndim) + result.shape
    axes = [axis for axis in range(x.ndim) if x.shape[axis] != padded[axis]]
    return convert((x.sum(axes) if axes else x).reshape(result.shape), result.dtype)
