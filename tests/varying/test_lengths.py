"""A length's arithmetic and comparisons against Python's integers, at every size of a bucket."""

import itertools
import operator

import numpy as np
import pytest

from xtensor._base.polynomials import Polynomial
from xtensor._base.regions import sizes_outside
from xtensor._core.lengths import Lengths, polynomial_of, varies
from xtensor._export.format import read_polynomial, write_polynomial

RANGES = {"b": (1, 4), "n": (5, 12)}
POINTS = [dict(zip(RANGES, point)) for point in itertools.product(range(1, 5), range(5, 13))]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def random_expression(generator, depth=3):
    if depth == 0:
        leaf = ["b", "n", int(generator.integers(-4, 9))][generator.integers(3)]
        return lambda sizes: sizes.get(leaf, leaf)
    left = random_expression(generator, depth - 1)
    op = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod][generator.integers(5)]
    if op in (operator.floordiv, operator.mod):
        divisor = int(generator.choice([-3, 2, 3, 4, 6]))
        return lambda sizes: op(left(sizes), divisor)
    right = random_expression(generator, depth - 1)
    return lambda sizes: op(left(sizes), right(sizes))


def symbols(lengths):
    return {name: lengths.length(Polynomial.variable(name)) for name in RANGES}


def test_arithmetic_and_bounds(rng):
    for _ in range(300):
        expression = random_expression(rng)
        lengths = Lengths(RANGES, POINTS[0])
        with lengths.in_use():
            polynomial = polynomial_of(expression(symbols(lengths)))
        expected = list(map(expression, POINTS))
        assert [polynomial.evaluate(point) for point in POINTS] == expected
        assert lengths.bounds(polynomial) == (min(expected), max(expected))
        assert read_polynomial(write_polynomial(polynomial), RANGES) == polynomial
        assert not lengths.guards


def test_a_comparison_holds_at_every_size_that_its_guards_admit(rng):
    for _ in range(200):
        tests = [(COMPARISONS[rng.integers(6)], random_expression(rng, 2), rng.integers(-3, 30) / 2) for _ in range(3)]

        def outcomes(sizes):
            return [compare(expression(sizes), float(bound)) for compare, expression, bound in tests]

        regions = []
        while (example := sizes_outside(RANGES, regions)) is not None:
            lengths = Lengths(RANGES, example)
            with lengths.in_use():
                found = outcomes(symbols(lengths))
            assert lengths.contains(example)
            assert all(outcomes(point) == found for point in POINTS if lengths.contains(point))
            regions.append(lengths)
        assert all(sum(region.contains(point) for region in regions) == 1 for point in POINTS)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda b, n: (n - 1) + 1, lambda b, n: n),
        (lambda b, n: b * (n - 1) * 64 // (b * (n - 1)), lambda b, n: 64),
        (lambda b, n: (n * n - b * b) // (n + b), lambda b, n: n - b),
        (lambda b, n: n // 2 // 2, lambda b, n: n // 4),
        (lambda b, n: -(-n // 2) + n // 2, lambda b, n: n),
        (lambda b, n: (4 * n + 2) // 8, lambda b, n: n // 2),
        (lambda b, n: -1 % n, lambda b, n: n - 1),
    ],
)
def test_equal_lengths_are_one_object(first, second):
    lengths = Lengths(RANGES, POINTS[0])
    with lengths.in_use():
        found, expected = (function(**symbols(lengths)) for function in (first, second))
    assert found is expected if varies(expected) else found == expected
    assert not lengths.guards


def test_a_large_bucket_is_not_enumerated():
    lengths = Lengths({"n": (2**30 + 1, 2**31)}, {"n": 2**30 + 7})
    with lengths.in_use():
        n = lengths.length(Polynomial.variable("n"))
        assert n // 2 > 5 and not lengths.guards
        assert n % 2 == 1 and len(lengths.guards) == 1
    assert [lengths.contains({"n": np.int64(2**30 + k)}) for k in (8, 9)] == [False, True]
