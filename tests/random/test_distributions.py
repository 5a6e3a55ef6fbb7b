"""The keys are fixed, so each verdict is too. A wrong distribution gives p-values far below `LEVEL` at this size."""

import itertools

import numpy as np
import pytest
from scipy import special, stats
from support import assert_bits

import xtensor as xt
from xtensor import random

pytestmark = pytest.mark.long

KEY = np.array([7, 11], np.uint32)
SIZE = 100_000
LEVEL = 1e-3


def host(x):
    return np.asarray(x).astype(np.float64)


def assert_frequencies(drawn, probabilities):
    probabilities = np.asarray(probabilities, np.float64)
    counts = np.bincount(np.asarray(drawn).astype(np.int64), minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    assert (
        stats.chisquare(counts[possible], probabilities[possible] / probabilities.sum() * counts.sum()).pvalue > LEVEL
    )


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: random.uniform(KEY, (SIZE,), minval=-2, maxval=5), stats.uniform(-2, 7)),
        (lambda: random.uniform(KEY, (SIZE,), minval=-3e38, maxval=3e38), stats.uniform(-3e38, 6e38)),
        (lambda: random.uniform(KEY, (SIZE,), xt.float64), stats.uniform()),
        (lambda: random.normal(KEY, (SIZE,)), stats.norm()),
        (lambda: random.normal(KEY, (SIZE,), xt.float64), stats.norm()),
        (lambda: random.normal(KEY, (SIZE,), xt.bfloat16), stats.norm()),
        (lambda: xt.imag(random.normal(KEY, (SIZE,), xt.complex64)), stats.norm(0, 0.5**0.5)),
        (lambda: random.truncated_normal(KEY, -1, 2, (SIZE,)), stats.truncnorm(-1, 2)),
        (lambda: random.truncated_normal(KEY, -31, -30, (SIZE,)), stats.truncnorm(-31, -30)),
        (lambda: random.gumbel(KEY, (SIZE,)), stats.gumbel_r()),
        (lambda: random.gumbel(KEY, (SIZE,), mode="high"), stats.gumbel_r()),
    ],
)
def test_continuous_distributions(draw, distribution):
    drawn = host(draw())
    assert np.isfinite(drawn).all()
    assert stats.kstest(drawn, distribution.cdf).pvalue > LEVEL
    assert stats.pearsonr(drawn[1:], drawn[:-1]).pvalue > LEVEL


def test_truncated_normal_equals_the_quantile_function_far_into_the_tails():
    lower = np.array([-np.inf, 1.9, 2.01, 2.01, 6, 35.9, 100])
    upper = np.array([np.inf, 9, np.inf, 2.02, 7, np.inf, 101])
    drawn = random.truncated_normal(KEY, lower, upper, (300, 7), xt.float64)
    expected = stats.truncnorm(lower, upper).ppf(host(random.uniform(KEY, (300, 7), xt.float64)))
    np.testing.assert_allclose(host(drawn), expected, rtol=1e-11)


def test_a_16_bit_normal_reaches_the_tails():
    assert host(random.normal(KEY, (SIZE,), xt.bfloat16)).max() > 3.5


def test_derived_keys_are_independent():
    keys = xt.concat([KEY[None], random.split(KEY, 4), xt.stack([random.fold_in(KEY, n) for n in (4, 5)])])
    drawn = host(xt.vmap(lambda key: random.uniform(key, (SIZE,)))(keys))
    assert np.abs(np.corrcoef(drawn) - np.eye(7)).max() < 4 / SIZE**0.5


def test_rounding_never_gives_an_excluded_bound():
    assert set(host(random.uniform(KEY, (999,), xt.bfloat16, 100, 101))) == {100, 100.5}
    assert set(host(random.uniform(KEY, (999,), xt.bfloat16, 3, 3))) == {3}
    assert set(host(random.truncated_normal(KEY, 1, 1 + 2**-6, (999,), xt.bfloat16))) == {1 + 2**-7}


