"""Calls to the CPU kernels of the native extension."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.dtypes import TensorType
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.spelling import layouts, row_major

_WORTH_A_CALL = 4096  # elements


def has_kernels(b: Builder) -> bool:
    """XLA cannot split a kernel over a mesh: every device would gather the operand, and do all the work."""
    return b.backend == "cpu" and not b.target.partitioned


def allocate(b: Builder, result: TensorType) -> Term:
    """A tensor whose every element will be written before any is read."""
    if not has_kernels(b) or result.size < _WORTH_A_CALL:
        return b.constant(0, result.dtype, result.shape)
    # The number keeps XLA from merging two calls, and then copying the result.
    attributes = (
        f'call_target_name = "xtensor_allocate", api_version = 4 : i32, backend_config = {{id = {next(b.numbers)}}}'
    )
    return b.emit("custom_call", [], result.shape, result.dtype, attributes=attributes)


def kernel_attributes(name: str, operands: Sequence[TensorType], result: TensorType) -> str:
    given, returned = (layouts(row_major(x.ndim) for x in types) for types in (operands, [result]))
    return (
        f'call_target_name = "xtensor_{name}", api_version = 4 : i32, backend_config = {{}}, '
        f"operand_layouts = {given}, result_layouts = {returned}"
    )


def call_kernel(name: str, operands: Sequence[Term], result: TensorType | None = None) -> Term:
    """Runs a kernel on row-major operands. By default the result has the type of the last."""
    result = result or operands[-1].var.type
    attributes = kernel_attributes(name, [x.var.type for x in operands], result)
    return operands[0].builder.emit("custom_call", operands, result.shape, result.dtype, attributes=attributes)
