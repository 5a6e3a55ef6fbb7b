"""Matrix products on the default device. Small integers make every order of a sum exact."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from lowering.pipeline import lower
from lowering.target import LoweringTarget

# Each side of the native kernel's tiles, blocks and threads: (batch..., rows, length, columns).
SHAPES = [(97, 257, 65), (8, 1030, 9), (205, 17, 300), (64, 64, 48), (2, 3, 31, 70, 33), (301, 530, 271)]


def integers(rng, *shape):
    return rng.integers(-8, 9, shape).astype(np.float32)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_operand_plain_and_transposed(shape, matmul_kernel, rng):
    *batch, rows, length, columns = shape
    x, y = integers(rng, *batch, rows, length), integers(rng, *batch, length, columns)
    products = xt.jit(lambda x, x_t, y, y_t: [a @ b for a, b in itertools.product((x, x_t.mT), (y, y_t.mT))])
    operands = x, x.mT.copy(), y, y.mT.copy()
    native = matmul_kernel is not None and xt.config.device.kind == "cpu"
    assert products.lower(*operands).as_text().count(f"xtensor_{matmul_kernel or 'matmul'}") == 4 * native
    for found in products(*operands):
        np.testing.assert_array_equal(found, x @ y, strict=True)


def test_special_values_reach_their_own_rows_and_columns(matmul_kernel, rng):
    x, y = np.abs(integers(rng, 50, 300)) + 1, integers(rng, 300, 70)
    x[3], y[:, 69] = np.float32(2.0**-149) * x[3], np.abs(y[:, 69])
    x[49, 299], x[7, 0], y[299, 17] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        wanted = (x.astype(float)[:, :, None] * y).sum(1).astype(np.float32)
    for found in xt.jit(lambda x, y, y_t: (x @ y, x @ y_t.T))(x, y, y.T.copy()):
        np.testing.assert_array_equal(found, wanted)


def test_products_that_run_together_repeat_their_bits(matmul_kernel, rng):
    x, y = rng.normal(size=(2, 300, 300)).astype(np.float32)
    both = xt.jit(lambda x, y: xt.stack([x @ y, y @ x]))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: np.asarray(both(x, y)), range(24)))
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0][0], x.astype(float) @ y, atol=1e-4)


@pytest.mark.parametrize("dtype", [xt.float32, xt.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("product", "shapes"),
    [(xt.matmul, [(64, 64), (64, 32)]), (lambda x, w: xt.nn.conv(x, w), [(2, 8, 8, 16), (3, 3, 16, 32)])],
)
def test_what_follows_a_product_rounds_by_itself_and_keeps_nan(product, shapes, dtype, rng):
    x, w = (integers(rng, *shape).astype(dtype.dtype) for shape in shapes)
    x.flat[0] = np.nan
    bias, scale = rng.normal(size=32).astype(dtype.dtype), dtype.dtype.type(0.3)
    y = np.asarray(product(x, w))
    for finish in (lambda y, b: y + b, lambda y, b: y * scale + b):
        with np.errstate(invalid="ignore"):
            wanted = finish(y, bias)
        found = xt.jit(lambda x, w, b: xt.maximum(finish(product(x, w), b), 0))(x, w, bias)
        assert_bits(found, np.where(np.isnan(wanted) | (wanted > 0), wanted, dtype.dtype.type(0)))


@pytest.mark.parametrize(("cores", "rows", "unsplit"), [(2, 128, True), (64, 128, False), (2, 4096, False)])
def test_ops_between_products_stay_on_one_thread_only_where_they_are_a_small_share(cores, rows, unsplit):
    x, w = (xt.ShapeDtypeStruct((n, 512), xt.float32) for n in (rows, 512))
    graph = xt.jit(lambda x, w: xt.nn.relu(x @ w) @ w).lower(x, w).graph
    options = lower(graph, LoweringTarget("cpu", matmul_kernel="matmul_avx2", cores=cores)).options
    assert ("cpu-parallel-task-assigner" in options["xla_disable_hlo_passes"]) == unsplit
