"""Long sums, large integers, tails, constant rows and masks, where the plain formula is wrong."""

import operator
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from lowering.pipeline import inspecting
from xtensor import nn

f32 = np.float32
LONG = 2**24 + 2**20 + 3
LONG_SUMS = {
    "vectors": lambda x, m: x @ x,
    "vector and matrix": lambda x, m: x @ m,
    "matrix and vector": lambda x, m: m.T @ x,
    "matrices": lambda x, m: m.T @ m,
    "einsum": lambda x, m: xt.einsum("ij,ij->j", m, m),
    "complex": lambda x, m: (x.astype(xt.complex64) @ x).real,
    "scatter": lambda x, m: xt.zeros(1).at[xt.zeros(LONG, xt.int32)].add(x),
    "bincount": lambda x, m: xt.bincount(xt.zeros(LONG, xt.int32), x, length=1),
    "kernel gradient": lambda x, m: xt.grad(lambda w: nn.conv(x[None, :, None], w).sum())(xt.ones((1, 1, 1))),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_does_not_stall(name):
    np.testing.assert_allclose(xt.jit(LONG_SUMS[name])(xt.ones(LONG), xt.ones((LONG, 2))), LONG, rtol=1e-6)


@pytest.mark.quick_for(length=20_011)
@pytest.mark.parametrize(
    "subscripts", ["i,i", "bi,i->b", "ib,i->b", "bi,bi->b", "bij,bi->bj", "ij,ik->jk", "ijk,ij->k"]
)
@pytest.mark.parametrize("length", [20_011, 2**18 + 4096])
def test_products_in_blocks_equal_numpy_s(subscripts, length, rng):
    shapes = [[length if x == "i" else 2 for x in term] for term in subscripts.partition("-")[0].split(",")]
    x, y = (rng.integers(-3, 4, shape).astype(f32) for shape in shapes)
    assert_bits(xt.einsum(subscripts, x, y), np.einsum(subscripts, x, y))


def test_bfloat16_keeps_subnormals_in_every_kind_of_kernel():
    x = xt.asarray(np.array([2.0**-133, 1], xt.bfloat16))
    doubled = xt.scan(lambda c, _: (c * 2, None), x, length=3)[0][0] / 8
    smallest = xt.scan(lambda c, row: (xt.minimum(c, row), None), x[1], x)[0]
    assert [y.item() for y in (doubled, smallest, x.min(), xt.cummin(x)[1])] == [2.0**-133] * 4


@pytest.mark.quick_for(shape=(4099, 2))
@pytest.mark.parametrize("shape", [(19,), (4099, 2), (100_003,)])
def test_bfloat16_keeps_subnormals_at_any_length(shape, mode):
    x = np.zeros(shape, xt.bfloat16)
    x[5] = 2.0**-130
    functions = [xt.sum, xt.max, lambda x, axis: x.astype(xt.float32).T.sum(-1), lambda x, axis: -xt.min(-x, axis)]
    for function in functions:
        assert np.unique(mode(lambda x: function(x, axis=0))(xt.asarray(x)).astype(xt.float32)).tolist() == [2.0**-130]
    assert np.unique(mode(lambda x: x.argmax(0))(xt.asarray(x))).tolist() == [5]
    assert_bits(mode(lambda x: xt.broadcast_to(x.ravel(), (2, x.size)))(xt.asarray(x)), np.stack([x.ravel()] * 2))


@pytest.mark.quick_for(dtype="int64")
@pytest.mark.parametrize(("dtype", "start"), [("int32", 1_700_000_000), ("int64", 17 * 10**17), ("uint64", 2**64 - 9)])
def test_statistics_of_large_integers(dtype, start, mode):
    x = np.array([start, start + 1, start + 5], dtype)
    for name in ("std", "var", "nanstd", "mean", "median"):
        found = mode(getattr(xt, name))(x)
        assert found.dtype is (xt.float32 if dtype == "int32" else xt.float64)
        expected = getattr(np, name)([0, 1, 5]) + start * (name in ("mean", "median"))
        np.testing.assert_allclose(found, expected, rtol=2 * xt.finfo(found.dtype).eps)
    with pytest.raises(xt.errors.DTypeError, match="float dtype"):
        xt.mean(x, dtype=xt.int32)


@pytest.mark.quick_for(dtype="int64")
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
@pytest.mark.parametrize("name", ["lt", "le", "eq", "ne", "gt", "ge"])
def test_integers_compare_exactly_with_floats(dtype, name):
    info, compare = np.iinfo(dtype), getattr(operator, name)
    whole = [n for n in (info.min, -1, 0, 2**24 + 1, 1_700_000_020, 2**53 + 1, info.max) if info.min <= n <= info.max]
    numbers = [-np.inf, -(2.0**63), -1e-50, 2.0**24, 1_700_000_015.5, 2.0**53, 2.0**63, 2.0**64, np.nan]
    x = np.array(whole, dtype)
    for floats in (f32(numbers), np.array(numbers, xt.bfloat16), np.float64(numbers)):
        expected = [[compare(n, float(y)) for y in floats] for n in whole]
        assert compare(xt.asarray(x)[:, None], floats).tolist() == expected
        assert xt.compare(compare, x[:, None], floats, on=("cpu", "reference"), exact=True).ok
    for number in numbers:
        assert compare(number, xt.asarray(x)).tolist() == [compare(number, n) for n in whole]


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_an_int_beyond_every_float_compares_as_in_python(dtype):
    x = np.array([np.finfo(dtype).max, np.finfo(dtype).min, np.inf, -np.inf, np.nan], dtype)
    for compare in (operator.eq, operator.lt, operator.ge):
        for huge in (10**400, -(10**400)):
            assert compare(xt.asarray(x), huge).tolist() == [compare(y, huge) for y in x.tolist()]


def test_searching_among_large_integers():
    x, between = xt.asarray([1_700_000_000, 1_700_000_010, 1_700_000_020]), 1_700_000_015.5
    assert xt.searchsorted(x, between).item() == 2 and not xt.isclose(x, between, rtol=0, atol=1).any()
    assert xt.isin(x, f32([1.7e9, 0])).tolist() == [True, False, False]


def awkward_rows(rng, width):
    noise = rng.normal(size=width)
    rows = [np.full(width, c) for c in (1234.567, 3e38, 0)] + [noise * s for s in (1, 4e20, 1e-30, 5e37)]
    return f32([*rows, noise + 1e5])


def normalized(x, eps, center=True):
    x = np.array([[Fraction(float(n)) for n in row] for row in x])
    x = (x - x.sum(1, keepdims=True) / x.shape[1] * center).astype(float)
    return x / np.sqrt((x * x).mean(1, keepdims=True) + eps)


@pytest.mark.quick_for(width=768)
@pytest.mark.parametrize("width", [2, 768])
def test_norms_on_awkward_rows(width, mode, rng):
    x = awkward_rows(rng, width)
    found = mode(lambda x: [nn.layer_norm(x), nn.rms_norm(x), nn.layer_norm(x[3:], eps=0), xt.std(x[:3], axis=1)])(x)
    for y, expected in zip(found, [normalized(x, 1e-5), normalized(x, 1e-6, False), normalized(x[3:], 0), 0]):
        np.testing.assert_allclose(y, expected, rtol=2e-6, atol=2e-6)
    assert not found[0][:3].any() and not found[3].any()
    assert xt.isfinite(xt.grad(lambda x: (nn.layer_norm(x) * x[3]).sum())(x)).all()


@pytest.mark.parametrize("stores", [True, False])
def test_norms_on_awkward_rows_on_cuda(cuda_jit, stores, rng):
    x = awkward_rows(rng, 768)
    with inspecting(any_size=stores):
        found, _ = cuda_jit(lambda x: xt.jvp(nn.layer_norm, (x,), (x,)))(x)
    np.testing.assert_allclose(found, normalized(x, 1e-5), rtol=2e-6, atol=2e-6)


def test_the_left_tails_of_activations(mode):
    sigmoid = lambda u: 1 / (1 + mpmath.exp(-u))
    gelu = lambda x: x * sigmoid(mpmath.sqrt(8 / mpmath.pi) * (x + 0.044715 * x**3))
    for ours, exact, points in ((nn.silu, lambda x: x * sigmoid(x), [-63, -89, -90, -100]), (nn.gelu, gelu, [-10.1])):
        x = f32(points)
        values, slopes = mode(xt.vmap(xt.value_and_grad(ours)))(x)
        np.testing.assert_allclose(values, [float(exact(float(n))) for n in x], rtol=2e-5, atol=3e-45)
        np.testing.assert_allclose(slopes, [float(mpmath.diff(exact, float(n))) for n in x], rtol=2e-5, atol=3e-45)


def test_small_losses_keep_their_digits(mode):
    x, small = f32([20, 0]), np.exp(-20)
    for loss in (lambda x: nn.cross_entropy(x, 0), lambda x: -nn.log_softmax(x)[0]):
        np.testing.assert_allclose(mode(loss)(x), small, rtol=1e-6)
        for derivative in (xt.grad, xt.jacfwd):
            np.testing.assert_allclose(mode(derivative(loss))(x), [-small, small], rtol=1e-6)
    np.testing.assert_allclose(mode(xt.logsumexp)(x - 20), small, rtol=1e-6)
    loss, slope = mode(xt.value_and_grad(nn.binary_cross_entropy))(f32([np.inf, -np.inf]), f32([1, 0]))
    assert loss == 0 and not slope.any()


def attend_to_what_is_seen(q, k, v, seen):
    out = np.zeros(q.shape)
    for n, row in enumerate(seen):
        weights = np.exp(q[..., n : n + 1, :] @ k[..., row, :].swapaxes(2, 3) / 2)
        out[..., n : n + 1, :] = weights / weights.sum(3, keepdims=True) @ v[..., row, :]
    return out


@pytest.mark.quick_for(causal="last")
@pytest.mark.parametrize("causal", [False, "first", "last"])
@pytest.mark.parametrize("mask_shape", [None, (6,), (4, 6)])
def test_what_attention_hides_reaches_nothing(causal, mask_shape, rng):
    q, k, v = (f32(rng.normal(size=(2, 2, length, 4))) for length in (4, 6, 6))
    mask = mask_shape and (rng.random(mask_shape) < 0.7) & (np.arange(6) != 1)
    seen = np.tri(4, 6, {False: 6, "first": 0, "last": 2}[causal], bool) & (True if mask is None else mask)
    attend = xt.jit(lambda q, k, v: nn.attention(q, k, v, mask, causal))
    pull = xt.jit(lambda *qkv: xt.vjp(attend, *qkv)[1](q))
    hidden = ~seen.any(0)[:, None]
    for found, clean in zip(pull(q, np.where(hidden, np.nan, k), np.where(hidden, np.inf, v)), pull(q, k, v)):
        np.testing.assert_array_equal(found, clean)
    v[0, 0, 1:4, :3] = np.diag([np.nan, np.inf, -np.inf])
    k[1, 1, 3, 0], v[0, 1, 2:4, 0] = np.nan, [np.inf, -np.inf]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(attend(q, k, v), attend_to_what_is_seen(q, k, v, seen), atol=1e-5)


def test_causal_attention_over_other_keys_must_say_which():
    with pytest.raises(xt.errors.ShapeError, match='causal="last"'):
        nn.attention(xt.ones((1, 1, 1, 2)), xt.ones((1, 1, 3, 2)), xt.ones((1, 1, 3, 2)), causal=True)


def convolution_with_infinities(options, length, rng):
    def f(x, w, y):
        out, pull = xt.vjp(lambda x, w: nn.conv(x, w, **options), x, w)
        return out, pull(y[:, : out.shape[1], : out.shape[2]])

    shapes = (2, length, length, 4), (3, 3, 4 // options.get("groups", 1), 4), (2, length, length, 4)
    x, w, y = (f32(rng.uniform(1, 2, shape)) for shape in shapes)
    w[0, 0, 0, 1], y[1, 0, 0, 2] = np.inf, np.inf
    return f, x, w, y


@pytest.mark.quick_for(length=5)
@pytest.mark.parametrize("side", ["reference", pytest.param("cuda-sim", marks=pytest.mark.cuda_compile)])
@pytest.mark.parametrize(("options", "length"), [({}, 5), ({"stride": 2}, 17), ({"groups": 4, "dilation": 2}, 12)])
def test_padding_is_multiplied_on_every_device(side, options, length, rng):
    f, *args = convolution_with_infinities(options, length, rng)
    assert np.isnan(np.asarray(f(*args)[0])[0, 0, 0, 1])
    report = xt.compare(f, *args, on=("cpu", side))
    assert report.ok, report


def test_padding_takes_no_gradient_from_max_pool(mode):
    slope = mode(xt.grad(lambda x: nn.max_pool(x, 3, 1, 1).sum()))(xt.full((1, 2, 2, 1), -np.inf))
    assert slope.ravel().tolist() == [4, 0, 0, 0]


def test_take_and_diff_as_in_numpy():
    x = xt.asarray([10, 20, 30])
    assert xt.take(x, [-1], mode="clip").tolist() == [10] and xt.diff(x, n=0, prepend=0).tolist() == [10, 20, 30]


@pytest.mark.parametrize("dtype", [xt.float32, xt.float64], ids=str)
def test_a_nan_stays_in_its_group_of_a_convolution(dtype, rng):
    x, w = rng.normal(size=(2, 6, 4)).astype(dtype), rng.normal(size=(2, 2, 2)).astype(dtype)
    x[..., 0] = np.nan

    def both_ways(x, w):
        y, pullback = xt.vjp(lambda x, w: nn.conv(x, w, stride=2, groups=2), x, w)
        return y, *pullback(y)

    for found in both_ways(x, w):
        first, second = np.split(np.isnan(found), 2, -1)
        assert first.all() and not second.any()
    xt.testing.assert_same(both_ways, x, w)
