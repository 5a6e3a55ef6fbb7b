"""The CPU's kernel for a product with a quantized matrix. native/quantized.h describes the codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import dtypes
from lowering.dtypes import tensor_type
from lowering.expand.conversion import convert
from lowering.expand.native_calls import call_kernel, has_products
from lowering.fast_math import Policy
from lowering.ir.kernels import Kernel
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import CallTraits
from lowering.target import LoweringTarget


@dataclasses.dataclass(frozen=True)
class QuantizedProduct(Kernel):
    """Its operands are `x`, the codes and the scales. The last axis of `x` is summed."""

    sums_along_groups: bool

    def maps(self, operand: int) -> bool:
        return operand == 0

    def serves(self, target: LoweringTarget, policy: Policy) -> bool:
        return has_products(target) and not policy.reproducible

    def expand(self, b: Builder, *operands: Term) -> Sequence[Term]:
        x, codes, scales = operands
        result = b.result
        length = x.shape[-1]
        rows = x.size // length
        form = "t" if self.sums_along_groups else "n"
        name = f"{b.target.matmul_kernel}_quantized_{form}"
        given = dtypes.bfloat16 if result.dtype is dtypes.bfloat16 else dtypes.float32
        sums = tensor_type((rows, result.shape[-1]), given.strong)
        product = call_kernel(name, [x.reshape((rows, length)), codes, scales], sums, CallTraits(reproducible=False))
        return [convert(product.reshape(result.shape), result.dtype)]
