"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering.dtypes import DType, Shape, TensorType, tensor_type
from lowering.expand import contraction
from lowering.ir.promotion import Promotion
from xtensor._core.op import Typing
from xtensor._core.operands import Compressed, as_tensor, requested_dtype
from xtensor._core.tensor import Tensor
from xtensor._ops.base import broadcast_shapes_of, other_axes, promoted_element, reduced_shape, shifted
from xtensor._ops.primitives import (
    Bilinear,
    broadcast,
    cast,
    inverse_permutation,
    rounds_integers,
    transposed,
    with_axis_moved,
)
from xtensor._ops.promote import joined, promoted
from xtensor.errors import DTypeError, ShapeError

AxisPairs = tuple[Shape, Shape]


class _Dot(Bilinear):
    """Sums products over the `contract` axes. The result has the `batch` axes, then each operand's others.
    `preferred` is its dtype, if not the operands'."""

    def takes_float8(self, **params: Any) -> bool:
        return params["preferred"] is not None and not params["preferred"].storage_only

    def infer(
        self,
        promotion: Promotion,
        x: TensorType,
        y: TensorType,
        contract: AxisPairs,
        batch: AxisPairs,
        preferred: DType | None,
    ) -> Typing:
        element = promotion.settled(promoted_element("matmul", promotion, [x, y]))
        shape = tuple([x.shape[axis] for axis in batch[0]])
        for side, operand in enumerate((x, y)):
            shape += reduced_shape(operand.shape, contract[side] + batch[side])
        compute = element.dtype
        if compute.narrow and rounds_integers(compute, [x, y]):
            compute = compute.accumulator
        return Typing([tensor_type(shape, preferred.strong if preferred else element)], compute, (True, True))

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, *operands: Tensor, **params: Any) -> Any:
        contract, batch = params["contract"], params["batch"]
        free = [other_axes(x.ndim, contract[side] + batch[side]) for side, x in enumerate(operands)]
        shared = tuple(range(len(batch[0])))
        operands = tuple(cast(x, out.dtype.strong) if x.dtype.storage_only else x for x in operands)
        split = len(shared) + len(free[0])
        in_result = (tuple(range(len(shared), split)), tuple(range(split, out.ndim)))

        def back(side: int) -> Tensor:
            other = 1 - side
            paired = [mine for _, mine in sorted(zip(contract[other], contract[side]))]
            pairs = [(in_result[other], free[other]), (shared, batch[other])]
            factors, order = [cotangent, operands[other]], [*batch[side], *free[side], *paired]
            if side == 1:  # in this order, the usual matrix product needs no transpose afterwards
                pairs, factors = [pair[::-1] for pair in pairs], factors[::-1]
                order = [*batch[side], *paired, *free[side]]
            product = self(*factors, contract=pairs[0], batch=pairs[1], preferred=None)
            return transposed(product, inverse_permutation(order))

        return [back(side) if wanted[side] else None for side in (0, 1)]

    def batch(
        self, batched: Sequence[bool], x: Tensor, y: Tensor, contract: AxisPairs, batch: AxisPairs, preferred: Any
    ) -> Tensor:
        contracted = tuple(shifted(axes) if on else axes for axes, on in zip(contract, batched))
        paired = tuple(shifted(axes) if on else axes for axes, on in zip(batch, batched))
        if all(batched):
            with_lanes = tuple((0, *axes) for axes in paired)
            return self(x, y, contract=contracted, batch=with_lanes, preferred=preferred)
        position = len(batch[0]) if batched[0] else x.ndim - len(contract[0])
        return with_axis_moved(self(x, y, contract=contracted, batch=paired, preferred=preferred), position, 0)


dot_op = _Dot(contraction.dot_op)


def preferred_dtype(name: str, dtype: Any, *operands: Tensor) -> DType | None:
    """Resolves a `preferred_element_type=` argument."""
    if dtype is None:
        return None
    preferred, own = requested_dtype(dtype, name), joined(name, *operands).dtype
    if preferred.rank < own.rank:
        raise DTypeError(
            f"[{name}] preferred_element_type={preferred} cannot hold products of {own}. Cast the result instead."
        )
    return preferred


def promoted_factors(name: str, operands: Sequence[Any], dtype: Any) -> tuple[list[Tensor], DType | None]:
    """The operands of a sum of products in one dtype, and the resolved `preferred_element_type=` argument, `dtype`.

    Integers that a 16-bit float would round are multiplied in float32, and only the result is rounded.
    """
    given = [as_tensor(x, name) for x in operands]
    factors = promoted(name, *given)
    own, preferred = factors[0].dtype, preferred_dtype(name, dtype, *factors)
    if own.narrow and rounds_integers(own, [x._value.type for x in given]):
        return [cast(x, own.accumulator.strong) for x in given], preferred or own
    return factors, preferred


def matmul(x1: Any, x2: Any, /, *, preferred_element_type: Any = None) -> Tensor:
    """The matrix product, broadcast over leading axes. float32 is used in full, never as TF32, by default.

    >>> xt.matmul(xt.ones((8, 2, 3)), xt.ones((3, 5))).shape
    (8, 2, 5)
    """
    if isinstance(x1, Compressed) or isinstance(x2, Compressed):
        return _compressed_product(x1, x2, preferred_element_type)
    x, y = as_tensor(x1, "matmul"), as_tensor(x2, "matmul")
    inner = max(y.ndim - 2, 0)
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[inner]:
        cause = (
            f"the inner lengths {x.shape[-1]} and {y.shape[inner]} differ. Transpose an operand with .mT, or reshape it"
            if x.ndim and y.ndim
            else "each needs at least one axis. Use * to multiply by a scalar"
        )
        raise ShapeError(f"[matmul] Shapes {x.shape} and {y.shape} cannot be multiplied: {cause}.")
    preferred = preferred_dtype("matmul", preferred_element_type, x, y)
    if y.ndim <= 2 or x.ndim == 1:
        contract = (x.ndim - 1,), (inner,)
        return dot_op(x, y, contract=contract, batch=((), ()), preferred=preferred)
    leading = broadcast_shapes_of("matmul", [x.shape[:-2], y.shape[:-2]])
    x = broadcast(x, leading + x.shape[-2:])
    y = broadcast(y, leading + y.shape[-2:])
    axes = tuple(range(len(leading)))
    contract = (x.ndim - 1,), (y.ndim - 2,)
    return dot_op(x, y, contract=contract, batch=(axes, axes), preferred=preferred)


def _compressed_product(x1: Any, x2: Any, dtype: Any) -> Tensor:
    preferred = None if dtype is None else requested_dtype(dtype, "matmul")
    if isinstance(x2, Compressed):
        return x2.multiplied(as_tensor(x1, "matmul"), preferred)
    y = as_tensor(x2, "matmul")
    if y.ndim < 2:
        return x1.T.multiplied(y, preferred)
    swapped = (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2)
    return transposed(x1.T.multiplied(transposed(y, swapped), preferred), swapped)
