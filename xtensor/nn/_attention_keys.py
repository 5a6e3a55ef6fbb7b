"""The gradients of long attention's keys and values in reproducible mode.

Blocks of queries would round those sums once for each block. So a second pass takes blocks of keys, and gives the bits
that short attention would. The first pass gives the queries' gradient, and each query's statistics for the second.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import xtensor as xt
from xtensor._core.context import library
from xtensor._core.tensor import Tensor
from xtensor._ops.neural import finite_part_op
from xtensor._transforms.custom import linear_custom_vjp
from xtensor.nn._attention_blocks import in_blocks

_KEYS = 128  # in each block
_Step = Callable[..., Tensor]
_Scale = Tensor | float | None


def _reciprocal(total: Tensor) -> Tensor:
    """Returns `1 / total`, or 1 for a query that sees no key."""
    return 1 / xt.where(total == 0, 1, total)


def rounding_once(attend: _Step, scores_of: _Step, mixed: _Step, lead: int | None) -> _Step:
    """Returns `attend(q, k, v, mask, bias, scale)` with a gradient that rounds each key's and value's sum once.

    `attend` must compute `mixed` of the softmax of `scores_of`.
    """

    def gradients_of(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, scale: _Scale, cotangent: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        width = q.shape[3]

        def by_queries(
            joined: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, _: None, lead: Tensor | None
        ) -> Tensor:
            """Maps a block of queries, joined to their cotangents, to their statistics and their gradient."""
            queries = joined[..., :width]
            scores, to_queries = xt.vjp(lambda q: scores_of(q, k, mask, bias, scale, lead), queries)
            top = xt.max(scores, axis=3, keepdims=True)
            top = xt.maximum(top, -xt.finfo(scores.dtype).max)
            powers = xt.exp(scores - top)
            total = xt.sum(powers, axis=3, keepdims=True)
            weights = powers * _reciprocal(total)
            _, to_weights = xt.vjp(lambda weights: mixed(weights, v), weights)
            (slopes,) = to_weights(joined[..., width:])
            slopes = xt.where(weights == 0, 0, slopes)
            mean_slope = xt.sum(weights * slopes, axis=3, keepdims=True)
            (of_q,) = to_queries(weights * (slopes - mean_slope))
            return xt.concat([top, total, mean_slope, xt.astype(of_q, top.dtype)], axis=3)

        if mask is not None or lead is not None:
            k = finite_part_op(k)
            v = finite_part_op(v)
        joined = xt.concat([q, cotangent], axis=3)
        found = in_blocks(by_queries, joined, k, v, mask, bias, None, lead)
        top, total, mean_slope, of_q = xt.split(found, [1, 2, 3], axis=3)
        seeing = xt.where(total == 0, 0, q)  # zeros for the queries that see no key
        keys = k.shape[2]
        size = min(_KEYS, keys)

        def by_keys(gradients: list[Tensor], first: Tensor) -> tuple[list[Tensor], None]:
            """Writes the gradients of the block of keys and values that starts at `first`."""

            def block_of(x: Tensor, axis: int) -> Tensor:
                if not x.ndim or x.shape[axis] == 1:
                    return x
                return xt.take(x, first + xt.arange(size, dtype=first.dtype), axis=axis)

            block_mask = None if mask is None else block_of(mask, -1)
            block_bias = None if bias is None else block_of(bias, -1)
            block_lead = None if lead is None else lead - first

            def block_scores(k: Tensor) -> Tensor:
                return scores_of(seeing, k, block_mask, block_bias, scale, block_lead)

            scores, to_keys = xt.vjp(block_scores, block_of(k, 2))
            weights = xt.exp(scores - top) * _reciprocal(total)
            _, to_weights_and_values = xt.vjp(mixed, weights, block_of(v, 2))
            slopes, of_values = to_weights_and_values(cotangent)
            slopes = xt.where(weights == 0, 0, slopes)
            (of_keys,) = to_keys(weights * (slopes - mean_slope))
            of_k, of_v = gradients
            starts = (0, 0, first, 0)
            of_k = xt.dynamic_update_slice(of_k, of_keys, starts)
            of_v = xt.dynamic_update_slice(of_v, of_values, starts)
            return [of_k, of_v], None

        firsts = xt.minimum(xt.arange(0, keys, size, dtype=xt.int32), keys - size)  # the last block may overlap
        (of_k, of_v), _ = xt.scan(by_keys, [xt.zeros_like(k), xt.zeros_like(v)], firsts)
        return xt.astype(of_q, q.dtype), of_k, of_v

    def forward(*operands: object) -> tuple[Tensor, tuple[object, ...]]:
        return attend(*operands), operands

    @library
    def backward(operands: tuple[Any, ...], cotangent: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, bias, scale = operands
        _, to_bias_and_scale = xt.vjp(lambda bias, scale: attend(q, k, v, mask, bias, scale), bias, scale)
        of_bias, of_scale = to_bias_and_scale(cotangent)
        of_q, of_k, of_v = gradients_of(q, k, v, mask, bias, scale, cotangent)
        return of_q, of_k, of_v, None, of_bias, of_scale

    rule = linear_custom_vjp(attend)
    rule.defvjp(forward, backward)
    return rule
