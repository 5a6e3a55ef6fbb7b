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

# The default traits. A kernel whose bits depend on the machine, as those of a float product do, must declare its own.
_PLAIN_KERNEL = hlo.CallTraits(reproducible=True)


def _is_one_cpu(target: LoweringTarget) -> bool:
    """XLA cannot split a kernel over a mesh: every device would gather the operand, and do all the work."""
    return target.backend == "cpu" and not target.partitioned


def has_kernels(target: LoweringTarget) -> bool:
    return target.native_kernels and _is_one_cpu(target)


def has_private_kernels(target: LoweringTarget) -> bool:
    """Whether a program may call the kernels that exports do not, and whose interfaces are therefore free to change."""
    return has_kernels(target) and not target.exported


def has_products(target: LoweringTarget) -> bool:
    """Whether the kernels that are built on matrix products can run. They need AVX2."""
    return target.matmul_kernel is not None and _is_one_cpu(target)


def _call(
    b: Builder, name: str, operands: Sequence[Term], result: TensorType, traits: hlo.CallTraits, **params: object
) -> Term:
    target = f"xtensor_{name}"
    return b.emit(hlo.custom_call, operands, result.shape, result.dtype, target=target, traits=traits, **params)


def call_kernel(
    name: str, operands: Sequence[Term], result: TensorType | None = None, traits: hlo.CallTraits = _PLAIN_KERNEL
) -> Term:
    """Runs a kernel on row-major operands. By default the result has the type of the last operand."""
    if result is None:
        result = operands[-1].var.type
    return _call(operands[0].builder, name, operands, result, traits)


def call_in_place(name: str, x: Term, *others: Term) -> Term:
    """Runs a kernel that overwrites `x`. XLA copies `x` first if it is still needed."""
    return _call(x.builder, name, [x, *others], x.var.type, _PLAIN_KERNEL, overwrites=0)


def allocate(b: Builder, result: TensorType) -> Term:
    """A tensor whose every element will be written before any is read."""
    if not has_kernels(b.target) or result.size < _WORTH_A_CALL:
        return b.constant(0, result.dtype, result.shape)
    # The number keeps XLA from merging two calls, and then copying the result.
    config = (("id", next(b.numbers)),)
    return _call(b, "allocate", [], result, _PLAIN_KERNEL, config=config)


@traced_op(type_rules.passes_on, moves=True)
def stored_op(b: Builder, x: Term) -> Term:
    return call_in_place("store", x)


def sum_of_shares(x: Term) -> Term:
    """Sums over the first axis. For a few long rows, additions are much faster than XLA's reduction."""
    if x.shape[0] > _FEW_SHARES:
        return x.sum([0])
    share_shape = x.shape[1:]
    shares = [x.slice_axis(0, n, n + 1).reshape(share_shape) for n in range(x.shape[0])]
    return functools.reduce(operator.add, shares)
