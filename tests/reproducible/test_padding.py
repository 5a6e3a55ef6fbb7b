"""Padding on either side changes no bit of a result, nor of its first and second derivatives."""

import dataclasses
import math

import numpy as np
import pytest
from reproducible.sweep import assert_same, cases, with_derivatives
from reproducible.test_samples import ALLOWED
from support import JitOn, assert_bits

import xtensor as xt
from xtensor import nn
from xtensor._reference.samples.sample import Sample

SIDES = (1, 0), (0, 2), (3, 6)  # how much padding comes before and after


@dataclasses.dataclass(frozen=True)
class Padding:
    before: int
    after: int

    def __call__(self, x, fill, *axes):
        """`x`, with `fill` on both sides of `axes`, or of the last one."""
        for axis in axes or (-1,):
            rows = xt.moveaxis(x, axis, 0)
            ends = [xt.full((count, *rows.shape[1:]), fill, x.dtype) for count in (self.before, self.after)]
            x = xt.moveaxis(xt.concat([ends[0], rows, ends[1]]), 0, axis)
        return x

    def mask(self, length):
        return np.pad(np.ones(length, bool), (self.before, self.after))

    def crop(self, x, axis=-1):
        rows = xt.moveaxis(x, axis, 0)
        return xt.moveaxis(rows[self.before : len(rows) - self.after], 0, axis)


def elementwise(sample):
    def padded(pad, *args):
        results = sample.function(*[pad(x, math.nan) for x in xt.broadcast_arrays(*args)])
        return xt.tree.map(pad.crop, results)

    return dataclasses.replace(sample, function=padded)


def masked(reduce, **options):
    return lambda pad, x: reduce(pad(x, math.nan), axis=-1, where=pad.mask(x.shape[-1]), **options)


def running(accumulate, neutral):
    return lambda pad, x: pad.crop(accumulate(pad(x, neutral), axis=-1))


def scattered(method, neutral):
    def padded(pad, x):
        rows = pad(xt.asarray([0, 0, 1, 0, 0, 0, 0]), 0)
        return getattr(x[:, :2].T.at[rows], method)(pad(x.T, neutral, 0))

    return padded


def attention(pad, x):
    heads = xt.stack([x.T, x.T * x.T])[None]
    hidden = pad(heads, math.nan, 2)
    return pad.crop(nn.attention(pad(heads, 0, 2), hidden, hidden, pad.mask(7), causal=True), 2)


def cross_entropy(pad, x):
    labels = xt.asarray([6, 0, 3])
    more_rows = nn.cross_entropy(pad(x, math.nan, 0), pad(labels, -100), ignore_index=-100)
    return more_rows, nn.cross_entropy(pad(x, -math.inf), labels + pad.before)


def rows_of(function):
    return lambda pad, x: pad.crop(function(pad(x, 0, 0)), 0)


