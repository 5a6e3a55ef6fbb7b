"""What models do with an axis that varies. `x` has shape (batch, length, 4), and `ids` has (batch, length)."""

import math

import numpy as np

import xtensor as xt
from xtensor import nn, random

_rng = np.random.default_rng(1)
KEY = np.uint32([3, 7])
TABLE = _rng.normal(size=(16, 4)).astype(np.float32)
WEIGHT = _rng.normal(size=(4, 4)).astype(np.float32)
KERNEL = _rng.normal(size=(3, 4, 2)).astype(np.float32)


def table():
    return xt.asarray(TABLE)


def heads(x):
    batch, length, _ = x.shape
    return x.reshape(batch, length, 2, 2).swapaxes(1, 2)


def convolved(x, **options):
    return nn.conv(x, x[0, 0, 0] * KERNEL, **options)


def recurrence(x, **options):
    def step(h, row):
        h = xt.tanh(h @ WEIGHT + row)
        return h, h * x.shape[1]

    return xt.scan(step, xt.zeros_like(x[:, 0]), x.swapaxes(0, 1), **options)


@xt.custom_vjp
def averaged(x):
    return x.sum(1) / x.shape[1]


averaged.defvjp(
    lambda x: (averaged(x), x.shape),
    lambda shape, cotangent: (xt.broadcast_to(cotangent[:, None] / shape[1], shape),),
)

