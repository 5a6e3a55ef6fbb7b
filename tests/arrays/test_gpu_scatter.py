"""The scatters that a GPU gets."""

import numpy as np
import pytest
from numerics.random_programs import extremum
from support import FLOATS, assert_bits, edge_values

import xtensor as xt


def added(x, index, updates):
    inside = np.all([(-n <= i) & (i < n) for i, n in zip(index, x.shape)], axis=0)
    result = x.copy()
    with np.errstate(invalid="ignore"):
        np.add.at(result, tuple(i[inside] for i in index), updates[inside])
    return result


@pytest.mark.parametrize("count", [2, 16, 17, 300, 4500])
def test_skewed_rows_are_added_once_each(cuda_jit, count, rng):
    """Small integers make every order of the sum exact."""
    ids = (rng.zipf(1.3, count) % 50 - 25).astype(np.int32)
    x, updates = (rng.integers(-9, 9, (n, 3)).astype(np.float32) for n in (20, count))
    add = cuda_jit(lambda x, i, y: x.at[i].add(y))
    assert "stablehlo.sort" in add.lower(x, ids, updates).as_text()
    assert_bits(add(x, ids, updates), added(x, [ids], updates))


@pytest.mark.parametrize(("length", "stable"), [(2**19 - 1, False), (2**19, True)])
def test_a_position_and_its_place_share_a_key_only_where_both_fit(cuda_jit, length, stable, rng):
    ids = rng.choice([0, 1, length // 2, length - 2, length - 1, -1, length, -length - 1], 2**12)
    x, updates = np.zeros(length, np.float32), rng.integers(-9, 9, len(ids)).astype(np.float32)
    add = cuda_jit(lambda x, i, y: x.at[i].add(y))
    assert ("is_stable = true" in add.lower(x, ids, updates).as_text()) == stable
    assert_bits(add(x, ids, updates), added(x, [ids], updates))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.complex64])
def test_several_axes_under_vmap(cuda_jit, dtype, rng):
    x, updates = (rng.integers(-9, 9, shape).astype(dtype) for shape in [(3, 4, 5, 2), (3, 6, 7, 2)])
    rows, columns = rng.integers(-6, 6, (2, 3, 6, 7))
    found = cuda_jit(xt.vmap(lambda x, i, j, y: x.at[i, j].add(y)))(x, rows, columns, updates)
    assert_bits(found, np.stack([added(x[n], [rows[n], columns[n]], updates[n]) for n in range(3)]))


def test_special_values_stay_in_their_own_rows(cuda_jit):
    ids = np.repeat(np.arange(6), 20)
    updates = np.float32([1, -0.0, 2, -0.0, 2.0**-149, 3])[ids]
    updates[[5, 45, 110, 111]] = np.nan, np.inf, np.inf, -np.inf
    x = np.full(7, -0.0, np.float32)
    assert_bits(cuda_jit(lambda x, i, y: x.at[i].add(y))(x, ids, updates), added(x, [ids], updates))


def test_a_sum_that_rounds_repeats(cuda_jit, rng):
    ids, updates = rng.integers(0, 3, 5000), rng.normal(size=(5000, 40)).astype(np.float32)
    add = cuda_jit(lambda i, y: xt.zeros((3, 40)).at[i].add(y))
    np.testing.assert_allclose(add(ids, updates), added(np.zeros((3, 40)), [ids], updates), atol=1e-4)
    assert len({np.asarray(add(ids, updates)).tobytes() for _ in range(5)}) == 1


def test_the_last_write_wins(cuda_jit, rng):
    ids, updates = rng.integers(-12, 12, 200), rng.normal(size=(200, 2))
    wanted, inside = np.zeros((10, 2)), (ids >= -10) & (ids < 10)
    wanted[ids[inside]] = updates[inside]
    assert_bits(cuda_jit(lambda x, i, y: x.at[i].set(y))(np.zeros((10, 2)), ids, updates), wanted)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("fast_math", [False, "nondeterministic"])
def test_extrema_order_the_zeros_and_keep_nan(cuda_jit, dtype, fast_math):
    edges = edge_values(dtype)
    x, updates = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    ids = np.repeat(np.arange(len(x)), 2)
    found = cuda_jit(lambda x, i, y: (x.at[i].max(y), x.at[i].min(y)), fast_math)(x, ids, updates[ids])
    assert_bits(found[0], extremum(np.maximum, False)(x, updates))
    assert_bits(found[1], extremum(np.minimum, True)(x, updates))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, xt.bfloat16.dtype], ids=str)
def test_atomic_sums_keep_subnormals(cuda_jit, dtype, rng):
    ids, tiny = rng.integers(0, 300, 40), 2.0**-133
    x, updates = (np.full((n, 8), tiny, dtype) for n in (300, 40))
    both = cuda_jit(lambda x, i, y: (x.at[i].add(y), x + xt.zeros_like(x).at[i].add(y)), "nondeterministic")
    for found in both(x, ids, updates):
        assert_bits(found, added(x, [ids], updates))
