"""Ops that make a tensor from numbers. Each takes its dtype from the trace, so its other keywords change nothing."""

from __future__ import annotations

import math
import typing
from collections.abc import Sequence

import numpy as np

import xtensor as xt
from xtensor import Tensor
from xtensor._core.lengths import larger
from xtensor.torch._rules.operands import cast
from xtensor.torch._rules.table import AtenCall, Operand, UnsupportedArguments, rule


@rule("full")
def _full(call: AtenCall, size: Sequence[int], value: Operand, **options: object) -> Tensor:
    return xt.broadcast_to(cast(value, call.dtype), tuple(size))


@rule("zeros", "_efficientzerotensor", "empty", "empty_strided", "empty_permuted")
def _zeros(call: AtenCall, size: Sequence[int], strides: Sequence[int] = (), **options: object) -> Tensor:
    return _full(call, size, 0)


@rule("ones")
def _ones(call: AtenCall, size: Sequence[int], **options: object) -> Tensor:
    return _full(call, size, 1)


@rule("full_like", "fill")
def _full_like(call: AtenCall, x: Tensor, value: Operand, **options: object) -> Tensor:
    return _full(call, x.shape, value)


@rule("zeros_like", "empty_like", "zero")
def _zeros_like(call: AtenCall, x: Tensor, **options: object) -> Tensor:
    return _full(call, x.shape, 0)


@rule("ones_like")
def _ones_like(call: AtenCall, x: Tensor, **options: object) -> Tensor:
    return _full(call, x.shape, 1)


@rule("new_zeros", "new_empty", "new_empty_strided")
def _new_zeros(
    call: AtenCall, x: Tensor, size: Sequence[int], strides: Sequence[int] = (), **options: object
) -> Tensor:
    return _full(call, size, 0)


@rule("scalar_tensor")
def _scalar(call: AtenCall, value: Operand, **options: object) -> Tensor:
    return cast(value, call.dtype)


@rule("arange")
def _range(call: AtenCall, *bounds: float, **options: object) -> Tensor:
    """Each element is computed in 64 bits, and rounded once."""
    if any(isinstance(bound, Tensor) for bound in bounds):
        raise UnsupportedArguments("Its length would depend on the value of a tensor's item().")
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    are_whole = all(isinstance(bound, int) for bound in bounds)
    count = -((start - end) // step) if are_whole else math.ceil((end - start) / step)
    wide = xt.float64 if call.dtype.kind in "fc" else xt.int64
    return cast(start, wide) + xt.arange(larger(0, typing.cast(int, count)), dtype=wide) * cast(step, wide)


@rule("prims::iota")
def _iota(call: AtenCall, length: int, *, start: int, step: int, **options: object) -> Tensor:
    return start + xt.arange(length, dtype=xt.int64) * step


@rule("tril_indices", "triu_indices")
def _triangle(call: AtenCall, rows: int, columns: int, offset: int = 0, **options: object) -> Tensor:
    indices = np.tril_indices if call.op == "tril_indices" else np.triu_indices
    return xt.asarray(np.stack(indices(rows, offset, columns)))
