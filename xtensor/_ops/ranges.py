"""`iota`, whose elements are their own positions along an axis."""

from __future__ import annotations

import math
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, Shape, tensor_type
from lowering.expand import movement
from lowering.ir.promotion import Promotion
from xtensor._core import placement
from xtensor._core.op import Op, Typing
from xtensor._core.tensor import Tensor
from xtensor.errors import ShapeError


class _Iota(Op):
    differentiable = False

    def infer(self, promotion: Promotion, shape: Shape, dtype: DType, axis: int, device: Any) -> Typing:
        if math.prod(shape) > 2**40:  # XLA's compiler crashes on far larger ones
            raise ShapeError(f"[arange] Shape {shape} is past the limit of 2**40 elements.")
        return Typing([tensor_type(shape, dtype.strong)])


iota_op = _Iota(movement.iota_op)


def iota(shape: Shape, dtype: DType, axis: int = 0, device: Any = None) -> Tensor:
    """Counts from zero along `axis`."""
    return iota_op(shape=shape, dtype=dtype, axis=axis, device=placement.to_device(device))


def diagonal_offsets(shape: Shape, device: Any = None) -> Tensor:
    """Column minus row, at each place of a matrix."""
    return iota(shape, dtypes.int32, 1, device) - iota(shape, dtypes.int32, 0, device)


def index_dtype(promotion: Promotion, length: int) -> DType:
    """The default integer, unless an axis of this length needs more."""
    return promotion.default("i") if length < 2**31 else dtypes.int64
