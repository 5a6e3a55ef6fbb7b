"""Calls to the CPU's correctly rounded sums and products, which take what float32 holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Shape, tensor_type
from lowering.expand.contraction import Pairs
from lowering.expand.conversion import convert
from lowering.expand.native_calls import call_kernel, has_kernels, has_products
from lowering.expand.reduction import free_axes
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_FEW_ROWS = 4
_FEWEST_WEIGHTS, _SHORTEST_ROW = 2**14, 64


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
        found = [(1, 0)]
        for length, stride in [(self.shape[axis], self.strides[axis]) for axis in axes if self.shape[axis] > 1]:
            merges = found[-1][0] == 1 or found[-1][1] == length * stride
            found.append((length * (found.pop()[0] if merges else 1), stride))
        return found


def kernels_take(b: Builder, *types: DType) -> bool:
    return has_kernels(b.target) and all(dtype.kind == "f" and dtype.bits <= 32 for dtype in types)


def _integers(b: Builder, numbers: Sequence[object]) -> Term:
    array = np.array(numbers, np.int64)
    return b.emit(hlo.constant, [], array.shape, dtypes.int64, data=array.tobytes())


def _call(name: str, floats: Sequence[Term], others: Sequence[Term], shape: Shape, dtype: DType) -> Term:
    """`floats` are passed as float32."""
    b, info = floats[0].builder, dtypes.finfo(dtype)
    operands = [*[convert(x, dtypes.float32) for x in floats], *others, _integers(b, [info.nmant + 1, info.minexp])]
    instructions = (b.target.matmul_kernel or "plain").removeprefix("matmul_")
    result = call_kernel(f"exact_{name}_{instructions}", operands, tensor_type(shape, dtypes.float32.strong))
    return convert(result, dtype)


def kernel_sum(x: Term, axes: Shape) -> Term:
    kept, axes = free_axes(x.ndim, axes), tuple(sorted(axes))
    before = tuple([axis for axis in kept if axis < axes[-1]])
    groups = before, axes, kept[len(before) :]
    terms = x.transpose(sum(groups, ())).reshape(tuple(map(x.size_along, groups)))
    return _call("reduce", [terms], [], tuple([x.shape[axis] for axis in kept]), x.dtype)


def takes_dots(x: Term, y: Term, contract: Pairs, batch: Pairs) -> bool:
    """Whether a few rows multiply a large bfloat16 matrix along its rows, as in a language model's step for a token."""
    if not has_products(x.builder.target) or y.dtype is not dtypes.bfloat16 or batch[0]:
        return False
    sums_last = tuple(contract) == ((x.ndim - 1,), (1,)) and y.ndim == 2
    return sums_last and x.size <= _FEW_ROWS * y.shape[1] and y.size >= _FEWEST_WEIGHTS and y.shape[1] >= _SHORTEST_ROW


def kernel_dots(x: Term, y: Term, shape: Shape, dtype: DType) -> Term:
    length = y.shape[1]
    rows = x.reshape((x.size // length, length))
    return _call("dots", [rows], [y], shape, dtype)


def kernel_product(x: Strided, y: Strided, contract: Pairs, batch: Pairs, shape: Shape, dtype: DType) -> Term:
    groups = [
        [z.runs(axes) for axes in (shared, free_axes(len(z.shape), summed, shared), summed)]
        for z, summed, shared in zip((x, y), contract, batch)
    ]
    rank = max(len(runs) for side in groups for runs in side)
    layout = _integers(x.data.builder, [[[(1, 0)] * (rank - len(runs)) + runs for runs in side] for side in groups])
    return _call("product", [x.data, y.data], [layout], shape, dtype)
