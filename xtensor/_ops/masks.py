"""Finding the true elements of a mask, on its device. Only their number is read back."""

from __future__ import annotations

from lowering import dtypes
from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.expand import cumulative
from lowering.ir.promotion import Promotion
from xtensor._core.context import eagerly, library
from xtensor._core.op import Typing
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Tracer, innermost
from xtensor._ops.base import Stackable
from xtensor._ops.primitives import cast, reshaped, sum_op
from xtensor._ops.ranges import index_dtype
from xtensor._ops.windows import slice_along
from xtensor.errors import ConcretizationError


class _TruePositions(Stackable):
    """The positions of the true elements along the last axis, in order, followed by -1 for each false one."""

    differentiable = False

    def infer(self, promotion: Promotion, mask: TensorType) -> Typing:
        return Typing([tensor_type(mask.shape, index_dtype(promotion, mask.shape[-1]).strong)])


true_positions_op = _TruePositions(cumulative.true_positions_op)


def require_known(name: str, x: Tensor, fix: str) -> None:
    """Raises, with the advice `fix`, unless the values that decide the shape of a result exist."""
    value = innermost(x._value)
    if isinstance(value, Tracer):
        if not value.context.alive:
            raise value.escaped(name)
        raise ConcretizationError(
            f"[{name}] The shape of the result depends on the values of a {value.type} tensor, which has none yet: "
            f"it is {value.origin()}\n{fix}."
        )


def known_count(name: str, count: Tensor, fix: str) -> int:
    require_known(name, count, fix)
    return int(count)


def flat_positions(name: str, mask: Tensor, fix: str) -> Tensor:
    """The positions of the true elements in the flattened mask."""
    require_known(name, mask, fix)
    with eagerly():  # a mask that a jitted function has captured is known too
        flat = reshaped(wrap(innermost(mask._value)), (mask.size,))
        count = sum_op(flat if flat.size < 2**31 else cast(flat, dtypes.int64.strong), axes=(0,))
        return slice_along(true_positions_op(flat), 0, 0, int(count))


@library
def coordinates(positions: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """Turns positions in a flattened tensor into an index for each axis."""
    found = []
    for length in shape[:0:-1]:
        positions, index = positions // (length or 1), positions % (length or 1)
        found.append(index)
    return (positions, *found[::-1])
