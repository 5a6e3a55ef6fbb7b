"""Matrix products."""

from __future__ import annotations

import functools
import math

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.expand.conversion import convert
from lowering.expand.reduction import free_axes
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.ir.promotion import holds_every_value
from lowering.ir.type_rules import AxesOfEach
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

# A kernel may add its products one by one, and float32 stalls at 2**24 of them. Longer sums go in blocks of these many.
_TERMS_OF_A_LOOP = 2**12
_TERMS_OF_A_LIBRARY = 2**16


def summing_dtype(operand: DType, result: DType) -> DType:
    """The dtype that products are summed in. Integers take the result's, so that they wrap only where it does."""
    if operand.kind in "biu" or holds_every_value(result, operand):
        return result.accumulator
    return operand.accumulator


def product_dtypes(b: Builder, operand: DType, result: DType) -> tuple[DType, DType]:
    """The dtypes that a sum of products is fed in and gives, so that it accumulates widely enough."""
    if operand.storage_only and b.backend == "cuda" and result is not dtypes.float64:
        # The float8 tensor cores keep fewer bits of a sum than float32 has, and take no two float8_e5m2.
        stays_float8 = b.allowed.tf32 and operand is dtypes.float8_e4m3fn
        fed = operand if stays_float8 else dtypes.bfloat16
        return fed, dtypes.float32
    if operand.narrow and b.backend == "cuda" and result in (operand, dtypes.float32):
        return operand, result  # tensor cores accumulate in float32 themselves
    wide = summing_dtype(operand, result)
    if wide.kind in "biu" and wide.bits < 32:
        wide = dtypes.int32
    return wide, wide


def result_of_library(b: Builder, dtype: DType) -> DType:
    """The dtype to ask cuBLAS for, which may keep the parts of a split sum in the dtype of its result."""
    return dtypes.float32 if dtype.narrow and not b.allowed.tf32 else dtype


def _float_holding(dtype: DType) -> DType:
    return dtypes.float32 if dtype.bits < 32 else dtypes.float64


def _as_matrices(x: Term, contract: Shape, batch: Shape) -> tuple[Term, int]:
    """Gives `x` its batch axes first, then one free and one contracted axis. Also returns the contracted axis.

    XLA would do this with transposes even where they move nothing, and with its simplifier off each transpose is a
    copy.
    """
    if x.ndim == len(batch) + 2 and len(contract) == 1 and batch == tuple(range(len(batch))):
        return x, contract[0]
    order, shape, contracted = _matrix_form(x.shape, contract, batch)
    return x.transpose(order).reshape(shape), contracted


@functools.lru_cache(maxsize=1024)
def _matrix_form(shape: Shape, contract: Shape, batch: Shape) -> tuple[Shape, Shape, int]:
    """The order to transpose to, the shape to reshape to, and the contracted axis of the result."""
    free = free_axes(len(shape), contract, batch)
    contracted = len(batch)
    if not free:
        groups = [contract]
    elif contract and free[0] < contract[0]:
        groups = [free, contract]
        contracted += 1
    else:
        groups = [contract, free]
    order = batch + sum(groups, ())
    batch_lengths = [shape[axis] for axis in batch]
    merged_lengths = [math.prod(shape[axis] for axis in group) for group in groups]
    return order, (*batch_lengths, *merged_lengths), contracted


@traced_op(type_rules.contracts)
def dot_op(b: Builder, x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, **_: object) -> Term:
    result = b.result
    if x.size == 0:
        return b.constant(0, result.dtype, result.shape)
    if b.reproducible and result.dtype.kind in "fc":  # `exact_sums` rounds this once
        fed = x.dtype if x.dtype.kind in "fc" and not x.dtype.storage_only else _float_holding(x.dtype)
        given = result.dtype if fed.kind == "c" else result.dtype.component
        product = _product(convert(x, fed), convert(y, fed), contract, batch, result.shape, given)
        return convert(product, result.dtype)
    fed, given = product_dtypes(b, x.dtype, result.dtype)
    if b.backend == "cpu" and x.dtype is dtypes.int8 and given is dtypes.int32:  # the library has kernels for this
        fed = x.dtype
    product = general_product(convert(x, fed), convert(y, fed), contract, batch, result_of_library(b, given))
    return convert(product, result.dtype)


