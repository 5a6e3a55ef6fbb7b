import numpy as np
from support import assert_bits

import xtensor as xt

nan = np.nan


@xt.config.override(checks=False)
def test_sums_along_each_axis(kernels, like_numpy, rng):
    cases = [
        lambda xp, x, wide: [xp.cumulative_sum(x, axis=axis) for axis in range(3)],
        lambda xp, x, wide: [xp.cumsum(x.astype(dtype), 1) for dtype in (np.float32, np.uint8, np.bool_)],
        lambda xp, x, wide: xp.cumsum(x * (1 + 2j) * 1.0),
        lambda xp, x, wide: xp.cumsum(x * 2**61, 1),
        lambda xp, x, wide: xp.cumulative_sum(wide, axis=0, dtype=np.int32, include_initial=True),
        lambda xp, x, wide: xp.cumulative_sum(wide, axis=1, dtype=np.int8),
        lambda xp, x, wide: xp.cumulative_sum(wide[:, :0], axis=1, include_initial=True),
        lambda xp, x, wide: xp.cumsum(xp.zeros_like(wide, np.float32) * -1, 1),
        lambda xp, x, wide: xp.cumsum(wide[0, 0]),
    ]
    like_numpy(cases, rng.integers(-9, 9, (2, 1027, 3)), rng.integers(-9, 9, (3, 300)))


def test_long_sums_stay_accurate(kernels, rng):
    single, half = rng.random(300_000, np.float32), np.ones(5000, xt.bfloat16)
    sums = xt.jit(lambda *xs: [xt.cumsum(x) for x in xs])(single, half, np.full(300_000, 0.1))
    np.testing.assert_allclose(sums[0], np.cumsum(single, dtype=np.float64), rtol=1e-6)
    assert_bits(sums[1], np.arange(1, 5001).astype(xt.bfloat16))
    np.testing.assert_allclose(sums[2], 0.1 * np.arange(1, 300_001), rtol=3e-14)  # a plain loop is off by 5e-12


@xt.config.override(checks=False)
def test_products_and_extremes(like_numpy, rng):
    x = rng.choice([-2.0, -1.0, 0.5, 1.0], (40, 3))
    x[25, 1] = nan
    arrays = [x, rng.integers(-50, 50, (40, 3), np.int8), rng.random((40, 3)) < 0.1]
    cases = [
        lambda xp, x, n, b: xp.cumulative_prod(x, axis=0, include_initial=True),
        lambda xp, x, n, b: xp.cumprod(n | 1),
        lambda xp, *xs: [xt.cummax(x) if xp is xt else np.maximum.accumulate(x) for x in xs],
        lambda xp, *xs: [xt.cummin(x, reverse=True) if xp is xt else np.minimum.accumulate(x[::-1])[::-1] for x in xs],
    ]
    like_numpy(cases, *arrays)


def test_running_extremes_keep_nan_and_order_the_zeros(mode):
    assert_bits(mode(xt.cummax)(xt.asarray([2, nan, 7])), [2, nan, nan])
    assert_bits(mode(xt.cummax)(xt.asarray([-0.0, 0.0, -0.0])), [-0.0, 0.0, 0.0])
    assert_bits(mode(xt.cummin)(xt.asarray([0.0, -0.0, 0.0])), [0.0, -0.0, -0.0])


def test_long_running_extremes_keep_nan_and_order_the_zeros():
    x = np.full(70_000, -0.0, np.float32)
    x[37], x[60_000] = 0.0, nan
    expected = np.repeat(np.float32([-0.0, 0.0, nan]), [37, 60_000 - 37, 10_000])
    largest, smallest = xt.jit(lambda x: (xt.cummax(x), xt.cummin(-x)))(x)
    assert_bits(largest, expected)
    assert_bits(smallest, -expected)


def test_gradients_at_zeros_and_ties():
    def jacobians(x):
        return xt.jacrev(xt.cumprod)(x), xt.jacrev(xt.cummax)(x)

    product, largest = xt.jit(jacobians)(xt.asarray([2.0, 0.0, 2.0, 5.0]))
    assert product.tolist() == [[1, 0, 0, 0], [0, 2, 0, 0], [0, 4, 0, 0], [0, 20, 0, 0]]
    assert largest.tolist() == [[1, 0, 0, 0], [1, 0, 0, 0], [0.5, 0, 0.5, 0], [0, 0, 0, 1]]


def test_complex_products_meet_no_factor_of_one(rng):
    for length in (0, 1, 2, 5, 38):
        x = rng.choice(np.complex64([1 + 1j, 1 - 1j, 1j, -1]), (2, length, 3))
        np.testing.assert_array_equal(xt.cumulative_prod(x, axis=1), np.cumprod(x, 1), strict=True)
    x = np.complex64([[np.inf, 2 + 1j], [complex(-0.0, -0.0), 1]])
    wanted = np.complex64([[np.inf, complex(np.inf, np.inf)], [complex(-0.0, -0.0), complex(0.0, -0.0)]])
    assert_bits(xt.cumulative_prod(x, axis=1), wanted)