# Each op that works along an axis, by the name of its sample, and then library functions. `x` has shape (3, 7).
ALONG_AN_AXIS = {
    "sum": masked(xt.sum),
    "prod": lambda pad, x: (masked(xt.prod)(pad, x), xt.prod(pad(x[:, :3], 1, 0, 1))),
    "max": masked(xt.max, initial=-math.inf),
    "min": masked(xt.min, initial=math.inf),
    "argmax": lambda pad, x: xt.argmax(pad(x, -math.inf), axis=1) - pad.before,
    "argmin": lambda pad, x: xt.argmin(pad(x, math.inf), axis=1) - pad.before,
    "mean": lambda pad, x: (masked(xt.mean)(pad, x), xt.nanmean(pad(x, math.nan), axis=1)),
    "mean_square": lambda pad, x: (masked(xt.var)(pad, x), masked(xt.std)(pad, x)),
    "vector_norm": lambda pad, x: [xt.linalg.vector_norm(pad(x, 0), axis=1, ord=order) for order in (1, 2, 3)],
    "cumulative_sum": running(xt.cumsum, 0),
    "cumulative_prod": running(xt.cumprod, 1),
    "cummax": running(xt.cummax, -math.inf),
    "cummin": running(xt.cummin, math.inf),
    "sort": lambda pad, x: xt.sort(pad(x, math.inf))[:, :7],
    "argsort": lambda pad, x: xt.argsort(pad(x, math.inf))[:, :7] - pad.before,
    "scatter add": scattered("add", 0),
    "scatter multiply": scattered("multiply", 1),
    "scatter min": scattered("min", math.inf),
    "scatter max": scattered("max", -math.inf),
    "matmul": lambda pad, x: pad(x, 0) @ pad(x * x, 0).T,
    "matmul batched": lambda pad, x: pad(x, 0)[:, None] @ pad(x * x, 0)[..., None],
    "matmul vector": lambda pad, x: pad(x, 0) @ pad(x[0], 0),
    "softmax": lambda pad, x: (pad.crop(masked(nn.softmax)(pad, x)), running(nn.log_softmax, -math.inf)(pad, x)),
    "cross_entropy": cross_entropy,
    "layer_norm": lambda pad, x: (rows_of(nn.layer_norm)(pad, x), rows_of(nn.rms_norm)(pad, x)),
    "max_pool": lambda pad, x: pad.crop(nn.max_pool(pad(x, -math.inf)[..., None], 3, 1, "same"), 1),
    "conv": lambda pad, x: pad.crop(nn.conv(pad(x, 0)[..., None], x[:, :2].reshape(3, 1, 2)), 1),
    "logsumexp": masked(xt.logsumexp),
    "nanstd": lambda pad, x: xt.nanstd(pad(x, math.nan), axis=1),
    "einsum": lambda pad, x: pad.crop(xt.einsum("bi,ji,jk->bk", pad(x, 0, 0), x, x), 0),
    "attention": attention,
}
# These move elements, count them, or call other ops, and round nothing along an axis.
ROUND_NOTHING = {
    *("reshape", "transpose", "broadcast_to", "flip", "concat", "fill", "slice", "pad", "dynamic_slice"),
    *("dynamic_update_slice", "gather", "take_along_axis", "scatter set", "searchsorted", "true_positions", "threefry"),
    *("jit", "checkpoint", "custom_jvp", "cond", "scan", "while_loop"),
}
PADDED = [Sample(name, padded, ((3, 7),), "f", (0.5, 1.3)) for name, padded in ALONG_AN_AXIS.items()]
PRODUCTS = [sample for sample in PADDED if sample.name in ("prod", "cumulative_prod", "scatter multiply")]


def test_each_sample_has_a_way_to_pad_it():
    assert {sample.name for sample in ALLOWED if not sample.elementwise} <= ALONG_AN_AXIS.keys() | ROUND_NOTHING


def assert_padding_changes_nothing(sample, dtype, sides, rng):
    args = sample.arguments(dtype, rng)

    def run(pad):
        return JitOn("reference", with_derivatives(lambda *args: sample.function(pad, *args)))(*args)

    expected = run(Padding(0, 0))
    for side in sides:
        assert_same(run(Padding(*side)), expected)


@pytest.mark.parametrize(("sample", "dtype"), cases(PADDED, 5, seed=0))
def test_along_an_axis(sample, dtype, rng):
    assert_padding_changes_nothing(sample, dtype, SIDES, rng)


@pytest.mark.parametrize(("sample", "dtype"), cases([elementwise(s) for s in ALLOWED if s.elementwise], 4, seed=0))
def test_elementwise(sample, dtype, rng):
    assert_padding_changes_nothing(sample, dtype, SIDES[-1:], rng)


@pytest.mark.parametrize("sample", PRODUCTS, ids=lambda sample: sample.name)
def test_the_derivatives_of_products(sample, rng):
    assert_padding_changes_nothing(sample, xt.float32, SIDES[-1:], rng)


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", [xt.float32, xt.complex64], ids=str)
@pytest.mark.parametrize("side", ["cpu", "reference", pytest.param("cuda-sim", marks=pytest.mark.cuda_compile)])
def test_ones_anywhere_change_no_product(side, dtype, rng):
    def products(x):
        return xt.prod(x, axis=0), xt.cumprod(x, axis=0), xt.ones_like(x[:1]).at[np.zeros(len(x), int)].multiply(x)[0]

    factors = rng.uniform(0.5, 1.5, (11, 40))
    factors = (factors * np.exp(1j * factors) if dtype.kind == "c" else factors).astype(dtype)
    places = np.sort(np.argsort(rng.random((19, 40)), axis=0)[:11], axis=0)
    padded = np.ones((19, 40), dtype)
    np.put_along_axis(padded, places, factors, axis=0)
    whole, prefixes, _ = JitOn("reference", products)(factors)
    found = JitOn(side, products)(padded)
    np.testing.assert_allclose(prefixes, np.cumprod(factors, axis=0), rtol=1e-5)
    assert_bits(np.take_along_axis(found[1], places, axis=0), prefixes)
    for total in (found[0], found[1][-1], found[2]):
        assert_bits(total, whole)