def general_product(x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, dtype: DType) -> Term:
    """Sums over any axes. The result has the batch axes, then the free axes of `x`, then those of `y`."""
    shape = tuple([x.shape[axis] for axis in batch[0]])
    for operand, summed, paired in zip((x, y), contract, batch):
        shape += tuple([operand.shape[axis] for axis in free_axes(operand.ndim, summed, paired)])
    if x.builder.target.partitioned:  # merging a sharded axis into another could gather it
        return summed_products(x, y, contract, batch, shape, dtype)
    x, left = _as_matrices(x, contract[0], batch[0])
    y, right = _as_matrices(y, contract[1], batch[1])
    shared = tuple(range(len(batch[0])))
    batch_and_rows = x.shape[:left] + x.shape[left + 1 :]
    columns = y.shape[len(shared) : right] + y.shape[right + 1 :]
    product = summed_products(x, y, ((left,), (right,)), (shared, shared), batch_and_rows + columns, dtype)
    return product.reshape(shape)


def summed_products(x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, shape: Shape, dtype: DType) -> Term:
    vector = any(map(_has_vector, (x.shape, y.shape), contract, batch))
    block = _TERMS_OF_A_LOOP if vector and x.builder.backend == "cpu" else _TERMS_OF_A_LIBRARY
    if dtype.kind not in "fc" or x.size_along(contract[0]) <= 4 * block:
        product = _product(x, y, contract, batch, shape, dtype)
    else:
        product = _product_in_blocks(x, y, contract, batch, shape, dtype.accumulator, block)
    return product.plus_zero() if vector else product


def _product(x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, shape: Shape, dtype: DType) -> Term:
    b = x.builder
    exact = not b.allowed.tf32 and not x.dtype.narrow
    return b.emit(hlo.dot_general, [x, y], shape, dtype, contract=contract, batch=batch, full_precision=exact)


def _product_in_blocks(
    x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, shape: Shape, dtype: DType, terms: int
) -> Term:
    """The blocks of the longest summed axis are one more batch axis. What is left over is a product of its own."""
    b = x.builder
    x_axis, y_axis = max(zip(*contract), key=lambda pair: x.shape[pair[0]])
    length = x.shape[x_axis]
    same_axes = contract[0] == contract[1] and batch[0] == batch[1] == tuple(sorted(batch[0]))
    is_rowwise = x.shape == y.shape and same_axes and len(shape) == len(batch[0])
    if is_rowwise and x.dtype.kind == "f":  # XLA's reductions go in blocks already
        with b.permitting(contract=True):
            return (x.to(dtype) * y.to(dtype)).sum(contract[0])
    block = _block_length(length, longest=max(terms * length // x.size_along(contract[0]), 1))
    count = length // block
    whole = count * block
    x_blocks, x_summed, x_batch = _in_blocks(x, x_axis, count, block, contract[0], batch[0])
    y_blocks, y_summed, y_batch = _in_blocks(y, y_axis, count, block, contract[1], batch[1])
    by_block = _product(x_blocks, y_blocks, (x_summed, y_summed), (x_batch, y_batch), (count, *shape), dtype)
    total = by_block.sum([0])
    if whole == length:
        return total
    x_rest = x.slice_axis(x_axis, whole)
    y_rest = y.slice_axis(y_axis, whole)
    return total + _product(x_rest, y_rest, contract, batch, shape, dtype)


def _block_length(length: int, longest: int) -> int:
    """Prefers a divisor of `length` that is over half of `longest`, since a remainder costs a copy."""
    for block in range(longest, longest // 2, -1):
        if length % block == 0:
            return block
    return longest


def _in_blocks(x: Term, axis: int, count: int, block: int, summed: Shape, batch: Shape) -> tuple[Term, Shape, Shape]:
    """Splits the start of the summed `axis` into `count` blocks. Also returns the new summed axes and batch axes."""
    shape = (*x.shape[:axis], count, block, *x.shape[axis + 1 :])
    blocks = x.slice_axis(axis, 0, count * block).reshape(shape)

    def renumbered(axes: Shape) -> Shape:
        return tuple([n + 1 if n >= axis else n for n in axes])

    return blocks, renumbered(summed), (axis, *renumbered(batch))


@functools.lru_cache(maxsize=1024)
def _has_vector(shape: Shape, contract: Shape, batch: Shape) -> bool:
    """Whether an operand's matrices are vectors. XLA's own loops, and not a library, may then compute the product."""
    free = free_axes(len(shape), contract, batch)
    return any(all(shape[axis] == 1 for axis in axes) for axes in (free, contract))
