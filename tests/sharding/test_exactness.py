"""Splitting a tensor changes no bit of an exact op's result. NumPy is the oracle."""

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt

ROWS = np.array([7, 0, 3, 0])


def written(x, index, updates):
    if isinstance(x, xt.Tensor):
        return x.at[index].set(updates)
    x = x.copy()
    x[index] = updates
    return x


# Each takes NumPy or xtensor, a matrix, and ROWS.
MOVES = {
    "row": lambda xp, x, rows: x[5],
    "element": lambda xp, x, rows: x[5, 6],
    "slice": lambda xp, x, rows: x[1:6],
    "computed row": lambda xp, x, rows: x[rows[2]],
    "gather": lambda xp, x, rows: x[rows],
    "broadcast row": lambda xp, x, rows: xp.broadcast_to(x[6:7], (8, 8)),
    "concat": lambda xp, x, rows: xp.concat([x[:7], x[2:3]]),
    "roll": lambda xp, x, rows: xp.roll(x, 3, axis=0),
    "reshape": lambda xp, x, rows: x[:6].reshape(3, 16),
    "write": lambda xp, x, rows: written(x, slice(3, 4), x[:1]),
    "scatter": lambda xp, x, rows: written(x, rows, x[4:]),
}


def matrices(dtype):
    diagonal = np.eye(8, dtype=bool)
    tiny = np.arange(1, 65).reshape(8, 8) * float(xt.finfo(dtype).smallest_subnormal)
    special = [np.where(diagonal, one, rest) for one, rest in [(0.0, -0.0), (-0.0, 0.0), (np.nan, -2), (-np.inf, 1)]]
    return [x.astype(dtype.dtype) for x in (tiny, -tiny, *special)]


@pytest.fixture(params=[(("data", "model"),), ("data", "model")], ids=["rows", "blocks"])
def split(request, grid):
    return lambda x: xt.shard(x, grid, *request.param[: x.ndim])


@pytest.mark.parametrize("dtype", [xt.float32, xt.bfloat16, xt.complex64], ids=str)
@pytest.mark.long
def test_moves(dtype, split):
    @xt.jit
    def everything(x, rows):
        moved = {name: move(xt, x, rows) for name, move in MOVES.items()}
        return moved, xt.scan(lambda _, row: (None, row), None, x)[1], xt.pure_callback(lambda x: x, x, x)

    for x in matrices(dtype):
        moved, scanned, called = everything(split(x), split(ROWS))
        for name, move in MOVES.items():
            assert_bits(moved[name], move(np, x, ROWS), note=name)
        assert_bits(scanned, x)
        assert_bits(called, x)


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", [xt.float16, xt.float32, xt.float64], ids=str)
def test_extremes(dtype, split):
    @xt.jit
    def extremes(x, rows):
        scattered = xt.full((8, 8), -np.inf, dtype=dtype).at[rows * 0].max(x)
        return xt.max(x, axis=0), xt.min(x, axis=0), scattered[0], xt.argmax(x, axis=0)

    for x in matrices(dtype):
        largest, smallest, scattered, position = extremes(split(x), split(np.arange(8)))
        has_both_zeros = not x.any()  # whose order NumPy does not define
        assert_bits(largest, np.zeros(8, dtype.dtype) if has_both_zeros else x.max(axis=0))
        assert_bits(smallest, -np.zeros(8, dtype.dtype) if has_both_zeros else x.min(axis=0))
        assert_bits(scattered, largest)
        assert position.tolist() == x.argmax(axis=0).tolist()


def test_a_scattered_sum_leaves_other_rows_alone(grid):
    x, updates = np.full((8, 2), -0.0, np.float32), np.ones((4, 2), np.float32)
    found = xt.shard(x, grid).at[xt.shard(ROWS, grid, "data")].add(xt.shard(updates, grid, "data"))
    np.add.at(x, ROWS, updates)
    assert_bits(found, x)


def test_subnormals_on_every_device(split, mode):
    x = np.full((256, 256), 3e-44, np.float32)
    identity = np.eye(256, dtype=np.float32)
    found = mode(lambda x: (x + x, x.sum(axis=0), identity @ x, x.T @ identity))(split(x))
    for y, wanted in zip(found, (x + x, x.sum(axis=0), x, x), strict=True):
        assert wanted.all()
        assert_bits(y, wanted)


def test_a_constraint_does_not_let_a_product_into_a_sum(split, rng):
    x, y = rng.normal(size=(2, 64, 64)).astype(np.float32)
    assert_bits(xt.jit(lambda x, y, z: split(x * y) - z)(split(x), split(y), split(x * y)), np.zeros_like(x))


def test_a_convolution_of_a_split_sequence(grid, rng):
    def both(x):
        return xt.nn.conv(x, x[:3]), xt.grad(lambda w: xt.nn.conv(x, w).sum())(x[:3])

    x = rng.integers(-4, 5, (4, 8, 8)).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (0, 0)]), 3, axis=1)
    y, gradient = xt.jit(both)(xt.shard(x, grid, None, "data"))
    np.testing.assert_array_equal(y, np.einsum("btik,kio->bto", windows, x[:3]))
    np.testing.assert_array_equal(gradient, np.einsum("btik,o->kio", windows, np.ones(8)))


def test_ops_that_are_not_partitioned(split, rng):
    x = rng.normal(size=(4, 8, 8))
    spectrum, inverse = xt.jit(lambda x: (xt.fft.ifft(xt.fft.fftn(x + 0j), n=4), xt.linalg.inv(x)))(split(x))
    np.testing.assert_allclose(spectrum, np.fft.ifft(np.fft.fftn(x), n=4), atol=1e-12)
    np.testing.assert_allclose(inverse, np.linalg.inv(x), atol=1e-10)