# Each of these is served by one program, for every batch and length from 1 up.
FOR_ALL_SIZES = {
    "elementwise": lambda x, ids: xt.where(ids[..., None] > 2, xt.exp(x), x * x[:1]) + x[:, :1] / WEIGHT[0],
    "integers": lambda x, ids: (ids * 3 + 100 // (ids + 1), ids.sum(1), xt.cumsum(ids, 1), (ids > 1).sum()),
    "sums": lambda x, ids: (x.sum(), x.sum(0), x.sum((0, 1), keepdims=True), x.sum(1, where=x > 0), x.sum(-1)),
    "products": lambda x, ids: (x.prod(1), x.prod((0, 1))),
    "extremes": lambda x, ids: (x.max(1), x.min((0, 2)), (-abs(x)).max(), ids.min(1), x.argmax(1), x.argmin()),
    "truth": lambda x, ids: (xt.any(x > 1.5, axis=1), xt.all(x > -1.5, axis=0), xt.count_nonzero(ids)),
    "means": lambda x, ids: (x.mean(1), x.mean(), ids.mean(0), xt.nanmean(x, axis=1), x.mean(1, where=x > -9)),
    "variances": lambda x, ids: (x.var(1), x.std((0, 1)), xt.var(x, axis=1, correction=1)),
    "logsumexp": lambda x, ids: (xt.logsumexp(x, axis=1), xt.linalg.vector_norm(x, axis=1)),
    "running sums": lambda x, ids: (xt.cumsum(x, 1), xt.cumsum(x), xt.cumulative_sum(x, axis=0, include_initial=True)),
    "running extremes": lambda x, ids: (xt.cummax(ids, 1), xt.cummin(ids, 1, reverse=True), xt.cumprod(ids % 2, 1)),
    "matmul": lambda x, ids: (x @ WEIGHT, x @ x.mT, x.mT @ x, x[0].T @ x[0], xt.vecdot(x, x, axis=1)),
    "einsum": lambda x, ids: (xt.einsum("bnd,bmd->bnm", x, x), xt.einsum("bnd,cne,de->bc", x, x, WEIGHT)),
    "tensordot": lambda x, ids: xt.tensordot(x, x, ((0, 1), (0, 1))),
    "lengths": lambda x, ids: (
        x / x.shape[1],
        x.shape,
        x.size,
        1 / x.shape[0],
        x * (x.shape[1] - 0.5),
        x.shape[1] ** 2,
    ),
    "length in a tensor": lambda x, ids: (xt.asarray(x.shape), xt.full(2, x.shape[0]), xt.sqrt(x.shape[1])),
    "creation": lambda x, ids: (
        xt.zeros(x.shape),
        xt.ones_like(ids),
        xt.eye(x.shape[1]),
        xt.full((x.shape[0], 2), x.sum()),
    ),
    "arange": lambda x, ids: (xt.arange(n := x.shape[1]), xt.arange(n, 2 * n), xt.arange(n, dtype=xt.float32)),
    "tril": lambda x, ids: (xt.tril(x @ x.mT), xt.triu(x, 1)),
    "positions": lambda x, ids: x + table()[: x.shape[1]] + table()[xt.arange(x.shape[1])] + table()[x.shape[1]],
    "ends": lambda x, ids: (x[:, -1], x[-1], x[:, 0], x[0, x.shape[1] - 1], x[:, -1:], x[:, x.shape[1] // 2]),
    "shifts": lambda x, ids: (x[:, 1:] - x[:, :-1], x[1:], xt.diff(x, axis=1), x[:, 1:].sum(1)),
    "strides": lambda x, ids: (x[:, ::2], x[::-1], x[:, ::-3], x[..., ::2]),
    "gather": lambda x, ids: (
        table()[ids],
        x[:, ids[0] % x.shape[1] - 1],
        x[xt.arange(x.shape[0]), ids[:, 0] % x.shape[1]],
    ),
    # A float's fill is NaN, which could not be told from the padding.
    "gather of integers": lambda x, ids: xt.take(ids, xt.arange(-9, 9), 1, mode="fill"),
    "gather modes": lambda x, ids: [xt.take(x, ids[0] * 3 - 8, 1, mode=mode) for mode in ("clip", "fill")],
    "take_along_axis": lambda x, ids: (
        xt.take_along_axis(x, ids[..., None] % 4, axis=2) + xt.take_along_axis(x, (ids % x.shape[1])[..., None], 1)
    ),
    "writes": lambda x, ids: (x.at[:, -1].set(0), x.at[0].add(x[-1]), x.at[:, 1:].set(x[:, :-1]), x.at[x > 0].set(1)),
    "write into a table": lambda x, ids: (
        table().at[: x.shape[1]].set(x[0]) + xt.dynamic_update_slice(table(), x[0], (ids[0, 0], 0))
    ),
    "scatter": lambda x, ids: [getattr(table().at[ids], how)(x) for how in ("add", "set", "max")],
    "scatter along": lambda x, ids: [x.at[:, ids[0] * 3 - 8].add(x, mode=mode) for mode in ("clip", "drop")],
    "segment_sum": lambda x, ids: xt.segment_sum(x[0], ids[0], 6),
    "dynamic_slice": lambda x, ids: xt.dynamic_slice(x, (0, ids[0, 0], 1), (x.shape[0], 1, 2), mode="clip"),
    "merge and split": lambda x, ids: xt.tanh(x.reshape(-1, 4) @ WEIGHT).reshape(x.shape) + x,
    "merged result": lambda x, ids: (x.reshape(-1, 4), x.reshape(x.shape[0], -1), ids.ravel(), x.reshape(-1, 2).sum(0)),
    "merged two ways": lambda x, ids: x.reshape(-1, 4) + x.swapaxes(0, 1).reshape(-1, 4) * xt.arange(ids.size)[:, None],
    "reshape that moves": lambda x, ids: (
        x.reshape(x.shape[1], x.shape[0], 4),
        x.reshape(4, -1),
        x.reshape(-1, 2, x.shape[1]),
    ),
    "axes": lambda x, ids: (x.T, xt.moveaxis(x, 1, 2), x[:, None], xt.expand_dims(ids, 0).squeeze(0)),
    "broadcast": lambda x, ids: xt.broadcast_to(x[:, None], (x.shape[0], x.shape[1], *x.shape[1:])),
    "concat": lambda x, ids: (xt.concat([x, x * 2, x[:, :1]], 1), xt.concat([x[:1], x]), xt.concat([x, x], -1)),
    "stack": lambda x, ids: (xt.stack([x, -x], 1), xt.split(x, 2, axis=2), xt.concat([ids.ravel(), ids[0]])),
    "flip": lambda x, ids: (xt.flip(x), xt.flip(x.reshape(-1, 4), 0)),
    "repeat and tile": lambda x, ids: (
        xt.repeat(x, 2, axis=1),
        xt.tile(x, (1, 2, 1)),
        xt.tile(WEIGHT, (x.shape[0], 1)),
    ),
    "pad": lambda x, ids: (xt.pad(x, ((0, 1), (2, 1), (0, 0))), xt.pad(x, 1, constant_values=3)),
    "sort": lambda x, ids: (
        xt.sort(x, 1),
        xt.sort(x, 0, descending=True),
        xt.argsort(ids),
        xt.argsort(ids, None, descending=True),
    ),
    "top_k": lambda x, ids: (xt.top_k(x, 1, axis=1), xt.top_k(x, 2)),
    "searchsorted": lambda x, ids: xt.searchsorted(xt.sort(ids[0]), ids, side="right"),
    "searchsorted for the largest integer": lambda x, ids: xt.searchsorted(xt.sort(ids[0]), 2**31 - 1, side="right"),
    "softmax": lambda x, ids: (nn.softmax(x, 1), nn.log_softmax(x, 0), nn.softmax(x, 1, where=x > 0), nn.softmax(x)),
    "layer_norm": lambda x, ids: (nn.layer_norm(x, WEIGHT[0]), nn.rms_norm(x), nn.layer_norm(x.mT), nn.rms_norm(x.mT)),
    "group_norm": lambda x, ids: nn.GroupNorm(2, 4)(x),
    "attention": lambda x, ids: nn.attention(heads(x), heads(x * 2), heads(-x)),
    "causal attention": lambda x, ids: nn.attention(heads(x), heads(x)[:, :1], heads(x)[:, :1], causal=True),
    "masked attention": lambda x, ids: nn.attention(
        heads(x), heads(x), heads(x), mask=(ids > 1)[:, None, None], bias=x[0, :, 0]
    ),
    "attention with a full mask": lambda x, ids: nn.attention(
        heads(x), heads(x), heads(x), mask=(ids[:, :, None] >= ids[:, None])[:, None]
    ),
    "attention after a cache": lambda x, ids: nn.attention(heads(x[:, -1:]), heads(x), heads(x), causal="last"),
    "rotary": lambda x, ids: nn.rotary(x),
    "cross_entropy": lambda x, ids: (
        nn.cross_entropy(x, ids % 4),
        nn.cross_entropy(x, ids % 5, 4, label_smoothing=0.1),
    ),
    "classes that vary": lambda x, ids: nn.cross_entropy(x[..., 0], ids[:, 0] % x.shape[1], label_smoothing=0.1),
    "other losses": lambda x, ids: (nn.mean_squared_error(x, x * x), nn.binary_cross_entropy(x, nn.sigmoid(x))),
    "conv": lambda x, ids: (convolved(x), convolved(x, stride=2), convolved(x, padding=2, dilation=2, stride=3)),
    "conv in two axes": lambda x, ids: nn.conv(
        x[None], x[0, 0, 0] * KERNEL.reshape(3, 2, 2, 2), stride=(2, 1), groups=2
    ),
    "pooling": lambda x, ids: (nn.max_pool(x, 3, 1, "same"), nn.avg_pool(x, 3, 2, 1), nn.max_pool(x, 2, 2, 1)),
    "dropout": lambda x, ids: (
        nn.dropout(x, 0.5, KEY),
        nn.attention(heads(x), heads(x), heads(x), dropout=0.5, key=KEY),
    ),
    "samplers": lambda x, ids: (
        random.normal(KEY, x.shape),
        random.uniform(KEY, ids.shape),
        random.randint(KEY, ids.shape, 0, x.shape[1]),
    ),
    "keys for each row": lambda x, ids: xt.vmap(lambda key, row: row * random.bernoulli(key, 0.5, row.shape))(
        random.split(KEY, x.shape[0]), x
    ),
    "categorical": lambda x, ids: (
        random.categorical(KEY, x),
        random.categorical(KEY, x, axis=1),
        random.choice(KEY, x, (2,), axis=1),
    ),
    "rejection": lambda x, ids: random.poisson(KEY, ids * 5.0),
    "scan": lambda x, ids: recurrence(x),
    "scan backward": lambda x, ids: recurrence(x, reverse=True),
    "scan with a carry that varies": lambda x, ids: xt.scan(
        lambda h, w: (h * w + h.mean(1, keepdims=True), h.max()), x, WEIGHT
    ),
    "fori_loop": lambda x, ids: xt.fori_loop(
        0, x.shape[1], lambda i, total: total * 0.5 + x[:, i], xt.zeros_like(x[:, 0])
    ),
    "while_loop": lambda x, ids: xt.while_loop(lambda y: abs(y).max() > 0.5, lambda y: y / 2, x, max_steps=4),
    "cond": lambda x, ids: xt.cond(x.sum() > 0, lambda y: y - y.mean(1, keepdims=True), lambda y: xt.flip(y, 1), x),
    "vmap": lambda x, ids: xt.vmap(lambda row, own: (row.mean(0), row[own % row.shape[0]], row @ row.T))(x, ids),
    "vmap of cond": lambda x, ids: xt.vmap(lambda row: xt.cond(row.sum() > 0, xt.sum, xt.max, row))(x),
    "checkpoint": lambda x, ids: xt.checkpoint(lambda y: nn.softmax(y @ y.mT) @ y)(x),
    "inner jit": lambda x, ids: xt.jit(lambda y, n: y.sum(1) / n)(x, x.shape[1]),
    "custom_vjp": lambda x, ids: averaged(x),
    "jvp": lambda x, ids: xt.jvp(lambda y: nn.softmax(y, 1).var(1), (x,), (x * x,)),
    "second derivative": lambda x, ids: xt.grad(lambda y: nn.log_softmax(y, 1).max(1).std() + (y * y).mean())(x),
}

# These behave in another way at the smallest sizes, so they are tried from a length of 3.
FOR_LONGER_AXES = {
    "first elements": lambda x, ids: (x[:, :3], x[:, 2], x[:, 2:], x[:, -2:], xt.top_k(x, 3, axis=1)),
    "valid conv": lambda x, ids: convolved(x, padding="valid", stride=2),
    "tiling pool": lambda x, ids: (nn.max_pool(x, 2), nn.avg_pool(x, 3)),
    "roll": lambda x, ids: (xt.roll(x, 1, 1), xt.roll(x, -1, 1), xt.roll(x, ids[0, 0], 1)),
    "reflect": lambda x, ids: [xt.pad(x, ((0, 0), (2, 2), (0, 0)), mode) for mode in ("reflect", "edge", "wrap")],
    "batch_norm": lambda x, ids: nn.stateful(lambda norm, y: norm(y))(nn.BatchNorm(4), x),
    "next token": lambda x, ids: nn.cross_entropy(x[:, :-1], ids[:, 1:] % 4),
    "permutation": lambda x, ids: random.permutation(KEY, x, axis=1),
    "python's if": lambda x, ids: x.sum(1) if x.shape[1] > 2 else math.nan,
}
