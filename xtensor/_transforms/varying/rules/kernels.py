"""Composite ops, whose formulas have been padded already, and cuDNN's attention."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import dtypes
from lowering.expand import composite, fused_attention
from lowering.expand.native_attention import Attention, AttentionGradient
from lowering.expand.native_quantized import QuantizedProduct
from lowering.ir.kernels import Kernel
from xtensor._base.polynomials import Polynomial
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import maximum_op, minimum_op
from xtensor._ops.primitives import broadcast, cast, where_op
from xtensor._ops.ranges import iota
from xtensor._ops.shapes import stack
from xtensor._transforms.varying.padding import Padded, Padding
from xtensor._transforms.varying.rules.table import PaddedCall, rule


@rule(composite.composite_op)
def _composite(node: PaddedCall, *operands: Padded, count: int, kernel: Kernel) -> list[Padded]:
    """A kernel that cannot keep clear of padding is dropped, which leaves its formula."""
    padding = node.padding
    formulas = operands[:count]
    given = operands[count:]
    if isinstance(kernel, Attention | AttentionGradient):
        return _attention(node, formulas, given, kernel)
    if isinstance(kernel, QuantizedProduct) and not any(len(x.layouts) - 1 in x.padded_axes for x in operands):
        (product,), (x, *matrix) = formulas, given
        for axis, layout in enumerate(x.layouts[:-1]):
            product = padding.arranged(product, axis, layout)
        return [product.with_data(node.apply(product.data, x.data, *[part.data for part in matrix]))]
    if any(x.padded_axes for x in operands):
        return list(formulas)
    return [x.with_data(data) for x, data in zip(formulas, node.apply_all(*[x.data for x in operands]))]


def _attention(
    node: PaddedCall, formulas: Sequence[Padded], given: Sequence[Padded], kernel: Attention | AttentionGradient
) -> list[Padded]:
    padding = node.padding
    forward = kernel if isinstance(kernel, Attention) else kernel.forward
    formulas = [padding.compact(x) for x in formulas]
    given = [padding.compact(x) for x in given]
    q, k, v = given[1:4] if kernel is forward else given[2:5]
    if any(axis not in (0, 2) for x in (q, k, v) for axis in x.padded_axes):
        return formulas
    limited = dataclasses.replace(forward, lead=None, stages=(), takes_limits=True)
    if isinstance(kernel, Attention):
        operands = [x.data for x in given]
        kernel = limited
    else:  # the gradients of shared keys, values and biases are sums over the padding too
        operands = [padding.filled(x, 0) for x in given]
        kernel = dataclasses.replace(kernel, forward=limited)
    limits = _limits(padding, forward, q, k.shape[2])
    results = node.apply_all(*[x.data for x in formulas], *operands, limits, kernel=kernel)
    return [x.with_data(data) for x, data in zip(formulas, results)]


def _limits(padding: Padding, kernel: Attention, q: Padded, keys: Polynomial) -> Tensor:
    """The table that native/attention.h describes. A query in the padding sees no key."""
    query = iota((q.data.shape[2],), dtypes.int64)
    is_true = query < padding.scalar(q.shape[2])
    if kernel.lead is None:
        columns = [padding.scalar(keys)]
    else:
        seen = query + padding.scalar(padding.polynomial(kernel.lead) + 1)
        read = broadcast(padding.scalar(keys), query.shape)
        start = Polynomial.constant(0)
        for queries, stage_keys in kernel.stages:
            read = where_op(query >= padding.scalar(start), padding.scalar(padding.polynomial(stage_keys)), read)
            start += padding.polynomial(queries)
        columns = [minimum_op(maximum_op(seen, 0), padding.scalar(keys)), read]
    return cast(stack([where_op(is_true, column, 0) for column in columns], axis=1), dtypes.int32.strong)


@rule(fused_attention.cudnn_attention_op, fused_attention.cudnn_attention_gradient_op)
def _cudnn_attention(node: PaddedCall, *operands: Padded, **params: object) -> list[Padded]:
    padding = node.padding
    if any(axis for x in operands for axis in x.padded_axes):
        padding.refuse('attention with implementation="cudnn" has a rule only for a batch that varies')
    results = node.apply_all(*[padding.filled(padding.compact(x), 0) for x in operands])
    return [Padded(x, padding.layouts(type_.shape)) for x, type_ in zip(results, node.call.results)]
