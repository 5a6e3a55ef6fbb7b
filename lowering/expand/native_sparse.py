"""The CPU's kernel for a sparse matrix times a dense one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from lowering.expand.indexing import positions_in
from lowering.expand.native_calls import call_kernel, has_private_kernels
from lowering.fast_math import Policy
from lowering.ir.kernels import Kernel
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import CallTraits
from lowering.target import LoweringTarget


@dataclasses.dataclass(frozen=True)
class SparseProduct(Kernel):
    """Computes `table.at[rows].add(weights * x[columns])`, and takes its operands in that order."""

    scatter_mode: str
    gather_mode: str

    def serves(self, target: LoweringTarget, policy: Policy) -> bool:
        return has_private_kernels(target) and not policy.reproducible

    def expand(self, b: Builder, *operands: Term) -> Sequence[Term]:
        table, rows, weights, x, columns = operands
        count = rows.size
        width = table.size // table.shape[0]
        rows, _ = positions_in(table, [rows], (0,), clip=self.scatter_mode == "clip")
        columns, _ = positions_in(x, [columns], (0,), clip=self.gather_mode == "clip")
        missing = b.constant(0 if self.gather_mode == "zero" else math.nan, x.dtype, (width,))
        initial = table.reshape((table.shape[0], width))
        dense = x.reshape((x.shape[0], width))
        result = initial.var.type
        if table.literal is not None:  # one row stands for all
            initial = b.constant(table.literal, table.dtype, (1, width))
        weights, rows, columns = (z.reshape((count,)) for z in (weights, rows, columns))
        given = [initial, dense, weights, missing, rows, columns]
        found = call_kernel("sparse_product", given, result, CallTraits(reproducible=False))
        return [found.reshape(table.shape)]
