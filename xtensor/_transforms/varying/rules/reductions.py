"""Ops that combine elements along axes. Each first puts into the padding a value that changes nothing."""

from __future__ import annotations

import math

from lowering.dtypes import DType, Shape
from lowering.expand import averages, contraction, cumulative, neural, normalization, reduction, sorting
from lowering.expand.contraction import AxesOfEach
from lowering.ir.ops import TracedOp
from lowering.ir.scalars import Scalar
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import minimum_op
from xtensor._ops.base import other_axes
from xtensor._ops.primitives import broadcast, cast
from xtensor._transforms.varying.layouts import Layout, full_extent
from xtensor._transforms.varying.padding import Padded
from xtensor._transforms.varying.rules.table import PaddedCall, rule

_SUMS = (reduction.sum_op, cumulative.cumulative_sum_op)
_PRODUCTS = (cumulative.prod_op, cumulative.cumulative_prod_op)
_MAXIMA = (reduction.max_op, reduction.argmax_op, neural.first_max_op, cumulative.cummax_op)


def _identity(op: TracedOp, dtype: DType) -> Scalar:
    if op in _SUMS:
        return 0
    if op in _PRODUCTS:
        return 1
    lowest, highest = dtype.limits
    return lowest if op in _MAXIMA else highest


def _with_identity(node: PaddedCall, x: Padded, axes: Shape) -> Tensor:
    return node.padding.filled(x, _identity(node.call.op, x.data.dtype), axes)


def _without(x: Padded, axes: Shape) -> tuple[Layout, ...]:
    return tuple([x.layouts[axis] for axis in other_axes(len(x.layouts), axes)])


@rule(reduction.sum_op, cumulative.prod_op, reduction.max_op, reduction.min_op, neural.first_max_op)
def _reduce(node: PaddedCall, x: Padded, axes: Shape) -> Padded:
    return Padded(node.apply(_with_identity(node, x, axes)), _without(x, axes))


@rule(reduction.argmax_op, reduction.argmin_op)
def _position(node: PaddedCall, x: Padded, axis: int) -> Padded:
    """The first of equal elements wins, so the padding never does."""
    x = node.padding.compact(x, [axis])
    return Padded(node.apply(_with_identity(node, x, (axis,))), _without(x, (axis,)))


@rule(cumulative.cumulative_sum_op, cumulative.cumulative_prod_op, cumulative.cummax_op, cumulative.cummin_op)
def _running(node: PaddedCall, x: Padded, axis: int) -> Padded:
    x = node.padding.compact(x, [axis])
    return x.with_data(node.apply(_with_identity(node, x, (axis,))))


@rule(averages.mean_op, averages.mean_square_op)
def _average(node: PaddedCall, x: Padded, count: Padded, axes: Shape, **params: object) -> Padded:
    padding = node.padding
    layouts = _without(x, axes)
    for axis, layout in enumerate(layouts[len(layouts) - len(count.layouts) :]):
        if count.layouts[axis] != (full_extent(1),):
            count = padding.arranged(count, axis, layout)
    return Padded(node.apply(padding.filled(x, 0, axes), count.data), layouts)


@rule(contraction.dot_op)
def _dot(node: PaddedCall, x: Padded, y: Padded, contract: AxesOfEach, batch: AxesOfEach, **params: object) -> Padded:
    padding = node.padding
    for axes in (*zip(*contract), *zip(*batch)):
        x, y = padding.paired([x, y], axes)
    product = node.apply(padding.filled(x, 0, contract[0]), padding.filled(y, 0, contract[1]))
    shared = tuple([x.layouts[axis] for axis in batch[0]])
    of_x = _without(x, contract[0] + batch[0])
    of_y = _without(y, contract[1] + batch[1])
    return Padded(product, shared + of_x + of_y)


@rule(neural.softmax_op, neural.log_softmax_op)
def _softmax(node: PaddedCall, x: Padded, axis: int, **params: object) -> Padded:
    return x.with_data(node.apply(node.padding.filled(x, -math.inf, [axis])))


@rule(neural.cross_entropy_op)
def _cross_entropy(node: PaddedCall, logits: Padded, labels: Padded) -> Padded:
    padding = node.padding
    classes = len(labels.layouts)
    logits = padding.compact(logits, [classes])
    for axis in range(classes):
        logits, labels = padding.paired([logits, labels], [axis, axis])
    masked_logits = padding.filled(logits, -math.inf, [classes])
    return labels.with_data(node.apply(masked_logits, labels.data))


@rule(normalization.standardize_op)
def _standardize(node: PaddedCall, x: Padded, axes: Shape, **params: object) -> list[Padded]:
    mask = node.padding.mask(x, axes)
    if mask is None:
        result, gain = node.apply_all(x.data)
    else:
        row = tuple([n if axis in axes else 1 for axis, n in enumerate(x.data.shape)])
        result, gain = node.apply_all(node.padding.filled(x, 0, axes), broadcast(mask, row))
    of_gain = [(full_extent(1),) if axis in axes else layout for axis, layout in enumerate(x.layouts)]
    return [x.with_data(result), Padded(gain, tuple(of_gain))]


def _sorted_last(dtype: DType, descending: bool) -> Scalar:
    lowest, highest = dtype.limits
    if descending:
        return lowest
    return math.nan if dtype.kind == "f" else highest


@rule(sorting.sort_op, sorting.argsort_op)
def _sort(node: PaddedCall, x: Padded, axis: int, descending: bool) -> Padded:
    """The sort is stable, so the padding stays behind any true element that equals it."""
    x = node.padding.compact(x, [axis])
    return x.with_data(node.apply(node.padding.filled(x, _sorted_last(x.data.dtype, descending), [axis])))


@rule(sorting.searchsorted_op)
def _search(node: PaddedCall, rows: Padded, queries: Padded, right: bool) -> Padded:
    padding = node.padding
    rows, queries = padding.paired([padding.compact(rows, [1]), queries], [0, 0])
    found = node.apply(padding.filled(rows, _sorted_last(rows.data.dtype, descending=False), [1]), queries.data)
    return queries.with_data(minimum_op(found, cast(padding.scalar(rows.shape[1]), found.dtype.strong)))
