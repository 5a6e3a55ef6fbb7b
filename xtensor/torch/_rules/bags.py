"""`EmbeddingBag`, which reduces each bag of rows from a table to one."""

from __future__ import annotations

import math

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._rules.checks import in_range, required
from xtensor.torch._rules.operands import cast, positions, widened
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule

_SUM, _MEAN, _MAX = range(3)  # PyTorch's numbers for the reductions


def _bag_of_each(call: AtenCall, offsets: Tensor, count: int) -> Tensor:
    offsets = cast(offsets, xt.int64)
    earlier = xt.concat([xt.zeros(1, xt.int64), offsets])[:-1]
    is_right = (earlier <= offsets) & (offsets <= xt.where(positions(offsets.size, 0, 1) == 0, 0, count))
    offsets = required(call, offsets, is_right, f"The offsets must rise from 0 to at most {count}, but one is {{}}")
    return cast(xt.searchsorted(offsets, xt.arange(count, dtype=xt.int64), "right"), xt.int64) - 1


# The last three results are only for the gradient. PyTorch's shapes for them depend on the device, and ours do not.
@rule("_embedding_bag", "_embedding_bag_forward_only", keeps_traced_types=False)
def _bags(
    call: AtenCall,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_id: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also gives the bag of each id, the size of each bag, and the id that each largest element came from."""
    count = offsets.shape[0] - include_last_offset
    shape = (count, table.shape[1])
    given = ids.dtype
    ids = in_range(call, ids, table.shape[0], from_end=False)
    bags = xt.where(ids == padding_id, count, _bag_of_each(call, offsets, ids.size))  # past the end, to be dropped
    sizes = xt.zeros(count, xt.int64).at[bags].add(1, mode="drop")
    rows = widened(xt.take(table, ids, 0, mode="clip"))
    winners = xt.zeros(0, xt.int64)
    if mode == _MAX and ids.size and count:
        largest = xt.full(shape, -math.inf, rows.dtype).at[bags].max(rows, mode="drop")
        is_largest = (rows == xt.take(largest, bags, 0, mode="clip")) | xt.isnan(rows)
        places = xt.where(is_largest, positions(ids.size, 0, 2), ids.size)
        winners = xt.take(ids, xt.full(shape, ids.size, xt.int64).at[bags].min(places, mode="drop"), mode="clip")
        result = xt.where(sizes[:, None] > 0, largest, 0)
    else:
        rows = rows if weights is None else rows * widened(weights)[:, None]
        result = xt.zeros(shape, rows.dtype).at[bags].add(rows, mode="drop")
    if mode == _MEAN:
        result = result / cast(xt.maximum(sizes, 1), result.dtype)[:, None]
    return cast(result, call.dtype), cast(bags, given), cast(sizes, given), cast(winners, given)


@rule("_embedding_bag_backward")
def _table_gradient(
    call: AtenCall,
    cotangent: Tensor,
    ids: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    count: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_id: int = -1,
) -> Tensor:
    if sparse or scale_by_frequency:
        raise UnsupportedArguments("It has neither sparse=True nor scale_grad_by_freq=True.")
    cotangent = widened(cotangent)
    zeros = xt.zeros((count, cotangent.shape[1]), cotangent.dtype)
    if not ids.size or not cotangent.size:
        return zeros
    if mode == _MAX:
        winners = xt.where(sizes[:, None] > 0, winners, count)
        return zeros.at[winners, positions(cotangent.shape[1], 1, 2)].add(cotangent, mode="drop")
    if mode == _MEAN:
        cotangent = cotangent / cast(xt.maximum(sizes, 1), cotangent.dtype)[:, None]
    rows = xt.take(cotangent, bags, 0, mode="fill", fill_value=0)
    return zeros.at[ids].add(rows if weights is None else rows * widened(weights)[:, None], mode="drop")


@rule("_embedding_bag_per_sample_weights_backward")
def _weights_gradient(
    call: AtenCall, cotangent: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, bags: Tensor, *settings: int
) -> Tensor:
    rows = widened(xt.take(table, ids, 0, mode="clip"))
    slopes = xt.sum(xt.take(widened(cotangent), bags, 0, mode="fill", fill_value=0) * rows, 1)
    return xt.where(bags < cotangent.shape[0], slopes, 0)
