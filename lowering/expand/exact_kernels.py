"""Calls to the CPU's correctly rounded sums and products, which take what float32 holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Shape, tensor_type
from lowering.expand.conversion import convert
from lowering.expand.native_calls import call_kernel, has_kernels, has_products
from lowering.expand.reduction import free_axes
from lowering.ir.type_rules import AxesOfEach
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_FEW_ROWS = 4
_FEWEST_WEIGHTS = 2**14
_SHORTEST_ROW = 64
_NO_RUN = (1, 0)  # the length and stride of an axis that goes nowhere


def strides_of(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


class Strided(NamedTuple):
    """A tensor of `shape`, that is read from `data` with these `strides`."""

    data: Term
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, x: Term) -> Strided:
        return cls(x, x.shape, strides_of(x.shape))

    def runs(self, axes: Shape) -> list[tuple[int, int]]:
        """The length and stride of each of `axes`. Contiguous neighbours are merged."""
        found = [_NO_RUN]
        for axis in axes:
            length = self.shape[axis]
            stride = self.strides[axis]
            if length <= 1:
                continue
            outer_length, outer_stride = found[-1]
            if outer_length == 1 or outer_stride == length * stride:
                found[-1] = outer_length * length, stride
            else:
                found.append((length, stride))
        return found


def kernels_take(b: Builder, *types: DType) -> bool:
    return has_kernels(b.target) and all(dtype.kind == "f" and dtype.bits <= 32 for dtype in types)


def _integers(b: Builder, numbers: Sequence[object]) -> Term:
    array = np.array(numbers, np.int64)
    return b.emit(hlo.constant, [], array.shape, dtypes.int64, data=array.tobytes())


def _call(name: str, floats: Sequence[Term], others: Sequence[Term], shape: Shape, dtype: DType) -> Term:
    """`floats` are passed as float32."""
    b = floats[0].builder
    info = dtypes.finfo(dtype)
    widened = [convert(x, dtypes.float32) for x in floats]
    result_format = _integers(b, [info.nmant + 1, info.minexp])
    operands = [*widened, *others, result_format]
    instructions = (b.target.matmul_kernel or "plain").removeprefix("matmul_")
    result = call_kernel(f"exact_{name}_{instructions}", operands, tensor_type(shape, dtypes.float32.strong))
    return convert(result, dtype)


def kernel_sum(x: Term, axes: Shape) -> Term:
    """The kernel sums the middle of three axes."""
    kept = free_axes(x.ndim, axes)
    summed = tuple(sorted(axes))
    before = tuple([axis for axis in kept if axis < summed[-1]])
    after = kept[len(before) :]
    lengths = x.size_along(before), x.size_along(summed), x.size_along(after)
    terms = x.transpose(before + summed + after).reshape(lengths)
    shape = tuple([x.shape[axis] for axis in kept])
    return _call("reduce", [terms], [], shape, x.dtype)


def takes_dots(x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach) -> bool:
    """Whether a few rows multiply a large bfloat16 matrix along its rows, as in a language model's step for a token."""
    if not has_products(x.builder.target) or y.dtype is not dtypes.bfloat16 or batch[0]:
        return False
    if y.ndim != 2 or tuple(contract) != ((x.ndim - 1,), (1,)):
        return False
    length = y.shape[1]
    return x.size <= _FEW_ROWS * length and y.size >= _FEWEST_WEIGHTS and length >= _SHORTEST_ROW


def kernel_dots(x: Term, y: Term, shape: Shape, dtype: DType) -> Term:
    length = y.shape[1]
    rows = x.reshape((x.size // length, length))
    return _call("dots", [rows], [y], shape, dtype)


def kernel_product(x: Strided, y: Strided, contract: AxesOfEach, batch: AxesOfEach, shape: Shape, dtype: DType) -> Term:
    """The kernel reads each operand by the runs of its batch, free and summed axes, all padded to one count."""
    operands = []
    for operand, summed, shared in zip((x, y), contract, batch):
        free = free_axes(len(operand.shape), summed, shared)
        operands.append([operand.runs(shared), operand.runs(free), operand.runs(summed)])
    count = max(len(runs) for groups in operands for runs in groups)

    def padded(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [_NO_RUN] * (count - len(runs)) + runs

    layout = _integers(x.data.builder, [list(map(padded, groups)) for groups in operands])
    return _call("product", [x.data, y.data], [layout], shape, dtype)