@pytest.mark.parametrize(
    ("dtype", "low", "high", "bins"),
    [
        (xt.int32, -3, 4, 7),
        (xt.int8, -128, 128, 256),
        (xt.uint32, 0, 3 * 2**30, 3),  # one word modulo this range would give the first third half of the draws
        (xt.int32, -(2**31), 2**31, 8),
        (xt.int64, -5, 2, 7),
        (xt.uint64, 0, 3 * 2**62, 3),
        (xt.int64, -(2**63), 2**63, 8),
    ],
)
def test_randint_is_uniform(dtype, low, high, bins):
    drawn = random.randint(KEY, (SIZE,), low, high, dtype)
    assert drawn.dtype is dtype
    assert_frequencies([(n - low) * bins // (high - low) for n in drawn.tolist()], np.ones(bins))


def test_64_bit_randint_equals_exact_arithmetic():
    high, low = (random.bits(part, (SIZE,), xt.uint64).tolist() for part in random.split(KEY))
    count = 0xFEDCBA9876543211
    expected = [(a << 64 | b) * count >> 128 for a, b in zip(high, low)]
    assert random.randint(KEY, (SIZE,), 0, count, xt.uint64).tolist() == expected


@xt.config.override(checks=False)
def test_tensor_bounds_broadcast_and_are_clipped():
    low, high = np.int32([0, 5, 9, 250, -7]), np.int32([3, 6, 2, 999, 2])
    drawn = np.asarray(xt.jit(lambda *bounds: random.randint(KEY, (500, 5), *bounds, xt.uint8))(low, high))
    assert (drawn.min(0).tolist(), drawn.max(0).tolist()) == ([0, 5, 9, 250, 0], [2, 5, 9, 255, 1])


@pytest.mark.parametrize("precision", ["low", "high"])
def test_bernoulli(precision):
    p = np.array([0, 2**-10, 0.25, 1], xt.bfloat16)
    never, *sometimes, always = np.asarray(random.bernoulli(KEY, p, (SIZE, 4), precision)).T
    assert always.all() and not never.any()
    for drawn, chance in zip(sometimes, host(p[1:])):
        assert_frequencies(drawn, [1 - chance, chance])


def test_categorical():
    logits = np.array([[0, 1, -np.inf, 2.5], [100, 100, 99, 94]], xt.bfloat16)
    drawn = np.asarray(random.categorical(KEY, logits.T, axis=0, shape=(SIZE, 2)))
    for column, row in zip(drawn.T, host(logits)):
        assert_frequencies(column, special.softmax(row))


def test_every_order_is_as_likely():
    orders = {order: n for n, order in enumerate(itertools.permutations(range(4)))}
    shuffled = xt.vmap(lambda key: random.permutation(key, 4))(random.split(KEY, 6000))
    lanes = random.permutation(KEY, np.tile(np.arange(4), (6000, 1)), axis=1, independent=True)
    for drawn in (shuffled, lanes):
        assert_frequencies([orders[tuple(row)] for row in drawn.tolist()], np.ones(24))


def test_permutation_keeps_rows_together():
    rows = np.arange(12).reshape(6, 2)
    assert_bits(random.permutation(KEY, rows), rows[np.asarray(random.permutation(KEY, 6))])


def test_choice():
    weights = np.float32([0, 3, 1, 0, 4, 0])
    assert_frequencies(random.choice(KEY, 6, (SIZE,), p=weights), weights)
    assert_frequencies(random.choice(KEY, 6, (SIZE,)), np.ones(6))
    pairs = np.asarray(xt.vmap(lambda key: random.choice(key, 6, (2,), False, weights))(random.split(KEY, 6000)))
    expected = np.outer(weights / (weights.sum() - host(weights)), weights) * (1 - np.eye(6))
    assert_frequencies(pairs @ [6, 1], expected.ravel())
    columns = np.asarray(random.choice(KEY, np.arange(12).reshape(2, 6), (2, 3), replace=False, axis=1))
    assert columns.shape == (2, 2, 3)
    assert sorted(columns[1].ravel()) == list(range(6, 12))


def test_empty_samples():
    def draws(key):
        return random.normal(key, (0, 3)), random.split(key, 0), random.permutation(key, 0)

    assert [x.shape for x in xt.jit(draws)(KEY)] == [(0, 3), (0, 2), (0,)]


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda a, b: random.uniform(KEY, (2,), xt.float64, a, b), lambda a, b: stats.uniform(a, b - a)),
        (lambda a, b: random.truncated_normal(KEY, a, b, (2,), xt.float64), stats.truncnorm),
    ],
)
def test_gradients_reach_the_bounds(draw, distribution):
    bounds, u = np.array([[-0.5, 7], [1.5, 7.2]]), host(random.uniform(KEY, (2,), xt.float64))
    steps = 1e-6 * np.eye(2)[..., None]
    slopes = [(distribution(*bounds + step).ppf(u) - distribution(*bounds - step).ppf(u)) / 2e-6 for step in steps]
    np.testing.assert_allclose(host(xt.jit(xt.grad(lambda x: xt.sum(draw(*x))))(bounds)), slopes, rtol=1e-6)
