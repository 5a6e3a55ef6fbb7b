import numpy as np
import pytest
from support import assert_bits, edge_values

import xtensor as xt


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float32, xt.float64, xt.complex64], ids=str)
def test_a_literal_exponent_gives_what_an_argument_does(dtype, rng):
    exponents = [-64, -7, -2, -1, 0, 1, 2, 3, 4, 5, 63, 0.5, 1.5] if dtype.kind == "f" else [-1, 0, 2, 6]
    x = np.concatenate([edge_values(dtype), rng.uniform(-3, 3, 500).astype(dtype.dtype)])
    literal = xt.jit(lambda x: [x**n for n in exponents])(x)
    general = xt.jit(lambda x, n: x**n)
    for n, expected in zip(exponents, literal):
        assert_bits(general(x, float(n)), expected, note=n)
    assert_bits(xt.asarray(x) ** -1, literal[exponents.index(-1)])


def test_a_small_literal_exponent_only_multiplies():
    text = xt.jit(lambda x: (x**2, x**3, x**-2, x**7, x**0.5)).lower(np.ones(4, np.float32)).as_text()
    assert "power" not in text
    assert "power" not in xt.jit(xt.grad(lambda x: xt.sum(x**3))).lower(np.ones(4, np.float32)).as_text()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_whole_powers_are_exact(dtype):
    pairs = [(x, n) for x in range(-12, 13) for n in range(24) if abs(x) ** n < 2**24]
    x, n = np.array(pairs, dtype).T
    assert_bits(xt.pow(x, n), np.array([x**n for x, n in pairs], dtype))


@pytest.mark.parametrize("dtype", [xt.int8, xt.uint8, xt.int64], ids=str)
def test_integer_powers_wrap_and_truncate(dtype):
    def exact(x, n):
        return pow(x, n, 2**64) if n >= 0 else pow(x, n % 2, 2**64) if abs(x) == 1 else 0

    def wrapped(numbers):
        return np.array(numbers, np.uint64).astype(dtype.dtype)

    x, n = (axis.ravel() for axis in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    general, literal = xt.jit(lambda x, n: (x**n, x**100))(x, n)
    assert_bits(general, wrapped([exact(int(a), int(b)) for a, b in zip(x, n)]))
    assert_bits(literal, wrapped([exact(int(a), 100) for a in x]))


def test_a_negative_literal_power_of_an_integer_raises(mode):
    with pytest.raises(xt.errors.ArgumentError, match=r"\[pow\].*-1\.0"):
        mode(lambda x: x**-1)(xt.asarray([1, 2]))
    assert_bits(mode(lambda x: x**-1.0)(xt.asarray([1, 2])), [1, 0.5])


def test_a_negative_argument_truncates():
    power = xt.jit(lambda x, n: x**n)
    assert [power(np.int32([-1, 1, 2]), n).tolist() for n in (-3, 5)] == [[-1, 1, 0], [-1, 1, 32]]


def test_the_result_is_promoted_like_a_product():
    for x in (xt.asarray([True]), xt.ones(1, dtype=xt.int8), xt.ones(1, dtype=xt.float16), 3):
        for n in (2, 2.0, 0.5, 9):
            assert xt.eval_shape(lambda: xt.pow(x, n)).dtype == xt.eval_shape(lambda: xt.multiply(x, n)).dtype
