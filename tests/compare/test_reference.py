import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from lowering import dtypes, pipeline
from lowering.fast_math import STRICT_POLICY
from lowering.ir import scalars
from xtensor._reference.bounds import sum_bound
from xtensor._reference.casts import cast
from xtensor._reference.interpreter import interpret
from xtensor._sides.subject import Subject
from xtensor._verdict.elements import bits_differ, digests, half_the_digits_differ, outside
from xtensor._verdict.judge import judge_whole


def on_reference(function, *args):
    subject = Subject("test", function, args, STRICT_POLICY)
    return interpret(subject.graph, subject.arguments)


def test_it_lowers_nothing(monkeypatch):
    monkeypatch.setattr(pipeline, "_run", None)

    def f(x, n):
        total, _ = xt.scan(lambda c, r: (xt.cond(r > 1, lambda: c + r * n, lambda: c), None), x[0], x)
        return xt.jit(xt.grad(lambda y: y * y))(total)

    assert_bits(on_reference(f, np.float32([1, 2, 3]), np.int8(2))[0], np.float32(22))


@pytest.mark.parametrize("dtype", dtypes.DEVICE_DTYPES, ids=str)
def test_casts_equal_exact_arithmetic(dtype, rng):
    halfway = [1 + 2.0**-bits + nudge for bits in (8, 11, 24) for nudge in (0, 2.0**-50, -(2.0**-50))]
    floats = [*halfway, math.nan, math.inf, -math.inf, -0.0, 5e9, -1.5, 2.0**63, 65519.9, *rng.normal(size=20) * 1e-7]
    for values in (np.array(floats), np.array([2**60 + 2**52 + 1, -(2**63), 257, -1])):
        with np.errstate(all="ignore"):
            assert_bits(cast(values, dtype), np.array([scalars.cast(x, dtype) for x in values.tolist()], dtype.dtype))


def test_float0_and_scalars():
    def f(n, x, big):
        zero = xt.zeros((2,), dtype=xt.float0)
        return n - 0.1 * zero, zero - x, x + zero, xt.astype(zero, xt.float32), n < 256, x < big, x == 0.1, zero

    found = on_reference(f, np.uint8([9, 255]), np.float16([-0.0, 0.1]), 1e9)
    wanted = [np.uint8([9, 255]), np.float16([0, -0.1]), np.float16([-0.0, 0.1]), np.float32([0, 0])]
    for actual, expected in zip(found, [*wanted, [True, True], [True, True], [False, True]]):
        assert_bits(actual, expected)
    assert found[-1].dtype == xt.float0


def test_an_index_out_of_range_reads_nan_and_writes_nothing():
    read, written = on_reference(lambda x, i: (x[i], x.at[i].set(0)), np.float32([1, 2]), np.int64([-1, 2, -3]))
    assert_bits(read, np.float32([2, np.nan, np.nan]))
    assert_bits(written, np.float32([1, 0]))


def test_a_bound_excuses_only_digits():
    most = np.finfo(np.float32).max
    expected = np.float32([1, 1, 0, 1, np.inf, np.nan, most, 1])
    actual = np.float32([1.25, 2, -0.0, np.nan, most, np.nan, np.inf, np.inf])
    assert outside(actual, expected, 0.5, zeros_signed=True).tolist() == [0, 1, 1, 1, 1, 0, 0, 1]
    assert not outside(actual, expected, np.inf).any()
    assert outside(actual, expected, None).tolist() == [1, 1, 1, 1, 1, 0, 1, 1]


def test_a_narrow_sum_must_accumulate_widely():
    exact, stuck = np.array([1000, 256], ml_dtypes.bfloat16)  # 256 + 1 is 256 in bfloat16
    assert outside(np.array(stuck), np.array(exact), sum_bound(np.array(exact), 1000, np.array(1000.0)))


def test_digests_ignore_only_the_bits_of_nan():
    assert digests([np.float32([np.nan, 0])]) == digests([np.float32([-np.nan, 0])])
    zero, negative, infinite = (digests([np.float32([x])]) for x in (0, -0.0, np.inf))
    assert zero[0] != negative[0]
    assert zero[1] == negative[1] != infinite[1]


def test_a_bound_of_nan_allows_nan_alone():
    assert outside(np.float32([np.nan, 1]), np.float32([0, 0]), np.float32(np.nan)).tolist() == [False, True]


def test_an_imaginary_part_counts():
    actual, expected = np.complex64([1 + 2j]), np.complex64([1 + 3j])
    assert bits_differ(actual, expected).all()
    assert outside(actual, expected, 0.5).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loop_that_rounds_must_keep_half_its_digits_and_another_all(dtype):
    def fault(error, rounds):
        return judge_whole({"found": [np.array([1 + error], dtype)], "expected": [np.ones(1, dtype)]}, [rounds])

    last_digit = np.finfo(dtype).eps
    assert fault(0.9 * math.sqrt(last_digit), rounds=True) is None
    assert fault(1.1 * math.sqrt(last_digit), rounds=True).kind == "value"
    assert fault(last_digit, rounds=False).kind == "value"


def test_half_the_digits_are_those_of_an_element_and_the_typical_one():
    ones = np.ones(3, np.float32)
    allowed = 2 * math.sqrt(np.finfo(np.float32).eps)
    assert not half_the_digits_differ(np.float32([1, 1, 1 + 0.9 * allowed]), ones)
    assert half_the_digits_differ(np.float32([1, 1, 1 + 1.1 * allowed]), ones)
