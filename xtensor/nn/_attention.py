"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.dtypes import Shape
from lowering.expand.fused_attention import refused
from xtensor._core.lengths import for_any_lengths
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.fused_attention import forward_op
from xtensor._ops.neural import finite_part_op, softmax_op
from xtensor._ops.primitives import broadcast, reshaped, where_op
from xtensor._ops.products import dot_op
from xtensor._ops.ranges import diagonal_offsets, iota
from xtensor._ops.windows import slice_along
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError
from xtensor.nn._activations import dropout_rate, dropped
from xtensor.nn._attention_blocks import in_blocks, is_long
from xtensor.nn._attention_kernel import has_kernel, with_kernels
from xtensor.nn._attention_keys import rounding_once
from xtensor.nn._checks import boolean_mask, floats, like, number_within, positive, require_broadcast
from xtensor.nn._layers import Linear
from xtensor.nn._module import Module

_IMPLEMENTATIONS = (None, "xla", "cudnn")
_BATCH_AND_HEADS = ((0, 1), (0, 1))


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool | str = False,
    bias: Any = None,
    scale: Any = None,
    dropout: float = 0.0,
    key: Any = None,
    implementation: str | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale + bias) @ v` on tensors of shape `(batch, heads, length, width)`.

    `mask` (boolean, True attends) and `bias` broadcast to `(batch, heads, queries, keys)`. `causal` lets a
    query see no later key. If their numbers differ, say whether the queries line up with the `"first"` keys or the
    `"last"`. A hidden key or value may hold anything, and a query that sees none gives zeros. `scale` defaults to
    `1 / sqrt(width)`. `k` and `v` may have fewer heads than `q`, each shared by a group. The softmax runs in at least
    float32. Long sequences go in blocks of queries, so memory is linear in the length.

    `implementation="cudnn"` asks for cuDNN's fused kernel, and raises where that is unavailable.
    """
    name = "attention"
    if implementation not in _IMPLEMENTATIONS:
        raise ArgumentError(f"[{name}] implementation is one of {_IMPLEMENTATIONS}, not {implementation!r}.")
    q, k, v = floats(name, q, k, v)
    shape = _scores_shape(q.shape, k.shape, v.shape)
    mask, rate = boolean_mask(name, mask, shape), dropout_rate(name, dropout, key)
    if bias is not None:
        if as_tensor(bias, name).dtype.kind == "b":
            raise DTypeError(f"[{name}] bias is added to the scores, but it is boolean. Pass it as mask=.")
        (bias,) = floats(name, bias)
        require_broadcast(name, "bias", bias, shape)
    scale = 1 / math.sqrt(q.shape[3] or 1) if scale is None else scale
    scale = float(scale) if isinstance(scale, numbers.Real) else scale  # a NumPy float64 would widen the scores
    if xt.ndim(scale):
        raise ShapeError(f"[{name}] scale is one number, but it has shape {xt.shape(scale)}.")
    lead = _lead(causal, *shape[2:])
    if implementation == "cudnn":
        if lead:  # the kernel's own causal mask starts at the first key
            mask, lead = _with_causal(mask, shape[2:], lead), None
        _check_for_cudnn(q, v, mask is not None or bias is not None, scale, rate)
        return _attend_by_cudnn(q, k, v, mask, bias, scale=float(scale), lead=lead)
    return _attend(q, k, v, mask, bias, scale, key if rate else None, lead=lead, rate=rate)


def _scores_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    if not len(q) == len(k) == len(v) == 4:
        cause = "each needs the four axes (batch, heads, length, width)"
    elif k[:3] != v[:3]:
        cause = "k and v must agree in batch, heads and length"
    elif (q[0], q[3]) != (k[0], k[3]):
        cause = "q and k must agree in batch and width"
    elif not k[1] or q[1] % k[1]:
        cause = "the heads of q, on axis 1, must be a multiple of those of k"
    else:
        return (*q[:3], k[2])
    raise ShapeError(f"[attention] q, k and v have shapes {q}, {k} and {v}, but {cause}.")


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    batch, own, *rest = x.shape
    if own == heads:
        return x
    return reshaped(broadcast(x[:, :, None], (batch, own, heads // own, *rest)), (batch, heads, *rest))


def _lead(causal: Any, queries: int, keys: int) -> int | None:
    """Query `i` sees the keys up to `i + lead`."""
    if causal not in (False, True, None, "first", "last"):
        raise ArgumentError(f'[attention] causal is True, False, "first" or "last", not {causal!r}.')
    if causal and not isinstance(causal, str) and queries != keys:
        raise ShapeError(
            f"[attention] causal=True does not say how {queries} queries line up with {keys} keys. "
            'Pass causal="last" if they follow a cache of earlier keys, or causal="first".'
        )
    return keys - queries if causal == "last" else 0 if causal else None


def _with_causal(mask: Tensor | None, shape: Shape, lead: int | None) -> Any:
    if lead is None:
        return mask
    earlier = diagonal_offsets(shape) <= lead
    return earlier if mask is None else mask & earlier


@for_any_lengths
def _hiding(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, key: Any, lead: int | None
) -> Tensor:
    """`attend` of the other arguments. A weight of 0 times NaN is NaN, so it gets only finite keys and values, and what
    the others would make of the sum is added for the queries that see them."""
    rest = mask, bias, key, lead
    if (mask is None and lead is None) or not v.size:
        return attend(q, k, v, *rest)
    heads, keys = q.shape[1], k.shape[2]
    spoiled = ~xt.all(xt.isfinite(k), axis=3, keepdims=True)
    signs = _for_each_head(xt.concat([~(v < math.inf), ~(v > -math.inf)], axis=3) | spoiled, heads)  # NaN has both
    if mask is not None:
        mask = reshaped(mask, (1,) * (4 - mask.ndim) + mask.shape)
    if mask is not None and mask.shape[2] != 1:
        seen = broadcast(_with_causal(mask, (q.shape[2], keys), lead), (*mask.shape[:2], q.shape[2], keys))
        q, met = where_op(xt.any(seen, axis=3, keepdims=True), q, 0), like(seen, v) @ like(signs, v) > 0
    else:

        def sees(marked: Tensor) -> Tensor:
            first = xt.min(where_op(marked, iota(marked.shape, dtypes.int32, 2), 2**31 - 1), axis=2, keepdims=True)
            return first <= (keys if lead is None else iota((q.shape[2], 1), dtypes.int32) + lead)

        q, met = (q, sees(signs)) if mask is None else (where_op(sees(mask.mT), q, 0), sees(signs & mask.mT))
    above, below = (slice_along(met, 3, start, start + v.shape[3]) for start in (0, v.shape[3]))
    out = attend(q, finite_part_op(k), finite_part_op(v), *rest)
    return out + where_op(above, where_op(below, math.nan, math.inf), where_op(below, -math.inf, -0.0))


@fused("lead", "rate")
@for_any_lengths
def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: Any, key: Any, lead: int | None, rate: float
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: Any) -> Tensor:
        def plain(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, key: Any, lead: Any) -> Tensor:
            weights = softmax_op(_scores(q, k, mask, bias, scale, lead), axis=3, masked=True)
            return _mixed(dropped(weights, key, rate=rate) if rate else weights, v)

        if not is_long(q, k):
            return _hiding(plain, q, k, v, mask, bias, key, lead)
        if mask is not None and mask.ndim > 1 and mask.shape[-2] != 1:  # hiding then takes a product with the mask
            return in_blocks(functools.partial(_hiding, plain), q, k, v, mask, bias, key, lead)
        return _hiding(functools.partial(in_blocks, plain), q, k, v, mask, bias, key, lead)

    if is_long(q, k) and xt.config.reproducible and not rate:
        return rounding_once(attend, _scores, _mixed, lead)(q, k, v, mask, bias, scale)
    if has_kernel(q, k, v, scale) and not rate:
        return with_kernels(attend, q, k, v, mask, bias, scale, lead)
    return attend(q, k, v, mask, bias, scale)


def _scores(q: Tensor, k: Tensor, mask: Any, bias: Any, scale: Any, lead: Any) -> Tensor:
    k, mask = _for_each_head(k, q.shape[1]), _with_causal(mask, (q.shape[2], k.shape[2]), lead)
    scores = dot_op(q, k, contract=((3,), (3,)), batch=_BATCH_AND_HEADS, preferred=q.dtype.accumulator)
    scores = like(scores * scale, scores)
    if bias is not None:
        scores = scores + like(bias, scores)
    return scores if mask is None else where_op(mask, scores, -math.inf)


def _mixed(weights: Tensor, v: Tensor) -> Tensor:
    return like(weights, v) @ _for_each_head(v, weights.shape[1])


def _check_for_cudnn(q: Tensor, v: Tensor, has_bias: bool, scale: Any, rate: float) -> None:
    if q.dtype.bits != 16:
        raise DTypeError(refused(f"takes bfloat16 or float16, not {q.dtype}"))
    if q.shape[3] != v.shape[3] or q.shape[3] % 8 or q.shape[3] > 256 or not q.size or not v.size:
        cause = f"needs one width, a multiple of 8 up to 256, and no empty axis, but q is {q.shape} and v is {v.shape}"
        raise ShapeError(refused(cause))
    if has_bias and (q.shape[2] % 2 or v.shape[2] % 2):
        raise ShapeError(refused(f"needs even lengths with a mask or bias, not {q.shape[2]} and {v.shape[2]}"))
    if rate:
        raise ArgumentError(refused("cannot draw its dropout from a key"))
    if isinstance(scale, Tensor) or not math.isfinite(scale):
        raise ArgumentError(refused("needs scale as a finite Python number"))


@fused("scale", "lead")
def _attend_by_cudnn(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: float, lead: int | None) -> Tensor:
    causal = lead is not None
    return _hiding(lambda q, k, v, *_: _call_cudnn(q, k, v, mask, bias, scale, causal), q, k, v, mask, bias, None, lead)


def _call_cudnn(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: float, causal: bool) -> Tensor:
    if mask is None and bias is None:
        return forward_op(q, k, v, scale=scale, causal=causal)[0]
    # The kernel takes a mask as a bias, and a finite one, since it would subtract one infinity from another.
    lowest, lengths = -(2.0**15 if q.dtype is dtypes.float16 else 2.0**41), (q.shape[2], k.shape[2])
    bias = xt.zeros((), q.dtype) if bias is None else bias
    seen = bias != -math.inf if mask is None else mask & (bias != -math.inf)
    bias = like(where_op(seen & ~(bias < lowest), bias, lowest), q)
    shape = xt.broadcast_shapes(bias.shape, (1, 1, *lengths))
    out = forward_op(q, k, v, broadcast(bias, shape), scale=scale, causal=causal)[0]
    seen = broadcast(_with_causal(seen, lengths, 0) if causal else seen, shape)
    return where_op(xt.any(seen, axis=3, keepdims=True), out, 0)


class MultiHeadAttention(Module):
    """`attention` between the `Linear` layers `query`, `key`, `value` and `output`, on `(batch, length, features)`.

    Keys and values come from `context` if that is given, and have `kv_heads` heads if that is.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kv_heads: int | None = None,
        implementation: str | None = None,
        key: Any,
        dtype: Any = None,
    ) -> None:
        name = "MultiHeadAttention"
        features, heads = positive(name, "features", features), positive(name, "heads", heads)
        kv_heads = heads if kv_heads is None else positive(name, "kv_heads", kv_heads)
        if features % heads or heads % kv_heads:
            raise ArgumentError(
                f"[{name}] features ({features}) must be a multiple of heads ({heads}), and that of kv_heads "
                f"({kv_heads})."
            )
        self.head_width = features // heads
        widths = (features, kv_heads * self.head_width, kv_heads * self.head_width, features)
        self.query, self.key, self.value, self.output = [
            Linear(features, width, bias, key=own, dtype=dtype) for width, own in zip(widths, xt.random.split(key, 4))
        ]
        self.dropout = number_within(name, "dropout", dropout, 1)
        self.implementation = implementation
        self.training = True

    def __call__(
        self,
        x: Any,
        context: Any = None,
        *,
        mask: Any = None,
        causal: bool | str = False,
        bias: Any = None,
        key: Any = None,
    ) -> Tensor:
        context = x if context is None else context
        q, k, v = map(self._split_heads, (self.query(x), self.key(context), self.value(context)))
        rate = self.dropout if self.training else 0.0
        y = attention(q, k, v, mask, causal, bias, dropout=rate, key=key, implementation=self.implementation)
        batch, heads, length, width = y.shape
        return self.output(xt.reshape(xt.swapaxes(y, 1, 2), (batch, length, heads * width)))

    def _split_heads(self, x: Tensor) -> Tensor:
        if x.ndim != 3:
            raise ShapeError(f"[MultiHeadAttention] Inputs are (batch, length, features), but one has {x.ndim} axes.")
        return xt.swapaxes(xt.reshape(x, (*x.shape[:2], x.shape[2] // self.head_width, self.head_width)), 1, 2)
