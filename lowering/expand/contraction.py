"""Matrix products."""

from __future__ import annotations

import functools
import math

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.expand.builder import Builder, Term, expansion
from lowering.expand.conversion import convert
from lowering.promotion import holds_every_value


def summing_dtype(operand: DType, result: DType) -> DType:
    """The dtype that products are summed in. Integers take the result's, so that they wrap only where it does."""
    return dtypes.accumulator_of(result if operand.kind in "biu" or holds_every_value(result, operand) else operand)


def product_dtypes(b: Builder, operand: DType, result: DType) -> tuple[DType, DType]:
    """The dtypes that a sum of products is fed in and gives, so that it accumulates widely enough."""
    if operand.kind == "f" and operand.bits == 16 and b.backend == "cuda" and result in (operand, dtypes.float32):
        return operand, result  # tensor cores accumulate in float32 themselves
    wide = summing_dtype(operand, result)
    if wide.kind in "biu" and wide.bits < 32:
        wide = dtypes.int32
    return wide, wide


def _as_matrices(x: Term, contract: Shape, batch: Shape) -> tuple[Term, int]:
    """`x` with its batch axes first, then one free and one contracted axis, and the position of the latter.

    XLA would do this with transposes even where they move nothing, and with its simplifier off each
    of those is a copy.
    """
    if len(x.shape) == len(batch) + 2 and len(contract) == 1 and batch == tuple(range(len(batch))):
        return x, contract[0]
    order, shape, contracted = _matrix_form(x.shape, contract, batch)
    return x.transpose(order).reshape(shape), contracted


@functools.lru_cache(maxsize=1024)
def _matrix_form(shape: Shape, contract: Shape, batch: Shape) -> tuple[Shape, Shape, int]:
    free = tuple(axis for axis in range(len(shape)) if axis not in contract + batch)
    free_first = bool(free and contract and free[0] < contract[0])
    groups = [free, contract] if free_first else [contract, free] if free else [contract]
    lengths = [math.prod(shape[axis] for axis in group) for group in groups]
    return sum(groups, batch), (*[shape[axis] for axis in batch], *lengths), len(batch) + free_first


@expansion("dot")
def _dot(b: Builder, x: Term, y: Term, contract: tuple[Shape, Shape], batch: tuple[Shape, Shape], **_: object) -> Term:
    result = b.result
    if x.var.type.size == 0:
        return b.constant(0, result.dtype, result.shape)
    fed, given = product_dtypes(b, x.dtype, result.dtype)
    if given.bits == 16 and not b.allowed.tf32:  # cuBLAS may keep the parts of a split sum in the result's dtype
        given = dtypes.float32
    shape = result.shape
    if not b.target.partitioned:  # merging a sharded axis into another could gather it
        (x, left), (y, right) = map(_as_matrices, (x, y), contract, batch)
        shared = tuple(range(len(batch[0])))
        contract, batch = ((left,), (right,)), (shared, shared)
        shape = x.shape[:left] + x.shape[left + 1 :] + y.shape[len(shared) : right] + y.shape[right + 1 :]
    product = b.emit(
        "dot_general",
        [convert(x, fed), convert(y, fed)],
        shape,
        given,
        contract=contract,
        batch=batch,
        full_precision=not b.allowed.tf32 and fed.bits > 16,
    )
    if _has_vector(x.shape, contract[0], batch[0]) or _has_vector(y.shape, contract[1], batch[1]):
        product = product.plus_zero()
    return convert(product.reshape(result.shape), result.dtype)


def _has_vector(shape: Shape, contract: Shape, batch: Shape) -> bool:
    """XLA's own loops, and not a library, may then compute the product."""
    free = [axis for axis in range(len(shape)) if axis not in contract + batch]
    return any(all(shape[axis] == 1 for axis in axes) for axes in (free, contract))
