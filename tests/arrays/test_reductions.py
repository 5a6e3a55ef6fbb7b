import math

import numpy as np
import pytest
from support import FLOATS, assert_bits, assert_derivatives

import xtensor as xt

nan, inf = np.nan, np.inf
PLAIN = ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "count_nonzero", "median")
SKIPPING_NAN = ("nansum", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin")


def test_every_reduction(like_numpy, rng):
    x = rng.normal(size=(3, 4, 5))
    x[0, 0, 0], x[1, :, 2], x[2, 1, 1] = 0, nan, inf
    cases = [
        lambda xp, x: [getattr(xp, name)(x, axis=1) for name in (*PLAIN, *SKIPPING_NAN, "argmax", "argmin")],
        lambda xp, x: [getattr(xp, name)(x[0], axis=(1, 0), keepdims=True) for name in ("median", "nanmax", "std")],
        lambda xp, x: [xp.argmax(x[0], keepdims=True), xp.max(x, axis=()), xp.sum(x[0], dtype=np.int8)],
        lambda xp, x: [xp.var(x, axis=-1, correction=1.5), xp.nanstd(x, axis=2, ddof=1)],
        lambda xp, x: [getattr(xp, name)(x[0] + 1j * x[0, ::-1], 0) for name in (*PLAIN[:5], "nanvar")],
    ]
    like_numpy(cases, x, rtol=1e-13)


def test_integers_empty_and_zero_dimensional(like_numpy, rng):
    defined_on_nothing = [name for name in PLAIN + SKIPPING_NAN if name[-3:] not in ("max", "min")]
    cases = [
        lambda xp, n, empty: [getattr(xp, name)(n, 0) for name in PLAIN + SKIPPING_NAN],
        lambda xp, n, empty: [getattr(xp, name)(n[0, 0]) for name in (*PLAIN, *SKIPPING_NAN, "argmin")],
        lambda xp, n, empty: [getattr(xp, name)(empty, axis) for name in defined_on_nothing for axis in (0, 1)],
        lambda xp, n, empty: [xp.max(empty, 1), xp.argmax(empty, 1), xp.sum(n > 0), xp.mean(n > 0)],
    ]
    like_numpy(cases, rng.integers(-100, 100, (4, 2), np.int8), np.zeros((0, 2)), rtol=1e-13)


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extremes_keep_nan_and_order_the_zeros_at_every_size(dtype):
    def rows(length):
        x = np.repeat(np.array([1, 1, 0.0, 0.0, -0.0, -0.0], dtype)[:, None], length, axis=1)
        x[[0, 2, 4], 0] = x[[1, 3, 5], -1] = nan, -0.0, 0.0
        return x

    arrays = [rows(682), rows(4099)]  # just below the size at which the CPU changes method, and above
    found = xt.jit(lambda xs: [(x.max(1), x.T.min(0), x[1].max(), x.argmin(1)) for x in xs])(arrays)
    for x, (largest, smallest, whole, position) in zip(arrays, found):
        assert_bits(largest, [nan, nan, 0.0, 0.0, 0.0, 0.0])
        assert_bits(smallest, [nan, nan, -0.0, -0.0, -0.0, -0.0])
        assert_bits(whole, nan)
        assert position.tolist()[:2] == [0, x.shape[1] - 1]


def test_nan_wins(mode):
    for position in (0, -1):
        x = np.ones(4096, np.float32)
        x[position] = nan
        assert_bits(mode(xt.max)(x), nan)
        assert_bits(mode(xt.min)(x), nan)
    assert mode(xt.argmax)(xt.asarray([2, nan, 7])) == mode(xt.argmin)(xt.asarray([2, nan, 7])) == 1


@pytest.mark.parametrize("fast_math", [False, True, xt.FastMath(no_nans=True, no_infs=True)])
def test_nanmean_under_every_policy(fast_math, mode):
    with xt.config.override(fast_math=fast_math):
        assert mode(lambda z: xt.nanmean(xt.concat([z / z, xt.ones(1)])))(xt.zeros(1)).item() == 1


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", [xt.float32, xt.float64], ids=str)
@pytest.mark.parametrize("pairs", [2, 1024], ids=["selected", "branched"])
def test_averages_do_not_overflow_or_underflow_needlessly(dtype, pairs):
    info = xt.finfo(dtype)
    huge, root = 0.25 / info.smallest_normal * 4, math.sqrt(1 / info.smallest_normal)
    scales = np.array([1, huge, root, 1 / root / 2**10, info.smallest_normal, info.smallest_subnormal, 0, inf], dtype)
    x = scales[:, None] * np.tile(np.array([1, 3], dtype), pairs)
    averages = xt.jit(lambda x: (x.mean(1), x.std(1), x.var(1), xt.nanmean(x, 1), xt.nanstd(x, 1)))(x)
    spread = np.where(scales == inf, nan, scales)
    with np.errstate(over="ignore"):
        for got, wanted in zip(averages, (2 * scales, spread, spread * spread, 2 * scales, spread)):
            assert_bits(got, wanted)


def test_sixteen_bit_floats_accumulate_in_float32():
    def reduce(x):
        return x.mean(), x.std(), xt.grad(lambda x: x.mean() * 1024)(x)[0], xt.logsumexp(x * 0)

    found = xt.jit(reduce)(np.tile(np.array([1000, 3000], np.float16), 2**16))
    assert_bits(xt.stack(found), np.array([2000, 1000, 2**-7, 17 * math.log(2)], np.float16))


def test_gradients_of_the_spread_at_extreme_scales():
    x = np.array([[1e25, 3e25], [1e-25, 3e-25], [2, 2]], np.float32)
    of_std, of_var = xt.jit(lambda x: [xt.vmap(xt.grad(f))(x) for f in (xt.std, xt.var)])(x)
    np.testing.assert_allclose(of_std, [[-0.5, 0.5], [-0.5, 0.5], [0, 0]], rtol=1e-6)
    np.testing.assert_allclose(of_var, [[-1e25, 1e25], [-1e-25, 1e-25], [0, 0]], rtol=1e-6)


def test_gradients_skip_nan():
    functions = (xt.nansum, xt.nanmean, xt.nanmax, xt.nanmin, xt.nanvar, xt.nanstd)
    found = xt.jit(lambda x: xt.stack([xt.grad(f)(x) for f in functions]))(xt.asarray([1, nan, 5]))
    assert found.tolist() == [[1, 0, 1], [0.5, 0, 0.5], [0, 0, 1], [1, 0, 0], [-2, 0, 2], [-0.5, 0, 0.5]]


def test_logsumexp(rng):
    from scipy import special

    x = np.array([[1000, 1000], [-1000, -1001], [-inf, -inf], [inf, 1], [nan, 1], [-inf, 3], [inf, -inf]])
    np.testing.assert_allclose(xt.logsumexp(x, axis=1), special.logsumexp(x, axis=1), rtol=1e-15)
    assert_bits(xt.logsumexp(xt.zeros((2, 0)), axis=1, keepdims=True), [[-inf], [-inf]])
    assert_bits(xt.jit(xt.vmap(xt.grad(xt.logsumexp)))(x[[0, 2, 5]]), [[0.5, 0.5], [0, 0], [0, 1]])
    assert_derivatives(lambda x: (xt.logsumexp(x, axis=0), xt.median(x)), [rng.normal(size=(3, 2))], order=1)


def test_closeness(like_numpy):
    values = np.array([0, 1e-9, 1, 1 + 1e-6, 1.1, inf, -inf, nan])
    cases = [
        lambda xp, x: [xp.isclose(x[:, None], x), xp.isclose(x[:, None], x, 0.095, 0, equal_nan=True)],
        lambda xp, x: [xp.allclose(x, x), xp.allclose(x, x, equal_nan=True), xp.allclose(x[:0], 1)],
        lambda xp, x: [xp.isclose(x[:5] * 1j, 1j), xp.isclose(xp.arange(-2, 9, dtype=np.int8), 5, atol=2)],
        lambda xp, x: [xp.array_equal(x, x), xp.array_equal(x, x, equal_nan=True), xp.array_equal(x, x[None])],
    ]
    like_numpy(cases, values)
    assert xt.isclose(np.array([2**60, 2**60 + 1]), np.array(2**60), rtol=0).tolist() == [True, False]
    assert not xt.isclose(0.1 + 1e-9, 0.1, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1013, 701), (3, 300_001)], ids=str)
def test_argmax_of_enough_rows_to_share_between_threads(shape, rng):
    x = rng.normal(size=shape).astype(np.float32)
    np.testing.assert_array_equal([xt.argmax(x, axis=1), xt.argmin(x, axis=1)], [x.argmax(1), x.argmin(1)])
