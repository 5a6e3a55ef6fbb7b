"""Run-time checks, with the ranges that PyTorch allows, and PyTorch's own assertions."""

from __future__ import annotations

import xtensor as xt
from lowering.ir.checks import Requirement
from xtensor import Tensor
from xtensor._ops.checks import checked
from xtensor.torch._rules.operands import cast
from xtensor.torch._rules.table import AtenCall, Operand, rule


def in_range(call: AtenCall, index: Tensor, length: int, *, from_end: bool, also: int | None = None) -> Tensor:
    """`index`, checked and counted from the start. `from_end` allows negative indices, and `also` one more value."""
    ranges = [(-length if from_end else 0, length - 1)]
    if also is not None:
        ranges.append((also, also))
    problem = f"Index {{}} is out of range for a dimension of size {length}"
    index = checked(
        cast(index, xt.int64), Requirement(call.op, "IndexingError", problem, "Correct the index.", tuple(ranges))
    )
    return xt.where(index < 0, index + length, index) if from_end else index


def required(call: AtenCall, x: Tensor, holds: Tensor, problem: str, error: str = "ArgumentError") -> Tensor:
    """`x`, which raises where `holds` is false. `problem` may have a place for the element."""
    return checked(x, Requirement(call.op, error, problem, "Correct the operand."), holds)


@rule("_assert_async", "_assert_scalar")
def _assert(call: AtenCall, condition: Operand, message: str = "An assertion failed") -> Tensor:
    holds = cast(condition, xt.bool_).reshape(())
    problem = message.replace("{", "{{").replace("}", "}}")
    return checked(
        cast(holds, xt.int32), Requirement(call.op, "ArgumentError", problem, "Correct the input."), holds, True
    )


@rule("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def _settled_by_tracing(call: AtenCall, *args: object, **kwargs: object) -> None:
    """These tell the tracer something. Where a range must also hold at run time, `_assert_scalar` follows."""
