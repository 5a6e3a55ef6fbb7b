"""The sums and averages that a GPU gets."""

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt


@pytest.mark.parametrize(
    ("shape", "axes", "steps"),
    [((4112, 512), (0,), 2), ((2, 2056, 2, 256), (1, 0), 2), ((4111, 512), (0,), 1), ((4112, 2, 512), (0, 2), 1)],
)
def test_long_columns_are_summed_in_groups(cuda_jit, shape, axes, steps, rng):
    """Small integers make every order of the sum exact, and their totals are past bfloat16's digits."""
    x = rng.integers(0, 9, shape).astype(np.float32)
    x[..., 0], x[-1, ..., -1] = -0.0, np.inf
    x.flat[5] = np.nan
    total = cuda_jit(lambda x: (x.sum(axes), x.astype("bfloat16").sum(axes)))
    assert total.lower(x).as_text().count("stablehlo.reduce") == 2 * steps
    wanted = x.sum(axes)
    for found in total(x):
        assert_bits(found, wanted.astype(found.dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.complex64])
def test_long_columns_of_other_kinds(cuda_jit, dtype, rng):
    x = rng.integers(0, 9, (4112, 512)).astype(dtype)
    assert_bits(cuda_jit(lambda x: x.sum(0, dtype=dtype))(x), x.sum(0, dtype=dtype))


@pytest.mark.parametrize("dtype", [xt.float32, xt.float64], ids=str)
def test_a_whole_tensor_is_averaged_in_one_pass_at_any_scale(cuda_jit, dtype):
    info = xt.finfo(dtype)
    average = cuda_jit(lambda x: (x.mean(), x.std()))
    root = np.sqrt(1 / info.smallest_normal)
    for scale in np.array([1, 1 / info.smallest_normal, root, 1 / root / 2**10, info.smallest_subnormal, 0], dtype):
        x = scale * np.tile(np.array([1, 3], dtype), (2, 2**13))
        assert_bits(np.stack(average(x)), np.array([2 * scale, scale]))
    assert_bits(np.stack(average(np.full_like(x, np.inf))), [np.inf, np.nan])
    assert cuda_jit(xt.mean).lower(x).as_text().count("stablehlo.reduce") == 1


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_sum_of_negative_zeros_starts_from_zero(cuda_jit, dtype):
    shapes = [((5,), ()), ((1, 1), (3,)), ((3, 1), (3,)), ((3, 4), ()), ((64, 64), (1,)), ((5000,), ())]
    pairs = [(-np.zeros(left, dtype), np.ones(left[-1:] + right, dtype)) for left, right in shapes]
    sums = lambda pairs: [(x @ y, x.sum(0), x.mean(-1)) for x, y in pairs]
    for found in xt.tree.leaves([cuda_jit(sums)(pairs), xt.jit(sums, device="cpu")(pairs)]):
        assert_bits(found, np.zeros(found.shape, dtype))
