"""Calls to the CPU kernels of the native extension."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from lowering.dtypes import TensorType
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.target import LoweringTarget

_WORTH_A_CALL = 4096  # elements
_FEW_SHARES = 16


def has_kernels(b: Builder) -> bool:
    """XLA cannot split a kernel over a mesh: every device would gather the operand, and do all the work."""
    return b.backend == "cpu" and b.target.native_kernels and not b.target.partitioned


def has_products(target: LoweringTarget) -> bool:
    """Whether the kernels that are built on matrix products can run. They need AVX2."""
    return target.backend == "cpu" and target.matmul_kernel is not None and not target.partitioned


def allocate(b: Builder, result: TensorType) -> Term:
    """A tensor whose every element will be written before any is read."""
    if not has_kernels(b) or result.size < _WORTH_A_CALL:
        return b.constant(0, result.dtype, result.shape)
    # The number keeps XLA from merging two calls, and then copying the result.
    config = (("id", next(b.numbers)),)
    return b.emit(hlo.custom_call, [], result.shape, result.dtype, target="xtensor_allocate", config=config)


def has_private_kernels(target: LoweringTarget) -> bool:
    """Whether a program may call the kernels that exports do not, and whose interfaces are therefore free to change."""
    return target.backend == "cpu" and target.native_kernels and not (target.partitioned or target.exported)


def call_in_place(name: str, x: Term, *others: Term) -> Term:
    """Runs a kernel that changes `x`. XLA copies that first if it is still needed."""
    return x.builder.emit(hlo.custom_call, [x, *others], x.shape, x.dtype, target=f"xtensor_{name}", overwrites=0)


@traced_op(type_rules.passes_on, moves=True)
def stored_op(b: Builder, x: Term) -> Term:
    return call_in_place("store", x)


def sum_of_shares(x: Term) -> Term:
    """Sums over the first axis. For a few long rows, additions are much faster than XLA's reduction."""
    if x.shape[0] > _FEW_SHARES:
        return x.sum([0])
    shares = [x.slice_axis(0, n, n + 1).reshape(x.shape[1:]) for n in range(x.shape[0])]
    return functools.reduce(operator.add, shares)


def call_kernel(name: str, operands: Sequence[Term], result: TensorType | None = None) -> Term:
    """Runs a kernel on row-major operands. By default the result has the type of the last."""
    result = result or operands[-1].var.type
    return operands[0].builder.emit(hlo.custom_call, operands, result.shape, result.dtype, target=f"xtensor_{name}")
