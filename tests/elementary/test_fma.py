"""The reference computes in exact fractions."""

import numpy as np
import pytest
from support import FLOATS, assert_bits, edge_values

import xtensor as xt
from benchmarks.accuracy import draw_real
from xtensor._reference.casts import cast
from xtensor._reference.interpreter import REFERENCES


def hard_triples(dtype, rng, count=4000):
    info = xt.finfo(dtype)
    eps, least = float(info.eps), float(info.smallest_subnormal)

    def rounded(*arrays):
        return [np.asarray(x, np.float64).astype(dtype.dtype) for x in np.broadcast_arrays(*arrays)]

    def near_one():
        return 1 + eps * rng.integers(-4, 5, count)

    x, y, z = (draw_real(dtype.dtype, count, rng) for _ in range(3))
    product, small = x.astype(np.float64) * y.astype(np.float64), rng.integers(-9, 10, count)
    root, low_root = np.exp2(np.round(np.log2([eps, least]) / 2))
    yield x, y, z
    yield rounded(x, y, -product * near_one())  # cancellation
    yield rounded(x, y, product * np.exp2(rng.integers(-120, 70, count)))
    yield rounded(near_one() * root, near_one() * (eps / root / 2) * small, near_one())  # beside a tie
    yield rounded(near_one() * 1.5, near_one(), least * small)  # a tie that only the addend's sign breaks
    yield rounded(near_one() * low_root, near_one() * (least / low_root / 2) * small, least * rng.permutation(small))
    yield rounded(float(info.max) * near_one(), 2 * near_one(), -float(info.max))  # the product alone overflows
    yield [axis.ravel() for axis in np.meshgrid(*[edge_values(dtype)[::2]] * 3)]
    yield [axis.ravel() for axis in np.meshgrid(*[rounded([0.0, -0.0, 1, -1, np.inf, -np.inf, least])[0]] * 3)]


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fma_rounds_once(dtype, rng):
    with np.errstate(all="ignore"):
        operands = [np.concatenate(column) for column in zip(*hard_triples(dtype, rng))]
        expected = cast(REFERENCES["fma"].evaluate(*operands), dtype)
    assert_bits(xt.fma(*operands), expected)


def test_fma_rounds_once_under_fast_math():
    x = np.array([1 + 2.0**-30])
    error = xt.jit(lambda x, y: xt.fma(x, x, -y), fast_math=True)(x, x * x)
    assert_bits(error, np.array([2.0**-60]))
