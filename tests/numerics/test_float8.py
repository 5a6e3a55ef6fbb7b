import numpy as np
import pytest
from support import assert_bits

import xtensor as xt

pytestmark = pytest.mark.parametrize("dtype", [xt.float8_e4m3fn, xt.float8_e5m2], ids=str)
EVERY_16 = np.arange(2**16, dtype=np.uint16)


def every_code(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.dtype)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    assert_bits(np.asarray(found).astype(np.float32), expected.astype(np.float32))


@np.errstate(all="ignore")
def check_casts(jit, dtype):
    sources = [EVERY_16.view(name) for name in (xt.bfloat16.dtype, "float16", "int16", "uint16")]
    for found, x in zip(jit(lambda xs: [y.astype(dtype) for y in xs])(sources), sources):
        assert_same(found, x.astype(np.float32).astype(dtype.dtype))
    targets = [xt.bfloat16, xt.float16, xt.float32, xt.float64, xt.float8_e4m3fn, xt.float8_e5m2]
    for found, target in zip(jit(lambda x: [x.astype(each) for each in targets])(every_code(dtype)), targets):
        assert_same(found, every_code(dtype).astype(np.float32).astype(target.dtype))


def test_casts_equal_ml_dtypes(dtype):
    check_casts(xt.jit, dtype)


def test_casts_equal_ml_dtypes_on_cuda(dtype, cuda_jit):
    check_casts(cuda_jit, dtype)


def test_a_cast_rounds_once(dtype, mode):
    codes = every_code(dtype)[:120].astype(np.float64)
    ties = (codes[:-1] + codes[1:]) / 2
    for toward, expected in ((0, codes[:-1]), (np.inf, codes[1:])):
        assert_same(mode(lambda x: xt.astype(x, dtype))(np.nextafter(ties, toward)), expected.astype(dtype.dtype))
        assert_same(xt.asarray(np.nextafter(ties, toward).tolist(), dtype), expected.astype(dtype.dtype))


def moves(m, x):
    rows = x.reshape(16, 16)
    return (
        m.concat([rows.T, rows[::-1]]),
        rows[m.asarray([3, 0, 7])],
        m.where(m.arange(16) > 4, rows, rows[0]),
        m.pad(x, 1),
    )


def test_moves_keep_every_value(dtype, mode):
    x = every_code(dtype)
    for found, expected in zip(mode(lambda x: moves(xt, x))(xt.asarray(x)), moves(np, x)):
        assert_same(found, expected)
    assert mode(lambda x: x.at[xt.asarray([0, 1])].set(2.0))(xt.zeros(3, dtype)).tolist() == [2, 2, 0]
    assert_same(mode(lambda x: xt.scan(lambda c, row: (row, c), x[0], x)[1][1:])(xt.asarray(x)), x[:-1])
    assert "0.5" in repr(xt.full(2, 0.5, dtype))


def test_moves_and_products_on_cuda(dtype, cuda_jit, rng):
    for found, expected in zip(cuda_jit(lambda x: moves(xt, x))(every_code(dtype)), moves(np, every_code(dtype))):
        assert_same(found, expected)
    x = rng.normal(size=(32, 32)).astype(dtype.dtype)
    found = cuda_jit(lambda x: xt.matmul(x, x.T, preferred_element_type=xt.float32))(x)
    np.testing.assert_allclose(found, x.astype(float) @ x.astype(float).T, atol=1e-5)


def test_products_and_their_gradients(dtype, mode, rng):
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 40), (40, 5)])
    product = lambda x, w: xt.matmul(xt.astype(x, dtype), xt.astype(w, dtype), preferred_element_type=xt.float32)
    rounded = [each.astype(dtype.dtype).astype(float) for each in (x, w)]
    np.testing.assert_allclose(mode(product)(x, w), rounded[0] @ rounded[1], atol=1e-5)
    expected = (np.ones((3, 5)) @ rounded[1].T).astype(dtype.dtype).astype(np.float32)
    assert_bits(mode(xt.grad(lambda x: product(x, w).sum()))(x), expected)


@pytest.mark.cuda_compile
def test_only_a_policy_that_allows_narrow_sums_reaches_the_float8_cores(dtype):
    def uses_them(fast_math):
        x = xt.ShapeDtypeStruct((256, 256), dtype)
        product = xt.jit(lambda x, w: xt.matmul(x, w.T, preferred_element_type=xt.float32), fast_math=fast_math)
        return "$f8" in product.lower(x, x, device="cuda").compile(target="sm_90").hlo()

    assert (uses_them(False), uses_them("tf32")) == (False, dtype is xt.float8_e4m3fn)


@pytest.mark.parametrize(
    "function", [lambda x: x + x, lambda x: x * 2, xt.exp, xt.sum, xt.sort, lambda x: x @ x, xt.mean]
)
def test_other_arithmetic_names_the_cast(dtype, function):
    with pytest.raises(xt.DTypeError, match=r"xt\.astype"):
        function(xt.ones(3, dtype))
    with pytest.raises(xt.TypePromotionError, match=r"xt\.astype"):
        xt.concat([xt.ones(3, dtype), xt.ones(3, xt.float32)])


def test_checkpoints_keep_every_code(dtype, tmp_path):
    xt.save(tmp_path / "weights", {"w": xt.asarray(every_code(dtype))})
    loaded = xt.load(tmp_path / "weights")["w"]
    assert loaded.dtype is dtype and xt.bitcast(loaded, xt.uint8).tolist() == list(range(256))


def test_bitcast(dtype, mode):
    assert_same(mode(lambda x: xt.bitcast(x, dtype))(np.arange(256, dtype=np.uint8)), every_code(dtype))
    assert xt.bitcast(1.0, xt.int32).item() == 0x3F80_0000
    with pytest.raises(xt.DTypeError, match="one width"):
        xt.bitcast(xt.ones(2, dtype), xt.int32)
